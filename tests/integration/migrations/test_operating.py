"""What an operator sees of a migration, and what it costs the application."""

import json

import pytest

from tests.integration.migrations.fresh_copy import Topics, settle
from tests.support.copies import events, ids, new_records
from tests.support.pipelines import away, carry, shared_pipeline, succeed

COLUMNS = "id int PRIMARY KEY, n int, v varchar(10)"


@pytest.fixture(scope="module")
def live(postgres, kafka):
    with shared_pipeline(postgres, kafka, topic_partitions=1) as pipeline:
        pipeline.publish("FOR ALL TABLES WITH (publish_via_partition_root)")
        pipeline.start()
        yield pipeline


def filled(pipeline, table, columns=COLUMNS, *statements):
    carry(
        pipeline, table, columns, *statements, f"INSERT INTO {table} SELECT n, n FROM generate_series(1, 9) n"
    )
    pipeline.drain()


def table_status(pipeline, table):
    [found] = [
        each
        for each in json.loads(pipeline.command("status", "--json").stdout)["tables"]
        if each["table"] == f"public.{table}"
    ]
    return found


def test_fifty_statements_in_a_row_give_one_backfill(live):
    filled(live, "fifty")
    with new_records(live, "fifty") as records, live.db.connect() as migration:
        for number in range(50):
            migration.execute(f"ALTER TABLE fifty ADD c{number} int DEFAULT {number}")
            migration.execute("UPDATE fifty SET n = n + 1 WHERE id = 1; SELECT pg_sleep(0.02)")
        settle(live)
    assert ids(records, "r") == list(range(1, 10))
    live.assert_mirrors("fifty")


def test_the_log_status_and_the_page_say_what_changed_and_what_follows(live):
    filled(live, "told")
    with live.db.connect(autocommit=False) as holder:
        with away(live):
            live.db.execute("ALTER TABLE told RENAME v TO w")
            holder.execute("LOCK TABLE told")  # so that the backfill stays pending
        [logged] = live.daemon.wait_until(lambda: events(live, "copying a table again", "told"), "the log")
        assert logged["why"] == "column v was renamed to w"
        detail = "column v was renamed to w, so it is being copied"
        live.daemon.wait_until(lambda: table_status(live, "told")["detail"] == detail, "the status")
        assert detail in succeed(live, "status")
        live.daemon.wait_until(lambda: detail in live.daemon.get("/page/tables").text, "the page")
    live.assert_mirrors("told")


def test_a_harmless_migration_is_not_worth_a_line_in_the_log(live):
    filled(live, "quiet")
    before = len(events(live, "", "quiet"))
    live.db.execute("ALTER TABLE quiet ALTER v TYPE varchar(20), ADD c int; UPDATE quiet SET c = 1")
    settle(live)
    assert events(live, "", "quiet")[before:] == []


@pytest.mark.extended
def test_a_renamed_table_names_both_topics_and_the_route_that_keeps_the_old_one(live):
    filled(live, "former")
    live.db.execute("ALTER TABLE former RENAME TO latter")
    settle(live)
    warnings = [each for each in events(live, "", "latter") if each["level"] == "warning"]
    for shown in (str(warnings), str(table_status(live, "latter"))):
        assert live.topic("latter") in shown
        assert f"WALFERRY_TOPIC_ROUTES=public.latter={live.topic('former')}" in shown
    live.assert_mirrors("latter")


def test_a_swapped_out_table_is_not_advised_to_keep_the_topic_that_its_successor_has(live):
    filled(live, "serving")
    filled(live, "rebuilt")
    live.db.execute("ALTER TABLE serving RENAME TO retired; ALTER TABLE rebuilt RENAME TO serving")
    settle(live)
    assert "WALFERRY_TOPIC_ROUTES" not in str(table_status(live, "retired"))


def test_two_tables_that_are_altered_and_truncated_together_go_on(live):
    for table in ("one", "two"):
        filled(live, table)
    live.db.execute("UPDATE one SET n = 0; UPDATE two SET n = 0")
    live.drain()
    restarts = live.daemon.metric("walferry_restarts_total")
    live.db.execute("ALTER TABLE one ALTER n SET DEFAULT 1; ALTER TABLE two ADD c int; TRUNCATE one, two")
    settle(live)
    topics = Topics(live)
    assert not topics.folded("one")
    assert not topics.folded("two")
    assert live.daemon.metric("walferry_restarts_total") == restarts


def test_tables_that_left_while_the_daemon_was_away_stop_nothing(live):
    for table in ("deleted", "reborn", "witness"):
        filled(live, table)
    with away(live):
        live.db.execute(
            "DROP TABLE deleted, reborn; CREATE TABLE reborn (id int); INSERT INTO reborn VALUES (1)"
        )
        live.db.execute("DROP TABLE reborn; UPDATE witness SET n = 0")
        live.kafka.delete_topics([live.topic("deleted")])
    live.assert_mirrors("witness")
    assert events(live, "changes without a key are left out", "reborn")


