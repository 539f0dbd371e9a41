"""PostgreSQL as a target: its session, and writing rows through COPY."""

import hashlib
import io
import os
import re
import socket
import ssl
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.copy import Copy, FileWriter

from walferry.consumer import (
    ColumnSchema,
    OutageError,
    SetupError,
    SourceDatabase,
    TableSchema,
    WalferryError,
)
from walferry.mirror.databases import postgres_tables, postgres_types
from walferry.mirror.databases.database import Field, TargetDatabase, UnfitKeyError, UnfitValueError
from walferry.mirror.model.folding import Row, Writes, key_positions
from walferry.mirror.model.shapes import Name, TargetColumn, TargetMigration, TargetTable, quoted

_CONNECTION = {
    "fallback_application_name": "walferry-mirror",
    "connect_timeout": "10",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}
_SESSION = {
    # Values are read and compared as text, whatever the database's own settings are.
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "extra_float_digits": "3",
    "lc_monetary": "C",
    "array_nulls": "on",
    "xmloption": "content",
    "standard_conforming_strings": "on",
    "row_security": "off",
    "default_transaction_isolation": "read committed",
    # A source transaction may be of any size.
    "statement_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0",
    "transaction_timeout": "0",
    # New readers queue behind a migration that waits for a lock, so it gives up and tries again.
    "lock_timeout": "3s",
    # The server frees the lock of a mirror whose machine has vanished.
    "tcp_keepalives_idle": "15",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
    "jit": "off",
    # A staging table has no statistics. Looking each key up in the index is never much slower than
    # the best plan, while reading a whole table for each batch is.
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    # Each key is looked up once, and finds one row. A bitmap or a cache for that would double the cost.
    "enable_bitmapscan": "off",
    "enable_memoize": "off",
}
_MOST_STAGING_BYTES = 512 << 10
_LONGEST_KEY_BYTES = 2500  # an entry of a B-tree index may have about 2,700
_SHORT_TYPES = ("bool", "int2", "int4", "int8", "oid", "uuid", "date", "timestamp", "timestamptz")
# All sessions share the server's table of locks, which is at least as large as this product.
_IS_SHORT_OF_LOCKS = """
    SELECT count(*) > 0.75 * current_setting('max_locks_per_transaction')::int
                           * current_setting('max_connections')::int
    FROM pg_locks WHERE pid = pg_backend_pid()"""

# A refused connection has no SQLSTATE, only these words.
_REFUSED = re.compile(
    r"no password supplied|authentication failed|pg_hba.conf|does not exist|not permitted to log in|"
    r"permission denied|certificate\b|does not support SSL|invalid \w+ value"
)
# Lost connections, deadlocks, a full disk, lock timeouts, shutdowns, and a standby after a failover.
_OUTAGES = ("08", "40", "53", "55P03", "57", "58", "25006")
_NOT_A_ROWS_FAULT = (*_OUTAGES, "42", "3F")
_UNFIT = (psycopg.DataError, psycopg.errors.CheckViolation, psycopg.errors.SyntaxError)


class _FormattedRows(list[Row]):
    """Rows, together with their text for COPY."""

    text: bytes


