"""When a table that moves between two pipelines needs a copy."""

from dataclasses import replace

import pytest

from walferry.pipeline.schema.moves import NO_OVERLAP, Takeover, as_if_taken, plan_takeover
from walferry.postgres.listings import Listing
from walferry.state.checkpoint import PipelineState, SourceIdentity
from walferry.state.table_definition import LeafState, Shape, TableDefinition
from walferry.state.table_state import Move, Position, SharedListing, TableState

CUT = 500
ORIGIN = SourceIdentity(system_id=1, database_oid=1, database="db", timeline=1, slot="slot")
PIPELINE = PipelineState(origin=ORIGIN, publications={}, position=Position(lsn=0), topic_prefix="shop")
PROOF = SharedListing(timeline=1, lsn=400, listings=frozenset({Listing("10", 1, "7"), Listing("20", 2, "8")}))


def definition(membership="20", publications=None, **shape):
    fields = {"key_settings": "", "rows": "", "value_settings": {"WALFERRY_FORMAT": "json"}, **shape}
    return TableDefinition(
        name="public.t",
        topic="shop.public.t",
        key=("id",),
        selection="",
        columns="",
        hidden={},
        leaves={1: LeafState(filenode=1, memberships=frozenset({membership}))},
        shape=Shape(
            columns={},
            last_number=1,
            types={},
            key=("id",),
            key_schema="",
            key_indexes=frozenset(),
            publications=publications or {2: "8:digest"},
            **fields,
        ),
    )


MOVE = Move(stage="released", pipeline="second", topic="shop.public.t", cut=CUT)
GIVEN = TableState(definition=definition("10", {1: "7:digest"}), move=MOVE, shared_listing=PROOF)


def takeover(**changed):
    facts = {
        "given": GIVEN,
        "giver": PIPELINE,
        "definition": definition(),
        "taker": PIPELINE,
        "held_from": Position(lsn=CUT),
    }
    return plan_takeover(**facts | changed)


def test_a_taker_that_holds_the_cut_needs_no_copy_even_if_a_new_column_brings_a_setting_into_play():
    settings = {"WALFERRY_FORMAT": "json", "WALFERRY_TIME_MODE": "iso"}
    assert takeover() == takeover(definition=definition(value_settings=settings)) == Takeover(CUT, None)


def test_a_topic_that_nobody_released_is_copied():
    assert takeover(given=None, giver=None) == Takeover(None, NO_OVERLAP)


UNUSABLE_CUTS = {
    "the slot is past it": {"held_from": Position(lsn=CUT + 1)},
    "the slot is inside the transaction at it": {
        "held_from": Position(lsn=CUT, commit_lsn=CUT, done=(450, 1))
    },
    "the history was given up": {"held_from": None},
    "the table was dropped from our publication and added again": {"definition": definition("21")},
    "our publication was altered": {"definition": definition(publications={2: "9:digest"})},
    "the server failed over": {
        "taker": PIPELINE.model_copy(update={"origin": ORIGIN.model_copy(update={"timeline": 2})})
    },
}


@pytest.mark.parametrize("changed", UNUSABLE_CUTS.values(), ids=UNUSABLE_CUTS)
def test_the_waiting_changes_give_way_to_a_copy_if(changed):
    found = takeover(**changed)
    assert found.cut is None
    assert found.why_copied


OTHER_RECORDS = {
    "the topic was not whole": {"given": replace(GIVEN, move=MOVE.model_copy(update={"shortfall": "stale"}))},
    "the format differs": {"definition": definition(value_settings={"WALFERRY_FORMAT": "avro"})},
    "the keys differ": {"definition": definition(key_settings="other")},
    "the row filter differs": {"definition": definition(rows="other")},
    "the steps differ": {"definition": definition(value_steps=("drop a",))},
    "a function's code differs": {"definition": definition(functions={"steps:gross": "other"})},
    "deletes are left out": {"definition": definition(omissions=frozenset({"deletes"}))},
    "the prefix differs": {"taker": PIPELINE.model_copy(update={"topic_prefix": "other"})},
    "only one has the consumer's header": {"taker": PIPELINE.model_copy(update={"schema_topic": "schemas"})},
}


@pytest.mark.parametrize("changed", OTHER_RECORDS.values(), ids=OTHER_RECORDS)
def test_a_copy_follows_the_changes_from_the_cut_if(changed):
    found = takeover(**changed)
    assert found.cut == CUT
    assert found.why_copied


def test_another_publication_is_no_migration_but_a_partition_that_was_attached_again_is():
    given = definition("10/5", {1: "7:digest"})
    assert as_if_taken(given, definition("20/5")) == definition("20/5")
    assert as_if_taken(given, definition("20/6")).leaves == given.leaves
