"""What each step of TRANSFORMS does to records, and that sweeps and `verify` read those back."""

import json
from dataclasses import replace

import pytest

from tests.support.wire import UNCHANGED, delete, encoder, insert, numeric, planner, run, table, update
from walferry.errors import Advice, SetupError, UnpublishableError
from walferry.pipeline.schema.record_settings import key_shape
from walferry.records import UNAVAILABLE
from walferry.records.plans.table_plan import TablePlan
from walferry.records.table import KeyFacts
from walferry.records.transforms.unused import unused_steps
from walferry.settings import load
from walferry.settings.steps import parse_steps


def users(*, full):
    source = table("public.users", full=full, id="int4", v="text", age="int4")
    first, second, third = source.columns
    return replace(source, columns=(first, replace(second, name="name"), third))


USERS, FULL = users(full=False), users(full=True)
ANN = insert(42, "Ann", 30)


def records(steps, *frames, source=USERS, **settings):
    return run(encoder(source, transforms=steps, **settings), *frames)


def flat(steps, *values, source=USERS, **settings):
    [(_, _, value, _)] = records(steps, insert(*values), source=source, envelope="flat", **settings)
    return json.loads(value)


def plan(steps, source=USERS, **settings):
    return planner(transforms=steps, **settings).plan(source)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("rename name=title, age=name", {"id": 42, "title": "Ann", "name": 30}),
        ("drop name", {"id": 42, "age": 30}),
        ("keep age, id", {"id": 42, "age": 30}),
        (
            "keep id; add at={topic}, of='{table}; {x}'",
            {"id": 42, "at": "shop.public.users", "of": "users; {x}"},
        ),
        ("keep id; add-null seen=timestamp", {"id": 42, "seen": None}),
        ("mask name, age=-1", {"id": 42, "name": "", "age": -1}),
        ("cast id=string, age=float64", {"id": "42", "name": "Ann", "age": 30.0}),
        ("extract name", "Ann"),
        ("extract id; cast string; wrap n", {"n": "42"}),
        ("keep id; wrap row; flatten _", {"row_id": 42}),
        ("rename name=n; drop name; mask n=x; cast n=boolean", {"id": 42, "n": False, "age": 30}),
        ("drop name in public.other; drop age not in public.other", {"id": 42, "name": "Ann"}),
        ("route *=all; drop name on all; drop age on shop.*", {"id": 42, "age": 30}),
    ],
)
def test_steps_reshape_a_flat_row_in_their_order(steps, expected):
    assert json.dumps(flat(steps, 42, "Ann", 30)) == json.dumps(expected)


def test_in_an_envelope_a_step_acts_on_both_rows_unless_it_says_value():
    change = update(1, "new", 2, old=(1, "old", 2))
    [(_, _, value, _)] = records("rename name=n; drop age; value keep before, after, op", change, source=FULL)
    assert json.loads(value) == {"before": {"id": 1, "n": "old"}, "after": {"id": 1, "n": "new"}, "op": "u"}


@pytest.mark.parametrize(
    ("steps", "key_format", "expected"),
    [
        ("key extract id", "json", b"42"),
        ("key extract id; key cast string", "json", b'"42"'),
        ("key extract id", "json-with-schema", b'{"schema":{"type":"int32","optional":false},"payload":42}'),
        ("key extract id", "avro", b"\0\0\0\0\1T"),
        ("key extract id", "string", b"42"),
        ("key extract id", "integer", b"\0\0\0*"),
        ("key extract id", "long", b"\0\0\0\0\0\0\0*"),
        ("", "string", b"Struct{id=42}"),
        ("key from name, id; key add t={table}", "string", b"Struct{name=Ann,id=42,t=users}"),
        ("rename id=user; key from user", "json", b'{"user":42}'),
    ],
)
def test_a_row_its_delete_and_its_tombstone_share_the_reshaped_key(steps, key_format, expected):
    found = records(steps, ANN, delete(old=(42, "Ann", 30)), source=FULL, key_format=key_format)
    assert [key for _, key, _, _ in found] == [expected] * 3


