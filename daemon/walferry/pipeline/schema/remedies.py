"""Chooses the remedy for whatever has happened to a table. This is the only place that does. No I/O.

`remedy_for` is for what a look at the catalog shows, and the other functions for what only the stream does.
`differences.py` says what has changed. This module applies the settings, which may forbid a remedy.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

from walferry.compare.comparison import why_incomparable
from walferry.pipeline.core.table_store import CarriedTable
from walferry.pipeline.schema.differences import (
    Difference,
    Effect,
    differences,
    past_differences,
    published_throughout,
)
from walferry.postgres.lookup import readable_columns
from walferry.protocol import Relation
from walferry.records import Plan, PlanKind
from walferry.records.types.types import TypeTable
from walferry.settings import Settings
from walferry.state.table_definition import TableDefinition
from walferry.state.transitions import Remedy

_MOST_REASONS = 3


def publishes(table: CarriedTable, operation: str, settings: Settings) -> bool:
    return operation in table.source.published.operations and operation not in settings.skip_operations


def remedy_for(old: TableDefinition, new: CarriedTable, settings: Settings) -> Remedy | None:
    """The remedy for a change to a known table, of which the stream says nothing."""
    found = list(differences(old, new, TypeTable(settings)))
    return _merged(
        new, [*(_remedy(each, new, settings) for each in found), *_follow_leaves(old, new, settings)]
    )


def heir_of(past: Plan, tables: Iterable[CarriedTable]) -> CarriedTable | None:
    """Today's table whose records a consumer cannot tell from those that `past` writes."""
    if past.route is None:
        return None
    for table in tables:
        route = table.plan.route
        if route is None or (route.routed and not table.plan.key):  # keyless tables may share on purpose
            continue
        if (route.topic, route.tag) == (past.route.topic, past.route.tag):
            return table
    return None


def remedies_for_past(
    past: Plan, today: CarriedTable | None, heir: CarriedTable | None, settings: Settings
) -> dict[int, Remedy]:
    """What the table itself and its topic's heir need, by oid, when the stream writes by an earlier plan."""
    found = {}
    if today and (remedy := remedy_for_past(past, today, settings)):
        found[past.table.oid] = remedy
    if heir and heir is not today:
        found[heir.source.table.oid] = _full_copy(heir, settings, "another table had its topic for a while")
    return found


def remedy_for_past(past: Plan, today: CarriedTable, settings: Settings) -> Remedy | None:
    """The remedy for the records that the stream is about to write by an earlier plan of the same table."""
    if past.topic != today.plan.topic:
        return _full_copy(today, settings, f"rows were written while it had the name {past.table}")
    found = past_differences(past, today.plan, TypeTable(settings))
    return _merged(today, [_remedy(each, today, settings) for each in found])


def after_rereading(
    table: CarriedTable, past: Plan, columns: Sequence[str], settings: Settings
) -> Remedy | None:
    """The remedy if some of these columns cannot be read again, so that `past` writes the placeholder."""
    if len(readable_columns(table.source, past.table, columns)) == len(columns):
        return None
    then, now = ({(each.name, each.type.oid) for each in plan.table.columns} for plan in (past, table.plan))
    if now <= then:  # they were dropped, and are not missed
        return None
    return _full_copy(table, settings, "a column was altered before its values were read again")


def after_unseen_partition(root: CarriedTable, partition: int, settings: Settings) -> Remedy | None:
    """A partition can come and go between two looks, and only the stream then shows its rows."""
    return _after_losing_partition(root, settings) if root.lacks_partition(partition) else None


def after_deletes(table: CarriedTable, settings: Settings) -> Remedy | None:
    """The remedy for a delete, or a change of key, in a table where two rows may share a key."""
    if not table.plan.key_may_repeat:
        return None
    return _after_doubted_key(table, settings, "a key was deleted that another row may still have")


