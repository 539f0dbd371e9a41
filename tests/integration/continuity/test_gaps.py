"""Each gap blocks with its cause, and `reset` beside the blocked daemon puts the topics right."""

import pytest
from confluent_kafka.admin import NewPartitions

from tests.support.daemon import Pipeline
from tests.support.pipelines import (
    RESET,
    assert_blocked,
    assert_recovers,
    assert_stays_blocked,
    away,
    publish_t,
    shared_pipeline,
    slot_value,
    succeed,
)

MISSED_CHANGES = """
    DELETE FROM t WHERE id = (SELECT min(id) FROM t);
    UPDATE t SET v = v || '+';
    INSERT INTO t SELECT max(id) + 1, 'missed' FROM t
"""


@pytest.fixture(scope="module")
def running(postgres, kafka):
    with shared_pipeline(postgres, kafka, check_seconds=0.1) as pipeline:
        publish_t(pipeline).start()
        yield pipeline


def drop_slot(pipeline):
    pipeline.db.execute("SELECT pg_drop_replication_slot(%s)", [pipeline.slot])


def recreate_slot(pipeline):
    drop_slot(pipeline)
    pipeline.db.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [pipeline.slot])


def advance_slot(pipeline):
    pipeline.db.execute("SELECT pg_replication_slot_advance(%s, pg_current_wal_lsn())", [pipeline.slot])


def recreate_publication(pipeline):
    pipeline.db.execute(f"DROP PUBLICATION {pipeline.name}")
    pipeline.publish("FOR TABLE t")


def drop_slot_and_recreate_topic(pipeline):
    drop_slot(pipeline)
    pipeline.kafka.delete_topics([pipeline.topic("t")])
    pipeline.kafka.create_topic(pipeline.topic("t"), config={"cleanup.policy": "compact"})


@pytest.mark.parametrize(
    ("cause", "reason", "phrase"),
    [
        (drop_slot, "slot_missing", "is missing"),
        (advance_slot, "slot_ahead", "ahead of the checkpoint"),
        (drop_slot_and_recreate_topic, "slot_missing", "is missing"),
        pytest.param(recreate_slot, "slot_ahead", "recreated", marks=pytest.mark.extended),
        pytest.param(recreate_publication, "publication_gone", "created again", marks=pytest.mark.extended),
    ],
)
def test_a_gap_from_the_daemons_absence_blocks_it_until_a_reset(running, cause, reason, phrase):
    running.drain()
    with away(running):
        running.db.execute(MISSED_CHANGES)
        cause(running)
        published, confirmed = running.records("t"), slot_value(running, "confirmed_flush_lsn")

    assert_blocked(running, reason, phrase, RESET)
    assert (running.records("t"), slot_value(running, "confirmed_flush_lsn")) == (published, confirmed)

    assert "will copy: 1" in succeed(running, "reset", "--yes")
    assert_recovers(running, "t")


@pytest.mark.extended
def test_a_reset_moves_the_keys_of_a_topic_that_has_gained_partitions(pipeline):
    running = publish_t(pipeline)
    running.start()
    running.drain()
    topic = running.topic("t")
    with away(running):
        running.kafka.admin.create_partitions([NewPartitions(topic, 3)])[topic].result()
        drop_slot(running)
    assert_blocked(running, "slot_missing")

    succeed(running, "reset", "--yes")
    assert_recovers(running)

    latest = {(each.partition, each.raw_key): each.value for each in running.records("t")}
    assert sum(bool(value) for value in latest.values()) == running.db.value("SELECT count(*) FROM t")
    assert "No differences found." in succeed(running, "verify")


def test_a_reset_without_a_snapshot_copies_nothing_and_streams_what_follows(running):
    running.drain()
    before = len(running.records("t"))
    with away(running):
        drop_slot(running)
    assert_blocked(running, "slot_missing")

    assert "will copy: 0" in succeed(running, "reset", "--yes", "--no-snapshot")
    running.db.execute("INSERT INTO t VALUES (1000, 'after')")

    assert_recovers(running, "t")
    assert [(record.op, record.key) for record in running.records("t")[before:]] == [("c", {"id": 1000})]


