"""Copies beside the stream: a row never lands after a newer change, nor while a crash can undo it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.copies import (
    TOASTED,
    Writers,
    assert_versions_rise,
    await_copying,
    awaiting,
    create,
    events,
    ids,
    publish,
    request,
)


@contextmanager
def published_but_invisible(pipeline, value):
    """Sets the last row's `n` in a commit that waits for a standby which never answers."""
    db = pipeline.db
    with db.connect() as writer, ThreadPoolExecutor(1) as pool:
        writer.execute("SET synchronous_commit = on")
        pid = writer.info.backend_pid
        commit = pool.submit(writer.execute, f"UPDATE t SET n = {value} WHERE id = (SELECT max(id) FROM t)")
        try:
            pipeline.daemon.wait_until(
                lambda: any(record.after["n"] == value for record in pipeline.records("t")), "the update"
            )
            assert db.value(f"SELECT count(*) FROM t WHERE n = {value}") == 0
            yield pid
        finally:
            db.execute("SELECT pg_cancel_backend(%s)", [pid])
        commit.result()


def await_backfill(daemon):
    """Until the copy has gone on beside the stream, so that it no longer waits for older transactions."""
    copied = daemon.metric("walferry_records_total", op="r")
    daemon.wait_until(lambda: daemon.metric("walferry_records_total", op="r") > copied, "a chunk")


@pytest.mark.extended
def test_a_commit_that_is_published_but_not_yet_visible_is_never_overwritten(
    own_postgres, own_pipeline, kafka
):
    db = own_postgres(synchronous_standby_names="absent", synchronous_commit="local").create_database()
    create(db, "t", 3000)
    pipeline = own_pipeline(db, kafka)
    pipeline.publish()

    def await_wait_or_copy(daemon, event):
        return daemon.wait_until(lambda: daemon.logs(event) or daemon.logs("copied a table"), "a chunk")[0]

    daemon = pipeline.start(snapshot_hold_seconds=0.1, snapshot_rows_per_second=300)
    await_backfill(daemon)
    with published_but_invisible(pipeline, 1) as pid:
        assert await_wait_or_copy(daemon, "copying waits for a snapshot")["transactions"]
        # The next daemon does not know which transactions were published.
        daemon.kill()
        daemon = pipeline.start()
        assert await_wait_or_copy(daemon, "copying waits for open")["transactions"] == [f"pid {pid}"]
    pipeline.assert_mirrors("t")

    with awaiting(pipeline, "copied a table", "t"), published_but_invisible(pipeline, 2) as pid:
        request(pipeline, "t")
        daemon.wait_until(lambda: f"pid {pid}" in daemon.output, "the request to wait for the commit")
    pipeline.assert_mirrors("t")


@pytest.mark.extended
def test_a_table_published_under_a_prepared_transaction_gets_its_rows(own_postgres, own_pipeline, kafka):
    db = own_postgres(max_prepared_transactions=1).create_database()
    create(db, "t", 10)
    pipeline = own_pipeline(db, kafka)
    pipeline.publish("")
    daemon = pipeline.start()
    db.execute("BEGIN; INSERT INTO t VALUES (11, 0, 'prepared'); PREPARE TRANSACTION 'slow'")
    db.execute(f"ALTER PUBLICATION {pipeline.name} ADD TABLE t")
    daemon.wait_log("prepared transaction slow")
    db.execute("COMMIT PREPARED 'slow'")
    pipeline.assert_mirrors("t")


@pytest.mark.extended
def test_values_of_an_asynchronous_commit_are_copied_only_once_a_crash_cannot_undo_them(
    own_postgres, own_pipeline, kafka
):
    db = own_postgres(bgwriter_lru_maxpages=0, autovacuum="off", wal_writer_delay="10ms").create_database()
    create(db, "t", 1500)
    pipeline = own_pipeline(db, kafka)
    pipeline.publish()
    flusher = db.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")

    daemon = pipeline.start(snapshot_hold_seconds=0.1, snapshot_rows_per_second=100)
    await_backfill(daemon)
    # A chunk that prunes a page flushes the WAL, the update's too. An old snapshot prevents pruning.
    old_snapshot = db.connect()
    old_snapshot.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    daemon.wait_until(
        lambda: db.value("SELECT pg_current_wal_insert_lsn() <= pg_current_wal_flush_lsn()"), "a flush"
    )
    os.kill(flusher, signal.SIGSTOP)
    try:
        db.execute("SET synchronous_commit = off; UPDATE t SET n = 1 WHERE id % 20 = 0")
        # Having read a chunk, the daemon makes an empty commit to hasten the flush.
        next_xid = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint"
        updated = db.value(next_xid)
        daemon.wait_until(lambda: db.value(next_xid) > updated, "a chunk to read the update")
    finally:
        os.kill(flusher, signal.SIGKILL)  # the server recovers as from a crash
        old_snapshot.close()
    daemon.wait_log("retrying")
    daemon.kill()
    pipeline.start(snapshot_rows_per_second=0)
    assert db.value("SELECT count(*) FROM t WHERE n = 1") == 0
    pipeline.assert_mirrors("t")
    assert {each.after["n"] for each in kafka.read(pipeline.topic("t"), "read_uncommitted")} == {0}


def test_a_keyless_table_copied_again_under_writers_has_each_row_once(live, name):
    create(live.db, name, 2000, key=False)
    publish(live, name)
    with Writers(live.db, [name], 2000, threads=4) as writers:
        for _ in range(3):
            with awaiting(live, "copied a table", name):
                request(live, name)
            writers.await_changes(20)
    live.assert_mirrors(name)  # folding fails at a change to a row that the consumer does not hold
    assert [record.op for record in live.records(name)].count("t") == 3


