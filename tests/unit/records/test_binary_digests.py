"""The kernel's digest of an Avro or a Protobuf record agrees with what those formats' own libraries read."""

import io
import json
import random
from contextlib import suppress

import fastavro
import pytest

from tests.fuzz.cases import SAMPLES
from tests.support.digests import digests_of_rows
from tests.support.wire import UNCHANGED, DictRegistry, encoder, insert, planner, run, table, update
from walferry.errors import UnpublishableError
from walferry.records import PRESENT, UNREADABLE
from walferry.records.formats.store import HEADER_SIZE

LOOKALIKES = {
    "bool": ["t", "f"],
    "int2": ["0", "1", "-1"],
    "int8": ["0", "1", "-1", "4294967297"],
    "float4": ["0", "-0", "1", "0.5", "0.1", "NaN"],
    "float8": ["0", "-0", "1", "0.5", "0.1", "NaN"],
    "text": ["", "1", "a", "true"],
    "bytea": ["\\x", "\\x61"],
    "int4[]": ["{}", "{NULL}", "{0}", "{1,2}", "{2,1}", "{1,NULL}", "{NULL,1}"],
    "int8[]": ["{1,2}", "{NULL,NULL}"],
    "text[]": ["{ab}", "{a,b}", '{ab,""}', '{"",ab}'],
    "hstore": ['"a"=>"b"', '"ab"=>""', '"ab"=>NULL', '"b"=>"a"'],
    "point": ["(1,2)", "(2,1)"],
}


def assert_same_groups(plan, values):
    """Gives how many different rows there are."""
    pairs = set(zip(plan.digests(values), digests_of_rows(plan, values), strict=True))
    assert len(pairs) == len({ours for ours, _ in pairs}) == len({theirs for _, theirs in pairs})
    assert UNREADABLE not in dict(pairs)
    return len(pairs)


def under_schema(text, *bodies, **settings):
    """The digests of flat records that another program wrote."""
    registry = DictRegistry()
    registry.schemas.append(text)
    plans = planner(registry, envelope="flat", **settings)
    plans.registry.fetch_schema(header := b"\0\0\0\0\1")
    return plans.plan(table()).digests([header + body for body in bodies])


def avro_row(value_type):
    return json.dumps({"type": "record", "name": "Row", "fields": [{"name": "v", "type": value_type}]})


@pytest.mark.parametrize("shape", [{}, {"envelope": "flat", "flat_fields": "op"}])
@pytest.mark.parametrize("format_name", ["avro", "protobuf"])
def test_records_of_any_schema_versions_have_one_digest_exactly_if_they_hold_one_row(format_name, shape):
    chance, versions = random.Random(1), []
    for oid, kind in enumerate([*LOOKALIKES] * 3, 1):
        columns = [("id", "int4"), ("a é", kind), *[("dropped", "int4[]")] * chance.randrange(2)]
        versions.append(table(f"public.t{oid}", oid=oid, **dict(chance.sample(columns, len(columns)))))
    stream, changes = encoder(*versions, format=format_name, hstore_mode="map", **shape), []
    with_dropped = []
    for version, texts in zip(versions, [*LOOKALIKES.values()] * 3, strict=True):
        for text in [*texts, None]:
            cells = {"id": 1, "a é": text, "dropped": None}
            row = [cells[column.name] for column in version.columns]
            changes += insert(*row, oid=version.oid), update(*row, old=row, oid=version.oid)
            row = ["{7,8}" if column.name == "dropped" else cells[column.name] for column in version.columns]
            with_dropped.append(insert(*row, oid=version.oid))
    plan = next(stream.plans[each.oid] for each in versions if len(each.columns) == 2)
    assert assert_same_groups(plan, [record[2] for record in run(stream, *changes)]) == 38
    assert assert_same_groups(plan, [record[2] for record in run(stream, *changes, *with_dropped)]) > 38


@pytest.mark.parametrize("compat", [{}, {"compat": "debezium", "hstore_mode": "map"}])
@pytest.mark.parametrize("format_name", ["avro", "protobuf"])
def test_each_types_values_and_placeholder_are_told_apart(format_name, compat):
    placeholders = 0
    for kind, texts in SAMPLES.items():
        stream = encoder(
            table(id="int4", v=kind), format=format_name, unchanged_toast="placeholder", **compat
        )
        records = []
        for text in [*texts, None]:
            with suppress(UnpublishableError):  # the samples go beyond what these formats can say
                records += run(stream, insert(1, text))
        records += run(stream, update(1, UNCHANGED))
        plan, values = stream.plans[1], [record[2] for record in records]
        assert_same_groups(plan, values)
        found = [digest == PRESENT for digest in plan.digests(values)]
        assert found == [digest == PRESENT for digest in digests_of_rows(plan, values)]
        placeholders += found[-1]
    assert placeholders > len(SAMPLES) / 2


