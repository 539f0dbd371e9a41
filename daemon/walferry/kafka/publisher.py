"""The producer: sending records, and making a batch of them durable together with a checkpoint."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import itemgetter
from typing import Any, NoReturn

from confluent_kafka import KafkaError, KafkaException, Message

from walferry.errors import OutageError, WalferryError
from walferry.kafka.clients import Clients
from walferry.kafka.commit_outcomes import CommitOutcomes
from walferry.kafka.commit_pace import CommitPace
from walferry.kafka.failures import FENCING
from walferry.kafka.topic_runs import TopicRuns
from walferry.records import Record
from walferry.records.plans.oversize import LARGEST_RECORD
from walferry.records.plans.plan import TimedHeader

BATCH_BYTES = 960 * 1024  # just under the limit that brokers have by default
LARGE_BATCH_BYTES = 3 << 20
_QUEUE_KILOBYTES = 32 * 1024
# A failed transaction purges the queue. Its commit then fails with the real cause.
_PURGED = (KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT)
# What Kafka holds against one record or one topic, while it would take the records of other topics.
_FAULTS_OF_A_TOPIC = (
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_TIMESTAMP,
    KafkaError.POLICY_VIOLATION,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
)
_FEW_TOPICS = 50  # with more, records are gathered into runs
# A tombstone under this key means nothing. It adds the state topic to the transaction in the same request as
# the data's partitions, which saves the checkpoint a round trip to the coordinator.
_ENLISTING_KEY = b"committing"
_CHECKPOINT_RECORDS_AT_ONCE = 500  # memory that the queue has once taken is seldom given back
_RECORD_FRAMING_BYTES = 64
_DRAINED_SHARE = 0.75  # of a full queue, which is left when sending goes on
_DRAIN_SECONDS = 0.01
_SLICE_SECONDS = 0.2  # so that a wait notices a rejected record, or the end of the attempt


def _pieces(checkpoint: Iterable[Record]) -> Iterator[list[Record]]:
    """None is larger than `BATCH_BYTES` unless it is one record, since the state topic may take no more."""
    piece: list[Record] = []
    size = 0
    for record in checkpoint:
        record_size = len(record[1] or b"") + len(record[2] or b"") + _RECORD_FRAMING_BYTES
        if piece and (size + record_size > BATCH_BYTES or len(piece) == _CHECKPOINT_RECORDS_AT_ONCE):
            yield piece
            piece, size = [], 0
        piece.append(record)
        size += record_size
    if piece:
        yield piece


class Publisher:
    """An attempt's one producer. After any error it cannot be used again."""

    def __init__(self, clients: Clients, batch_bytes: int = BATCH_BYTES, *, transactional: bool) -> None:
        self.uncommitted_topics: set[str] = set()
        self.rejected_topic: str | None = None
        """Set before the error is raised, if Kafka refuses a record for a fault of that record or topic."""
        self._known_topics: set[str] = set()
        self._runs = TopicRuns()
        self._clients, self._transactional = clients, transactional
        self._in_transaction = False
        self._pace = CommitPace()
        self._partitions_before_joining: int | None = None
        self._rejections: list[tuple[KafkaError, str | None]] = []
        debug = clients.settings.librdkafka.get("debug")
        self._outcomes = CommitOutcomes(debug.get_secret_value() if debug else "")
        self._doubt: str | None = None
        self.batch_bytes = min(batch_bytes, clients.number("batch.size", batch_bytes))
        queue_bytes = clients.number("queue.buffering.max.kbytes", _QUEUE_KILOBYTES) * 1024
        self.largest_record = min(queue_bytes, LARGEST_RECORD)
        timeout_ms = clients.number("transaction.timeout.ms", 60_000)
        self.longest_batch_seconds = timeout_ms / 1000 / 4

        rejections = self._rejections

        def note_rejection(error: KafkaError, message: Message) -> None:
            if not rejections and not (transactional and error.code() in _PURGED):
                rejections.append((error, message.topic()))

        defaults = {
            "compression.type": "lz4",
            "linger.ms": 25,  # a commit does not wait for it
            "retry.backoff.ms": 1,  # it doubles with each retry, and also delays each transaction
            "queue.buffering.max.kbytes": _QUEUE_KILOBYTES,
            "queue.buffering.max.messages": 25_000,
        }
        fixed: dict[str, Any] = {
            "enable.idempotence": True,
            "partitioner": "murmur2_random",
            "batch.size": self.batch_bytes,
            "message.max.bytes": 1_000_000_000,  # each topic's own limit is checked before
            "delivery.report.only.error": True,
            "on_delivery": note_rejection,
        }
        if transactional:
            fixed |= {
                "transactional.id": clients.settings.transactional_id,
                "transaction.timeout.ms": timeout_ms,
                **self._outcomes.config,
            }
        self._producer = clients.producer(defaults, fixed)

    @property
    def round_trip_seconds(self) -> float:
        return self._pace.round_trip_seconds

    def fence(self) -> None:
        """Ends the previous producer: what it left open is aborted, and it can commit nothing more."""
        if self._transactional:
            self._persist(
                self._producer.init_transactions, f"{FENCING} {self._clients.settings.transactional_id}"
            )

    def send(self, records: list[Record]) -> None:
        try:
            if self._transactional and not self._in_transaction:
                self._begin()
        except KafkaException as error:
            self._fail(error.args[0], None)
        topics = set(map(itemgetter(0), records))
        self.uncommitted_topics |= topics
        self._known_topics |= topics
        if len(self._known_topics) <= _FEW_TOPICS:
            self._send_each(records)
        else:
            for run in self._runs.add(records):
                self._send_together(run)
        self.poll()

    def send_to(self, partition: int, records: Iterable[Record]) -> None:
        """Sends them without their headers, and to this partition whatever their keys."""
        self.send([])
        self._send_gathered()  # or these would overtake them
        for topic, key, value, _ in records:
            self.uncommitted_topics.add(topic)
            while True:
                try:
                    self._producer.produce(topic, value, key, partition)
                    break
                except BufferError:
                    self._make_room()
                except KafkaException as error:
                    self._fail(error.args[0], topic)

    def abort_in_state_topic(self) -> None:
        """Has Kafka write an abort marker to the state topic, which ends any transaction of ours there."""
        if self._transactional:
            self.send([(self._clients.settings.state_topic, _ENLISTING_KEY, None, None)])
            self._flush()
            self._persist(self._producer.abort_transaction, "abort")
            self._in_transaction = False
            self.uncommitted_topics.clear()

    def _begin(self) -> None:
        self._check_epoch()
        time.sleep(max(0, self._pace.rested_at - time.monotonic()))
        self._producer.begin_transaction()
        self._pace.note_begin(time.monotonic())
        self._in_transaction = True
        if self._pace.lets_changes_join:
            self._producer.produce(self._clients.settings.state_topic, None, _ENLISTING_KEY)

    def _check_epoch(self) -> None:
        if self._doubt:
            raise OutageError(
                f"a commit to Kafka succeeded only after it was sent again ({self._doubt})",
                why="The first request may still arrive, so walferry goes on under a new producer epoch.",
                reason="kafka",
            )

    def _send_each(self, records: list[Record]) -> None:
        produce = self._producer.produce
        for topic, key, value, headers in records:
            while True:
                try:
                    if headers is None and key is not None:
                        produce(topic, value, key)
                    else:
                        # With no key to order them, records keep their order by sharing a partition.
                        partition = 0 if key is None else -1
                        at = headers[0].milliseconds if headers and type(headers[0]) is TimedHeader else 0
                        # Keyword arguments would be parsed anew for each record.
                        produce(topic, value, key, partition, None, None, at, headers)  # type: ignore[arg-type]
                    break
                except BufferError:
                    self._make_room()
                except KafkaException as error:
                    self._fail(error.args[0], topic)

    def _send_together(self, run: list[Record]) -> None:
        topic = run[0][0]
        messages: list[dict[str, Any]] = [
            {"key": key, "value": value} for _, key, value, headers in run if key and not headers
        ]
        if len(messages) < len(run):
            self._send_each(run)
            return
        try:
            queued = self._producer.produce_batch(topic, messages)
        except KafkaException as error:
            self._fail(error.args[0], topic)
        if queued < len(run):
            # A full queue refuses all the rest. Any other error can leave a hole.
            refusal = next(message["_error"] for message in messages if "_error" in message)
            if refusal.code() != KafkaError._QUEUE_FULL:
                self._fail(refusal, topic)
            self._send_each(run[queued:])

    def _send_gathered(self) -> None:
        for run in self._runs.take_all():
            self._send_together(run)

    def _make_room(self) -> None:
        """Waits for room for many records. Each burst makes librdkafka go through all its partitions."""
        enough = len(self._producer) * _DRAINED_SHARE
        while self._producer.flush(_DRAIN_SECONDS) > enough:  # a poll would let the queue linger
            self.poll()
        self.poll()

    def await_registration(self) -> bool:
        """Waits while Kafka registers a new transaction's partitions. True if more may now join it."""
        seconds = self._pace.registered_at - time.monotonic()
        if not (self._in_transaction and self._pace.lets_changes_join and seconds > 0):
            return False
        self._send_gathered()
        time.sleep(seconds)
        self.poll()
        self._partitions_before_joining = self._outcomes.partitions
        return True

    def commit(self, checkpoint: Iterable[Record]) -> None:
        """The checkpoint leaves only once Kafka has the data, so nothing can commit it without them."""
        has_records, due_at = self._in_transaction, time.monotonic()
        if has_records and not self._pace.lets_changes_join:  # otherwise it went first
            self.send([(self._clients.settings.state_topic, _ENLISTING_KEY, None, None)])
        for piece in _pieces(checkpoint):
            self._flush()
            self.send(piece)
        started = time.monotonic()
        if not self._transactional:
            self._flush()
            self._pace.note_round_trip(time.monotonic() - started)
        else:
            self._send_gathered()
            self._persist(self._producer.commit_transaction, "commit")
            if has_records:  # then this took two: one for the checkpoint, and one to end the transaction
                self._pace.note_round_trip((time.monotonic() - started) / 2)
            self._in_transaction = False
            self._producer.poll(0)
            missed = self._partitions_before_joining not in (None, self._outcomes.partitions)
            self._pace.note_commit(due_at, time.monotonic(), missed=missed)
            self._partitions_before_joining = None
            # This commit stands either way, so the error waits for the next call.
            self._doubt = self._outcomes.take_doubt() if self.uncommitted_topics else None
        self.uncommitted_topics.clear()

    def _flush(self) -> None:
        self._send_gathered()
        while self._producer.flush(_SLICE_SECONDS):
            self.poll()
        self.poll()

    def poll(self) -> None:
        self._producer.poll(0)
        for error, topic in self._rejections:
            raise self._rejection(error, topic)
        self._clients.check()
        self._check_epoch()

    def _fail(self, error: KafkaError, topic: str | None) -> NoReturn:
        self.poll()  # an earlier record's rejection may be the cause
        raise self._rejection(error, topic)

    def _rejection(self, error: KafkaError, topic: str | None) -> WalferryError:
        if error.code() in _FAULTS_OF_A_TOPIC:
            self.rejected_topic = topic
        return self._clients.explain(error, f"write to topic {topic}" if topic else "write")

    def close(self) -> None:
        """An open transaction would hold consumers back until it is fenced or times out."""
        with suppress(KafkaException):  # and if Kafka does not answer, that is what ends it
            self._producer.purge(blocking=False)
            if self._in_transaction:
                self._producer.abort_transaction(1)
        del self._producer

    def _persist(self, call: Callable[[float], None], action: str) -> None:
        while True:
            try:
                return call(_SLICE_SECONDS)
            except KafkaException as failure:
                error = failure.args[0]
            if not error.fatal():  # a poll would raise it again, without its code
                self.poll()  # a rejected record often shows first as a time-out
            if not error.retriable():
                raise self._clients.explain(error, action)
