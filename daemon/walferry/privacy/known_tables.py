"""What is known of each table, and of where its hidden values are. There is no I/O."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from walferry.postgres.catalog import SourceTable
from walferry.privacy.column_history import (
    Layout,
    SeenColumn,
    SeenTable,
    Suspicion,
    suspect_by_place,
)
from walferry.records.table import Table
from walferry.records.types.privacy import unmarked
from walferry.state.table_definition import TableDefinition


@dataclass(frozen=True)
class Remembered:
    """What a checkpoint holds of hidden columns."""

    tables: Mapping[int, TableDefinition] = field(default_factory=dict)
    unpublished: Mapping[int, Mapping[int, str]] = field(default_factory=dict)
    """The hidden columns of the tables that have left the publications, and may come back."""


@dataclass
class KnownTable:
    seen: SeenTable | None = None
    """None for a table that only the stream has shown, or that is known only from format 1."""
    is_gone: bool = False
    is_passed: bool = False
    """It is gone, and the slot holds none of its changes."""
    key: tuple[str, ...] = ()
    hidden: dict[int, str] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    """The names that the table, and so its row type, has had."""
    streamed: set[Layout] = field(default_factory=set)
    """The layouts with hidden columns that past Relation messages have shown."""
    previous: Layout | None = None
    clear_before: frozenset[tuple[str, int]] = frozenset()
    """The names and types of the columns that were already published in clear when this attempt began."""

    @property
    def recent(self) -> frozenset[int]:
        return self.seen.recent if self.seen else frozenset()

    @property
    def layouts(self) -> Iterator[Layout]:
        for layout in self.seen.layouts if self.seen else ():
            yield tuple((name, self.hidden.get(number)) for number, name in layout.items())
        if self.seen is None and self.hidden:
            hidden = (self.hidden.get(number + 1) for number in range(max(self.hidden)))
            yield tuple((unmarked(name or "").rpartition(".")[2], name) for name in hidden)
        yield from self.streamed

    def suspect(self, table: Table) -> list[Suspicion]:
        names = [column.name for column in table.columns]
        if self.seen is None or self.is_gone:
            return suspect_by_place(names, table.key, list(self.layouts), self.previous)
        return [
            Suspicion(
                [self.hidden[number] for number in sorted(numbers) if number in self.hidden],
                not numbers <= self.hidden.keys(),
                numbers,
            )
            for numbers in self.seen.candidates(names, set(table.key) & set(self.key))
        ]


def recall(stored: TableDefinition) -> KnownTable:
    known = KnownTable(key=stored.key, hidden=dict(stored.hidden), names={stored.name.partition(".")[2]})
    if shape := stored.shape:
        columns = {n: SeenColumn(each.name, each.type.oid, each.stamp) for n, each in shape.columns.items()}
        known.seen = SeenTable(columns, shape.last_number, stored.history)
        known.clear_before = clear_columns_of(known.seen, known.hidden)
    return known


def seen_in(source: SourceTable) -> SeenTable:
    attributes, traces = source.definition.attributes, source.traces
    columns = {
        attributes[each.name].number: SeenColumn(each.name, each.type.oid, traces.columns[each.name].stamp)
        for each in source.table.columns
    }
    return SeenTable(columns, traces.last_number)


def guess_earlier(now: SeenTable, hidden: Mapping[int, str]) -> SeenTable:
    """Format 1 has only the names of the hidden columns. The others are taken to be as they are today."""
    columns = dict(now.columns)
    for number, label in hidden.items():
        if number not in columns or not label.endswith(f".{columns[number].name}"):
            columns[number] = SeenColumn(label.rpartition(".")[2], 0, "")
    return replace(now, columns=columns)


def clear_columns_of(seen: SeenTable, hidden: Iterable[int]) -> frozenset[tuple[str, int]]:
    numbers = seen.columns.keys() - hidden - seen.recent
    return frozenset((seen.columns[number].name, seen.columns[number].type_oid) for number in numbers)
