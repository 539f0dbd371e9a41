"""Which fields of a record belong to its row, for the kernel's digests and for Python's alike."""

import pytest

from tests.support.digests import digests_of_rows
from tests.support.wire import DictRegistry, encoder, insert, run, table

SHAPES = [
    {},
    {"envelope": "flat", "flat_fields": "op,lsn", "flat_deletes": "rewrite"},
    {"transforms": "add region=eu"},
    {"transforms": "wrap row"},
]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("value_format", ["json", "json-with-schema", "avro", "protobuf"])
def test_a_record_that_holds_a_dropped_column_differs_from_its_row(value_format, shape):
    settings = {"format": value_format, "registry": DictRegistry()} | shape
    former = encoder(table(id="int4", v="text", gone="text"), **settings)
    today = encoder(table(), **settings)
    records = run(former, insert(1, "a", "secret"), insert(1, "a", None)) + run(today, insert(1, "a"))
    values, plan = [value for _, _, value, _ in records], today.plans[1]
    for value in values:
        today.registry.fetch_schema(value)
    for holding, empty, present in (plan.digests(values), digests_of_rows(plan, values)):
        assert holding != empty == present
    assert plan.row(values[0]) == {"id": 1, "v": "a", "gone": "secret"}


@pytest.mark.parametrize("value_format", ["avro", "protobuf"])
def test_a_column_whose_field_is_named_like_the_delete_mark_marks_no_delete(value_format):
    stream = encoder(table(id="int4", **{"--deleted": "text"}), envelope="flat", format=value_format)
    [(_, _, value, _)] = run(stream, insert(1, "true"))
    assert stream.plans[1].row(value) == {"id": 1, "--deleted": "true"}
    assert stream.plans[1].digests([value]) != [None]
