"""Turns a finished draft into the input of a format's templates, and finds a draft's cells in a record."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from walferry.errors import SetupError
from walferry.records._kernel import Dialect, Kind
from walferry.records.formats.framing import Format
from walferry.records.formats.schemas import Schema
from walferry.records.formats.serializing import TemplateField, serialize
from walferry.records.table import Table
from walferry.records.transforms.parts import Cell, Part, Path
from walferry.records.types.mapping import TypeMapping
from walferry.settings.records import RecordSettings

_NAMELESS = "io.confluent.connect.avro.ConnectDefault"  # as Confluent's converter calls such a struct


def final_schema(schema: Schema, target: Format, table: Table, depth: int = 1) -> Schema:
    """The schema with every struct named, if the format needs that. Raises SetupError if unwritable."""
    if not target.uses_registry:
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
    nameless = _NAMELESS + (str(depth) if depth > 1 else "") if schema.type == "struct" else ""
    return replace(schema, name=schema.name or nameless, fields=fields)


def bound(
    part: Part, target: Format, table: Table, settings: RecordSettings, unavailable: Container[int] = ()
) -> tuple[Schema, object]:
    """The part's schema and value, with a template field in place of each cell.

    The columns at the `unavailable` positions get the placeholder instead.
    """

    def bind(leaf: Part) -> object:
        if not isinstance(cell := leaf.value, Cell):
            return leaf.value
        if cell.mask is not None and (cell.column.mask is not None or not leaf.schema.optional):
            return cell.mask
        mapping = _mapping(cell, leaf.schema, target)
        if cell.column.position in unavailable:
            return mapping.unavailable(settings.placeholder)
        fills = settings.compat == "debezium"
        # A NOT NULL column keeps Debezium's zero where flattening has made its field optional.
        if fills and target.dialect == Dialect.JSON and not cell.column.mapping.schema.optional:
            mapping = mapping.described(replace(mapping.schema, optional=False))
        label = f"{table}.{cell.column.name}"
        converter = mapping.converter(label, target, settings.placeholder, fill_unsent=fills)
        return TemplateField(cell.row, cell.column.position, converter)

    return final_schema(part.schema, target, table), part.with_leaves(bind)


def _mapping(cell: Cell, schema: Schema, target: Format) -> TypeMapping:
    if (mask := cell.mask) is None:
        return cell.mapping.described(schema)
    encoded = serialize(replace(schema, optional=False), mask, target.dialect)
    return TypeMapping(
        schema, Kind.VERBATIM, prepare=lambda _text: encoded, zero=mask, marker=lambda _text: mask
    )


def look_up(found: Any, path: Path, target: Format) -> Any:
    """The field at a path of what the format has read. One that is absent is null."""
    for name in path:
        if found is None:
            return None
        if not isinstance(found, dict):
            raise ValueError("the record has another shape")
        found = found.get(target.field_name(name))
    return found