@pytest.mark.parametrize(
    ("kind", "text", "target", "expected"),
    [
        ("int8", "4294967297", "int32", 1),
        ("int4", "200", "int8", -56),
        ("int4", "0", "boolean", False),
        ("float8", "-2.9", "int64", -2),
        ("float8", "1e30", "int32", 2**31 - 1),
        ("float8", "NaN", "int32", 0),
        ("float8", "1e21", "string", "1.0E21"),
        ("float8", "0.123456789", "float32", 0.12345679),
        ("float4", "0.1", "float64", 0.10000000149011612),
        ("bool", "t", "string", "true"),
        ("text", "TRUE", "boolean", True),
        ("text", "-17", "int16", -17),
        ("bytea", r"\x01ff", "string", "Af8="),
        (numeric(8, 2), "-12.50", "string", "-12.50"),
        (numeric(8, 2), "12.50", "float64", 12.5),
        (numeric(12, 9), "0.000000010", "string", "1.0E-8"),
        ("int8", "9007199254740993", "float64", 9007199254740992.0),
        ("date", "2031-07-04", "string", "2031-07-04"),
        ("timestamp", "2031-07-04 08:09:10.25", "string", "2031-07-04T08:09:10.250Z"),
    ],
)
def test_a_cast_gives_what_javas_does(kind, text, target, expected):
    settings = {"source": table(id="int4", v=kind), "compat": "debezium", "time_mode": "connect"}
    assert repr(flat(f"cast v={target}", 1, text, **settings)["v"]) == repr(expected)
    assert flat(f"cast v={target}", 1, None, **settings)["v"] is None


def test_a_value_that_cannot_be_cast_blocks_without_being_shown():
    with pytest.raises(UnpublishableError, match="column name holds a value that cannot be cast") as caught:
        flat("cast name=int32", 1, "hunter2", 3)
    assert "hunter2" not in f"{caught.value} {caught.value.__context__}"


@pytest.mark.parametrize("document", ['{"a": true}', "[1]", "12", '"12"', "null", "true"])
@pytest.mark.parametrize(
    "steps",
    [*(f"cast v={kind}" for kind in ("string", "int32", "float64", "boolean")), "topic from v; drop v"],
)
def test_steps_read_embedded_json_as_its_text(steps, document):
    def outcome(json_mode):
        stream = encoder(table(id="int4", v="jsonb"), transforms=steps, envelope="flat", json_mode=json_mode)
        try:
            return run(stream, insert(1, document))
        except UnpublishableError as error:
            return str(error)

    assert outcome("embedded") == outcome("string")


CHAINS = [
    "key extract id",
    "key extract id; key cast string; cast id=int64, age=string; rename name=n",
    "mask name=x; key rename id=k; key wrap outer",
    "flatten",
    "value drop op, source",
    "extract after",
    "wrap event; schema name=com.shop.Event",
]


@pytest.mark.parametrize("steps", CHAINS)
@pytest.mark.parametrize("formats", ["json", "json-with-schema", "avro", "protobuf", "json string"])
@pytest.mark.parametrize("compat", ["none", "debezium"])
def test_verify_and_sweeps_read_back_what_the_stream_wrote(steps, formats, compat):
    names = formats.split()
    stream = encoder(USERS, transforms=steps, format=names[0], key_format=names[-1], compat=compat)
    written = stream.plans[1]
    created, other, deleted, *rest = run(stream, ANN, insert(42, "Ann", 31), delete(key=(42, None, None)))
    [copied] = written.copied([b"42\tAnn\t30\n"], 5)
    assert not written.incomparable
    assert copied[1] == created[1]
    assert written.row(copied[2]) == written.row(created[2]) != written.row(other[2])
    assert written.row(created[2]).keys() == {"id", "name", "age"}
    assert written.row(deleted[2]) is None

    swept = written.deleted(created[1], 9)
    assert [(key, value is None) for _, key, value, _ in swept] == [
        (key, value is None) for _, key, value, _ in (deleted, *rest)
    ]
    assert written.row(swept[0][2]) is None


