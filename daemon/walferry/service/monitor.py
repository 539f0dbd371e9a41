"""Samples the source's WAL and the slot on a connection of its own, which outlives any attempt."""

import threading
import time
from dataclasses import replace

import psycopg

from walferry.errors import WalferryError
from walferry.health.facts import Facts, SourceSample
from walferry.pipeline.diagnostics import slot_facts
from walferry.postgres import server
from walferry.postgres.connections import Connection, Connections
from walferry.service import error_policy
from walferry.service.measurements import SAMPLE_SECONDS, LagClock
from walferry.settings import Settings


class Monitor:
    """Its own thread takes the samples, and any thread may ask for the latest."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._clock = LagClock()
        self._sampled_at = time.monotonic()
        self._confirmed_lsn: int | None = None
        self._moved_at = self._sampled_at
        self._latest: SourceSample | WalferryError | None = None

    def add_to(self, facts: Facts, behind_since: float | None) -> Facts:
        """Samples begin with this process, so only the stream's `behind_since` shows an older backlog."""
        facts = replace(facts, pause_wal_limit=self._settings.pause_wal_limit)
        latest, age = self._latest, time.monotonic() - self._sampled_at
        if not isinstance(latest, SourceSample):
            return replace(facts, unsampled_seconds=age, sampling_error=latest)
        lag = latest.lag_seconds
        if lag is not None and behind_since:
            lag = max(lag, time.time() - behind_since)
        return replace(facts, unsampled_seconds=age, sample=replace(latest, lag_seconds=lag, age_seconds=age))

    def run(self, stop: threading.Event) -> None:
        interval = min(self._settings.check_seconds, SAMPLE_SECONDS)
        while not stop.is_set():
            try:
                with Connections(self._settings) as connections:
                    connection = connections.sql()
                    self._sample(connection)
                    while not stop.wait(interval) and not connections.is_guess:
                        self._sample(connection)
            except (psycopg.Error, WalferryError) as failure:
                self._latest = error_policy.explain(failure)
                stop.wait(interval)

    def _sample(self, connection: Connection) -> None:
        slot = slot_facts(server.slot(connection, self._settings.slot))
        wal_end, now = server.wal_end(connection), time.monotonic()
        if slot is None or slot.confirmed_lsn is None:
            sample = SourceSample(wal_end, slot)
        else:
            if slot.confirmed_lsn != self._confirmed_lsn:
                self._confirmed_lsn, self._moved_at = slot.confirmed_lsn, now
            lag = self._clock.lag_at(now, wal_end, slot.confirmed_lsn)
            sample = SourceSample(wal_end, slot, lag, unmoved_seconds=min(lag, now - self._moved_at))
            if sample.unmoved_seconds:
                server.flush_cut_record(connection, wal_end)
        self._latest, self._sampled_at = sample, now
