"""The mirror's own tables in the target: its place, the mirrored tables, and what it knows of them.

They are written in the same transaction as the rows, which is what makes a mirror exactly-once. Each has a
primary key, so they can be updated in a target that is itself published.
"""

from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter

from walferry.check_schedule import LastCheck
from walferry.consumer import OutageError
from walferry.mirror.databases.database import TargetDatabase
from walferry.mirror.model.shapes import TargetTable
from walferry.mirror.options import MirrorOptions

SCHEMA, PLACES, TABLES = "walferry", "mirror_places", "mirror_tables"
NOTES, GAPS, CHECKS = "mirror_notes", "mirror_history_gaps", "mirror_checks"
OWN_TABLES = {
    PLACES: "pipeline text PRIMARY KEY, place text NOT NULL",
    TABLES: """pipeline text, id bigint, schema_name text NOT NULL, table_name text NOT NULL,
        inconsistent text, shape text NOT NULL, PRIMARY KEY (pipeline, id)""",
    NOTES: "pipeline text, name text, note text NOT NULL, PRIMARY KEY (pipeline, name)",
    GAPS: """schema_name text, table_name text, gap_from timestamptz, gap_to timestamptz,
        reason text NOT NULL, PRIMARY KEY (schema_name, table_name, gap_from)""",
    CHECKS: """pipeline text, id bigint, checked_at timestamptz NOT NULL, differences bigint,
        bytes bigint NOT NULL, awaits_repair boolean NOT NULL, PRIMARY KEY (pipeline, id)""",
}
_SHAPE, _OPTIONS = TypeAdapter(TargetTable), TypeAdapter(MirrorOptions)


class Bookkeeping:
    """Reads and writes one pipeline's rows in those tables, within the database's open transaction."""

    def __init__(self, database: TargetDatabase, pipeline: str) -> None:
        self._database, self.pipeline = database, pipeline
        self._places, self._tables = (database.sql_name(SCHEMA, name) for name in (PLACES, TABLES))
        self._notes, self._gaps, self._checks = (
            database.sql_name(SCHEMA, name) for name in (NOTES, GAPS, CHECKS)
        )
        self._existing: set[str] = set()
        self.place: str | None = None
        self.tables: dict[int, TargetTable] = {}
        self._reasons: dict[int, str | None] = {}

    def load(self, only: int | None = None) -> None:
        """Reads the place, and all tables or only one. It writes nothing, as the target may be the source."""
        self.place, self.tables, self._reasons = None, {}, {}
        self._existing = {name for name in OWN_TABLES if self._database.exists(SCHEMA, name)}
        if PLACES not in self._existing:
            return
        for (place,) in self._select(f"place FROM {self._places}"):
            self.place = place
        condition = "true" if only is None else f"id = {only}"
        for table_id, shape, reason in self._select(
            f"id, shape, inconsistent FROM {self._tables}", condition
        ):
            self.tables[table_id], self._reasons[table_id] = _SHAPE.validate_json(shape), reason

    def choose(self, pipelines: Sequence[str]) -> None:
        """Of several pipelines, takes the one under whose name the place is stored, or the first."""
        for name in (*pipelines, pipelines[0]):
            self.pipeline = name
            self.load(only=0)
            if self.place is not None:
                return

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

    # Notes, which only walferry reads

    def notes(self, prefix: str) -> list[str]:
        if NOTES not in self._existing:
            return []
        return [
            note for (note,) in self._select(f"note FROM {self._notes}", f"starts_with(name, '{prefix}')")
        ]

    def store_note(self, name: str, note: str) -> None:
        self._create()
        self._database.modify(
            f"INSERT INTO {self._notes} VALUES ($1, $2, $3)"
            " ON CONFLICT (pipeline, name) DO UPDATE SET note = $3",
            [self.pipeline, name, note],
        )

    def forget_note(self, name: str) -> None:
        statement = f"DELETE FROM {self._notes} WHERE pipeline = $1 AND name = $2"
        self._database.modify(statement, [self.pipeline, name])

    def options(self) -> MirrorOptions | None:
        """The arguments of the last mirror. Release 0.2.0 did not store them."""
        return next(map(_OPTIONS.validate_json, self.notes("options")), None)

    def store_options(self, options: MirrorOptions) -> None:
        self.store_note("options", _OPTIONS.dump_json(options).decode())

    # The gaps of histories

    def store_gap(self, history: TargetTable, begun: int, ended: int | None, reason: str) -> None:
        """The times are in microseconds. A gap that has begun already keeps its reason."""
        times = ", ".join(map(self._database.timestamp, (str(begun), "$4::bigint")))
        self._database.modify(
            f"INSERT INTO {self._gaps} VALUES ($1, $2, {times}, $3)"
            " ON CONFLICT (schema_name, table_name, gap_from) DO UPDATE SET gap_to = excluded.gap_to",
            [*history.location, reason, ended],
        )

    def move_gaps(self, before: TargetTable, after: TargetTable) -> None:
        self.forget_gaps(after)
        statement = f"UPDATE {self._gaps} SET schema_name = $3, table_name = $4"
        self._database.modify(
            f"{statement} WHERE schema_name = $1 AND table_name = $2", [*before.location, *after.location]
        )

    def forget_gaps(self, history: TargetTable) -> None:
        statement = f"DELETE FROM {self._gaps} WHERE schema_name = $1 AND table_name = $2"
        self._database.modify(statement, history.location)

    # Checks

    def last_checks(self) -> dict[int, LastCheck]:
        if CHECKS not in self._existing:
            return {}
        rows = self._select(f"id, date_part('epoch', checked_at), bytes FROM {self._checks}")
        return {table_id: LastCheck(at, size) for table_id, at, size in rows}

    def store_check(self, table_id: int, check: LastCheck, differences: int | None) -> None:
        """A table that differs awaits a repair. `differences` is None if it could not be compared."""
        self._create()
        time = self._database.timestamp(str(int(check.at * 1e6)))
        self._database.modify(
            f"""INSERT INTO {self._checks} AS c VALUES ($1, $2, {time}, $3, $4, $5)
                ON CONFLICT (pipeline, id) DO UPDATE SET checked_at = excluded.checked_at, differences = $3,
                    bytes = $4, awaits_repair = c.awaits_repair OR $5""",
            [self.pipeline, table_id, differences, check.size, bool(differences)],
        )

    def awaiting_repair(self) -> list[int]:
        if CHECKS not in self._existing:
            return []
        return [table_id for (table_id,) in self._select(f"id FROM {self._checks}", "awaits_repair")]

    def store_repair_begun(self, table_id: int) -> None:
        statement = f"UPDATE {self._checks} SET awaits_repair = false WHERE pipeline = $1 AND id = $2"
        self._database.modify(statement, [self.pipeline, table_id])

    def _select(self, what: str, condition: str = "true") -> list[tuple[Any, ...]]:
        return self._database.execute(f"SELECT {what} WHERE pipeline = $1 AND {condition}", [self.pipeline])

    def _create(self) -> None:
        if len(self._existing) == len(OWN_TABLES):
            return
        self._database.lock_creation()
        self._database.create_schema(SCHEMA)
        for name, columns in OWN_TABLES.items():
            if name not in self._existing:
                table = self._database.sql_name(SCHEMA, name)
                self._database.execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns})")
        self._existing = set(OWN_TABLES)
