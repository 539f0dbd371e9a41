"""What each migration calls for, decided without a server."""

from dataclasses import replace

import pytest

from tests.unit.catalog.model import ALL_OPERATIONS, OID, Model, work
from walferry.pipeline.schema.differences import lost_history
from walferry.pipeline.schema.remedies import remedy_for
from walferry.replication.publications import Leaf
from walferry.settings.records import REGISTRY_FORMATS
from walferry.state import transitions
from walferry.state.table_definition import DEFINITION_JSON, LeafState
from walferry.state.table_state import Position, TableState
from walferry.state.transitions import Remedy

COLUMNS = {"price": "numeric(8,2)", "at": "timestamp", "net": "cidr", "p": "pair"}
COMPARE = "compare and sweep"

# Each has the traces that a statement leaves, what must follow, and what the log says.
MIGRATIONS = {
    "a nullable column": (lambda t: t.add("c", "int"), "nothing", ""),
    "a default set after the column": (lambda t: t.add("c", "int", default="7"), "nothing", ""),
    "a column with a default": (
        lambda t: t.add("c", "int", is_filled=True),
        "copy",
        "column c was added with a value",
    ),
    "a column with a volatile default": (
        lambda t: (t.add("c", "int", default="random()"), t.rewrite()),
        "copy and sweep",
        "column c was added with a value",
    ),
    "a default that was dropped before a VACUUM FULL": (
        lambda t: (t.add("c", "int"), t.rewrite()),
        COMPARE,
        "its rows were rewritten as column c was altered",
    ),
    "a dropped column": (lambda t: t.drop("v"), "copy", "column v was dropped"),
    "a renamed column": (lambda t: t.alter("v", name="w"), "copy", "column v was renamed to w"),
    "a column dropped and added again": (lambda t: (t.drop("n"), t.add("n", "int")), "copy", "n was dropped"),
    "the same type with USING": (lambda t: (t.alter("n"), t.rewrite()), COMPARE, "column n was altered"),
    "a longer varchar": (lambda t: t.alter("v", type="varchar(20)"), "nothing", ""),
    "varchar to text": (lambda t: t.alter("v", type="text"), "nothing", ""),
    "more precision": (lambda t: t.alter("price", type="numeric(12,2)"), "nothing", ""),
    "int to bigint, perhaps with USING": (
        lambda t: (t.alter("n", type="bigint"), t.rewrite()),
        COMPARE,
        "column n was altered",
    ),
    "a key from int to bigint": (lambda t: (t.alter("id", type="bigint"), t.rewrite()), COMPARE, "column id"),
    "a key from int to text": (
        lambda t: (t.alter("id", type="text"), t.rewrite()),
        "copy and sweep",
        "column id changed from int to text",
    ),
    "timestamp to timestamptz": (
        lambda t: t.alter("at", type="timestamptz"),
        "copy",
        "column at changed from timestamp to timestamptz",
    ),
    "cidr to inet, which prints otherwise": (lambda t: t.alter("net", type="inet"), COMPARE, "cidr to inet"),
    "a label renamed inside a composite": (
        lambda t: t.labels.update({"1": ["high", "6"]}),
        COMPARE,
        "label up of type mood was renamed to high",
    ),
    "a label added, and perhaps renamed": (
        lambda t: t.labels.update({"3": ["so", "6"]}),
        COMPARE,
        "label so",
    ),
    "an attribute added": (lambda t: t.attributes.append(25), COMPARE, "attributes of type pair"),
    "an attribute added and dropped": (lambda t: t.attributes.append(0), COMPARE, "attributes of type pair"),
    "SET NOT NULL": (lambda t: t.alter("n", not_null=True), "nothing", ""),
    "SET DEFAULT": (lambda t: t.alter("n", default="1"), "nothing", ""),
    "VACUUM FULL, or an unlogged spell": (Model.rewrite, COMPARE, "unlogged"),
    "a rename that was undone": (lambda t: t.alter("v"), COMPARE, "column v was altered, and is as it was"),
    "a label's rename that was undone": (lambda t: t.labels.update({"1": ["up", "7"]}), COMPARE, "label up"),
    "a column added, dropped and added": (
        lambda t: (t.add("c", "int"), t.drop("c"), t.add("c", "int")),
        COMPARE,
        "came and went",
    ),
    "a key dropped and added again": (lambda t: setattr(t, "index", {30001}), COMPARE, "index"),
    "a key's index rebuilt": (lambda t: setattr(t, "index", {30000, 30001}), "nothing", ""),
    "publication options changed and back": (lambda t: setattr(t, "publication", "6:a"), COMPARE, "options"),
    "a publication's new owner": (lambda t: setattr(t, "publication", "6:b"), COMPARE, "was altered"),
    "a spell in another schema": (lambda t: setattr(t, "schema_xmin", "6"), COMPARE, "another schema"),
    "a new key": (lambda t: setattr(t, "key", ("n",)), "copy and sweep", "its key changed from (id) to (n)"),
    "a key that swaps names": (
        lambda t: (t.alter("id", name="x"), t.alter("n", name="id"), t.alter("x", name="n")),
        "copy and sweep",
        "column n was renamed to id",
    ),
    "a row filter": (lambda t: setattr(t, "row_filter", "id > 1"), "copy and sweep", "row filter"),
    "a shorter column list": (lambda t: t.unpublished.add("v"), "copy and sweep", "v is no longer published"),
}


