"""The DuckDB type for each PostgreSQL type, and the text from which DuckDB reads a value of it."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import date, datetime
from decimal import Decimal, InvalidOperation
from operator import itemgetter
from types import NoneType
from typing import Any
from uuid import UUID

import msgspec

from walferry.consumer import BoundedList, ColumnSchema, ColumnType, Interval
from walferry.mirror.databases.array_text import array_reader
from walferry.mirror.model.folding import Row

TEXT = "VARCHAR"
_MOST_DIGITS = 38
WHOLE_DECIMAL = f"DECIMAL({_MOST_DIGITS},0)"
_BUILTIN = {
    **dict.fromkeys(("text", "varchar", "bpchar", "name", "char"), TEXT),
    **dict.fromkeys(("json", "jsonb"), "JSON"),
    **{
        name: name.upper()
        for name in ("uuid", "date", "time", "timetz", "timestamp", "timestamptz", "interval")
    },
    "bool": "BOOLEAN",
    "int2": "SMALLINT",
    "int4": "INTEGER",
    "int8": "BIGINT",
    "oid": "UINTEGER",
    "float4": "FLOAT",
    "float8": "DOUBLE",
    "bytea": "BLOB",
}
# For each of these DuckDB types, the class whose values it reads just as msgspec writes them.
_PLAIN_CLASSES: dict[str, type] = {
    **dict.fromkeys((TEXT, "JSON"), str),
    **dict.fromkeys(("SMALLINT", "INTEGER", "BIGINT", "UINTEGER"), int),
    **dict.fromkeys(("TIMESTAMP", "TIMESTAMPTZ"), datetime),
    "BOOLEAN": bool,
    "DATE": date,
    "DECIMAL": Decimal,
    "UUID": UUID,
}
_BEFORE_CHRIST = re.compile(r"(\d+)(-.*) BC")
_HEX = re.compile(r"\\x(?:[0-9a-f]{2})*")

Writer = Callable[[Any], object]


def type_of(kind: ColumnType) -> tuple[str, bool]:
    """The DuckDB type, and whether it is text only because DuckDB lacks the real type."""
    if kind.element:
        element = _scalar_type(kind.element)
        return f"{element or TEXT}[]", element is None
    found = "FLOAT[]" if _is_vector(kind) else _scalar_type(kind)
    return found or TEXT, found is None


def can_index(kind: str) -> bool:
    """Whether a column of this DuckDB type can be part of a primary key."""
    return not kind.endswith("[]") and kind != "INTERVAL"


def has_free_scale(kind: ColumnType) -> bool:
    """Whether it is a plain numeric, each of whose values has its own number of decimal places."""
    return kind.builtin and kind.name == "numeric" and kind.precision is None


def decimal_for(values: Iterable[Decimal | int | str], at_least: str) -> str:
    """The DECIMAL that holds these values exactly and has the places of `at_least`, or else text."""
    places, whole_digits = int(at_least.removesuffix(")").partition(",")[2]), 0
    for value in values:
        try:
            number = Decimal(value)
        except InvalidOperation:
            return TEXT
        exponent = number.as_tuple().exponent
        if isinstance(exponent, str):  # NaN or an infinity
            return TEXT
        places, whole_digits = max(places, -exponent), max(whole_digits, number.adjusted() + 1)
    return f"DECIMAL({_MOST_DIGITS},{places})" if places + whole_digits <= _MOST_DIGITS else TEXT


def json_array(column: ColumnSchema, rows: Sequence[Row], at: int) -> str:
    """The rows' values for one column, each in a form whose text DuckDB can cast to its type."""
    values = list(map(itemgetter(at), rows))
    kind, _ = type_of(column.type)
    plain = None if column.type.element else _PLAIN_CLASSES.get(kind.partition("(")[0])
    if set(map(type, values)) <= {plain, NoneType}:
        text = msgspec.json.encode(values).decode()
        if plain is not Decimal or "E" not in text:  # DuckDB refuses some exponents
            return text
    write = _writer(column)
    return json.dumps([None if value is None else write(value) for value in values])  # it keeps a NaN


