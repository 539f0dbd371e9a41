"""The mirror's own two tables in the target: the consumer's place, and the list of mirrored tables.

They are written in the same transaction as the rows, which is what makes a mirror exactly-once. Both have a
primary key, so they can be updated in a target that is itself published.
"""

from typing import Any

from pydantic import TypeAdapter

from walferry.consumer import OutageError
from walferry.mirror.databases.database import TargetDatabase
from walferry.mirror.model.shapes import TargetTable

SCHEMA, PLACES, TABLES = "walferry", "mirror_places", "mirror_tables"
_SHAPE = TypeAdapter(TargetTable)


class Bookkeeping:
    """Reads and writes one pipeline's rows in those tables, within the database's open transaction."""

    def __init__(self, database: TargetDatabase, pipeline: str) -> None:
        self._database, self.pipeline = database, pipeline
        self._places, self._tables = (database.sql_name(SCHEMA, name) for name in (PLACES, TABLES))
        self._exists = False
        self.place: str | None = None
        self.tables: dict[int, TargetTable] = {}
        self._reasons: dict[int, str | None] = {}

    def load(self) -> None:
        """Reads the place and the tables. It writes nothing, as the target may turn out to be the source."""
        self.place, self.tables, self._reasons = None, {}, {}
        self._exists = self._database.exists(SCHEMA, PLACES)
        if not self._exists:
            return
        for (place,) in self._select(f"place FROM {self._places}"):
            self.place = place
        for table_id, shape, reason in self._select(f"id, shape, inconsistent FROM {self._tables}"):
            self.tables[table_id], self._reasons[table_id] = _SHAPE.validate_json(shape), reason

    def store(self, table: TargetTable) -> None:
        self._create()
        self._database.modify(
            f"INSERT INTO {self._tables} VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (pipeline, id) DO UPDATE"
            " SET schema_name = $3, table_name = $4, shape = $6",
            [self.pipeline, table.id, table.schema, table.name, None, _SHAPE.dump_json(table).decode()],
        )
        self.tables[table.id] = table

    def store_for_restart(self, table: TargetTable, reason: str) -> None:
        """Stores the table as frozen, for the next mirror to find. `store` undoes that."""
        self.store(table.frozen(reason))
        self.store_reason(table, reason)
        self.tables[table.id] = table

    def forget(self, table: TargetTable) -> None:
        self._database.modify(
            f"DELETE FROM {self._tables} WHERE pipeline = $1 AND id = $2", [self.pipeline, table.id]
        )
        del self.tables[table.id]
        self._reasons.pop(table.id, None)

    def reason(self, table: TargetTable) -> str | None:
        """Why the table may differ from its source, as readers of the target are told."""
        return self._reasons.get(table.id)

    def store_reason(self, table: TargetTable, reason: str | None) -> None:
        update = f"UPDATE {self._tables} SET inconsistent = $3 WHERE pipeline = $1 AND id = $2"
        self._database.modify(update, [self.pipeline, table.id, reason])
        self._reasons[table.id] = reason

    def store_place(self, place: str) -> None:
        """Stores the place, and raises OutageError if the stored one has changed since it was read.

        So even if the lock fails to keep two mirrors apart, only one of them can commit.
        """
        self._create()
        if self.place is None:
            statement = f"INSERT INTO {self._places} VALUES ($1, $2) ON CONFLICT DO NOTHING"
            stored = self._database.modify(statement, [self.pipeline, place])
        else:
            statement = f"UPDATE {self._places} SET place = $2 WHERE pipeline = $1 AND place = $3"
            stored = self._database.modify(statement, [self.pipeline, place, self.place])
        if not stored:
            raise OutageError("something else changed the mirror's place in the target", reason="target")
        self.place = place

    def _select(self, what: str) -> list[tuple[Any, ...]]:
        return self._database.execute(f"SELECT {what} WHERE pipeline = $1", [self.pipeline])

    def _create(self) -> None:
        if self._exists:
            return
        self._database.create_schema(SCHEMA)
        self._database.execute(
            f"CREATE TABLE IF NOT EXISTS {self._places} (pipeline text PRIMARY KEY, place text NOT NULL)"
        )
        self._database.execute(f"""
            CREATE TABLE IF NOT EXISTS {self._tables} (
                pipeline text, id bigint, schema_name text NOT NULL, table_name text NOT NULL,
                inconsistent text, shape text NOT NULL, PRIMARY KEY (pipeline, id)
            )""")
        self._exists = True