class PostgresDatabase(TargetDatabase):
    """One connection to a PostgreSQL target. It holds the advisory lock and the staging tables."""

    error = psycopg.Error
    unknown_column = psycopg.errors.UndefinedColumn
    row_id = "ctid"
    text_type = "text"
    reads_text = True
    is_present = postgres_tables.IS_PRESENT
    batch_size = 50_000

    def __init__(self, url: str) -> None:
        self._url, self._parameters = url, connection_parameters(url)
        self._connection: psycopg.Connection[tuple[Any, ...]] | None = None
        self._had_conflicts: set[int] = set()
        self._enums = postgres_types.Enums(self, self._open)

    def connect(self) -> None:
        self._connection = self._open()
        self._enums = postgres_types.Enums(self, self._open)
        self._refuse_transaction_pooling(self._connection)
        self.execute(
            "SELECT set_config(name, value, false) FROM unnest($1::text[], $2::text[]) AS s (name, value)"
            " WHERE current_setting(name, true) IS NOT NULL",
            [list(_SESSION), list(_SESSION.values())],
        )

    def _open(self) -> psycopg.Connection[tuple[Any, ...]]:
        return psycopg.connect(
            autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **self._parameters
        )

    def _refuse_transaction_pooling(self, connection: psycopg.Connection[tuple[Any, ...]]) -> None:
        """Such a pooler would hand the mirror's lock and settings on to its other clients."""
        question = "SELECT pg_backend_pid()"
        ours = self.execute(question)
        if ours == [(connection.info.backend_pid,)]:  # a pooler makes up the number that it gives its client
            return
        with self._open() as other, other.transaction():
            is_shared = other.execute(question).fetchall() == ours or self.execute(question) != ours
        if is_shared:
            raise SetupError(
                "--to names a pooler that gives each transaction another session",
                why="The mirror keeps a lock, settings and temporary tables in its session.",
                fix="connect to the server itself, or to a pool with pool_mode=session",
            )

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def interrupt(self) -> None:
        """Cancels the statement so that it frees its locks, then shuts the socket in case that failed."""
        assert self._connection
        with suppress(psycopg.OperationalError, OSError):
            self._connection.cancel_safe(timeout=1)
        with (
            suppress(psycopg.OperationalError, OSError),
            socket.socket(fileno=os.dup(self._connection.fileno())) as handle,
        ):
            handle.shutdown(socket.SHUT_RDWR)

    def try_lock(self, pipeline: str) -> bool:
        key = _lock_key(f"walferry mirror {pipeline}")
        return bool(self.execute("SELECT pg_try_advisory_lock($1::bigint)", [key])[0][0])

    def lock_creation(self) -> None:
        self.execute("SELECT pg_advisory_xact_lock($1::bigint)", [_lock_key("walferry mirrors")])

    def another(self) -> "PostgresDatabase":
        return PostgresDatabase(self._url)

    def begin_reading(self, tables: Sequence[Name]) -> None:
        self.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        for table in tables:  # before the snapshot is taken, in which a rewritten table would look empty
            self.execute(f"LOCK {quoted(*table)} IN ACCESS SHARE MODE")

    def hash_joins(self) -> AbstractContextManager[None]:
        return self._planning("enable_hashjoin", "on", otherwise="off")

    def index_scans(self) -> AbstractContextManager[None]:
        return self._planning("enable_seqscan", "off", otherwise="on")

    @contextmanager
    def _planning(self, setting: str, value: str, *, otherwise: str) -> Iterator[None]:
        self.execute(f"SET LOCAL {setting} = {value}")
        yield
        self.execute(f"SET LOCAL {setting} = {otherwise}")

    def is_source(self, source: SourceDatabase) -> bool:
        """Checks the slot too, since a server that was made from a backup has the source's system id."""
        has_slot = """SELECT FROM pg_replication_slots
            WHERE slot_name = $1 AND datoid = $2 AND database = current_database()"""
        if not self.modify(has_slot, [source.slot, source.database_oid]):
            return False
        [(system_id,)] = self.execute("SELECT system_identifier FROM pg_control_system()")
        return bool((system_id - source.system_id) % 2**64 == 0)

    def execute(self, statement: str, parameters: Sequence[object] | None = None) -> list[tuple[Any, ...]]:
        cursor = self._cursor().execute(statement.encode(), parameters)
        return cursor.fetchall() if cursor.description else []

    def modify(self, statement: str, parameters: Sequence[object] | None = None) -> int:
        return self._cursor().execute(statement.encode(), parameters).rowcount

    def is_short_of_locks(self) -> bool:
        return bool(self.execute(_IS_SHORT_OF_LOCKS)[0][0])

    def explain(self, error: Exception) -> WalferryError:
        assert isinstance(error, psycopg.Error)
        code, said = error.sqlstate or "", f"the target says: {_message(error)}"
        if not code and _REFUSED.search(said):
            return SetupError(said, fix="correct the URL after --to, PGPASSWORD, or the target's pg_hba.conf")
        if code.startswith(_OUTAGES) or (not code and isinstance(error, psycopg.OperationalError)):
            return OutageError(said, reason="target")
        if code == "42501":
            fix = "the role must own the mirrored tables, and needs: GRANT CREATE, TEMPORARY ON DATABASE ..."
            return SetupError(said, fix=f"{fix}; and GRANT CREATE ON SCHEMA ... for each that exists already")
        if code in ("2BP01", "0A000") and error.diag.message_detail:
            return SetupError(
                said,
                why="; ".join(error.diag.message_detail.splitlines()),
                fix="drop that object in the target, let the mirror pass the migration, and create it again",
            )
        return SetupError(
            said, fix="undo what was changed or added in the target, and start the mirror again"
        )

    def rejection(self, error: Exception) -> str | None:
        if (
            isinstance(error, psycopg.Error)
            and error.sqlstate
            and not error.sqlstate.startswith(_NOT_A_ROWS_FAULT)
        ):
            return _message(error)
        return None

    def rejecting_table(self, error: Exception) -> Name | None:
        assert isinstance(error, psycopg.Error)
        schema, name = error.diag.schema_name, error.diag.table_name
        return (schema, name) if schema and name else None

    def image(self, values: Sequence[str]) -> str:
        return f"""(ROW({", ".join(values)})::text COLLATE "C")"""

    def digest(self, text: str) -> str:
        return f"hashtextextended({text}, 0)"

    def timestamp(self, microseconds: str) -> str:
        return f"(timestamptz 'epoch' + {microseconds} * interval '1 microsecond')"

    def temporary_name(self, name: str) -> str:
        return f"pg_temp.{name}"

    def lossless_type(self, table: TargetTable, column: TargetColumn, wanted: str) -> str | None:
        name = quoted(column.name)
        back = f"concat({name})::{wanted}::{column.type}"
        altered = f"""SELECT FROM {quoted(*table.location)}
            WHERE CASE WHEN num_nulls({name}) = 0 THEN concat({back}) <> concat({name}) END LIMIT 1"""
        self.execute("SAVEPOINT trial")
        try:
            is_lossless = not self.modify(altered)
        except (psycopg.errors.CannotCoerce, *_UNFIT):
            is_lossless = False
        self.execute("ROLLBACK TO trial; RELEASE trial")
        return wanted if is_lossless else None

    def type_of(self, column: ColumnSchema, *, is_key: bool) -> tuple[str, bool]:
        return postgres_types.type_of(self, column.type)

    def align_types(self, tables: Sequence[tuple[TargetTable, TableSchema]]) -> None:
        self._enums.align(tables)

    def exists(self, schema: str, name: str) -> bool:
        return self.execute("SELECT to_regclass($1)", [quoted(schema, name)]) != [(None,)]

    def create_schema(self, schema: str) -> None:
        # IF NOT EXISTS would need the right to create it even where it exists.
        exists = "SELECT FROM pg_namespace WHERE nspname = $1"
        if self.modify(exists, [schema]):
            return
        self.lock_creation()
        if not self.modify(exists, [schema]):
            self.execute(f"CREATE SCHEMA {quoted(schema)}")

    def create(self, table: TargetTable) -> None:
        postgres_tables.create(self, table)

    def migrate(self, migration: TargetMigration) -> None:
        postgres_tables.migrate(self, migration)

    def is_ours(self, table: TargetTable) -> bool:
        return postgres_tables.is_ours(self, table)

    def column_names(self, table: TargetTable) -> list[str]:
        names = "SELECT attname FROM pg_attribute WHERE attrelid = to_regclass($1) AND NOT attisdropped"
        return [name for (name,) in self.execute(f"{names} AND attnum > 0", [quoted(*table.location)])]

    def check(self, table: TargetTable, writes: Writes, doubtful: Collection[int]) -> None:
        super().check(table, writes, doubtful)
        if table.has_primary_key and _longest_key(writes) > _LONGEST_KEY_BYTES:
            raise UnfitKeyError
        for at, (target, column) in enumerate(zip(table.columns, writes.table.columns, strict=True)):
            kind = column.type.element or column.type
            is_text = target.type in ("text", "text[]")
            # A record does not say which labels or attributes its type had when the row was written.
            fits = is_text or kind.kind not in ("enum", "composite")
            if kind.kind == "enum" and not is_text:
                if column.number in doubtful:  # what an earlier type held must not become a label
                    self._enums.admit(target.type.removesuffix("[]"), kind, kind.labels)
                else:
                    fits = self._enums.admit(target.type, kind, writes.values(at))
            if not fits or column.number in doubtful:
                self._try_values(target, column, writes.values(at))

    def _try_values(self, target: TargetColumn, column: ColumnSchema, values: Sequence[object]) -> None:
        self.execute("SAVEPOINT trial")
        try:
            self.stage("trial", [(target, column)], [(value,) for value in values])
        except _UNFIT:
            self.execute("ROLLBACK TO trial; RELEASE trial")
            raise UnfitValueError(target, self.text_type, calls_for_reload=True) from None
        self.execute("RELEASE trial")

    def candidates(self, table: TargetTable, staged: str) -> str:
        return postgres_tables.indexed_candidates(self, table, staged)

    def equals_or_both_null(self, held: str, staged: str) -> str:
        same_hash = f"{postgres_tables.key_hash(held)} = {postgres_tables.key_hash(staged)}"
        return f"{same_hash} AND {super().equals_or_both_null(held, staged)}"

    def stage(self, role: str, fields: Sequence[Field], rows: Sequence[Row]) -> str:
        columns = ", ".join(f"c{at} {target.type}" for at, (target, _) in enumerate(fields))
        name = f"pg_temp.walferry_{role}_{hashlib.sha256(columns.encode()).hexdigest()[:16]}"
        [(size,)] = self.execute("SELECT pg_table_size(to_regclass($1))", [name])
        if size is None:
            self.execute(f"CREATE TEMPORARY TABLE {name} ({columns})")
        else:
            # Nothing vacuums a temporary table, and a TRUNCATE for each small batch would bloat the catalog.
            self.execute(f"TRUNCATE {name}" if size > _MOST_STAGING_BYTES else f"DELETE FROM {name}")
        self._copy(name, [column for _, column in fields], rows)
        return name

    def append(self, table: TargetTable, writes: Writes, staged: str | None) -> bool:
        """Puts rows straight into the table.

        That fails if a key exists already, as in a backfill, and is then not tried again for that table.
        """
        if table.id in self._had_conflicts or not table.has_primary_key:
            return False
        self.execute("SAVEPOINT append")
        try:
            if staged:
                self.insert(table, staged)
            else:
                self._copy(self.name_with_columns(table), writes.table.columns, writes.rows)
        except psycopg.errors.UniqueViolation:
            self.execute("ROLLBACK TO append")
            self._had_conflicts.add(table.id)
        self.execute("RELEASE append")
        return table.id not in self._had_conflicts

    def upsert(self, table: TargetTable, rows: str, count: int) -> None:
        name = quoted(table.schema, table.name)
        others = """SELECT FROM pg_index
            WHERE indrelid = $1::regclass AND (indisunique OR indisexclusion) AND NOT indisprimary"""
        if self.modify(others, [name]):
            self.replace(table, rows)
            return
        # ON CONFLICT would lock each row before updating it, which costs a third more.
        values = ", ".join(f"{quoted(column.name)} = s.c{at}" for at, column in enumerate(table.columns))
        same = self.has_staged_key(table)
        if self.modify(f"UPDATE {name} t SET {values} FROM {rows} s WHERE {same}") < count:
            self.insert(table, rows, f"WHERE NOT EXISTS (SELECT FROM {name} t WHERE {same})")

    def prepared(self, columns: Sequence[ColumnSchema], rows: list[Row]) -> list[Row]:
        formatted = _FormattedRows(rows)
        formatted.text = self._format(columns, rows)
        return formatted

    def _copy(self, into: str, columns: Sequence[ColumnSchema], rows: Sequence[Row]) -> None:
        text = rows.text if isinstance(rows, _FormattedRows) else self._format(columns, rows)
        with self._cursor().copy(f"COPY {into} FROM STDIN".encode()) as copy:
            copy.write(text)

    def _format(self, columns: Sequence[ColumnSchema], rows: Sequence[Row]) -> bytes:
        """COPY's text. The connection only lends its encoding, so another thread may be using it."""
        arrays = [(at, column.text) for at, column in enumerate(columns) if column.type.element]
        out = io.BytesIO()
        with Copy(self._cursor(), writer=FileWriter(out)) as copy:
            write_row = copy.write_row
            for row in rows:
                if arrays:
                    values = list(row)
                    for at, text in arrays:
                        values[at] = None if row[at] is None else text(row[at])
                    write_row(values)
                else:
                    write_row(row)
        return out.getvalue()

    def _cursor(self) -> psycopg.Cursor[tuple[Any, ...]]:
        assert self._connection
        return self._connection.cursor()


