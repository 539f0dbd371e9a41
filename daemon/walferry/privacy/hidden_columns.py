"""Keeping hidden values hidden when their column is renamed, dropped or copied.

The privacy settings and the steps of TRANSFORMS go by names, but values do not stay under one name. So each
column that has held hidden values is remembered by its number, with the name under which they were hidden,
and is treated as that name is. Wherever it cannot be told whether a column holds such values, it is left out.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from walferry.postgres import server
from walferry.postgres.catalog import SourceTable
from walferry.postgres.connections import Connection
from walferry.postgres.row_types import RowType, row_types
from walferry.privacy.column_history import (
    Layout,
    SeenTable,
    Suspicion,
)
from walferry.privacy.hiding_rules import HidingRules
from walferry.privacy.known_tables import (
    KnownTable,
    Remembered,
    clear_columns_of,
    guess_earlier,
    recall,
    seen_in,
)
from walferry.records.table import Column, Hiding, Table
from walferry.records.types.privacy import Treatment, hides_any, is_by_steps, strictest, treatment, unmarked
from walferry.settings import Settings
from walferry.state.table_definition import ColumnHistory

_FEWEST_NAMES_IN_COMMON = 2
_EXISTING = "SELECT oid FROM pg_class WHERE oid = ANY(%s::oid[])"
_NO_COLUMNS = SeenTable({}, 0)


class HiddenColumns:
    """Only one thread at a time may use it."""

    def __init__(self, settings: Settings, remembered: Remembered | None) -> None:
        """`remembered` is what the checkpoint knows of hidden columns.

        If it has no table, the pipeline is new, and only the settings hide columns of the existing tables.
        None means that the checkpoint cannot be read. Any table may then be a later copy of a protected one.
        """
        self._settings, self._rules = settings, HidingRules(settings)
        self._is_first_look = remembered is not None and not remembered.tables
        remembered = remembered or Remembered()
        # A table that has had a fault ever since it appeared has no selection. It still counts as new.
        planned = {oid: each for oid, each in remembered.tables.items() if each.selection}
        has_hidden = remembered.unpublished or any(each.hidden for each in planned.values())
        self._is_idle = not (has_hidden or hides_any(settings))
        self._known = {} if self._is_idle else {oid: recall(each) for oid, each in planned.items()}
        self._without_shape = {oid for oid, each in self._known.items() if each.seen is None}
        for oid in remembered.unpublished.keys() - planned.keys():
            self._known[oid] = KnownTable(
                hidden=dict(remembered.unpublished[oid]), is_gone=True, is_passed=True
            )
        self._protected = {oid: each for oid, each in self._known.items() if each.hidden}
        self._waiting = {oid for oid, each in self._known.items() if each.seen and each.seen.history}
        self.outdated: set[int] = set()
        """The tables to pass through `today` again, although the catalog shows no change to them."""

    def remembered(self, oid: int) -> tuple[dict[int, str], ColumnHistory | None]:
        """The table's hidden columns and their history, which its stored definition must hold."""
        known = self._known.get(oid)
        return (dict(known.hidden), known.seen.history if known.seen else None) if known else ({}, None)

    def take_outdated(self, connection: Connection) -> set[int]:
        self._settle(connection)
        outdated, self.outdated = self.outdated, set()
        return outdated

    def _settle(self, connection: Connection) -> None:
        """Forgets the earlier columns of each table whose last change the slot has passed."""
        if not self._waiting or not (slot := server.slot(connection, self._settings.slot)):
            return
        for oid in list(self._waiting):
            known = self._known[oid]
            if (
                known.seen
                and known.seen.history
                and known.seen.history.until <= (slot.confirmed_flush_lsn or 0)
            ):
                known.seen = replace(known.seen, history=None)
                self._waiting.remove(oid)
                if not known.is_gone:
                    known.streamed.clear()
                    self.outdated.add(oid)

    def note_gone(self, oids: Iterable[int]) -> None:
        for known in (self._known[oid] for oid in oids if oid in self._known):
            known.is_gone = True

    def forget(self, oids: Iterable[int]) -> None:
        """Called for tables that are gone, once the slot holds none of their changes."""
        for oid in self._known.keys() & oids:
            self._known[oid].is_passed = True
            if not self._known[oid].hidden:
                self._remove(oid)

    def unpublished(self, connection: Connection) -> dict[int, dict[int, str]]:
        """What the checkpoint must hold of the tables that exist, but are no longer published."""
        gone = {oid: each for oid, each in self._protected.items() if each.is_gone and each.hidden}
        if not gone:
            return {}
        existing = {oid for (oid,) in connection.execute(_EXISTING, [list(gone)])}
        for oid in gone.keys() - existing:
            if gone[oid].is_passed:
                self._remove(oid)
        return {oid: dict(gone[oid].hidden) for oid in existing}

    def _remove(self, oid: int) -> None:
        del self._known[oid]
        self._protected.pop(oid, None)
        self._waiting.discard(oid)

    def today(self, connection: Connection, sources: Mapping[int, SourceTable]) -> dict[int, SourceTable]:
        """Returns the same tables, each marked with the columns to hide in it."""
        if self._is_idle or not sources:
            return dict(sources)
        lsn = server.wal_mark(connection)
        for source in sources.values():
            self._follow(source, lsn)
        self._is_first_look = False
        held = _held_rows(connection, (source.table for source in sources.values()))
        # Repeat until nothing changes, since a table that took hidden values may itself have been copied.
        while [oid for oid in sorted(sources) if self._hide_alike(sources[oid], held)]:
            pass
        namesakes = {
            name.rpartition(".")[2].lower(): name
            for known in self._protected.values()
            for name in known.hidden.values()
            if treatment(self._settings, name) is not Treatment.SHORTENED and not is_by_steps(name)
        }
        return {
            oid: replace(source, table=self._dressed(source, held, namesakes))
            for oid, source in sources.items()
        }

    def all_today(self, connection: Connection, sources: Mapping[int, SourceTable]) -> dict[int, SourceTable]:
        """Like `today`, for a caller that has loaded every table. Any other known table is then gone."""
        self.note_gone(self._known.keys() - sources.keys())
        return self.today(connection, sources)

    def past(self, connection: Connection, table: Table) -> Table:
        """Like `today`, for a table as an earlier Relation message described it.

        The message can reveal more columns to hide in today's tables, which then become `outdated`.
        """
        if self._is_idle:
            return table
        known = self._known.setdefault(table.oid, KnownTable())
        known.names.add(table.name)
        held, copied = _held_rows(connection, [table]), self._copied(table)
        suspicions = dict(zip((column.name for column in table.columns), known.suspect(table), strict=True))
        hidden_as, withheld, layout = {}, set(), []
        for column in table.columns:
            suspicion, own = suspicions[column.name], self._rules.own_names(table, column)
            was_clear = (column.name, column.type.oid) in known.clear_before
            evident = own + ([] if was_clear else self._origins(table, column, copied, held))
            suspected = self._rules.binding(table, column, suspicion.hidden_as)
            name = strictest(self._settings, evident + suspected)
            layout.append((column.name, name))
            if name and not evident and suspicion.may_be_clear:
                withheld.add(column.name)
            elif name and name not in own:
                hidden_as[column.name] = name
            if name and evident and not suspicion.hidden_as:
                self._learn(table.oid, suspicion.numbers, suspicions, name)
        known.previous = tuple(layout)
        if any(name for _, name in layout) and tuple(layout) not in set(known.layouts):
            known.streamed.add(tuple(layout))
            self._protected[table.oid] = known
            self.outdated |= {oid for oid in self._waiting if self._known[oid].recent}
        return replace(table, hiding=Hiding(hidden_as, frozenset(withheld)))

    def _follow(self, source: SourceTable, lsn: int) -> None:
        table, now = source.table, seen_in(source)
        known = self._known.setdefault(table.oid, KnownTable())
        is_baseline = self._is_first_look or table.oid in self._without_shape
        self._without_shape.discard(table.oid)
        if is_baseline:
            known.clear_before = clear_columns_of(now, known.hidden)
            before = guess_earlier(now, known.hidden)
        else:
            before = known.seen or _NO_COLUMNS
        known.seen, known.key = before.becomes(now, lsn), table.key
        known.is_gone = known.is_passed = False
        known.names.add(table.name)
        if known.seen.history:
            self._waiting.add(table.oid)
        for number in source.traces.dropped_numbers - known.seen.touched:
            known.hidden.pop(number, None)
        for number, column in zip(now.columns, table.columns, strict=True):
            label, was = f"{table}.{column.name}", known.hidden.pop(number, None)
            # If the user has taken the column's own name out of the settings, it is meant to be published.
            earlier = self._rules.binding(table, column, [was] if was and unmarked(was) != label else [])
            if name := strictest(self._settings, [*self._rules.own_names(table, column), *earlier]):
                known.hidden[number] = name
        if known.hidden:
            self._protected[table.oid] = known
        elif not known.streamed:
            self._protected.pop(table.oid, None)

    def _hide_alike(self, source: SourceTable, held: Mapping[int, list[RowType]]) -> bool:
        table = source.table
        known, changed = self._known[table.oid], False
        copied = self._copied(table) if known.recent else {}
        attached = self._attached(source)
        for column in table.columns:
            number = source.definition.attributes[column.name].number
            found = self._origins(table, column, copied, held) if number in known.recent else []
            if attached.get(column.name):
                found += self._rules.binding(table, column, attached[column.name])
            if found:
                was = known.hidden.get(number)
                known.hidden[number] = strictest(self._settings, [*filter(None, [was]), *found]) or ""
                self._protected[table.oid] = known
                changed |= known.hidden[number] != was
        return changed

    def _origins(
        self, table: Table, column: Column, copied: Mapping[str, list[str]], held: Mapping[int, list[RowType]]
    ) -> list[str]:
        """The hidden columns of other tables whose values this one seems to hold."""
        return self._rules.binding(table, column, [*copied.get(column.name, ()), *self._within(column, held)])

    def _within(self, column: Column, held: Mapping[int, list[RowType]]) -> Iterator[str]:
        if column.type.builtin:
            return
        if column.type.oid not in held:  # it was dropped, and the stream gave only its name
            for known in self._protected.values():
                if {column.type.name, column.type.name.removeprefix("_")} & known.names:
                    yield from (name for layout in known.layouts for _, name in layout if name)
        for row in held.get(column.type.oid, ()):
            yield from (name for name in row.fields if treatment(self._settings, name))
            if known_row := self._protected.get(row.relation_oid):
                yield from known_row.hidden.values()

    def _copied(self, table: Table) -> dict[str, list[str]]:
        """The names that each column is hidden as in the tables that this one seems to be a copy of."""
        names = [column.name for column in table.columns]
        present, found = set(names), dict[str, list[str]]()
        for oid, known in self._protected.items():
            for layout in known.layouts if oid != table.oid else ():
                if layout and all(name in present for name, _ in layout):
                    pairs: Iterable[tuple[str, str | None]] = layout
                elif _is_renamed_copy(names, layout, known):
                    pairs = zip(names, (hidden for _, hidden in layout), strict=True)
                else:
                    continue
                for name, hidden in pairs:
                    found.setdefault(name, []).extend(filter(None, [hidden]))
        return found

    def _attached(self, source: SourceTable) -> dict[str, list[str]]:
        """The names that each column was hidden as in partitions that were once tables of their own."""
        found: dict[str, list[str]] = {}
        for leaf in source.published.leaves:
            if leaf.oid != source.table.oid and leaf.oid in self._protected:
                for name, hidden in chain.from_iterable(self._protected[leaf.oid].layouts):
                    found.setdefault(name, []).extend(filter(None, [hidden]))
        return found

    def _learn(self, oid: int, numbers: set[int], suspicions: Mapping[str, Suspicion], name: str) -> None:
        """The stream shows that a column had a hidden name which no look saw. It stays hidden today."""
        known = self._known[oid]
        names = known.seen.layout if known.seen else {}
        for number in numbers:
            # Among several candidates, skip one that the message shows elsewhere under its present name.
            namesake = suspicions.get(names.get(number, ""))
            if (
                len(numbers) == 1
                or not namesake
                or namesake.numbers is numbers
                or number not in namesake.numbers
            ):
                known.hidden[number] = name
                self._protected[oid] = known
                self.outdated |= {oid, *(each for each in self._waiting if self._known[each].recent)}

    def _dressed(
        self, source: SourceTable, held: Mapping[int, list[RowType]], namesakes: Mapping[str, str]
    ) -> Table:
        table = source.table
        known = self._known[table.oid]
        hidden_as, withheld, warnings = {}, set(), []
        # The stream uses today's plan for any message that looks like today's table.
        for column, suspicion in zip(table.columns, known.suspect(table), strict=True):
            label = f"{table}.{column.name}"
            own = known.hidden.get(source.definition.attributes[column.name].number)
            others = self._rules.binding(table, column, suspicion.hidden_as)
            if own and unmarked(own) != label:
                hidden_as[column.name] = own
            if strictest(self._settings, [*filter(None, [own]), *others]) != own:
                withheld.add(column.name)
            elif not own and not self._rules.is_cleared(table, column):
                warnings += _doubts(label, column, list(self._within(column, held)), namesakes)
        return replace(table, hiding=Hiding(hidden_as, frozenset(withheld), tuple(warnings)))


