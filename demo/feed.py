"""A plain Kafka consumer that follows the shop's topics, and prints their records in brief."""

import json
from collections.abc import Iterator, Sequence

from confluent_kafka import KafkaException, Message, TopicPartition
from rich.text import Text

from tests.support.kafka import KafkaClient

OPERATIONS = {
    "r": ("copy", "blue"),
    "c": ("insert", "green"),
    "u": ("update", "yellow"),
    "d": ("delete", "red"),
    "t": ("truncate", "red"),
}


class Feed:
    """Starts at the present end of `topics`, and at the beginning of any data topic that appears later."""

    def __init__(self, kafka: KafkaClient, prefix: str, topics: Sequence[str]) -> None:
        self._kafka = kafka
        self._prefix = prefix
        self._topics = set(topics)
        self._consumer = kafka.consumer()
        ends = [TopicPartition(topic, *end) for topic in topics for end in kafka.end_offsets(topic).items()]
        self._consumer.assign(ends)

    def close(self) -> None:
        self._consumer.close()

    def poll(self) -> list[Message]:
        messages = self._consumer.consume(100, 0.1)
        for message in messages:
            if message.error():
                raise KafkaException(message.error())
        return messages

    def follow(self) -> Iterator[Message]:
        while True:
            self._add_new_topics()
            yield from self.poll()

    def _add_new_topics(self) -> None:
        for topic, metadata in self._kafka.topics().items():
            is_data = topic.startswith(self._prefix) and topic.count(".") >= 2
            if is_data and topic not in self._topics:
                self._topics.add(topic)
                self._consumer.incremental_assign([TopicPartition(topic, n) for n in metadata.partitions])


def brief(message: Message) -> Text:
    key = (message.key() or b"no key").decode()
    if message.value() is None:
        operation, colour, row = "tombstone", "dim", ""
    else:
        envelope = json.loads(message.value())
        operation, colour = OPERATIONS[envelope["op"]]
        row = json.dumps(envelope["after"]) if envelope.get("after") else ""
    return Text.assemble("    ", (f"{operation:10}", colour), (f"{message.topic()} ", "dim"), f"{key} {row}")
