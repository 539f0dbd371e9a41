"""The chunks of a copy: how large they are, and how a worker reads one under a snapshot that is new enough.

A chunk is a range of one leaf's pages. The worker also converts its rows.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

import psycopg

from walferry.clock import Clock
from walferry.kafka.registry import Registry
from walferry.kafka.topics import Topics
from walferry.pipeline.core.table_store import CarriedTable
from walferry.pipeline.servers.workers import ConnectionPool, Workers
from walferry.postgres import server
from walferry.postgres.scanning import Chunk, ChunkLimits, ChunkSizer, ConditionFailed, Scanner
from walferry.postgres.visibility import VisibilityWait, XidSnapshot
from walferry.records import CopiedRows
from walferry.replication.publications import Leaf
from walferry.watchdog import Watchdog

LineFilter = Callable[[list[memoryview]], list[memoryview]]

_ALL_BYTES = 20 << 20
_LARGEST_CHUNK_BYTES = 5 << 20
_SMALLEST_CHUNK_BYTES = 256 << 10
_LANDING_SECONDS = 0.04  # the stream waits while the loop publishes a chunk
_MOST_CHUNKS = 64
_CREDIT_SECONDS = 0.2  # of a rest, this much may be made up for under a limit on the rate


@dataclass(frozen=True)
class ChunkRequest:
    """What the loop asks a worker to read."""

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
class ReadMoment:
    """When a chunk was read."""

    lsn: int
    """Past every commit that its snapshot sees. Zero for the first copy, which is at the stream's start."""
    snapshot: XidSnapshot | None
    """A standby's lists no running transactions, and so is left out. It sees every commit before `lsn`."""
    topic_has_records: bool = False


@dataclass(frozen=True)
class ChunkResult:
    """A chunk as a worker hands it to the loop."""

    chunk: Chunk
    """Without its lines, which have become `rows`."""
    rows: CopiedRows
    moment: ReadMoment
    rows_read: int


def converted(request: ChunkRequest, chunk: Chunk, moment: ReadMoment) -> ChunkResult:
    rows = request.table.plan.convert(request.wanted(chunk.lines) if request.wanted else chunk.lines)
    return ChunkResult(
        replace(chunk, lines=[], size=max(chunk.size, rows.size)), rows, moment, len(chunk.lines)
    )


