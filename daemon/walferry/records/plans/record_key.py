"""A record's key: building its template, and reading it back.

Two rows must never share a key's bytes. So the template of a key refuses a value that its form would alter.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from walferry.errors import SetupError
from walferry.records._kernel import Converter, Dialect, Field, Kind, Template
from walferry.records.formats.framing import Fillable, Format
from walferry.records.formats.plain_keys import IntegerKeys, StringKeys
from walferry.records.formats.schemas import Schema
from walferry.records.formats.serializing import TemplateField
from walferry.records.plans.plan import Context
from walferry.records.table import Table
from walferry.records.transforms import binding, casts
from walferry.records.transforms.layout import Cell, Part, Path
from walferry.records.types.mapping import Loss

_Fields = Schema | dict[str, "_Fields"]
"""A struct's fields by their names in a record, or the schema of a single value."""


class RecordKey:
    """A key in a format that has fields."""

    def __init__(self, part: Part, table: Table, context: Context, *, names_a_row: bool) -> None:
        """The key of an event names no row, and so need not be exact."""
        self._part, self._table, self._settings = part, table, context.settings
        self._format, self._names_a_row = context.key_format, names_a_row
        self._schema = binding.final_schema(part.schema, self._format, table)
        self.cells = [cell for _, _, cell in part.cells()]
        self.constants = {
            path: leaf.value for path, leaf in part.leaves() if isinstance(leaf.value, str | int | float)
        }
        """The constant fields, by path. They tell apart the tables that share a topic."""

    @property
    def schema(self) -> str:
        return self._format.describe(self._schema)

    def template(self, topic: str) -> Template:
        return self._format.template(*self._bound(), f"{topic}-key", f"table {self._table}")

    def late_template(self, topic: str) -> Fillable:
        return self._format.late_template(*self._bound(), f"{topic}-key", f"table {self._table}")

    def _bound(self) -> tuple[Schema, object]:
        part = Part(self._part.schema, self._part.with_cells(lambda _schema, cell: self._exact(cell)))
        return binding.bound(part, self._format, self._table, self._settings)

    def _exact(self, cell: Cell) -> Cell:
        if not self._names_a_row:
            return cell
        exact = cell.mapping.exact(f"{self._table}.{cell.column.name}")
        return cell if exact is cell.mapping else replace(cell, mapping=exact)

    def values(self, key: bytes) -> list[object]:
        """The value of each cell in a key. Raises ValueError for a key of another form."""
        found = self._format.read(key)
        if not _fits(found, self._fields):
            raise ValueError("the key has other fields")
        return [binding.look_up(found, path) for path in self._cell_paths]

    def has_our_constants(self, key: bytes) -> bool:
        try:
            found = self._format.read(key)
            return all(binding.look_up(found, path) == each for path, each in self._constant_paths.items())
        except ValueError:
            return False

    @cached_property
    def _fields(self) -> _Fields:
        return _fields_of(self._part, self._format)

    @cached_property
    def _cell_paths(self) -> list[Path]:
        return [binding.field_path(path, self._format) for path, _, _ in self._part.cells()]

    @cached_property
    def _constant_paths(self) -> dict[Path, object]:
        return {binding.field_path(path, self._format): each for path, each in self.constants.items()}


def _fields_of(part: Part, target: Format) -> _Fields:
    if not isinstance(part.value, dict):
        return part.schema
    return {target.field_name(name): _fields_of(each, target) for name, each in part.fields.items()}


def _fits(found: object, fields: _Fields) -> bool:
    if isinstance(fields, Schema):
        return fields.type in ("struct", "map") or not isinstance(found, dict)
    if not isinstance(found, dict) or found.keys() != fields.keys():
        return False
    return all(_fits(found[name], each) for name, each in fields.items())


