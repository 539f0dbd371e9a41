"""The HTTP routes, and that each metric has the right value."""

import math
import time

import pytest

from tests.support.pipelines import away, carry, publish_t, shared_pipeline, slot_value


@pytest.fixture(scope="module")
def running(postgres, kafka):
    with shared_pipeline(postgres, kafka) as pipeline:
        pipeline.publish()
        pipeline.start()
        yield pipeline


def test_the_routes_of_a_streaming_daemon(running):
    daemon = running.daemon
    running.drain()

    answers = {
        path: daemon.get(path) for path in ("/healthz", "/readyz?verbose", "/metrics", "/status", "/x")
    }

    assert [answer.status_code for answer in answers.values()] == [200, 200, 200, 200, 404]
    assert answers["/readyz?verbose"].text == "streaming\n"
    assert answers["/metrics"].headers["content-type"].startswith("text/plain")
    expected = {
        "name": running.name,
        "state": "streaming",
        "reason": None,
        "detail": None,
        "copies_pending": 0,
    }
    assert expected.items() <= answers["/status"].json().items()
    assert daemon.metric("walferry_state", walferry_state="streaming") == daemon.metric("walferry_state") == 1


def test_an_idle_database_has_no_lag_and_the_slots_figures_are_the_servers(running):
    daemon = running.daemon

    def agrees():
        status, retained = daemon.status(), daemon.metric("walferry_slot_retained_bytes")
        return (
            status["lag_bytes"] == daemon.metric("walferry_lag_bytes") == 0
            and status["lag_seconds"] == daemon.metric("walferry_lag_seconds") == 0
            and status["confirmed_lsn"] == slot_value(running, "confirmed_flush_lsn")
            and retained == slot_value(running, "pg_current_wal_flush_lsn() - restart_lsn")
        )

    daemon.wait_until(agrees, "the figures to settle")
    assert daemon.metric("walferry_slot_safe_bytes") == math.inf


def test_records_are_counted_by_table_and_operation_and_transactions_are_timed(running):
    daemon = running.daemon
    carry(running, "counted", "id int PRIMARY KEY, v text")
    running.drain()
    timed, seconds = (daemon.metric(f"walferry_delivery_seconds_{part}") for part in ("count", "sum"))
    started = time.time()

    running.db.execute("INSERT INTO counted SELECT generate_series(1, 5)")
    running.db.execute("UPDATE counted SET v = 'x' WHERE id < 4; DELETE FROM counted WHERE id > 3")
    running.drain()

    counts = [daemon.metric("walferry_records_total", table="public.counted", op=op) for op in "rcud"]
    assert counts == [0, 5, 3, 2]
    assert daemon.metric("walferry_delivery_seconds_count") == timed + 2
    assert 0 < daemon.metric("walferry_delivery_seconds_sum") - seconds < 2 * (time.time() - started)


def test_lag_rises_while_a_change_cannot_be_published_and_then_falls_to_nothing(running):
    daemon = running.daemon
    carry(
        running,
        "stuck",
        "id int PRIMARY KEY, n int, body text",
        "ALTER TABLE stuck ALTER body SET STORAGE EXTERNAL",
    )
    running.db.execute("INSERT INTO stuck VALUES (1, 0, repeat('x', 5000))")
    running.drain()
    restarts = daemon.metric("walferry_restarts_total", reason="postgres")

    with running.db.connect(autocommit=False) as holder:  # the long value cannot be read again meanwhile
        with away(running):
            started = time.time()
            running.db.execute("UPDATE stuck SET n = 1")
            holder.execute("LOCK stuck")
        daemon.wait_until(
            lambda: daemon.metric("walferry_restarts_total", reason="postgres") > restarts, "a restart"
        )
        daemon.wait_state("streaming")
        daemon.wait_until(lambda: daemon.metric("walferry_lag_seconds") > 1, "a second of lag")
        assert daemon.metric("walferry_lag_seconds") < time.time() - started + 1
        assert daemon.metric("walferry_lag_bytes") > 0

    daemon.wait_until(lambda: daemon.metric("walferry_lag_seconds") == 0, "the lag to go")
    assert daemon.metric("walferry_records_total", table="public.stuck", op="u") == 1


def test_a_copy_is_ready_and_shows_its_progress(pipeline):
    pipeline.db.execute(
        "CREATE TABLE t AS SELECT generate_series(1, 100000) AS id; ALTER TABLE t ADD PRIMARY KEY (id)"
    )
    pipeline.publish()

    daemon = pipeline.launch(snapshot_rows_per_second=2000)

    daemon.wait_state("snapshotting")
    daemon.wait_until(
        lambda: 0 < daemon.metric("walferry_snapshot_progress_ratio", table="public.t") < 1, "some progress"
    )
    assert daemon.metric("walferry_snapshot_tables_pending") == 1
    assert (daemon.get("/readyz").status_code, daemon.get("/readyz").text) == (200, "snapshotting\n")


def test_the_table_label_can_be_switched_off(pipeline):
    daemon = publish_t(pipeline).start(metrics_table_label="false")
    pipeline.db.execute("DELETE FROM t WHERE id = 1")
    pipeline.drain()

    assert [daemon.metric("walferry_records_total", op=op) for op in "rd"] == [20, 1]
    assert daemon.metric("walferry_snapshot_tables_pending") == 0
    assert "table=" not in daemon.get("/metrics").text
