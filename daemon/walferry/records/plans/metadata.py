"""CONSUMER_METADATA: turns on each plan's order header, and writes its definition for the schema topic."""

import hashlib
import json
from typing import Any
from weakref import WeakKeyDictionary

from walferry.records import header
from walferry.records._kernel import Dialect, Epoch, Kind
from walferry.records.formats.serializing import serialize
from walferry.records.plans.columns import Published
from walferry.records.plans.plan import Plan, Record
from walferry.records.plans.table_plan import TablePlan
from walferry.records.plans.topics import legal_topic
from walferry.records.schema_records import (
    ColumnRecord,
    Encoding,
    SchemaRecord,
    TableRecord,
    TruncateRecord,
    TypeRecord,
)
from walferry.records.table import PgType
from walferry.records.types.mapping import TypeMapping
from walferry.records.types.types import TEXT, TypeTable, type_name
from walferry.settings.records import RecordSettings

_TEXT = PgType(25, "text")
_ENCODINGS: dict[Kind, Encoding] = {
    Kind.BOOLEAN: "boolean",
    Kind.INTEGER: "integer",
    Kind.FLOAT: "float",
    Kind.DOUBLE: "float",
    Kind.DECIMAL: "unscaled",
    Kind.BYTEA: "bytes",
    Kind.MOMENT_COUNT: "count",
    Kind.CLOCK_COUNT: "count",
    Kind.ARRAY: "array",
}
_JSON_KINDS = {"int16": "int64", "int32": "int64", "float": "double", "bytes": "string"}


