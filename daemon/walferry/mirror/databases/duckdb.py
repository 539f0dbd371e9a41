"""A DuckDB file as a target.

While one process has the file open for writing, no other can read it. So the mirror attaches the file only
for each transaction, and leaves it free for a moment before the next. While it is far behind, it does the
latter only now and then.
"""

import fcntl
import re
import secrets
import string
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import duckdb

from walferry.consumer import ColumnSchema, OutageError, SetupError, SourceDatabase, WalferryError
from walferry.mirror.databases import duckdb_types
from walferry.mirror.databases.database import Field, StagedRows, TargetDatabase, UnfitValueError
from walferry.mirror.model.folding import VALUE_BYTES, Row, Writes
from walferry.mirror.model.shapes import Name, TargetColumn, TargetMigration, TargetTable, quoted

_MARK = "Mirrored by walferry."
_NO_COLUMNS = "walferry_no_columns"  # DuckDB allows no table without a column
_STORAGE_VERSION = "v1.2.0"  # so that the readers of a new file need not run the mirror's own DuckDB
_FREE_SECONDS, _LONGEST_HOLD_SECONDS = 0.5, 10
# By default DuckDB takes memory for each core, holds half a million new rows, and keeps what it has freed.
_SESSION = """
    SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET threads = 2;
    SET write_buffer_row_group_count = 1;
    SET allocator_flush_threshold = '4MB'; SET allocator_bulk_deallocation_flush_threshold = '4MB'"""
_ROW_GROUP_SIZE = 32_768
_KEPT_MEMORY = "24MB"
_PATIENCE_SECONDS, _RETRY_SECONDS = 3, 0.02
_READING_PATIENCE_SECONDS = 120  # for a running mirror's transaction to end
_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
# In an index's SQL: a string, which stays as it is, or a quoted or bare name that is not a function's.
_NAME = re.compile(r"""'[^']*'|"((?:[^"]|"")*)"|(\w+)(?![\w(])""")
_INDEXED = re.compile(r'(?:"[^"]*"|[^"(])*(\(.*\))', re.DOTALL)


class _EncodedRows(list[Row]):
    """Rows, together with the JSON arrays of their first columns."""

    arrays: list[str]


