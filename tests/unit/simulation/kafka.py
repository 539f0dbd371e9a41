"""A model of Kafka: partitions, transactions, and topics that refuse records."""

import json
import zlib
from dataclasses import dataclass, field

from tests.unit.simulation.promises import require
from walferry.errors import SetupError
from walferry.state.checkpoint import Checkpoint
from walferry.state.table_state import STATE_JSON

ROOMY = 1 << 20
EVENTS = "shop.events"
"""The topic of every outbox."""


class Crash(Exception):
    """The daemon is killed."""


def partition_of(key, partitions):
    return zlib.crc32(key) % partitions if key else 0


@dataclass(eq=False)
class Topic:
    partitions: int = 1
    size_limit: int = ROOMY
    rejects: bool = False
    records: list[tuple[int, bytes | None, bytes | None]] = field(default_factory=list)
    """Partition, key and value, of those that are committed."""
    firsts: dict[int, int] = field(default_factory=dict)
    """For a partition whose oldest records were deleted, the place in `records` where the others begin."""

    def kept(self, start=0):
        """Each record that has not been deleted, after its place in `records`."""
        numbered = enumerate(self.records[start:], start)
        return [(offset, *record) for offset, record in numbered if offset >= self.firsts.get(record[0], 0)]


@dataclass
class Kafka:
    topics: dict[str, Topic]
    state: dict[str, bytes] = field(default_factory=dict)
    requests: list = field(default_factory=list)
    _parsed: dict = field(default_factory=dict)

    def store(self, records):
        for _, key, value, _ in records:
            if value:
                self.state[key.decode()] = value
            else:
                self.state.pop(key.decode(), None)
            if (oid := key.partition(b":")[2]).isdigit():
                self._parsed.pop(int(oid), None)
        checkpoint = Checkpoint.parse(self.state, self._parsed)
        self._parsed = dict(checkpoint.tables)
        return checkpoint


@dataclass
class Committed:
    """One transaction in a run's story. It is put into words only if the story is told."""

    records: list
    checkpoint: Checkpoint

    def __str__(self):
        lines = [f"Kafka commits at {self.checkpoint.pipeline_state.position}"]
        for topic, _, _, value in self.records:
            if topic == EVENTS:
                lines.append(f"{topic} {value[:12]}")
            elif "op" in (fields := json.loads(value or "{}")):
                row, source = fields["after"] or fields["before"], fields["source"]
                lines.append(f"{topic} {fields['op']} {row!s:.60} xid={source['txId']} lsn={source['lsn']}")
        for state in self.checkpoint.tables.values():
            told = STATE_JSON.dump_json(state, exclude={"definition"}, exclude_defaults=True).decode()
            lines.append(f"{state.name}: {told:.400}")
        return "\n    ".join(lines)


class Producer:
    """Stands in for `Publisher`. It goes by the partitions that the topics had when it was made."""

    round_trip_seconds = 0

    def __init__(self, world):
        self.uncommitted_topics = set()
        self.rejected_topic = None
        self.longest_batch_seconds = world.scenario.longest_batch_seconds
        self._world, self._open = world, []
        self._partitions = {name: topic.partitions for name, topic in world.kafka.topics.items()}

    def send(self, records):
        for record in records:
            partitions = self._partitions[record[0]]
            is_current = partitions == self._world.kafka.topics[record[0]].partitions
            require(is_current, "only a new producer writes to a topic that was changed", record[0])
            topic, key, value, _ = record
            fits = len(key or b"") + len(value or b"") <= self._world.kafka.topics[topic].size_limit
            require(fits, "no record is sent that is too large for its topic", topic)
            self.uncommitted_topics.add(topic)
            self._open.append((topic, partition_of(key, partitions), key, value))

    def poll(self):
        pass

    def await_registration(self):
        return False

    def commit(self, checkpoint):
        world, topics = self._world, self._world.kafka.topics
        for name in sorted(self.uncommitted_topics):
            if topics[name].rejects:
                self.rejected_topic = name
                raise SetupError(f"topic {name} refuses records", reason="rights")
        world.maybe_crash()
        for topic, *record in self._open:
            topics[topic].records.append(tuple(record))
        stored = world.kafka.store(checkpoint)
        world.write(Committed(self._open, stored))
        world.audit.take(self._open, stored, world.daemon.faults.just_given_up)
        self._open = []
        self.uncommitted_topics.clear()
        world.maybe_crash()
