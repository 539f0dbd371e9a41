"""Migrations are followed in every format and envelope, and on every major."""

import io
import json
import re
import subprocess
from functools import cache

import fastavro
import pytest

from tests.integration.migrations.fresh_copy import Topics, fresh_copy, read_json, settle
from tests.integration.migrations.scenarios import SCENARIOS, run
from tests.support import protoc
from tests.support.registry import schema_registry

SOME = (
    *("added_with_default", "renamed", "dropped_and_added", "wider_using", "to_timestamptz", "root_using"),
    *(
        "label_renamed_deep",
        "label_renamed_in_key",
        "key_to_bigint",
        "column_came_and_went",
        "nullable_column",
    ),
)


@pytest.fixture(scope="module")
def registry():
    with schema_registry() as running:
        yield running


def reader(registry, kind):
    @cache
    def schema(header):
        return registry.request("GET", f"schemas/ids/{int.from_bytes(header)}")["schema"]

    def read(data):
        if kind == "protobuf":
            return protoc.plain(protoc.deserialized(schema(data[:5]), data))
        return fastavro.schemaless_reader(io.BytesIO(data[5:]), json.loads(schema(data[:5])))

    return read


def assert_follows(pipeline, read=read_json):
    for name in SOME:
        run(pipeline.db, SCENARIOS[name].setup, name)
    pipeline.publish("FOR ALL TABLES WITH (publish_via_partition_root)")
    pipeline.configure(topic_partitions=1)
    pipeline.start()
    for name in SOME:
        run(pipeline.db, SCENARIOS[name].statements, name)
    settle(pipeline)
    topics, fresh = Topics(pipeline, read), fresh_copy(pipeline, read)
    assert all(fresh.folded(name) for name in SOME)
    assert {name: topics.differences(fresh, name) for name in SOME} == dict.fromkeys(SOME, ([], []))
    assert len(topics.records["nullable_column"]) == 9


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"format": "json-with-schema", "envelope": "flat"}, marks=pytest.mark.versions),
        pytest.param({"envelope": "flat", "flat_deletes": "rewrite"}, marks=pytest.mark.extended),
        pytest.param(
            {"format": "json-with-schema", "compat": "debezium", "on_schema_change": "backfill"},
            marks=pytest.mark.extended,
        ),
    ],
    ids=lambda settings: " ".join(settings.values()),
)
def test_json_topics_follow_migrations(pipeline, settings):
    pipeline.configure(**settings)
    assert_follows(pipeline)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("kind", "envelope"),
    [("avro", "debezium"), ("avro", "flat"), ("protobuf", "debezium"), ("protobuf", "flat")],
)
@pytest.mark.lengthy
def test_topics_with_a_registry_follow_migrations(pipeline, registry, kind, envelope):
    pipeline.configure(format=kind, envelope=envelope, schema_registry_url=registry.url)
    assert_follows(pipeline, reader(registry, kind))


@pytest.fixture
def avro(pipeline, db, registry):
    for table in ("t", "other"):
        db.execute(
            f"CREATE TABLE {table} (id int PRIMARY KEY, v text);"
            f" INSERT INTO {table} VALUES (1, '1'), (2, '2')"
        )
    pipeline.configure(format="avro", schema_registry_url=registry.url, topic_partitions=1)
    pipeline.publish()
    pipeline.start()
    settle(pipeline)
    return pipeline


def rows(pipeline, registry, table):
    return sorted(
        json.loads(row)[1]["v"] for row in Topics(pipeline, reader(registry, "avro")).folded(table).elements()
    )


@pytest.mark.extended
def test_a_change_that_the_registry_refuses_pauses_its_table_alone_until_the_fix_is_typed(db, avro, registry):
    registry.request("PUT", f"config/{avro.topic('t')}-value", {"compatibility": "BACKWARD"})
    db.execute("ALTER TABLE t ALTER v TYPE int USING v::int; INSERT INTO t VALUES (3, 3)")
    status = avro.daemon.wait_state("blocked")
    assert (status["reason"], "public.t" in status["detail"]) == ("schema_refused", True)
    db.execute("INSERT INTO other VALUES (3, '3')")
    avro.daemon.wait_until(lambda: rows(avro, registry, "other") == ["1", "2", "3"], "the other table")

    [command] = re.findall(r"curl .*?/config/[\w.-]+-value", status["detail"])
    subprocess.run(command, shell=True, check=True, capture_output=True)
    avro.daemon.wait_state("streaming")
    settle(avro)
    assert rows(avro, registry, "t") == [1, 2, 3]


@pytest.mark.extended
def test_learning_the_keys_schema_id_does_not_cut_the_first_copy_short(pipeline, db, registry):
    db.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 3000)")
    pipeline.publish()
    daemon = pipeline.start(format="avro", schema_registry_url=registry.url, snapshot_rows_per_second=1000)
    told = [entry["event"] for entry in daemon.logs()]
    assert told.count("copied a table") == 1
    assert told.index("copied a table") < told.index("streaming")


@pytest.mark.extended
@pytest.mark.lengthy
def test_keys_that_get_a_new_schema_id_are_moved_to_it(db, avro, cleanup):
    avro.daemon.kill()
    [before] = {key[:5] for key, _ in Topics(avro).records["t"]}
    successor = cleanup.enter_context(schema_registry())
    for number in range(int.from_bytes(before)):  # so that it cannot give the same id
        schema = json.dumps({"type": "record", "name": f"r{number}", "fields": []})
        successor.request("POST", f"subjects/filler{number}/versions", {"schema": schema})
    db.execute("DELETE FROM t WHERE id = 1")
    avro.configure(schema_registry_url=successor.url)
    avro.start()
    settle(avro)
    live = [key for key, value in dict(Topics(avro).records["t"]).items() if value]
    assert len(live) == 1
    assert not live[0].startswith(before)
