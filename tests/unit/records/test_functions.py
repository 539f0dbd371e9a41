"""The steps `compute` and `where`, from frames and copied lines to records."""

import importlib
import json
import sys
import threading
import uuid
from dataclasses import replace
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal

import pytest

from tests.support import step_functions
from tests.support.step_functions import MOMENT, RESULTS, SEEN, Colour
from tests.support.waiting import wait_until
from tests.support.wire import COMMIT, UNCHANGED, brief, delete, encoder, insert, planner, run, table, update
from walferry.errors import SetupError, UnpublishableError
from walferry.records import Incomplete
from walferry.records.table import KeyFacts
from walferry.records.transforms.unused import unused_steps
from walferry.settings.steps import parse_steps
from walferry.user_code import code_digest
from walferry.watchdog import Watchdog

F = step_functions.__name__
FORMATS = ["json", "json-with-schema", "avro", "protobuf"]
OPEN = f"where {F}:is_open"
LENGTH = f"compute size={F}:length"


@pytest.fixture(autouse=True)
def _nothing_seen():
    SEEN.clear()


def ops(records):
    return [(key["id"], rest[0]) for key, *rest in brief(records) if rest]


@pytest.mark.parametrize("envelope", ["debezium", "flat"])
@pytest.mark.parametrize("value_format", FORMATS)
@pytest.mark.parametrize(
    ("function", "result", "kind", "text"),
    [
        ("bool", True, "bool", "t"),
        ("int", -(2**63), "int8", str(-(2**63))),
        ("float", 1e22, "float8", "1e+22"),
        ("float", float("-inf"), "float8", "-Infinity"),
        ("str", Colour.RED, "text", "red"),
        ("bytes", b"\0\xff", "bytea", "\\x00ff"),
        ("decimal", Decimal("1.5E+3"), "numeric", "1500"),
        ("decimal", Decimal("-0.00"), "numeric", "0.00"),
        ("dict", {"b": [1], "a": "é"}, "json", '{"a":"é","b":[1]}'),
        ("date", date(33, 1, 2), "date", "0033-01-02"),
        ("time", time(1, 2, 10, 500000), "time", "01:02:10.5"),
        (
            "datetime",
            MOMENT.astimezone(timezone(timedelta(hours=5))),
            "timestamptz",
            "2024-02-29 11:14:15.12+00",
        ),
        ("uuid", uuid.UUID(int=7), "uuid", str(uuid.UUID(int=7))),
        ("list", ['a "b"', None, "NULL"], "text[]", '{"a \\"b\\"",NULL,"NULL"}'),
        ("list", None, "text[]", None),
    ],
)
def test_a_result_is_published_like_a_column_of_its_type(
    function, result, kind, text, value_format, envelope
):
    RESULTS[:] = [result]
    settings = {"format": value_format, "envelope": envelope}
    computing = encoder(table(id="int4"), transforms=f"compute x={F}:next_{function}", **settings)
    plain = encoder(table(id="int4", x=kind), **settings)
    [streamed], [copied] = run(computing, insert(0)), computing.plans[1].copied([b"0\n"], 1)
    [expected] = run(plain, insert(0, text))
    assert computing.plans[1].row(streamed[2]) == plain.plans[1].row(expected[2])
    assert len({*computing.plans[1].digests([streamed[2], copied[2]])}) == 1


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        ("numeric", "1.25", Decimal("1.25")),
        ("timestamptz", "2024-02-29 11:14:15.12+00", MOMENT),
        ("date[]", "{2024-02-29,NULL}", [date(2024, 2, 29), None]),
        ("bytea", "\\x00ff", b"\0\xff"),
        ("jsonb", '{"a": 1.10}', '{"a": 1.10}'),
        ("float8", "NaN", float("nan")),
        ("int4", None, None),
    ],
)
@pytest.mark.parametrize(
    "modes", [{}, {"time_mode": "logical", "decimal_mode": "precise", "json_mode": "embedded"}]
)
def test_an_argument_is_the_value_that_a_consumer_gets(kind, text, value, modes):
    stream = encoder(table(id="int4", v=kind), transforms=f"compute x={F}:shown", **modes)
    assert brief(run(stream, insert(1, text)))[0][3]["x"] == repr(value)