class PlainKey(RecordKey):
    """A key as Connect's StringConverter, IntegerConverter or LongConverter writes it."""

    def __init__(self, part: Part, table: Table, context: Context, *, names_a_row: bool) -> None:
        super().__init__(part, table, context, names_a_row=names_a_row)
        self._size = self._format.size if isinstance(self._format, IntegerKeys) else 0
        if self._size and casts.BITS.get(part.schema.type, 65) > 8 * self._size:
            raise SetupError(
                f"the key of {table} is no integer that fits WALFERRY_KEY_FORMAT={self._settings.key_format}",
                fix="make it one column, as with WALFERRY_TRANSFORMS='key extract id', "
                "and choose `long` for a bigint, or `string` for any other type",
                reason="table",
            )
        self._pieces: list[str | Cell] = list(self.cells) if self._size else self._printed(part)

    def _printed(self, part: Part) -> list[str | Cell]:
        """Java prints a struct as Struct{id=1,name=x}, without its nulls."""
        if isinstance(part.value, dict):
            pieces: list[str | Cell] = []
            for name, each in part.fields.items():
                if each.value is not None:
                    pieces += [f"{',' if pieces else ''}{name}=", *self._printed(each)]
            return ["Struct{", *pieces, "}"]
        schema = part.schema
        is_binary = schema.type == "bytes" and schema.name != casts.DECIMAL
        if is_binary or schema.type in ("struct", "array", "map") or schema.name in casts.MILLISECONDS_IN:
            raise SetupError(
                f"the key of {self._table} has a field that WALFERRY_KEY_FORMAT=string cannot print",
                fix="cast it to string in WALFERRY_TRANSFORMS, or set WALFERRY_KEY_FORMAT=json",
                reason="table",
            )
        value = casts.cast(part, "string").value
        return [str(value.mask) if isinstance(value, Cell) and value.mask is not None else value]

    def template(self, topic: str) -> Template:
        cells: list[Cell] = []
        texts = [""]  # what precedes each cell, and what follows the last
        for piece in self._pieces:
            if isinstance(piece, str):
                texts[-1] += piece
            else:
                cells.append(piece)
                texts.append("")
        slots = []
        for index, cell in enumerate(cells):
            separator = texts[index + 1] if index + 1 < len(cells) else ""
            converter = self._converter(self._exact(_ending_at(cell, separator, self._table)))
            slots.append((texts[index].encode(), Field.AFTER, b"", cell.column.position, converter))
        return Template(Dialect.PLAIN, slots, texts[-1].encode())

    def late_template(self, topic: str) -> Fillable:
        return self.template(topic)

    def _converter(self, cell: Cell) -> Converter:
        mapping, size, label = cell.mapping, self._size, f"{self._table}.{cell.column.name}"
        as_text = text_writer(cell, self._table)

        def encode(value: object) -> bytes:
            return int(str(value)).to_bytes(size, signed=True) if size else str(value).encode()

        def as_integer(text: bytes) -> bytes:
            return int(as_text(text)).to_bytes(size, signed=True)

        prepare = as_integer if size else as_text
        is_filled = self._settings.compat == "debezium" and not cell.column.mapping.schema.optional
        return Converter(
            label,
            Kind.VERBATIM,
            dialect=Dialect.JSON,
            scale=0,
            prepare=None if prepare is bytes else prepare,
            specials=None,
            element=None,
            delimiter=0,
            nests=False,
            holds_nulls=True,
            element_tag=b"",
            present=b"",
            null=b"",
            unsent=encode(mapping.stand_in) if is_filled else b"",
            unavailable=encode(mapping.unavailable(self._settings.placeholder)),
        )

    @cached_property
    def _form(self) -> re.Pattern[str]:
        pieces = (re.escape(each) if isinstance(each, str) else "(.*?)" for each in self._pieces)
        return re.compile("".join(pieces), re.DOTALL)

    def values(self, key: bytes) -> list[object]:
        match = self._form.fullmatch(str(self._format.read(key)))
        if match is None or len(match.groups()) != len(self.cells):
            raise ValueError("the key has another form")
        return list(match.groups())

    def has_our_constants(self, key: bytes) -> bool:
        return self._form.fullmatch(key.decode(errors="replace")) is not None


def text_writer(cell: Cell, table: Table) -> Callable[[bytes], bytes]:
    """A function from PostgreSQL's text of a string or an integer to its published text, without quotes."""
    mapping = cell.mapping.unembedded()
    if mapping.kind in (Kind.TEXT, Kind.INTEGER) and not mapping.specials:
        return mapping.prepare or bytes
    as_json = mapping.converter(f"{table}.{cell.column.name}", Format(), "-")
    return lambda text: str(json.loads(as_json.convert(text))).encode()


def _ending_at(cell: Cell, separator: str, table: Table) -> Cell:
    """Java escapes nothing when it prints a struct, so a text could pass for the start of the next field."""
    mapping = cell.mapping.unembedded()
    if separator and cell.column.mapping.schema.type == "string":
        as_text, ending = text_writer(cell, table), separator.encode()

        def is_ambiguous(text: bytes) -> bool:
            printed = as_text(text)
            return (printed + ending).find(ending) < len(printed)

        loss = Loss(is_ambiguous, f"text with {separator!r} in it", "set WALFERRY_KEY_FORMAT=json")
        mapping = mapping.losing(loss)
    return replace(cell, mapping=mapping)


def record_key(part: Part, table: Table, context: Context, *, names_a_row: bool = True) -> RecordKey:
    """Raises SetupError for a key that the steps have spoilt, or that KEY_FORMAT cannot write."""
    changing = any(isinstance(leaf.value, TemplateField) for _, leaf in part.leaves())
    if changing or all(cell.mask is not None for _, _, cell in part.cells()):
        what = "has a position or a time in it" if changing else "has no column left"
        raise SetupError(
            f"after WALFERRY_TRANSFORMS, the key of {table} {what}",
            why="A row's records must share a key, and that key must come from the row.",
            fix=f"make the key from columns, or end the step with: not in {table}",
            reason="table",
        )
    if isinstance(context.key_format, StringKeys | IntegerKeys):
        return PlainKey(part, table, context, names_a_row=names_a_row)
    return RecordKey(part, table, context, names_a_row=names_a_row)
