"""A comparison's findings, as the workers of a repair ask for them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from walferry.compare.differences import Differences


def test_workers_that_ask_at_once_each_learn_exactly_which_rows_are_missing():
    keys = [b"%d" % number for number in range(2000)]
    missing = keys[::2]
    with closing(Differences()) as differences, ThreadPoolExecutor(4) as workers:
        differences.add_rows(missing, [7] * len(missing))
        differences.compare()

        answers = list(workers.map(lambda asked: list(filter(differences.needs_row, asked)), [keys] * 4))

    assert answers == [missing] * 4
