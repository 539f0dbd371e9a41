"""Passing on to the observations and the counters what each commit has made true."""

from dataclasses import replace

import structlog

from walferry.errors import WalferryError
from walferry.health.facts import Phase
from walferry.pipeline.core.batch import Batch
from walferry.pipeline.core.context import Context
from walferry.pipeline.core.observations import Observations
from walferry.pipeline.stream.stream import ChangeStream, MainRole
from walferry.protocol import LSN
from walferry.state.status import error_of, is_shown, status_of
from walferry.state.table_state import Fault, TableState
from walferry.watchdog import Waits

log = structlog.get_logger()

_MOST_WAITS_STORED = 10


class Reporter:
    """Runs on the loop. It also notes in the checkpoint what commands must know of the daemon."""

    def __init__(
        self, context: Context, observations: Observations, main: ChangeStream[MainRole], waits: Waits
    ) -> None:
        self._pipeline_state = context.pipeline_state
        self._store = context.store
        self._faults = context.faults
        self._observations, self._main, self._waits = observations, main, waits
        self._clock = context.clock
        self._changed = context.store.watch()
        self._changed.update(observations.tables)  # an earlier attempt's, some of which may be gone
        self._phase: Phase | None = None
        self._has_progressed = False
        if observations.blocker_ahead:
            self.note_obstacle(observations.blocker_ahead)

    def note_obstacle(self, error: WalferryError) -> None:
        """The checkpoint says what stops every table, so that `status` and `doctor` can."""
        self._pipeline_state.blocked, self._pipeline_state.blocked_table = Fault.of(error), error.table

    def note_commit(self, batch: Batch, *, holds_stream: bool) -> None:
        counters, now = self._observations.counters, self._clock.time()
        counters.count_records(batch.counts)
        counters.deliveries.observe([now - committed_at for committed_at in batch.commit_times])
        while self._faults.failed_tries:
            counters.restarts.labels(self._faults.failed_tries.pop()).inc()
        counters.histories_given_up.inc(len(self._faults.just_given_up))
        self._faults.just_given_up.clear()
        self._observations.behind_since = self._main.behind_since
        # While a table is being copied, what blocked an earlier attempt may be one of its rows.
        self._has_progressed |= any(op == "r" or not self._store.copying for _, op in batch.counts)
        states = {oid: self._store.states.get(oid) for oid in self._changed}
        self._changed.clear()
        if states:
            self._note_tables(states)
        names = {oid: state.name if state else None for oid, state in states.items()}
        counters.name_tables(names, counted=(name for name, _ in batch.counts))
        self._enter("snapshotting" if holds_stream else "streaming")

    def note_progress(self, *, has_caught_up: bool) -> bool:
        """Whether this attempt has just got past what blocked an earlier one."""
        is_past = self._has_progressed or (has_caught_up and not self._store.copying)
        if self._pipeline_state.blocked is None or not is_past:
            return False
        self._pipeline_state.blocked, self._pipeline_state.blocked_table = None, ""
        self._observations.note_progress()
        return True

    def note_waits(self) -> bool:
        """Puts the present waits in the checkpoint, for `status`. Returns whether they have changed."""
        notable = [wait for wait in self._waits.current() if wait.is_notable]
        waits = tuple(replace(wait, seconds=None) for wait in notable[:_MOST_WAITS_STORED])
        if waits == self._pipeline_state.waits:
            return False
        self._pipeline_state.waits = waits
        return True

    def _enter(self, phase: Phase) -> None:
        if phase == self._phase:
            return
        self._phase = phase
        if phase == "streaming" and not self._observations.blocker_ahead:
            lsn, tables = str(LSN(self._main.cursor.lsn)), len(self._store.carried)
            log.info("streaming", slot=self._pipeline_state.origin.slot, lsn=lsn, tables=tables)
        self._observations.enter(phase)

    def _note_tables(self, states: dict[int, TableState | None]) -> None:
        observations, store = self._observations, self._store
        observations.copies_pending = len(store.copying | store.overlaps.keys())
        observations.sweeps_pending = len(store.sweeping | store.suspected)
        errors = (error_of(store.states[oid]) for oid in sorted(store.faulty))
        observations.note_tables(
            {oid: status_of(state) if state and is_shown(state) else None for oid, state in states.items()},
            [error for error in errors if error],
        )
