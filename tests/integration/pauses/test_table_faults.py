"""A fault of one table stops that table alone, which catches up by itself once the cause is gone."""

import re

import pytest

from tests.support.pauses import (
    TOASTED,
    TOO_LARGE,
    assert_other_flows,
    await_paused,
    configure_topic,
    history,
    status,
)
from tests.support.pipelines import assert_blocked, assert_recovers, away, publish_t, succeed


def test_a_large_row_pauses_its_table_in_mid_transaction_and_every_view_says_the_same(running, t):
    db = running.db
    before = db.value("SELECT pg_current_wal_lsn()")
    db.execute(f"""
        UPDATE {t} SET n = 1 WHERE id = 1; UPDATE other SET v = 'a' WHERE id = 2;
        UPDATE {t} SET id = 4, v = {TOO_LARGE} WHERE id = 2;
        UPDATE other SET v = 'b' WHERE id = 2; UPDATE {t} SET n = 2 WHERE id = 1
    """)
    after = db.value("SELECT pg_current_wal_lsn()")
    db.execute(f"DELETE FROM {t} WHERE id = 3")

    assert_blocked(running, "oversize", f"public.{t}", "max.message.bytes", f"pause --discard public.{t}")
    assert_other_flows(running)
    assert [each.op for each in running.records(t)] == ["r", "r", "r", "u"]  # not half of the key's change
    assert running.has_confirmed(before)
    assert not running.has_confirmed(after)
    # WAL that surely follows the pause.
    db.execute(f"CREATE TABLE {t}_wal AS SELECT generate_series(1, 50000)")
    found, tables = status(running, 4)
    served, doctor = running.daemon.status(), running.command("doctor")
    assert (tables[t]["state"], tables[t]["reason"], tables["other"]["state"]) == (
        "paused",
        "oversize",
        "streaming",
    )
    assert tables[t]["held_bytes"] > 1_000_000
    assert (found["blocked"]["table"], found["blocked"]["fix"]) == (f"public.{t}", tables[t]["fix"])
    assert doctor.returncode == 4
    for text in (served["detail"], doctor.stdout):
        assert tables[t]["detail"] in text
        assert tables[t]["fix"] in text

    configure_topic(running, t, "max.message.bytes", re.search(r"bytes to (\d+)", tables[t]["fix"])[1])

    assert_recovers(running, t, "other")
    assert history(running, t) == [
        *[("u", 1, 1), ("d", 2, None), (None, 2, None), ("c", 4, 0)],
        *[("u", 1, 2), ("d", 3, None), (None, 3, None)],
    ]
    created = next(each for each in running.records(t) if each.op == "c").value["transaction"]
    boundaries = [each.value for each in running.kafka.read(f"{running.name}.transaction")]
    ours = [(each["status"], each["event_count"]) for each in boundaries if each["id"] == created["id"]]
    assert (ours, created["total_order"]) == ([("BEGIN", None), ("END", 6)], 4)


def test_a_table_that_is_published_before_its_grant_waits_for_it(running):
    running.db.execute(f"""
        CREATE TABLE early (id int PRIMARY KEY, n int); INSERT INTO early VALUES (1, 0);
        ALTER PUBLICATION {running.name} ADD TABLE early
    """)
    running.db.execute("INSERT INTO early VALUES (2, 1)")

    assert_blocked(running, "rights", "may not read public.early")
    assert not status(running, 2)[1]["early"]["is_outbox"]
    assert_other_flows(running)
    running.db.execute(re.search(r"GRANT .*?;", running.daemon.status()["detail"])[0])

    assert_recovers(running, "early")
    assert history(running, "early") == [("c", 2, 1)]


