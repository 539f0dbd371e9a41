"""Describing and creating topics."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import repeat

import structlog
from confluent_kafka import (
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
    murmur2,
)
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    ConfigResource,
    NewTopic,
    OffsetSpec,
    ResourceType,
    TopicDescription,
)

from walferry.errors import Advice, OutageError, SetupError
from walferry.kafka.clients import Clients
from walferry.kafka.request_limit import RequestLimits
from walferry.kafka.topic_ids import release_leaked_id
from walferry.settings import KafkaSettings
from walferry.sharing import shared_mapping

log = structlog.get_logger()

_WEEK_MS = 7 * 24 * 3600 * 1000
_TOPICS_FOR_EACH_REQUEST = 200
# KRaft refuses a request that takes over 10,000 records: one for each topic, setting and partition.
_RECORDS_FOR_EACH_CREATION = 5000
_GUESSED_PARTITIONS = 100  # for the broker's default, which is not known before a topic exists
_LEAST_HOSTED_SEGMENT_BYTES = 50 << 20
_ANNOUNCEMENT_SECONDS = 30  # until every broker knows of a new topic
# The first leaves room for a record of 8 MiB. The second is the most that some hosted clusters allow.
_LARGE_BATCH_BYTES = ((8 << 20) + 4096, 8 << 20)
_RECORD_OVERHEAD = 200  # the batch's header and the record's framing


class Purpose(Enum):
    """What a topic holds, which decides its configuration."""

    TABLE = "a keyed table"
    EVENTS = "records without a key, or events"
    TRANSACTIONS = "transaction records"
    SCHEMA = "the definitions of tables"
    STATE = "the checkpoint"
    REQUESTS = "requests"

    @property
    def is_own(self) -> bool:
        """Whether it serves walferry itself, and not the consumers of rows."""
        return self in (Purpose.STATE, Purpose.REQUESTS)

    @property
    def holds_rows(self) -> bool:
        return self in (Purpose.TABLE, Purpose.EVENTS)


_CONFIG = {
    Purpose.TABLE: {
        "cleanup.policy": "compact",
        "min.compaction.lag.ms": str(_WEEK_MS),
        "max.compaction.lag.ms": str(2 * _WEEK_MS),
        "delete.retention.ms": str(_WEEK_MS),
    },
    Purpose.EVENTS: {"cleanup.policy": "delete"},
    Purpose.TRANSACTIONS: {"cleanup.policy": "delete"},
    Purpose.SCHEMA: {"cleanup.policy": "compact"},
    # Small segments keep it short, as each start reads it whole.
    Purpose.STATE: {
        "cleanup.policy": "compact",
        "min.compaction.lag.ms": "0",
        "segment.bytes": str(4 << 20),
        "segment.ms": str(4 * 3600 * 1000),
    },
    Purpose.REQUESTS: {"cleanup.policy": "delete"},
}


@dataclass(frozen=True)
class Layout:
    """A topic's id and number of partitions. While they stay the same, a key stays in its partition."""

    id: str
    partitions: int


@dataclass(frozen=True)
class Topic:
    """A topic as the cluster describes it."""

    layout: Layout
    replicas: int
    config: Mapping[str, str]
    largest_batch: int
    """By the topic's own limit and by that of its brokers."""

    @property
    def compacts(self) -> bool:
        return "compact" in self.config["cleanup.policy"]

    @property
    def expires(self) -> bool:
        return "delete" in self.config["cleanup.policy"]

    @property
    def size_limit(self) -> int:
        return self.largest_batch - _RECORD_OVERHEAD


def new_topic(settings: KafkaSettings, purpose: Purpose) -> tuple[int | None, dict[str, str]]:
    """The partitions and configuration that a topic for this purpose gets."""
    if purpose.is_own:
        return 1, _CONFIG[purpose]
    config = _CONFIG[purpose] | dict(settings.topic_config)
    # Only within one partition do BEGIN and END records keep the order of commits.
    # Debezium spreads transaction records over partitions like any others.
    keeps_order = purpose is Purpose.TRANSACTIONS and settings.compat != "debezium"
    partitions = 1 if keeps_order or purpose is Purpose.SCHEMA else settings.topic_partitions
    return partitions, config | ({} if purpose is Purpose.TABLE else _CONFIG[purpose])


def _configs(settings: KafkaSettings, purpose: Purpose) -> list[dict[str, str]]:
    """The best configuration first. A hosted cluster may refuse our tuning, which the promise can spare."""
    _, best = new_topic(settings, purpose)
    needed = {"cleanup.policy"}
    if not purpose.is_own:
        needed |= {name for name, _ in settings.topic_config}
    larger = [best | {"segment.bytes": str(_LEAST_HOSTED_SEGMENT_BYTES)}] if purpose is Purpose.STATE else []
    least = {name: value for name, value in best.items() if name in needed}
    return [best, *larger, least] if least != best else [best]


