"""A value is the same in every format and mode, copied or streamed."""

from dataclasses import replace
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import pytest

from tests.support.memory_cluster import MemoryCluster, table
from tests.support.wire import UNCHANGED, delete, insert, numeric, pg_type, update
from walferry.consumer import UNAVAILABLE, BoundedList, Change, ColumnSchema, Interval, PgText
from walferry.records import PgType

ID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
MOOD = PgType(1, 'my "mood"', builtin=False, kind="e", labels=("sad", "so so"))
# A type, its SQL, PostgreSQL's text, and the value.
CASES = [
    ("bool", "bool", "t", True),
    ("int8", "int8", "-9223372036854775808", -(2**63)),
    ("float4", "float4", "0.1", 0.1),
    ("float4", "float4", "3.4028235e+38", 3.4028235e38),
    ("float8", "float8", "-Infinity", float("-inf")),
    (numeric(60, 2), "numeric(60,2)", "9" * 50 + ".10", Decimal("9" * 50 + ".10")),
    (numeric(3, -2), "numeric(3,-2)", "12300", Decimal("12300")),
    ("numeric", "numeric", "-0.000000001", Decimal("-0.000000001")),
    ("money", "money", "-$1,234.50", Decimal("-1234.50")),
    (pg_type("varchar", 24), "varchar(20)", "blåbær", "blåbær"),
    ("jsonb", "jsonb", '{"n": 0.10000000000000000001}', '{"n": 0.10000000000000000001}'),
    ("json[]", "json[]", '{"[1]",NULL}', ["[1]", None]),
    ("uuid", "uuid", ID, UUID(ID)),
    ("bytea", "bytea", r"\x00fbff", b"\x00\xfb\xff"),
    ("date", "date", "2024-02-29", date(2024, 2, 29)),
    ("date", "date", "-infinity", PgText("-infinity")),
    ("date", "date", "0001-12-31 BC", PgText("0001-12-31 BC")),
    ("date", "date", "12000-02-29", PgText("12000-02-29")),
    ("time", "time", "13:14:15.12", time(13, 14, 15, 120000)),
    ("time", "time", "24:00:00", PgText("24:00:00")),
    ("timetz", "timetz", "13:14:15+00", time(13, 14, 15, tzinfo=UTC)),
    ("timestamp", "timestamp", "1969-12-31 23:59:59.999", datetime(1969, 12, 31, 23, 59, 59, 999000)),
    (pg_type("timestamp", 3), "timestamp(3)", "infinity", PgText("infinity")),
    ("timestamp", "timestamp", "0200-01-01 12:00:00.5 BC", PgText("0200-01-01 12:00:00.5 BC")),
    (
        "timestamptz",
        "timestamptz",
        "2024-02-29 11:14:15.000001+00",
        datetime(2024, 2, 29, 11, 14, 15, 1, UTC),
    ),
    ("timestamptz", "timestamptz", "12000-01-01 00:00:00+00", PgText("12000-01-01 00:00:00+00")),
    ("interval", "interval", "-00:00:00.25", Interval(0, 0, -250000)),
    ("hstore", "hstore", '"a"=>"1", "b"=>NULL', {"a": "1", "b": None}),
    (pg_type("vector", 2), "vector(2)", "[0.5,2]", [0.5, 2.0]),
    ("sparsevec", "sparsevec", "{1:0.5,3:2}/5", "{1:0.5,3:2}/5"),
    (pg_type("bit", 4), "bit(4)", "0101", "0101"),
    (pg_type("bit", 1), "bit(1)", "0", "0"),
    ("point", "point", "(1.5,2)", "(1.5,2)"),
    ("circle", "circle", "<(1,2),3>", "<(1,2),3>"),
    ("line", "line", "{1,2,3}", "{1,2,3}"),
    ("box", "box", "(3,4),(1,2)", "(3,4),(1,2)"),
    ("path", "path", "((1,2),(3,4))", "((1,2),(3,4))"),
    ("lseg", "lseg", "[(1,2),(3,4)]", "[(1,2),(3,4)]"),
    ("polygon", "polygon", "((0,0),(1,0),(1,1))", "((0,0),(1,0),(1,1))"),
    (pg_type("geometry", 3857 << 8 | 1 << 2 | 2), "geometry(PointZ,3857)", "01AB", "01AB"),
    ("date[]", "date[]", "{2024-02-29,NULL,infinity}", [date(2024, 2, 29), None, PgText("infinity")]),
    ("int4[]", "int4[]", "[0:1]={7,8}", BoundedList([7, 8], "[0:1]")),
    ("text[]", "text[]", "{[0:1]=}", ["[0:1]="]),
    ("pg_lsn", "pg_lsn", "0/16B3748", "0/16B3748"),
    (MOOD, '"my ""mood"""', "so so", "so so"),
]
DEBEZIUM = {"compat": "debezium", "unknown_types": "text"}
SETTINGS = [
    {},
    {
        "envelope": "flat",
        "flat_fields": "op",
        "json_mode": "embedded",
        "hstore_mode": "map",
        "binary_mode": "hex",
    },
    {"format": "json-with-schema", "time_mode": "isostring", "binary_mode": "base64-url-safe"},
    {"format": "avro"},
    {"format": "avro", "envelope": "flat", "key_format": "json", "hstore_mode": "map"},
    {"format": "protobuf"},
    {"unknown_types": "bytes", "binary_mode": "base64"},
    DEBEZIUM,
    DEBEZIUM | {"format": "avro", "unknown_types": "bytes"},
    DEBEZIUM | {"format": "protobuf", "decimal_mode": "string", "time_mode": "connect"},
]


