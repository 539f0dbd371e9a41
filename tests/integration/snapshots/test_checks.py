"""The daemon compares each topic with its table by itself."""

from contextlib import closing

import pytest
from confluent_kafka import TopicPartition

from tests.support.copies import TOASTED, Writers, create, events, ids, new_records, produce, publish
from tests.support.pauses import configure_topic, status
from tests.support.pipelines import shared_pipeline, succeed
from tests.support.waiting import wait_until
from walferry.kafka.clients import Clients
from walferry.settings import load
from walferry.state.reader import read_checkpoint
from walferry.watchdog import Watchdog

EQUAL, DIFFERS = "a topic equals its table", "a topic differs from its table"
OFTEN = {"verify_every_seconds": 0.5, "verify_bytes_per_day": "100Ti"}


@pytest.fixture(scope="module")
def checked(postgres, kafka):
    hiding = {"hash_columns": "public.hashed.token", "hash_key": "a secret that is long"}
    hiding["exclude_columns"] = "public.private.email"
    with shared_pipeline(postgres, kafka, topic_partitions=2, **OFTEN, **hiding) as pipeline:
        pipeline.db.execute("CREATE TABLE hashed (token text PRIMARY KEY)")
        pipeline.db.execute("CREATE TABLE private (id int PRIMARY KEY, email text)")
        pipeline.publish("FOR TABLE hashed, private")
        pipeline.start()
        yield pipeline


@pytest.fixture
def t(checked, name):
    create(checked.db, name, 100)
    publish(checked, name)
    yield name
    checked.db.execute(f"DROP TABLE {name}")


def await_checks(pipeline, table, count=1):
    before = len(events(pipeline, EQUAL, table))
    pipeline.daemon.wait_until(lambda: len(events(pipeline, EQUAL, table)) >= before + count, "a check")


def await_mended(pipeline, table):
    pipeline.daemon.wait_until(lambda: events(pipeline, DIFFERS, table), "a difference")
    await_checks(pipeline, table)
    [found] = events(pipeline, DIFFERS, table)
    return found


def test_a_foreign_write_is_found_counted_and_mended_and_nothing_else_is_published(checked, t):
    third = next(record for record in checked.records(t) if record.key == {"id": 3})
    counted = checked.daemon.metric("walferry_differences_total")
    checked.daemon.freeze()
    produce(
        checked,
        checked.topic(t),
        ({"id": 1}, None),
        (third.key, third.value | {"after": third.after | {"v": "forged"}}),
        ({"id": 901}, third.value),
    )
    with new_records(checked, t) as records:
        checked.daemon.thaw()
        found = await_mended(checked, t)

    assert found["keys"] == {"missing": ['{"id":1}'], "stale": ['{"id":3}'], "extra": ['{"id":901}']}
    assert (ids(records, "r"), ids(records, "d"), len(records)) == ([1, 3], [901], 4)
    assert checked.daemon.metric("walferry_differences_total") == counted + 3
    assert "forged" not in checked.daemon.output
    checked.assert_mirrors(t)


def test_lost_records_are_published_again(checked, t):
    lost = sorted(each.key["id"] for each in checked.records(t) if each.partition == 0 and each.offset < 5)
    checked.daemon.freeze()
    configure_topic(checked, t, "cleanup.policy", "compact,delete")
    first_five = [TopicPartition(checked.topic(t), 0, 5)]
    wait_until(
        lambda: not any(each.exception() for each in checked.kafka.admin.delete_records(first_five).values()),
        "the broker to delete them",
    )
    configure_topic(checked, t, "cleanup.policy", "compact")
    with new_records(checked, t) as records:
        checked.daemon.thaw()
        assert await_mended(checked, t)["counts"] == {"missing": 5}
    assert (ids(records, "r"), len(records)) == (lost, 5)


def test_a_regclass_whose_object_was_renamed_is_published_again(checked):
    checked.db.execute("""
        CREATE TABLE named (); CREATE TABLE naming (id int PRIMARY KEY, what regclass);
        INSERT INTO naming VALUES (1, 'named'), (2, 'naming')""")
    publish(checked, "naming")
    with new_records(checked, "naming") as records:
        checked.db.execute("ALTER TABLE named RENAME TO renamed")
        await_mended(checked, "naming")
    assert [each.after for each in records] == [{"id": 1, "what": "public.renamed"}]


