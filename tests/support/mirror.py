"""Whether a folded topic equals its table, judged without any of walferry's code."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from psycopg.sql import SQL, Identifier

from tests.support.kafka import Record
from tests.support.postgres import Database

Row = dict[str, Any]

# How a column of each type looks in the default format. Any other type is its text.
_SAME_AS_POSTGRES_JSON = ["bool", "int2", "int4", "int8", "float4", "float8", "date", "time", "timestamp"]
_RENDERINGS = {
    **dict.fromkeys([*_SAME_AS_POSTGRES_JSON, "_bool", "_int2", "_int4", "_int8"], "{0}"),
    "timestamptz": """coalesce(
        to_char({0} AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'), {0}::text)""",
    "bytea": r"replace(encode({0}, 'base64'), E'\n', '')",
}
_COLUMNS = """
    WITH RECURSIVE typed AS (
        SELECT attnum, attname, atttypid AS type FROM pg_attribute
        WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT attnum, attname, typbasetype FROM typed JOIN pg_type ON oid = type WHERE typtype = 'd'
    )
    SELECT attname, typname FROM typed JOIN pg_type ON oid = type WHERE typtype <> 'd' ORDER BY attnum
"""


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


def column_types(db: Database, table: str) -> dict[str, str]:
    """The name of each column's type, or of its base type if it is a domain. An array's starts with `_`."""
    return dict(db.rows(_COLUMNS, [table]))


def as_text(kind: str) -> str:
    """SQL for what psql shows of a column, which a cast to text may not be. An array stays an array."""
    return "{0}::text[]" if kind.startswith("_") else "CASE WHEN num_nulls({0}) = 0 THEN concat({0}) END"


def select(db: Database, table: str, expressions: Mapping[str, str], where: str = "true") -> list[Row]:
    """The rows as JSON has them. In each column's expression, `{0}` stands for that column."""
    rendered = SQL(", ").join(
        SQL(expression).format(Identifier(name)) + SQL(" AS ") + Identifier(name)
        for name, expression in expressions.items()
    )
    query = SQL("SELECT row_to_json(_row.*) FROM (SELECT {} FROM {} WHERE {}) _row")
    return [row for (row,) in db.rows(query.format(rendered, SQL(table), SQL(where)))]


def table_rows(
    db: Database, table: str, columns: Sequence[str] | None = None, where: str = "true"
) -> list[Row]:
    """The table's rows in the default format. `table` and `where` are SQL."""
    expressions = {
        name: _RENDERINGS.get(kind, as_text(kind))
        for name, kind in column_types(db, table).items()
        if columns is None or name in columns
    }
    return select(db, table, expressions, where)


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
