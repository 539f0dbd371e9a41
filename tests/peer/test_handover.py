"""Checking Debezium's topics, taking over its slot, and handing the slot back."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from confluent_kafka import Producer

from tests.support import mirror
from tests.support.debezium import VERSION, source_options
from tests.support.waiting import wait_until

pytestmark = pytest.mark.extended
ROWS = 300
UPSERT = "INSERT INTO stock VALUES (%s, 0) ON CONFLICT (id) DO UPDATE SET count = stock.count + 1"


@pytest.fixture
def options(db, pipeline, connect):
    """Debezium has copied two tables and is streaming. The pipeline has the imported settings."""
    db.execute(f"""
        CREATE TABLE stock (id int PRIMARY KEY, count bigint NOT NULL);
        CREATE TABLE moves (id bigserial PRIMARY KEY, note text);
        INSERT INTO stock SELECT n, 0 FROM generate_series(1, {ROWS}) n;
        CREATE PUBLICATION app FOR ALL TABLES""")
    options = source_options(db, pipeline.name, {"poll.interval.ms": 20})
    connect.put(pipeline.name, options)
    pipeline.configure(**connect.imported(pipeline.name, options))
    connect.wait_streaming(pipeline.name, db)
    wait_until(lambda: len(pipeline.records("stock")) == ROWS, "Debezium's copy")
    yield options
    connect.call("DELETE", pipeline.name)


@contextmanager
def writers(db):
    """Transactions that overlap, and that insert, update and delete."""
    stop = threading.Event()

    def write(seed):
        chance = random.Random(seed)
        with db.connect() as connection:
            while not stop.wait(0.005):
                key = chance.randrange(seed, ROWS, 2)
                with connection.transaction():
                    connection.execute("INSERT INTO moves (note) VALUES (%s)", [f"of {key}"])
                    connection.execute(
                        UPSERT if chance.random() < 0.8 else "DELETE FROM stock WHERE id = %s", [key]
                    )

    with ThreadPoolExecutor() as pool:
        running = [pool.submit(write, seed) for seed in (0, 1)]
        try:
            yield
        finally:
            stop.set()
    for writer in running:
        writer.result()


def stop_debezium(connect, pipeline):
    connect.call("PUT", f"{pipeline.name}/stop")
    wait_until(lambda: not connect.call("GET", f"{pipeline.name}/status")["tasks"], "Debezium to stop")


def wait_for_newer_rows(pipeline):
    newest = pipeline.db.value("SELECT coalesce(max(id), 0) + 50 FROM moves")
    wait_until(lambda: any(each.key["id"] > newest for each in pipeline.records("moves")), "newer rows", 120)


def unequal_tables(pipeline):
    return [
        table
        for table in ("stock", "moves")
        if any(
            mirror.differences(mirror.fold(pipeline.records(table)), mirror.table_rows(pipeline.db, table))
        )
    ]


def repeated_by_debezium(inserts):
    """The keys that Debezium published after walferry had."""
    ours = set()
    repeated = []
    for record in inserts:
        if record.value["source"]["version"] != VERSION:
            ours.add(record.raw_key)
        elif record.raw_key in ours:
            repeated.append(record.key)
    assert ours
    return repeated


@pytest.mark.parametrize("way_back", ["trust the slot", "forget the offsets"])
def test_nothing_is_lost_from_debezium_to_walferry_and_back_under_load(
    db, pipeline, connect, options, way_back
):
    with writers(db):
        daemon = pipeline.launch()
        daemon.wait_state("standby")
        wait_for_newer_rows(pipeline)
        assert daemon.state == "standby"

        stop_debezium(connect, pipeline)
        daemon.wait_state("streaming")
        wait_for_newer_rows(pipeline)

        assert daemon.stop() == 0
        daemon = pipeline.start(snapshot=None)  # as the imported file's comment allows
        wait_for_newer_rows(pipeline)
        assert daemon.stop() == 0
        dropped = pipeline.command("drop", "--yes", "--keep-slot")
        assert dropped.returncode == 0, dropped.stderr

        if way_back == "trust the slot":
            connect.put(pipeline.name, options | {"offset.mismatch.strategy": "trust_slot"})
        else:
            connect.call("DELETE", f"{pipeline.name}/offsets")
            connect.put(pipeline.name, options | {"snapshot.mode": "no_data"})
        connect.call("PUT", f"{pipeline.name}/resume")
        connect.wait_streaming(pipeline.name, db)
        wait_for_newer_rows(pipeline)

    connect.wait_until(pipeline.name, lambda: not unequal_tables(pipeline), "the topics to equal the tables")
    records = pipeline.records("stock") + pipeline.records("moves")
    assert sum(record.op == "r" for record in records) == ROWS
    assert not repeated_by_debezium(pipeline.records("moves"))
    places = {(record.topic, record.raw_key, record.partition) for record in records}
    assert len(places) == len({(record.topic, record.raw_key) for record in records})


def test_verify_judges_debeziums_topics_and_leaves_no_trace(db, kafka, pipeline, connect, options):
    db.execute("UPDATE stock SET count = 1 WHERE id = 1; DELETE FROM stock WHERE id = 2")
    db.execute("INSERT INTO moves (note) VALUES ('first')")
    connect.wait_until(pipeline.name, lambda: not unequal_tables(pipeline), "the topics to equal the tables")
    equal = pipeline.command("verify")
    assert equal.returncode == 0, equal.stdout + equal.stderr

    stop_debezium(connect, pipeline)
    slots = db.rows(
        "SELECT slot_name, confirmed_flush_lsn FROM pg_replication_slots WHERE database = %s", [db.name]
    )
    db.execute("UPDATE stock SET count = 9 WHERE id IN (3, 4); DELETE FROM stock WHERE id IN (5, 6, 7)")
    db.execute("INSERT INTO stock VALUES (1000, 0)")
    behind = pipeline.command("verify", "public.stock", "--json")
    assert behind.returncode == 1, behind.stderr
    (report,) = json.loads(behind.stdout)["tables"]
    assert (report["missing"], report["stale"], report["extra"]) == (1, 2, 3)
    assert slots == db.rows(
        "SELECT slot_name, confirmed_flush_lsn FROM pg_replication_slots WHERE database = %s", [db.name]
    )
    assert not [topic for topic in kafka.topics() if topic.startswith(f"{pipeline.name}.walferry")]


def test_doctor_refuses_keys_or_partitions_that_differ_from_debeziums(kafka, pipeline, options):
    same = pipeline.command("doctor")
    assert same.returncode == 0, same.stdout + same.stderr

    other_keys = pipeline.command("doctor", key_format="json-with-schema")
    assert other_keys.returncode == 2
    assert pipeline.topic("stock") in other_keys.stdout + other_keys.stderr

    producer = Producer(kafka.config)
    for record in pipeline.records("stock"):  # as a custom partitioner would have placed them
        producer.produce(record.topic, record.raw_value, record.raw_key, partition=(record.partition + 1) % 3)
    assert producer.flush(60) == 0
    other_partitions = pipeline.command("doctor")
    assert other_partitions.returncode == 2
    assert "partition" in other_partitions.stdout + other_partitions.stderr
