"""Matches the columns of an earlier Relation message with those of today's table. There is no I/O.

Hidden columns are remembered by number, but a message gives only names. A name proves little: between two
looks at the catalog, a hidden column may have had any name, even that of another column.

Two things do hold. A column is untouched if its catalog row was not written, and then it has kept its name.
And columns never change their order. So the untouched columns are found by name, and each other column must
lie between the same two untouched ones as it does today.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

from walferry.state.table_definition import ColumnHistory

Layout = tuple[tuple[str, str | None], ...]
"""A table's columns at some moment: each one's name, and the name that it is hidden as."""


class Suspicion(NamedTuple):
    """For one column of a message: the hidden columns that it may be, and the numbers that it may have."""

    hidden_as: list[str]
    may_be_clear: bool
    numbers: set[int]


class SeenColumn(NamedTuple):
    name: str
    type_oid: int
    stamp: str


@dataclass(frozen=True)
class SeenTable:
    """A table's published columns at the last look, and what happened to them since the slot's position."""

    columns: Mapping[int, SeenColumn]
    last_number: int
    history: ColumnHistory | None = None

    @property
    def layout(self) -> dict[int, str]:
        return {number: self.columns[number].name for number in sorted(self.columns)}

    @property
    def layouts(self) -> tuple[dict[int, str], ...]:
        return (*(self.history.layouts if self.history else ()), self.layout)

    @property
    def touched(self) -> frozenset[int]:
        return self.history.touched if self.history else frozenset()

    @property
    def recent(self) -> frozenset[int]:
        return self.history.recent if self.history else frozenset()

    def becomes(self, now: Self, lsn: int) -> Self:
        """Returns `now`, with this table's history plus the change to `now`, which was made before `lsn`."""
        numbers = self.columns.keys() | now.columns.keys()
        touched = {number for number in numbers if self.columns.get(number) != now.columns.get(number)}
        touched.update(range(self.last_number + 1, now.last_number + 1))
        if not touched:
            return replace(now, history=self.history)
        types = {number: column.type_oid for number, column in self.columns.items()}
        recent = {number for number, column in now.columns.items() if types.get(number) != column.type_oid}
        history = ColumnHistory(
            layouts=self.layouts if now.layout != self.layout else self.layouts[:-1] or self.layouts,
            touched=self.touched | touched,
            recent=self.recent | recent,
            last_number=self.history.last_number if self.history else self.last_number,
            until=lsn,
        )
        return replace(now, history=history)

    def candidates(self, names: Sequence[str], key: Collection[str]) -> list[set[int]]:
        """For each of a message's columns, the numbers that it may have.

        `key` names columns that were the key both then and at the last look, and so are taken as untouched.
        """
        places = {name: place for place, name in enumerate(names)}
        untouched = {
            number: places.get(name)
            for number, name in self.layout.items()
            if name in key or number not in self.touched
        }
        anchors = [(place, number) for number, place in untouched.items() if place is not None]
        # If the message contradicts the catalog, the table has changed since the last look.
        is_current = anchors == sorted(anchors) and len(anchors) == len(untouched)
        anchors = anchors if anchors == sorted(anchors) else []
        others = sorted((self.touched | self.columns.keys()) - {number for _, number in anchors})
        found: list[set[int]] = []
        ends = [(-1, 0), *anchors, (len(names), self.last_number + 1)]
        for (start, low), (end, high) in pairwise(ends):
            between = [number for number in others if low < number < high]
            is_open = end == len(names) and not is_current
            found += [*self._fit(between, end - start - 1, is_current, is_open), {high}]
        return found[:-1]

    def _fit(self, numbers: list[int], count: int, is_current: bool, is_open: bool) -> list[set[int]]:
        """For each of `count` places in a row, which of these columns can be there, given their order.

        If `is_open`, columns that no look has seen may follow them.
        """
        first = self.layouts[0]
        last_then = self.history.last_number if self.history else self.last_number
        alive = [number for number in numbers if is_current and number in self.columns]
        always = {number for number in alive if number in first}
        # A column that is there today was there whenever a later one was.
        lasting = always | {number for number in alive if number > last_then}
        found: list[set[int]] = [set() for _ in range(count)]
        before, after = 0, len(always)
        for index, number in enumerate(numbers):
            after -= number in always
            earliest = before if is_open else max(before, count - len(numbers) + index)
            for place in range(earliest, min(index, count - 1 - after) + 1):
                found[place].add(number)
            before += number in lasting
        return found if is_open else [each or set(numbers) for each in found]


def suspect_by_place(
    names: Sequence[str], key: Collection[str], layouts: Sequence[Layout], previous: Layout | None
) -> list[Suspicion]:
    """Says what each column may be in a table that is gone, whose touched columns are therefore unknown.

    If the message has the same names as a known layout, that layout is believed. Otherwise the only rule
    is that a column never moves to a later place. `previous` is the layout of the message before this one.
    """

    def is_repeated(layout: Layout) -> bool:
        pairs = zip(layout, names, strict=False)
        return len(layout) <= len(names) and all(name in ("", now) for (name, _), now in pairs)

    repeated = [layout for layout in layouts if is_repeated(layout)]
    found = []
    for place, name in enumerate(names):
        certain = [layout[place][1] for layout in repeated if place < len(layout)]
        earlier = [previous] if previous and not is_repeated(previous) else []
        earlier += [] if certain else layouts
        possible = [hidden for layout in earlier for _, hidden in layout[place:] if name not in key]
        found.append(Suspicion([*filter(None, certain + possible)], not any(certain), set()))
    return found
