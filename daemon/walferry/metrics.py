"""What the daemon tells the outside about itself: its state and its Prometheus metrics."""

import math
import time
from collections import Counter as Counts
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Enum, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from walferry.errors import WalferryError
from walferry.table_status import TABLE_STATES, TableStatus

State = Literal["starting", "standby", "snapshotting", "streaming", "retrying", "blocked", "stopping"]

_WORKING = ("snapshotting", "streaming")
_DELIVERY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 300, 3600)


class _RecordCounter(Collector):
    """A counter for thousands of tables. Each series of the library's own would take over 500 bytes."""

    def __init__(self, *, table_label: bool) -> None:
        self._table_label = table_label
        self._series: defaultdict[str, dict[str, tuple[int, float]]] = defaultdict(dict)
        """The count and the time of its creation, by operation and then by table."""
        [usual] = Counter("usual", "", registry=None).collect()
        self._shows_creation = len(usual.samples) > 1  # PROMETHEUS_DISABLE_CREATED_SERIES turns that off

    def add(self, counts: Mapping[tuple[str, str], int]) -> None:
        now = time.time()
        for (table, op), count in counts.items():
            label = table if self._table_label else ""
            earlier, created = self._series[op].get(label, (0, now))
            self._series[op][label] = earlier + count, created

    def forget(self, table: str) -> None:
        for by_table in self._series.values():
            by_table.pop(table, None)

    def collect(self) -> Iterable[CounterMetricFamily]:
        labels = ["table", "op"] if self._table_label else ["op"]
        meaning = "Records committed to Kafka, tombstones aside."
        family = CounterMetricFamily("walferry_records", meaning, labels=labels)
        for op, by_table in self._series.copy().items():  # the loop goes on counting meanwhile
            for table, (count, created) in by_table.copy().items():
                values = [table, op] if self._table_label else [op]
                family.add_metric(values, count, created if self._shows_creation else None)
        return [family]


class Metrics:
    def __init__(self, *, table_label: bool) -> None:
        self.state: State = "starting"
        self.error: WalferryError | None = None
        """What the state is due to. While only some tables have a fault, it is the first one's."""
        self.tables: Mapping[int, TableStatus] = {}
        """Never changed in place, so that any thread may read it."""
        self.records_by_table: Counts[str] = Counts()
        self.records_total = 0
        self._phase: State = "starting"
        self._phase_error: WalferryError | None = None
        self._table_errors: Sequence[WalferryError] = ()
        self._reasons: set[str] = set()
        self._names: dict[int, str] = {}
        self._namesakes: Counts[str] = Counts()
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
        self._records = _RecordCounter(table_label=table_label)
        registry.register(self._records)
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
        self._tables = Gauge("walferry_tables", "Tables in each state.", ["state"], registry=registry)
        for state in TABLE_STATES:
            self._tables.labels(state)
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
        self.paused_held_bytes = self._gauge("paused_held_bytes", "The most WAL that a paused table holds.")
        self.slot_safe_bytes = self._gauge(
            "slot_safe_bytes", "WAL that can be written before the slot is lost."
        )

    def _gauge(self, name: str, meaning: str) -> Gauge:
        gauge = Gauge(f"walferry_{name}", meaning, registry=self.registry)
        gauge.set(math.nan)
        return gauge

    @property
    def blocker(self) -> WalferryError | None:
        """What stops every table, until an attempt has got past it."""
        return self._phase_error if self._phase == "blocked" else None

    def enter(self, state: State, error: WalferryError | None = None) -> None:
        if self._phase == "stopping":
            return
        if state in _WORKING and self._phase == "blocked" and self._blocked_while_working:
            # What blocked us lies further on, and an alert must not flap with each new try.
            self._unproven = state
            return
        if state not in _WORKING:
            self._blocked_while_working, self.stream_is_open = self.stream_is_open, False
        self._phase, self._phase_error, self._unproven = state, error, None
        if state == "standby":  # what a former leader knew of its tables would keep alerts firing
            self.copies_pending = self.sweeps_pending = 0
            self.show_tables(dict.fromkeys(self.tables), ())
        self._show()

    def made_progress(self) -> None:
        if self._unproven:
            self._phase, self._phase_error, self._unproven = self._unproven, None, None
            self._show()

    def count(self, counts: Mapping[tuple[str, str], int]) -> None:
        self._records.add(counts)
        for (table, _), count in counts.items():
            self.records_by_table[table] += count
            self.records_total += count

    def show_tables(self, changed: Mapping[int, TableStatus | None], errors: Sequence[WalferryError]) -> None:
        """None takes a table off the list. `errors` are the faults of all the tables."""
        tables = dict(self.tables)
        for oid, status in changed.items():
            if before := tables.pop(oid, None):
                self._tables.labels(before.state).dec()
            if (
                before
                and before.progress
                and not (status and status.progress and status.table == before.table)
            ):
                self._show_progress(before.table, None)
            if status:
                tables[oid] = status
                self._tables.labels(status.state).inc()
            if status and status.progress:
                self._show_progress(status.table, status.progress)
        self.tables, self._table_errors = tables, errors
        self._show()

    def name_tables(self, changed: Mapping[int, str | None], counted: Iterable[str]) -> None:
        """None forgets a table. A name's series end when no table has it, even if it was just `counted`."""
        former = [self._names.pop(oid) for oid in changed if oid in self._names]
        named = {oid: name for oid, name in changed.items() if name}
        self._names |= named
        self._namesakes.update(named.values())
        self._namesakes.subtract(former)
        for name in {name for name in (*former, *counted) if not self._namesakes[name]}:
            del self._namesakes[name], self.records_by_table[name]
            self._records.forget(name)

    def _show(self) -> None:
        errors = self._table_errors if self._phase in _WORKING else [self.blocker] if self.blocker else []
        reasons = {error.reason for error in errors}
        for reason in reasons - self._reasons:
            self._blocked.labels(reason).set(1)
        for reason in self._reasons - reasons:
            self._blocked.remove(reason)
        state: State = "blocked" if errors else self._phase
        self._state.state(state)
        self.error, self.state, self._reasons = errors[0] if errors else self._phase_error, state, reasons

    def _show_progress(self, table: str, ratio: float | None) -> None:
        """None ends the table's series."""
        if not self._table_label:
            self._copy_progress.set(1 if ratio is None else ratio)
        elif ratio is not None:
            self._copy_progress.labels(table).set(ratio)
        else:
            with suppress(KeyError):
                self._copy_progress.remove(table)