@pytest.mark.parametrize(("migrate", "expected", "why"), MIGRATIONS.values(), ids=MIGRATIONS)
def test_a_migration_gets_its_remedy_once(migrate, expected, why):
    table = Model(columns=COLUMNS)
    migrate(table)
    remedy = table.remedy()
    assert work(remedy) == expected
    assert why in (remedy.why if remedy else "")
    table.store()
    assert table.remedy() is None


@pytest.mark.parametrize("migrate", [each[0] for each in MIGRATIONS.values()], ids=MIGRATIONS)
def test_an_outbox_is_never_copied_again_or_stale(migrate):
    event = {"aggregatetype": "text", "aggregateid": "text", "payload": "text"}
    table = Model(columns=COLUMNS | event, outbox_tables="public.t", outbox_id_column="aggregateid")
    migrate(table)
    assert table.remedy() is None


@pytest.mark.parametrize(
    "setup", [{"on_schema_change": "report"}, {"compat": "debezium"}, {"snapshot": "never"}, {"key": ()}]
)
@pytest.mark.parametrize(
    ("migration", "expected"),
    [
        ("a renamed column", "stale"),
        ("the same type with USING", "stale"),
        ("VACUUM FULL, or an unlogged spell", "stale unless truncated"),
        ("a nullable column", "nothing"),
        ("SET DEFAULT", "nothing"),
    ],
)
def test_a_table_that_may_not_be_backfilled_is_stale_only_when_it_may_differ(setup, migration, expected):
    table = Model(columns={"m": "mood"}, **setup)
    MIGRATIONS[migration][0](table)
    assert work(table.remedy()) == expected


@pytest.mark.parametrize("migration", ["a label added, and perhaps renamed", "a publication's new owner"])
@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ({"key": ()}, "stale"),
        ({"skip_operations": "update"}, "stale"),
        ({"on_schema_change": "report"}, "nothing"),
    ],
)
def test_what_may_hide_a_second_change_makes_a_table_stale_unless_a_check_can_tell(
    setup, migration, expected
):
    table = Model(columns={"m": "mood"}, **setup)
    MIGRATIONS[migration][0](table)
    assert work(table.remedy()) == expected


def with_format(name, kind):
    registry = {"schema_registry_url": "http://registry"} if name in REGISTRY_FORMATS else {}
    return Model(columns={"c": kind}, format=name, **registry)


@pytest.mark.parametrize(
    ("format_name", "was", "now", "expected"),
    [
        ("avro", "timestamp", "timestamptz", "copy"),
        ("avro", "timestamp[]", "timestamptz[]", "copy"),
        ("avro", "text", "jsonb", "copy"),
        ("json-with-schema", "text", "jsonb", "copy"),
        ("json", "text", "jsonb", COMPARE),
        ("protobuf", "text", "jsonb", COMPARE),
        ("avro", "cidr", "inet", COMPARE),
        ("avro", "numeric(8,2)", "numeric(12,2)", "nothing"),
        ("avro", "varchar(10)", "text", "nothing"),
    ],
)
def test_equal_values_are_copied_again_if_the_schema_gives_them_another_meaning(
    format_name, was, now, expected
):
    table = with_format(format_name, was)
    before = table.carried()
    table.alter("c", type=now)
    assert work(table.remedy()) == expected
    assert work(table.remedy_for_past(before)) == expected


