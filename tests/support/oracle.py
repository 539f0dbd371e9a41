"""Judges topics and mirrors by plain SELECT on the source. It uses none of walferry's code.

Each function returns its complaints, and none if all is well. The tables are in the schema `public`, and the
records have the default format.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tests.support.daemon import Pipeline
from tests.support.kafka import Record
from tests.support.mirror import Row, as_text, column_types, differences, select, table_rows
from tests.support.mirroring import DuckFile
from tests.support.postgres import Database

_PRIMARY_KEY = """
    SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey)
    WHERE indrelid = %s::regclass AND indisprimary
"""
_DUCKDB_TEXT = {"BLOB": r"'\x' || lower(hex({0}))", "BOOLEAN": "left({0}::VARCHAR, 1)"}


class Source:
    """What SELECT gives for some tables at one moment, without the columns that are called `hidden`."""

    def __init__(self, db: Database, tables: Iterable[str], hidden: Collection[str] = ()) -> None:
        self._hidden = hidden
        self._types, self._keys, self._as_records, self._as_text = {}, {}, {}, {}
        for table in tables:
            self._types[table] = column_types(db, table)
            self._keys[table] = {name for (name,) in db.rows(_PRIMARY_KEY, [table])}
            self._as_records[table] = table_rows(db, table)
            self._as_text[table] = _postgres_rows(db, table, self._types[table])

    def complaints_of_topics(self, pipeline: Pipeline) -> dict[str, str]:
        records = defaultdict(list)
        for record in pipeline.kafka.scan_all([pipeline.topic(table) for table in self._types]):
            records[record.topic].append(record)
        found = {table: self._judge_topic(table, records[pipeline.topic(table)]) for table in self._types}
        return {table: complaint for table, complaint in found.items() if complaint}

    def complaints_of_mirror(self, target: Database | DuckFile) -> dict[str, str]:
        """A table that the mirror calls inconsistent gets a complaint too."""
        if isinstance(target, DuckFile):
            held = self._by_value(_duckdb_tables(target, self._types))
            wanted = self._by_value(self._as_text)
        else:
            held, wanted = _postgres_tables(target, self._types), self._as_text
        reasons = dict(target.rows("SELECT table_name, inconsistent FROM walferry.mirror_tables"))
        found = {
            table: self._judge_mirror(table, held.get(table), wanted[table], reasons.get(table))
            for table in self._types
        }
        return {table: complaint for table, complaint in found.items() if complaint}

    def _by_value(self, tables: Mapping[str, list[Row]]) -> dict[str, list[Row]]:
        """Without the zeros that end a numeric, since DuckDB gives a whole column one scale."""
        return {
            table: [{name: self._trimmed(table, name, row[name]) for name in row} for row in rows]
            for table, rows in tables.items()
        }

    def _trimmed(self, table: str, column: str, value: Any) -> Any:
        has_fraction = self._types[table].get(column) == "numeric" and "." in (value or "")
        return value.rstrip("0").rstrip(".") if has_fraction else value

    def _judge_topic(self, table: str, records: Sequence[Record]) -> str | None:
        key = self._keys[table]
        if not key:
            return self._judge_changes(table, records)
        last: dict[bytes | None, Record] = {}
        for record in records:
            if last.get(record.raw_key, record).partition != record.partition:
                return f"has the key {record.key} in two partitions"
            last[record.raw_key] = record
        live = [record for record in last.values() if record.after]
        for record in live:
            if record.key != {name: record.after.get(name) for name in key}:
                return f"has the row {record.after} under the key {record.key}"
        return self._compare([record.after for record in live], self._as_records[table])

    def _judge_changes(self, table: str, records: Sequence[Record]) -> str | None:
        """The rows of a table without a key are what its changes since the last truncate record add up to."""
        start = max((place + 1 for place, record in enumerate(records) if record.op == "t"), default=0)
        rows = []
        for record in records[start:]:
            if record.op in ("u", "d"):
                before = self._shown(record.value["before"])
                if before not in rows:
                    return f"changes the row {before}, which it does not have"
                rows.remove(before)
            if record.after:
                rows.append(self._shown(record.after))
        return self._compare(rows, self._as_records[table])

    def _judge_mirror(
        self, table: str, rows: list[Row] | None, wanted: list[Row], reason: str | None
    ) -> str | None:
        if rows is None:
            return "is missing"
        if reason:
            return f"is called inconsistent: {reason}"
        if names := {name for row in rows for name in row.keys() ^ self._types[table].keys()} - {
            *self._hidden
        }:
            return f"and its source do not both have the columns {sorted(names)}"
        return self._compare(rows, wanted)

    def _compare(self, held: Iterable[Row], wanted: Iterable[Row]) -> str | None:
        missing, extra = differences(map(self._shown, held), map(self._shown, wanted))
        if not missing and not extra:
            return None
        missing_row, extra_row = (json.loads(min(rows, default="{}")) for rows in (missing, extra))
        return (
            f"lacks {len(missing)} rows, such as {_apart(missing_row, extra_row)},"
            f" and has {len(extra)} too many, such as {_apart(extra_row, missing_row)}"
        )

    def _shown(self, row: Row) -> Row:
        """Nulls are left out, since a field that an old record lacks reads as null."""
        shown = {name: value for name, value in row.items() if value is not None and name not in self._hidden}
        return {name: _whole_as_int(value) for name, value in shown.items()}


def topics_that_hold(pipeline: Pipeline, text: str) -> set[str]:
    """Those of the pipeline's topics that have this text anywhere, even in a record that was aborted."""
    topics = [name for name in pipeline.kafka.topics() if name.startswith(pipeline.name)]
    return {
        record.topic
        for record in pipeline.kafka.scan_all(topics, "read_uncommitted")
        if any(
            text.encode() in (part or b"")
            for part in (record.raw_key, record.raw_value, *record.headers.values())
        )
    }


