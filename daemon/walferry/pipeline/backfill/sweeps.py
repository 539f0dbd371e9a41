"""Sweeps and repairs, one table at a time: a worker compares, and the loop lands what puts the topic right.

A key that the table lacked gets its delete only if the topic has no record of it since it was folded.
The worker reads what Kafka has, and the loop collects the keys that it publishes meanwhile. Whatever
brings a key back has then either been seen by one of them, or follows the delete.
"""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import structlog

from walferry.compare.comparison import why_incomparable
from walferry.pipeline.backfill.backfill import surviving
from walferry.pipeline.backfill.copies import Copies
from walferry.pipeline.backfill.sweep_reads import SweepRead, SweepReads
from walferry.pipeline.core.context import Context
from walferry.pipeline.core.faults import MAYBE_OF_A_TABLE, table_error
from walferry.pipeline.core.table_store import CarriedTable
from walferry.pipeline.schema.remedies import publishes
from walferry.pipeline.stream.stream import ChangeStream, MainRole
from walferry.postgres.scanning import TableUnavailable
from walferry.records import Record
from walferry.state import transitions

log = structlog.get_logger()

Result = TypeVar("Result")
Steps = Generator[Callable[[], bool], None, Result]
"""Each step yields what it waits for, and goes on at a turn of the loop when that holds."""

_RETRY_SECONDS = 1


@dataclass
class _Sweep:
    """The sweep that is under way, and what its next step waits for."""

    oid: int
    table: CarriedTable
    read: SweepRead
    relocates: bool
    steps: Steps[None]
    awaited: Callable[[], bool] = lambda: True
    started_at: float = 0


