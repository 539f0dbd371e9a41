"""The real loop against models of PostgreSQL, the workers and Kafka.

`python -m tests.unit.simulation SEED` tells the story of a seed that fails.
"""

from collections import Counter

import pytest

from tests.unit.simulation.world import ORDINARY, World, redirected_log

SEEDS = range(150)
# Each of these has shown a fault that random scenarios meet only once in thousands.
NARROW = {
    "outboxes lose their history again and again": {
        "settings": (("check_seconds", 0.5), ("pause_wal_limit", 30)),
        "troubles": ("oversize", "revoke", "crash"),
        "tables": ("outbox", "outbox_2", "a"),
        "autocommits": 0.5,
        "steps": 100,
        "trouble_rate": 0.1,
    },
    "an outbox rejoins within a transaction, or before a lost one is visible": {
        "troubles": ("discard", "crash"),
        "tables": ("outbox", "outbox_2"),
        "trouble_rate": 0.2,
        "autocommits": 0.5,
        "prompt_commits": 0.3,
        "longest_batch_seconds": 0.001,
    },
    "a table pauses with an END record behind its change": {
        "settings": (("check_seconds", 0.5), ("transaction_records", True)),
        "troubles": ("oversize", "crash"),
        "longest_batch_seconds": 0.001,
        "autocommits": 0.3,
    },
    "two topics refuse records": {
        "troubles": ("reject",),
        "tables": ("a", "b", "c"),
        "trouble_rate": 0.15,
        "steps": 14,
        "pace": (1, 1, 0),
    },
    "a copy under one snapshot is interrupted after it has paused its table": {
        "troubles": ("copy", "crash"),
        "has_ranges": False,
        "most_keys": 1,
        "steps": 100,
        "trouble_rate": 0.06,
    },
    "an outbox fails again while it catches up beside another": {
        "troubles": ("oversize", "pause"),
        "tables": ("outbox", "outbox_2"),
        "steps": 100,
        "trouble_rate": 0.2,
    },
    "an outbox is rewritten or truncated during its first copy": {
        "troubles": ("rewrite", "truncate", "crash"),
        "tables": ("outbox", "outbox_2"),
        "creates_slot": True,
        "steps": 20,
        "trouble_rate": 0.3,
    },
    "a sweep is due before the rows that it must delete are committed": {
        "troubles": ("truncate",),
        "longest_batch_seconds": 15,
        "unchanged_values": 0.3,
    },
}


@pytest.fixture(autouse=True)
def _redirected_log():
    with redirected_log():
        yield


def run(seeds, **fixed):
    seen = Counter()
    for seed in seeds:
        try:
            seen += World(seed, **fixed).run()
        except Exception as failure:
            failure.add_note(f"in seed {seed}")
            raise
    return seen


@pytest.mark.parametrize("scenario", NARROW.values(), ids=NARROW)
def test_every_promise_holds_when(scenario):
    run(range(15), **ORDINARY | scenario)


def test_every_promise_holds_through_any_interleaving():
    seen = run(SEEDS)
    assert seen.keys() >= {"c", "u", "d", "t", "r*", "d*", "t*", "cut", "catching up", "event", "old event"}
    assert seen.keys() >= {"request", "discard", "fault", "lock", "copy", "given up", "difference"}
