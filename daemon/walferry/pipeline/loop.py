"""The one loop. It owns the producer and the checkpoint, and it waits only for Kafka.

Each turn takes what the workers have brought, moves the streams, lands copied rows between two
transactions, and commits if that is due. A commit goes to Kafka first, and only then to the slot.
"""

import threading
import time
from dataclasses import dataclass, field

from walferry.kafka.publisher import Publisher
from walferry.pipeline.backfill.work import TopicWork
from walferry.pipeline.batch import Batch
from walferry.pipeline.faults import TableFaults
from walferry.pipeline.reporting import Reporter
from walferry.pipeline.request_queue import RequestQueue
from walferry.pipeline.schema.catalog_follower import CatalogFollower
from walferry.pipeline.schema.catalog_jobs import CatalogJobs
from walferry.pipeline.stream.streams import Streams
from walferry.settings import Settings
from walferry.state.checkpoint import Checkpoint
from walferry.watchdog import Watchdog

_BUSY_SECONDS = 0.02
_BESIDE_A_COPY_SECONDS = 0.04  # for how long a change may wait, so that copied rows share its commit


@dataclass
class Loop:
    settings: Settings
    publisher: Publisher
    checkpoint: Checkpoint
    batch: Batch
    streams: Streams
    work: TopicWork
    catalog: CatalogJobs
    follower: CatalogFollower
    requests: RequestQueue
    faults: TableFaults
    reporter: Reporter
    watchdog: Watchdog
    wake: threading.Event
    _committed_at: float = 0
    _head_has_changed: bool = field(default=True, init=False)

    def run(self, stop: threading.Event) -> None:
        """Returns after the last commit."""
        while not stop.is_set():
            self.wake.clear()
            if not self.turn():
                is_busy = self.batch.has_records or self.work.is_pending or self.streams.has_paused_tables
                is_busy |= self.checkpoint.head.awaits_look
                self.wake.wait(_BUSY_SECONDS if is_busy else self.settings.idle_seconds)
        # A batch should end on a PostgreSQL commit, but a long transaction can go on after a restart.
        deadline = time.monotonic() + self.settings.drain_seconds / 4
        while (
            not self.streams.is_between_transactions
            and time.monotonic() < deadline
            and not self.batch.is_overdue
        ):
            self.wake.clear()
            self._take_news()
            if not self.streams.step(stop_at_commit=True):
                self.wake.wait(_BUSY_SECONDS)
        self._commit()
        self._release_consumers(deadline)

    def _release_consumers(self, deadline: float) -> None:
        """Without one more look at the catalog, consumers could not vouch for the last transactions."""
        while self.checkpoint.head.awaits_look and time.monotonic() < deadline:
            self.wake.clear()
            self.catalog.step(self.streams.position)
            if self.checkpoint.head.awaits_look:
                self.wake.wait(_BUSY_SECONDS)
            else:
                self._commit()

    def turn(self) -> bool:
        """Whether it got anywhere. If not, nothing happens before a thread wakes it or time passes."""
        streams, progressed = self.streams, self._take_news()
        if restart := self.requests.restart or streams.restart:  # before this producer sends anything more
            self._commit()
            raise restart
        if obstacle := self.faults.obstacle():
            if self.requests.waiting:  # one of them may pause that table
                return progressed
            self.reporter.note_obstacle(obstacle)
            self._commit()
            raise obstacle
        if not self._committed_at:  # a pause for one refused topic must not be lost to another's refusal
            self._commit()
        progressed |= streams.step(stop_at_commit=self.batch.is_full, hold_main=self.work.holds_stream)
        if streams.is_between_transactions:
            self.follower.pass_position(streams.main.cursor.lsn)
            # The stream goes first, but even behind a backlog the copies get one turn for each commit.
            if not streams.is_behind or self.batch.is_full or not self.batch.has_records:
                progressed |= self.work.land()
            streams.send_heartbeat()
        if streams.restart or self.faults.obstacle():
            return True
        if self._is_commit_due():
            self._commit()
        else:
            self.publisher.poll()
        streams.confirm()
        self._head_has_changed |= self.reporter.note_progress(has_caught_up=streams.has_caught_up)
        return self.work.order() or progressed

    def _take_news(self) -> bool:
        self.watchdog.beat("streaming")
        head = self.checkpoint.head
        is_awaited, mark = head.awaits_look, head.catalog
        self.streams.note_visible(self.catalog.step(self.streams.position))
        self._head_has_changed |= is_awaited and head.catalog is not mark
        took_request = self.requests.step(self.streams.position)
        self._head_has_changed |= took_request
        return took_request

    def _is_commit_due(self) -> bool:
        batch, streams = self.batch, self.streams
        if batch.is_overdue or not streams.is_between_transactions:
            return batch.is_overdue
        if batch.is_full or self._head_has_changed:
            return True
        if batch.has_records and streams.is_behind:
            return False
        # A position alone is stored at leisure, since a busy server has a new one all the time.
        rested = time.monotonic() - self._committed_at >= min(1, self.settings.check_seconds / 2)
        has_news = batch.has_records or self.checkpoint.has_changes
        if self.work.is_reading or streams.is_catching_up:
            has_news = batch.age_of_changes >= _BESIDE_A_COPY_SECONDS or (has_news and rested)
        return has_news or (rested and (streams.has_moved or self.follower.has_new_mark))

    def _commit(self) -> None:
        """Every record up to the streams' positions has been added, and no later one."""
        batch, streams = self.batch, self.streams
        batch.counts.update(streams.take_counts())
        position = self.checkpoint.head.position = streams.position()
        self.follower.before_commit(position.lsn, batch.counts)
        self.watchdog.beat("committing to Kafka")
        self.publisher.commit(self.checkpoint.take_changes(self.settings.state_topic))
        streams.note_stored(position)
        self.faults.note_stored()
        self.reporter.note_commit(batch, holds_stream=self.work.holds_stream)
        batch.clear()
        streams.confirm()
        self._committed_at, self._head_has_changed = time.monotonic(), False
