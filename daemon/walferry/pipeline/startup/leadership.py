"""Becoming the leader, which is the one process that writes a pipeline's topics.

A process takes the lead through an advisory lock in PostgreSQL. It then fences the previous leader, which
means that Kafka refuses any further commit from that one.
"""

from concurrent.futures import ThreadPoolExecutor, wait
from typing import Literal

import structlog

from walferry.fixes import Fix, sql
from walferry.health.facts import Rival, Wait
from walferry.kafka.publisher import Publisher
from walferry.pipeline.servers import Servers
from walferry.pipeline.servers.continuity import origin_of
from walferry.pipeline.servers.planning import own_topics
from walferry.pipeline.startup.hanging_transactions import settle_state
from walferry.pipeline.startup.slot_ownership import reader_of
from walferry.postgres import server
from walferry.postgres.catalog import publication_oids
from walferry.postgres.publishable import plan_publication
from walferry.postgres.visibility import blockers_of
from walferry.replication import CreatedSlot, Slot
from walferry.state.checkpoint import Checkpoint, PipelineState
from walferry.state.table_state import Position

log = structlog.get_logger()

_SHORTEST_START_SECONDS = 30
_WAIT_FOR_PRIMARY = Wait(
    "creating the slot",
    "the primary",
    fix=Fix("on the primary, run: ", sql("SELECT pg_log_standby_snapshot();")),
)


def rival(servers: Servers) -> Rival | None:
    """Takes the lead if it is free. Otherwise says who has it."""
    slot = servers.slot()
    if slot and slot.active_pid:
        return slot_holder(servers, slot)
    name, idle_seconds = servers.settings.slot, max(_SHORTEST_START_SECONDS, 2 * servers.watchdog.patience)
    if server.try_lock(servers.replication, name, idle_seconds):
        return None
    return Rival("starting", server.lock_holder(servers.sql, name))


def slot_holder(servers: Servers, slot: Slot) -> Rival:
    """For a slot that is in use. A walferry is known by its lock, or else by its connection's name."""
    has_lock = server.lock_holder(servers.sql, slot.name) == slot.active_pid
    if has_lock or reader_of(servers, slot) != "other":
        return Rival("leader" if slot.confirmed_flush_lsn else "starting", slot.active_pid)
    return Rival("debezium" if servers.settings.compat == "debezium" else "other", slot.active_pid)


def bystander(servers: Servers) -> str | None:
    """Names a daemon that is there without the lead, because it is blocked or stands by."""
    ours = [server.backend_pid(each) for each in (servers.sql, servers.replication.connection)]
    query = """
        SELECT min(pid) FROM pg_stat_activity
        WHERE application_name = %s AND datname = current_database() AND pid <> ALL(%s)
    """
    [(pid,)] = servers.sql.execute(query, [f"walferry:{servers.settings.name}", ours])
    return f"server process {pid} serves another walferry of this name" if pid else None


def fence(servers: Servers, publisher: Publisher) -> None:
    """Only the leader may call this. Afterwards, no one else can add to the checkpoint."""
    servers.topics.ensure(own_topics(servers.settings))
    servers.watchdog.beat("fencing the previous producer")
    publisher.fence()
    settle_state(servers, publisher)


def create_publications(servers: Servers) -> None:
    settings = servers.settings
    existing = publication_oids(servers.sql, settings.publications)
    for name in settings.publications:
        if name not in existing:
            plan_publication(servers.sql, settings, name).create()
            log.info("created publication", publication=name)


def blank_checkpoint(servers: Servers) -> Checkpoint:
    """A new pipeline's checkpoint, which skips all earlier requests. The caller sets its position."""
    topic = servers.settings.requests_topic
    layouts = servers.topics.layouts([topic])
    requests = (layouts[topic].id, servers.topics.offsets(layouts)[topic][0])
    pipeline_state = PipelineState(
        origin=origin_of(servers), publications={}, position=Position(lsn=0), requests=requests
    )
    pipeline_state.begin_epoch()
    return Checkpoint(pipeline_state)


def create_slot(servers: Servers, snapshot: Literal["export", "nothing"]) -> CreatedSlot:
    """PostgreSQL first waits for every open write transaction to end, so this names them meanwhile."""
    replication, name, in_recovery = servers.replication, servers.settings.slot, servers.database.in_recovery
    pid = server.backend_pid(replication.connection)
    failover = replication.connection.info.server_version >= 170000 and not in_recovery
    with ThreadPoolExecutor(1) as executor:
        creation = executor.submit(
            replication.create_logical_slot, name, snapshot=snapshot, failover=failover
        )
        try:
            while not wait([creation], timeout=0.5).done:
                servers.watchdog.beat("creating the slot")
                if blockers := blockers_of(servers.sql, pid):
                    servers.watchdog.waits.note(Wait("creating the slot", transactions=blockers))
                elif in_recovery:
                    servers.watchdog.waits.note(_WAIT_FOR_PRIMARY)
        finally:
            if not creation.done():
                servers.connections.interrupt()
    created = creation.result()
    log.info("created slot", slot=name, lsn=str(created.consistent_point), failover=failover)
    return created
