"""The kinds of value that settings share: choices, durations, sizes, lists, pairs and patterns."""

import fnmatch
import json
import re
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BeforeValidator, ByteSize, Field, GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

T = TypeVar("T")

_UNIT_SECONDS = {
    **dict.fromkeys(("ms", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
}
_AMOUNT_OF_TIME = re.compile(rf"(\d+(?:\.\d+)?) *({'|'.join(_UNIT_SECONDS)})(?![a-z]) *")


class Pattern:
    """A glob, or `re:` and a regular expression. It matches a whole name, in any letter case."""

    def __init__(self, text: str) -> None:
        self.text = text
        expression = text.removeprefix("re:") if text.startswith("re:") else fnmatch.translate(text)
        try:
            self.regex = re.compile(expression, re.IGNORECASE)
        except re.error as error:
            raise ValueError(f"{text!r} is no regular expression: {error}") from None

    def matches(self, name: str) -> bool:
        return self.regex.fullmatch(name) is not None

    @property
    def is_one_name(self) -> bool:
        """Whether it has no wildcard."""
        return re.search(r"\Are:|[*?[]", self.text) is None

    def __repr__(self) -> str:
        return self.text

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: Any, _handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(cls, core_schema.str_schema())


def matches_any(patterns: Iterable[Pattern], name: str) -> bool:
    return any(pattern.matches(name) for pattern in patterns)


def _in_public_schema(value: object) -> object:
    is_bare = isinstance(value, str) and "." not in value and Pattern(value).is_one_name
    return f"public.{value}" if is_bare else value


class _AnySpelling:
    """Accepts a Literal's words in any letter case, and with any of `-`, `_` and space between parts."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        words = {_letters(word): word for word in get_args(source)}
        return core_schema.no_info_before_validator_function(
            lambda value: words.get(_letters(str(value)), value), handler(source)
        )


def _letters(word: str) -> str:
    return re.sub(r"[-_\s]", "", word.lower())


def _seconds(value: object) -> object:
    """Adds up amounts with units, as in `1h30m`. Anything else is left to be read as a number."""
    text = str(value).lower()
    amounts = _AMOUNT_OF_TIME.findall(text)
    if not amounts or _AMOUNT_OF_TIME.sub("", text):
        return value
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in amounts)


def _quantity(value: object) -> object:
    """Kubernetes writes `10Gi` for `10GiB`."""
    return f"{value}B" if str(value).endswith("i") else value


def items(value: object) -> Any:
    if not isinstance(value, str):
        return value
    if re.match(r'\s*\[\s*["\]]', value):  # a glob may start with a bracket too
        return json.loads(value)
    return [item.strip() for item in re.split(r"[,\r\n]", value) if item.strip()]


def _pairs(value: object) -> list[Any]:
    pairs = []
    for item in items(value):
        if isinstance(item, str):
            left, equals, right = item.partition("=")
            if not equals:
                raise ValueError(f"{item!r} is not of the form left=right")
            item = (left.strip(), right.strip())
        pairs.append(item)
    return pairs


Choice = Annotated[T, _AnySpelling()]
"""One of a Literal's words."""

Duration = Annotated[float, BeforeValidator(_seconds)]
"""A number of seconds, or an amount with a unit, such as `500ms` or `2h`."""

Seconds = Annotated[float, Field(gt=0, le=86_400), BeforeValidator(_seconds)]
"""A duration that is more than nothing, and at most a day."""

Size = Annotated[ByteSize, BeforeValidator(_quantity)]
"""A number of bytes, or an amount with a unit, such as `500MB` or `10Gi`."""

TablePattern = Annotated[Pattern, BeforeValidator(_in_public_schema)]
"""A pattern for tables. A plain name without a schema means a table in `public`."""

Items = Annotated[tuple[T, ...], BeforeValidator(items)]
"""A list with commas or line breaks between its items, or a JSON array."""

Pairs = Annotated[tuple[tuple[T, str], ...], BeforeValidator(_pairs)]
"""A list of `left=right`."""
