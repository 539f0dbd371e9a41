"""How two definitions of a table differ, and what each difference does to the records of existing rows.

pgoutput sends nothing for DDL, so this is all that tells us of a migration. A missed change leaves a topic
wrong for ever, and a needless comparison only costs reads. So a difference counts as harmless only if it
is known to be. There is no I/O here, and `remedies.py` decides what to do about each difference.
"""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from walferry.pipeline.core.table_store import CarriedTable
from walferry.pipeline.schema.record_settings import LARGE_VALUES
from walferry.postgres.traces import Traces
from walferry.postgres.types import CatalogType
from walferry.records import PgType, Plan
from walferry.records.plans.columns import Published
from walferry.records.types.mapping import TypeMapping
from walferry.records.types.types import TypeTable, type_name
from walferry.state.table_definition import (
    ColumnDefinition,
    LeafState,
    Shape,
    TableDefinition,
    TypeDefinition,
)

# Within each of these groups, a value prints the same whatever its type and length, unless it is rewritten.
_PRINTED_ALIKE = (
    {"text", "varchar", "citext"},
    {"int2", "int4", "int8"},
    *({name} for name in ("numeric", "time", "timetz", "timestamp", "timestamptz", "interval", "varbit")),
)


class Effect(enum.Enum):
    """What a difference does to the records of the rows that a table already has."""

    SELECTION = enum.auto()
    """Other rows belong in the topic, or they belong in another topic."""
    KEYS = enum.auto()
    """Every row has other key bytes."""
    EVERY_ROW = enum.auto()
    SOME_ROWS = enum.auto()
    NEW_FILE = enum.auto()
    """Nothing changed but the table's file. Rows differ only if the table was unlogged for a while."""
    LOGGED_FILE = enum.auto()
    """The same, for a table that cannot have been unlogged."""
    UNLIKELY = enum.auto()
    """It is harmless, unless a second change that leaves no trace followed it before we looked."""


class Difference(NamedTuple):
    """One way in which a table has changed. With `moves_keys`, its topic may hold keys that it lacks."""

    effect: Effect
    why: str
    moves_keys: bool = False


def differences(old: TableDefinition, new: CarriedTable, types: TypeTable) -> Iterator[Difference]:
    """Yields every difference except for partitions that came or went, which `remedies.py` handles."""
    now = new.definition
    if old.topic != now.topic:
        yield Difference(Effect.SELECTION, _moved(old, now))
        return
    if old.shape and now.shape:
        yield from _keys(old.shape, now.shape)
        if old.shape.rows != now.shape.rows:
            yield Difference(Effect.SELECTION, "its row filter or its published operations changed")
        if old.shape.value_steps != now.shape.value_steps:
            yield Difference(
                Effect.SELECTION, "the steps of WALFERRY_TRANSFORMS that shape its values changed"
            )
        yield from _columns(old.shape, now.shape, new, types)
        yield from _types(old.shape, now.shape, new)
        yield from _settings(old.shape, now.shape)
        spells, stamps = list(_unsent_spells(old, now)), old.shape.publications
        yield from (Difference(Effect.SOME_ROWS, why) for why in spells)
        if not spells and any(stamps.get(oid, it) != it for oid, it in now.shape.publications.items()):
            yield Difference(Effect.UNLIKELY, "a publication was altered")
    else:
        yield from _since_format_1(old, new)
    if old.key_schema_id not in (None, now.key_schema_id) and now.key_schema_id is not None:
        yield Difference(Effect.KEYS, "the schema registry has another id for the schema of its keys")
    yield from _files(old, new)


