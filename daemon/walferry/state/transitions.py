"""A table's states, and every transition between them. Each is a function from a state to the next.

A table has two things going on at once. Its changes are either streamed or held back:

    streaming --paused--> paused --catching_up--> catching up --rejoined--> streaming
                            |  ^______________________| paused
                            '--discarded, history_given_up--> discarded --resumed--> streaming, and a new copy

And its topic may need work, which is done in this order, and only while the table streams:

    relocating --relocated--> copying --copy_finished--> sweeping --sweep_finished--> whole

Work that is cancelled or given up leaves the table incomplete, and a change that the settings forbid
mending leaves it stale. Either mark stays until the table is copied whole.

A topic is whole when it equals its table. Relocating deletes the records that lie outside their keys' Kafka
partitions. A leaf is a table that holds rows: a partition, or an unpartitioned table itself. A table's
generation rises whenever the rows that workers have read for it so far may no longer be published.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from walferry.check_schedule import LastCheck
from walferry.postgres.visibility import XidSnapshot
from walferry.state.table_definition import TableDefinition
from walferry.state.table_state import (
    Cause,
    Copy,
    Fault,
    InheritedRecords,
    LeafCopy,
    Move,
    Overlap,
    Pause,
    Position,
    SharedListing,
    TableState,
    UnexplainedFile,
)

LOST_TOPIC = "topic_changed"
OWNED_TOPIC = "topic_owned"
AWAITING_TOPIC = (OWNED_TOPIC, "hidden_elsewhere")
ASKED_FOR = ("request", "discard")
_DISCARDED = "its former pipeline discarded some of its changes"


@dataclass(frozen=True)
class Remedy:
    """What brings a topic back to equal its table. One that asks for nothing is only a warning."""

    why: str
    """One plain line that says what changed."""
    copy: frozenset[int] = frozenset()
    """The leaves to copy. A keyless table that has none stands for itself."""
    sweep: bool = False
    """Delete the keys that the table lacks."""
    compare: bool = False
    """Publish the rows that differ from the topic. Keys are deleted only if `sweep` is set too."""
    stale: bool = False
    """The topic may differ from the table, and walferry may not mend it by itself."""
    unless_truncated: bool = False
    """It is `stale` only because the table has a new file. If the stream shows a TRUNCATE, it is not."""

    def __or__(self, other: "Remedy") -> "Remedy":
        return Remedy(
            self.why if self.why == other.why else f"{self.why}; {other.why}",
            self.copy | other.copy,
            self.sweep or other.sweep,
            self.compare or other.compare,
            self.stale or other.stale,
            {each.unless_truncated for each in (self, other) if each.stale} == {True},
        )


def _changed(state: TableState, **fields: Any) -> TableState:
    return replace(state, **fields)


def _with_work(state: TableState, **fields: Any) -> TableState:
    return _changed(state, generation=state.generation + 1, **fields)


def _with_pause(state: TableState, **fields: Any) -> TableState:
    return _changed(state, pause=state.pause and state.pause.model_copy(update=fields))


# The catalog


def unplanned(name: str, topic: str | None = None) -> TableState:
    """The state of a table that has no plan yet, because of a fault or because only the stream knows it."""
    return TableState(
        definition=TableDefinition(
            name=name, topic=topic, key=(), selection="", columns="", hidden={}, leaves={}, is_planned=False
        )
    )


def returned_unplanned(state: TableState) -> TableState:
    """A table that was gone is published again, but has a fault. It counts as new once that is mended."""
    if state.move and state.move.stage == "released":  # nothing that is known of its topic holds any more
        return _changed(unplanned(state.name), pause=state.pause)
    return _changed(state, gone_at=None, move=None, definition=replace(state.definition, is_planned=False))


def is_new(state: TableState | None) -> bool:
    return state is None or state.gone_at is not None or not state.definition.is_planned


def admitted(earlier: TableState | None, definition: TableDefinition) -> TableState:
    if earlier is None:
        return TableState(definition=definition)
    return redefined(
        _changed(earlier, gone_at=None, move=None, is_cancelled=False, given_up=None, stale=None), definition
    )


def redefined(state: TableState, definition: TableDefinition) -> TableState:
    if definition.topic != state.definition.topic and state.definition.is_planned:
        state = _changed(_without_misplaced(state), former_topic=state.definition.topic)
        state = _holding_its_topics(state)
    if state.pause:
        state = _with_pause(state, topics=state.pause.topics | definition.topics)
    if copy := state.copying:
        leaves = {leaf: part for leaf, part in copy.leaves.items() if leaf in definition.leaves}
        state = _with_work(state, copying=copy.model_copy(update={"leaves": leaves}))
    return _changed(state, definition=definition)


def named(state: TableState, lsn: int) -> TableState:
    return _changed(state, named_at=lsn)


def key_identified(state: TableState, definition: TableDefinition) -> TableState:
    """The first chunk of a copy registers the keys' schema, so learning its id must not restart the copy."""
    return _changed(state, definition=definition)


