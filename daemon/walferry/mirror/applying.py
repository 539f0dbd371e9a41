"""Applies batches to a target, within a bounded amount of memory.

A batch is cut into parts. One thread reads and folds a part while another writes the previous one, so that
the target's server and this process work at the same time. The parts are written in order, and only the
writer thread talks to the target.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from typing import Self

from walferry.consumer import Change, ConsumerProgress, Event, Rebuild, SchemaChange, TableSchema, Truncation
from walferry.mirror.health import MirrorHealth
from walferry.mirror.model.folding import PART_BYTES, Fold, fold_for
from walferry.mirror.target.transactions import PreparedWrites, Target

_INTERRUPT_SECONDS = 0.1


class Applier:
    """Folds events, and hands them to the writer thread.

    An error on that thread is raised by a later call, or at the end of the `with` block.
    """

    def __init__(self, target: Target, health: MirrorHealth) -> None:
        self._target, self._health = target, health
        self._folds: dict[int, Fold] = {}
        self._requests: deque[tuple[int, str]] = deque()
        self._written: Counter[str] = Counter()
        self._writer = ThreadPoolExecutor(1, "writer")
        self._writing: Future[None] = self._writer.submit(lambda: None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_details: object) -> None:
        try:
            if failure is None:
                self._writing.result()
        finally:
            while not self._writing.done():
                self._target.interrupt()
                wait([self._writing], _INTERRUPT_SECONDS)
            self._writer.shutdown()

    def apply(self, events: Iterable[Event]) -> None:
        table, held = None, 0
        for event in events:
            if type(event) is Change:
                if event.table is not table:
                    table = event.table
                    if table.id not in self._folds:
                        self._folds[table.id] = fold_for(
                            table, keeps_changes=self._target.keeps_history(table)
                        )
                    add, overhead = self._folds[table.id].add, len(table.columns) * self._target.value_bytes
                add(event)
                held += event.size + overhead
                if held < PART_BYTES:
                    continue
                self._hand_over(lambda: None)
            elif not isinstance(event, Change):
                self._hand_over(partial(self._apply_to_table, event))
            table, held = None, 0

    def commit(self, place: str, followed: Mapping[int, TableSchema], progress: ConsumerProgress) -> None:
        """Commits what has been applied. Call it only between source transactions."""
        self._hand_over(partial(self._commit, place, followed, progress))

    def wait(self) -> None:
        """Returns once all that was handed over has been written."""
        self._writing.result()

    def take_reloads(self) -> list[tuple[int, str]]:
        """The tables that the commits so far have found to need a Rebuild, each with the reason."""
        return [self._requests.popleft() for _ in range(len(self._requests))]

    def _hand_over(self, afterwards: Callable[[], None]) -> None:
        part = deque(self._target.prepared(fold.writes()) for fold in self._folds.values())
        self._folds = {}
        self._writing.result()
        self._writing = self._writer.submit(self._write, part, afterwards)

    # The rest runs on the writer's thread.

    def _write(self, part: deque[PreparedWrites], afterwards: Callable[[], None]) -> None:
        while part:
            prepared = part.popleft()
            self._target.write(prepared)
            writes = prepared.writes
            self._written[str(writes.table)] += len(writes)
            self._health.rows += len(writes)
        afterwards()

    def _commit(self, place: str, followed: Mapping[int, TableSchema], progress: ConsumerProgress) -> None:
        self._target.commit(place, followed, progress)
        self._requests.extend(self._target.request_reloads(progress).items())
        inconsistent = {**progress.inconsistent, **self._target.inconsistent()}
        caught_up = progress.caught_up and not self._target.awaits_reloads
        self._health.committed(
            self._written, replace(progress, inconsistent=inconsistent, caught_up=caught_up)
        )
        self._health.wait_for(progress.paused, self._target.left_behind())
        self._written.clear()

    def _apply_to_table(self, event: SchemaChange | Truncation) -> None:
        if isinstance(event, Rebuild):
            self._target.start_reload(event)
        elif isinstance(event, Truncation):
            self._target.empty(event)
        elif event.old and event.new:
            self._target.follow(event.new)
        elif event.new:
            self._target.start_following(event.new)
        elif event.old:
            self._target.stop_following(event.old.id)
