"""When a table may be copied, and under which snapshot.

A copied row must never land after a newer change to that row. The stream waits during a round, so the
danger is a change that was published before it and that its snapshot cannot see yet: a commit reaches
the WAL before it becomes visible. So a later round gives up any snapshot that misses a published
transaction. Those published before we kept count, and those that wrote to a table before it was
published, still hold their locks, and rounds wait them out first.

The opposite order is harmless. A change that the snapshot saw replays over the copy, and ends the same.
"""

import time

import psycopg
import structlog

from walferry.kafka.checkpoint import Overlap
from walferry.metrics import Metrics
from walferry.pipeline.batch import Batch
from walferry.pipeline.copier import Copier, Round, Task
from walferry.pipeline.ledger import Ledger
from walferry.pipeline.servers import Servers
from walferry.pipeline.sweeps import Sweeps
from walferry.pipeline.tables import Tables
from walferry.source import server
from walferry.source.scanning import Scanner, TableUnavailable
from walferry.source.visibility import Snapshot, current_snapshot, open_writers

log = structlog.get_logger()

ROUND_SECONDS = 0.7
_RETRY_SECONDS = 0.25
_BAD_CONDITION = (
    psycopg.DataError,
    psycopg.ProgrammingError,
    psycopg.InternalError,
    psycopg.NotSupportedError,
)


