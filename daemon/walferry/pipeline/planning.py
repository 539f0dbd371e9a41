"""From a catalog to the plans of its tables, and the topics that those need."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from walferry.errors import Advice, SetupError
from walferry.kafka.topics import Purpose
from walferry.pipeline.servers import Servers
from walferry.postgres.catalog import Catalog, SourceTable, load_catalog
from walferry.privacy.hidden_columns import HiddenColumns
from walferry.privacy.known_tables import Remembered
from walferry.records import Plan, Planner, Table
from walferry.records.plans.topics import legal_topic
from walferry.settings import Settings
from walferry.state.checkpoint import Checkpoint, SourceIdentity
from walferry.state.reader import read_checkpoint


def plan_tables(planner: Planner, tables: Iterable[SourceTable]) -> tuple[dict[int, Plan], list[SetupError]]:
    plans, problems = {}, []
    for source in tables:
        try:
            plans[source.table.oid] = planner.plan(source.table)
        except SetupError as problem:
            problems.append(problem)
    return plans, [*problems, *planner.check(list(plans.values()))]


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
    if checkpoint.head.patterns is not None:
        return checkpoint.head.patterns
    definitions = [state.definition for state in checkpoint.tables.values()]
    names = [name for each in definitions for name in (each.name, each.topic or "")]
    names += [str(column.hidden_as) for each in definitions for column in each.hidden.values()]
    return planner.patterns(names)


def remembered_tables(checkpoint: Checkpoint | None, origin: SourceIdentity | None = None) -> Remembered:
    """What it holds of hidden columns. `origin` is today's, if it may have changed."""
    if checkpoint is None:
        return Remembered()
    was, now = checkpoint.head.origin, origin or checkpoint.head.origin
    tables = {oid: state.definition for oid, state in checkpoint.tables.items()}
    is_same_database = (was.system_id, was.database_oid) == (now.system_id, now.database_oid)
    return Remembered(tables, checkpoint.head.unpublished_hidden, is_same_database)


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
    plans, problems = plan_tables(servers.planner, catalog.tables.values())
    found = unmatched_patterns(servers.planner, [each.table for each in catalog.tables.values()], checkpoint)
    if problems := problems + [each for each in found if isinstance(each, SetupError)]:
        raise SetupError.of_all(problems)
    return catalog, plans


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
