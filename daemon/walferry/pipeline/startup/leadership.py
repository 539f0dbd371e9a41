"""Becoming the leader, which is the one process that writes a pipeline's topics.

A process takes the lead through an advisory lock in PostgreSQL. It then fences the previous leader, which
means that Kafka refuses any further commit from that one.
"""

from concurrent.futures import ThreadPoolExecutor, wait
from typing import Literal

import structlog

from walferry.kafka.publisher import Publisher
from walferry.pipeline.continuity import origin_of
from walferry.pipeline.planning import own_topics
from walferry.pipeline.servers import Servers
from walferry.pipeline.startup.hanging_transactions import settle_state
from walferry.postgres import server
from walferry.postgres.catalog import publication_oids
from walferry.postgres.creation import NewPublication
from walferry.postgres.visibility import slot_blockers
from walferry.replication import CreatedSlot
from walferry.state.checkpoint import Checkpoint, Head
from walferry.state.table_state import Position

log = structlog.get_logger()

_SHORTEST_START_SECONDS = 30


def rival(servers: Servers) -> str | None:
    """Takes the lead if it is free. Otherwise says who has it."""
    name = servers.settings.slot
    if (slot := servers.slot()) and slot.active_pid:
        return f"slot {name} is in use by server process {slot.active_pid}"
    if server.try_lock(
        servers.replication, name, max(_SHORTEST_START_SECONDS, 2 * servers.watchdog.patience)
    ):
        return None
    return f"another walferry is starting on slot {name}"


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
            NewPublication(servers.sql, settings, name).create()
            log.info("created publication", publication=name)


def blank_checkpoint(servers: Servers) -> Checkpoint:
    """A new pipeline's checkpoint, which skips all earlier requests. The caller sets its position."""
    topic = servers.settings.requests_topic
    layouts = servers.topics.layouts([topic])
    requests = (layouts[topic].id, servers.topics.offsets(layouts)[topic][0])
    head = Head(origin=origin_of(servers), publications={}, position=Position(lsn=0), requests=requests)
    head.begin_epoch()
    return Checkpoint(head)


def create_slot(servers: Servers, snapshot: Literal["export", "nothing"]) -> CreatedSlot:
    """PostgreSQL first waits for every open write transaction to end, so this logs their pids meanwhile."""
    replication, name, in_recovery = servers.replication, servers.settings.slot, servers.database.in_recovery
    pid = server.backend_pid(replication.connection)
    failover = replication.connection.info.server_version >= 170000 and not in_recovery
    reported = None
    with ThreadPoolExecutor(1) as executor:
        creation = executor.submit(
            replication.create_logical_slot, name, snapshot=snapshot, failover=failover
        )
        try:
            while not wait([creation], timeout=0.5).done:
                servers.watchdog.beat("creating the slot")
                if (blockers := slot_blockers(servers.sql, pid)) == reported:
                    continue
                if reported := blockers:
                    log.warning("creating the slot waits for open transactions", pids=blockers)
                elif in_recovery:
                    log.warning(
                        "creating the slot waits for the primary", fix="SELECT pg_log_standby_snapshot();"
                    )
        finally:
            if not creation.done():
                servers.connections.interrupt()
    created = creation.result()
    log.info("created slot", slot=name, lsn=str(created.consistent_point), failover=failover)
    return created
