"""Turns a table's changes into versions of its rows, for its history. No I/O.

A *version* is a row with the time from which it was valid, the time until which it was, and the position of
the change that made it. Times are in microseconds since 1970. Of several changes to a row in one transaction,
only the last makes a version, since no reader of the source could see the others.

A copied row has no commit time, but only the time at which the daemon read it, and it may repeat the present
version. So changes are taken in *runs*, each of which is either all streamed or all copied.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from walferry.consumer import UNAVAILABLE, Change, TableSchema
from walferry.mirror.model.folding import Row, completed, key_positions, keyless_rows, keys_compare_exactly
from walferry.records import header

_VALUES, _FROM, _TO, _LSN, _HOLDER = range(5)  # a version while its run is read, as a list
_TRANSACTION = slice(0, header.ORDER.stop - len(header.LANDED))
_ORDINAL = slice(_TRANSACTION.stop, header.ORDER.stop)
_NOT_STREAMED = (header.LANDED, b"")


class Moment(NamedTuple):
    """When a change was made, and its position in the source's WAL."""

    time: int
    lsn: int


@dataclass
class Run:
    """What some changes do to a history. A row here has three more values: from, to and position."""

    is_copied: bool
    rows: list[Row] = field(default_factory=list)
    partial: list[tuple[Row, Row | None]] = field(default_factory=list)
    """Rows with an UNAVAILABLE value, each with the key whose present version has that value."""
    ends: list[Row] = field(default_factory=list)
    """The keys, or keyless rows, whose present versions end, each followed by the time and the position.
    A key is left out if its last row here begins at that moment, since such a row ends a version itself."""


@dataclass(frozen=True)
class Stretch:
    """Consecutive changes to one table that are either all streamed or all copied."""

    is_copied: bool
    first_header: bytes
    last_header: bytes
    has_reread_values: bool
    runs: list[Run]


def order_of(content: bytes) -> str:
    """Text that sorts as the records with these headers do. It is empty for a record without one."""
    return content[header.ORDER].decode()


def is_streamed(content: bytes) -> bool:
    return content[_ORDINAL] not in _NOT_STREAMED


def is_same_transaction(order: str, other: str) -> bool:
    return order[_TRANSACTION] == other[_TRANSACTION]


def moment_of(content: bytes, earliest: int = 0) -> Moment:
    if not content:
        return Moment(earliest, 0)
    return Moment(max(header.microseconds_of(content), earliest), header.lsn_of(content))


def stretches(table: TableSchema, changes: Iterable[Change]) -> list[Stretch]:
    """Cuts the changes wherever they turn from streamed to copied or back."""
    groups = groupby(changes, lambda change: change.header[_ORDINAL] in _NOT_STREAMED)
    return [_stretch(table, list(group), is_copied) for is_copied, group in groups]


def gives_table_rows(table: TableSchema, stretches: Sequence[Stretch]) -> bool:
    """Whether they are one run, whose versions that do not end are just the rows that folding gives."""
    runs = [run for stretch in stretches for run in stretch.runs]
    if len(runs) != 1 or (runs[0].is_copied and runs[0].partial):
        return False
    return bool(table.key) and keys_compare_exactly(table)


def _stretch(table: TableSchema, changes: Sequence[Change], is_copied: bool) -> Stretch:
    timed = _timed(changes, slice(None) if is_copied else _TRANSACTION)
    if not table.key:
        runs = [_keyless_run(table, timed, is_copied)]
    elif is_copied:
        runs = list(_copied_runs(table, timed))
    else:
        runs = [_streamed_run(table, timed)]
    has_reread_values = any(change.reread and not change.partial for change in changes)
    return Stretch(is_copied, changes[0].header, changes[-1].header, has_reread_values, runs)


_Timed = Iterable[tuple[Change, int, int]]


def _timed(changes: Iterable[Change], shared: slice) -> _Timed:
    """Each change with its time and position. Headers that agree in the part `shared` are read only once."""
    last, time, lsn = None, 0, 0
    for change in changes:
        part = change.header[shared]
        if part != last:
            last = part
            time, lsn = moment_of(change.header)
        yield change, time, lsn


