"""A record's row as `walferry.consumer` decodes it, which needs the header of CONSUMER_METADATA."""

from walferry.consumer.cluster import KafkaCluster
from walferry.consumer.definitions import DefinitionHistory
from walferry.consumer.rows import RowDecoder
from walferry.consumer.tables import table_schema
from walferry.kafka.reading import Message
from walferry.records import header
from walferry.records.reading.converters import MISFITS
from walferry.records.reading.values import UNAVAILABLE


class DecodedRows:
    """Turns what the value modes have written, such as a decimal's bytes, back into PostgreSQL's text."""

    def __init__(self, cluster: KafkaCluster, pipeline: str, schema_topic: str) -> None:
        self._cluster, self._schema_topic = cluster, schema_topic
        self._history = DefinitionHistory(pipeline)
        self._decoders: dict[bytes, RowDecoder | None] = {}

    def row(self, message: Message) -> dict[str, object] | None:
        """The new row, without the columns that hold a placeholder. None if the record shows no such row."""
        content = dict(message.headers() or ()).get(header.NAME)
        if not isinstance(content, bytes) or len(content) != header.LENGTH or message.value() is None:
            return None
        kind = content[header.KIND]
        if header.plain(kind) not in (header.READ, header.INSERT, header.UPDATE, header.MOVED_TO):
            return None
        if (decoder := self._decoder(content[header.VERSION])) is None:
            return None
        try:
            row = decoder.change(kind, message.key(), message.value()).row or {}
        except MISFITS:  # another program wrote it, and its line still shows its key and value
            return None
        return {name: value for name, value in row.items() if value is not UNAVAILABLE}

    def _decoder(self, version: bytes) -> RowDecoder | None:
        if version not in self._decoders:
            self._history.add(self._schema_topic, self._cluster.definitions(self._schema_topic))
            self._decoders[version] = None
            record = self._history.versions.get(version)
            if record and record.table:
                table = table_schema(record.oid, record.table, is_guess=False)
                self._decoders[version] = RowDecoder(
                    table, record.table, record.version, self._cluster.registry, text=True
                )
        return self._decoders[version]