def _held_rows(connection: Connection, tables: Iterable[Table]) -> dict[int, list[RowType]]:
    return row_types(
        connection, {c.type.oid for table in tables for c in table.columns if not c.type.builtin}
    )


def _is_renamed_copy(names: Sequence[str], layout: Layout, known: KnownTable) -> bool:
    """Whether only the hidden columns' names differ, and those may have had others that nobody saw."""
    seen = known.seen
    if len(names) != len(layout) or seen is None or not (known.is_gone or seen.touched & known.hidden.keys()):
        return False
    if seen.history and not seen.history.last_number:
        return False  # all its columns count as touched only because it is new
    clear = [name == theirs for name, (theirs, hidden) in zip(names, layout, strict=True) if not hidden]
    return len(clear) >= _FEWEST_NAMES_IN_COMMON and all(clear)


def _doubts(label: str, column: Column, within: Sequence[str], namesakes: Mapping[str, str]) -> list[str]:
    if within:
        doubt = f"its type holds {within[0]}, which is hidden"
    elif namesake := namesakes.get(column.name.lower()):
        doubt = f"it has the name of {namesake}, which is hidden"
    else:
        return []
    return [
        f"column {label} is published in clear, although {doubt}; add it to WALFERRY_EXCLUDE_COLUMNS, "
        "or to WALFERRY_CLEAR_COLUMNS if that is meant"
    ]
