"""The one loop. It owns the producer and the checkpoint, and it waits only for Kafka.

Each turn takes what the workers have brought, moves the streams, lands copied rows between two
transactions, and commits if that is due. A commit goes to Kafka first, and only then to the slot.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from walferry.errors import WalferryError, of_table
from walferry.pipeline.backfill.scheduler import Scheduler
from walferry.pipeline.core.context import Context
from walferry.pipeline.reporting import Reporter
from walferry.pipeline.requests import RequestQueue
from walferry.pipeline.schema.catalog_jobs import CatalogJobs
from walferry.pipeline.servers import Restart
from walferry.pipeline.stream.streams import Streams
from walferry.watchdog import Watchdog

_BUSY_SECONDS = 0.02
_BESIDE_A_COPY_SECONDS = 0.04  # for how long a change may wait, so that copied rows share its commit


class Loop:
    """Gives the streams, the copies and the requests their turns, and commits what they have produced."""

    def __init__(
        self,
        context: Context,
        streams: Streams,
        scheduler: Scheduler,
        catalog: CatalogJobs,
        requests: RequestQueue,
        reporter: Reporter,
        watchdog: Watchdog,
    ) -> None:
        self.streams, self.scheduler, self.requests = streams, scheduler, requests
        self._catalog, self._follower = catalog, catalog.follower
        self._reporter, self._watchdog = reporter, watchdog
        self._settings, self._clock, self._publisher = context.settings, context.clock, context.publisher
        self._checkpoint, self._faults, self._batch = context.checkpoint, context.faults, context.batch
        self._committed_at = 0.0
        self._state_has_changed = True

    def run(self, stop: threading.Event, wake: threading.Event) -> None:
        """Returns after the last commit. Another thread sets `wake` when it has something for the loop."""
        while not stop.is_set():
            wake.clear()
            if not self.turn():
                is_busy = (
                    self._batch.has_records or self.scheduler.is_pending or self.streams.has_paused_tables
                )
                is_busy |= self._checkpoint.pipeline_state.awaits_look
                wake.wait(_BUSY_SECONDS if is_busy else self._settings.idle_seconds)
        with self._restarting_after_rejection():
            self._drain(wake)

    def turn(self) -> bool:
        """Does all that can be done now. Returns False if it must wait for another thread or for time."""
        with self._restarting_after_rejection():
            return self._turn()

    @contextmanager
    def _restarting_after_rejection(self) -> Iterator[None]:
        """One rejected record fails the whole transaction, so the next attempt pauses its topic's tables."""
        try:
            yield
        except WalferryError as error:
            topic = self._publisher.rejected_topic
            if topic and self._faults.can_pause(topic):
                raise Restart(rejection=(topic, of_table(error, ""))) from None
            raise

    def _drain(self, wake: threading.Event) -> None:
        """A batch should end on a PostgreSQL commit, but a long transaction can go on after a restart."""
        deadline = self._clock.monotonic() + self._settings.drain_seconds / 4
        while (
            not self.streams.is_between_transactions
            and self._clock.monotonic() < deadline
            and not self._batch.is_overdue
        ):
            wake.clear()
            self._take_news()
            if not self.streams.step(stop_at_commit=True):
                wake.wait(_BUSY_SECONDS)
        self._commit()
        self._release_consumers(wake, deadline)

    def _release_consumers(self, wake: threading.Event, deadline: float) -> None:
        """Without one more look at the catalog, consumers could not vouch for the last transactions."""
        while self._checkpoint.pipeline_state.awaits_look and self._clock.monotonic() < deadline:
            wake.clear()
            self._catalog.step(self.streams.position)
            if self._checkpoint.pipeline_state.awaits_look:
                wake.wait(_BUSY_SECONDS)
            else:
                self._commit()

    def _turn(self) -> bool:
        streams, progressed = self.streams, self._take_news()
        if restart := self.requests.restart or streams.restart:  # before this producer sends anything more
            self._commit()
            raise restart
        if obstacle := self._faults.obstacle():
            if self.requests.waiting:  # one of them may pause that table
                return progressed
            self._reporter.note_obstacle(obstacle)
            self._commit()
            raise obstacle
        if not self._committed_at:  # a pause for one refused topic must not be lost to another's refusal
            self._commit()
        progressed |= streams.step(stop_at_commit=self._batch.is_full, hold_main=self.scheduler.holds_stream)
        is_behind = streams.is_behind  # the changes that arrive while a chunk lands are no backlog
        if streams.is_between_transactions:
            self._follower.pass_position(streams.main.cursor.lsn)
            # The stream goes first, but even behind a backlog the copies get one turn for each commit.
            if not is_behind or self._batch.is_full or not self._batch.has_records:
                progressed |= self.scheduler.land()
            streams.send_heartbeat()
        if streams.restart or self._faults.obstacle():
            return True
        if not self._is_commit_due(is_behind=is_behind):
            self._publisher.poll()
        elif self._publisher.await_registration():  # the next turn adds what has arrived meanwhile
            progressed = True
        else:
            self._commit()
        streams.confirm()
        self._state_has_changed |= self._reporter.note_progress(has_caught_up=streams.has_caught_up)
        self._state_has_changed |= self._reporter.note_waits()
        return self.scheduler.start_reads() or progressed

    def _take_news(self) -> bool:
        self._watchdog.beat("streaming")
        pipeline_state = self._checkpoint.pipeline_state
        is_awaited, mark = pipeline_state.awaits_look, pipeline_state.catalog
        self.streams.note_visible(self._catalog.step(self.streams.position))
        self._state_has_changed |= is_awaited and pipeline_state.catalog is not mark
        took_request = self.requests.step(self.streams.position)
        self._state_has_changed |= took_request
        return took_request

    def _is_commit_due(self, *, is_behind: bool) -> bool:
        batch, streams = self._batch, self.streams
        if batch.is_overdue or not streams.is_between_transactions:
            return batch.is_overdue
        if batch.is_full or self._state_has_changed:
            return True
        if batch.has_records and is_behind:
            return False
        # A position alone is stored at leisure, since a busy server has a new one all the time.
        rested = self._clock.monotonic() - self._committed_at >= min(1, self._settings.check_seconds / 2)
        has_news = batch.has_records or self._checkpoint.has_changes
        if self.scheduler.is_reading or streams.is_catching_up:
            has_news = batch.age_of_changes >= _BESIDE_A_COPY_SECONDS or (has_news and rested)
        return has_news or (rested and (streams.has_moved or self._follower.has_new_mark))

    def _commit(self) -> None:
        """Every record up to the streams' positions has been added, and no later one."""
        batch, streams = self._batch, self.streams
        batch.counts.update(streams.take_counts())
        position = self._checkpoint.pipeline_state.position = streams.position()
        self._follower.before_commit(position.lsn, batch.counts)
        self._watchdog.beat("committing to Kafka")
        self._publisher.commit(self._checkpoint.take_changes(self._settings.state_topic))
        streams.note_stored(position)
        self._faults.note_stored()
        self._reporter.note_commit(batch, holds_stream=self.scheduler.holds_stream)
        batch.clear()
        streams.confirm()
        self._committed_at, self._state_has_changed = self._clock.monotonic(), False
