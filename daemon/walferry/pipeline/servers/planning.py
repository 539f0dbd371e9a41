"""From a catalog to the plans of its tables, and the topics that those need."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from walferry.errors import Advice, SetupError
from walferry.kafka.topics import Purpose
from walferry.pipeline.servers.clients import Servers
from walferry.postgres.catalog import Catalog, load_catalog
from walferry.privacy.hidden_columns import HiddenColumns
from walferry.privacy.known_tables import Remembered
from walferry.records import Plan, Planner, Table
from walferry.records.plans.topics import clash_name, legal_topic
from walferry.settings import Settings
from walferry.state.checkpoint import Checkpoint, SourceIdentity
from walferry.state.reader import read_checkpoint


@dataclass
class TablePlans:
    """The plans of a set of tables, and why some of them cannot be published."""

    plans: dict[int, Plan] = field(default_factory=dict)
    """By oid. They include those of tables that cannot share their topic."""
    faults: dict[int, SetupError] = field(default_factory=dict)
    """By the oid of each table that has no plan, or must give way to another in its topic."""
    problems: list[SetupError] = field(default_factory=list)
    """The same for a person to read, with one error for a topic however many tables want it."""


def plan_tables(
    planner: Planner,
    tables: Iterable[Table],
    settled: Iterable[Plan] = (),
    reusable: Mapping[int, Plan] = {},
    former_topics: Mapping[int, str | None] = {},
) -> TablePlans:
    """Plans tables, and checks that they can share their topics with each other and with `settled` plans.

    A table keeps its plan in `reusable`. Where tables cannot share a topic, the first to have had it keeps
    it, which `former_topics` shows.
    """
    result = TablePlans()
    for table in tables:
        try:
            result.plans[table.oid] = reusable.get(table.oid) or planner.plan(table)
        except SetupError as problem:
            result.faults[table.oid] = problem
            result.problems.append(problem)
    if not result.plans:
        return result

    def is_newcomer(plan: Plan) -> bool:
        return former_topics.get(plan.table.oid) != plan.topic

    sharing: defaultdict[str, list[Plan]] = defaultdict(list)
    for plan in (*settled, *sorted(result.plans.values(), key=is_newcomer)):
        if plan.topic:
            sharing[clash_name(plan.topic)].append(plan)
    for group in sharing.values():
        if any(plan.table.oid in result.plans for plan in group) and (clashes := planner.check(group)):
            result.problems += clashes
            result.faults |= _giving_way(planner, group, result.plans)
    return result


def _giving_way(planner: Planner, group: list[Plan], unsettled: Container[int]) -> dict[int, SetupError]:
    """The error for each table that cannot share its topic with those before it in the group."""
    accepted: list[Plan] = []
    faults = {}
    for plan in group:
        if plan.table.oid in unsettled and (clashes := planner.check([*accepted, plan])):
            faults[plan.table.oid] = SetupError.of_all(clashes)
        else:
            accepted.append(plan)
    return faults


def unmatched_patterns(
    planner: Planner, tables: Sequence[Table], checkpoint: Checkpoint | None
) -> list[SetupError | Advice]:
    """A new pattern that matches nothing is a slip. One that has matched before only outlived its column."""
    refused = planner.unmatched(tables, _proven_patterns(planner, checkpoint))
    slips = {problem.what for problem in refused}
    why = "It did once, and may still apply to changes that the slot holds, or to a table that comes back."
    fix = "remove it once walferry has caught up, unless you expect it to match again"
    outlived = [
        Advice(each.what, why=why, fix=fix) for each in planner.unmatched(tables) if each.what not in slips
    ]
    return [*refused, *outlived]


def _proven_patterns(planner: Planner, checkpoint: Checkpoint | None) -> frozenset[str]:
    if checkpoint is None:
        return frozenset()
    if checkpoint.pipeline_state.patterns is not None:
        return checkpoint.pipeline_state.patterns
    definitions = [state.definition for state in checkpoint.tables.values()]
    names = [name for each in definitions for name in (each.name, each.topic or "")]
    names += [str(column.hidden_as) for each in definitions for column in each.hidden.values()]
    return planner.patterns(names)


def remembered_tables(checkpoint: Checkpoint | None, origin: SourceIdentity | None = None) -> Remembered:
    """What it holds of hidden columns. `origin` is today's, if it may have changed."""
    if checkpoint is None:
        return Remembered()
    was, now = checkpoint.pipeline_state.origin, origin or checkpoint.pipeline_state.origin
    tables = {oid: state.definition for oid, state in checkpoint.tables.items()}
    is_same_database = (was.system_id, was.database_oid) == (now.system_id, now.database_oid)
    return Remembered(tables, checkpoint.pipeline_state.unpublished_hidden, is_same_database)


