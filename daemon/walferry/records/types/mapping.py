"""Type mappings, and the converters that they build for the kernel."""

import hashlib
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

from walferry.errors import UnpublishableError
from walferry.records._kernel import Converter, Dialect, Kind
from walferry.records.formats.framing import Format
from walferry.records.formats.schemas import Schema
from walferry.records.formats.serializing import avro_branch, protobuf_tag, serialize

REFUSED = object()
"""Stands in `specials` for a value that the mapping cannot hold."""

UUID_NAME = "io.debezium.data.Uuid"

_ZEROS: dict[str, object] = {"string": "", "bytes": b"", "boolean": False, "array": [], "map": {}}

_Result = TypeVar("_Result")


class Loss(NamedTuple):
    """Values that a mapping alters, so that two of them can be written alike."""

    alters: Callable[[bytes], bool]
    """It takes PostgreSQL's text of a value."""
    what: str
    fix: str


@dataclass(frozen=True, slots=True, eq=False)
class TypeMapping:
    """How one PostgreSQL type is published, independent of the format.

    `schema` describes the field, and `kind` selects the kernel's routine that writes it. `converter` combines
    the mapping with a format.
    """

    schema: Schema
    kind: Kind = Kind.TEXT
    scale: int = 0  # decimal places, or the microseconds in the unit that is counted
    prepare: Callable[[bytes], bytes] | None = None  # rewrites PostgreSQL's text for the kernel
    parse: Callable[[bytes], object] | None = None  # or gives the whole value, for Kind.VERBATIM
    specials: Mapping[bytes, object] = field(default_factory=dict)  # for NaN and the infinities
    element: "TypeMapping | None" = None
    delimiter: str = ","
    holds_nulls: bool = True  # if not, an array with a NULL in it is null as a whole
    zero: object = None  # Debezium's stand-in for a required value, if it is not the schema's zero
    marker: Callable[[str], object] | None = None  # the placeholder, if not the usual one of the schema
    losses: tuple[Loss, ...] = ()

    def losing(self, loss: Loss) -> "TypeMapping":
        return replace(self, losses=(*self.losses, loss))

    def exact(self, label: str) -> "TypeMapping":
        """This mapping for the key column `label`. It writes the same bytes, or refuses the value."""
        element = self.element.exact(label) if self.element else None
        specials = {
            text: REFUSED if value is None else value
            for text, value in self.specials.items()
            if not any(loss.alters(text) for loss in self.losses)
        }
        if self.holds_nulls and not self.losses and element is self.element and specials == self.specials:
            return self
        exact = replace(self, element=element, specials=specials, holds_nulls=True, losses=())
        if not self.losses:
            return exact
        if self.parse:
            return replace(exact, parse=partial(_unless_altered, label, self.losses, self.parse))
        return replace(exact, prepare=partial(_unless_altered, label, self.losses, self.prepare or bytes))

    def described(self, schema: Schema) -> "TypeMapping":
        return replace(self, schema=schema)

    def or_null(self) -> "TypeMapping":
        return self.described(self.schema.or_null())

    def unembedded(self) -> "TypeMapping":
        """This mapping, except that JSON which it would embed is written as a string."""
        return replace(self, kind=Kind.TEXT) if self.is_embedded else self

    @property
    def is_embedded(self) -> bool:
        return self.kind == Kind.VERBATIM and not (self.parse or self.prepare)

    @property
    def stand_in(self) -> object:
        """What is written where the schema requires a value and there is none."""
        given = (self.schema.default, self.zero)
        return next((value for value in given if value is not None), _zero(self.schema))

    def unavailable(self, placeholder: str) -> object:
        """The placeholder as a value of this mapping."""
        return self.marker(placeholder) if self.marker else _unavailable(self.schema, placeholder)

    def converter(
        self, label: str, target: Format, placeholder: str, *, fill_unsent: bool = False
    ) -> Converter:
        """The kernel's converter for this mapping in the format `target`. Errors name the column `label`."""
        if self._names_its_column:
            return self._converter(label, target, placeholder, fill_unsent)
        return _shared_converter(self, "", target, placeholder, fill_unsent)

    @property
    def _names_its_column(self) -> bool:
        """Whether it can raise an error with a column's name. If not, one converter serves all columns."""
        refuses = any(value is REFUSED for value in self.specials.values())
        return bool(refuses or self.prepare or self.parse or self.element or self.kind == Kind.MOMENT_COUNT)

    def _converter(self, label: str, target: Format, placeholder: str, fill_unsent: bool) -> Converter:
        schema = self.schema
        encode = partial(serialize, schema, dialect=target.dialect)
        stand_in = encode(None if schema.optional else self.stand_in)
        null = stand_in if target.has_schema else b"null"
        specials: dict[bytes, bytes | None] = {}
        for text, value in self.specials.items():
            if value is REFUSED:
                specials[text] = None
            else:
                specials[text] = null if value is None else encode(value)
        prepare = self.prepare
        if self.parse:
            prepare = partial(_parsed, self.parse, replace(schema, optional=False), target.dialect)
        return Converter(
            label,
            self.kind,
            dialect=target.dialect,
            scale=self.scale,
            prepare=prepare,
            specials=specials or None,
            element=self.element.converter(label, target, placeholder) if self.element else None,
            delimiter=ord(self.delimiter),
            nests=not target.has_schema,
            holds_nulls=self.holds_nulls,
            element_tag=protobuf_tag(1, self.element.schema) if self.element else b"",
            present=avro_branch(schema, null=False),
            null=null,
            unsent=stand_in if fill_unsent else null,
            unavailable=encode(self.unavailable(placeholder)),
        )