class Allowance:
    """How many chunks the copies may have in hand, how large those are, and how fast they may be read."""

    def __init__(self, workers: int, rows_per_second: int, clock: Clock) -> None:
        self.workers = workers
        self._largest_bytes = min(_LARGEST_CHUNK_BYTES, _ALL_BYTES // (workers + 2))
        self.chunk_bytes = self._largest_bytes
        self._rate, self._clock = rows_per_second, clock
        self._not_before = 0.0

    def sizer(self) -> ChunkSizer:
        return ChunkSizer(self.chunk_bytes, max(1, int(self._rate * _CREDIT_SECONDS)) if self._rate else None)

    def has_room(self, chunks: Iterable[Future[ChunkResult]]) -> bool:
        """A chunk that is being read counts with its whole budget, since its size is not known yet."""
        sizes = [self._size_of(future) for future in chunks]
        if self._rate:
            return not sizes and self._clock.monotonic() >= self._not_before
        return len(sizes) < _MOST_CHUNKS and sum(sizes) + self._largest_bytes <= _ALL_BYTES

    def note_rows(self, count: int) -> None:
        if self._rate:
            self._not_before = (
                max(self._not_before, self._clock.monotonic() - _CREDIT_SECONDS) + count / self._rate
            )

    def note_landing(self, seconds: float) -> None:
        """Fits chunks to the host's speed. It takes small steps, since any one landing can be held up."""
        step = 0.8 if seconds > _LANDING_SECONDS else 1.05
        self.chunk_bytes = min(max(int(self.chunk_bytes * step), _SMALLEST_CHUNK_BYTES), self._largest_bytes)

    def _size_of(self, future: Future[ChunkResult]) -> int:
        if future.done() and not future.exception():
            return future.result().chunk.size
        return self._largest_bytes


class HeldSnapshot:
    """A snapshot that lasts from one chunk to the next. One job at a time uses it, and never the loop."""

    def __init__(self) -> None:
        self.session: tuple[Scanner, ReadMoment] | None = None


class ChunkReads:
    """Gives the copy workers their jobs. Its private methods run on those threads."""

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
        self._spares: list[HeldSnapshot] | None = []
        """The first copy's sessions that no job is using. None once that copy is over."""
        self._spares_lock = threading.Lock()

    def read(self, request: ChunkRequest, held: HeldSnapshot | None) -> Future[ChunkResult]:
        return self._workers.submit(
            f"copying {request.table.definition.name}", partial(self._read, request, held)
        )

    def release(self, held: HeldSnapshot) -> None:
        """No job may be using it."""
        self._workers.finally_run(partial(self._end, held))

    def release_exported(self) -> None:
        """The first copy is over, although a job that it has abandoned may still be running."""
        with self._spares_lock:
            spares, self._spares = self._spares or [], None
        for spare in spares:
            self.release(spare)

    def _read(self, request: ChunkRequest, held: HeldSnapshot | None) -> ChunkResult:
        if held:
            scanner, moment = held.session or self._begin(request, held)
            chunk = self._scan(scanner, request)
        elif request.exported:
            chunk, moment = self._read_exported(request)
        else:
            chunk, moment = self._read_anew(request)
        if self._registry and (chunk.lines or moment.topic_has_records):
            self._registry.register(request.table.plan)
        return converted(request, chunk, moment)

    def _read_exported(self, request: ChunkRequest) -> tuple[Chunk, ReadMoment]:
        """The session is kept for the next chunk of any table, which then costs only one round trip."""
        with self._spares_lock:
            spare = self._spares.pop() if self._spares else HeldSnapshot()
        try:
            scanner, moment = spare.session or self._begin(request, spare)
            chunk = self._scan(scanner, request)
        except Exception:
            self._end(spare)
            raise
        with self._spares_lock:
            if self._spares is not None:
                self._spares.append(spare)
                return chunk, moment
        self._end(spare)
        return chunk, moment

    def _read_anew(self, request: ChunkRequest) -> tuple[Chunk, ReadMoment]:
        own = HeldSnapshot()
        try:
            scanner, moment = self._begin(request, own)
            chunk = self._scan(scanner, request)
            scanner.commit()
            if self._on_standby:  # which shows a commit a moment before its position moves past it
                moment = replace(moment, lsn=server.wal_mark(scanner.connection))
        finally:
            self._end(own)
        return chunk, moment

    def _scan(self, scanner: Scanner, request: ChunkRequest) -> Chunk:
        try:
            return scanner.read(request.table.source, request.leaf, request.limits, request.where)
        except psycopg.Error as error:
            self._watchdog.check()
            if request.where is None or scanner.connection.closed:
                raise
            raise ConditionFailed(error) from error

    def _begin(self, request: ChunkRequest, held: HeldSnapshot) -> tuple[Scanner, ReadMoment]:
        scanner = Scanner(self._pool.take(), self._watchdog)
        held.session = scanner, ReadMoment(0, None)
        if request.exported:
            scanner.begin(request.exported)
        moment = ReadMoment(0, None) if request.exported else self._take_snapshot(scanner, request)
        if request.needs_exact_cut and (topic := request.table.plan.topic):
            moment = replace(
                moment, topic_has_records=bool(self._topics.ever_written(self._topics.layouts([topic])))
            )
        held.session = scanner, moment
        return held.session

    def _take_snapshot(self, scanner: Scanner, request: ChunkRequest) -> ReadMoment:
        """A commit is streamed before it is visible, and can wait for a synchronous standby in between."""
        connection = scanner.connection
        wait = VisibilityWait(self._watchdog, "copying", request.table.definition.name)
        while True:
            before = server.wal_mark(connection) if self._on_standby else 0
            snapshot = scanner.begin()
            lsn, unseen = server.wal_mark(connection), snapshot.unseen(request.xids)
            # On a standby, only a replay that stood still meanwhile says exactly what the snapshot sees.
            if not unseen and not (self._on_standby and request.needs_exact_cut and before != lsn):
                break
            scanner.end()
            wait.pause(unseen)
        if server.wal_end(connection) < lsn:
            with self._pool.connection() as other:  # this one's transaction must stay open
                server.hasten_flush(other, lsn)
        return ReadMoment(lsn, None if self._on_standby else snapshot)

    def _end(self, held: HeldSnapshot) -> None:
        if held.session:
            scanner, held.session = held.session[0], None
            scanner.end()
            self._pool.give_back(scanner.connection)
