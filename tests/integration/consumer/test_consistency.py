"""Whenever a consumer says that its tables are consistent, they are as the source's were at one moment."""

import pytest
from confluent_kafka import TopicPartition

from tests.integration.consumer.reading import Follower, await_carried, consumer_of
from tests.support.pipelines import succeed
from tests.support.replica import Replica
from tests.support.waiting import wait_until
from walferry.consumer import Change, Truncation

TEN_ROWS = (
    "CREATE TABLE {0} (id int PRIMARY KEY, v text); INSERT INTO {0} SELECT generate_series(1, 10), 'old'"
)


def selected(pipeline, table):
    return sorted(pipeline.db.rows(f"TABLE {table}"), key=repr)


def follow_new_table(pipeline, table, statements=TEN_ROWS):
    pipeline.db.execute(statements.format(table))
    await_carried(pipeline, table)
    follower = Follower(pipeline, table)
    follower.await_equal(table)
    return follower


def await_reason(follower, table, words):
    def is_said():
        return words in follower.catch_up().progress.inconsistent.get(f"public.{table}", "")

    wait_until(is_said, f"{table} to be inconsistent, with {words!r}", 20)


def states(pipeline, table, **options):
    """The rows after each of a new consumer's transactions, and whether they were said to be consistent."""
    seen, replica = [], Replica()
    with consumer_of(pipeline, table, **options) as consumer:
        for transaction in consumer.transactions(until_caught_up=True):
            replica.apply(transaction)
            if transaction.commit_time:
                seen.append((replica.rows(table), consumer.progress.consistent))
    return seen


def test_a_truncation_arrives_inside_its_transaction_and_plain_consumers_get_only_deletes(running):
    follower = follow_new_table(running, "cut")
    running.db.execute("INSERT INTO cut VALUES (11, 'gone'); TRUNCATE cut; INSERT INTO cut VALUES (1, 'new')")
    running.drain()
    with consumer_of(running, "cut", place=follower.place) as consumer:
        events = list(next(consumer.transactions()))
    assert list(map(type, events)) == [Change, Truncation, Change]
    follower.await_equal("cut")
    assert "t" not in {record.op for record in running.records("cut")}


def test_rows_that_return_unlogged_after_a_truncation_reach_a_consumer_that_forgot_them(running):
    follower = follow_new_table(running, "reloaded")
    running.db.execute(
        "TRUNCATE reloaded; ALTER TABLE reloaded SET UNLOGGED;"
        "INSERT INTO reloaded SELECT generate_series(1, 10), 'old'; ALTER TABLE reloaded SET LOGGED"
    )
    follower.await_equal("reloaded")


def test_a_value_that_was_read_again_is_kept_or_else_the_table_is_inconsistent(running):
    follower = follow_new_table(
        running,
        "docs",
        "CREATE TABLE {0} (id int PRIMARY KEY, n int, body text);"
        "ALTER TABLE {0} ALTER body SET STORAGE EXTERNAL;"
        "INSERT INTO {0} VALUES (1, 0, repeat('a', 5000))",
    )
    succeed(running, "pause", "docs", "--wait")
    running.db.execute("UPDATE docs SET n = 1")
    running.db.execute("UPDATE docs SET body = repeat('b', 5000)")
    succeed(running, "resume", "docs", "--wait")
    running.drain()
    first, second = [(1, 1, "a" * 5000)], [(1, 1, "b" * 5000)]
    assert states(running, "docs", keep_unchanged=True)[-2:] == [(first, True), (second, True)]
    assert states(running, "docs")[-2] == (second, False)
    with consumer_of(running, "docs", place=follower.place) as consumer:
        assert [change.reread for change in next(consumer.transactions())] == [("body",)]
    follower.await_equal("docs")


def test_columns_that_swap_their_names_around_a_write_keep_their_values(running):
    follower = follow_new_table(
        running,
        "swapped",
        "CREATE TABLE {0} (id int PRIMARY KEY, a text, b text); INSERT INTO {0} VALUES (1, 'a', 'b')",
    )
    swap = ";".join(f"ALTER TABLE swapped RENAME {old} TO {new}" for old, new in ("ac", "ba", "cb"))
    running.db.execute(f"{swap}; INSERT INTO swapped VALUES (2, 'x', 'y'); {swap}")
    follower.await_equal("swapped")
    Follower(running, "swapped").await_equal("swapped")


def test_partitions_whose_rows_no_record_can_follow_make_their_table_inconsistent(running):
    statements = (
        "CREATE TABLE {0} (id int) PARTITION BY LIST (id);"
        "CREATE TABLE {0}_1 PARTITION OF {0} FOR VALUES IN (1);"
        "ALTER TABLE {0} REPLICA IDENTITY FULL; ALTER TABLE {0}_1 REPLICA IDENTITY FULL;"
        "INSERT INTO {0} VALUES (1)"
    )
    running.db.execute(f'ALTER PUBLICATION "{running.name}" SET (publish_via_partition_root)')
    follower = follow_new_table(running, "parted", statements)
    running.db.execute("CREATE UNLOGGED TABLE parted_2 PARTITION OF parted FOR VALUES IN (2)")
    await_reason(follower, "parted", "public.parted_2 is UNLOGGED")
    running.db.execute("DROP TABLE parted_1, parted_2")
    await_reason(follower, "parted", "no key and no partition")
    running.db.execute("CREATE TABLE parted_3 PARTITION OF parted DEFAULT; INSERT INTO parted VALUES (3)")
    follower.await_equal("parted")


