"""Runs a mirror: takes the target's lock, applies batch after batch, and retries after outages.

An *attempt* lasts from connecting to the first error. Each attempt starts from the consumer's place as it is
stored in the target. So an attempt may end at any moment, by an error, a signal or a crash, and nothing is
lost or applied twice.
"""

import random
import time
from collections.abc import Mapping, Sequence
from contextlib import closing

import structlog

from walferry.consumer import Consumer, ConsumerProgress, OutageError, SetupError, WalferryError
from walferry.mirror.applying import Applier
from walferry.mirror.databases.database import TargetDatabase
from walferry.mirror.health import MirrorHealth
from walferry.mirror.options import FaultPolicy, MirrorOptions
from walferry.mirror.target.bookkeeping import Bookkeeping
from walferry.mirror.target.rows import RejectedRowError
from walferry.mirror.target.transactions import Target

log = structlog.get_logger()

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.1, 3
_LOCK_SECONDS = 0.2
_LOCK_PATIENCE_SECONDS = 5  # the session of a mirror that was just killed may still be ending


class Mirror:
    """Keeps one target equal to one pipeline's topics, attempt after attempt."""

    def __init__(
        self,
        database: TargetDatabase,
        environ: Mapping[str, str],
        options: MirrorOptions,
        health: MirrorHealth,
        *,
        until_caught_up: bool,
        pipelines: Sequence[str] = (),
    ) -> None:
        self._pipelines = pipelines
        self._database, self._environ, self._options, self._health = database, environ, options, health
        self._until_caught_up = until_caught_up
        self._failures = 0
        self._retry_times: dict[int, float] = {}
        self._has_checked_patterns = False

    def run(self) -> ConsumerProgress:
        """Mirrors until a lasting error. It returns only with `until_caught_up`, once it has caught up."""
        with self._consumer(None) as unopened:
            pipeline = unopened.name
        while True:
            try:
                with closing(self._database):
                    progress = self._attempt(pipeline)
                if progress:
                    return progress
                continue
            except self._database.error as failure:
                error = self._database.explain(failure)
            except WalferryError as failure:
                error = failure
            self._wait_after(error)

    def _attempt(self, pipeline: str) -> ConsumerProgress | None:
        """None if a table was left behind or frozen, so that the next attempt can go on with the others."""
        self._database.connect()
        pipeline = self._followed_pipeline() or pipeline
        self._take_lock(pipeline)
        target = Target(self._database, pipeline, self._options)
        target.retry_times = self._retry_times
        target.load()
        with closing(target), self._consumer(target.place) as consumer:
            if self._options.on_table_fault is FaultPolicy.PAUSE:
                consumer.pass_pauses()
            consumer.connect()
            if consumer.source and self._database.is_source(consumer.source):
                raise SetupError(
                    f"the target is database {consumer.source.database}, which is the pipeline's own source",
                    why="The mirror would write to the tables that it reads.",
                    fix="give --to another database",
                )
            log.info("mirroring", pipeline=pipeline, resuming=target.place is not None)
            self._health.watch(consumer)
            try:
                target.resume(consumer.tables)
                self._follow(consumer, target)
            except RejectedRowError as error:
                if not target.note_rejection(error):
                    if error.table_name:
                        self._health.reject(error.table_name, error)
                    raise
                log.warning("a table is left behind until the target takes its rows", what=error.what)
                return None
            except self._database.unknown_column:
                if not target.freeze_damaged():
                    raise
                return None
            finally:
                self._health.watch(None)
            return self._health.progress or consumer.progress

    def _follow(self, consumer: Consumer, target: Target) -> None:
        if self._health.state in ("starting", "standby"):  # a retrying one may meet the same outage again
            self._health.enter("mirroring")
        with Applier(target, self._health) as applier:
            has_more = True
            while has_more:
                for batch in consumer.batches(
                    self._database.batch_size, until_caught_up=self._until_caught_up
                ):
                    applier.apply(batch)
                    applier.commit(consumer.place, consumer.tables, consumer.progress)
                    self._check_patterns(consumer)
                    for table_id, reason in applier.take_reloads():
                        consumer.rebuild(table_id, reason)
                applier.wait()
                reloads = applier.take_reloads()  # those of the last commit
                for table_id, reason in reloads:
                    consumer.rebuild(table_id, reason)
                has_more = bool(reloads)

    def _check_patterns(self, consumer: Consumer) -> None:
        if not self._has_checked_patterns and consumer.progress.caught_up:
            self._has_checked_patterns = True
            sources = [(each.schema, each.name) for each in consumer.tables.values()]
            for pattern in self._options.unmatched(sources):
                log.warning("a pattern of --history or --rename matches no mirrored table", pattern=pattern)

    def _consumer(self, place: str | None) -> Consumer:
        return Consumer.from_environment(
            self._environ,
            pipelines=self._pipelines,
            tables=self._options.tables,
            place=place,
            text=self._database.reads_text,
            keep_unchanged=True,
        )

    def _followed_pipeline(self) -> str | None:
        """Of several pipelines, the one under whose name the target keeps this mirror's place."""
        if len(self._pipelines) < 2:
            return None
        books = Bookkeeping(self._database, self._pipelines[0])
        self._database.begin()
        books.choose(self._pipelines)
        self._database.rollback()
        return books.pipeline

    def _take_lock(self, pipeline: str) -> None:
        began = time.monotonic()
        while not self._database.try_lock(pipeline):
            if self._until_caught_up and time.monotonic() - began > _LOCK_PATIENCE_SECONDS:
                raise SetupError(
                    f"another mirror of pipeline {pipeline} is writing to this target",
                    fix="stop it, or leave out --until-caught-up to wait for it",
                )
            if self._health.state != "standby":
                with self._consumer(
                    None
                ) as consumer:  # a standby counts as ready, so it must be able to work
                    consumer.connect()
                log.warning("waiting for another mirror to leave this target", pipeline=pipeline)
                self._health.enter("standby")
            time.sleep(_LOCK_SECONDS)

    def _wait_after(self, error: WalferryError) -> None:
        """Sleeps before the next attempt, or raises the error if waiting cannot help."""
        # A mirror that is started together with a new pipeline finds no checkpoint at first.
        is_early = error.reason == "state" and not self._until_caught_up
        if not (isinstance(error, OutageError) or is_early):
            raise error
        if self._health.state != "retrying":
            self._failures = 0
        if str(error) != str(self._health.error):
            log.warning("retrying", reason=error.reason, what=error.what, **error.details)
        # The copy holds no traceback, which would keep the attempt's rows and clients alive.
        self._health.enter(
            "retrying", OutageError(error.what, why=error.why, fix=error.fix, reason=error.reason)
        )
        pause = min(_FIRST_RETRY_SECONDS * 2 ** min(self._failures, 10), _LONGEST_RETRY_SECONDS)
        self._failures += 1
        time.sleep(pause * random.uniform(0.5, 1))
