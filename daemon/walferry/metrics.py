"""What the daemon tells the outside about itself: its state and its Prometheus metrics."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Enum, Gauge, Histogram, ProcessCollector

from walferry.errors import WalferryError

State = Literal["starting", "standby", "snapshotting", "streaming", "retrying", "blocked", "stopping"]

_WORKING = ("snapshotting", "streaming")
_DELIVERY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 300, 3600)


class Metrics:
    def __init__(self, *, table_label: bool) -> None:
        self.state: State = "starting"
        self.error: WalferryError | None = None
        self.behind_since: float | None = None
        """When the source committed the transaction that the stream is at, while it is in a backlog."""
        self._unproven: State | None = None
        self.stream_is_open = self._blocked_while_working = False
        self._table_label = table_label

        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._state = Enum(
            "walferry_state", "What the daemon is doing.", states=get_args(State), registry=registry
        )
        self._blocked = Gauge("walferry_blocked", "Why the daemon is blocked.", ["reason"], registry=registry)
        self.restarts = Counter(
            "walferry_restarts", "Attempts that ended in an error.", ["reason"], registry=registry
        )
        self._records = Counter(
            "walferry_records",
            "Records committed to Kafka, tombstones aside.",
            ["table", "op"] if table_label else ["op"],
            registry=registry,
        )
        self.delivery_seconds = Histogram(
            "walferry_delivery_seconds",
            "From PostgreSQL's commit to Kafka's.",
            buckets=_DELIVERY_BUCKETS,
            registry=registry,
        )
        self._copy_progress = Gauge(
            "walferry_snapshot_progress_ratio",
            "How much of a table is copied, while it is being copied.",
            ["table"] if table_label else [],
            registry=registry,
        )
        self.copies_pending = self.sweeps_pending = 0
        self._gauge("snapshot_tables_pending", "Tables whose copy is unfinished.").set_function(
            lambda: self.copies_pending
        )
        self._gauge("sweeps_pending", "Tables whose sweep is unfinished.").set_function(
            lambda: self.sweeps_pending
        )
        self.lag_bytes = self._gauge("lag_bytes", "The server's WAL position minus the confirmed one.")
        self.lag_seconds = self._gauge("lag_seconds", "How far the pipeline is behind.")
        self.slot_retained_bytes = self._gauge("slot_retained_bytes", "WAL that the slot holds.")
        self.slot_safe_bytes = self._gauge(
            "slot_safe_bytes", "WAL that can be written before the slot is lost."
        )

    def _gauge(self, name: str, meaning: str) -> Gauge:
        gauge = Gauge(f"walferry_{name}", meaning, registry=self.registry)
        gauge.set(math.nan)
        return gauge

    def enter(self, state: State, error: WalferryError | None = None) -> None:
        if self.state == "stopping":
            return
        if state in _WORKING and self.state == "blocked" and self._blocked_while_working:
            # What blocked us lies further on, and an alert must not flap with each new try.
            self._unproven = state
            return
        if state not in _WORKING:
            self._blocked_while_working, self.stream_is_open = self.stream_is_open, False
        self._show(state, error)

    def made_progress(self) -> None:
        if self._unproven:
            self._show(self._unproven, None)

    def _show(self, state: State, error: WalferryError | None) -> None:
        self._blocked.clear()
        if state == "blocked" and error:
            self._blocked.labels(error.reason).set(1)
        self._state.state(state)
        self.error, self.state, self._unproven = error, state, None

    def count(self, counts: Mapping[tuple[str, str], int]) -> None:
        for (table, op), count in counts.items():
            self._records.labels(*((table, op) if self._table_label else (op,))).inc(count)

    def copy_progress(self, table: str, ratio: float | None) -> None:
        """None ends the table's series."""
        if not self._table_label:
            self._copy_progress.set(1 if ratio is None else ratio)
        elif ratio is not None:
            self._copy_progress.labels(table).set(ratio)
        else:
            with suppress(KeyError):
                self._copy_progress.remove(table)