def after_relation(table: CarriedTable, relation: Relation, settings: Settings) -> Remedy | None:
    """The remedy if `relation` is a partition of `table` whose deletes do not carry the key.

    Before a partition's changes, the stream describes their root and then the partition, with the replica
    identity that it had then. So `table` is the one that the previous Relation message was about. The
    catalog may not have shown that identity, or even that partition.
    """
    identity = {column.name for column in relation.columns if column.is_key}
    names = {column.name for column in relation.columns}
    is_partition = table.could_be_root_of(relation.oid) and names >= set(table.plan.key)
    if not is_partition or not identity or identity.issuperset(table.plan.key):
        return None
    name = f"{relation.namespace}.{relation.name}"
    return _after_doubted_key(table, settings, f"the deletes of partition {name} did not carry the key")


def after_unexplained_file(table: CarriedTable, settings: Settings, why: str) -> Remedy | None:
    """The remedy for a new file that was `stale` unless truncated, once no TRUNCATE has accounted for it."""
    return _remedy(Difference(Effect.SOME_ROWS, why), table, settings)


def after_difference(table: CarriedTable, settings: Settings, why: str) -> Remedy:
    """The remedy for the keys that a regular check has found wrong."""
    if settings.on_schema_change == "report":
        return Remedy(why, stale=True)
    return Remedy(why, compare=True, sweep=deletes_truncated_keys(table, settings))


def after_many_misplaced(table: CarriedTable, settings: Settings) -> Remedy:
    """The remedy once they have gone, since their keys were too many to remember."""
    return _full_copy(table, settings, "many of its rows had misplaced records")


def deletes_truncated_keys(table: CarriedTable, settings: Settings) -> bool:
    """If not, its topic is meant to keep keys that the table lacks."""
    return settings.on_truncate == "delete" and publishes(table, "truncate", settings)


def after_move(table: CarriedTable, settings: Settings, why: str) -> Remedy:
    return _full_copy(table, settings, f"it moved here, and {why}")


def after_lost_history(table: CarriedTable, settings: Settings) -> Remedy:
    return _full_copy(table, settings, "its history was given up")


def _full_copy(table: CarriedTable, settings: Settings, why: str) -> Remedy:
    """The remedy that copies and sweeps the whole table, as far as the settings allow."""
    return _copy(table, settings, why, table.definition.leaves, sweep=True)


def _after_losing_partition(table: CarriedTable, settings: Settings) -> Remedy | None:
    if settings.on_truncate == "skip":
        return None
    return _after_losing_rows(table, settings, "a partition was detached or dropped")


def _remedy(difference: Difference, table: CarriedTable, settings: Settings) -> Remedy | None:
    effect, why, moves_keys = difference
    backfills, leaves = settings.on_schema_change == "backfill", frozenset(table.definition.leaves)
    if table.plan.kind is not PlanKind.TABLE:
        return None  # an outbox's events stay as they were sent
    is_filtered = table.plan.is_filtered  # a row whose values have changed may then have to leave the topic
    if effect is Effect.KEYS and backfills:
        return Remedy(why, copy=leaves, sweep=_can_sweep(table, settings))
    if effect in (Effect.SELECTION, Effect.KEYS):
        # This is copied even under `report`, since a later delete would miss the row's old key.
        return _full_copy(table, settings, why)
    # A keyless table's copy makes consumers drop their rows first, which only ours are known to take.
    replaces_rows = settings.consumer_metadata and settings.envelope != "flat"
    may_mend = backfills and (bool(table.plan.key) or replaces_rows)
    if may_mend and effect is Effect.EVERY_ROW:
        return Remedy(why, copy=leaves, sweep=is_filtered and _can_sweep(table, settings))
    # A mere doubt is no reason to bring back the changes that are left out on purpose.
    if may_mend and publishes(table, "insert", settings) and publishes(table, "update", settings):
        if table.plan.key:
            # A sweep would also delete the keys that earlier truncates were meant to leave alone.
            keeps_keys = not deletes_truncated_keys(table, settings)
            return Remedy(
                why,
                compare=True,
                sweep=_can_sweep(table, settings) and (moves_keys or is_filtered or not keeps_keys),
            )
        if effect in (Effect.SOME_ROWS, Effect.UNLIKELY):
            return Remedy(why, copy=leaves)
    if effect is Effect.LOGGED_FILE:
        return None
    if effect is Effect.UNLIKELY and not why_incomparable(table.source, table.plan):
        return None  # its regular check finds a difference, if there is one
    return Remedy(why, stale=True, unless_truncated=effect is Effect.NEW_FILE)


