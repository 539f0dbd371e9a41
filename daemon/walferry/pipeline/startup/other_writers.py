"""Whether another program's records in our topics, past or future, would clash with ours."""

from collections.abc import Iterator, Mapping

from psycopg import sql

from walferry.errors import Advice, OutageError, SetupError
from walferry.kafka.reading import TopicReader
from walferry.kafka.topics import Layout, partition_of
from walferry.pipeline.servers import Servers
from walferry.postgres.catalog import Catalog, SourceTable
from walferry.records import Plan
from walferry.replication.copying import copy_lines, select_rows
from walferry.state.reader import read_checkpoint

_SAMPLE = 2000
_FIX = (
    "use the settings that `walferry import-debezium` prints for the connector that wrote it,"
    " or choose another WALFERRY_TOPIC_PREFIX"
)


def check_sole_writer(
    servers: Servers, catalog: Catalog, plans: Mapping[int, Plan]
) -> Iterator[SetupError | Advice]:
    """Checks that no other pipeline writes to our topics.

    Only tables with a row filter are checked, since the mistake is likely where pipelines split a table.
    """
    settings = servers.settings
    filtered = [oid for oid, source in catalog.tables.items() if source.published.row_filter]
    topics = {plan.topic for oid in filtered if (plan := plans.get(oid)) and plan.topic}
    if all(topic.startswith(f"{settings.name}.") for topic in topics):
        return
    suffix = settings.state_topic.removeprefix(settings.name)
    for state_topic in servers.topics.names():
        if not state_topic.endswith(suffix) or state_topic == settings.state_topic:
            continue
        try:
            other = read_checkpoint(servers.clients, state_topic)
        except (SetupError, OutageError) as error:
            yield Advice(f"whether another pipeline shares our topics is unknown: {error.what}")
            continue
        for topic in sorted(topics & other.topics.keys()) if other else ():
            yield SetupError(
                f"topic {topic} belongs to pipeline {state_topic.removesuffix(suffix)}",
                why="Each pipeline's sweeps would delete the other's keys.",
                fix="give this pipeline a WALFERRY_TOPIC_PREFIX of its own",
                reason="topic",
            )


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
