"""Reading a table's leaves in chunks, while holding each lock only for a moment.

A lock that is taken after a savepoint goes when that savepoint is rolled back, and the snapshot stays.
So each chunk is read under a lock of its own, and a queued ALTER waits for one chunk. The price is that
the table can change between the snapshot and the lock, which every lock therefore checks.

The lock, that check, the COPY and the rollback are one command, so that a chunk costs one round trip. No row
is taken before the check has passed.

A chunk is a range of tuple ids. Pages do not bound bytes, since any amount of TOASTed data can stand behind
one page. So a chunk is also limited in rows and in bytes, and can end in the middle of a page.

A user's `--where` is parsed under the role's own search path, and its query returns to ours before it prints
a row. Our sessions see only `pg_catalog`, where `email = 'A@x'` would compare a citext as text, and quietly
match other rows than in psql.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import psycopg
from psycopg import errors, sql
from psycopg.adapt import Transformer
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from walferry.errors import SetupError
from walferry.health.facts import Wait
from walferry.postgres.catalog import SourceTable
from walferry.postgres.connections import SEARCH_PATH, Connection
from walferry.postgres.failures import naming_table
from walferry.postgres.server import FLUSH_AT_COMMIT
from walferry.postgres.visibility import XidSnapshot, current_snapshot, lockers_of
from walferry.replication import copy_data
from walferry.replication.copying import CHUNK_BYTES, TIDS_IN_A_PAGE, select_rows
from walferry.replication.publications import Leaf, PlannedTable
from walferry.watchdog import Watchdog

LINE_OVERHEAD = 300
"""The bytes of Python's objects around each row."""

UNKNOWN_END = TIDS_IN_A_PAGE << 32
"""Beyond the last tuple id of any leaf."""

_CHUNK_SECONDS = 0.2  # a migration waits for as long as a chunk's read holds its lock
_FIRST_PAGES, _FIRST_ROWS = 8, 1000
_MOST_PAGES = 1024  # after a stretch of empty pages, the next ones may be full

Ranges = tuple[tuple[int, int], ...]

_IN_TRANSACTION = (TransactionStatus.INTRANS, TransactionStatus.INERROR)
_POLL_SECONDS = 0.2
_UNLOCK = "ROLLBACK TO unlocked"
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

_TO_OWN_PATH = """
    SELECT set_config('search_path', concat_ws(', ', 'pg_catalog', nullif(reset_val, '')), true)
    FROM pg_settings WHERE name = 'search_path'
"""
_BACK_TO_OUR_PATH = f"(SELECT pg_catalog.set_config('search_path', '{SEARCH_PATH}', true)) IS NOT NULL"


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(stop, result[-1][1]))
        elif start < stop:
            result.append((start, stop))
    return tuple(result)


def first_gap(ranges: Iterable[tuple[int, int]], end: int) -> range:
    """The first stretch below `end` that none of the ranges covers. It is empty if there is none."""
    start = 0
    for first, stop in merged(ranges):
        if first > start:
            return range(start, min(first, end))
        start = stop
    return range(start, end)


@dataclass(frozen=True)
class ChunkLimits:
    """The most that one chunk may hold."""

    tids: range
    rows: int
    size: int
    """In bytes. A chunk has at least one row, however large."""


