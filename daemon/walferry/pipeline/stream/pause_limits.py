"""Giving up a paused table's history before it costs the slot, and bringing that table back.

The table stays paused as after `pause --discard`, so the slot moves on. Once it may try again, it rejoins
the main stream, and a copy and a sweep stand in for the changes that it lost.

No copy can stand in for an outbox's events, so the operator gets a condition on `xmin` that finds their rows.
It runs from the lowest transaction id that the stream passed over, to the server's next one from after the
outbox rejoined. That range also holds the ids of savepoints, which the stream does not show. Transactions
that were published whole meanwhile are left out of it by name. Those that still seem to run stay in, since a
commit that was passed over is not visible while it waits for a synchronous standby.
"""

import math
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

import structlog

from walferry.health.assessment import LEAST_PAUSE_SHARE
from walferry.pipeline.core.context import Context
from walferry.pipeline.schema.catalog_follower import CatalogFollower
from walferry.pipeline.schema.remedies import after_lost_history
from walferry.pipeline.servers.workers import ConnectionPool, Workers
from walferry.pipeline.stream.stream import ChangeStream, MainRole
from walferry.postgres import server
from walferry.postgres.visibility import XidSnapshot, next_xid
from walferry.records import PlanKind
from walferry.state import transitions
from walferry.state.status import resending_fix

log = structlog.get_logger()

_MEASURING_SECONDS = 0.2
_MOST_PAUSE_SHARE = 0.75
# PostgreSQL frees a slot's WAL only at its next records of running transactions, which come every 15 s.
_FREEING_SECONDS = 30


@dataclass(frozen=True)
class SlotRoom:
    """One measurement of the slot."""

    wal_end: int
    """It was read after `next_xid`."""
    retained_bytes: int
    safe_bytes: int | None
    """None if the slot has no limit."""
    next_xid: int


def why_too_costly(held_bytes: int, limit: int | None, room: SlotRoom, recent_bytes: int) -> str | None:
    """Why a table that is `held_bytes` behind the others must give up its history, if it must.

    `recent_bytes` is the WAL that would be written, at the present rate, before the slot has let go.
    """
    if limit is not None and held_bytes > limit:
        return "it held more WAL than WALFERRY_PAUSE_WAL_LIMIT allows"
    # If the main stream's own lag or a long transaction fills the slot, giving up would free too little.
    if room.safe_bytes is None or held_bytes <= room.retained_bytes / 4:
        return None
    capacity = room.retained_bytes + room.safe_bytes
    bearable = min(max(capacity - recent_bytes, capacity * LEAST_PAUSE_SHARE), capacity * _MOST_PAUSE_SHARE)
    if room.retained_bytes > bearable:
        return "the WAL that it held would soon have cost the slot, under max_slot_wal_keep_size"
    return None


class RoomReads:
    """Gives the look-up worker the job of measuring the slot."""

    def __init__(self, worker: Workers, pool: ConnectionPool, slot_name: str) -> None:
        self._worker, self._pool, self._slot_name = worker, pool, slot_name

    def read(self) -> Future[SlotRoom]:
        return self._worker.submit("measuring the slot", self._read)

    def _read(self) -> SlotRoom:
        with self._pool.connection() as connection:
            xid = next_xid(connection)
            slot, wal_end = server.slot(connection, self._slot_name), server.reachable_mark(connection)
        if slot is None or slot.restart_lsn is None:  # it is lost, which the stream is about to report
            return SlotRoom(wal_end, 0, None, xid)
        return SlotRoom(wal_end, wal_end - slot.restart_lsn, slot.safe_wal_size, xid)


class PauseLimits:
    """Measures the slot while a table holds WAL, gives up what costs too much, and resumes those tables."""

    def __init__(
        self, context: Context, main: ChangeStream[MainRole], follower: CatalogFollower, reads: RoomReads
    ) -> None:
        self._settings, self._clock = context.settings, context.clock
        self._store, self._faults = context.store, context.faults
        self._main, self._follower, self._reads = main, follower, reads
        self._measurement: Future[SlotRoom] | None = None
        self._measure_at = 0.0
        self._wal_ends: deque[tuple[float, int]] = deque()
        self._gap_ends: dict[int, Future[SlotRoom]] = {}
        """For each outbox that has rejoined, the measurement that ends its lost events."""

    def step(self) -> None:
        if not (self._store.paused or self._store.interrupted_outboxes):
            return
        self._measure()
        if self._main.is_between_transactions and self._main.position.done is None:
            self._resume_tables()
            self._name_lost_events()

    def _measure(self) -> None:
        now = self._clock.monotonic()
        if self._measurement and self._measurement.done():
            room, self._measurement = self._measurement.result(), None
            self._give_up_costly_tables(room, now)
            if room.safe_bytes is None and self._settings.pause_wal_limit is None:
                self._measure_at = now + self._settings.check_seconds  # the server may be given a limit
        if self._measurement is None and now >= self._measure_at and self._store.lowest_paused_lsn():
            self._measurement, self._measure_at = self._reads.read(), now + _MEASURING_SECONDS

    def _give_up_costly_tables(self, room: SlotRoom, now: float) -> None:
        self._wal_ends.append((now, room.wal_end))
        while self._wal_ends[0][0] < now - _FREEING_SECONDS:
            self._wal_ends.popleft()
        since, earlier_end = self._wal_ends[0]
        rate = (room.wal_end - earlier_end) / max(now - since, _MEASURING_SECONDS)
        for oid, pause in list(self._store.paused.items()):
            held_bytes = self._main.position.lsn - pause.position.lsn
            why = why_too_costly(
                held_bytes, self._settings.pause_wal_limit, room, math.ceil(rate * _FREEING_SECONDS)
            )
            if why and not pause.discarded:
                self._faults.give_up_history(oid, why, held_bytes)

    def _resume_tables(self) -> None:
        """A table rejoins only after the commit that gives its history up, so that consumers see both."""
        for oid, pause in list(self._store.paused.items()):
            table = self._store.carried.get(oid)
            is_waiting = pause.resumes_by_itself and oid not in self._faults.just_given_up
            if not (is_waiting and table and self._faults.may_try(oid)):
                continue
            log.info("a table whose history was given up is published again", table=table.definition.name)
            self._store.apply(oid, transitions.resumed)
            self._main.role.note_rejoined(oid)
            if table.plan.kind is PlanKind.TABLE:
                self._follower.remedy(oid, after_lost_history(table, self._settings), settles=False)

    def _name_lost_events(self) -> None:
        store, role = self._store, self._main.role
        rejoined = store.interrupted_outboxes - store.paused.keys()
        self._gap_ends = {oid: self._gap_ends.get(oid) or self._reads.read() for oid in rejoined}
        for oid, end in list(self._gap_ends.items()):
            if not (end.done() and self._main.cursor.has_reached(end.result().wal_end)):
                continue
            del self._gap_ends[oid]
            lost = XidSnapshot.below(end.result().next_xid, but=role.published_xids.pop(oid, ()))
            store.apply(oid, transitions.events_lost, lost.seen_rows(store.states[oid].lost_from_xid))
            state = store.states[oid]
            log.error("an outbox's events were not published", table=state.name, fix=resending_fix(state))
