"""The base class of Avro and Protobuf: Confluent's wire format, and looking up schemas by their ids."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, cast

from walferry.records._kernel import BinaryHasher, RowHasher, RowShape, Stamp, Template, WireType, binary_hash
from walferry.records.formats.framing import Fillable, Format
from walferry.records.formats.schemas import Schema, avro_name
from walferry.records.formats.serializing import serialize
from walferry.records.formats.store import (
    HEADER_SIZE,
    SchemaNeeded,
    SchemaStore,
    SchemaType,
    SubjectSchema,
    Unregistered,
    header,
    schema_id_of,
)

BodyReader = Callable[[bytes], Any]
"""Reads what follows the header. It raises ValueError for bytes that do not fit its schema."""


class RegistryFormat(Format, ABC):
    """A format whose records name their schema by its id in the registry."""

    has_schema = True
    uses_registry = True
    schema_type: ClassVar[SchemaType]

    def __init__(self, store: SchemaStore) -> None:
        self._store = store
        self._readers: dict[tuple[bytes, bool], BodyReader] = {}
        self._wire_types: dict[str, WireType] = {}

    def field_name(self, name: str) -> str:
        return avro_name(name)

    def template(self, schema: Schema, value: object, subject: str, owner: str) -> Template:
        wanted = self._subject_schema(schema, subject, owner)
        registered = self._store.get(wanted)
        if registered is None:
            raise SchemaNeeded(wanted)
        return self._template(schema, value, registered.text, header(registered.id))

    def late_template(self, schema: Schema, value: object, subject: str, owner: str) -> Fillable:
        # Its records are written before the registry is asked, so earlier versions cannot shape them.
        wanted = replace(self._subject_schema(schema, subject, owner), revise=None)
        return _LateTemplate(self._store, wanted, self._template(schema, value, wanted.text, b""))

    def read(self, data: bytes) -> Any:
        return self._read(data, envelope=False)

    def read_envelope(self, data: bytes) -> Any:
        return self._read(data, envelope=True)

    def _read(self, data: bytes, *, envelope: bool) -> Any:
        known_as = data[:HEADER_SIZE], envelope
        reader = self._readers.get(known_as)
        if reader is None:
            reader = self._readers[known_as] = self._reader(self._text_for(data), envelope=envelope)
        return reader(data[HEADER_SIZE:])

    def as_read(self, schema: Schema, value: object) -> object:
        text = self.describe(row := _row_of(schema))
        body = self._template(row, {"field": value}, text, b"").fill(Stamp(0), [])
        return self._reader(text, envelope=False)(body)["field"]

    def hash_of(self, schema: Schema, value: object) -> int:
        [field] = self._wire_type(self.describe(_row_of(schema))).parts
        return binary_hash(field, serialize(schema, value, self.dialect))

    def hasher(self, shape: RowShape) -> RowHasher:
        return BinaryHasher(shape, header_size=HEADER_SIZE, type_for=self._type_for)

    def _type_for(self, data: bytes) -> WireType | None:
        try:
            text = self._text_for(data)
            if text not in self._wire_types:
                self._wire_types[text] = self._wire_type(text)
        except ValueError:
            return None  # the comparison reports such records as being in another format
        return self._wire_types[text]

    def _text_for(self, data: bytes) -> str:
        schema_id = schema_id_of(data)
        if schema_id is None:
            raise ValueError("the record is not in Confluent's wire format")
        if schema_id not in self._store.texts:
            raise RuntimeError(f"schema {schema_id} must be fetched before a record is read with it")
        text = self._store.texts[schema_id]
        if text is None:
            raise ValueError(f"the registry has no schema {schema_id}")
        return text

    def key_schema(self, text: str, subject: str, owner: str) -> SubjectSchema:
        """What a subject must hold for keys whose schema `describe` gives as `text`."""
        return SubjectSchema(subject, self.schema_type, text, owner)

    def _subject_schema(self, schema: Schema, subject: str, owner: str) -> SubjectSchema:
        return SubjectSchema(subject, self.schema_type, self.describe(schema), owner)

    @abstractmethod
    def _template(self, schema: Schema, value: object, text: str, before: bytes) -> Template:
        """`text` is the schema as it is registered."""

    @abstractmethod
    def _reader(self, text: str, *, envelope: bool) -> BodyReader:
        """With `envelope`, it reads only `before` and `after`. Raises ValueError for a foreign schema."""

    @abstractmethod
    def _wire_type(self, text: str) -> WireType:
        """The schema as the kernel needs it to hash a row. Raises ValueError for a foreign schema."""


def _row_of(field: Schema) -> Schema:
    return Schema("struct", "Row", fields={"field": field})


class _LateTemplate:
    """The template of an event, whose schema may have no id yet."""

    def __init__(self, store: SchemaStore, schema: SubjectSchema, body: Template) -> None:
        self._store, self._schema, self._body = store, schema, body

    def fill(self, stamp: Stamp, texts: list[bytes | None]) -> bytes:
        body = self._body.fill(stamp, texts)
        if registered := self._store.get(self._schema):
            return header(registered.id) + body
        return cast("bytes", Unregistered(self._schema, body))  # the pipeline sends no such record
