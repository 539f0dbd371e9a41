"""The state topic is a stored format. The file of each released format stays as it is for good."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from walferry.errors import SetupError
from walferry.replication.copying import TIDS_IN_A_PAGE
from walferry.state import transitions
from walferry.state.checkpoint import Checkpoint
from walferry.state.table_state import Position

FORMAT_1 = json.loads((Path(__file__).parent / "data" / "state-format-1.json").read_text())
OID = 16390


def parsed(stored):
    return Checkpoint.parse({key: json.dumps(value).encode() for key, value in stored.items() if value})


def written(checkpoint):
    return {
        key.decode(): value and json.loads(value) for _, key, value, _ in checkpoint.take_changes("state")
    }


def migrated():
    return FORMAT_1 | written(parsed(FORMAT_1))


def test_format_1_opens_whole_and_every_fact_of_it_is_written_back_in_todays_format():
    stored, old = migrated(), FORMAT_1[f"table:{OID}"]
    checkpoint = parsed(stored)
    state = checkpoint.tables[OID]

    position = FORMAT_1["position"]["position"] | {"commit_before": 0}
    assert stored["position"].items() >= (FORMAT_1["position"] | {"format": 3, "position": position}).items()
    assert stored["topic:shop.public.orders"] == FORMAT_1["topic:shop.public.orders"]
    merged = stored[f"definition:{OID}"] | stored[f"table:{OID}"] | {"incomplete": state.incomplete}
    reshaped = {name: old[name] for name in ("copying", "hidden")}
    assert {name: merged[name] for name in old} | reshaped == old
    hidden_as = {"table": "public.orders", "column": "email", "by": "setting"}
    assert merged["hidden"] == {"3": {"hidden_as": hidden_as, "names": ["email"], "partition_numbers": {}}}
    leaf = state.copying.leaves[16393]
    assert (leaf.filenode, leaf.pages, leaf.landed) == (16401, 1000, ((0, 250 * TIDS_IN_A_PAGE),))
    assert (state.copying.where, state.copying.rows, state.copying.ratio) == ("id > 7", 31000, 0.25)
    assert state == parsed(FORMAT_1).tables[OID]
    assert not checkpoint.has_changes


@pytest.mark.parametrize(
    ("text", "is_cancelled", "given_up"),
    [("cancelled", True, None), ("it failed", False, "it failed"), ("cancelled, and then x", True, "x")],
)
def test_the_text_of_an_incomplete_table_opens_as_its_causes(text, is_cancelled, given_up):
    state = parsed(migrated() | {f"table:{OID}": {"incomplete": text}}).tables[OID]
    assert (state.is_cancelled, state.given_up, state.incomplete) == (is_cancelled, given_up, text)


@pytest.mark.parametrize(("selection", "is_planned"), [("", False), ("5e1f", True)])
def test_a_definition_with_an_empty_digest_opens_as_unplanned(selection, is_planned):
    stored = migrated()
    del stored[f"definition:{OID}"]["is_planned"]
    stored[f"definition:{OID}"]["selection"] = selection
    assert parsed(stored).tables[OID].definition.is_planned == is_planned


def test_a_migration_that_is_cut_short_at_any_record_loses_nothing():
    records = list(written(parsed(FORMAT_1)).items())
    assert records[-1][0] == "position"
    for count in range(len(records) + 1):
        assert parsed(FORMAT_1 | dict(records[:count])).tables == parsed(FORMAT_1).tables


def test_only_what_changed_is_written_and_what_went_gets_a_tombstone():
    checkpoint = parsed(migrated())
    checkpoint.topics = {}
    assert list(written(checkpoint).items())[:-1] == [("topic:shop.public.orders", None)]
    checkpoint.put(OID, replace(checkpoint.tables[OID]))
    assert list(written(checkpoint)) == ["position"]
    checkpoint.put(OID, transitions.paused(checkpoint.tables[OID], "request", Position(lsn=5), 0))
    assert list(written(checkpoint)) == [f"table:{OID}", "position"]
    checkpoint.put(OID, None)
    assert list(written(checkpoint).items())[:-1] == [(f"table:{OID}", None), (f"definition:{OID}", None)]


def test_a_changed_definition_is_written_after_the_work_that_it_called_for():
    checkpoint = parsed(migrated())
    state = checkpoint.tables[OID]
    state = transitions.redefined(state, replace(state.definition, columns="other"))
    checkpoint.put(OID, transitions.copy_requested(state))
    assert list(written(checkpoint)) == [f"table:{OID}", f"definition:{OID}", "position"]


def test_a_superseding_checkpoint_removes_every_key_that_it_lacks():
    old = migrated()
    checkpoint = Checkpoint(parsed(old).pipeline_state)
    checkpoint.supersede(old)
    assert [key for key, value in (old | written(checkpoint)).items() if value] == ["position"]


def test_a_later_format_is_refused_by_number():
    with pytest.raises(SetupError, match="has format 4"):
        parsed({"position": {"format": 4}})


def test_tables_without_a_position_are_no_checkpoint():
    assert parsed({f"table:{OID}": FORMAT_1[f"table:{OID}"]}) is None
