"""Reading a table's leaves in chunks, while holding each lock only for a moment.

A lock that is taken after a savepoint goes when that savepoint is rolled back, and the snapshot stays.
So each chunk is read under a lock of its own, and a queued ALTER waits for one chunk. The price is that
the table can change between the snapshot and the lock, which every lock therefore checks.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from psycopg import errors, sql
from psycopg.pq import TransactionStatus

from walferry.health.facts import Wait
from walferry.postgres.catalog import SourceTable
from walferry.postgres.conditions import select_matching
from walferry.postgres.connections import Connection
from walferry.postgres.encoding import naming_table
from walferry.postgres.ranges import LINE_OVERHEAD, ChunkLimits
from walferry.postgres.server import flush_at_commit
from walferry.postgres.visibility import XidSnapshot, current_snapshot, lockers_of
from walferry.replication import copy_data
from walferry.replication.copying import TIDS_IN_A_PAGE, copy_lines, select_rows
from walferry.replication.publications import Leaf
from walferry.watchdog import Watchdog

_IN_TRANSACTION = (TransactionStatus.INTRANS, TransactionStatus.INERROR)
_CONDITION_SECONDS = 10  # for one chunk: a user's condition may not hold its lock for long
# An index would give the rows in another order than their tuple ids, by which a chunk is cut.
_IN_PHYSICAL_ORDER = "SET LOCAL enable_indexscan = off; SET LOCAL enable_bitmapscan = off"
_PROBE = """
    {rows} LIMIT 0;
    SELECT relfilenode, pg_relation_filenode(oid), to_regclass({name})::oid,
           pg_relation_size(oid) / current_setting('block_size')::int,
           ARRAY(SELECT attnum FROM pg_attribute WHERE attrelid = {leaf} AND attname = ANY({columns}::name[])
                 ORDER BY array_position({columns}::name[], attname)),
           ARRAY(SELECT attnum FROM pg_attribute WHERE attrelid = {root} AND attname = ANY({columns}::name[])
                 ORDER BY array_position({columns}::name[], attname))
    FROM pg_class WHERE oid = {leaf}