@pytest.mark.extended
def test_a_compacted_topic_whose_records_expired_is_inconsistent_until_it_is_copied(db, pipeline):
    db.execute(TEN_ROWS.format("t"))
    pipeline.publish()
    pipeline.start(consumer_metadata="true", topic_partitions=1, topic_config="cleanup.policy=compact,delete")
    pipeline.drain()
    for future in pipeline.kafka.admin.delete_records([TopicPartition(pipeline.topic("t"), 0, 6)]).values():
        future.result()
    follower = Follower(pipeline, "t")
    await_reason(follower, "t", "expired")
    succeed(pipeline, "snapshot", "t", "--wait")
    follower.await_equal("t")


def test_no_transaction_after_a_migration_is_consistent_before_the_daemon_has_noticed_it(db, pipeline):
    db.execute(TEN_ROWS.format("t") + "; CREATE TABLE other (id int PRIMARY KEY)")
    pipeline.publish()
    pipeline.start(consumer_metadata="true", check_seconds=30)
    follower = Follower(pipeline).catch_up()
    db.execute("ALTER TABLE t ALTER v TYPE text USING upper(v)")
    db.execute("INSERT INTO other VALUES (1)")
    with consumer_of(pipeline, place=follower.place) as consumer:
        follower.apply(next(consumer.transactions()))
        assert follower.rows("other") == [(1,)]
        assert list(consumer.progress.inconsistent) == ["public.t"]


@pytest.mark.extended
def test_a_table_that_was_never_copied_is_inconsistent_until_verify_vouches_for_it(db, pipeline):
    db.execute(TEN_ROWS.format("t") + "; CREATE TABLE empty (id int PRIMARY KEY)")
    pipeline.publish()
    pipeline.configure(consumer_metadata="true", snapshot="never")
    pipeline.start()
    db.execute("UPDATE t SET v = 'new' WHERE id <= 3")
    pipeline.drain()
    follower = Follower(pipeline).catch_up()
    assert ["never copied" in why for why in follower.progress.inconsistent.values()] == [True, True]
    assert pipeline.command("verify").returncode == 1
    assert list(follower.catch_up().progress.inconsistent) == ["public.t"]
    succeed(pipeline, "verify", "--repair", "t")
    follower.await_equal("t")


def read_until(batches, replica, condition):
    def has_read():
        replica.apply(next(batches))
        return condition()

    wait_until(has_read, "the consumer to follow", 30)


@pytest.mark.extended
def test_a_running_consumer_follows_a_pipeline_that_is_dropped_and_started_anew(db, pipeline):
    db.execute(TEN_ROWS.format("t"))
    pipeline.publish()
    pipeline.configure(consumer_metadata="true")
    pipeline.start()
    replica = Replica()
    with consumer_of(pipeline) as consumer:
        batches = consumer.batches()
        read_until(batches, replica, lambda: consumer.progress.consistent)
        assert pipeline.daemon.stop() == 0
        succeed(pipeline, "drop", "--yes")
        read_until(batches, replica, lambda: not consumer.progress.caught_up)
        db.execute("DELETE FROM t WHERE id = 1")
        pipeline.start()
        db.execute("INSERT INTO t VALUES (11, 'new')")
        read_until(
            batches, replica, lambda: consumer.progress.consistent and (11, "new") in replica.rows("t")
        )
    assert replica.rows("t") == selected(pipeline, "t")


@pytest.mark.extended
def test_a_restored_table_that_is_not_copied_keeps_the_rows_of_its_former_oid(db, pipeline):
    db.execute(TEN_ROWS.format("t"))
    pipeline.publish()
    pipeline.configure(consumer_metadata="true")
    pipeline.start()
    follower = Follower(pipeline).catch_up()
    assert pipeline.daemon.stop() == 0
    db.execute("DROP TABLE t;" + TEN_ROWS.format("t"))
    succeed(pipeline, "reset", "--yes", "--no-snapshot")
    pipeline.start()
    db.execute("UPDATE t SET v = 'new' WHERE id = 1")
    pipeline.drain()
    for each in (follower, Follower(pipeline)):
        assert (each.catch_up().rows("t"), each.progress.consistent) == (selected(pipeline, "t"), False)
    succeed(pipeline, "verify")
    follower.await_equal("t")


@pytest.mark.extended
def test_pipelines_that_share_a_prefix_read_their_own_tables_also_after_one_has_moved(
    db, kafka, pipeline, own_pipeline
):
    db.execute(TEN_ROWS.format("kept") + ";" + TEN_ROWS.format("moving"))
    pipeline.publish("FOR TABLE kept")
    pipeline.start(consumer_metadata="true")
    later = own_pipeline(db, kafka, consumer_metadata="true", topic_prefix=pipeline.name)
    later.publish("FOR TABLE moving")
    later.start()
    db.execute("UPDATE moving SET v = 'new' WHERE id = 1")
    later.drain()
    assert [table.name for table in Follower(pipeline).catch_up().tables.values()] == ["kept"]
    db.execute(f'ALTER PUBLICATION "{later.name}" DROP TABLE moving')
    later.daemon.wait_log("no longer published")
    db.execute(f'ALTER PUBLICATION "{pipeline.name}" ADD TABLE moving')
    await_carried(pipeline, "moving")
    Follower(pipeline).await_equal("moving")
