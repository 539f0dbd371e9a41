"""A pipeline's state as the servers know it, whether or not a daemon is running."""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import psycopg

from walferry.errors import GapError, OutageError, SetupError, WalferryError
from walferry.health.assessment import STALE_SECONDS, assess
from walferry.health.facts import Facts, SourceSample, TableStatus
from walferry.health.result import Figures, Health
from walferry.pipeline import diagnostics
from walferry.pipeline.servers import Servers
from walferry.pipeline.servers.continuity import check_continuity
from walferry.pipeline.startup.leadership import bystander, slot_holder
from walferry.pipeline.startup.preflight import run_preflight
from walferry.postgres import server
from walferry.postgres.failures import explain
from walferry.postgres.visibility import XidSnapshot, blockers_of
from walferry.protocol import LSN
from walferry.replication import Slot
from walferry.state.checkpoint import CatalogMark, Checkpoint, PipelineState
from walferry.state.reader import CheckpointReader
from walferry.state.status import error_of, is_shown, status_of
from walferry.state.table_state import TableState

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class SlotStatus:
    """The slot, as `status --json` prints it."""

    name: str
    active: bool
    wal_status: str | None
    failover: bool
    confirmed_lsn: str
    retained_bytes: int | None
    safe_bytes: int | None


@dataclass(frozen=True)
class TableReport:
    """One table, as `status --json` prints it."""

    table: str
    topic: str | None
    state: str
    progress: float | None
    detail: str | None
    reason: str | None
    fix: str | None
    held_bytes: int | None
    """The WAL that it holds, while it is paused."""
    is_outbox: bool
    last_equal_at: float | None
    """As in `TableStatus`."""


@dataclass(frozen=True)
class Blockage:
    """What stops every table, or else the first fault of one, as `status --json` prints it."""

    reason: str
    table: str | None
    detail: str
    fix: str
    exit_code: int


@dataclass(frozen=True)
class Status:
    """All that `status` shows. What comes from a server that does not answer is None."""

    name: str
    position: str | None
    wal_end: str | None
    lag_bytes: int | None
    slot: SlotStatus | None
    gap: str | None
    blocked: Blockage | None
    requests_waiting: int | None
    tables: list[TableReport]
    health: Health

    def as_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "slot": asdict(self.slot) if self.slot else None,
            "blocked": asdict(self.blocked) if self.blocked else None,
            "tables": [asdict(table) for table in self.tables],
            "health": self.health.level,
            "findings": [finding.as_json() for finding in self.health.summary],
        }


def first_start(servers: Servers) -> str | None:
    """What a daemon is doing that has yet to store the pipeline's first checkpoint, if there is one."""
    pid = server.lock_holder(servers.sql, servers.settings.slot)
    if pid and (blockers := blockers_of(servers.sql, pid)):
        return f"creating the slot waits for {', '.join(map(str, blockers))}"
    if pid or (servers.slot() is None and bystander(servers)):
        return "a daemon is starting"
    return None


def existing(checkpoint: Checkpoint | None, servers: Servers) -> Checkpoint:
    if checkpoint:
        return checkpoint
    what = f"pipeline {servers.settings.name} has no checkpoint"
    if activity := first_start(servers):
        raise SetupError(f"{what} yet: {activity}", fix="run `walferry status --wait-drained` to wait for it")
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
    is_paused_for_copy = state.pause is not None and state.pause.cause == "copy"
    return state.has_work or is_paused_for_copy or bool(state.overlap or state.suspicion)


def has_seen(mark: CatalogMark | None, lsn: int, snapshot: XidSnapshot) -> bool:
    """Whether the daemon has read the catalog with every migration that had committed at that moment."""
    if mark is None or mark.lsn < lsn:
        return False
    is_as_late = mark.xmax == snapshot.xmax or XidSnapshot(mark.xmax, frozenset()).sees(snapshot.xmax)
    return is_as_late and not any(map(snapshot.sees, mark.running))


def available_status(servers: Servers, reader: CheckpointReader) -> Status:
    """The status, or as much of it as one server can give while the other is away."""
    checkpoint = None
    try:
        checkpoint = existing(reader.read(), servers)
        found = status(servers, checkpoint)
        if found.health.level != "ok":
            return found
        return _after_watching(servers, reader, checkpoint, found)
    except OutageError as outage:
        return _partial_status(servers, checkpoint, outage)
    except psycopg.OperationalError as failure:
        if isinstance(error := explain(failure), OutageError):
            return _partial_status(servers, checkpoint, error)
        raise


