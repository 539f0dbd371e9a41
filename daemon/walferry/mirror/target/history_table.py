"""The SQL of one history table: its columns, and the statements that begin and end its versions.

A history is never reloaded, since the topic no longer has all that it holds. So it follows each definition by
itself. A dropped column stays. A retyped one is converted if that loses nothing, and becomes text otherwise.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import structlog

from walferry.consumer import UNAVAILABLE, ColumnSchema, ColumnType, TableSchema
from walferry.mirror.databases.database import (
    Field,
    StagedRows,
    TargetDatabase,
    UnfitKeyError,
    UnfitValueError,
)
from walferry.mirror.model.folding import Row, Writes, key_positions
from walferry.mirror.model.migrations import has_same_type, is_wider, type_schema
from walferry.mirror.model.shapes import (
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
_LOADED, _PAIRED = "walferry_loaded", "walferry_paired"


@dataclass(frozen=True)
class Timing:
    """How a run stands in time to what the history has already."""

    earliest: int = 0
    """None of its versions begins or ends before this."""
    continues: Moment | None = None
    """A transaction of which an earlier run had a part."""
    emptied_at: int = 0
    """The last truncation. A keyless table's copy begins with one, and undoes it for each row that stays."""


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
        self.staged_present: StagedRows | None = None
        """The last run's versions that did not end in it, unless one of them lacks a value."""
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

    def restore_columns(self) -> list[TargetColumn]:
        """Adds again, empty, the columns that were lost in the target, and gives them.

        It adds none if the key or one of its own is among them, since its versions depend on those.
        """
        lost = self._database.lost_columns(self.shape)
        if not lost or any(each in lost for each in (*self.shape.key_columns, *_OWN_COLUMNS)):
            return []
        left = tuple(each for each in self.shape.columns if each not in lost)
        self._database.migrate(TargetMigration(replace(self.shape, columns=left), self.shape))
        return lost

    def write(self, run: Run, timing: Timing) -> int:
        """Applies a run, and says how many versions began or ended."""
        self.staged_present = None
        with self._database.index_scans():
            rows, ends = self._widening(lambda: self._stage(run))
            if self._table.key:
                return self._write_keyed(rows, ends, timing, is_copied=run.is_copied)
            changed = self._end_equal(ends, timing) if ends else 0
        if rows and run.is_copied and timing.emptied_at:
            return changed + self._restore(rows, timing)
        return changed + (self._insert(rows, timing) if rows else 0)

    def empty(self, moment: Moment) -> int:
        """Ends every present version, and says how many there were."""
        is_present = self._database.is_present
        unseen = f"DELETE FROM {self._name} t WHERE {is_present} AND {self._was_made_at(moment)}"
        return self._database.modify(unseen) + self._end(self._time(str(moment.time)), "", is_present)

    def reconcile(self, parts: Callable[[], Iterable[Writes]], moment: Moment) -> int:
        """Makes the present versions equal to these rows, and says how many began or ended for that."""
        self._widening(lambda: self._load(parts(), moment))
        present, loaded = self._numbered_versions(self._database.is_present), self._numbered_staged(_LOADED)
        with self._database.hash_joins():
            lost = f"(SELECT id FROM {present} a WHERE {_has_no_match(loaded)})"
            changed = self._end(self._time(str(moment.time)), lost, f"t.{self._database.row_id} = s.id")
            changed += self._insert(f"(SELECT * FROM {loaded} a WHERE {_has_no_match(present)})", Timing())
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
        if self._database.stage_partial(shape, writes, staged):
            types = [target.type for target, _ in self._fields]
            self.staged_present = StagedRows(f"{staged} WHERE c{len(types) + 1} IS NULL", types)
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

    def _write_keyed(self, rows: str, ends: str, timing: Timing, *, is_copied: bool) -> int:
        key, width, changed = self._key_fields(), len(self._fields), 0
        if ends:
            same = self._database.has_exact_key(self.shape, key, range(len(key)))
            changed += self._end_found(ends, same, f"s.c{len(key)}", f"s.c{len(key) + 1}", timing)
        if not rows:
            return changed
        same = self._database.has_exact_key(self.shape, key, key_positions(self._table))
        begun, ended, lsn = (f"s.c{at}" for at in range(width, width + len(_OWN_COLUMNS)))
        if not is_copied:
            changed += self._end_found(rows, f"{same} AND {ended} IS NULL", begun, lsn, timing)
            return changed + self._insert(rows, timing)
        is_held = f"EXISTS (SELECT 1 FROM {self._name} t WHERE {same})"
        if not self._database.execute(f"SELECT 1 FROM {rows} s WHERE {is_held} LIMIT 1"):  # a first copy
            return changed + self._insert(rows, timing)
        differs = f"{same} AND {self._held_image()} <> {self._staged_image()}"
        changed += self._end_found(rows, differs, begun, lsn, timing)
        return changed + self._insert(rows, timing, f"WHERE NOT {is_held}")

    def _end_equal(self, ends: str, timing: Timing) -> int:
        """Ends one present version for each staged row that it equals."""
        database, width = self._database, len(self._fields)
        candidates = database.candidates(replace(self.shape, columns=self.shape.columns[:width]), ends)
        is_equal = f"{self._held_image()} IN (SELECT {self._staged_image()} FROM {ends} s)"
        equal = self._numbered_versions(f"{database.is_present} AND {candidates} AND {is_equal}")
        pairs = f"""(SELECT id, c{width} AS ended, c{width + 1} AS lsn
            FROM {equal} a JOIN {self._numbered_staged(ends)} b USING (image, nth))"""
        is_paired = f"t.{database.row_id} = s.id"
        with database.hash_joins():
            if not timing.continues:
                return self._end_found(pairs, is_paired, "s.ended", "s.lsn", timing)
            database.execute(f"CREATE TEMPORARY TABLE {_PAIRED} AS {pairs}")  # two statements read them
            count = self._end_found(_PAIRED, is_paired, "s.ended", "s.lsn", timing)
            database.execute(f"DROP TABLE {_PAIRED}")
            return count

    def _end_found(self, staged: str, condition: str, time: str, lsn: str, timing: Timing) -> int:
        """Ends the versions that the staged rows find. One that the same transaction has made is removed."""
        if timing.continues:
            is_unseen = f"{lsn} = {timing.continues.lsn} AND {self._was_made_at(timing.continues)}"
            self._database.modify(
                f"DELETE FROM {self._name} t USING {staged} s WHERE {condition} AND {is_unseen}"
            )
        return self._end(self._time(f"greatest({time}, {timing.earliest})"), staged, condition)

    def _restore(self, rows: str, timing: Timing) -> int:
        """Adds copied rows. One that equals a version which the truncation ended continues that instead."""
        ended = self._numbered_versions(f"t._valid_to = {self._time(str(timing.emptied_at))}")
        staged = self._numbered_staged(rows)
        with self._database.hash_joins():
            added = self._insert(f"(SELECT * FROM {staged} a WHERE {_has_no_match(ended)})", timing)
            equal = f"SELECT id FROM {ended} a JOIN {staged} b USING (image, nth)"
            self._database.modify(
                f"UPDATE {self._name} SET _valid_to = NULL WHERE {self._database.row_id} IN ({equal})"
            )
        return added

    def _end(self, time: str, staged: str, condition: str) -> int:
        """Ends the versions that meet the condition, which only present ones may."""
        joined = f"FROM {staged} s" if staged else ""
        return self._database.modify(f"""UPDATE {self._name} t SET _valid_to = greatest(t._valid_from, {time})
            {joined} WHERE {condition}""")

    def _insert(self, rows: str, timing: Timing, condition: str = "") -> int:
        columns = [*(target for target, _ in self._fields), *_OWN_COLUMNS]
        *values, begun, ended, lsn = (f"s.c{at}" for at in range(len(columns)))
        begun = f"greatest({begun}, {timing.earliest})"
        ended = f"CASE WHEN {ended} < {timing.earliest} THEN {timing.earliest} ELSE {ended} END"  # or null
        selected = ", ".join([*values, self._time(begun), self._time(f"({ended})"), lsn])
        into = self._database.name_with_columns(replace(self.shape, columns=tuple(columns)))
        return self._database.modify(f"INSERT INTO {into} SELECT {selected} FROM {rows} s {condition}")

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