def test_a_keys_version_never_falls_across_copies_and_sweeps(live, t):
    with Writers(live.db, [t], 100, threads=4):
        for _ in range(2):
            with awaiting(live, "swept a table", t):
                request(live, t)
    live.assert_mirrors(t)
    assert_versions_rise(live.records(t))


@pytest.mark.extended
def test_a_change_made_before_a_copy_and_committed_after_it_gets_a_higher_version(pipeline, db):
    create(db, "t", 1500)
    pipeline.publish()
    daemon = pipeline.start(snapshot_hold_seconds=0.1, snapshot_rows_per_second=500)
    daemon.wait_until(lambda: daemon.metric("walferry_records_total", op="r") > 500, "a later chunk")
    with db.connect(autocommit=False) as writer:
        writer.execute("UPDATE t SET n = 1 WHERE id = 1500")
        db.execute("UPDATE t SET n = 1 WHERE id = 1")
        daemon.wait_until(lambda: events(pipeline, "copied a table", "t"), "the copy")
    pipeline.assert_mirrors("t")
    copied, updated = (record for record in pipeline.records("t") if record.key == {"id": 1500})
    assert (copied.op, updated.op) == ("r", "u")
    assert updated.value["source"]["lsn"] > copied.value["source"]["lsn"]


@pytest.mark.extended
def test_a_row_that_moves_to_a_page_already_copied_arrives_whole_despite_placeholders(pipeline, db):
    create(db, "t", 6000)
    db.execute(f"UPDATE t SET v = {TOASTED} WHERE id = 5000; DELETE FROM t WHERE id <= 50")
    pipeline.publish()
    pipeline.configure(unchanged_toast="placeholder", snapshot_hold_seconds=0.1)
    daemon = pipeline.start(snapshot_rows_per_second=300)
    db.execute("VACUUM (INDEX_CLEANUP ON) t")
    with db.connect(autocommit=False) as writer:
        for _ in range(200):  # until its own page is full
            [(page,)] = writer.execute(
                "UPDATE t SET n = n + 1 WHERE id = 5000 RETURNING (ctid::text::point)[0]"
            )
            if page == 0:
                break
    assert page == 0
    daemon.kill()
    pipeline.start()
    pipeline.assert_mirrors("t")
    assert 5000 not in ids(pipeline.records("t"), "r")


@pytest.mark.extended
def test_a_table_whose_updates_are_not_published_is_copied_under_one_snapshot(pipeline, db):
    create(db, "t", 2000)
    pipeline.publish("FOR TABLE t WITH (publish = 'insert')")
    pipeline.launch(snapshot_hold_seconds=0.1, snapshot_rows_per_second=1500)
    await_copying(pipeline, "t")
    db.execute("UPDATE t SET n = 1")  # every row moves, with no event
    pipeline.drain()
    assert ids(pipeline.records("t"), "r") == list(range(1, 2001))


@pytest.mark.extended
def test_a_standby_is_copied_under_writers(own_postgres, own_pipeline, kafka, cleanup):
    primary = own_postgres()
    db = primary.create_database()
    create(db, "keyed", 3000)
    create(db, "keyless", 500, key=False)
    db.execute("CREATE PUBLICATION p FOR TABLE keyed, keyless")
    standby = cleanup.enter_context(primary.standby({"hot_standby_feedback": "on"}, slot="standby"))
    pipeline = own_pipeline(standby.database(db.name), kafka, publications="p")
    with Writers(db, ["keyed", "keyless"], 500):
        daemon = pipeline.launch(snapshot_rows_per_second=3000)
        daemon.wait_until(
            lambda: db.value("SELECT pg_log_standby_snapshot()") and daemon.state == "streaming", "the slot"
        )
        pipeline.drain()
        for name in ("keyed", "keyless"):
            with awaiting(pipeline, "copied a table", name):
                request(pipeline, name)
    written = db.value("SELECT pg_current_wal_lsn()")
    daemon.wait_until(lambda: pipeline.has_confirmed(written), "the last writes")
    pipeline.assert_mirrors("keyed")
    pipeline.assert_mirrors("keyless")

    create(db, "later", 10)
    with db.connect(autocommit=False) as publisher, db.connect(autocommit=False) as writer:
        publisher.execute("ALTER PUBLICATION p ADD TABLE later")
        writer.execute("INSERT INTO later VALUES (11, 0, 'before it was published')")
        publisher.commit()
        daemon.wait_until(lambda: events(pipeline, "waits for open", "later"), "the copy to wait")
    daemon.wait_until(lambda: events(pipeline, "copied a table", "later"), "the copy")
    pipeline.assert_mirrors("later")


@pytest.mark.extended
@pytest.mark.lengthy
def test_a_copy_that_kafka_keeps_waiting_gives_up_its_lock(db, own_kafka, own_pipeline):
    create(db, "t", 30_000)
    kafka = own_kafka()
    pipeline = own_pipeline(db, kafka)
    pipeline.publish()
    daemon = pipeline.launch(
        kafka_queue_buffering_max_messages=10, stall_seconds=30, snapshot_hold_seconds=60
    )
    await_copying(pipeline, "t")
    is_waiting = """SELECT max(query_start) < clock_timestamp() - interval '1s' FROM pg_stat_activity
                    WHERE datname = current_database() AND state = 'idle in transaction'"""
    kafka.freeze()
    try:
        daemon.wait_until(lambda: db.value(is_waiting), "the copy to wait for Kafka")
        db.execute("SET lock_timeout = '25s'; ALTER TABLE t ALTER n SET DEFAULT 1")
    finally:
        kafka.thaw()
    daemon.kill()
    pipeline.start()
    pipeline.assert_mirrors("t")
