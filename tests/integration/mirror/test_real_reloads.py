"""A mirror that calls its tables consistent has what SELECT gives in the source, whatever happened there."""

import contextlib

import psycopg
import pytest

from tests.support.mirroring import MirrorProcess, mirror_once
from tests.support.oracle import Source
from walferry.mirror.databases import database_at
from walferry.mirror.databases.postgres import PostgresDatabase
from walferry.mirror.health import MirrorHealth
from walferry.mirror.options import MirrorOptions
from walferry.mirror.service import Mirror

BEFORE = """
    CREATE TYPE mood AS ENUM ('sad', 'ok');
    CREATE TABLE hosts (id int PRIMARY KEY, v inet);
    CREATE TABLE keys (id inet PRIMARY KEY);
    CREATE TABLE sums (id int PRIMARY KEY, v numeric(6,2));
    CREATE TABLE scales (id numeric(6,1) PRIMARY KEY);
    CREATE TABLE swapped (id int PRIMARY KEY, a text, b text);
    CREATE TABLE emptied (id int PRIMARY KEY);
    CREATE TABLE people (id int PRIMARY KEY, v mood);
    INSERT INTO hosts VALUES (1, '192.0.2.7'), (2, '192.0.2.0/24');
    INSERT INTO keys VALUES ('192.0.2.7');
    INSERT INTO sums VALUES (1, 'NaN'), (2, 1.5);
    INSERT INTO scales VALUES (1.0);
    INSERT INTO swapped VALUES (1, 'a', 'b');
    INSERT INTO emptied VALUES (1), (2);
    INSERT INTO people VALUES (1, 'sad'), (2, 'ok')"""
STEPS = [
    "ALTER TABLE hosts ALTER v TYPE text USING host(v)",
    "ALTER TABLE keys ALTER id TYPE text USING host(id)",
    "ALTER TABLE sums ALTER v TYPE numeric(10,2)",
    "ALTER TABLE scales ALTER id TYPE numeric(8,2) USING id * 10",
    """ALTER TABLE swapped RENAME a TO c; ALTER TABLE swapped RENAME b TO a;
       ALTER TABLE swapped RENAME c TO b;
       INSERT INTO swapped VALUES (2, 'first', 'second');
       ALTER TABLE swapped RENAME a TO c; ALTER TABLE swapped RENAME b TO a;
       ALTER TABLE swapped RENAME c TO b""",
    "TRUNCATE emptied; INSERT INTO emptied VALUES (3)",
    "ALTER TYPE mood ADD VALUE 'fair' BEFORE 'ok'",
    "INSERT INTO people VALUES (3, 'fair'), (4, 'sad')",
    "ALTER TYPE mood RENAME VALUE 'sad' TO 'low'",
]
COLUMNS = {
    **dict.fromkeys(("hosts", "sums", "people"), "id, v::text"),
    **dict.fromkeys(("keys", "scales", "emptied"), "id"),
    "swapped": "id, a, b",
}
INCONSISTENT = "SELECT table_name, inconsistent FROM walferry.mirror_tables WHERE inconsistent IS NOT NULL"
LABELS = "SELECT enum_range(NULL::mood)::text"


def contents(db):
    return {
        table: db.rows(f"SELECT {each} FROM public.{table} ORDER BY 1") for table, each in COLUMNS.items()
    }


@pytest.mark.extended
def test_running_resumed_and_new_mirrors_equal_the_source_after_retypes_and_renames(
    db, pipeline, postgres, replica, duck, cleanup
):
    db.execute(BEFORE)
    pipeline.publish()
    pipeline.start(consumer_metadata="true")
    mirror = cleanup.enter_context(MirrorProcess(pipeline, replica.url))
    assert mirror_once(pipeline, duck.url).returncode == 0
    mirror.wait_until(lambda: mirror.status().get("caught_up"), "the first load")
    replica.execute("CREATE INDEX mine ON hosts (v); CREATE VIEW report AS SELECT v FROM hosts")

    for step in STEPS:
        db.execute(step)
    assert pipeline.command("status", "--wait-drained").returncode == 0

    def state(target):
        return contents(target), target.rows(INCONSISTENT)

    def is_equal():
        with contextlib.suppress(psycopg.ProgrammingError):
            return (state(replica), replica.value(LABELS)) == ((contents(db), []), db.value(LABELS))

    with contextlib.suppress(TimeoutError):  # the assertions show the difference
        mirror.wait_until(is_equal, "the running mirror to follow", 30)
    assert state(replica) == (contents(db), [])
    assert replica.value(LABELS) == db.value(LABELS)
    assert replica.rows("TABLE report ORDER BY 1") == [("192.0.2.0",), ("192.0.2.7",)]
    assert replica.value("SELECT to_regclass('mine')")
    assert mirror.stop() == 0

    fresh = postgres.create_database()
    cleanup.callback(fresh.drop)
    for target in (duck, fresh):
        done = mirror_once(pipeline, target.url)
        assert done.returncode == 0, done.stderr
        assert state(target) == (contents(db), [])


