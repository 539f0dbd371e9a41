"""How many bytes the producer may put in one request for one partition.

librdkafka's transactional producer has only one such request under way for each partition. So a partition
gets no more than one of them in each round trip, which limits the rate once Kafka is far away. The size is
the same for all topics, so it can be raised only if each of them takes it.
"""

import time
from collections.abc import Mapping

from walferry.kafka.publisher import BATCH_BYTES, LARGE_BATCH_BYTES
from walferry.kafka.topics import Purpose, Topic
from walferry.pipeline.servers import Servers

_FAR_SECONDS = 0.008
_TRIES = 3


def fitting_batch_bytes(
    servers: Servers, purposes: Mapping[str, Purpose], topics: Mapping[str, Topic]
) -> int:
    """`topics` are those that exist. A later topic that takes less ends the attempt, and lowers the size."""
    if servers.settings.rows_choose_topics or not all_take_large_batches(purposes, topics):
        return BATCH_BYTES
    return LARGE_BATCH_BYTES if _is_far(servers) else BATCH_BYTES


def all_take_large_batches(purposes: Mapping[str, Purpose], topics: Mapping[str, Topic]) -> bool:
    """The pipeline's own topics need not. A new topic for rows is created with room for them."""
    return all(
        topics[name].size_limit >= LARGE_BATCH_BYTES if name in topics else purpose.holds_rows
        for name, purpose in purposes.items()
        if not purpose.is_own
    )


def _is_far(servers: Servers) -> bool:
    for _ in range(_TRIES):
        started = time.monotonic()
        servers.topics.layouts([servers.settings.state_topic])
        if time.monotonic() - started < _FAR_SECONDS:
            return False
    return True
