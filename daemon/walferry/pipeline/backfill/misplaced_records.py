"""Records that lie in another partition than their key's, as after a topic has gained partitions.

Kafka gives such a record no order against its key's later ones, so a consumer may take it for the last. That
goes for a tombstone too. The only cure is to delete it, together with all before it in its partition.
"""

from collections.abc import Mapping

from walferry.errors import SetupError
from walferry.kafka.clients import Clients
from walferry.kafka.reading import TopicReader
from walferry.kafka.record_deletion import allow_deletion, delete_records, restore_compaction
from walferry.kafka.topics import Layout, Topics, partition_of
from walferry.state.notes import Note


def misplaced_ends(clients: Clients, topic: str, layout: Layout) -> dict[int, int]:
    """The offset after the last misplaced record, for each partition that has one."""
    ends = {}
    with TopicReader(clients, topic, layout) as reader:
        for messages in reader.to_end():
            for message in messages:
                key, partition = message.key(), message.partition() or 0
                if key is not None and partition_of(key, layout.partitions) != partition:
                    ends[partition] = (message.offset() or 0) + 1
    return ends


def delete_misplaced(clients: Clients, topic: str, ends: Mapping[int, int]) -> None:
    try:
        described = Topics(clients).describe([topic]).get(topic)
        if described and not described.expires:
            _delete_from_compacted(clients, topic, ends)
        else:
            delete_records(clients, topic, ends)
    except SetupError as refusal:
        if refusal.reason == "sign_in":
            raise
        raise SetupError(
            refusal.what,
            why="The topic has records in other partitions than their keys', which mislead a new consumer.",
            fix=f"grant Delete and AlterConfigs on topic {topic}. Or run `walferry pause --discard` for its"
            " tables, delete the topic, create it as you want it, and run `walferry resume`",
            reason="topic",
        ) from refusal


def _delete_from_compacted(clients: Clients, topic: str, ends: Mapping[int, int]) -> None:
    """The note has the next attempt restore the policy after a crash, or the topic's rows would expire."""
    Note.POLICY.write(clients, [topic])
    try:
        allow_deletion(clients, topic)
    except SetupError:
        Note.POLICY.remove(clients, [topic])
        raise
    try:
        delete_records(clients, topic, ends)
    finally:
        restore_compaction(clients, topic)
        Note.POLICY.remove(clients, [topic])
