"""A reshaped key: building its template, and reading it back."""

import json
import re
from collections.abc import Callable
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
from walferry.records.transforms.parts import Cell, Part


class Key:
    """A key in a format that has fields."""

    def __init__(self, part: Part, table: Table, context: Context) -> None:
        self._part, self._table, self._settings = part, table, context.settings
        self._format = context.key_format
        self.cells = [cell for _, _, cell in part.cells()]
        self.constants = {
            path: leaf.value for path, leaf in part.leaves() if isinstance(leaf.value, str | int | float)
        }
        """The constant fields, by path. They tell apart the tables that share a topic."""
        binding.final_schema(part.schema, self._format, table)

    @property
    def schema(self) -> str:
        return self._format.describe(binding.final_schema(self._part.schema, self._format, self._table))

    def template(self, topic: str) -> Template:
        return self._format.template(*self._bound(), f"{topic}-key", f"table {self._table}")

    def late_template(self, topic: str) -> Fillable:
        return self._format.late_template(*self._bound(), f"{topic}-key", f"table {self._table}")

    def _bound(self) -> tuple[Schema, object]:
        return binding.bound(self._part, self._format, self._table, self._settings)

    def values(self, key: bytes) -> list[object]:
        """The value of each cell in a key. Raises ValueError for a key of another form."""
        found = self._format.read(key)
        if not self._fits(self._part, found):
            raise ValueError("the key has other fields")
        return [binding.look_up(found, path, self._format) for path, _, _ in self._part.cells()]

    def _fits(self, part: Part, found: object) -> bool:
        if not isinstance(part.value, dict):
            return part.schema.type in ("struct", "map") or not isinstance(found, dict)
        fields = {self._format.field_name(name): each for name, each in part.fields.items()}
        return (
            isinstance(found, dict)
            and found.keys() == fields.keys()
            and all(self._fits(each, found[name]) for name, each in fields.items())
        )

    def has_our_constants(self, key: bytes) -> bool:
        try:
            found = self._format.read(key)
            return all(
                binding.look_up(found, path, self._format) == each for path, each in self.constants.items()
            )
        except ValueError:
            return False


class PlainKey(Key):
    """A key as Connect's StringConverter, IntegerConverter or LongConverter writes it."""

    def __init__(self, part: Part, table: Table, context: Context) -> None:
        super().__init__(part, table, context)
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
        slots, constant = [], ""
        for piece in self._pieces:
            if isinstance(piece, str):
                constant += piece
            else:
                slots.append(
                    (constant.encode(), Field.AFTER, b"", piece.column.position, self._converter(piece))
                )
                constant = ""
        return Template(Dialect.PLAIN, slots, constant.encode())

    def late_template(self, topic: str) -> Fillable:
        return self.template(topic)

    def _converter(self, cell: Cell) -> Converter:
        mapping, size, label = cell.mapping, self._size, f"{self._table}.{cell.column.name}"
        as_text = text_writer(cell, self._table)

        def encode(value: object) -> bytes:
            return int(str(value)).to_bytes(size, signed=True) if size else str(value).encode()

        def as_integer(text: bytes) -> bytes:
            return int(as_text(text)).to_bytes(size, signed=True)

        is_filled = self._settings.compat == "debezium" and not cell.column.mapping.schema.optional
        return Converter(
            label,
            Kind.VERBATIM,
            dialect=Dialect.JSON,
            scale=0,
            prepare=as_integer if size else None if as_text is bytes else as_text,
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


def is_plain(target: Format) -> bool:
    return isinstance(target, StringKeys | IntegerKeys)


def key_of(part: Part, table: Table, context: Context) -> Key:
    changing = any(isinstance(leaf.value, TemplateField) for _, leaf in part.leaves())
    if changing or all(cell.mask is not None for _, _, cell in part.cells()):
        what = "has a position or a time in it" if changing else "has no column left"
        raise SetupError(
            f"after WALFERRY_TRANSFORMS, the key of {table} {what}",
            why="A row's records must share a key, and that key must come from the row.",
            fix=f"make the key from columns, or end the step with: not in {table}",
            reason="table",
        )
    return (PlainKey if is_plain(context.key_format) else Key)(part, table, context)
