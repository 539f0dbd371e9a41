"""Creating and altering the tables of a PostgreSQL target."""

import re
import secrets
import zlib
from collections.abc import Sequence

import psycopg

from walferry.mirror.databases.database import TargetDatabase
from walferry.mirror.databases.postgres_views import views_remade
from walferry.mirror.model.shapes import TargetMigration, TargetTable, quoted

# A constraint that always holds marks a table as the mirror's own. Unlike an OID it survives pg_dump, and
# unlike a comment nobody has a reason to replace it.
_MARK = "mirrored_by_walferry"
_KEY_PREFIX = "walferry_key_"  # the usual name, <table>_pkey, could be that of a table that is mirrored later
_ROWS_PREFIX = "walferry_rows_"
_HASHABLE = re.compile(
    r"(bool|int[248]|oid|uuid|bytea|text|varchar|bpchar|date|time|timestamp|timestamptz|numeric|float[48]"
    r"|jsonb)(\(.*\))?"
)
_MOST_HASHED_COLUMNS = 16

# The planner expects few rows to be null, and so would compare every present version with every staged row.
# It has no estimate for this form. A history's index serves both forms, since readers write the plain one.
IS_PRESENT = "num_nulls(_valid_to) <> 0"
_PRESENT_VERSIONS = f"WHERE _valid_to IS NULL OR {IS_PRESENT}"


def create(database: TargetDatabase, table: TargetTable) -> None:
    columns = "".join(f"{quoted(column.name)} {column.type}, " for column in table.columns)
    name = quoted(table.schema, table.name)
    database.execute(f"CREATE TABLE {name} ({columns}CONSTRAINT {_MARK} CHECK (true) NO INHERIT)")
    _declare_key(database, table)


def is_ours(database: TargetDatabase, table: TargetTable) -> bool:
    marked = "SELECT FROM pg_constraint WHERE conrelid = to_regclass($1) AND conname = $2"
    return bool(database.modify(marked, [quoted(table.schema, table.name), _MARK]))


def migrate(database: TargetDatabase, migration: TargetMigration) -> None:
    if migration.moves:
        _move(database, migration.before, migration.after)
    name = quoted(migration.after.schema, migration.after.name)

    def alter(action: str) -> None:
        database.execute(f"ALTER TABLE {name} {action}")

    if not migration.before.key and (
        migration.before.columns != migration.after.columns or migration.after.key
    ):
        _drop_row_indexes(database, name)
    if migration.changes_key:
        _drop_key(database, name, migration.before)
    for column in migration.dropped:
        alter(f"DROP {quoted(column.name)}")
    # Two columns may swap their names.
    for old, _ in migration.renamed:
        alter(f"RENAME {quoted(old.name)} TO walferry_renaming_{old.number}")
    for old, new in migration.renamed:
        alter(f"RENAME walferry_renaming_{old.number} TO {quoted(new.name)}")
    if migration.retyped:
        _retype(database, name, migration)
    for column in migration.added:
        alter(f"ADD {quoted(column.name)} {column.type}")
    if migration.changes_key:
        _declare_key(database, migration.after)
    # This table stays locked until the commit. If a reader waits for it while holding the next one, the
    # mirror must give way before PostgreSQL looks for a deadlock, and ends the reader.
    database.execute("SET LOCAL lock_timeout = '200ms'")


def _move(database: TargetDatabase, before: TargetTable, after: TargetTable) -> None:
    name = before.name
    if before.schema != after.schema:
        name = f"walferry_moving_{before.id}"  # the old name may be taken in the new schema
        database.execute(f"ALTER TABLE {quoted(before.schema, before.name)} RENAME TO {name}")
        database.execute(f"ALTER TABLE {quoted(before.schema, name)} SET SCHEMA {quoted(after.schema)}")
    database.execute(f"ALTER TABLE {quoted(after.schema, name)} RENAME TO {quoted(after.name)}")


def _retype(database: TargetDatabase, table: str, migration: TargetMigration) -> None:
    """Changes the columns' types in one statement, so that the table is rewritten at most once."""
    actions = []
    for _, new in migration.retyped:
        name = quoted(new.name)
        value = name
        if migration.is_empty:
            value = "NULL"
        elif new.is_widened:  # unlike a cast to text, `concat` writes a value as its record did
            value = f"CASE WHEN num_nulls({name}) = 0 THEN concat({name})::{new.type} END"
        actions.append(f"ALTER {name} TYPE {new.type} USING {value}")
    with views_remade(database, [(table, new.name) for _, new in migration.retyped]):
        database.execute(f"ALTER TABLE {table} {', '.join(actions)}")


