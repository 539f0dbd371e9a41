"""Bringing the checkpoint, the slot and today's catalog together, before the first change is read."""

import time
from collections.abc import Collection
from functools import partial

import structlog

from walferry.errors import SetupError, WalferryError
from walferry.kafka.publisher import Publisher
from walferry.kafka.record_deletion import restore_compaction
from walferry.pipeline.backfill.copies import FirstCopy
from walferry.pipeline.core.context import Context
from walferry.pipeline.core.faults import Retries
from walferry.pipeline.core.table_store import TableStore
from walferry.pipeline.schema.catalog_follower import CatalogFollower
from walferry.pipeline.schema.catalog_jobs import look_inputs
from walferry.pipeline.schema.catalog_reader import CatalogReader, CatalogReport
from walferry.pipeline.schema.catalog_worker import CatalogWorker
from walferry.pipeline.schema.move_reads import MoveReads
from walferry.pipeline.servers import Servers
from walferry.pipeline.servers.continuity import changed_topics, check_continuity, slot_position
from walferry.pipeline.servers.destinations import Destinations, TopicClaims
from walferry.pipeline.servers.planning import data_topics, own_topics, remembered_tables
from walferry.pipeline.startup import leadership, slot_ownership
from walferry.pipeline.startup.hanging_transactions import remedy_after_hanging
from walferry.postgres import server
from walferry.postgres.scanning import Scanner
from walferry.postgres.visibility import XidSnapshot
from walferry.replication import Slot
from walferry.settings import Settings
from walferry.state import transitions
from walferry.state.checkpoint import Checkpoint
from walferry.state.notes import Note
from walferry.state.table_state import Position

log = structlog.get_logger()


def prepare_startup(
    servers: Servers,
    publisher: Publisher,
    stored: Checkpoint | None,
    retries: Retries,
    superseded: Checkpoint | None = None,
) -> "Startup":
    """Checks the stored checkpoint or makes a new one, and creates the publications and our own topics.

    Only the leader may call this, after it has fenced the previous producer. `superseded` is the checkpoint
    that a reset replaces.
    """
    if stored:
        check_continuity(servers, stored, is_latest=True)
    checkpoint = stored or leadership.blank_checkpoint(servers)
    if superseded:
        checkpoint.pipeline_state.follow_epoch(superseded.pipeline_state, server.wal_end(servers.sql))
    settings = _streamed_settings(servers.settings, checkpoint)
    leadership.create_publications(servers)
    claims = TopicClaims(servers.clients, servers.neighbours, checkpoint)
    destinations = Destinations(
        servers.topics, claims, servers.planner.size_limits, publisher.batch_bytes, publisher.largest_record
    )
    destinations.require(own_topics(settings))
    checkpoint.pipeline_state.patterns = servers.planner.patterns()
    definitions = {oid: state.definition for oid, state in checkpoint.tables.items()}
    remembered = remembered_tables(superseded or checkpoint, checkpoint.pipeline_state.origin)
    reader = CatalogReader(settings, servers.planner, definitions, servers.registry, remembered)
    origin = checkpoint.pipeline_state.origin
    moves = MoveReads(settings, servers.sql, servers.neighbours, origin, servers.watchdog)
    catalog = CatalogWorker(
        settings, servers.sql, reader, destinations, moves, servers.registry, servers.watchdog
    )
    context = Context.create(settings, time, publisher, checkpoint, retries)
    return Startup(servers, context, catalog, destinations, is_new=stored is None)


