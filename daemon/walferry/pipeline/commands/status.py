"""A pipeline's state as the servers know it, whether or not a daemon is running."""

from dataclasses import dataclass

from walferry.errors import GapError, OutageError, SetupError, WalferryError
from walferry.pipeline import diagnostics as troubles
from walferry.pipeline.continuity import check_continuity
from walferry.pipeline.servers import Servers
from walferry.pipeline.startup.leadership import bystander
from walferry.pipeline.startup.preflight import run_preflight
from walferry.postgres import server
from walferry.postgres.visibility import XidSnapshot
from walferry.protocol import LSN
from walferry.replication import Slot
from walferry.state.checkpoint import CatalogMark, Checkpoint, Head
from walferry.state.status import error_of, status_of
from walferry.state.table_state import TableState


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
class TableReport:
    table: str
    topic: str | None
    state: str
    progress: float | None
    detail: str | None
    reason: str | None
    fix: str | None
    held_bytes: int | None
    """The WAL that it holds, while it is paused."""


@dataclass(frozen=True)
class Blockage:
    reason: str
    table: str | None
    detail: str
    fix: str
    exit_code: int


@dataclass(frozen=True)
class Status:
    name: str
    position: str
    wal_end: str
    lag_bytes: int
    slot: SlotStatus | None
    gap: str | None
    blocked: Blockage | None
    """What stops every table, or else the first fault of one."""
    requests_waiting: int
    tables: list[TableReport]


def existing(checkpoint: Checkpoint | None, servers: Servers) -> Checkpoint:
    if checkpoint:
        return checkpoint
    what = f"pipeline {servers.settings.name} has no checkpoint"
    if (slot := servers.slot()) and slot.active_pid:
        raise SetupError(
            what,
            why=f"Slot {slot.name} is in use by server process {slot.active_pid}.",
            fix="if that is Debezium, follow docs/from-debezium.md; otherwise check WALFERRY_NAME",
        )
    if slot:
        raise SetupError(
            what, why=f"Slot {slot.name} exists.", fix="run `walferry doctor`, which says what to do"
        )
    raise SetupError(what, fix="start `walferry run`, or set WALFERRY_NAME to a pipeline that has run")


def is_busy(state: TableState) -> bool:
    return state.has_work or bool(
        state.overlap or state.suspicion or (state.pause and state.pause.cause == "copy")
    )


def has_seen(mark: CatalogMark | None, lsn: int, snapshot: XidSnapshot) -> bool:
    """Whether the daemon has read the catalog with every migration that had committed at that moment."""
    if mark is None or mark.lsn < lsn:
        return False
    is_as_late = mark.xmax == snapshot.xmax or XidSnapshot(mark.xmax, frozenset()).sees(snapshot.xmax)
    return is_as_late and not any(map(snapshot.sees, mark.running))


def status(servers: Servers, checkpoint: Checkpoint) -> Status:
    slot, wal_end = servers.slot(), server.wal_end(servers.sql)
    confirmed = (slot and slot.confirmed_flush_lsn) or checkpoint.head.position.lsn
    is_idle = slot is not None and slot.active_pid is None
    states, gap = troubles.table_states(servers, checkpoint), None
    try:
        check_continuity(servers, checkpoint, is_latest=is_idle)
    except GapError as found:
        gap = found
    error = gap or troubles.blocker(checkpoint) or (_refusal(servers) if is_idle else None)
    error = error or next(filter(None, map(error_of, states)), None)
    return Status(
        name=servers.settings.name,
        position=str(LSN(checkpoint.head.position.lsn)),
        wal_end=str(LSN(wal_end)),
        lag_bytes=max(0, wal_end - confirmed),
        slot=_slot(servers.settings.slot, slot, confirmed, wal_end) if slot else None,
        gap=str(error) if isinstance(error, GapError) else None,
        blocked=_blockage(error) if error else None,
        requests_waiting=requests_waiting(servers, checkpoint.head),
        tables=[_table(state, wal_end) for state in states],
    )


def _blockage(error: WalferryError) -> Blockage:
    return Blockage(error.reason, error.table or None, error.what, error.fix, error.exit_code)


def _refusal(servers: Servers) -> WalferryError | None:
    """A daemon that is there and does not stream may fail its checks, and so have had no way to say so."""
    verdict = run_preflight(servers).verdict() if bystander(servers) else None
    return None if isinstance(verdict, OutageError) else verdict


def requests_waiting(servers: Servers, head: Head) -> int:
    topic = servers.settings.requests_topic
    if not (layouts := servers.topics.layouts([topic])):
        return 0
    first, end = (servers.topics.offsets(layouts, first=first)[topic][0] for first in (True, False))
    return end - max(first, head.next_request(layouts[topic].id))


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


def _table(state: TableState, wal_end: int) -> TableReport:
    each = status_of(state)
    held = None if each.paused_lsn is None else max(0, wal_end - each.paused_lsn)
    return TableReport(
        each.table, each.topic, each.state, each.progress, each.detail, each.reason, each.fix, held
    )