def key_hash(value: str) -> str:
    """SQL for what the index of a table without a primary key holds. It takes nulls and any length."""
    return f"hash_array(ARRAY[{value}])"


def indexed_candidates(database: TargetDatabase, table: TargetTable, staged: str) -> str:
    """A condition by which an index finds the rows of a keyless table `t` that may equal the staged ones.

    The index is made at the first call, since most such tables only grow.
    """
    hashable = [at for at, column in enumerate(table.columns) if _HASHABLE.fullmatch(column.type)]
    places = hashable[:_MOST_HASHED_COLUMNS]
    if not places:
        return "true"
    columns = [quoted(table.columns[at].name) for at in places]
    _index_rows(database, table, _row_hash(columns))
    wanted = _row_hash([f"c{at}" for at in places])
    return f"{_row_hash([f't.{each}' for each in columns])} = ANY (ARRAY(SELECT {wanted} FROM {staged}))"


def _index_rows(database: TargetDatabase, table: TargetTable, expression: str) -> None:
    """The index is named after its expression, which can change while a history's columns stay."""
    name = quoted(*table.location)
    prefix = f"{_ROWS_PREFIX}{zlib.crc32(expression.encode()):08x}_"
    if _row_indexes(database, name, prefix):
        return
    database.execute("SAVEPOINT indexing")
    try:
        _drop_row_indexes(database, name)
        _create_index(database, table, prefix, expression)
    except psycopg.errors.ObjectInUse:  # a deferred constraint of the user's has yet to be checked
        database.execute("ROLLBACK TO indexing")
    database.execute("RELEASE indexing")


def _create_index(database: TargetDatabase, table: TargetTable, prefix: str, indexed: str) -> None:
    present = _PRESENT_VERSIONS if table.is_history else ""
    database.execute(
        f"CREATE INDEX {_unique_name(prefix)} ON {quoted(*table.location)} ({indexed}) {present}"
    )


def _unique_name(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(6)}"


def _row_hash(values: Sequence[str]) -> str:
    terms = (f"{key_hash(value)}::bigint * {factor}" for factor, value in enumerate(values, 1))
    return f"({' + '.join(terms)})"


def _row_indexes(database: TargetDatabase, table: str, prefix: str) -> list[str]:
    indexes = """SELECT indexrelid::regclass::text FROM pg_index JOIN pg_class ON oid = indexrelid
        WHERE indrelid = $1::regclass AND starts_with(relname, $2)"""
    return [index for (index,) in database.execute(indexes, [table, prefix])]


def _drop_row_indexes(database: TargetDatabase, table: str) -> None:
    for index in _row_indexes(database, table, _ROWS_PREFIX):
        database.execute(f"DROP INDEX {index}")


def _drop_key(database: TargetDatabase, table: str, before: TargetTable) -> None:
    indexes = """SELECT indexrelid::regclass::text, relname, indisprimary FROM pg_index
        JOIN pg_class ON oid = indexrelid
        WHERE indrelid = $1::regclass AND (indisprimary OR starts_with(relname, $2))"""
    for index, name, is_primary in database.execute(indexes, [table, _KEY_PREFIX]):
        if is_primary:
            database.execute(f"ALTER TABLE {table} DROP CONSTRAINT {quoted(name)}, REPLICA IDENTITY FULL")
        else:
            database.execute(f"DROP INDEX {index}")
    for column in before.key_columns:
        database.execute(f"ALTER TABLE {table} ALTER {quoted(column.name)} DROP NOT NULL")


def _declare_key(database: TargetDatabase, table: TargetTable) -> None:
    """Every table gets a replica identity, or its updates would fail in a target that is itself published."""
    name = quoted(table.schema, table.name)
    columns = [quoted(column.name) for column in table.key_columns]
    if columns and table.has_primary_key and not table.is_history:
        key = f"ADD CONSTRAINT {_unique_name(_KEY_PREFIX)} PRIMARY KEY ({', '.join(columns)})"
        database.execute(f"ALTER TABLE {name} {key}, REPLICA IDENTITY DEFAULT")
        return
    database.execute(f"ALTER TABLE {name} REPLICA IDENTITY FULL")
    if columns:
        indexed = columns if table.has_primary_key else map(key_hash, columns)
        _create_index(database, table, _KEY_PREFIX, ", ".join(indexed))
