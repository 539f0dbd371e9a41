"""Bringing paused tables back: a second stream publishes what they missed, and then they rejoin the main one.

The second stream reads a temporary copy of the slot. It never goes past the main stream, so when both
stand between transactions at the same position, its tables have missed nothing more. Once it is close, the
main stream waits a moment for that to happen.
"""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

import structlog

from walferry.pipeline.core.context import Context
from walferry.pipeline.servers import Restart
from walferry.pipeline.stream.deferred import Lookups
from walferry.pipeline.stream.slots import OpenSlot, SlotReader
from walferry.pipeline.stream.stream import ChangeStream, MainRole
from walferry.records import Encoder, Record
from walferry.state import transitions
from walferry.state.table_state import Pause, Position

log = structlog.get_logger()

_CLOSE_SECONDS = 0.25  # it is close if it takes no longer to reach where the main stream was
_HOLD_SECONDS = 1
_PROBE_SECONDS = 0.2
_STEPS_FOR_EACH_TURN = 2  # it has to be faster than the main stream


def ready_together(paused: Mapping[int, Pause], ready: set[int]) -> set[int]:
    """Tables that share a topic catch up together or not at all, so that its records keep their order."""
    holding = [oid for oid, pause in paused.items() if pause.holds_topics]
    while True:
        held = {topic for oid in holding if oid not in ready for topic in paused[oid].topics}
        if not (waiting := {oid for oid in ready if paused[oid].topics & held}):
            return ready
        ready = ready - waiting


class CatchUpRole:
    """The role of a stream that carries paused tables. Each skips what it had published before it paused."""

    def __init__(
        self, context: Context, members: Collection[int], encoder: Encoder, event_topics: Collection[str]
    ) -> None:
        store, batch = context.store, context.batch
        self._published = {oid: store.paused[oid].published.order for oid in members}
        self._store, self._batch, self._encoder, self._event_topics = store, batch, encoder, event_topics
        self._commit_lsn = 0
        self.floor = max((store.paused[oid].floor for oid in members), default=0)
        self.known_from = max((lsn for lsn, _ in self._published.values()), default=0)

    @property
    def withheld(self) -> Container[int]:
        return self

    @property
    def followed(self) -> Collection[int]:
        return ()

    @property
    def needs_each_begin(self) -> bool:
        return True

    def __contains__(self, oid: object) -> bool:
        if not isinstance(oid, int) or not self.carries(oid):
            return True
        return (self._commit_lsn, self._encoder.progress) <= self._published[oid]

    @property
    def members(self) -> list[int]:
        return [oid for oid in self._published if self.carries(oid)]

    def carries(self, oid: int) -> bool:
        pause = self._store.paused.get(oid)
        return pause is not None and pause.catching_up and oid in self._published

    def note_change(self, oid: int, xid: int) -> None:
        """The main stream has seen to that change."""

    def begin(self, xid: int, commit_lsn: int) -> None:
        self._commit_lsn = commit_lsn

    def commit(self, commit_times: Iterable[float]) -> None:
        """The main stream has timed these transactions."""

    def send(self, records: list[Record]) -> None:
        self._batch.add([record for record in records if record[0] not in self._event_topics])

    def note_position(self, position: Position) -> None:
        for oid in self.members:
            self._store.apply(oid, transitions.caught_up_to, position)


StreamFactory = Callable[[OpenSlot, Collection[int]], ChangeStream[CatchUpRole]]


@dataclass
class _Run:
    """A second stream, from when it opens until its tables rejoin."""

    stream: ChangeStream[CatchUpRole]
    goal: int
    """Where the main stream was at `goal_set_at`."""
    goal_set_at: float
    holds_until: float = 0


