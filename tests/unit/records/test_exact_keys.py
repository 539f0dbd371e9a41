"""Two rows never share a record's key: a value that the key's form would alter is refused."""

import pytest

from tests.support.wire import delete, encoder, insert, numeric, pg_type, run, table
from walferry.errors import UnpublishableError
from walferry.records import PgType

DEBEZIUM = {"compat": "debezium", "unknown_types": "text"}
ENUM = PgType(1, "mood", builtin=False, kind="e", labels=("", "glad"))
SHORTENED = {"truncate_columns": "*.id=3", "transforms": "key from id", "key_columns": "public.t=other"}

# The key's type, the settings, a value that is exact, one that is not, and what the fix names.
CASES = [
    ("int4[]", {}, "{1,2}", "[0:1]={1,2}", "ARRAY_MODE=text"),
    ("int4[]", {"transforms": "key extract id"}, "{1,2}", "[0:1]={1,2}", "ARRAY_MODE=text"),
    ("timestamp", {"time_mode": "connect"}, "2024-01-01 00:00:00.001", "2024-01-01 00:00:00.0011", "=iso"),
    (
        "timestamp",
        {"time_mode": "connect"},
        "0001-01-01 00:00:00.001 BC",
        "0001-01-01 00:00:00.0011 BC",
        "=iso",
    ),
    ("timestamp", {"time_mode": "logical"}, "infinity", "294247-01-10 04:00:54.775807", "=iso"),
    ("time", {"time_mode": "connect"}, "10:00:00", "10:00:00.0001", "TIME_MODE=iso"),
    ("time[]", {"time_mode": "connect"}, "{10:00:00}", "{10:00:00.0001}", "TIME_MODE=iso"),
    ("timetz", {"time_mode": "adaptive"}, "11:00:00+00", "12:00:00+01", "TIME_MODE=iso"),
    ("timetz", {"time_mode": "isostring"}, "00:00:00+00", "24:00:00+00", "TIME_MODE=iso"),
    (numeric(20, 0), {"decimal_mode": "double"}, 2**53, 2**53 + 1, "DECIMAL_MODE=string"),
    ("numeric", {"decimal_mode": "double"}, "0.10", "0.100000000000000000001", "DECIMAL_MODE=string"),
    ("numeric", {"decimal_mode": "double"}, "NaN", "1" + "0" * 400, "DECIMAL_MODE=string"),
    ("money", {"decimal_mode": "double"}, "$1,000.10", "$90,071,992,547,409,931.01", "DECIMAL_MODE=string"),
    (pg_type("money", 0), {"decimal_mode": "double"}, "$10.01", "$90,071,992,547,409.93", "=string"),
    (numeric(6, 2), DEBEZIUM, "0.00", "NaN", "DECIMAL_MODE=string"),
    ("numeric", DEBEZIUM, "0", "Infinity", "DECIMAL_MODE=string"),
    ("interval", DEBEZIUM, "30 days 10:30:00", "1 mon", "INTERVAL_MODE=string"),
    ("interval", DEBEZIUM, "infinity", "200000 days 00:00:00.000001", "INTERVAL_MODE=string"),
    ("varbit", DEBEZIUM, "1", "01", "HASH_COLUMNS"),
    (pg_type("varbit", 1), DEBEZIUM, "0", "", "HASH_COLUMNS"),
    (PgType(2, "_mood", builtin=False, element=ENUM), DEBEZIUM, "{NULL}", '{""}', "ARRAY_MODE=text"),
    ("int8", {"transforms": "key cast id=int32"}, 1, 2**32 + 1, "that cast"),
    ("int8", {"transforms": "key cast id=float64"}, 2**53, 2**53 + 1, "that cast"),
    ("int4", {"transforms": "cast id=boolean; key from id"}, 1, 2, "that cast"),
    ("text", {"transforms": "key cast id=int32"}, "1", "01", "that cast"),
    ("float8", {"transforms": "key cast id=int64"}, "0", "NaN", "that cast"),
    (numeric(6, 2), DEBEZIUM | {"transforms": "key cast id=int32"}, "1.00", "1.50", "that cast"),
    (
        "date",
        {"time_mode": "connect", "transforms": "key cast id=string"},
        "1970-01-01",
        "1969-01-01",
        "cast",
    ),
    ("text", SHORTENED, "abc", "abcd", "HASH_COLUMNS"),
]


