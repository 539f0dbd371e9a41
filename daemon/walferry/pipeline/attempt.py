"""One attempt, from its checks to its end. After any error the next one starts as after `kill -9`."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain

import structlog

from walferry.errors import OutageError
from walferry.health.facts import LargeTransaction
from walferry.kafka.publisher import Publisher
from walferry.kafka.reading import TopicReader
from walferry.kafka.topics import Layout
from walferry.pipeline import watchers
from walferry.pipeline.backfill.chunks import ChunkReads
from walferry.pipeline.backfill.copies import FirstCopy
from walferry.pipeline.backfill.scheduler import ActivityReads
from walferry.pipeline.backfill.sweep_reads import SweepReads
from walferry.pipeline.core.faults import Retries
from walferry.pipeline.core.observations import Observations
from walferry.pipeline.loop import Loop
from walferry.pipeline.requests import RequestQueue
from walferry.pipeline.servers import Restart, Servers
from walferry.pipeline.servers.continuity import slot_position
from walferry.pipeline.servers.planning import own_topics
from walferry.pipeline.servers.workers import ConnectionPool, Workers
from walferry.pipeline.startup import leadership, slot_ownership
from walferry.pipeline.startup.batch_size import fitting_batch_bytes
from walferry.pipeline.startup.hanging_transactions import check_tables_settled
from walferry.pipeline.startup.preflight import run_preflight
from walferry.pipeline.startup.startup import Startup, prepare_startup
from walferry.pipeline.stream.deferred import Lookups
from walferry.pipeline.stream.pause_limits import RoomReads
from walferry.pipeline.stream.slots import SlotConnections, SlotReader
from walferry.pipeline.wiring import SourceReads, assemble
from walferry.postgres import server
from walferry.postgres.server import TimelineCheck
from walferry.protocol import LSN
from walferry.settings import Settings
from walferry.state.checkpoint import Checkpoint
from walferry.state.reader import CheckpointReader
from walferry.state.table_state import Position
from walferry.watchdog import Stopping, Watchdog

log = structlog.get_logger()

_STANDBY_SECONDS = 0.5
_CONFIRMATION_SECONDS = 3


class Attempt:
    """One run of the pipeline: the checks, taking the lead, the start, and then the loop."""

    def __init__(
        self,
        settings: Settings,
        observations: Observations,
        patience: float,
        retries: Retries,
        restart: Restart,
    ) -> None:
        """`restart` says what the previous attempt wants done differently."""
        self.watchdog = Watchdog(patience)
        self.has_started = False
        """It got as far as standing by or streaming, so its settings were right."""
        self.can_drain = False
        """It will notice that it is to stop by itself, and has something to finish."""
        self._settings = settings
        self._observations = observations
        self._retries = retries
        self._restart = restart
        self._servers = Servers(settings, self.watchdog)
        self._cleanup = ExitStack()
        self._wake = threading.Event()
        self._loop: Loop | None = None
        self._slot_connections: SlotConnections | None = None
        self._succeeds_debezium = False
        self._opened_at: Position | None = None
        self.watchdog.on_abort(self._wake.set)

    @property
    def has_advanced(self) -> bool:
        cursor = self._loop.streams.main.cursor if self._loop else None
        return cursor is not None and cursor.stored != cursor.initial

    @property
    def stuck_at(self) -> Position | None:
        """Where its stream stood, if that began and never caught up with the server."""
        if self._loop is None:
            return self._opened_at  # the stream can fail before the loop has begun
        return None if self._loop.streams.has_caught_up else self._loop.streams.main.cursor.stored

    @property
    def large_transactions(self) -> list[LargeTransaction]:
        return self._slot_connections.large_transactions() if self._slot_connections else []

    def run(self, stop: threading.Event, *, advise: bool) -> None:
        """Always ends by raising: Stopping, Restart, or what went wrong first, on whichever thread."""
        with self._servers, self._cleanup:
            try:
                self._run(stop, advise)
                self.watchdog.abort(Stopping())
            except Exception as failure:  # noqa: BLE001 - raised below, once the other threads are stopped
                self.watchdog.abort(failure)
        self.watchdog.check()

    def _run(self, stop: threading.Event, advise: bool) -> None:
        servers = self._servers
        batch_bytes = self._check(advise)
        self._await_lead()
        publisher = Publisher(
            servers.clients,
            min(batch_bytes, self._restart.batch_bytes),
            transactional=self._settings.transactional,
        )
        self._cleanup.callback(publisher.close)
        leadership.fence(servers, publisher)
        startup, first_copy = self._open(publisher)
        self._observations.stream_is_open = True
        loop, slot_connections = self._build(startup, first_copy)
        self._loop, self.has_started, self.can_drain = loop, True, True
        loop.run(stop, self._wake)
        slot_connections.finish()
        self._await_confirmation(loop.streams.confirmable)
        servers.connections.close(servers.replication.connection)

    def _check(self, advise: bool) -> int:
        """Returns the bytes that the producer should put in a batch, for the topics that it found."""
        preflight = run_preflight(self._servers)
        if verdict := preflight.verdict():
            raise verdict
        self._succeeds_debezium = preflight.succeeds_debezium
        if advise:
            for advice in preflight.advice:
                log.warning(advice.what, **advice.details)
        return fitting_batch_bytes(self._servers, preflight.purposes, preflight.existing_topics)

    def _await_lead(self) -> None:
        while rival := leadership.rival(self._servers):
            if not self.has_started:
                log.info("standing by", why=str(rival))
                self.has_started = True
            self._observations.stand_by(rival)
            if self._succeeds_debezium:
                self._watch_predecessor()
            self.watchdog.beat("standing by")
            self.watchdog.sleep(_STANDBY_SECONDS)
        if self._observations.phase == "standby":
            self._observations.enter("starting")
        if server.database(self._servers.sql) != self._servers.database:
            raise OutageError("the server was promoted while we stood by", reason="postgres")

    def _watch_predecessor(self) -> None:
        """Once a walferry has taken the slot from Debezium, only its checkpoint lets us follow it."""
        slot = self._servers.slot()
        if slot and slot.active_pid and slot_ownership.reader_of(self._servers, slot) == "walferry":
            self._succeeds_debezium = False

    def _open(self, publisher: Publisher) -> tuple[Startup, FirstCopy | None]:
        servers = self._servers
        with CheckpointReader(servers.clients) as reader:
            stored = reader.read()
        if stored:
            check_tables_settled(servers, stored)
        elif slot := servers.slot():
            slot_ownership.check_may_take(
                servers, slot, reader.keys, succeeds_debezium=self._succeeds_debezium
            )
        startup = prepare_startup(servers, publisher, stored, self._retries)
        first_copy = startup.take_over(self._restart.rejection)
        startup.take_notes(reader.keys)
        return startup, first_copy

    def _build(self, startup: Startup, first_copy: FirstCopy | None) -> tuple[Loop, SlotConnections]:
        """Opens the stream and the workers, and gives them to a loop."""
        servers = self._servers
        watchdog = self.watchdog
        settings = startup.settings
        pipeline_state = startup.context.pipeline_state
        connections, registry = servers.connections, servers.registry
        version, on_standby = servers.sql.info.server_version, servers.database.in_recovery
        timeline = TimelineCheck(
            connections.replication() if on_standby else None, pipeline_state.origin.timeline
        )
        pool, has_fallen_back = ConnectionPool(connections), self._restart.protocol_version == 1
        is_plain = has_fallen_back or self._restart.lends_main_slot  # a catch-up uses protocol 1
        slot_connections = SlotConnections(
            servers, settings.publications, timeline, pool, self._wake.set, prefers_protocol_2=not is_plain
        )
        self._slot_connections = slot_connections
        slots = SlotReader(slot_connections, self._workers("slots"), has_fallen_back=has_fallen_back)
        self._cleanup.callback(slot_connections.close)
        # Look-ups have a worker of their own, or chunks that wait for the stream could hold it up for good.
        lookup_thread = self._workers("lookups")
        copiers = self._workers("copy", settings.snapshot_workers)
        own = startup.destinations.layouts(own_topics(settings))
        source = SourceReads(
            slots=slots,
            main_slot=slots.open_main(
                pipeline_state.position, witnessed=startup.witnessed, lend=self._restart.lends_main_slot
            ),
            catalog=startup.catalog,
            catalog_thread=self._workers("catalog"),
            lookups=Lookups(lookup_thread, pool, timeline, watchdog),
            activity=ActivityReads(lookup_thread, pool, on_standby=on_standby),
            room=RoomReads(lookup_thread, pool, settings.slot),
            tables=ChunkReads(copiers, pool, servers.topics, registry, watchdog, on_standby=on_standby),
            sweeps=SweepReads(settings, self._workers("sweep"), connections, registry, watchdog),
            first_copy=first_copy,
            has_ranges=version >= 140000,
            wal_end=server.wal_end(servers.sql),
            requests_topic_id=own[settings.requests_topic].id,
            postpones_publications=settings is not self._settings,
        )
        self._opened_at = pipeline_state.position
        loop = assemble(
            startup.context, servers.planner, startup.follower, source, self._observations, watchdog
        )
        self._cleanup.callback(loop.scheduler.close)
        self._watch(startup.checkpoint, own, loop.requests)
        self._spawn(partial(watchers.watch_source, servers, source.catalog_thread, pool))
        return loop, slot_connections

    def _watch(self, checkpoint: Checkpoint, own: Mapping[str, Layout], requests: RequestQueue) -> None:
        """Queues the waiting requests, and starts Kafka's watcher. `own` are the pipeline's topics."""
        servers, topic = self._servers, self._settings.requests_topic
        start = checkpoint.pipeline_state.next_request(own[topic].id)

        def deliver(offset: int, value: bytes) -> None:
            requests.waiting.append((offset, value))
            self._wake.set()

        # Those that are waiting come before any change, as one may pause the table that is in the way.
        if servers.topics.offsets({topic: own[topic]})[topic][0] > start:
            with TopicReader(servers.clients, topic, own[topic], start) as reader:
                for message in chain.from_iterable(reader.to_end()):
                    offset = message.offset() or 0
                    deliver(offset, message.value() or b"")
                    start = offset + 1
        self._spawn(partial(watchers.watch_kafka, servers, own, lambda: checkpoint.topics, start, deliver))

    def _await_confirmation(self, lsn: int) -> None:
        """Closing a socket that has unread data can discard what we sent last."""
        deadline, name = time.monotonic() + _CONFIRMATION_SECONDS, self._settings.slot
        connection = self._servers.connections.sql()
        while True:
            confirmed = slot_position(server.slot(connection, name), name)
            if confirmed >= lsn or time.monotonic() >= deadline:
                break
            self.watchdog.sleep(0.01)
        log.info("drained", confirmed_lsn=str(LSN(confirmed)))

    def _workers(self, name: str, count: int = 1) -> Workers:
        workers = Workers(name, count, self.watchdog, self._wake.set)
        self._cleanup.callback(workers.close)
        return workers

    def _spawn(self, work: Callable[[], None]) -> None:
        self._cleanup.callback(self.watchdog.spawn(work, "watcher").join)
