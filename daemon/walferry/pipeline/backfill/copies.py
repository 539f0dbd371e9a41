"""Whose turn it is to be copied, and what becomes of each chunk that a worker brings.

Tables take turns chunk by chunk, so a small one never waits for a large one.
"""

from collections import OrderedDict
from itertools import islice

import structlog

from walferry.pipeline.backfill import backfill as decisions
from walferry.pipeline.backfill.allowance import Allowance
from walferry.pipeline.backfill.backfill import Backfill, Job
from walferry.pipeline.backfill.first_copy import FirstCopy
from walferry.pipeline.backfill.orders import ChunkOrders
from walferry.pipeline.backfill.reads import LineFilter, TableReads
from walferry.pipeline.context import Context
from walferry.pipeline.faults import MAYBE_OF_A_TABLE, table_error
from walferry.pipeline.schema.catalog_jobs import CatalogJobs
from walferry.pipeline.schema.remedies import publishes
from walferry.pipeline.stream.roles import MainRole
from walferry.pipeline.stream.stream import ChangeStream
from walferry.postgres.conditions import ConditionFailed
from walferry.postgres.scanning import TableUnavailable
from walferry.state import transitions
from walferry.state.table_state import Copy, LeafCopy, TableState

log = structlog.get_logger()

MOST_KEYS = 50_000
"""How many may be collected for one chunk."""

_TABLES_FOR_EACH_TURN = 64
_RETRY_SECONDS = 1
_LOG_SECONDS = 10