def test_a_table_that_its_publication_lists_cannot_have_been_unlogged():
    table = Model(on_schema_change="report")
    table.listings = {"1"}
    table.rewrite()
    assert table.remedy() is None


@pytest.mark.parametrize("setup", [{"compat": "debezium"}, {"snapshot": "never"}])
def test_backfill_may_be_chosen_where_it_is_not_the_default(setup):
    table = Model(on_schema_change="backfill", **setup)
    table.drop("v")
    assert work(table.remedy()) == "copy"


@pytest.mark.parametrize(("snapshot", "expected"), [("initial", "copy and sweep"), ("never", "stale")])
def test_a_default_in_a_keys_schema_moves_every_key_even_under_report(snapshot, expected):
    table = Model(compat="debezium", format="json-with-schema", snapshot=snapshot)
    table.alter("id", default="7")
    assert work(table.remedy()) == expected


@pytest.mark.parametrize(
    ("was", "now", "expected"),
    [(1, 2, "copy and sweep"), (1, 1, "nothing"), (None, 2, "nothing"), (1, None, "nothing")],
)
def test_a_new_schema_id_moves_every_key(was, now, expected):
    table = Model()
    new = table.carried()
    new = replace(new, definition=replace(new.definition, key_schema_id=now))
    old = replace(table.stored, key_schema_id=was)
    assert work(remedy_for(old, new, table.settings)) == expected


@pytest.mark.parametrize("on_truncate", ["skip", "record"])
def test_a_comparison_keeps_the_keys_that_truncates_left_unless_keys_may_have_moved(on_truncate):
    table = Model(on_truncate=on_truncate)
    table.rewrite()
    assert work(table.remedy()) == "compare"
    table.alter("id")
    assert work(table.remedy()) == COMPARE


@pytest.mark.parametrize(("left_out", "expected"), [("delete", "compare"), ("update", "stale")])
def test_a_comparison_brings_back_no_operation_that_is_left_out(left_out, expected):
    table = Model()
    table.operations = ALL_OPERATIONS - {left_out}
    table.store()
    table.alter("v")
    assert work(table.remedy()) == expected


def test_a_column_that_the_records_leave_out_may_change_freely():
    table = Model(exclude_columns="public.t.v,public.t.secret")
    table.alter("v", type="int")
    table.add("secret", "text", is_filled=True)
    assert table.remedy() is None
    table.drop("v")
    assert table.remedy() is None


def test_a_masked_column_has_a_value_from_the_start():
    table = Model(mask_columns="public.t.secret=3")
    table.add("secret", "text")
    assert work(table.remedy()) == "copy"


def test_a_longer_varchar_lengthens_a_salted_hash():
    table = Model(hash_columns="public.t.v", hash_method="salted", hash_key="a secret that is long")
    table.alter("v", type="varchar(20)")
    assert work(table.remedy()) == COMPARE


def test_an_old_column_that_begins_to_be_published_has_values():
    table = Model()
    table.unpublished = {"v"}
    table.store()
    table.unpublished = set()
    assert table.remedy().why == "column v is now published"


def test_a_new_column_of_an_enum_is_doubted_only_if_a_label_may_have_been_renamed():
    table = Model()
    table.add("m", "mood")
    assert table.remedy() is None
    table.labels["1"] = ["high", "6"]
    assert work(table.remedy()) == COMPARE


HASHED = {"hash_columns": "public.t.v", "hash_key": "a secret that is long"}


def after_restart(before, after, **table):
    """The work that follows a change from these settings to those."""
    was, now = Model(**table, **before), Model(**table, **after)
    return work(remedy_for(was.stored, now.carried(), now.settings))


