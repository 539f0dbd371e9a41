"""Deciding how a pipeline is doing, from its facts."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from walferry.errors import OutageError, WalferryError
from walferry.fixes import DOCTOR, RESET, Command, Fix, alter_system, in_turn, sql
from walferry.health.facts import WORKING_PHASES, Facts, OpenTransaction, Silence, TableStatus, Wait
from walferry.health.result import STATES_NEEDING_ATTENTION, Figures, Finding, Health, Level, State, urgency

STALE_SECONDS = 7
"""A fact of this age is unknown, and a silence of this length is a stall. Facts are renewed every two."""

LEAST_PAUSE_SHARE = 0.5
"""How much of the slot's capacity a paused table may use, however fast WAL is written."""

_LOW_PAUSE_ROOM = 0.5  # as for the alert WalferryPauseNearLimit
_LOW_ROOM = 0.25  # as for the alert WalferrySlotNearInvalidation
_LONG_LAG_SECONDS = 60
_ACTIVE_TABLE_STATES = ("streaming", "copying", "sweeping")
_PHASES = {
    "starting": ("starting", "walferry is checking PostgreSQL and Kafka, and opening its slot"),
    "snapshotting": ("making the first copy", "changes wait in the slot, and follow when the copy is done"),
    "stopping": ("stopping", "walferry is finishing its last commit"),
}


def assess(facts: Facts) -> Health:
    figures = figures_of(facts)
    stops = [*_stuck(facts), *_stalls(facts, stopping_every_table=True), *_lost_slot(facts)]
    is_working = facts.phase in WORKING_PHASES
    is_flowing = is_working and not stops
    faults = facts.faults if is_working or facts.phase == "absent" else ()
    tables = facts.tables if is_flowing else [_waiting(table, facts) for table in facts.tables]

    state: State = facts.phase
    error = facts.error
    if is_working and stops:
        first = stops[0]
        state, error = "stalled", OutageError(first.cause, why=first.why, fix=first.fix, reason=first.reason)
    elif faults:
        state, error = "blocked", faults[0]

    findings = [
        *_of_phase(facts, is_flowing),
        *stops,
        *_of_faults(facts, is_flowing),
        *_of_slot_room(figures, facts),
        *_of_pause_room(figures, facts),
        *_stalls(facts, stopping_every_table=False),
        *_of_waits(facts),
        *_of_large_transactions(facts),
        *_of_sampling(facts),
        *_of_tables(facts),
        *_of_moves(facts),
    ]
    if is_flowing and facts.phase == "streaming":
        findings += _of_stream(facts, figures)
    findings.sort(key=lambda finding: get_args(Level).index(finding.level))

    blocking = [facts.error] if facts.error and facts.phase == "blocked" else faults
    return Health(
        state=state,
        is_flowing=is_flowing,
        is_ready=_is_ready(facts, is_flowing),
        error=error,
        blocked_reasons=frozenset(each.reason for each in blocking),
        findings=findings or [_all_is_well(facts)],
        figures=figures,
        tables=tables,
        facts=facts,
        pause_room=_least_pause_room(figures, facts),
    )


def figures_of(facts: Facts) -> Figures:
    sample = facts.sample
    if sample is None or sample.age_seconds > STALE_SECONDS:
        return Figures()
    slot, wal_end = sample.slot, sample.wal_end
    if slot is None:
        return Figures(wal_end, retained_bytes=0)
    if slot.is_invalidated:
        return Figures(wal_end, retained_bytes=0, safe_bytes=0)
    return Figures(
        wal_end,
        confirmed_lsn=slot.confirmed_lsn,
        lag_bytes=None if slot.confirmed_lsn is None else max(0, wal_end - slot.confirmed_lsn),
        lag_seconds=None if slot.confirmed_lsn is None else sample.lag_seconds,
        retained_bytes=0 if slot.restart_lsn is None else max(0, wal_end - slot.restart_lsn),
        safe_bytes=math.inf if slot.safe_bytes is None else max(0, slot.safe_bytes),
    )


