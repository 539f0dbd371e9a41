"""A chunk's cells are converted before its position is known. Its records still carry that position."""

import json
import threading

import pytest

from tests.support.wire import numeric, planner, table
from walferry.errors import UnpublishableError
from walferry.protocol import ProtocolError
from walferry.records import numbered_rows

LINES = [b"1\tplain\n", b"2\t\\N\n", b"3\ta\\tb\n"]


def test_the_same_rows_can_land_at_any_position():
    rows = planner(flat_headers="lsn", flat_fields="lsn", envelope="flat").plan(table()).convert(LINES)
    for lsn in (7, 123_456_789):
        records = rows.records(lsn)
        assert [json.loads(record[2]) for record in records] == [
            {"id": number, "v": text, "__lsn": lsn} for number, text in enumerate(["plain", None, "a\tb"], 1)
        ]
        assert [record[3] for record in records] == [[("__lsn", b"%d" % lsn)]] * 3


def test_a_limit_that_is_set_after_the_conversion_still_holds():
    plan = planner().plan(table())
    rows = plan.convert([*LINES, b"4\t" + b"x" * 1000 + b"\n"])
    plan.size_limit.bytes = size = sum(map(len, rows.records(1)[-1][1:3]))
    assert len(rows.records(1)) == 4
    plan.size_limit.bytes = size - 1
    with pytest.raises(UnpublishableError, match=f"has {size} bytes"):
        rows.records(1)
    assert len(rows.records(1, limited=False)) == 4


def test_rows_that_need_python_keep_their_place_among_the_others():
    plan = planner(decimal_mode="logical").plan(table(id="int4", v=numeric(30, 0)))
    lines = [b"%d\t%d\n" % (number, 10**power) for number, power in enumerate([1, 25, 2, 26])]
    together = [plan.row(record[2]) for record in plan.copied(lines, 1)]
    assert together == [plan.row(plan.copied([line], 1)[0][2]) for line in lines]
    assert len({row["v"] for row in together}) == 4


def test_several_threads_convert_with_one_plan():
    plan, results = planner().plan(table(id="int4", v="bytea")), {}

    def convert(number):
        lines = [b"%d\t\\\\x%s\n" % (number, b"%02x" % number * 1000)] * 2000
        results[number] = {repr(plan.row(record[2])) for record in plan.copied(lines, 1)[::50]}

    threads = [threading.Thread(target=convert, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    together = dict(results)
    for number in range(4):
        convert(number)
    assert together == results
    assert [len(rows) for rows in results.values()] == [1] * 4


def test_a_table_that_the_steps_skip_gives_no_rows():
    assert planner(transforms="route *=gone; skip on gone").plan(table()).convert(LINES).records(1) == []


def test_a_chunk_outlives_the_end_of_its_copy_and_the_table_can_be_copied_again():
    plan = planner().plan(table())
    expected, converted = [plan.row(record[2]) for record in plan.copied(LINES, 1)], plan.convert(LINES)
    plan.end_copy()
    for records in (converted.records(1), plan.copied(LINES, 1)):
        assert [plan.row(record[2]) for record in records] == expected


def test_the_lines_of_a_look_up_are_split_into_a_number_and_unescaped_values():
    lines = [b"1\t\t\\N\n", b"20\t\\\\N\ta\\tb\\n\\\\\n", "3\tżółw\t\\b\\f\\r\\v\n".encode()]
    assert numbered_rows(lines, ("a", "b")) == [
        (1, {"a": b"", "b": None}),
        (20, {"a": b"\\N", "b": b"a\tb\n\\"}),
        (3, {"a": "żółw".encode(), "b": b"\b\f\r\v"}),
    ]


@pytest.mark.parametrize("line", [b"\\N\tv\n", b"\tv\n", b"1x\tv\n", b"-1\tv\n", b"1\n", b"1\tv\tw\n"])
def test_a_line_of_a_look_up_with_a_wrong_number_or_width_is_refused(line):
    with pytest.raises(ProtocolError):
        numbered_rows([line], ("a",))
