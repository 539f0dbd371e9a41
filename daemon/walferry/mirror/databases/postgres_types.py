"""Chooses each column's type in a PostgreSQL target, and keeps its enums like the source's."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import psycopg
import structlog
from psycopg import sql

from walferry.consumer import ColumnSchema, ColumnType, SetupError, TableSchema
from walferry.mirror.databases.array_text import array_reader
from walferry.mirror.databases.database import TargetDatabase
from walferry.mirror.databases.postgres_views import views_remade
from walferry.mirror.model.shapes import TargetTable, quoted

log = structlog.get_logger()

_MARK = "Mirrored by walferry."
_KINDS = {"base": "b", "enum": "e", "composite": "c", "range": "r", "multirange": "m"}
_VERSION_15 = 150000

# A table's row type is left out, since a column of that type would block the table's migrations.
_SCHEMAS_WITH_TYPE = """
    SELECT nspname, typnamespace::regnamespace::text FROM pg_type JOIN pg_namespace n ON n.oid = typnamespace
    WHERE typname = $1 AND typtype::text = $2 AND (nspname = 'pg_catalog') = $3
      AND NOT EXISTS (SELECT FROM pg_class WHERE oid = typrelid AND relkind <> 'c')"""
_LABELS = "SELECT enumlabel::text FROM pg_enum WHERE enumtypid = to_regtype($1) ORDER BY enumsortorder"
_COLUMNS_OF_TYPE = """
    SELECT format('%s.%I', relnamespace::regnamespace, relname), nspname, relname, attname,
           atttypid = typarray
    FROM pg_type t JOIN pg_attribute ON atttypid IN (t.oid, typarray) AND NOT attisdropped
    JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace
    WHERE t.oid = $1::regtype AND relkind IN ('r', 'p') AND relpersistence <> 't'"""

_STAGING_OF_TYPE = """
    SELECT DISTINCT attrelid::regclass::text FROM pg_type t JOIN pg_attribute ON atttypid IN (t.oid, typarray)
    JOIN pg_class c ON c.oid = attrelid WHERE t.oid = $1::regtype AND relnamespace = pg_my_temp_schema()"""


def type_of(database: TargetDatabase, kind: ColumnType) -> tuple[str, bool]:
    """The type as SQL, and whether it is text only because the target lacks the real one."""
    base, brackets = (kind.element, "[]") if kind.element else (kind, "")
    schemas = dict(
        database.execute(_SCHEMAS_WITH_TYPE, [base.name, _KINDS.get(base.kind, "b"), base.builtin])
    )
    if base.builtin and schemas:
        return _builtin_type(database, base, brackets)
    if base.schema in schemas:
        return f"{schemas[base.schema]}.{kind.sql}", False
    if base.kind == "base" and len(schemas) == 1:  # an extension's type, which may be installed in any schema
        return f"{schemas.popitem()[1]}.{kind.sql}", False
    if base.kind == "enum" and base.schema:
        name = quoted(base.schema, base.name)
        database.create_schema(base.schema)
        if database.execute("SELECT to_regtype($1)", [name]) == [(None,)]:
            _create_enum(database, name, base.labels)
            return type_of(database, kind)
    return f"text{brackets}", True


def _builtin_type(database: TargetDatabase, base: ColumnType, brackets: str) -> tuple[str, bool]:
    if (
        base.name.startswith("reg") or base.name == "aclitem"
    ):  # they name objects that the target need not have
        return f"text{brackets}", True
    has_odd_scale = (base.scale or 0) < 0 or (base.scale or 0) > (base.precision or 0)
    if base.name == "char" or has_odd_scale:
        [(version,)] = database.execute("SELECT current_setting('server_version_num')::int")
        if version < _VERSION_15:  # it has no such scales, and cannot read a "char" with its high bit set
            return (f"numeric{brackets}", False) if has_odd_scale else (f"text{brackets}", True)
    return base.sql + brackets, False


class Enums:
    """Follows the labels of the source's enums.

    A row may have a label that its definition lacks: one that is newer than the daemon's last look, or one
    that has been renamed since. So while rows are written, an enum only gains labels. Those that the source
    no longer has are removed, and the order is corrected, once all the enum's tables are consistent.
    """

    def __init__(self, database: TargetDatabase, connect: Callable[[], psycopg.Connection[Any]]) -> None:
        self._database, self._connect = database, connect
        self._aligned: dict[str, tuple[str, ...]] = {}

    def admit(self, target_type: str, kind: ColumnType, values: Sequence[Any]) -> bool:
        """Gives the enum each label among these values. False if the mirror's role may not alter it."""
        name = target_type.removesuffix("[]")
        if target_type != name:
            array = ColumnType("", "", kind="array", element=kind)
            values = list(_elements(values, array_reader(ColumnSchema(0, "", array))))
        labels, used = self._labels(name), set(values)
        if used.issubset(labels):
            return True
        self._aligned.pop(name, None)
        return self._extend(name, _merged(labels, [*kind.labels, *sorted(used.difference(kind.labels))]))

    def align(self, tables: Sequence[tuple[TargetTable, TableSchema]]) -> None:
        """Gives each enum of these consistent tables the source's labels, in the source's order."""
        wanted: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)
        for table, definition in tables:
            for target, column in zip(table.columns, definition.columns, strict=True):
                kind, name = column.type.element or column.type, target.type.removesuffix("[]")
                if kind.kind == "enum" and name != "text":
                    wanted[name].add(kind.labels)
        ours = {(table.schema, table.name) for table, _ in tables}
        for name, versions in wanted.items():
            if len(versions) == 1 and self._aligned.get(name) not in versions:
                self._align(name, versions.pop(), ours)

    def _align(self, name: str, wanted: tuple[str, ...], consistent: set[tuple[str, str]]) -> None:
        labels = self._labels(name)
        if _merged(labels, wanted) == list(wanted):
            if labels != list(wanted):
                self._extend(name, wanted)
        elif all((schema, table) in consistent for _, schema, table, _, _ in self._columns(name)):
            self._replace(name, wanted)
        else:
            return
        self._aligned[name] = wanted

    def _extend(self, name: str, wanted: Sequence[str]) -> bool:
        """Adds labels in a session of its own, since the transaction that adds one cannot use it."""
        labels = self._labels(name)
        [(oid,)] = self._database.execute("SELECT $1::regtype::oid", [name])
        with self._connect() as other:
            if not other.execute("SELECT FROM pg_type WHERE oid = $1", [oid]).rowcount:
                return self._replace(name, wanted)  # this transaction has made it
            other.execute("SET lock_timeout = '3s'")
            for at in reversed(range(len(wanted))):
                if wanted[at] in labels:
                    continue
                statement = f"ALTER TYPE {name} ADD VALUE IF NOT EXISTS {sql.quote(wanted[at])}"
                if at + 1 < len(wanted):
                    statement += f" BEFORE {sql.quote(wanted[at + 1])}"
                try:
                    other.execute(statement.encode())
                except (psycopg.errors.InsufficientPrivilege, psycopg.errors.InvalidName) as error:
                    log.warning("an enum cannot get a new label", type=name, why=type(error).__name__)
                    return False
        return True

    def _replace(self, name: str, wanted: Sequence[str]) -> bool:
        """Makes one of the mirror's own enums anew, as PostgreSQL can neither remove nor move a label."""
        database, columns = self._database, self._columns(name)
        if database.execute("SELECT obj_description($1::regtype, 'pg_type')", [name]) != [(_MARK,)]:
            return False
        for table, _, _, column, is_array in columns:
            value = quoted(column) if is_array else f"ARRAY[{quoted(column)}]"
            others = f"SELECT FROM {table}, unnest({value}) AS _label WHERE _label::text <> ALL($1) LIMIT 1"
            if database.modify(others, [list(wanted)]):
                return False
        [(schema, oid)] = database.execute(
            "SELECT typnamespace::regnamespace::text, oid FROM pg_type WHERE oid = $1::regtype", [name]
        )
        database.execute("SAVEPOINT replacing")
        try:
            with views_remade(database, [(table, column) for table, _, _, column, _ in columns]):
                for (staging,) in database.execute(_STAGING_OF_TYPE, [name]):
                    database.execute(f"DROP TABLE {staging}")
                database.execute(f"ALTER TYPE {name} RENAME TO walferry_replaced_{oid}")
                _create_enum(database, name, wanted)
                for table, _, _, column, is_array in columns:
                    kind = f"{name}[]" if is_array else name
                    value = f"{quoted(column)}::text::{kind}"
                    database.execute(f"ALTER TABLE {table} ALTER {quoted(column)} TYPE {kind} USING {value}")
            database.execute(f"DROP TYPE {schema}.walferry_replaced_{oid}")
        except (
            SetupError,
            psycopg.ProgrammingError,
            psycopg.InternalError,
            psycopg.NotSupportedError,
        ) as error:
            database.execute("ROLLBACK TO replacing; RELEASE replacing")
            why = error.what if isinstance(error, SetupError) else error.diag.message_primary
            log.warning("an enum keeps labels or an order that its source no longer has", type=name, why=why)
            return False
        database.execute("RELEASE replacing")
        return True

    def _labels(self, name: str) -> list[str]:
        return [label for (label,) in self._database.execute(_LABELS, [name])]

    def _columns(self, name: str) -> list[tuple[Any, ...]]:
        return self._database.execute(_COLUMNS_OF_TYPE, [name])


def _create_enum(database: TargetDatabase, name: str, labels: Sequence[str]) -> None:
    database.execute(f"CREATE TYPE {name} AS ENUM ({', '.join(map(sql.quote, labels))})")
    database.execute(f"COMMENT ON TYPE {name} IS '{_MARK}'")


def _merged(labels: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """`labels` with those of `wanted` that it lacks, each before the one that follows it in `wanted`."""
    merged = list(labels)
    at = len(merged)
    for label in reversed(wanted):
        if label not in merged:
            merged.insert(at, label)
        at = merged.index(label)
    return merged


def _elements(values: Iterable[Any], read: Callable[[str], list[Any]]) -> Iterator[str]:
    """The labels in these arrays, each of which is a list of any depth, or PostgreSQL's text."""
    pending = [read(value) if isinstance(value, str) else value for value in values]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif item is not None:
            yield item
