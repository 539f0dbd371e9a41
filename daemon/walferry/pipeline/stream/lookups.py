"""A worker's side of filling in the large values that PostgreSQL leaves out of an update."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from walferry.errors import WalferryError
from walferry.pipeline.faults import MAYBE_OF_A_TABLE, table_error
from walferry.pipeline.workers import ConnectionPool, Workers
from walferry.postgres import server
from walferry.postgres.catalog import SourceTable
from walferry.postgres.connections import Connection
from walferry.postgres.lookup import Values, look_up, readable_columns
from walferry.postgres.scanning import TableUnavailable, is_locked
from walferry.postgres.timeline import TimelineCheck
from walferry.postgres.visibility import await_visible
from walferry.records import Incomplete
from walferry.watchdog import Watchdog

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

    def read(self, changes: Sequence[Incomplete], sources: Mapping[int, SourceTable]) -> Future[LookupResult]:
        return self._worker.submit("reading unchanged values again", partial(self._read, changes, sources))

    def is_locked(self, source: SourceTable) -> Future[bool]:
        def ask() -> bool:
            with self._pool.connection() as connection:
                return is_locked(connection, source)

        return self._worker.submit("looking at locks", ask)

    def _read(self, changes: Sequence[Incomplete], sources: Mapping[int, SourceTable]) -> LookupResult:
        with self._pool.connection() as connection:
            await_visible(connection, {change.xid for change in changes}, self._watchdog)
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
                for number, values in look_up(connection, source, plan.table.key, readable, keys):
                    if size <= MOST_BYTES:
                        found[indexes[number]] = values
                    size += sum(map(len, filter(None, values.values())))
            except TableUnavailable:
                return LookupResult(failed_oid=plan.table.oid)
            except MAYBE_OF_A_TABLE as failure:
                return LookupResult(failed_oid=plan.table.oid, error=table_error(failure, str(plan.table)))
        if size > MOST_BYTES and len(changes) > 1:
            return LookupResult(size=size)
        lsn = server.wal_mark(connection)
        server.await_flush(connection, lsn, self._watchdog)  # until then, a crash could undo these values
        self._timeline.check()
        return LookupResult(found, size, lsn)