@pytest.mark.parametrize("steps", ["wrap row", "wrap row; flatten", "add a=b", "extract name; wrap row"])
def test_no_step_turns_a_tombstone_into_a_record(steps):
    found = records(steps, delete(key=(42, None, None)), envelope="flat")
    assert found == [("shop.public.users", b'{"id":42}', None, None)]


def test_a_sweeps_delete_has_the_key_in_the_form_that_the_row_gives_it():
    written = plan("key extract id; cast id=string; rename id=user", key_format="long")
    [(_, _, value, _), _] = written.deleted((7).to_bytes(8), 9)
    assert json.loads(value)["before"] == {"user": "7", "name": None, "age": None}


@pytest.mark.parametrize("old_key", [b'{"id":7}', b"[7]", b"\xff"])
def test_a_key_from_before_the_steps_is_swept_by_a_tombstone(old_key):
    assert plan("key extract id").deleted(old_key, 9) == [("shop.public.users", old_key, None, None)]


def test_a_rewritten_delete_is_told_from_a_row_after_its_mark_is_renamed():
    stream = encoder(USERS, transforms="rename __deleted=gone", envelope="flat", flat_deletes="rewrite")
    created, deleted, _ = run(stream, ANN, delete(key=(42, None, None)))
    assert [stream.plans[1].row(each[2]) for each in (created, deleted)] == [
        {"id": 42, "name": "Ann", "age": 30},
        None,
    ]


def test_a_placeholder_is_known_under_its_new_name_and_a_dropped_column_is_not_read_again():
    change = update(1, UNCHANGED, 2)
    stream = encoder(USERS, transforms="rename name=n", unchanged_toast="placeholder")
    assert stream.plans[1].row(run(stream, change)[0][2])["name"] is UNAVAILABLE
    assert [each.columns for each in records("rename name=n", change)] == [("name",)]
    assert json.loads(records("drop name", change)[0][2])["after"] == {"id": 1, "age": 2}


def test_no_step_reaches_the_clear_value_of_a_hidden_column():
    hashed = {"hash_columns": "public.users.name", "hash_key": "k", "key_format": "string"}
    [(_, key, value, _)] = records("rename name=n; key from n; key extract n", ANN, source=FULL, **hashed)
    assert key.decode() == json.loads(value)["after"]["n"] != "Ann"
    assert flat("rename name=n", 1, "Ann", 2, mask_columns="*.name=3")["n"] == "***"
    with pytest.raises(SetupError, match="no field 'name'"):
        plan("key from name", exclude_columns="*.name")
    with pytest.raises(SetupError, match="has no column left"):
        plan("key from name", mask_columns="*.name=3")


@pytest.mark.parametrize(
    ("steps", "source", "settings", "key", "warning"),
    [
        ("key from name", FULL, {}, ("name",), "is not known to be unique"),
        ("key extract a", table(key=("a", "b"), a="int4", b="int4"), {}, ("a",), "is not known to be unique"),
        ("extract op", USERS, {}, ("id",), "no column of public.users is left"),
        ("key mask a", table(key=("a", "b"), a="int4", b="int4"), {}, ("b",), "is not known to be unique"),
        (
            "key from id, name",
            USERS,
            {},
            ("id", "name"),
            'ALTER TABLE "public"."users" REPLICA IDENTITY FULL',
        ),
        (
            "drop __deleted",
            USERS,
            {"envelope": "flat", "flat_deletes": "rewrite", "tombstones": False},
            ("id",),
            "looks like any other row",
        ),
    ],
)
def test_a_chain_that_gives_up_the_promise_says_so(steps, source, settings, key, warning):
    written = plan(steps, source, **settings)
    assert (written.key, "WALFERRY_TRANSFORMS" in written.incomparable) == (key, True)
    assert warning in " ".join(written.warnings)


