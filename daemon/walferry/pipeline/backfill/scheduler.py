"""When a table's copy or sweep begins. First it waits at a barrier, for two things.

The stream must pass the moment at which the work was noted. It may still hold older changes to rows
that have since changed unseen, outside the publication, and those would land on top of the copy.

The transactions that were then writing to the table must end. One may have written before the table was
published, so that the stream lacks its rows. Another may be published already and not yet visible.
Both kinds still hold their locks. A standby cannot see those, so there a copy waits for every transaction
that was open on the primary.
"""

from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from walferry.health.facts import OpenTransaction, Wait
from walferry.pipeline.backfill.checks import Checks
from walferry.pipeline.backfill.copies import Copies
from walferry.pipeline.backfill.sweeps import Sweeps
from walferry.pipeline.core.context import Context
from walferry.pipeline.core.table_store import TableStore
from walferry.pipeline.servers.workers import ConnectionPool, Workers
from walferry.postgres import server
from walferry.postgres.visibility import (
    Writers,
    XidSnapshot,
    current_snapshot,
    next_xid,
    oldest_running_xid,
    open_writers,
)
from walferry.watchdog import Waits

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Activity:
    """What the server's transactions are doing."""

    writers: Mapping[int, Writers]
    """Of the tables that were asked about."""
    lsn: int
    snapshot: XidSnapshot
    next_xid: int = 0
    oldest_xid: int = 0
    """These two are given only by a standby."""


class ActivityReads:
    """Gives the look-up worker the job of asking which transactions are open."""

    def __init__(self, worker: Workers, pool: ConnectionPool, *, on_standby: bool) -> None:
        self._worker, self._pool, self._on_standby = worker, pool, on_standby

    def read(self, leaves: Mapping[int, Collection[int]]) -> Future[Activity]:
        return self._worker.submit("looking at open transactions", partial(self._read, leaves))

    def _read(self, leaves: Mapping[int, Collection[int]]) -> Activity:
        with self._pool.connection() as connection:
            writers = open_writers(connection, leaves) if leaves else {}
            lsn = server.reachable_mark(connection) if leaves else 0
            xids = (next_xid(connection), oldest_running_xid(connection)) if self._on_standby else (0, 0)
            return Activity(writers, lsn, current_snapshot(connection), *xids)


@dataclass
class _Barrier:
    """The position and the transactions that one table's work waits for."""

    generation: int
    lsn: int
    writers: Writers
    horizon: int
    """On a standby, the transactions below this id must end."""


class Barriers:
    """Keeps a barrier for each table with new work, until it has been passed."""

    def __init__(
        self, context: Context, reads: ActivityReads, has_settled: Callable[[int], bool], waits: Waits
    ) -> None:
        self._clock, self._store = context.clock, context.store
        self._reads, self._has_settled, self._waits = reads, has_settled, waits
        self._changed = context.store.watch()
        self._generations: dict[int, int] = {}  # of each table with work, in whichever stage
        self._new: set[int] = set()
        self._closed: dict[int, _Barrier] = {}
        self._awaited: dict[int, _Barrier] = {}  # only the stream is left to wait for
        self._job: tuple[dict[int, int], Future[Activity]] | None = None
        self._ask_at = 0.0

    def step(self, has_reached: Callable[[int], bool]) -> list[int]:
        """Gives the tables whose work may now begin."""
        self._follow_tables()
        if self._job and self._job[1].done():
            self._take(self._job[0], self._job[1].result())
            self._job = None
        if self._job is None and (self._new or self._closed) and self._clock.monotonic() >= self._ask_at:
            self._ask()
        passed = [oid for oid, barrier in self._awaited.items() if has_reached(barrier.lsn)]
        for oid in passed:
            del self._awaited[oid]
        return passed

    def _follow_tables(self) -> None:
        for oid in self._changed:
            state = self._store.states.get(oid)
            generation = state.generation if state and state.has_work else None
            if generation != self._generations.get(oid):
                for stage in (self._generations, self._closed, self._awaited):
                    stage.pop(oid, None)
                self._new.discard(oid)
                if generation is not None:
                    self._generations[oid] = generation
                    self._new.add(oid)
        self._changed.clear()

    def _ask(self) -> None:
        self._ask_at = self._clock.monotonic() + _POLL_SECONDS
        asked = {oid: self._generations[oid] for oid in self._new if self._may_start(oid)}
        if asked or self._closed:
            self._new -= asked.keys()
            self._job = (
                asked,
                self._reads.read({oid: self._store.states[oid].definition.leaves for oid in asked}),
            )

    def _may_start(self, oid: int) -> bool:
        """A paused table's waiting changes to the same topic would later land on top of this one's rows."""
        topic = self._store.states[oid].definition.topic
        holders = self._store.topic_holders(topic) if topic else []
        return all(holder == oid for holder in holders) and self._has_settled(oid)

    def _take(self, asked: dict[int, int], activity: Activity) -> None:
        for oid, generation in sorted(asked.items()):
            if self._generations.get(oid) == generation:
                horizon = activity.next_xid if oid in self._store.copying else 0
                self._closed[oid] = _Barrier(generation, activity.lsn, activity.writers[oid], horizon)
        for oid, barrier in list(self._closed.items()):
            writers = tuple(barrier.writers[xid] for xid in sorted(activity.snapshot.unseen(barrier.writers)))
            if writers:
                self._note_wait(oid, writers)
            elif activity.oldest_xid < barrier.horizon:
                self._note_wait(oid, (OpenTransaction(xid=activity.oldest_xid),), "end it on the primary")
            else:
                self._awaited[oid] = self._closed.pop(oid)

    def _note_wait(self, oid: int, writers: tuple[OpenTransaction, ...], fix: str = "") -> None:
        work = "copying" if oid in self._store.copying else "comparing"
        self._waits.note(Wait(work, "open transactions", self._store.states[oid].name, writers, fix))


class Scheduler:
    """Begins each table's copy or sweep once it has passed its barrier, and keeps them going."""

    def __init__(
        self,
        store: TableStore,
        has_published: Callable[[int], bool],
        barriers: Barriers,
        copies: Copies,
        sweeps: Sweeps,
        checks: Checks,
    ) -> None:
        self._store, self._has_published, self._barriers = store, has_published, barriers
        self._copies, self._sweeps, self._checks = copies, sweeps, checks

    @property
    def is_pending(self) -> bool:
        return bool(self._store.copying or self._store.sweeping)

    @property
    def is_reading(self) -> bool:
        """Whether more rows are about to land."""
        return self._copies.is_reading

    @property
    def holds_stream(self) -> bool:
        return self._copies.holds_stream

    def close(self) -> None:
        self._sweeps.close()
        self._checks.close()

    def land(self) -> bool:
        """Only between two transactions of the main stream."""
        return self._copies.land_chunks()

    def start_reads(self) -> bool:
        """Gives the workers what may now be read. Returns whether a sweep or a check has taken a step."""
        if not self.holds_stream:
            for oid in self._barriers.step(self._has_published):
                self._copies.begin(oid)
                self._sweeps.begin(oid)
        self._copies.request_chunks()
        has_checked = self._checks.step()  # first, so that it leaves the worker to a sweep
        return self._sweeps.step() or has_checked
