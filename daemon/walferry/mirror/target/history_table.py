"""The SQL of one history table: its columns, and the statements that begin and end its versions.

A history is never reloaded, since the topic no longer has all that it holds. So it follows each definition by
itself. A dropped column stays. A retyped one is converted if that loses nothing, and becomes text otherwise.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import structlog

from walferry.consumer import UNAVAILABLE, ColumnSchema, ColumnType, TableSchema
from walferry.mirror.databases.database import Field, TargetDatabase, UnfitKeyError, UnfitValueError
from walferry.mirror.model.folding import Row, Writes, key_positions
from walferry.mirror.model.migrations import has_same_type, is_wider, type_schema
from walferry.mirror.model.shapes import (
    IS_PRESENT,
    Name,
    TargetColumn,
    TargetMigration,
    TargetTable,
    column_names,
    free_name,
    key_numbers,
    quoted,
    suffixed,
)
from walferry.mirror.model.versions import Moment, Run

log = structlog.get_logger()

T = TypeVar("T")

_FIRST_OWN_NUMBER = 10_000  # above any that a source's column can have
_OWN_COLUMNS = tuple(
    TargetColumn(number, name, kind, name, kind)
    for number, (name, kind) in enumerate(
        {"_valid_from": "timestamptz", "_valid_to": "timestamptz", "_lsn": "int8"}.items(), _FIRST_OWN_NUMBER
    )
)
# Times are staged as counts of microseconds.
_STAGED_OWN: tuple[Field, ...] = tuple(
    (replace(each, type="BIGINT"), ColumnSchema(each.number, each.name, ColumnType("int8", "int8")))
    for each in _OWN_COLUMNS
)
_TEXT = ColumnType("text", "text")
_TEXT_ARRAY = ColumnType("text[]", "text[]", kind="array", element=_TEXT)
_LOADED = "walferry_loaded"


def new_shape(database: TargetDatabase, table: TableSchema, name: Name) -> TargetTable:
    """Creates an empty history table."""
    empty = TargetTable(table.id, *name, (table.schema, table.name), (), (), is_history=True)
    shape = _described(database, empty, table)
    database.create_schema(shape.schema)
    database.create(shape)
    return shape


def inherited_shape(shape: TargetTable, successor: int, by_name: dict[str, int]) -> TargetTable:
    """The history as that of a new source table of the same name. Their columns correspond by name."""
    unused = max(column.number for column in shape.columns) + 1
    numbers = {column.number: column.number for column in _OWN_COLUMNS}
    for at, column in enumerate(shape.columns):
        numbers.setdefault(column.number, by_name.pop(column.source_name, unused + at))
    columns = tuple(replace(column, number=numbers[column.number]) for column in shape.columns)
    return replace(shape, id=successor, columns=columns, key=tuple(numbers[each] for each in shape.key))


class HistoryTable:
    """A history table, within the target's open transaction. Call `follow` before each write."""

    def __init__(self, database: TargetDatabase, shape: TargetTable) -> None:
        self.shape = shape
        self._database = database
        self._table = TableSchema(shape.id, *shape.source, (), (), "")

    def follows(self, table: TableSchema) -> bool:
        return table is self._table or table == self._table

    def follow(self, table: TableSchema) -> None:
        if not self.follows(table):
            self._migrate(_described(self._database, self.shape, table))
        self._table = table

    def move(self, name: Name) -> None:
        self._database.create_schema(name[0])
        self._migrate(replace(self.shape, schema=name[0], name=name[1]))

    def write(self, run: Run, *, continues: Moment | None, emptied_at: int) -> int:
        """Applies a run, and says how many versions began or ended.

        `continues` is a transaction of which an earlier run had a part. `emptied_at` is when the table was
        last truncated. A keyless table's copy begins with that, and takes it back for each row that remains.
        """
        with self._database.hash_joins():
            rows, ends = self._widening(lambda: self._stage(run))
        if self._table.key:
            return self._write_keyed(rows, ends, is_copied=run.is_copied, continues=continues)
        with self._database.hash_joins():
            changed = self._end_equal(ends) if ends else 0
            if ends and continues:
                self._delete_unseen(continues)
            if rows and run.is_copied and emptied_at:
                return changed + self._restore(rows, emptied_at)
            return changed + (self._insert(rows) if rows else 0)

    def empty(self, moment: Moment) -> int:
        """Ends every present version, and says how many there were."""
        count = self._end(self._time(str(moment.time)), "", IS_PRESENT)
        if count:
            self._delete_unseen(moment)
        return count

    def reconcile(self, parts: Callable[[], Iterable[Writes]], moment: Moment) -> int:
        """Makes the present versions equal to these rows, and says how many began or ended for that."""
        self._widening(lambda: self._load(parts(), moment))
        present, loaded = self._numbered_versions(IS_PRESENT), self._numbered_staged(_LOADED)
        with self._database.hash_joins():
            lost = f"(SELECT id FROM {present} a WHERE {_has_no_match(loaded)})"
            changed = self._end(self._time(str(moment.time)), lost, f"t.{self._database.row_id} = s.id")
            changed += self._insert(f"(SELECT * FROM {loaded} a WHERE {_has_no_match(present)})")
        self._database.execute(f"DROP TABLE {_LOADED}")
        return changed

    # Columns

    @property
    def _name(self) -> str:
        return self._database.sql_name(self.shape.schema, self.shape.name)

    @property
    def _fields(self) -> list[Field]:
        """The columns that the source has now. They come first in the shape."""
        return list(zip(self.shape.columns, self._table.columns, strict=False))

    def _migrate(self, after: TargetTable) -> None:
        migration = TargetMigration(self.shape, after)
        if migration.added or migration.rebuilds_table:
            self._database.migrate(migration)
        self.shape = after

    def _widening(self, stage: Callable[[], T]) -> T:
        """Alters the table until it can hold what is staged."""
        while True:
            try:
                return stage()
            except UnfitKeyError:
                self._migrate(replace(self.shape, has_primary_key=False))
            except UnfitValueError as unfit:
                self._migrate(self.shape.widened(unfit.column, unfit.wider, self._database.text_type))

    # Staging

    def _stage(self, run: Run) -> tuple[str, str]:
        """The staging tables of the run's rows and of its ends. A name is empty if there are none."""
        rows = self._stage_rows(run.rows, run.partial) if run.rows or run.partial else ""
        if not run.ends:
            return rows, ""
        identity = self._key_fields() or self._fields
        return rows, self._database.stage("ends", [*identity, _STAGED_OWN[1], _STAGED_OWN[2]], run.ends)

    def _stage_rows(self, rows: list[Row], partial: list[tuple[Row, Row | None]]) -> str:
        fields = [*self._fields, *_STAGED_OWN]
        shape = replace(self.shape, columns=tuple(target for target, _ in fields))
        writes = Writes(replace(self._table, columns=tuple(each for _, each in fields)), [], rows, partial)
        self._database.check(shape, writes, ())
        staged = self._database.stage("versions", fields, rows)
        self._database.stage_partial(shape, writes, staged)
        return staged

    def _load(self, parts: Iterable[Writes], moment: Moment) -> None:
        self._database.execute(f"DROP TABLE IF EXISTS {self._database.temporary_name(_LOADED)}")
        self._database.execute(
            f"CREATE TEMPORARY TABLE {_LOADED} AS SELECT * FROM {self._stage_rows([], [])}"
        )
        own = (moment.time, None, moment.lsn)
        for part in parts:
            rows = [row + own for row in part.rows]
            for row, _ in part.partial:
                rows.append(tuple(None if value is UNAVAILABLE else value for value in row) + own)
            self._database.modify(f"INSERT INTO {_LOADED} SELECT * FROM {self._stage_rows(rows, [])}")

    def _key_fields(self) -> list[Field]:
        fields = self._fields
        return [fields[at] for at in key_positions(self._table)]

    # Statements. The history is `t`, and what is staged is `s`.

    def _write_keyed(self, rows: str, ends: str, *, is_copied: bool, continues: Moment | None) -> int:
        database, key, changed = self._database, self._key_fields(), 0
        if ends:
            same = database.has_exact_key(self.shape, key, range(len(key)))
            if continues:
                continued = f"(SELECT * FROM {ends} WHERE c{len(key) + 1} = {continues.lsn})"
                unseen = f"{same} AND {self._was_made_at(continues)}"
                found, joined = database.joined_by_key(self.shape, continued, unseen)
                database.modify(f"DELETE FROM {self._name} t USING {found} s WHERE {joined}")
            changed += self._end(
                self._time(f"s.c{len(key)}"), *database.joined_by_key(self.shape, ends, same)
            )
        if rows and is_copied:
            same = database.has_exact_key(self.shape, key, key_positions(self._table))
            differs = f"{same} AND {self._held_image()} <> {self._staged_image()}"
            found, joined = database.joined_by_key(self.shape, rows, differs)
            changed += self._end(self._time(f"s.c{len(self._fields)}"), found, joined)
            held = f"SELECT 1 FROM {self._name} t WHERE {same} {database.for_each_row}"
            changed += self._insert(rows, f"WHERE NOT EXISTS ({held})")
        elif rows:
            changed += self._insert(rows)
        return changed

    def _end_equal(self, ends: str) -> int:
        """Ends one present version for each staged row that it equals."""
        wanted = f"{IS_PRESENT} AND {self._held_image()} IN (SELECT {self._staged_image()} FROM {ends} s)"
        pairs = f"""(SELECT id, c{len(self._fields)} AS ended FROM {self._numbered_versions(wanted)} a
            JOIN {self._numbered_staged(ends)} b USING (image, nth))"""
        return self._end(self._time("s.ended"), pairs, f"t.{self._database.row_id} = s.id")

    def _restore(self, rows: str, emptied_at: int) -> int:
        """Adds copied rows. One that equals a version which the truncation ended continues that instead."""
        ended = self._numbered_versions(f"t._valid_to = {self._time(str(emptied_at))}")
        staged = self._numbered_staged(rows)
        added = self._insert(f"(SELECT * FROM {staged} a WHERE {_has_no_match(ended)})")
        self._database.modify(f"""UPDATE {self._name} SET _valid_to = NULL
            WHERE {self._database.row_id} IN (SELECT id FROM {ended} a JOIN {staged} b USING (image, nth))""")
        return added

    def _end(self, time: str, staged: str, condition: str) -> int:
        """Ends the versions that meet the condition, which only present ones may."""
        joined = f"FROM {staged} s" if staged else ""
        return self._database.modify(f"""UPDATE {self._name} t SET _valid_to = greatest(t._valid_from, {time})
            {joined} WHERE {condition}""")

    def _insert(self, rows: str, condition: str = "") -> int:
        columns = [*(target for target, _ in self._fields), *_OWN_COLUMNS]
        *values, begun, ended, lsn = (f"s.c{at}" for at in range(len(columns)))
        selected = ", ".join([*values, self._time(begun), self._time(ended), lsn])
        into = self._database.name_with_columns(replace(self.shape, columns=tuple(columns)))
        return self._database.modify(f"INSERT INTO {into} SELECT {selected} FROM {rows} s {condition}")

    def _delete_unseen(self, moment: Moment) -> None:
        """Removes the versions that one transaction both made and ended."""
        self._database.modify(
            f"DELETE FROM {self._name} t WHERE {self._was_made_at(moment)} AND t._valid_to = t._valid_from"
        )

    def _was_made_at(self, moment: Moment) -> str:
        return f"t._lsn = {moment.lsn} AND t._valid_from = {self._time(str(moment.time))}"

    def _time(self, microseconds: str) -> str:
        return self._database.timestamp(microseconds)

    def _held_image(self) -> str:
        return self._database.image([f"t.{quoted(target.name)}" for target, _ in self._fields])

    def _staged_image(self) -> str:
        return self._database.image([f"s.c{at}" for at in range(len(self._fields))])

    def _numbered_versions(self, condition: str) -> str:
        """A subquery of versions, in which `nth` tells apart those with an equal `image`."""
        return f"""(SELECT *, row_number() OVER (PARTITION BY image ORDER BY begun DESC, id) AS nth FROM (
            SELECT t.{self._database.row_id} AS id, t._valid_from AS begun, {self._held_image()} AS image
            FROM {self._name} t WHERE {condition}) versions)"""

    def _numbered_staged(self, staged: str) -> str:
        return f"""(SELECT *, row_number() OVER (PARTITION BY image ORDER BY c{len(self._fields)}) AS nth
            FROM (SELECT *, {self._staged_image()} AS image FROM {staged} s) staged)"""