def test_a_unique_index_vouches_for_a_new_key_unless_a_partition_does_not_send_it():
    facts = KeyFacts(frozenset({"insert", "update", "delete"}), unique=(frozenset({"name"}),))
    assert not plan("key from name", replace(FULL, key_facts=facts)).warnings
    facts = replace(facts, partition_identities=((frozenset({"id"}), ("public.old",)),))
    [warning] = plan("key from name", replace(FULL, key_facts=facts)).warnings
    assert "ALTER TABLE public.old REPLICA IDENTITY FULL" in warning


def test_a_key_that_a_delete_does_not_carry_gets_no_tombstone():
    assert not records("key from age", delete(key=(42, None, None)), envelope="flat", compat="debezium")


@pytest.mark.parametrize(("compat", "ops"), [("none", ["d", None, "c"]), ("debezium", ["u"])])
def test_an_update_of_the_new_key_moves_the_row_except_as_debezium(compat, ops):
    found = records("key from id, name", update(1, "b", 2, old=(1, "a", 2)), source=FULL, compat=compat)
    assert [value and json.loads(value)["op"] for _, _, value, _ in found] == ops
    warnings = plan("key from id, name", FULL, compat=compat).warnings
    assert ["leaves the old key" in each for each in warnings] == [True] * (compat == "debezium")


@pytest.mark.parametrize(
    ("steps", "settings", "message"),
    [
        ("key extract user_id", {}, "no field 'user_id' by then, only id\n.*not in public.users"),
        ("rename name=age", {}, "two fields would be called 'age'"),
        ("key extract id; key drop id", {}, "has no fields by then"),
        ("extract before", {}, "a new row of public.users has no value"),
        ("key from ts_ms, id", {}, "has a position or a time in it"),
        ("key from op, id", {}, "differs by operation"),
        ("mask age=old", {}, "'old' is no int32"),
        ("value cast source=string", {}, "struct cannot become string"),
        ("rename name='a b', age=a_b", {"format": "avro"}, "two fields of one name"),
        ("key from name; key extract name", {"key_format": "integer"}, "is no integer"),
        ("topic from name", {}, "cannot hold the envelope's fields"),
    ],
)
def test_a_step_that_does_not_fit_a_table_is_refused_with_the_reason(steps, settings, message):
    with pytest.raises(SetupError, match=message):
        plan(steps, **settings)


@pytest.mark.parametrize("key_format", ["json", "string"])
def test_tables_share_a_topic_only_if_a_constant_in_the_key_tells_them_apart(key_format):
    def both(steps):
        plans = planner(transforms=steps, key_format=key_format)
        return plans, [plans.plan(table(name, oid=oid)) for oid, name in enumerate(("a.t", "b.t"))]

    plans, group = both("route *=all; key extract id")
    assert "keys of one form" in str(*plans.check(group))
    plans, group = both("route *=all; key add from=b in b.t")
    assert "different constant fields" in str(*plans.check(group))
    plans, (first, second) = both("key add from={schema}; route *=all")
    [(topic, key, _, _)] = first.copied([b"1\tx\n"], 5)
    assert (plans.check([first, second]), topic, first.owns(key), second.owns(key)) == (
        [],
        "all",
        True,
        False,
    )


def test_a_column_can_name_the_topic_and_later_routes_see_it():
    steps = "topic from name; drop name; key extract id; route re:(A.*)=people.$1"
    changes = (ANN, update(42, "Bo", 31), insert(1, None, 2), delete(key=(42, None, None)))
    assert [each[:3] for each in records(steps, *changes, envelope="flat")] == [
        ("people.Ann", b"42", b'{"id":42,"age":30}'),
        ("Bo", b"42", b'{"id":42,"age":31}'),
        ("shop.public.users", b"1", b'{"id":1,"age":2}'),
    ]
    with pytest.raises(UnpublishableError, match="cannot be routed"):
        records(steps, insert(1, "no spaces", 2), envelope="flat")