@pytest.mark.parametrize("while_away", [False, True], ids=["running", "away"])
def test_a_slot_whose_state_topic_was_deleted_blocks_until_it_is_adopted_and_is_then_copied_and_swept(
    running, while_away
):
    running.drain()
    daemon, state_topic = running.daemon, f"{running.name}.walferry-state"
    sweeps = len(daemon.logs("swept a table"))
    if while_away:
        with away(running):
            running.db.execute(MISSED_CHANGES)
            advance_slot(running)
            running.kafka.delete_topics([state_topic])
    else:
        running.kafka.admin.delete_topics([state_topic])[state_topic].result()
        running.db.execute(MISSED_CHANGES)

    assert_blocked(running, "no_checkpoint", "walferry adopt --yes", RESET)
    assert "has forgotten" in succeed(running, "adopt", "--yes")

    daemon.wait_until(lambda: len(daemon.logs("swept a table")) > sweeps, "a sweep")
    assert_recovers(running, "t")


def test_a_pipeline_of_the_same_name_on_another_database_is_refused_and_disturbs_nothing(
    running, db, kafka, cleanup
):
    restarts = running.daemon.metric("walferry_restarts_total")
    twin = publish_t(cleanup.enter_context(Pipeline(db, kafka, running.name, slot="twin")))

    daemon = twin.launch(on_blocked="exit")
    dropped = twin.command("drop", "--yes")

    assert (daemon.wait_exit(), dropped.returncode) == (3, 3)
    for text in (daemon.output, dropped.stderr):
        assert "belongs to another database" in text
        assert "WALFERRY_NAME" in text
    assert slot_value(twin, "slot_name") is None
    running.db.execute(MISSED_CHANGES)
    running.assert_mirrors("t")
    assert running.daemon.metric("walferry_restarts_total") == restarts


@pytest.mark.versions
def test_a_publication_dropped_while_streaming_blocks_the_daemon(pipeline):
    publish_t(pipeline).start()
    pipeline.db.execute(MISSED_CHANGES)
    pipeline.assert_mirrors("t")

    pipeline.db.execute(f"DROP PUBLICATION {pipeline.name}")
    pipeline.db.execute(MISSED_CHANGES)

    assert_blocked(pipeline, "publication_gone", f"publication {pipeline.name} was dropped", RESET)


@pytest.mark.versions
def test_changes_from_before_the_publication_are_copied_or_explained(pipeline):
    pipeline.db.execute("CREATE TABLE t (id int PRIMARY KEY, v text)")
    pipeline.db.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [pipeline.slot])
    pipeline.db.execute("INSERT INTO t VALUES (1, 'before the publication')")
    pipeline.publish("FOR TABLE t")
    succeed(pipeline, "adopt", "--yes")

    pipeline.launch()

    if pipeline.db.server.major < 18:  # 18 passes over such changes, and an adopted slot's tables are copied
        assert_blocked(pipeline, "publication_gone", "when the publication did not exist", RESET)
        assert_stays_blocked(pipeline)
        succeed(pipeline, "reset", "--yes")
    assert_recovers(pipeline, "t")


@pytest.mark.extended
def test_a_slot_that_outgrows_its_allowance_is_announced_by_the_metric_and_then_blocks(
    own_postgres, kafka, own_pipeline
):
    server = own_postgres(max_slot_wal_keep_size="64MB")
    pipeline = publish_t(own_pipeline(server.create_database(), kafka))
    daemon = pipeline.start()
    pipeline.drain()
    daemon.wait_until(lambda: daemon.metric("walferry_slot_safe_bytes") > 32 << 20, "the slot's figures")
    room = daemon.metric("walferry_slot_safe_bytes")
    assert room <= 80 << 20

    def use_wal(segments):
        for _ in range(segments):
            pipeline.db.execute("SELECT pg_logical_emit_message(true, 'filler', ''); SELECT pg_switch_wal()")

    with pipeline.db.connect(autocommit=False) as open_transaction:  # holds the slot back as an outage would
        open_transaction.execute("INSERT INTO t VALUES (0, 'uncommitted')")
        use_wal(2)
        daemon.wait_until(lambda: daemon.metric("walferry_slot_safe_bytes") < room - (16 << 20), "less room")
        assert daemon.metric("walferry_slot_retained_bytes") > 16 << 20
        with away(pipeline):
            open_transaction.rollback()
            pipeline.db.execute(MISSED_CHANGES)
            use_wal(5)
            pipeline.db.execute("CHECKPOINT")

    assert_blocked(pipeline, "slot_invalidated", "max_slot_wal_keep_size", RESET)
    daemon.wait_until(lambda: daemon.metric("walferry_slot_safe_bytes") == 0, "no room")

    succeed(pipeline, "reset", "--yes")
    assert_recovers(pipeline, "t")
