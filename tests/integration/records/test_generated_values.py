"""PostgreSQL renders generated values of each type, and says what the copy and the stream must hold."""

import base64
import json
import math
import struct
from decimal import Decimal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.integration.records.capture import capturing, copied, streamed
from tests.support.wire import planner

TEXT = st.text(
    st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from('"\\{},\t\n N'), max_size=30
)
ELEMENT = st.none() | TEXT | st.sampled_from(["NULL", "null", "\\N", ""])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
CLOCK = st.times() | st.times().map(
    lambda clock: clock.replace(microsecond=clock.microsecond // 10**5 * 10**5)
)
FEW = st.sampled_from([0, 1, -1, 12])  # PostgreSQL leaves out a zero, and puts a one in the singular


def bits(count):
    return st.integers(-(2 ** (count - 1)), 2 ** (count - 1) - 1)


def decimals(digits, places):
    return st.integers(1 - 10**digits, 10**digits - 1).map(lambda number: f"{number}e{-places}")


def julian_days(last):
    return (st.integers(1, last) | st.integers(1_700_000, 2_500_000)).map("J{}".format)


def moments(zone=""):
    return st.builds(lambda day, clock: f"{day} {clock}{zone}", julian_days(109_000_000), CLOCK)


def grids(element):
    return st.integers(1, 3).flatmap(
        lambda width: st.lists(st.lists(element, min_size=width, max_size=width), max_size=3)
    )


def iso_date(value):
    year = f"(extract(year FROM {value}) + (extract(year FROM {value}) < 0)::int)"
    digits = f"lpad(abs({year})::text, greatest(4, length(abs({year})::text)), '0')"
    sign = f"CASE WHEN {year} < 0 THEN '-' WHEN {year} > 9999 THEN '+' ELSE '' END"
    return f"{sign} || {digits} || substring({value}::text FROM '-..-..')"


def micros(value):
    days = f"({value}::date - '1970-01-01')::bigint"
    return f"{days} * 86400000000 + (extract(epoch FROM {value}::time) * 1e6)::bigint"


# Each column's type, its values, and SQL for what the default format and Avro's logical types must hold.
COLUMNS = {
    "flag": ("bool", st.booleans(), "flag", "flag"),
    "small": ("int2", bits(16), "small", "small"),
    "big": ("int8", bits(64), "big", "big"),
    "single": ("float4", st.floats(width=32).map(repr), "single::float8", "single::float8"),
    "double": ("float8", st.floats().map(repr), "double", "double"),
    "cents": ("numeric(12,2)", decimals(12, 2), "cents::text", "cents * 100"),
    "long": ("numeric(60,25)", decimals(60, 25), "long::text", "long * 1e25"),
    "free": ("numeric", st.integers(-40, 40).flatmap(lambda n: decimals(30, n)), "free::text", "free::text"),
    "cash": (
        "money",
        bits(64).map(lambda n: str(Decimal(n) / 100)),
        "cash::numeric::text",
        "cash::numeric * 100",
    ),
    "words": ("text", TEXT, "words", "words"),
    "raw": ("bytea", st.binary(max_size=40), "raw", "raw"),
    "ref": ("uuid", st.uuids(), "ref::text", "ref::text"),
    "doc": ("json", JSON.map(lambda value: json.dumps(value, indent=1)), "doc::text", "doc::text"),
    "tree": ("jsonb", JSON.map(json.dumps), "tree::text", "tree::text"),
    "host": ("inet", st.ip_addresses().map(str), "host(host)", "host(host)"),
    "day": ("date", julian_days(2_147_483_493), iso_date("day"), "day - '1970-01-01'"),
    "clock": ("time", CLOCK.map(str), "clock::text", "extract(epoch FROM clock) * 1e6"),
    "local": ("timestamp", moments(), f"{iso_date('local')} || 'T' || local::time", micros("local")),
    "zoned": (
        "timestamptz",
        moments("-03:30"),
        f"""{iso_date("zoned")} || to_char(zoned, '"T"HH24:MI:SS.US"Z"')""",
        micros("zoned"),
    ),
    "list": ("text[]", st.lists(ELEMENT, max_size=4), "to_json(list)", "to_json(list)"),
    "counts": ("int8[]", st.lists(st.none() | bits(64), max_size=70), "to_json(counts)", "to_json(counts)"),
    "grid": ("text[]", grids(ELEMENT), "to_json(grid)", None),
    "span": (
        "interval",
        st.builds("{} mons {} days {} us".format, FEW | bits(32), FEW | bits(32), FEW | bits(53)),
        None,
        None,
    ),
}
ROWS = st.lists(
    st.fixed_dictionaries({name: st.none() | column[1] | column[1] for name, column in COLUMNS.items()}),
    min_size=1,
    max_size=4,
)


@pytest.fixture(scope="module")
def source(postgres):
    db = postgres.create_database()
    columns = ", ".join(f"{name} {column[0]}" for name, column in COLUMNS.items())
    db.execute(f"CREATE TABLE t (id serial PRIMARY KEY, {columns}); CREATE PUBLICATION app FOR TABLE t")
    with capturing(db) as capture, db.connect(options="-c TimeZone=UTC") as connection:
        yield connection, capture
    db.drop()


def comparable(name, value):
    """Floats by their bits, and bytes and decimals in one form whatever the format."""
    kind = COLUMNS[name][0]
    if kind.startswith("float"):
        return (
            "NaN" if math.isnan(float(value)) else struct.pack("f" if kind == "float4" else "d", float(value))
        )
    if kind == "bytea":
        return base64.b64decode(value, validate=True) if isinstance(value, str) else value
    return int.from_bytes(value, signed=True) if isinstance(value, bytes) else value


def published(plans, tables, frames):
    """The rows, once it is sure that copying and streaming gave the same bytes for them."""
    from_copy, from_stream = copied(plans, tables), streamed(plans, frames)
    assert from_copy == from_stream
    return [plans.plan(tables[0][0]).row(record[2]) for record in from_copy]


@settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(rows=ROWS)
def test_copied_and_streamed_values_are_equal_and_right(source, rows):
    connection, capture = source
    connection.execute("TRUNCATE t")
    values = ", ".join(f"%({name})s::{column[0]}" for name, column in COLUMNS.items())
    connection.cursor().executemany(f"INSERT INTO t VALUES (DEFAULT, {values})", rows)
    tables, frames = capture.copy(), capture.stream()

    in_json = published(planner(envelope="flat"), tables, frames)
    in_avro = published(planner(envelope="flat", format="avro", exclude_columns="*.grid"), tables, frames)
    for found, oracle in ((in_json, 2), (in_avro, 3)):
        expressions = {name: column[oracle] for name, column in COLUMNS.items() if column[oracle]}
        expected = connection.execute(
            f"SELECT {', '.join(expressions.values())} FROM t ORDER BY id"
        ).fetchall()
        for row, cells in zip(found, expected, strict=True):
            assert {name: comparable(name, row[name]) for name in expressions if name in row} == {
                name: comparable(name, cell)
                for name, cell in zip(expressions, cells, strict=True)
                if cell is not None
            }
    for row in in_json:
        query = "SELECT %s::interval::text IS NOT DISTINCT FROM span::text FROM t WHERE id = %s"
        assert connection.execute(query, [row.get("span"), row["id"]]).fetchone() == (True,)
