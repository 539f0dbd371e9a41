from dataclasses import replace

import pytest

from tests.support.wire import planner, table
from walferry.pipeline.requests import Request, tables_to_pause
from walferry.records import PlanKind
from walferry.state import transitions
from walferry.state.table_definition import DEFINITION_JSON
from walferry.state.table_state import Position, TableState

STORED_BY_0_2_0 = (
    '{"name":"public.outbox","topic":null,"key":["id"],"selection":"a","columns":"b","hidden":{},"leaves":{}}'
)
OUTBOX = DEFINITION_JSON.validate_json(STORED_BY_0_2_0)
STATES = {
    1: TableState(definition=OUTBOX),
    2: TableState(definition=replace(OUTBOX, name="public.outbox2")),
    3: TableState(definition=replace(OUTBOX, name="public.audit", is_skipped=True)),
    4: TableState(definition=replace(OUTBOX, name="public.audit2", is_skipped=True)),
}


@pytest.mark.parametrize(
    ("steps", "kind"),
    [("", PlanKind.TABLE), ("topic from v", PlanKind.OUTBOX), ("skip in public.t", PlanKind.SKIPPED)],
)
def test_a_plan_says_what_its_changes_become(steps, kind):
    assert planner(envelope="flat", transforms=steps).plan(table()).kind is kind


@pytest.mark.parametrize(("name", "oids"), [("public.audit", [3]), ("public.outbox", [1, 2])])
def test_discarding_a_skipped_table_or_an_outbox_leaves_the_other_kind_alone(name, oids):
    assert tables_to_pause(STATES, Request(action="discard", tables=[name])) == oids


def test_a_paused_skipped_table_holds_no_topic():
    assert not transitions.paused(STATES[3], "request", Position(lsn=1), 0).pause.topics


def test_a_stored_definition_tells_an_outbox_from_a_skipped_table():
    stored = [DEFINITION_JSON.dump_json(STATES[oid].definition) for oid in (1, 3)]
    assert [DEFINITION_JSON.validate_json(each).is_outbox for each in stored] == [True, False]
