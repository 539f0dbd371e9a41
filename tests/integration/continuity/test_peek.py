"""`walferry peek` shows what the daemon would publish, and changes nothing."""

import json

import pytest

from tests.support.pipelines import publish_t, slot_value, succeed


def peek(pipeline, *arguments, **settings):
    shown = succeed(pipeline, "peek", *arguments, kafka_bootstrap_servers=None, **settings)
    return [json.loads(line) for line in shown.splitlines()]


def without_clock(value):
    return value and {name: part for name, part in value.items() if not name.startswith("ts_")}


@pytest.mark.versions
def test_peek_shows_the_records_that_the_daemon_then_publishes(pipeline):
    publish_t(pipeline).db.execute(
        "SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [pipeline.slot]
    )
    pipeline.db.execute("INSERT INTO t VALUES (100, E'żółw\\n\\x1b[2J \"quoted\"')")
    pipeline.db.execute("UPDATE t SET id = 101 WHERE id = 100; DELETE FROM t WHERE id = 1")
    confirmed = slot_value(pipeline, "confirmed_flush_lsn")

    shown = peek(pipeline)

    assert slot_value(pipeline, "confirmed_flush_lsn") == confirmed
    succeed(pipeline, "adopt", "--yes", snapshot="never")
    pipeline.start(snapshot="never")
    pipeline.drain()
    assert [each["value"] and each["value"]["op"] for each in shown] == ["c", "d", None, "c", "d", None]
    assert [
        (each["topic"], each["key"], without_clock(each["value"]), each["headers"]) for each in shown
    ] == [
        (
            record.topic,
            record.key,
            without_clock(record.value),
            {k: v.decode() for k, v in record.headers.items()},
        )
        for record in pipeline.records("t")
    ]


def test_the_limit_counts_records_however_many_changes_give_none(pipeline):
    pipeline.db.execute("CREATE TABLE t (id int PRIMARY KEY, secret text); CREATE TABLE noise (id int)")
    pipeline.publish()
    pipeline.db.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [pipeline.slot])
    pipeline.db.execute("INSERT INTO noise SELECT generate_series(1, 200)")
    pipeline.db.execute("INSERT INTO t SELECT generate_series(1, 10), 'hidden'")

    shown = peek(pipeline, "--limit", "3", exclude_tables="public.noise", exclude_columns="public.t.secret")

    assert [each["value"]["after"] for each in shown] == [{"id": 1}, {"id": 2}, {"id": 3}]


def test_peek_reads_a_slot_that_a_daemon_holds_and_leaves_it_alone(pipeline):
    daemon = publish_t(pipeline).start()
    pipeline.drain()
    holder = slot_value(pipeline, "active_pid")
    daemon.freeze()
    pipeline.db.execute("INSERT INTO t VALUES (100, 'pending')")

    shown = peek(pipeline)

    daemon.thaw()
    assert [each["key"] for each in shown] == [{"id": 100}]
    pipeline.assert_mirrors("t")
    slots = "SELECT active_pid FROM pg_replication_slots WHERE database = current_database()"
    assert pipeline.db.rows(slots) == [(holder,)]


def test_peek_names_a_missing_slot_and_a_missing_publication(pipeline):
    no_slot = pipeline.command("peek")
    pipeline.db.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [pipeline.slot])
    no_publication = pipeline.command("peek")

    assert (no_slot.returncode, no_publication.returncode) == (2, 2)
    assert f"slot {pipeline.slot} does not exist" in no_slot.stderr
    assert f"publication {pipeline.name} does not exist" in no_publication.stderr


def test_peek_refuses_a_misspelt_pattern_and_shows_nothing_that_it_should_hide(pipeline):
    publish_t(pipeline).db.execute(
        "SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [pipeline.slot]
    )
    pipeline.db.execute("INSERT INTO t VALUES (100, 'private')")

    refused = pipeline.command("peek", exclude_columns="public.t.w")

    assert (refused.returncode, refused.stdout) == (2, "")
    assert "'public.t.w' in WALFERRY_EXCLUDE_COLUMNS matches no published column" in refused.stderr
