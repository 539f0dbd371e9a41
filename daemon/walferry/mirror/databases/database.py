"""The interface of a target database, and the SQL that PostgreSQL and DuckDB share.

Rows are first loaded into staging tables, which are temporary tables with columns named c0, c1 and so on. A
few statements then apply all of them to the mirrored table.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, ClassVar, Literal

import structlog

from walferry.consumer import UNAVAILABLE, ColumnSchema, SourceDatabase, TableSchema, WalferryError
from walferry.mirror.model.folding import (
    VALUE_BYTES,
    Row,
    Writes,
    compares_exactly,
    key_positions,
    keys_compare_exactly,
)
from walferry.mirror.model.shapes import Name, TargetColumn, TargetMigration, TargetTable, quoted

log = structlog.get_logger()

Field = tuple[TargetColumn, ColumnSchema]
_Holder = Literal["none", "same key", "other key"]
"""Which row of the table has the values that a partial row lacks."""


@dataclass(frozen=True)
class StagedRows:
    """The rows of some writes, complete, where their table's history has staged them already."""

    source: str
    """What follows FROM in a query of them."""
    types: list[str]


class UnfitValueError(Exception):
    """A value needs its column to have a wider type. The table has not been changed.

    `calls_for_reload` says that the topic can give a better result than altering the column does.
    """

    def __init__(self, column: TargetColumn, wider: str, *, calls_for_reload: bool = False) -> None:
        self.column, self.wider, self.calls_for_reload = column, wider, calls_for_reload


class UnfitKeyError(Exception):
    """A key cannot go into the table's primary key. The table has not been changed."""


