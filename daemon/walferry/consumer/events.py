"""What a consumer is given: changes to rows and to tables, and the transactions that hold them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from typing import Any, Literal

import msgspec

from walferry.consumer.tables import TableSchema
from walferry.protocol import LSN
from walferry.records.header import commit_time_of, lsn_of

Values = tuple[Any, ...]
GONE_PAST = (
    "the consumer has gone past this transaction or batch, and its events are not kept:"
    " read them inside the loop, as with list(transaction)"
)


class Stopped(Exception):
    """`Consumer.stop` was called inside a transaction. Roll back what you have applied of it."""


class _Positioned:
    """An event that stands at a position in the source's stream."""

    __slots__ = ()
    header: bytes

    @property
    def lsn(self) -> LSN | None:
        """Where its transaction committed. For a copied row or a sweep's delete, where it was published."""
        return LSN(lsn_of(self.header)) if self.header else None

    @property
    def commit_time(self) -> datetime | None:
        """None if it belongs to no transaction of the source."""
        return commit_time_of(self.header)


class Change(_Positioned, msgspec.Struct, gc=False, eq=False):
    """A change to one row."""

    table: TableSchema
    op: Literal["read", "insert", "update", "delete"]
    """`read` is a copied row. If the table has a key, treat all but `delete` as an upsert."""
    values: Values | None
    """The new row, in the order of `table.columns`. A delete has none."""
    old_values: Values | None = None
    """The old row, under REPLICA IDENTITY FULL."""
    old_key: Values | None = None
    """The key of a deleted row, or the former key if an update changed it, in the order of `table.key`."""
    partial: bool = False
    """Whether a value is UNAVAILABLE. For such a column, keep the value that you already have."""
    size: int = 0
    """The size of its record, in bytes."""
    reread: tuple[str, ...] = ()
    """The columns that the update left unchanged, and whose values were read from the table afterwards."""
    header: bytes = b""
    """Its record's order header, which a record from before CONSUMER_METADATA lacks."""

    def __eq__(self, other: object) -> bool:
        """Two changes are equal if they do the same, wherever they are in the stream."""
        if not isinstance(other, Change):
            return NotImplemented
        compared = (name for name in self.__struct_fields__ if name != "header")
        return all(getattr(self, name) == getattr(other, name) for name in compared)

    @property
    def row(self) -> dict[str, Any] | None:
        """`values` by their columns' names."""
        return self._named(self.values)

    @property
    def old_row(self) -> dict[str, Any] | None:
        return self._named(self.old_values)

    @property
    def key(self) -> Values:
        """The key of the new row, or of the deleted one."""
        row = self.row
        return (self.old_key or ()) if row is None else tuple(row[name] for name in self.table.key)

    def _named(self, values: Values | None) -> dict[str, Any] | None:
        if values is None:
            return None
        return {column.name: value for column, value in zip(self.table.columns, values, strict=True)}


@dataclass(frozen=True, slots=True)
class SchemaChange:
    """A table appeared (`old` is None), was altered or renamed, or is no longer published (`new` is None).

    `new` may take a name that another table still holds. That table's own SchemaChange follows.
    """

    old: TableSchema | None
    new: TableSchema | None


@dataclass(frozen=True, slots=True)
class Truncation(_Positioned):
    """Forget every row of the table."""

    table: TableSchema
    header: bytes = field(default=b"", kw_only=True, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Rebuild(Truncation):
    """Forget every row of the table, since its topic is read again. The rows follow in the same batch."""

    reason: str


Event = Change | SchemaChange | Truncation


class TransactionBatch:
    """Whole transactions, in commit order. It can be iterated once, and is never held in memory."""

    def __init__(self, events: Iterator[Event]) -> None:
        self._is_passed = False
        self._events = chain(events, iter(self._end, None))

    def __iter__(self) -> Iterator[Event]:
        self._check()
        return self._events

    def _end(self) -> None:
        """An iterator that was taken in time must not end quietly after the loop has drained it."""
        self._check()

    def _pass(self) -> None:
        """Called when the consumer's loop goes on, and discards what was not read."""
        self._is_passed = True

    def _check(self) -> None:
        if self._is_passed:
            raise RuntimeError(GONE_PAST)


class Transaction(TransactionBatch):
    """One transaction of the source, or else a group of copied rows, sweep deletes or schema changes."""

    lsn: LSN
    """Where it committed. For a group, the position of the stream when the group was published."""
    commit_time: datetime | None
    """None for a group, which is not a transaction of the source."""

    def __init__(self, events: Iterator[Event], lsn: LSN, commit_time: datetime | None) -> None:
        super().__init__(events)
        self.lsn, self.commit_time = lsn, commit_time
