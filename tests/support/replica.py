"""Tables in memory, kept by applying the events of `walferry.consumer` as its manual says."""

from collections.abc import Iterable
from typing import Any

from walferry.consumer import UNAVAILABLE, Change, Event, Rebuild, SchemaChange, TableSchema, Truncation


class Replica:
    def __init__(self) -> None:
        self.tables: dict[int, TableSchema] = {}
        self.rebuilds: list[Rebuild] = []
        self._rows: dict[int, dict[object, dict[int, Any]]] = {}  # each row by its columns' numbers

    def rows(self, name: str) -> list[tuple]:
        """Sorted by their text."""
        [table] = [each for each in self.tables.values() if each.name == name]
        rows = self._rows[table.id].values()
        return sorted((tuple(row.get(each.number) for each in table.columns) for row in rows), key=repr)

    def apply(self, events: Iterable[Event]) -> None:
        for event in events:
            match event:
                case Change():
                    self._change(event)
                case Truncation():
                    self._rows[event.table.id].clear()
                    self.rebuilds += [event] * isinstance(event, Rebuild)
                case SchemaChange(old, None):
                    assert self.tables.pop(old.id) == old
                    del self._rows[old.id]
                case SchemaChange(old, new):
                    assert self.tables.get(new.id) == old
                    self.tables[new.id] = new
                    numbers = {column.number for column in new.columns}
                    for row in self._rows.setdefault(new.id, {}).values():
                        for dropped in row.keys() - numbers:
                            del row[dropped]

    def _change(self, change: Change) -> None:
        table = change.table
        assert self.tables[table.id] == table
        rows, numbers = self._rows[table.id], [column.number for column in table.columns]
        if table.key:
            key, old = change.key, rows.pop(change.old_key or change.key, {})
        else:
            key, old = object(), {}
            if change.old_values:
                wanted = list(change.old_values)
                del rows[next(each for each, row in rows.items() if list(map(row.get, numbers)) == wanted)]
        if change.values is not None:
            values = zip(numbers, change.values, strict=True)
            rows[key] = {number: old[number] if value is UNAVAILABLE else value for number, value in values}
