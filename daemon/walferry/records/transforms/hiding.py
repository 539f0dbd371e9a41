"""Which columns the steps keep out of a table's records, so that they can be followed through migrations.

It watches the steps run over a layout in which every column is plain text, so that neither a type nor a
privacy setting matters. A table that some step does not fit must have its hidden columns remembered too.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from walferry.errors import SetupError
from walferry.records._kernel import Field, Variant
from walferry.records.plans import topics
from walferry.records.plans.columns import Published, chosen_key_names
from walferry.records.plans.plan import Context
from walferry.records.table import Column, HiddenAs, HiddenBy, Table
from walferry.records.transforms.chain import TableLayout
from walferry.records.transforms.layout import Path, RecordLayout
from walferry.records.types.types import TEXT, TypeTable
from walferry.settings.records import RecordSettings
from walferry.settings.steps import HIDING_VERBS
from walferry.settings.values import matches_any


@dataclass(frozen=True)
class StepHiding:
    """What the steps of TRANSFORMS do to the columns of one table."""

    hidden: dict[str, HiddenAs]
    """The columns that no record shows in clear."""
    kept: frozenset[str]
    """The published columns that a `keep` step names."""


def step_hiding(table: Table, settings: RecordSettings) -> StepHiding:
    hides = any(step.verb in HIDING_VERBS for step in settings.transforms)
    if not hides or matches_any(settings.outbox_tables, str(table)):
        return StepHiding({}, frozenset())
    traces = [_Trace(table, settings)]
    if traces[0].has_unfit_step:  # two fields of one name, say, which a column by itself cannot cause
        traces = [_Trace(replace(table, columns=(column,)), settings) for column in table.columns]
    hidden = {name: hidden_as for trace in traces for name, hidden_as in trace.hidden()}
    return StepHiding(hidden, frozenset(name for trace in traces for name in trace.kept()))


def former_fields(table: Table, column: Column, hidden_as: HiddenAs, settings: RecordSettings) -> set[str]:
    """The names that the steps knew a column by, while it and its table had the names in `hidden_as`."""
    schema, _, name = hidden_as.table.partition(".")
    former = replace(column, name=hidden_as.column, in_identity=True)
    return _Trace(Table(table.oid, schema, name, (former,)), settings).field_names


class _Trace:
    """What each step did to the places where an update's record shows the table's columns in clear."""

    def __init__(self, table: Table, settings: RecordSettings) -> None:
        self._table = table
        self.has_unfit_step = False
        self.field_names: set[str] = set()
        self._hiding_verbs: dict[str, set[str]] = {column.name: set() for column in table.columns}
        self._named_by_keep: set[str] = set()
        layouts = _as_text(table, settings)
        layout = layouts.before_steps(Variant.UPDATE_WITH_BEFORE)
        self._places = self._places_in(layout)
        for step in settings.transforms:
            if step.verb == "skip":  # its columns must still be hidden once that is removed
                continue
            earlier, value_and_key = self._places, (layout.value, layout.key)
            self.field_names.update(name for _, path in earlier for name in path)
            try:
                applies = layouts.apply(step, layout)
            except SetupError:
                self.has_unfit_step, (layout.value, layout.key) = True, value_and_key
                continue
            self._places = self._places_in(layout)
            if applies and step.verb in HIDING_VERBS:
                for column, _ in Counter(earlier) - Counter(self._places):
                    self._hiding_verbs[column].add(step.verb)
            if applies and step.verb == "keep":
                self._named_by_keep.update(
                    column for column, path in self._places if path and path[-1] in step.names
                )

    def _places_in(self, layout: RecordLayout) -> list[tuple[str, Path]]:
        columns = self._table.columns
        return [
            (cell.column.name, path)
            for part in (layout.key, layout.value)
            if part
            for path, _, cell in part.cells()
            if cell.mask is None and cell.column.position < len(columns)
            if cell.row is Field.AFTER or columns[cell.column.position].in_identity
        ]

    def hidden(self) -> Iterator[tuple[str, HiddenAs]]:
        shown = {column for column, _ in self._places}
        for column, verbs in self._hiding_verbs.items():
            if verbs and column not in shown:
                by = HiddenBy.KEEP if verbs == {"keep"} else HiddenBy.STEP
                yield column, HiddenAs(str(self._table), column, by)

    def kept(self) -> set[str]:
        return self._named_by_keep & {column for column, _ in self._places}


def _as_text(table: Table, settings: RecordSettings) -> TableLayout:
    columns = tuple(Published(column.name, position, TEXT) for position, column in enumerate(table.columns))
    key_names = {name.lower() for name in chosen_key_names(table, settings) or table.key}
    key = tuple(column for column in columns if column.name.lower() in key_names)
    route = topics.Route(topics.routed_topic(table, settings), topics.default_topic(table, settings))
    return TableLayout(table, route, Context(settings, "", TypeTable(settings), {}), columns, key)
