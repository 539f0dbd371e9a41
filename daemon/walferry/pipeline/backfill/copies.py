"""Copying tables beside the stream: `begin`, then `request_chunks` and `_copy` until no leaf is left.

Tables take turns chunk by chunk, so a small one never waits for a large one. `backfill.py` has the rule that
says which rows may land.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import Future
from itertools import islice

import structlog

from walferry.clock import Clock
from walferry.pipeline.backfill import backfill as rules
from walferry.pipeline.backfill.backfill import Backfill, Job
from walferry.pipeline.backfill.chunks import (
    Allowance,
    ChunkReads,
    ChunkResult,
    HeldSnapshot,
    LineFilter,
    ReadMoment,
)
from walferry.pipeline.core.context import Context
from walferry.pipeline.core.faults import MAYBE_OF_A_TABLE, table_error
from walferry.pipeline.schema.catalog_jobs import CatalogJobs
from walferry.pipeline.schema.remedies import publishes
from walferry.pipeline.stream.stream import ChangeStream, MainRole
from walferry.postgres.scanning import Chunk, ConditionFailed, TableUnavailable
from walferry.records import Record
from walferry.state import transitions
from walferry.state.table_state import Copy, LeafCopy, TableState

log = structlog.get_logger()

MOST_KEYS = 50_000
"""How many may be collected for one chunk."""

_TABLES_FOR_EACH_TURN = 64
_RETRY_SECONDS = 1
_LOG_SECONDS = 10


class FirstCopy:
    """The copy under the snapshot that a new slot exports, while the stream waits at its start."""

    def __init__(
        self, snapshot: str, oids: Collection[int], seconds: float, release: Callable[[], None], clock: Clock
    ) -> None:
        """`release` ends the transaction that keeps the snapshot."""
        self._clock = clock
        self.snapshot, self.release = snapshot, release
        self.tables = dict.fromkeys(oids)
        """Those that are still to be copied under it."""
        self._deadline = self._clock.monotonic() + seconds
        log.info("copying tables", tables=len(oids))

    @property
    def is_going_on(self) -> bool:
        return bool(self.tables) and self._clock.monotonic() < self._deadline

    def end(self) -> None:
        """The tables that are left when its time is up become ordinary backfills."""
        if self.tables:
            log.info("the first copy goes on beside the stream", tables=len(self.tables))
            self.tables.clear()


class Copies:
    """All the copies that are under way, and the chunks that the workers read for them."""

    def __init__(
        self,
        context: Context,
        main: ChangeStream[MainRole],
        catalog: CatalogJobs,
        reads: ChunkReads,
        first: FirstCopy | None,
        *,
        has_ranges: bool,
    ) -> None:
        settings, self._clock = context.settings, context.clock
        self._store, self._faults, self._batch = context.store, context.faults, context.batch
        self._settings, self._main, self._catalog = settings, main, catalog
        self._reads = reads
        self._allowance = Allowance(
            settings.snapshot_workers, settings.snapshot_rows_per_second, context.clock
        )
        self._first, self._has_ranges = first, has_ranges
        self._turns: OrderedDict[int, Backfill] = OrderedDict()
        self._steps: dict[int, Iterator[int | None]] = {}
        self._active: dict[int, Backfill] = {}  # those that have a job, or hold a snapshot
        self._abandoned: list[tuple[Job, HeldSnapshot | None]] = []  # until the worker is done with each
        self._not_before: dict[int, float] = {}
        self._failed_at: dict[int, tuple[int, int]] = {}  # the leaf, and where the failed chunk ended
        self._logged_at = self._clock.monotonic()
        self._changed = context.store.watch()
        self._changed.clear()
        if first:
            for oid in list(first.tables):
                self.begin(oid, exported=first.snapshot)
                if oid not in self._turns:  # such as a skipped table, for which the stream must not wait
                    first.tables.pop(oid, None)

    @property
    def holds_stream(self) -> bool:
        return self._first is not None and self._first.is_going_on

    @property
    def is_reading(self) -> bool:
        return any(backfill.jobs for backfill in self._active.values())

    def keeps_paused(self, oid: int) -> bool:
        """Whether the pause that its copy asked for must last."""
        state, table = self._store.states[oid], self._store.carried.get(oid)
        is_due = state.copying and not state.fault and table and rules.is_keyless(table)
        return oid in self._active or bool(is_due)

    def is_repairing(self, oid: int) -> bool:
        return oid in self._turns and self._turns[oid].wanted is not None

    def begin(self, oid: int, *, exported: str | None = None, wanted: LineFilter | None = None) -> None:
        """The table has passed its barrier. With `wanted`, only those rows are published, as a repair."""
        self._follow_tables()
        state, table = self._store.states[oid], self._store.carried.get(oid)
        if table is None or oid in self._turns or not self._may_copy(state):
            return
        if state.pause and not rules.is_keyless(table):
            return  # an earlier copy left it behind, and its waiting changes would land on top of newer rows
        leaves = dict.fromkeys(table.definition.leaves, LeafCopy())
        progress = Copy(leaves=leaves, leaf_count=len(leaves)) if wanted else state.copying
        if progress is None:
            return
        # Between snapshots a row can move to a range that was read, and then only its update carries it.
        follows_moves = table.plan.outbox or (table.plan.key and publishes(table, "update", self._settings))
        backfill = self._turns[oid] = Backfill(
            table,
            state.generation,
            progress,
            self._allowance.sizer(),
            one_snapshot=not (follows_moves and self._has_ranges),
            exported=exported,
            wanted=wanted,
        )
        self._steps[oid] = self._copy(oid, backfill)

    def request_chunks(self) -> None:
        """Gives the workers a chunk of each table in turn, for as long as there is room."""
        self._follow_tables()
        self._end_first_copy()
        for oid, backfill in list(self._active.items()):
            self._bound_keys(oid, backfill)
        requested = True
        while requested:
            requested = False
            self._release_abandoned()
            under_way = [each for each in self._active.items() if each[1].held]
            for oid, backfill in [*under_way, *islice(self._turns.items(), _TABLES_FOR_EACH_TURN)]:
                if not self._allowance.has_room(self._chunks_in_hand()):
                    return
                if self._turns.get(oid) is backfill:
                    # An outbox goes first, so that the events which the stream brings do not overtake it.
                    self._turns.move_to_end(oid, last=not backfill.table.plan.outbox)
                    requested |= self._take_turn(oid, backfill)

    def land_chunks(self) -> bool:
        """Lands about one chunk's worth, between two transactions. Says whether there was any."""
        self._follow_tables()
        room, landed = self._allowance.chunk_bytes // 2, False
        started = self._clock.monotonic()
        for oid in list(self._active):
            if room <= 0:
                break
            size = next(self._steps[oid], 0)
            if size is not None:
                room -= size
                landed = True
        if landed and not self.holds_stream:
            self._allowance.note_landing(self._clock.monotonic() - started)
        return landed

    def _take_turn(self, oid: int, backfill: Backfill) -> bool:
        """Requests the table's next chunk, if it may have one. Returns whether it did."""
        if backfill.replaces_rows and not backfill.table.definition.leaves:
            if self._main.is_between_transactions:
                self._empty_topic(oid, backfill)
            return False
        if not backfill.progress.leaves:
            self._finish(oid, backfill)
            return False
        holds_snapshot = backfill.held is not None and oid in self._active
        if not holds_snapshot:
            if not self._may_take_snapshot(oid, backfill):
                return False
            if backfill.replaces_rows:
                # Its snapshot must see all that is published of it, and the broker must have those records.
                self._faults.pause(oid, "copy", self._main.position)
                if self._batch.has_records_for(backfill.table.plan.topic or ""):
                    return False
        request = backfill.next_request(self._main.role.maybe_invisible_xids)
        if request is None:
            return False
        keys = backfill.held_keys
        if keys is None:
            plan = backfill.table.plan
            keys = self._batch.collect_keys(plan.topic) if plan.topic and plan.key else set()
            backfill.held_keys = keys if backfill.held else None
        backfill.jobs.append(Job(request, self._reads.read(request, backfill.held), keys))
        self._active[oid] = backfill
        return True

    def _empty_topic(self, oid: int, backfill: Backfill) -> None:
        """The copy of a keyless table that has no partition is a truncate record and nothing more."""
        state, lsn = self._store.states[oid], self._main.cursor.lsn
        is_new_topic = state.copies <= 1 and not (state.why or state.inherited)
        if not is_new_topic:
            self._batch.note_landing(lsn)
            self._batch.add(backfill.table.plan.truncated(lsn))
            self._store.apply(oid, transitions.floor_raised, lsn)
        if state.pause:  # its waiting changes are to rows that are gone
            backfill.moment = ReadMoment(lsn, None)
        self._finish(oid, backfill)

    def _copy(self, oid: int, backfill: Backfill) -> Iterator[int | None]:
        """Lands one table's chunks in order. Yields None while it waits, and each landed chunk's size."""
        while backfill.progress.leaves:
            while not (backfill.jobs and backfill.jobs[0].future.done()):
                yield None
            job = backfill.jobs[0]
            try:
                result = job.future.result()
                while not rules.may_land(result.moment, self._main.cursor.has_reached):
                    yield None
                if not _fits_progress(backfill, result.chunk):
                    self._begin_again(oid, backfill, result.chunk)
                    return
                records, lsn = yield from self._records(oid, backfill, job)
            except (TableUnavailable, ConditionFailed, *MAYBE_OF_A_TABLE) as failure:
                self._fail(oid, backfill, job, failure)
                return
            self._land(oid, backfill, job, records, lsn)
            self._note_recovery(oid, backfill.progress, result.chunk)
            if not backfill.progress.leaves:
                self._finish(oid, backfill)
            elif not backfill.wanted:
                self._note_progress(oid, backfill)
            size = result.chunk.size
            del job, result, records  # or a table that waits for its turn would keep them in memory
            yield size

    def _records(
        self, oid: int, backfill: Backfill, job: Job
    ) -> Generator[None, None, tuple[list[Record], int]]:
        """Returns a chunk's records and the position that they carry. Events first wait for their topics."""
        while True:
            pause = self._store.paused.get(oid)
            lsn = pause.position.lsn if pause else self._main.cursor.lsn
            records = backfill.records(job, lsn)
            if not backfill.table.plan.outbox or self._catalog.admits_events(records):
                return records, lsn
            del records  # they are written again at a later position
            yield None

    def _land(self, oid: int, backfill: Backfill, job: Job, records: list[Record], lsn: int) -> None:
        result = job.future.result()
        self._batch.note_read(result.moment.lsn)
        self._batch.note_landing(lsn if records else 0)
        self._batch.add(records)
        if rows := backfill.land(records, self._allowance.chunk_bytes):
            self._batch.counts[backfill.table.definition.name, "r"] += rows
        self._store.apply(oid, transitions.floor_raised, lsn)
        self._allowance.note_rows(result.rows_read)
        if not backfill.held:
            self._batch.release(backfill.table.plan.topic or "", job.keys)
            if not backfill.jobs:
                del self._active[oid]

    def _note_recovery(self, oid: int, progress: Copy, chunk: Chunk) -> None:
        """A copy's fault is over once it has got past the chunk that failed."""
        self._not_before.pop(oid, None)
        leaf, stop = self._failed_at.get(oid, (chunk.leaf, 0))
        if leaf not in progress.leaves or (leaf == chunk.leaf and chunk.tids.stop >= stop):
            self._failed_at.pop(oid, None)
            self._store.apply(oid, transitions.work_recovered)

    def _note_progress(self, oid: int, backfill: Backfill) -> None:
        progress, now = backfill.progress, self._clock.monotonic()
        self._store.apply(oid, transitions.copy_advanced, progress)
        if now - self._logged_at >= _LOG_SECONDS:
            self._logged_at, name = now, backfill.table.definition.name
            log.info("copying", table=name, rows=progress.rows, percent=round(progress.ratio * 100))

    def _finish(self, oid: int, backfill: Backfill) -> None:
        self._drop(oid)
        backfill.table.plan.end_copy()
        name, rows = backfill.table.definition.name, backfill.progress.rows
        if backfill.wanted:
            log.info("republished the rows that differed", table=name, rows=rows)
            self._store.apply(oid, transitions.sweep_finished, backfill.generation)
        else:
            log.info("copied a table", table=name, rows=rows)
            self._store.apply(oid, transitions.copy_finished, backfill.overlap)

    def _fail(self, oid: int, backfill: Backfill, job: Job, failure: Exception) -> None:
        name = backfill.table.definition.name
        if isinstance(failure, TableUnavailable):
            if oid not in self._not_before:
                log.info("a table's copy waits", table=name, why=str(failure))
            self._not_before[oid] = self._clock.monotonic() + min(
                _RETRY_SECONDS, self._settings.check_seconds
            )
            self._catalog.look_soon()
            self._start_over(oid)
        elif isinstance(failure, ConditionFailed):
            log.error("a requested copy was given up", table=name, why=str(failure))
            self._store.apply(oid, transitions.copy_given_up, str(failure))
            self._drop(oid)
        else:
            self._failed_at[oid] = (job.request.leaf.oid, job.request.limits.tids.stop)
            self._faults.work_failed(oid, table_error(failure, name), 0)
            self._drop(oid)

    def _begin_again(self, oid: int, backfill: Backfill, chunk: Chunk) -> None:
        if backfill.only_looks and chunk.pages:  # a keyless table's new partition has rows
            self._drop(oid)
            self._store.apply(oid, transitions.copy_requested)
            return
        if chunk.leaf in backfill.progress.leaves and not backfill.wanted:
            progress = rules.restarted(backfill.progress, [chunk.leaf])
            self._store.apply(oid, transitions.copy_advanced, progress)
        self._start_over(oid)

    def _may_take_snapshot(self, oid: int, backfill: Backfill) -> bool:
        if backfill.exported and not self.holds_stream:
            return False
        if self._clock.monotonic() < self._not_before.get(oid, 0) or not self._faults.may_try(oid):
            return False
        if backfill.held:
            held_snapshots = sum(each.held is not None for each in self._active.values())
            if held_snapshots >= self._allowance.workers:
                return False
        return not backfill.replaces_rows or self._main.is_between_transactions

    def _may_copy(self, state: TableState) -> bool:
        return not state.relocating and (state.pause is None or state.pause.cause == "copy")

    def _follow_tables(self) -> None:
        for oid in self._changed & self._turns.keys():
            backfill, state = self._turns[oid], self._store.states.get(oid)
            is_same = state and state.generation == backfill.generation and self._may_copy(state)
            if not (is_same and self._store.carried.get(oid) is backfill.table):
                self._drop(oid)
                if is_same:  # it was planned anew, and so must pass a barrier again
                    self._store.apply(oid, transitions.copy_invalidated)
        self._changed.clear()

    def _drop(self, oid: int) -> None:
        self._abandon_chunks(oid)
        del self._turns[oid], self._steps[oid]
        if self._first:
            self._first.tables.pop(oid, None)

    def _start_over(self, oid: int) -> None:
        self._drop(oid)
        self._store.apply(oid, transitions.copy_invalidated)

    def _end_first_copy(self) -> None:
        if self._first is None or self._first.is_going_on:
            return
        self._first.end()
        for oid, backfill in list(self._turns.items()):
            if backfill.exported and oid not in self._active:
                self._start_over(oid)
        if not any(backfill.exported for backfill in self._turns.values()):
            self._reads.release_exported()
            self._first.release()
            self._first = None

    def _bound_keys(self, oid: int, backfill: Backfill) -> None:
        """A copy under one snapshot pauses its table rather than start over, once its snapshot is passed."""
        count = max(len(keys or ()) for keys in (backfill.held_keys, *(job.keys for job in backfill.jobs)))
        if count <= MOST_KEYS or oid in self._store.paused:
            return
        if backfill.held and backfill.moment and self._main.is_between_transactions:
            self._faults.pause(oid, "copy", self._main.position)
        elif backfill.held and count > 4 * MOST_KEYS:
            self._start_over(oid)
        elif not backfill.held:
            self._abandon_chunks(oid)
            backfill.shrink_chunks()
            self._steps[oid] = self._copy(oid, backfill)  # it may have been waiting with an abandoned chunk

    def _abandon_chunks(self, oid: int) -> None:
        """Nothing more that was read for this table lands."""
        if (backfill := self._active.pop(oid, None)) is None:
            return
        for keys in (backfill.held_keys, *(job.keys for job in backfill.jobs)):
            if keys is not None:
                self._batch.release(backfill.table.plan.topic or "", keys)
        for job in backfill.jobs:
            job.future.cancel()
            self._abandoned.append((job, backfill.held))
        if backfill.held and not backfill.jobs:
            self._reads.release(backfill.held)
        backfill.jobs.clear()

    def _release_abandoned(self) -> None:
        for job, held in [each for each in self._abandoned if each[0].future.done()]:
            self._abandoned.remove((job, held))
            if held:
                self._reads.release(held)

    def _chunks_in_hand(self) -> list[Future[ChunkResult]]:
        """All that take up memory, or soon will."""
        jobs = [job for job, _ in self._abandoned if not job.future.done()]
        for backfill in self._active.values():
            jobs += backfill.jobs
        return [job.future for job in jobs]


def _fits_progress(backfill: Backfill, chunk: Chunk) -> bool:
    """Whether the chunk comes from the file that the copy has been reading, and is one to publish."""
    if backfill.only_looks and chunk.pages:
        return False
    if chunk.leaf not in backfill.progress.leaves:  # only a rewrite could have made it smaller
        return False
    return not rules.was_rewritten(backfill.progress, chunk)
