"""Reading chosen partitions of many topics, each from an offset of its own, and with no consumer group."""

from collections.abc import Iterable
from typing import NamedTuple

from confluent_kafka import KafkaError, Message, TopicPartition
from confluent_kafka.admin import ConfigResource, ResourceType  # type: ignore[attr-defined]

from walferry.errors import OutageError
from walferry.kafka.clients import Clients

_FETCH_WAIT_MS = 15
_POLL_SECONDS = 0.004
_MESSAGES_FOR_EACH_POLL = 2000
_WEEK_SECONDS = 7 * 24 * 3600
_CONFIG = {
    "auto.offset.reset": "error",
    # Small fetches keep the partitions of a topic level with each other, so that few of them have to wait.
    # A fetch is compressed, and takes about ten times its size in memory.
    "max.partition.fetch.bytes": 64 << 10,
    "queued.min.messages": 5000,
}
# We join no group. A topic that has gone shows in its metadata, which the caller looks at.
_NEEDLESS = (
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError._UNKNOWN_TOPIC,
)


class PartitionReader:
    """A Kafka consumer whose partitions are started and stopped one by one."""

    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self._consumer = clients.consumer(_FETCH_WAIT_MS, _CONFIG)
        self._starting: list[TopicPartition] = []

    def start(self, topic: str, partition: int, offset: int) -> None:
        self._starting.append(TopicPartition(topic, partition, offset))

    def stop(self, topic: str, partition: int) -> None:
        """What has been fetched for it, and not yet polled, is thrown away."""
        self._assign()
        self._consumer.incremental_unassign([TopicPartition(topic, partition)])

    def poll(self) -> tuple[list[Message], list[tuple[str, int, int]]]:
        """Committed records, and then the offsets at which partitions were found to have no more."""
        self._clients.check()
        self._assign()
        polled = self._consumer.consume(_MESSAGES_FOR_EACH_POLL, _POLL_SECONDS)
        if not any(map(Message.error, polled)):
            return polled, []
        records, ends = [], []
        for message in polled:
            if (error := message.error()) is None:
                records.append(message)
            elif error.code() == KafkaError._PARTITION_EOF:
                ends.append((message.topic() or "", message.partition() or 0, message.offset() or 0))
            elif error.code() == KafkaError._AUTO_OFFSET_RESET:
                raise OutageError(
                    f"topic {message.topic()} lost records while it was being read",
                    why="They expired, or the topic was made anew. A new consumer rebuilds its tables.",
                    reason="kafka",
                )
            elif error.code() not in _NEEDLESS:
                raise self._clients.explain(error, f"read topic {message.topic()}")
        return records, ends

    def close(self) -> None:
        self._consumer.close()

    def _assign(self) -> None:
        if self._starting:
            self._consumer.incremental_assign(self._starting)
            self._starting = []


class Compaction(NamedTuple):
    """The defaults are those of the topics that walferry creates for tables with a key."""

    lag_seconds: float = _WEEK_SECONDS
    """No record is removed before it is this old."""
    tombstone_seconds: float = _WEEK_SECONDS
    expires: bool = False
    """Whether retention removes records too, even the last of a key."""


def compaction(clients: Clients, names: Iterable[str]) -> dict[str, Compaction | None]:
    """None for a topic that is not compacted. One whose settings we may not see is left out."""
    resources = [ConfigResource(ResourceType.TOPIC, name) for name in names]
    found: dict[str, Compaction | None] = {}
    timeout = clients.request_seconds
    futures = clients.admin.describe_configs(resources, request_timeout=timeout) if resources else {}
    for resource, future in futures.items():
        error = clients.wait(future)
        if error and error.code() in (
            KafkaError.TOPIC_AUTHORIZATION_FAILED,
            KafkaError.UNKNOWN_TOPIC_OR_PART,
        ):
            continue
        entries = clients.result(future, f"describe the configs of topic {resource.name}")
        config = {name: entry.value for name, entry in entries.items() if entry.value}
        lag, tombstones = (
            int(config.get(name, _WEEK_SECONDS * 1000)) / 1000
            for name in ("min.compaction.lag.ms", "delete.retention.ms")
        )
        policy = config.get("cleanup.policy", "")
        found[resource.name] = (
            Compaction(lag, tombstones, "delete" in policy) if "compact" in policy else None
        )
    return found