def _with_large_records(configs: list[dict[str, str]], default_bytes: int) -> list[dict[str, str]]:
    """Each configuration is tried with a higher limit on size first, unless the user has set one."""
    limits = [{"max.message.bytes": str(size)} for size in _LARGE_BATCH_BYTES if size > default_bytes]
    if "max.message.bytes" in configs[0]:
        return configs
    return [config | limit for config in configs for limit in (*limits, {})]


def partition_of(key: bytes, partitions: int) -> int:
    return int(murmur2(key, partitions))


def partitions_of(keys: Iterable[bytes], partitions: int) -> list[int]:
    return list(map(murmur2, keys, repeat(partitions)))


class Topics:
    """The admin requests that describe, create and delete topics."""

    def __init__(self, clients: Clients) -> None:
        self._clients = clients

    def names(self) -> list[str]:
        """Of all that we may see."""
        try:
            return list(self._clients.admin.list_topics(timeout=self._clients.request_seconds).topics)
        except KafkaException as error:
            raise self._clients.explain(error.args[0], "list topics") from error

    def layouts(self, names: Iterable[str]) -> dict[str, Layout]:
        """Of those that exist."""
        return {topic.name: _layout(topic) for topic in self._metadata(names)}

    def rights(self, names: Iterable[str]) -> dict[str, set[str]]:
        """What the cluster says that we may do with those that exist. Not every cluster says."""
        return {
            topic.name: {operation.name.title().replace("_", "") for operation in topic.authorized_operations}
            for topic in self._metadata(names, rights=True)
            if topic.authorized_operations
        }

    def describe(self, names: Iterable[str]) -> dict[str, Topic]:
        """Those that exist."""
        clients, topics = self._clients, {}
        limits = RequestLimits(clients)
        for chunk in _chunks(names):
            resources = [ConfigResource(ResourceType.TOPIC, name) for name in chunk]
            futures = clients.admin.describe_configs(resources, **self._timeout)
            found = {each.name: each for each in self._metadata(chunk)}  # in the same round trip
            for resource, future in futures.items():
                error = clients.wait(future)
                is_unknown = error and error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART
                if resource.name in found and not is_unknown:
                    entries = clients.result(future, f"describe the configs of topic {resource.name}")
                    config = shared_mapping(
                        {name: entries[name].value for name in _RELEVANT if name in entries}
                    )
                    topic = found[resource.name]
                    largest = limits.largest_batch(topic, int(config["max.message.bytes"]))
                    topics[topic.name] = Topic(
                        _layout(topic), len(topic.partitions[0].replicas), config, largest
                    )
            clients.watchdog.beat("describing topics")
        return topics

    def ensure(self, wanted: Mapping[str, Purpose]) -> dict[str, Topic]:
        topics = self.describe(wanted)
        missing = [name for name in wanted if name not in topics]
        if missing and not self._clients.settings.create_topics:
            raise SetupError.of_all([missing_topic(name) for name in missing])
        for chunk in self._creations(missing):
            for advice in self._create({name: wanted[name] for name in chunk}):
                log.warning(advice.what, **advice.details)
            deadline = time.monotonic() + _ANNOUNCEMENT_SECONDS
            while chunk := [name for name in chunk if name not in topics]:
                if time.monotonic() > deadline:
                    raise OutageError(f"Kafka created topic {chunk[0]}, but does not show it", reason="kafka")
                self._clients.watchdog.sleep(0.01)
                topics |= self.describe(chunk)
        return topics

    def rehearse_creation(self, wanted: Mapping[str, Purpose]) -> list[Advice]:
        return [
            advice
            for chunk in self._creations(wanted)
            for advice in self._create({name: wanted[name] for name in chunk}, validate_only=True)
        ]

    def delete(self, names: Iterable[str]) -> None:
        if existing := list(self.layouts(names)):
            for name, future in self._clients.admin.delete_topics(existing, **self._timeout).items():
                self._clients.result(future, f"delete topic {name}")

    def offsets(
        self, layouts: Mapping[str, Layout], *, first: bool = False, settled: bool = False
    ) -> dict[str, dict[int, int]]:
        """Each partition's end, or its `first` offset. `settled` stops short of an open transaction."""
        clients = self._clients
        spec = OffsetSpec.earliest() if first else OffsetSpec.latest()  # type: ignore[no-untyped-call]
        level = IsolationLevel.READ_COMMITTED if settled else IsolationLevel.READ_UNCOMMITTED
        offsets: dict[str, dict[int, int]] = {name: {} for name in layouts}
        deadline = time.monotonic() + _ANNOUNCEMENT_SECONDS
        for chunk in _chunks(layouts):
            asked = [TopicPartition(name, n) for name in chunk for n in range(layouts[name].partitions)]
            while asked:
                futures = clients.admin.list_offsets(
                    dict.fromkeys(asked, spec), isolation_level=level, **self._timeout
                )
                asked = []
                for partition, future in futures.items():
                    error = clients.wait(future)
                    if error and error.code() in _LEADERLESS and time.monotonic() < deadline:
                        asked.append(partition)
                    else:
                        found = clients.result(future, f"find the end of topic {partition.topic}")
                        offsets[partition.topic][partition.partition] = found.offset
                clients.watchdog.sleep(0.02 if asked else 0)
        return offsets

    def ever_written(self, layouts: Mapping[str, Layout]) -> dict[str, tuple[int, ...]]:
        """The topics that have had a record, each with the end offsets of its partitions."""
        return {
            name: tuple(ends[number] for number in sorted(ends))
            for name, ends in self.offsets(layouts).items()
            if any(ends.values())
        }

    @property
    def _timeout(self) -> dict[str, float]:
        return {"request_timeout": self._clients.request_seconds}

    def _metadata(self, names: Iterable[str], *, rights: bool = False) -> Iterator[TopicDescription]:
        clients = self._clients
        for chunk in _chunks(names):
            futures = clients.admin.describe_topics(
                TopicCollection(chunk), include_authorized_operations=rights, **self._timeout
            )
            for name, future in futures.items():
                error = clients.wait(future)
                if not error or error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    release_leaked_id(topic := clients.result(future, f"describe topic {name}"))
                    yield topic

    def _creations(self, names: Iterable[str]) -> Iterator[list[str]]:
        settings = self._clients.settings
        records = (settings.topic_partitions or _GUESSED_PARTITIONS) + len(settings.topic_config) + 10
        return _chunks(names, max(1, min(_RECORDS_FOR_EACH_CREATION // records, _TOPICS_FOR_EACH_REQUEST)))

    def _create(self, wanted: Mapping[str, Purpose], validate_only: bool = False) -> list[Advice]:
        """Each topic gets the best configuration that the cluster takes. The advice says what it lacks."""
        clients, settings = self._clients, self._clients.settings
        untried = {name: _configs(settings, purpose) for name, purpose in wanted.items()}
        if of_rows := [name for name in wanted if wanted[name].holds_rows]:
            default_bytes = self._default_batch_bytes()
            untried |= {name: _with_large_records(untried[name], default_bytes) for name in of_rows}
        advice: dict[Purpose, Advice] = {}
        while untried:
            requests = [
                NewTopic(
                    name,
                    new_topic(settings, wanted[name])[0] or -1,
                    settings.topic_replication or -1,
                    config=configs[0],
                )
                for name, configs in untried.items()
            ]
            futures = clients.admin.create_topics(requests, validate_only=validate_only, request_timeout=30)
            for name, future in futures.items():
                error, (config, *others) = clients.wait(future), untried.pop(name)
                if error and error.code() in _REFUSED_CONFIG and others:
                    untried[name] = others
                elif error and error.code() != KafkaError.TOPIC_ALREADY_EXISTS:
                    raise clients.explain(error, f"create topic {name}")
                elif lacking := new_topic(settings, wanted[name])[1].keys() - config.keys():
                    advice.setdefault(wanted[name], _untuned(name, wanted[name], lacking))
        return list(advice.values())

    def _default_batch_bytes(self) -> int:
        """The cluster's default, which must not be lowered. Our state topic shows it to any role."""
        name = self._clients.settings.state_topic
        topic = self.describe([name]).get(name)
        return int(topic.config["max.message.bytes"]) if topic else 0


def _untuned(name: str, purpose: Purpose, lacking: Iterable[str]) -> Advice:
    return Advice(
        f"the cluster refuses {', '.join(sorted(lacking))}, so topics such as {name} get its defaults",
        why="Each start reads this topic whole, and takes longer until the cluster compacts it."
        if purpose is Purpose.STATE
        else "A consumer that is away for longer than the cluster's delete.retention.ms can miss deletes.",
    )


_REFUSED_CONFIG = (KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG, KafkaError.INVALID_REQUEST)
_RELEVANT = ("cleanup.policy", "max.message.bytes", "min.insync.replicas", "unclean.leader.election.enable")
# What a broker answers for a moment after a topic is created, or its leader changes.
_LEADERLESS = (
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.REPLICA_NOT_AVAILABLE,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.FENCED_LEADER_EPOCH,
)


def _layout(topic: TopicDescription) -> Layout:
    return Layout(str(topic.topic_id), len(topic.partitions))


def missing_topic(name: str) -> SetupError:
    return SetupError(
        f"topic {name} does not exist",
        fix="create it as `walferry doctor` shows, or set WALFERRY_CREATE_TOPICS=true",
        reason="topic",
    )


def _chunks(names: Iterable[str], size: int = _TOPICS_FOR_EACH_REQUEST) -> Iterator[list[str]]:
    unique = list(dict.fromkeys(names))
    for start in range(0, len(unique), size):
        yield unique[start : start + size]