class Rounds:
    def __init__(
        self,
        servers: Servers,
        scanner: Scanner,
        ledger: Ledger,
        tables: Tables,
        batch: Batch,
        copier: Copier,
        sweeps: Sweeps,
        metrics: Metrics,
    ) -> None:
        self._servers, self._scanner, self._ledger, self._tables = servers, scanner, ledger, tables
        self._batch, self._copier, self._sweeps, self._metrics = batch, copier, sweeps, metrics
        self._agenda, self._on_standby = tables.agenda, servers.database.in_recovery
        self._caught_up_at = 0
        self._not_before = 0.0
        self._writers: dict[int, str] = {}
        self._name_writers_at = 0.0
        self._postponed: dict[int, str] = {}

    def first(self) -> None:
        """The scanner holds the snapshot that the slot exported, which is exactly where the stream starts."""
        deadline = time.monotonic() + self._servers.settings.snapshot_hold_seconds
        log.info("copying tables", tables=len(self._agenda.copies))
        self._copy_tables(Round(deadline, is_first=True), self._ledger.lsn, None)
        self._scanner.end()
        self._batch.commit()
        if self._agenda.copies:
            log.info("the first copy goes on in rounds, beside the stream", tables=len(self._agenda.copies))

    def step(self, published_xids: list[int]) -> None:
        """Called between transactions, with nothing uncommitted. Runs a round if one is due."""
        agenda, sql = self._agenda, self._servers.sql
        if not agenda.copies and not agenda.sweeps:
            published_xids.clear()
            self._sweeps.discard()
            return
        if agenda.has_new_work:
            agenda.has_new_work = False
            self._writers = {} if self._on_standby else open_writers(sql)
            self._name_writers_at = time.monotonic() + 1
            self._caught_up_at = server.reachable_mark(sql)
        if time.monotonic() < self._not_before:
            return
        if published_xids:
            published_xids[:] = current_snapshot(sql).unseen(published_xids)
        if not self._ledger.has_reached(self._caught_up_at):
            return
        repair = self._sweeps.step()
        if (agenda.copies or repair) and time.monotonic() >= self._copier.not_before:
            if not self._writers_have_ended() or not self._later_round(published_xids, repair):
                self._not_before = time.monotonic() + _RETRY_SECONDS
            self._caught_up_at = server.reachable_mark(sql)

    def _writers_have_ended(self) -> bool:
        if self._writers:
            unseen = current_snapshot(self._servers.sql).unseen(self._writers)
            self._writers = {xid: self._writers[xid] for xid in unseen}
        if self._writers and time.monotonic() >= self._name_writers_at:
            self._name_writers_at = time.monotonic() + 60
            log.warning(
                "copying waits for open transactions", transactions=sorted(set(self._writers.values()))
            )
        return not self._writers

    def _later_round(self, published_xids: list[int], repair: Task | None) -> bool:
        """Whether it got anywhere."""
        deadline = time.monotonic() + ROUND_SECONDS
        if (taken := self._take_snapshot(published_xids, deadline)) is None:
            return False
        snapshot, lsn = taken
        self._tables.refresh(self._scanner.connection)
        progressed = False
        if not self._agenda.has_new_work:
            self._batch.note_read(lsn)
            current = Round(deadline, is_first=False)
            progressed = bool(repair) and self._repair(repair, current, lsn)
            progressed |= self._copy_tables(current, lsn, snapshot)
        self._scanner.end()
        self._batch.commit_if_needed()
        return progressed

    def _take_snapshot(
        self, published_xids: list[int], deadline: float
    ) -> tuple[Snapshot | None, int] | None:
        """Also gives a position past all that it sees. A standby's is described by that position alone."""
        sql, scanner = self._servers.sql, self._scanner
        exact = self._on_standby and any(not self._tables.plans[oid].key for oid in self._agenda.copies)
        while time.monotonic() < deadline:
            self._servers.pulse.beat("taking a snapshot")
            before = server.wal_mark(sql) if exact else 0
            scanner.begin()
            snapshot = current_snapshot(scanner.connection)
            after = server.wal_mark(sql)
            if self._on_standby and (not exact or before == after):
                return None, after
            if not self._on_standby and not snapshot.unseen(published_xids):
                return snapshot, after
            scanner.end()
            self._servers.pulse.sleep(0.005)
        log.warning("copying waits for a published commit to become visible", xids=published_xids[:10])
        return None

    def _copy_tables(self, current: Round, lsn: int, snapshot: Snapshot | None) -> bool:
        agenda, tables, progressed = self._agenda, self._tables, False
        # Events first: those that the stream brings must not overtake them.
        for oid in sorted(
            agenda.copies, key=lambda oid: (oid in self._postponed, not tables.plans[oid].outbox)
        ):
            if self._copier.is_over(current) or (copy := agenda.states[oid].copying) is None:
                break
            task = Task(tables.catalog.tables[oid], tables.plans[oid], copy)
            if (finished := self._attempt(task, current)) is None:
                continue
            progressed = True
            if finished:
                seen = (snapshot.xmax, snapshot.running) if snapshot and task.is_keyless else None
                agenda.finish_copy(oid, Overlap(until=lsn, muted=task.is_keyless, snapshot=seen))
                log.info("copied a table", table=str(task.source.table), rows=copy.rows)
            if self._batch.is_full:
                self._batch.commit()
        if progressed:
            self._metrics.made_progress()
        return progressed

    def _repair(self, task: Task | None, current: Round, lsn: int) -> bool:
        if task is None or task.source != self._tables.catalog.tables.get(task.source.table.oid):
            self._sweeps.discard()
            return False
        if finished := self._attempt(task, current):
            self._sweeps.repaired()
        return finished is not None

    def _attempt(self, task: Task, current: Round) -> bool | None:
        """Whether the task finished, or None if it could not be worked on."""
        oid, name = task.source.table.oid, str(task.source.table)
        try:
            finished = self._copier.copy(task, current)
        except TableUnavailable as why:
            if self._postponed.get(oid) != str(why):
                log.info("a table's copy is left to a later round", table=name, why=str(why))
            self._postponed[oid] = str(why)
            return None
        except (*_BAD_CONDITION, psycopg.errors.QueryCanceled) as error:
            self._servers.pulse.check()
            if task.copy.where is None or task.plan.outbox:
                raise
            # The server's message could quote a value.
            failure = f"--where failed with {type(error).__name__} (SQLSTATE {error.sqlstate})"
            log.error("a requested copy was given up", table=name, why=failure)
            self._agenda.cancel(oid, failure)
            self._metrics.copy_progress(name, None)
            return None
        self._postponed.pop(oid, None)
        return finished