def former_topic_taken(state: TableState) -> TableState:
    """Another table writes to the former topic now, so the advice to route this one back there must end."""
    return _changed(state, former_topic=None)


def remedied(state: TableState, remedy: Remedy) -> TableState:
    leaves = remedy.copy & state.definition.leaves.keys()
    is_all = bool(remedy.copy) and leaves == state.definition.leaves.keys()
    if leaves or is_all:
        state = copy_requested(state, sorted(leaves))
    if is_all and (remedy.sweep or not state.definition.key):
        state = doubted(state, None)
    if remedy.compare or remedy.sweep:
        state = sweep_requested(state, values=remedy.compare, deletes=remedy.sweep)
    if remedy.copy or remedy.compare or remedy.sweep:
        state = _changed(state, why=state.why or remedy.why)
    return _changed(state, stale=remedy.why) if remedy.stale else state


def suspected(state: TableState, why: str, since: int, until: int, first_xid: int | None) -> TableState:
    since = state.suspicion.since if state.suspicion else since
    return _changed(state, suspicion=UnexplainedFile(since=since, until=until, why=why, first_xid=first_xid))


def suspicion_settled(state: TableState) -> TableState:
    return _changed(state, suspicion=None)


def truncated(state: TableState, commit_lsn: int, xid: int) -> TableState:
    return _changed(copy_invalidated(state), truncated_at=commit_lsn, truncated_by=xid)


def emptied_for_consumers(state: TableState, order: str) -> TableState:
    return _changed(state, truncated_order=order)


def doubted(state: TableState, why: str | None) -> TableState:
    """A whole copy with its sweep ends the doubt, and so does a comparison that may delete keys."""
    return _changed(state, doubt=why)


def topic_inherited(state: TableState, records: InheritedRecords) -> TableState:
    return _changed(state, inherited=records)


def retired(state: TableState, lsn: int) -> TableState:
    """The table is no longer published. Its last changes still need the state, which stays until `lsn`."""
    return _changed(_without_work(_holding_its_topics(state)), gone_at=lsn, suspicion=None)


def _holding_its_topics(state: TableState) -> TableState:
    """Another table may take its topic now, and the changes that wait for its copy must get there first."""
    return _with_pause(state, cause="resumed") if state.pause and state.pause.cause == "copy" else state


def passed(state: TableState, lsn: int) -> TableState | None:
    """The main stream has reached `lsn`. Returns None if the table can now be forgotten."""
    if state.pause and not state.pause.discarded:
        return state
    if state.overlap and state.overlap.until <= lsn:
        state = _changed(state, overlap=None)
    if not state.gone_at or state.gone_at > lsn or state.overlap:
        return state
    if state.move and state.move.stage in (
        "leaving",
        "released",
    ):  # its taker has yet to read what became of it
        return _changed(state, pause=None, move=state.move.model_copy(update={"stage": "released"}))
    return None


def is_whole(state: TableState) -> bool:
    lacks = state.has_work or state.overlap or state.incomplete or state.stale or state.doubt
    return not (lacks or (state.pause and state.pause.discarded) or not state.definition.is_planned)


def judged(state: TableState, lsn: int) -> TableState:
    """Notes from when the topic has equalled the table, if it does."""
    if is_whole(state) == (state.whole_from is not None):
        return state
    return _changed(state, whole_from=lsn, why=None) if is_whole(state) else _changed(state, whole_from=None)


# Regular checks


def checked(state: TableState, last: LastCheck) -> TableState:
    return _changed(state, last_check=last)


