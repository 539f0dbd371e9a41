"""Records that come from no table, in Debezium's shape: logical messages, BEGIN and END, and heartbeats."""

import enum
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from walferry.protocol import LSN, Message
from walferry.records._kernel import Field, Kind, Stamp
from walferry.records.formats.framing import Fillable, Format
from walferry.records.formats.schemas import INT64, STRING, Schema
from walferry.records.formats.serializing import TemplateField, serialize
from walferry.records.plans import envelope
from walferry.records.plans.plan import Context, Record
from walferry.records.plans.topics import legal_topic
from walferry.records.types import literals
from walferry.records.types.mapping import TypeMapping
from walferry.records.types.types import TEXT

_COUNT = Schema(
    "struct", "event.collection", 1, True, fields={"data_collection": STRING, "event_count": INT64}
)
_COUNTS = Schema("array", optional=True, members=(_COUNT,))


def _struct(name: str, **fields: Schema) -> Schema:
    return Schema("struct", f"io.debezium.connector.{name}", 1, fields=fields)


class EventKind(enum.Enum):
    """A kind of record that comes from no table. Its value names it in errors."""

    MESSAGE = "logical messages"
    TRANSACTION = "transaction records"
    HEARTBEAT = "heartbeats"


class Events:
    """Writes the records of logical messages, transactions and heartbeats, which have topics of their own."""

    def __init__(self, context: Context) -> None:
        self._context = context
        settings = self._settings = context.settings
        self._message_topic = legal_topic(settings.message_topic)
        self._transaction_topic = legal_topic(settings.transaction_topic)
        self._heartbeat_topic = legal_topic(settings.heartbeat_topic)
        kinds = (
            (EventKind.MESSAGE, self._message_topic, settings.logical_messages),
            (EventKind.TRANSACTION, self._transaction_topic, settings.transaction_records),
            (EventKind.HEARTBEAT, self._heartbeat_topic, settings.heartbeat_seconds),
        )
        self.topics = {kind: topic for kind, topic, enabled in kinds if enabled}
        self._messages: dict[bool, Fillable] = {}

    def samples(self, kind: EventKind) -> list[Record]:
        """Records that have the schemas of this kind, if the settings publish it."""
        if kind not in self.topics:
            return []
        if kind is EventKind.MESSAGE:
            return [self.message(Message(transactional=False, lsn=LSN(0), prefix="", content=b""), Stamp(0))]
        return [self.begin(Stamp(0)) if kind is EventKind.TRANSACTION else self.heartbeat()]

    def message(self, message: Message, stamp: Stamp) -> Record:
        if message.transactional not in self._messages:
            self._messages[message.transactional] = self._message_value(in_transaction=message.transactional)
        texts: list[bytes | None] = [message.prefix.encode(), literals.as_bytea(message.content)]
        value = self._messages[message.transactional].fill(stamp, texts)
        return self._message_topic, self._message_key.fill(stamp, texts), value, None

    def begin(self, stamp: Stamp) -> Record:
        return (
            self._transaction_topic,
            self._transaction_key.fill(stamp, []),
            self._begin.fill(stamp, []),
            None,
        )

    def end(self, stamp: Stamp, events: Mapping[str, int]) -> Record:
        counts = [{"data_collection": name, "event_count": count} for name, count in events.items()]
        encoded = serialize(replace(_COUNTS, optional=False), counts, self._context.value_format.dialect)
        value = self._end.fill(stamp, [b"%d" % sum(events.values()), encoded])
        return self._transaction_topic, self._transaction_key.fill(stamp, []), value, None

    def heartbeat(self) -> Record:
        key, value = (template.fill(Stamp(0), []) for template in self._heartbeat)
        return self._heartbeat_topic, key, value, None

    def _key(self, topic: str, schema: Schema, **values: object) -> Fillable:
        return self._context.key_format.late_template(schema, values, f"{topic}-key", f"topic {topic}")

    def _value(self, topic: str, schema: Schema, **values: object) -> Fillable:
        return self._context.value_format.late_template(schema, values, f"{topic}-value", f"topic {topic}")

    def _template_field(self, position: int, mapping: TypeMapping, target: Format) -> TemplateField:
        return TemplateField(
            Field.AFTER, position, mapping.or_null().converter("message", target, self._settings.placeholder)
        )

    @cached_property
    def _message_key(self) -> Fillable:
        schema = _struct("postgresql.MessageKey", prefix=STRING.or_null())
        return self._key(
            self._message_topic, schema, prefix=self._template_field(0, TEXT, self._context.key_format)
        )

    def _message_value(self, *, in_transaction: bool) -> Fillable:
        binary, target = self._context.types.binary, self._context.value_format
        schema = _struct(
            "postgresql.MessageValue",
            op=STRING,
            ts_ms=INT64.or_null(),
            source=envelope.SOURCE,
            transaction=envelope.TRANSACTION,
            message=_struct("postgresql.Message", prefix=STRING.or_null(), content=binary.schema.or_null()),
        )
        database = self._context.database
        values = envelope.metadata_values(
            self._settings, database, "", "", "m", in_transaction=in_transaction
        )
        message = {
            "prefix": self._template_field(0, TEXT, target),
            "content": self._template_field(1, binary, target),
        }
        return self._value(self._message_topic, schema, **values, message=message)

    @cached_property
    def _transaction_key(self) -> Fillable:
        schema = _struct("common.TransactionMetadataKey", id=STRING)
        return self._key(self._transaction_topic, schema, id=TemplateField(Field.TRANSACTION_ID))

    @cached_property
    def _begin(self) -> Fillable:
        return self._boundary(status="BEGIN", event_count=None, data_collections=None)

    @cached_property
    def _end(self) -> Fillable:
        target = self._context.value_format
        return self._boundary(
            status="END",
            event_count=self._template_field(0, TypeMapping(INT64, Kind.INTEGER), target),
            data_collections=self._template_field(1, TypeMapping(_COUNTS, Kind.VERBATIM), target),
        )

    def _boundary(self, **values: object) -> Fillable:
        schema = _struct(
            "common.TransactionMetadataValue",
            status=STRING,
            id=STRING,
            event_count=INT64.or_null(),
            data_collections=_COUNTS,
            ts_ms=INT64,
        )
        open_fields = {"id": TemplateField(Field.TRANSACTION_ID), "ts_ms": TemplateField(Field.COMMIT_MS)}
        return self._value(self._transaction_topic, schema, **values, **open_fields)

    @cached_property
    def _heartbeat(self) -> tuple[Fillable, Fillable]:
        topic, name = self._heartbeat_topic, self._settings.topic_prefix
        return (
            self._key(topic, _struct("common.ServerNameKey", serverName=STRING), serverName=name),
            self._value(topic, _struct("common.Heartbeat", ts_ms=INT64), ts_ms=TemplateField(Field.NOW_MS)),
        )
