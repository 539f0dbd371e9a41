"""The layout of a record: a Part is its key, its value or a field, and a Cell stands for a column in one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from walferry.records._kernel import Field
from walferry.records.formats.schemas import Schema
from walferry.records.plans.columns import Published
from walferry.records.table import PgType, Table
from walferry.records.transforms.functions import UserFunction
from walferry.records.types.mapping import TypeMapping
from walferry.settings.steps import Step

Path = tuple[str, ...]
Conversion = Callable[[Any], object]
"""Takes and gives a value as JSON shows it, never null."""


class Unfit(Exception):
    """A step cannot act on this table. The message says why, and `fix` what to do."""

    def __init__(self, why: str, fix: str = "") -> None:
        super().__init__(why)
        self.fix = fix


@dataclass(slots=True)  # never changed, but a frozen one takes three times as long to make
class Cell:
    """Marks where a column's value goes in a layout, and records the casts and masks that apply to it."""

    column: Published
    row: Field  # BEFORE or AFTER
    mapping: TypeMapping
    mask: object = None  # what stands in place of every value
    conversions: tuple[Conversion, ...] = ()  # what leads from the column's value to the field's
    is_faithful: bool = True  # in a key, different values stay different, or are refused

    @classmethod
    def of(cls, column: Published, row: Field = Field.AFTER) -> "Cell":
        return cls(column, row, column.mapping, column.mask, is_faithful=column.mask is None)

    def converted(self, value: object) -> object:
        for conversion in self.conversions:
            value = None if value is None else conversion(value)
        return value


class Part(NamedTuple):
    """A key, a value or one field of a record, with its schema."""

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
            for name, schema in self.schema.fields.items():
                yield from Part(schema, self.value[name]).leaves((*path, name))
        else:
            yield path, self

    def cells(self, path: Path = ()) -> list[tuple[Path, Schema, Cell]]:
        """Each cell in it, with its place and its field's schema."""
        if isinstance(self.value, Cell):
            return [(path, self.schema, self.value)]
        found = []
        if isinstance(self.value, dict):
            for name, schema in self.schema.fields.items():
                value = self.value[name]
                if isinstance(value, Cell):
                    found.append(((*path, name), schema, value))
                elif isinstance(value, dict):
                    found += Part(schema, value).cells((*path, name))
        return found

    def outline(self) -> object:
        """The structure without its schema, to check that two layouts have the same columns and constants."""
        return self.with_cells(lambda _schema, cell: (cell.column.position,))

    def with_cells(self, change: Callable[[Schema, Cell], object]) -> object:
        """The value, with what `change` gives in place of each cell."""
        if isinstance(self.value, Cell):
            return change(self.schema, self.value)
        if not isinstance(self.value, dict) or self.schema.type != "struct":
            return self.value
        changed = dict(self.value)
        for name, schema in self.schema.fields.items():
            if isinstance(changed[name], Cell):
                changed[name] = change(schema, changed[name])
            elif isinstance(changed[name], dict):
                changed[name] = Part(schema, changed[name]).with_cells(change)
        return changed


class FunctionCall(NamedTuple):
    """A `compute` or a `where` step, with the fields that it takes as the earlier steps left them."""

    function: UserFunction
    arguments: dict[str, Part] | None
    """None for changes that lack one of those fields. The function is not called for them."""
    column: Published | None
    """What `compute` gives. Its position is after those of the table's columns."""


@dataclass
class RecordLayout:
    """One kind of record of one table, as the steps so far have left it."""

    topic: str
    key: Part | None
    value: Part
    image: str = ""
    """The schema name of `before` and `after`. It is empty once the value is no longer an envelope."""
    topic_cell: Cell | None = None
    """The column that chooses each record's topic, if one does."""
    late_steps: list[Step] = field(default_factory=list)
    """The `route` steps after `topic from`, which must run on each row's own topic."""
    calls: list[FunctionCall] = field(default_factory=list)
    is_routed: bool = False
    is_skipped: bool = False
    key_steps: list[str] = field(default_factory=list)
    value_steps: list[str] = field(default_factory=list)
    matched: set[tuple[str, str]] = field(default_factory=set)
    """`(step, "")` for each step that applied, and `(step, field)` for each named field that it found."""

    def cells(self) -> list[Cell]:
        """Every use that the record makes of a column: in its key, in its value, and for its topic."""
        parts = [self.key, self.value] if self.key else [self.value]
        cells = [cell for part in parts for _, _, cell in part.cells()]
        return [*cells, self.topic_cell] if self.topic_cell else cells

    def arguments(self) -> list[Cell]:
        """Every use that a function makes of a column."""
        parts = (part for call in self.calls for part in (call.arguments or {}).values())
        return [cell for part in parts for _, _, cell in part.cells()]

    def cell_types(self, table: Table) -> list[PgType]:
        """By position: those of the table's columns, and then those of the computed cells."""
        computed = (call.function.result.pg_type for call in self.calls if call.column)
        return [*(column.type for column in table.columns), *computed]

    def images(self) -> dict[str, Part]:
        """The rows in an envelope, by their fields' names. Any other value has none."""
        fields = self.value.fields if self.image else {}
        return {name: part for name, part in fields.items() if part.schema.name == self.image}

    def row(self) -> Part:
        """What holds the row's fields: in an envelope, the new row if there is one."""
        images = list(self.images().values()) or [self.value]
        return next((image for image in reversed(images) if image.value is not None), images[0])


def unmasked_columns(cells: Iterable[Cell], table: Table) -> list[str]:
    """The table's columns whose values these cells need, in their order."""
    positions = {cell.column.position for cell in cells if cell.mask is None}
    return [column.name for position, column in enumerate(table.columns) if position in positions]
