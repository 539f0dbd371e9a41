"""The tables that a publication could take, what each needs first, and creating a missing publication.

PostgreSQL rejects the application's UPDATE and DELETE on a published table unless it can send the table's
replica identity. Each partition has an identity of its own. `setup`, `doctor` and the daemon all judge that
here.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from psycopg import errors, sql
from psycopg.rows import class_row

from walferry.errors import SetupError
from walferry.fixes import Command, Fix
from walferry.postgres.connections import Connection
from walferry.replication.publications import Leaf, PlannedTable
from walferry.settings import Settings
from walferry.settings.values import Pattern, matches_any

MOST_NAMED = 10
"""When more tables than this have the same problem, one finding stands for them all."""

HAS_IDENTITY = """(relreplident = 'f' OR EXISTS (
    SELECT FROM pg_index WHERE indrelid = c.oid AND indimmediate AND indisvalid
       AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END))"""
"""SQL for whether the table `c`, of `pg_class`, has a replica identity."""

# `best` is the index that is the identity, or else the one that could be. An index that is no primary key
# is left alone in a partitioned table, since the partitions might not all agree on one.
_TABLES = f"""
    SELECT c.oid, nspname AS schema, c.relname AS name,
           quote_ident(nspname) AS quoted_schema, format('%%I.%%I', nspname, c.relname) AS quoted,
           relkind = 'r' AS stores_rows, relrowsecurity AS has_row_security,
           relowner::regrole::text AS owner, pg_has_role(relowner, 'USAGE') AS is_ours,
           ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid) WHERE relid <> c.oid) AS ancestors,
           {HAS_IDENTITY} AS has_identity,
           CASE WHEN best.indisprimary THEN 'DEFAULT'
                ELSE coalesce('USING INDEX ' || best.name, 'FULL') END AS best_identity,
           ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
                    AND NOT attisdropped AND attgenerated = '' ORDER BY attnum) AS columns,
           ARRAY(SELECT DISTINCT attgenerated::text FROM pg_attribute
                 WHERE attrelid = c.oid AND NOT attisdropped AND attgenerated <> ''
                   AND coalesce(attnum = ANY(best.key), true)
                   AND current_setting('server_version_num')::int >= 180000) AS generated_in_identity
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    LEFT JOIN LATERAL (
        SELECT indisprimary, key, (SELECT quote_ident(relname) FROM pg_class WHERE oid = indexrelid) AS name
        FROM pg_index, LATERAL (SELECT (indkey::int2[])[0:indnkeyatts - 1] AS key) AS k
        WHERE indrelid = c.oid AND relreplident <> 'f' AND indisunique AND indimmediate AND indisvalid
          AND indexprs IS NULL AND indpred IS NULL
          AND (indisprimary OR indisreplident OR (relkind = 'r' AND NOT relispartition))
          AND NOT EXISTS (
              SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY(key) AND NOT attnotnull)
        ORDER BY indisreplident DESC, indisprimary DESC, indnkeyatts, indexrelid LIMIT 1
    ) AS best ON true
    WHERE relkind IN ('r', 'p') AND relpersistence = 'p' AND c.oid >= 16384
      AND (NOT %(only_doubtful)s OR NOT {HAS_IDENTITY} OR relreplident = 'f'
           AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated <> ''))
    ORDER BY nspname, c.relname
"""

PUBLISHED_WITHOUT_IDENTITY = f"""\
SELECT min(c.oid::regclass::text)
FROM pg_publication JOIN pg_publication_tables USING (pubname) JOIN pg_namespace n ON nspname = schemaname
JOIN (SELECT oid, relname AS name, relnamespace AS schema FROM pg_class) AS listed
    ON (listed.schema, listed.name) = (n.oid, tablename)
