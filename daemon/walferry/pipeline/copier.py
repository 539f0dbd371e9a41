"""Copying tables within one round's snapshot, range by range."""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import structlog

from walferry.kafka.checkpoint import Checkpoint, Copy, LeafCopy
from walferry.metrics import Metrics
from walferry.pipeline.batch import Batch
from walferry.pipeline.servers import Servers
from walferry.pipeline.tables import Tables
from walferry.pulse import Stopping
from walferry.records import Plan, Record
from walferry.replication import Leaf
from walferry.source.catalog import SourceTable
from walferry.source.scanning import RangeSizer, Scanner

log = structlog.get_logger()

_LOCKED_SECONDS = 5  # how long Kafka may keep us waiting while an ALTER could queue behind our lock
_LOG_SECONDS = 10


@dataclass(frozen=True)
class Round:
    deadline: float
    is_first: bool


@dataclass(frozen=True)
class Task:
    source: SourceTable
    plan: Plan
    copy: Copy
    keep: Callable[[list[Record]], list[Record]] | None = None

    @property
    def is_keyless(self) -> bool:
        return not self.plan.key and not self.plan.outbox


class Copier:
    def __init__(
        self,
        servers: Servers,
        scanner: Scanner,
        checkpoint: Checkpoint,
        tables: Tables,
        batch: Batch,
        metrics: Metrics,
        stop: threading.Event,
    ) -> None:
        self.not_before = 0.0
        """When the limit on the rate allows more rows."""
        self._servers, self._settings, self._pulse = servers, servers.settings, servers.pulse
        self._scanner, self._checkpoint, self._tables = scanner, checkpoint, tables
        self._batch, self._metrics, self._stop = batch, metrics, stop
        self._sizers: dict[int, RangeSizer] = {}
        self._logged_at = time.monotonic()

    def is_over(self, current: Round) -> bool:
        throttled = not current.is_first and self.not_before > time.monotonic()
        return throttled or time.monotonic() >= current.deadline or self._stop.is_set()

    def copy(self, task: Task, current: Round) -> bool:
        """Whether it finished. If not, the task's progress says where to go on."""
        leaves = task.source.published.leaves
        if task.is_keyless:
            self._start_over(task)
        for number, leaf in enumerate(
            leaf for leaf in leaves if task.is_keyless or leaf.oid in task.copy.leaves
        ):
            if number and not task.is_keyless and self.is_over(current):
                return False
            if not self._copy_leaf(task, leaf, current):
                return False
            task.copy.leaves.pop(leaf.oid, None)
            self._sizers.pop(leaf.oid, None)
        self._metrics.copy_progress(str(task.source.table), None)
        return True

    def _start_over(self, task: Task) -> None:
        """With no key to fold a repeat, consumers must first forget what they have."""
        topic = task.plan.topic or ""
        task.copy.rows = 0
        self._batch.commit_if_needed()
        if self._servers.topics.ever_written({topic: self._tables.destinations[topic].layout}):
            self._batch.add(task.plan.truncated(self._batch.stamp()))

    def _is_resumable(self, task: Task) -> bool:
        """Between rounds a row can move to a page already read, and then only its update carries it."""
        carried = (
            "update" in task.source.published.operations and "update" not in self._settings.skip_operations
        )
        return self._scanner.has_page_ranges and not task.is_keyless and (carried or task.plan.outbox)

    def _copy_leaf(self, task: Task, leaf: Leaf, current: Round) -> bool:
        resumable = self._is_resumable(task)
        progress = task.copy.leaves[leaf.oid] if resumable else LeafCopy()
        sizer = self._sizers.setdefault(leaf.oid, RangeSizer())
        while True:
            self._throttle()
            started = time.monotonic()
            with self._scanner.locked(task.source, leaf) as file:
                if file.filenode != progress.filenode:  # the first look, or a rewrite has moved every row
                    progress.filenode, progress.next_page, progress.pages = file.filenode, 0, file.pages
                pages = sizer.after(progress.next_page, progress.pages)
                if pages and self._scanner.has_page_ranges:
                    self._send(task, leaf, pages)
                elif pages:
                    pages = range(progress.pages)
                    self._send(task, leaf, None)
            sizer.took(pages, max(time.monotonic(), self.not_before) - started)
            progress.next_page = pages.stop
            self._checkpoint.touch(task.source.table.oid)
            if progress.next_page >= progress.pages:
                return True
            self._report(task, task.copy.ratio if resumable else progress.next_page / progress.pages)
            if resumable and self.is_over(current):
                return False
            if resumable and self._batch.is_full:
                self._batch.commit()
            elif not resumable and self._stop.is_set():
                raise Stopping

    def _send(self, task: Task, leaf: Leaf, pages: range | None) -> None:
        batch, name, lsn = self._batch, str(task.source.table), self._batch.stamp()
        rate = self._settings.snapshot_rows_per_second
        self._pulse.beat(f"copying {name}")
        for lines in self._scanner.lines(task.source, leaf, pages, task.copy.where):
            records = task.plan.copied(lines, lsn)
            records = task.keep(records) if task.keep else records
            with nullcontext() if pages is None else self._pulse.impatient(_LOCKED_SECONDS):
                batch.add(records)
            batch.counts[name, "r"] += len(records)
            task.copy.rows += len(records)
            if batch.is_overdue:
                batch.commit()
            if rate:
                self.not_before = max(self.not_before, time.monotonic() - 0.2) + len(lines) / rate
            if pages is None:  # one COPY reads it all, so there is no later moment for these
                self._throttle()
                if self._stop.is_set():
                    raise Stopping
            self._pulse.beat(f"copying {name}") if lines else self._pulse.check()

    def _throttle(self) -> None:
        while (wait := self.not_before - time.monotonic()) > 0 and not self._stop.is_set():
            self._pulse.beat("keeping to the copy's rate")
            self._pulse.sleep(min(wait, 0.1))

    def _report(self, task: Task, ratio: float) -> None:
        name = str(task.source.table)
        self._metrics.copy_progress(name, ratio)
        if time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._logged_at = time.monotonic()
            log.info("copying", table=name, rows=task.copy.rows, percent=round(ratio * 100))