def found_equal(state: TableState, now: float) -> TableState:
    return _changed(state, equal_at=now, difference=None)


def found_different(state: TableState, what: str) -> TableState:
    return _changed(state, difference=what)


def found_misplaced(state: TableState, count: int) -> TableState:
    return _changed(state, misplaced=count)


def misplaced_keys_noted(state: TableState, keys: frozenset[int] | None) -> TableState:
    return _changed(state, misplaced_keys=keys, resent_keys=state.misplaced_keys or frozenset())


def _without_misplaced(state: TableState) -> TableState:
    return _changed(state, misplaced=0, misplaced_keys=frozenset())


def work_counted(state: TableState, now: float) -> TableState:
    """A whole copy, or a comparison that has mended all that it found, counts as a check."""
    if not (state.work_is_check and is_whole(state)):
        return state
    state = _changed(state, work_is_check=False, last_check=replace(state.last_check, at=now))
    return state if state.misplaced else _changed(state, equal_at=now)


# Copies and sweeps


def copy_requested(
    state: TableState, leaves: Iterable[int] | None = None, where: str | None = None
) -> TableState:
    """Copies these leaves, or all, from their first page. An unfinished copy of other leaves goes on."""
    wanted = dict.fromkeys(state.definition.leaves if leaves is None else leaves, LeafCopy())
    is_all = wanted.keys() >= state.definition.leaves.keys()
    finished = 0
    if where and where == state.lost_events:
        state = _changed(state, lost_events=None)
    if unfinished := state.copying:
        finished = 0 if is_all else unfinished.leaf_count - len(unfinished.leaves)
        # If the unfinished copy had a condition, its pages must be read again for the rows that it left out.
        wanted = (
            dict.fromkeys(unfinished.leaves, LeafCopy()) if unfinished.where else unfinished.leaves
        ) | wanted
        where = where and unfinished.where and f"({unfinished.where}\n) OR ({where}\n)"
    if is_all and where:  # a copy of some rows does not make up for a cancelled one
        state = _changed(state, given_up=None)
    elif is_all:
        state = _changed(state, is_cancelled=False, given_up=None, stale=None, copies=state.copies + 1)
        state = _changed(state, work_is_check=True)
    return _with_work(state, copying=Copy(leaves=wanted, leaf_count=len(wanted) + finished, where=where))


def copy_advanced(state: TableState, progress: Copy) -> TableState:
    return _changed(state, copying=progress)


def copy_invalidated(state: TableState) -> TableState:
    """The table was truncated or rewritten, so chunks that were read before that must not be published."""
    return _with_work(state) if state.copying or state.sweep == "values" else state


def copy_finished(state: TableState, overlap: Overlap | None) -> TableState:
    return _changed(state, copying=None, overlap=overlap or state.overlap)


def copy_given_up(state: TableState, why: str) -> TableState:
    return _changed(state, copying=None, given_up=why)


def sweep_requested(state: TableState, *, values: bool = False, deletes: bool = True) -> TableState:
    keeps_keys = not deletes and (state.sweep is None or state.keeps_keys)
    if values and deletes:
        state = _changed(state, doubt=None, work_is_check=True)
    return _with_work(state, sweep="values" if values else state.sweep or "keys", keeps_keys=keeps_keys)


def repair_requested(state: TableState) -> TableState:
    return _changed(sweep_requested(state, values=True), is_cancelled=False, given_up=None)


def sweep_finished(state: TableState, generation: int) -> TableState:
    """If the generation rose while the sweep ran, as when another was asked for, a sweep stays pending."""
    return _changed(state, sweep=None, resent_keys=frozenset()) if generation == state.generation else state


def relocation_requested(state: TableState) -> TableState:
    return _with_work(state, relocating=True)


def relocated(state: TableState) -> TableState:
    return _with_work(_without_misplaced(state), relocating=False)


def cancelled(state: TableState) -> TableState:
    """A relocation goes on, since no later copy would take keys out of their former partitions."""
    if not state.has_work:
        return _changed(state, lost_events=None)
    return _changed(_without_work(state), is_cancelled=True, given_up=None, relocating=state.relocating)


def _without_work(state: TableState) -> TableState:
    return _with_work(work_recovered(state), copying=None, sweep=None, relocating=False, why=None)


