"""Reads an array that arrives as PostgreSQL's text, as it does under ARRAY_MODE=text."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from walferry.consumer import ColumnSchema, Interval

_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_INTERVAL = re.compile(
    r"(?:([+-]?\d+) years? ?)?(?:([+-]?\d+) mons? ?)?(?:([+-]?\d+) days? ?)?"
    r"(?:([+-]?)(\d+):(\d\d):(\d\d)(?:\.(\d+))?)?"
)


def array_reader(column: ColumnSchema) -> Callable[[str], list[Any]]:
    """A function that gives the array's elements, in nested lists if it has several dimensions.

    An element stays text unless DuckDB would read that text differently. The bounds are dropped.
    """
    element = column.type.element
    assert element
    convert = _CONVERTERS.get(element.name, str) if element.builtin else str
    delimiter = column.text([None, None])[len("{NULL")]  # it depends on the element's type
    token = re.compile(rf'"((?:[^"\\]++|\\.)*+)"|[{{}}]|[^{{}}{re.escape(delimiter)}]+', re.DOTALL)

    def read(text: str) -> list[Any]:
        open_lists: list[list[Any]] = [[]]
        for found in token.finditer(text, text.index("{")):
            if found[0] == "{":
                open_lists.append([])
            elif found[0] == "}":
                finished = open_lists.pop()
                open_lists[-1].append(finished)
            elif found[0] == "NULL":
                open_lists[-1].append(None)
            else:
                open_lists[-1].append(convert(found[0] if found[1] is None else _ESCAPE.sub(r"\1", found[1])))
        elements: list[Any] = open_lists[0][0]
        return elements

    return read


def _interval(text: str) -> Interval | str:
    found = _INTERVAL.fullmatch(text)
    if found is None:  # an infinity
        return text
    years, months, days, hours, minutes, seconds = (int(found[at] or 0) for at in (1, 2, 3, 5, 6, 7))
    microseconds = ((hours * 60 + minutes) * 60 + seconds) * 10**6 + int((found[8] or "").ljust(6, "0"))
    return Interval(years * 12 + months, days, -microseconds if found[4] == "-" else microseconds)


_CONVERTERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("int2", "int4", "int8", "oid"), int),
    **dict.fromkeys(("float4", "float8"), float),
    "bool": lambda text: text == "t",
    "bytea": lambda text: bytes.fromhex(text.removeprefix("\\x")),
    "money": lambda text: Decimal(re.sub("[$,]", "", text)),
    "interval": _interval,
}