def past_differences(past: Plan, today: Plan, types: TypeTable) -> Iterator[Difference]:
    """How records that the stream is about to write by `past` differ from today's, in the same topic.

    A change that was undone before we looked leaves little in the catalog, and shows here.
    """
    if (past.key, past.key_schema) != (today.key, today.key_schema):
        yield Difference(Effect.KEYS, "it had another key for a while")
    if withheld := ", ".join(sorted(past.table.hiding.withheld)):
        yield Difference(
            Effect.SOME_ROWS, f"rows were written without {withheld}, which may have been hidden"
        )
    for call in past.function_calls:
        if call.arguments is None:
            why = f"rows were written while it lacked a column that {call.function.reference} takes"
            yield Difference(Effect.EVERY_ROW, why)
    now = {column.name: column for column in today.published}
    for column in past.published:
        if column.name not in now:
            yield Difference(Effect.EVERY_ROW, f"rows were written while it had a column {column.name}")
            continue
        was = past.table.columns[column.position].type
        new = today.table.columns[now[column.name].position].type
        if effect := _retyped(was, new, now[column.name], types):
            is_key = column.name in today.key
            if is_key and effect is Effect.EVERY_ROW:
                effect = Effect.KEYS
            elif types.meaning(was) == types.meaning(new):  # so a comparison can tell those rows
                effect = Effect.SOME_ROWS
            why = f"rows were written while column {column.name} had the type {was.name}"
            yield Difference(effect, why, is_key)
    names = [column.name for column in past.published]
    if names != list(now)[: len(names)] and set(names) <= now.keys():
        yield Difference(Effect.SOME_ROWS, "rows were written while it had other columns", moves_keys=True)


def lost_history(old: TableDefinition, now: TableDefinition) -> list[str]:
    """Each reason to think that PostgreSQL did not send some of the table's changes."""
    whys = list(_unsent_spells(old, now))
    if (old.leaves.keys() & now.leaves.keys()) - published_throughout(old, now):
        whys.append("it was not published for a time")
    return whys


def published_throughout(old: TableDefinition, now: TableDefinition) -> set[int]:
    """The leaves that one and the same catalog row has kept in a publication."""
    return {
        oid
        for oid in old.leaves.keys() & now.leaves.keys()
        if old.leaves[oid].memberships & now.leaves[oid].memberships
    }


def differs_only_in_files(old: TableDefinition, now: TableDefinition) -> bool:
    """Whether nothing shows but what a TRUNCATE leaves: new files for the table and its indexes."""
    if old.shape is None or now.shape is None or old.leaves.keys() != published_throughout(old, now):
        return False
    shape = replace(old.shape, key_indexes=now.shape.key_indexes)
    return (old.topic, old.leaves.keys(), shape) == (now.topic, now.leaves.keys(), now.shape)


def _unsent_spells(old: TableDefinition, now: TableDefinition) -> Iterator[str]:
    """The ways in which a table that is still published as it was can have missed changes meanwhile."""
    if old.shape is None or now.shape is None:
        return
    if any(_is_undone(old.shape.publications.get(oid), it) for oid, it in now.shape.publications.items()):
        yield "a publication's name or options were changed and changed back"
    kept = published_throughout(old, now)
    xmins = dict(old.shape.schema_xmins)
    if kept and any(xmins.get(oid, xmin) != xmin for oid, xmin in now.shape.schema_xmins):
        yield "it was in another schema for a time"
    for leaf in kept:
        before, after = old.leaves[leaf].memberships, now.leaves[leaf].memberships
        if before - after and after - before:  # the one that lasted may send only some rows or operations
            yield "it left one of its publications and joined one"
            break


def _settings(was: Shape, now: Shape) -> Iterator[Difference]:
    for name, digest in now.value_settings.items():
        if was.value_settings.get(name, digest) != digest:
            yield Difference(Effect.EVERY_ROW, f"{name} changed")
    for reference, digest in now.functions.items():
        if was.functions.get(reference, digest) != digest:
            yield Difference(Effect.SOME_ROWS, f"the code of function {reference} changed")
    for omission in sorted(was.omissions - now.omissions):
        # A comparison takes a placeholder to equal any value.
        effect = Effect.EVERY_ROW if omission == LARGE_VALUES else Effect.SOME_ROWS
        yield Difference(effect, f"{omission} are no longer left out")


def _moved(old: TableDefinition, now: TableDefinition) -> str:
    if old.is_skipped or now.is_skipped:
        return "a step skips it now" if now.is_skipped else "no step skips it any more"
    if not old.topic or not now.topic:
        return "it became an outbox" if old.topic else "it is no longer an outbox"
    moves = f"its records move from topic {old.topic} to {now.topic}"
    if old.name == now.name:
        return moves
    return f"it was renamed from {old.name}, so {moves}"