def test_the_order_of_a_unions_branches_and_the_blocks_of_an_array_make_no_difference():
    whole, in_two, with_size = b"\4\2\4\0", b"\2\2\2\4\0", b"\3\4\2\4\0"
    array = {"type": "array", "items": "int"}
    for body in (whole, in_two, with_size):
        assert fastavro.schemaless_reader(io.BytesIO(body), array) == [1, 2]
    digests = under_schema(avro_row(array), whole, in_two, with_size, format="avro")
    digests += under_schema(avro_row(["null", array]), b"\2" + whole, format="avro")
    digests += under_schema(avro_row([array, "null"]), b"\0" + whole, format="avro")
    assert len(set(digests)) == 1
    assert digests[0] not in (None, PRESENT, UNREADABLE)


@pytest.mark.parametrize(
    ("value_type", "body"),
    [
        ("string", b"\4a"),
        ("string", b"\1"),
        ("long", b"\xff" * 11),
        ("double", b"1234"),
        (["null", "int"], b"\4\0"),
        (["null", "int"], b"\1"),
        ({"type": "array", "items": "int"}, b"\4\2"),
        ({"type": "array", "items": "null"}, b"\xfe" + b"\xff" * 8 + b"\1\0"),
        ({"type": "enum", "name": "Mood", "symbols": ["ok"]}, b"\0"),
        (["null", "Row"], b"\2" * 100_000 + b"\0"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_broken_avro_and_types_that_no_column_has_are_unreadable(value_type, body):
    assert under_schema(avro_row(value_type), body, format="avro") == [UNREADABLE]


@pytest.mark.parametrize(
    ("message", "body"),
    [
        ("Row { optional string v = 1; }", b"\0\x0a\2a"),
        ("Row { optional string v = 1; }", b"\0\x08\1"),
        ("Row { optional string v = 1; }", b"\0\x12\1a"),
        ("Row { optional string v = 1; }", b"\2\2\x0a\1a"),
        ("Row { optional string v = 1; }", b"\0\x0a\1a\x0a\1b"),
        ("Row { optional string v = 99999999999999999999; }", b"\0"),
        ("Row { optional Row v = 1; optional Row w = 2; }", b"\0\x0a\0"),
        ("Wrapper { optional string value = 1; }", b"\0\x0a\1a"),
    ],
)
def test_broken_protobuf_and_messages_that_are_no_row_are_unreadable(message, body):
    assert under_schema(f'syntax = "proto3"; message {message}', body, format="protobuf") == [UNREADABLE]


def test_a_protobuf_envelope_that_holds_two_rows_is_unreadable():
    stream = encoder(table(), format="protobuf")
    first, second = (record[2] for record in run(stream, insert(1, "a"), insert(1, "b")))
    plan, merged = stream.plans[1], first + second[HEADER_SIZE + 1 :]
    assert plan.row(merged) == plan.row(second)
    assert plan.digests([merged]) == [UNREADABLE]


@pytest.mark.parametrize(
    "text",
    [
        '{"properties":{"a":{"type":"string"}}}',
        '{"type":["object","null"]}',
        '{"type":"record","name":"R","fields":[{"name":"v","type":"int","default":"x"}]}',
        '{"type":"record","name":"R","fields":[7]}',
        '{"type":"record","name":7,"fields":[]}',
        '"Unknown"',
        "null",
        "[" * 10_000,
        'syntax = "proto2"; message Row { required int32 v = 1; }',
    ],
    ids=lambda text: text[:40],
)
@pytest.mark.parametrize("envelope", ["debezium", "flat"])
@pytest.mark.parametrize("format_name", ["avro", "protobuf"])
def test_a_record_under_another_kind_of_schema_is_unreadable(format_name, envelope, text):
    registry = DictRegistry()
    registry.schemas.append(text)
    plans = planner(registry, format=format_name, envelope=envelope)
    plans.registry.fetch_schema(value := b"\0\0\0\0\1\2\2")
    plan = plans.plan(table())
    assert plan.digests([value]) == digests_of_rows(plan, [value]) == [UNREADABLE]
