"""`walferry tail`, on what a real daemon has published."""

import json
from decimal import Decimal

import pytest
from confluent_kafka import Producer

from tests.support.process import Process

HOSTILE = "\x1b[2J\x9b\u202e\r\nzażółć"


def tail(pipeline, *arguments, **settings):
    done = pipeline.command("tail", *arguments, postgres_url=None, **settings)
    assert done.returncode == 0, done.stderr
    assert not set("\x1b\x9b\u202e\r") & set(done.stdout)
    return [json.loads(line, parse_float=Decimal) for line in done.stdout.splitlines()]


def test_the_latest_records_of_a_table_or_of_one_key_are_printed_oldest_first(pipeline):
    db = pipeline.db
    db.execute("CREATE TABLE t (id int, part text, v json, PRIMARY KEY (id, part))")
    db.execute("CREATE TABLE shard_a (id int PRIMARY KEY); CREATE TABLE shard_b (id int PRIMARY KEY)")
    db.execute("""INSERT INTO t VALUES (0, 'a', '{"exact": 0.12345678901234567890123}')""")
    routes = f"public.shard_*={pipeline.name}.shards"
    pipeline.configure(topic_partitions=3, json_mode="embedded", topic_routes=routes, route_key_field="shard")
    pipeline.publish()
    pipeline.start()
    db.execute("INSERT INTO t SELECT n, 'a' FROM generate_series(1, 3000) n")
    db.execute("INSERT INTO shard_a VALUES (1); INSERT INTO shard_b VALUES (2); DELETE FROM shard_a")
    for number in range(1, 4):
        pipeline.drain()
        db.execute("INSERT INTO t VALUES (%s, %s)", [number, HOSTILE])
    pipeline.drain()
    pipeline.daemon.stop()

    assert [each["key"] for each in tail(pipeline, "T", "-n3")] == [
        {"id": number, "part": HOSTILE} for number in range(1, 4)
    ]
    for key in ("0, a", "id=0", '{"part": "a", "id": 0}'):
        (oldest,) = tail(pipeline, "public.t", "--key", key)
        assert oldest["value"]["after"]["v"] == {"exact": Decimal("0.12345678901234567890123")}
    shard = tail(pipeline, "shard_a")
    assert [(each["key"]["id"], each["value"] and each["value"]["op"]) for each in shard] == [
        *((1, "c"), (1, "d"), (1, None))
    ]

    no_such_key = pipeline.command("tail", "t", "--key=0")
    assert (no_such_key.returncode, no_such_key.stdout) == (0, "")
    assert 'Its keys look like {"id":' in no_such_key.stderr
    no_such_table = pipeline.command("tail", "other")
    assert no_such_table.returncode == 2
    assert "table other is not among" in no_such_table.stderr


@pytest.mark.extended
def test_following_prints_each_record_once_and_goes_with_a_renamed_table(pipeline, tmp_path, cleanup):
    db = pipeline.db
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 0), (2, 0)")
    pipeline.publish()
    pipeline.start(consumer_metadata=True)
    pipeline.drain()
    command = [*pipeline.program, "tail", "t", "--follow", "--key=1"]
    follower = Process(command, tmp_path / "tail", env=pipeline.environment())
    cleanup.callback(follower.kill)

    def wait_for(expected):
        def printed():
            return [json.loads(line)["row"]["v"] for line in follower.output.split("\n")[:-1]]

        follower.wait_until(lambda: printed() == expected, f"the values {expected}", 30)

    wait_for([0])
    db.execute("UPDATE t SET v = 1")
    wait_for([0, 1])
    db.execute("ALTER TABLE t RENAME TO u")
    wait_for([0, 1, 1])  # the copy into the new topic
    db.execute("UPDATE u SET v = 2")
    wait_for([0, 1, 1, 2])


@pytest.mark.extended
def test_a_topic_that_has_had_every_format_is_printed_whole(pipeline, registry):
    db = pipeline.db
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v text, f float8, b bytea, n numeric(5, 2))")
    pipeline.publish()
    pipeline.configure(schema_registry_url=registry.url, key_format="json", snapshot="never")
    pipeline.configure(decimal_mode="precise")
    formats = ["json", "json-with-schema", "avro", "protobuf"]
    for number, name in enumerate(formats):
        daemon = pipeline.start(format=name, on_schema_change="report", consumer_metadata=number % 2 == 1)
        db.execute(r"INSERT INTO t VALUES (%s, %s, 'NaN', '\x00ff', 1.5)", [number, HOSTILE])
        pipeline.drain()
        daemon.stop()

    lines = tail(pipeline, "t", format="avro")
    rows = [{"id": number, "v": HOSTILE, "f": "NaN", "b": "AP8="} for number in range(len(formats))]
    assert [each["value"]["after"] for each in lines] == [row | {"n": "AJY="} for row in rows]
    assert [each.get("row") for each in lines] == [
        None,
        rows[1] | {"n": "1.50"},
        None,
        rows[3] | {"n": "1.50"},
    ]
    without_registry = pipeline.command("tail", "t", schema_registry_url=None)
    assert without_registry.returncode == 2
    assert "WALFERRY_SCHEMA_REGISTRY_URL" in without_registry.stderr


@pytest.mark.extended
@pytest.mark.parametrize(
    ("key_format", "key"), [("avro", {"id": 7}), ("protobuf", {"id": 7}), ("integer", 7)]
)
def test_a_key_is_found_in_each_format_of_keys(pipeline, registry, key_format, key):
    pipeline.db.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (7), (77)")
    pipeline.configure(
        tables="public.t", schema_registry_url=registry.url, key_format=key_format, envelope="flat"
    )
    pipeline.start(transforms="key extract id" if key_format == "integer" else None)
    pipeline.drain()
    assert [(each["key"], each["value"]["id"]) for each in tail(pipeline, "t", "--key=7")] == [(key, 7)]


def test_an_outbox_names_its_topics_and_each_can_be_printed(pipeline):
    columns = "id int PRIMARY KEY, aggregatetype text, aggregateid text, type text, payload jsonb"
    pipeline.db.execute(f"CREATE TABLE outbox ({columns})")
    topic = f"{pipeline.name}.order"
    pipeline.configure(tables="public.outbox", outbox_tables="public.outbox")
    pipeline.configure(outbox_topic=f"{pipeline.name}.{{route}}")
    pipeline.start()
    pipeline.db.execute("""INSERT INTO outbox VALUES (1, 'order', 'o-1', 'placed', '{"total": 3}')""")
    pipeline.drain()
    assert topic in pipeline.command("tail", "outbox").stderr
    assert [(each["key"], each["value"]) for each in tail(pipeline, topic, "--key=o-1")] == [
        ("o-1", {"total": 3})
    ]


def test_only_committed_records_are_printed_and_bytes_of_no_format_are_base64(pipeline):
    pipeline.db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    pipeline.start(tables="public.t").stop()
    producer = Producer({"bootstrap.servers": pipeline.kafka.bootstrap, "transactional.id": pipeline.name})
    producer.init_transactions(30)

    def write(key):
        producer.begin_transaction()
        producer.produce(pipeline.topic("t"), key=key, value=b"\xff\xfe")
        producer.flush()

    write("aborted")
    producer.abort_transaction()
    write("committed")
    producer.commit_transaction()
    write("open")
    assert [(each["key"], each["value"]) for each in tail(pipeline, "t")] == [("committed", "//4=")]
    producer.abort_transaction()
