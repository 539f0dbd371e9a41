"""Functions for the steps `compute` and `where`, as a user would write them."""

from __future__ import annotations

import enum
import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal

SEEN = []
RESULTS = []
"""What the `next_` functions are to return."""


class Colour(str, enum.Enum):  # noqa: UP042 - this kind prints its name
    RED = "red"


def gross(net: Decimal | None, rate: int) -> Decimal | None:
    return None if net is None else net * (100 + rate) / 100


def is_open(v: str | None) -> bool:
    SEEN.append(v)
    return v is not None and v.startswith("open")


def is_even(id: int) -> bool:
    return id % 2 == 0


def is_long(size: int) -> bool:
    return size > 3


def length(v: str) -> int:
    SEEN.append(v)
    return len(v)


def shown(v: object) -> str:
    return repr(v)


def number(v: str) -> int:
    return int(v)


def unannotated(v):
    return v


def of_a_set(v: str) -> set[str]:
    return {v}


def of_anything(*values: str) -> str:
    return "".join(values)


def _returning(annotation):
    def function(id):
        return RESULTS[id]

    function.__annotations__["return"] = annotation
    return function


next_bool, next_int, next_float, next_str = map(_returning, (bool, int, float, str))
next_bytes, next_decimal, next_dict = map(_returning, (bytes, Decimal, dict[str, object]))
next_date, next_time, next_datetime, next_uuid = map(_returning, (date, time, datetime, uuid.UUID))
next_list = _returning(list[str | None] | None)
MOMENT = datetime(2024, 2, 29, 11, 14, 15, 120000, UTC)
