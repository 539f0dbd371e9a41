"""One attempt of the real pipeline, with models in place of the servers and the workers."""

from tests.unit.simulation.catalog import Catalog
from tests.unit.simulation.kafka import Producer
from tests.unit.simulation.promises import require
from tests.unit.simulation.reads import Activities, Chunks, Comparisons, Lookups, Rooms
from tests.unit.simulation.slot import Slots
from tests.unit.simulation.workers import Lane, Lanes
from walferry.pipeline.backfill.copies import FirstCopy
from walferry.pipeline.core.context import Context
from walferry.pipeline.schema.catalog_follower import CatalogFollower
from walferry.pipeline.schema.catalog_jobs import look_inputs
from walferry.pipeline.startup.startup import forget_catch_ups, request_earlier_events
from walferry.pipeline.stream.slots import SlotReader
from walferry.pipeline.wiring import SourceReads, assemble
from walferry.state.checkpoint import Checkpoint, PipelineState, SourceIdentity
from walferry.state.table_state import Position
from walferry.watchdog import Waits, Watchdog

_ORIGIN = SourceIdentity(system_id=1, database_oid=1, database="db", timeline=1, slot="slot")


class Daemon:
    def __init__(self, world, restart, *, creates_slot=False, catalog=None):
        settings, postgres = world.planner.settings, world.postgres
        checkpoint = Checkpoint.parse(world.kafka.state) or Checkpoint(
            PipelineState(origin=_ORIGIN, publications={}, position=Position(lsn=postgres.slot_lsn))
        )
        context = Context.create(settings, world.clock, Producer(world), checkpoint, world.retries)
        self.faults = context.faults
        pipeline_state, store = context.pipeline_state, context.store
        lowest = min(pipeline_state.position.lsn, store.lowest_paused_lsn() or pipeline_state.position.lsn)
        require(postgres.slot_lsn <= lowest, "the slot is not confirmed past anything unpublished")

        follower, catalog = CatalogFollower(context, world.planner), catalog or Catalog(world)
        forget_catch_ups(store, witnessed=True)
        follower.take(catalog.look(look_inputs(pipeline_state, store)), pipeline_state.position)
        if world.scenario.creates_slot and not world.audit.checkpoint:
            request_earlier_events(store, follower, world.exported)
        if restart.rejection:
            context.faults.note_rejection(*restart.rejection, pipeline_state.position)
        unpaused = [oid for oid in store.carried if oid not in store.paused]

        lanes = self.lanes = Lanes(world.random, settings.snapshot_workers)
        self.slots = Slots(world)
        slots = SlotReader(self.slots, Lane(lanes, "slots"))
        source = SourceReads(
            slots=slots,
            main_slot=slots.open_main(pipeline_state.position, witnessed=True, lend=restart.lends_main_slot),
            catalog=catalog,
            catalog_thread=Lane(lanes, "catalog"),
            lookups=Lookups(world, lanes),
            activity=Activities(world, lanes),
            room=Rooms(world, lanes),
            tables=Chunks(world, lanes),
            sweeps=Comparisons(world, lanes),
            first_copy=FirstCopy("exported", unpaused, 2, lambda: None, world.clock)
            if creates_slot
            else None,
            has_ranges=world.scenario.has_ranges,
            wal_end=postgres.flushed,
            requests_topic_id="requests",
        )
        self.loop = assemble(
            context, world.planner, follower, source, world.observations, Watchdog(60, Waits(world.clock))
        )
        self._kafka, self._delivered = world.kafka, pipeline_state.next_request("requests")

    def turn(self):
        for request in self._kafka.requests[self._delivered :]:
            self.loop.requests.waiting.append((self._delivered, request.model_dump_json().encode()))
            self._delivered += 1
        return self.loop.turn()