def _has_no_match(other: str) -> str:
    return f"NOT EXISTS (SELECT 1 FROM {other} b WHERE b.image = a.image AND b.nth = a.nth)"


def _described(database: TargetDatabase, before: TargetTable, table: TableSchema) -> TargetTable:
    """The history's shape under this definition: the source's columns, the dropped ones, and its own."""
    old = {column.number: column for column in before.columns if column not in _OWN_COLUMNS}
    reserved = {database.row_id, *(column.name for column in _OWN_COLUMNS)}
    names = column_names(table, old.values(), database.normalise, reserved)
    columns = [
        _column(database, before, each, names[each.number], old.pop(each.number, None), table.key)
        for each in table.columns
    ]
    present = {database.normalise(name) for name in names.values()}
    taken = {*reserved, *present, *(database.normalise(column.name) for column in old.values())}
    for dropped in old.values():
        name = dropped.name
        if database.normalise(name) in present:
            name = free_name(suffixed(name, "_dropped", spare_bytes=3), taken, database.normalise)
            taken.add(database.normalise(name))
        columns.append(replace(dropped, name=name))
    source = (table.schema, table.name)
    return replace(before, source=source, columns=(*columns, *_OWN_COLUMNS), key=key_numbers(table))


def _column(
    database: TargetDatabase,
    shape: TargetTable,
    column: ColumnSchema,
    name: str,
    earlier: TargetColumn | None,
    key: Sequence[str],
) -> TargetColumn:
    if earlier and has_same_type(earlier, column):
        return replace(earlier, name=name, source_name=column.name)
    held = column
    if (column.type.element or column.type).kind == "enum":  # old versions keep labels that the enum has lost
        held = replace(column, type=_TEXT_ARRAY if column.type.element else _TEXT)
    kind, _ = database.type_of(held, is_key=column.name in key)
    described = TargetColumn(column.number, name, kind, column.name, column.type.sql, type_schema(column))
    if earlier is None or kind == earlier.type:
        return described
    if is_wider(earlier, column) and earlier.type != database.text_type:
        return described
    lossless = kind if kind == database.text_type else database.lossless_type(shape, earlier, kind)
    if lossless is None:
        log.warning(
            "a history's column becomes text, since its new type cannot hold its earlier values",
            table=str(shape),
            column=column.name,
        )
    return replace(described, type=lossless or database.text_type, is_widened=True)