def carried_tables(servers: Servers) -> tuple[Catalog, dict[int, Plan]]:
    """For a command. It refuses what the daemon would, such as a pattern that fails to hide a column."""
    checkpoint = read_checkpoint(servers.clients)
    return plan_for_command(
        servers, checkpoint, HiddenColumns(servers.settings, remembered_tables(checkpoint))
    )


def plan_for_command(
    servers: Servers, checkpoint: Checkpoint | None, hidden: HiddenColumns
) -> tuple[Catalog, dict[int, Plan]]:
    catalog = load_catalog(servers.sql, servers.settings)
    if missing := [name for name in servers.settings.publications if name not in catalog.publications]:
        raise SetupError(f"publication {missing[0]} does not exist", fix="check WALFERRY_PUBLICATIONS")
    catalog = replace(catalog, tables=hidden.all_today(servers.sql, catalog.tables))
    tables = [source.table for source in catalog.tables.values()]
    planned = plan_tables(servers.planner, tables)
    unmatched = unmatched_patterns(servers.planner, tables, checkpoint)
    if problems := planned.problems + [each for each in unmatched if isinstance(each, SetupError)]:
        raise SetupError.of_all(problems)
    return catalog, planned.plans


def own_topics(settings: Settings) -> dict[str, Purpose]:
    return {settings.state_topic: Purpose.STATE, settings.requests_topic: Purpose.REQUESTS}


def table_topics(settings: Settings, plans: Iterable[Plan]) -> dict[str, Purpose]:
    # A truncate record has no key, which a compacted topic refuses.
    keyed = Purpose.EVENTS if settings.on_truncate == "record" else Purpose.TABLE
    return {plan.topic: keyed if plan.key else Purpose.EVENTS for plan in plans if plan.topic}


def data_topics(settings: Settings, planner: Planner, plans: Iterable[Plan]) -> dict[str, Purpose]:
    ordered = legal_topic(settings.transaction_topic) if settings.transaction_records else None
    events = {
        name: Purpose.TRANSACTIONS if name == ordered else Purpose.EVENTS for name in planner.event_topics
    }
    schema = {planner.metadata.topic: Purpose.SCHEMA} if planner.metadata else {}
    return table_topics(settings, plans) | events | schema


def named_oids(tables: Mapping[int, str], names: Iterable[str]) -> list[int]:
    """Each name is `schema.table`, or a table in `public`. Letter case counts only where it must."""
    exact = {name: oid for oid, name in tables.items()}
    folded = {name.casefold(): oid for name, oid in exact.items()}
    found: dict[int, None] = {}
    for name in names:
        bare = name.strip().replace('"', "")
        oid = exact.get(name) or exact.get(bare) or exact.get(f"public.{bare}")
        oid = oid or folded.get(bare.casefold()) or folded.get(f"public.{bare}".casefold())
        if oid is None:
            raise SetupError(
                f"table {name} is not among those that this pipeline carries",
                fix="name it as schema.table, the way `walferry status` lists it",
            )
        found[oid] = None
    return list(found)
