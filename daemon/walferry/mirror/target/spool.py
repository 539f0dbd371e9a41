"""Holds the rows of tables that are being reloaded, in a scratch file.

A topic has records of every definition that its table has had. The daemon keeps only this promise about them:
once its remedy has ended, the last record of each key has the row's values under the columns' names. Earlier
records may not even fit today's types. So a reload first finds each key's last row here, where nothing is
converted, and only then writes those rows to the target. The target's table never goes back to an earlier
definition, which would cost the user's indexes and views.
"""

import hashlib
import pickle
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from operator import itemgetter

from walferry.consumer import UNAVAILABLE, ColumnSchema, TableSchema
from walferry.mirror.model.folding import PART_BYTES, VALUE_BYTES, Row, Writes, completed, key_positions
from walferry.scratch_database import explaining_failures, open_scratch_database

_ROWS = """
    CREATE TABLE rows (table_id INTEGER, key TEXT, definition INTEGER, row BLOB);
    CREATE INDEX by_key ON rows (table_id, key);
    CREATE INDEX by_table ON rows (table_id)"""
_ONE_ROW = "FROM rows INDEXED BY by_key WHERE table_id = ? AND key = ? LIMIT 1"


class Spool:
    """Takes writes under any definition of a table, and gives back its rows under the last one."""

    def __init__(self) -> None:
        self.incomplete: set[int] = set()
        """The tables without a key in which a change did not find its row."""
        self._definitions: dict[int, list[TableSchema]] = {}

    @cached_property
    def _file(self) -> sqlite3.Connection:
        return open_scratch_database(_ROWS)

    def close(self) -> None:
        if "_file" in vars(self):
            self._file.close()

    def empty(self, table_id: int) -> None:
        self.incomplete.discard(table_id)
        self._definitions.pop(table_id, None)
        with _explained():
            self._file.execute("DELETE FROM rows WHERE table_id = ?", [table_id])

    def write(self, writes: Writes) -> None:
        table = writes.table
        if table not in self._definitions.setdefault(table.id, []):
            self._definitions[table.id].append(table)
        with _explained():
            if table.key:
                self._write_keyed(writes)
            else:
                self._insert(table, [(_image(table.columns, row), row) for row in writes.rows])
                found = self._delete(table, [_image(table.columns, row) for row in writes.deleted])
                if writes.is_incomplete or found < len(writes.deleted):
                    self.incomplete.add(table.id)

    def retyped(self, table: TableSchema) -> set[int]:
        """The numbers of the columns that had another type in some of the table's records."""
        numbers = set()
        for old in self._definitions.get(table.id, ()):
            if old.columns != table.columns:
                for column, at in zip(table.columns, _places(old, table), strict=True):
                    if at is not None and old.columns[at].type.sql != column.type.sql:
                        numbers.add(column.number)
        return numbers

    def parts(self, table: TableSchema) -> Iterator[Writes]:
        """The table's rows, in parts of a bounded size. Those that had another key are left out."""
        converters = {
            index: _converter(definition, table)
            for index, definition in enumerate(self._definitions.get(table.id, ()))
            if definition.key == table.key
        }
        part: list[Row] = []
        size = 0
        query = "SELECT definition, row FROM rows INDEXED BY by_table WHERE table_id = ? ORDER BY rowid"
        with _explained():
            for index, data in self._file.execute(query, [table.id]):
                if index in converters:
                    part.append(converters[index](pickle.loads(data)))
                    size += len(data) + len(table.columns) * VALUE_BYTES
                if size >= PART_BYTES:
                    yield _writes(table, part)
                    part, size = [], 0
        if part:
            yield _writes(table, part)

    def _write_keyed(self, writes: Writes) -> None:
        table, positions = writes.table, key_positions(writes.table)
        columns = [table.columns[at] for at in positions]
        rows = list(writes.rows)
        for row, holder in writes.partial:
            earlier = None if holder is None else self._find(table, _key_text(columns, holder))
            rows.append(row if earlier is None else completed(row, earlier))
        entries = [(_key_text(columns, [row[at] for at in positions]), row) for row in rows]
        self._delete(
            table, [*(_key_text(columns, key) for key in writes.deleted), *(key for key, _ in entries)]
        )
        self._insert(table, entries)

    def _find(self, table: TableSchema, key: str) -> Row | None:
        found = self._file.execute(f"SELECT definition, row {_ONE_ROW}", [table.id, key]).fetchone()
        return (
            _converter(self._definitions[table.id][found[0]], table)(pickle.loads(found[1]))
            if found
            else None
        )

    def _insert(self, table: TableSchema, entries: Sequence[tuple[str, Row]]) -> None:
        index = self._definitions[table.id].index(table)
        values = ((table.id, key, index, pickle.dumps(row)) for key, row in entries)
        self._file.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", values)

    def _delete(self, table: TableSchema, keys: Sequence[str]) -> int:
        statement = f"DELETE FROM rows WHERE rowid = (SELECT rowid {_ONE_ROW})"
        return self._file.executemany(statement, ((table.id, key) for key in keys)).rowcount if keys else 0


def _explained() -> AbstractContextManager[None]:
    return explaining_failures("a table is reloaded", "that table's rows")


def _writes(table: TableSchema, rows: list[Row]) -> Writes:
    whole = [row for row in rows if UNAVAILABLE not in row]
    partial = [row for row in rows if UNAVAILABLE in row] if len(whole) < len(rows) else []
    return Writes(table, [], whole, [(row, None) for row in partial], probably_new=True)


def _key_text(columns: Sequence[ColumnSchema], key: Sequence[object]) -> str:
    """Keys are told apart as their records write them, and not as any type would compare them."""
    return ascii(
        [None if value is None else column.text(value) for column, value in zip(columns, key, strict=True)]
    )


def _image(columns: Sequence[ColumnSchema], row: Row) -> str:
    """What identifies a row without a key. It stays the same when a column is added with no value."""
    values = [
        (column.number, column.text(value))
        for column, value in zip(columns, row, strict=True)
        if value is not None
    ]
    return hashlib.blake2b(ascii(values).encode(), digest_size=16).hexdigest()


def _converter(old: TableSchema, new: TableSchema) -> Callable[[Row], Row]:
    """A function from a row of one definition to a row of another."""
    if old.columns == new.columns:
        return tuple
    readers = [_reader(old, at, column) for column, at in zip(new.columns, _places(old, new), strict=True)]
    return lambda row: tuple(read(row) for read in readers)


def _places(old: TableSchema, new: TableSchema) -> list[int | None]:
    """Where each of the new columns is in an old row, if it is there."""
    by_name = {column.name: at for at, column in enumerate(old.columns)}
    # A renamed column is found by its number, for a daemon that may not publish the rows again.
    names = {column.name for column in new.columns}
    renamed = {column.number: at for at, column in enumerate(old.columns) if column.name not in names}
    if old.is_guess:
        renamed = {}
    return [by_name.get(column.name, renamed.get(column.number)) for column in new.columns]


def _reader(old: TableSchema, at: int | None, column: ColumnSchema) -> Callable[[Row], object]:
    """A function that takes the column's value from an old row. A value of another type is given as text."""
    if at is None:
        return lambda _row: None
    earlier = old.columns[at]
    if earlier.type.name == column.type.name:
        return itemgetter(at)
    return lambda row: row[at] if row[at] is None or row[at] is UNAVAILABLE else earlier.text(row[at])