@pytest.mark.parametrize(
    ("setting", "kind"),
    [
        ({"decimal_mode": "double"}, "numeric(8,2)"),
        ({"time_mode": "connect"}, "timestamp"),
        ({"time_mode": "connect"}, "timestamp[]"),
        ({"array_mode": "text"}, "timestamp[]"),
        ({"json_mode": "embedded"}, "jsonb"),
        ({"unknown_types": "bytes"}, "pair"),
    ],
)
def test_a_new_mode_copies_the_tables_that_have_its_type_and_no_others(setting, kind):
    assert after_restart({}, setting, columns={"c": kind}) == "copy"
    assert after_restart({}, setting, columns={"c": "mood"}) == "nothing"
    assert after_restart({}, setting, columns={"c": kind}, exclude_columns="public.t.c") == "nothing"
    assert after_restart({}, setting, columns={"c": kind}, mask_columns="public.t.c=3") == "nothing"


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"truncate_columns": "public.t.v=3"}, {"mask_columns": "public.t.v=3"}, "copy"),
        ({"truncate_columns": "public.t.v=3"}, {"truncate_columns": "public.t.v=2"}, "copy"),
        ({"mask_columns": "public.t.v=3"}, {"mask_columns": "public.t.v=4"}, "copy"),
        ({"mask_columns": "public.t.v=3"}, {"mask_columns": "*.v=3"}, "nothing"),
        (HASHED, HASHED | {"hash_key": "another secret that is long"}, "copy"),
        (HASHED, HASHED | {"hash_algorithm": "sha-512"}, "copy"),
        ({}, {"format": "json-with-schema", "key_format": "json"}, "copy"),
        ({}, {"envelope": "flat"}, "copy"),
        ({"envelope": "flat"}, {"envelope": "flat", "flat_fields": "op"}, "copy"),
        ({}, {"envelope": "flat", "on_schema_change": "report"}, "stale"),
        ({"skip_operations": "delete"}, {}, COMPARE),
        ({"skip_origins": "*"}, {}, COMPARE),
        ({"on_truncate": "skip"}, {}, COMPARE),
        ({"unchanged_toast": "placeholder"}, {}, "copy"),
        ({}, {"skip_operations": "delete", "unchanged_toast": "placeholder"}, "nothing"),
        ({}, {"tombstones": "false", "check_seconds": "9"}, "nothing"),
    ],
)
def test_a_setting_that_changes_what_a_topic_should_hold_is_a_migration(before, after, expected):
    assert after_restart(before, after) == expected


def test_a_definition_that_was_stored_without_its_settings_takes_todays_as_they_are():
    table = Model(columns=COLUMNS, decimal_mode="double", skip_operations="delete", **HASHED)
    stored = DEFINITION_JSON.dump_json(
        table.stored, exclude={"shape": {"value_settings", "omissions", "schema_xmins"}}
    )
    table.stored = DEFINITION_JSON.validate_json(stored)
    assert table.remedy() is None


@pytest.mark.parametrize(
    ("migration", "expected"),
    [
        ("a renamed column", "copy"),
        ("the same type with USING", "copy"),
        ("a spell in another schema", "copy"),
        ("a label added, and perhaps renamed", "copy"),
        ("VACUUM FULL, or an unlogged spell", "stale unless truncated"),
        ("a nullable column", "nothing"),
    ],
)
def test_a_keyless_table_is_copied_again_for_our_own_consumer(migration, expected):
    table = Model(key=(), columns={"m": "mood"}, consumer_metadata="true")
    MIGRATIONS[migration][0](table)
    assert work(table.remedy()) == expected


@pytest.mark.parametrize(
    ("memberships", "expected", "loses_history"),
    [
        ({"1"}, "nothing", False),
        ({"1", "2", "3"}, "nothing", False),
        ({"1", "3"}, COMPARE, True),
        ({"3"}, "copy and sweep", True),
    ],
)
def test_a_table_may_have_missed_changes_if_it_left_one_publication_and_joined_one(
    memberships, expected, loses_history
):
    table = Model()
    table.leaves[OID] = replace(table.leaves[OID], memberships=frozenset({"1", "2"}))
    table.store()
    table.leaves[OID] = replace(table.leaves[OID], memberships=frozenset(memberships))
    assert work(table.remedy()) == expected
    assert bool(lost_history(table.stored, table.carried().definition)) == loses_history


@pytest.mark.parametrize("leave", ["drop", "rename"])
def test_changes_that_wait_for_a_copy_hold_their_topic_once_another_table_can_take_it(leave):
    definition = Model(key=()).stored
    state = transitions.paused(TableState(definition=definition), "copy", Position(lsn=1), 0)
    assert not state.pause.holds_topics
    if leave == "drop":
        state = transitions.retired(state, 2)
    else:
        state = transitions.redefined(state, replace(definition, topic="other"))
    assert state.pause.holds_topics
    assert definition.topic in state.pause.topics


