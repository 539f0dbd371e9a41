"""Turns a finished layout into the input of a format's templates, and finds its cells in a record."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from walferry.errors import SetupError
from walferry.records._kernel import Converter, Dialect, Kind
from walferry.records.formats.framing import Format
from walferry.records.formats.schemas import Schema
from walferry.records.formats.serializing import TemplateField, serialize
from walferry.records.plans.columns import Published
from walferry.records.plans.envelope import SOURCE
from walferry.records.table import Table
from walferry.records.transforms.layout import Cell, Part, Path
from walferry.records.types.mapping import TypeMapping
from walferry.settings.records import RecordSettings

_NAMELESS = "io.confluent.connect.avro.ConnectDefault"  # as Confluent's converter calls such a struct


def final_schema(schema: Schema, target: Format, table: Table, depth: int = 1) -> Schema:
    """The schema with every struct named, if the format needs that. Raises SetupError if unwritable."""
    if not target.uses_registry or schema.type not in ("int8", "struct") or schema is SOURCE:
        return schema
    if schema.type == "int8":
        raise SetupError(f"only JSON has the type int8, which a cast gives {table}", fix="cast to int16")
    if clashing := target.clashing(list(schema.fields)):
        raise SetupError(
            f"records of {table} would have two fields of one name, from {', '.join(map(repr, clashing))}",
            why=target.naming_rule,
            fix="rename one of them in WALFERRY_TRANSFORMS",
        )
    fields = {name: final_schema(each, target, table, depth + 1) for name, each in schema.fields.items()}
    if schema.name and all(fields[name] is each for name, each in schema.fields.items()):
        return schema
    nameless = f"{_NAMELESS}{depth}" if depth > 1 else _NAMELESS
    return replace(schema, name=schema.name or nameless, fields=fields)


def bound(
    part: Part,
    target: Format,
    table: Table,
    settings: RecordSettings,
    *,
    unavailable: Container[int] = (),
    converters: Mapping[int, Converter] = {},
) -> tuple[Schema, object]:
    """The part's schema and value, with a template field in place of each cell.

    The columns at the `unavailable` positions get the placeholder instead. `converters` has those of the
    columns that no step changes, by position, so that a table's templates can share them.
    """

    def bind(schema: Schema, cell: Cell) -> object:
        if cell.mask is not None and (cell.column.mask is not None or not schema.optional):
            return cell.mask
        mapping, position = _mapping(cell, schema, target), cell.column.position
        if position in unavailable:
            return mapping.unavailable(settings.placeholder)
        if position in converters and mapping is cell.column.mapping:
            return TemplateField(cell.row, position, converters[position])
        return TemplateField(cell.row, position, converter(cell.column, mapping, target, table, settings))

    return final_schema(part.schema, target, table), part.with_cells(bind)


def converter(
    column: Published, mapping: TypeMapping, target: Format, table: Table, settings: RecordSettings
) -> Converter:
    """The kernel's converter for a column that is written by `mapping`."""
    fills = settings.compat == "debezium"
    # A NOT NULL column keeps Debezium's zero where flattening has made its field optional.
    is_loosened = mapping.schema.optional and not column.mapping.schema.optional
    if fills and is_loosened and target.dialect == Dialect.JSON:
        mapping = mapping.described(replace(mapping.schema, optional=False))
    return mapping.converter(f"{table}.{column.name}", target, settings.placeholder, fill_unsent=fills)


def _mapping(cell: Cell, schema: Schema, target: Format) -> TypeMapping:
    if (mask := cell.mask) is None:
        return cell.mapping if schema is cell.mapping.schema else cell.mapping.described(schema)
    encoded = serialize(replace(schema, optional=False), mask, target.dialect)
    return TypeMapping(
        schema, Kind.VERBATIM, prepare=lambda _text: encoded, zero=mask, marker=lambda _text: mask
    )


def field_path(path: Path, target: Format) -> Path:
    """The path as the format spells it."""
    return tuple(map(target.field_name, path))


def look_up(found: Any, path: Path) -> Any:
    """The field at a `field_path` of what a format has read. One that is absent is null."""
    for name in path:
        if found is None:
            return None
        if not isinstance(found, dict):
            raise ValueError("the record has another shape")
        found = found.get(name)
    return found
