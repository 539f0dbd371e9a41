"""Runs the steps, in order, over the layout of each kind of a table's records."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from walferry.errors import SetupError
from walferry.records._kernel import Field, Variant
from walferry.records.formats.schemas import STRING, Schema
from walferry.records.formats.serializing import TemplateField
from walferry.records.plans import envelope, topics
from walferry.records.plans.columns import Published
from walferry.records.plans.plan import Context
from walferry.records.table import Table
from walferry.records.transforms import reshaping
from walferry.records.transforms.functions import UserFunction, user_function
from walferry.records.transforms.layout import Cell, FunctionCall, Part, RecordLayout, Unfit
from walferry.settings.records import RecordSettings
from walferry.settings.steps import FUNCTION_VERBS, Step
from walferry.settings.values import Pattern
from walferry.user_code import UnusableFunction

_REMEMBERED_TOPICS = 4096
# Connect builds a new schema for these, which is never optional.
_REBUILDING = ("rename", "drop", "keep", "add", "add-null", "flatten")


@dataclass(frozen=True, slots=True)
class TableLayout:
    """Gives the layout of each kind of a table's records. It keeps none, since there may be many tables."""

    table: Table
    route: topics.Route
    context: Context
    columns: tuple[Published, ...]
    key_columns: tuple[Published, ...]
    """The key before any step."""

    def record(self, variant: Variant) -> RecordLayout:
        """Raises SetupError if a step does not fit the table."""
        layout = self.before_steps(variant)
        for step in self.context.settings.transforms:
            if not layout.is_skipped:
                self.apply(step, layout)
        return layout

    def before_steps(self, variant: Variant) -> RecordLayout:
        settings = self.context.settings
        schemas = {column.name: column.mapping.schema for column in self.columns}
        metadata = envelope.variant_metadata(settings, self.context.database, self.table, variant)
        name = self.route.schema_name
        value = Part(*envelope.variant_value(settings, variant, name, schemas, self._row_of, metadata))
        image = "" if settings.envelope == "flat" else value.schema.fields["after"].name
        return RecordLayout(self.route.topic, self.key_of(self.key_columns, self.route.tag), value, image)

    def _row_of(self, row: Field) -> dict[str, Cell]:
        return {column.name: Cell.of(column, row) for column in self.columns}

    def apply(self, step: Step, layout: RecordLayout) -> bool:
        """Says whether the step's conditions hold. Raises SetupError if they do and it does not fit."""
        try:
            return step.applies_to(table=str(self.table)) and _apply(layout, step, self.table, self.context)
        except (Unfit, UnusableFunction) as unfit:
            side = "key" if step.side == "key" else "value"
            raise SetupError(
                f"the step `{step}` of WALFERRY_TRANSFORMS does not fit the {side} of {self.table}: {unfit}",
                fix=f"{unfit.fix or 'correct the step'}, or end it with: not in {self.table}",
                reason="table",
            ) from None

    def key(self) -> Part | None:
        """The key after the steps. Only a step can need the value for that."""
        if self.context.settings.transforms:
            return self.record(Variant.CREATE).key
        return self.key_of(self.key_columns, self.route.tag)

    def key_of(self, columns: tuple[Published, ...], tag: str | None = None) -> Part | None:
        """A key of these columns, which no step has changed."""
        if not columns:
            return None
        schemas = {column.name: column.mapping.schema for column in columns}
        values: dict[str, object] = {column.name: Cell.of(column) for column in columns}
        if tag is not None:
            name = self.context.settings.route_key_field
            schemas[name], values[name] = STRING, tag
        return Part(Schema("struct", f"{self.route.schema_name}.Key", fields=schemas), values)


def rerouter(steps: Iterable[Step], table: Table, settings: RecordSettings) -> Callable[[str], str]:
    """A function that applies the `route` steps to a topic which a row chose. It caches its results."""
    routes = [step for step in steps if step.verb == "route" and step.applies_to(table=str(table))]

    @lru_cache(_REMEMBERED_TOPICS)
    def rerouted(topic: str) -> str:
        for step in routes:
            if step.applies_to(topic=topic):
                topic = _routed(topic, step, table, settings)
        return topic

    return rerouted


def _routed(topic: str, step: Step, table: Table, settings: RecordSettings) -> str:
    [(pattern, text)] = step.pairs.items()
    match = Pattern(pattern).regex.fullmatch(topic)
    return topics.expanded(text, match, table, settings) if match else topic


def _apply(layout: RecordLayout, step: Step, table: Table, context: Context) -> bool:
    settings = context.settings
    if layout.topic_cell and step.verb == "route":
        layout.late_steps.append(step)
    elif layout.topic_cell and _needs_topic(step):
        raise Unfit("it needs the topic, which differs from row to row by then", "put it before `topic from`")
    elif not step.applies_to(topic=layout.topic):
        return False
    elif step.verb == "skip":
        layout.is_skipped = True
    elif step.verb == "route":
        topic = _routed(layout.topic, step, table, settings)
        layout.topic, layout.is_routed = topic, layout.is_routed or topic != layout.topic
    elif step.verb == "topic from":
        _choose_topic(layout, _find(layout, step.names[0]))
    elif step.verb == "key from":
        layout.key = Part.struct({name: _find(layout, name) for name in step.names})
        if any(cell.column.position >= len(table.columns) for _, _, cell in layout.key.cells()):
            raise Unfit("a computed field cannot be in a key", "make the key from columns")
        layout.key_steps = [*layout.value_steps, step.action]
    elif step.verb in FUNCTION_VERBS:
        for name, reference in step.arguments:
            if reference is None:
                _filter(layout, user_function(name), table)
            else:
                _compute(layout, name, user_function(reference), table, context)
        layout.value_steps.append(step.action)
    else:
        _reshape(layout, step, _filled_in(step, layout.topic, table, settings))
    layout.matched.add((str(step), ""))
    return True


