"""Schemas, flat rows, and reading records back for verify and sweeps."""

import io
import json
import uuid
from dataclasses import replace
from datetime import UTC, date, datetime, time
from decimal import Decimal

import fastavro
import pytest

from tests.support.protoc import deserialized, plain
from tests.support.wire import (
    DictRegistry,
    delete,
    encoder,
    insert,
    numeric,
    planner,
    run,
    table,
    update,
)
from walferry.errors import SetupError
from walferry.records import PgType

FORMATS = ["json", "json-with-schema", "avro", "protobuf"]
SHAPES = [{}, {"envelope": "flat"}, {"envelope": "flat", "flat_deletes": "rewrite", "flat_fields": "op,lsn"}]


def from_avro(registry, data):
    assert data[0] == 0
    rest = io.BytesIO(data[5:])
    value = fastavro.schemaless_reader(rest, json.loads(registry.fetch(int.from_bytes(data[1:5]))))
    assert rest.read() == b""
    return value


def test_avro_has_logical_types_and_legal_names():
    reference = uuid.uuid4()
    columns = {
        "id": ("int2", "1", 1),
        "1st price": (numeric(6, 2), "-12.50", Decimal("-12.50")),
        "rounded": (numeric(3, -2), "12300", Decimal(12300)),
        "tiny": (numeric(2, 6), "0.000012", Decimal("0.000012")),
        "free": ("numeric", "NaN", "NaN"),
        "cash": ("money", "-$1,000.25", Decimal("-1000.25")),
        "day": ("date", "2024-02-29", date(2024, 2, 29)),
        "clock": ("time", "13:14:15.5", time(13, 14, 15, 500000)),
        "local": ("timestamp", "1969-12-31 23:59:59.5", datetime(1969, 12, 31, 23, 59, 59, 500000)),
        "zoned": ("timestamptz", "2024-02-29 00:00:00+00", datetime(2024, 2, 29, tzinfo=UTC)),
        "ref": ("uuid", reference, reference),
        "list": ("int4[]", "{1,NULL}", [1, None]),
        "none": ("text", None, None),
    }
    kinds, texts, values = zip(*columns.values(), strict=True)
    registry = DictRegistry()
    source = table("9 lives.a-b", **dict(zip(columns, kinds, strict=True)))
    [(topic, key, value, _)] = run(encoder(source, registry=registry, format="avro"), insert(*texts))

    assert set(registry.subjects) == {f"{topic}-key", f"{topic}-value"}
    assert json.loads(registry.schemas[0])["namespace"] == "shop._9_lives.a_b"
    assert from_avro(registry, key) == {"id": 1}
    envelope = from_avro(registry, value)
    assert envelope["after"] == dict(zip(["id", "_1st_price", *list(columns)[2:]], values, strict=True))
    assert (envelope["op"], envelope["source"]["lsn"], envelope["source"]["table"]) == ("c", 100, "a-b")


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        (table(**{"id": "int4", "a b": "text", "a#b": "text"}), {"format": "avro"}),
        (table(id="int4", op="text"), {"envelope": "flat", "flat_fields": "op", "flat_prefix": "none"}),
        (table(), {"topic_routes": "*=all", "route_key_field": "id"}),
    ],
)
def test_two_fields_of_one_name_are_refused(source, settings):
    with pytest.raises(SetupError, match="two fields of one name"):
        planner(**settings).plan(source)


