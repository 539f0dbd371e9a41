"""Decides where a moving table passes from one pipeline to another, and whether it needs a copy. No I/O.

The giver publishes the table's changes up to a position, the cut, and the taker those after it. Both read the
same WAL, so each change comes once and in order, provided that PostgreSQL sent the giver all the changes
before the cut, and sends the taker all those after it.

The obvious cut, the commit of `DROP TABLE`, fails. PostgreSQL decides for each change whether to send it, by
the publication as it was when the change was made. So a transaction that is open across `ADD TABLE` reaches
the taker without its beginning, and one that is open across `DROP TABLE` reaches the giver without its end.
Nothing in the stream marks either, and `DROP TABLE` leaves no trace of when it ran. Hence four rules:

1. A cut needs a `SharedListing`. One of the two has seen both publications list the table, has waited for the
   transactions that were writing to it, has noted a position, and has found the same rows still there.
   Every commit before that position is whole for the giver, and every later one is whole for the taker.
2. The giver cannot cut where it stands, which may be past changes that were no longer sent. It cuts at the
   latest position that is known to precede the `DROP TABLE`: that of the proof, that of its last look, or the
   end of the last transaction in which it published a change of the table. That transaction precedes the
   `DROP TABLE`, since this makes PostgreSQL describe the table again, and a table that is described waits
   until its listings have been checked.
3. The taker's slot must still hold the cut. It does if the taker paused the table, or stood, before it.
4. The giver lets the topic go in the commit that takes it past the cut, and the taker claims it only then.

That settles which changes are published. The topic also has to have equalled the table, and the two have to
write the same bytes. DDL that the giver never saw is found as any migration is, by comparing its last
definition with the taker's first. Whatever cannot be shown costs a copy and a sweep.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from walferry.state.checkpoint import Checkpoint, PipelineState
from walferry.state.table_definition import LeafState, Shape, TableDefinition
from walferry.state.table_state import Move, Position, SharedListing, TableState

NO_OVERLAP = "it was not seen in the publications of both pipelines at once"


@dataclass(frozen=True)
class Takeover:
    """How a pipeline goes on with a topic that another has let go."""

    cut: int | None
    """It publishes the changes from here on. With None, it drops all that are waiting."""
    why_copied: str | None
    """None if the table needs no copy."""
    has_other_epoch: bool = False
    """Consumers cannot compare the orders of the topic's records with ours."""


def taker_of(
    oid: int, state: TableState, own: PipelineState, partners: Mapping[str, Checkpoint]
) -> tuple[str, SharedListing] | None:
    """The pipeline that will take the table if it leaves ours, and the latest proof that both list it."""
    for name, partner in sorted(partners.items()):
        theirs, their_pipeline = partner.tables.get(oid), partner.pipeline_state
        is_waiting = theirs is not None and theirs.move is not None and theirs.move.stage == "waiting"
        proofs = [state.shared_listing, theirs.shared_listing if theirs else None]
        for proof in sorted(filter(None, proofs), key=lambda each: -each.lsn):
            may_not_have_looked = (
                their_pipeline.topic_prefix == own.topic_prefix and their_pipeline.checked_lsn < proof.lsn
            )
            listed_by = {each.publication for each in proof.listings} - set(own.publications.values())
            if (
                (is_waiting or (may_not_have_looked and (theirs is None or theirs.gone_at)))
                and proof.timeline == own.origin.timeline
                and not listed_by.isdisjoint(their_pipeline.publications.values())
                and is_listed_throughout(state.definition, proof)
            ):
                return name, proof
    return None


def choose_cut(oid: int, proof: SharedListing, giver: PipelineState) -> int:
    """The giver publishes the table's changes that commit before this position."""
    return max(proof.lsn, giver.listed_until, giver.published_while_shared.get(oid, 0))


