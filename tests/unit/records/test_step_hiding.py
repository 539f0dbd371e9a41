"""The columns that are remembered as hidden by steps are exactly those that real records do not show."""

from dataclasses import replace

import pytest

from tests.support.wire import encoder, planner, run, table, update
from walferry.errors import Advice, SetupError
from walferry.privacy.hiding_rules import HidingRules
from walferry.records.table import HiddenAs, HiddenBy, Hiding
from walferry.records.transforms.hiding import step_hiding
from walferry.records.transforms.unused import unused_steps

USERS = table("public.users", full=True, id="text", ssn="text", city="text")
ROW = ("<id>", "<ssn>", "<city>")
FLAT = {"envelope": "flat"}


@pytest.mark.parametrize(
    ("steps", "settings", "hidden"),
    [
        ("drop ssn", {}, "ssn"),
        ("mask ssn, city=x", FLAT, "ssn city"),
        ("keep city", {}, "ssn"),
        ("drop id", {}, ""),
        ("key from id, city; drop id; key mask id", {}, "id"),
        ("key from city; drop id, city", {}, "id"),
        ("drop id, city", {"key_columns": "public.users=City"}, "id"),
        ("rename ssn=city, city=ssn; drop ssn", {}, "city"),
        ("value drop ssn", {}, ""),
        ("value drop ssn", FLAT, "ssn"),
        ("value rename after=new; drop ssn", {}, "ssn"),
        ("flatten _; drop after_ssn", {}, ""),
        ("flatten _; drop after_ssn, before_ssn", {}, "ssn"),
        ("extract after; mask ssn", {}, "ssn"),
        ("wrap row; drop ssn", FLAT, ""),
        ("wrap row; flatten; drop row.ssn", FLAT, "ssn"),
        ("drop ssn in public.other", {}, ""),
        ("route *=cdc; drop ssn on cdc; drop city on shop.*", {}, "ssn"),
        ("drop ssn on cdc", {"topic_routes": "public.users=cdc"}, "ssn"),
        ("add to={table}; topic from to; drop ssn on users", FLAT, "ssn"),
    ],
)
def test_a_column_counts_as_hidden_if_no_key_or_value_shows_it(steps, settings, hidden):
    [(_, key, value, _)] = run(encoder(USERS, transforms=steps, **settings), update(*ROW, old=ROW))
    found = step_hiding(USERS, planner(transforms=steps, **settings).settings)

    absent = [cell.strip("<>") for cell in ROW if cell.encode() not in key + value]
    assert list(found.hidden) == absent == hidden.split()


def test_a_table_that_a_step_does_not_fit_or_skips_still_has_its_hidden_columns():
    settings = planner(transforms="key extract code; skip in public.users; drop ssn").settings
    assert step_hiding(USERS, settings).hidden == {"ssn": HiddenAs("public.users", "ssn", HiddenBy.STEP)}


def test_a_drop_outranks_a_pattern_that_shows_something_and_a_keep_outranks_none():
    rules = HidingRules(planner(truncate_columns="*.bio=9", exclude_columns="*.ssn").settings)
    bio, ssn = HiddenAs("s.t", "bio"), HiddenAs("s.t", "ssn")
    dropped, not_kept = HiddenAs("s.t", "bio", HiddenBy.STEP), HiddenAs("s.t", "x", HiddenBy.KEEP)
    assert rules.strictest([bio, dropped]) == dropped
    assert rules.strictest([dropped, ssn]) == ssn
    assert rules.strictest([not_kept, bio]) == bio


@pytest.mark.parametrize(
    ("steps", "findings"),
    [
        ("drop tax_id", [Advice]),
        ("mask tax_id in public.people", [Advice]),
        ("keep id in public.people", [Advice]),
        ("flatten _; drop after_tax_id, before_tax_id", [Advice]),
        ("rename tax_id=code, city=town; drop code", [Advice, Advice]),
        ("flatten _; drop after_tax_id, after_ctiy", [SetupError]),
        ("drop tax_id, ctiy", [SetupError]),
        ("drop tax_id in public.peple", [SetupError]),
    ],
)
def test_a_step_whose_column_was_renamed_does_not_stop_the_start(steps, findings):
    plans = planner(transforms=steps)
    renamed = replace(USERS, hiding=Hiding({"ssn": HiddenAs("public.people", "tax_id", HiddenBy.STEP)}))
    assert [type(each) for each in unused_steps(plans.settings, [plans.plan(renamed)])] == findings