def _filter(layout: RecordLayout, function: UserFunction, table: Table) -> None:
    if function.result.pg_type.name != "bool":
        raise Unfit(f"{function.reference} does not return a bool", "annotate it with `-> bool`")
    layout.calls.append(FunctionCall(function, _arguments(layout.row(), function, table), None))


def _compute(layout: RecordLayout, name: str, function: UserFunction, table: Table, context: Context) -> None:
    mapping = context.types.mapping(function.result.pg_type)
    if mapping is None:
        raise Unfit(
            f"the type that {function.reference} returns is dropped", "set WALFERRY_UNKNOWN_TYPES=text"
        )
    if not mapping.unavailable(context.settings.placeholder):  # a zero would pass for the function's result
        mapping = replace(mapping, marker=lambda _placeholder: None)
    column = Published(name, len(layout.cell_types(table)), mapping.or_null())
    layout.calls.append(FunctionCall(function, _arguments(layout.row(), function, table), column))

    def with_result(row: Part) -> Part:
        # It comes from the same row, the old or the new, as its arguments.
        cells = Part.struct(_arguments(row, function, table) or {}).cells() or row.cells()
        cell = Cell.of(column, cells[0][2].row) if cells else None
        return reshaping.with_field(row, name, Part(column.mapping.schema, cell))

    if images := layout.images():
        changed = {image: with_result(row) for image, row in images.items()}
        layout.value = Part.struct(layout.value.fields | changed, layout.value)
    else:
        layout.value = with_result(layout.value)


def _arguments(row: Part, function: UserFunction, table: Table) -> dict[str, Part] | None:
    fields = row.fields
    missing = [name for name in function.parameters if name not in fields]
    if not missing:
        return {name: fields[name] for name in function.parameters}
    if table.is_past or table.hiding.withheld:  # that passes, and the table is then copied again
        return None
    raise Unfit(
        f"{function.reference} takes {', '.join(missing)}, but the row has only {', '.join(fields)} by then",
        "name each parameter after a published column",
    )


def _needs_topic(step: Step) -> bool:
    has_condition = any(word.endswith("on") for word, _ in step.conditions)
    return has_condition or step.verb == "topic from" or "{topic}" in "".join(step.pairs.values())


def _filled_in(step: Step, topic: str, table: Table, settings: RecordSettings) -> Step:
    if step.verb not in ("add", "schema"):
        return step
    names = {"topic": topic, "prefix": settings.topic_prefix, "schema": table.schema, "table": table.name}
    texts = (
        re.sub(r"\{(\w+)\}", lambda found: names.get(found[1], found[0]), each)
        for each in step.pairs.values()
    )
    return replace(step, arguments=tuple(zip(step.pairs, texts, strict=True)))


def _reshape(layout: RecordLayout, given: Step, step: Step) -> None:
    def change(part: Part, *, is_whole: bool) -> Part:
        changed = reshaping.reshaped(part, step)
        if step.acts_on_fields:
            layout.matched |= {(str(given), name) for name in step.names if name in part.schema.fields}
        if is_whole and step.verb in _REBUILDING:
            return Part(replace(changed.schema, optional=False), changed.value)
        return changed

    if step.side == "key":
        key = change(layout.key, is_whole=True) if layout.key else None
        if key != layout.key:
            layout.key = key
            layout.key_steps.append(step.action)
        return
    images = layout.images()
    if images and step.side == "row" and step.acts_on_fields:
        changed = {name: change(image, is_whole=False) for name, image in images.items()}
        value = Part.struct(layout.value.fields | changed, layout.value)
    else:
        value = change(layout.value, is_whole=True)
        layout.image = "" if step.verb in ("extract", "wrap", "flatten") else layout.image
    if value != layout.value:
        layout.value = value
        layout.value_steps.append(step.action)


def _find(layout: RecordLayout, name: str) -> Part:
    """A field of the value. In an envelope, a column of the row comes before the envelope's own fields."""
    row = layout.row()
    return reshaping.field(row if name in row.schema.fields else layout.value, name)


def _choose_topic(layout: RecordLayout, part: Part) -> None:
    if part.schema.type != "string" or isinstance(part.value, TemplateField):
        raise Unfit("only a column of text, or a constant, can name a topic", "cast it to string first")
    if isinstance(part.value, Cell) and part.value.mask is None:
        layout.topic_cell = part.value
    elif isinstance(part.value, str) and part.value:
        layout.topic, layout.is_routed = part.value, True
    elif part.value is not None:
        raise Unfit("that field is masked, or empty")
