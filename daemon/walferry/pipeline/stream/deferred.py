"""The changes of one stream that wait for something before they become records.

A change waits if its unchanged TOAST values must be read again, if it is an outbox's event, or if it
could not be converted. Every later change then waits behind it. Each knows the position just before it,
so the stream can be committed, or one table paused, exactly where the queue stands.

A look-up is how a worker reads those TOAST values, which PostgreSQL leaves out of an update.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from walferry.errors import UnpublishableError, WalferryError
from walferry.pipeline.core.context import Context
from walferry.pipeline.core.faults import MAYBE_OF_A_TABLE, table_error
from walferry.pipeline.schema.catalog_jobs import CatalogJobs
from walferry.pipeline.servers.workers import ConnectionPool, Workers
from walferry.postgres import server
from walferry.postgres.catalog import SourceTable
from walferry.postgres.connections import Connection
from walferry.postgres.lookup import Afterwards, Values, look_up, readable_columns
from walferry.postgres.scanning import TableUnavailable, lock_wait
from walferry.postgres.server import TimelineCheck
from walferry.postgres.visibility import await_visible
from walferry.protocol import ProtocolError
from walferry.records import Incomplete, Record, header
from walferry.state.table_state import Position
from walferry.watchdog import Watchdog

_WIDEST_WINDOW = 2000
_FRESH_SECONDS = 60  # transaction ids wrap around, so an old snapshot says nothing of a new one
_LOCK_SECONDS = 1.5  # for how long one table's lock may keep the others waiting

Transaction = tuple[int, int, float, int]
"""The stream's position when it began, its commit's LSN and time, and the LSN of the commit before it."""

MOST_BYTES = 8 << 20


@dataclass(frozen=True)
class LookupResult:
    """The values that one look-up has read, or the table at which it failed."""

    values: list[Values] = field(default_factory=list)
    """For each change. It is empty if they came to more than MOST_BYTES, or if a table failed."""
    size: int = 0
    lsn: int = 0
    """They show the database as of this position at the latest, and it is flushed."""
    failed_oid: int | None = None
    error: WalferryError | None = None
    """Without one, that table is locked or was altered."""


class Lookups:
    """Gives the look-up worker its jobs: reading rows by their keys, and asking whether a table is locked."""

    def __init__(
        self, worker: Workers, pool: ConnectionPool, timeline: TimelineCheck, watchdog: Watchdog
    ) -> None:
        self._worker, self._pool, self._timeline, self._watchdog = worker, pool, timeline, watchdog
        self._latest: Afterwards | None = None
        """From the worker's last query."""
        self._latest_at = 0.0

    def read(self, changes: Sequence[Incomplete], sources: Mapping[int, SourceTable]) -> Future[LookupResult]:
        return self._worker.submit("reading unchanged values again", partial(self._read, changes, sources))

    def is_locked(self, source: SourceTable) -> Future[bool]:
        def ask() -> bool:
            with self._pool.connection() as connection:
                wait = lock_wait(connection, source)
            if wait:
                self._watchdog.waits.note(wait)
            return wait is not None

        return self._worker.submit("looking at locks", ask)

    def _read(self, changes: Sequence[Incomplete], sources: Mapping[int, SourceTable]) -> LookupResult:
        xids, earlier, self._latest = {change.xid for change in changes}, self._latest, None
        if earlier and time.monotonic() - self._latest_at < _FRESH_SECONDS:
            xids = earlier.snapshot.unseen(xids)  # in a backlog none is left, which saves a round trip
        with self._pool.connection() as connection:
            if xids:
                await_visible(connection, xids, self._watchdog)
            return self._look_up(connection, changes, sources)

    def _look_up(
        self, connection: Connection, changes: Sequence[Incomplete], sources: Mapping[int, SourceTable]
    ) -> LookupResult:
        alike = defaultdict(list)
        for index, change in enumerate(changes):
            alike[change.plan, change.columns].append(index)
        found: list[Values] = [{}] * len(changes)
        size = 0
        for (plan, columns), indexes in alike.items():
            source = sources.get(plan.table.oid)
            if source is None or not (readable := readable_columns(source, plan.table, columns)):
                continue
            keys = [changes[index].identity for index in indexes]
            try:
                for number, values in look_up(connection, source, plan.table.key, readable, keys, self._note):
                    if size <= MOST_BYTES:
                        found[indexes[number]] = values
                    size += sum(map(len, filter(None, values.values())))
            except TableUnavailable:
                return LookupResult(failed_oid=plan.table.oid)
            except MAYBE_OF_A_TABLE as failure:
                return LookupResult(failed_oid=plan.table.oid, error=table_error(failure, str(plan.table)))
        if size > MOST_BYTES and len(changes) > 1:
            return LookupResult(size=size)
        latest = self._latest
        lsn = latest.wal_mark if latest else server.wal_mark(connection)
        if latest is None or latest.wal_end < lsn:
            server.await_flush(connection, lsn, self._watchdog)  # until then, a crash could undo these values
        self._timeline.check()
        return LookupResult(found, size, lsn)

    def _note(self, afterwards: Afterwards) -> None:
        self._latest, self._latest_at = afterwards, time.monotonic()


