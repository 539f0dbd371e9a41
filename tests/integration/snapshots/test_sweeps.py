"""What follows a TRUNCATE, in each mode, and other ways for keys to vanish."""

import pytest

from tests.support.copies import (
    Writers,
    as_json,
    assert_versions_rise,
    awaiting,
    create,
    ids,
    new_records,
    publish,
)


def test_a_truncate_gives_a_delete_and_a_tombstone_for_each_key_that_stays_away(live, t):
    with new_records(live, t) as records, awaiting(live, "swept a table", t):
        live.db.execute(f"DELETE FROM {t} WHERE id = 1; TRUNCATE {t}; INSERT INTO {t} VALUES (2, 1, 'back')")
    history = {}
    for record in records:
        history.setdefault(record.key["id"], []).append(record.op)
    assert history == {id: ["d", None] for id in range(1, 101)} | {2: ["c"]}
    assert all(record.value["before"]["id"] == record.key["id"] for record in records if record.op == "d")


@pytest.mark.extended
def test_an_empty_key_is_swept_like_any_other(pipeline, db):
    db.execute("CREATE TABLE t (code text PRIMARY KEY); INSERT INTO t VALUES (''), ('a')")
    pipeline.publish()
    pipeline.start(key_format="string", transforms="key extract code")
    with awaiting(pipeline, "swept a table", "t"):
        db.execute("TRUNCATE t")
    assert {record.raw_key: record.raw_value for record in pipeline.records("t")} == {b"": None, b"a": None}


def test_a_keyless_table_gets_the_truncate_record(live, name):
    create(live.db, name, 2, key=False)
    publish(live, name)
    live.db.execute(f"TRUNCATE {name}; INSERT INTO {name} VALUES (3, 0, 'new')")
    live.drain()
    assert [record.op for record in live.records(name)] == ["r", "r", "t", "c"]


@pytest.mark.extended
def test_sweeps_under_writers_that_bring_keys_back_delete_no_live_key(live, t):
    with Writers(live.db, [t], 100, threads=4) as writers:
        for refill in (1, 2, 3):
            with awaiting(live, "sweeping a table", t):
                live.db.execute(f"TRUNCATE {t}; INSERT INTO {t} SELECT generate_series(1, 100, {refill})")
            writers.await_changes(30)
    live.assert_mirrors(t)
    assert_versions_rise(live.records(t))


def test_a_table_that_is_truncated_all_the_time_keeps_no_other_from_its_sweep(live, t):
    create(live.db, f"{t}_staging", 10)
    publish(live, f"{t}_staging")
    with live.db.connect() as job:

        def reload_and_look():
            job.execute(f"TRUNCATE {t}_staging; INSERT INTO {t}_staging VALUES ((random() * 1e6)::int)")
            return live.daemon.metric("walferry_records_total", table=f"public.{t}", op="d") == 100

        job.execute(f"TRUNCATE {t}_staging")
        job.execute(f"TRUNCATE {t}")
        live.daemon.wait_until(reload_and_look, "the other table's sweep")
    live.assert_mirrors(t)
    live.assert_mirrors(f"{t}_staging")


@pytest.mark.extended
def test_a_sweep_goes_on_after_a_kill_and_follows_a_reset(pipeline, db):
    create(db, "t", 3000)
    pipeline.publish()
    daemon = pipeline.start()
    daemon.freeze()
    db.execute("TRUNCATE t")
    truncated = db.value("SELECT pg_current_wal_lsn()")
    with db.connect(autocommit=False) as writer:
        writer.execute("INSERT INTO t VALUES (1, 1, 'back'), (2, 1, 'back')")  # the sweep waits for this
        daemon.thaw()
        daemon.wait_until(lambda: pipeline.has_confirmed(truncated), "the truncate to be confirmed")
        daemon.kill()
    daemon = pipeline.start()
    pipeline.assert_mirrors("t")
    assert ids(pipeline.records("t"), "d") == list(range(3, 3001))

    assert daemon.stop() == 0
    db.execute("DELETE FROM t WHERE id = 1")
    assert pipeline.command("reset", "--yes").returncode == 0
    pipeline.start()
    pipeline.assert_mirrors("t")


@pytest.mark.extended
def test_record_mode_puts_one_truncate_record_in_its_place_even_across_a_kill(pipeline, db):
    create(db, "t", 100)
    pipeline.publish()
    pipeline.configure(on_truncate="record", topic_partitions=1)
    pipeline.start()
    with Writers(db, ["t"], 100) as writers:
        db.execute("TRUNCATE t")
        pipeline.daemon.kill()
        pipeline.start()
        writers.await_changes(20)
    pipeline.assert_mirrors("t")
    assert [record.key for record in pipeline.records("t") if record.op == "t"] == [None]
    assert not pipeline.daemon.logs("sweeping")

    [report] = as_json(pipeline.command("verify", "--json"))["tables"]
    assert "the topic has truncate records" in report["notes"][0]


def test_skip_mode_publishes_nothing_for_a_truncate_or_a_dropped_partition(pipeline, db):
    create(db, "t", 10)
    create(db, "keyless", 10, key=False)
    db.execute("""
        CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY LIST (id);
        CREATE TABLE part_1 PARTITION OF parted FOR VALUES IN (1);
        CREATE TABLE part_2 PARTITION OF parted FOR VALUES IN (2);
        INSERT INTO parted VALUES (1), (2)
    """)
    pipeline.publish("FOR ALL TABLES WITH (publish_via_partition_root)")
    pipeline.start(on_truncate="skip")
    with awaiting(pipeline, "copied a table", "marker"):
        db.execute("TRUNCATE t, keyless; DROP TABLE part_1; CREATE TABLE marker (id int PRIMARY KEY)")
    assert {record.op for name in ("t", "keyless", "parted") for record in pipeline.records(name)} == {"r"}
