"""One copy of what thousands of tables have in common, such as a column's name or its whole description."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import Field, replace
from functools import lru_cache
from typing import Any, ClassVar, Protocol, TypeVar, cast


class _HasStamp(Hashable, Protocol):
    """A frozen dataclass that has a `stamp`."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def stamp(self) -> str: ...


Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value", bound=Hashable)
Column = TypeVar("Column", bound=_HasStamp)

_REMEMBERED = 4096  # the limit lets go of what belonged to tables that are gone
_REMEMBERED_MAPPINGS = 512


def shared(value: Value) -> Value:
    """An equal value that was given earlier, if there is one. It is only for values that never change."""
    return cast("Value", _earliest(value))


def shared_mapping(mapping: Mapping[Key, Value]) -> Mapping[Key, Value]:
    """As `shared`. The order of the keys counts too."""
    return _mapping_of(tuple(mapping.items()))


class StampedColumns(Mapping[Key, Column]):
    """A table's columns, which differ from those of a similar table only in their stamps.

    The stamps are padded and kept in one string, and the rest is shared. A column is put together on request.
    """

    __slots__ = ("_stamps", "_unstamped")

    def __init__(self, columns: Mapping[Key, Column]) -> None:
        width = max((len(column.stamp) for column in columns.values()), default=0)
        self._stamps = "".join(column.stamp.ljust(width) for column in columns.values())
        self._unstamped = shared_mapping(
            {key: shared((place, replace(columns[key], stamp=""))) for place, key in enumerate(columns)}
        )

    def __getitem__(self, key: Key) -> Column:
        place, column = self._unstamped[key]
        width = len(self._stamps) // len(self)
        return replace(column, stamp=self._stamps[place * width : (place + 1) * width].rstrip())

    def __iter__(self) -> Iterator[Key]:
        return iter(self._unstamped)

    def __len__(self) -> int:
        return len(self._unstamped)

    def __repr__(self) -> str:
        return repr(dict(self))


@lru_cache(_REMEMBERED, typed=True)
def _earliest(value: Hashable) -> Hashable:
    return value


@lru_cache(_REMEMBERED_MAPPINGS)
def _mapping_of(items: tuple[tuple[Any, Any], ...]) -> Mapping[Any, Any]:
    return dict(items)
