"""A table's states, one transition at a time, and which paused tables may catch up."""

import pytest

from walferry.errors import GapError, UnpublishableError
from walferry.pipeline.stream.catch_up import ready_together
from walferry.state import transitions as to
from walferry.state.table_definition import LeafState, TableDefinition
from walferry.state.table_state import Fault, Overlap, Pause, Position, TableState

LEAF = LeafState(filenode=1, memberships=frozenset())
STREAMING = TableState(
    definition=TableDefinition(
        name="public.t",
        topic="t",
        key=("id",),
        selection="s",
        columns="c",
        hidden={},
        leaves={1: LEAF, 2: LEAF},
    )
)
EARLY, LATE = Position(lsn=100), Position(lsn=200)
OVERSIZE = Fault.of(UnpublishableError("too large", reason="oversize"))
LOST = Fault.of(GapError("deleted", reason=to.LOST_TOPIC))


def paused(cause, fault=None, state=STREAMING):
    return to.paused(state, cause, EARLY, 0, fault)


@pytest.mark.parametrize("cause", ["request", "fault", "lock", "copy"])
def test_a_second_pause_keeps_the_first_position(cause):
    assert to.paused(paused("lock"), cause, LATE, 0).pause.position == EARLY


def test_a_fault_does_not_take_over_a_pause_that_was_asked_for():
    state = to.paused(paused("request"), "fault", LATE, 0, OVERSIZE)
    assert (state.pause.cause, state.fault) == ("request", None)


def test_a_lost_topic_outlasts_other_faults_and_requests_until_its_history_is_discarded():
    state = to.paused(to.paused(paused("fault", LOST), "fault", LATE, 0, OVERSIZE), "request", LATE, 0)
    assert state.fault == LOST
    assert to.discarded(state, LATE).fault is None


def test_discarding_drops_all_work_and_resuming_leaves_nothing_to_catch_up_on():
    state = to.discarded(to.sweep_requested(to.copy_requested(STREAMING)), EARLY)
    assert not state.has_work
    assert to.paused(state, "fault", LATE, 0, OVERSIZE) == state
    assert to.resumed(state).pause is None


def test_a_fault_is_over_only_once_its_table_has_moved_on():
    state = to.catching_up(paused("fault", OVERSIZE), 0)
    assert to.caught_up_to(state, EARLY).fault == OVERSIZE
    moved = to.caught_up_to(state, Position(lsn=100, commit_lsn=150, done=(120, 1)))
    assert (moved.fault, moved.pause.position.done) == (None, (120, 1))
    assert to.caught_up_to(moved, EARLY) == moved


def test_a_new_timeline_clamps_only_a_position_beyond_its_fork():
    assert [to.forked(paused("request"), fork).pause.position.lsn for fork in (90, 110)] == [90, 100]


@pytest.mark.parametrize(
    "transition",
    [
        to.copy_requested,
        to.sweep_requested,
        to.rejoined,
        to.cancelled,
        lambda state: to.truncated(state, 150, 7),
        lambda state: to.redefined(state, state.definition),
        lambda state: to.work_failed(state, OVERSIZE),
    ],
)
def test_whatever_voids_the_chunks_in_hand_raises_the_generation(transition):
    copying = to.copy_requested(STREAMING)
    assert transition(copying).generation > copying.generation


def test_a_request_for_some_leaves_or_rows_keeps_what_was_unfinished():
    assert to.copy_requested(to.copy_requested(STREAMING, [1]), [2]).copying.leaves.keys() == {1, 2}
    partial = to.copy_requested(STREAMING, None, "a")
    assert to.copy_requested(partial, None, "b").copying.where == "(a\n) OR (b\n)"
    assert to.copy_requested(partial).copying.where is None


def test_only_a_whole_copy_makes_up_for_a_cancelled_one():
    cancelled = to.cancelled(to.copy_requested(STREAMING))
    assert to.copy_requested(cancelled, None, "a").incomplete == "cancelled"
    assert to.copy_requested(cancelled, [1]).incomplete == "cancelled"
    assert to.copy_requested(cancelled).incomplete is None


def test_a_relocation_outlasts_the_cancelling_of_its_copy():
    state = to.cancelled(to.relocation_requested(to.copy_requested(STREAMING)))
    assert (state.relocating, state.copying, state.incomplete) == (True, None, "cancelled")


def test_a_sweep_that_was_asked_for_meanwhile_follows_the_one_that_ran():
    first = to.sweep_requested(STREAMING)
    assert to.sweep_finished(first, first.generation).sweep is None
    assert to.sweep_finished(to.sweep_requested(first), first.generation).sweep == "keys"


def test_a_dropped_table_is_forgotten_only_once_its_changes_are_published_or_discarded():
    assert to.passed(to.retired(STREAMING, 150), 149) is not None
    assert to.passed(to.retired(STREAMING, 150), 150) is None
    held = to.retired(paused("request"), 150)
    assert to.passed(held, 200) == held
    assert to.passed(to.discarded(held, LATE), 200) is None


def test_a_copied_table_is_whole_from_where_the_stream_has_passed_its_snapshot():
    state = to.judged(to.copy_requested(to.judged(STREAMING, 10)), 20)
    state = to.judged(to.copy_finished(state, Overlap(until=50, muted=True)), 30)
    assert state.whole_from is None
    assert to.judged(to.judged(to.passed(state, 50), 50), 60).whole_from == 50


def pause_of(topics, cause="resumed"):
    return Pause(cause=cause, position=EARLY, topics=frozenset(topics), floor=0)


def test_tables_wait_for_one_that_is_not_ready_along_a_chain_of_shared_topics():
    pauses = {1: pause_of("a", "fault"), 2: pause_of("ab"), 3: pause_of("b"), 4: pause_of("c")}
    assert ready_together(pauses, {2, 3, 4}) == {4}
    assert ready_together(pauses, {1, 2, 3}) == {1, 2, 3}


@pytest.mark.parametrize("cause", ["copy", "discard"])
def test_a_table_that_is_copied_or_discarded_holds_no_other_back(cause):
    assert ready_together({1: pause_of("a", cause), 2: pause_of("a")}, {2}) == {2}