def _is_ready(facts: Facts, is_flowing: bool) -> bool:
    """A daemon is ready while any table flows, and while it stands by for a process that makes them flow."""
    if facts.phase == "standby":
        return not facts.is_stuck and not (facts.rival and facts.rival.kind == "other")
    is_all_paused = all(table.state == "paused" for table in facts.tables)
    return is_flowing and not (facts.faults and is_all_paused)


def _waiting(table: TableStatus, facts: Facts) -> TableStatus:
    """With no daemon, `status` goes on showing the copies and sweeps that the next one will find."""
    active = ("streaming",) if facts.phase == "absent" else _ACTIVE_TABLE_STATES
    return replace(table, state="waiting") if table.state in active else table


def _stuck(facts: Facts) -> Iterator[Finding]:
    if facts.is_stuck:
        cause = "its loop has stopped responding, so nothing is published"
        fix = "restart it, which is always safe"
        yield Finding("critical", "the daemon is stuck", cause, fix=fix, reason="stuck")


def _stalls(facts: Facts, *, stopping_every_table: bool) -> Iterator[Finding]:
    """An error says more than the silence of the attempt that follows it."""
    if facts.error:
        return
    silences: list[Silence] = [
        silence
        for silence in facts.silences
        if silence.seconds > STALE_SECONDS and silence.stops_every_table == stopping_every_table
    ]
    if not silences:
        return
    is_critical = stopping_every_table and facts.phase in WORKING_PHASES
    yield Finding(
        "critical" if is_critical else "warning",
        "stalled: no table is being published" if is_critical else "a step is making no progress",
        ", and ".join(dict.fromkeys(silence.what for silence in silences)),
        "Nothing is lost while the slot lasts.",
        "look at that server, and at the network to it. walferry goes on by itself",
        reason="stall",
        seconds=max(silence.seconds for silence in silences),
        event="stalled",
    )


def _is_slot_lost(facts: Facts) -> bool:
    sample = facts.sample
    return bool(sample and sample.age_seconds <= STALE_SECONDS and sample.slot and sample.slot.is_invalidated)


def _lost_slot(facts: Facts) -> Iterator[Finding]:
    """The sample can show this while the attempts fail earlier, or wait for Kafka."""
    if _is_slot_lost(facts) and not (facts.error and facts.error.reason == "slot_invalidated"):
        cause = "PostgreSQL has invalidated the slot"
        why = "Changes since the checkpoint can no longer be read."
        yield Finding("critical", "the slot is lost", cause, why, RESET, reason="slot_invalidated")


def _of_error(level: Level, headline: str, error: WalferryError, event: str) -> Finding:
    fix = error.fix or DOCTOR
    return Finding(level, headline, error.what, error.why, fix, error.reason, error.table, event=event)


def _of_phase(facts: Facts, is_flowing: bool) -> Iterator[Finding]:
    error, rival = facts.error, facts.rival
    if error and facts.phase == "blocked":
        yield _of_error("critical", "blocked: no table is being published", error, "blocked")
    elif error and facts.phase == "unknown":
        yield _of_error("critical", "the pipeline's state is unknown", error, "")
    elif error:
        yield _of_error("warning", "interrupted, and trying again", error, "retrying")
    elif rival and rival.kind == "other":
        end = sql(f"SELECT pg_terminate_backend({rival.pid});", is_lossy=True)
        why = "Nothing is published, and the changes that it confirms are lost to this pipeline."
        fix = Fix("stop that program. To end only its session, run: ", end)
        yield Finding(
            "critical", "another program holds the slot", str(rival), why, fix, reason="slot_in_use"
        )
    elif facts.phase == "standby":
        yield Finding("info", "standing by", str(rival or ""), "This daemon takes over if that one stops.")
    elif facts.phase == "absent":
        why = "Changes wait in the slot, which holds their WAL."
        fix = Fix("start ", Command("walferry run"), ", or see the status page of the daemon that should run")
        yield Finding("warning", "no daemon is streaming", "", why, fix, reason="no_daemon")
    elif facts.phase in _PHASES and (is_flowing or facts.phase not in WORKING_PHASES):
        yield Finding("info", *_PHASES[facts.phase])


