"""Setting a pipeline up, running its commands, and seeing it block and recover."""

from contextlib import contextmanager

from tests.support.daemon import Pipeline
from tests.support.waiting import wait_until

RESET = "walferry reset --yes"


@contextmanager
def shared_pipeline(postgres, kafka, **settings):
    """A pipeline on a database of its own, for a fixture that outlives one test."""
    db = postgres.create_database()
    with Pipeline(db, kafka, **settings) as pipeline:
        yield pipeline
    pipeline.delete_topics()
    db.drop()


def publish_t(pipeline):
    pipeline.db.execute("CREATE TABLE t (id int PRIMARY KEY, v text)")
    pipeline.db.execute("INSERT INTO t SELECT n, 'first' FROM generate_series(1, 20) n")
    pipeline.publish("FOR TABLE t")
    return pipeline


def succeed(pipeline, *arguments, **settings):
    done = pipeline.command(*arguments, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def slot_value(pipeline, column):
    return pipeline.db.value(
        f"SELECT {column} FROM pg_replication_slots WHERE slot_name = %s", [pipeline.slot]
    )


@contextmanager
def away(pipeline):
    """The daemon misses all that the block does, and then begins a new attempt, as a new process would."""
    ours = "FROM pg_stat_activity WHERE application_name = %s"
    name = [f"walferry:{pipeline.name}"]
    pipeline.daemon.freeze()
    try:
        wait_until(
            lambda: not pipeline.db.rows(f"SELECT pg_terminate_backend(pid) {ours}", name),
            "the daemon's connections to end",
        )
        yield
    finally:
        pipeline.daemon.thaw()


def assert_blocked(pipeline, reason, *phrases):
    """Waits for the daemon to block, and checks that each place an operator looks says why."""
    daemon = pipeline.daemon

    def shown():
        status = daemon.status()
        return (
            status.get("state") == "blocked" and all(each in status["detail"] for each in phrases) and status
        )

    status = daemon.wait_until(shown, f"a block that says {phrases}")
    assert status["reason"] == reason
    for finding in status["findings"]:  # no safe command follows a lossy one
        marks = [command["is_lossy"] for command in finding["commands"]]
        assert marks == sorted(marks)
    ready, logged = daemon.get("/readyz"), daemon.logs("blocked")[-1]
    is_flowing = bool(status["tables_by_state"].keys() & {"streaming", "copying", "sweeping"})
    assert (ready.status_code, daemon.get("/healthz").status_code) == (200 if is_flowing else 503, 200)
    assert (logged["level"], logged["reason"]) == ("error", reason)
    for phrase in phrases:
        assert phrase in ready.text
        assert phrase in " ".join(logged.get(part, "") for part in ("what", "why", "fix"))
    assert daemon.metric("walferry_state", walferry_state="blocked") == 1
    assert daemon.metric("walferry_blocked", reason=reason) == daemon.metric("walferry_blocked") == 1


def assert_stays_blocked(pipeline):
    """Through two more attempts, so that an alert on the state does not flap."""
    daemon = pipeline.daemon
    attempts, logged = daemon.metric("walferry_restarts_total"), len(daemon.logs("blocked"))

    def has_tried_again():
        assert daemon.state == "blocked"
        return daemon.metric("walferry_restarts_total") >= attempts + 2

    daemon.wait_until(has_tried_again, "two more attempts")
    assert len(daemon.logs("blocked")) == logged


def assert_recovers(pipeline, *tables):
    pipeline.daemon.wait_state("streaming")
    for table in tables:
        pipeline.assert_mirrors(table)
    assert pipeline.daemon.get("/readyz").status_code == 200
    assert pipeline.daemon.metric("walferry_blocked") == 0


def carry(pipeline, table, columns, *statements):
    """Creates a table under FOR ALL TABLES, and waits for its copy. Its first rows arrive twice."""
    pipeline.db.execute("; ".join([f"CREATE TABLE {table} ({columns})", *statements]))
    daemon = pipeline.daemon
    daemon.wait_until(
        lambda: any(entry["table"] == f"public.{table}" for entry in daemon.logs("copied a table")),
        f"the copy of {table}",
    )


def changes(pipeline, table):
    """Drains, and gives each record's op, key and row. A tombstone has neither op nor row."""
    pipeline.drain()
    return [(record.op, record.key, record.after) for record in pipeline.records(table)]