def publish(settings, **types):
    cluster = MemoryCluster(**{"unchanged_toast": "placeholder"} | settings)
    cluster.carry(table(id="int4", **types))
    return cluster


def comparable(value):
    """Equal numbers may differ in their trailing zeros, but no value may differ in its type."""
    return (value,) if isinstance(value, Decimal) else repr(value)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_each_type_gives_the_same_value_in_every_format_and_mode(follow, settings):
    cluster = publish(settings, **{f"c{index}": case[0] for index, case in enumerate(CASES)})
    texts = [case[2] for case in CASES]
    cluster.copy(1, "\t".join(["1", *(text.replace("\\", "\\\\") for text in texts)]))
    cluster.transact(insert(1, *texts), insert(2, *[None] * len(CASES)))
    announced, copied, streamed, nulls = follow(cluster)
    assert [column.type.sql for column in announced.new.columns[1:]] == [case[1] for case in CASES]
    assert list(map(comparable, streamed.values[1:])) == [comparable(case[3]) for case in CASES]
    assert repr(copied.values) == repr(streamed.values)
    assert nulls.values == (2, *[None] * len(CASES))


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_an_unchanged_large_value_is_unavailable_whatever_its_type(follow, settings):
    kinds = ("text", "bytea", "numeric", "jsonb", "hstore", "vector", "sparsevec", "polygon", "varbit")
    kinds += ("int4[]", "bool[]", "uuid[]", "text[]", "date[]", "jsonb[]")
    cluster = publish(settings, **{f"c{index}": kind for index, kind in enumerate(kinds)})
    cluster.transact(insert(1, *[None] * len(kinds)), update(1, *[UNCHANGED] * len(kinds)))
    change = follow(cluster)[-1]
    assert (change.partial, change.values) == (True, (1, *[UNAVAILABLE] * len(kinds)))


