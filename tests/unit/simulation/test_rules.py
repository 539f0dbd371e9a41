"""The simulation bites: without any one of the pipeline's subtle rules, it finds a broken promise."""

import re
from unittest.mock import ANY

import pytest

from tests.unit.simulation.promises import Violation
from tests.unit.simulation.world import ORDINARY, World, redirected_log
from walferry.errors import GapError
from walferry.pipeline.backfill import backfill, sweeps
from walferry.pipeline.core import faults as faults_module
from walferry.pipeline.core.faults import TableFaults
from walferry.pipeline.schema.catalog_jobs import CatalogJobs
from walferry.pipeline.stream import stream as stream_module
from walferry.pipeline.stream import streams
from walferry.pipeline.stream.catch_up import CatchUpRole
from walferry.pipeline.stream.slots import SlotReader
from walferry.pipeline.stream.stream import ChangeStream, MainRole
from walferry.state.table_state import Position

LANDING = "as the table has it where it lands"
FALLS = "never falls for a key"
FOLD = "called whole only if it is|ends equal to its table"
TOLD = "told of each lost event"
KEYLESS = {"tables": ("keyless",)}
OUTBOXES = {"tables": ("outbox", "outbox_2")}

_pause, _open_second, _truncate = TableFaults.pause, SlotReader.open_second, ChangeStream.publish_truncate


def _never_pause_for_a_copy(faults, oid, cause, *arguments):
    if cause != "copy":
        _pause(faults, oid, cause, *arguments)


def _open_without_a_witness(slots, position, *, witnessed):
    return _open_second(slots, Position(lsn=position.lsn), witnessed=witnessed)


def _skip_a_truncate_whole(stream, truncate, lsn):
    return not all(map(stream.role.carries, truncate.relation_oids)) or _truncate(stream, truncate, lsn)


# Each rule: where it lives, what takes its place, the scenario that needs it, and the promise that breaks.
RULES = {
    "a chunk's snapshot sees what is published": (
        (MainRole, "maybe_invisible_xids", lambda _: frozenset()),
        {"troubles": ("copy",), "prompt_commits": 0},
        LANDING,
    ),
    "a chunk waits until the stream has passed it": (
        (backfill, "may_land", lambda *_: True),
        {"troubles": ("copy",)},
        LANDING,
    ),
    "a chunk drops the keys that were streamed": (
        (backfill, "surviving", lambda records, _: records),
        {"troubles": ("copy",)},
        LANDING,
    ),
    "a sweep spares the keys that were streamed": (
        (sweeps, "surviving", lambda records, _: records),
        {"troubles": ("truncate",)},
        LANDING,
    ),
    "a new file starts its leaf again": (
        (backfill, "was_rewritten", lambda *_: False),
        {"troubles": ("rewrite", "copy"), "pace": (0.3, 1, 1)},
        FOLD,
    ),
    "a new generation voids the chunks in hand": (
        (backfill.Backfill, "generation", property(lambda _: ANY, lambda *_: None)),
        {"troubles": ("truncate", "copy"), "trouble_rate": 0.15},
        LANDING,
    ),
    "a keyless table pauses before its snapshot": (
        (TableFaults, "pause", _never_pause_for_a_copy),
        {"troubles": ("copy",), **KEYLESS},
        FOLD,
    ),
    "a keyless table drops the changes that its copy saw": (
        (stream_module, "already_copied", lambda *_: set()),
        {"troubles": ("copy",), **KEYLESS},
        FOLD,
    ),
    "a new attempt lifts changes above what the last one published": (
        (MainRole, "known_from", property(lambda _: 0, lambda *_: None)),
        {"troubles": ("crash",), "trouble_rate": 0.15},
        FALLS,
    ),
    "a table that catches up is lifted above what the main stream published": (
        (CatchUpRole, "known_from", property(lambda _: 0, lambda *_: None)),
        {"troubles": ("pause",), "trouble_rate": 0.15},
        FALLS,
    ),
    "a table that rejoins is lifted above what it caught up on": (
        (MainRole, "note_published_elsewhere", lambda *_: None),
        {"troubles": ("pause",), "trouble_rate": 0.15, "autocommits": 0.7, "steps": 150},
        FALLS,
    ),
    "a transaction within which an outbox rejoins does not count as published": (
        (MainRole, "_half_done_commit", property(lambda _: None, lambda *_: None)),
        {"troubles": ("discard",), "trouble_rate": 0.2, "longest_batch_seconds": 0.001, **OUTBOXES},
        TOLD,
    ),
    "the slot stays behind a paused table": (
        (streams, "confirmable", lambda main, _: main),
        {"troubles": ("pause",)},
        "not confirmed past",
    ),
    "a faulty table rests between its tries": (
        (TableFaults, "may_try", lambda *_: True),
        {"troubles": ("reject",)},
        "tries rarely",
    ),
    "a paused position has a witness of its own": (
        (SlotReader, "open_second", _open_without_a_witness),
        {"troubles": ("pause", "copy"), "tables": ("a", "keyless")},
        "is not the one that was published",
    ),
    "a truncate of several tables is skipped table by table": (
        (ChangeStream, "publish_truncate", _skip_a_truncate_whole),
        {"troubles": ("truncate", "pause"), "tables": ("a", "b")},
        FOLD,
    ),
    "one outbox's fault pauses every outbox": (
        (faults_module, "tables_writing_to", lambda *_: []),
        {"troubles": ("oversize",), **OUTBOXES},
        "share a topic keep commit order",
    ),
    "outboxes stop catching up together": (
        (faults_module, "end_catch_up", lambda *_: None),
        {"troubles": ("oversize", "pause"), "steps": 100, "trouble_rate": 0.2, **OUTBOXES},
        "share a topic keep commit order",
    ),
    "an event waits until its topic's limit is known": (
        (CatalogJobs, "admits_events", lambda *_: True),
        {"troubles": ("oversize",), **OUTBOXES},
        "too large for its topic",
    ),
}


def broken_promise(seed, scenario):
    try:
        World(seed, **ORDINARY | scenario).run()
    except (Violation, GapError) as failure:
        return str(failure)
    return None


@pytest.mark.parametrize(("removal", "scenario", "promise"), RULES.values(), ids=RULES)
def test_the_simulation_fails_without_the_rule_that(monkeypatch, removal, scenario, promise):
    """Other promises may break first. Each seed that fails must pass once the rule is back."""
    with redirected_log():
        for seed in range(300):
            with monkeypatch.context() as patch:
                # A property stands in for an attribute that only instances have.
                patch.setattr(*removal, raising=not isinstance(removal[2], property))
                broken = broken_promise(seed, scenario)
            if broken:
                assert broken_promise(seed, scenario) is None, f"seed {seed} fails with the rule too"
                if re.search(promise, broken):
                    return
    pytest.fail("no seed breaks that promise")