@pytest.mark.parametrize(
    "settings",
    [
        {"hash_columns": "*.v", "hash_key": "k"},
        {"mask_columns": "*.v=3"},
        {"truncate_columns": "*.v=2"},
        {"transforms": f"mask v=none; {LENGTH}"},
    ],
)
def test_a_function_gets_a_hidden_column_as_the_record_shows_it(settings):
    [(_, _, _, row)] = brief(run(encoder(**{"transforms": LENGTH} | settings), insert(1, "secret")))
    assert SEEN == [row["v"]] != ["secret"]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"transforms": "where no.such_module:f"}, "there is no module no"),
        ({"transforms": f"where {F}:absent"}, "has no function absent"),
        ({"transforms": f"compute x={F}:unannotated"}, "has no return annotation"),
        ({"transforms": f"compute x={F}:of_a_set"}, "no field can have the type"),
        ({"transforms": f"compute x={F}:of_anything"}, "do not name columns"),
        ({"transforms": f"compute x={F}:gross"}, "takes net, rate, but the row has only id, v"),
        ({"transforms": LENGTH, "exclude_columns": "*.v"}, "takes v"),
        ({"transforms": f"drop v; {LENGTH}"}, "takes v"),
        ({"transforms": f"where {F}:length"}, "does not return a bool"),
        ({"transforms": f"compute v={F}:length"}, "two fields would be called"),
        ({"transforms": f"{LENGTH}; key from size"}, "cannot be in a key"),
        (
            {"transforms": f"drop v; rename __op=v; {LENGTH}", "envelope": "flat", "flat_fields": "op"},
            "no column",
        ),
    ],
)
def test_a_function_that_cannot_serve_is_refused(settings, complaint):
    with pytest.raises(SetupError, match=complaint):
        planner(**settings).plan(table())


def test_fields_called_like_the_two_steps_keep_their_spelling():
    assert str(*parse_steps("drop id, where, compute, x")) == "drop id, where, compute, x"
    with pytest.raises(ValueError, match="put a semicolon before where"):
        parse_steps("drop id where shop:is_paid")
    with pytest.raises(ValueError, match="is not module:function"):
        parse_steps("where shop.is_paid")


@pytest.mark.parametrize(
    ("function", "result"),
    [
        *(("int", result) for result in ("secret", True, None, 2**63)),
        ("str", "secret\0"),
        ("date", MOMENT),
        ("datetime", datetime(2024, 1, 1)),
        ("list", [b"secret"]),
        ("dict", {"a": {"secret"}}),
    ],
)
def test_a_result_of_the_wrong_type_is_a_fault_that_shows_no_value(function, result):
    RESULTS[:] = [result]
    with pytest.raises(UnpublishableError, match=f"next_{function} returned") as raised:
        run(encoder(transforms=f"compute x={F}:next_{function}"), insert(0, "a"))
    assert "secret" not in str(raised.value)


def test_an_exception_is_reported_by_its_type_and_line_in_the_change_s_own_turn():
    stream = encoder(transforms=f"compute x={F}:number", defers=True)
    good, bad = run(stream, insert(1, "5"), insert(2, "secret"))
    assert brief([good])[0][3]["x"] == 5
    with pytest.raises(
        UnpublishableError, match=r"raised ValueError at line \d+ of step_functions"
    ) as raised:
        bad.complete({})
    assert "secret" not in str(raised.value)
    assert raised.value.__context__ is None


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (insert(1, "open"), [(1, "c")]),
        (insert(1, "shut"), []),
        (update(1, "open 2", old=(1, "open")), [(1, "u")]),
        (update(1, "shut", old=(1, "open")), [(1, "d")]),
        (update(1, "open", old=(1, "shut")), [(1, "c")]),
        (update(1, "shut 2", old=(1, "shut")), []),
        (update(2, "open", old=(1, "open")), [(1, "d"), (2, "c")]),
        (update(2, "shut", old=(1, "open")), [(1, "d")]),
        (update(2, "open", old=(1, "shut")), [(2, "c")]),
        (delete(old=(1, "open")), [(1, "d")]),
        (delete(old=(1, "shut")), []),
        # Without the old row, it may have passed.
        (update(1, "open"), [(1, "u")]),
        (update(1, "shut"), [(1, "d")]),
        (update(2, "shut", key=(1, None)), [(1, "d")]),
        (delete(key=(1, None)), [(1, "d")]),
    ],
)
def test_a_row_that_fails_where_counts_as_absent(change, expected):
    records = run(encoder(transforms=OPEN), change)
    assert ops(records) == expected
    assert b"shut" not in repr(records).encode()


def test_a_filter_on_the_key_gives_no_record_of_other_rows():
    changes = update(1, "a"), delete(key=(1, None)), update(2, "a"), update(2, "a", key=(1, None))
    assert ops(run(encoder(transforms=f"where {F}:is_even"), *changes)) == [(2, "u"), (2, "c")]


def test_the_nulls_of_a_partition_with_a_narrower_identity_withhold_no_delete():
    facts = KeyFacts(partition_identities=((frozenset({"id"}), ("public.t_1",)),))
    stream = encoder(replace(table(full=True), key_facts=facts), transforms=OPEN)
    assert ops(run(stream, delete(old=(1, None)))) == [(1, "d")]


