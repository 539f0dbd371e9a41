"""A pipeline's state as the servers know it, whether or not a daemon is running."""

from dataclasses import dataclass

from walferry.errors import GapError, SetupError
from walferry.kafka.checkpoint import Checkpoint, Head, TableState
from walferry.pipeline.continuity import check_continuity
from walferry.pipeline.servers import Servers
from walferry.protocol import LSN
from walferry.replication import Slot
from walferry.source import server


@dataclass(frozen=True)
class SlotStatus:
    name: str
    active: bool
    wal_status: str | None
    failover: bool
    confirmed_lsn: str
    retained_bytes: int | None
    safe_bytes: int | None


@dataclass(frozen=True)
class TableStatus:
    table: str
    topic: str | None
    state: str
    progress: float | None
    """How much is copied, while it is being copied."""
    detail: str | None


@dataclass(frozen=True)
class Status:
    name: str
    position: str
    wal_end: str
    lag_bytes: int
    slot: SlotStatus | None
    gap: str | None
    requests_waiting: int
    tables: list[TableStatus]


def existing(checkpoint: Checkpoint | None, servers: Servers) -> Checkpoint:
    if checkpoint:
        return checkpoint
    what = f"pipeline {servers.settings.name} has no checkpoint"
    if (slot := servers.slot()) and slot.active_pid:
        raise SetupError(
            what,
            why=f"Slot {slot.name} is in use by server process {slot.active_pid}.",
            fix="if that is Debezium, `walferry run` stands by until it stops; otherwise check WALFERRY_NAME",
        )
    raise SetupError(what, fix="start `walferry run`, or set WALFERRY_NAME to a pipeline that has run")


def is_busy(state: TableState) -> bool:
    return bool(state.copying or state.overlap or state.sweep)


def _requests_waiting(servers: Servers, head: Head) -> int:
    topic = servers.settings.requests_topic
    if not (layouts := servers.topics.layouts([topic])):
        return 0
    first, end = (servers.topics.offsets(layouts, first=first)[topic][0] for first in (True, False))
    return end - max(first, head.next_request(layouts[topic].id))


def status(servers: Servers, checkpoint: Checkpoint) -> Status:
    gap = None
    slot, wal_end = servers.slot(), server.wal_end(servers.sql)
    confirmed = (slot and slot.confirmed_flush_lsn) or checkpoint.head.position.lsn
    try:
        check_continuity(servers, checkpoint, is_latest=slot is not None and slot.active_pid is None)
    except GapError as error:
        gap = str(error)
    return Status(
        name=servers.settings.name,
        position=str(LSN(checkpoint.head.position.lsn)),
        wal_end=str(LSN(wal_end)),
        lag_bytes=max(0, wal_end - confirmed),
        slot=_slot(servers.settings.slot, slot, confirmed, wal_end) if slot else None,
        gap=gap,
        requests_waiting=_requests_waiting(servers, checkpoint.head),
        tables=sorted(
            (_table(state) for state in checkpoint.tables.values() if not state.gone_at),
            key=lambda each: each.table,
        ),
    )


def _slot(name: str, slot: Slot, confirmed: int, wal_end: int) -> SlotStatus:
    return SlotStatus(
        name=name,
        active=slot.active_pid is not None,
        wal_status=slot.wal_status,
        failover=slot.failover,
        confirmed_lsn=str(LSN(confirmed)),
        retained_bytes=slot.restart_lsn and wal_end - slot.restart_lsn,
        safe_bytes=slot.safe_wal_size,
    )


def _table(state: TableState) -> TableStatus:
    if state.copying or state.overlap:
        ratio = state.copying.ratio if state.copying else 1
        return TableStatus(state.name, state.topic, "copying", round(ratio, 4), None)
    if state.sweep:
        return TableStatus(state.name, state.topic, "sweeping", None, None)
    return TableStatus(
        state.name, state.topic, "incomplete" if state.incomplete else "streaming", None, state.incomplete
    )
