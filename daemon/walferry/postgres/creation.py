"""Creating a missing publication from WALFERRY_TABLES."""

from collections.abc import Iterator

from psycopg import errors, sql

from walferry.errors import SetupError
from walferry.fixes import Command, Fix
from walferry.postgres.connections import Connection
from walferry.postgres.publishable import families, identity_findings, publishable_tables
from walferry.replication.publications import Leaf, PlannedTable
from walferry.settings import Settings


class NewPublication:
    """What creating the publication would do. Nothing is changed before `create`."""

    def __init__(self, connection: Connection, settings: Settings, name: str) -> None:
        self._connection, self._name = connection, name
        self._families = families(
            publishable_tables(connection),
            lambda table: settings.selects(str(table)),
            settings.exclude_tables,
        )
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
