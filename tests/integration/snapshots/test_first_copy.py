"""The copy that a new pipeline starts with."""

import pytest

from tests.support.copies import (
    TOASTED,
    Writers,
    as_json,
    assert_versions_rise,
    await_copying,
    awaiting,
    create,
    freeze_between_chunks,
    ids,
    request,
)
from tests.support.waiting import wait_until


def as_role(pipeline):
    """Has the pipeline sign in as a role that owns nothing."""
    role, db = pipeline.name, pipeline.db
    db.execute(f"CREATE ROLE {role} LOGIN REPLICATION; GRANT SELECT ON ALL TABLES IN SCHEMA public TO {role}")
    pipeline.configure(postgres_url=db.url.replace("postgres@", f"{role}@"))
    return role


def test_eight_writers_throughout_the_start_leave_each_topic_equal_to_its_table(pipeline, db):
    create(db, "keyed", 5000)
    create(db, "keyless", 500, key=False)
    pipeline.publish()
    with Writers(db, ["keyed", "keyless"], 500, threads=8) as writers:
        pipeline.start()
        writers.await_changes(100)
    pipeline.assert_mirrors("keyed")
    pipeline.assert_mirrors("keyless")
    assert_versions_rise(pipeline.records("keyed"))
    assert {record.op for record in pipeline.records("keyless")} == {"r", "c", "u", "d"}


def test_a_copy_that_outlasts_its_hold_lets_the_slot_advance_and_resumes_after_a_kill(pipeline, db):
    create(db, "t", 10_000)
    pipeline.publish()
    daemon = pipeline.start(snapshot_hold_seconds=0.2, snapshot_rows_per_second=500)
    db.execute("DELETE FROM t WHERE id = 1")
    written = db.value("SELECT pg_current_wal_lsn()")
    daemon.wait_until(lambda: pipeline.has_confirmed(written), "the slot to advance")
    copied = daemon.metric("walferry_records_total", op="r")
    daemon.wait_until(lambda: daemon.metric("walferry_records_total", op="r") > copied, "a later round")
    assert daemon.metric("walferry_snapshot_tables_pending") == 1
    assert 0 < daemon.metric("walferry_snapshot_progress_ratio", table="public.t") < 1

    daemon.kill()
    [table] = as_json(pipeline.command("status", "--json"))["tables"]
    assert table["state"] == "copying"
    assert 0 < table["progress"] < 1
    db.execute("DELETE FROM t WHERE id = 2")
    pipeline.start()
    pipeline.assert_mirrors("t")
    assert ids(pipeline.records("t"), "r") == list(range(1, 10_001))
    assert "walferry_snapshot_progress_ratio{" not in pipeline.daemon.get("/metrics").text


@pytest.mark.versions
def test_kills_throughout_a_copy_under_seeded_writers_lose_and_reorder_nothing(pipeline, db, kafka):
    create(db, "t", 8000)
    db.execute(f"UPDATE t SET v = {TOASTED} WHERE id % 10 = 0")
    pipeline.publish()

    def sent():
        return sum(kafka.end_offsets(pipeline.topic("t")).values())

    with Writers(db, ["t"], 8000, seed=5) as writers:
        for records in (300, 1500, 700):
            daemon = pipeline.launch(snapshot_rows_per_second=1500, topic_partitions=3)
            daemon.wait_state("snapshotting", "streaming")
            target = sent() + records
            daemon.wait_until(lambda target=target: sent() >= target, "the copy to get further")
            daemon.kill()
        pipeline.start()
        pipeline.drain()
        writers.await_changes(50)
    pipeline.assert_mirrors("t")
    assert_versions_rise(pipeline.records("t"))


@pytest.mark.extended
def test_tables_altered_while_another_is_copied_never_read_as_empty(pipeline, db):
    create(db, "a", 1500)
    others = ["retyped", "recomputed", "vacuumed", "widened", "narrowed", "refilled", "renamed", "dropped"]
    for name in others:
        create(db, name, 500)
    pipeline.publish()
    daemon = pipeline.launch(snapshot_rows_per_second=1500)
    await_copying(pipeline, "a")
    freeze_between_chunks(pipeline)
    db.execute("""
        ALTER TABLE retyped ALTER n TYPE bigint USING n + 5;
        ALTER TABLE recomputed ALTER n TYPE int USING n + 5;
        ALTER TABLE widened ADD w int;
        ALTER TABLE narrowed DROP v;
        TRUNCATE refilled; INSERT INTO refilled VALUES (77, 0, 'again');
        ALTER TABLE renamed RENAME TO other_name;
        DROP TABLE dropped
    """)
    db.execute("VACUUM FULL vacuumed")
    daemon.thaw()

    daemon.wait_state("streaming")
    for name in ("a", "retyped", "recomputed", "vacuumed", "narrowed", "refilled", "other_name"):
        pipeline.assert_mirrors(name)
    # Whether its records have the new column depends on when the daemon last read the catalog.
    widened = {(each.after["id"], each.after.get("w")) for each in pipeline.records("widened")}
    assert widened == {(key, None) for key in range(1, 501)}
    assert not daemon.logs("retrying")


