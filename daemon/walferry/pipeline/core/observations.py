"""What the attempts have seen of the pipeline, kept from one attempt to the next."""

import time
from collections.abc import Mapping, Sequence

from walferry.errors import WalferryError
from walferry.health.facts import WORKING_PHASES, Facts, Phase, Rival, TableStatus
from walferry.metrics import Counters


class Observations:
    """The pipeline's thread writes these. Any thread may read them, since each value is replaced whole."""

    def __init__(self, counters: Counters) -> None:
        self.counters = counters
        self.tables: Mapping[int, TableStatus] = {}
        self.copies_pending = 0
        self.sweeps_pending = 0
        self.behind_since: float | None = None
        """When the source committed the transaction that the stream is at, while it is in a backlog."""
        self.rival: Rival | None = None
        self.stream_is_open = False
        self._current: tuple[Phase, WalferryError | None] = ("starting", None)
        self._faults: Sequence[WalferryError] = ()
        self._sweeping_since: Mapping[int, float] = {}
        self._blocked_while_working = False
        self._unproven: Phase | None = None

    @property
    def phase(self) -> Phase:
        return self._current[0]

    @property
    def blocker(self) -> WalferryError | None:
        """What stops every table, until an attempt has got past it."""
        phase, error = self._current
        return error if phase == "blocked" else None

    @property
    def blocker_ahead(self) -> WalferryError | None:
        """The blocker, if it was met in the stream. One that the checks found is past once they pass."""
        return self.blocker if self._blocked_while_working else None

    def facts(self) -> Facts:
        phase, error = self._current
        now = time.monotonic()
        return Facts(
            phase=phase,
            error=error,
            faults=self._faults,
            tables=list(self.tables.values()),
            rival=self.rival if phase == "standby" else None,
            copies_pending=self.copies_pending,
            sweeps_pending=self.sweeps_pending,
            oldest_sweep_seconds=now - min(self._sweeping_since.values(), default=now),
        )

    def enter(self, phase: Phase, error: WalferryError | None = None) -> None:
        if self.phase == "stopping":
            return
        if phase in WORKING_PHASES and self.blocker_ahead:
            # What blocked us lies further on, and an alert must not flap with each new try.
            self._unproven = phase
            return
        if phase not in WORKING_PHASES:
            self._blocked_while_working, self.stream_is_open = self.stream_is_open, False
        self._current, self._unproven = (phase, error), None

    def stand_by(self, rival: Rival) -> None:
        """What a former leader knew of its tables is forgotten, or it would keep alerts firing."""
        self.rival, self.behind_since = rival, None
        self.enter("standby")
        self.copies_pending = self.sweeps_pending = 0
        self.note_tables(dict.fromkeys(self.tables), ())

    def note_progress(self) -> None:
        """The attempt has got past what blocked an earlier one."""
        if self._unproven:
            self._current, self._unproven = (self._unproven, None), None

    def note_tables(self, changed: Mapping[int, TableStatus | None], faults: Sequence[WalferryError]) -> None:
        """None takes a table off the list. `faults` are those of all the tables."""
        tables, sweeping_since = dict(self.tables), dict(self._sweeping_since)
        for oid, status in changed.items():
            if status:
                tables[oid] = status
            else:
                tables.pop(oid, None)
            if status and status.state == "sweeping":
                sweeping_since.setdefault(oid, time.monotonic())
            else:
                sweeping_since.pop(oid, None)
        self.tables, self._faults, self._sweeping_since = tables, faults, sweeping_since