def _merged(table: CarriedTable, found: Iterable[Remedy | None]) -> Remedy | None:
    remedies = [remedy for remedy in found if remedy]
    if not remedies:
        return None
    merged = reduce(Remedy.__or__, remedies)
    if merged.copy and merged.copy == table.definition.leaves.keys():
        # Every row is published again, so only the reasons for that are worth telling.
        merged = replace(merged, compare=False, stale=False, unless_truncated=False)
        remedies = [remedy for remedy in remedies if remedy.copy]
    whys = list(dict.fromkeys(remedy.why for remedy in remedies))
    if len(whys) > _MOST_REASONS:
        whys[_MOST_REASONS:] = [f"and {len(whys) - _MOST_REASONS} more"]
    return replace(merged, why="; ".join(whys))


def _follow_leaves(old: TableDefinition, table: CarriedTable, settings: Settings) -> Iterator[Remedy | None]:
    was, now = old.leaves, table.definition.leaves
    kept = published_throughout(old, table.definition)
    if arrived := now.keys() - kept:
        returned = not arrived.isdisjoint(was)
        why = "it was not published for a time" if returned else "a partition was added"
        if settings.snapshot == "never" and not returned:  # like a new table, it is carried from now on
            yield Remedy(f"{why}, and any rows that it came with are not copied")
        else:
            yield _copy(
                table, settings, why, now if returned and not table.plan.key else arrived, sweep=returned
            )
    if was.keys() - now.keys():
        yield _after_losing_partition(table, settings)
    # Under publish_via_partition_root, PostgreSQL sends nothing when a single partition is truncated.
    rewritten = any(now[leaf].filenode != was[leaf].filenode for leaf in kept - {table.source.table.oid})
    if rewritten and deletes_truncated_keys(table, settings):
        yield _after_losing_rows(table, settings, "a partition was truncated or rewritten")


def _copy(table: CarriedTable, settings: Settings, why: str, leaves: Iterable[int], *, sweep: bool) -> Remedy:
    if table.plan.outbox:
        return Remedy(f"{why}, and an outbox is not copied again")
    if table.plan.kind is PlanKind.SKIPPED:
        return Remedy(f"{why}, and a step skips it")
    if settings.snapshot == "never":
        return Remedy(why, stale=True)
    if not table.plan.key and not table.definition.leaves:
        leaves = [table.source.table.oid]  # only a copy can empty its topic, although it has no rows to read
    return Remedy(why, copy=frozenset(leaves), sweep=sweep and _can_sweep(table, settings))


def _after_losing_rows(table: CarriedTable, settings: Settings, why: str) -> Remedy | None:
    if table.plan.key or table.plan.kind is not PlanKind.TABLE:
        return Remedy(why, sweep=True) if _can_sweep(table, settings) else None
    return _full_copy(table, settings, why)


def _can_sweep(table: CarriedTable, settings: Settings) -> bool:
    """A topic that gets no deletes is meant to keep its keys."""
    return bool(table.plan.key) and publishes(table, "delete", settings)


def _after_doubted_key(table: CarriedTable, settings: Settings, why: str) -> Remedy | None:
    if table.plan.incomparable or not publishes(table, "delete", settings):
        return None  # the topic is not meant to equal the table
    return Remedy(why, stale=True) if settings.snapshot == "never" else Remedy(why, compare=True, sweep=True)
