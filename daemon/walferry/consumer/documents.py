"""Reads the columns' fields out of a record's key or value, in JSON, Avro or Protobuf."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Generic, NamedTuple, Protocol, TypeVar
from uuid import UUID

import msgspec
from msgspec.structs import astuple

from walferry.errors import SetupError
from walferry.records.formats.framing import Format
from walferry.records.reading.converters import json_kind
from walferry.records.schema_records import ColumnRecord, TableRecord

Fields = dict[str, Any]
Row = tuple[Any, ...]
"""The columns' fields, in their order. One that the record lacks is None."""

T = TypeVar("T")

_ESCAPED_IN_JSON = re.compile(r'[\x00-\x1f"\\]')
_PARSED_BY_MSGSPEC = {
    "numeric": Decimal,
    "uuid": UUID,
    "date": date,
    "timestamp": datetime,
    "timestamptz": datetime,
}
_NULL = msgspec.Raw(b"null")


class RegistryAccess(NamedTuple):
    """The formats whose schemas are in a registry, and how to fetch the schema that a record names."""

    formats: Mapping[str, Format]
    fetch_schema: Callable[[bytes], None]


class DocumentReader(Protocol):
    """Reads keys or values of one format. Each method raises ValueError for bytes in another format."""

    is_json: bool

    def field_name(self, name: str) -> str: ...

    def fields(self, data: bytes) -> Fields:
        """Every field of the record, including those that are not among the columns."""

    def row(self, data: bytes) -> Row:
        """The columns' fields in a key, or in a flat row."""

    def images(self, data: bytes) -> tuple[Row | None, Row | None]:
        """An envelope's `before` and `after`."""


def document_reader(
    format_name: str, columns: Sequence[ColumnRecord], registry: RegistryAccess | None
) -> DocumentReader:
    if format_name in ("json", "json-with-schema"):
        return _JsonReader(columns, with_schema=format_name != "json")
    if registry is None:
        raise SetupError(
            f"the records are in the format {format_name}, whose schemas are in a registry",
            fix="give the consumer the pipeline's WALFERRY_SCHEMA_REGISTRY_URL",
        )
    return _RegistryReader(columns, registry.formats[format_name], registry.fetch_schema)


class _Envelope(msgspec.Struct, Generic[T], gc=False):
    """The two rows of a Debezium envelope."""

    before: T | None
    after: T | None


class _WithSchema(msgspec.Struct, Generic[T], gc=False):
    """JSON that carries its Connect schema beside the payload."""

    payload: T


class _JsonReader:
    """Parses only the columns' fields, and skips the rest, which is most of an envelope's bytes."""

    is_json = True

    def __init__(self, columns: Sequence[ColumnRecord], *, with_schema: bool) -> None:
        self._with_schema = with_schema
        self._kinds = {column.name: json_kind(column.type) for column in columns}
        self._as_row: Callable[[Any], Row]
        kind: Any
        if any(map(_ESCAPED_IN_JSON.search, self._kinds)):  # a struct's fields cannot have such names
            kind, self._as_row = dict[str, msgspec.Raw], self._decode_each
        else:
            kind, self._as_row = _row_struct(self._kinds), astuple
        self._fields, self._row = self._decoder(Fields), self._decoder(kind)
        self._envelope = self._decoder(_Envelope[kind])

    def field_name(self, name: str) -> str:
        return name

    def fields(self, data: bytes) -> Fields:
        fields: Fields = self._fields(data)
        return fields

    def row(self, data: bytes) -> Row:
        return self._as_row(self._row(data))

    def images(self, data: bytes) -> tuple[Row | None, Row | None]:
        envelope = self._envelope(data)
        before, after = envelope.before, envelope.after
        old_row = None if before is None else self._as_row(before)
        new_row = None if after is None else self._as_row(after)
        return old_row, new_row

    def _decode_each(self, fields: Mapping[str, msgspec.Raw]) -> Row:
        return tuple(
            msgspec.json.decode(fields.get(name, _NULL), type=kind) for name, kind in self._kinds.items()
        )

    def _decoder(self, kind: Any) -> Callable[[bytes], Any]:
        if not self._with_schema:
            return msgspec.json.Decoder(kind).decode
        decode = msgspec.json.Decoder(_WithSchema[kind]).decode
        return lambda data: decode(data).payload


def _row_struct(kinds: Mapping[str, Any]) -> Any:
    names = {f"column_{index}": name for index, name in enumerate(kinds)}
    fields = [(field, kinds[name], None) for field, name in names.items()]
    return msgspec.defstruct("Row", fields, rename=names, gc=False)


class _NewRow(msgspec.Struct, Generic[T], gc=False):
    """An envelope whose old row is of no interest."""

    after: T


class TypedReader(NamedTuple):
    """Reads an envelope's new row with some fields as their values already, which is much faster."""

    decode: Callable[[bytes], Any]
    """Gives a struct whose `after` is a struct. It raises ValueError for a value such as `infinity`."""
    typed_columns: set[str]


def typed_reader(table: TableRecord, *, text: bool) -> TypedReader | None:
    """None unless the records are envelopes in plain JSON. With `text`, no field is made a value."""
    kinds = {column.name: json_kind(column.type) for column in table.columns}
    if table.value_format != "json" or table.flat or any(map(_ESCAPED_IN_JSON.search, kinds)):
        return None
    typed = {
        each.name: _PARSED_BY_MSGSPEC[each.type.name] | None
        for each in table.columns
        if not text
        and each.type.known
        and each.type.encoding == "string"
        and each.type.name in _PARSED_BY_MSGSPEC
    }
    row = _row_struct(kinds | typed)
    return TypedReader(msgspec.json.Decoder(_NewRow[row]).decode, set(typed))  # type: ignore[valid-type]


class _RegistryReader:
    """Reads Avro or Protobuf, by the schema that each record names."""

    is_json = False

    def __init__(
        self, columns: Sequence[ColumnRecord], target: Format, fetch_schema: Callable[[bytes], None]
    ) -> None:
        self._format, self._fetch_schema = target, fetch_schema
        self._names = [target.field_name(column.name) for column in columns]

    def field_name(self, name: str) -> str:
        return self._format.field_name(name)

    def fields(self, data: bytes) -> Fields:
        self._fetch_schema(data)
        fields: Fields = self._format.read(data)
        return fields

    def row(self, data: bytes) -> Row:
        return tuple(map(self.fields(data).get, self._names))

    def images(self, data: bytes) -> tuple[Row | None, Row | None]:
        self._fetch_schema(data)
        envelope = self._format.read_envelope(data)
        before, after = (
            None if image is None else tuple(map(image.get, self._names))
            for image in (envelope["before"], envelope["after"])
        )
        return before, after
