"""What is remembered of one table, and of where its hidden values are. There is no I/O."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from walferry.postgres.catalog import SourceTable
from walferry.privacy.column_history import SeenTable
from walferry.records.table import Column, HiddenAs, PgType, Table
from walferry.state.table_definition import ColumnDefinition, HiddenColumn, TableDefinition

Layout = tuple[tuple[str, HiddenAs | None], ...]
"""A table's columns at some moment: each one's name, and how it is hidden."""


@dataclass(frozen=True)
class Remembered:
    """What a checkpoint holds of hidden columns."""

    tables: Mapping[int, TableDefinition] = field(default_factory=dict)
    unpublished: Mapping[int, Mapping[int, HiddenColumn]] = field(default_factory=dict)
    """The hidden columns of the tables that have left the publications."""
    is_same_database: bool = True
    """False at a reset after a restore or a major upgrade, where oids mean nothing any more."""


class Candidates(NamedTuple):
    """What one column of a Relation message may be."""

    hidden_as: list[HiddenAs]
    may_be_clear: bool
    numbers: set[int]
    """Empty if the catalog no longer tells."""


@dataclass
class KnownTable:
    """A table that a look, the checkpoint or the stream has shown."""

    seen: SeenTable | None = None
    """None if no look has shown its columns."""
    key: tuple[str, ...] = ()
    hidden: dict[int, HiddenColumn] = field(default_factory=dict)
    is_gone: bool = False
    is_passed: bool = False
    """It is gone, and the slot holds none of its changes."""
    names: set[str] = field(default_factory=set)
    """The names that the table, and so its row type, has had."""
    partitions: Collection[int] = ()
    """As of the last look. A table that is not partitioned is its own."""
    lenders: set[int] = field(default_factory=set)
    """The tables whose rows the stream has shown in a partition of it, which no look found attached."""
    streamed: list[Layout] = field(default_factory=list)
    """The layouts of its past Relation messages, with the latest last."""

    @classmethod
    def recall(cls, stored: TableDefinition) -> Self:
        known = cls(key=stored.key, hidden=dict(stored.hidden), names={stored.name.partition(".")[2]})
        known.partitions = tuple(stored.leaves)
        if shape := stored.shape:
            known.seen = SeenTable(shape.columns, shape.last_number, stored.history)
        return known

    def follow(
        self, source: SourceTable, lsn: int, long_dropped: Collection[int], *, is_baseline: bool
    ) -> SeenTable:
        """Takes in a look. At a baseline the columns are taken to be old, though no look has shown them."""
        attributes, traces = source.definition.attributes, source.traces
        traced = dict(traces.columns)
        columns = {
            attributes[it.name].number: ColumnDefinition(
                name=it.name, declared=traced[it.name].declared, type=it.type, stamp=traced[it.name].stamp
            )
            for it in source.table.columns
        }
        now = SeenTable(columns, traces.last_number)
        before = self._guess_earlier(now) if is_baseline else self.seen or SeenTable({}, 0)
        self.seen, self.key = before.becomes(now, lsn), source.table.key
        if not before.last_number:
            original = [number for number, it in columns.items() if traced[it.name].is_original]
            self.seen = self.seen.untouched_in([*original, *long_dropped])
        self.is_gone = self.is_passed = False
        self.partitions = tuple(leaf.oid for leaf in source.published.leaves)
        self.names.add(source.table.name)
        return self.seen

    def _guess_earlier(self, now: SeenTable) -> SeenTable:
        """Only the hidden columns' former names are known. The others are taken to be as they are today."""
        columns = dict(now.columns)
        for number, hidden in self.hidden.items():
            if number not in columns or columns[number].name != hidden.hidden_as.column:
                columns[number] = ColumnDefinition(
                    name=hidden.hidden_as.column, declared="", type=PgType(0, ""), stamp=""
                )
        return replace(now, columns=columns)

    def hide(self, number: int, hidden_as: HiddenAs, name: str) -> bool:
        """Notes how a column is hidden, and a name that it has had. Returns whether either is news."""
        before = self.hidden.get(number)
        names = before.names | {name} if before else frozenset([name])
        elsewhere = before.partition_numbers if before else {}
        self.hidden[number] = HiddenColumn(hidden_as=hidden_as, names=names, partition_numbers=elsewhere)
        return self.hidden[number] != before

    def number_partitions(self, partitions: Mapping[int, Mapping[str, int]]) -> None:
        """Notes where each partition has the hidden columns. While it is attached, their names tell that."""
        for number, name in self._hidden_layout().items():
            found = {oid: numbers.get(name, number) for oid, numbers in partitions.items()}
            differing = {oid: each for oid, each in found.items() if each != number}
            self.hidden[number] = self.hidden[number].model_copy(update={"partition_numbers": differing})

    def hidden_in_partition(self, oid: int, numbers: Mapping[str, int]) -> dict[int, HiddenColumn]:
        """Its hidden columns, by their numbers in a former partition, whose columns have `numbers` today.

        A column that has the name of one is hidden too, as it would be in any new table.
        """
        namesakes, taken = {}, {}
        for number, name in self._hidden_layout().items():
            taken[self.hidden[number].partition_numbers.get(oid, number)] = self._for_another_table(number)
            if name in numbers:
                namesakes[numbers[name]] = self._for_another_table(number)
        return namesakes | taken

    def hidden_in_restored(self, numbers: Mapping[str, int]) -> dict[int, HiddenColumn]:
        """Its hidden columns, by their numbers in a restored copy of it.

        `numbers` are that table's today. It began with the same names, and mostly with the same numbers
        too, so where a name is gone, the number is taken to be this table's.
        """
        layout = self._hidden_layout()
        return {numbers.get(name, number): self._for_another_table(number) for number, name in layout.items()}

    def _hidden_layout(self) -> dict[int, str]:
        """The names of the hidden columns that the last look found."""
        layout = self.seen.layout if self.seen else {}
        return {number: layout[number] for number in self.hidden if number in layout}

    def _for_another_table(self, number: int) -> HiddenColumn:
        """A hidden column, less its numbers in this table's partitions."""
        return self.hidden[number].model_copy(update={"partition_numbers": {}})

    def has_every_name(self, table: Table) -> bool:
        """Whether it had a column under each name that this table has."""
        return self.seen is not None and {it.name for it in table.columns} <= set(self.seen.layout.values())

    def hidden_names(self) -> Iterator[tuple[str, HiddenAs]]:
        """Each name that one of its hidden columns has had."""
        for column in self.hidden.values():
            for name in sorted(column.names):
                yield name, column.hidden_as

    def doubted_names(self) -> Iterator[tuple[str, HiddenAs]]:
        """Like `hidden_names`, with those that may have been a hidden column's in a past message."""
        yield from self.hidden_names()
        for layout in self.streamed:
            yield from ((name, hidden_as) for name, hidden_as in layout if hidden_as)

    def layouts(self) -> Iterator[Layout]:
        """Those that looks and messages have shown since the slot's position."""
        hidden = {number: column.hidden_as for number, column in self.hidden.items()}
        if self.seen:
            for layout in filter(None, self.seen.layouts):
                yield tuple((name, hidden.get(number)) for number, name in layout.items())
        yield from self.streamed

    def had_in_clear(self, name: str) -> bool:
        """Whether a column was published in clear under this name before the slot's position."""
        if self.seen is None:
            return False
        old_names = {n: it for n, it in self.seen.layout.items() if n not in self.seen.changes.newly_named}
        old_columns = [*self.seen.layouts[0].items(), *old_names.items()]
        return any(it == name and number not in self.hidden for number, it in old_columns)

    def keeps_hidden_names(self, names: list[str]) -> bool:
        """Whether a message has each hidden column's name where changes to other columns would leave it."""
        layouts = (each for each in self.layouts() if any(hidden for _, hidden in each))
        return any(_keeps_hidden_names(layout, names) for layout in layouts)

    def had_type(self, column: Column) -> bool:
        """Whether a column has had this name and type since before the slot's position."""
        if self.seen is None:
            return False
        return any(
            (it.name, it.type.oid) == (column.name, column.type.oid)
            for number, it in self.seen.columns.items()
            if number not in self.seen.changes.recent
        )

    def candidates(self, table: Table) -> list[Candidates]:
        """What each column may be, in a message that describes the table like this."""
        names, found = [column.name for column in table.columns], None
        if self.seen and not self.is_gone:
            found = self.seen.candidates(names, set(table.key) & set(self.key))
        if found is None:
            return self._candidates_by_place(names, table.key)
        return [
            Candidates(
                [self.hidden[number].hidden_as for number in sorted(numbers & self.hidden.keys())],
                may_be_clear=not numbers <= self.hidden.keys(),
                numbers=numbers,
            )
            for numbers in found
        ]

    def holders(self, name: str, message: Mapping[str, Candidates]) -> set[int]:
        """The columns to hide, since the one of this name in a message had hidden values.

        That is each one that it may be. Only in a table that an earlier look has shown, a reading is
        preferred in which the message makes sense without hiding a published column.
        """
        numbers, layout = message[name].numbers, self.seen.layout if self.seen else {}
        if self.seen and self.seen.is_new:
            return numbers
        if already_hidden := numbers & self.hidden.keys():
            return already_hidden
        dropped = numbers - layout.keys()
        for number in numbers - dropped:
            namesake = message.get(layout[number])
            if namesake is None or layout[number] == name or number not in namesake.numbers:
                return numbers
        return dropped or numbers  # the message shows each of the others under the name that it has today

    def _candidates_by_place(self, names: list[str], key: tuple[str, ...]) -> list[Candidates]:
        """For a table that is gone, so that the catalog cannot tell which columns were touched.

        All that holds is that a column never moves to a later place. Even a message that repeats a layout
        can follow a drop, after which a hidden column was given its neighbour's name.
        """
        layouts = list(self.layouts())
        repeated = [each for each in layouts if [name for name, _ in each] == names[: len(each)]]
        found = []
        for place, name in enumerate(names):
            certain = [hidden for each in repeated for _, hidden in each[place : place + 1] if hidden]
            possible = [hidden for each in layouts for _, hidden in each[place:] if hidden]
            found.append(Candidates(certain if name in key else certain + possible, not certain, set()))
        return found


def _keeps_hidden_names(layout: Layout, names: list[str]) -> bool:
    """Such a name is at its place or before it, and no other name has crossed it."""
    former = [name for name, _ in layout]
    for place, (name, hidden) in enumerate(layout):
        if hidden is None:
            continue
        if name not in names[: place + 1]:
            return False
        now = names.index(name)
        if set(names[:now]) & set(former[place:]) or set(names[now:]) & set(former[:place]):
            return False
    return True
