"""Putting the loop together from its parts. Each part is given only what it uses."""

import threading
from collections.abc import Collection
from dataclasses import dataclass

from walferry.kafka.publisher import Publisher
from walferry.metrics import Metrics
from walferry.pipeline.backfill.allowance import Allowance
from walferry.pipeline.backfill.barriers import ActivityReads, Barriers
from walferry.pipeline.backfill.copies import Copies
from walferry.pipeline.backfill.first_copy import FirstCopy
from walferry.pipeline.backfill.orders import ChunkOrders
from walferry.pipeline.backfill.reads import TableReads
from walferry.pipeline.backfill.sweep_reads import SweepReads
from walferry.pipeline.backfill.sweeps import Sweeps
from walferry.pipeline.backfill.work import TopicWork
from walferry.pipeline.batch import Batch
from walferry.pipeline.faults import TableFaults
from walferry.pipeline.loop import Loop
from walferry.pipeline.reporting import Reporter
from walferry.pipeline.request_queue import RequestQueue
from walferry.pipeline.schema.catalog_follower import CatalogFollower
from walferry.pipeline.schema.catalog_jobs import CatalogJobs
from walferry.pipeline.stream.catch_up import CatchUp
from walferry.pipeline.stream.deferred import DeferredChanges
from walferry.pipeline.stream.lookups import Lookups
from walferry.pipeline.stream.relations import Relations
from walferry.pipeline.stream.roles import CatchUpRole, MainRole
from walferry.pipeline.stream.slots import OpenSlot, SlotReader
from walferry.pipeline.stream.stream import ChangeStream, Role
from walferry.pipeline.stream.streams import Streams
from walferry.pipeline.table_store import TableStore
from walferry.records import Encoder, Planner
from walferry.settings import Settings
from walferry.state.checkpoint import Checkpoint
from walferry.watchdog import Watchdog


@dataclass(frozen=True)
class SourceReads:
    """Everything through which the loop learns of PostgreSQL. A simulation gives models of these."""

    slots: SlotReader
    main_slot: OpenSlot
    catalog: CatalogJobs
    lookups: Lookups
    activity: ActivityReads
    tables: TableReads
    sweeps: SweepReads
    first_copy: FirstCopy | None
    has_ranges: bool
    wal_end: int
    postpones_publications: bool = False


def assemble(
    settings: Settings,
    planner: Planner,
    publisher: Publisher,
    checkpoint: Checkpoint,
    batch: Batch,
    store: TableStore,
    faults: TableFaults,
    follower: CatalogFollower,
    requests: RequestQueue,
    source: SourceReads,
    metrics: Metrics,
    watchdog: Watchdog,
    wake: threading.Event,
) -> Loop:
    def stream(slot: OpenSlot, role: Role, encoder: Encoder) -> ChangeStream:
        relations = Relations(settings, store, source.catalog, follower)
        deferred = DeferredChanges(store, batch, source.lookups, source.catalog)
        return ChangeStream(
            settings,
            role,
            slot.receiver,
            slot.position,
            encoder,
            relations,
            deferred,
            store,
            faults,
            follower,
            batch,
        )

    def second_stream(slot: OpenSlot, members: Collection[int]) -> tuple[ChangeStream, CatchUpRole]:
        encoder = Encoder(planner, defers=True)
        role = CatchUpRole(members, store, batch, encoder, planner.event_topics)
        return stream(slot, role, encoder), role

    encoder, role = Encoder(planner, defers=True), MainRole(store, batch, checkpoint.head)
    main = stream(source.main_slot, role, encoder)

    allowance = Allowance(settings.snapshot_workers, settings.snapshot_rows_per_second)
    orders = ChunkOrders(source.tables, batch, role)
    copies = Copies(
        settings,
        store,
        faults,
        source.catalog,
        main,
        batch,
        orders,
        allowance,
        source.first_copy,
        has_ranges=source.has_ranges,
    )
    sweeps = Sweeps(settings, store, faults, main, batch, copies, source.sweeps)
    work = TopicWork(
        store, main.cursor, Barriers(store, source.activity, follower.has_settled), copies, sweeps
    )

    catch_up = CatchUp(
        main, role, store, faults, source.lookups, source.slots, second_stream, copies.keeps_paused
    )
    streams = Streams(
        main,
        role,
        catch_up,
        source.slots,
        store,
        batch,
        heartbeat_seconds=settings.heartbeat_seconds,
        opening_wal_end=source.wal_end,
        postpones_publications=source.postpones_publications,
    )
    reporter = Reporter(metrics, checkpoint.head, store, faults, main)
    return Loop(
        settings,
        publisher,
        checkpoint,
        batch,
        streams,
        work,
        source.catalog,
        follower,
        requests,
        faults,
        reporter,
        watchdog,
        wake,
    )
