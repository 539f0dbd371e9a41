"""Whether another program's records in our topics, past or future, would clash with ours."""

from collections.abc import Iterable, Iterator

from psycopg import sql

from walferry.errors import Advice, SetupError
from walferry.kafka.reading import TopicReader
from walferry.kafka.topics import Layout, partition_of
from walferry.pipeline.servers import Servers
from walferry.pipeline.servers.destinations import owned_topic_error
from walferry.postgres.catalog import SourceTable
from walferry.records import Plan
from walferry.replication.copying import copy_lines, select_rows

_SAMPLE = 2000
_FIX = (
    "use the settings that `walferry import-debezium` prints for the connector that wrote it,"
    " or choose another WALFERRY_TOPIC_PREFIX"
)


def check_sole_writer(servers: Servers, plans: Iterable[Plan]) -> Iterator[SetupError | Advice]:
    """Checks that no other pipeline has one of these tables' topics."""
    neighbours = servers.neighbours
    for topic, holder in sorted(neighbours.holders({plan.topic for plan in plans if plan.topic}).items()):
        yield owned_topic_error(topic, holder)
    yield from neighbours.blind_spots() or neighbours.hidden_pipelines()


def check_sample(
    servers: Servers, source: SourceTable, plan: Plan, layout: Layout
) -> Iterator[SetupError | Advice]:
    """Checks that a topic's existing records have the keys, partitions and format that ours would have."""
    keys_by_row, misplaced, unreadable = _sample_topic(servers, plan, layout)
    matched = rekeyed = 0
    for leaf in source.published.leaves[:1]:
        query = sql.SQL("{} LIMIT {}").format(select_rows(source.published, leaf), _SAMPLE)
        for lines in copy_lines(servers.sql, query):
            for _, key, value, _ in plan.copied(lines, 0):
                theirs = keys_by_row.get(hash(repr(plan.row(value))))
                matched += theirs is not None and key in theirs
                rekeyed += theirs is not None and key not in theirs
    faults = {
        f"{misplaced} sampled keys are not in the partition that walferry would choose": misplaced,
        f"{rekeyed} sampled rows have other key bytes than walferry would give them": rekeyed > matched,
        f"{unreadable} sampled records are in another format than walferry would write": unreadable,
    }
    for fault in (fault for fault, found in faults.items() if found):
        yield SetupError(
            f"topic {plan.topic} has records already, and {fault}",
            why="Consumers would see two versions of a row, or records that they cannot read.",
            fix=_FIX,
            reason="topic",
        )
    if not matched and not any(faults.values()) and keys_by_row:
        yield Advice(
            f"topic {plan.topic} has records already, and no sampled one equals a row of {plan.table}",
            fix=f"run `walferry verify` to compare them all; if values are encoded differently, {_FIX}",
        )


def _sample_topic(servers: Servers, plan: Plan, layout: Layout) -> tuple[dict[int, set[bytes]], int, int]:
    keys_by_row: dict[int, set[bytes]] = {}
    seen = misplaced = unreadable = 0
    with TopicReader(servers.clients, plan.topic or "", layout) as reader:
        for messages in reader.to_end(settled=True):
            for message in messages:
                if (key := message.key()) is None or not plan.owns(key):
                    continue
                misplaced += partition_of(key, layout.partitions) != message.partition()
                try:
                    if (row := plan.row(message.value())) is not None:
                        keys_by_row.setdefault(hash(repr(row)), set()).add(key)
                except ValueError:
                    unreadable += 1
            if (seen := seen + len(messages)) >= _SAMPLE:
                break
    return keys_by_row, misplaced, unreadable
