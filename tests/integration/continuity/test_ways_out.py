"""Situations that must not leave a pipeline stuck, or else must name a way out that works."""

import pytest

from tests.support.copies import as_json, awaiting, produce
from tests.support.pipelines import (
    assert_blocked,
    assert_recovers,
    away,
    carry,
    changes,
    publish_t,
    shared_pipeline,
    succeed,
)
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def running(postgres, kafka):
    with shared_pipeline(postgres, kafka, outbox_tables="public.outbox") as pipeline:
        pipeline.db.execute("""
            CREATE TABLE outbox (id int PRIMARY KEY, aggregatetype text, aggregateid text, payload text)
        """)
        pipeline.publish()
        pipeline.configure(outbox_topic=f"{pipeline.name}.events.{{route}}")
        pipeline.start()
        yield pipeline


def test_two_tables_that_are_altered_and_then_truncated_together_go_on(running):
    for name in ("first_of_two", "second_of_two"):
        carry(running, name, "id int PRIMARY KEY, n int")
        running.db.execute(f"INSERT INTO {name} VALUES (1, 1)")
    running.drain()

    running.db.execute("""
        ALTER TABLE first_of_two ALTER n SET DEFAULT 1; ALTER TABLE second_of_two ADD c int;
        TRUNCATE first_of_two, second_of_two; INSERT INTO second_of_two VALUES (2, 2, 2)
    """)

    running.assert_mirrors("first_of_two")
    running.assert_mirrors("second_of_two")


def test_a_table_and_its_topic_may_both_go_while_the_daemon_is_away(running):
    carry(running, "retired", "id int PRIMARY KEY", "INSERT INTO retired VALUES (1)")
    carry(running, "stays", "id int PRIMARY KEY")
    running.drain()

    with away(running):
        running.db.execute("DROP TABLE retired; INSERT INTO stays VALUES (1)")
        running.kafka.delete_topics([running.topic("retired")])

    assert changes(running, "stays") == [("c", {"id": 1}, {"id": 1})]
    assert not running.daemon.logs("blocked")


def test_a_keyless_namesake_that_came_and_went_unseen_blocks_nothing(running):
    carry(running, "reused", "id int PRIMARY KEY", "INSERT INTO reused VALUES (1)")
    running.drain()

    with away(running):
        running.db.execute("DROP TABLE reused; CREATE TABLE reused (id int); INSERT INTO reused VALUES (2)")
        running.db.execute("DROP TABLE reused")

    running.drain(30)
    assert running.daemon.state == "streaming"


def test_a_rename_names_both_topics_and_the_route_that_would_keep_the_former(running):
    carry(running, "old_name", "id int PRIMARY KEY")
    with awaiting(running, "move to another topic", "new_name"):
        running.db.execute("ALTER TABLE old_name RENAME TO new_name")

    route = f"WALFERRY_TOPIC_ROUTES=public.new_name={running.topic('old_name')}"
    [warning] = running.daemon.logs("move to another topic")
    assert (warning["topic"], route in warning["fix"]) == (running.topic("new_name"), True)
    assert route in succeed(running, "status")


@pytest.mark.extended
def test_an_outboxs_rows_are_sent_again_only_by_a_condition_and_it_is_never_called_equal(running):
    running.db.execute(
        "INSERT INTO outbox SELECT n, 'order', 'same', 'event ' || n FROM generate_series(1, 3) n"
    )
    refused = running.command("snapshot", "outbox")
    assert (refused.returncode, "--where" in refused.stderr) == (2, True)

    succeed(running, "snapshot", "outbox", "--where", "id > 1", "--wait")

    events = [each.raw_value for each in running.kafka.read(f"{running.name}.events.order")]
    assert events == [b"event %d" % number for number in (1, 2, 3, 2, 3)]
    assert as_json(running.command("verify", "outbox", "--json"), 2)["equal"] is None


@pytest.mark.extended
def test_reset_is_the_way_out_of_junk_in_the_state_topic(running):
    carry(running, "kept", "id int PRIMARY KEY", "INSERT INTO kept VALUES (1), (2)")
    running.drain()
    with away(running):
        running.db.execute("DELETE FROM kept WHERE id = 1")
        state = f"{running.name}.walferry-state"
        produce(running, state, (b"position", b"\xff junk"), (b"table:7", b"[]"), (b"topic:x", b"1"))

    def is_refused():  # the old attempt's last commit may have overwritten the junk
        produce(running, state, (b"position", b"\xff junk"))
        return running.daemon.status().get("reason") == "state"

    wait_until(is_refused, "the daemon to refuse its state")
    assert_blocked(running, "state", "walferry reset --yes")

    succeed(running, "reset", "--yes")
    assert_recovers(running, "kept")
    assert "outbox public.outbox" in running.command("reset", "--yes").stdout


@pytest.mark.extended
def test_an_error_that_comes_back_at_one_position_blocks_until_it_is_gone(pipeline):
    db = publish_t(pipeline).db
    db.execute(f"""
        CREATE TABLE divided (id int PRIMARY KEY);
        ALTER PUBLICATION {pipeline.name} ADD TABLE divided WHERE (10 / id > 0)
    """)
    pipeline.start()

    db.execute("INSERT INTO divided VALUES (0)")  # the server cannot decode this, however often it is asked

    assert_blocked(pipeline, "recurring", "DivisionByZero", "walferry reset --yes")
    wait_until(lambda: pipeline.command("status").returncode, "the next attempt to store what blocks it")
    assert as_json(pipeline.command("status", "--json"), 4)["blocked"]["reason"] == "recurring"
    assert pipeline.command("doctor").returncode == 4
    db.execute("DELETE FROM divided")
    succeed(pipeline, "reset", "--yes")
    assert_recovers(pipeline, "t")


@pytest.mark.extended
@pytest.mark.lengthy
def test_tables_that_come_and_go_leave_nothing_behind(pipeline):
    publish_t(pipeline)
    pipeline.db.execute(f"ALTER PUBLICATION {pipeline.name} SET TABLES IN SCHEMA public")
    daemon = pipeline.start(topic_routes=f"public.*={pipeline.topic('all')}", route_key_field="source")

    def come_and_go(numbers):
        with pipeline.db.connect() as job:
            for number in numbers:
                job.execute(
                    f"CREATE TABLE job_{number} (id int PRIMARY KEY); INSERT INTO job_{number} VALUES (1)"
                )
                job.execute(f"DROP TABLE job_{number}")
        succeed(pipeline, "status", "--wait-drained")
        daemon.wait_until(lambda: "job_" not in daemon.get("/metrics").text, "their series to end")
        return daemon.peak_memory_mb()

    settled = come_and_go(range(1000))  # fills the buffers, which have limits
    assert come_and_go(range(1000, 1500)) < settled + 4
    stored = {each.raw_key: each.raw_value for each in pipeline.kafka.read(f"{pipeline.name}.walferry-state")}
    assert sum(key.startswith(b"definition:") for key, value in stored.items() if value) == 1