def _after_watching(
    servers: Servers, reader: CheckpointReader, checkpoint: Checkpoint, found: Status
) -> Status:
    """A slot in use does not show that its daemon is at work. So if WAL is waiting, this waits for a move."""
    facts, started = found.health.facts, time.monotonic()
    if (
        facts.sample is None
        or not found.lag_bytes
        or checkpoint.pipeline_state.position.lsn >= facts.sample.wal_end
    ):
        return found
    while (waited := time.monotonic() - started) <= STALE_SECONDS:
        latest = existing(reader.read(), servers)
        if (latest.pipeline_state.position, latest.tables) != (
            checkpoint.pipeline_state.position,
            checkpoint.tables,
        ):
            return found
        time.sleep(_POLL_SECONDS)
    return replace(found, health=assess(replace(facts, sample=replace(facts.sample, unmoved_seconds=waited))))


def _partial_status(servers: Servers, checkpoint: Checkpoint | None, outage: OutageError) -> Status:
    slot, sample = None, None
    if outage.reason != "postgres":
        with suppress(psycopg.OperationalError):  # then both are away, and the first outage is reported
            slot = servers.slot()
            sample = SourceSample(server.wal_end(servers.sql), diagnostics.slot_facts(slot))
    states = (
        sorted(filter(is_shown, checkpoint.tables.values()), key=lambda each: each.name) if checkpoint else []
    )
    facts = Facts(phase="unknown", error=outage, tables=list(map(status_of, states)), sample=sample)
    return _status_of(servers.settings.name, assess(facts), checkpoint, slot)


def status(servers: Servers, checkpoint: Checkpoint) -> Status:
    slot = servers.slot()
    sample = SourceSample(server.wal_end(servers.sql), diagnostics.slot_facts(slot))
    states = diagnostics.table_states(servers, checkpoint)
    facts = Facts(
        phase="absent",
        pause_wal_limit=servers.settings.pause_wal_limit,
        faults=[error for error in map(error_of, states) if error],
        tables=list(map(status_of, states)),
        sample=sample,
    )
    if error := _blocker(servers, checkpoint, slot):
        facts = replace(facts, phase="blocked", error=error)
    elif slot and slot.active_pid:
        holder = slot_holder(servers, slot)
        if holder.kind == "leader":
            facts = replace(facts, phase="streaming", waits=checkpoint.pipeline_state.waits)
        else:
            facts = replace(facts, phase="standby", rival=holder)
    found = _status_of(servers.settings.name, assess(facts), checkpoint, slot)
    return replace(found, requests_waiting=requests_waiting(servers, checkpoint.pipeline_state))


def _blocker(servers: Servers, checkpoint: Checkpoint, slot: Slot | None) -> WalferryError | None:
    is_idle = slot is not None and slot.active_pid is None
    try:
        check_continuity(servers, checkpoint, is_latest=is_idle)
    except GapError as gap:
        return gap
    return diagnostics.blocker(checkpoint) or (_refusal(servers) if is_idle else None)


def _status_of(name: str, health: Health, checkpoint: Checkpoint | None, slot: Slot | None) -> Status:
    figures, error = health.figures, health.error
    return Status(
        name=name,
        position=str(LSN(checkpoint.pipeline_state.position.lsn)) if checkpoint else None,
        wal_end=None if figures.wal_end is None else str(LSN(figures.wal_end)),
        lag_bytes=figures.lag_bytes,
        slot=_slot(slot, figures) if slot else None,
        gap=str(error) if isinstance(error, GapError) else None,
        blocked=_blockage(error) if error else None,
        requests_waiting=None,
        tables=[_table(table, figures) for table in health.tables],
        health=health,
    )


def _blockage(error: WalferryError) -> Blockage:
    return Blockage(error.reason, error.table or None, error.what, error.fix, error.exit_code)


def _refusal(servers: Servers) -> WalferryError | None:
    """A daemon that is there and does not stream may fail its checks, and so have had no way to say so."""
    verdict = run_preflight(servers).verdict() if bystander(servers) else None
    return None if isinstance(verdict, OutageError) else verdict


def requests_waiting(servers: Servers, pipeline_state: PipelineState) -> int:
    topic = servers.settings.requests_topic
    if not (layouts := servers.topics.layouts([topic])):
        return 0
    first, end = (servers.topics.offsets(layouts, first=first)[topic][0] for first in (True, False))
    return end - max(first, pipeline_state.next_request(layouts[topic].id))


def _slot(slot: Slot, figures: Figures) -> SlotStatus:
    return SlotStatus(
        name=slot.name,
        active=slot.active_pid is not None,
        wal_status=slot.wal_status,
        failover=slot.failover,
        confirmed_lsn=str(LSN(slot.confirmed_flush_lsn or 0)),
        retained_bytes=figures.retained_bytes,
        safe_bytes=0 if slot.invalidation_reason else slot.safe_wal_size,
    )


def _table(table: TableStatus, figures: Figures) -> TableReport:
    return TableReport(
        table=table.table,
        topic=table.topic,
        state=table.state,
        progress=table.progress,
        detail=table.detail,
        reason=table.reason,
        fix=table.fix,
        held_bytes=figures.held_bytes(table),
        is_outbox=table.is_outbox,
        last_equal_at=table.last_equal_at,
    )