class Copies:
    def __init__(
        self,
        context: Context,
        main: ChangeStream[MainRole],
        catalog: CatalogJobs,
        reads: TableReads,
        first: FirstCopy | None,
        *,
        has_ranges: bool,
    ) -> None:
        settings, self._clock = context.settings, context.clock
        self._store, self._faults, self._batch = context.store, context.faults, context.batch
        self._settings, self._main, self._catalog = settings, main, catalog
        self._orders = ChunkOrders(reads, context.batch, main.role)
        self._allowance = Allowance(
            settings.snapshot_workers, settings.snapshot_rows_per_second, context.clock
        )
        self._first, self._has_ranges = first, has_ranges
        self._turns: OrderedDict[int, Backfill] = OrderedDict()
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
        return self._first is not None and self._first.is_going_on()

    @property
    def is_reading(self) -> bool:
        return any(backfill.jobs for backfill in self._orders.active.values())

    def keeps_paused(self, oid: int) -> bool:
        """Whether the pause that its copy asked for must last."""
        state, table = self._store.states[oid], self._store.carried.get(oid)
        is_due = state.copying and not state.fault and table and decisions.is_keyless(table)
        return oid in self._orders.active or bool(is_due)

    def is_repairing(self, oid: int) -> bool:
        return oid in self._turns and self._turns[oid].wanted is not None

    def begin(self, oid: int, *, exported: str | None = None, wanted: LineFilter | None = None) -> None:
        """The table has passed its barrier. With `wanted`, only those rows are published, as a repair."""
        self._follow_tables()
        state, table = self._store.states[oid], self._store.carried.get(oid)
        if table is None or oid in self._turns or not self._may_copy(state):
            return
        if state.pause and not decisions.is_keyless(table):
            return  # an earlier copy left it behind, and its waiting changes would land on top of newer rows
        leaves = dict.fromkeys(table.definition.leaves, LeafCopy())
        if progress := Copy(leaves=leaves, leaf_count=len(leaves)) if wanted else state.copying:
            # Between snapshots a row can move to a range that was read, and then only its update carries it.
            follows_moves = table.plan.outbox or (
                table.plan.key and publishes(table, "update", self._settings)
            )
            one_snapshot, sizer = not (follows_moves and self._has_ranges), self._allowance.sizer()
            self._turns[oid] = Backfill(
                table,
                state.generation,
                progress,
                sizer,
                one_snapshot=one_snapshot,
                exported=exported,
                wanted=wanted,
            )

    def order_chunks(self) -> None:
        self._follow_tables()
        self._end_first_copy()
        for oid, backfill in list(self._orders.active.items()):
            self._bound_keys(oid, backfill)
        ordered = True
        while ordered:
            ordered = False
            under_way = [each for each in self._orders.active.items() if each[1].held]
            for oid, backfill in [*under_way, *islice(self._turns.items(), _TABLES_FOR_EACH_TURN)]:
                if not self._allowance.has_room(self._orders.jobs()):
                    return
                if self._turns.get(oid) is backfill:
                    # An outbox goes first, so that the events which the stream brings do not overtake it.
                    self._turns.move_to_end(oid, last=not backfill.table.plan.outbox)
                    ordered |= self._is_due(oid, backfill) and self._orders.order(oid, backfill)
        list(self._orders.jobs())  # which lets go of abandoned snapshots

    def land_chunks(self) -> bool:
        """Lands about one chunk's worth, between two transactions. Says whether there was any."""
        self._follow_tables()
        room, landed = self._allowance.chunk_bytes // 2, False
        for oid, backfill in list(self._orders.active.items()):
            if room > 0 and backfill.jobs and backfill.jobs[0].future.done():
                size = self._try_landing(oid, backfill, backfill.jobs[0])
                room, landed = room - (size or 0), landed or size is not None
        return landed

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
        self._orders.abandon(oid)
        del self._turns[oid]
        if self._first:
            self._first.tables.pop(oid, None)

    def _start_over(self, oid: int) -> None:
        self._drop(oid)
        self._store.apply(oid, transitions.copy_invalidated)

    def _end_first_copy(self) -> None:
        if self._first is None or self._first.is_going_on():
            return
        for oid, backfill in list(self._turns.items()):
            if backfill.exported and oid not in self._orders.active:
                self._start_over(oid)
        if not any(backfill.exported for backfill in self._turns.values()):
            self._first.release()
            self._first = None

    def _is_due(self, oid: int, backfill: Backfill) -> bool:
        if not backfill.progress.leaves:
            self._finish(oid, backfill)
            return False
        if backfill.held and oid in self._orders.active:
            return True
        if backfill.exported and not self.holds_stream:
            return False
        if self._clock.monotonic() < self._not_before.get(oid, 0) or not self._faults.may_try(oid):
            return False
        if backfill.held and self._orders.held_snapshots >= self._allowance.workers:
            return False
        if backfill.replaces_rows:
            if not self._main.is_between_transactions:
                return False
            # Its snapshot must see all that is published of it, and the broker must know of those records.
            self._faults.pause(oid, "copy", self._main.position)
            return not self._batch.has_records_for(backfill.table.plan.topic or "")
        return True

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
            self._orders.abandon(oid)
            backfill.order_smaller_chunks()

    def _try_landing(self, oid: int, backfill: Backfill, job: Job) -> int | None:
        """Gives the chunk's size, or None if it has to wait."""
        try:
            result = job.future.result()
            if not decisions.may_land(result.moment, self._main.cursor.has_reached):
                return None
            if not self._is_in_order(oid, backfill, job):
                return 0
            pause = self._store.paused.get(oid)
            lsn = pause.position.lsn if pause else self._main.cursor.lsn
            records = backfill.records(job, lsn)
            if backfill.table.plan.outbox and not self._catalog.admits_events(records):
                return None
        except (TableUnavailable, ConditionFailed, *MAYBE_OF_A_TABLE) as failure:
            self._fail(oid, backfill, job, failure)
            return 0
        self._batch.note_read(result.moment.lsn)
        self._batch.note_landing(lsn if records else 0)
        self._batch.add(records)
        if rows := backfill.land(records):
            self._batch.counts[backfill.table.definition.name, "r"] += rows
        self._store.apply(oid, transitions.floor_raised, lsn)
        self._allowance.note_rows(result.rows_read)
        self._orders.note_landed(oid, backfill, job)
        self._note_progress(oid, backfill, job)
        return result.chunk.size

    def _is_in_order(self, oid: int, backfill: Backfill, job: Job) -> bool:
        """If the chunk shows that the copy has to begin again, this sees to it."""
        chunk = job.future.result().chunk
        if backfill.only_looks and chunk.pages:
            self._store.apply(oid, transitions.copy_requested)
        elif chunk.leaf not in backfill.progress.leaves:  # only a rewrite could have made it smaller
            self._start_over(oid)
        elif decisions.was_rewritten(backfill.progress, chunk):
            if not backfill.wanted:
                self._store.apply(
                    oid, transitions.copy_advanced, decisions.restarted(backfill.progress, [chunk.leaf])
                )
            self._start_over(oid)
        else:
            return True
        return False

    def _note_progress(self, oid: int, backfill: Backfill, job: Job) -> None:
        progress, chunk = backfill.progress, job.future.result().chunk
        self._not_before.pop(oid, None)
        leaf, stop = self._failed_at.get(oid, (chunk.leaf, 0))
        if leaf not in progress.leaves or (leaf == chunk.leaf and chunk.tids.stop >= stop):
            self._failed_at.pop(oid, None)
            self._store.apply(oid, transitions.work_recovered)
        if not progress.leaves:
            self._finish(oid, backfill)
        elif not backfill.wanted:
            self._store.apply(oid, transitions.copy_advanced, progress)
            if self._clock.monotonic() - self._logged_at >= _LOG_SECONDS:
                self._logged_at, name = self._clock.monotonic(), backfill.table.definition.name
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
        else:
            self._failed_at[oid] = (job.order.leaf.oid, job.order.limits.tids.stop)
            self._faults.work_failed(oid, table_error(failure, name), 0)
            self._drop(oid)