class ConsumerMetadata:
    """Writes the schema topic's records. The checkpoint gives it `epoch` and `headers_from`."""

    def __init__(self, settings: RecordSettings) -> None:
        self._settings = settings
        self.topic = legal_topic(f"{self._settings.topic_prefix}.schema")
        self.epoch = Epoch()
        self.pipeline, self.headers_from = "", 0
        self._known_types = TypeTable(self._settings.model_copy(update={"unknown_types": "drop"}))
        self._described: WeakKeyDictionary[Plan, TableRecord] = WeakKeyDictionary()

    def attach(self, plan: Plan) -> None:
        """From now on, each of the plan's records has the header."""
        plan.epoch = self.epoch
        if isinstance(plan, TablePlan):
            described = self._described[plan] = self._table(plan)
            plan.version = _digest([plan.table.oid, described.model_dump_json()]).encode()
            plan.array_columns = tuple(
                (each.position, each.name, each.mapping.element.kind == Kind.ARRAY)
                for each in plan.published
                if each.mapping.element and plan.table.columns[each.position].type.element and not each.hidden
            )

    def definition(self, plan: Plan, lsn: int, *, past: bool = False) -> list[Record]:
        """The schema topic's record for this plan. An outbox has none.

        Publish it before the plan's first record, or in the same commit. No row with an earlier definition
        may commit after `lsn`, and the stream must not have passed `lsn`.
        """
        described = self._described.get(plan)
        if described is None:
            return []
        version = plan.version.decode()
        return [
            self._record(version, oid=plan.table.oid, version=version, lsn=lsn, past=past, table=described)
        ]

    def dropped(self, oid: int, lsn: int) -> list[Record]:
        """The record that says a table is gone. Every change to it must have committed before `lsn`."""
        return [self._record("dropped", oid=oid, version="", lsn=lsn, past=False, table=None)]

    def truncated(self, plan: Plan, content: bytes) -> list[Record]:
        """The record for a TRUNCATE that a sweep will turn into deletes. `content` is its order header."""
        if plan not in self._described or not plan.key or self._settings.on_truncate != "delete":
            return []
        truncate = TruncateRecord(
            ordinal=header.ordinal_of(content),
            microseconds=header.microseconds_of(content),
            headers_from=self.headers_from,
        )
        oid, version, lsn = plan.table.oid, plan.version.decode(), header.lsn_of(content)
        return [
            self._record(
                "truncated", oid=oid, version=version, lsn=lsn, past=True, table=None, truncate=truncate
            )
        ]

    def _record(self, name: str, **fields: Any) -> Record:
        value = SchemaRecord(pipeline=self.pipeline, epoch=self.epoch.number, **fields)
        order = header.written(header.order_at(value.epoch, value.lsn), ord("e"), value.version, 0)
        key = f"{value.oid}:{name}:{self.pipeline}"
        return self.topic, key.encode(), value.model_dump_json().encode(), [(header.NAME, order)]

    def _table(self, plan: TablePlan) -> TableRecord:
        settings, table, tag = self._settings, plan.table, plan.route.tag
        columns = {each.name: self._column(plan, each) for each in plan.published}
        return TableRecord(
            schema_name=table.schema,
            name=table.name,
            topic=plan.route.topic,
            columns=tuple(columns.values()),
            key=plan.key,
            key_form=self._key_form(plan),
            tag=None if tag is None else (settings.route_key_field, tag),
            has_old_rows=all(column.in_identity for column in table.columns),
            value_format=settings.format,
            key_format=settings.key_format,
            flat=settings.envelope == "flat",
            caveat=self._caveat(plan),
        )

    def _caveat(self, plan: TablePlan) -> str:
        settings = self._settings
        if settings.skip_operations:
            return "WALFERRY_SKIP_OPERATIONS leaves some of its changes out"
        facts = plan.table.key_facts
        if facts and (unsent := sorted({"insert", "update", "delete", "truncate"} - facts.operations)):
            return f"its publications send no {' or '.join(unsent)}"
        if facts and facts.unsent_partitions:
            return f"its partition {facts.unsent_partitions[0]} is UNLOGGED or foreign, and is not sent"
        if settings.envelope == "flat" and not plan.key:
            return "it has no key, so flat rows cannot show which rows an update or a truncate replaces"
        return ""

    def _key_form(self, plan: TablePlan) -> str:
        """A digest of how the table's keys are written.

        Keys of two forms never have the same bytes, so the table is copied again whenever this changes.
        """
        schemas = {each.name: each.mapping.schema for each in plan.published}
        form: list[object] = [self._settings.key_format, plan.route.tag]
        for name in plan.key:
            kind = schemas[name].type
            if self._settings.key_format == "json":
                form += [name, _JSON_KINDS.get(kind, kind)]
            else:
                form += [name, kind, schemas[name].name]
        return _digest(form)

    def _column(self, plan: TablePlan, published: Published) -> ColumnRecord:
        column, mapping = plan.table.columns[published.position], published.mapping
        marker = mapping.unavailable(self._settings.placeholder)
        is_replaced = published.mask is not None or "masked" in mapping.schema.parameters
        return ColumnRecord(
            number=column.number,
            name=column.name,
            type=self._type(_TEXT if is_replaced else column.type, mapping),
            placeholder=serialize(mapping.schema, marker, Dialect.JSON).decode() if marker else "",
        )

    def _type(self, pg_type: PgType, mapping: TypeMapping) -> TypeRecord:
        element = None
        if pg_type.element and type_name(pg_type) not in ("int2vector", "oidvector"):
            element = self._type(pg_type.element, mapping.element or TEXT)
        return TypeRecord(
            name=pg_type.name,
            builtin=pg_type.builtin,
            kind=pg_type.kind,
            modifier=pg_type.modifier,
            delimiter=pg_type.delimiter,
            labels=pg_type.labels,
            known=bool(type_name(pg_type)),
            encoding=self._encoding(pg_type, mapping),
            scale=mapping.scale,
            element=element,
            schema_name=pg_type.schema,
        )

    def _encoding(self, pg_type: PgType, mapping: TypeMapping) -> Encoding:
        name, settings = type_name(pg_type), self._settings
        if mapping.kind in _ENCODINGS:
            return _ENCODINGS[mapping.kind]
        if mapping.kind == Kind.VERBATIM:
            kind = mapping.schema.type
            return "map" if kind == "map" else "struct" if kind == "struct" else "embedded"
        if name == "bytea" or (settings.unknown_types == "bytes" and not self._known_types.mapping(pg_type)):
            return settings.binary_mode
        if name in ("numeric", "money") and mapping.specials:
            return "string-named"
        if name == "hstore" and settings.hstore_mode == "json":
            return "json"
        return "string-z" if name in ("date", "time", "timestamp") and mapping.schema.name else "string"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
