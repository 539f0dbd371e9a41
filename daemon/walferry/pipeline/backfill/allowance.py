"""How much the copies may have in hand, and how fast they may go."""

from collections.abc import Iterable

from walferry.clock import Clock
from walferry.pipeline.backfill.backfill import Job
from walferry.postgres.ranges import ChunkSizer

_ALL_BYTES = 20 << 20
_LARGEST_CHUNK_BYTES = 5 << 20  # the stream waits while the loop publishes one
_MOST_CHUNKS = 64
_CREDIT_SECONDS = 0.2  # of a rest, this much may be made up for under a limit on the rate


class Allowance:
    def __init__(self, workers: int, rows_per_second: int, clock: Clock) -> None:
        self.workers = workers
        self.chunk_bytes = min(_LARGEST_CHUNK_BYTES, _ALL_BYTES // (workers + 2))
        self._rate, self._clock = rows_per_second, clock
        self._not_before = 0.0

    def sizer(self) -> ChunkSizer:
        return ChunkSizer(self.chunk_bytes, max(1, int(self._rate * _CREDIT_SECONDS)) if self._rate else None)

    def has_room(self, jobs: Iterable[Job]) -> bool:
        """A chunk that is being read counts with its whole budget, since its size is not known yet."""
        sizes = [
            job.future.result().chunk.size
            if job.future.done() and not job.future.exception()
            else self.chunk_bytes
            for job in jobs
        ]
        if self._rate:
            return not sizes and self._clock.monotonic() >= self._not_before
        return len(sizes) < _MOST_CHUNKS and sum(sizes) + self.chunk_bytes <= _ALL_BYTES

    def note_rows(self, count: int) -> None:
        if self._rate:
            self._not_before = (
                max(self._not_before, self._clock.monotonic() - _CREDIT_SECONDS) + count / self._rate
            )