def keyed_by(kind, **settings):
    return encoder(table(full=True, id=kind, other="int4"), **settings)


@pytest.mark.parametrize("key_format", ["json", "json-with-schema", "avro", "protobuf"])
@pytest.mark.parametrize(("kind", "settings", "exact", "altered", "fix"), CASES)
def test_a_key_is_exact_or_is_refused_with_the_fix(kind, settings, exact, altered, fix, key_format):
    stream = keyed_by(kind, key_format=key_format, **settings)
    [(_, key, _, _)] = run(stream, insert(exact, 1))
    assert key == stream.plans[1].copied([f"{exact}\t1\n".encode()], 1)[0][1]
    for attempt in (
        lambda: run(stream, insert(altered, 1)),
        lambda: run(stream, delete(old=(altered, 1))),
        lambda: stream.plans[1].copied([f"{altered}\t1\n".encode()], 1),
    ):
        with pytest.raises(UnpublishableError, match=fix) as caught:
            attempt()
        assert caught.value.reason == "unrepresentable"


@pytest.mark.parametrize(
    ("kind", "settings", "value", "key"),
    [
        ("int4[]", {}, "{1,2}", b'{"id":[1,2]}'),
        ("int4[]", {"array_mode": "text"}, "[0:1]={1,2}", b'{"id":"[0:1]={1,2}"}'),
        ("timestamp", {"time_mode": "connect"}, "1970-01-01 00:00:01.5", b'{"id":1500}'),
        (numeric(20, 2), {"decimal_mode": "double"}, "12.10", b'{"id":12.1}'),
        ("vector", {}, "[1,2]", b'{"id":[1.0,2.0]}'),
    ],
)
def test_an_exact_key_keeps_its_bytes(kind, settings, value, key):
    assert run(keyed_by(kind, **settings), insert(value, 1))[0][1] == key


def test_a_column_outside_the_key_may_be_rounded():
    stream = encoder(table(id="int4", v="numeric"), decimal_mode="double", envelope="flat")
    assert run(stream, insert(1, 2**53 + 1))[0][2] == b'{"id":1,"v":9.007199254740992E15}'


def test_a_printed_struct_refuses_text_that_passes_for_its_next_field():
    stream = encoder(table(key=("a", "b"), a="text", b="text"), key_format="string")
    assert run(stream, insert("x", "y,b=z"))[0][1] == b"Struct{a=x,b=y,b=z}"
    with pytest.raises(UnpublishableError, match="KEY_FORMAT=json"):
        run(stream, insert("x,b=y", "z"))


def test_a_bare_integer_key_refuses_a_rounded_time():
    settings = {"key_format": "long", "transforms": "key extract id", "time_mode": "connect"}
    stream = keyed_by("timestamp", **settings)
    assert run(stream, insert("1970-01-01 00:00:00.002", 1))[0][1] == (2).to_bytes(8)
    with pytest.raises(UnpublishableError, match="TIME_MODE=iso"):
        run(stream, insert("1970-01-01 00:00:00.0021", 1))


@pytest.mark.parametrize("altered", ["{null}", "{[1]}"])
def test_embedded_json_in_a_key_cannot_pass_for_a_null_or_a_dimension(altered):
    stream = keyed_by("jsonb[]", json_mode="embedded")
    assert [key for _, key, _, _ in run(stream, insert("{NULL}", 1), insert("{{1}}", 1))] == [
        b'{"id":[null]}',
        b'{"id":[[1]]}',
    ]
    with pytest.raises(UnpublishableError, match="JSON_MODE=string"):
        run(stream, insert(altered, 1))


def test_a_step_cannot_key_rows_by_a_hash_that_is_cut_short():
    described = table(full=True, id="int4", code=pg_type("varchar", 2 + 4))
    settings = {"hash_columns": "*.code", "hash_key": "salt", "hash_method": "salted"}
    with pytest.raises(UnpublishableError, match="HASH_METHOD=hmac"):
        run(encoder(described, transforms="key from code", **settings), insert(1, "ab"))


def test_a_key_that_is_cast_to_a_narrower_type_can_still_be_verified():
    plan = keyed_by("int8", transforms="key cast id=int16").plans[1]
    assert (plan.incomparable, plan.warnings) == ("", ())