def test_a_where_guards_the_functions_after_it_and_can_take_a_computed_field():
    plan = planner(transforms=f"{OPEN}; {LENGTH}; where {F}:is_long; drop v").plan(table())
    lines = [b"1\t\\N\n", b"2\topen\n", b"3\tshut\n", b"4\topened\n"]
    assert [row for *_, row in brief(plan.copied(lines, 1))] == [{"id": 2, "size": 4}, {"id": 4, "size": 6}]
    assert [json.loads(key)["id"] for key in plan.keys(lines)] == [1, 2, 3, 4]
    assert [column.name for column in plan.published] == ["id", "v"]


def test_an_old_row_has_its_own_result_or_a_null_if_its_arguments_were_not_sent():
    records = run(encoder(transforms=LENGTH), update(1, "abc", old=(1, "a")), delete(key=(1, None)))
    assert [each[2]["size"] for each in brief(records)[:2]] == [1, None]


@pytest.mark.parametrize("unchanged_toast", ["reread", "placeholder"])
def test_a_function_waits_for_an_unchanged_value_and_never_gets_the_placeholder(unchanged_toast):
    stream = encoder(transforms=f"{OPEN}; {LENGTH}; drop v", unchanged_toast=unchanged_toast)
    [waiting] = run(stream, update(1, UNCHANGED))
    assert isinstance(waiting, Incomplete)
    assert (waiting.columns, SEEN) == (("v",), [])
    assert brief(waiting.complete({"v": b"open"})) == [({"id": 1}, "u", None, {"id": 1, "size": 4})]
    assert ops(waiting.complete({"v": b"shut"})) == ops(waiting.complete({})) == [(1, "d")]
    [waiting] = run(encoder(transforms=LENGTH), update(1, UNCHANGED))
    assert brief(waiting.complete({}))[0][3]["size"] is None
    assert set(SEEN) == {"open", "shut"}


def test_end_counts_the_events_of_a_moved_row_that_fails_where_once_it_is_read_again():
    stream = encoder(transforms=OPEN, transaction_records="true")
    _begin, waiting = run(stream, update(2, UNCHANGED, key=(1, None)))
    [(_, _, end, _)] = stream.commit(COMMIT)
    records = waiting.complete({"v": b"shut"})
    assert ops(records) == [(1, "d"), (2, "d")]
    orders = [json.loads(value)["transaction"]["total_order"] for _, _, value, _ in records if value]
    assert (orders, json.loads(end)["event_count"]) == ([1, 2], 2)


def test_changes_from_before_a_column_existed_pass_without_a_call():
    past = replace(table(id="int4"), is_past=True)
    assert brief(run(encoder(past, transforms=LENGTH), insert(1)))[0][3] == {"id": 1, "size": None}
    assert run(encoder(past, transforms=OPEN), insert(1)) == []


def test_a_computed_field_can_choose_the_topic():
    stream = encoder(transforms=f"{OPEN}; compute n={F}:length; cast n=string; topic from n", envelope="flat")
    assert [topic for topic, *_ in run(stream, insert(1, "open"), insert(2, "shut"))] == ["4"]


def test_the_digest_of_a_module_covers_the_user_s_modules_that_it_imports(tmp_path, monkeypatch):
    (tmp_path / "digested.py").write_text("import json\ndef f():\n    from digested_rates import VAT\n")
    monkeypatch.syspath_prepend(tmp_path)
    digests = []
    for rate in (19, 19, 20):
        (tmp_path / "digested_rates.py").write_text(f"VAT = {rate}\n")
        importlib.invalidate_caches()
        digests.append(code_digest.__wrapped__("digested"))
    assert digests[0] == digests[1] != digests[2]


def test_a_function_that_hangs_is_reported_by_name(tmp_path, monkeypatch):
    source = "import threading\nGO = threading.Event()\ndef waits(v) -> bool:\n    return GO.wait()\n"
    (tmp_path / "hanging_steps.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    stream, watchdog = encoder(transforms="where hanging_steps:waits"), Watchdog(0)
    thread = threading.Thread(target=run, args=(stream, insert(1, "a")))
    thread.start()
    try:
        wait_until(
            lambda: any(
                each.what == "function hanging_steps:waits has not returned" and each.seconds > 0.2
                for each in watchdog.silences()
            ),
            "the report",
        )
    finally:
        sys.modules["hanging_steps"].GO.set()
        thread.join()


def test_a_filter_for_a_misspelt_table_stops_the_start():
    plans = planner(transforms=parse_steps(f"{OPEN} in public.misspelt"))

    [refusal] = unused_steps(plans.settings, [plans.plan(table())])

    assert type(refusal) is SetupError
    assert "applies to no table" in refusal.what
