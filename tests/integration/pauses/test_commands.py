"""`walferry pause` and `walferry resume`."""

import pytest
from confluent_kafka.admin import ConfigResource, NewPartitions

from tests.support.copies import events, produce, request
from tests.support.pauses import add_table, assert_other_flows, await_paused, configure_topic, history, status
from tests.support.pipelines import assert_blocked, assert_recovers, away, succeed
from tests.support.waiting import wait_until


def add_partitions(pipeline, table):
    topic = pipeline.topic(table)
    pipeline.kafka.admin.create_partitions([NewPartitions(topic, 5)])[topic].result()


def cleanup_policy(pipeline, table):
    [config] = pipeline.kafka.admin.describe_configs(
        [ConfigResource("topic", pipeline.topic(table))]
    ).values()
    return config.result()["cleanup.policy"].value


def delete_topic(pipeline, table):
    pipeline.kafka.delete_topics([pipeline.topic(table)])


def test_a_paused_table_holds_the_slot_through_a_restart_and_then_gets_its_whole_history(running, t):
    assert succeed(running, "resume", t) == f"public.{t} is not paused.\n"
    assert succeed(running, "pause", t.upper(), "--wait") == f"Paused public.{t}.\n"
    assert succeed(running, "pause", t) == f"public.{t} is paused already.\n"
    running.db.execute(
        f"UPDATE {t} SET n = 1 WHERE id = 1; TRUNCATE {t}, other; INSERT INTO other VALUES (1, 900)"
    )
    written = running.db.value("SELECT pg_current_wal_lsn()")
    running.daemon.wait_until(lambda: any(each.op == "d" for each in running.records("other")), "the sweep")
    with away(running):
        running.db.execute(f"INSERT INTO {t} VALUES (1, 2)")
    running.db.execute("UPDATE other SET n = 901")
    wait_until(lambda: (running.records("other")[-1].after or {}).get("n") == 901, "the other table")

    assert (running.daemon.state, running.has_confirmed(written)) == ("streaming", False)
    assert [each.op for each in running.records(t)] == ["r"] * 3
    assert f"walferry resume public.{t}" in status(running)[1][t]["fix"]
    refused, undrained = running.command("snapshot", t), running.command("status", "--wait-drained")
    assert (refused.returncode, "is paused" in refused.stderr) == (2, True)
    assert (undrained.returncode, "since it is paused" in undrained.stderr) == (1, True)

    assert succeed(running, "resume", t, "--wait") == f"Resumed public.{t}.\n"
    assert history(running, t) == [
        ("u", 1, 1),
        ("c", 1, 2),
        *[(op, key, None) for key in (2, 3) for op in ("d", None)],
    ]
    running.db.execute("TRUNCATE other")
    running.db.execute("INSERT INTO other VALUES (1, 1000)")


@pytest.mark.parametrize("change", [add_partitions, pytest.param(delete_topic, marks=pytest.mark.extended)])
def test_a_topic_is_changed_between_a_discard_and_a_resume_and_no_other_table_notices(running, t, change):
    running.db.execute(f"INSERT INTO {t} SELECT generate_series(4, 60)")
    others = len(history(running, "other"))
    assert "will never be published" in succeed(running, "pause", t, "--discard", "--wait")
    running.db.execute(f"DELETE FROM {t} WHERE id < 10; UPDATE {t} SET n = 1; UPDATE other SET v = 'during'")
    running.drain()  # the slot moves on
    change(running, t)

    succeed(running, "resume", t, "--wait")

    latest = {(each.partition, each.key["id"]): each.after for each in running.records(t)}
    assert len(latest) == len({key for _, key in latest}), "a key has records in two partitions"
    if change is add_partitions:  # a consumer that reads along learns of the rows that vanished
        assert {key for (_, key), row in latest.items() if row is None} == set(range(1, 10))
    assert cleanup_policy(running, t) == "compact"
    rows = sorted((key, row["n"]) for (_, key), row in latest.items() if row)
    assert rows == [(key, 1) for key in range(10, 61)]
    assert "No differences found." in succeed(running, "verify", t)
    assert len(history(running, "other")) == others + running.db.value("SELECT count(*) FROM other")


@pytest.mark.parametrize("change", [pytest.param(add_partitions, marks=pytest.mark.extended), delete_topic])
def test_a_topic_that_changes_unannounced_pauses_its_table_and_the_printed_way_out_works(running, t, change):
    change(running, t)
    running.db.execute(f"UPDATE {t} SET n = 1")

    assert_blocked(running, "topic_changed", running.topic(t), f"walferry pause --discard public.{t}")
    running.db.execute("UPDATE other SET n = n + 1")
    number = running.db.value("SELECT max(n) FROM other")
    wait_until(
        lambda: any(each.after and each.after["n"] == number for each in running.records("other")), "other"
    )
    refused = running.command("resume", t)
    assert (refused.returncode, "pause --discard" in refused.stderr) == (2, True)

    request(running, t, "discard")
    succeed(running, "resume", t, "--wait")
    assert_recovers(running)
    assert "No differences found." in succeed(running, "verify", t)