def plan_takeover(
    given: TableState | None,
    giver: PipelineState | None,
    definition: TableDefinition,
    taker: PipelineState,
    held_from: Position | None,
) -> Takeover:
    """`given` is the table as its giver released it. The taker can read its changes from `held_from` on."""
    if not (given and giver and given.move and given.move.cut and given.shared_listing):
        return Takeover(None, NO_OVERLAP)
    cut, proof = given.move.cut, given.shared_listing
    if proof.timeline != taker.origin.timeline:
        return Takeover(None, "the server failed over while it was moving")
    if not is_listed_throughout(definition, proof):
        return Takeover(None, "this pipeline's publication has changed since both listed it")
    if held_from is None or held_from.order > (cut, (0, 0)):
        return Takeover(None, "this pipeline's slot no longer holds the changes after its former pipeline's")
    if given.move.shortfall:
        return Takeover(cut, given.move.shortfall)
    if _record_settings(given.definition, definition, giver) != _record_settings(
        definition, given.definition, taker
    ):
        return Takeover(cut, "its former pipeline wrote other records for the same rows")
    return Takeover(cut, None, giver.epoch != taker.epoch)


def is_listed_throughout(definition: TableDefinition, proof: SharedListing) -> bool:
    """Whether everything that publishes the table under this definition is as it was in the proof."""
    if definition.shape is None or not definition.leaves:
        return False
    stamps = definition.shape.publications
    unchanged = {
        each.row
        for each in proof.listings
        if stamps.get(each.publication, "").partition(":")[0] == each.publication_xmin
    }
    return all(_rows(leaf.memberships) <= unchanged for leaf in definition.leaves.values())


def as_if_taken(given: TableDefinition, definition: TableDefinition) -> TableDefinition:
    """The giver's definition in the taker's publications, so that only migrations differ between the two."""
    assert given.shape is not None
    assert definition.shape is not None

    def in_new_publication(oid: int, leaf: LeafState) -> LeafState:
        now = definition.leaves.get(oid)
        is_attached_alike = now and _attachments(now.memberships) == _attachments(leaf.memberships)
        return replace(leaf, memberships=now.memberships) if now and is_attached_alike else leaf

    return replace(
        given,
        leaves={oid: in_new_publication(oid, leaf) for oid, leaf in given.leaves.items()},
        shape=replace(given.shape, publications=definition.shape.publications),
    )


def released_to(name: str, oid: int, topic: str, partners: Mapping[str, Checkpoint]) -> str | None:
    """The pipeline that has let this table's topic go for the pipeline `name`. Of two, the later one."""
    moves: dict[str, Move] = {}
    for giver, partner in partners.items():
        move = partner.tables[oid].move if oid in partner.tables else None
        if move and (move.stage, move.pipeline, move.topic) == ("released", name, topic):
            moves[giver] = move
    return max(moves, key=lambda giver: moves[giver].cut or 0, default=None)


def is_release_spent(oid: int, move: Move, taker: Checkpoint | None) -> bool:
    """Whether the taker has taken the topic, or can no longer go on from the cut."""
    if taker is None:
        return True
    theirs = taker.tables.get(oid)
    if theirs and theirs.move and theirs.move.stage == "waiting":
        return False
    return taker.pipeline_state.position.lsn > (move.cut or 0)


def _rows(memberships: Iterable[str]) -> set[str]:
    return {each.partition("/")[0] for each in memberships}


def _attachments(memberships: Iterable[str]) -> set[str]:
    return {each.partition("/")[2] for each in memberships}


def _record_settings(definition: TableDefinition, other: TableDefinition, pipeline: PipelineState) -> object:
    """What decides a table's records beside its columns. A new column can bring a setting into play."""
    shape: Shape | None = definition.shape
    if shape is None or other.shape is None:
        return shape
    common = shape.value_settings.keys() & other.shape.value_settings.keys()
    shared_columns = shape.columns.keys() & other.shape.columns.keys()
    return (
        pipeline.topic_prefix,
        pipeline.schema_topic is None,
        shape.key_settings,
        shape.value_steps,
        dict(shape.functions),
        shape.rows,
        shape.omissions,
        {name: shape.value_settings[name] for name in common},
        {n: (shape.columns[n].is_omitted, shape.columns[n].is_hidden) for n in shared_columns},
    )