@pytest.mark.extended
def test_a_table_without_a_key_is_stale_after_a_migration_but_not_after_a_truncate(live):
    filled(live, "log", "id int, n int", "ALTER TABLE log REPLICA IDENTITY FULL")
    live.db.execute("TRUNCATE log; INSERT INTO log VALUES (1, 1)")
    settle(live)
    with away(live):
        live.db.execute("TRUNCATE log; INSERT INTO log VALUES (2, 2)")
    settle(live)
    assert not events(live, "may differ", "log")

    live.db.execute("ALTER TABLE log SET UNLOGGED; UPDATE log SET n = 3; ALTER TABLE log SET LOGGED")
    live.daemon.wait_until(lambda: live.daemon.metric("walferry_tables", state="stale") == 1, "the metric")
    assert "unlogged" in table_status(live, "log")["detail"]
    succeed(live, "snapshot", "log", "--wait")
    assert table_status(live, "log")["state"] == "streaming"
    live.assert_mirrors("log")


@pytest.mark.extended
def test_under_report_a_table_is_stale_until_its_snapshot_but_its_keys_are_kept_right(pipeline, db):
    for table in ("told", "rekeyed"):
        db.execute(f"CREATE TABLE {table} ({COLUMNS}); INSERT INTO {table} VALUES (1, 1), (2, 2)")
    pipeline.publish()
    pipeline.configure(compat="debezium", format="json-with-schema", topic_partitions=1)
    daemon = pipeline.start()
    db.execute("ALTER TABLE told ADD c int DEFAULT 7")
    db.execute("ALTER TABLE rekeyed ALTER id SET DEFAULT 7; DELETE FROM rekeyed WHERE id = 1")

    # A deploy script must not take a stale topic for a right one.
    waited = pipeline.command("status", "--wait-drained")
    assert waited.returncode != 0
    assert "column c was added with a value" in waited.stdout + waited.stderr
    daemon.wait_until(lambda: daemon.metric("walferry_tables", state="stale") == 1, "the metric")
    assert table_status(pipeline, "told")["state"] == "stale"
    topics = Topics(pipeline)
    assert len(topics.records["told"]) == 2
    assert list(topics.folded("rekeyed").items()) == [('[{"id": 2}, {"id": 2, "n": 2}]', 1)]

    succeed(pipeline, "snapshot", "told", "--wait")
    settle(pipeline)
    assert [json.loads(row)[1]["c"] for row in Topics(pipeline).folded("told")] == [7, 7]


@pytest.mark.extended
def test_a_pattern_may_outlive_its_column_but_a_new_one_must_match(pipeline, db):
    db.execute("CREATE TABLE users (id int PRIMARY KEY, ssn text); CREATE TABLE old (id int PRIMARY KEY)")
    pipeline.publish()
    pipeline.configure(exclude_columns="public.users.ssn", topic_routes=f"public.old={pipeline.name}.older")
    pipeline.start().kill()
    db.execute("ALTER TABLE users DROP ssn; DROP TABLE old; INSERT INTO users VALUES (1)")
    pipeline.start().kill()
    daemon = pipeline.start()
    pipeline.assert_mirrors("users")
    assert len(daemon.logs("matches no published")) == 2
    succeed(pipeline, "verify")
    slip = pipeline.command("doctor", exclude_columns="public.users.ssn,public.users.emial")
    assert slip.returncode == 2


@pytest.mark.extended
def test_a_backfill_neither_holds_a_migration_up_nor_deadlocks_with_it(pipeline, db):
    db.execute("""
        CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY HASH (id);
        CREATE TABLE t0 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE t1 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        INSERT INTO t SELECT n, md5(n::text) FROM generate_series(1, 20000) n
    """)
    pipeline.publish("FOR TABLE t WITH (publish_via_partition_root)")
    pipeline.start().stop()
    daemon = pipeline.start(snapshot_rows_per_second=200)  # at this rate the backfill lasts 100 s
    db.execute("ALTER TABLE t ADD c int DEFAULT 7")
    daemon.wait_until(lambda: daemon.metric("walferry_records_total", op="r"), "the backfill's first rows")
    for number, order in enumerate(["t1, t0, ONLY t", "ONLY t, t0, t1", "t0, ONLY t, t1"] * 3):
        db.execute(f"SET lock_timeout = '30s'; LOCK TABLE {order}; ALTER TABLE t ADD d{number} int")
    assert daemon.status()["copies_pending"] == 1
    daemon.kill()
    pipeline.start()
    settle(pipeline)
    assert {json.loads(row)[1]["c"] for row in Topics(pipeline).folded("t")} == {7}
    assert db.value("SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()") == 0