@pytest.mark.versions
def test_reading_again_waits_for_a_locked_table_and_holds_nobody_up(running, t):
    running.db.execute(f"UPDATE {t} SET v = {TOASTED}")
    running.drain()

    with running.db.connect(autocommit=False) as migration:
        with away(running):
            running.db.execute(f"UPDATE {t} SET n = 1 WHERE id = 1; UPDATE other SET v = 'beside it'")
            running.db.execute(f"DELETE FROM {t} WHERE id = 2")
            migration.execute(f"LOCK {t}")
        assert_other_flows(running)
        await_paused(running)
        assert running.daemon.state == "streaming"
        assert "locked" in status(running)[1][t]["detail"]

    assert history(running, t)[3:] == [("u", 1, 1), ("d", 2, None), (None, 2, None)]
    running.assert_mirrors(t)


def test_a_table_that_loses_the_key_of_its_compacted_topic_waits_alone(running, t):
    running.db.execute(f"ALTER TABLE {t} DROP CONSTRAINT {t}_pkey, REPLICA IDENTITY FULL")
    running.db.execute(f"INSERT INTO {t} VALUES (1, 1)")

    assert_blocked(running, "topic", "is compacted", "cleanup.policy=delete")
    assert_other_flows(running)
    configure_topic(running, t, "cleanup.policy", "delete")

    assert_recovers(running, t)


@pytest.mark.extended
def test_a_record_that_kafka_itself_rejects_pauses_its_table_in_the_next_attempt(pipeline, db):
    db.execute("CREATE TABLE log (n serial); ALTER TABLE log REPLICA IDENTITY FULL")
    pipeline.publish("FOR TABLE log")
    add = "INSERT INTO log DEFAULT VALUES"
    daemon = pipeline.start(check_seconds=600)  # so that the broker is the first to notice
    configure_topic(pipeline, "log", "cleanup.policy", "compact")

    daemon.wait_until(lambda: db.execute(add) or daemon.state == "blocked", "the broker to apply the setting")

    assert daemon.logs("starting a new attempt")
    assert not daemon.logs("retrying")
    assert status(pipeline, 2)[1]["log"]["state"] == "paused"
    configure_topic(pipeline, "log", "cleanup.policy", "delete")
    daemon.stop()
    pipeline.start(check_seconds=0.1)
    assert_recovers(pipeline, "log")


@pytest.mark.extended
def test_a_row_that_a_copy_cannot_publish_stops_that_copy_and_not_the_tables_stream(running):
    running.db.execute(f"""
        CREATE TABLE uncopied (id int PRIMARY KEY, n int, v text); GRANT SELECT ON uncopied TO PUBLIC;
        INSERT INTO uncopied VALUES (1, 0, {TOO_LARGE}), (2, 0, '');
        ALTER PUBLICATION {running.name} ADD TABLE uncopied
    """)
    assert_blocked(running, "oversize", "public.uncopied")
    waited = running.command("snapshot", "uncopied", "--wait")
    assert (waited.returncode, "max.message.bytes" in waited.stderr) == (4, True)

    running.db.execute("UPDATE uncopied SET n = 1, v = ''")

    assert_recovers(running, "uncopied")
    assert history(running, "uncopied") == [("u", 1, 1), ("u", 2, 1)]


@pytest.mark.extended
def test_under_block_every_table_waits_until_the_one_in_the_way_is_discarded(pipeline):
    publish_t(pipeline)
    pipeline.db.execute(f"CREATE TABLE u (id int PRIMARY KEY); ALTER PUBLICATION {pipeline.name} ADD TABLE u")
    daemon = pipeline.start(on_table_fault="block")
    pipeline.db.execute(f"INSERT INTO t VALUES (100, {TOO_LARGE})")
    pipeline.db.execute("INSERT INTO u VALUES (1)")

    assert_blocked(pipeline, "oversize", "public.t")
    assert status(pipeline, 4)[0]["blocked"]["table"] == "public.t"
    assert pipeline.command("doctor").returncode == 4
    assert (pipeline.records("u"), len(daemon.logs("streaming"))) == ([], 1)

    succeed(pipeline, "pause", "t", "--discard")
    assert_recovers(pipeline, "u")
    assert status(pipeline)[0]["blocked"] is None
