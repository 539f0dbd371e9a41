"""Settings that are valid, and yet can hardly be what was meant.

A new pipeline is refused for them. One that has a checkpoint gets a warning and goes on: it has run this
way, and reading a setting differently now could move its topics or change its keys.
"""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator

from walferry.errors import Advice, SetupError
from walferry.postgres.connections import Connection
from walferry.postgres.table_checks import Inventory, read_inventory
from walferry.records.plans.topics import route_match
from walferry.records.table import Table
from walferry.settings import Settings
from walferry.settings.values import Pattern


def judged(doubts: Iterable[SetupError | Advice], *, is_new: bool) -> list[SetupError | Advice]:
    return [doubt if is_new else Advice(doubt.what, why=doubt.why, fix=doubt.fix) for doubt in doubts]


def idle_patterns(
    connection: Connection, settings: Settings, tables: Collection[Table]
) -> Iterator[SetupError | Advice]:
    """The patterns that select nothing. The planner checks those that shape records."""
    names = [str(table) for table in tables]
    for pattern in settings.tables:
        if not any(map(pattern.matches, names)):
            may_match_later = bool(tables) and not pattern.is_one_name and "." in pattern.text
            yield (Advice if may_match_later else SetupError)(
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
        inventory = read_inventory(connection, {table.oid for table in tables})
        for pattern in settings.exclude_tables:
            yield from _check_exclusion(pattern, inventory, names)


def _check_exclusion(
    pattern: Pattern, inventory: Inventory, carried: list[str]
) -> Iterator[SetupError | Advice]:
    relations = inventory.relations.values()
    matched = [relation for relation in relations if pattern.matches(relation.name)]
    if not matched:
        what = f"{pattern} in WALFERRY_EXCLUDE_TABLES matches no table of the database"
        if meant := _meant_table(pattern, carried):
            why = "The table that you meant to leave out would be published."
            yield SetupError(what, why=why, fix=f"write it as schema.table, such as {meant}")
        else:
            yield Advice(what, fix="check its spelling, unless it is for tables that come later")
    elif all(carriers := [inventory.carried_as(relation.oid) for relation in matched]):
        yield SetupError(
            f"{pattern} in WALFERRY_EXCLUDE_TABLES leaves nothing out,"
            f" since rows of {matched[0].name} are published as {carriers[0]}",
            why="A pattern applies to the names under which the publication sends a partitioned table.",
            fix=f"exclude {carriers[0]} and the like by those names, or change what the publication lists",
        )


def _meant_table(pattern: Pattern, carried: list[str]) -> str | None:
    """The carried table that a pattern would match but for its schema, or for a slip of the keyboard.

    Names that differ in a suffix or in their digits, such as orders_old and log_2031, are no slips.
    """
    text = pattern.text.lower()
    for name in carried:
        table = name.partition(".")[2]
        if pattern.matches(table) or text == f"public.{table.lower()}":
            return name
    for name in carried:
        is_sibling = re.sub(r"\d", "", name.lower()) == re.sub(r"\d", "", text)
        is_as_long = abs(len(name) - len(text)) <= 1
        if is_as_long and not is_sibling and difflib.get_close_matches(text, [name.lower()], 1, 0.9):
            return name
    return None


def advise(connection: Connection, settings: Settings, tables: Collection[Table]) -> Iterator[Advice]:
    """Warns of things that may come right later, such as an empty publication. They stop no pipeline."""
    if has_nothing_to_carry(settings, len(tables)):
        what = f"there is no table to carry in publication {', '.join(settings.publications)}"
        what += f" of database {connection.info.dbname}"
        yield Advice(
            f"{what}, but for those excluded" if settings.exclude_tables else what,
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
