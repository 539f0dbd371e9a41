"""The base class of all formats, and the two JSON formats.

A format builds the templates from which keys and values are written, and reads such bytes back.
"""

import json
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, Protocol

from walferry.records._kernel import Dialect, JsonHasher, RowHasher, RowShape, Stamp, Template, json_hash
from walferry.records.formats.schemas import Schema, connect_schema
from walferry.records.formats.serializing import serialize, template

_SCHEMA = b'{"schema":'
_PAYLOAD = b',"payload":'
_SOURCE = b',"source":{"version":'


class Fillable(Protocol):
    """A template that Python fills, for a record that is an event."""

    def fill(self, stamp: Stamp, texts: list[bytes | None]) -> bytes: ...


def compact_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


class Format:
    """Plain JSON, and the base class of the other formats. Reading another format raises ValueError."""

    dialect = Dialect.JSON
    has_schema = False
    uses_registry = False
    naming_rule = ""  # why two columns can get one field name

    def __init__(self, *, exact_numbers: bool = False) -> None:
        self._exact_numbers = exact_numbers
        self._decoder = json.JSONDecoder(parse_float=Decimal if exact_numbers else None)

    def field_name(self, name: str) -> str:
        """What the field of a column is called in a record."""
        return name

    def clashing(self, names: Sequence[str]) -> list[str]:
        """The columns, among these, whose fields would get the same name in this format."""
        fields = list(map(self._clash_name, names))
        if len(set(fields)) == len(fields):
            return []
        counts = Counter(fields)
        return [name for name, field in zip(names, fields, strict=True) if counts[field] > 1]

    def _clash_name(self, name: str) -> str:
        return self.field_name(name)

    def describe(self, schema: Schema) -> str:
        """The schema as records carry it or the registry holds it. Plain JSON has none."""
        return ""

    def template(self, schema: Schema, value: object, subject: str, owner: str) -> Template:
        """The template for a table's records. Raises SchemaNeeded if the schema must be registered first."""
        return template(schema, value, self.dialect)

    def late_template(self, schema: Schema, value: object, subject: str, owner: str) -> Fillable:
        """A template for events, whose topics are not known in advance.

        If the schema has no id yet, filling it gives an `Unregistered` instead of bytes.
        """
        return self.template(schema, value, subject, owner)

    def read(self, data: bytes) -> Any:
        if data.startswith(_SCHEMA + b'{"type":"struct","fields":[') and not self.has_schema:
            raise ValueError("the record is JSON with a schema, not plain JSON")
        return self._decode(self._payload(data))

    def read_envelope(self, data: bytes) -> Any:
        """Reads only `before` and `after`, since parsing the rest would double the time."""
        payload = self._payload(data)
        end = payload.rfind(_SOURCE)
        if end < 0 or not payload.startswith(b'{"before":'):
            raise ValueError("the record is no envelope in this format")
        return self._decode(payload[:end] + b"}")

    def as_read(self, schema: Schema, value: object) -> object:
        """What `read` gives for a field that was written with this value."""
        return self._decode(serialize(schema, value, self.dialect))

    def hash_of(self, schema: Schema, value: object) -> int:
        """What `hasher` makes of a field that was written with this value."""
        return json_hash(serialize(schema, value, self.dialect), exact_numbers=self._exact_numbers)

    def hasher(self, shape: RowShape) -> RowHasher:
        return JsonHasher(shape, has_schema=self.has_schema, exact_numbers=self._exact_numbers)

    def _decode(self, text: bytes) -> Any:
        try:
            return self._decoder.decode(text.decode())
        except RecursionError:
            raise ValueError("the record's embedded JSON is nested too deeply to compare") from None

    def _payload(self, data: bytes) -> bytes:
        return data


class JsonWithSchema(Format):
    """JSON as Connect's JsonConverter writes it, with the schema in every record."""

    has_schema = True

    def describe(self, schema: Schema) -> str:
        return compact_json(connect_schema(schema))

    def template(self, schema: Schema, value: object, subject: str, owner: str) -> Template:
        wrapper = _SCHEMA + self.describe(schema).encode() + _PAYLOAD
        return template(schema, value, self.dialect, wrapper, b"}")

    def _payload(self, data: bytes) -> bytes:
        start = data.find(_PAYLOAD)
        if start < 0 or not data.startswith(_SCHEMA):
            raise ValueError("the record is not JSON with a schema")
        return data[start + len(_PAYLOAD) : -1]
