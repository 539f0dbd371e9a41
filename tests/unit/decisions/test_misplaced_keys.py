"""What a comparison makes of records outside their keys' partitions."""

from contextlib import closing

import pytest

from walferry.compare.differences import Differences


@pytest.mark.parametrize(
    ("rows", "in_table", "misleads", "needs_delete", "still_misleads"),
    [
        ([True], True, True, True, True),
        ([True], False, True, True, False),
        ([False, True], False, True, True, False),
        ([False], True, True, False, True),
        ([True, False], True, True, False, True),
        ([True, False], False, False, False, False),
    ],
)
def test_only_a_delete_of_a_key_that_the_table_lacks_is_harmless(
    rows, in_table, misleads, needs_delete, still_misleads
):
    with closing(Differences()) as differences:
        misplaced = differences.misplaced
        for has_row in rows:
            misplaced.add_record(b"key", 1, has_row=has_row)
        if in_table:
            differences.add_records([b"key"], [7])
            differences.add_rows([b"key"], [7])
        differences.compare()

        assert misplaced.count() == misleads
        assert differences.count() == differences.count("extra") == (needs_delete and not in_table)
        assert misplaced.take_rows(10) == ({1: [b"key"]} if needs_delete else {})
        assert (misplaced.take_rows(10), misplaced.count()) == ({}, still_misleads)
        assert (differences.needs_row(b"key"), differences.needs_row(b"other")) == (True, False)
