"""Writes Python values as JSON, Avro or Protobuf, according to their schema.

This has two uses. It builds templates, from values that contain a TemplateField wherever the kernel is to
fill something in. And it writes the rare values that the kernel leaves to Python.
"""

import base64
import json
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from walferry.records._kernel import Converter, Dialect, Field, Template, json_float, json_string
from walferry.records.formats.schemas import Schema, map_entry
from walferry.sharing import shared

_WIRE_TYPES = {"boolean": 0, "int16": 0, "int32": 0, "int64": 0, "double": 1, "float": 5}
_LENGTH_DELIMITED = 2


class TemplateField(NamedTuple):
    """A gap in a template, which the kernel fills with a column's value, a position or a time."""

    field: Field
    column: int = -1
    converter: Converter | None = None


Part = bytes | tuple[TemplateField, bytes]
"""Constant bytes, or a template field with the bytes to write before its value if that is not null."""


def serialize(schema: Schema, value: object, dialect: Dialect) -> bytes:
    """Encodes a value that has no template fields. As in JSON, bytes may be base64, and NaN a string."""
    return b"".join(part for part in _parts(schema, value, dialect) if isinstance(part, bytes))


def template(
    schema: Schema, value: object, dialect: Dialect, before: bytes = b"", after: bytes = b""
) -> Template:
    slots = []
    constant = [before]
    # Only a nested Protobuf message starts with its length, and a record's own does not.
    parts = _protobuf_fields(schema, value) if dialect == Dialect.PROTOBUF else _parts(schema, value, dialect)
    for part in parts:
        if isinstance(part, bytes):
            constant.append(part)
        else:
            (field, column, converter), present = part
            slots.append((shared(b"".join(constant)), field, present and shared(present), column, converter))
            constant = []
    return Template(dialect, slots, shared(b"".join([*constant, after])))


def avro_branch(schema: Schema, *, null: bool) -> bytes:
    """What precedes a value of this schema, to say whether it is null."""
    return _zigzag(int(null != schema.null_first)) if schema.optional else b""


def _parts(schema: Schema, value: object, dialect: Dialect) -> Iterator[Part]:
    if dialect == Dialect.PROTOBUF:
        return _protobuf_parts(schema, value)
    return _avro_parts(schema, value) if dialect == Dialect.AVRO else _json_parts(schema, value)


def _json_parts(schema: Schema, value: Any) -> Iterator[Part]:
    if isinstance(value, TemplateField):
        yield value, b""
    elif value is None:
        yield b"null"
    elif schema.type == "struct":
        yield from _json_object([(name, each, value[name]) for name, each in schema.fields.items()])
    elif schema.type == "map" and schema.members[0].type == "string":
        yield from _json_object([(name, schema.members[1], each) for name, each in value.items()])
    elif schema.type == "map":
        pairs = (map(_json_scalar, schema.members, pair) for pair in value.items())
        yield b"[%s]" % b",".join(b"[%s]" % b",".join(pair) for pair in pairs)
    elif schema.type == "array":
        yield b"[%s]" % b",".join(serialize(schema.members[0], each, Dialect.JSON) for each in value)
    else:
        yield _json_scalar(schema, value)


def _json_object(members: list[tuple[str, Schema, object]]) -> Iterator[Part]:
    yield b"{"
    for index, (name, schema, value) in enumerate(members):
        yield b"%s%s:" % (b"," if index else b"", json_string(name.encode()))
        if isinstance(value, TemplateField):  # as most are, and a generator for each would slow planning
            yield value, b""
        else:
            yield from _json_parts(schema, value)
    yield b"}"


def _json_scalar(schema: Schema, value: Any) -> bytes:
    match schema.type:
        case "string":
            return json_string(str.encode(value))
        case "bytes":
            return b'"%s"' % base64.b64encode(_binary(value))
        case "boolean":
            return b"true" if value else b"false"
        case "float" | "double":
            text = json.dumps(float(value)).encode()
            return json_float(text) if text[-1:].isdigit() else b'"%s"' % text
    return b"%d" % value