CROSS JOIN LATERAL (SELECT listed.oid UNION SELECT relid FROM pg_partition_tree(listed.oid)) AS member
JOIN pg_class c ON c.oid = member.oid
WHERE pubname = {{publication}} AND (pubupdate OR pubdelete) AND relkind = 'r' AND relpersistence = 'p'
    AND NOT {HAS_IDENTITY}"""
"""A query for the name of one such table, or null. The setup script runs it before it commits."""


class PublishableTable(NamedTuple):
    """A logged table, partitioned table or partition."""

    oid: int
    schema: str
    name: str
    quoted_schema: str
    quoted: str
    stores_rows: bool
    has_row_security: bool
    owner: str  # as SQL
    is_ours: bool
    ancestors: list[int]
    has_identity: bool
    best_identity: str  # what follows REPLICA IDENTITY in the statement that gives it one
    columns: list[str]
    generated_in_identity: list[str]  # as `attgenerated`; empty before PostgreSQL 18, which does not mind

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"

    @property
    def identity_statement(self) -> str:
        return f"ALTER TABLE {self.quoted} REPLICA IDENTITY {self.best_identity};"

    @property
    def needs_generated_columns(self) -> bool:
        """Whether its publication must have `publish_generated_columns = stored`."""
        return "s" in self.generated_in_identity

    @property
    def needs_primary_key(self) -> bool:
        """Whether its identity would include a virtual column, which no publication can send."""
        return "v" in self.generated_in_identity


def publishable_tables(connection: Connection, *, only_doubtful: bool = False) -> list[PublishableTable]:
    """`only_doubtful` keeps those with no identity, or with a FULL one and a generated column."""
    cursor = connection.cursor(row_factory=class_row(PublishableTable))
    return cursor.execute(_TABLES, {"only_doubtful": only_doubtful}).fetchall()


def families(
    tables: Collection[PublishableTable],
    is_wanted: Callable[[PublishableTable], bool],
    excluded: Iterable[Pattern] = (),
) -> list[list[PublishableTable]]:
    """Each wanted table that is no partition of another, followed by its partitions at every depth.

    A publication lists only the first of each family, and sends the rows of all under that name.
    """
    left_out = {table.oid for table in tables if matches_any(excluded, str(table))}
    wanted = {t.oid for t in tables if is_wanted(t) and left_out.isdisjoint([t.oid, *t.ancestors])}
    found = {t.oid: [t] for t in tables if t.oid in wanted and wanted.isdisjoint(t.ancestors)}
    for table in tables:
        for root in found.keys() & table.ancestors:
            found[root].append(table)
    return list(found.values())


def identity_findings(tables: Collection[PublishableTable]) -> Iterator[tuple[str, str]]:
    """The problem and the fix, for each table or partition that could not be updated once published."""
    leaves = [table for table in tables if table.stores_rows]
    for table in leaves:
        if table.needs_primary_key:
            what = (
                f"table {table.quoted} has no replica identity that leaves out its virtual generated column"
            )
            yield what, "give it a primary key and REPLICA IDENTITY DEFAULT, or do not publish it"
    lacking = [table for table in leaves if not table.has_identity and not table.needs_primary_key]
    if len(lacking) > MOST_NAMED:
        what = f"{len(lacking)} tables, such as {lacking[0].quoted}, have no replica identity"
        yield what, "add primary keys, or have an administrator run the script that `walferry setup` prints"
        return
    for table in lacking:
        # The partitioned table's own identity says which columns of an old row count.
        above = [each for each in tables if each.oid in table.ancestors and not each.has_identity]
        statements = " ".join(each.identity_statement for each in (*above, table))
        yield f"table {table.quoted} has no replica identity", f"add a primary key, or run: {statements}"


class NewPublication:
    """What creating a publication from WALFERRY_TABLES would do. Nothing is changed before `create`."""

    def __init__(self, connection: Connection, name: str, families: list[list[PublishableTable]]) -> None:
        self._connection, self._name, self._families = connection, name, families
        self._roots = [root for root, *_ in self._families]
        self._members = [table for family in self._families for table in family]

    def tables(self) -> list[PlannedTable]:
        return [
            PlannedTable(
                oid=family[0].oid,
                schema=family[0].schema,
                name=family[0].name,
                columns=tuple(family[0].columns),
                has_column_list=False,
                row_filter=None,
                operations=frozenset({"insert", "update", "delete", "truncate"}),
                leaves=tuple(Leaf(t.oid, t.schema, t.name, 0, frozenset()) for t in family if t.stores_rows),
            )
            for family in self._families
        ]

    def problems(self) -> Iterator[SetupError]:
        why = "Publishing it would make PostgreSQL reject UPDATE and DELETE on it."
        for what, fix in identity_findings(self._members):
            yield SetupError(what, why=why, fix=fix, reason="table")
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
        options = [sql.SQL("publish_via_partition_root")]
        if any(table.needs_generated_columns for table in self._members):
            options.append(sql.SQL("publish_generated_columns = stored"))
        return sql.SQL("CREATE PUBLICATION {} FOR TABLE {} WITH ({})").format(
            sql.Identifier(self._name), sql.SQL(", ").join(tables), sql.SQL(", ").join(options)
        )

    def _refusal(self, why: str) -> SetupError:
        return SetupError(
            f"publication {self._name} cannot be created: {why}",
            fix=Fix(
                "as an administrator, on the primary, run: ",
                Command(f"{self._statement().as_string(self._connection)};", "sql"),
            ),
            reason="publication",
        )


def plan_publication(connection: Connection, settings: Settings, name: str) -> NewPublication:
    tables = publishable_tables(connection)
    selected = families(tables, lambda table: settings.selects(str(table)), settings.exclude_tables)
    return NewPublication(connection, name, selected)
