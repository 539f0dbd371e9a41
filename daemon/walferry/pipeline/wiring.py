"""Putting the loop together from its parts. The daemon and the simulation both do it here."""

from collections.abc import Collection
from dataclasses import dataclass

from walferry.pipeline.backfill.checks import Checks
from walferry.pipeline.backfill.chunks import ChunkReads
from walferry.pipeline.backfill.copies import Copies, FirstCopy
from walferry.pipeline.backfill.scheduler import ActivityReads, Barriers, Scheduler
from walferry.pipeline.backfill.sweep_reads import SweepReads
from walferry.pipeline.backfill.sweeps import Sweeps
from walferry.pipeline.core.context import Context
from walferry.pipeline.core.observations import Observations
from walferry.pipeline.loop import Loop
from walferry.pipeline.reporting import Reporter
from walferry.pipeline.requests import RequestQueue
from walferry.pipeline.schema.catalog_follower import CatalogFollower
from walferry.pipeline.schema.catalog_jobs import CatalogJobs
from walferry.pipeline.schema.catalog_worker import CatalogWorker
from walferry.pipeline.servers.workers import Workers
from walferry.pipeline.stream.catch_up import CatchUp, CatchUpRole
from walferry.pipeline.stream.deferred import Lookups
from walferry.pipeline.stream.pause_limits import PauseLimits, RoomReads
from walferry.pipeline.stream.slots import OpenSlot, SlotReader
from walferry.pipeline.stream.stream import ChangeStream, MainRole
from walferry.pipeline.stream.streams import Streams
from walferry.records import Encoder, Planner
from walferry.watchdog import Watchdog


@dataclass(frozen=True, kw_only=True)
class SourceReads:
    """Everything through which the loop learns of the servers. The simulation gives models of these."""

    slots: SlotReader
    main_slot: OpenSlot
    catalog: CatalogWorker
    catalog_thread: Workers
    lookups: Lookups
    activity: ActivityReads
    room: RoomReads
    tables: ChunkReads
    sweeps: SweepReads
    first_copy: FirstCopy | None
    has_ranges: bool
    """The server can scan a range of a table's pages, as from PostgreSQL 14."""
    wal_end: int
    requests_topic_id: str
    postpones_publications: bool = False
    """New publications are left out of the stream until no table is paused."""


def assemble(
    context: Context,
    planner: Planner,
    follower: CatalogFollower,
    source: SourceReads,
    observations: Observations,
    watchdog: Watchdog,
) -> Loop:
    """Builds the loop, once `follower` has taken the attempt's first look at the catalog."""
    catalog = CatalogJobs(context, follower, source.catalog, source.catalog_thread)

    def open_second_stream(slot: OpenSlot, members: Collection[int]) -> ChangeStream[CatchUpRole]:
        encoder = Encoder(planner, defers=True)
        role = CatchUpRole(context, members, encoder, planner.event_topics)
        return ChangeStream(context, role, slot, encoder, catalog, source.lookups)

    encoder = Encoder(planner, defers=True)
    main = ChangeStream(context, MainRole(context), source.main_slot, encoder, catalog, source.lookups)

    copies = Copies(context, main, catalog, source.tables, source.first_copy, has_ranges=source.has_ranges)
    sweeps = Sweeps(context, main, copies, source.sweeps)
    barriers = Barriers(context, source.activity, follower.has_settled, watchdog.waits)
    checks = Checks(context, main, catalog, source.sweeps, observations.counters)
    scheduler = Scheduler(context.store, main.has_published, barriers, copies, sweeps, checks)

    catch_up = CatchUp(context, main, source.lookups, source.slots, open_second_stream, copies.keeps_paused)
    streams = Streams(
        context,
        main,
        catch_up,
        PauseLimits(context, main, follower, source.room),
        source.slots,
        initial_wal_end=source.wal_end,
        postpones_publications=source.postpones_publications,
    )
    requests = RequestQueue(context, catalog, source.requests_topic_id)
    reporter = Reporter(context, observations, main, watchdog.waits)
    return Loop(context, streams, scheduler, catalog, requests, reporter, watchdog)
