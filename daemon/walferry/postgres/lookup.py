"""Reading some columns of some rows again, by key.

Each query goes in one command with its lock and with all that must be asked of the server afterwards, so
that it costs one round trip.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

import psycopg
from psycopg import errors, sql
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

from walferry.errors import SetupError
from walferry.fixes import Command, Fix
from walferry.postgres.catalog import SourceTable
from walferry.postgres.connections import Connection
from walferry.postgres.failures import naming_table
from walferry.postgres.scanning import TableUnavailable, reading_table, roll_back
from walferry.postgres.server import FLUSH_AT_COMMIT
from walferry.postgres.visibility import XidSnapshot
from walferry.records import Table, numbered_rows
from walferry.replication import copy_data
from walferry.replication.copying import CHUNK_BYTES

Values = dict[str, bytes | None]
_Wanted = list[tuple[int, tuple[bytes, ...]]]
"""Keys, each with its index among those that were asked for."""

# Choosing the partition for one key goes through all the keys of the query.
_KEYS_IN_A_PARTITIONED_QUERY = 100
_NOT_ABOUT_KEYS = (psycopg.OperationalError, errors.InsufficientPrivilege)
# The query names each key column's type, or a domain's base type, and its equality operator.
_UNUSABLE_SCHEMAS = """
    SELECT quote_ident(nspname), quote_ident(current_user) FROM pg_namespace
    WHERE NOT has_schema_privilege(oid, 'USAGE') AND (nspname = ANY(%s) OR oid IN (
        SELECT named.typnamespace FROM pg_type t
        JOIN pg_type named ON named.oid = CASE t.typtype WHEN 'd' THEN t.typbasetype ELSE t.oid END
        WHERE t.oid = ANY(%s::oid[])))
    ORDER BY nspname
"""
_STORABLE_OUT_OF_LINE = """
    SELECT attrelid, attname FROM pg_attribute
    WHERE attrelid IN (SELECT unnest(%s::oid[])) AND attnum > 0 AND attlen = -1 AND attstorage <> 'p'
"""
# The lock comes before the snapshot, or a table that is rewritten in between would read as empty.
_READ = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SELECT {{columns}} FROM {{table}} t WHERE {{narrowing}} LIMIT 0;
    COPY ({{query}}) TO STDOUT;
    {FLUSH_AT_COMMIT};
    COMMIT;
    SELECT pg_current_snapshot(), pg_current_wal_insert_lsn() - '0/0', pg_current_wal_flush_lsn() - '0/0'
    WHERE NOT pg_is_in_recovery()
"""


@dataclass(frozen=True)
class Afterwards:
    """How a primary stood right after a query."""

    snapshot: XidSnapshot
    wal_mark: int
    wal_end: int


def readable_columns(source: SourceTable, then: Table, columns: Sequence[str]) -> list[str]:
    """Those that are still as the changes knew them, in a table whose rows can still be found."""
    today = {column.name: column.type.oid for column in source.table.columns}
    intact = {column.name for column in then.columns if today.get(column.name) == column.type.oid}
    # A hidden column may have taken the name since, and the changes' plan would not hide its values.
    intact -= {
        name for name, it in source.table.hiding.hidden_as.items() if str(it) != then.private_name(name)
    }
    return [name for name in columns if name in intact] if today.keys() >= set(then.key) else []


def look_up(
    connection: Connection,
    source: SourceTable,
    key: Sequence[str],
    columns: Sequence[str],
    keys: Sequence[tuple[bytes, ...]],
    note: Callable[[Afterwards], None] = lambda _afterwards: None,
) -> Iterator[tuple[int, Values]]:
    """For each of `keys` that has a published row: its index, and the values as text, in order.

    On a primary, `note` is called after each query.
    """
    query, wanted = _LookUp(connection, source, key, columns, note), list(enumerate(keys))
    with reading_table(), naming_table(source.table.schema, source.table.name):
        try:
            yield from query.rows(wanted)
        except errors.InsufficientPrivilege as error:
            if problem := _missing_usage(connection, source, key):
                raise problem from error
            raise
        except psycopg.OperationalError:
            raise
        except psycopg.Error:
            # The key's type may have changed since, and no row has a key that today's type cannot hold.
            # Each type refuses a value with errors of its own, so only trying the keys tells.
            query.check_types()
            if len(usable := query.usable(wanted)) == len(wanted):
                raise
            yield from query.rows(usable)