class Sweeps:
    """The queue of tables to sweep, repair or relocate, and the steps of each."""

    def __init__(
        self, context: Context, main: ChangeStream[MainRole], copies: Copies, reads: SweepReads
    ) -> None:
        self._settings, self._clock = context.settings, context.clock
        self._store, self._faults, self._batch = context.store, context.faults, context.batch
        self._main, self._copies, self._reads = main, copies, reads
        self._queue: dict[int, int] = {}  # the generation with which each table passed its barrier
        self._current: _Sweep | None = None
        self._not_before = 0.0

    def begin(self, oid: int) -> None:
        """The table has passed its barrier. It goes last, so one that is truncated often starves no other."""
        self._queue.pop(oid, None)
        if oid in self._store.sweeping:
            self._queue[oid] = self._store.states[oid].generation

    def step(self) -> bool:
        """Takes the current sweep one step further. Returns False if it must wait."""
        if self._current and not self._is_wanted(self._current):
            self.close()
        if (sweep := self._current or self._start()) is None or not sweep.awaited():
            return False
        try:
            sweep.awaited = next(sweep.steps)
            return True
        except StopIteration:
            pass
        except TableUnavailable as why:
            log.info("a sweep starts again later", table=sweep.table.definition.name, why=str(why))
            self._not_before = self._clock.monotonic() + _RETRY_SECONDS
            self._store.apply(sweep.oid, transitions.work_postponed)
        except MAYBE_OF_A_TABLE as failure:
            error = table_error(failure, sweep.table.definition.name)
            self._faults.work_failed(sweep.oid, error, self._clock.monotonic() - sweep.started_at)
        self.close()
        return True

    def close(self) -> None:
        if self._current:
            self._current.steps.close()
            self._current.read.close()
            self._current = None

    def _is_due(self, oid: int) -> bool:
        """No table is swept while it is copied."""
        state = self._store.states.get(oid)
        if (
            state is None
            or oid not in self._store.carried
            or (state.pause and not self._copies.is_repairing(oid))
        ):
            return False
        return state.relocating or bool(state.sweep and not state.copying)

    def _is_wanted(self, sweep: _Sweep) -> bool:
        if self._is_due(sweep.oid) and self._store.states[sweep.oid].relocating == sweep.relocates:
            if self._store.carried[sweep.oid].plan is sweep.table.plan:
                return True
            self._store.apply(sweep.oid, transitions.work_postponed)
        return False

    def _start(self) -> _Sweep | None:
        if self._copies.holds_stream or self._clock.monotonic() < self._not_before:
            return None
        for oid, generation in list(self._queue.items()):
            if oid not in self._store.sweeping or self._store.states[oid].generation != generation:
                del self._queue[oid]
            elif self._is_due(oid) and self._faults.may_try(oid):
                del self._queue[oid]
                state, table = self._store.states[oid], self._store.carried[oid]
                read = self._reads.open(
                    table,
                    depth="every key" if state.relocating else state.sweep or "keys",
                    truncated_order=state.truncated_order,
                )
                steps = (
                    self._relocate(oid, table, read) if state.relocating else self._sweep(oid, table, read)
                )
                self._current = _Sweep(
                    oid, table, read, state.relocating, steps, started_at=self._clock.monotonic()
                )
                return self._current
        return None

    def _sweep(self, oid: int, table: CarriedTable, read: SweepRead) -> Steps[None]:
        state, deleted = self._store.states[oid], 0
        log.info("looking for rows that differ" if state.keeps_keys else "sweeping a table", table=state.name)
        # A key that the worker does not find in Kafka is never swept, so all up to the barrier must be there.
        yield lambda: not self._batch.has_records_for(table.plan.topic or "")
        scanned_lsn, differs = yield from result_of(read.compare())
        # Before that position the table is not whole even so: a truncated key may have come back only later.
        yield lambda: self._main.cursor.has_reached(scanned_lsn)
        if differs:
            yield lambda: self._main.cursor.stored.lsn >= scanned_lsn
            self._batch.note_read(scanned_lsn)
            if not state.keeps_keys and publishes(table, "delete", self._settings):
                deleted = yield from self._delete_extra_keys(table, read)
            if read.misplaced and publishes(table, "delete", self._settings):
                yield from self._delete_misplaced_rows(table, read)
        if state.sweep == "values":
            self._store.apply(oid, transitions.found_misplaced, read.misplaced)
        log.info("swept a table", table=state.name, deleted=deleted)
        self._store.apply(oid, transitions.work_recovered)
        needs_rows = differs and state.sweep == "values" and (yield from result_of(read.needs_rows()))
        if needs_rows or (state.sweep == "values" and state.resent_keys):
            if self._store.states[oid].generation == state.generation:
                self._copies.begin(oid, wanted=partial(read.wanted, state.resent_keys))
                yield lambda: not self._copies.is_repairing(oid)
        else:
            self._store.apply(oid, transitions.sweep_finished, state.generation)

    def _delete_extra_keys(self, table: CarriedTable, read: SweepRead) -> Steps[int]:
        topic, deleted = table.plan.topic or "", 0
        while True:
            yield lambda: not self._batch.has_records_for(topic)  # so that the worker finds them all in Kafka
            collected = self._batch.collect_keys(topic)
            try:
                if not (keys := (yield from result_of(read.extra_keys()))):
                    return deleted
                yield lambda: self._main.is_between_transactions
                self._batch.add(surviving(self._deletes(table, keys), collected))
                count = sum(key not in collected for key in keys)
            finally:
                self._batch.release(topic, collected)
            self._batch.counts[table.definition.name, "d"] += count
            deleted += count

    def _delete_misplaced_rows(self, table: CarriedTable, read: SweepRead) -> Steps[None]:
        """These deletes are no changes of the table, so they have no header that would say when."""
        while found := (yield from result_of(read.misplaced_rows())):
            yield lambda: self._main.is_between_transactions
            for partition, keys in found.items():
                self._batch.add_to_partition(partition, self._deletes(table, keys))
        yield lambda: not self._batch.has_records_for(table.plan.topic or "")  # the rows must come later

    def _relocate(self, oid: int, table: CarriedTable, read: SweepRead) -> Steps[None]:
        """Has Kafka delete the misplaced records, before the copy that brings the rows back."""
        name, topic = table.definition.name, table.plan.topic or ""
        yield lambda: not self._batch.has_records_for(topic)
        ends = yield from result_of(read.misplaced_ends())
        if ends and (why := why_incomparable(table.source, table.plan)):
            log.warning("misplaced records stay, as no copy could replace them", table=name, why=why)
        elif ends:
            # A consumer that is reading along must learn of vanished keys, which no later sweep would find.
            scanned_lsn, _ = yield from result_of(read.compare())
            yield lambda: self._main.cursor.stored.lsn >= scanned_lsn
            self._batch.note_read(scanned_lsn)
            yield from self._delete_extra_keys(table, read)
            if not self._others_relocate(oid, topic):
                yield from result_of(read.delete_records(ends))
                log.info("deleted the records that lay outside their keys' partitions", topic=topic)
        self._store.apply(oid, transitions.work_recovered)
        self._store.apply(oid, transitions.relocated)

    def _others_relocate(self, oid: int, topic: str) -> bool:
        """Tables that share a topic each need its records for their deletes, so the last one removes them."""
        others = (self._store.states[each] for each in self._store.sweeping if each != oid)
        return any(state.relocating and state.definition.topic == topic for state in others)

    def _deletes(self, table: CarriedTable, keys: list[bytes]) -> list[Record]:
        self._batch.note_landing(lsn := self._main.cursor.lsn)
        return [record for key in keys for record in table.plan.deleted(key, lsn)]


def result_of(future: Future[Result]) -> Steps[Result]:
    yield future.done
    return future.result()
