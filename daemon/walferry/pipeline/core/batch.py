"""The records since the last commit, which are one Kafka transaction."""

from collections import Counter

from walferry.clock import Clock
from walferry.kafka.publisher import Publisher
from walferry.records import Record
from walferry.state.checkpoint import PipelineState

_BACKLOG_SECONDS = 0.5  # how long a batch grows while more is waiting
_SECONDS_FOR_EACH_TOPIC = 0.01  # or longer, since each topic in a transaction costs the broker a millisecond
_BACKLOG_ROUND_TRIPS = 80  # or longer, since the loop stands still for the four or five of a commit

Keys = set[bytes | None]


class Batch:
    """Hands records to the producer, and keeps what the next commit must know of them."""

    def __init__(self, publisher: Publisher, pipeline_state: PipelineState, clock: Clock) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()
        self.commit_times: list[float] = []
        """When the source committed each transaction in it."""
        self._publisher, self._pipeline_state, self._clock = publisher, pipeline_state, clock
        self._opened_at: float | None = None
        self._changed_at: float | None = None
        self._collectors: dict[str, list[Keys]] = {}

    @property
    def has_records(self) -> bool:
        return self._opened_at is not None

    @property
    def age(self) -> float:
        return 0 if self._opened_at is None else self._clock.monotonic() - self._opened_at

    @property
    def age_of_changes(self) -> float:
        """For how long the first streamed record in it has waited."""
        return 0 if self._changed_at is None else self._clock.monotonic() - self._changed_at

    @property
    def is_full(self) -> bool:
        """Well before it is overdue, so that only a long transaction is ever committed in parts."""
        wanted = max(
            _BACKLOG_SECONDS,
            len(self._publisher.uncommitted_topics) * _SECONDS_FOR_EACH_TOPIC,
            self._publisher.round_trip_seconds * _BACKLOG_ROUND_TRIPS,
        )
        return self.age >= min(wanted, self._publisher.longest_batch_seconds * 2 / 3)

    @property
    def is_overdue(self) -> bool:
        """Kafka's transaction timeout is near, so it must be committed even at an awkward moment."""
        return self.age >= self._publisher.longest_batch_seconds

    def has_records_for(self, topic: str) -> bool:
        return topic in self._publisher.uncommitted_topics

    def add(self, records: list[Record]) -> None:
        if not records:
            return
        self._opened_at = self._opened_at or self._clock.monotonic()
        self._publisher.send(records)

    def add_to_partition(self, partition: int, records: list[Record]) -> None:
        self._opened_at = self._opened_at or self._clock.monotonic()
        self._publisher.send_to(partition, records)

    def add_changes(self, records: list[Record]) -> None:
        """For the records of a stream, whose keys a copy or a sweep may have to leave alone."""
        if not records:
            return
        for topic, collectors in self._collectors.items():
            keys = [record[1] for record in records if record[0] == topic]
            for collected in collectors:
                collected.update(keys)
        self.add(records)
        self._changed_at = self._changed_at or self._clock.monotonic()

    def collect_keys(self, topic: str) -> Keys:
        """A set that gains each key that a stream publishes to this topic, until it is released."""
        self._collectors.setdefault(topic, []).append(set())
        return self._collectors[topic][-1]

    def release(self, topic: str, keys: Keys) -> None:
        if others := [each for each in self._collectors.pop(topic, ()) if each is not keys]:
            self._collectors[topic] = others

    def note_read(self, lsn: int) -> None:
        """The next records hold values that were read from tables, before this flushed position."""
        self._pipeline_state.read_lsn = max(self._pipeline_state.read_lsn, lsn)

    def note_landing(self, lsn: int) -> None:
        """Copied rows or swept keys carry this position, so later changes must be lifted above it."""
        self._pipeline_state.floor = max(self._pipeline_state.floor, lsn)

    def clear(self) -> None:
        self._opened_at = self._changed_at = None
        self.counts.clear()
        self.commit_times.clear()
