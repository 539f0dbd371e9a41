"""For each type and encoding, the function from a record's field to a value.

A converter never sees a null. It raises one of MISFITS for a field that was written in another way.
"""

import base64
import json
import struct
from binascii import a2b_base64
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

from walferry.consumer import moments
from walferry.consumer.structs import pairs, struct_text
from walferry.consumer.tables import VECTORS
from walferry.consumer.values import PgText, vector_text
from walferry.records.schema_records import TypeRecord
from walferry.records.types import literals

Convert = Callable[[Any], Any]

MISFITS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, struct.error)

_DEBEZIUM_NUMBERS = {"POSITIVE_INFINITY": "Infinity", "NEGATIVE_INFINITY": "-Infinity", "NAN": "NaN"}
_BINARY_TEXTS: dict[str, Convert] = {
    "hex": bytes.fromhex,
    "base64": a2b_base64,
    "base64-url-safe": base64.urlsafe_b64decode,
}
_FLOAT4 = struct.Struct("<f")
_MOMENTS = ("date", "timestamp", "timestamptz")


def converter(record: TypeRecord, *, is_json: bool, text: bool) -> Convert | None:
    """The converter for a column's type, or None if its fields need no conversion.

    With `text`, everything but numbers, booleans, bytes and arrays becomes PostgreSQL's text.
    """
    name = record.name if record.known else ""
    if record.element and record.encoding == "array":
        return partial(_each, converter(record.element, is_json=is_json, text=text), _is_list(record.element))
    if text and record.encoding == "string":
        if name in _MOMENTS:
            return _moment_text
        if name != "interval":
            return None
    convert = _converter(name, record, is_json)
    if text and convert and name not in ("bytea", "float4", "float8", "json", "jsonb"):
        return lambda field: vector_text(convert(field))
    return convert


def _converter(name: str, record: TypeRecord, is_json: bool) -> Convert | None:
    encoding = record.encoding
    binary: Convert = _BINARY_TEXTS.get(encoding) or (a2b_base64 if is_json else bytes)
    if name in ("numeric", "money"):
        return _decimal(record, binary)
    if name in (*_MOMENTS, "time", "timetz", "interval"):
        return _temporal(name, record)
    if name in VECTORS:
        return partial(_each, float if is_json else _float4, False)
    match encoding, name:
        case "float", _:
            return _float4 if name == "float4" and not is_json else float
        case "boolean", "bit" | "varbit":
            return lambda field: "1" if field else "0"
        case "bytes", "bit" | "varbit":
            length = record.modifier if name == "bit" else 0
            return lambda field: f"{int.from_bytes(binary(field), 'little'):b}".zfill(length)
        case "bytes" | "hex" | "base64" | "base64-url-safe", _:
            kind = PgText if record.element else str
            return binary if name == "bytea" else lambda field: kind(binary(field).decode())
        case "embedded", _:
            return lambda field: None if (data := bytes(field)) == b"null" else data.decode()
        case "struct", _:
            return partial(struct_text, name, binary)
        case "json", _:
            return json.loads
        case "map", _:
            return lambda field: dict(pairs(field))
        case _, "hstore":
            return lambda field: literals.hstore(field.encode())
        case _, "uuid":
            return UUID
    return PgText if record.element else None


def _decimal(record: TypeRecord, binary: Convert) -> Convert:
    match record.encoding:
        case "float":
            return lambda field: Decimal(repr(float(field)))
        case "unscaled":
            return lambda field: _scaled(binary(field), record.scale)
        case "struct":
            return lambda field: _scaled(binary(field["value"]), field["scale"])
        case "string-named":
            return lambda field: Decimal(_DEBEZIUM_NUMBERS.get(field) or field)
    return Decimal


def _scaled(unscaled: bytes, scale: int) -> Decimal:
    # Decimal's arithmetic would round to the precision of the thread's context.
    sign, digits, _ = Decimal(int.from_bytes(unscaled, signed=True)).as_tuple()
    return Decimal((sign, digits, -scale))


def _temporal(name: str, record: TypeRecord) -> Convert:
    if name == "interval":
        return moments.interval_from_text if record.encoding == "string" else moments.interval_from_count
    if record.encoding == "count":
        if name == "time":
            return partial(moments.time_from_count, record.scale)
        return partial(moments.moment_from_count, name, record.scale)
    parse: Convert = moments.datetime_from_text if name.startswith("timestamp") else moments.time_from_text
    if name == "date":
        parse = moments.date_from_text
    return (lambda field: parse(field.removesuffix("Z"))) if record.encoding == "string-z" else parse


def _float4(number: float) -> float:
    """The shortest decimal that is this float4, as PostgreSQL and JSON show it."""
    for digits in range(1, 9):
        short = float(f"{number:.{digits}g}")
        try:
            if _FLOAT4.unpack(_FLOAT4.pack(short))[0] == number:
                return short
        except OverflowError:
            continue
    return float(f"{number:.9g}")


def _moment_text(field: str) -> str:
    """PostgreSQL takes ISO 8601, except for its years before 1 and after 9999."""
    return field if field >= "0001" else str(moments.outside_calendar(field))


def _is_list(record: TypeRecord) -> bool:
    return record.encoding == "array"


def _each(convert: Convert | None, of_lists: bool, items: list[Any]) -> list[Any]:
    """Converts each element of an array, in any number of dimensions.

    `of_lists` says that one element is itself a list, as a vector is, and so is not a further dimension.
    """
    if not isinstance(items, list):
        raise TypeError("not an array")
    if convert is None:
        return items
    return [
        _each(convert, of_lists, item)
        if isinstance(item, list) and not (of_lists and item and not isinstance(item[0], list))
        else None
        if item is None
        else convert(item)
        for item in items
    ]
