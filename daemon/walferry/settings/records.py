"""The settings that shape records."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, SecretStr

from walferry.settings.base import PipelineSettings, SettingsGroup
from walferry.settings.kafka import RegistrySettings
from walferry.settings.steps import Steps
from walferry.settings.values import Choice, Duration, Items, Pairs, Pattern

Format = Literal["json", "json-with-schema", "avro", "protobuf"]
KeyFormat = Literal[Format, "string", "integer", "long"]
OutboxFormat = Literal["raw", "json", "json-with-schema", "avro", "protobuf"]
REGISTRY_FORMATS = ("avro", "protobuf")
_PLAIN_KEYS = ("string", "integer", "long")

METADATA_FIELDS = (
    *("op", "ts_ms", "ts_us", "ts_ns"),
    *("source.version", "source.connector", "source.name", "source.ts_ms", "source.snapshot"),
    *("source.db", "source.sequence", "source.ts_us", "source.ts_ns", "source.schema", "source.table"),
    *("source.txId", "source.lsn", "source.xmin", "source.origin", "source.origin_lsn"),
    *("transaction.id", "transaction.total_order", "transaction.data_collection_order"),
)


def _default(usual: object, *, debezium: object, avro: object = None) -> Callable[[dict[str, Any]], Any]:
    """A default that follows COMPAT, and otherwise FORMAT."""

    def choose(earlier: dict[str, Any]) -> object:
        if earlier["compat"] == "debezium":
            return debezium
        return avro if avro and earlier["format"] == "avro" else usual

    return choose


def _like_tables(setting: str) -> Callable[[dict[str, Any]], Any]:
    """Debezium writes an outbox's events with the converters that it uses for tables."""

    def choose(earlier: dict[str, Any]) -> object:
        follows = earlier["compat"] == "debezium" and earlier[setting] not in _PLAIN_KEYS
        return earlier[setting] if follows else "raw"

    return choose


def metadata_field(item: str) -> str:
    """The envelope field that an item of FLAT_FIELDS or FLAT_HEADERS stands for."""
    name = item.partition("=")[0].strip().lower()
    for prefix in ("", "source.", "transaction."):
        for field in METADATA_FIELDS:
            if field.lower() == prefix + name:
                return field
    raise ValueError(f"{name!r} is no field of the envelope; choose from {', '.join(METADATA_FIELDS)}")


def _known_fields(items: tuple[str, ...]) -> tuple[str, ...]:
    for item in items:
        metadata_field(item)
    return items


def _lengths(pairs: tuple[tuple[Pattern, str], ...]) -> tuple[tuple[Pattern, str], ...]:
    for pattern, length in pairs:
        if not (length.isdecimal() and int(length) <= 1_000_000):
            raise ValueError(f"{length!r} is no length from 0 to 1000000; write, say, {pattern}=8")
    return pairs


def _templates(pairs: tuple[tuple[Pattern, str], ...]) -> tuple[tuple[Pattern, str], ...]:
    for pattern, template in pairs:
        if not template:
            raise ValueError(f"nothing follows the = after {pattern}")
        for group in re.findall(r"\$\{?(\d+)", template):
            if int(group) > pattern.regex.groups:
                raise ValueError(f"{template!r} uses ${group}, but {pattern} has no such group")
        for name in re.findall(r"(?<!\$)\{(.*?)\}", template):
            if name not in ("prefix", "schema", "table"):
                raise ValueError(f"{template!r} uses {{{name}}}; there are {{prefix}}, {{schema}}, {{table}}")
    return pairs


def _none_is_empty(text: str) -> str:
    return "" if text.strip().lower() == "none" else text


