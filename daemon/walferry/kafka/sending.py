"""Writing a few records outside any transaction, and waiting until Kafka has them."""

from collections.abc import Iterable

from confluent_kafka import KafkaError, Message

from walferry.kafka.clients import Clients

# The user's limits are meant for the stream. These records are in memory already.
_UNBOUNDED_QUEUE = {"queue.buffering.max.messages": 0, "queue.buffering.max.kbytes": 2**31 - 1}


def send_now(
    clients: Clients,
    topic: str,
    entries: Iterable[tuple[bytes | None, bytes | None]],
    *,
    may_repeat: bool = False,
) -> int:
    """Writes these keys and values to a topic that has one partition. Returns the last one's offset.

    `may_repeat` spares the half second that a new idempotent producer waits for its id.
    """
    reports: list[tuple[KafkaError | None, Message]] = []
    producer = clients.producer(
        {"message.timeout.ms": 30_000, "compression.type": "lz4"},
        {"enable.idempotence": not may_repeat, "acks": "all", "max.in.flight": 1, **_UNBOUNDED_QUEUE},
    )
    for key, value in entries:
        producer.produce(topic, value, key, on_delivery=lambda *report: reports.append(report))
    while producer.flush(0.2):
        clients.check()
    for error, _ in reports:
        if error:
            raise clients.explain(error, f"write to topic {topic}")
    return reports[-1][1].offset() or 0