class DuckDatabase(TargetDatabase):
    """An in-memory DuckDB session, to which the file is attached as `target` during each transaction."""

    error = duckdb.Error
    unknown_column = duckdb.BinderException
    row_id = "rowid"
    text_type = duckdb_types.TEXT
    reads_text = False
    batch_size = 200_000
    value_bytes = 2 * VALUE_BYTES  # DuckDB parses each value in this process too

    def __init__(self, path: Path, turn: "threading.Lock | None" = None) -> None:
        # The system's lock on the file keeps only processes apart, so two sessions in one take turns.
        self._turn = turn or threading.Lock()
        self._scratch_suffix = f".{secrets.token_hex(4)}.tmp" if turn else ".tmp"
        self._attached = ExitStack()
        self._seen_files: list[int] = []
        self._path = path.expanduser().resolve()
        self._open = ExitStack()
        self._connection: duckdb.DuckDBPyConnection | None = None
        self._free_until = 0.0
        self._held_since = time.monotonic()
        self._is_writing = False

    def connect(self) -> None:
        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "temp_directory": f"{self._path}{self._scratch_suffix}",
        }
        self._connection = self._open.enter_context(closing(duckdb.connect(config=config)))
        self.execute(_SESSION)

    def close(self) -> None:
        self._open.close()
        self._attached.close()

    def another(self) -> "DuckDatabase":
        return DuckDatabase(self._path, self._turn)

    def may_have_changed(self) -> bool:
        files = [self._path, Path(f"{self._path}.wal")]
        seen, self._seen_files = (
            self._seen_files,
            [each.stat().st_mtime_ns for each in files if each.exists()],
        )
        return seen != self._seen_files

    def interrupt(self) -> None:
        assert self._connection
        self._connection.interrupt()

    def try_lock(self, pipeline: str) -> bool:
        with ExitStack() as stack:
            try:
                lock = stack.enter_context(Path(f"{self._path}.{pipeline}.lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError as error:
                raise SetupError(
                    f"no file can be written in {self._path.parent}: {error.strerror}",
                    fix="give --to a path in a folder that exists, and that this user may write to",
                ) from None
            self._open.push(stack.pop_all())
        return True

    def is_source(self, source: SourceDatabase) -> bool:
        return False

    def execute(self, statement: str, parameters: Sequence[object] | None = None) -> list[tuple[Any, ...]]:
        assert self._connection
        return self._connection.execute(statement, parameters).fetchall()

    def modify(self, statement: str, parameters: Sequence[object] | None = None) -> int:
        return int(self.execute(statement, parameters)[0][0])

    def begin(self) -> None:
        if self._free_until:
            time.sleep(max(0, self._free_until - time.monotonic()))
            self._free_until, self._held_since = 0.0, time.monotonic()
        options = f"TYPE duckdb, ROW_GROUP_SIZE {_ROW_GROUP_SIZE}"
        if not self._path.exists():
            options += f", STORAGE_VERSION '{_STORAGE_VERSION}'"
        self._attach(options, _PATIENCE_SECONDS)
        self._is_writing = True

    def begin_reading(self, tables: Sequence[Name]) -> None:
        if not self._path.exists():
            raise SetupError(
                f"there is no file {self._path}", fix="give --to the file that the mirror writes"
            )
        self._attach("TYPE duckdb, READ_ONLY", _READING_PATIENCE_SECONDS)

    def _attach(self, options: str, patience: float) -> None:
        self._attached.enter_context(self._turn)
        deadline = time.monotonic() + patience
        path = str(self._path).replace("'", "''")
        while True:
            try:
                self.execute(f"ATTACH '{path}' AS target ({options})")
                break
            except duckdb.IOException as error:
                if not _is_locked(error) or time.monotonic() > deadline:
                    raise
                time.sleep(_RETRY_SECONDS)
        super().begin()

    def commit(self) -> None:
        super().commit()
        self._detach()
        self._free_until = time.monotonic() + _FREE_SECONDS

    def hurry(self) -> None:
        if time.monotonic() - self._held_since < _LONGEST_HOLD_SECONDS:
            self._free_until = 0.0

    def rollback(self) -> None:
        super().rollback()
        self._detach()

    def _detach(self) -> None:
        self.execute("DETACH target")
        self._is_writing = False
        self._attached.close()

    def explain(self, error: Exception) -> WalferryError:
        said = f"DuckDB says: {self.rejection(error) or str(error).splitlines()[0]}"
        if _is_locked(error):
            return OutageError(said, fix="close that program's connection to the file", reason="target")
        if isinstance(error, duckdb.IOException):
            return SetupError(said, fix="give --to the path of a writable DuckDB file, on a disk with room")
        return SetupError(
            said, fix="undo what was changed or added in the target, and start the mirror again"
        )

    def rejection(self, error: Exception) -> str | None:
        if isinstance(error, duckdb.IntegrityError | duckdb.DataError):
            # DuckDB quotes the values.
            return re.sub(r"""["'].*["']""", '"..."', str(error), flags=re.DOTALL).splitlines()[0]
        return None

    def normalise(self, name: str) -> str:
        return name.translate(_ASCII_LOWER)

    def sql_name(self, schema: str, name: str) -> str:
        return quoted("target", schema, name)

    def temporary_name(self, name: str) -> str:
        return f"temp.main.{name}"

    def image(self, values: Sequence[str]) -> str:
        texts = ", ".join(["''", *(f"{value}::VARCHAR" for value in values)])
        return f"to_json([{texts}])::VARCHAR"

    def digest(self, text: str) -> str:
        return f"hash({text})"

    def timestamp(self, microseconds: str) -> str:
        return f"make_timestamptz({microseconds}::BIGINT)"

    def lossless_type(self, table: TargetTable, column: TargetColumn, wanted: str) -> str | None:
        if (
            wanted == duckdb_types.WHOLE_DECIMAL
            and column.type.startswith("DECIMAL")
            and column.type[-1] == ")"
        ):
            wanted = duckdb_types.decimal_for([], column.type)
        name = quoted(column.name)
        converted = duckdb_types.cast(duckdb_types.as_text(name, column.type), wanted)
        back = f"TRY_CAST({converted} AS {column.type})"
        altered = (
            f"FROM {self.sql_name(*table.location)} WHERE {back}::VARCHAR IS DISTINCT FROM {name}::VARCHAR"
        )
        return None if self.execute(f"SELECT 1 {altered} LIMIT 1") else wanted

    def type_of(self, column: ColumnSchema, *, is_key: bool) -> tuple[str, bool]:
        # In a key it stays text, as 1.0 and 1.00 are two keys to the topic.
        if duckdb_types.has_free_scale(column.type) and not is_key:
            return duckdb_types.WHOLE_DECIMAL, False
        return duckdb_types.type_of(column.type)

    def exists(self, schema: str, name: str) -> bool:
        return bool(self._look_up("1", "duckdb_tables()", schema, name)) or bool(
            self._look_up("1", "(SELECT *, view_name AS table_name FROM duckdb_views())", schema, name)
        )

    def create_schema(self, schema: str) -> None:
        self.execute(f"CREATE SCHEMA IF NOT EXISTS {quoted('target', schema)}")

    def create(self, table: TargetTable) -> None:
        parts = [f"{quoted(column.name)} {column.type}" for column in table.columns]
        can_index = all(duckdb_types.can_index(column.type) for column in table.key_columns)
        if table.key and table.has_primary_key and can_index and not table.is_history:
            parts.append(f"PRIMARY KEY ({', '.join(quoted(column.name) for column in table.key_columns)})")
        if not parts:
            parts.append(f"{_NO_COLUMNS} BOOLEAN")
        name = self.sql_name(table.schema, table.name)
        self.execute(f"CREATE TABLE {name} ({', '.join(parts)})")
        self.execute(f"COMMENT ON TABLE {name} IS '{_MARK}'")

    def is_ours(self, table: TargetTable) -> bool:
        comments = self._look_up("comment", "duckdb_tables()", table.schema, table.name)
        return any(_MARK in (comment or "") for (comment,) in comments)

    def column_names(self, table: TargetTable) -> list[str]:
        return [name for name, *_ in self.execute(f"DESCRIBE {self.sql_name(*table.location)}")]

    def migrate(self, migration: TargetMigration) -> None:
        """Recreates the table, unless the migration only adds columns.

        DuckDB cannot alter a key, and allows few changes to a table that has an index.
        """
        before, after = migration.before, migration.after
        old_name, name = self.sql_name(before.schema, before.name), self.sql_name(after.schema, after.name)
        if before.columns and not migration.rebuilds_table:
            for column in migration.added:
                self.execute(f"ALTER TABLE {name} ADD COLUMN {quoted(column.name)} {column.type}")
            return
        indexes = self._look_up("index_name, is_unique, sql", "duckdb_indexes()", before.schema, before.name)
        values = {column.number: f"NULL::{column.type}" for column in after.columns}
        copied = [] if migration.is_empty else migration.kept
        for old, new in copied:
            if new.type == duckdb_types.TEXT or (new.is_widened and new.type != old.type):
                text = duckdb_types.as_text(quoted(old.name), old.type)
                values[new.number] = duckdb_types.cast(text, new.type)
            else:
                values[new.number] = f"{quoted(old.name)}::{new.type}"
        selected = ", ".join(f"{values[column.number]} AS c{at}" for at, column in enumerate(after.columns))
        self.execute(f"CREATE TEMPORARY TABLE migrated AS SELECT {selected or 'NULL'} FROM {old_name}")
        self.execute(f"DROP TABLE {old_name}")
        self.create(after)
        self.insert(after, "migrated")
        self.execute("DROP TABLE migrated")
        for index, is_unique, definition in indexes:
            if indexed := self._reindexed(definition, migration):
                kind = "UNIQUE INDEX" if is_unique else "INDEX"
                self.execute(f"CREATE {kind} {quoted(index)} ON {name} {indexed}")

    def check(self, table: TargetTable, writes: Writes, doubtful: Collection[int]) -> None:
        """A numeric with no declared scale gets as many places as its values need, while they fit."""
        super().check(table, writes, doubtful)
        for at, (target, column) in enumerate(zip(table.columns, writes.table.columns, strict=True)):
            if duckdb_types.has_free_scale(column.type) and target.type != duckdb_types.TEXT:
                values = writes.values(at)
                if duckdb_types.decimal_for(values, target.type) != target.type:
                    name = self.sql_name(table.schema, table.name)
                    [(largest,)] = self.execute(f"SELECT max(abs({quoted(target.name)})) FROM {name}")
                    wider = duckdb_types.decimal_for([*values, largest or 0], target.type)
                    # As text, the values that it holds would have the zeros that DECIMAL added.
                    raise UnfitValueError(target, wider, calls_for_reload=wider == duckdb_types.TEXT)

    def write(self, table: TargetTable, writes: Writes, versions: StagedRows | None = None) -> bool:
        if table.columns:
            return super().write(table, writes, versions)
        name = self.sql_name(table.schema, table.name)
        self.modify(f"INSERT INTO {name} SELECT NULL FROM range({len(writes.rows)})")
        self.modify(
            f"DELETE FROM {name} WHERE rowid IN (SELECT rowid FROM {name} LIMIT {len(writes.deleted)})"
        )
        return True

    def prepared(self, columns: Sequence[ColumnSchema], rows: list[Row]) -> list[Row]:
        encoded = _EncodedRows(rows)
        encoded.arrays = [duckdb_types.json_array(column, rows, at) for at, column in enumerate(columns)]
        return encoded

    def stage(self, role: str, fields: Sequence[Field], rows: Sequence[Row]) -> str:
        """Each column travels as one JSON array, which needs neither a file nor a data frame library."""
        if self._is_writing:
            self._shed_memory()
        arrays = list(rows.arrays) if isinstance(rows, _EncodedRows) else []
        parameters, texts, values, unfit = [], [], [], []
        for at, (target, column) in enumerate(fields):
            natural, _ = duckdb_types.type_of(column.type)
            if duckdb_types.has_free_scale(column.type):
                natural = target.type
            if at == len(arrays):
                arrays.append(duckdb_types.json_array(column, rows, at))
            # Given a parameter itself, the planner would parse it, which takes twice as long.
            parameters.append(f"${at + 1} AS a{at}")
            texts.append(f"""unnest(from_json(a{at}, '["VARCHAR"]')) AS t{at}""")
            value = duckdb_types.cast(f"t{at}", natural)
            if target.type != natural:  # it became text
                value = f"coalesce({duckdb_types.as_text(value, natural)}, t{at})"
            values.append(f"{value} AS c{at}")
            unfit.append(f"WHEN c{at} IS NULL AND t{at} IS NOT NULL THEN {at}")
        name, typed = f"staged_{role}", ", ".join(f"c{at}" for at in range(len(fields)))
        self.execute(
            f"""CREATE OR REPLACE TEMPORARY TABLE {name} AS
                WITH arrays AS (SELECT {", ".join(parameters)}),
                     texts AS (SELECT {", ".join(texts)} FROM arrays),
                     converted AS (SELECT *, {", ".join(values)} FROM texts)
                SELECT {typed}, CASE {" ".join(unfit)} END AS unfit FROM converted""",
            arrays,
        )
        [(first_unfit,)] = self.execute(f"SELECT min(unfit) FROM {name}")
        if first_unfit is not None:
            raise UnfitValueError(fields[first_unfit][0], duckdb_types.TEXT)
        self.execute(f"ALTER TABLE {name} DROP unfit")
        return name

    def upsert(self, table: TargetTable, rows: str, count: int) -> None:
        self.replace(table, rows)

    def _shed_memory(self) -> None:
        """Moves to disk what DuckDB would hold until the commit, such as each staging table that it replaced.

        A lasting limit would make it fail on a large value or index. A failure would end the transaction, so
        another session sets the limit.
        """
        assert self._connection
        with self._connection.cursor() as other, suppress(duckdb.OutOfMemoryException):
            other.execute(f"SET memory_limit = '{_KEPT_MEMORY}'; RESET memory_limit")

    def _look_up(self, what: str, catalog: str, schema: str, name: str) -> list[tuple[Any, ...]]:
        rows = self.execute(
            f"SELECT schema_name, table_name, {what} FROM {catalog}"
            " WHERE database_name = 'target' AND lower(table_name) = lower($1)",
            [name],
        )
        wanted = self.normalise(schema), self.normalise(name)
        return [row[2:] for row in rows if (self.normalise(row[0]), self.normalise(row[1])) == wanted]

    def _reindexed(self, definition: str, migration: TargetMigration) -> str | None:
        """What a user's index covers, under the new names. None if one of its columns is dropped."""
        names = {self.normalise(old.name): quoted(new.name) for old, new in migration.kept}
        dropped = {self.normalise(column.name) for column in migration.dropped}

        def name_in(found: re.Match[str]) -> str:
            return self.normalise((found[1] or found[2] or "").replace('""', '"'))

        parts = _INDEXED.match(definition)
        assert parts
        if any(name_in(found) in dropped for found in _NAME.finditer(parts[1])):
            return None
        return _NAME.sub(lambda found: names.get(name_in(found), found[0]), parts[1])


def _is_locked(error: Exception) -> bool:
    return isinstance(error, duckdb.IOException) and "Could not set lock" in str(error)
