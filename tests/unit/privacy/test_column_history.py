"""Whatever DDL does between two looks, each column of a message is among the candidates for it."""

import random
from itertools import count

import pytest

from walferry.privacy.column_history import SeenTable
from walferry.records import PgType
from walferry.state.table_definition import ColumnDefinition

NAMES = "abcdefg"


class Catalog:
    """One table's columns as PostgreSQL keeps them: by number, and stamped anew by any DDL."""

    def __init__(self, names):
        self._stamps = map(str, count())
        self.columns, self.last_number = {}, 0
        for name in names:
            self.add(name)

    def add(self, name):
        self.last_number += 1
        self.rename(self.last_number, name)

    def rename(self, number, name):
        self.columns[number] = ColumnDefinition(
            name=name, declared="text", type=PgType(25, "text"), stamp=next(self._stamps)
        )

    def alter(self, choices):
        free = [name for name in NAMES if name not in self.look().layout.values()]
        action = choices.choice(["add", "rename", "rename", "drop"]) if self.columns else "add"
        if action == "drop" or not free:
            del self.columns[choices.choice(list(self.columns))]
        elif action == "add":
            self.add(choices.choice(free))
        else:
            self.rename(choices.choice(list(self.columns)), choices.choice(free))

    def look(self):
        return SeenTable(dict(self.columns), self.last_number)


@pytest.mark.parametrize("is_new", [False, True])
def test_no_column_is_ever_missing_from_its_candidates(is_new):
    for seed in range(1000):
        choices, catalog = random.Random(seed), Catalog("abcd")
        seen, messages = SeenTable({}, 0) if is_new else catalog.look(), [catalog.look().layout]
        for _ in range(choices.randint(1, 8)):
            catalog.alter(choices)
            messages.append(catalog.look().layout)
            if choices.random() < 0.2:
                seen = seen.becomes(catalog.look(), 1)
        seen = seen.becomes(catalog.look(), 1)

        for message in messages:
            candidates = seen.candidates(list(message.values()), key=())
            assert all(number in each for number, each in zip(message, candidates, strict=True)), seed


def test_added_and_renamed_columns_leave_no_doubt():
    catalog = Catalog("abc")
    before = catalog.look()
    catalog.rename(2, "x")
    catalog.add("d")
    catalog.add("e")
    seen = before.becomes(catalog.look(), 1)

    assert seen.candidates("abc", key=()) == [{1}, {2}, {3}]
    assert seen.candidates("aycd", key=()) == [{1}, {2}, {3}, {4}]


def test_a_message_that_contradicts_an_untouched_column_has_no_reading():
    catalog = Catalog("ab")
    before = catalog.look()
    catalog.add("c")
    assert before.becomes(catalog.look(), 1).candidates("ba", key=()) is None
