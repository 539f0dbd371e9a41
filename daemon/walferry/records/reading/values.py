"""Types for the values that Python has no type for, and the conversion of values to PostgreSQL's text."""

import enum
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

VECTORS = ("vector", "halfvec")

# PostgreSQL's own rule, so that an array which is stored as text reads as it does in the source.
_NEEDS_QUOTES = re.compile(r'[{}"\\\s]|^(?:NULL)?$', re.ASCII | re.IGNORECASE)


class _Missing(enum.Enum):
    """The type of UNAVAILABLE."""

    UNAVAILABLE = "unavailable"

    def __repr__(self) -> str:
        return "UNAVAILABLE"


UNAVAILABLE = _Missing.UNAVAILABLE
"""Marks a value that the record lacks: a TOASTed one that an update did not change, or a trimmed one."""


class PgText(str):
    """A value that Python's type cannot hold, such as the date `infinity`, as PostgreSQL writes it."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"PgText({str(self)!r})"


class BoundedList(list[Any]):
    """An array that does not begin at index 1. `bounds` are as PostgreSQL writes them, such as `[0:1]`."""

    def __init__(self, items: Iterable[Any], bounds: str) -> None:
        super().__init__(items)
        self.bounds = bounds

    def __repr__(self) -> str:
        return f"BoundedList({list(self)!r}, {self.bounds!r})"


@dataclass(frozen=True, slots=True)
class Interval:
    """A PostgreSQL interval. `str` gives text that PostgreSQL takes as input.

    Months, days and microseconds are kept apart, since months and days vary in length.
    """

    months: int
    days: int
    microseconds: int

    def to_timedelta(self) -> timedelta:
        """Counts a month as 30 days, as PostgreSQL does when it compares intervals."""
        return timedelta(days=self.months * 30 + self.days, microseconds=self.microseconds)

    def __str__(self) -> str:
        # Before PostgreSQL 15, each number must fit in 32 bits, which an hour's microseconds do not.
        seconds, fraction = divmod(abs(self.microseconds), 1_000_000)
        minutes, seconds = divmod(seconds, 60)
        hours, minutes = divmod(minutes, 60)
        sign = "-" if self.microseconds < 0 else "+"
        clock = f"{sign}{hours} hours {sign}{minutes} minutes {sign}{seconds}.{fraction:06} seconds"
        return f"{self.months} months {self.days:+} days {clock}"


def scalar_text(value: object) -> str:
    match value:
        case str():
            return str(value)
        case bool():
            return "t" if value else "f"
        case float() if math.isnan(value):
            return "NaN"
        case float() if math.isinf(value):
            return "Infinity" if value > 0 else "-Infinity"
        case Decimal():
            return format(value, "f")
        case bytes():
            return "\\x" + value.hex()
        case date() | time():
            return value.isoformat()
        case dict():
            return ", ".join(f"{_quoted(key)}=>{_quoted(each)}" for key, each in value.items())
    return str(value)


def vector_text(value: object) -> str:
    if not isinstance(value, list):
        return scalar_text(value)
    return "[" + ",".join(scalar_text(each).removesuffix(".0") for each in value) + "]"  # as pgvector does


def array_text(items: Iterable[object], delimiter: str, *, of_vectors: bool) -> str:
    def element(item: object) -> str:
        if isinstance(item, list) and not (of_vectors and item and isinstance(item[0], float)):
            return array_text(item, delimiter, of_vectors=of_vectors)
        if item is None:
            return "NULL"
        text = vector_text(item)
        return _quoted(text) if delimiter in text or _NEEDS_QUOTES.search(text) else text

    return "{" + delimiter.join(map(element, items)) + "}"


def _quoted(text: str | None) -> str:
    return "NULL" if text is None else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
