"""The backfills that are under way: ordering their chunks from the workers, and letting go of them."""

from collections.abc import Iterator

from walferry.pipeline.backfill.backfill import Backfill, Job
from walferry.pipeline.backfill.reads import HeldSnapshot, TableReads
from walferry.pipeline.batch import Batch
from walferry.pipeline.stream.roles import MainRole


class ChunkOrders:
    def __init__(self, reads: TableReads, batch: Batch, main: MainRole) -> None:
        self.active: dict[int, Backfill] = {}
        """Those that have a job, or hold a snapshot."""
        self._reads, self._batch, self._main = reads, batch, main
        self._abandoned: list[tuple[Job, HeldSnapshot | None]] = []

    def jobs(self) -> Iterator[Job]:
        """All that take up memory, or soon will."""
        for job, held in [each for each in self._abandoned if each[0].future.done()]:
            self._abandoned.remove((job, held))
            if held:
                self._reads.release(held)
        yield from (job for job, _ in self._abandoned)
        yield from (job for backfill in self.active.values() for job in backfill.jobs)

    @property
    def held_snapshots(self) -> int:
        return sum(backfill.held is not None for backfill in self.active.values())

    def order(self, oid: int, backfill: Backfill) -> bool:
        """Whether it had a chunk to order. From this moment on, the keys of its changes are collected."""
        if (order := backfill.next_order(self._main.maybe_invisible_xids)) is None:
            return False
        keys = backfill.held_keys
        if keys is None:
            plan = backfill.table.plan
            keys = self._batch.collect_keys(plan.topic) if plan.topic and plan.key else set()
            backfill.held_keys = keys if backfill.held else None
        backfill.jobs.append(Job(order, self._reads.read(order, backfill.held), keys))
        self.active[oid] = backfill
        return True

    def note_landed(self, oid: int, backfill: Backfill, job: Job) -> None:
        if not backfill.held:
            self._batch.release(backfill.table.plan.topic or "", job.keys)
            if not backfill.jobs:
                del self.active[oid]

    def abandon(self, oid: int) -> None:
        """Nothing more that was read for this table lands."""
        if (backfill := self.active.pop(oid, None)) is None:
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
