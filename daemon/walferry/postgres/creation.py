"""Creating a missing publication from WALFERRY_TABLES."""

from collections.abc import Iterator
from typing import NamedTuple

from psycopg import errors, sql
from psycopg.rows import class_row

from walferry.errors import SetupError
from walferry.postgres.connections import Connection
from walferry.replication.publications import PlannedTable
from walferry.settings import Settings

_CANDIDATES = """
    SELECT c.oid, nspname AS schema, relname AS name, format('%I.%I', nspname, relname) AS quoted,
           relkind = 'r' AS stores_rows, pg_has_role(relowner, 'USAGE') AS is_ours,
           ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid) WHERE relid <> c.oid) AS ancestors,
           relreplident = 'f' OR EXISTS (
               SELECT FROM pg_index WHERE indrelid = c.oid AND indimmediate AND indisvalid
                  AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
           ) AS has_identity,
           ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
                    AND NOT attisdropped AND attgenerated = '' ORDER BY attnum) AS columns
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p') AND relpersistence = 'p' AND c.oid >= 16384
    ORDER BY nspname, relname
"""


class _Candidate(NamedTuple):
    oid: int
    schema: str
    name: str
    quoted: str
    stores_rows: bool
    is_ours: bool
    ancestors: list[int]
    has_identity: bool
    columns: list[str]


class NewPublication:
    """What creating the publication would do. Nothing is changed before `create`."""

    def __init__(self, connection: Connection, settings: Settings, name: str) -> None:
        self._connection, self._name = connection, name
        candidates = connection.cursor(row_factory=class_row(_Candidate)).execute(_CANDIDATES).fetchall()
        chosen = {each.oid for each in candidates if settings.selects(f"{each.schema}.{each.name}")}
        # A partitioned table is published under its own name, and brings its partitions along.
        self._roots = [
            each for each in candidates if each.oid in chosen and chosen.isdisjoint(each.ancestors)
        ]
        self._leaves = [
            each
            for each in candidates
            if each.stores_rows and not chosen.isdisjoint([each.oid, *each.ancestors])
        ]

    def tables(self) -> list[PlannedTable]:
        return [
            PlannedTable(
                oid=each.oid,
                schema=each.schema,
                name=each.name,
                columns=tuple(each.columns),
                has_column_list=False,
                row_filter=None,
                operations=frozenset({"insert", "update", "delete", "truncate"}),
                leaves=(),
            )
            for each in self._roots
        ]

    def problems(self) -> Iterator[SetupError]:
        for each in self._leaves:
            if not each.has_identity:
                yield SetupError(
                    f"table {each.quoted} has no replica identity",
                    why="Publishing it would make PostgreSQL reject UPDATE and DELETE on it.",
                    fix=f"add a primary key, or run: ALTER TABLE {each.quoted} REPLICA IDENTITY FULL;",
                    reason="table",
                )
        if self._roots and (obstacle := self._obstacle()):
            yield self._refusal(obstacle)

    def create(self) -> None:
        try:
            with self._connection.transaction():
                # Longer than deadlock_timeout, after which autovacuum gives way.
                self._connection.execute("SET LOCAL lock_timeout = '5s'")
                self._connection.execute(self._statement())
        except errors.OutOfMemory as error:  # it takes a lock on each table
            raise self._refusal(f"{error.diag.message_primary}; raise max_locks_per_transaction") from error

    def _obstacle(self) -> str | None:
        [(read_only, may_create)] = self._connection.execute(
            "SELECT current_setting('transaction_read_only')::bool,"
            " has_database_privilege(current_database(), 'CREATE')"
        )
        if read_only:
            return "the server is read-only"
        if not may_create:
            return "the role lacks CREATE on the database"
        foreign = [each.quoted for each in self._roots if not each.is_ours]
        return f"the role does not own {foreign[0]}" if foreign else None

    def _statement(self) -> sql.Composed:
        tables = (sql.SQL("ONLY {}").format(sql.Identifier(each.schema, each.name)) for each in self._roots)
        return sql.SQL("CREATE PUBLICATION {} FOR TABLE {} WITH (publish_via_partition_root)").format(
            sql.Identifier(self._name), sql.SQL(", ").join(tables)
        )

    def _refusal(self, why: str) -> SetupError:
        return SetupError(
            f"publication {self._name} cannot be created: {why}",
            fix=f"as an administrator, on the primary, run: {self._statement().as_string(self._connection)};",
            reason="publication",
        )