def _keys(was: Shape, now: Shape) -> Iterator[Difference]:
    if was.key != now.key:
        before, after = (f"({', '.join(key)})" if key else "none" for key in (was.key, now.key))
        yield Difference(Effect.KEYS, f"its key changed from {before} to {after}")
    elif was.key_settings != now.key_settings:
        yield Difference(Effect.SELECTION, "a setting that shapes its keys changed")
    elif was.key_schema != now.key_schema:
        yield Difference(Effect.KEYS, "the schema that is part of its keys changed")
    elif now.key_indexes and was.key_indexes.isdisjoint(now.key_indexes):
        why = "the index that keeps its key unique is new, so rows may have shared a key before"
        yield Difference(Effect.SOME_ROWS, why, moves_keys=True)


def _columns(was: Shape, now: Shape, table: CarriedTable, types: TypeTable) -> Iterator[Difference]:
    published = {column.name: column for column in table.plan.published}
    for number, old in was.columns.items():
        new = now.columns.get(number)
        if old.is_omitted and (new is None or new.is_omitted):
            continue
        if new is None:
            is_dropped = number in table.source.traces.dropped_numbers
            what = "was dropped" if is_dropped else "is no longer published"
            yield Difference(
                Effect.EVERY_ROW if is_dropped else Effect.SELECTION, f"column {old.name} {what}"
            )
        elif old.name != new.name:
            # Two columns that swap names leave the key's name as it was.
            effect = Effect.KEYS if new.name in now.key else Effect.EVERY_ROW
            yield Difference(effect, f"column {old.name} was renamed to {new.name}")
        elif (old.is_omitted, old.is_hidden) != (new.is_omitted, new.is_hidden):
            what = "left out" if new.is_omitted else "hidden" if new.is_hidden else "published as it is"
            yield Difference(Effect.EVERY_ROW, f"column {new.name} is now {what}")
        else:
            yield from _altered(old, new, published.get(new.name), new.name in now.key, types)
    for number, new in now.columns.items():
        if number not in was.columns and not new.is_omitted:
            yield from _added(number, published[new.name], was, table)


def _altered(
    old: ColumnDefinition, new: ColumnDefinition, column: Published | None, is_key: bool, types: TypeTable
) -> Iterator[Difference]:
    if effect := _retyped(old.type, new.type, column, types):
        why = f"column {new.name} changed from {old.declared} to {new.declared}"
        if old.declared == new.declared:
            why = f"the type of column {new.name} was replaced"
        yield Difference(Effect.KEYS if is_key and effect is Effect.EVERY_ROW else effect, why, is_key)
    elif _is_undone(old.stamp, new.stamp):
        why = f"column {new.name} was altered, and is as it was"
        yield Difference(Effect.SOME_ROWS, why, is_key)


def _added(number: int, column: Published, was: Shape, table: CarriedTable) -> Iterator[Difference]:
    traces, name = table.source.traces, column.name
    trace, is_key = traces.columns[name], name in table.plan.key
    if is_key:
        yield Difference(Effect.KEYS, f"column {name} is new in its key")
    elif number <= was.last_number:
        yield Difference(Effect.SELECTION, f"column {name} is now published")
    elif trace.is_filled or column.mask is not None:
        yield Difference(Effect.EVERY_ROW, f"column {name} was added with a value")
    elif any(was.last_number < dropped < number for dropped in traces.dropped_numbers):
        why = f"column {name} was added after one that came and went, perhaps of the same name"
        yield Difference(Effect.SOME_ROWS, why)


def _retyped(old: PgType, new: PgType, column: Published | None, types: TypeTable) -> Effect | None:
    """The effect of a column's new type alone. `_files` notices if the table was also rewritten."""
    if (old.oid, old.modifier, old.money_parts) == (new.oid, new.modifier, new.money_parts):
        return None
    if column and column.hidden:  # a hash is made from PostgreSQL's text, and may be cut to the type's length
        return None if column.mask is not None else Effect.SOME_ROWS
    if _written(types.mapping(old)) != _written(types.mapping(new)):
        return Effect.EVERY_ROW
    if types.meaning(old) != types.meaning(new):  # a comparison sees only values, which may be as they were
        return Effect.EVERY_ROW
    names = {type_name(each.element or each) for each in (old, new)}
    return None if any(names <= group for group in _PRINTED_ALIKE) else Effect.SOME_ROWS


