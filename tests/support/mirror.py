"""Whether a folded topic equals its table, judged without any of walferry's code."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from psycopg.sql import SQL, Identifier

from tests.support.kafka import Record
from tests.support.postgres import Database

Row = dict[str, Any]

# How a column of each type looks in the default format. Any other type is its text.
_SAME_AS_POSTGRES_JSON = ["bool", "int2", "int4", "int8", "float4", "float8", "date", "time", "timestamp"]
_RENDERINGS = {
    **dict.fromkeys([*_SAME_AS_POSTGRES_JSON, "_bool", "_int2", "_int4", "_int8", "_text", "bpchar"], "{}"),
    "timestamptz": """to_char({} AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')""",
    "bytea": r"replace(encode({}, 'base64'), E'\n', '')",
}


def fold(records: Iterable[Record]) -> list[Row]:
    """The rows held by a consumer that keeps each key's last record, or applies a keyless table's changes."""
    keyed: dict[bytes, Row | None] = {}
    keyless: list[Row] = []
    for record in records:
        if record.op == "t":
            keyed.clear()
            keyless.clear()
        elif record.raw_key is not None:
            keyed[record.raw_key] = record.after
        else:
            if record.op in ("u", "d"):
                keyless.remove(record.value["before"])
            if record.after is not None:
                keyless.append(record.after)
    return keyless + [row for row in keyed.values() if row is not None]


def table_rows(
    db: Database, table: str, columns: Sequence[str] | None = None, where: str = "true"
) -> list[Row]:
    """The table's rows in the default format. `table` and `where` are SQL."""
    types = db.rows(
        """SELECT attname, typname FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
           WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum""",
        [table],
    )
    rendered = SQL(", ").join(
        SQL(_RENDERINGS.get(kind, "{}::text")).format(Identifier(name)) + SQL(" AS ") + Identifier(name)
        for name, kind in types
        if columns is None or name in columns
    )
    query = SQL("SELECT row_to_json(_row.*) FROM (SELECT {} FROM {} WHERE {}) _row")
    return [row for (row,) in db.rows(query.format(rendered, SQL(table), SQL(where)))]


def differences(in_topic: Iterable[Row], in_table: Iterable[Row]) -> tuple[list[str], list[str]]:
    """The rows, as JSON, that only the table has, and those that only the topic has."""
    topic, table = Counter(map(_canonical, in_topic)), Counter(map(_canonical, in_table))
    return list((table - topic).elements()), list((topic - table).elements())


def assert_same_rows(in_topic: Iterable[Row], in_table: Iterable[Row]) -> None:
    missing, extra = differences(in_topic, in_table)
    if missing or extra:
        raise AssertionError(
            f"{len(missing)} rows are only in the table, such as {[row[:200] for row in missing[:5]]}\n"
            f"{len(extra)} rows are only in the topic, such as {[row[:200] for row in extra[:5]]}"
        )


def _canonical(row: Row) -> str:
    return json.dumps(row, sort_keys=True)
