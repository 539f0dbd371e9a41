"""Turning samples into figures: the seconds of lag, and the history that the page plots. No I/O."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from walferry.health.assessment import STALE_SECONDS

SAMPLE_SECONDS = 2
KEPT_SECONDS = 600
_TABLE_RATE_SECONDS = 10
_MOST_POSITIONS = 4096


class LagClock:
    """Measures the lag as the age of the oldest sampled WAL position that has not been confirmed yet.

    The obvious measure, the age of the last commit, would keep growing on an idle database.
    """

    def __init__(self) -> None:
        self._unconfirmed: deque[tuple[float, int]] = deque()
        self._previous: tuple[float, int] | None = None

    def lag_at(self, now: float, wal_end: int, confirmed: int) -> float:
        """Takes a sample, and returns the lag in seconds."""
        written_at = now
        if self._previous:
            # WAL that appeared while nobody looked, and of which none is confirmed, may be that old.
            previous_at, previous_end = self._previous
            if now - previous_at > STALE_SECONDS and confirmed <= previous_end:
                written_at = previous_at
        self._previous = (now, wal_end)

        positions = self._unconfirmed
        while positions and positions[-1][1] > wal_end:  # from another server's history
            positions.pop()
        if not positions or positions[-1][1] < wal_end:
            positions.append((written_at, wal_end))
        while positions and positions[0][1] <= confirmed:
            positions.popleft()
        if len(positions) > _MOST_POSITIONS:
            positions = self._unconfirmed = deque(list(positions)[::2])
        return now - positions[0][0] if positions else 0


class Point(NamedTuple):
    """One moment in the page's plots. The lag is None if it was unknown."""

    at: float
    lag_seconds: float | None
    records_per_second: float


class History:
    """The lag and the rates of the last minutes, so that a page has its plots as soon as it opens.

    One thread adds points. Any thread may read the attributes, since they are replaced whole.
    """

    def __init__(self) -> None:
        self.points: tuple[Point, ...] = ()
        self.table_rates: Mapping[str, float] = {}
        """Records a second for each table that has had any records lately."""
        self._total = 0
        self._counts: deque[tuple[float, dict[str, int]]] = deque()

    def is_due(self, now: float) -> bool:
        return not self.points or now - self.points[-1].at >= SAMPLE_SECONDS

    def add(self, now: float, lag_seconds: float | None, total: int, by_table: Mapping[str, int]) -> None:
        """`total` and `by_table` count all the records since the process started."""
        rate = (total - self._total) / (now - self.points[-1].at) if self.points else 0
        kept = (point for point in self.points if point.at >= now - KEPT_SECONDS)
        self.points, self._total = (*kept, Point(now, lag_seconds, rate)), total

        counts = dict(by_table)
        while len(self._counts) > 1 and self._counts[1][0] <= now - _TABLE_RATE_SECONDS:
            self._counts.popleft()
        if self._counts:
            then, earlier = self._counts[0]
            gains = ((table, count - earlier.get(table, 0)) for table, count in counts.items())
            self.table_rates = {table: gain / (now - then) for table, gain in gains if gain > 0}
        self._counts.append((now, counts))
