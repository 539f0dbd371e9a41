"""The public `Consumer`: its loops over transactions and batches, and how it stops."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import datetime
from itertools import chain
from typing import NamedTuple, Self

from walferry.consumer.cluster import KafkaCluster
from walferry.consumer.events import Event, Stopped, Transaction, TransactionBatch
from walferry.consumer.options import BaseConsumer, ConsumerOptions
from walferry.consumer.place import Place, check_shard, dump_place, load_place
from walferry.consumer.progress import ConsumerProgress, SourceDatabase
from walferry.consumer.sequencer import Sequencer
from walferry.consumer.subscription import Horizon
from walferry.consumer.tables import TableSchema
from walferry.protocol import LSN
from walferry.records import header
from walferry.watchdog import Watchdog

_POLL_SECONDS = 0.025
_EMPTY_STEP_SECONDS = 1
_IDLE_SECONDS = 4  # the longest that an idle consumer goes without reading the checkpoint
_STALE_SECONDS = 10  # the same for a busy consumer
_RUN_LENGTH = 1000


class Standing(NamedTuple):
    """All that a consumer says of itself between two transactions."""

    place: str
    progress: ConsumerProgress
    tables: dict[int, TableSchema]
    rebuilds: dict[int, str]
    """Those that were asked for and have not come, which the place does not remember."""


class Consumer(BaseConsumer):
    """Delivers a source's transactions whole and in commit order. `BaseConsumer` describes its arguments.

    Use it from one thread. Only `stop` and `progress` may be used from others.
    """

    @classmethod
    def _of(cls, options: ConsumerOptions, place: str | None) -> Self:
        consumer = cls.__new__(cls)
        consumer._open(options, place)
        return consumer

    def _open(self, options: ConsumerOptions, place: str | None) -> None:
        self._options = options
        self._place = (
            load_place(place, *self.pipelines) if place else Place(self.name, [], shard=options.shard)
        )
        check_shard(self._place, options.shard)
        self._watchdog = Watchdog(options.settings.stall_seconds)
        self._cleanup = ExitStack()
        self._connected: tuple[KafkaCluster, Sequencer] | None = None
        self._is_inside = self._is_spent = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @property
    def place(self) -> str:
        """Where to resume: just after the last transaction or batch that was iterated to its end."""
        if self._is_inside:
            raise RuntimeError(
                "there is no place inside a transaction or a batch: iterate it to its end first"
            )
        return self._connected[1].place() if self._connected else dump_place(self._place)

    @property
    def progress(self) -> ConsumerProgress:
        return self._connected[1].progress() if self._connected else ConsumerProgress()

    @property
    def tables(self) -> dict[int, TableSchema]:
        """The current schema of each table, by its id. It includes tables described before `place`."""
        return self._connected[1].dispatcher.tables() if self._connected else {}

    @property
    def source(self) -> SourceDatabase | None:
        """The database that the pipeline reads, or None until the consumer has connected."""
        horizon = self._connected[1].horizon if self._connected else None
        return horizon.checkpoint.source if horizon else None

    def connect(self) -> None:
        """Reads the pipeline's checkpoint now, to raise any error early. Calling it is optional."""
        _, sequencer = self._parts()
        if sequencer.horizon is None:
            self._refresh(sequencer)

    def transactions(self, *, until_caught_up: bool = False) -> Iterator[Transaction]:
        """Each transaction of the source that changed a subscribed table, in commit order.

        With `until_caught_up`, it ends once all that was published at the call has been delivered, and no
        copy or sweep of those tables is under way.
        """
        yield from filter(None, self._transactions(until_caught_up))

    def _transactions(self, until_caught_up: bool) -> Iterator[Transaction | None]:
        """Also gives None whenever it has looked for a transaction in vain."""
        with suppress(Stopped):
            for sequencer, horizon, events in self._steps(_RUN_LENGTH, True, until_caught_up):
                if (first := next(events, None)) is None:
                    yield None
                    continue
                transaction = Transaction(chain([first], events), *_position(sequencer, horizon))
                yield transaction
                transaction._pass()

    def batches(self, size: int = 50_000, *, until_caught_up: bool = False) -> Iterator[TransactionBatch]:
        """Whole transactions, joined into batches.

        A batch ends with the transaction that brings it to `size` records, or sooner if no more are ready.
        While there are no records, an empty batch comes about once a second.
        """
        if size < 1:
            raise ValueError("a batch's size must be at least 1")
        with suppress(Stopped):
            for _, _, events in self._steps(size, False, until_caught_up):
                batch = TransactionBatch(events)
                yield batch
                batch._pass()

    def rebuild(self, table_id: int, reason: str) -> None:
        """Asks for a Rebuild of a table. Call it between transactions or batches.

        It comes once any copy, sweep or repair of the table has been read. The place does not remember it.
        """
        self._parts()[1].request_rebuild(table_id, reason)

    def pass_pauses(self) -> None:
        """From now on, the other tables do not wait for a paused one. Call it before the first read.

        Such a table is in `progress.passed_ids`. Store that fact with the place, and ignore the table's
        changes from then on. Once it has left `passed_ids` and the consumer has caught up, `rebuild` it.
        """
        self._parts()[1].pass_pauses()

    def stop(self) -> None:
        """Ends the loop. If a transaction or a batch is being iterated, that may raise Stopped."""
        self._watchdog.failure = Stopped()  # without a lock, since a signal handler may call this

    def close(self) -> None:
        self._is_spent = True
        self._cleanup.close()

    def _standing(self) -> Standing:
        rebuilds = self._connected[1].requested_rebuilds() if self._connected else {}
        return Standing(self.place, self.progress, self.tables, rebuilds)

    def _parts(self) -> tuple[KafkaCluster, Sequencer]:
        if self._is_spent:
            raise RuntimeError("this consumer was closed or has failed: open a new one from the stored place")
        if self._connected is None:
            cluster = KafkaCluster(self._options.settings, self._watchdog)
            self._cleanup.callback(cluster.close)
            sequencer = Sequencer(cluster, self._place, self._options, self._watchdog.check)
            self._cleanup.callback(sequencer.close)
            self._connected = cluster, sequencer
        return self._connected

    def _steps(
        self, size: int, single: bool, until_caught_up: bool
    ) -> Iterator[tuple[Sequencer, Horizon, Iterator[Event]]]:
        cluster, sequencer = self._parts()
        if self._is_inside:
            raise RuntimeError("a transaction was left half read: open a new consumer from the stored place")
        horizon, goal = self._refresh(sequencer), None
        while True:
            self._watchdog.check()
            if goal is None and until_caught_up and not horizon.is_working:
                goal = horizon.published
            events = self._guarded(sequencer, sequencer.events(size, single=single))
            yield sequencer, horizon, events
            for _ in events:  # what the program did not read counts as delivered
                pass
            self._watchdog.check()
            self._parts()
            if goal is not None and sequencer.has_reached(min(goal, horizon.published)):
                return
            if sequencer.needs_refresh:
                has_news = self._wait_for_checkpoint(cluster)
                if has_news or horizon.is_waiting or time.time() - horizon.time >= _IDLE_SECONDS:
                    horizon = self._refresh(sequencer)
            elif time.time() - horizon.time > _STALE_SECONDS:
                horizon = self._refresh(sequencer)

    def _wait_for_checkpoint(self, cluster: KafkaCluster) -> bool:
        """Returns False if none comes before the next empty step is due."""
        deadline = time.monotonic() + _EMPTY_STEP_SECONDS
        while not cluster.has_new_checkpoint():
            if time.monotonic() >= deadline:
                return False
            self._watchdog.sleep(_POLL_SECONDS)
        return True

    def _refresh(self, sequencer: Sequencer) -> Horizon:
        self._is_spent = True  # a refresh that fails half way leaves the subscription half changed
        horizon = sequencer.refresh()
        self._is_spent = False
        return horizon

    def _guarded(self, sequencer: Sequencer, events: Iterator[Event]) -> Iterator[Event]:
        try:
            if (first := next(events, None)) is not None:
                self._is_inside = True
                yield first
                yield from events
        except Exception:
            self._is_spent = True
            self._is_inside |= (
                sequencer.first_record is not None
            )  # a record may have been taken, and held back
            raise
        self._is_inside = False


def _position(sequencer: Sequencer, horizon: Horizon) -> tuple[LSN, datetime | None]:
    if sequencer.first_record is None:
        return LSN(header.lsn_of(horizon.limit)), None
    order, content = sequencer.first_record[0], sequencer.first_record[3]
    return LSN(header.lsn_of(order)), header.commit_time_of(content)
