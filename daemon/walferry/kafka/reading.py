"""Reading a topic's committed records."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Self

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from walferry.errors import OutageError
from walferry.kafka.clients import Clients
from walferry.kafka.topics import Layout, Topics

__all__ = ["Message", "TopicReader", "UncommittedReader", "read_small_topics"]

_PATIENCE_SECONDS = 120  # a dead producer's open transaction must time out within it
_QUIET_SECONDS = 0.5
_FEW_RECORDS = 1000
_SMALL_TOPICS_SECONDS = 2
_NEEDLESS = (KafkaError.GROUP_AUTHORIZATION_FAILED,)  # we join no group


class TopicReader:
    """A reader of all the partitions of one topic. Each read goes on where the last one stopped."""

    def __init__(
        self, clients: Clients, topic: str, layout: Layout, start: int = 0, wait_ms: int = 10
    ) -> None:
        self._clients, self._topic, self._layout = clients, topic, layout
        self._reached = dict.fromkeys(range(layout.partitions), start)
        self._wait_ms = wait_ms
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._cleanup.close()

    @cached_property
    def _consumer(self) -> Consumer:
        """It is opened by the first read."""
        consumer = self._clients.consumer(self._wait_ms)
        self._cleanup.callback(consumer.close)
        # An offset that has expired falls back to the first. Asking for the first costs half a second.
        consumer.assign([TopicPartition(self._topic, *start) for start in self._reached.items()])
        return consumer

    def ends(self, *, settled: bool = False) -> dict[int, int]:
        return Topics(self._clients).offsets({self._topic: self._layout}, settled=settled)[self._topic]

    def to_end(self, *, settled: bool = False) -> Iterator[list[Message]]:
        """Everything written by now. Unless `settled`, that means waiting for open transactions."""
        ends = self.ends(settled=settled)
        progressed = time.monotonic()
        while self._is_before(ends):
            if messages := self.poll(0.01):
                progressed = time.monotonic()
                yield messages
            elif time.monotonic() - progressed > _PATIENCE_SECONDS:
                raise OutageError(f"topic {self._topic} could not be read to its end", reason="kafka")

    def poll(self, seconds: float) -> list[Message]:
        records = []
        for message in self._consumer.consume(2500, seconds):
            if (error := message.error()) is None:
                records.append(message)
            elif error.code() == KafkaError._PARTITION_EOF:
                self._note(message, 0)
            elif error.code() not in _NEEDLESS:
                raise self._clients.explain(error, f"read topic {self._topic}")
        for last in {message.partition(): message for message in records}.values():
            self._note(last, 1)
        self._clients.check()
        return records

    def _is_before(self, ends: Mapping[int, int]) -> bool:
        """The position passes a transaction's marker at once, a whole fetch before the end is reported."""
        short = [
            TopicPartition(self._topic, number) for number, end in ends.items() if self._reached[number] < end
        ]
        return (
            any(each.offset < ends[each.partition] for each in self._consumer.position(short))
            if short
            else False
        )

    def _note(self, message: Message, past: int) -> None:
        partition = message.partition() or 0
        self._reached[partition] = max(self._reached[partition], (message.offset() or 0) + past)


class UncommittedReader:
    """Reads other pipelines' topics, which have one partition and may be deleted or closed to us.

    It waits for no transaction, so it also gives the records of open and of aborted ones.
    """

    def __init__(self, clients: Clients) -> None:
        self.denied: set[str] = set()
        """The topics that the last read was not allowed to read."""
        self._clients = clients

    def to_end(self, starts: Mapping[str, int]) -> Iterator[Message]:
        """Each topic's records from the given offset to its present end."""
        self.denied = set()
        if not starts:
            return
        clients, unread = self._clients, set(starts)
        consumer = clients.consumer(10, {"isolation.level": "read_uncommitted"})
        try:
            consumer.assign([TopicPartition(topic, 0, offset) for topic, offset in starts.items()])
            progressed = looked = time.monotonic()
            while unread:
                for message in consumer.consume(2500, 0.01):
                    if (topic := message.topic() or "") not in unread:
                        continue
                    if (error := message.error()) is None:
                        progressed = time.monotonic()
                        yield message
                    elif error.code() == KafkaError._PARTITION_EOF:
                        unread.remove(topic)
                    elif error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                        unread.remove(topic)
                        self.denied.add(topic)
                clients.check()
                clients.watchdog.beat("reading other pipelines' checkpoints")
                if time.monotonic() - max(progressed, looked) > _QUIET_SECONDS:
                    unread, looked = set(Topics(clients).layouts(unread)), time.monotonic()
                if unread and time.monotonic() - progressed > clients.request_seconds:
                    raise OutageError(f"topic {min(unread)} could not be read to its end", reason="kafka")
        finally:
            consumer.close()


def read_small_topics(
    clients: Clients, layouts: Mapping[str, Layout], most_bytes: int
) -> dict[str, list[Message]]:
    """All the records of those topics that have few, with one consumer and a few requests for all of them.

    A topic is left out if its records turn out large, or if an open transaction hides its end for long.
    """
    ends = Topics(clients).offsets(layouts)
    found: dict[str, list[Message]] = {name: [] for name in ends if sum(ends[name].values()) <= _FEW_RECORDS}
    unread = {(name, number) for name in found for number, end in ends[name].items() if end}
    if not unread:
        return found
    size, progressed = 0, time.monotonic()
    with closing(clients.consumer(10)) as consumer:
        consumer.assign([TopicPartition(name, number, 0) for name, number in unread])
        while unread and size < most_bytes and time.monotonic() - progressed < _SMALL_TOPICS_SECONDS:
            for message in consumer.consume(100, 0.01):
                name, number, error = message.topic() or "", message.partition() or 0, message.error()
                progressed = time.monotonic()
                if error is None:
                    found[name].append(message)
                    size += len(message)
                elif error.code() == KafkaError._PARTITION_EOF:
                    if (message.offset() or 0) >= ends[name][number]:
                        unread.discard((name, number))
                elif error.code() not in _NEEDLESS:
                    raise clients.explain(error, f"read topic {name}")
            clients.check()
    unfinished = {name for name, _ in unread}
    return {name: messages for name, messages in found.items() if name not in unfinished}