def check_look_ups(connection: Connection, sources: Sequence[SourceTable]) -> Iterator[SetupError]:
    """What would stop a table at its first update beside a large value."""
    long = set(connection.execute(_STORABLE_OUT_OF_LINE, [[each.table.oid for each in sources]]))
    for source in sources:
        table = source.table
        key_types = (column.type for column in table.columns if column.name in table.key)
        may_look_up = (
            "update" in source.published.operations
            and source.definition.replica_identity != "f"
            and any((table.oid, name) in long for name in source.published.columns if name not in table.key)
            and not all(each.builtin for each in key_types)
        )
        if not may_look_up:
            continue
        if problem := _missing_usage(connection, source, table.key):
            yield problem


def _missing_usage(connection: Connection, source: SourceTable, key: Sequence[str]) -> SetupError | None:
    definition = source.definition
    operators = [definition.operator_schemas.get(name, "pg_catalog") for name in key]
    types = [definition.attributes[name].type_oid for name in key]
    if not (found := connection.execute(_UNUSABLE_SCHEMAS, [operators, types]).fetchall()):
        return None
    schemas, role = ", ".join(schema for schema, _ in found), found[0][1]
    return SetupError(
        f"role {role} may not use schema {schemas}, which has the type of the key of {source.table}",
        why="A large value that an update left alone is read from the table, by that key.",
        fix=Fix("run: ", Command(f"GRANT USAGE ON SCHEMA {schemas} TO {role};", "sql")),
        reason="rights",
    )