@pytest.mark.parametrize("settings", [{}, {"format": "avro"}, DEBEZIUM | {"decimal_mode": "string"}], ids=str)
def test_as_text_a_value_is_postgresqls_input(follow, settings):
    cluster = publish(settings, a="numeric", b="date", c="interval", d="vector", e="uuid[]", f="bytea")
    cluster.transact(insert(1, "-Infinity", "0200-01-01 BC", "00:00:01", "[1,2]", f"{{{ID}}}", r"\x01"))
    expected = (
        1,
        "-Infinity",
        "0200-01-01 BC",
        "0 months +0 days +0 hours +0 minutes +1.000000 seconds",
        "[1,2]",
        [ID],
        b"\1",
    )
    assert follow(cluster, text=True)[-1].values == expected


def test_names_that_json_escapes_are_read_and_hidden_columns_are_text_or_absent(follow):
    settings = {
        "exclude_columns": "*.ssn",
        "hash_columns": "*.pin",
        "hash_key": "k",
        "mask_columns": "*.card=2",
    }
    cluster = publish(settings, **{'a"\\\n': "date"}, ssn="text", pin="int4", card="int8")
    cluster.transact(insert(1, "2024-02-29", "secret", 1234, 5))
    change = follow(cluster)[-1]
    assert [(each.number, each.type.sql) for each in change.table.columns] == [
        (1, "int4"),
        (2, "date"),
        (4, "text"),
        (5, "text"),
    ]
    assert (change.row['a"\\\n'], change.row["card"], len(change.row["pin"])) == (date(2024, 2, 29), "**", 64)
    assert b"ssn" not in cluster.schema_records[0][2]


def test_a_keyless_row_is_found_by_its_old_values(follow):
    cluster = MemoryCluster()
    cluster.carry(table(key=(), full=True))
    cluster.transact(insert(1, "a"), insert(1, "a"), update(1, "b", old=(1, "a")), delete(old=(1, "a")))
    assert follow(cluster)[-1].old_row == {"id": 1, "v": "a"}
    assert follow.replica.rows("t") == [(1, "b")]


def test_each_row_of_a_change_has_its_own_bounds_and_only_such_records_have_the_header(follow):
    cluster = MemoryCluster(partitions=1)
    nested = replace(pg_type("int4[]"), element=pg_type("int4[]"))
    cluster.carry(table(key=(), full=True, a="int4[]", b=nested))
    plain, bounded = ("{1}", '{"{2}"}'), ("[0:0]={1}", '{"[5:5]={2}"}')
    cluster.copy(1, "\t".join(plain), "\t".join(bounded))
    cluster.transact(update(*plain, old=bounded), update(*bounded, old=plain), delete(old=plain))
    announced, *changes = follow(cluster)

    def texts(values):
        return values and tuple(map(ColumnSchema.text, announced.new.columns, values))

    assert [(texts(each.old_values), texts(each.values)) for each in changes] == [
        (None, ("{1}", '{"{2}"}')),
        (None, bounded),
        (bounded, plain),
        (plain, bounded),
        (plain, None),
    ]
    [log] = cluster.logs[announced.new.topic]
    assert [len(record.headers()) for record in log] == [1, 2, 2, 2, 1]


@pytest.mark.parametrize("settings", [{"consumer_metadata": False}, {"hash_columns": "public.t.a"}], ids=str)
def test_no_bounds_are_published_for_plain_consumers_or_of_a_hidden_column(settings):
    cluster = publish({"hash_key": "k" * 32} | settings, a="int4[]")
    [(_, _, _, headers)] = cluster.encode(insert(1, "[0:0]={1}"))
    assert "__walferry.bounds" not in dict(headers or ())


def test_a_value_alone_in_its_table_is_the_same_as_beside_one_that_python_cannot_hold(follow):
    """A table's first such value ends the use of its faster decoder."""
    cluster = MemoryCluster()
    for oid, (kind, _, text, _) in enumerate(CASES, 1):
        cluster.carry(table(f"public.t{oid}", oid=oid, id="int4", v=kind))
        cluster.transact(insert(1, text, oid=oid))
    found = [event.values[1] for event in follow(cluster) if isinstance(event, Change)]
    assert list(map(comparable, found)) == [comparable(case[3]) for case in CASES]
