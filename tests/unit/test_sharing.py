"""Tables share what they have in common, and none can tell."""

from dataclasses import replace

from walferry.postgres.traces import ColumnTrace
from walferry.sharing import StampedColumns, shared_mapping

COLUMNS = {
    "b": ColumnTrace("text", "7:1"),
    "a": ColumnTrace("text", ""),
    "c": ColumnTrace("int", "9:2", has_default=True),
}


def test_columns_come_back_in_their_order_with_their_own_stamps():
    restamped = {name: replace(column, stamp=name) for name, column in COLUMNS.items()}
    tables = [COLUMNS, restamped, dict(reversed(COLUMNS.items())), {}]
    kept = [StampedColumns(columns) for columns in tables]
    assert [list(columns.items()) for columns in kept] == [list(columns.items()) for columns in tables]


def test_columns_that_differ_only_in_a_stamp_are_not_equal():
    assert StampedColumns(COLUMNS) == StampedColumns(dict(COLUMNS))
    assert StampedColumns(COLUMNS) != StampedColumns(COLUMNS | {"a": ColumnTrace("text", "8:1")})


def test_a_mapping_is_shared_only_with_one_of_the_same_order():
    assert shared_mapping({"a": 1, "b": 2}) is shared_mapping({"a": 1, "b": 2})
    assert list(shared_mapping({"b": 2, "a": 1})) == ["b", "a"]
