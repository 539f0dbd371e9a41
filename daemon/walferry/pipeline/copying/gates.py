"""What a table's copy or sweep must wait for before it begins.

The stream must pass the moment at which the work was noted. It may still hold older changes to rows
that have since changed unseen, outside the publication, and those would land on top of the copy.

The transactions that were then writing to the table must end. One may have written before the table was
published, so that the stream lacks its rows. Another may be published already and not yet visible.
Both kinds still hold their locks. A standby cannot see those, so there a copy waits for every transaction
that was open on the primary.
"""

import time
from dataclasses import dataclass

import structlog

from walferry.pipeline.state.leader import Leader
from walferry.source import server
from walferry.source.visibility import Writers, current_snapshot, next_xid, oldest_running_xid, open_writers

log = structlog.get_logger()

_QUIET_SECONDS = 1  # most writers end sooner, and are not worth a line in the log
_REMINDER_SECONDS = 60


@dataclass
class _Gate:
    lsn: int
    writers: Writers
    horizon: int
    """On a standby, the transactions below this id must end."""
    log_at: float


class Gates:
    def __init__(self, leader: Leader) -> None:
        self._servers, self._ledger, self._agenda = leader.servers, leader.ledger, leader.tables.agenda
        self._closed: dict[int, _Gate] = {}

    def is_open(self, oid: int) -> bool:
        return oid not in self._closed and oid not in self._agenda.new_work

    def update(self) -> None:
        if self._agenda.new_work:
            self._close_for_new_work()
        reached = {oid: gate for oid, gate in self._closed.items() if self._ledger.has_reached(gate.lsn)}
        xids = {xid for gate in reached.values() for xid in gate.writers}
        running = current_snapshot(self._servers.sql).unseen(xids) if xids else set()
        oldest = (
            oldest_running_xid(self._servers.sql) if any(gate.horizon for gate in reached.values()) else 0
        )
        for oid, gate in reached.items():
            names = sorted({name for xid, name in gate.writers.items() if xid in running})
            if oldest < gate.horizon:
                names.append(f"transaction {oldest} on the primary")
            if not names or not self._agenda.has_work(oid):
                del self._closed[oid]
            elif time.monotonic() >= gate.log_at:
                gate.log_at = time.monotonic() + _REMINDER_SECONDS
                table = self._agenda.states[oid].name
                log.warning("copying waits for open transactions", table=table, transactions=names)

    def _close_for_new_work(self) -> None:
        agenda, sql = self._agenda, self._servers.sql
        leaves = {oid: agenda.states[oid].leaves.keys() for oid in agenda.new_work if agenda.has_work(oid)}
        writers = open_writers(sql, leaves)
        lsn, log_at = server.reachable_mark(sql), time.monotonic() + _QUIET_SECONDS
        horizon = next_xid(sql) if self._servers.database.in_recovery else 0
        for oid in leaves:
            self._closed[oid] = _Gate(lsn, writers[oid], horizon if oid in agenda.copies else 0, log_at)
        agenda.new_work.clear()