@dataclass(slots=True)
class DeferredChange:
    """A change in the queue, with its place in the stream."""

    change: Incomplete
    transaction: Transaction
    begin_record: Record | None
    """The BEGIN record that this change gave rise to, which must not be committed without it."""
    values: Values | None
    """None until they have been read."""
    read_lsn: int = 0

    @property
    def oid(self) -> int:
        return self.change.plan.table.oid

    def records(self, values: Values) -> list[Record]:
        """Under CONSUMER_METADATA, the new row's record says which of its values were read again."""
        records = self.change.complete(values)
        if records and self.read_lsn and self.change.plan.epoch and not self.change.plan.outbox:
            # Under `where`, the values can lead to a delete, and consumers skip the tombstone after that.
            has_tombstone = len(records) > 1 and records[-1][2] is None and records[-1][1] == records[-2][1]
            last = -2 if has_tombstone else -1
            topic, key, value, headers = records[last]
            reread = header.reread(self.read_lsn, self.change.plan.keepable_fields(values))
            records[last] = topic, key, value, [*(headers or ()), reread]
        return records

    @property
    def position(self) -> Position:
        lsn, commit_lsn, commit_time, before = self.transaction
        done = self.change.progress
        return Position(
            lsn=lsn, commit_lsn=commit_lsn, commit_time=commit_time, done=done, commit_before=before
        )


@dataclass(frozen=True)
class Obstacle:
    """Why a table's next change cannot be published. Without an error, the table is locked."""

    oid: int
    error: WalferryError | None = None


