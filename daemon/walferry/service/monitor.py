"""Measures the lag and the slot on a connection of its own, so that the figures outlive any attempt."""

import math
import threading
import time

import psycopg
import structlog

from walferry.errors import WalferryError
from walferry.metrics import Metrics
from walferry.postgres import server
from walferry.postgres.connections import Connection, Connections
from walferry.replication import Slot
from walferry.service.history import SAMPLE_SECONDS, History
from walferry.service.lag import LagClock
from walferry.settings import Settings
from walferry.table_status import TableStatus

log = structlog.get_logger()


class Monitor:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.confirmed_lsn: int | None = None
        self.lag_bytes: int | None = None
        self.wal_end: int | None = None
        self.slot_bytes = (0, math.nan)
        """The WAL that the slot holds, and how much more it may hold. The second is NaN without a slot."""
        self.history = History()
        self._settings, self._metrics = settings, metrics
        self._clock = LagClock(time.monotonic(), grace=2 * settings.check_seconds)
        metrics.lag_seconds.set_function(self.lag_seconds)
        metrics.paused_held_bytes.set_function(self.most_held_bytes)

    def lag_seconds(self) -> float:
        # Samples begin with this process, so only the stream knows the age of an older backlog.
        behind_since = self._metrics.behind_since
        return max(self._clock.seconds(time.monotonic()), time.time() - behind_since if behind_since else 0)

    def held_bytes(self, table: TableStatus) -> int | None:
        """The WAL that the slot keeps for a paused table."""
        if table.paused_lsn is None or self.wal_end is None:
            return None
        return max(0, self.wal_end - table.paused_lsn)

    def most_held_bytes(self) -> int:
        return max((self.held_bytes(table) or 0 for table in self._metrics.tables.values()), default=0)

    def run(self, stop: threading.Event) -> None:
        # A thread of its own, since the plots must go on while PostgreSQL keeps this one waiting.
        threading.Thread(target=self._keep_history, args=(stop,), name="history", daemon=True).start()
        while not stop.is_set():
            try:
                with Connections(self._settings) as connections:
                    connection = connections.sql()
                    self._sample(connection)
                    while not stop.wait(self._settings.check_seconds) and not connections.is_guess:
                        self._sample(connection)
            except (psycopg.Error, WalferryError) as error:
                # The pipeline meets the same fault, and explains it.
                log.debug("the lag could not be measured", why=type(error).__name__)
                stop.wait(self._settings.check_seconds)

    def _keep_history(self, stop: threading.Event) -> None:
        metrics = self._metrics
        while not stop.is_set():
            self.history.add(
                time.monotonic(), self.lag_seconds(), metrics.records_total, metrics.records_by_table
            )
            stop.wait(SAMPLE_SECONDS)

    def _sample(self, connection: Connection) -> None:
        metrics = self._metrics
        slot, wal_end = server.slot(connection, self._settings.slot), server.wal_end(connection)
        if slot and slot.confirmed_flush_lsn:
            self.confirmed_lsn = slot.confirmed_flush_lsn
        if self.confirmed_lsn is not None:
            self._clock.sample(time.monotonic(), wal_end, self.confirmed_lsn)
            self.lag_bytes = max(0, wal_end - self.confirmed_lsn)
            metrics.lag_bytes.set(self.lag_bytes)
        retained, safe = (
            max(0, wal_end - slot.restart_lsn) if slot and slot.restart_lsn else 0,
            _safe_bytes(slot),
        )
        self.wal_end, self.slot_bytes = wal_end, (retained, safe)
        metrics.slot_retained_bytes.set(retained)
        metrics.slot_safe_bytes.set(safe)


def _safe_bytes(slot: Slot | None) -> float:
    if slot is None:
        return math.nan
    if slot.invalidation_reason:
        return 0
    return math.inf if slot.safe_wal_size is None else max(0, slot.safe_wal_size)
