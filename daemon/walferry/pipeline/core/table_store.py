"""The states of an attempt's tables, with an index for each question that the loop asks at every turn."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Concatenate, ParamSpec

from walferry.postgres.catalog import SourceTable
from walferry.records import Plan
from walferry.state import transitions
from walferry.state.checkpoint import Checkpoint
from walferry.state.table_definition import OUTBOX_TOPICS, TableDefinition
from walferry.state.table_state import Overlap, Pause, TableState

Arguments = ParamSpec("Arguments")


@dataclass(frozen=True, slots=True)
class CarriedTable:
    """A table that the pipeline publishes: as the catalog has it, its plan, and what is stored of it."""

    source: SourceTable
    plan: Plan
    definition: TableDefinition

    @property
    def is_shared(self) -> bool:
        """Whether a publication lists the table that is none of this pipeline's."""
        listings = self.source.traces.listings
        memberships = (each for leaf in self.definition.leaves.values() for each in leaf.memberships)
        return len(listings) > 1 and bool(listings - {each.partition("/")[0] for each in memberships})

    def could_be_root_of(self, oid: int) -> bool:
        """Whether the table is partitioned, and `oid` is another relation."""
        root = self.source.table.oid
        return oid != root and root not in self.definition.leaves

    def lacks_partition(self, oid: int) -> bool:
        return self.could_be_root_of(oid) and oid not in self.definition.leaves


class TableStore:
    """Every table's state. Only the loop's thread uses it, and changes one only by `apply` or `put`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.states: Mapping[int, TableState] = checkpoint.tables
        self.carried: dict[int, CarriedTable] = {}
        """Today's tables, as the latest look at the catalog planned them."""
        self.paused: dict[int, Pause] = {}
        self.overlaps: dict[int, Overlap] = {}
        self.shared_topics: dict[str, int] = {}
        """The topic of each of today's tables that another publication lists too, with that table."""
        self.cuts: dict[int, int] = {}
        """From where each table that is leaving is another pipeline's."""
        self.leaving_sources: dict[int, SourceTable] = {}
        """The tables that are leaving, as today's catalog has them."""
        self.copying: set[int] = set()
        self.sweeping: set[int] = set()
        self.faulty: set[int] = set()
        self.suspected: set[int] = set()
        self.interrupted_outboxes: set[int] = set()
        """Those that are paused, or whose lost events are yet to be named."""
        self._leaving: set[int] = set()
        self._checkpoint = checkpoint
        self._watchers: list[set[int]] = []
        self._unjudged = self.watch()
        for oid, state in self.states.items():
            self._index(oid, state)

    def watch(self) -> set[int]:
        """Returns a set to which the store adds the oid of each table that changes.

        The set starts with every table in it, and the caller empties it.
        """
        self._watchers.append(set(self.states))
        return self._watchers[-1]

    def unwatch(self, changed: set[int]) -> None:
        self._watchers = [each for each in self._watchers if each is not changed]

    def apply(
        self,
        oid: int,
        transition: Callable[Concatenate[TableState, Arguments], TableState | None],
        *arguments: Arguments.args,
        **options: Arguments.kwargs,
    ) -> None:
        if (state := transition(self.states[oid], *arguments, **options)) != self.states[oid]:
            self.put(oid, state)

    def put(self, oid: int, state: TableState | None) -> None:
        self._checkpoint.put(oid, state)
        self._index(oid, state)
        self._announce(oid)

    def carry(self, oid: int, table: CarriedTable | None) -> None:
        former = self.carried[oid].plan.topic if oid in self.carried else None
        if former and self.shared_topics.get(former) == oid:
            del self.shared_topics[former]
        if table and table.plan.topic and table.is_shared:
            self.shared_topics[table.plan.topic] = oid
        if table:
            self.carried[oid] = table
        else:
            self.carried.pop(oid, None)
        self._announce(oid)

    def pass_position(self, lsn: int) -> None:
        """Called when the main stream has reached `lsn`, and is between two transactions."""
        for oid in [*self.overlaps.keys() | self._leaving]:
            self.apply(oid, transitions.passed, lsn)

    def judge(self, lsn: int, now: float) -> None:
        """Before a commit at `lsn`, notes which topics have come to equal their tables, or ceased to."""
        for oid in [oid for oid in self._unjudged if oid in self.states]:
            self.apply(oid, transitions.judged, lsn)
            self.apply(oid, transitions.work_counted, now)
        self._unjudged.clear()

    def lowest_paused_lsn(self) -> int | None:
        return min(
            (pause.position.lsn for pause in self.paused.values() if not pause.discarded), default=None
        )

    def given_away(self, commit_lsn: int) -> set[int]:
        """The tables whose changes in this transaction are another pipeline's to publish."""
        return {oid for oid, cut in self.cuts.items() if commit_lsn >= cut}

    def needs_whole_rows(self, oid: int) -> bool:
        """Whether the table's streamed rows must have every value, even an unchanged TOASTed one.

        They must during a copy or a comparison, which leaves out the rows that the stream carries meanwhile.
        """
        state = self.states.get(oid)
        return bool(state and (state.copying or state.overlap or state.sweep == "values"))

    def topic_holders(self, topic: str) -> list[int]:
        """The paused tables whose waiting changes go to this topic, and so must come before any other's."""
        return [oid for oid, pause in self.paused.items() if topic in pause.topics and pause.holds_topics]

    def _announce(self, oid: int) -> None:
        for changed in self._watchers:
            changed.add(oid)

    def _index(self, oid: int, state: TableState | None) -> None:
        self.paused.pop(oid, None)
        self.overlaps.pop(oid, None)
        self.cuts.pop(oid, None)
        if state and state.move and state.move.cut and state.move.stage != "arriving":
            self.cuts[oid] = state.move.cut
        if state and state.pause:
            self.paused[oid] = state.pause
        if state and state.overlap:
            self.overlaps[oid] = state.overlap
        for members, belongs in (
            (self.copying, state and state.copying),
            (self.sweeping, state and (state.sweep or state.relocating)),
            (self.faulty, state and state.fault),
            (self.suspected, state and state.suspicion),
            (self.interrupted_outboxes, state and _is_interrupted_outbox(state)),
            (self._leaving, state and state.gone_at),
        ):
            if belongs:
                members.add(oid)
            else:
                members.discard(oid)


def _is_interrupted_outbox(state: TableState) -> bool:
    return state.lost_from_xid is not None or bool(state.pause and OUTBOX_TOPICS in state.pause.topics)
