"""The mirror's state, its metrics and its HTTP routes."""

import json
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Literal, get_args

import structlog
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Enum,
    Gauge,
    ProcessCollector,
    generate_latest,
)

from walferry.consumer import Consumer, ConsumerProgress, WalferryError
from walferry.mirror.model.shapes import TableFault

log = structlog.get_logger()

MirrorState = Literal["starting", "standby", "mirroring", "retrying"]

_SCRAPE_PATIENCE_SECONDS, _ANSWER_SECONDS = 30, 0.5


class MirrorHealth:
    """The state that the mirror reports. The mirror's threads update it, and any thread may read it."""

    def __init__(self, *, table_label: bool) -> None:
        self.state: MirrorState = "starting"
        self.error: WalferryError | None = None
        self.rows = 0
        """How many rows the mirror has written or deleted, including those of the open transaction."""
        self.waiting: dict[str, TableFault] = {}
        """The tables that hold the others up, or that the others have gone on without."""
        self._consumer: Consumer | None = None
        self._committed: ConsumerProgress | None = None
        self._last: ConsumerProgress | None = None
        self._idle_since = time.monotonic()
        self._table_label = table_label
        self._scraped = threading.Event()

        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._state = Enum(
            "walferry_mirror_state",
            "What the mirror is doing.",
            states=get_args(MirrorState),
            registry=registry,
        )
        self._restarts = Counter(
            "walferry_mirror_restarts", "Attempts that ended in an outage.", ["reason"], registry=registry
        )
        self._rows = Counter(
            "walferry_mirror_rows",
            "Rows written or deleted in committed transactions of the target.",
            ["table"] if table_label else [],
            registry=registry,
        )
        self._waiting = Gauge(
            "walferry_mirror_table_waiting",
            "A table that the daemon has paused, or of which the target rejects a row.",
            ["table", "cause"],
            registry=registry,
        )
        self._checks = Counter("walferry_mirror_checks", "Comparisons with a topic.", registry=registry)
        self._differences = Counter(
            "walferry_mirror_differences", "Rows that differed from their topics.", registry=registry
        )
        self._gauge("lag_seconds", "How far the target is behind the topics.", self.lag_seconds)
        self._gauge(
            "lag_records", "Records that have not been read yet.", self._of(lambda now: now.records_behind)
        )
        self._gauge(
            "tables_inconsistent",
            "Tables that may differ from their source.",
            self._of(lambda now: len(now.inconsistent)),
        )

    @property
    def progress(self) -> ConsumerProgress | None:
        """How far the consumer has read. What is consistent or caught up is as of the last commit."""
        consumer, committed = self._consumer, self._committed
        read = consumer.progress if consumer else self._last
        if read is None:
            return None
        committed = committed or replace(read, caught_up=False)
        return replace(
            read, inconsistent=committed.inconsistent, caught_up=read.caught_up and committed.caught_up
        )

    def lag_seconds(self) -> float:
        """How far the target is behind. It keeps growing in an outage, when the true lag is unknown."""
        if self.state == "standby":
            return math.nan
        consumer = self._consumer
        if consumer:
            return consumer.progress.seconds_behind
        known = self._last.seconds_behind if self._last else 0
        return known + time.monotonic() - self._idle_since

    def enter(self, state: MirrorState, error: WalferryError | None = None) -> None:
        self._state.state(state)
        self.state, self.error = state, error
        if error:
            self._restarts.labels(error.reason).inc()

    def watch(self, consumer: Consumer | None) -> None:
        if self._consumer:
            self._last, self._idle_since = self._consumer.progress, time.monotonic()
        self._consumer = consumer

    def committed(self, written: Mapping[str, int], progress: ConsumerProgress) -> None:
        self._committed = progress
        self.enter("mirroring")
        for table, rows in written.items():
            counter = self._rows.labels(table) if self._table_label else self._rows
            counter.inc(rows)

    def wait_for(self, holding_up: Collection[str], left_behind: Mapping[str, TableFault]) -> None:
        waiting = {**left_behind, **dict.fromkeys(holding_up, TableFault.PAUSED)}
        for table, fault in self.waiting.items() - waiting.items():
            self._waiting.remove(table, fault)
            if table not in waiting:
                log.info("a table goes on again", table=table)
        for table, fault in waiting.items() - self.waiting.items():
            self._waiting.labels(table, fault).set(1)
            if table in holding_up:
                log.warning("every table waits for one that the daemon has paused", table=table)
            else:
                log.warning("the other tables go on without one", table=table, cause=str(fault))
        self.waiting = waiting

    def reject(self, table: str, error: WalferryError) -> None:
        """Names the table whose row ends the mirror."""
        self.enter("retrying", error)
        self._waiting.labels(table, TableFault.REJECTED).set(1)
        self.waiting = {**self.waiting, table: TableFault.REJECTED}
        self._scraped.clear()
        log.error("every table waits for one of which the target rejects a row", table=table, what=error.what)

    def wait_for_scrape(self) -> None:
        """Gives Prometheus time to read what `reject` has reported, before the process ends."""
        if self._scraped.wait(_SCRAPE_PATIENCE_SECONDS):
            time.sleep(_ANSWER_SECONDS)

    def settled_tables(self) -> set[int]:
        """The ids of the tables that may be checked now. There are none while the mirror has work to do."""
        consumer, committed = self._consumer, self._committed
        if self.state != "mirroring" or not consumer or not committed or not committed.caught_up:
            return set()
        return {oid for oid, table in consumer.tables.items() if str(table) not in committed.inconsistent}

    def checked(self, differences: int) -> None:
        self._checks.inc()
        self._differences.inc(differences)

    def get(self, path: str) -> tuple[int, str, bytes]:
        """The status, content type and body for an HTTP request. It contacts no server."""
        state, error = self.state, self.error
        match path.partition("?")[0]:
            case "/metrics":
                self._scraped.set()
                return 200, CONTENT_TYPE_LATEST, generate_latest(self.registry)
            case "/status":
                return 200, "application/json", json.dumps(self._status()).encode()
            case "/healthz":
                status, text = 200, "ok"
            case "/readyz":
                status = 200 if state in ("mirroring", "standby") else 503
                text = f"{state}: {error}" if error else state
                paused = self._committed.paused if self._committed else ()
                if paused and state == "mirroring":
                    status, text = 503, f"waiting for {', '.join(paused)}, which the daemon has paused"
            case _:
                status, text = 404, "there are /metrics, /healthz, /readyz and /status"
        return status, "text/plain; charset=utf-8", f"{text}\n".encode()

    def _status(self) -> dict[str, object]:
        progress, error, lag = self.progress, self.error, self.lag_seconds()
        return {
            "state": self.state,
            "detail": error and str(error),
            "caught_up": bool(progress and progress.caught_up and self.state == "mirroring"),
            "lag_seconds": None if math.isnan(lag) else round(lag, 3),
            "lag_records": progress and progress.records_behind,
            "inconsistent": dict(progress.inconsistent) if progress else {},
            "paused": list(progress.paused) if progress else [],
            "waiting": self.waiting,
        }

    def _of(self, figure: Callable[[ConsumerProgress], float]) -> Callable[[], float]:
        def measure() -> float:
            progress = self.progress
            return figure(progress) if progress else math.nan

        return measure

    def _gauge(self, name: str, meaning: str, value: Callable[[], float]) -> None:
        Gauge(f"walferry_mirror_{name}", meaning, registry=self.registry).set_function(value)
