"""Deleting the oldest records of a topic's partitions.

Kafka does that only where cleanup.policy includes `delete`, so a compacted topic gets it for a moment.
"""

import time
from collections.abc import Mapping

from confluent_kafka import KafkaError, TopicPartition
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ResourceType,
)

from walferry.kafka.clients import Clients

_ANNOUNCEMENT_SECONDS = 30  # until every broker knows of the new policy


def allow_deletion(clients: Clients, topic: str) -> None:
    _set_policy(clients, topic, "compact,delete")


def restore_compaction(clients: Clients, topic: str) -> None:
    _set_policy(clients, topic, "compact")


def delete_records(clients: Clients, topic: str, ends: Mapping[int, int]) -> None:
    """Deletes what lies before the given offset of each partition."""
    deadline = time.monotonic() + _ANNOUNCEMENT_SECONDS
    for partition, end in ends.items():
        while True:
            [future] = clients.admin.delete_records(
                [TopicPartition(topic, partition, end)], request_timeout=clients.request_seconds
            ).values()
            if (error := clients.wait(future)) is None:
                break
            if error.code() != KafkaError.POLICY_VIOLATION or time.monotonic() > deadline:
                raise clients.explain(error, f"delete records of topic {topic}")
            clients.watchdog.sleep(0.05)


def _set_policy(clients: Clients, topic: str, policy: str) -> None:
    entry = ConfigEntry("cleanup.policy", policy, incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource(ResourceType.TOPIC, topic, incremental_configs=[entry])
    future = clients.admin.incremental_alter_configs([resource], request_timeout=clients.request_seconds)
    error = clients.wait(future[resource])
    if error and error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
        raise clients.explain(error, f"set cleanup.policy={policy} on topic {topic}")
