"""Takes the tables that move through their stages, as each look's report and `moves.py` call for.

giver:  offered --> leaving --> released --> forgotten
taker:  waiting --> arriving --> streaming
"""

import structlog

from walferry.pipeline.core.context import Context
from walferry.pipeline.core.table_store import CarriedTable
from walferry.pipeline.schema import moves
from walferry.pipeline.schema.catalog_reader import CatalogReport
from walferry.protocol import LSN
from walferry.state import transitions
from walferry.state.checkpoint import PipelineState
from walferry.state.table_state import Move, Position, TableState

log = structlog.get_logger()


class MoveFollower:
    """The part of following the catalog that concerns other pipelines. It runs on the loop."""

    def __init__(self, context: Context) -> None:
        self._settings, self._pipeline_state = context.settings, context.pipeline_state
        self._store, self._faults = context.store, context.faults
        self._pipeline_state.topic_prefix = context.settings.topic_prefix

    def take(self, report: CatalogReport, position: Position) -> None:
        """Notes the proofs, and where each move stands. Call it once the rest of the report is applied."""
        store = self._store
        for oid, proof in report.shared_listings.items():
            if oid in store.states and oid not in store.cuts:
                store.apply(oid, transitions.listing_shared, proof, self._held_from(oid, position))
        if report.listed_by and report.complete and report.listed_by.keys() <= report.shared_listings.keys():
            self._pipeline_state.note_listed(report.mark.lsn)
        leaving = store.cuts.keys()
        sources = store.leaving_sources | report.leaving_sources
        store.leaving_sources = {oid: sources[oid] for oid in leaving & sources.keys()}
        if report.partners is None:
            return
        for oid, state in list(store.states.items()):
            if state.move and state.move.stage == "released":
                if moves.is_release_spent(oid, state.move, report.partners.get(state.move.pipeline)):
                    log.info("a table has moved", table=state.name, pipeline=state.move.pipeline)
                    store.put(oid, None)
            elif not (state.move and state.move.cut):
                store.apply(oid, transitions.move_noted, self._pending_move(oid, state, report))

    def cut_off(self, oid: int, report: CatalogReport) -> bool:
        """Called for a table that has left our publications. Returns whether another pipeline takes it."""
        state = self._store.states.get(oid)
        if state is None or transitions.is_new(state) or not self._can_hand_over(oid, state):
            return False
        found = moves.taker_of(oid, state, self._pipeline_state, report.partners or {})
        if found is None:
            return False
        taker, proof = found
        cut, topic = moves.choose_cut(oid, proof, self._pipeline_state), state.definition.topic or ""
        log.info("a table leaves for another pipeline", table=state.name, pipeline=taker, cut=str(LSN(cut)))
        floor = max(self._pipeline_state.floor, cut - 1)  # a change may be lifted as far as its commit
        move = Move(stage="leaving", pipeline=taker, topic=topic, cut=cut, floor=floor)
        self._store.apply(oid, transitions.leaving, move, proof)
        return True

    def take_over(
        self, oid: int, table: CarriedTable, report: CatalogReport, position: Position, lsn: int
    ) -> moves.Takeover | None:
        """Called for a new table. If another pipeline had it, this gives it its state, and says how to go on.

        A table that needs no copy gets its giver's definition, which the caller then brings up to date.
        """
        store, topic, partners = self._store, table.plan.topic or "", report.partners or {}
        earlier = store.states.get(oid)
        giver = moves.released_to(self._settings.name, oid, topic, partners)
        if giver is None and not (earlier and transitions.has_had_another_owner(earlier)):
            return None
        given = partners[giver].tables[oid] if giver else None
        takeover = moves.plan_takeover(
            given,
            partners[giver].pipeline_state if giver else None,
            table.definition,
            self._pipeline_state,
            self._held_from(oid, position),
        )
        self._faults.cause_changed(oid)
        if not (giver and given and given.move and takeover.cut):
            store.put(oid, transitions.admitted(earlier, table.definition))
            store.apply(oid, transitions.wait_for_topic_ended, lsn)
            return takeover
        cut, is_copied = takeover.cut, takeover.why_copied is not None
        log.info("took a table over", table=given.name, pipeline=giver, cut=str(LSN(cut)))
        definition = table.definition if is_copied else moves.as_if_taken(given.definition, table.definition)
        store.put(oid, transitions.admitted(earlier, definition))
        if oid not in store.paused:
            self._faults.pause(oid, "resumed", position)
        move = Move(stage="arriving", pipeline=giver, topic=topic, cut=cut, floor=given.move.floor)
        store.apply(oid, transitions.arriving, move, given)
        return takeover

    def note_shortfall(self, oid: int, why: str) -> None:
        """A table that is leaving gets no more copies or sweeps here, so its taker must make up for this."""
        if oid in self._store.cuts:
            self._store.apply(oid, transitions.left_short, why)

    def _can_hand_over(self, oid: int, state: TableState) -> bool:
        """The stream must still bring its changes. Tables that share a topic would have several cuts."""
        topic = state.definition.topic
        others = (other for each, other in self._store.states.items() if each != oid)
        has_own_topic = topic is not None and all(other.definition.topic != topic for other in others)
        return has_own_topic and self._settings.selects(state.name)

    def _held_from(self, oid: int, position: Position) -> Position | None:
        """From where the slot holds the table's changes. `position` is the main stream's."""
        pause = self._store.paused.get(oid)
        if pause is None:
            return position
        return None if pause.discarded else pause.position

    def _pending_move(self, oid: int, state: TableState, report: CatalogReport) -> Move | None:
        """The move that waits for its second statement, if there is one."""
        partners = report.partners or {}
        if topic := report.awaited_topics.get(oid):
            return _waiting(oid, topic, state, report)
        if state.gone_at or not (state.shared_listing and state.definition.topic):
            return None
        found = moves.taker_of(oid, state, self._pipeline_state, partners)
        if found is None or oid not in report.listed_by or not self._can_hand_over(oid, state):
            return None
        publications = _listing_publications(oid, self._pipeline_state, report)
        return Move(
            stage="offered", pipeline=found[0], topic=state.definition.topic, publications=publications
        )


def _waiting(oid: int, topic: str, state: TableState, report: CatalogReport) -> Move | None:
    for name, partner in sorted((report.partners or {}).items()):
        theirs = partner.tables.get(oid)
        if theirs and theirs.definition.topic == topic and topic in partner.owned_topics:
            publications = _listing_publications(oid, partner.pipeline_state, report)
            return Move(stage="waiting", pipeline=name, topic=topic, publications=publications)
    return state.move  # its owner has just let go, or a hidden column keeps it waiting


def _listing_publications(oid: int, giver: PipelineState, report: CatalogReport) -> tuple[str, ...]:
    return tuple(sorted(giver.publications.keys() & report.listed_by.get(oid, frozenset())))
