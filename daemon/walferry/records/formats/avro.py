"""The Avro format. The kernel writes and hashes it, and fastavro reads it."""

import io
import json
from typing import Any

from walferry.records._kernel import Dialect, Template, WireType
from walferry.records.formats.confluent import BodyReader, RegistryFormat
from walferry.records.formats.framing import compact_json
from walferry.records.formats.schemas import Schema, avro_schema
from walferry.records.formats.serializing import template


class Avro(RegistryFormat):
    """Avro's binary encoding, with schemas as Confluent's converter writes them."""

    dialect = Dialect.AVRO
    schema_type = "AVRO"
    naming_rule = "Avro's names have only letters, digits and underscores."

    def describe(self, schema: Schema) -> str:
        return compact_json(avro_schema(schema))

    def _template(self, schema: Schema, value: object, text: str, before: bytes) -> Template:
        return template(schema, value, self.dialect, before)

    def _reader(self, text: str, *, envelope: bool) -> BodyReader:
        import fastavro  # the daemon seldom reads, and should start quickly

        parsed = _parsed(text)
        if envelope:
            fields = parsed.get("fields", [])[:2] if isinstance(parsed, dict) else []
            if [field["name"] for field in fields] != ["before", "after"]:
                raise ValueError("the record is no envelope")
            parsed = parsed | {"fields": fields}

        def read(body: bytes) -> Any:
            try:
                return fastavro.schemaless_reader(io.BytesIO(body), parsed)
            except (EOFError, IndexError, OverflowError) as error:
                raise ValueError("the record does not fit its Avro schema") from error

        return read

    def _wire_type(self, text: str) -> WireType:
        return _wire_type(_parsed(text, expand=True))


def _wire_type(schema: Any, name: str = "") -> WireType:
    match schema:
        case [*branches]:
            kind, parts = "union", list(map(_wire_type, branches))
        case {"type": "record", "fields": fields}:
            kind, parts = "record", [_wire_type(each["type"], each["name"]) for each in fields]
        case {"type": "array", "items": items}:
            kind, parts = "array", [_wire_type(items)]
        case {"type": "map", "values": values}:  # written like an array of keys, each followed by its value
            entry = WireType(Dialect.AVRO, "record", [_wire_type("string"), _wire_type(values)])
            kind, parts = "array", [entry]
        case {"type": kind} | kind:
            parts = []
    return WireType(Dialect.AVRO, kind, parts, name=name)


def _parsed(text: str, *, expand: bool = False) -> Any:
    from fastavro.schema import SchemaParseException, parse_schema

    try:
        return parse_schema(json.loads(text, object_hook=_without_logical_type), expand=expand)
    except (
        SchemaParseException,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        raise ValueError("the record's schema is not Avro's") from error


def _without_logical_type(schema: dict[str, Any]) -> dict[str, Any]:
    """Python's dates and decimals cannot hold all that PostgreSQL's can, so values are read raw."""
    schema.pop("logicalType", None)
    return schema
