"""How far the consumer has read, and a summary of the checkpoint, which says how far it may read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from walferry.kafka.topics import Layout
from walferry.state.checkpoint import Checkpoint, PipelineState
from walferry.state.table_state import InheritedRecords, TableState

_PASSING_PAUSES = ("resumed", "lock", "copy")


@dataclass(frozen=True, slots=True)
class SourceDatabase:
    """The database that the pipeline reads."""

    system_id: int
    database_oid: int
    database: str
    slot: str


@dataclass(frozen=True, slots=True)
class ConsumerProgress:
    """Where a consumer stood at the end of its last whole transaction or batch."""

    caught_up: bool = False
    """Whether it had delivered everything that was published when it last read the checkpoint."""
    records_behind: int = 0
    """An upper bound, since Kafka's own transaction markers count too."""
    seconds_behind: float = 0
    """How old the last delivered transaction is, or zero while it is caught up."""
    paused: tuple[str, ...] = ()
    """Tables that the pipeline has paused. No later transaction is delivered until they go on."""
    inconsistent: Mapping[str, str] = field(default_factory=dict)
    """The tables that may differ from the source as it was at that transaction, each with the reason."""
    _has_read: bool = field(default=False, repr=False)
    reasons: Mapping[int, str] = field(default_factory=dict)
    """The same reasons by each table's id. `inconsistent` has today's names, which may be undelivered."""
    paused_ids: frozenset[int] = frozenset()
    """The ids of the tables in `paused`."""
    passed_ids: frozenset[int] = frozenset()
    """The paused tables that delivery has gone on without, after `Consumer.pass_pauses`."""
    compacted_before: Mapping[int, float] = field(default_factory=dict)
    """For each table with a compacted topic, the time before which records may have been removed."""
    stalled: tuple[str, ...] = ()
    """Those of several pipelines that stand still behind the others, whose transactions wait for them."""

    @property
    def consistent(self) -> bool:
        """Whether the tables, as delivered so far, are exactly as the source's were at one moment."""
        return self._has_read and not self.inconsistent


@dataclass(frozen=True, slots=True)
class TableSummary:
    """What the checkpoint says about one table."""

    name: str
    topic: str
    whole_from: int | None
    """The position from which its topic has all its rows, or None while the topic lacks some."""
    paused_at: int | None = None
    is_working: bool = False
    """A copy, a sweep, a repair or a pause is under way, and will end by itself."""
    shortfall: str | None = None
    """Why its topic may lack rows or hold too many, although no work is due."""
    last_copy: str = ""
    """A name for the latest whole copy that was asked for. It is empty if none is known."""
    inherited: InheritedRecords | None = None


@dataclass(frozen=True, slots=True)
class CheckpointSummary:
    """What the checkpoint says about the pipeline."""

    source: SourceDatabase
    epoch: int
    lsn: int
    schema_topic: str | None
    headers_from: int
    tables: Mapping[int, TableSummary]
    """The tables by oid, leaving out outboxes and tables that have nothing more to publish."""
    layouts: Mapping[str, Layout]
    checked_lsn: int | None = None
    """Where the daemon last read the catalog, if it has published records from after that."""
    state_topic_id: str = ""
    is_dropped: bool = False
    """The checkpoint has been removed, and this is what it last said."""
    looked_lsn: int = 0
    """Where the daemon last read the catalog."""
    database_epoch: int = 0
    """The epoch that a new pipeline of this database would have."""
    parts: Mapping[str, "CheckpointSummary"] = field(default_factory=dict)
    """If this joins several pipelines' checkpoints, those by name."""
    owners: Mapping[int, str] = field(default_factory=dict)
    """Which of `parts` publishes each table."""
    doubled: Mapping[int, tuple[str, str]] = field(default_factory=dict)
    """The tables that two of `parts` publish, to different topics."""

    @property
    def headers_froms(self) -> set[int]:
        """Each pipeline's `headers_from`, which tells its present history from one before a reset."""
        return {part.headers_from for part in self.parts.values()} or {self.headers_from}

    def of_table(self, oid: int) -> "CheckpointSummary":
        """That of the pipeline which publishes the table."""
        return self.parts[self.owners[oid]] if oid in self.owners else self

    def heirs(self, topic: str) -> list[int]:
        """The tables that were never copied, and whose rows are those that others left in this topic."""
        return [
            oid
            for oid, each in self.tables.items()
            if each.topic == topic and each.inherited and not each.last_copy
        ]


def summarize(checkpoint: Checkpoint, state_topic_id: str) -> CheckpointSummary:
    pipeline_state, origin = checkpoint.pipeline_state, checkpoint.pipeline_state.origin
    source = SourceDatabase(origin.system_id, origin.database_oid, origin.database, origin.slot)
    tables = {
        oid: table for oid, state in checkpoint.tables.items() if (table := _table(state, pipeline_state))
    }
    return CheckpointSummary(
        source,
        pipeline_state.epoch,
        pipeline_state.position.lsn,
        pipeline_state.schema_topic,
        pipeline_state.headers_from,
        tables,
        checkpoint.topics,
        checked_lsn=pipeline_state.checked_lsn if pipeline_state.awaits_look else None,
        state_topic_id=state_topic_id,
        looked_lsn=pipeline_state.checked_lsn,
        database_epoch=origin.epoch,
    )


def _shortfall(state: TableState) -> str | None:
    definition = state.definition
    if definition.is_planned and not definition.key and not definition.leaves:
        return "it has no key and no partition, so no copy can remove the rows of its former partitions"
    return f"{state.doubt}; `walferry snapshot` copies it" if state.doubt else None


def _table(state: TableState, pipeline_state: PipelineState) -> TableSummary | None:
    pause = state.pause if state.pause and not state.pause.discarded else None
    # A table that waits for another pipeline's topic has no plan yet.
    topic = state.move.topic if state.move else state.definition.topic
    if topic is None or (state.gone_at and not pause):
        return None
    paused_at = pause.position.lsn if pause else None
    if paused_at and state.move and state.move.stage == "leaving":  # its taker has yet to publish the rest
        paused_at = min(paused_at, state.move.cut or 0)
    needs_operator = bool(state.fault or (state.pause and state.pause.cause not in _PASSING_PAUSES))
    return TableSummary(
        state.name,
        topic,
        whole_from=None if state.suspicion else state.whole_from,
        paused_at=paused_at,
        is_working=bool(state.has_work or state.overlap or state.suspicion or pause) and not needs_operator,
        shortfall=_shortfall(state),
        last_copy=f"{pipeline_state.headers_from}.{state.copies}" if state.copies else "",
        inherited=state.inherited,
    )
