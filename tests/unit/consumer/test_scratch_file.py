"""The order in which a comparison gets a topic's records back."""

from contextlib import closing

import pytest

from walferry.consumer.scratch_file import ScratchFile


@pytest.fixture
def file():
    with closing(ScratchFile.open(lambda: None)) as scratch:
        yield scratch


def record(number, key=b"key"):
    return key, b"%d" % number, b"", None, None, False


def test_each_group_comes_whole_and_newest_first_however_often_it_was_written(file):
    for number in range(20):
        file.unwritten[number % 3].append(record(number))
        if number % 7 == 5:
            file.write()
    found = {group: [int(each[1]) for each in records] for group, records in file.groups()}
    assert found == {group: list(range(group, 20, 3))[::-1] for group in range(3)}


def test_records_that_were_set_aside_come_by_group_and_key_in_their_order(file):
    for number, (group, key) in enumerate([(0, b"a"), (0, b"b"), (0, b"a"), (1, b"b")]):
        file.set_aside(group, record(number, key))
    assert [[int(each[1]) for each in records] for records in file.aside_by_key()] == [[0, 2], [1], [3]]
