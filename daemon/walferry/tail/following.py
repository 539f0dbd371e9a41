"""Finds a table's topic, and gives its latest records and then its new ones, as lines."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from functools import partial

from walferry import settings
from walferry.consumer.cluster import KafkaCluster
from walferry.errors import SetupError
from walferry.kafka.clients import Clients
from walferry.kafka.partitions import PartitionReader
from walferry.kafka.reading import Message
from walferry.kafka.registry import RegistryReader
from walferry.pipeline.servers.planning import named_oids
from walferry.records.formats.store import SchemaStore
from walferry.state.checkpoint import Checkpoint
from walferry.state.reader import CheckpointReader
from walferry.tail.reading import TopicTail
from walferry.tail.records import RecordDecoder, RecordFilter, TailSettings
from walferry.tail.rows import DecodedRows
from walferry.tail.tables import Location, location_of_table, location_of_topic
from walferry.watchdog import Watchdog

_LOOK_SECONDS = 2  # how often it looks whether the table has another topic, or the topic more partitions


def print_records(
    table: str,
    key: str | None,
    limit: int,
    *,
    follow: bool,
    say: Callable[[str], None],
    remark: Callable[[str], None],
) -> None:
    """`say` takes each record's line, and `remark` the reason why there is none."""
    loaded = settings.load(os.environ, TailSettings)
    watchdog = Watchdog(loaded.stall_seconds)
    with ExitStack() as stack:
        clients = stack.enter_context(closing(Clients(loaded, watchdog)))
        checkpoints = stack.enter_context(CheckpointReader(clients))
        checkpoint = _checkpoint(checkpoints, loaded)
        locate = _locator(table, checkpoint)
        location = locate(checkpoint)
        decoder = _decoder(loaded, location, watchdog)
        chosen = RecordFilter(decoder, loaded, key)
        chosen.move_to(location)
        rows = None
        if schema_topic := checkpoint.pipeline_state.schema_topic:
            cluster = stack.enter_context(closing(KafkaCluster(loaded, watchdog)))
            rows = DecodedRows(cluster, loaded.name, schema_topic)
        end = TopicTail(clients, stack.enter_context(closing(PartitionReader(clients))), chosen.admits)

        def show(messages: Iterable[Message]) -> None:
            for message in messages:
                say(decoder.line(message, rows.row(message) if rows else None))

        latest = end.latest(location.topic, limit)
        show(latest)
        if limit and not latest:
            remark(_why_nothing(location.topic, chosen))
        while follow:
            show(end.news(_LOOK_SECONDS))
            location = locate(_checkpoint(checkpoints, loaded))
            chosen.move_to(location)
            end.follow(location.topic)


def _checkpoint(checkpoints: CheckpointReader, loaded: TailSettings) -> Checkpoint:
    checkpoint = checkpoints.read()
    if checkpoint is None:
        raise SetupError(
            f"no pipeline named {loaded.name} has published to this cluster",
            fix="start `walferry run`, or give the pipeline's name in WALFERRY_NAME",
        )
    return checkpoint


def _locator(name: str, checkpoint: Checkpoint) -> Callable[[Checkpoint], Location]:
    """It goes with a renamed table. Of two tables with one name, it takes the one that has not gone."""
    gone_first = sorted(checkpoint.tables.items(), key=lambda entry: entry[1].gone_at is None)
    names = {oid: state.name for oid, state in gone_first}
    if name in checkpoint.owned_topics and name not in names.values():
        return partial(location_of_topic, name)
    [oid] = named_oids(names, [name])
    return partial(location_of_table, oid)


def _decoder(loaded: TailSettings, location: Location, watchdog: Watchdog) -> RecordDecoder:
    registry = RegistryReader(loaded, SchemaStore(), watchdog.sleep) if loaded.schema_registry_url else None
    if location.tables or not loaded.outbox_tables:
        return RecordDecoder(registry, loaded.key_format, loaded.format)
    return RecordDecoder(registry, loaded.outbox_key_format, loaded.outbox_format)


def _why_nothing(topic: str, chosen: RecordFilter) -> str:
    if chosen.other_key:
        return f"No record in topic {topic} has that key. Its keys look like {chosen.other_key}."
    return f"Topic {topic} has no such records yet."
