"""Which topic to read, by the pipeline's checkpoint."""

from dataclasses import dataclass

from walferry.errors import SetupError
from walferry.state.checkpoint import Checkpoint


@dataclass(frozen=True)
class Location:
    """Where the records that were asked for lie."""

    topic: str
    table: str | None
    """None if a whole topic was asked for."""
    tables: frozenset[str]
    """All the tables that write to the topic. A topic of events has none."""


def location_of_topic(topic: str, checkpoint: Checkpoint) -> Location:
    return Location(topic, None, _tables_in(topic, checkpoint))


def location_of_table(oid: int, checkpoint: Checkpoint) -> Location:
    if oid not in checkpoint.tables:
        raise SetupError("the table was dropped, or is no longer published")
    definition = checkpoint.tables[oid].definition
    if definition.topic:
        return Location(definition.topic, definition.name, _tables_in(definition.topic, checkpoint))
    if definition.is_outbox:
        of_events = [topic for topic in sorted(checkpoint.topics) if not _tables_in(topic, checkpoint)]
        raise SetupError(
            f"the rows of table {definition.name} choose their own topics",
            fix=f"name a topic instead. So far there are: {', '.join(of_events) or 'none'}",
        )
    raise SetupError(f"table {definition.name} has no topic", fix="see `walferry status` for the cause")


def _tables_in(topic: str, checkpoint: Checkpoint) -> frozenset[str]:
    return frozenset(state.name for state in checkpoint.tables.values() if state.definition.topic == topic)
