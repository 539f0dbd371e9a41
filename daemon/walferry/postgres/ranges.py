"""Ranges of tuple ids, and how large the next one to read should be. No I/O.

Pages do not bound bytes, since any amount of TOASTed data can stand behind one page. So a chunk is also
limited in rows and in bytes, and can end in the middle of a page.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from walferry.replication.copying import TIDS_IN_A_PAGE

LINE_OVERHEAD = 300
"""The bytes of Python's objects around each row."""

UNKNOWN_END = TIDS_IN_A_PAGE << 32
"""Beyond the last tuple id of any leaf."""

_CHUNK_SECONDS = 0.2  # a migration waits for as long as a chunk's read holds its lock
_FIRST_PAGES, _FIRST_ROWS = 8, 1000
_MOST_PAGES = 1024  # after a stretch of empty pages, the next ones may be full

Ranges = tuple[tuple[int, int], ...]


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(stop, result[-1][1]))
        elif start < stop:
            result.append((start, stop))
    return tuple(result)


def first_gap(ranges: Iterable[tuple[int, int]], end: int) -> range:
    """The first stretch below `end` that none of the ranges covers. It is empty if there is none."""
    start = 0
    for first, stop in merged(ranges):
        if first > start:
            return range(start, min(first, end))
        start = stop
    return range(start, end)


@dataclass(frozen=True)
class ChunkLimits:
    tids: range
    rows: int
    size: int
    """In bytes. A chunk has at least one row, however large."""


class ChunkSizer:
    """Learns from each chunk how many pages and rows fill the next one."""

    def __init__(self, size: int, most_rows: int | None = None) -> None:
        self._size, self._most_rows = size, most_rows or size
        self._pages, self._rows = _FIRST_PAGES, _FIRST_ROWS

    def limits(self, gap: range) -> ChunkLimits:
        stop = (gap.start // TIDS_IN_A_PAGE + self._pages) * TIDS_IN_A_PAGE
        return ChunkLimits(
            range(gap.start, min(stop, gap.stop)), min(self._rows, self._most_rows), self._size
        )

    def learn(self, tids: range, rows: int, size: int, seconds: float) -> None:
        """`size` is the most bytes that these rows took at any time."""
        pages = max(1, len(tids) / TIDS_IN_A_PAGE)
        fitting = min(self._pages * 8, _MOST_PAGES, pages * _CHUNK_SECONDS / max(seconds, 1e-4))
        if rows:
            self._rows = max(1, self._size * rows // max(size, 1))
            fitting = min(fitting, 0.85 * pages * min(self._rows, self._most_rows) / rows)
        self._pages = max(1, int(fitting))

    def shrink(self) -> None:
        self._pages = max(1, self._pages // 4)