class TargetDatabase(ABC):
    """One session with a target. Each kind of database has a subclass."""

    error: ClassVar[type[Exception]]
    """The base class of the driver's exceptions."""
    unknown_column: ClassVar[type[Exception]]
    """What a statement raises that names a column which its table lacks."""
    row_id: ClassVar[str]
    """The hidden column that tells equal rows apart."""
    text_type: ClassVar[str]
    """The type that can hold any value."""
    reads_text: ClassVar[bool]
    """Whether it takes values as PostgreSQL's text, rather than as Python's types."""
    is_present: ClassVar[str] = "t._valid_to IS NULL"
    """The condition for a history's versions that have not ended."""
    batch_size: ClassVar[int]
    """How many changes go into one of its transactions, while the mirror is behind."""
    value_bytes: ClassVar[int] = VALUE_BYTES
    """The memory that each value takes on its way, beside its record."""

    # The session

    @abstractmethod
    def connect(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Rolls back what is not committed, and gives up the lock."""

    def reconnect(self) -> None:
        """Begins a new session, whatever state an error has left this one in."""
        self.close()
        self.connect()

    @abstractmethod
    def interrupt(self) -> None:
        """Makes the statement that another thread is running fail. The session is of no use afterwards."""

    @abstractmethod
    def try_lock(self, pipeline: str) -> bool:
        """False while another mirror of this pipeline is at work here."""

    @abstractmethod
    def is_source(self, source: SourceDatabase) -> bool: ...

    @abstractmethod
    def execute(self, statement: str, parameters: Sequence[object] | None = None) -> list[tuple[Any, ...]]:
        """Parameters are written $1, $2 and so on."""

    @abstractmethod
    def modify(self, statement: str, parameters: Sequence[object] | None = None) -> int:
        """Gives the number of rows that it changed."""

    def begin(self) -> None:
        self.execute("BEGIN")

    @abstractmethod
    def begin_reading(self, tables: Sequence[Name]) -> None:
        """Begins a transaction that sees the target at one moment, and writes only to temporary tables.

        The tables cannot be altered until it ends. `rollback` may drop its temporary tables.
        """

    def commit(self) -> None:
        self.execute("COMMIT")

    def hurry(self) -> None:
        """Says, after a commit, that much is waiting for the next transaction."""
        return

    def rollback(self) -> None:
        self.execute("ROLLBACK")

    @abstractmethod
    def another(self) -> "TargetDatabase":
        """A session that can run beside a mirror's, even in its process. It is not connected yet."""

    def may_have_changed(self) -> bool:
        """False if no other session can have written to the target since this was last asked."""
        return True

    def lock_creation(self) -> None:
        """Keeps other mirrors from creating what all of them share, until this transaction ends."""
        return

    def hash_joins(self) -> AbstractContextManager[None]:
        """Within the block, a statement may read a whole table. It needs an open transaction."""
        return nullcontext()

    def index_scans(self) -> AbstractContextManager[None]:
        """Within the block, rows are found by an index if there is one, whatever the statistics say."""
        return nullcontext()

    def is_short_of_locks(self) -> bool:
        """Whether the open transaction holds so many locks that other sessions could run out of them."""
        return False

    @abstractmethod
    def explain(self, error: Exception) -> WalferryError:
        """Turns one of the driver's exceptions into an error that tells the operator what to do."""

    @abstractmethod
    def rejection(self, error: Exception) -> str | None:
        """If a row caused this error, its message without any of the row's values. Otherwise None."""

    def rejecting_table(self, error: Exception) -> Name | None:
        """The table whose constraint caused this error, if the error says so."""
        return None

    # Expressions

    @abstractmethod
    def image(self, values: Sequence[str]) -> str:
        """SQL for a text that is equal for two rows only if all their values are written alike."""

    @abstractmethod
    def digest(self, text: str) -> str:
        """SQL for a hash of 64 bits."""

    @abstractmethod
    def timestamp(self, microseconds: str) -> str:
        """SQL for the time that lies so long after 1970."""

    # Tables

    def normalise(self, name: str) -> str:
        """Normalises a name, so that names which this database treats as equal compare equal."""
        return name

    def sql_name(self, schema: str, name: str) -> str:
        return quoted(schema, name)

    @abstractmethod
    def temporary_name(self, name: str) -> str:
        """A name that can only mean a temporary table."""

    @abstractmethod
    def lossless_type(self, table: TargetTable, column: TargetColumn, wanted: str) -> str | None:
        """`wanted` or a form of it, if each of the column's values can become that by way of its text."""

    @abstractmethod
    def type_of(self, column: ColumnSchema, *, is_key: bool) -> tuple[str, bool]:
        """The column's type in the target, and whether it is text only because the real type is missing."""

    def align_types(self, tables: Sequence[tuple[TargetTable, TableSchema]]) -> None:
        """Makes the types that the mirror created equal to the source's. These tables are consistent."""
        return

    @abstractmethod
    def exists(self, schema: str, name: str) -> bool: ...

    @abstractmethod
    def create_schema(self, schema: str) -> None:
        """Creates the schema, unless it exists."""

    @abstractmethod
    def create(self, table: TargetTable) -> None: ...

    @abstractmethod
    def migrate(self, migration: TargetMigration) -> None:
        """Alters the table and keeps its rows. Unless it is empty, each new type holds all old values."""

    @abstractmethod
    def is_ours(self, table: TargetTable) -> bool:
        """Whether the table with this name is the one that `create` made."""

    @abstractmethod
    def column_names(self, table: TargetTable) -> list[str]:
        """Those that the table really has."""

    def lost_columns(self, table: TargetTable) -> list[TargetColumn]:
        """The mirrored columns that somebody has dropped or renamed in the target."""
        present = set(map(self.normalise, self.column_names(table)))
        return [column for column in table.columns if self.normalise(column.name) not in present]

    # Rows

    def prepared(self, columns: Sequence[ColumnSchema], rows: list[Row]) -> list[Row]:
        """Does the part of `stage` that needs no server. Values after those of `columns` must be integers.

        The reading thread calls it, while earlier rows are written.
        """
        return rows

    @abstractmethod
    def stage(self, role: str, fields: Sequence[Field], rows: Sequence[Row]) -> str:
        """Loads rows into a staging table, and returns its name. The next call with `role` may reuse it."""

    @abstractmethod
    def upsert(self, table: TargetTable, rows: str, count: int) -> None:
        """Inserts or updates `rows`: a staging table, or a subquery on one, of at most `count` rows."""

    def append(self, table: TargetTable, writes: Writes, staged: str | None) -> bool:
        """Adds rows in a quicker way than `upsert`. False, with nothing added, if that was not possible."""
        return False

    def check(self, table: TargetTable, writes: Writes, doubtful: Collection[int]) -> None:
        """Raises UnfitKeyError or UnfitValueError if the table must be altered before it takes these writes.

        `doubtful` are the numbers of the columns whose values may have been written under another type.
        """
        if table.has_primary_key:
            rows = writes.all_rows
            if any(None in map(itemgetter(at), rows) for at in key_positions(writes.table)):
                raise UnfitKeyError

    def write(self, table: TargetTable, writes: Writes, versions: StagedRows | None = None) -> bool:
        """Applies the writes to the table. False if it lacked a value or a row that they rely on.

        All rows are staged before the table is changed, because a row that lacks a value takes it from there.
        """
        fields = list(zip(table.columns, writes.table.columns, strict=True))
        key = [fields[at] for at in key_positions(writes.table)]
        only_adds = writes.probably_new and not writes.partial and not writes.deleted
        rows = self._taken_from(versions, fields) if versions else None
        if only_adds and self.append(table, writes, rows):
            return True
        count, is_complete = len(writes.rows) + len(writes.partial), True
        if count and rows is None:
            rows = self.stage("rows", fields, writes.rows)
            is_complete = self.stage_partial(table, writes, rows)
        deleted = self.stage("deleted", key or fields, writes.deleted) if writes.deleted else ""
        name = self.sql_name(table.schema, table.name)
        if key and deleted:
            same = self.has_exact_key(table, key, range(len(key)))
            self.modify(f"DELETE FROM {name} AS t USING {deleted} s WHERE {same}")
        if key and rows:
            self.upsert(table, self._one_for_each_key(rows, writes), count)
        if not key and rows:
            self.insert(table, rows)
        if not key and deleted:
            is_complete = self.delete_equal_rows(table, deleted) == len(writes.deleted)
        return is_complete

    def _taken_from(self, versions: StagedRows, fields: Sequence[Field]) -> str | None:
        """A subquery of the rows, unless a column of the history has another type than the table's."""
        values = []
        for at, ((target, column), kind) in enumerate(zip(fields, versions.types, strict=True)):
            is_enum = (column.type.element or column.type).kind == "enum"
            if kind != target.type and not (is_enum and kind in ("text", "text[]")):
                return None
            values.append(f"c{at}::{target.type} AS c{at}")
        return f"(SELECT {', '.join(values)} FROM {versions.source})"

    def insert(self, table: TargetTable, rows: str, condition: str = "") -> None:
        self.modify(f"INSERT INTO {self.name_with_columns(table)} SELECT * FROM {rows} s {condition}")

    def name_with_columns(self, table: TargetTable) -> str:
        """The table as INSERT and COPY name it. Its columns may have another order in the target."""
        name = self.sql_name(table.schema, table.name)
        if not table.columns:
            return name
        return f"{name} ({', '.join(quoted(column.name) for column in table.columns)})"

    def replace(self, table: TargetTable, rows: str) -> None:
        """An upsert that never holds an old and a new row at once, so two rows can swap a unique value."""
        name = self.sql_name(table.schema, table.name)
        self.modify(f"DELETE FROM {name} AS t USING {rows} s WHERE {self.has_staged_key(table)}")
        self.insert(table, rows)

    def _one_for_each_key(self, staged: str, writes: Writes) -> str:
        if keys_compare_exactly(writes.table):
            return staged
        key = ", ".join(f"c{at}" for at in key_positions(writes.table))
        return f"(SELECT DISTINCT ON ({key}) * FROM {staged} ORDER BY {key}, {self.row_id} DESC)"

    def stage_partial(self, table: TargetTable, writes: Writes, into: str) -> bool:
        """Completes the partial rows from the table, and stages them too. False if it lacked one of them."""
        positions = key_positions(writes.table)
        groups: defaultdict[tuple[tuple[int, ...], _Holder], list[Row]] = defaultdict(list)
        for row, holder in writes.partial:
            given = tuple(at for at, value in enumerate(row) if value is not UNAVAILABLE)
            values = tuple(row[at] for at in given)
            if holder is None or UNAVAILABLE in holder:
                groups[given, "none"].append(values)
            elif repr(holder) == repr(tuple(row[at] for at in positions)):
                groups[given, "same key"].append(values)
            else:
                groups[given, "other key"].append(values + holder)

        fields = list(zip(table.columns, writes.table.columns, strict=True))
        key = [fields[at] for at in positions]
        lost, lacking = 0, set()
        for (given, kind), rows in groups.items():
            staged_fields, same = [fields[at] for at in given], "false"
            if kind == "same key":  # it is not staged twice, since a wide table has no column to spare
                same = self.has_exact_key(table, key, [given.index(at) for at in positions])
            elif kind == "other key":
                staged_fields += key
                same = self.has_exact_key(table, key, range(len(given), len(staged_fields)))
            staged = self.stage("partial", staged_fields, rows)
            selected = [f"t.{quoted(column.name)}" for column in table.columns]
            for place, at in enumerate(given):
                selected[at] = f"s.c{place}"
            joined = f"FROM {staged} s LEFT JOIN {self.sql_name(table.schema, table.name)} t ON {same}"
            self.modify(f"INSERT INTO {into} SELECT {', '.join(selected)} {joined}")
            taken = [column.name for at, column in enumerate(table.columns) if at not in given]
            never_null = key[0][0].name if table.has_primary_key else taken[0]
            [(count,)] = self.execute(f"SELECT count(*) {joined} WHERE t.{quoted(never_null)} IS NULL")
            if count:
                lost += count
                lacking.update(taken)
        if lost:
            log.warning(
                "a large value is neither in its record nor in the target, and becomes null",
                table=str(table),
                columns=", ".join(sorted(lacking)),
                rows=lost,
            )
        return not lost

    def delete_equal_rows(self, table: TargetTable, staged: str) -> int:
        """Deletes one row for each staged one, and says how many it found.

        Rows are compared as text, since json has no equality.
        """
        name = self.sql_name(table.schema, table.name)
        old = ", ".join(["''", *(f"c{at}::text" for at in range(len(table.columns)))])
        present = ", ".join(["''", *(f"t.{quoted(column.name)}::text" for column in table.columns)])
        candidates = self.candidates(table, staged)
        with self.index_scans(), self.hash_joins():
            return self.modify(f"""
                DELETE FROM {name} WHERE {self.row_id} IN (SELECT id FROM (
                    SELECT t.{self.row_id} AS id, s.copies, row_number() OVER (PARTITION BY s.image) AS nth
                    FROM {name} t
                    JOIN (SELECT ARRAY[{old}] AS image, count(*) AS copies FROM {staged} GROUP BY 1) s
                        ON s.image = ARRAY[{present}]
                    WHERE {candidates}
                ) equal WHERE nth <= copies)""")

    def has_staged_key(self, table: TargetTable) -> str:
        """The SQL condition that joins the table `t` to whole staged rows `s` by key."""
        at = {column.number: index for index, column in enumerate(table.columns)}
        return " AND ".join(self._equals(table, each, at[each.number]) for each in table.key_columns)

    def candidates(self, table: TargetTable, staged: str) -> str:
        """A condition that spares a keyless table `t` from comparing most rows that equal no staged one."""
        return "true"

    def equals_or_both_null(self, held: str, staged: str) -> str:
        """The SQL condition that compares a key's column in a table that has no primary key."""
        return f"{held} IS NOT DISTINCT FROM {staged}"

    def has_exact_key(self, table: TargetTable, key: Sequence[Field], places: Sequence[int]) -> str:
        """The SQL condition that joins the table `t` to staged rows `s`, which have a key in these places.

        The match is exact, so the key 1.0 does not find 1.00. In a history it finds the present version.
        """
        conditions = [self.is_present] if table.is_history else []
        for at, (target, column) in zip(places, key, strict=True):
            conditions.append(self._equals(table, target, at))
            if not compares_exactly(column):
                conditions.append(f"t.{quoted(target.name)}::text IS NOT DISTINCT FROM s.c{at}::text")
        return " AND ".join(conditions)

    def _equals(self, table: TargetTable, column: TargetColumn, at: int) -> str:
        held, staged = f"t.{quoted(column.name)}", f"s.c{at}"
        return f"{held} = {staged}" if table.has_primary_key else self.equals_or_both_null(held, staged)