def _writer(column: ColumnSchema) -> Writer:
    """A function that turns a non-null value into JSON data."""
    if _is_vector(column.type):
        return _same
    element = column.type.element
    if element is None:
        return _scalar_writer(column)
    write = _scalar_writer(ColumnSchema(number=column.number, name=column.name, type=element))

    def write_array(values: list[Any]) -> list[object]:
        nests = any(isinstance(each, list) for each in values) and not _is_vector(element)
        return [None if each is None else write_array(each) if nests else write(each) for each in values]

    read_array = array_reader(column)

    def write_value(value: list[Any] | str) -> object:
        if isinstance(value, BoundedList) or (isinstance(value, str) and value.startswith("[")):
            return column.text(value)  # DuckDB's lists have no bounds, so the column becomes text
        try:
            return write_array(read_array(value) if isinstance(value, str) else value)
        except (ValueError, IndexError):  # text from when the column had another type
            return value

    return write_value


def cast(text: str, kind: str) -> str:
    """SQL that reads a value from the text that its writer gave. It is null if the type cannot hold that."""
    if not kind.endswith("[]"):
        return text if kind == TEXT else f"TRY_CAST({text} AS {kind})"
    # PostgreSQL's arrays can have any number of dimensions, and DuckDB's lists have a fixed one.
    flat = f"json_type({text}, '$[0]') IS DISTINCT FROM 'ARRAY'"
    return f"""TRY(CASE WHEN {flat} THEN from_json({text}, '["VARCHAR"]')::{kind} END)"""


def as_text(value: str, kind: str) -> str:
    """SQL for the form that a value has in a column that had to become text."""
    return f"to_json({value})::VARCHAR" if kind.endswith("[]") else f"({value})::VARCHAR"


def _is_vector(kind: ColumnType) -> bool:
    return kind.kind == "base" and kind.name in ("vector", "halfvec")


def _scalar_type(kind: ColumnType) -> str | None:
    if not kind.builtin:
        return None
    if kind.name == "money":
        return f"DECIMAL(23,{2 if kind.scale is None else kind.scale})"
    if kind.name == "numeric" and kind.precision is not None:
        scale = kind.scale or 0
        digits = max(kind.precision - min(scale, 0), scale)
        return f"DECIMAL({digits},{max(scale, 0)})" if digits <= _MOST_DIGITS else None
    return _BUILTIN.get(kind.name)


def _scalar_writer(column: ColumnSchema) -> Writer:
    match _scalar_type(column.type):
        case (
            "BOOLEAN"
            | "SMALLINT"
            | "INTEGER"
            | "BIGINT"
            | "UINTEGER"
            | "FLOAT"
            | "DOUBLE"
            | "VARCHAR"
            | "JSON"
        ):
            return _same
        case "DATE" | "TIMESTAMP" | "TIMESTAMPTZ":
            return _moment
        case "INTERVAL":
            return _interval
        case "BLOB":
            return _blob
    return column.text


def _same(value: object) -> object:
    return value


def _moment(value: object) -> str:
    """DuckDB counts the years before Christ as astronomers do: 1 BC is the year 0."""
    if isinstance(value, str) and (found := _BEFORE_CHRIST.fullmatch(value)):
        return f"{'' if int(found[1]) == 1 else '-'}{int(found[1]) - 1:04}{found[2]}"
    return str(value)


def _interval(value: Interval | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value.months} months {value.days} days {value.microseconds} microseconds"


def _blob(value: bytes | str) -> str:
    if isinstance(value, str):  # text from when the column had another type
        value = bytes.fromhex(value[2:]) if _HEX.fullmatch(value) else value.encode()
    return ("\\x" + value.hex(" ").replace(" ", "\\x")) if value else ""
