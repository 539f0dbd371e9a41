"""Telling the metrics and the log what a commit has made true."""

import time

import structlog

from walferry.errors import WalferryError
from walferry.metrics import Metrics, State
from walferry.pipeline.batch import Batch
from walferry.pipeline.faults import TableFaults
from walferry.pipeline.stream.roles import MainRole
from walferry.pipeline.stream.stream import ChangeStream
from walferry.pipeline.table_store import TableStore
from walferry.protocol import LSN
from walferry.state.checkpoint import Head
from walferry.state.status import error_of, is_shown, status_of
from walferry.state.table_state import Fault, TableState

log = structlog.get_logger()


class Reporter:
    def __init__(
        self,
        metrics: Metrics,
        head: Head,
        store: TableStore,
        faults: TableFaults,
        main: ChangeStream[MainRole],
    ) -> None:
        self._metrics, self._head, self._store, self._faults, self._main = metrics, head, store, faults, main
        self._changed = store.watch()
        self._changed.update(metrics.tables)  # an earlier attempt's, some of which may be gone
        self._phase: State | None = None
        self._has_progressed = False
        if metrics.blocker:
            self.note_obstacle(metrics.blocker)

    def note_obstacle(self, error: WalferryError) -> None:
        """The checkpoint says what stops every table, so that `status` and `doctor` can."""
        self._head.blocked, self._head.blocked_table = Fault.of(error), error.table

    def note_commit(self, batch: Batch, *, holds_stream: bool) -> None:
        metrics, now = self._metrics, time.time()
        metrics.count(batch.counts)
        for committed_at in batch.commit_times:
            metrics.delivery_seconds.observe(now - committed_at)
        while self._faults.failed_tries:
            metrics.restarts.labels(self._faults.failed_tries.pop()).inc()
        metrics.behind_since = self._main.behind_since
        # While a table is being copied, what blocked an earlier attempt may be one of its rows.
        self._has_progressed |= any(op == "r" or not self._store.copying for _, op in batch.counts)
        states = {oid: self._store.states.get(oid) for oid in self._changed}
        self._changed.clear()
        if states:
            self._show_tables(states)
        names = {oid: state.name if state else None for oid, state in states.items()}
        metrics.name_tables(names, counted=(name for name, _ in batch.counts))
        self._enter("snapshotting" if holds_stream else "streaming")

    def note_progress(self, *, has_caught_up: bool) -> bool:
        """Whether this attempt has just got past what blocked an earlier one."""
        if self._head.blocked is None or not (
            self._has_progressed or (has_caught_up and not self._store.copying)
        ):
            return False
        self._head.blocked, self._head.blocked_table = None, ""
        self._metrics.made_progress()
        return True

    def _enter(self, phase: State) -> None:
        if phase == self._phase:
            return
        self._phase = phase
        if phase == "streaming" and not self._metrics.blocker:
            lsn, tables = str(LSN(self._main.cursor.lsn)), len(self._store.carried)
            log.info("streaming", slot=self._head.origin.slot, lsn=lsn, tables=tables)
        self._metrics.enter(phase)

    def _show_tables(self, states: dict[int, TableState | None]) -> None:
        metrics, store = self._metrics, self._store
        metrics.copies_pending = len(store.copying | store.overlaps.keys())
        metrics.sweeps_pending = len(store.sweeping | store.suspected)
        errors = (error_of(store.states[oid]) for oid in sorted(store.faulty))
        metrics.show_tables(
            {oid: status_of(state) if state and is_shown(state) else None for oid, state in states.items()},
            [error for error in errors if error],
        )