def test_routes_follow_an_outbox():
    outbox = table(id="int4", aggregatetype="text", aggregateid="text", payload="text")
    steps = r"route re:outbox\.event\.(.*)=$1s; route orders=sales; key extract id"
    events = insert(1, "order", "7", "{}"), insert(2, "parcel", "8", "{}")
    found = records(steps, *events, source=outbox, outbox_tables="*")
    assert [each[:2] for each in found] == [("sales", b"7"), ("parcels", b"8")]


def test_a_skipped_table_gives_no_record():
    stream = encoder(USERS, transforms="route *=gone; skip on gone")
    assert (run(stream, ANN), stream.plans[1].copied([b"1\tx\t2\n"], 5), stream.plans[1].topic) == (
        [],
        [],
        None,
    )


def settings_of(**given):
    required = {"POSTGRES_URL": "postgresql://db/shop", "KAFKA_BOOTSTRAP_SERVERS": "kafka:9092"}
    return load({f"WALFERRY_{name}": text for name, text in (required | given).items()})


def test_only_steps_that_change_a_tables_records_enter_its_definition():
    def stored(steps):
        written = plan(steps)
        return key_shape(written, settings_of()), written.value_steps

    keys, values = stored("")
    assert type(plan("drop other; key extract id in public.other")) is TablePlan
    assert stored("drop other; key extract id in public.other") == (keys, values)
    assert stored("RENAME  name = 'n' in public.*") == (keys, ("rename name=n",))
    assert stored("key extract id") == ([*keys, "key extract id"], values)
    assert stored("cast id=string; key from id")[0] != stored("cast id=int64; key from id")[0]


def test_a_misspelt_step_stops_the_start_only_if_it_was_to_hide_something():
    steps = parse_steps("drop name, Age; mask name in public.user; rename nmae=n; cast age=string; keep id")
    found = unused_steps(
        planner(transforms=steps).settings, [plan(steps), plan(steps, replace(table(), oid=2))]
    )
    assert [(type(each), each.what.partition("TRANSFORMS ")[2]) for each in found] == [
        (SetupError, "finds no field Age in any table"),
        (SetupError, "applies to no table"),
        (Advice, "finds no field nmae in any table"),
    ]


def test_steps_are_read_as_people_type_them_and_written_so_that_they_read_the_same():
    typed = """Key Extract id ;;\r\n  # the rest
        drop key  "in", 'it''s' NOT IN public.a,public.b on "re:x{1,2}"\n add a = '' """
    written = 'key extract id; drop key, "in", "it\'s" not in public.a, public.b on "re:x{1,2}"; add a=""'
    assert "; ".join(map(str, settings_of(TRANSFORMS=typed).transforms)) == written
    assert "; ".join(map(str, parse_steps(written))) == written


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("drop a; renme a=b", "step 2: 'renme' is no step; did you mean rename"),
        ("rename a b", "as in `rename email=contact`"),
        ("rename a=b, drop c", "put a semicolon before drop"),
        ("drop a, mask b", "semicolon"),
        ("drop a in users", "public.users"),
        ("drop a in", "no pattern follows"),
        ("drop 'a", "never closed"),
        ("drop \u201ca\u201d", "curly quote"),
        ("add a=", "write a=''"),
        ("cast a=text", "'text' is no type"),
        ("route re:(a)=$2", "uses a group"),
        ("route 're:(a'=b", "no regular expression"),
        ("key skip on a", "leave out `key`"),
        ("skip", "would publish nothing"),
        ("schema version=0", "a version from 1"),
    ],
)
def test_a_step_that_cannot_be_read_is_refused_with_its_fix(typed, message):
    with pytest.raises(SetupError, match="WALFERRY_TRANSFORMS is wrong") as caught:
        settings_of(TRANSFORMS=typed)
    assert message in str(caught.value)