def test_schemas_are_registered_by_a_writer_and_never_by_a_reader():
    registry = DictRegistry()
    early = planner(registry, read_only=True, format="avro").plan(table())
    [unregistered] = early.copied([b"1\ta\n"], 1)
    assert early.row(unregistered[2]) == {"id": 1, "v": "a"}
    assert registry.schemas == []

    [record] = planner(registry, format="avro").plan(table()).copied([b"1\ta\n"], 1)
    assert (
        planner(registry, read_only=True, format="avro").plan(table()).copied([b"1\ta\n"], 1)[0][1]
        == record[1]
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("format_name", FORMATS)
def test_a_row_reads_back_alike_whatever_its_op_and_schema_version(format_name, shape):
    old, new = table(id="int4", gone="text", v="text"), table(oid=2, v="text", id="int4", added="int4")
    stream = encoder(old, new, format=format_name, **shape)
    plan = stream.plans[2]
    records = run(stream, insert(1, None, "a"), update("a", 1, None, oid=2))
    records += plan.copied([b"a\t1\t\\N\n"], 5)
    assert {repr(plan.row(record[2])) for record in records} == {"{'v': 'a', 'id': 1}"}
    assert {plan.row(record[2]) for record in run(stream, delete(key=(None, 1, None), oid=2))} == {None}


def test_a_value_in_another_format_or_envelope_is_a_value_error():
    registry = DictRegistry()
    planners = [planner(registry, format=name, **shape) for name in FORMATS for shape in SHAPES[:2]]
    values = [each.plan(table()).copied([b"1\ta\n"], 1)[0][2] for each in planners]
    junk = [b"", b"[]", b"\xff", b"\0\0\0\0\x63", b"\0\0\0\0\2\xff"]
    for index, reader in enumerate(planners):
        for value in [*values[:index], *values[index + 1 :], *junk]:
            reader.registry.fetch_schema(value)
            with pytest.raises(ValueError, match=r"record|registry|Expecting|decode"):
                reader.plan(table()).row(value)


@pytest.mark.parametrize("key_format", FORMATS)
def test_a_keys_schema_changes_exactly_when_its_bytes_do(key_format):
    plans = planner(compat="debezium", key_format=key_format)
    first, *rest = table().columns
    tables = [
        table(),
        table(id="int4", w="int8"),
        replace(table(), columns=(replace(first, default="7"), *rest)),
    ]
    seen = {(plan.key_schema, plan.copied([b"1\t2\n"], 1)[0][1]) for plan in map(plans.plan, tables)}
    assert len(seen) == len({schema for schema, _ in seen}) == len({key for _, key in seen})


def test_a_keys_id_is_looked_up_and_never_registered():
    registry = DictRegistry()
    reader = planner(registry, read_only=True, key_format="avro")
    plan = reader.plan(table())
    assert (reader.registry.key_id(plan), registry.schemas) == (None, [])
    [(_, key, _, _)] = planner(registry, key_format="avro").plan(table()).copied([b"1\ta\n"], 1)
    assert reader.registry.key_id(plan) == int.from_bytes(key[:5])


@pytest.mark.parametrize("format_name", FORMATS)
def test_under_compat_an_enum_array_with_a_null_is_null_and_is_warned_of(format_name):
    moods = PgType(0, "_mood", False, element=PgType(0, "mood", False, "e", labels=("ok", "NULL")))
    stream = encoder(table(id="int4", v=moods, after_it="int4"), compat="debezium", format=format_name)
    plan = stream.plans[1]
    records = run(stream, insert(1, "{ok,NULL}", 2), insert(1, '{ok,"NULL"}', 2))
    assert [plan.row(record[2]) for record in records] == [
        {"id": 1, "after_it": 2},
        {"id": 1, "v": ["ok", "NULL"], "after_it": 2},
    ]
    [warning] = plan.warnings
    assert "public.t.v is published as null" in warning

    keyed = encoder(table(key=("v",), v=moods), compat="debezium")
    assert run(keyed, insert("{ok,NULL}"))[0][1] == b'{"v":["ok",null]}'


@pytest.mark.parametrize("key_format", FORMATS)
@pytest.mark.parametrize("format_name", FORMATS)
def test_a_sweeps_delete_reuses_the_key_and_holds_its_columns(format_name, key_format):
    registry = DictRegistry()
    source = table(key=("raw", "n"), n="int8", v="text", raw="bytea")
    plan = planner(registry, format=format_name, key_format=key_format).plan(source)
    [(topic, key, _, _)] = plan.copied([b"7\ta\t\\\\x00ff\n"], 1)
    deleted, tombstone = plan.deleted(key, 55)
    assert (deleted[:2], tombstone) == ((topic, key), (topic, key, None, None))

    if format_name == "protobuf":
        value = plain(deserialized(registry.fetch(int.from_bytes(deleted[2][:5])), deleted[2]))
    else:
        value = from_avro(registry, deleted[2]) if format_name == "avro" else json.loads(deleted[2])
    value = value.get("payload", value)
    assert value["before"] == {"n": 7, "v": None, "raw": "AP8=" if "json" in format_name else b"\0\xff"}
    assert (value["op"], value["source"]["lsn"]) == ("d", 55)


@pytest.mark.parametrize("key", [b'{"code":1}', b'{"id":1,"v":"a"}', b'{"id":"one"}', b"[1]", b"\xff"])
def test_a_key_of_another_shape_gets_just_its_tombstone(key):
    assert planner(tombstones="false").plan(table()).deleted(key, 1) == [("shop.public.t", key, None, None)]


def test_a_key_is_shown_without_control_characters():
    assert planner().plan(table()).show_key(b"\x1b[2J\xff") == "\\x1b[2J\\xff"


def test_a_flat_row_takes_fields_and_headers_from_the_envelope():
    stream = encoder(
        envelope="flat", flat_fields="op, source.ts_ms, TXID=tx", flat_headers="table,lsn,origin,op"
    )
    created, deleted = run(stream, insert(1, "a"), delete(key=(1, None)))
    assert created[2] == b'{"id":1,"v":"a","__op":"c","__source_ts_ms":1709205255123,"__tx":77}'
    assert deleted[1:] == (b'{"id":1}', None, [("__table", b"t"), ("__lsn", b"100"), ("__op", b"d")])


def test_a_rewritten_flat_delete_keeps_the_old_row():
    stream = encoder(table(full=True), envelope="flat", flat_deletes="rewrite")
    values = [record[2] for record in run(stream, insert(1, "a"), delete(old=(1, "a")))]
    assert values == [b'{"id":1,"v":"a","__deleted":"false"}', b'{"id":1,"v":"a","__deleted":"true"}', None]


def test_flat_rows_of_a_keyless_table_warn_of_what_they_cannot_show():
    stream = encoder(table(key=(), full=True), envelope="flat")
    assert run(stream, delete(old=(1, "a"))) == []
    assert "cannot show its deletes and truncates" in stream.plans[1].warnings[0]
