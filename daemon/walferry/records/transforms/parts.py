"""The pieces of a draft: a Part is a key, a value or a field, and a Cell stands for a column in it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from walferry.records._kernel import Field
from walferry.records.formats.schemas import Schema
from walferry.records.plans.columns import Published
from walferry.records.types.mapping import TypeMapping

Path = tuple[str, ...]
Conversion = Callable[[Any], object]
"""Takes and gives a value as JSON shows it, never null."""


class Unfit(Exception):
    """A step cannot act on this table. The message says why, and `fix` what to do."""

    def __init__(self, why: str, fix: str = "") -> None:
        super().__init__(why)
        self.fix = fix


@dataclass(frozen=True, slots=True)
class Cell:
    """Marks where a column's value goes in a draft, and records the casts and masks that apply to it."""

    column: Published
    row: Field  # BEFORE or AFTER
    mapping: TypeMapping
    mask: object = None  # what stands in place of every value
    conversions: tuple[Conversion, ...] = ()  # what leads from the column's value to the field's
    is_faithful: bool = True  # different values stay different

    @classmethod
    def of(cls, column: Published, row: Field = Field.AFTER) -> "Cell":
        return cls(column, row, column.mapping, column.mask, is_faithful=column.mask is None)

    def converted(self, value: object) -> object:
        for conversion in self.conversions:
            value = None if value is None else conversion(value)
        return value


class Part(NamedTuple):
    """A key, a value or one field of a draft, with its schema."""

    schema: Schema
    value: Any  # a dict of these, a Cell, a TemplateField, a constant, or None

    @classmethod
    def struct(cls, fields: Mapping[str, "Part"], like: "Part | None" = None) -> "Part":
        """A struct of these fields. It takes its name and version from `like`, and is null if `like` is."""
        schema = like.schema if like else Schema("struct")
        values = {name: part.value for name, part in fields.items()}
        return cls(
            replace(schema, fields={name: part.schema for name, part in fields.items()}),
            None if like and like.value is None else values,
        )

    @property
    def fields(self) -> dict[str, "Part"]:
        if self.schema.type != "struct" or isinstance(self.value, Cell):
            raise Unfit("it has no fields by then", "put this step before the one that extracts a field")
        return {
            name: Part(schema, None if self.value is None else self.value[name])
            for name, schema in self.schema.fields.items()
        }

    def leaves(self, path: Path = ()) -> Iterator[tuple[Path, "Part"]]:
        if isinstance(self.value, dict) and self.schema.type == "struct":
            for name, part in self.fields.items():
                yield from part.leaves((*path, name))
        else:
            yield path, self

    def cells(self) -> list[tuple[Path, Schema, Cell]]:
        return [(path, *leaf) for path, leaf in self.leaves() if isinstance(leaf.value, Cell)]

    def outline(self) -> object:
        """The structure without its schema, to check that two drafts have the same columns and constants."""
        return self.with_leaves(
            lambda leaf: leaf.value.column if isinstance(leaf.value, Cell) else leaf.value
        )

    def with_leaves(self, change: Callable[["Part"], object]) -> object:
        if isinstance(self.value, dict) and self.schema.type == "struct":
            return {name: part.with_leaves(change) for name, part in self.fields.items()}
        return change(self)