@pytest.mark.extended
def test_a_running_mirror_follows_through_a_restore_and_through_drop(db, pipeline, replica, cleanup):
    create = """CREATE TABLE t (id int PRIMARY KEY, v int);
        INSERT INTO t SELECT n, n FROM generate_series(1, 100) n"""
    db.execute(create)
    pipeline.publish()
    pipeline.configure(consumer_metadata="true")
    pipeline.start()
    mirror = cleanup.enter_context(MirrorProcess(pipeline, replica.url))
    mirror.wait_until(
        lambda: mirror.status().get("caught_up") and not mirror.status()["inconsistent"], "the load"
    )
    replica.execute("CREATE INDEX mine ON t (v)")

    def wait_until_equal():
        source = Source(db, ["t"])
        with contextlib.suppress(TimeoutError):
            mirror.wait_until(lambda: not source.complaints_of_mirror(replica), "the mirror to follow", 30)
        assert source.complaints_of_mirror(replica) == {}, mirror.output
        assert replica.value("SELECT to_regclass('mine')")

    assert pipeline.daemon.stop() == 0
    db.execute(f"DROP TABLE t; {create}")  # a restored table has a new oid
    assert pipeline.command("reset", "--yes", "--no-snapshot").returncode == 0
    pipeline.start()
    db.execute("UPDATE t SET v = 0 WHERE id = 1")
    pipeline.drain()
    assert pipeline.command("verify").returncode == 0
    wait_until_equal()

    assert pipeline.daemon.stop() == 0
    assert pipeline.command("drop", "--yes").returncode == 0
    db.execute("DELETE FROM t WHERE id = 2")
    pipeline.start()
    db.execute("INSERT INTO t VALUES (101, 101)")
    wait_until_equal()


@pytest.mark.extended
def test_the_oldest_target_version_takes_values_that_only_later_ones_write(db, pipeline, own_postgres):
    target = own_postgres(13).create_database()
    db.execute("""
        CREATE TYPE mood AS ENUM ('sad');
        CREATE TABLE t (id int PRIMARY KEY, span interval, flag "char", v mood, host inet);
        INSERT INTO t VALUES (1, '1 hour', 'a', 'sad', '192.0.2.7'),
            (2, '-1 mon 2 days -90000:01:02.000003', NULL, NULL, NULL);
        UPDATE t SET flag = (-61)::"char" WHERE id = 2""")
    pipeline.publish()
    pipeline.start(consumer_metadata="true")
    assert mirror_once(pipeline, target.url).returncode == 0
    target.execute("CREATE VIEW report AS SELECT host, v FROM t")
    db.execute(
        "ALTER TYPE mood ADD VALUE 'low' BEFORE 'sad'; ALTER TABLE t ALTER host TYPE text USING host(host)"
    )
    db.execute("UPDATE t SET v = 'low' WHERE id = 2")
    assert pipeline.command("status", "--wait-drained").returncode == 0
    done = mirror_once(pipeline, target.url)
    assert done.returncode == 0, done.stderr
    query = "SELECT id, span::text, flag::text, v, host FROM t ORDER BY v"
    assert (target.rows(query), target.rows(INCONSISTENT)) == (db.rows(query), [])


@pytest.mark.extended
def test_each_commit_shows_one_moment_through_large_values_and_a_truncate(db, pipeline, replica, monkeypatch):
    db.execute("""
        CREATE TABLE t (id int PRIMARY KEY, n int, body text);
        ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
        INSERT INTO t VALUES (1, 0, repeat('a', 9000))""")
    pipeline.publish()
    pipeline.configure(consumer_metadata="true")
    pipeline.start()
    assert mirror_once(pipeline, replica.url).returncode == 0
    replica.execute("""
        CREATE TABLE seen (at serial, rows text);
        CREATE FUNCTION look() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO seen (rows) SELECT string_agg(concat(id, n, left(body, 1)), ' ') FROM t;
            RETURN NULL;
        END $$;
        CREATE TRIGGER look AFTER UPDATE ON walferry.mirror_places EXECUTE FUNCTION look()""")
    monkeypatch.setattr(PostgresDatabase, "batch_size", 1)

    def catch_up():
        assert pipeline.command("status", "--wait-drained").returncode == 0
        health = MirrorHealth(table_label=False)
        Mirror(
            database_at(replica.url), pipeline.environment(), MirrorOptions(), health, until_caught_up=True
        ).run()

    assert pipeline.daemon.stop() == 0
    db.execute("UPDATE t SET n = 1")
    db.execute("UPDATE t SET n = 2, body = repeat('b', 9000)")
    pipeline.start()
    catch_up()
    db.execute("TRUNCATE t; INSERT INTO t VALUES (2, 0, 'c')")
    catch_up()
    seen = [rows for (rows,) in replica.rows("SELECT rows FROM seen GROUP BY rows ORDER BY min(at)")]
    assert [rows for rows in seen if rows != "10a"] == ["11a", "12b", "20c"]


@pytest.mark.extended
@pytest.mark.parametrize("together", [True, False])
def test_a_generated_column_that_is_unpublished_around_a_write_keeps_its_values(
    db, pipeline, own_pipeline, own_postgres, kafka, replica, duck, together
):
    if db.server.major < 18:
        db = own_postgres(18).create_database()
        pipeline = own_pipeline(db, kafka)
    db.execute("""
        CREATE TABLE t (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) STORED, v text);
        CREATE TABLE keyless (LIKE t INCLUDING GENERATED);
        INSERT INTO t (id, v) VALUES (1, 'a'), (2, 'b'); INSERT INTO keyless (id, v) SELECT id, v FROM t""")
    pipeline.publish("FOR ALL TABLES WITH (publish_generated_columns = stored)")
    pipeline.start(consumer_metadata="true")
    assert mirror_once(pipeline, replica.url).returncode == 0

    turn = f"ALTER PUBLICATION {pipeline.name} SET (publish_generated_columns = {{}})"
    write = "INSERT INTO t (id, v) VALUES (3, 'c'); INSERT INTO keyless (id, v) VALUES (3, 'c')"
    steps = [turn.format("none"), write, turn.format("stored")]
    for step in ["; ".join(steps)] if together else steps:
        db.execute(step)
        assert pipeline.command("status", "--wait-drained").returncode == 0

    for target in (replica, duck):
        assert mirror_once(pipeline, target.url).returncode == 0
        assert Source(db, ["t", "keyless"]).complaints_of_mirror(target) == {}
