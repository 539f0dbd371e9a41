"""Settings that are valid, and yet can hardly be what was meant.

A new pipeline is refused for them. One that has a checkpoint gets a warning and goes on: it has run this
way, and reading a setting differently now could move its topics or change its keys.
"""

import difflib
from collections.abc import Collection, Iterable, Iterator

from walferry.errors import Advice, SetupError
from walferry.postgres.connections import Connection
from walferry.postgres.inventory import Inventory
from walferry.records.plans.topics import route_match
from walferry.records.table import Table
from walferry.settings import Settings
from walferry.settings.values import Pattern


def judged(doubts: Iterable[SetupError], *, is_new: bool) -> list[SetupError | Advice]:
    return [doubt if is_new else Advice(doubt.what, why=doubt.why, fix=doubt.fix) for doubt in doubts]


def idle_patterns(
    connection: Connection, settings: Settings, tables: Collection[Table]
) -> Iterator[SetupError]:
    """The patterns that select nothing. The planner checks those that shape records."""
    names = [str(table) for table in tables]
    for pattern in settings.tables:
        if not any(map(pattern.matches, names)):
            yield SetupError(
                f"{pattern} in WALFERRY_TABLES matches no table that is published and not excluded",
                fix="write it as schema.table, or add the table to the publication."
                " A partitioned table may need its first partition",
                reason="publication",
            )
    for pattern, _ in settings.route_key_values:
        if not any(route_match(pattern, table, settings) for table in tables):
            yield SetupError(
                f"{pattern} in WALFERRY_ROUTE_KEY_VALUES matches no published table, nor its topic",
                fix="write it as schema.table, or remove it",
            )
    if settings.exclude_tables:
        inventory = Inventory(connection, {table.oid for table in tables})
        for pattern in settings.exclude_tables:
            yield from _check_exclusion(pattern, inventory)


def _check_exclusion(pattern: Pattern, inventory: Inventory) -> Iterator[SetupError]:
    relations = inventory.relations.values()
    matched = [relation for relation in relations if pattern.matches(relation.name)]
    if not matched:
        names = [relation.name for relation in relations]
        meant = [name for name in names if pattern.matches(name.partition(".")[2])]
        meant = meant or difflib.get_close_matches(pattern.text.lower(), names, 1, 0.85)
        yield SetupError(
            f"{pattern} in WALFERRY_EXCLUDE_TABLES matches no table of the database",
            why="The table that you meant to leave out would be published.",
            fix=f"write it as schema.table{f', such as {meant[0]}' if meant else ''}."
            " For a table that does not exist yet, add the pattern after the pipeline's first start",
        )
    elif all(carriers := [inventory.carried_as(relation.oid) for relation in matched]):
        yield SetupError(
            f"{pattern} in WALFERRY_EXCLUDE_TABLES leaves nothing out,"
            f" since rows of {matched[0].name} are published as {carriers[0]}",
            why="A pattern applies to the names under which the publication sends a partitioned table.",
            fix=f"exclude {carriers[0]} and the like by those names, or change what the publication lists",
        )


def advise(connection: Connection, settings: Settings, tables: Collection[Table]) -> Iterator[Advice]:
    """Warns of things that may come right later, such as an empty publication. They stop no pipeline."""
    if has_nothing_to_carry(settings, len(tables)):
        yield Advice(
            f"there is no table to carry in publication {', '.join(settings.publications)}"
            f" of database {connection.info.dbname}"
            + ", but for those excluded"
            * bool(settings.exclude_tables),
            why="No change will reach Kafka until there is one.",
            fix="check the database in WALFERRY_POSTGRES_URL, or run:"
            " ALTER PUBLICATION <publication> ADD TABLE <table>;",
        )
    if patterns := [pattern for pattern in settings.skip_origins if pattern.text != "*"]:
        origins = [name for (name,) in connection.execute("SELECT roname FROM pg_replication_origin")]
        for pattern in patterns:
            if not any(map(pattern.matches, origins)):
                yield Advice(
                    f"{pattern} in WALFERRY_SKIP_ORIGINS matches no replication origin",
                    fix="correct it from: SELECT roname FROM pg_replication_origin;",
                )


def has_nothing_to_carry(settings: Settings, table_count: int) -> bool:
    """A pipeline with no table still has a purpose if its user has set LOGICAL_MESSAGES explicitly."""
    wants_messages = settings.logical_messages and "logical_messages" in settings.model_fields_set
    return not table_count and not wants_messages