_shared_converter = lru_cache(1024)(TypeMapping._converter)


def _unless_altered(
    label: str, losses: tuple[Loss, ...], convert: Callable[[bytes], _Result], text: bytes
) -> _Result:
    for loss in losses:
        if loss.alters(text):
            raise UnpublishableError(
                f"key column {label} holds {loss.what}, which its record's key cannot show exactly",
                why="Two rows could get one key, and would then replace and delete each other's records.",
                fix=f"{loss.fix}, or choose another key with WALFERRY_KEY_COLUMNS",
                reason="unrepresentable",
            )
    return convert(text)


def _parsed(parse: Callable[[bytes], object], schema: Schema, dialect: Dialect, text: bytes) -> bytes:
    return serialize(schema, parse(text), dialect)


def _zero(schema: Schema) -> object:
    if schema.type == "struct":
        return {name: None if each.optional else _zero(each) for name, each in schema.fields.items()}
    return _ZEROS.get(schema.type, 0)


def _unavailable(schema: Schema, placeholder: str) -> object:
    """The placeholder as a value of this schema. Debezium chose these, for the types that it has one for."""
    data = placeholder.encode()
    match schema.type, [member.type for member in schema.members]:
        case "string", _ if schema.name == UUID_NAME:
            return str(uuid.UUID(bytes=hashlib.md5(data, usedforsecurity=False).digest(), version=3))
        case "string", _:
            return placeholder
        case "bytes", _:
            return data
        case "struct", _:
            return {name: _unavailable(each, placeholder) for name, each in schema.fields.items()}
        case "map", ["string", _]:
            return {placeholder: placeholder}
        case "map", _:
            return dict(enumerate(data))
        case "array", ["boolean"]:
            return [bool(byte >> shift & 1) for byte in data for shift in range(7, -1, -1)]
        case "array", ["int16" | "int32" | "int64" | "float" | "double"]:
            return list(data)
        case "array", _:
            return [_unavailable(schema.members[0], placeholder)]
    # Of the types that are published as plain numbers, only a numeric of thousands of digits is ever TOASTed.
    return float(int.from_bytes(data[:100])) if schema.type == "double" else 0
