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
from walferry.records.transforms.layout import Cell, Part, RecordLayout, Unfit
from walferry.settings.records import RecordSettings
from walferry.settings.steps import Step
from walferry.settings.values import Pattern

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
        settings = self.context.settings
        before = {column.name: Cell.of(column, Field.BEFORE) for column in self.columns}
        after = {column.name: Cell.of(column, Field.AFTER) for column in self.columns}
        schemas = {column.name: column.mapping.schema for column in self.columns}
        metadata = envelope.variant_metadata(settings, self.context.database, self.table, variant)
        name = self.route.schema_name
        value = Part(*envelope.variant_value(settings, variant, name, schemas, (before, after), metadata))
        image = "" if settings.envelope == "flat" else value.schema.fields["after"].name
        layout = RecordLayout(self.route.topic, self.key_of(self.key_columns, self.route.tag), value, image)
        _run(layout, self.table, settings)
        return layout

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


def _run(layout: RecordLayout, table: Table, settings: RecordSettings) -> None:
    for step in settings.transforms:
        try:
            if not layout.is_skipped and step.applies_to(table=str(table)):
                _apply(layout, step, table, settings)
        except Unfit as unfit:
            side = "key" if step.side == "key" else "value"
            raise SetupError(
                f"the step `{step}` of WALFERRY_TRANSFORMS does not fit the {side} of {table}: {unfit}",
                fix=f"{unfit.fix or 'correct the step'}, or end it with: not in {table}",
                reason="table",
            ) from None


def rerouter(steps: Iterable[Step], table: Table, settings: RecordSettings) -> Callable[[str], str]:
    """A function that applies the `route` steps to a topic which a row chose. It caches its results."""
    routes = [step for step in steps if step.verb == "route" and step.applies_to(table=str(table))]

    @lru_cache(_REMEMBERED_TOPICS)
    def rerouted(topic: str) -> str:
        for step in routes:
            if step.applies_to(topic=topic):
                topic = routed(topic, step, table, settings)
        return topic

    return rerouted


def routed(topic: str, step: Step, table: Table, settings: RecordSettings) -> str:
    [(pattern, text)] = step.pairs.items()
    match = Pattern(pattern).regex.fullmatch(topic)
    return topics.expanded(text, match, table, settings) if match else topic


def _apply(layout: RecordLayout, step: Step, table: Table, settings: RecordSettings) -> None:
    if layout.topic_cell and step.verb == "route":
        layout.late_steps.append(step)
    elif layout.topic_cell and _needs_topic(step):
        raise Unfit("it needs the topic, which differs from row to row by then", "put it before `topic from`")
    elif not step.applies_to(topic=layout.topic):
        return
    elif step.verb == "skip":
        layout.is_skipped = True
    elif step.verb == "route":
        topic = routed(layout.topic, step, table, settings)
        layout.topic, layout.is_routed = topic, layout.is_routed or topic != layout.topic
    elif step.verb == "topic from":
        _choose_topic(layout, _find(layout, step.names[0]))
    elif step.verb == "key from":
        layout.key = Part.struct({name: _find(layout, name) for name in step.names})
        layout.key_steps = [*layout.value_steps, step.action]
    else:
        _reshape(layout, step, filled_in(step, layout.topic, table, settings))
    layout.matched.add((str(step), ""))


def _needs_topic(step: Step) -> bool:
    has_condition = any(word.endswith("on") for word, _ in step.conditions)
    return has_condition or step.verb == "topic from" or "{topic}" in "".join(step.pairs.values())


def filled_in(step: Step, topic: str, table: Table, settings: RecordSettings) -> Step:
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
        if reshaping.acts_on_fields(step):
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
    images = _images(layout)
    if images and step.side == "row" and reshaping.acts_on_fields(step):
        changed = {name: change(image, is_whole=False) for name, image in images.items()}
        value = Part.struct(layout.value.fields | changed, layout.value)
    else:
        value = change(layout.value, is_whole=True)
        layout.image = "" if step.verb in ("extract", "wrap", "flatten") else layout.image
    if value != layout.value:
        layout.value = value
        layout.value_steps.append(step.action)


def _images(layout: RecordLayout) -> dict[str, Part]:
    fields = layout.value.fields if layout.image else {}
    return {name: part for name, part in fields.items() if part.schema.name == layout.image}


def _find(layout: RecordLayout, name: str) -> Part:
    """A field of the value. In an envelope, a column of the row comes before the envelope's own fields."""
    images = [image for image in _images(layout).values() if name in image.schema.fields]
    holder = next((image for image in reversed(images) if image.value is not None), None)
    return reshaping.field(holder or (images[0] if images else layout.value), name)


def _choose_topic(layout: RecordLayout, part: Part) -> None:
    if part.schema.type != "string" or isinstance(part.value, TemplateField):
        raise Unfit("only a column of text, or a constant, can name a topic", "cast it to string first")
    if isinstance(part.value, Cell) and part.value.mask is None:
        layout.topic_cell = part.value
    elif isinstance(part.value, str) and part.value:
        layout.topic, layout.is_routed = part.value, True
    elif part.value is not None:
        raise Unfit("that field is masked, or empty")
