"""Topic names, routes and chosen keys."""

from dataclasses import replace

import pytest

from tests.support.wire import brief, delete, encoder, insert, planner, run, table
from walferry.errors import SetupError

TENANTS = {"topic_routes": r"re:tenant_\d+\.(.+)=all.$1"}


def problems(*tables, **settings):
    plans = planner(**settings)
    named = [table(each) if isinstance(each, str) else each for each in tables]
    return [str(problem) for problem in plans.check([plans.plan(each) for each in named])]


@pytest.mark.parametrize(
    ("name", "routes", "topic"),
    [
        ('Sales.a "b"%-é🫐', "", "shop.Sales.a__b__-___"),
        ("public.orders", "public.order*=sales", "sales"),
        ("public.orders", "other.*=no, PUBLIC.*={prefix}-{table}, *=no", "shop-orders"),
        ("public.orders", r"re:([^.]+)\.([^.]+)\.([^.]+)=${3}1.$1", "orders1.shop"),
        ("public.x y", "public.x y=spaced.{table}", "spaced.x_y"),
        ("public.$1{table}", "*={table}", "_1_table_"),
    ],
)
def test_a_topic_is_named_after_its_table_or_by_the_first_route(name, routes, topic):
    assert planner(topic_routes=routes).plan(table(name)).topic == topic


def test_a_topic_may_have_249_characters_but_not_250():
    prefix = "p" * (249 - len(".public.t"))
    assert len(planner(topic_prefix=prefix).plan(table()).topic) == 249
    with pytest.raises(SetupError, match=r"(?s)250 characters.*WALFERRY_TOPIC_ROUTES=public\.t="):
        planner(topic_prefix=prefix + "p").plan(table())


@pytest.mark.parametrize("topic", ["..", "__consumer_offsets", "shop.walferry-state"])
def test_a_route_to_a_reserved_topic_is_refused(topic):
    with pytest.raises(SetupError, match="reserved"):
        planner(topic_routes=f"*={topic}").plan(table())


@pytest.mark.parametrize("names", [("public.x y", "public.x#y"), ("a_b.c", "a.b_c")])
def test_an_accidental_collision_is_refused_with_a_route_that_mends_it(names):
    [problem] = problems(*names, "public.other")
    assert all(name in problem for name in names)
    assert problems(*names, topic_routes=problem.partition("WALFERRY_TOPIC_ROUTES=")[2]) == []


def test_a_table_may_not_share_the_topic_of_an_event():
    [problem] = problems("public.t", topic_routes="*=shop.message", logical_messages="true")
    assert "logical messages" in problem


def test_tables_share_a_topic_only_with_a_key_field_that_tells_them_apart():
    tenants = "tenant_1.t", "tenant_2.t"
    assert "WALFERRY_ROUTE_KEY_FIELD" in problems(*tenants, **TENANTS)[0]
    assert problems(*tenants, **TENANTS, route_key_field="of") == []
    assert (
        "both get 't'" in problems(*tenants, **TENANTS, route_key_field="of", route_key_values="*={table}")[0]
    )
    assert "only one has a key" in problems(tenants[0], table(tenants[1], key=()), **TENANTS)[0]


@pytest.mark.parametrize("format_name", ["json", "json-with-schema", "avro"])
def test_each_table_of_a_shared_topic_owns_only_its_own_keys(format_name):
    tables = table("tenant_1.t", oid=1), table("tenant_11.t", oid=2)
    stream = encoder(
        *tables, **TENANTS, route_key_field="of", route_key_values="*={schema}", format=format_name
    )
    one, other = run(stream, insert(1, "a"), insert(1, "a", oid=2))
    plan = stream.plans[1]
    assert one[0] == other[0] == "all.t"
    assert plan.show_key(one[1]) == '{"id":1,"of":"tenant_1"}'
    assert [plan.owns(key) for key in (one[1], other[1], b"junk", b"1")] == [True, False, False, False]
    assert [record[1] for record in plan.deleted(one[1], 5)] == [one[1], one[1]]


def test_chosen_key_columns_key_rows_and_deletes():
    stream = encoder(table(full=True), key_columns="public.t = V + id")
    records = run(stream, insert(1, None), delete(old=(1, None)))
    assert [record[1] for record in records] == [b'{"v":null,"id":1}'] * 3
    assert stream.plans[1].key == ("v", "id")


def test_a_table_that_takes_only_inserts_may_have_any_key():
    assert brief(run(encoder(table(key=()), key_columns="*=v"), insert(1, "a")))[0][0] == {"v": "a"}


@pytest.mark.parametrize(
    ("columns", "message"),
    [("v", 'ALTER TABLE "public"."t" REPLICA IDENTITY FULL'), ("w", "no published column 'w'")],
)
def test_a_key_that_cannot_work_is_refused(columns, message):
    with pytest.raises(SetupError, match=message):
        planner(key_columns=f"public.t={columns}").plan(table())


@pytest.mark.parametrize(
    "source",
    [
        replace(table(key=("v",)), primary_key=("id",)),
        replace(table(key=(), full=True), unique_key=("v",)),
    ],
)
def test_compat_refuses_a_key_other_than_debeziums_until_one_is_chosen(source):
    with pytest.raises(SetupError, match=r"WALFERRY_KEY_COLUMNS=public\.t=v"):
        planner(compat="debezium").plan(source)
    assert planner(compat="debezium", key_columns="public.t=v").plan(source).key == ("v",)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("exclude_columns", "public.t.v, public.t.w"),
        ("hash_columns", "t.v"),
        ("mask_columns", "public.t=3"),
        ("truncate_columns", "v=3"),
        ("key_columns", "t=id"),
        ("outbox_tables", "public.outbox"),
        ("topic_routes", "shop.public.t=a, public.t=b, t=c"),
    ],
)
def test_a_pattern_that_matches_nothing_is_named(setting, value):
    [problem] = planner(hash_key="k", **{setting: value}).unmatched([table()])
    assert f"WALFERRY_{setting.upper()} matches no published" in str(problem)