def connection_parameters(url: str) -> dict[str, Any]:
    try:
        given = conninfo_to_dict(url)
    except psycopg.ProgrammingError:  # libpq's own message quotes the text, password and all
        given = None
    # A bare @ or / in a password leaves a piece of it in another part, which errors would then quote.
    host, port, database = (str((given or {}).get(name, "")) for name in ("host", "port", "dbname"))
    if given is None or "@" in database or ("@" in host[1:] and host[0] != "/") or re.search(r"[^\d,]", port):
        raise SetupError(
            "--to is no libpq URL",
            fix="write postgresql://user@host:5432/database, and put the password in PGPASSWORD",
        )
    several = {"target_session_attrs": "read-write"} if "," in host else {}
    parameters = {**_CONNECTION, **several, **given, "client_encoding": "UTF8"}
    # The OpenSSL in psycopg's wheel does not know where this system keeps its authorities, but Python's does.
    authorities = given.get("sslrootcert") or os.environ.get("PGSSLROOTCERT")
    mode = given.get("sslmode") or os.environ.get("PGSSLMODE") or "verify-full"
    system_file = ssl.get_default_verify_paths().cafile
    if (authorities, mode) == ("system", "verify-full") and system_file:
        parameters.update(sslrootcert=system_file, sslmode=mode)
    return parameters


def _lock_key(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], signed=True)


def _longest_key(writes: Writes) -> int:
    """An upper bound of the bytes in a key, leaving out the columns whose values are all short."""
    longest = 0
    for at in key_positions(writes.table):
        if writes.table.columns[at].type.name not in _SHORT_TYPES:
            longest += max((len(str(value).encode()) for value in writes.values(at)), default=0)
    return longest


def _message(error: psycopg.Error) -> str:
    message = error.diag.message_primary or " ".join(str(error).split())
    if isinstance(error, psycopg.DataError):  # it quotes the value that caused it
        return re.sub(r'".*"', '"..."', message, flags=re.DOTALL)
    return message
