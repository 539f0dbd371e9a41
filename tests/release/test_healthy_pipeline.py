"""A pipeline that was healthy under a release runs on after the upgrade, and looks the same outside."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from tests.release.steps import as_json, fields, series, upgrade
from tests.support.daemon import Pipeline
from tests.support.release import released_walferry

# Each table's key, with a value for it.
KEYS = {
    "by_int": ("int", "1"),
    "by_serial": ("bigserial", "1"),
    "by_text": ("varchar(20) DEFAULT 'none'", "'größe \"1\"'"),
    "by_uuid": ("uuid", "'0b7e3c1a-52f4-4d0e-9a55-3f6c1d2e8b90'"),
    "by_numeric": ("numeric(12, 3)", "1.5"),
    "by_money": ("money", "12.34"),
    "by_time": ("timestamptz", "'2024-02-29 12:00:00.000001+01'"),
    "by_date": ("date", "'1969-12-31'"),
    "by_bytes": ("bytea", r"'\x00ff'"),
    "by_enum": ("mood", "'calm'"),
    "by_domain": ("code", "7"),
    "by_array": ("int[]", "'{1,2}'"),
}
OTHER_TABLES = """
    CREATE TABLE by_two (b text, a int, n int, PRIMARY KEY (a, b));
    INSERT INTO by_two VALUES ('b', 1, 0);
    CREATE TABLE by_index (id int NOT NULL CONSTRAINT only_one UNIQUE, n int);
    ALTER TABLE by_index REPLICA IDENTITY USING INDEX only_one;
    CREATE TABLE by_choice (id int NOT NULL, n int);
    ALTER TABLE by_choice REPLICA IDENTITY FULL;
    CREATE TABLE by_hash (id text PRIMARY KEY, n int, secret text DEFAULT 'top secret');
    CREATE TABLE parted (id int PRIMARY KEY, n int) PARTITION BY LIST (id);
    CREATE TABLE part PARTITION OF parted DEFAULT;
    CREATE TABLE keyless (id int, n int);
    ALTER TABLE keyless REPLICA IDENTITY FULL;
"""
FILLED_ALIKE = ["by_index", "by_choice", "by_hash", "parted", "keyless"]
TABLES = [*KEYS, "by_two", *FILLED_ALIKE]
SETTINGS = {
    "key_columns": "public.by_choice=id",
    "hash_columns": "public.by_hash.id",
    "hash_key": "a key that is long enough",
    "exclude_columns": "public.by_hash.secret",
    "topic_partitions": 2,
}
DEBEZIUM = {"compat": "debezium", "format": "json-with-schema", "unknown_types": "text"}
SHAPES = [
    pytest.param(("0.1.0", {}), id="0.1.0-defaults"),
    pytest.param(("0.1.0", DEBEZIUM), id="0.1.0-debezium", marks=pytest.mark.extended),
    pytest.param(("0.2.0", {}), id="0.2.0-defaults", marks=pytest.mark.extended),
    pytest.param(("0.2.0", DEBEZIUM), id="0.2.0-debezium", marks=pytest.mark.extended),
]


@dataclass
class View:
    """What a version shows, after it has published one update of every row."""

    metrics: set
    routes: dict
    answers: dict


@dataclass
class Upgrade:
    before: View
    after: View
    records: dict


def look(pipeline, change):
    daemon = pipeline.daemon
    pipeline.drain()
    pipeline.db.execute("; ".join(f"UPDATE {table} SET n = {change}" for table in TABLES))
    assert pipeline.command("status", "--wait-drained").returncode == 0
    routes = {path: daemon.get(path) for path in ("/metrics", "/healthz", "/readyz", "/status", "/unknown")}
    return View(
        metrics=series(routes["/metrics"].text),
        routes={path: (each.status_code, each.headers["Content-Type"]) for path, each in routes.items()},
        answers={
            "/status": routes["/status"].json(),
            "/readyz": routes["/readyz"].text,
            "status": as_json(pipeline, "status"),
        },
    )


@pytest.fixture(scope="module", params=SHAPES)
def upgraded(request, postgres, kafka):
    release, shape = request.param
    db = postgres.create_database()
    db.execute(f"CREATE TYPE mood AS ENUM ('calm'); CREATE DOMAIN code AS int; {OTHER_TABLES}")
    for table, (kind, value) in KEYS.items():
        db.execute(
            f"CREATE TABLE {table} (id {kind} PRIMARY KEY, n int); INSERT INTO {table} VALUES ({value})"
        )
    db.execute("; ".join(f"INSERT INTO {table} VALUES ('1', 0)" for table in FILLED_ALIKE))
    with Pipeline(db, kafka, **SETTINGS, **shape) as pipeline:
        pipeline.publish("FOR ALL TABLES WITH (publish_via_partition_root)")
        pipeline.program = released_walferry(release)
        pipeline.start()
        before = look(pipeline, 1)
        assert pipeline.daemon.stop() == 0
        upgrade(pipeline)
        pipeline.start()
        after = look(pipeline, 2)
        with ThreadPoolExecutor(8) as pool:
            records = dict(zip(TABLES, pool.map(pipeline.records, TABLES), strict=True))
        yield Upgrade(before, after, records)
    pipeline.delete_topics()
    db.drop()


def payload(record):
    return record.value.get("payload", record.value)


@pytest.mark.parametrize("table", TABLES)
def test_the_upgrade_copies_nothing_and_a_row_keeps_its_key_its_partition_and_its_shape(upgraded, table):
    records = upgraded.records[table]

    assert [payload(record)["op"] for record in records if record.value] == ["r", "u", "u"]
    _, released, today = records
    assert (today.raw_key, today.partition) == (released.raw_key, released.partition)
    assert payload(today)["after"] == payload(released)["after"] | {"n": 2}
    assert payload(today).keys() == payload(released).keys()
    assert payload(today)["source"].keys() == payload(released)["source"].keys()
    assert today.value.get("schema") == released.value.get("schema")
    assert today.headers == released.headers


def test_every_metric_keeps_its_name_its_type_and_its_labels(upgraded):
    before, after = upgraded.before, upgraded.after
    copies = {each for each in before.metrics if "op=r" in each}  # today's daemon has copied nothing
    assert len(copies) < len(before.metrics)
    assert before.metrics - copies - after.metrics == set()


def test_every_route_answers_as_it_did(upgraded):
    before, after = upgraded.before, upgraded.after
    assert after.routes == before.routes
    assert after.answers["/readyz"] == before.answers["/readyz"] == "streaming\n"


def test_the_status_route_and_command_keep_their_fields_and_report_the_same_tables(upgraded):
    before, after = upgraded.before.answers, upgraded.after.answers
    assert fields(before) - fields(after) == set()
    for old, new in zip(before["status"]["tables"], after["status"]["tables"], strict=True):
        assert (new["table"], new["topic"], new["state"]) == (old["table"], old["topic"], "streaming")
