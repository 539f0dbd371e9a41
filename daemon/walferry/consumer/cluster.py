"""Every request that a consumer makes to Kafka and to the schema registry."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace

from walferry.consumer.documents import RegistryAccess
from walferry.consumer.merge import Fetcher
from walferry.consumer.progress import CheckpointSummary, summarize
from walferry.errors import SetupError, WalferryError
from walferry.kafka.clients import Clients
from walferry.kafka.partitions import Compaction, PartitionReader, compaction
from walferry.kafka.reading import TopicReader
from walferry.kafka.registry import RegistryReader
from walferry.kafka.topics import Layout, Topics
from walferry.records.formats import formats
from walferry.records.formats.store import SchemaStore
from walferry.settings import ConsumerSettings
from walferry.state.reader import CheckpointReader
from walferry.watchdog import Watchdog

_FETCH_WAIT_MS = 1000  # a fetch still returns as soon as there is a record


class _StateTopic:
    """Follows one pipeline's state topic, also after `drop` has deleted it."""

    def __init__(self, clients: Clients, name: str) -> None:
        self.name, self._clients = name, clients
        self._reader = CheckpointReader(clients, name, _FETCH_WAIT_MS)
        self._layout: Layout | None = None
        self._last: CheckpointSummary | None = None

    def close(self) -> None:
        self._reader.__exit__()

    def has_news(self) -> bool:
        with suppress(WalferryError):  # the topic may be gone, and the next read finds out what is wrong
            return self._reader.has_news()
        return False

    def read(self, layout: Layout | None) -> CheckpointSummary | None:
        """`layout` is the topic's, if it exists. Returns None if no checkpoint has ever been read."""
        if layout != self._layout:
            self.close()
            self._reader, self._layout = CheckpointReader(self._clients, self.name, _FETCH_WAIT_MS), layout
        stored = self._reader.read() if layout else None
        if layout is None or stored is None:
            return replace(self._last, is_dropped=True) if self._last else None
        self._last = summarize(stored, layout.id)
        return self._last


class KafkaCluster:
    """The real implementation of `subscription.Cluster`."""

    def __init__(self, settings: ConsumerSettings, watchdog: Watchdog) -> None:
        self._settings, self._clients = settings, Clients(settings, watchdog)
        self._topics = Topics(self._clients)
        self._cleanup = ExitStack()
        self._cleanup.callback(self._clients.close)
        self._state_topics: dict[str, _StateTopic] = {}
        self._schema_readers: dict[str, tuple[Layout, TopicReader]] = {}
        self._readable: set[str] = set()
        self.registry: RegistryAccess | None = None
        if settings.schema_registry_url:
            registry = RegistryReader(settings, SchemaStore(), watchdog.sleep)
            self.registry = RegistryAccess(formats(registry.schemas), registry.fetch_schema)

    def close(self) -> None:
        self._cleanup.close()

    def has_new_checkpoint(self) -> bool:
        """Whether a state topic has grown since the last call. This is much cheaper than reading it."""
        news = [each.has_news() for each in self._state_topics.values()]
        return any(news)

    def checkpoint(self, pipeline: str) -> CheckpointSummary:
        if pipeline not in self._state_topics:
            name = self._settings.model_copy(update={"name": pipeline}).state_topic
            self._state_topics[pipeline] = _StateTopic(self._clients, name)
            self._cleanup.callback(self._state_topics[pipeline].close)
        topic = self._state_topics[pipeline]
        checkpoint = topic.read(self.layouts([topic.name]).get(topic.name))
        if checkpoint is None:
            raise SetupError(
                f"no pipeline named {pipeline} has published to this cluster: {topic.name} has no checkpoint",
                fix="start the pipeline, or give the name that it has in WALFERRY_NAME",
                reason="state",
            )
        return checkpoint

    def definitions(self, topic: str) -> Iterator[bytes]:
        """The schema topic's records that have been published since the last call."""
        layout = self.layouts([topic]).get(topic)
        if layout is None:
            raise SetupError(
                f"topic {topic}, which holds the definitions of the tables, does not exist",
                fix="restart the pipeline, which publishes them again",
                reason="topic",
            )
        if topic not in self._schema_readers or self._schema_readers[topic][0] != layout:
            reader = TopicReader(self._clients, topic, layout, wait_ms=_FETCH_WAIT_MS)
            self._schema_readers[topic] = layout, self._cleanup.enter_context(reader)
        for messages in self._schema_readers[topic][1].to_end():
            yield from (value for message in messages if (value := message.value()))

    def layouts(self, names: Collection[str]) -> dict[str, Layout]:
        """The id and partition count of each of these topics that exists."""
        if unchecked := sorted(set(names) - self._readable):
            self._check_rights(unchecked)
            self._readable.update(unchecked)
        return self._topics.layouts(names)

    def ends(self, layouts: Mapping[str, Layout]) -> dict[str, dict[int, int]]:
        """The high watermarks. The last stable offset would not do, as committed records can follow it."""
        return self._topics.offsets(layouts, settled=False)

    def beginnings(self, layouts: Mapping[str, Layout]) -> dict[str, dict[int, int]]:
        return self._topics.offsets(layouts, first=True)

    def compaction(self, names: Collection[str]) -> dict[str, Compaction | None]:
        return compaction(self._clients, names)

    def fetcher(self) -> Fetcher:
        return PartitionReader(self._clients)

    def _check_rights(self, names: list[str]) -> None:
        if lacking := self._unreadable(names):
            topics = " ".join(f"--topic {name}" for name in lacking)
            raise SetupError(
                f"the Kafka principal lacks Read on {' and on '.join(f'topic {name}' for name in lacking)}",
                why="A consumer reads the pipeline's state topic, its schema topic, and the tables' topics.",
                fix="run: kafka-acls.sh --bootstrap-server $BROKERS --add --allow-principal $PRINCIPAL "
                f"--operation Read {topics}",
                reason="rights",
            )

    def _unreadable(self, names: list[str]) -> list[str]:
        try:
            return [name for name, rights in self._topics.rights(names).items() if "Read" not in rights]
        except SetupError as error:
            if error.reason != "rights":
                raise
        # A topic that we may not even describe fails the request for all of them.
        return names if len(names) == 1 else [name for each in names for name in self._unreadable([each])]