def _key_readers(table: TableSchema) -> tuple[Callable[[Row], Row], Callable[[Row], Hashable]]:
    """A function from a row to its key, and one from a key to what tells it from the others."""
    positions = key_positions(table)
    first = positions[0]
    key_of = itemgetter(*positions) if len(positions) > 1 else itemgetter(slice(first, first + 1))
    return key_of, tuple if keys_compare_exactly(table) else repr


def _streamed_run(table: TableSchema, changes: _Timed) -> Run:
    run, (key_of, identity) = Run(is_copied=False), _key_readers(table)
    versions: list[list[Any]] = []
    present: dict[Hashable, list[Any] | None] = {}
    ends: list[tuple[Row, int, int]] = []  # one for each key of `present`, in its order

    def end(key: Row, time: int, lsn: int) -> tuple[Row | None, Row | None]:
        """Ends the key's version. Gives its values if this run made it, and the key that has the rest."""
        name = identity(key)
        if name not in present:
            ends.append((key, time, lsn))
            present[name] = None
            return None, key
        earlier, present[name] = present[name], None
        if earlier is None:
            return None, None
        earlier[_TO] = max(time, earlier[_FROM])
        values = earlier[_VALUES]
        if earlier[_LSN] == lsn:
            earlier[_VALUES] = None
        return values, earlier[_HOLDER]

    has_partial = False
    for change, time, lsn in changes:
        row = change.values
        key = () if row is None else key_of(row)
        earlier, holder = end(change.old_key or key, time, lsn)
        if row is None:
            continue
        if change.old_key:
            end(key, time, lsn)
        if change.partial:
            row, has_partial = completed(row, earlier or row), True
        present[identity(key)] = version = [row, time, None, lsn, holder]
        versions.append(version)
    for (key, time, lsn), last in zip(ends, present.values(), strict=True):
        if last is None or last[_FROM] != time or last[_LSN] != lsn:
            run.ends.append((*key, time, lsn))
    for row, begun, ended, lsn, holder in versions:
        if row is None:
            continue
        if has_partial and any(value is UNAVAILABLE for value in row):
            run.partial.append(((*row, begun, ended, lsn), holder))
        else:
            run.rows.append((*row, begun, ended, lsn))
    return run


def _copied_runs(table: TableSchema, changes: _Timed) -> Iterator[Run]:
    """A run has each key once, so that its row can be compared with the version before it."""
    key_of, identity = _key_readers(table)
    last: dict[Hashable, tuple[Change, int, int]] = {}

    def finished() -> Run:
        run = Run(is_copied=True)
        for change, time, lsn in last.values():
            if change.values is None:
                run.ends.append((*(change.old_key or ()), time, lsn))
            elif change.partial:
                run.partial.append(((*change.values, time, None, lsn), key_of(change.values)))
            else:
                run.rows.append((*change.values, time, None, lsn))
        last.clear()
        return run

    for change, time, lsn in changes:
        name = identity(change.old_key or key_of(change.values or ()))
        if name in last and last[name][1] != time:
            yield finished()
        last[name] = change, time, lsn
    yield finished()


def _keyless_run(table: TableSchema, changes: _Timed, is_copied: bool) -> Run:
    """Equal rows are interchangeable, so a change ends the latest version that equals its old row."""
    run = Run(is_copied)
    versions: list[list[Any]] = []
    present: defaultdict[str, list[list[Any]]] = defaultdict(list)
    indexed = 0  # the versions are indexed only once a change asks for one, since most such tables only grow
    for change, time, lsn in changes:
        row, old = keyless_rows(table, change)
        if old is not None and change.op in ("update", "delete"):
            for version in versions[indexed:]:
                present[repr(version[_VALUES])].append(version)
            indexed = len(versions)
            if equal := present.get(repr(old)):
                earlier = equal.pop()
                earlier[_TO] = max(time, earlier[_FROM])
                if earlier[_LSN] == lsn:
                    earlier[_VALUES] = None
            else:
                run.ends.append((*old, time, lsn))
        if row is not None:
            versions.append([row, time, None, lsn])
    run.rows = [(*row, begun, ended, lsn) for row, begun, ended, lsn in versions if row is not None]
    return run
