"""The first copy, which reads the snapshot that a new slot exports while the stream waits at its start."""

from collections.abc import Callable, Collection

import structlog

from walferry.clock import Clock

log = structlog.get_logger()


class FirstCopy:
    def __init__(
        self, snapshot: str, oids: Collection[int], seconds: float, release: Callable[[], None], clock: Clock
    ) -> None:
        """`release` ends the transaction that keeps the snapshot."""
        self._clock = clock
        self.snapshot, self.release = snapshot, release
        self.tables = dict.fromkeys(oids)
        """Those that are still to be copied under it."""
        self._deadline = self._clock.monotonic() + seconds
        log.info("copying tables", tables=len(oids))

    def is_going_on(self) -> bool:
        """What is left when its time is up becomes an ordinary backfill."""
        if self.tables and self._clock.monotonic() >= self._deadline:
            log.info("the first copy goes on beside the stream", tables=len(self.tables))
            self.tables.clear()
        return bool(self.tables)
