"""An outbox table's plan: each inserted row becomes one event, in the topic that the row itself chooses."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from types import EllipsisType

from walferry.errors import SetupError, UnpublishableError, shown
from walferry.protocol import ProtocolError
from walferry.records._kernel import Field, Kind, Stamp
from walferry.records.formats.framing import Fillable
from walferry.records.formats.schemas import INT64, STRING
from walferry.records.formats.serializing import TemplateField
from walferry.records.plans.columns import Columns, Published
from walferry.records.plans.plan import Context, Plan, PlanKind, Record, TimedHeader
from walferry.records.plans.topics import event_topic_fault
from walferry.records.table import Table
from walferry.records.transforms.chain import rerouter
from walferry.records.types import literals
from walferry.records.types.mapping import TypeMapping
from walferry.records.types.types import type_name

Text = bytes | EllipsisType | None
"""PostgreSQL's text of a cell, or `...` if that is unavailable, or NULL."""

_REMEMBERED_TEMPLATES = 4096
_MOMENTS = ("timestamp", "timestamptz")
_MILLISECONDS = TypeMapping(INT64, Kind.MOMENT_COUNT, 1000, specials={b"infinity": 0, b"-infinity": 0})


class OutboxPlan(Plan):
    """Turns an outbox's inserts into events.

    `size_limit` does not apply. Each event's topic has its own limit, which the pipeline checks.
    """

    kind = PlanKind.OUTBOX
    incomparable = "it is an outbox, whose events outlive their rows"

    def __init__(self, table: Table, context: Context, taken: Mapping[str, str]) -> None:
        """`taken` maps the `clash_name` of each topic in use to a description of what uses it."""
        settings = context.settings
        self.table, self._context, self._settings, self._taken = table, context, settings, taken
        self._columns = Columns(table, settings, context.types)
        routes = "{route}" in settings.outbox_topic
        self._route = self._column(settings.outbox_route_column, "OUTBOX_ROUTE_COLUMN") if routes else None
        self._key = self._column(settings.outbox_key_column, "OUTBOX_KEY_COLUMN")
        self._payload = self._column(settings.outbox_payload_column, "OUTBOX_PAYLOAD_COLUMN")
        self._id = self._column(settings.outbox_id_column, "OUTBOX_ID_COLUMN")
        self._headers = [("id", self._id)]
        for item in settings.outbox_headers:
            name, _, header = (part.strip() for part in item.partition("="))
            self._headers.append((header or name, self._column(name, "OUTBOX_HEADERS")))

        self._time = self._time_column(settings.outbox_time_column) if settings.outbox_time_column else None

        used = [self._route, self._key, self._payload, self._time, *(column for _, column in self._headers)]
        self.warnings = tuple(self._columns.warnings(self._columns.published))
        self._plain = {column.position: self._plain_writer(column) for column in used if column}
        self._template = lru_cache(_REMEMBERED_TEMPLATES)(self._build_template)
        self._rerouted = rerouter(settings.transforms, table, settings)
        self._stamp = Stamp(0)
        super().__init__(
            table,
            None,
            needed_columns=list(
                dict.fromkeys(column.name for column in used if column and column.mask is None)
            ),
            operations={"insert"} - set(settings.skip_operations),
            rereads=settings.unchanged_toast == "reread",
        )

    def _column(self, name: str, setting: str) -> Published:
        column = self._columns.published.get(self._columns.find(name, setting).name)
        if column is None:
            raise SetupError(
                f"column {self.table}.{name} is left out of records, but WALFERRY_{setting} needs it",
                fix=f"narrow WALFERRY_EXCLUDE_COLUMNS, or set WALFERRY_{setting} to another column",
            )
        return column

    def _time_column(self, name: str) -> Published:
        column = self._column(name, "OUTBOX_TIME_COLUMN")
        if column.hidden or type_name(self.table.columns[column.position].type) not in _MOMENTS:
            raise SetupError(
                f"column {self.table}.{name} is hidden or no timestamp, and cannot be an event's time",
                fix="set WALFERRY_OUTBOX_TIME_COLUMN to a timestamp or timestamptz column, or remove it",
            )
        self._milliseconds = _MILLISECONDS.converter(
            f"{self.table}.{name}", self._context.formats["json"], "-"
        )
        return column

    def _plain_writer(self, column: Published) -> Callable[[bytes], bytes]:
        """A function that gives a value's raw bytes: a bytea's own bytes, or any other type's text."""
        if column.mask is not None:
            mask = column.mask.encode()
            return lambda _text: mask
        prepare = column.mapping.prepare if column.hidden and column.mapping.prepare else bytes
        is_bytea = type_name(self.table.columns[column.position].type) == "bytea"
        if is_bytea and (column.mapping.kind == Kind.BYTEA or not column.hidden):
            return lambda text: literals.bytea(prepare(text))
        if column.hidden or column.mapping.kind in (Kind.TEXT, Kind.VERBATIM):
            return prepare
        converter = column.mapping.converter(
            f"{self.table}.{column.name}", self._context.formats["json"], "-"
        )
        return lambda text: converter.convert(text).strip(b'"')

    def _event(self, texts: Sequence[Text]) -> Record:
        topic = self._topic(texts)
        key = self._written(self._key, texts, self._settings.outbox_key_format, f"{topic}-key")
        value = self._written(self._payload, texts, self._settings.outbox_format, f"{topic}-value")
        headers = [
            (name, data) for name, column in self._headers if (data := self._raw(column, texts)) is not None
        ]
        if self._settings.outbox_tombstones and not (self._raw(self._payload, texts) or b"").strip():
            value = None
        moment = texts[self._time.position] if self._time else None
        if headers and isinstance(moment, bytes):
            headers[0] = timed = TimedHeader(headers[0])
            # Kafka has no time before 1970, and takes 0 to mean the present.
            timed.milliseconds = max(0, int(self._milliseconds.convert(moment)))
        return topic, key, value, headers

    def _raw(self, column: Published, texts: Sequence[Text]) -> bytes | None:
        text = texts[column.position]
        if text is ...:
            return self._settings.placeholder.encode()
        with suppress(ValueError):  # its message may quote the cell
            return None if text is None else self._plain[column.position](text)
        raise ProtocolError(f"PostgreSQL sent a value for {self.table}.{column.name} that is not of its form")

    def _written(
        self, column: Published, texts: Sequence[Text], format_name: str, subject: str
    ) -> bytes | None:
        raw = self._raw(column, texts)
        if format_name == "raw" or (raw is None and format_name != "json-with-schema"):
            return raw
        text = texts[column.position]
        converted = text if isinstance(text, bytes) and column.mask is None else None
        template = self._template(column.name, format_name, subject, raw is not None and converted is None)
        return template.fill(self._stamp, [raw if converted is None else converted])

    def _build_template(self, name: str, format_name: str, subject: str, stand_in: bool) -> Fillable:
        target = self._context.formats[format_name]
        mapping = self._columns.published[name].mapping
        if stand_in:
            mapping = (
                TypeMapping(mapping.schema, Kind.BYTEA, prepare=literals.as_bytea)
                if mapping.kind == Kind.BYTEA
                else TypeMapping(STRING)
            )
        mapping = mapping.described(
            replace(
                mapping.schema, default=None, optional=mapping.schema.optional and not target.uses_registry
            )
        )
        converter = mapping.converter(f"{self.table}.{name}", target, self._settings.placeholder)
        return target.late_template(
            mapping.schema, TemplateField(Field.AFTER, 0, converter), subject, f"table {self.table}"
        )

    def _topic(self, texts: Sequence[Text]) -> str:
        topic, fault = self._settings.outbox_topic, ""
        if self._route:
            route = self._raw(self._route, texts)
            if not route:
                fault = f"its {self._route.name} is {'NULL' if route is None else 'empty'}"
            topic = topic.replace("{route}", (route or b"").decode(errors="replace"))
        topic = self._rerouted(topic)
        if fault := fault or event_topic_fault(topic, self._taken):
            event_id = (self._raw(self._id, texts) or b"").decode(errors="replace")
            raise UnpublishableError(
                f"event {json.dumps(shown(event_id))} of outbox {self.table} cannot be routed: {fault}",
                why="Skipping it would lose the event, so nothing after it is published.",
                fix="until it has passed, set WALFERRY_OUTBOX_TOPIC to a fixed topic, "
                "or WALFERRY_OUTBOX_ROUTE_COLUMN to another column",
                reason="unroutable",
            )
        return topic
