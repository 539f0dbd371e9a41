"""CONSUMER_METADATA: turns on each plan's order header, and writes its definition for the schema topic."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from walferry.errors import SetupError
from walferry.records import header
from walferry.records._kernel import Dialect, Epoch, Kind
from walferry.records.formats.serializing import serialize
from walferry.records.plans.field_types import FieldTypes
from walferry.records.plans.plan import Plan, Record
from walferry.records.plans.table_plan import TablePlan
from walferry.records.plans.topics import legal_topic
from walferry.records.schema_records import (
    FORMAT,
    FORMAT_WITH_KEY_FIELDS,
    ColumnRecord,
    SchemaRecord,
    TableRecord,
    TruncateRecord,
)
from walferry.records.table import PgType, Table
from walferry.records.transforms.layout import Cell, Part, RecordLayout
from walferry.settings.records import RecordSettings

_JSON_KINDS = {"int16": "int64", "int32": "int64", "float": "double", "bytes": "string"}


class ConsumerMetadata:
    """Writes the schema topic's records. The checkpoint gives it `epoch` and `headers_from`."""

    def __init__(self, settings: RecordSettings) -> None:
        self._settings = settings
        self.topic = legal_topic(f"{self._settings.topic_prefix}.schema")
        self.epoch = Epoch()
        self.pipeline, self.headers_from = "", 0
        self._field_types = FieldTypes(settings)
        self._described: WeakKeyDictionary[Plan, TableRecord] = WeakKeyDictionary()

    def attach(self, plan: Plan) -> None:
        """From now on, each of the plan's records has the header."""
        plan.epoch = self.epoch
        if isinstance(plan, TablePlan):
            layout = plan.row_layout()
            described = self._described[plan] = self._table(plan, layout)
            plan.version = _digest([plan.table.oid, described.model_dump_json()]).encode()
            plan.array_columns = tuple(_array_columns(layout, plan.table))

    def definition(self, plan: Plan, lsn: int, *, past: bool = False) -> list[Record]:
        """The schema topic's record for this plan. An outbox has none.

        Publish it before the plan's first record, or in the same commit. No row with an earlier definition
        may commit after `lsn`, and the stream must not have passed `lsn`.
        """
        described = self._described.get(plan)
        if described is None:
            return []
        oid, version = plan.table.oid, plan.version.decode()
        form = FORMAT_WITH_KEY_FIELDS if described.key_fields else FORMAT
        return [
            self._record(version, format=form, oid=oid, version=version, lsn=lsn, past=past, table=described)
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

    def _table(self, plan: TablePlan, layout: RecordLayout) -> TableRecord:
        settings, table, tag = self._settings, plan.table, plan.route.tag
        row, types = layout.row().fields, layout.cell_types(table)
        key = {name: part for name, part in layout.key.fields.items() if part.cells()} if layout.key else {}
        key_columns = tuple(self._in_row(part, row, table, types) for part in key.values())
        return TableRecord(
            schema_name=table.schema,
            name=table.name,
            topic=plan.route.topic,
            columns=tuple(self._column(name, part, table, types) for name, part in row.items()),
            key=key_columns,
            key_fields=() if key_columns == tuple(key) else tuple(key),
            key_form=self._key_form(key, tag),
            tag=None if tag is None else (plan.route.tag_fields[0], tag),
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

    def _in_row(self, key_field: Part, row: dict[str, Part], table: Table, types: list[PgType]) -> str:
        """The row's field that holds the same value as this field of the key. A delete is matched by it."""
        column = key_field.value.column
        for name, part in row.items():
            cell = part.value
            if not isinstance(cell, Cell) or cell.column.position != column.position or cell.mask is not None:
                continue
            is_alike = not (cell.conversions or key_field.value.conversions)
            if is_alike or self._field_types.describe(part, types) == self._field_types.describe(
                key_field, types
            ):
                return name
        raise SetupError(
            f"after WALFERRY_TRANSFORMS, the rows of {table} do not hold {column.name} as their keys do",
            why="A consumer could not tell which row a delete is for.",
            fix=f"neither drop nor mask {column.name}, and repeat a cast of it with `key cast`",
            reason="table",
        )

    def _key_form(self, key: dict[str, Part], tag: str | None) -> str:
        """A digest of how the table's keys are written.

        Keys of two forms never have the same bytes, so the table is copied again whenever this changes.
        """
        form: list[object] = [self._settings.key_format, tag]
        for name, (schema, _) in key.items():
            if self._settings.key_format == "json":
                form += [name, _JSON_KINDS.get(schema.type, schema.type)]
            else:
                form += [name, schema.type, schema.name]
        return _digest(form)

    def _column(self, name: str, field: Part, table: Table, types: list[PgType]) -> ColumnRecord:
        cell, number, marker = field.value, _added_number(name), None
        if isinstance(cell, Cell):
            if cell.column.position < len(table.columns):
                number = table.columns[cell.column.position].number
            if cell.mask is cell.column.mask:  # a step's mask stands even for an unavailable value
                marker = cell.mapping.unavailable(self._settings.placeholder)
        return ColumnRecord(
            number=number,
            name=name,
            type=self._field_types.describe(field, types),
            placeholder=serialize(field.schema, marker, Dialect.JSON).decode() if marker else "",
        )


def _added_number(name: str) -> int:
    """The number of a field that a step adds. It lasts as long as the name does, and is no column's."""
    return -1 - zlib.crc32(name.encode()) // 2


def _array_columns(layout: RecordLayout, table: Table) -> Iterator[tuple[int, str, bool]]:
    """As `Plan.array_columns` has them."""
    types = layout.cell_types(table)
    for (name, *_), _, cell in layout.row().cells():
        element, position = cell.mapping.element, cell.column.position
        if element and types[position].element and cell.mask is None and not cell.column.hidden:
            yield position, name, element.kind == Kind.ARRAY


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
