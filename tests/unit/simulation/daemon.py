"""One attempt of the real pipeline, put together over the models as `Attempt` does over servers."""

import threading

from tests.unit.simulation.catalog import Catalog
from tests.unit.simulation.kafka import Producer
from tests.unit.simulation.promises import require
from tests.unit.simulation.reads import Activities, Chunks, Comparisons, Lookups
from tests.unit.simulation.slot import Slots
from tests.unit.simulation.workers import Lane, Lanes
from walferry.errors import WalferryError, of_table
from walferry.pipeline.backfill.first_copy import FirstCopy
from walferry.pipeline.batch import Batch
from walferry.pipeline.faults import TableFaults
from walferry.pipeline.request_queue import RequestQueue
from walferry.pipeline.restart import Restart
from walferry.pipeline.schema.catalog_follower import CatalogFollower
from walferry.pipeline.schema.catalog_jobs import CatalogJobs, look_order
from walferry.pipeline.schema.schema_topic import SchemaTopic
from walferry.pipeline.table_store import TableStore
from walferry.pipeline.wiring import SourceReads, assemble
from walferry.state import transitions
from walferry.state.checkpoint import Checkpoint, Head, SourceIdentity
from walferry.state.table_state import Position
from walferry.watchdog import Watchdog

_ORIGIN = SourceIdentity(system_id=1, database_oid=1, database="db", timeline=1, slot="slot")


class Daemon:
    def __init__(self, world, lesson, *, creates_slot=False):
        settings, postgres = world.planner.settings, world.postgres
        self._kafka, self._producer = world.kafka, Producer(world)
        checkpoint = Checkpoint.parse(world.kafka.state) or Checkpoint(
            Head(origin=_ORIGIN, publications={}, position=Position(lsn=postgres.slot_lsn))
        )
        head, store = checkpoint.head, TableStore(checkpoint)
        lowest = min(head.position.lsn, store.lowest_paused_lsn() or head.position.lsn)
        require(postgres.slot_lsn <= lowest, "the slot is not confirmed past anything unpublished")
        faults = self._faults = TableFaults(settings, store, head, world.retries)
        batch = Batch(self._producer, head)
        follower = CatalogFollower(settings, checkpoint, store, faults, SchemaTopic(None, head, batch))
        for oid in list(store.paused):
            store.apply(oid, transitions.catch_up_ended)
        worker = Catalog(world)
        follower.take(worker.look(look_order(head, store)), head.position)
        if world.scenario.creates_slot and not world.audit.checkpoint:
            for oid in [oid for oid, table in store.carried.items() if table.plan.outbox]:
                follower.request_copy(oid, sweep=False, where=world.exported.row_condition())
        if lesson.rejection:
            faults.note_rejection(*lesson.rejection, head.position)

        lanes = self.lanes = Lanes(world.random, settings.snapshot_workers)
        slots = self.slots = Slots(world, Lane(lanes, "slots"))
        catalog = CatalogJobs(settings, head, store, follower, worker, Lane(lanes, "catalog"))
        source = SourceReads(
            slots=slots,
            main_slot=slots.open_main(head.position, witnessed=True, lend=lesson.lends_main_slot),
            catalog=catalog,
            lookups=Lookups(world, lanes),
            activity=Activities(world, lanes),
            tables=Chunks(world, lanes),
            sweeps=Comparisons(world, lanes),
            first_copy=FirstCopy(
                "exported", [oid for oid in store.carried if oid not in store.paused], 2, lambda: None
            )
            if creates_slot
            else None,
            has_ranges=world.scenario.has_ranges,
            wal_end=postgres.flushed,
        )
        self._requests = RequestQueue("requests", head, store, faults, follower, catalog)
        self._delivered = head.next_request("requests")
        self.loop = assemble(
            settings,
            world.planner,
            self._producer,
            checkpoint,
            batch,
            store,
            faults,
            follower,
            self._requests,
            source,
            world.metrics,
            Watchdog(60),
            threading.Event(),
        )

    def turn(self):
        for request in self._kafka.requests[self._delivered :]:
            self._requests.waiting.append((self._delivered, request.model_dump_json().encode()))
            self._delivered += 1
        try:
            return self.loop.turn()
        except WalferryError as error:
            if (topic := self._producer.rejected_topic) and self._faults.can_pause(topic):
                raise Restart(rejection=(topic, of_table(error, ""))) from None
            raise
