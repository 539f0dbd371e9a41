"""A worker's side of a copy: reading one chunk under a snapshot that is new enough, and converting it."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

import psycopg

from walferry.kafka.registry import Registry
from walferry.kafka.topics import Topics
from walferry.pipeline.table_store import CarriedTable
from walferry.pipeline.workers import ConnectionPool, Workers
from walferry.postgres import server
from walferry.postgres.conditions import ConditionFailed
from walferry.postgres.ranges import ChunkLimits
from walferry.postgres.scanning import Chunk, Scanner
from walferry.postgres.visibility import INVISIBLE_COMMIT, XidSnapshot
from walferry.records import CopiedRows
from walferry.replication.publications import Leaf
from walferry.watchdog import Watchdog

LineFilter = Callable[[list[memoryview]], list[memoryview]]


@dataclass(frozen=True)
class ChunkOrder:
    table: CarriedTable
    leaf: Leaf
    limits: ChunkLimits
    xids: frozenset[int]
    """The snapshot must see these transactions, which are published already."""
    where: str | None = None
    exported: str | None = None
    """The snapshot of the first copy, to be used instead of a new one."""
    wanted: LineFilter | None = None
    needs_exact_cut: bool = False
    """The table has no key, so the loop must learn exactly which transactions the snapshot saw."""


@dataclass(frozen=True)
class Moment:
    """When a chunk was read."""

    lsn: int
    """Past every commit that its snapshot sees. Zero for the first copy, which is at the stream's start."""
    snapshot: XidSnapshot | None
    """A standby's lists no running transactions, and so is left out. It sees every commit before `lsn`."""
    topic_has_records: bool = False


@dataclass(frozen=True)
class ChunkResult:
    chunk: Chunk
    """Without its lines, which have become `rows`."""
    rows: CopiedRows
    moment: Moment
    rows_read: int


def converted(order: ChunkOrder, chunk: Chunk, moment: Moment) -> ChunkResult:
    rows = order.table.plan.convert(order.wanted(chunk.lines) if order.wanted else chunk.lines)
    return ChunkResult(
        replace(chunk, lines=[], size=max(chunk.size, rows.size)), rows, moment, len(chunk.lines)
    )


class HeldSnapshot:
    """A snapshot that lasts from one chunk to the next. Only one job at a time uses it."""

    def __init__(self) -> None:
        self.session: tuple[Scanner, Moment] | None = None


class TableReads:
    def __init__(
        self,
        workers: Workers,
        pool: ConnectionPool,
        topics: Topics,
        registry: Registry | None,
        watchdog: Watchdog,
        *,
        on_standby: bool,
    ) -> None:
        self._workers, self._pool, self._topics, self._registry = workers, pool, topics, registry
        self._watchdog, self._on_standby = watchdog, on_standby

    def read(self, order: ChunkOrder, held: HeldSnapshot | None) -> Future[ChunkResult]:
        return self._workers.submit(
            f"copying {order.table.definition.name}", partial(self._read, order, held)
        )

    def release(self, held: HeldSnapshot) -> None:
        """No job may be using it."""
        self._workers.finally_run(partial(self._end, held))

    def _read(self, order: ChunkOrder, held: HeldSnapshot | None) -> ChunkResult:
        own = held or HeldSnapshot()
        try:
            scanner, moment = own.session or self._begin(order, own)
            chunk = self._scan(scanner, order)
            if not held and not order.exported:
                scanner.commit()
                if self._on_standby:  # which shows a commit a moment before its position moves past it
                    moment = replace(moment, lsn=server.wal_mark(scanner.connection))
        finally:
            if not held:
                self._end(own)
        if self._registry and (chunk.lines or moment.topic_has_records):
            self._registry.register(order.table.plan)
        return converted(order, chunk, moment)

    def _scan(self, scanner: Scanner, order: ChunkOrder) -> Chunk:
        try:
            return scanner.read(order.table.source, order.leaf, order.limits, order.where)
        except psycopg.Error as error:
            self._watchdog.check()
            if order.where is None or scanner.connection.closed:
                raise
            raise ConditionFailed(error) from error

    def _begin(self, order: ChunkOrder, held: HeldSnapshot) -> tuple[Scanner, Moment]:
        scanner = Scanner(self._pool.take(), self._watchdog)
        held.session = scanner, Moment(0, None)
        if order.exported:
            scanner.begin(order.exported)
        moment = Moment(0, None) if order.exported else self._take_snapshot(scanner, order)
        if order.needs_exact_cut and (topic := order.table.plan.topic):
            moment = replace(
                moment, topic_has_records=bool(self._topics.ever_written(self._topics.layouts([topic])))
            )
        held.session = scanner, moment
        return held.session

    def _take_snapshot(self, scanner: Scanner, order: ChunkOrder) -> Moment:
        """A commit is streamed before it is visible, and can wait for a synchronous standby in between."""
        connection, delay = scanner.connection, 0.001
        while True:
            before = server.wal_mark(connection) if self._on_standby else 0
            snapshot = scanner.begin()
            lsn, unseen = server.wal_mark(connection), snapshot.unseen(order.xids)
            # On a standby, only a replay that stood still meanwhile says exactly what the snapshot sees.
            if not unseen and not (self._on_standby and order.needs_exact_cut and before != lsn):
                break
            scanner.end()
            self._watchdog.waits.note(INVISIBLE_COMMIT)
            self._watchdog.beat("waiting for a commit to become visible")
            self._watchdog.sleep(delay := min(delay * 2, 0.1))
        if server.wal_end(connection) < lsn:
            with self._pool.connection() as other:  # this one's transaction must stay open
                server.hasten_flush(other, lsn)
        return Moment(lsn, None if self._on_standby else snapshot)

    def _end(self, held: HeldSnapshot) -> None:
        if held.session:
            scanner, held.session = held.session[0], None
            scanner.end()
            self._pool.give_back(scanner.connection)