def _whole_as_int(value: Any) -> Any:
    """In JSON, 1.0 and 1 are the same number."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _apart(row: Row, other: Row) -> dict[str, str]:
    """The start of each value in which a row differs from the other."""
    return {name: repr(value)[:60] for name, value in row.items() if other.get(name) != value}


def _postgres_rows(db: Database, table: str, types: Mapping[str, str]) -> list[Row]:
    rows = select(db, table, {name: as_text(kind) for name, kind in types.items()})
    return [{name: _plain(value, types[name]) for name, value in row.items()} for row in rows]


def _postgres_tables(db: Database, tables: Collection[str]) -> dict[str, list[Row]]:
    existing = {name for (name,) in db.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")}
    return {table: _postgres_rows(db, table, column_types(db, table)) for table in existing & {*tables}}


def _duckdb_tables(file: DuckFile, types: Mapping[str, Mapping[str, str]]) -> dict[str, list[Row]]:
    """Each value as PostgreSQL would write it. `types` has the source's types, by table and column."""
    expressions, held = defaultdict(dict), {}
    with file.connect() as duck:
        duck.execute("SET TimeZone = 'UTC'")
        columns = (
            "SELECT table_name, column_name, data_type FROM duckdb_columns() WHERE schema_name = 'public'"
        )
        for table, name, kind in duck.execute(columns).fetchall():
            text = "to_json({0})" if kind.endswith("]") else _DUCKDB_TEXT.get(kind, "{0}::VARCHAR")
            expressions[table][name] = text.format(f'"{name}"')
        for table in expressions.keys() & types.keys():
            rows = duck.execute(
                f"SELECT {', '.join(expressions[table].values())} FROM public.{table}"
            ).fetchall()
            held[table] = [
                {
                    name: _plain(value, types[table].get(name, "text"))
                    for name, value in zip(expressions[table], row, strict=True)
                }
                for row in rows
            ]
    return held


def _plain(value: Any, kind: str) -> Any:
    """One spelling for a float, and a list of texts for an array, which DuckDB gives as JSON."""
    if isinstance(value, str) and kind in ("float4", "float8"):
        return repr(float(value))
    if isinstance(value, str) and kind.startswith("_") and value.startswith("["):
        return json.loads(value, parse_int=str, parse_float=str)
    return value