def test_a_table_that_takes_a_paused_ones_name_waits_for_it(running, t):
    add_table(running, f"{t}_new")
    request(running, t, "pause")
    await_paused(running)
    running.db.execute(f"UPDATE {t} SET n = 1 WHERE id = 1")
    running.db.execute(
        f"DROP TABLE {t}; ALTER TABLE {t}_new RENAME TO {t}; UPDATE {t} SET n = 2 WHERE id = 1"
    )
    await_paused(running, 2)

    request(running, t, "resume")

    assert history(running, t) == [("u", 1, 1), ("u", 1, 2)]
    running.assert_mirrors(t)


def test_a_paused_table_that_was_dropped_can_be_discarded(running, t):
    request(running, t, "pause")
    await_paused(running)
    running.db.execute(f"UPDATE {t} SET n = 1; DROP TABLE {t}")
    running.daemon.wait_until(
        lambda: any(each["table"] == f"public.{t}" for each in running.daemon.logs("no longer")), "the drop"
    )

    request(running, t, "discard")

    assert history(running, t) == []
    await_paused(running, 0)


@pytest.mark.extended
def test_an_unknown_table_is_refused_and_a_request_without_a_daemon_waits_for_one(pipeline):
    pipeline.publish("")
    pipeline.start()
    t, _ = add_table(pipeline, "t"), add_table(pipeline, "other")
    assert pipeline.daemon.stop() == 0

    unknown = pipeline.command("pause", "nothing")
    assert (unknown.returncode, "not among those" in unknown.stderr) == (2, True)
    assert "No daemon is streaming" in succeed(pipeline, "pause", t)
    pipeline.db.execute("UPDATE t SET n = 1 WHERE id = 1")

    pipeline.start()
    assert_other_flows(pipeline)
    assert [each.op for each in pipeline.records(t)] == ["r"] * 3


@pytest.mark.parametrize(
    "limit", ["max_replication_slots", pytest.param("max_wal_senders", marks=pytest.mark.extended)]
)
def test_without_room_for_a_second_stream_a_table_catches_up_through_the_slot_itself(
    own_postgres, own_pipeline, kafka, limit
):
    pipeline = own_pipeline(own_postgres(**{limit: 1}).admin, kafka)
    pipeline.publish("")
    pipeline.start()
    t, _ = add_table(pipeline, "t"), add_table(pipeline, "other")
    request(pipeline, t, "pause")
    await_paused(pipeline)
    pipeline.db.execute("UPDATE t SET n = 1 WHERE id = 1")
    assert_other_flows(pipeline)

    request(pipeline, t, "resume")
    pipeline.daemon.wait_log("has caught up")
    pipeline.db.execute("UPDATE t SET n = 2 WHERE id = 1")

    assert history(pipeline, t) == [("u", 1, 1), ("u", 1, 2)]
    assert history(pipeline, "other") == [("u", 1, 1)]
    assert pipeline.daemon.logs("no free slot or sender")


@pytest.mark.extended
@pytest.mark.versions
def test_a_new_publication_waits_until_no_table_is_paused(pipeline):
    pipeline.publish("")
    pipeline.start()
    t = add_table(pipeline, "t")
    request(pipeline, t, "pause")
    await_paused(pipeline)
    pipeline.db.execute("UPDATE t SET n = 1 WHERE id = 1")
    pipeline.db.execute("CREATE TABLE u AS SELECT 1 AS id; CREATE PUBLICATION later FOR TABLE u")
    succeed(pipeline, "status")
    written = pipeline.db.value("SELECT pg_current_wal_lsn()")
    wait_until(
        lambda: pipeline.db.value("SELECT %s::pg_lsn >= %s", [status(pipeline)[0]["position"], written]), "it"
    )
    assert pipeline.daemon.stop() == 0

    pipeline.start(publications=f"{pipeline.name},later").wait_log("only once no table is paused")
    request(pipeline, t, "resume")

    pipeline.daemon.wait_until(lambda: pipeline.records("u"), "the new publication's table")
    assert history(pipeline, t) == [("u", 1, 1)]


@pytest.mark.extended
def test_a_successor_is_copied_only_after_the_paused_table_whose_name_it_took(running, t):
    rebuilt, later = add_table(running, f"{t}_rebuilt"), add_table(running, f"{t}_later")
    succeed(running, "pause", t, "--wait")
    running.db.execute(f"UPDATE {t} SET n = 1; DELETE FROM {rebuilt} WHERE id = 3")
    running.db.execute(f"ALTER TABLE {t} RENAME TO {t}_old; ALTER TABLE {rebuilt} RENAME TO {t}")
    wait_until(lambda: events(running, "copying a table again", t), "the swap to be noticed")
    running.db.execute(f"ALTER TABLE {later} ADD c int DEFAULT 1")  # a later migration, as a yardstick
    wait_until(lambda: len(events(running, "copied a table", later)) > 1, "the later copy")
    assert len(running.records(t)) == 3

    assert f"public.{t}_old" in succeed(running, "resume", t, "--wait")
    running.assert_mirrors(t)
    running.assert_mirrors(f"{t}_old")


def test_a_crash_while_misplaced_records_are_deleted_does_not_leave_the_topic_expiring(running, t):
    with away(running):
        produce(running, f"{running.name}.walferry-state", (f"policy:{running.topic(t)}".encode(), b"{}"))
        configure_topic(running, t, "cleanup.policy", "compact,delete")
        wait_until(lambda: cleanup_policy(running, t) == "compact,delete", "the policy to change")

    wait_until(lambda: cleanup_policy(running, t) == "compact", "the policy to be restored")
