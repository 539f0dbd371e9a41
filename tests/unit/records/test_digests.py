"""The kernel's digest of a record agrees with what Python reads from it, in JSON above all."""

import json
import random

import pytest

from tests.support.digests import digests_of_rows
from tests.support.wire import (
    UNCHANGED,
    DictRegistry,
    delete,
    encoder,
    insert,
    planner,
    run,
    table,
    update,
)
from walferry.records import PRESENT, UNREADABLE

SOURCE = b',"source":{"version":"any"}}'
CELLS = [
    None,
    True,
    False,
    0,
    1,
    -1,
    10,
    1.0,
    0.1,
    1e22,
    "",
    "1",
    "null",
    "true",
    'é"\\\n/',
    "🫐",
    "\x01",
    "a,b",
]
FORMATS = ["json", "json-with-schema", "avro", "protobuf"]
SHAPES = [{}, {"envelope": "flat"}, {"envelope": "flat", "flat_deletes": "rewrite", "flat_fields": "op,lsn"}]


def enveloped(row):
    return b'{"before":null,"after":' + row.encode() + SOURCE


def digest(plan, row):
    return plan.digests([enveloped(row)])[0]


def random_cell(chance, depth=0):
    kind = chance.randrange(8 if depth < 2 else 6)
    if kind < 6:
        return chance.choice(CELLS)
    items = [random_cell(chance, depth + 1) for _ in range(chance.randrange(3))]
    return items if kind == 6 else dict(zip("pq", items, strict=False))


def spelt_anyhow(chance, row):
    members = [(name, cell) for name, cell in row.items() if cell is not None or chance.random() < 0.5]
    members += [("dropped", random_cell(chance))] * chance.randrange(2)
    chance.shuffle(members)
    return json.dumps(dict(members), ensure_ascii=chance.random() < 0.5, indent=chance.choice([None, 1]))


def test_two_records_have_one_digest_exactly_if_python_reads_the_same_row_from_them():
    chance, plan = random.Random(1), planner().plan(table(id="int4", é="text"))
    rows = [{"id": chance.choice([None, 1]), "é": random_cell(chance)} for _ in range(1500)]
    values = [enveloped(spelt_anyhow(chance, row)) for row in rows * 2]
    pairs = set(zip(plan.digests(values), digests_of_rows(plan, values), strict=True))
    assert len(pairs) == len({ours for ours, _ in pairs}) == len({theirs for _, theirs in pairs}) > 200


def test_a_float_is_its_value_unless_json_is_embedded():
    spellings = ['{"v":1.0E7}', '{"v":10000000.0}', '{"v":10000000.00000000001}']
    assert len({digest(planner().plan(table()), row) for row in spellings}) == 1
    assert len({digest(planner(json_mode="embedded").plan(table()), row) for row in spellings[1:]}) == 2


def test_values_that_change_places_make_another_row():
    plan = planner().plan(table())
    assert digest(plan, '{"id":1,"v":2}') != digest(plan, '{"id":2,"v":1}') != digest(plan, '{"id":2}')


def test_no_depth_of_nesting_is_too_much():
    plan = planner(json_mode="embedded").plan(table())
    one, other = (digest(plan, f'{{"v":{"[" * 50_000}{cell}{"]" * 50_000}}}') for cell in (1, 2))
    assert UNREADABLE != one != other


@pytest.mark.parametrize(
    "row", ["", "{", '{"v"}', '{"v":}', '{"v":"a}', '{"v":"\\u12"}', '{"v":1 "id":2}', "[]"]
)
def test_what_is_no_row_is_unreadable(row):
    assert digest(planner().plan(table()), row) == UNREADABLE


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("format", FORMATS)
def test_rows_deletes_and_placeholders_are_told_apart(format, shape):
    stream = encoder(table(), format=format, unchanged_toast="placeholder", **shape)
    plan = stream.plans[1]
    changes = insert(1, "a"), update(1, "b"), update(1, UNCHANGED), delete(key=(1, None))
    records = plan.copied([b"1\ta\n"], 1) + run(stream, *changes)
    copied, created, updated, partial, *deleted = plan.digests([record[2] for record in records])
    assert copied == created != updated
    assert (partial, set(deleted)) == (PRESENT, {None})
    assert {copied, updated}.isdisjoint([PRESENT, UNREADABLE])


def test_a_record_in_any_other_format_is_unreadable():
    registry = DictRegistry()
    planners = [planner(registry, format=name, **shape) for name in FORMATS for shape in SHAPES[:2]]
    values = [each.plan(table()).copied([b"1\ta\n"], 1)[0][2] for each in planners]
    values += [b"", b"[]", b"\xff", b"\0", b"\0\0\0\0\x63", b"\0\0\0\0\2\xff"]
    for own, reader in zip(values, planners, strict=False):
        for value in values:
            reader.registry.fetch_schema(value)
        digests = reader.plan(table()).digests(values)
        assert [value for value, digest in zip(values, digests, strict=True) if digest != UNREADABLE] == [own]


@pytest.mark.parametrize("format", FORMATS)
def test_a_flat_row_with_an_envelopes_names_is_still_a_row_once_after_is_dropped(format):
    old = table("public.old", oid=2, before="text", after="text", source="text", id="int4")
    new = table(before="text", source="text", id="int4")
    stream = encoder(old, new, format=format, envelope="flat")
    values = [each[2] for each in run(stream, insert("a", None, "c", 1, oid=2), insert("a", "c", 1))]
    for digests in (stream.plans[1].digests(values), digests_of_rows(stream.plans[1], values)):
        assert digests[0] == digests[1] != UNREADABLE


def test_a_flat_row_may_start_with_a_json_schema():
    stream = encoder(table(schema="jsonb", id="int4"), envelope="flat", json_mode="embedded")
    values = [each[2] for each in run(stream, insert('{"type":"object"}', 1))]
    assert UNREADABLE not in stream.plans[1].digests(values) + digests_of_rows(stream.plans[1], values)


def test_a_floats_placeholder_is_known_beside_embedded_json():
    stream = encoder(table(id="int4", v="float8[]"), json_mode="embedded", unchanged_toast="placeholder")
    values = [each[2] for each in run(stream, update(1, UNCHANGED))]
    assert stream.plans[1].digests(values) == digests_of_rows(stream.plans[1], values) == [PRESENT]