def _of_faults(facts: Facts, is_flowing: bool) -> Iterator[Finding]:
    if not facts.faults:
        return
    paused = {table.table for table in facts.tables if table.state == "paused"}
    going = sum(table.state != "paused" for table in facts.tables) if is_flowing else 0
    others = {0: "", 1: ", while 1 table goes on"}.get(going, f", while {going:,} tables go on")
    for fault in facts.faults:
        if facts.error and facts.error.table == fault.table:
            continue
        if fault.table in paused:
            yield _of_error("critical", f"a fault has paused {fault.table}{others}", fault, "blocked")
        else:
            yield _of_error("critical", f"{fault.table} is held up by a fault", fault, "blocked")


def _of_slot_room(figures: Figures, facts: Facts) -> Iterator[Finding]:
    if figures.safe_bytes is None or math.isinf(figures.safe_bytes) or _is_slot_lost(facts):
        return
    allowance = figures.safe_bytes + (figures.retained_bytes or 0)
    if figures.safe_bytes < _LOW_ROOM * allowance:
        doubled = alter_system("max_slot_wal_keep_size", f"'{math.ceil(2 * allowance / 2**30)}GB'")
        yield Finding(
            "critical",
            "the slot is running out of room",
            "it has used over three quarters of the WAL that max_slot_wal_keep_size allows",
            "At the limit PostgreSQL invalidates the slot, and every table must be copied again.",
            Fix("to buy time, if the server's disk can spare that much, run: ", doubled),
            reason="slot_room",
        )


def _pause_room(table: TableStatus, figures: Figures, facts: Facts) -> float | None:
    held = figures.held_bytes(table)
    if held is None or figures.safe_bytes is None:
        return None
    capacity = figures.safe_bytes + (figures.retained_bytes or 0)
    allowed = min(capacity * LEAST_PAUSE_SHARE, facts.pause_wal_limit or math.inf)
    return max(0, 1 - held / allowed) if allowed else 0


def _least_pause_room(figures: Figures, facts: Facts) -> float | None:
    rooms = [_pause_room(table, figures, facts) for table in facts.tables if table.paused_lsn]
    known = [room for room in rooms if room is not None]
    return min(known, default=1) if len(known) == len(rooms) else None


def _of_pause_room(figures: Figures, facts: Facts) -> Iterator[Finding]:
    for table in facts.tables:
        room = _pause_room(table, figures, facts)
        if room is not None and room < _LOW_PAUSE_ROOM:
            yield Finding(
                "critical",
                f"the history of {table.table} will be given up",
                "it holds over half of the WAL that a paused table may",
                "Its waiting changes are then never published, so that the other tables keep their slot.",
                table.fix or "raise WALFERRY_PAUSE_WAL_LIMIT or max_slot_wal_keep_size",
                reason="pause_room",
                table=table.table,
                event="a paused table's history will be given up",
            )


def _of_waits(facts: Facts) -> Iterator[Finding]:
    for wait in facts.waits:
        if wait.is_notable:
            subject = f"{wait.activity} {wait.table}".strip()
            names = ", ".join(map(str, wait.transactions))
            yield Finding(
                "warning",
                f"{subject} waits for {wait.awaited}",
                f"it waits for {names}" if names else "",
                fix=_way_past(wait),
                reason="waiting",
                table=wait.table,
                seconds=wait.seconds,
                event=f"{wait.activity} waits for {wait.awaited}",
                wait=wait,
            )