"""


class TableUnavailable(Exception):
    """The table is locked, or is no longer what the snapshot describes. A later snapshot will do."""


@contextmanager
def reading_table() -> Iterator[None]:
    """Turns the errors that DDL causes into TableUnavailable."""
    try:
        yield
    except errors.LockNotAvailable as error:
        raise TableUnavailable("it is locked") from error
    except (
        errors.UndefinedTable,
        errors.UndefinedColumn,
        errors.InvalidSchemaName,
        errors.WrongObjectType,
    ) as error:
        raise TableUnavailable("it was altered") from error


def lock_wait(connection: Connection, source: SourceTable) -> Wait | None:
    """The wait for a lock that shuts readers out of the table or of a partition, if there is such a lock."""
    lockers = lockers_of(connection, [source.table.oid, *(leaf.oid for leaf in source.published.leaves)])
    return Wait("reading", "a lock", str(source.table), lockers) if lockers else None


@dataclass(frozen=True)
class Chunk:
    leaf: int
    filenode: int
    pages: int
    """How many the leaf has now."""
    tids: range
    """What was read. It starts where it was asked to, and ends sooner if a limit was reached."""
    lines: list[memoryview]
    size: int
    seconds: float


class Scanner:
    """On PostgreSQL 13, which cannot scan a range, a leaf is one COPY, and its lock lasts until that ends."""

    def __init__(self, connection: Connection, watchdog: Watchdog) -> None:
        self.connection = connection
        self._watchdog = watchdog
        self._has_ranges = connection.info.server_version >= 140000
        self._unfinished: tuple[Chunk, Iterator[list[memoryview]]] | None = None

    def begin(self, exported: str | None = None, *, patient: bool = False) -> XidSnapshot:
        """A `patient` reader sits out an ordinary ALTER, instead of giving up at once."""
        self.connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        if exported:
            self.connection.execute(sql.SQL("SET TRANSACTION SNAPSHOT {}").format(exported))
        if patient:
            self.connection.execute("SET LOCAL lock_timeout = '10s'")
        return current_snapshot(self.connection)

    def end(self) -> None:
        self._unfinished = None
        copy_data.abandon_command(self.connection)
        if self.connection.info.transaction_status in _IN_TRANSACTION:
            self.connection.execute("ROLLBACK")

    def commit(self) -> None:
        """Ends the snapshot after a whole chunk, and flushes the WAL that reading it has written."""
        flush_at_commit(self.connection)
        self.connection.execute("COMMIT")

    def read(self, source: SourceTable, leaf: Leaf, limits: ChunkLimits, where: str | None = None) -> Chunk:
        """After an error, only `end` may follow."""
        started = time.monotonic()
        with naming_table(source.table.schema, source.table.name):
            if self._unfinished:
                chunk = self._go_on(*self._unfinished, limits)
            elif self._has_ranges:
                chunk = self._read_range(self._lock(source, leaf, limits.tids), source, leaf, limits, where)
            else:
                empty = self._lock(source, leaf, range(0))
                query = select_matching(self.connection, source.published, leaf, None, where)
                chunk = self._go_on(empty, copy_lines(self.connection, query), limits)
        if not self._unfinished:
            self.connection.execute("ROLLBACK TO leaf; RELEASE leaf")
        return replace(chunk, seconds=time.monotonic() - started)

    def _read_range(
        self, empty: Chunk, source: SourceTable, leaf: Leaf, limits: ChunkLimits, where: str | None
    ) -> Chunk:
        if not empty.pages:
            return empty
        self.connection.execute(f"SAVEPOINT copying; {self._settings_for(source, where)}")
        query = select_matching(self.connection, source.published, leaf, limits.tids, where)
        limited = query + sql.SQL(" LIMIT {}").format(limits.rows)
        lines, size, is_over = self._take(copy_lines(self.connection, limited), limits)
        if is_over and len(lines) < limits.rows:
            return replace(empty, lines=lines, size=size)
        copy_data.abandon_command(self.connection)
        self.connection.execute(f"ROLLBACK TO copying; {self._settings_for(source, where)}")
        query = select_matching(
            self.connection, replace(source.published, columns=("ctid",)), leaf, limits.tids, where
        )
        stop = limits.tids.stop
        for (ctid,) in self.connection.execute(query + sql.SQL(" OFFSET {} LIMIT 1").format(len(lines))):
            page, offset = map(int, ctid.strip("()").split(","))
            stop = page * TIDS_IN_A_PAGE + offset
        return replace(empty, tids=range(limits.tids.start, stop), lines=lines, size=size)

    def _go_on(self, empty: Chunk, copy: Iterator[list[memoryview]], limits: ChunkLimits) -> Chunk:
        lines, size, is_over = self._take(copy, limits)
        self._unfinished = None if is_over else (empty, copy)
        return replace(empty, tids=range(empty.pages * TIDS_IN_A_PAGE * is_over), lines=lines, size=size)

    def _take(
        self, copy: Iterator[list[memoryview]], limits: ChunkLimits
    ) -> tuple[list[memoryview], int, bool]:
        """The lines that fit, their size, and whether the COPY has ended."""
        lines: list[memoryview] = []
        size = 0
        for more in copy:
            self._watchdog.check()
            if more:
                self._watchdog.beat("reading a table")
            lines += more
            size += sum(map(len, more)) + LINE_OVERHEAD * len(more)
            if size > limits.size or (len(lines) >= limits.rows and not self._has_ranges):
                return lines, size, False
        return lines, size, True

    def _settings_for(self, source: SourceTable, where: str | None) -> str:
        timeout = f"; SET LOCAL statement_timeout = '{_CONDITION_SECONDS}s'" if where else ""
        return _IN_PHYSICAL_ORDER + timeout if where or source.published.row_filter else ""

    def _lock(self, source: SourceTable, leaf: Leaf, tids: range) -> Chunk:
        """Gives an empty chunk. A query takes the lock, since LOCK TABLE needs a right to every column."""
        published = source.published
        probe = sql.SQL("SAVEPOINT leaf; " + _PROBE).format(
            rows=select_rows(published, leaf),
            name=sql.Identifier(leaf.schema, leaf.name).as_string(self.connection),
            leaf=leaf.oid,
            root=published.oid,
            columns=list(published.columns),
        )
        with reading_table():
            try:
                cursor = self.connection.execute(probe)
            except errors.LockNotAvailable:
                self.end()
                if wait := lock_wait(self.connection, source):
                    self._watchdog.waits.note(wait)
                raise
        cursor.nextset()
        result = cursor.pgresult
        found = [(result.ftype(n), result.ftablecol(n)) for n in range(result.nfields)] if result else []
        cursor.nextset()
        if (row := cursor.fetchone()) is None:
            raise TableUnavailable("it was dropped, and another table has its name")
        filenode, filenode_now, oid_now, pages, leaf_numbers, root_numbers = row
        # Names alone would not do: two columns can swap theirs, and one of them may be hidden.
        expected = list(zip((column.type.oid for column in source.table.columns), leaf_numbers, strict=False))
        planned = [source.definition.attributes[name].number for name in published.columns]
        if oid_now != leaf.oid or found != expected or root_numbers != planned:
            raise TableUnavailable("it was altered")
        if filenode != filenode_now:
            raise TableUnavailable("it was rewritten, and would read as empty")
        return Chunk(leaf.oid, filenode, pages, tids, [], 0, 0)