def _streamed_settings(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """Before PostgreSQL 18, a replay fails on a publication that is newer than its changes."""
    known = checkpoint.pipeline_state.publications
    will_replay = any(state.pause and not state.pause.discarded for state in checkpoint.tables.values())
    if will_replay and not known.keys() >= set(settings.publications):
        log.warning("new publications are streamed only once no table is paused")
        return settings.model_copy(update={"publications": tuple(known)})
    return settings


def forget_catch_ups(store: TableStore, *, witnessed: bool) -> None:
    """A second stream ends with its attempt, so every paused table begins by waiting for a new one."""
    for oid in list(store.paused):
        store.apply(oid, transitions.catch_up_ended)
        if not witnessed:
            store.apply(oid, transitions.unwitnessed)


def request_earlier_events(store: TableStore, follower: CatalogFollower, slot_snapshot: XidSnapshot) -> None:
    """Asks for a copy of each outbox's events from before a new slot. The stream has the later ones."""
    for oid, table in list(store.carried.items()):
        if table.plan.outbox:
            filenodes = [leaf.filenode for leaf in table.definition.leaves.values()]
            follower.request_copy(oid, sweep=False, where=slot_snapshot.row_condition(filenodes))


class Startup:
    """Sets the position that an attempt starts from, and takes its first look at the catalog."""

    def __init__(
        self,
        servers: Servers,
        context: Context,
        catalog: CatalogWorker,
        destinations: Destinations,
        *,
        is_new: bool,
    ) -> None:
        self.context, self.catalog, self.destinations = context, catalog, destinations
        self.settings, self.checkpoint, self.store = context.settings, context.checkpoint, context.store
        self.follower = CatalogFollower(context, servers.planner)
        self.witnessed = context.pipeline_state.publications.keys() == set(context.settings.publications)
        """The publications are those of the checkpoint, so a replay sends the same transactions."""
        self._servers, self._is_new = servers, is_new

    def take_over(self, rejection: tuple[str, WalferryError] | None) -> FirstCopy | None:
        """Goes on from the checkpoint, or begins a new pipeline and returns its first copy, if it has one.

        `rejection` has the topic and the error, if Kafka refused a record in the previous attempt.
        """
        if self._is_new:
            return self._begin_history()
        servers, position = self._servers, self.checkpoint.pipeline_state.position
        forget_catch_ups(self.store, witnessed=self.witnessed)
        lost = changed_topics(servers.topics, self.checkpoint.topics, servers.watchdog)
        report = self._look(lost=lost)
        self.follower.lose_topics(lost, report, position, data_topics(self.settings, servers.planner, []))
        self._take(report)
        if rejection:
            self.context.faults.note_rejection(*rejection, position)
        return None

    def take_notes(self, keys: Collection[str]) -> None:
        """Acts on the notes that earlier attempts left in the state topic. Call it after the first look."""
        for topic in Note.POLICY.names(keys):
            restore_compaction(self._servers.clients, topic)
        hanging = Note.HANGING.names(keys)
        for oid, table in self.store.carried.items():
            if table.plan.topic and hanging & {self.settings.state_topic, table.plan.topic}:
                self.follower.remedy(oid, remedy_after_hanging(table, self.settings))
        self.checkpoint.remove_notes(keys)

    def replace_slot(self, *, copy: bool) -> None:
        """Replaces the slot for `reset`, and stores the tables as they are when the new slot starts."""
        report = self._look(strict=True)
        if self._servers.slot():
            self._servers.replication.drop_slot(self.settings.slot)
        self._start_at(leadership.create_slot(self._servers, "nothing").consistent_point)
        self.follower.copies_new_tables = copy
        self._take(report.followed_by(self._look()))

    def adopt_slot(self, slot: Slot) -> None:
        """Begins at the position of a slot that exists. The tables are copied beside the stream."""
        report = self._look(strict=True)
        self._start_at(slot_position(slot, slot.name))
        log.info("adopted a slot that has no checkpoint", slot=slot.name)
        if outboxes := [table.definition.name for table in report.tables.values() if table.plan.outbox]:
            log.warning("events from before the slot's position are not published", tables=outboxes)
        self._take(report)

    def _note_slot(self) -> None:
        """After a crash before the first commit, the note tells the next attempt that the slot is ours."""
        name = slot_ownership.noted_name(self.checkpoint.pipeline_state.origin)
        Note.SLOT.write(self._servers.clients, [name])
        self.checkpoint.remove_notes([Note.SLOT.key(name)])

    def _begin_history(self) -> FirstCopy | None:
        """Makes the slot, or adopts one that the caller has found to be ours."""
        servers, settings = self._servers, self.settings
        if slot := servers.slot():
            self._note_slot()
            self.adopt_slot(slot)
            return None
        report = self._look(strict=True)  # the topics come first, so that a problem with one leaves no slot
        self._note_slot()
        created = leadership.create_slot(servers, "export" if settings.snapshot == "initial" else "nothing")
        self._start_at(created.consistent_point)
        if created.snapshot_name is None:
            self._take(report.followed_by(self._look()))
            return None
        # The slot's snapshot ends at the next command on its connection, so another connection keeps it open.
        keeper = Scanner(servers.connections.sql(), servers.watchdog)
        seen = keeper.begin(created.snapshot_name)
        [(name,)] = keeper.connection.execute("SELECT pg_export_snapshot()")
        self._take(
            report.followed_by(
                self.catalog.look(look_inputs(self.checkpoint.pipeline_state, self.store), keeper.connection)
            )
        )
        outboxes_first = sorted(self.store.carried, key=lambda oid: not self.store.carried[oid].plan.outbox)
        request_earlier_events(self.store, self.follower, seen)
        release = partial(servers.connections.close, keeper.connection)
        return FirstCopy(
            name,
            [oid for oid in outboxes_first if oid not in self.store.paused],
            settings.snapshot_hold_seconds,
            release,
            self.context.clock,
        )

    def _start_at(self, lsn: int) -> None:
        self.checkpoint.pipeline_state.position = Position(lsn=int(lsn))
        self.checkpoint.pipeline_state.headers_from = int(lsn)

    def _look(self, *, strict: bool = False, lost: Collection[str] = ()) -> CatalogReport:
        """Reads the catalog. `strict` raises a table's fault, so that no pipeline begins with one.

        Waiting for another pipeline's topic is the exception, since that is how a table moves.
        """
        report = self.catalog.look(look_inputs(self.checkpoint.pipeline_state, self.store, lost))
        faults = [
            error
            for error in report.faults.values()
            if isinstance(error, SetupError) and error.reason != transitions.OWNED_TOPIC
        ]
        if strict and faults:
            raise SetupError.of_all(faults)
        return report

    def _take(self, report: CatalogReport) -> None:
        events = data_topics(self.settings, self._servers.planner, [])
        self.destinations.require(events)
        self.follower.remember_topics(self.destinations.layouts(events))
        self.follower.take(report, self.checkpoint.pipeline_state.position)