class _LookUp:
    """The queries that read some columns of one table by its key."""

    def __init__(
        self,
        connection: Connection,
        source: SourceTable,
        key: Sequence[str],
        columns: Sequence[str],
        note: Callable[[Afterwards], None],
    ) -> None:
        self._note = note
        self._connection, self._source, self._key, self._columns = connection, source, key, tuple(columns)
        published, definition = source.published, source.definition
        self._is_partitioned = not published.leaves or published.leaves[0].oid != published.oid
        name = sql.Identifier(published.schema, published.name)
        self._relation = sql.SQL("{}" if self._is_partitioned else "ONLY {}").format(name)
        self._parts = [
            {
                "column": sql.Identifier("t", name),
                "part": sql.Identifier(f"walferry_key_{index}"),
                "type": sql.SQL(definition.attributes[name].type_sql),
                "schema": sql.Identifier(definition.operator_schemas.get(name, "pg_catalog")),
            }
            for index, name in enumerate(key)
        ]

    def rows(self, wanted: _Wanted) -> Iterator[tuple[int, Values]]:
        step = _KEYS_IN_A_PARTITIONED_QUERY if self._is_partitioned else max(len(wanted), 1)
        for start in range(0, len(wanted), step):
            yield from self._read(wanted[start : start + step])

    def _read(self, wanted: _Wanted) -> Iterator[tuple[int, Values]]:
        narrowing = self._narrowing(wanted)
        columns = sql.SQL(", ").join(sql.Identifier("t", name) for name in self._columns)
        # LIMIT keeps the planner to one index probe for each key, in the keys' order.
        query = sql.SQL(
            "SELECT wanted.walferry_number, found.* FROM {wanted}, LATERAL ("
            "SELECT {columns} FROM {table} t WHERE {matches} AND {narrowing} AND ({filter}) LIMIT 1"
            ") AS found ORDER BY 1"
        ).format(
            wanted=self._listed(wanted),
            columns=columns,
            table=self._relation,
            matches=self._each("{column}::{type} OPERATOR({schema}.=) wanted.{part}::{type}", " AND "),
            narrowing=narrowing,
            filter=sql.SQL(self._source.published.row_filter or "true"),
        )
        command = sql.SQL(_READ).format(
            columns=columns, table=self._relation, narrowing=narrowing, query=query
        )
        pgconn = self._connection.pgconn
        try:
            copy_data.send_command(pgconn, command.as_bytes(self._connection))
            self._check_numbers(copy_data.await_result(pgconn, ExecStatus.TUPLES_OK))
            copy_data.await_result(pgconn, ExecStatus.COPY_OUT)
            while (lines := copy_data.receive(pgconn, copy_data.ANSWER_SECONDS, CHUNK_BYTES)) is not None:
                for number, values in numbered_rows(lines, self._columns):
                    yield wanted[number - 1][0], values
            last = copy_data.end_of_copy(pgconn, ExecStatus.TUPLES_OK)
        finally:
            roll_back(self._connection)
        if last.ntuples:
            snapshot, wal_mark, wal_end = copy_data.row_values(last)
            self._note(Afterwards(XidSnapshot.parse(snapshot.decode()), int(wal_mark), int(wal_end)))

    def _check_numbers(self, result: PGresult) -> None:
        """Since the last look at the catalog, a hidden column may have taken one of these names."""
        attributes = self._source.definition.attributes
        for place, name in enumerate(self._columns):
            is_same_table = result.ftable(place) == self._source.published.oid
            if is_same_table and result.ftablecol(place) != attributes[name].number:
                raise TableUnavailable("it was altered")

    def check_types(self) -> None:
        """Fails if a type no longer has the name that the catalog gave, which is no fault of any key."""
        self._connection.execute(sql.SQL("SELECT {} LIMIT 0").format(self._each("NULL::{type}", ", ")))

    def usable(self, wanted: _Wanted) -> _Wanted:
        """The keys that today's types can hold and compare."""
        tried = self._each("count({part}::{type} OPERATOR({schema}.=) {part}::{type})", ", ")
        try:
            self._connection.execute(sql.SQL("SELECT {} FROM {}").format(tried, self._listed(wanted)))
        except _NOT_ABOUT_KEYS:
            raise
        except psycopg.Error:
            half = len(wanted) // 2
            return self.usable(wanted[:half]) + self.usable(wanted[half:]) if half else []
        return wanted

    def _each(self, template: str, separator: str) -> sql.Composed:
        return sql.SQL(separator).join(sql.SQL(template).format(**part) for part in self._parts)

    def _listed(self, wanted: _Wanted) -> sql.Composed:
        # As JSON, since psycopg would quote an array's elements one by one in Python.
        texts = (json.dumps(each, ensure_ascii=False) for each in _by_column(wanted))
        arrays = (sql.SQL("json_array_elements_text({})").format(each) for each in texts)
        return sql.SQL("ROWS FROM ({}) WITH ORDINALITY AS wanted ({}, walferry_number)").format(
            sql.SQL(", ").join(arrays), self._each("{part}", ", ")
        )

    def _narrowing(self, wanted: _Wanted) -> sql.Composable:
        """Leaves the planner only the tables that can hold these keys. It opens and locks no others."""
        if not self._is_partitioned:  # another table may have taken its name
            return sql.SQL("t.tableoid = {}").format(self._source.published.oid)
        types = {column.name: column.type for column in self._source.table.columns}
        # Only constants rule partitions out. The OR keeps them out of each index probe, which they slow.
        among = "({column}::{type} OPERATOR({schema}.=) ANY (ARRAY[{values}]::{type}[]) OR {column} IS NULL)"
        conditions = [
            sql.SQL(among).format(values=sql.SQL(", ").join(map(sql.Literal, dict.fromkeys(texts))), **part)
            for name, part, texts in zip(self._key, self._parts, _by_column(wanted), strict=True)
            if types[name].element is None  # PostgreSQL has no arrays of arrays
        ]
        return sql.SQL(" AND ").join(conditions) if conditions else sql.SQL("true")


def _by_column(wanted: _Wanted) -> list[list[str]]:
    return [list(map(bytes.decode, texts)) for texts in zip(*map(itemgetter(1), wanted), strict=True)]
