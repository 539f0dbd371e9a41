"""The types that a function may return: the PostgreSQL type of each, and how a value becomes its text.

From that text on, a computed field is written exactly as a column of that type would be.
"""

import json
import math
import typing
from collections.abc import Callable
from datetime import UTC, date, datetime, time
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, NamedTuple
from uuid import UUID

from walferry.records.reading.values import array_text, scalar_text
from walferry.records.table import PgType

_MOST_WHOLE_DIGITS, _MOST_PLACES = 131072, 16383  # of PostgreSQL's numeric


class WrongResult(Exception):
    """A function returned what its field cannot hold. The message says what, and quotes no value."""


class ResultType(NamedTuple):
    """What a function's return annotation stands for."""

    pg_type: PgType
    text: Callable[[Any], str | None]
    """Checks a result, and gives PostgreSQL's text of it, or None for a null. Raises WrongResult."""


def _integer(value: int) -> str:
    if not -(2**63) <= value < 2**63:
        raise WrongResult("an int of more than 64 bits")
    return f"{value:d}"


def _float(value: float) -> str:
    if isinstance(value, int) and value.bit_length() > 1023:
        raise WrongResult("an int that is too large for a float")
    return repr(float(value)) if math.isfinite(value) else scalar_text(float(value))


def _string(value: str) -> str:
    if "\0" in value:
        raise WrongResult("a str with a NUL character, which PostgreSQL's text cannot hold")
    return str.__str__(value)  # of a member of an enum, this gives the value and not the name


def _decimal(value: Decimal) -> str:
    text = str(value)
    if "E" not in text and value and len(text) < _MOST_PLACES and value.is_finite():
        return text
    if not value.is_finite():
        return "NaN" if value.is_nan() else text
    if value.adjusted() >= _MOST_WHOLE_DIGITS or -int(value.as_tuple().exponent) > _MOST_PLACES:
        raise WrongResult("a Decimal with more digits than PostgreSQL's numeric has")
    return format(value if value else value.copy_abs(), "f")


def _moment(value: datetime) -> str:
    if value.utcoffset() is None:
        raise WrongResult("a datetime without a time zone")
    try:
        return _without_zeros(value.astimezone(UTC).replace(tzinfo=None).isoformat(" ")) + "+00"
    except OverflowError:
        raise WrongResult("a datetime that lies outside the years 1 to 9999 in UTC") from None


def _time(value: time) -> str:
    if value.tzinfo is not None:
        raise WrongResult("a time with a time zone")
    return _without_zeros(value.isoformat())


def _without_zeros(text: str) -> str:
    return text.rstrip("0") if "." in text else text


def _document(value: dict[Any, Any]) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, sort_keys=True, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError):
        raise WrongResult("a dict that is not JSON") from None


# A subclass comes before its base, so that a bool does not pass for an int, nor a datetime for a date.
_SCALARS: dict[type, tuple[PgType, Callable[[Any], str]]] = {
    bool: (PgType(16, "bool"), scalar_text),
    int: (PgType(20, "int8"), _integer),
    float: (PgType(701, "float8"), _float),
    str: (PgType(25, "text"), _string),
    bytes: (PgType(17, "bytea"), scalar_text),
    Decimal: (PgType(1700, "numeric"), _decimal),
    datetime: (PgType(1184, "timestamptz"), _moment),
    date: (PgType(1082, "date"), date.isoformat),
    time: (PgType(1083, "time"), _time),
    UUID: (PgType(2950, "uuid"), str),
    dict: (PgType(114, "json"), _document),
}
KNOWN_TYPES = ", ".join(kind.__name__ for kind in _SCALARS)


def result_type(annotation: object) -> ResultType | None:
    """None for an annotation that no field can have."""
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    members = typing.get_args(annotation) if is_union else (annotation,)
    kinds = [each for each in members if each is not NoneType]
    if len(kinds) != 1:
        return None
    kind = typing.get_origin(kinds[0]) or kinds[0]
    if not isinstance(kind, type):
        return None
    found = _array(typing.get_args(kinds[0])) if kind is list else _SCALARS.get(kind)
    if found is None:
        return None
    return ResultType(found[0], _checked(kind, found[1], is_optional=NoneType in members))


def _array(arguments: tuple[object, ...]) -> tuple[PgType, Callable[[Any], str]] | None:
    element = result_type(arguments[0]) if len(arguments) == 1 else None
    if element is None or element.pg_type.element:
        return None

    def text(values: list[object]) -> str:
        return array_text(map(element.text, values), ",", of_vectors=False)

    return PgType(0, f"_{element.pg_type.name}", element=element.pg_type), text


def _checked(kind: type, text: Callable[[Any], str], *, is_optional: bool) -> Callable[[Any], str | None]:
    def checked(value: object) -> str | None:
        if type(value) is kind:
            return text(value)
        if value is None and is_optional:
            return None
        found = next((each for each in (*_SCALARS, list) if isinstance(value, each)), None)
        if found is kind or (found, kind) == (int, float):
            return text(value)
        what = "None" if value is None else f"a value of the type {type(value).__name__}"
        raise WrongResult(f"{what}, where its annotation has {kind.__name__}")

    return checked