@pytest.mark.parametrize(("table", "column"), [("hashed", "token"), ("private", "email")])
def test_a_foreign_key_is_not_logged_where_a_column_is_hidden(checked, table, column):
    produce(checked, checked.topic(table), ({column: "in the clear"}, {"after": {"id": 1, column: "x"}}))
    assert await_mended(checked, table)["counts"] == {"extra": 1}
    assert "in the clear" not in checked.daemon.output


def test_writers_migrations_and_truncates_raise_no_false_alarm(checked, t):
    checked.db.execute(f"UPDATE {t} SET v = {TOASTED} WHERE id % 5 = 0")
    with Writers(checked.db, [t], 100, threads=3):
        for statement in ("SELECT", f"ALTER TABLE {t} ALTER n TYPE bigint USING n * 2", f"TRUNCATE {t}"):
            checked.db.execute(statement)
            await_checks(checked, t, 2)
    assert not events(checked, DIFFERS, t)


def test_under_report_a_difference_makes_the_table_stale_and_the_schedule_survives_a_restart(pipeline, db):
    create(db, "t", 10)
    create(db, "keyless", 10, key=False)
    pipeline.publish()
    pipeline.configure(on_schema_change="report")
    pipeline.start()
    pipeline.drain()
    tables = status(pipeline)[1]
    copied_at = tables["t"]["last_equal_at"]
    assert (copied_at > 0, tables["keyless"]["last_equal_at"]) == (True, None)
    assert pipeline.daemon.stop() == 0
    produce(pipeline, pipeline.topic("t"), ({"id": 1}, None))

    daemon = pipeline.start(**OFTEN)
    daemon.wait_until(lambda: daemon.metric("walferry_tables", state="stale") == 1, "a stale table")

    assert daemon.metric("walferry_last_equal_timestamp_seconds", table="public.t") == copied_at
    assert "stale: a check found that its topic differed (1 missing)" in succeed(pipeline, "status")
    assert len(pipeline.records("t")) == 11


@pytest.mark.extended
def test_a_table_beyond_the_budget_is_not_read_and_holds_up_no_other(pipeline, db):
    create(db, "large", 20_000)
    create(db, "small", 10)
    db.execute("ANALYZE large")
    pipeline.publish()
    pipeline.start(verify_every_seconds=0.3, verify_bytes_per_day="1Mi")
    await_checks(pipeline, "small", 4)
    assert not events(pipeline, EQUAL, "large")


@pytest.mark.extended
def test_the_budget_that_was_spent_stays_spent_after_a_restart(pipeline, db):
    def stored_schedule():
        pipeline.drain()
        assert pipeline.daemon.stop() == 0
        with closing(Clients(load(pipeline.environment()), Watchdog(60))) as clients:
            return read_checkpoint(clients).pipeline_state.checks

    create(db, "t", 10)
    pipeline.publish()
    pipeline.configure(verify_every_seconds=0.3, verify_bytes_per_day="48Ki")  # a check costs 32Ki
    daemon = pipeline.start()
    daemon.wait_until(lambda: events(pipeline, EQUAL, "t"), "a check")
    schedule = stored_schedule()
    assert schedule.budget(load(pipeline.environment()), schedule.began_at) == pytest.approx(16 << 10, abs=1)

    pipeline.start()
    db.execute("UPDATE t SET n = 1")
    assert stored_schedule() == schedule


@pytest.mark.extended
@pytest.mark.versions
def test_a_migration_does_not_wait_for_the_end_of_a_check(pipeline, db):
    create(db, "t", 30_000)
    db.execute("UPDATE t SET v = repeat(v, 10)")
    pipeline.publish()
    pipeline.start()
    pipeline.drain()
    assert pipeline.daemon.stop() == 0

    daemon = pipeline.start(**OFTEN, snapshot_rows_per_second=1000)
    scanning = """
        SELECT FROM pg_stat_activity WHERE datname = current_database()
           AND query ~ 'FROM ONLY' AND xact_start < now() - interval '1 s'
    """
    daemon.wait_until(lambda: db.rows(scanning), "a scan of half a minute")
    db.execute("SET LOCAL lock_timeout = '10s'; ALTER TABLE t ADD later int")
