"""The `tail` command."""

import os
import sys
from contextlib import closing
from typing import Annotated

import typer

from walferry import settings
from walferry.cli.terminal import printable, say
from walferry.errors import SetupError
from walferry.kafka.clients import Clients
from walferry.kafka.partitions import PartitionReader
from walferry.kafka.registry import RegistryReader
from walferry.kafka.topics import Topics
from walferry.pipeline.planning import named_oids
from walferry.records.formats.store import SchemaStore
from walferry.state.checkpoint import Checkpoint
from walferry.state.reader import CheckpointReader
from walferry.tail.reading import TopicTail
from walferry.tail.records import RecordDecoder, RecordFilter, TailSettings
from walferry.watchdog import Watchdog

_LOOK_SECONDS = 2  # how often it looks whether the table has another topic, or the topic more partitions


def tail(
    table: Annotated[str, typer.Argument(help="A table as schema.table, or one of the pipeline's topics.")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing new records.")] = False,
    key: Annotated[
        str | None, typer.Option(help="""Only this key's records: 7, or 7,2, or id=7, or '{"id":7}'.""")
    ] = None,
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=0, max=100_000, help="How many of the latest to print.")
    ] = 10,
) -> None:
    """Print a table's latest committed records as lines of JSON, oldest first. Needs no PostgreSQL."""
    loaded = settings.load(os.environ, TailSettings)
    clients = Clients(loaded, Watchdog(loaded.stall_seconds))
    with closing(clients), CheckpointReader(clients) as checkpoints:
        checkpoint = _checkpoint(checkpoints, loaded)
        oid = _oid_of(table, checkpoint)
        topic = table if oid is None else _topic_of(oid, checkpoint)
        layout = Topics(clients).layouts([topic]).get(topic)
        if layout is None:
            raise SetupError(f"topic {topic} does not exist", fix="see `walferry status` for the cause")
        decoder = _decoder(
            loaded, clients, is_of_a_table=oid is not None or _tables_in(topic, checkpoint) != {}
        )
        chosen = RecordFilter(decoder, loaded, key)
        _tell_tables_apart(chosen, oid, checkpoint)

        with closing(PartitionReader(clients)) as reader:
            end = TopicTail(clients, reader, chosen.admits)
            latest = end.latest(topic, layout, limit)
            for message in latest:
                say(decoder.line(message))
            if limit and not latest:
                _note(_why_nothing(topic, chosen))
            while follow:
                for message in end.news(_LOOK_SECONDS):
                    say(decoder.line(message))
                checkpoint = _checkpoint(checkpoints, loaded)
                if oid is not None and oid not in checkpoint.tables:
                    raise SetupError(f"the pipeline no longer carries table {table}")
                topic = topic if oid is None else _topic_of(oid, checkpoint)
                _tell_tables_apart(chosen, oid, checkpoint)
                if layout := Topics(clients).layouts([topic]).get(topic):
                    end.follow(topic, layout)


def _checkpoint(checkpoints: CheckpointReader, loaded: TailSettings) -> Checkpoint:
    checkpoint = checkpoints.read()
    if checkpoint is None:
        raise SetupError(
            f"no pipeline named {loaded.name} has published to this cluster",
            fix="start `walferry run`, or give the pipeline's name in WALFERRY_NAME",
        )
    return checkpoint


def _oid_of(name: str, checkpoint: Checkpoint) -> int | None:
    """None for a topic's name. Of two tables with one name, it takes the one that has not gone."""
    gone_first = sorted(checkpoint.tables.items(), key=lambda entry: entry[1].gone_at is None)
    names = {oid: state.name for oid, state in gone_first}
    if name in checkpoint.owned_topics and name not in names.values():
        return None
    [oid] = named_oids(names, [name])
    return oid


def _topic_of(oid: int, checkpoint: Checkpoint) -> str:
    definition = checkpoint.tables[oid].definition
    if definition.topic:
        return definition.topic
    if definition.is_outbox:
        of_events = [topic for topic in sorted(checkpoint.topics) if not _tables_in(topic, checkpoint)]
        raise SetupError(
            f"the rows of table {definition.name} choose their own topics",
            fix=f"name a topic instead. So far there are: {', '.join(of_events) or 'none'}",
        )
    raise SetupError(f"table {definition.name} has no topic", fix="see `walferry status` for the cause")


def _tables_in(topic: str | None, checkpoint: Checkpoint) -> dict[int, str]:
    return {oid: state.name for oid, state in checkpoint.tables.items() if state.definition.topic == topic}


def _tell_tables_apart(chosen: RecordFilter, oid: int | None, checkpoint: Checkpoint) -> None:
    if oid is not None:
        state = checkpoint.tables[oid]
        sharing = set(_tables_in(state.definition.topic, checkpoint).values())
        chosen.share_topic(state.name, sharing - {state.name})


def _decoder(loaded: TailSettings, clients: Clients, *, is_of_a_table: bool) -> RecordDecoder:
    registry = None
    if loaded.schema_registry_url:
        registry = RegistryReader(loaded, SchemaStore(), clients.watchdog.sleep)
    if is_of_a_table or not loaded.outbox_tables:
        return RecordDecoder(registry, loaded.key_format, loaded.format)
    return RecordDecoder(registry, loaded.outbox_key_format, loaded.outbox_format)


def _why_nothing(topic: str, chosen: RecordFilter) -> str:
    if chosen.other_key:
        return f"No record in topic {topic} has that key. Its keys look like {chosen.other_key}."
    return f"Topic {topic} has no such records yet."


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)