def _way_past(wait: Wait) -> str:
    endings = [command for command in map(_ending, wait.transactions) if command]
    if not endings:
        return wait.fix
    return Fix("let each one finish. To roll it back instead, run: ", in_turn(endings))


def _ending(transaction: OpenTransaction) -> Command | None:
    if transaction.pid is not None:
        return sql(f"SELECT pg_terminate_backend({transaction.pid});", is_lossy=True)
    if transaction.gid is not None:
        quoted = transaction.gid.replace("'", "''")
        return sql(f"ROLLBACK PREPARED '{quoted}';", is_lossy=True)
    return None


def _of_large_transactions(facts: Facts) -> Iterator[Finding]:
    for large in facts.large_transactions:
        cause = f"transaction {large.xid} has {large.scratch_bytes / 1e6:,.1f} MB in the scratch space"
        if large.doubt:
            cause = f"transaction {large.xid} will be read again, since {large.doubt}"
        why = "It is published once it commits, and later transactions then wait for it."
        yield Finding("info", "a large transaction is arriving", cause, why, seconds=large.seconds)


def _of_sampling(facts: Facts) -> Iterator[Finding]:
    error = facts.sampling_error
    is_said_already = error and facts.error and error.reason == facts.error.reason
    if facts.unsampled_seconds > STALE_SECONDS and not is_said_already:
        yield Finding(
            "warning",
            "the lag and the slot cannot be measured",
            error.what if error else "PostgreSQL does not answer",
            "The slot may be filling up unseen.",
            error.fix if error else "",
            reason="unmeasured",
            seconds=facts.unsampled_seconds,
        )


def _of_tables(facts: Facts) -> Iterator[Finding]:
    """Those that need attention and have no fault."""
    tables = [each for each in facts.tables if each.state in STATES_NEEDING_ATTENTION and not each.reason]
    for table in sorted(tables, key=urgency):
        yield Finding(
            "warning",
            f"{table.table} is {table.state}",
            table.detail or "",
            fix=table.fix or "",
            reason=table.state,
            table=table.table,
            event=f"a table is {table.state}",
        )


def _of_moves(facts: Facts) -> Iterator[Finding]:
    """A table that waits for its topic has a fault, which says as much."""
    for table in facts.tables:
        if table.move and not table.reason:
            yield Finding(
                "info",
                f"{table.table} is moving",
                table.move,
                fix=(table.fix or "") if table.state == "streaming" else "",
                reason="moving",
                table=table.table,
                event="a table is moving",
            )


def _of_stream(facts: Facts, figures: Figures) -> Iterator[Finding]:
    if not facts.tables:
        yield Finding("warning", "no table is published", fix=DOCTOR, reason="no_tables")
    if any(table.paused_lsn for table in facts.tables):  # it holds the slot back, which explains any lag
        return
    if facts.sample and figures.wal_end is not None and facts.sample.unmoved_seconds > STALE_SECONDS:
        yield Finding(
            "warning",
            "the stream is not advancing",
            "WAL is waiting, and the pipeline's position has not moved",
            "A large transaction passes by itself.",
            "if it lasts, look at the daemon, at its WAL sender, and at any standby server in"
            " synchronized_standby_slots",
            reason="lagging",
            seconds=facts.sample.unmoved_seconds,
        )
    elif (figures.lag_seconds or 0) > _LONG_LAG_SECONDS:
        cause = "changes reach Kafka more than a minute after their commit"
        why = "A backlog passes by itself, and nothing is lost meanwhile."
        yield Finding("warning", "behind the database", cause, why, reason="lagging")


def _all_is_well(facts: Facts) -> Finding:
    count = len(facts.tables)
    busy = sum(table.state != "streaming" for table in facts.tables)
    cause = "the table is streaming" if count == 1 else f"all {count:,} tables are streaming"
    if busy:
        cause += f", and {busy:,} {'is' if busy == 1 else 'are'} also being copied or swept"
    return Finding("ok", "all is well", cause)
