"""The kernel's digest of a transformed record agrees with what Python reads from it."""

import pytest

from tests.support.digests import digests_of_rows
from tests.support.wire import UNCHANGED, delete, encoder, insert, run, table, update
from walferry.records import PRESENT, UNREADABLE

FLAT = {"envelope": "flat"}
REWRITTEN = FLAT | {"flat_deletes": "rewrite"}
STEPS = [
    ("key extract id", {}),
    ("rename v=w; cast n=string; add a=b", {}),
    ("rename v=after, n=source", {}),
    ("mask n; schema name=Event", {}),
    ("value drop op", {}),
    ("extract after", {}),
    ("flatten _", {}),
    ("add origin=x; flatten _", {}),
    ("rename v=w", FLAT),
    ("add after=a, source=b", FLAT),
    ("add __deleted=true", FLAT),
    ("drop n", REWRITTEN),
    ("rename __deleted=gone", REWRITTEN),
    ("rename v=w", REWRITTEN | {"flat_fields": "op,lsn"}),
    ("drop __deleted", REWRITTEN),
    ("key extract id", REWRITTEN),
    ("wrap event", {}),
    ("value drop source", {}),
    ("value drop before", {}),
    ("value rename after=new", {}),
    ("value drop op; flatten _", {}),
    ("add origin=x; wrap event", {}),
    ("add origin=x; value drop source, op", {}),
    ("value drop op; flatten _; wrap event", {}),
    ("extract v", FLAT),
    ("wrap after", FLAT),
    ("wrap inner; wrap outer", REWRITTEN),
]


def groups(digests):
    """Each digest's meaning, or else the place of the first one like it."""
    return [each if each in (None, PRESENT, UNREADABLE) else str(digests.index(each)) for each in digests]


@pytest.mark.parametrize("compat", ["none", "debezium"])
@pytest.mark.parametrize("format_name", ["json", "json-with-schema", "avro", "protobuf"])
@pytest.mark.parametrize(("steps", "shape"), STEPS)
def test_the_kernel_reads_each_shape_as_python_does(steps, shape, format_name, compat):
    settings = {"format": format_name, "compat": compat, "unchanged_toast": "placeholder", **shape}
    stream = encoder(table(id="int4", v="text", n="int4"), transforms=steps, **settings)
    plan = stream.plans[1]
    records = run(
        stream,
        *(insert(1, *row) for row in [("a", 1), ("a", 2), ("d", 1), ("true", 1), (None, None)]),
        update(1, "a", 1),
        update(1, UNCHANGED, 1),
        update(1, "a", 1, old=(1, "z", 1)),
        delete(key=(1, None, None)),
    )
    records += plan.copied([b"1\ta\t1\n"], 5) + plan.deleted(records[0][1], 9)
    values = [record[2] for record in stream.registry.complete(records)]
    found = groups(plan.digests(values))
    assert found == groups(digests_of_rows(plan, values))
    assert (found[0], found[2], found[5:8], found[-1]) == ("0", "2", ["0", PRESENT, "0"], None)


@pytest.mark.parametrize("format_name", ["json", "avro", "protobuf"])
def test_a_row_of_nulls_is_no_delete(format_name):
    stream = encoder(table(), format=format_name, transforms="drop id; value keep after")
    created, deleted, _ = run(stream, insert(1, None), delete(key=(1, None)))
    assert [stream.plans[1].row(each[2]) for each in (created, deleted)] == [{}, None]


@pytest.mark.parametrize("format_name", ["json", "avro", "protobuf"])
def test_a_wrapped_record_that_is_cut_short_after_its_row_is_unreadable(format_name):
    stream = encoder(table(), format=format_name, transforms="wrap event")
    [(_, _, value, _)] = run(stream, insert(1, "a"))
    assert stream.plans[1].digests([value[:-1]]) == [UNREADABLE]


def test_a_record_with_a_second_row_or_another_value_in_place_of_its_row_is_unreadable():
    plan = encoder(table(), transforms="wrap event").plans[1]
    values = [b'{"event":{"after":{"id":1},"after":{"v":"a"}}}', b'{"event":{"after":7}}', b'{"event":[]}']
    assert plan.digests(values) == [UNREADABLE] * 3