class DeferredChanges:
    """The queue of changes that wait, and of the records behind them."""

    def __init__(self, context: Context, lookups: Lookups, catalog: CatalogJobs) -> None:
        self._clock, self._store, self._batch = context.clock, context.store, context.batch
        self._lookups, self._catalog = lookups, catalog
        self._queue: deque[DeferredChange | Record] = deque()
        self._lookup: tuple[list[DeferredChange], Future[LookupResult]] | None = None
        self._unasked: deque[DeferredChange] = deque()  # those in the queue that lack values
        self._window = 16  # changes for each look-up, fitted to the size of their values
        self._locked_since: float | None = None
        self._has_grown = False

    def __bool__(self) -> bool:
        return bool(self._queue)

    @property
    def position(self) -> Position | None:
        """Just before the first change that waits."""
        return next((each.position for each in self._queue if isinstance(each, DeferredChange)), None)

    @property
    def wants_more(self) -> bool:
        """Whether the worker would be idle after this look-up. The queue grows only once during each."""
        return self._lookup is not None and not (self._unasked or self._has_grown)

    def has_schemas(self, records: list[Record]) -> bool:
        return self._catalog.has_schemas(records)

    def extend(self, items: Iterable[Record | Incomplete], transactions: dict[int, Transaction]) -> None:
        self._has_grown = self._lookup is not None
        for item in items:
            if isinstance(item, Incomplete):
                begin_record = self._queue.pop() if item.opens else None
                assert not isinstance(begin_record, DeferredChange)
                change = DeferredChange(
                    item, transactions[item.xid], begin_record, None if item.columns else {}
                )
                self._queue.append(change)
                if change.values is None:
                    self._unasked.append(change)
            else:
                self._queue.append(item)

    def drop(self, is_dropped: Callable[[int], bool]) -> set[tuple[int, int]]:
        """Takes out the changes of tables that have been paused, and gives their tables and transactions."""
        items, self._queue, dropped = self._queue, deque(), set()
        for item in items:
            if isinstance(item, DeferredChange) and is_dropped(item.oid):
                dropped.add((item.oid, item.change.xid))
                self._queue.extend([item.begin_record] if item.begin_record else [])
            else:
                self._queue.append(item)
        if dropped:
            self._lookup = self._locked_since = None
            changes = (each for each in self._queue if isinstance(each, DeferredChange))
            self._unasked = deque(each for each in changes if each.values is None)
        return dropped

    def publish(
        self, send: Callable[[list[Record]], None], count: Callable[[Incomplete], None]
    ) -> Obstacle | None:
        """Hands on all that is ready, and asks a worker for what the next changes lack."""
        records: list[Record] = []
        obstacle = self._take_values()
        while self._queue:
            item = self._queue[0]
            if not isinstance(item, DeferredChange):
                records.append(item)
            elif item.values is None:
                if not obstacle:
                    self._ask_for_values()
                break
            else:
                try:
                    completed = item.records(item.values)
                    if item.change.plan.outbox and not self._catalog.admits_events(completed):
                        break
                except (UnpublishableError, ProtocolError) as failure:
                    obstacle = Obstacle(item.oid, table_error(failure, str(item.change.plan.table)))
                    break
                count(item.change)
                records += [item.begin_record, *completed] if item.begin_record else completed
            self._queue.popleft()
        send(records)
        return obstacle

    def _ask_for_values(self) -> None:
        if self._lookup or not self._unasked:
            return
        window = [self._unasked.popleft() for _ in range(min(self._window, len(self._unasked)))]
        changes, carried = [each.change for each in window], self._store.carried
        wanted = {(change.plan, change.columns) for change in changes}
        sources = {oid: carried[oid].source for plan, _ in wanted if (oid := plan.table.oid) in carried}
        sources |= self._store.leaving_sources
        self._catalog.check_rereadable(wanted)
        self._lookup = window, self._lookups.read(changes, sources)

    def _take_values(self) -> Obstacle | None:
        if self._lookup is None or not self._lookup[1].done():
            return None
        (window, future), self._lookup = self._lookup, None
        result = future.result()
        if not result.values:
            self._unasked.extendleft(reversed(window))
        if result.failed_oid is not None:
            self._catalog.look_soon()  # it may have been renamed, or lost its grant
            self._locked_since = self._locked_since or self._clock.monotonic()
            if result.error or self._clock.monotonic() - self._locked_since >= _LOCK_SECONDS:
                self._locked_since = None
                return Obstacle(result.failed_oid, result.error)
            return None
        fitting = len(window) * MOST_BYTES // 2 // max(result.size, 1)
        self._window, self._locked_since = max(1, min(fitting, self._window * 4, _WIDEST_WINDOW)), None
        self._batch.note_read(result.lsn)
        for each, values in zip(window, result.values, strict=False):
            each.values, each.read_lsn = values, result.lsn
        if result.values:
            self._has_grown = False
            if self._queue[0] is window[0]:  # no earlier values are left, so the next may be read meanwhile
                self._ask_for_values()
        return None