def is_copied_whole(state: TableState) -> bool:
    copy = state.copying
    return bool(copy and not copy.where and copy.leaves.keys() >= state.definition.leaves.keys())


def work_postponed(state: TableState) -> TableState:
    return _with_work(state)


def work_failed(state: TableState, fault: Fault) -> TableState:
    return state if is_paused_by_fault(state) else _with_work(state, fault=fault)


def work_recovered(state: TableState) -> TableState:
    return state if is_paused_by_fault(state) else _changed(state, fault=None)


# Pauses


def is_paused_by_fault(state: TableState) -> bool:
    return bool(state.pause and state.pause.cause == "fault") or has_lost_its_topic(state)


def has_lost_its_topic(state: TableState) -> bool:
    """Whether its topic was deleted or repartitioned. Only a discard gets such a table going again."""
    return bool(state.fault and state.fault.reason == LOST_TOPIC)


def awaits_its_topic(state: TableState) -> bool:
    """Whether it is paused because its topic is another pipeline's."""
    return bool(state.pause and state.fault and state.fault.reason in AWAITING_TOPIC)


def wait_for_topic_ended(state: TableState, lsn: int) -> TableState:
    """Drops its changes from before `lsn`, which the topic's former owner may have published.

    The caller asks for a copy, which stands in for them.
    """
    pause = state.pause if state.pause and state.pause.cause == "request" else None
    if state.pause and state.pause.discarded and not state.pause.resumes_by_itself:
        pause = state.pause
    return _changed(state, pause=pause, fault=None, move=None, overlap=Overlap(until=lsn, muted=True))


def paused(
    state: TableState, cause: Cause, position: Position, floor: int, fault: Fault | None = None
) -> TableState:
    """A table that is paused already keeps its position, and a pause that was asked for keeps its cause."""
    if state.pause is None:
        topics = state.definition.topics
        pause = Pause(cause=cause, position=position, topics=topics, floor=floor, first_xid=None)
        state = _changed(state, pause=pause)
    elif state.pause.discarded:
        return _paused_again(state, cause, fault) if state.pause.resumes_by_itself else state
    elif state.pause.cause == "request" or has_lost_its_topic(state):
        cause = "request" if "request" in (cause, state.pause.cause) else "fault"
        fault = fault if fault and fault.reason == LOST_TOPIC else None
    if not has_lost_its_topic(state) and cause != "copy":
        state = _changed(state, fault=fault)
    return _with_pause(state, cause=cause, catching_up=False)


def _paused_again(state: TableState, cause: Cause, fault: Fault | None) -> TableState:
    """A table whose history was given up stays so. A request makes it wait for `resume`."""
    if cause == "request":
        return _with_pause(_changed(state, fault=None), resumes_by_itself=False)
    return _changed(state, fault=fault) if fault and not has_lost_its_topic(state) else state


def topic_held(state: TableState, topic: str) -> TableState:
    """Its waiting changes also go to this topic, which it had under an earlier name."""
    return _with_pause(state, topics=state.pause.topics | {topic}) if state.pause else state


def discarded(state: TableState, position: Position) -> TableState:
    state = left_short(state, _DISCARDED)
    state = _with_pause(paused(state, "request", position, 0), cause="discard")
    return _changed(_without_work(state), fault=None, overlap=None)


def history_given_up(state: TableState, why: str) -> TableState:
    """Unlike `discarded`, it keeps the table's fault and its work, since nobody has looked at either."""
    state = left_short(state, _DISCARDED)
    is_requested = state.pause is not None and state.pause.cause == "request"
    state = _changed(state, fault=None) if is_requested else state
    return _with_pause(
        state, cause="discard", given_up=why, resumes_by_itself=not is_requested, catching_up=False
    )


def event_withheld(state: TableState, xid: int) -> TableState:
    """The main stream has passed over a change that this transaction made to a paused outbox."""
    if state.pause is None or _earlier(state.pause.first_xid, xid) == state.pause.first_xid:
        return state
    return _with_pause(state, first_xid=xid)


def _earlier(first: int | None, second: int | None) -> int | None:
    """Of two transaction ids. None is no transaction, and 0 one that is not known."""
    if first is None or second is None:
        return second if first is None else first
    return first if first == 0 or (second != 0 and XidSnapshot(second, frozenset()).sees(first)) else second


