"""A consumer sees a table as the steps on its fields leave it."""

import pytest

from tests.support import step_functions
from tests.support.memory_cluster import MemoryCluster, table
from tests.support.wire import UNCHANGED, delete, insert, planner, update
from walferry.consumer import Change
from walferry.errors import SetupError
from walferry.pipeline.stream.deferred import DeferredChange

F = step_functions.__name__
SHAPES = [
    {},
    {"envelope": "flat", "flat_fields": "op,lsn", "flat_deletes": "rewrite"},
    {"format": "avro", "key_format": "avro"},
    {"format": "protobuf", "key_format": "protobuf"},
]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("steps", "types", "row", "key"),
    [
        ("rename id=v, v=id", "int4 text", {"v": 1, "id": "25"}, (1,)),
        ("key rename id=k", "int4 text", {"id": 1, "v": "25"}, (1,)),
        ("cast id=string, v=float64; key cast id=string", "text float8", {"id": "1", "v": 25.0}, ("1",)),
        (
            "mask v=x; add a=b; add-null t=timestamp",
            "int4 text text timestamp",
            {"id": 1, "v": "x", "a": "b", "t": None},
            (1,),
        ),
        (f"compute n={F}:number; keep id, n", "int4 int8", {"id": 1, "n": 25}, (1,)),
    ],
)
def test_rows_and_deletes_have_the_fields_that_the_steps_leave(follow, steps, types, row, key, shape):
    cluster = MemoryCluster(transforms=steps, **shape)
    cluster.carry(table())
    follow(cluster)
    cluster.transact(insert(1, "25"))
    cluster.transact(delete(key=(1, None)))
    inserted, deleted = (event for event in follow(cluster) if isinstance(event, Change))
    assert [column.type.name for column in inserted.table.columns] == types.split()
    assert (inserted.row, inserted.key, deleted.key) == (row, key, key)


@pytest.mark.parametrize("steps", ["drop id", "mask id", "cast id=string", "key cast id=string"])
def test_a_table_whose_rows_would_not_show_their_keys_is_refused(steps):
    with pytest.raises(SetupError, match="do not hold id as their keys do"):
        planner(consumer_metadata=True, transforms=steps).plan(table())


@pytest.mark.parametrize(("steps", "fields"), [("rename v=w", ["w"]), (f"where {F}:is_open", [])])
def test_an_unchanged_value_may_be_kept_under_its_field_s_name_unless_a_function_runs(steps, fields):
    assert planner(consumer_metadata=True, transforms=steps).plan(table()).keepable_fields(["v"]) == fields


@pytest.mark.parametrize("tombstones", [True, False])
@pytest.mark.parametrize(("value", "expected"), [(b"shut", None), (b"open", (1, "open"))])
def test_a_row_whose_verdict_was_read_again_arrives_whole_or_as_a_delete(follow, value, expected, tombstones):
    cluster = MemoryCluster(transforms=f"where {F}:is_open", tombstones=tombstones)
    cluster.carry(table())
    cluster.transact(insert(1, "open"))
    follow(cluster, keep_unchanged=True)
    [waiting] = cluster.encode(update(1, UNCHANGED))
    cluster.send(DeferredChange(waiting, (0, 0, 0), None, None, cluster.lsn).records({"v": value}))
    cluster.transact()
    [change] = follow(cluster, keep_unchanged=True)
    assert (change.key, change.values) == ((1,), expected)


@pytest.mark.parametrize("shape", [{}, {"tombstones": False}, {"envelope": "flat"}])
def test_a_moved_row_that_fails_where_once_it_is_read_again_leaves_both_keys(follow, shape):
    cluster = MemoryCluster(transforms=f"where {F}:is_open", **shape)
    cluster.carry(table())
    cluster.transact(insert(1, "open"))
    follow(cluster)
    [waiting] = cluster.encode(update(2, UNCHANGED, key=(1, None)))
    records = DeferredChange(waiting, (0, 0, 0), None, None, cluster.lsn).records({"v": b"shut"})
    cluster.send(records)
    cluster.transact()
    assert [(each.op, each.key) for each in follow(cluster)] == [("delete", (1,)), ("delete", (2,))]
    delete_of_new_key = next(headers for _, key, _, headers in records if key == b'{"id":2}')
    assert "__walferry.reread" in dict(delete_of_new_key)
