"""Reduces a sequence of changes to the fewest rows to write and keys to delete. No I/O.

This is called *folding*. For example, an insert and two updates of one key fold into one row.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from walferry.consumer import UNAVAILABLE, Change, ColumnSchema, TableSchema

Row = tuple[Any, ...]

PART_BYTES = 16 << 20
"""How much is held in memory before it is written."""
VALUE_BYTES = 40
"""What Python adds to each value, which outweighs a record in a compact format."""

# Two values of one of these types are equal only if they are written alike, in Python and in SQL.
_EXACT_TYPES = {
    *("bool", "int2", "int4", "int8", "oid", "uuid", "bytea", "text", "varchar", "name"),
    *("date", "timestamp", "timestamptz"),
}


def compares_exactly(column: ColumnSchema) -> bool:
    """Whether two values of the column are equal only if they are written alike.

    That is false for a numeric, for example: 1.0 equals 1.00, although the topic holds them as two keys.
    """
    return column.type.kind == "enum" or (column.type.builtin and column.type.name in _EXACT_TYPES)


def key_positions(table: TableSchema) -> list[int]:
    names = [column.name for column in table.columns]
    return [names.index(name) for name in table.key]


def keys_compare_exactly(table: TableSchema) -> bool:
    return all(compares_exactly(table.columns[at]) for at in key_positions(table))


@dataclass(frozen=True)
class Writes:
    """The net effect of some changes on one table. If it has a key, each key has at most one row here."""

    table: TableSchema
    deleted: list[Row]
    """Keys to delete before the rows are written. For a keyless table, whole rows to delete afterwards."""
    rows: list[Row]
    partial: list[tuple[Row, Row | None]]
    """Rows with an UNAVAILABLE value, each with the key of the row in the target that has the value. That
    key is None if the row was deleted."""
    probably_new: bool = False
    """The source inserted or copied each row, so the target is unlikely to have its key yet."""
    is_incomplete: bool = False
    """A change to a table without a key did not say which row it replaces."""
    changes: Sequence[Change] = ()
    """The changes themselves, for a table that may have a history."""

    def __len__(self) -> int:
        return len(self.deleted) + len(self.rows) + len(self.partial)

    @property
    def all_rows(self) -> list[Row]:
        """`rows`, and then those of `partial`."""
        return self.rows + [row for row, _ in self.partial] if self.partial else self.rows

    def values(self, at: int) -> list[Any]:
        """The values that the rows have for one column, without the nulls."""
        values = map(itemgetter(at), self.all_rows)
        return [value for value in values if value is not None and value is not UNAVAILABLE]

    def first(self, count: int) -> "Writes":
        """Only the first `count` writes, counting `deleted`, then `rows`, then `partial`."""
        deleted = self.deleted[:count]
        rows = self.rows[: count - len(deleted)]
        partial = self.partial[: count - len(deleted) - len(rows)]
        return replace(self, deleted=deleted, rows=rows, partial=partial)

    def last_key(self) -> dict[str, Any]:
        """The key of the last write, by its columns' names."""
        if rows := self.all_rows:
            return {self.table.columns[at].name: rows[-1][at] for at in key_positions(self.table)}
        return dict(zip(self.table.key, self.deleted[-1], strict=True))


class KeyedFold:
    """Folds the changes of a table with a key, by keeping the last row of each key."""

    def __init__(self, table: TableSchema) -> None:
        self._table = table
        self._positions = positions = key_positions(table)
        self._of_row: Callable[[Row], Hashable] = itemgetter(*positions)
        self._of_key: Callable[[Row], Hashable] = itemgetter(*range(len(positions)))
        if not keys_compare_exactly(table):
            # Such a key may also hold a list, which has no hash, or NaN, which does not equal itself.
            self._of_row, self._of_key = lambda row: repr(self._key(row)), repr
        self._rows: dict[Hashable, Row] = {}
        self._deleted: dict[Hashable, Row] = {}
        self._holders: dict[Hashable, Row | None] = {}
        self._has_updates = False

    def add(self, change: Change) -> None:
        row = change.values
        if change.op == "update":
            self._has_updates = True
        if row is not None and change.old_key is None and not change.partial and not self._holders:
            self._rows[self._of_row(row)] = row
            return
        old_key = change.old_key or self._key(row or ())
        old = self._of_key(old_key)
        earlier, holder = self._rows.pop(old, None), self._holders.pop(old, None)
        if earlier is None and old not in self._deleted:
            holder = old_key
        if change.old_key is not None:
            self._deleted[old] = old_key
        if row is None:
            return
        new = self._of_row(row)
        if change.partial and earlier is not None:
            row = completed(row, earlier)
        self._rows[new] = row
        if change.partial and any(value is UNAVAILABLE for value in row):
            self._holders[new] = holder
        else:
            self._holders.pop(new, None)

    def writes(self) -> Writes:
        partial = [(self._rows[key], holder) for key, holder in self._holders.items()]
        rows = [row for key, row in self._rows.items() if key not in self._holders]
        return Writes(self._table, list(self._deleted.values()), rows, partial, not self._has_updates)

    def _key(self, row: Row) -> Row:
        return tuple(row[at] for at in self._positions)


class KeylessFold:
    """Folds the changes of a table without a key.

    Equal rows are interchangeable, so it is enough to add every new row and then delete every old one.
    """

    def __init__(self, table: TableSchema) -> None:
        self._table = table
        self._rows: list[Row] = []
        self._deleted: list[Row] = []
        self._is_incomplete = False

    def add(self, change: Change) -> None:
        row, old = change.values, change.old_values
        if change.partial:
            row, old = keyless_rows(self._table, change)
        if change.op in ("update", "delete"):
            if old is None:
                self._is_incomplete = True
            else:
                self._deleted.append(old)
        if row is not None:
            self._rows.append(row)

    def writes(self) -> Writes:
        return Writes(self._table, self._deleted, self._rows, [], True, self._is_incomplete)


class RecordingFold:
    """Folds changes, and keeps each of them too."""

    def __init__(self, fold: KeyedFold | KeylessFold) -> None:
        self._fold = fold
        self._changes: list[Change] = []
        self.add = self._changes.append

    def writes(self) -> Writes:
        for change in self._changes:
            self._fold.add(change)
        return replace(self._fold.writes(), changes=self._changes)


Fold = KeyedFold | KeylessFold | RecordingFold


def fold_for(table: TableSchema, *, keeps_changes: bool = False) -> Fold:
    fold = KeyedFold(table) if table.key else KeylessFold(table)
    return RecordingFold(fold) if keeps_changes else fold


def keyless_rows(table: TableSchema, change: Change) -> tuple[Row | None, Row | None]:
    """The new row and the old one, with no value UNAVAILABLE."""
    row, old = change.values, change.old_values
    if not change.partial:
        return row, old
    nulls = (None,) * len(table.columns)
    old = old and completed(old, nulls)
    return row and completed(row, old or nulls), old


def completed(row: Row, earlier: Row) -> Row:
    """The row, with the large values that its update did not change taken from its earlier version."""
    return tuple(old if new is UNAVAILABLE else new for new, old in zip(row, earlier, strict=True))
