"""Applies the rules of hiding to all tables: to those of today, and to those of past Relation messages."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from walferry.postgres import server
from walferry.postgres.catalog import SourceTable
from walferry.postgres.connections import Connection
from walferry.postgres.definitions import Definition, definitions
from walferry.postgres.types import RowType, row_types
from walferry.privacy.hidden_values import HiddenValues
from walferry.privacy.hiding_rules import HidingRules
from walferry.privacy.known_tables import Candidates, KnownTable, Remembered
from walferry.records.table import Column, HiddenAs, HiddenBy, Hiding, Table
from walferry.records.types.privacy import hides_any
from walferry.settings import Settings
from walferry.state.table_definition import ColumnHistory, HiddenColumn

_EXISTING = "SELECT oid FROM pg_class WHERE oid = ANY(%s::oid[])"
# The slot decodes nothing with a catalog from before its catalog_xmin, so no message can have these columns.
_LONG_DROPPED = """
    SELECT attrelid, array_agg(attnum) FROM pg_attribute dropped, pg_replication_slots slot
    WHERE attrelid IN (SELECT unnest(%s::oid[])) AND attisdropped
      AND slot.slot_name = %s AND age(dropped.xmin) > age(slot.catalog_xmin)
    GROUP BY attrelid
"""
_HIDDEN_BY = {
    HiddenBy.SETTING: "",
    HiddenBy.STEP: " (dropped or masked by a step)",
    HiddenBy.KEEP: " (left out by a keep step)",
}


class HiddenColumns:
    """The pipeline's memory of hidden columns. Only one thread at a time may use it."""

    def __init__(self, settings: Settings, remembered: Remembered | None) -> None:
        """`remembered` is what the checkpoint knows of hidden columns.

        If it has no table, the pipeline is new, and only the settings hide columns of the existing tables.
        None means that the checkpoint cannot be read. Every column then counts as one that appeared later.
        """
        self._slot, self._rules = settings.slot, HidingRules(settings)
        self._is_first_look = remembered is not None and not (remembered.tables or remembered.unpublished)
        remembered = remembered or Remembered()
        # A table that has had a fault ever since it appeared has no selection. It still counts as new.
        planned = {oid: each for oid, each in remembered.tables.items() if each.is_planned}
        has_hidden = remembered.unpublished or any(each.hidden for each in planned.values())
        self._is_idle = not (has_hidden or hides_any(settings))
        self._known = {} if self._is_idle else {oid: KnownTable.recall(it) for oid, it in planned.items()}
        self._without_shape = {oid for oid, each in self._known.items() if each.seen is None}
        for oid in remembered.unpublished.keys() - planned.keys():
            hidden = dict(remembered.unpublished[oid])
            self._known[oid] = KnownTable(hidden=hidden, is_gone=True, is_passed=True)
        self._restored: dict[str, KnownTable] = {}
        if not remembered.is_same_database:
            # Its tables are found by name. Under negative oids, which no table has, they keep names hidden.
            self._restored = {planned[oid].name: it for oid, it in self._known.items() if oid in planned}
            self._known = {-abs(oid): replace(it, partitions=()) for oid, it in self._known.items()}
            self._without_shape.clear()
        self.outdated: set[int] = set()
        """The tables to pass through `today` again, although the catalog shows no change to them."""

    def today(self, connection: Connection, sources: Mapping[int, SourceTable]) -> dict[int, SourceTable]:
        """Returns the same tables, each marked with the columns to hide in it."""
        if self._is_idle or not sources:
            return dict(sources)
        lsn = server.wal_mark(connection)
        self._follow_partitions(connection, sources)
        long_dropped = self._long_dropped(connection, sources)
        for oid, source in sources.items():
            self._follow(source, lsn, long_dropped.get(oid, ()))
        self._is_first_look = False
        rows = _row_types(connection, [source.table for source in sources.values()])
        has_spread = True
        while has_spread:  # a column that has just been hidden may pass its values on in turn
            values, has_spread = self._values(rows), False
            for source in sources.values():
                has_spread |= self._hide_new_columns(source, values)
                has_spread |= self._hide_former_namesakes(source.table)
        self._number_partitions(connection, sources)
        return {oid: replace(source, table=self._marked(source, values)) for oid, source in sources.items()}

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
        known, rules = self._known.setdefault(table.oid, KnownTable()), self._rules
        known.names.add(table.name)
        values = self._values(_row_types(connection, [table]))
        candidates = dict(zip((each.name for each in table.columns), known.candidates(table), strict=True))
        inherited, withheld, layout = {}, set(), {}
        is_in_place = known.keeps_hidden_names(list(candidates))
        for column in table.columns:
            own, possible = rules.own(table, column), candidates[column.name]
            others = values.in_partitions(known.lenders, column)
            if not known.had_in_clear(column.name):
                others += values.named_like(table, column)
            if not known.had_type(column):
                others += values.within(column)
            evident = own + rules.inherited(table, column, others)
            hidden_as = rules.strictest(evident + rules.inherited(table, column, possible.hidden_as))
            layout[column.name] = hidden_as
            if hidden_as is None:
                continue
            if not evident and possible.may_be_clear:
                withheld.add(column.name)
                if is_in_place and not possible.numbers:
                    layout[column.name] = None  # or a rebuilt table would lose this column for good
                continue
            if hidden_as not in own:
                inherited[column.name] = hidden_as
            # A `keep` step leaves out the former name of a column that was renamed in it, which is no secret.
            if hidden_as.by is not HiddenBy.KEEP or not known.had_in_clear(column.name):
                self._learn(table.oid, column.name, hidden_as, candidates)
        names, streamed = set(known.doubted_names()), tuple(layout.items())
        known.streamed = [*(each for each in known.streamed if each != streamed), streamed]
        if names != set(known.doubted_names()):
            self._reconsider_new_columns()
        return replace(table, hiding=Hiding(inherited, frozenset(withheld)))

    def knows(self, oid: int) -> bool:
        """Whether this relation may bring hidden columns to a table that it is attached to."""
        return oid in self._known or bool(self._protected_roots(oid))

    def note_partition(self, connection: Connection, root: int, partition: Table) -> None:
        """The stream shows that a known relation was a partition of `root`, perhaps between two looks."""
        lenders = self._protected_roots(partition.oid) - {root}
        if partition.oid in self._known:
            self.past(connection, partition)
            lenders.add(partition.oid)
        known = self._known.setdefault(root, KnownTable())
        if not lenders <= known.lenders:
            known.lenders |= lenders
            self.outdated.add(root)

    def inherit(self, oid: int, hidden: Mapping[int, HiddenColumn]) -> None:
        """Takes in what another pipeline knew of a table that moves here. The table may become `outdated`."""
        if known := self._known.get(oid):
            for number, column in hidden.items():
                was = known.hidden.get(number, column)
                for name in column.names:
                    if known.hide(number, was.hidden_as, name):
                        self.outdated.add(oid)

    def remembered(self, oid: int) -> tuple[dict[int, HiddenColumn], ColumnHistory | None]:
        """The table's hidden columns and their history, which its stored definition must hold."""
        known = self._known.get(oid, KnownTable())
        return dict(known.hidden), known.seen.history if known.seen else None

    def take_outdated(self, connection: Connection) -> set[int]:
        """First forgets the history of each table whose last change the slot has passed."""
        changed = [(oid, it, it.seen) for oid, it in self._known.items() if it.seen and it.seen.history]
        if changed and (slot := server.slot(connection, self._slot)):
            for oid, known, seen in changed:
                if seen.changes.until <= (slot.confirmed_flush_lsn or 0) and not known.is_gone:
                    known.seen, known.streamed = replace(seen, history=None), []
                    self.outdated.add(oid)
        outdated, self.outdated = self.outdated, set()
        return outdated

    def note_gone(self, oids: Iterable[int]) -> None:
        for oid in self._known.keys() & oids:
            self._known[oid].is_gone = True

    def forget(self, oids: Iterable[int]) -> None:
        """Called for tables that are gone, once the slot holds none of their changes."""
        for oid in self._known.keys() & oids:
            if hidden := self._known.pop(oid).hidden:
                self._known[oid] = KnownTable(hidden=hidden, is_gone=True, is_passed=True)

    def unpublished(self, connection: Connection) -> dict[int, dict[int, HiddenColumn]]:
        """What the checkpoint must hold of the tables that are no longer published.

        One that exists may come back. One that was dropped is kept while it alone has some hidden name.
        """
        gone = {oid: each for oid, each in self._known.items() if each.is_gone and each.hidden}
        if not gone:
            return {}
        existing = {oid for (oid,) in connection.execute(_EXISTING, [[oid for oid in gone if oid > 0]])}
        for oid in sorted(gone.keys() - existing):
            if gone[oid].is_passed and not self._has_last_of_a_name(oid):
                del gone[oid], self._known[oid]
        return {oid: dict(each.hidden) for oid, each in gone.items()}

    def _has_last_of_a_name(self, oid: int) -> bool:
        elsewhere = {name for other, it in self._known.items() if other != oid for name in it.hidden_names()}
        its_own = set(self._known[oid].hidden_names()) - elsewhere
        return any(self._rules.would_hide(hidden_as) for _, hidden_as in its_own)

    def _values(self, rows: Mapping[int, list[RowType]]) -> HiddenValues:
        protected = {oid: each for oid, each in self._known.items() if each.hidden or each.streamed}
        return HiddenValues(self._rules, protected, rows)

    def _protected_roots(self, partition: int) -> set[int]:
        return {oid for oid, each in self._known.items() if each.hidden and partition in each.partitions}

    def _follow_partitions(self, connection: Connection, sources: Mapping[int, SourceTable]) -> None:
        """A partition takes its hidden columns along, when it is detached and when it is attached."""
        root_of = {leaf.oid: oid for oid, source in sources.items() for leaf in source.published.leaves}
        detached: dict[int, KnownTable] = {}
        for oid, root in self._known.items():
            if root.hidden and (oid in sources or root.is_gone):
                moved = {leaf for leaf in root.partitions if leaf != oid and root_of.get(leaf) != oid}
                detached |= dict.fromkeys(moved & root_of.keys() if root.is_gone else moved, root)
        attached = {leaf for leaf, root in root_of.items() if leaf != root and leaf in self._known}
        if not detached and not attached:
            return
        for oid, definition in definitions(connection, {*detached, *attached}).items():
            numbers = _numbers(definition)
            partition = self._known.setdefault(oid, KnownTable(is_gone=True, is_passed=True))
            if oid in detached:
                brought = detached[oid].hidden_in_partition(oid, numbers)
                partition.hidden = brought | partition.hidden
            for name, number in numbers.items():
                if number in partition.hidden:
                    partition.hide(number, partition.hidden[number].hidden_as, name)

    def _number_partitions(self, connection: Connection, oids: Iterable[int]) -> None:
        """A partition can be detached and have its columns renamed before the next look."""
        protected = {oid: self._known[oid] for oid in oids if self._known[oid].hidden}
        leaves = {leaf for oid, root in protected.items() for leaf in root.partitions if leaf != oid}
        found = definitions(connection, leaves) if leaves else {}
        for root in protected.values():
            root.number_partitions({leaf: _numbers(found[leaf]) for leaf in root.partitions if leaf in found})

    def _long_dropped(
        self, connection: Connection, sources: Mapping[int, SourceTable]
    ) -> dict[int, list[int]]:
        """A table that no look has shown may still be old, as a detached partition is."""
        unseen = (oid for oid in sources if oid not in self._known or self._known[oid].seen is None)
        oids = [oid for oid in unseen if sources[oid].traces.dropped_numbers]
        return dict(connection.execute(_LONG_DROPPED, [oids, self._slot]).fetchall()) if oids else {}

    def _follow(self, source: SourceTable, lsn: int, long_dropped: Collection[int]) -> None:
        """The first rule: a hidden column stays hidden under any name."""
        table, rules = source.table, self._rules
        known = self._known.setdefault(table.oid, KnownTable())
        is_baseline = self._is_first_look or table.oid in self._without_shape
        self._without_shape.discard(table.oid)
        original = self._restored.pop(str(table), None)
        if original and original.has_every_name(table):
            known.hidden, is_baseline = original.hidden_in_restored(_numbers(source.definition)), True
        seen = known.follow(source, lsn, long_dropped, is_baseline=is_baseline)
        for number in (source.traces.dropped_numbers - seen.changes.touched) & known.hidden.keys():
            if not rules.would_hide(known.hidden[number].hidden_as):  # or its names would still be hidden
                del known.hidden[number]
        for number, column in zip(seen.columns, table.columns, strict=True):
            found, was = rules.own(table, column), known.hidden.get(number)
            # If the user has taken the column's own name out of the settings, it is meant to be published.
            if was and str(was.hidden_as) != f"{table}.{column.name}":
                found += rules.inherited(table, column, [was.hidden_as])
            if hidden_as := rules.strictest(found):
                known.hide(number, hidden_as, column.name)
            else:
                known.hidden.pop(number, None)

    def _hide_new_columns(self, source: SourceTable, values: HiddenValues) -> bool:
        """The second rule: a column that appears where hidden values can go is hidden too.

        Returns whether it hid anything more.
        """
        table, known, has_spread = source.table, self._known[source.table.oid], False
        assert known.seen
        partitions = {*known.lenders, *known.partitions} - {table.oid}
        for number, column in zip(known.seen.columns, table.columns, strict=True):
            found = values.in_partitions(partitions, column) if partitions else []
            if number in known.seen.changes.newly_named:
                found += values.named_like(table, column)
            if number in known.seen.changes.recent:
                found += values.within(column)
            if found := self._rules.inherited(table, column, dict.fromkeys(found)):
                was = [known.hidden[number].hidden_as] if number in known.hidden else []
                has_spread |= known.hide(number, self._rules.strictest(was + found) or found[0], column.name)
        return has_spread

    def _hide_former_namesakes(self, table: Table) -> bool:
        """In a new table, hides each column that can have had a hidden one's name, unseen by the stream.

        That takes a message which looks like today's table, and so never comes to `past`. Returns whether it
        hid anything more.
        """
        known, has_spread = self._known[table.oid], False
        if not (known.hidden and known.seen and known.seen.is_new):
            return False
        columns = dict(zip(known.seen.columns, table.columns, strict=True))
        hidden = {number: each.hidden_as for number, each in known.hidden.items()}
        for number, possible in zip(columns, known.candidates(table), strict=True):
            if number not in hidden:
                continue
            for other in (possible.numbers & columns.keys()) - hidden.keys():
                if self._rules.inherited(table, columns[other], [hidden[number]]):
                    has_spread |= known.hide(other, hidden[number], columns[other].name)
        return has_spread

    def _learn(self, oid: int, name: str, hidden_as: HiddenAs, candidates: Mapping[str, Candidates]) -> None:
        """A message shows that a column held hidden values under this name, which perhaps no look saw."""
        known = self._known[oid]
        for number in known.holders(name, candidates):
            was = known.hidden.get(number)
            if known.hide(number, was.hidden_as if was else hidden_as, name):
                self.outdated.add(oid)
                self._reconsider_new_columns()

    def _reconsider_new_columns(self) -> None:
        for oid, known in self._known.items():
            if known.seen and (known.seen.changes.recent or known.seen.changes.newly_named):
                self.outdated.add(oid)

    def _marked(self, source: SourceTable, values: HiddenValues) -> Table:
        """Today's table, with what to hide in it and the warnings about that."""
        table, known, rules = source.table, self._known[source.table.oid], self._rules
        inherited, withheld, warnings = {}, set(), []
        # The stream uses today's plan for any message that looks like today's table.
        for column, possible in zip(table.columns, known.candidates(table), strict=True):
            label = f"{table}.{column.name}"
            hidden = known.hidden.get(source.definition.attributes[column.name].number)
            own = [hidden.hidden_as] if hidden else []
            if hidden and str(hidden.hidden_as) != label:
                inherited[column.name] = hidden.hidden_as
                warnings.append(_inherited_warning(label, hidden.hidden_as))
            if rules.strictest(own + rules.inherited(table, column, possible.hidden_as)) not in (*own, None):
                withheld.add(column.name)
                warnings.append(
                    f"column {label} is left out until the stream has passed the table's last migration, "
                    "since the changes from before it do not tell this column from a hidden one"
                )
            elif not hidden and not rules.is_cleared(table, column):
                warnings += self._clear_warnings(table, column, values)
        return replace(table, hiding=Hiding(inherited, frozenset(withheld), tuple(warnings)))

    def _clear_warnings(self, table: Table, column: Column, values: HiddenValues) -> Iterator[str]:
        """For a column that would be hidden if it had appeared later."""
        if held := next(values.within(column), None):
            doubt = f"its type holds {held}"
        elif namesakes := self._rules.inherited(table, column, values.named_like(table, column)):
            doubt = f"it has the name of {namesakes[0]}"
        else:
            return
        yield (
            f"column {table}.{column.name} is published in clear, although {doubt}, which is hidden; "
            "add it to WALFERRY_EXCLUDE_COLUMNS, or to WALFERRY_CLEAR_COLUMNS if that is meant"
        )


def _inherited_warning(label: str, hidden_as: HiddenAs) -> str:
    return (
        f"column {label} is hidden like {hidden_as}{_HIDDEN_BY[hidden_as.by]}, whose values it may hold "
        f"after a rename, a copy or a change of type; add {label} to the setting that should hide it, "
        "or to WALFERRY_CLEAR_COLUMNS to publish it"
    )


def _numbers(definition: Definition) -> dict[str, int]:
    return {name: attribute.number for name, attribute in definition.attributes.items()}


def _row_types(connection: Connection, tables: Iterable[Table]) -> dict[int, list[RowType]]:
    types = {column.type for table in tables for column in table.columns}
    return row_types(connection, {each.oid for each in types if not each.builtin})