def _avro_parts(schema: Schema, value: Any) -> Iterator[Part]:
    if isinstance(value, TemplateField):
        yield value, b"" if value.converter else avro_branch(schema, null=False)  # a converter writes its own
        return
    yield avro_branch(schema, null=value is None)
    if value is None:
        if not schema.optional:
            raise ValueError("a null where the schema allows none")
    elif schema.type == "struct":
        for name, each in schema.fields.items():
            yield from _avro_parts(each, value[name])
    elif schema.type == "map":
        entry = map_entry(schema)
        yield _avro_block([serialize(entry, {"key": k, "value": v}, Dialect.AVRO) for k, v in value.items()])
    elif schema.type == "array":
        yield _avro_block([serialize(schema.members[0], each, Dialect.AVRO) for each in value])
    else:
        yield _binary_scalar(schema, value, _zigzag)


def _avro_block(items: list[bytes]) -> bytes:
    return b"".join([_zigzag(len(items)), *items, b"\0"]) if items else b"\0"


def protobuf_tag(number: int, schema: Schema) -> bytes:
    return _varint(number << 3 | _WIRE_TYPES.get(schema.type, _LENGTH_DELIMITED))


def _protobuf_fields(message: Schema, value: Any) -> Iterator[Part]:
    """A message's fields. A field that has no number of its own is numbered by its position."""
    for place, (name, schema) in enumerate(message.fields.items(), 1):
        tag = protobuf_tag(schema.number or place, schema)
        if isinstance(value[name], TemplateField):
            yield value[name], tag
        elif parts := list(_protobuf_parts(schema, value[name])):
            yield from (tag, *parts)


def _protobuf_parts(schema: Schema, value: Any) -> Iterator[Part]:
    """What follows a field's tag. A null is nothing, and has no tag either."""
    if value is None:
        if not schema.optional:
            raise ValueError("a null where the schema allows none")
    elif schema.type == "struct":
        yield from _delimited(list(_protobuf_fields(schema, value)))
    elif schema.type == "map":
        yield from _repeated(map_entry(schema), [{"key": k, "value": v} for k, v in value.items()])
    elif schema.type == "array" and schema.members[0].optional:
        item = Schema("struct", fields={"value": schema.members[0]})
        yield from _repeated(item, [{"value": each} for each in value])
    elif schema.type == "array":
        yield from _repeated(schema.members[0], value)
    else:
        yield _binary_scalar(schema, value, _varint)


def _repeated(element: Schema, values: list[Any]) -> list[Part]:
    tag = protobuf_tag(1, element)
    return _delimited([tag + serialize(element, each, Dialect.PROTOBUF) for each in values])


def _delimited(parts: list[Part]) -> list[Part]:
    """Puts the length before a message. If the message has template fields, the kernel computes it."""
    constants = [part for part in parts if isinstance(part, bytes)]
    if len(constants) == len(parts):
        return [_varint(sum(map(len, constants))), *parts]
    return [(TemplateField(Field.MESSAGE_START), b""), *parts, (TemplateField(Field.MESSAGE_END), b"")]


def _binary_scalar(schema: Schema, value: Any, integer: Callable[[int], bytes]) -> bytes:
    """Avro and Protobuf differ only in how they write an integer."""
    match schema.type:
        case "string" | "bytes":
            data = str.encode(value) if schema.type == "string" else _binary(value)
            return integer(len(data)) + data
        case "boolean":
            return bytes([bool(value)])
        case "float" | "double":
            return struct.pack("<f" if schema.type == "float" else "<d", float(value))
    return integer(value)


def _binary(value: bytes | str) -> bytes:
    return base64.b64decode(value, validate=True) if isinstance(value, str) else value


def _zigzag(number: int) -> bytes:
    return _varint(~(number << 1) if number < 0 else number << 1)


def _varint(number: int) -> bytes:
    bits = number & 0xFFFF_FFFF_FFFF_FFFF
    encoded = bytearray()
    while bits > 0x7F:
        encoded.append(bits & 0x7F | 0x80)
        bits >>= 7
    return bytes([*encoded, bits])
