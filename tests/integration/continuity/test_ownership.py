"""A daemon that is pointed at another's slot or topic does no harm."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.copies import produce
from tests.support.moves import taken_over
from tests.support.pipelines import (
    assert_blocked,
    assert_recovers,
    assert_stays_blocked,
    away,
    publish_t,
    slot_value,
    succeed,
)
from tests.support.waiting import wait_until
from walferry.kafka.clients import Clients
from walferry.kafka.topics import Purpose, Topics
from walferry.pipeline.servers.destinations import TopicClaims
from walferry.replication import ReplicationConnection, pgoutput_options
from walferry.settings import load
from walferry.state.checkpoint import Checkpoint
from walferry.state.neighbours import Neighbours
from walferry.watchdog import Watchdog


@pytest.mark.extended
def test_another_pipelines_slot_is_left_alone_even_while_its_owner_is_stopped(
    pipeline, own_pipeline, db, kafka
):
    owner = publish_t(pipeline).start()
    intruder = own_pipeline(db, kafka, slot=pipeline.slot, publications=pipeline.name)
    intruder.launch()
    assert_blocked(intruder, "no_checkpoint", f"belongs to pipeline {pipeline.name}")

    assert owner.stop() == 0
    db.execute("UPDATE t SET v = 'while stopped'")
    assert_stays_blocked(intruder)
    assert intruder.daemon.stop() == 0
    for command in (["doctor"], ["reset", "--yes"], ["adopt", "--yes"], ["drop", "--yes"]):
        done = intruder.command(*command)
        assert (done.returncode, f"belongs to pipeline {pipeline.name}" in done.stdout + done.stderr) == (
            3,
            True,
        )

    pipeline.start()
    pipeline.assert_mirrors("t")
    assert not [topic for topic in kafka.topics() if topic.startswith(intruder.name)]


def test_a_slot_in_use_is_taken_only_by_a_successor_of_debezium_that_has_seen_it_read(pipeline):
    publish_t(pipeline)
    with ReplicationConnection.connect(pipeline.db.url) as other:
        other.create_logical_slot(pipeline.slot, snapshot="nothing")
        pipeline.launch(compat="debezium")
        assert_blocked(pipeline, "no_checkpoint", "walferry adopt --yes")  # as during Debezium's snapshot

        other.start_logical(pipeline.slot, options=pgoutput_options(pipeline.name))
        assert pipeline.command("doctor").returncode == 3
        pipeline.daemon.wait_log("standing by")

    assert_recovers(pipeline, "t")


def test_a_crash_between_making_the_slot_and_the_first_commit_heals_by_itself(pipeline, db):
    publish_t(pipeline)
    with db.connect(autocommit=False) as writer:
        writer.execute("UPDATE t SET v = 'open'")
        daemon = pipeline.launch()
        daemon.wait_log("waits for open transactions")
        daemon.freeze()
    wait_until(lambda: slot_value(pipeline, "confirmed_flush_lsn IS NOT NULL AND NOT active"), "the slot")
    daemon.kill()

    assert pipeline.start().logs("adopted a slot")
    pipeline.assert_mirrors("t")
    stored = {each.raw_key: each.raw_value for each in pipeline.kafka.read(f"{pipeline.name}.walferry-state")}
    assert not [key for key, value in stored.items() if value and key.startswith((b"slot:", b"claim:"))]


def test_a_pipeline_that_lost_its_state_does_not_publish_a_column_that_it_hid_under_an_earlier_name(
    pipeline, db
):
    db.execute("""
        CREATE TABLE users (id int PRIMARY KEY, email text); CREATE TABLE staff (LIKE users INCLUDING ALL);
        INSERT INTO users VALUES (1, 'secret@example.com')
    """)
    pipeline.publish()
    pipeline.configure(exclude_columns="*.email")
    pipeline.start()
    db.execute("ALTER TABLE users RENAME email TO contact")
    succeed(pipeline, "status", "--wait-drained")

    with away(pipeline):
        pipeline.kafka.delete_topics([f"{pipeline.name}.walferry-state"])
        db.execute("INSERT INTO users VALUES (2, 'secret@example.org')")

    assert_blocked(pipeline, "no_checkpoint", "which columns it hid")
    assert_stays_blocked(pipeline)
    assert pipeline.daemon.stop() == 0
    pipeline.configure(exclude_columns="*.email,public.users.contact")
    assert "which columns it hid" in succeed(pipeline, "reset", "--yes")
    pipeline.start()
    pipeline.assert_mirrors("users", columns=["id"])
    assert not [each for each in pipeline.records("users") if b"secret" in (each.raw_value or b"")]


@pytest.mark.parametrize("key", ["PRIMARY KEY", pytest.param("", marks=pytest.mark.extended)])
def test_a_table_waits_for_another_pipelines_topic_and_takes_it_once_it_is_let_go(
    pipeline, own_pipeline, db, kafka, key
):
    db.execute(f"""
        CREATE TABLE t (id int {key}, n int); ALTER TABLE t REPLICA IDENTITY FULL;
        INSERT INTO t VALUES (1, 0), (2, 0); CREATE TABLE u (id int PRIMARY KEY)
    """)
    pipeline.publish("FOR TABLE t")
    pipeline.start()
    second = own_pipeline(db, kafka, topic_prefix=pipeline.name)
    second.publish("FOR TABLE t, u")
    warned = second.command("doctor")
    assert (warned.returncode, f"belongs to pipeline {pipeline.name}" in warned.stdout) == (2, True)

    second.launch()
    assert_blocked(second, "topic_owned", f"belongs to pipeline {pipeline.name}")
    db.execute("UPDATE t SET n = 1 WHERE id = 1; UPDATE t SET n = 2 WHERE id = 1; INSERT INTO u VALUES (1)")
    written = db.value("SELECT pg_current_wal_lsn()")
    wait_until(lambda: second.records("u"), "the second pipeline's other table")
    pipeline.drain()
    assert not second.has_confirmed(written)

    with taken_over(second, "t"), away(second):
        db.execute(f"ALTER PUBLICATION {pipeline.name} DROP TABLE t")
        db.execute("DELETE FROM t WHERE id = 2")
    db.execute("UPDATE t SET n = 3")

    assert_recovers(second, "t")
    assert [each.after["n"] for each in second.records("t") if each.op == "u"] == [1, 2, 3]
    assert [each.op for each in second.records("t") if each.op] == list("rruudu")


@pytest.mark.extended
def test_a_waiting_table_that_is_taken_out_again_frees_the_slot_and_has_published_nothing(
    pipeline, own_pipeline, db, kafka
):
    publish_t(pipeline).start()
    second = own_pipeline(db, kafka, topic_prefix=pipeline.name)
    second.publish("")
    second.start()
    succeed(pipeline, "pause", "t", "--discard", "--wait")  # its topic stays its own meanwhile
    db.execute(f"ALTER PUBLICATION {second.name} ADD TABLE t; UPDATE t SET v = 'second'")
    assert_blocked(second, "topic_owned")

    db.execute(f"UPDATE t SET v = 'third'; ALTER PUBLICATION {second.name} DROP TABLE t")

    second.drain(30)
    assert {each.op for each in pipeline.records("t")} == {"r"}


def test_of_pipelines_that_claim_a_topic_at_the_same_moment_exactly_one_gets_it(pipeline, cleanup):
    def claims_of(name):
        clients = Clients(load(pipeline.environment(name=name)), Watchdog(60))
        neighbours = Neighbours(clients)
        cleanup.callback(clients.close)
        cleanup.callback(neighbours.close)
        Topics(clients).ensure({clients.settings.state_topic: Purpose.STATE})
        return TopicClaims(clients, neighbours, Checkpoint(None))

    rivals = [claims_of(f"{pipeline.name}{letter}") for letter in "abc"]
    produce(pipeline, f"{pipeline.name}c.walferry-state", (b"definition:1", b"junk"))
    together = threading.Barrier(len(rivals))

    def wins(claims, topic):
        together.wait()
        return not claims.acquire([topic])

    with ThreadPoolExecutor(len(rivals)) as pool:
        for number in range(3):
            assert sum(pool.map(wins, rivals, [pipeline.topic(f"t{number}")] * len(rivals))) == 1


def test_a_sweep_without_scratch_space_waits_alone_and_status_says_why(pipeline, db):
    publish_t(pipeline).db.execute("INSERT INTO t SELECT generate_series(1000, 6000)")
    pipeline.start(scratch_bytes=4096)

    db.execute("TRUNCATE t; INSERT INTO t VALUES (100, 'after')")

    assert_blocked(pipeline, "scratch", "WALFERRY_SCRATCH_BYTES")
    db.execute("INSERT INTO t VALUES (101, 'still streamed')")
    wait_until(lambda: pipeline.records("t")[-1].key == {"id": 101}, "the stream to go on")
    status = pipeline.command("status")
    assert status.returncode == 2
    assert "public.t is held up by a fault (scratch)\n  the scratch space failed" in status.stdout
    assert len(pipeline.daemon.logs("streaming")) == 1


@pytest.mark.extended
def test_a_pipeline_that_let_a_topic_go_across_a_restart_waits_when_the_table_comes_back(
    pipeline, own_pipeline, db, kafka
):
    publish_t(pipeline).start()
    second = own_pipeline(db, kafka, topic_prefix=pipeline.name)
    second.publish("FOR TABLE t")
    second.launch()
    assert_blocked(second, "topic_owned")
    with away(pipeline):
        db.execute(f"ALTER PUBLICATION {pipeline.name} DROP TABLE t")
    assert_recovers(second, "t")

    db.execute(f"ALTER PUBLICATION {pipeline.name} ADD TABLE t")

    assert_blocked(pipeline, "topic_owned", f"belongs to pipeline {second.name}")