@pytest.mark.extended
def test_a_renamed_table_names_both_topics_unless_a_route_keeps_the_old_one():
    table = Model()
    table.name = "u"
    assert table.remedy().why == (
        "it was renamed from public.t, so its records move from topic walferry.public.t to walferry.public.u"
    )
    routed = Model(topic_routes="public.u=walferry.public.t")
    routed.name = "u"
    assert routed.remedy() is None


def test_many_changes_give_one_remedy_with_a_short_reason():
    table = Model()
    for number in range(50):
        table.add(f"c{number}", "int", is_filled=True)
    assert table.remedy() == Remedy(
        "column c0 was added with a value; column c1 was added with a value;"
        " column c2 was added with a value; and 47 more",
        copy=frozenset({OID}),
    )


def test_a_new_partition_is_copied_alone_beside_a_comparison_of_the_rest():
    table = Model(leaves=(1, 2))
    table.leaves[3] = Leaf(3, "public", "t3", 3, frozenset({"1"}))
    table.alter("v")
    assert (table.remedy().copy, table.remedy().compare) == ({3}, True)


@pytest.mark.parametrize(
    ("between", "undo", "expected"),
    [
        (lambda t: None, lambda t: t.add("c", "int"), "nothing"),
        (lambda t: None, lambda t: t.alter("n", type="bigint"), "nothing"),
        (lambda t: t.add("c", "int"), lambda t: t.drop("c"), "copy"),
        (lambda t: t.alter("v", name="w"), lambda t: t.alter("w", name="v"), "copy"),
        (lambda t: t.alter("n", type="oid"), lambda t: t.alter("n", type="int"), COMPARE),
        (lambda t: t.unpublished.add("n"), lambda t: t.unpublished.clear(), COMPARE),
        (lambda t: t.alter("id", type="text"), lambda t: t.alter("id", type="int"), "copy and sweep"),
        (lambda t: setattr(t, "key", ("n",)), lambda t: setattr(t, "key", ("id",)), "copy and sweep"),
        (lambda t: setattr(t, "name", "u"), lambda t: setattr(t, "name", "t"), "copy and sweep"),
    ],
)
def test_rows_that_were_written_under_another_definition_are_put_right(between, undo, expected):
    table = Model()
    between(table)
    past = table.carried()
    undo(table)
    assert work(table.remedy_for_past(past)) == expected


@pytest.mark.parametrize(
    ("setup", "migrate", "expected"),
    [
        ({"columns": COLUMNS}, lambda t: None, "nothing"),
        ({}, lambda t: t.drop("v"), "copy"),
        ({}, Model.rewrite, COMPARE),
        ({}, lambda t: setattr(t, "key", ("n",)), "copy and sweep"),
        ({"columns": {"r": "regclass"}}, lambda t: None, COMPARE),
        (
            {"columns": {"r": "regclass"}, "key": ("r",), "compat": "debezium", "unknown_types": "text"},
            lambda t: None,
            "copy and sweep",
        ),
    ],
)
def test_the_upgrade_from_format_1_copies_only_what_changed(setup, migrate, expected):
    table = Model(**setup)
    table.store_as_format_1()
    migrate(table)
    assert work(table.remedy()) == expected


def test_the_definition_of_a_root_with_2000_partitions_is_stored_small_and_whole():
    leaves = {
        oid: LeafState(filenode=oid + 9000 * (oid % 7 == 0), memberships=frozenset({f"16400/{oid // 3}"}))
        for oid in range(30000, 40000, 5)
    }
    definition = replace(Model().stored, leaves=leaves)
    stored = DEFINITION_JSON.dump_json(definition)
    assert len(stored) < 10_000
    assert DEFINITION_JSON.validate_json(stored) == definition


@pytest.mark.parametrize("setting", [{"exclude_columns": "public.t.v"}, {"mask_columns": "public.t.v=3"}])
def test_a_column_that_becomes_hidden_or_clear_changes_every_record(setting):
    clear, hidden = Model(), Model(**setting)
    assert work(remedy_for(clear.stored, hidden.carried(), hidden.settings)) == "copy"
    assert work(remedy_for(hidden.stored, clear.carried(), clear.settings)) == "copy"


def test_a_new_partition_makes_no_table_stale_that_is_never_copied():
    table = Model(leaves=(1, 2), snapshot="never")
    table.leaves[3] = Leaf(3, "public", "t3", 3, frozenset({"1"}))
    assert work(table.remedy()) == "a warning"
