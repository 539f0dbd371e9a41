"""What `flink-sql` declares for each type and setting, and what it refuses."""

import re
from dataclasses import replace

import pytest

from tests.support.wire import numeric, pg_type, table
from walferry import settings as walferry_settings
from walferry.errors import SetupError
from walferry.flink.declarations import check_settings, declare
from walferry.records import PgType, Planner


def declared(source=None, native=(), **given):
    chosen = {"name": "shop", "postgres_url": "postgresql://ann:pg-secret@db/shop"}
    chosen |= {"kafka_bootstrap_servers": "kafka:9092"} | given
    settings = walferry_settings.load({f"WALFERRY_{name.upper()}": text for name, text in chosen.items()})
    check_settings(settings)
    return declare(Planner(settings, "shop", None).plan(source or table()), settings, native)


def type_of(kind, native=(), **given):
    return re.search(r"`v` (.+?)(  --.*)?\n", declared(table(id="int4", v=kind), native, **given))[1]


def test_a_table_is_an_upsert_table_over_its_topic_and_a_view_without_the_deletes():
    text = declared(table(key=("op", "n"), n="int8", op="text", after="bool"))
    assert text.startswith(
        "CREATE TEMPORARY TABLE `topic shop.public.t` (\n  `key_op` STRING,\n  `key_n` BIGINT,\n"
        "  `op` STRING,\n  `after` ROW<\n    `after` BOOLEAN\n  >,\n"
        "  PRIMARY KEY (`key_op`, `key_n`) NOT ENFORCED\n) WITH (\n  'connector' = 'upsert-kafka',\n"
    )
    assert "'properties.isolation.level' = 'read_committed'" in text
    assert text.endswith(
        "VIEW `public.t` AS SELECT\n  `key_n` AS `n`,\n  `key_op` AS `op`,\n  `after`.`after` AS `after`\n"
        "FROM `topic shop.public.t` WHERE `op` <> 'd';"
    )


def test_a_table_that_is_all_key_has_no_empty_row_type():
    assert "ROW<" not in declared(table(id="int4"))


def test_flat_rows_are_declared_without_an_envelope():
    assert "`op`" not in declared(envelope="flat")
    assert declared(envelope="flat", flat_deletes="rewrite").endswith("WHERE `__deleted` <> 'true';")


@pytest.mark.parametrize(
    ("kind", "usual", "native"),
    [
        ("int2", "INT", "INT"),
        ("oid", "BIGINT", "BIGINT"),
        ("float4", "FLOAT", "FLOAT"),
        ("bytea", "BYTES", "BYTES"),
        ("time", "STRING", "STRING"),
        ("numeric", "STRING", "STRING"),
        (numeric(38, 2), "STRING", "DECIMAL(38, 2)"),
        (numeric(39, 2), "STRING", "STRING"),
        (numeric(3, -2), "STRING", "DECIMAL(5, 0)"),
        (numeric(2, 6), "STRING", "DECIMAL(6, 6)"),
        ("money", "STRING", "DECIMAL(21, 2)"),
        ("date", "STRING", "DATE"),
        ("timestamp", "STRING", "TIMESTAMP(6)"),
        ("timestamptz", "STRING", "TIMESTAMP_LTZ(6)"),
        ("int4[]", "STRING", "ARRAY<INT>"),
        ("date[]", "STRING", "ARRAY<STRING>"),
        ("bool[]", "STRING", "STRING"),
        (pg_type("vector"), "ARRAY<FLOAT>", "ARRAY<FLOAT>"),
        (PgType(1, "date", builtin=False, kind="c"), "STRING", "STRING"),
    ],
)
def test_a_type_holds_every_value_unless_its_native_one_is_asked_for(kind, usual, native):
    assert (type_of(kind), type_of(kind, {"v"})) == (usual, native)