def _written(mapping: TypeMapping | None) -> object:
    """How a type's values look to a consumer, apart from their meaning and from integer widths."""
    if mapping is None:
        return None
    return mapping.schema.type.rstrip("0123456789"), mapping.kind, mapping.scale, _written(mapping.element)


def _types(was: Shape, now: Shape, table: CarriedTable) -> Iterator[Difference]:
    traces = table.source.traces
    in_key = {oid for name in now.key for oid in traces.columns[name].types}
    for oid, new in now.types.items():
        for effect, why in _type_changes(was.types.get(oid), new, traces.types[oid]):
            yield Difference(effect, why, oid in in_key)


def _type_changes(
    old: TypeDefinition | None, new: TypeDefinition, user_type: CatalogType
) -> Iterator[tuple[Effect, str]]:
    name = user_type.name
    if old is None:
        if not user_type.is_pristine:
            yield Effect.UNLIKELY, f"it began to use type {name}, which may have been altered since"
        return
    if old.attributes != new.attributes:
        yield Effect.SOME_ROWS, f"the attributes of type {name} changed"
    for oid, (label, xmin) in new.labels.items():
        if oid not in old.labels:
            yield Effect.UNLIKELY, f"type {name} has a new label {label}, which may have had another name"
        elif (earlier := old.labels[oid][0]) != label:
            yield Effect.SOME_ROWS, f"label {earlier} of type {name} was renamed to {label}"
        elif old.labels[oid][1] != xmin:
            yield Effect.SOME_ROWS, f"label {label} of type {name} was altered, and is as it was"


def _files(old: TableDefinition, new: CarriedTable) -> Iterator[Difference]:
    """Yields what it means that the table has a new file, as it has after a rewrite.

    `TYPE bigint USING v * 100` looks like a mere wider type, so a rewrite is never taken to be harmless.
    """
    was, now = old.leaves, new.definition.leaves
    if all(was[leaf].filenode == now[leaf].filenode for leaf in was.keys() & now.keys()):
        return
    traces = new.source.traces
    altered = _restamped(old.shape, new) if old.shape else {}
    for name, is_new in altered.items():
        if is_new and traces.columns[name].has_default:
            yield Difference(Effect.EVERY_ROW, f"column {name} was added with a value")
    if altered:
        why = f"its rows were rewritten as column {', '.join(altered)} was altered"
        yield Difference(Effect.SOME_ROWS, why, moves_keys=not altered.keys().isdisjoint(new.plan.key))
    elif old.shape and _stayed_logged(was, new.source.table.oid, traces):
        yield Difference(Effect.LOGGED_FILE, "its rows were rewritten or truncated")
    else:
        yield Difference(
            Effect.NEW_FILE, "its rows were rewritten or truncated, or it was unlogged for a time"
        )


def _restamped(was: Shape, table: CarriedTable) -> dict[str, bool]:
    """The published columns that some DDL has touched, and whether each is new."""
    columns = table.definition.shape.columns if table.definition.shape else {}
    return {
        column.name: number not in was.columns
        for number, column in columns.items()
        if not column.is_omitted and (number not in was.columns or was.columns[number].stamp != column.stamp)
    }


def _stayed_logged(was: Mapping[int, LeafState], oid: int, traces: Traces) -> bool:
    return oid in was and not traces.listings.isdisjoint(was[oid].memberships)


def _since_format_1(old: TableDefinition, new: CarriedTable) -> Iterator[Difference]:
    """A checkpoint of format 1 has only digests. Where they still match, nothing is taken to have changed."""
    if old.selection != new.definition.selection:
        yield Difference(Effect.SELECTION, "its key, row filter, column list or operations changed")
    elif old.columns != new.definition.columns:
        yield Difference(Effect.EVERY_ROW, "its columns changed")
    # The release that wrote format 1 left out the schemas in the database's search path.
    for column in new.plan.published:
        if new.source.traces.columns[column.name].names_objects:
            is_key = column.name in new.plan.key
            why = f"column {column.name} now names each object with its schema"
            yield Difference(Effect.KEYS if is_key else Effect.SOME_ROWS, why)


def _is_undone(old_stamp: str | None, new_stamp: str) -> bool:
    """Whether a catalog row was written again and has the same contents, as when a change was undone."""
    return old_stamp not in (None, new_stamp) and str(old_stamp).split(":")[1] == new_stamp.split(":")[1]