class CatchUp:
    """Chooses the paused tables that may go on, runs their stream, and lets them rejoin the main one."""

    def __init__(
        self,
        context: Context,
        main: ChangeStream[MainRole],
        lookups: Lookups,
        slots: SlotReader,
        make_stream: StreamFactory,
        is_being_copied: Callable[[int], bool],
    ) -> None:
        self._main = main
        self._clock = context.clock
        self._store = context.store
        self._faults, self._batch = context.faults, context.batch
        self._lookups, self._slots, self._make_stream = lookups, slots, make_stream
        self._is_being_copied = is_being_copied
        self._pending: tuple[set[int], Future[OpenSlot | None]] | None = None
        self._run: _Run | None = None
        self._counts: Counter[tuple[str, str]] = Counter()
        self._probes: dict[int, tuple[float, Future[bool]]] = {}

    @property
    def stream(self) -> ChangeStream[CatchUpRole] | None:
        return self._run.stream if self._run else None

    @property
    def holds_main_stream(self) -> bool:
        return self._run is not None and self._clock.monotonic() < self._run.holds_until

    @property
    def is_busy(self) -> bool:
        return bool(self._run or self._pending or self._slots.is_lent)

    def take_counts(self) -> Counter[tuple[str, str]]:
        counts, self._counts = self._counts, Counter()
        return counts

    def step(self) -> bool:
        """Moves the paused tables on. Returns False if there is nothing to do but wait."""
        progressed = self._main.is_between_transactions and self._choose()
        if self._run:
            return self._advance(self._run) or progressed
        return (self._pending is not None and self._begin(*self._pending)) or progressed

    def _choose(self) -> bool:
        """Rejoins the tables that have missed nothing, or else opens a stream for those that have."""
        paused, is_busy = self._store.paused, bool(self._run or self._pending)
        ready = ready_together(paused, {oid for oid, pause in paused.items() if self._is_ready(oid, pause)})
        level = ready_together(paused, {oid for oid in ready if not self._main.role.has_missed_changes(oid)})
        if level and self._main.position.done is None:
            self._rejoin(level)
            return True
        if (behind := ready - level) and not is_busy:
            first = min((paused[oid] for oid in behind), key=lambda pause: pause.position.order)
            floor = max(paused[oid].floor for oid in behind)
            for oid in behind:
                self._store.apply(oid, transitions.catching_up, floor)
                self._faults.note_catch_up(oid)
            self._pending = behind, self._slots.open_second(first.position, witnessed=first.witnessed)
        elif not is_busy:
            self._slots.give_main_slot_back()
        return False

    def _is_ready(self, oid: int, pause: Pause) -> bool:
        if pause.catching_up or self._is_short_of_cut(pause):
            return False
        if pause.cause == "copy":
            return not self._is_being_copied(oid)
        if pause.cause in transitions.ASKED_FOR or not self._faults.may_try(oid):
            return False
        return pause.cause != "lock" or self._is_unlocked(oid)

    def _is_short_of_cut(self, pause: Pause) -> bool:
        """Whether the main stream has yet to pass changes that the table's former pipeline has published."""
        return pause.taken_from > 0 and max(pause.taken_from, pause.floor) > self._main.position.lsn

    def _is_unlocked(self, oid: int) -> bool:
        if (table := self._store.carried.get(oid)) is None:
            return True
        asked_at, probe = self._probes.get(oid, (0, None))
        if probe and probe.done() and not probe.result():
            del self._probes[oid]
            return True
        if (probe is None or probe.done()) and self._clock.monotonic() - asked_at >= _PROBE_SECONDS:
            self._probes[oid] = self._clock.monotonic(), self._lookups.is_locked(table.source)
        return False

    def _begin(self, chosen: set[int], pending: Future[OpenSlot | None]) -> bool:
        if not pending.done():
            return False
        self._pending, paused = None, self._store.paused
        if (slot := pending.result()) is None:
            if self._main.position.done is None and self._main.is_between_transactions:
                log.warning(
                    "the server has no free slot or sender, so the others wait while a table catches up"
                )
                self._slots.restart = Restart(lends_main_slot=True)
            for oid in chosen & paused.keys():
                self._store.apply(oid, transitions.catch_up_ended)
            return False
        members = [oid for oid in chosen if oid in paused and paused[oid].catching_up]
        log.info("catching up", tables=[self._store.states[oid].name for oid in members])
        self._run = _Run(self._make_stream(slot, members), self._main.position.lsn, self._clock.monotonic())
        return True

    def _advance(self, run: _Run) -> bool:
        stream, limit, progressed = run.stream, self._main.position.lsn, False
        for _ in range(_STEPS_FOR_EACH_TURN):
            progressed |= stream.step(limit=limit)
        self._counts.update(stream.encoder.take_counts())
        stream.role.note_position(position := stream.position)
        self._main.role.note_published_elsewhere(position)
        if not stream.role.members or self._has_met_main_stream(stream, position):
            self._rejoin(stream.role.members)
            stream.close()
            self._run = None
            return True
        if position.lsn >= run.goal and not self.holds_main_stream:
            now = self._clock.monotonic()
            run.holds_until = now + _HOLD_SECONDS if now - run.goal_set_at < _CLOSE_SECONDS else 0
            run.goal, run.goal_set_at = limit, now
        return progressed

    def _has_met_main_stream(self, stream: ChangeStream[CatchUpRole], position: Position) -> bool:
        if not (stream.is_between_transactions and self._main.is_between_transactions):
            return False
        main = self._main.position
        return stream.cursor.has_reached(main.lsn) and position.done is None and main.done is None

    def _rejoin(self, oids: Collection[int]) -> None:
        for oid in oids:
            pause = self._store.paused[oid]
            if pause.cause != "copy":
                log.info("a paused table has caught up", table=self._store.states[oid].name)
            if pause.taken_from:  # its former pipeline's records may be newer than ours
                self._batch.note_landing(pause.floor)
            self._store.apply(oid, transitions.rejoined)
            self._main.role.note_rejoined(oid)
