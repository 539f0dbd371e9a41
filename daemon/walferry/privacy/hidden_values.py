"""The second rule of hiding: which hidden values a new column may have got. There is no I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from walferry.postgres.types import RowType
from walferry.privacy.hiding_rules import HidingRules
from walferry.privacy.known_tables import KnownTable
from walferry.records.table import Column, HiddenAs, Table

_COMMON_KEY = "id"
"""Nearly every table has a column of this name, so the name alone does not hide one."""


class HiddenValues:
    """Where the hidden values are at one moment, and so where a new column may have got some from."""

    def __init__(
        self, rules: HidingRules, protected: Mapping[int, KnownTable], rows: Mapping[int, list[RowType]]
    ) -> None:
        """`protected` are the tables with hidden columns, and `rows` the row types within each type."""
        self._rules, self._protected, self._rows = rules, protected, rows
        self._by_name: defaultdict[str, list[tuple[int, HiddenAs, bool]]] = defaultdict(list)
        for oid, known in protected.items():
            certain = set(known.hidden_names())
            for name, hidden_as in dict.fromkeys(known.doubted_names()):
                self._by_name[name.lower()].append((oid, hidden_as, (name, hidden_as) in certain))

    def named_like(self, table: Table, column: Column) -> list[HiddenAs]:
        """The hidden columns that have had this column's name, in any letter case.

        Within one table a name counts only if that is certain. Otherwise each column that is added in a
        dropped one's place would be hidden for good.
        """
        return [
            hidden_as
            for oid, hidden_as, is_certain in self._by_name.get(column.name.lower(), ())
            if (is_certain or oid != table.oid)
            and str(hidden_as) != f"{table}.{column.name}"  # the settings alone decide about that name
            and (column.name.lower() != _COMMON_KEY or self._has_columns_of(table, oid))
        ]

    def in_partitions(self, partitions: Iterable[int], column: Column) -> list[HiddenAs]:
        """How a root's column is hidden in those of its partitions that have been tables of their own."""
        oids, namesakes = set(partitions), self._by_name.get(column.name.lower(), ())
        return [hidden_as for oid, hidden_as, _ in namesakes if oid in oids]

    def within(self, column: Column) -> Iterator[HiddenAs]:
        """The hidden columns in the rows that a value of this column's type can hold."""
        if column.type.builtin:
            return
        if column.type.oid not in self._rows:  # it was dropped, and the stream gave only its name
            for known in self._protected.values():
                if {column.type.name, column.type.name.removeprefix("_")} & known.names:
                    yield from (hidden_as for _, hidden_as in known.doubted_names())
        for row in self._rows.get(column.type.oid, ()):
            if row.relation_oid in self._protected:
                yield from (each.hidden_as for each in self._protected[row.relation_oid].hidden.values())
            for name in row.fields:
                yield from self._rules.by_setting(row.name, name)
                if name.lower() != _COMMON_KEY:
                    yield from (hidden_as for _, hidden_as, _ in self._by_name.get(name.lower(), ()))

    def _has_columns_of(self, table: Table, oid: int) -> bool:
        names = {column.name for column in table.columns}
        return any(names.issuperset(dict(layout)) for layout in self._protected[oid].layouts())
