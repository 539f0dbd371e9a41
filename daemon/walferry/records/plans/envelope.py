"""The schema and the values of Debezium's envelope, and of the fields that are added to a flat row."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from importlib import metadata
from typing import Any

from walferry.records._kernel import Dialect, Field, Template, Variant
from walferry.records.formats.schemas import INT64, STRING, Schema
from walferry.records.formats.serializing import TemplateField, template
from walferry.records.table import Table
from walferry.settings.records import RecordSettings, metadata_field

Values = dict[str, Any]

_SNAPSHOT_STATES = "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental"
SOURCE = Schema(
    "struct",
    "io.debezium.connector.postgresql.Source",
    1,
    fields={
        "version": STRING,
        "connector": STRING,
        "name": STRING,
        "ts_ms": INT64,
        "snapshot": Schema(
            "string",
            "io.debezium.data.Enum",
            1,
            True,
            parameters={"allowed": _SNAPSHOT_STATES},
            default="false",
        ),
        "db": STRING,
        "sequence": STRING.or_null(),
        "ts_us": INT64.or_null(),
        "ts_ns": INT64.or_null(),
        "schema": STRING,
        "table": STRING,
        "txId": INT64.or_null(),
        "lsn": INT64.or_null(),
        "xmin": INT64.or_null(),
        "origin": STRING.or_null(),
        "origin_lsn": INT64.or_null(),
    },
)
TRANSACTION = Schema(
    "struct",
    "event.block",
    1,
    True,
    fields={"id": STRING, "total_order": INT64, "data_collection_order": INT64},
)
TRANSACTION_FIELDS = {
    "id": TemplateField(Field.TRANSACTION_ID),
    "total_order": TemplateField(Field.TOTAL_ORDER),
    "data_collection_order": TemplateField(Field.TABLE_ORDER),
}
_METADATA = {
    "source": SOURCE,
    "transaction": TRANSACTION,
    "op": STRING,
    "ts_ms": INT64.or_null(),
    "ts_us": INT64.or_null(),
    "ts_ns": INT64.or_null(),
}
DELETED_FIELD = "__deleted"
# Each variant's op, whether it has `before` and `after`, and whether it is part of a transaction.
_VARIANTS = {
    Variant.READ: ("r", False, True, False),
    Variant.CREATE: ("c", False, True, True),
    Variant.UPDATE: ("u", False, True, True),
    Variant.UPDATE_WITH_BEFORE: ("u", True, True, True),
    Variant.DELETE: ("d", True, False, True),
    Variant.TRUNCATE: ("t", False, False, True),
    Variant.SWEEP_DELETE: ("d", True, False, False),
    Variant.COPY_TRUNCATE: ("t", False, False, False),
}


@cache
def _version() -> str:
    return metadata.version("walferry")


def metadata_values(
    settings: RecordSettings, database: str, schema: str, table: str, op: str, *, in_transaction: bool
) -> Values:
    source = {
        "version": _version(),
        "connector": "postgresql",
        "name": settings.topic_prefix,
        "ts_ms": TemplateField(Field.COMMIT_MS),
        "snapshot": "true" if op == "r" else "false",
        "db": database,
        "sequence": TemplateField(Field.SEQUENCE),
        "ts_us": TemplateField(Field.COMMIT_US),
        "ts_ns": TemplateField(Field.COMMIT_NS),
        "schema": schema,
        "table": table,
        "txId": TemplateField(Field.XID),
        "lsn": TemplateField(Field.LSN),
        "xmin": None,
        "origin": TemplateField(Field.ORIGIN),
        "origin_lsn": TemplateField(Field.ORIGIN_LSN),
    }
    return {
        "source": source,
        "transaction": TRANSACTION_FIELDS if in_transaction and settings.transaction_records else None,
        "op": op,
        "ts_ms": TemplateField(Field.NOW_MS),
        "ts_us": TemplateField(Field.NOW_US),
        "ts_ns": TemplateField(Field.NOW_NS),
    }


def variant_metadata(settings: RecordSettings, database: str, table: Table, variant: Variant) -> Values:
    op, _, _, in_transaction = _VARIANTS[variant]
    return metadata_values(settings, database, table.schema, table.name, op, in_transaction=in_transaction)


def variant_value(
    settings: RecordSettings,
    variant: Variant,
    name: str,
    row: Mapping[str, Schema],
    cells: Callable[[Field], Values],
    values: Values,
) -> tuple[Schema, Values | None]:
    """The value of one kind of record, or None for a tombstone. `cells` gives the old or the new row."""
    op, has_before, has_after, _ = _VARIANTS[variant]
    if settings.envelope != "flat":
        before = cells(Field.BEFORE) if has_before else None
        return enveloped(name, row, before, cells(Field.AFTER) if has_after else None, values)
    schema, flat = flattened(settings, name, row, cells(Field.AFTER if has_after else Field.BEFORE), values)
    return schema, None if op == "d" and settings.flat_deletes == "tombstone" else flat


def enveloped(
    name: str, row: Mapping[str, Schema], before: Values | None, after: Values | None, values: Values
) -> tuple[Schema, Values]:
    image = Schema("struct", f"{name}.Value", optional=True, fields=row)
    schema = Schema("struct", f"{name}.Envelope", 2, fields={"before": image, "after": image, **_METADATA})
    return schema, {"before": before, "after": after, **values}


def flattened(
    settings: RecordSettings, name: str, row: Mapping[str, Schema], image: Values, values: Values
) -> tuple[Schema, Values]:
    fields, flat = dict(row), dict(image)
    if settings.flat_deletes == "rewrite":
        fields[DELETED_FIELD] = STRING.or_null()
        flat[DELETED_FIELD] = "true" if values["op"] == "d" else "false"
    for item in settings.flat_fields:
        field_name = added_name(settings, item)
        fields[field_name], flat[field_name] = _added(item, values)
    return Schema("struct", f"{name}.Value", fields=fields), flat


def flat_headers(
    settings: RecordSettings, database: str, table: Table, variant: Variant
) -> tuple[tuple[str, Template], ...]:
    headers = []
    for item in settings.flat_headers:
        schema, value = _added(item, variant_metadata(settings, database, table, variant))
        if isinstance(value, TemplateField):
            headers.append((added_name(settings, item), template(schema, value, Dialect.PLAIN)))
        elif value is not None:
            headers.append((added_name(settings, item), Template(Dialect.PLAIN, [], value.encode())))
    return tuple(headers)


def added_name(settings: RecordSettings, item: str) -> str:
    given, _, renamed = (part.strip() for part in item.partition("="))
    path = metadata_field(item)
    usual = path.replace(".", "_") if "." in given else path.split(".")[-1]
    return settings.flat_prefix + (renamed or usual)


def _added(item: str, values: Values) -> tuple[Schema, Any]:
    block, _, name = metadata_field(item).rpartition(".")
    schema = _METADATA[block].fields[name] if block else _METADATA[name]
    value = (values[block] or {}).get(name) if block else values[name]
    return replace(schema, optional=True, default=None), value