@pytest.mark.extended
def test_altering_the_table_being_copied_waits_for_one_range_and_a_rewrite_restarts_it(pipeline, db):
    create(db, "t", 10_000)
    pipeline.publish()
    daemon = pipeline.launch(snapshot_rows_per_second=200)
    await_copying(pipeline, "t")
    # The copy would hold its lock for 50 seconds, and every write would queue behind this.
    db.execute("SET lock_timeout = '20s'; ALTER TABLE t ALTER n SET DEFAULT 1")
    assert daemon.stop() == 0

    # The rewrite moves rows that were not copied yet into the pages that were.
    db.execute("DELETE FROM t WHERE id <= 1000")
    db.execute("VACUUM FULL t")
    pipeline.start()
    pipeline.assert_mirrors("t")


def test_the_copy_keeps_to_its_rate_and_the_roles_timeouts_do_not_cut_it_short(pipeline, db):
    create(db, "t", 700)
    pipeline.publish()
    role = as_role(pipeline)
    for timeout in ("statement", "idle_in_transaction_session", "idle_session", "transaction"):
        db.execute(f"ALTER ROLE {role} SET {timeout}_timeout = '1s'")
    daemon = pipeline.start(snapshot_rows_per_second=300)
    pipeline.assert_mirrors("t")
    assert not daemon.logs("retrying")
    stamps = [record.value["ts_ms"] for record in pipeline.records("t")]
    # The last page, of 120 rows at most, need not be waited out; nor need the first fifth of a second.
    assert max(stamps) - min(stamps) >= ((700 - 120) / 300 - 0.2) * 1000


def test_row_security_is_an_error_that_names_the_right_to_grant(pipeline, db):
    create(db, "t", 10)
    db.execute("ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON t USING (id < 3)")
    pipeline.publish()
    role = as_role(pipeline)
    refused = pipeline.launch()
    assert refused.wait_exit() == 2
    assert "BYPASSRLS" in refused.output

    db.execute(f"ALTER ROLE {role} BYPASSRLS")
    pipeline.start()
    pipeline.assert_mirrors("t")


def test_a_start_behind_an_open_transaction_names_it_and_leaves_nothing_when_stopped(pipeline, db):
    create(db, "t", 10)
    pipeline.publish()
    with db.connect(autocommit=False) as writer:
        writer.execute("UPDATE t SET n = 1")
        daemon = pipeline.launch()
        daemon.wait_log("waits for open transactions")
        assert daemon.logs("waits for open transactions")[0]["pids"] == [writer.info.backend_pid]
        assert daemon.stop() == 0
        ours = f"SELECT count(*) FROM pg_stat_activity WHERE application_name = 'walferry:{pipeline.name}'"
        wait_until(lambda: db.value(ours) == 0, "the daemon's server processes to end")
        assert not db.rows("SELECT FROM pg_replication_slots WHERE slot_name = %s", [pipeline.slot])


def test_an_adopted_slot_gets_a_copy_beside_its_pending_changes(pipeline, db):
    create(db, "t", 100)
    create(db, "keyless", 100, key=False)
    pipeline.publish()
    db.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [pipeline.slot])
    db.execute("UPDATE t SET n = 1 WHERE id = 1; INSERT INTO keyless VALUES (101, 0, 'pending')")
    assert "will copy: 2" in pipeline.command("adopt", "--yes").stdout
    pipeline.start()
    pipeline.assert_mirrors("t")
    pipeline.assert_mirrors("keyless")
    assert ids(pipeline.records("t"), "u") == [1]


def test_snapshot_never_copies_nothing_until_it_is_asked_to(pipeline, db):
    create(db, "t", 100)
    create(db, "later", 100)
    pipeline.publish("FOR TABLE t")
    pipeline.start(snapshot="never")
    with awaiting(pipeline, "carrying a table", "later"):
        db.execute(f"ALTER PUBLICATION {pipeline.name} ADD TABLE later; INSERT INTO t VALUES (101)")
    assert [record.op for record in pipeline.records("t")] == ["c"]
    assert pipeline.records("later") == []

    with awaiting(pipeline, "copied a table", "t"):
        request(pipeline, "t")
    pipeline.assert_mirrors("t")


@pytest.mark.versions
def test_an_outbox_that_is_rewritten_during_its_first_copy_loses_no_event(db, pipeline):
    db.execute("""
        CREATE TABLE outbox (id int PRIMARY KEY, aggregatetype text, aggregateid text, payload text);
        INSERT INTO outbox SELECT n, 'order', 'one', n FROM generate_series(1, 2000) n""")
    topic = f"{pipeline.name}.events"
    pipeline.configure(outbox_tables="public.outbox", outbox_topic=topic)
    pipeline.publish()
    daemon = pipeline.launch(snapshot_rows_per_second=20)
    daemon.wait_until(lambda: list(pipeline.kafka.scan(topic)), "an event")
    daemon.kill()
    assert len(list(pipeline.kafka.scan(topic))) < 2000

    db.execute("ALTER TABLE outbox ALTER id TYPE bigint")
    pipeline.start(snapshot_rows_per_second=0)
    pipeline.drain()

    assert {int(record.raw_value) for record in pipeline.kafka.scan(topic)} == set(range(1, 2001))
