"""Two real loops, between which a table moves, against the models. And each rule of a move is needed."""

import re
from collections import Counter
from dataclasses import replace

import pytest

from tests.unit.simulation.moves import MovingWorld, SharedCatalog
from tests.unit.simulation.promises import Violation
from tests.unit.simulation.world import redirected_log
from walferry.pipeline.core.table_store import TableStore
from walferry.pipeline.schema import moves
from walferry.pipeline.schema.catalog_jobs import CatalogJobs
from walferry.pipeline.stream.catch_up import CatchUp
from walferry.pipeline.stream.stream import ChangeStream
from walferry.state import transitions
from walferry.state.table_state import Pause

SEEDS = range(12)
CAREFUL = {"careful": True, "troubles": ("crash", "stop", "pause")}
BUSY = {"careful": True, "troubles": ("copy", "truncate", "stop")}
CARELESS = {"careful": False, "troubles": ("crash", "stop")}
ONCE = "each change comes once and in order|source.lsn never falls for a key"
FOLD = "called whole only if it is|ends equal to its table"


def run(seeds, scenario):
    seen = Counter()
    with redirected_log():
        for seed in seeds:
            try:
                seen += MovingWorld(seed, **scenario).run()
            except Exception as failure:
                failure.add_note(f"in seed {seed}")
                raise
    return seen


def test_a_careful_move_gives_each_change_once_and_no_copy_whatever_happens_to_the_daemons():
    assert run(SEEDS, CAREFUL).keys() >= {"offered", "waiting", "leaving", "released", "arriving"}


@pytest.mark.parametrize("scenario", [BUSY, CARELESS], ids=["beside copies and truncates", "in any order"])
def test_the_topic_ends_right_after_moves(scenario):
    run(SEEDS, scenario)


def test_a_copy_of_a_table_that_came_back_waits_for_the_changes_from_before_it_left():
    run([25], CARELESS)


_plan_takeover = moves.plan_takeover

# Each rule: where it lives, what takes its place, the scenario that needs it, and the promise that breaks.
RULES = {
    "a proof outlasts the table's writers": ((SharedCatalog, "waits_for", lambda *_: set()), CAREFUL, ONCE),
    "the giver does not cut where it stands": (
        (moves, "choose_cut", lambda _oid, proof, giver: max(proof.lsn, giver.position.lsn)),
        CAREFUL,
        f"{ONCE}|{FOLD}",
    ),
    "the cut follows the giver's last change": (
        (ChangeStream, "_note_shared_tables", lambda _: None),
        CAREFUL,
        ONCE,
    ),
    "a described table waits for its listings": (
        (CatalogJobs, "may_have_left", lambda *_: False),
        CAREFUL,
        f"{ONCE}|{FOLD}",
    ),
    "the giver publishes nothing after the cut": (
        (TableStore, "given_away", lambda *_: set()),
        CAREFUL,
        ONCE,
    ),
    "the taker publishes nothing before the cut": (
        (Pause, "published", property(lambda pause: pause.position)),
        CAREFUL,
        ONCE,
    ),
    "a taker that lags rejoins only after the cut": (
        (CatchUp, "_is_short_of_cut", lambda *_: False),
        CAREFUL,
        f"{ONCE}|{FOLD}",
    ),
    "a topic that was not whole is copied": ((transitions, "left_short", lambda state, _: state), BUSY, FOLD),
    "a move without a proof is copied": (
        (moves, "plan_takeover", lambda *facts: _without_a_copy(_plan_takeover(*facts))),
        CARELESS,
        FOLD,
    ),
}


def _without_a_copy(takeover):
    return replace(takeover, why_copied=None)


@pytest.mark.extended
@pytest.mark.parametrize(("removal", "scenario", "promise"), RULES.values(), ids=RULES)
def test_the_simulation_fails_without_the_rule_that(monkeypatch, removal, scenario, promise):
    """Other promises may break first. Each seed that fails must pass once the rule is back."""
    for seed in range(300):
        try:
            with monkeypatch.context() as patch:
                patch.setattr(*removal)
                run([seed], scenario)
        except Violation as broken:
            run([seed], scenario)
            if re.search(promise, str(broken)):
                return
    pytest.fail("no seed breaks that promise")