def events_lost(state: TableState, condition: str) -> TableState:
    condition = f"({state.lost_events}) OR ({condition})" if state.lost_events else condition
    return _changed(state, lost_from_xid=None, lost_events=condition)


def resumed(state: TableState) -> TableState:
    """Lets the table catch up. A discarded one has nothing to catch up on, so the caller asks for a copy."""
    if state.pause is None:
        return state
    if state.pause.discarded:
        if state.definition.is_outbox:
            state = _changed(state, lost_from_xid=_earlier(state.lost_from_xid, state.pause.first_xid))
        return rejoined(_changed(state, fault=None))
    return _with_pause(_changed(state, fault=None), cause="resumed")


def catching_up(state: TableState, floor: int) -> TableState:
    if state.pause and state.pause.cause == "lock":
        state = _with_pause(state, cause="resumed")
    return _with_pause(state, catching_up=True, floor=floor)


def catch_up_ended(state: TableState) -> TableState:
    return _with_pause(state, catching_up=False)


def caught_up_to(state: TableState, position: Position) -> TableState:
    """Moves a paused table's position forward. Its fault is over once the failed change is behind it."""
    if state.pause is None or position.order <= state.pause.position.order:
        return state
    if state.pause.cause == "fault":
        state = resumed(state)
    return _with_pause(state, position=position, witnessed=True)


def rejoined(state: TableState) -> TableState:
    if state.move and state.move.stage == "arriving":
        state = _changed(state, move=None)
    state = _changed(state, pause=None, fault=None if is_paused_by_fault(state) else state.fault)
    return _with_work(state) if state.has_work else state


def floor_raised(state: TableState, lsn: int) -> TableState:
    return _with_pause(state, floor=lsn)


def unwitnessed(state: TableState) -> TableState:
    return _with_pause(state, witnessed=False)


def forked(state: TableState, lsn: int) -> TableState:
    """A new timeline began at `lsn`. Its later commits are new, so the table's position goes back there."""
    if state.pause is None or state.pause.position.lsn <= lsn:
        return state
    return _with_pause(state, position=state.pause.position.model_copy(update={"lsn": lsn}))


# Moves between pipelines


def listing_shared(state: TableState, proof: SharedListing, held_from: Position | None) -> TableState:
    """An earlier proof stays while it shows as much. A taker needs one from after its pause."""
    earlier = state.shared_listing
    if earlier and earlier.timeline == proof.timeline and earlier.listings >= proof.listings:
        is_too_early = not state.definition.is_planned and held_from and earlier.lsn < held_from.lsn
        if not is_too_early or earlier.listings != proof.listings:
            return state
    return _changed(state, shared_listing=proof)


def move_noted(state: TableState, move: Move | None) -> TableState:
    if move and move.stage == "waiting":  # it is no outbox, so it need not hold up those
        state = _with_pause(state, topics=frozenset({move.topic}))
    return _changed(state, move=move)


def leaving(state: TableState, move: Move, proof: SharedListing) -> TableState:
    """Comes before `retired`, which forgets the work that the topic still needs."""
    state = _changed(state, move=move, shared_listing=proof)
    is_whole_at_cut = state.whole_from is not None and state.whole_from <= (move.cut or 0)
    if is_whole_at_cut and is_whole(state) and not state.suspicion:
        return state
    return left_short(state, "its topic was not whole when its former pipeline let go")


def left_short(state: TableState, why: str) -> TableState:
    if state.move is None or state.move.stage != "leaving" or state.move.shortfall:
        return state
    return _changed(state, move=state.move.model_copy(update={"shortfall": why}))


def has_had_another_owner(state: TableState) -> bool:
    """Whether another pipeline may have published changes of it that our stream has yet to pass."""
    return awaits_its_topic(state) or not state.owns_topic


def arriving(state: TableState, move: Move, given: TableState) -> TableState:
    """The table is paused. It catches up from the cut, with what its giver knew of the topic."""
    assert state.pause is not None
    state = _with_pause(state, floor=max(state.pause.floor, move.floor), taken_from=move.cut)
    if is_paused_by_fault(state):
        state = resumed(state)
    return _changed(
        state,
        move=move,
        shared_listing=None,
        inherited=given.inherited,
        truncated_order=given.truncated_order,
    )