def _topic(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{0,249}", name):
        raise ValueError("a topic's name has up to 249 letters, digits, dots, underscores and hyphens")
    return name


def _outbox_topic(template: str) -> str:
    _topic(template.replace("{route}", "_"))
    return template


Topic = Annotated[str, AfterValidator(_topic)]
Templates = Annotated[Pairs[Pattern], AfterValidator(_templates)]
Lengths = Annotated[Pairs[Pattern], AfterValidator(_lengths)]
Metadata = Annotated[Items[str], AfterValidator(_known_fields)]


class FormatSettings(PipelineSettings):
    """How a record is serialized, and what surrounds its row."""

    format: Choice[Format] = Field(
        "json", description="How values are written: `json`, `json-with-schema`, `avro` or `protobuf`."
    )
    key_format: Choice[KeyFormat] = Field(
        default_factory=lambda earlier: earlier["format"],
        description="How keys are written; by default as `FORMAT`. It takes the same values, and also "
        "`string`, `integer` and `long`.",
    )
    envelope: Choice[Literal["debezium", "flat"]] = Field(
        "debezium",
        description="`debezium` wraps each row in Debezium's envelope, with `before`, `after` and `source`. "
        "`flat` publishes the row alone.",
    )
    flat_deletes: Choice[Literal["tombstone", "rewrite"]] = Field(
        "tombstone",
        description="How a delete is published with `ENVELOPE=flat`. `tombstone` writes a null value, and "
        "`rewrite` writes the old row with `__deleted` set.",
    )
    flat_fields: Metadata = Field(
        (), description="Envelope fields to add to a flat row, such as `op,lsn,source.ts_ms=committed`."
    )
    flat_headers: Metadata = Field((), description="Envelope fields to add to a flat row as Kafka headers.")
    flat_prefix: Annotated[str, AfterValidator(_none_is_empty)] = Field(
        "__",
        description="The prefix for the names that `FLAT_FIELDS` and `FLAT_HEADERS` add. `none` means no "
        "prefix.",
    )
    transforms: Steps = Field(
        (), description="Steps that reshape each table's records, such as `key extract id; rename a=b`."
    )


class ChangeSettings(PipelineSettings):
    """What is published for each kind of change."""

    unchanged_toast: Choice[Literal["reread", "placeholder"]] = Field(
        default_factory=_default("reread", debezium="placeholder"),
        description="PostgreSQL does not send a large (TOASTed) value that an UPDATE did not change. "
        "`reread` fetches it from the table. `placeholder` writes `PLACEHOLDER` instead, as "
        "Debezium does.",
    )
    placeholder: str = Field(
        "__debezium_unavailable_value",
        min_length=1,
        description="The text that is written in place of a value that is unavailable or was trimmed.",
    )
    on_truncate: Choice[Literal["delete", "record", "skip"]] = Field(
        default_factory=_default("delete", debezium="skip"),
        description="How a `TRUNCATE` is published. `delete` writes a delete for each key that is gone, "
        "`record` writes one truncate record, and `skip` writes nothing.",
    )
    on_oversize: Choice[Literal["block", "trim"]] = Field(
        "block",
        description="What to do with a record that is too large for its topic. `block` stops its table "
        "until the limit is raised. `trim` replaces its largest values with `PLACEHOLDER`.",
    )
    tombstones: bool = Field(
        True,
        description="Whether each delete is followed by a tombstone, which lets compaction remove the key.",
    )
    skip_operations: Items[Choice[Literal["insert", "update", "delete"]]] = Field(
        (), description="The operations to leave out of the stream: any of `insert`, `update` and `delete`."
    )
    skip_origins: Items[Pattern] = Field(
        (),
        description="Patterns for replication origins whose transactions are left out. `*` matches every "
        "origin.",
    )


class RoutingSettings(PipelineSettings):
    """The topic and the key that a table's records get."""

    topic_prefix: str = Field(
        default_factory=lambda earlier: earlier["name"],
        min_length=1,
        description="The first part of topic names, written `<prefix>` in this manual; by default `NAME`.",
    )
    topic_routes: Templates = Field(
        (),
        description="`pattern=topic` pairs that send tables to other topics. The first pattern that matches "
        "is used.",
    )
    route_key_field: str = Field(
        "",
        description="The name of a field to add to the keys of routed tables, so that several tables can "
        "share a topic.",
    )
    route_key_values: Templates = Field(
        (),
        description="`pattern=value` pairs that give `ROUTE_KEY_FIELD` its value; by default it holds the "
        "topic that the table would have without a route.",
    )
    key_columns: Pairs[Pattern] = Field(
        (),
        description="`table=column+column` pairs that choose the columns of a table's Kafka key, such as "
        "`public.orders=region+number`.",
    )


class ValueSettings(FormatSettings):
    """How the values of each type are written."""

    decimal_mode: Choice[Literal["string", "logical", "precise", "double"]] = Field(
        default_factory=_default("string", debezium="precise", avro="logical"),
        description="How numeric and money are written: `string`, `logical`, `precise` or `double`. With "
        "Avro the default is `logical`.",
    )
    time_mode: Choice[
        Literal["iso", "logical", "adaptive", "adaptive_time_microseconds", "connect", "isostring"]
    ] = Field(
        default_factory=_default("iso", debezium="adaptive", avro="logical"),
        description="How dates and times are written: `iso`, `logical`, `adaptive`, "
        "`adaptive_time_microseconds`, `connect` or `isostring`. With Avro the default is "
        "`logical`.",
    )
    interval_mode: Choice[Literal["string", "numeric"]] = Field(
        default_factory=_default("string", debezium="numeric"),
        description="How an interval is written. `string` is ISO 8601, and `numeric` is an approximate "
        "number of microseconds.",
    )
    binary_mode: Choice[Literal["bytes", "base64", "base64-url-safe", "hex"]] = Field(
        "bytes",
        description="How bytea is written: `bytes`, `base64`, `base64-url-safe` or `hex`. JSON shows "
        "`bytes` as base64.",
    )
    hstore_mode: Choice[Literal["text", "json", "map"]] = Field(
        default_factory=_default("text", debezium="json"),
        description="How an hstore is written. `text` is PostgreSQL's text, `json` is a string of JSON, and "
        "`map` is a map.",
    )
    json_mode: Choice[Literal["string", "embedded"]] = Field(
        "string",
        description="How json and jsonb are written. `string` puts them in a string, and `embedded` makes "
        "them part of the record's own JSON.",
    )
    array_mode: Choice[Literal["array", "text"]] = Field(
        "array",
        description="How arrays are written. `array` uses the format's own arrays. `text` uses PostgreSQL's "
        "text, which can hold any number of dimensions.",
    )
    unknown_types: Choice[Literal["text", "bytes", "drop"]] = Field(
        default_factory=_default("text", debezium="drop"),
        description="How to publish a column whose type Debezium does not know. `text` is PostgreSQL's "
        "text, `bytes` is that text as binary, and `drop` leaves the column out.",
    )


class PrivacySettings(SettingsGroup):
    """The columns that are hidden, and how."""

    exclude_columns: Items[Pattern] = Field(
        (), description="Columns that are never published, as patterns such as `public.users.email`."
    )
    hash_columns: Items[Pattern] = Field(
        (), description="Patterns for columns whose values are replaced by a keyed hash."
    )
    hash_key: SecretStr | None = Field(
        None, description="The secret key for `HASH_COLUMNS`, or the salt if `HASH_METHOD` is a salted one."
    )
    hash_method: Choice[Literal["hmac", "salted", "salted-v1"]] = Field(
        "hmac",
        description="How `HASH_COLUMNS` are hashed. `hmac` is an HMAC, `salted` is Debezium's "
        "`column.mask.hash.v2`, and `salted-v1` is Debezium's older hash.",
    )
    hash_algorithm: Choice[
        Literal["md5", "sha-1", "sha-224", "sha-256", "sha-384", "sha-512", "sha3-256", "sha3-512"]
    ] = Field(
        "sha-256",
        description="The digest for `HASH_COLUMNS`: `md5`, `sha-1`, `sha-224`, `sha-256`, `sha-384`, "
        "`sha-512`, `sha3-256` or `sha3-512`.",
    )
    mask_columns: Lengths = Field((), description="`column=N` pairs: the value becomes N asterisks.")
    truncate_columns: Lengths = Field((), description="`column=N` pairs: text is cut to N characters.")
    clear_columns: Items[Pattern] = Field(
        (),
        description="Patterns for columns that are meant to be published in clear. walferry then neither "
        "warns that they look secret, nor hides them for having a hidden column's name or past.",
    )


class OutboxSettings(FormatSettings):
    """The tables whose rows are events, and the meaning of their columns."""

    outbox_tables: Items[Pattern] = Field(
        (),
        description="Patterns for outbox tables. Each row that is inserted into one is published as an "
        "event.",
    )
    outbox_topic: Annotated[str, AfterValidator(_outbox_topic)] = Field(
        "outbox.event.{route}",
        min_length=1,
        description="An event's topic, where `{route}` is the route column's value.",
    )
    outbox_route_column: str = Field(
        "aggregatetype", description="The column whose value fills `{route}` in `OUTBOX_TOPIC`."
    )
    outbox_key_column: str = Field("aggregateid", description="The column that is an event's key.")
    outbox_payload_column: str = Field("payload", description="The column that is an event's value.")
    outbox_id_column: str = Field("id", description="The column that is an event's `id` header.")
    outbox_headers: Items[str] = Field(
        (),
        description="More columns to publish as an event's headers, each written as `column` or "
        "`column=header`.",
    )
    outbox_time_column: str = Field("", description="A timestamp column that is an event's time in Kafka.")
    outbox_tombstones: bool = Field(False, description="Whether an empty or NULL payload gives a tombstone.")
    outbox_key_format: Choice[OutboxFormat] = Field(
        default_factory=_like_tables("key_format"),
        description="How an event's key is written: `raw`, which is the column's plain text or bytes, or "
        "any value of `FORMAT`. Under `COMPAT=debezium` the default follows `KEY_FORMAT`.",
    )
    outbox_format: Choice[OutboxFormat] = Field(
        default_factory=_like_tables("format"),
        description="How an event's value is written: `raw`, which is the column's plain text or bytes, or "
        "any value of `FORMAT`. Under `COMPAT=debezium` the default follows `FORMAT`.",
    )


class EventSettings(RoutingSettings):
    """The records that stand for no row: messages, transactions, definitions and heartbeats."""

    logical_messages: bool = Field(
        default_factory=_default(False, debezium=True),
        description="Whether to publish the messages that applications write with `pg_logical_emit_message`.",
    )
    message_topic: Topic = Field(
        default_factory=lambda earlier: f"{earlier['topic_prefix']}.message",
        validate_default=False,
        description="The topic for logical messages; by default `<prefix>.message`.",
    )
    transaction_records: bool = Field(
        False, description="Whether to publish a BEGIN and an END record for each transaction."
    )
    transaction_topic: Topic = Field(
        default_factory=lambda earlier: f"{earlier['topic_prefix']}.transaction",
        validate_default=False,
        description="The topic for BEGIN and END records; by default `<prefix>.transaction`.",
    )
    consumer_metadata: bool = Field(
        False,
        description="Whether to publish table definitions and a commit-order header, which "
        "`walferry.consumer` and `walferry mirror` need.",
    )
    heartbeat_seconds: Duration = Field(
        0, ge=0, allow_inf_nan=False, description="How often to publish a heartbeat record. 0 means never."
    )
    heartbeat_topic: Topic = Field(
        default_factory=lambda earlier: f"__debezium-heartbeat.{earlier['topic_prefix']}",
        validate_default=False,
        description="The topic for heartbeats; by default `__debezium-heartbeat.<prefix>`.",
    )


class RecordSettings(
    RegistrySettings, EventSettings, OutboxSettings, PrivacySettings, ValueSettings, ChangeSettings
):
    """Everything that planning a table's records depends on."""

    @property
    def uses_registry(self) -> bool:
        return not self._formats_in_use().isdisjoint(REGISTRY_FORMATS)

    @property
    def rows_choose_topics(self) -> bool:
        """Whether a row's values can name its topic, so that not all topics are known in advance."""
        return bool(self.outbox_tables) or any(step.verb == "topic from" for step in self.transforms)

    def _formats_in_use(self) -> set[str]:
        outbox = (self.outbox_format, self.outbox_key_format) if self.outbox_tables else ()
        return {self.format, self.key_format, *outbox}

    def _conflicts(self) -> dict[str, object]:
        flat = self.envelope == "flat"
        return {
            "Avro and Protobuf need a registry: set WALFERRY_SCHEMA_REGISTRY_URL": (
                self.uses_registry and not self.schema_registry_url
            ),
            "walferry.consumer must find the row in each record: remove WALFERRY_CONSUMER_METADATA, or keep "
            "to a WALFERRY_KEY_FORMAT with fields and, in WALFERRY_TRANSFORMS, to the steps on a row's "
            "fields, `key rename`, `key cast`, `route` and `skip`": (
                self.consumer_metadata
                and (
                    self.key_format in _PLAIN_KEYS
                    or not all(step.leaves_rows_readable for step in self.transforms)
                )
            ),
            "hashing needs a secret: set WALFERRY_HASH_KEY": self.hash_columns and not self.hash_key,
            "no schema describes embedded JSON: set WALFERRY_JSON_MODE=string, or each FORMAT to json": (
                self.json_mode == "embedded" and self._formats_in_use() - {"json", "raw", *_PLAIN_KEYS}
            ),
            "the FLAT_ settings shape flat rows: set WALFERRY_ENVELOPE=flat, or remove them": (
                not flat and (self.flat_fields or self.flat_headers or self.flat_deletes != "tombstone")
            ),
            "a flat row cannot say that a table was emptied: set WALFERRY_ON_TRUNCATE to delete or skip": (
                flat and self.on_truncate == "record"
            ),
            "only routed tables get the key field: set WALFERRY_TOPIC_ROUTES": (
                self.route_key_field and not self.topic_routes
            ),
            "WALFERRY_ROUTE_KEY_VALUES fills a field: name it in WALFERRY_ROUTE_KEY_FIELD": (
                self.route_key_values and not self.route_key_field
            ),
            **super()._conflicts(),
        }