def test_a_type_follows_the_form_that_the_settings_give_it():
    assert type_of("timestamp", {"v"}, time_mode="logical") == "BIGINT"
    assert type_of("date", {"v"}, time_mode="isostring") == "STRING"
    assert type_of("int4[]", {"v"}, array_mode="text") == "STRING"
    assert type_of("bytea", binary_mode="hex") == "STRING"
    assert type_of("date", {"v"}, hash_columns="*.v", hash_key="k") == "STRING"
    assert type_of("int4", mask_columns="*.v=3") == "STRING"
    assert "`v`" not in declared(exclude_columns="*.v")


@pytest.mark.parametrize("kind", ["float8", "int4[]"])
def test_a_key_that_iceberg_cannot_take_is_text(kind):
    assert "`key_id` STRING," in declared(table(id=kind), {"id"})


def test_names_stay_text():
    text = declared(table("public.a`; DROP", id="int4", **{"x` INT, 'y": "text"}))
    assert "VIEW `public.a``; DROP` AS" in text
    assert "`after`.`x`` INT, 'y` AS `x`` INT, 'y`" in text


def test_the_protocol_is_printed_and_no_secret():
    text = declared(
        kafka_security_protocol="sasl_ssl",
        kafka_sasl_mechanisms="SCRAM-SHA-512",
        kafka_sasl_username="secret-user",
        kafka_sasl_password="secret-word",
        kafka_ssl_key_password="secret-key",
        hash_columns="*.v",
        hash_key="secret-salt",
    )
    assert "'properties.security.protocol' = 'SASL_SSL'" in text
    assert "'properties.sasl.mechanism' = 'SCRAM-SHA-512'" in text
    assert "secret" not in text.lower()


@pytest.mark.parametrize(
    ("kind", "given", "fix"),
    [
        ("text", {"format": "json-with-schema"}, "WALFERRY_FORMAT=json"),
        ("text", {"key_format": "string"}, "WALFERRY_KEY_FORMAT=json"),
        ("text", {"on_truncate": "record"}, "WALFERRY_ON_TRUNCATE=delete"),
        ("text", {"compat": "debezium"}, "WALFERRY_ON_TRUNCATE=delete"),
        ("text", {"on_oversize": "trim"}, "WALFERRY_ON_OVERSIZE=block"),
        ("text", {"unchanged_toast": "placeholder"}, "WALFERRY_UNCHANGED_TOAST=reread"),
        ("text", {"transforms": "rename v=w"}, "remove the step"),
        ("text", {"transforms": "skip on shop.public.t"}, "remove its `skip`"),
        ("text", {"topic_routes": "*=all", "route_key_field": "origin"}, "a topic of its own"),
        ("jsonb", {"json_mode": "embedded"}, "WALFERRY_JSON_MODE=string"),
        ("jsonb[]", {"json_mode": "embedded"}, "WALFERRY_JSON_MODE=string"),
        ("numeric", {"decimal_mode": "precise"}, "WALFERRY_DECIMAL_MODE=string"),
        ("numeric[]", {"decimal_mode": "double"}, "WALFERRY_DECIMAL_MODE=string"),
        ("timestamp", {"time_mode": "connect"}, "WALFERRY_TIME_MODE=iso"),
        ("interval", {"interval_mode": "numeric"}, "WALFERRY_INTERVAL_MODE=string"),
    ],
)
def test_settings_that_cannot_be_declared_are_refused_with_the_fix(kind, given, fix):
    with pytest.raises(SetupError) as refusal:
        type_of(kind, **given)
    assert fix in str(refusal.value).partition("fix: ")[2]


def test_a_setting_that_does_a_table_no_harm_is_accepted():
    assert declared(table(full=True), unchanged_toast="placeholder", json_mode="embedded")


def test_a_table_without_a_usable_key_or_with_an_unprintable_name_is_refused():
    with pytest.raises(SetupError, match="give it a primary key"):
        declared(replace(table(full=True), key=(), primary_key=(), unique_key=()))
    with pytest.raises(SetupError, match="no key of NOT NULL columns"):
        declared(table(full=True), key_columns="public.t=v")
    with pytest.raises(SetupError, match=r"'a\\nb'.* cannot be printed"):
        declared(table(id="int4", **{"a\nb": "text"}))
