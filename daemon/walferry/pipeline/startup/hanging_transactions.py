"""Transactions that Kafka has left open for good, which fencing does not end.

A broker that crashes as a transaction ends can fail to write its marker to a partition. The next marker of
the same producer then decides its fate there, whatever became of it in the other partitions. So a note
calls for the tables concerned to be compared with their topics, however the transaction is ended.
"""

import time
from collections.abc import Mapping

from walferry.compare.comparison import why_incomparable
from walferry.errors import UnpublishableError
from walferry.fixes import Command, Fix, in_turn
from walferry.kafka.publisher import Publisher
from walferry.kafka.tools import abort_command
from walferry.kafka.topics import Layout
from walferry.pipeline.core.table_store import CarriedTable
from walferry.pipeline.servers import Servers
from walferry.settings import Settings
from walferry.state.checkpoint import Checkpoint
from walferry.state.notes import Note
from walferry.state.transitions import Remedy

Hanging = dict[tuple[str, int], int]
"""The offset at which the open transaction begins, by topic and partition."""


def settle_state(servers: Servers, publisher: Publisher) -> None:
    """Ends a hanging transaction in the state topic, if it is our producer's.

    It is aborted, since an older checkpoint can only repeat changes or show a gap.
    """
    layouts = servers.topics.layouts([servers.settings.state_topic])
    if _hanging(servers, layouts):
        Note.HANGING.write(servers.clients, layouts)
        publisher.abort_in_state_topic()
        _refuse(_hanging(servers, layouts))


def check_tables_settled(servers: Servers, checkpoint: Checkpoint) -> None:
    """Ending one in a table's topic would take a record there, which some consumers would read."""
    topics = {topic for state in checkpoint.tables.values() if (topic := state.definition.topic)}
    if hanging := _hanging(servers, servers.topics.layouts(topics & checkpoint.topics.keys())):
        Note.HANGING.write(servers.clients, {topic for topic, _ in hanging})
        _refuse(hanging)


def remedy_after_hanging(table: CarriedTable, settings: Settings) -> Remedy:
    why = "Kafka left a transaction open, and records may be missing or repeated"
    if settings.snapshot == "never" or why_incomparable(table.source, table.plan):
        return Remedy(why, stale=True)
    return Remedy(why, compare=True, sweep=settings.on_truncate == "delete")


def _hanging(servers: Servers, layouts: Mapping[str, Layout]) -> Hanging:
    """The transactions that are open now, and still open after the time that a request may take."""
    ends = servers.topics.offsets(layouts)
    deadline = time.monotonic() + servers.clients.request_seconds
    while True:
        servers.watchdog.beat("waiting for the previous transaction to end")
        found = {
            (topic, partition): offset
            for topic, offsets in servers.topics.offsets(layouts, settled=True).items()
            for partition, offset in offsets.items()
            if offset < ends[topic][partition]
        }
        if not found or time.monotonic() > deadline:
            return found
        layouts = {topic: layouts[topic] for topic, _ in found}
        servers.watchdog.sleep(0.05)


def _refuse(hanging: Hanging) -> None:
    if not hanging:
        return
    commands = [Command(abort_command(*where, offset)) for where, offset in sorted(hanging.items())]
    raise UnpublishableError(
        f"topic {min(hanging)[0]} has a transaction that Kafka has not ended",
        why="Nothing after it can be read, by walferry or by a consumer.",
        fix=Fix("run ", in_turn(commands), ". walferry then compares the tables concerned with their topics"),
        reason="hanging_transaction",
    )
