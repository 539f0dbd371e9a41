"""For each type and encoding, the function from a record's field to a value.

A converter never sees a null. It raises one of MISFITS for a field that was written in another way.
"""

import base64
import json
import re
import struct
from binascii import a2b_base64
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

import msgspec

from walferry.records.reading.values import VECTORS, Interval, PgText, scalar_text, vector_text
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
_LINE_STRING_HEADER, _POLYGON_HEADER = 9, 13  # the bytes of well-known binary before the points

_MICROSECONDS_PER_DAY = 86_400_000_000

_EPOCH = datetime(1970, 1, 1)
_DAYS_PER_CYCLE, _YEARS_PER_CYCLE = 146_097, 400  # after which the calendar repeats
_INFINITIES = ("infinity", "-infinity")
_DEBEZIUM_INFINITIES = {"+292278994-08-16T23:00:00": "infinity", "-292275055-05-16T23:00:00": "-infinity"}
# For each unit, a count beyond any that a finite value has.
_INFINITE_COUNTS = {_MICROSECONDS_PER_DAY: 2**31 - 1, 1000: 2**62, 1: 2**63 - 1}
_YEAR = re.compile(r"([+-]?\d+)(-.*)")
_INTERVAL = re.compile(r"P(-?\d+)Y(-?\d+)M(-?\d+)DT(-?\d+)H(-?\d+)M(-?)(\d+)(?:\.(\d+))?S")


def json_kind(record: TypeRecord) -> Any:
    """What msgspec is to decode a field as. Embedded JSON stays as written: parsing would round numbers."""
    if record.element and record.element.encoding == "embedded":
        return list[msgspec.Raw] | None
    return msgspec.Raw if record.encoding == "embedded" else Any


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
            return partial(_struct_text, name, binary)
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
        return _interval_from_text if record.encoding == "string" else _interval_from_count
    if record.encoding == "count":
        if name == "time":
            return partial(_time_from_count, record.scale)
        return partial(_moment_from_count, name, record.scale)
    parse: Convert = _datetime_from_text if name.startswith("timestamp") else _time_from_text
    if name == "date":
        parse = _date_from_text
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
    return field if field >= "0001" else str(_outside_calendar(field))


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
    converted: list[Any] = []
    for item in items:
        if item is None:
            converted.append(None)
        elif isinstance(item, list) and not (of_lists and item and not isinstance(item[0], list)):
            converted.append(_each(convert, of_lists, item))
        else:
            converted.append(convert(item))
    return converted


# Dates, times and intervals, from ISO 8601 or from counts of units


def _date_from_text(text: str) -> date | PgText:
    try:
        return date.fromisoformat(text)
    except ValueError:
        return _outside_calendar(text)


def _datetime_from_text(text: str) -> datetime | PgText:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return _outside_calendar(text)


def _outside_calendar(text: str) -> PgText:
    """An infinity, or ISO 8601 with a year before 1 or after 9999."""
    text = _DEBEZIUM_INFINITIES.get(text, text)
    if text in _INFINITIES:
        return PgText(text)
    match = _YEAR.fullmatch(text)
    if match is None:
        raise ValueError("not a date")
    return _in_year(int(match[1]), match[2].replace("T", " ").replace("Z", "+00"))


def _in_year(year: int, rest: str) -> PgText:
    rest = re.sub(r"\.0+(?!\d)|(\.\d*[1-9])0+(?!\d)", r"\1", rest)
    return PgText(f"{year:04d}{rest}" if year > 0 else f"{1 - year:04d}{rest} BC")


def _moment_from_count(type_name: str, unit: int, count: int) -> date | PgText:
    if abs(count) >= _INFINITE_COUNTS[unit]:
        return _infinity(count)
    try:
        return _typed(type_name, _EPOCH + timedelta(microseconds=count * unit))
    except OverflowError:
        cycles, rest = divmod(count * unit, _DAYS_PER_CYCLE * _MICROSECONDS_PER_DAY)
        moved = _typed(type_name, _EPOCH + timedelta(microseconds=rest))
        return _in_year(moved.year + cycles * _YEARS_PER_CYCLE, str(moved)[4:].replace("+00:00", "+00"))


def _typed(type_name: str, moment: datetime) -> date:
    if type_name == "date":
        return moment.date()
    return moment.replace(tzinfo=UTC) if type_name == "timestamptz" else moment


def _time_from_text(text: str) -> time | PgText:
    return PgText(text) if text.startswith("24") else time.fromisoformat(text)


def _time_from_count(unit: int, count: int) -> time | PgText:
    if count * unit == _MICROSECONDS_PER_DAY:
        return PgText("24:00:00")
    return (_EPOCH + timedelta(microseconds=count * unit)).time()


def _interval_from_text(text: str) -> Interval | PgText:
    if text in _INFINITIES:
        return PgText(text)
    match = _INTERVAL.fullmatch(text)
    if match is None:
        raise ValueError("not an interval")
    years, months, days, hours, minutes = map(int, match.groups()[:5])
    microseconds = int(match[6] + match[7] + (match[8] or "").ljust(6, "0"))
    return Interval(years * 12 + months, days, (hours * 60 + minutes) * 60_000_000 + microseconds)


def _interval_from_count(count: int) -> Interval | PgText:
    return _infinity(count) if abs(count) >= _INFINITE_COUNTS[1] else Interval(0, 0, count)


def _infinity(count: int) -> PgText:
    return PgText("-infinity" if count < 0 else "infinity")


# Debezium's structs for geometric types and sparse vectors, as PostgreSQL's text


def _struct_text(type_name: str, binary: Callable[[Any], bytes], fields: Mapping[str, Any]) -> str:
    """`binary` gives the bytes of a binary field."""
    match type_name:
        case "point":
            return _point(fields["x"], fields["y"])
        case "circle":
            return f"<{_point(fields['center']['x'], fields['center']['y'])},{_number(fields['radius'])}>"
        case "line":
            return "{" + ",".join(_number(fields[name]) for name in "abc") + "}"
        case "sparsevec":
            entries = ",".join(f"{index}:{_number(value)}" for index, value in pairs(fields["vector"]))
            return f"{{{entries}}}/{fields['dimensions']}"
        case "geometry" | "geography":
            return binary(fields["wkb"]).hex().upper()
    return _figure(type_name, binary(fields["wkb"]), dict(pairs(fields["extensions"])))


def pairs(mapping: Any) -> list[tuple[Any, Any]]:
    """A map's entries. Formats write a map as an object, as pairs, or as records of a key and a value."""
    if isinstance(mapping, dict):
        return list(mapping.items())
    return [(each["key"], each["value"]) if isinstance(each, dict) else tuple(each) for each in mapping]


def _figure(type_name: str, wkb: bytes, extensions: Mapping[str, Any]) -> str:
    is_ring = type_name in ("box", "polygon")
    start = _POLYGON_HEADER if is_ring else _LINE_STRING_HEADER
    points = [_point(x, y) for x, y in struct.iter_unpack("<dd", wkb[start:])]
    if type_name == "box":
        return f"{points[0]},{points[2]}"
    if is_ring:
        return f"({','.join(points[:-1] or points)})"
    return ("({})" if extensions.get("closed") == "true" else "[{}]").format(",".join(points))


def _point(x: object, y: object) -> str:
    return f"({_number(x)},{_number(y)})"


def _number(value: Any) -> str:
    return scalar_text(float(value)).removesuffix(".0")
