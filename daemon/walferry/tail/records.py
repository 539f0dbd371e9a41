"""Decoding a record of any format into JSON, and choosing records by their table and their key."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import msgspec

from walferry.errors import SetupError
from walferry.kafka.reading import Message
from walferry.kafka.registry import RegistryReader
from walferry.records.formats import formats
from walferry.records.formats.framing import JsonWithSchema
from walferry.records.formats.store import schema_id_of
from walferry.records.plans.topics import route
from walferry.records.table import Table
from walferry.settings import ConsumerSettings
from walferry.settings.records import RecordSettings
from walferry.tail.tables import Location

_JSON = msgspec.json.Encoder(decimal_format="number")
_EXACT_JSON = msgspec.json.Decoder(float_hook=Decimal)
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
# A topic keeps the records from before a change of format. Each of these refuses the bytes of the others.
_EARLIER_FORMATS = ("json", "json-with-schema", "avro", "protobuf", "string")


class TailSettings(RecordSettings, ConsumerSettings):
    """The settings that say where a pipeline's records are, and how they are written."""


class RecordDecoder:
    """Reads keys and values as a Kafka consumer's deserializers would."""

    def __init__(self, registry: RegistryReader | None, key_format: str, value_format: str) -> None:
        self._registry = registry
        self._formats = formats(registry.schemas if registry else None, exact_numbers=True)
        self._formats["json-with-schema"] = JsonWithSchema(exact_numbers=True)
        self._key_format, self._value_format = key_format, value_format

    def key(self, message: Message) -> bytes:
        return self._json(message.key(), self._key_format)

    def value(self, message: Message) -> bytes:
        return self._json(message.value(), self._value_format)

    def line(self, message: Message, row: Mapping[str, object] | None) -> str:
        """The whole record as one line of JSON, with its decoded `row` if there is one."""
        headers = dict(message.headers() or ())
        record: dict[str, object] = {
            "topic": message.topic(),
            "partition": message.partition(),
            "offset": message.offset(),
            "timestamp": _time(message.timestamp()[1]),
            "key": msgspec.Raw(self.key(message)),
            "value": msgspec.Raw(self.value(message)),
            "headers": {name: _header_text(content) for name, content in headers.items()},
        }
        if row is not None:
            record["row"] = _with_named_floats(row)
        return _JSON.encode(record).decode()

    def _json(self, data: bytes | None, expected_format: str) -> bytes:
        """Bytes that no format can read become base64, as bytes within a record do."""
        if data is None:
            return b"null"
        for name in (expected_format, *_EARLIER_FORMATS):
            if (candidate := self._formats.get(name)) is None:
                continue
            if name == "string" and schema_id_of(data) is not None:
                continue
            if self._registry and candidate.uses_registry:
                self._registry.fetch_schema(data)
            with suppress(ValueError, RecursionError):
                return _JSON.encode(_with_named_floats(candidate.read(data)))
        if self._registry is None and schema_id_of(data) is not None and expected_format != "raw":
            raise SetupError(
                "the topic holds a record that is not JSON, and seems to have its schema in a registry",
                fix="set WALFERRY_KEY_FORMAT and WALFERRY_SCHEMA_REGISTRY_URL as the pipeline has them",
            )
        return _JSON.encode(data)


def _with_named_floats(value: object) -> object:
    """JSON has no number for NaN and the infinities, and they must not be shown as null."""
    if isinstance(value, float) and not math.isfinite(value):
        return _NOT_FINITE[str(value)]
    if isinstance(value, dict):
        return {name: _with_named_floats(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_named_floats(each) for each in value]
    return value


def _time(milliseconds: int) -> datetime | int:
    """An outbox can give its event a time beyond Python's calendar, which stays a number."""
    with suppress(ValueError, OverflowError):
        return datetime.fromtimestamp(milliseconds / 1000, UTC)
    return milliseconds


def _header_text(content: str | bytes | None) -> str | None:
    return content.decode(errors="backslashreplace") if isinstance(content, bytes) else content


class RecordFilter:
    """Leaves out the records of other tables that share the topic, and those of other keys."""

    def __init__(self, decoder: RecordDecoder, settings: TailSettings, key: str | None) -> None:
        self._decoder, self._settings, self._key = decoder, settings, key
        self._other_tables: Collection[str] = ()
        self._other_tags: Collection[str | None] = ()
        self._key_fields: Mapping[str, str] | None = None
        if key is not None and key.lstrip().startswith("{"):
            with suppress(msgspec.DecodeError):  # it may be the text of a key that starts with a brace
                self._key_fields = _texts(_EXACT_JSON.decode(key))
        self.other_key = ""
        """A key that was passed over, to show what the topic's keys look like."""

    def move_to(self, location: Location) -> None:
        if location.table:
            self._other_tables = location.tables - {location.table}
            self._other_tags = set(map(self._tag, self._other_tables)) - {self._tag(location.table)}

    def admits(self, message: Message) -> bool:
        if self._key is None and not self._other_tables:
            return True
        shown = self._decoder.key(message)
        key = _EXACT_JSON.decode(shown)
        if self._other_tables and self._is_another_tables(key, message):
            return False
        if self._key is None or self._is_wanted_key(key):
            return True
        self.other_key = shown.decode()
        return False

    def _tag(self, table: str) -> str | None:
        schema, _, name = table.partition(".")
        return route(Table(0, schema, name, ()), self._settings).tag

    def _is_another_tables(self, key: object, message: Message) -> bool:
        if isinstance(key, dict) and self._settings.route_key_field in key:
            return key[self._settings.route_key_field] in self._other_tags
        match _EXACT_JSON.decode(self._decoder.value(message)):
            case {"source": {"schema": str(schema), "table": str(name)}}:
                return f"{schema}.{name}" in self._other_tables
        return False

    def _is_wanted_key(self, key: object) -> bool:
        if not isinstance(key, dict):
            return key is not None and self._key == _text(key)
        fields = _texts(key)
        if self._key_fields is not None and self._key_fields.items() <= fields.items():
            return True
        fields.pop(self._settings.route_key_field, None)
        named = [f"{name}={text}" for name, text in fields.items()]
        spellings = [comma.join(parts) for comma in (",", ", ") for parts in (fields.values(), named)]
        return self._key in spellings or self._key in named


def _texts(key: Mapping[str, Any]) -> dict[str, str]:
    return {name: _text(value) for name, value in key.items()}


def _text(value: object) -> str:
    return value if isinstance(value, str) else _JSON.encode(value).decode()