class ChunkSizer:
    """Learns from each chunk how many pages and rows fill the next one."""

    def __init__(self, size: int, most_rows: int | None = None) -> None:
        self.size = size
        """The bytes that a chunk should have. A new value counts from the next `learn`."""
        self._most_rows = most_rows or size
        self._pages, self._rows = _FIRST_PAGES, _FIRST_ROWS

    def limits(self, gap: range) -> ChunkLimits:
        stop = (gap.start // TIDS_IN_A_PAGE + self._pages) * TIDS_IN_A_PAGE
        return ChunkLimits(range(gap.start, min(stop, gap.stop)), min(self._rows, self._most_rows), self.size)

    def learn(self, tids: range, rows: int, size: int, seconds: float) -> None:
        """`size` is the most bytes that these rows took at any time."""
        pages = max(1, len(tids) / TIDS_IN_A_PAGE)
        fitting = min(self._pages * 8, _MOST_PAGES, pages * _CHUNK_SECONDS / max(seconds, 1e-4))
        if rows:
            self._rows = max(1, self.size * rows // max(size, 1))
            fitting = min(fitting, 0.85 * pages * min(self._rows, self._most_rows) / rows)
        self._pages = max(1, int(fitting))

    def shrink(self) -> None:
        self._pages = max(1, self._pages // 4)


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


def roll_back(connection: Connection) -> None:
    """Ends the connection's command and its transaction, if it has them."""
    copy_data.abandon_command(connection)
    if connection.info.transaction_status in _IN_TRANSACTION:
        connection.execute("ROLLBACK")


def scans_ranges(connection: Connection) -> bool:
    """Whether the server can read a range of tuple ids, so that each chunk has a lock of its own."""
    return connection.info.server_version >= 140000


def lock_wait(connection: Connection, source: SourceTable) -> Wait | None:
    """The wait for a lock that shuts readers out of the table or of a partition, if there is such a lock."""
    lockers = lockers_of(connection, [source.table.oid, *(leaf.oid for leaf in source.published.leaves)])
    return Wait("reading", "a lock", str(source.table), lockers) if lockers else None


def estimated_size(connection: Connection, source: SourceTable) -> int:
    """The bytes of the table's pages as of its last VACUUM or ANALYZE. It takes no lock."""
    query = """
        SELECT coalesce(sum(greatest(relpages, 0)), 0) * current_setting('block_size')::int
        FROM pg_class WHERE oid = ANY(%s::oid[])
    """
    [(size,)] = connection.execute(query, [[leaf.oid for leaf in source.published.leaves]])
    return int(size)


@dataclass(frozen=True)
class Chunk:
    """Rows of one leaf, as lines of COPY's text."""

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
    """Reads chunks of tables under one snapshot.

    On PostgreSQL 13, which cannot scan a range, a leaf is one COPY, and its lock lasts until that ends.
    """

    def __init__(self, connection: Connection, watchdog: Watchdog) -> None:
        self.connection = connection
        self._watchdog = watchdog
        self._has_ranges = scans_ranges(connection)
        self._unfinished: tuple[Chunk, Iterator[list[memoryview]]] | None = None
        self._has_savepoint = False

    def begin(self, exported: str | None = None, *, patient: bool = False) -> XidSnapshot:
        """A `patient` reader sits out an ordinary ALTER, instead of giving up at once."""
        statements = ["BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"]
        if exported:
            statements.append(f"SET TRANSACTION SNAPSHOT {sql.quote(exported, self.connection)}")
        if patient:
            statements.append("SET LOCAL lock_timeout = '10s'")
        self._has_savepoint = False
        return current_snapshot(self.connection, after=statements)

    def end(self) -> None:
        self._unfinished = None
        roll_back(self.connection)

    def commit(self) -> None:
        """Ends the snapshot after a whole chunk, and flushes the WAL that reading it has written."""
        self.connection.execute(f"{FLUSH_AT_COMMIT}; COMMIT")

    def read(self, source: SourceTable, leaf: Leaf, limits: ChunkLimits, where: str | None = None) -> Chunk:
        """After an error, only `end` may follow."""
        started = time.monotonic()
        with naming_table(source.table.schema, source.table.name):
            if self._unfinished:
                chunk = self._go_on(*self._unfinished, limits)
            elif self._has_ranges:
                chunk = self._read_range(source, leaf, limits, where)
            else:
                rows = _select_matching(source.published, leaf, None, where)
                empty, copy = self._copy(source, leaf, rows, where)
                chunk = self._go_on(empty, _in_pieces(copy, limits.rows), limits)
        return replace(chunk, seconds=time.monotonic() - started)

    def _read_range(self, source: SourceTable, leaf: Leaf, limits: ChunkLimits, where: str | None) -> Chunk:
        published = source.published
        rows = _select_matching(published, leaf, limits.tids, where) + sql.SQL(" LIMIT {}").format(
            limits.rows
        )
        empty, copy = self._copy(source, leaf, rows, where)
        lines, size, is_over = self._take(copy, limits)
        stop = limits.tids.stop
        if not is_over:
            copy_data.abandon_command(self.connection)
            self.connection.execute(_UNLOCK)
        if not is_over or len(lines) == limits.rows:
            tids = _select_matching(replace(published, columns=("ctid",)), leaf, limits.tids, where)
            next_tid = tids + sql.SQL(" OFFSET {} LIMIT 1").format(len(lines))
            _, copy = self._copy(source, leaf, next_tid, where)
            for line in chain.from_iterable(copy):
                page, offset = map(int, bytes(line).strip(b"()\n").split(b","))
                stop = page * TIDS_IN_A_PAGE + offset
        return replace(empty, tids=range(limits.tids.start, stop), lines=lines, size=size)

    def _go_on(self, empty: Chunk, copy: Iterator[list[memoryview]], limits: ChunkLimits) -> Chunk:
        lines, size, is_over = self._take(copy, limits)
        self._unfinished = None if is_over else (empty, copy)
        stop = empty.pages * TIDS_IN_A_PAGE if is_over else 0
        return replace(empty, tids=range(stop), lines=lines, size=size)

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

    def _settings_for(self, source: SourceTable, where: str | None) -> Iterator[str]:
        if self._has_ranges and (where or source.published.row_filter):
            yield _IN_PHYSICAL_ORDER
        if self._has_ranges and where:
            yield f"SET LOCAL statement_timeout = '{_CONDITION_SECONDS}s'"
        if where:
            yield _TO_OWN_PATH

    def _copy(
        self, source: SourceTable, leaf: Leaf, query: sql.Composed, where: str | None
    ) -> tuple[Chunk, Iterator[list[memoryview]]]:
        """Gives an empty chunk, and the query's lines. The leaf is locked until the server has sent them."""
        published, pgconn = source.published, self.connection.pgconn
        # A query takes the lock, since LOCK TABLE needs a right to every column.
        probe = sql.SQL(_PROBE).format(
            rows=select_rows(published, leaf),
            name=sql.Identifier(leaf.schema, leaf.name).as_string(self.connection),
            leaf=leaf.oid,
            root=published.oid,
            columns=list(published.columns),
        )
        copy = sql.SQL("COPY ({}) TO STDOUT").format(query)
        statements = [probe, *map(sql.SQL, self._settings_for(source, where)), copy, sql.SQL(_UNLOCK)]
        if not self._has_savepoint:
            statements.insert(0, sql.SQL("SAVEPOINT unlocked"))
            self._has_savepoint = True
        copy_data.send_command(pgconn, sql.SQL("; ").join(statements).as_bytes(self.connection))
        empty = self._check_probe(source, leaf)
        self._next_result(ExecStatus.COPY_OUT)
        return empty, iter(partial(copy_data.read_copy_data, pgconn, _POLL_SECONDS, CHUNK_BYTES), None)

    def _next_result(self, status: ExecStatus) -> PGresult:
        """The server holds back its answers until the first rows, which a filter can delay for long."""
        return copy_data.await_result(self.connection.pgconn, status, self._watchdog.check)

    def _check_probe(self, source: SourceTable, leaf: Leaf) -> Chunk:
        with reading_table():
            try:
                columns = self._next_result(ExecStatus.TUPLES_OK)
                facts = self._next_result(ExecStatus.TUPLES_OK)
            except errors.LockNotAvailable:
                self.end()
                if wait := lock_wait(self.connection, source):
                    self._watchdog.waits.note(wait)
                raise
        if not facts.ntuples:
            raise TableUnavailable("it was dropped, and another table has its name")
        loader = Transformer(self.connection)
        loader.set_pgresult(facts)
        filenode, filenode_now, oid_now, pages, leaf_numbers, root_numbers = loader.load_row(0, tuple)
        found = [(columns.ftype(n), columns.ftablecol(n)) for n in range(columns.nfields)]
        # Names alone would not do: two columns can swap theirs, and one of them may be hidden.
        expected = list(zip((column.type.oid for column in source.table.columns), leaf_numbers, strict=False))
        planned = [source.definition.attributes[name].number for name in source.published.columns]
        if oid_now != leaf.oid or found != expected or root_numbers != planned:
            raise TableUnavailable("it was altered")
        if filenode != filenode_now:
            raise TableUnavailable("it was rewritten, and would read as empty")
        return Chunk(leaf.oid, filenode, pages, range(0), [], 0, 0)


def _in_pieces(copy: Iterator[list[memoryview]], rows: int) -> Iterator[list[memoryview]]:
    """One read can bring thousands of short lines, which would exceed a chunk's limit on rows."""
    for lines in copy:
        for start in range(0, max(len(lines), 1), rows):
            yield lines[start : start + rows]


class ConditionFailed(Exception):
    """The server raised an error while it applied a `--where`. Its own message could quote a value."""

    def __init__(self, error: psycopg.Error) -> None:
        super().__init__(f"--where failed with {type(error).__name__} (SQLSTATE {error.sqlstate})")


def _select_matching(table: PlannedTable, leaf: Leaf, tids: range | None, where: str | None) -> sql.Composed:
    """The query for the rows that meet a checked condition. It must come right after `_TO_OWN_PATH`."""
    return select_rows(table, leaf, tids, f"{_BACK_TO_OUR_PATH} AND ({where}\n)" if where else None)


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
        fault = "it holds a NUL character" if "\0" in where else _parser_complaint(connection, bare)
        fault = fault or _parser_complaint(connection, select_rows(published, leaf, where=where))
        if fault:
            raise SetupError(
                f"--where does not fit {source.table}: {fault}",
                fix='give one boolean expression over the table\'s columns, such as "id > 100"',
            )


def _parser_complaint(connection: Connection, query: sql.Composed) -> str | None:
    """What the server's parser has against it."""
    with connection.transaction(force_rollback=True):
        connection.execute(_TO_OWN_PATH)
        result = connection.pgconn.prepare(b"", query.as_bytes(connection))
        if result.status == ExecStatus.COMMAND_OK:
            return "it has a parameter" if connection.pgconn.describe_prepared(b"").nparams else None
    error = errors.error_from_result(result)
    if isinstance(error, errors.LockNotAvailable):
        raise SetupError("--where could not be checked, as a table is locked", fix="try again later")
    if connection.closed:
        raise error
    return error.diag.message_primary or str(error)
