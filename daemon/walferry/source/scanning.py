"""Reading a table's leaves within one snapshot, while holding each lock only for a moment.

A lock that is taken after a savepoint goes when that savepoint is rolled back, and the snapshot stays.
So each range of pages is read under a lock of its own, and a queued ALTER waits for one range. The
price is that the table can change between ranges, which every lock checks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psycopg
from psycopg import errors, sql
from psycopg.pq import ExecStatus

from walferry.errors import SetupError
from walferry.replication.copying import copy_lines, select_rows
from walferry.replication.publications import Leaf
from walferry.source.catalog import SourceTable
from walferry.source.connections import Connection


class TableUnavailable(Exception):
    """The table is locked, or is no longer what the snapshot describes. A later snapshot will do."""


@dataclass(frozen=True)
class LeafFile:
    filenode: int
    pages: int


class Scanner:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.has_page_ranges = connection.info.server_version >= 140000

    def begin(self, exported: str | None = None) -> None:
        """Without `exported`, the next query takes the snapshot."""
        self.connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        if exported:
            self.connection.execute(sql.SQL("SET TRANSACTION SNAPSHOT {}").format(exported))

    def end(self) -> None:
        self.connection.execute("ROLLBACK")

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        self.begin()
        try:
            yield
        finally:
            if self.connection.info.transaction_status in _IN_TRANSACTION:
                self.end()

    @contextmanager
    def locked(self, source: SourceTable, leaf: Leaf) -> Iterator[LeafFile]:
        self.connection.execute("SAVEPOINT leaf")
        try:
            yield self._lock(source, leaf)
        finally:
            if self.connection.info.transaction_status in _IN_TRANSACTION:
                self.connection.execute("ROLLBACK TO leaf; RELEASE leaf")

    def lines(
        self, source: SourceTable, leaf: Leaf, pages: range | None, where: str | None = None
    ) -> Iterator[list[memoryview]]:
        if where and pages:  # a user's condition may not keep the stream waiting
            self.connection.execute("SET LOCAL statement_timeout = '10s'")
        return copy_lines(self.connection, select_rows(source.published, leaf, pages, where))

    def _lock(self, source: SourceTable, leaf: Leaf) -> LeafFile:
        # A query takes the lock, since LOCK TABLE needs more than a grant on some columns.
        probe = sql.SQL(
            "{} LIMIT 0; SELECT relfilenode, pg_relation_filenode(oid), to_regclass({})::oid,"
            " pg_relation_size(oid) / current_setting('block_size')::int FROM pg_class WHERE oid = {}"
        ).format(
            select_rows(source.published, leaf),
            sql.Identifier(leaf.schema, leaf.name).as_string(self.connection),
            leaf.oid,
        )
        try:
            cursor = self.connection.execute(probe)
        except errors.LockNotAvailable as error:
            raise TableUnavailable("it is locked") from error
        except (errors.UndefinedTable, errors.UndefinedColumn, errors.InvalidSchemaName) as error:
            raise TableUnavailable("it was altered") from error
        types = [column.type_code for column in cursor.description or ()]
        cursor.nextset()
        [(filenode, filenode_now, oid_now, pages)] = cursor
        if oid_now != leaf.oid or types != [column.type.oid for column in source.table.columns]:
            raise TableUnavailable("it was altered")
        if filenode != filenode_now:
            raise TableUnavailable("it was rewritten, and would read as empty")
        return LeafFile(filenode, pages)


_IN_TRANSACTION = (psycopg.pq.TransactionStatus.INTRANS, psycopg.pq.TransactionStatus.INERROR)


class RangeSizer:
    """Chooses ranges of pages that take about `seconds` each, whatever the rows' size."""

    def __init__(self, seconds: float = 0.15) -> None:
        self._seconds = seconds
        self._pages = 4.0

    def after(self, start: int, end: int) -> range:
        return range(start, min(end, start + int(self._pages)))

    def took(self, pages: range, seconds: float) -> None:
        fitting = len(pages) * self._seconds / max(seconds, 1e-4)
        self._pages = max(1, min(fitting, self._pages * 4, 8192))


def check_condition(connection: Connection, source: SourceTable, where: str) -> None:
    """Refuses anything but one boolean expression. The server only parses it.

    Text that parses bare has balanced brackets and quotes. If it also parses in brackets, then it has
    no clause or statement of its own.
    """
    published = source.published
    for leaf in published.leaves[:1]:
        bare = sql.SQL("SELECT FROM {} AS {} WHERE {}\n").format(
            sql.Identifier(leaf.schema, leaf.name), sql.Identifier(published.name), sql.SQL(where)
        )
        for query in (bare, select_rows(published, leaf, where=where)):
            result = connection.pgconn.prepare(b"", query.as_bytes(connection))
            if "\0" in where or result.status != ExecStatus.COMMAND_OK:
                message = result.error_field(psycopg.pq.DiagnosticField.MESSAGE_PRIMARY) or b"bad text"
                raise SetupError(
                    f"--where does not fit {source.table}: {message.decode()}",
                    fix='give one boolean expression over the table\'s columns, such as "id > 100"',
                )
