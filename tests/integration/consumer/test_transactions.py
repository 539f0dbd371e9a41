"""Whole transactions from real topics, in commit order, and what a program is told along with them."""

import threading
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewPartitions

from tests.integration.consumer.reading import Follower, await_carried, consumer_of
from tests.support.awkward_values import CASES
from tests.support.pipelines import succeed
from tests.support.replica import Replica
from tests.support.waiting import wait_until
from walferry.consumer import Change, Consumer, Interval, PgText, SchemaChange, SetupError, merge

TRANSFERS = """
    DO $$ BEGIN FOR n IN 1..{} LOOP
        UPDATE {} SET balance = balance - n WHERE id = n * 7 % 20;
        UPDATE {} SET balance = balance + n WHERE id = n * 3 % 20;
        COMMIT;
    END LOOP; END $$
"""


def create_accounts(pipeline, *names):
    for name in names:
        pipeline.db.execute(f"CREATE TABLE {name} (id int PRIMARY KEY, balance int)")
        pipeline.db.execute(f"INSERT INTO {name} SELECT n, 100 FROM generate_series(0, 19) n")
    await_carried(pipeline, *names)


def total(replica, *names):
    return sum(row[1] for name in names for row in replica.rows(name))


def test_transfers_between_tables_on_several_partitions_arrive_whole_once_and_in_order(running):
    create_accounts(running, "cash", "savings")
    replica = Follower(running, "cash", "savings").catch_up()
    assert replica.progress.consistent
    writer = threading.Thread(target=running.db.execute, args=[TRANSFERS.format(300, "cash", "savings")])
    writer.start()
    lsns, place = [], replica.place
    while len(lsns) < 300:
        with consumer_of(running, "cash", "savings", place=place) as consumer:
            for transaction in consumer.transactions():
                changes = list(transaction)
                assert [(each.table.name, each.op) for each in changes] == [
                    ("cash", "update"),
                    ("savings", "update"),
                ]
                replica.apply(changes)
                assert total(replica, "cash", "savings") == 4000
                assert abs(datetime.now(UTC) - transaction.commit_time) < timedelta(hours=1)
                lsns.append(transaction.lsn)
                if len(lsns) % 100 == 0:
                    consumer.stop()
            place = consumer.place
    writer.join()
    assert lsns == sorted(set(lsns))
    assert replica.rows("cash") == sorted(running.db.rows("TABLE cash"), key=repr)


def test_values_are_pythons_own_and_their_text_gives_postgresql_the_same_value_back(running):
    cases = {name: case[:2] for name, case in CASES.items() if name != "bounded"}
    cases |= {"id": ("uuid", "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'"), "noon": ("timetz", "'12:00+05:30'")}
    columns = ", ".join(f"{name} {kind}" for name, (kind, _) in cases.items())
    running.db.execute(f"CREATE TABLE awkward ({columns}, PRIMARY KEY (id))")
    running.db.execute(f"INSERT INTO awkward VALUES ({', '.join(literal for _, literal in cases.values())})")
    await_carried(running, "awkward")

    for text in (True, False):
        with consumer_of(running, "awkward", text=text) as consumer:
            events = [event for batch in consumer.batches(until_caught_up=True) for event in batch]
        change = events[-1]
        for column, value in zip(change.table.columns, change.values, strict=True):
            query = f"SELECT %s::text::{column.type.sql}::text, {column.name}::text FROM awkward"
            [(ours, theirs)] = running.db.rows(query, [None if value is None else column.text(value)])
            assert ours == theirs, column
    expected = {
        "id": UUID("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
        "debt": Decimal("-1234567.50"),
        "day": date(2024, 2, 3),
        "zoned": datetime(2024, 2, 29, 11, 14, 15, 120000, UTC),
        "noon": time.fromisoformat("12:00+05:30"),
        "span": Interval(14, -3, 14_706_780_000),
        "never": PgText("infinity"),
        "ancient": PgText("0200-01-01 BC"),
        "raw": b"\x00\xff\x10\xfb",
        "grid": [["x", "y"], [None, "NULL"]],
    }
    assert repr({name: change.row[name] for name in expected}) == repr(expected)


def test_a_consumer_that_was_away_tells_a_rename_from_a_drop_and_ends_equal(running):
    create_accounts(running, "moving")
    replica = Follower(running, "moving").catch_up()
    for statement in (
        "ALTER TABLE moving RENAME balance TO amount; UPDATE moving SET amount = 1 WHERE id = 1",
        "ALTER TABLE moving ADD balance numeric(8,2); UPDATE moving SET id = 50, balance = 2 WHERE id = 2",
        "ALTER TABLE moving RENAME TO moved; DELETE FROM moved WHERE id = 3",
    ):
        running.db.execute(statement)
    replica.await_equal("moved")
    [table] = replica.tables.values()
    assert [(each.number, each.name, each.type.sql) for each in table.columns] == [
        (1, "id", "int4"),
        (2, "amount", "int4"),
        (3, "balance", "numeric(8,2)"),
    ]
    running.db.execute("DROP TABLE moved")
    with consumer_of(running, "moving", place=replica.place) as consumer:
        assert list(next(consumer.transactions())) == [SchemaChange(table, None)]


def test_keys_that_take_another_form_rebuild_the_table_and_lose_no_row(running):
    create_accounts(running, "rekeyed")
    replica = Follower(running, "rekeyed").catch_up()
    running.db.execute(
        "ALTER TABLE rekeyed ALTER id TYPE text USING CASE WHEN id < 10 THEN 'x' || id ELSE id::text END"
    )
    replica.await_equal("rekeyed")
    assert [each.reason for each in replica.rebuilds] == ["its keys now have another form"]


@pytest.mark.extended
def test_truncates_empty_tables_and_equal_rows_without_a_key_are_followed(running):
    running.db.execute(
        "CREATE TABLE empty (id int PRIMARY KEY);"
        "CREATE TABLE bag (v int); ALTER TABLE bag REPLICA IDENTITY FULL"
    )
    create_accounts(running, "emptied")
    await_carried(running, "bag", "empty")
    replica = Follower(running, "bag", "emptied", "empty").catch_up()
    running.db.execute("INSERT INTO bag VALUES (1); TRUNCATE bag, emptied; INSERT INTO emptied VALUES (3, 3)")
    running.db.execute("INSERT INTO bag VALUES (2), (2), (3); DELETE FROM bag WHERE ctid = '(0,1)'")
    replica.await_equal("emptied")
    assert (replica.rows("bag"), replica.rows("empty")) == ([(2,), (3,)], [])


@pytest.mark.extended
def test_a_table_that_is_subscribed_to_later_arrives_level_with_the_others(running):
    create_accounts(running, "early", "late")
    running.db.execute(TRANSFERS.format(20, "early", "late"))
    running.drain()
    replica = Follower(running, "early").catch_up()
    running.db.execute(TRANSFERS.format(5, "early", "late"))
    running.drain()
    totals = []
    with consumer_of(running, "early", "late", place=replica.place) as consumer:
        for transaction in consumer.transactions(until_caught_up=True):
            replica.apply(transaction)
            totals.append(total(replica, "early", "late"))
    assert totals == [4000] * 6


def test_a_slip_in_a_name_is_refused_with_its_cause(running):
    with (
        consumer_of(running, "frist") as consumer,
        pytest.raises(SetupError, match="'frist' matches no table"),
    ):
        consumer.connect()
    with (
        Consumer("nobody", running.kafka.bootstrap) as consumer,
        pytest.raises(SetupError, match="no pipeline named"),
    ):
        consumer.connect()


@pytest.mark.extended
def test_metadata_that_is_turned_on_later_needs_no_new_copy(db, pipeline):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')"
    )
    pipeline.publish()
    pipeline.start(topic_partitions=2)
    db.execute("DELETE FROM t WHERE id = 1; UPDATE t SET v = 'B' WHERE id = 2")
    pipeline.drain()
    with (
        consumer_of(pipeline) as consumer,
        pytest.raises(SetupError, match="WALFERRY_CONSUMER_METADATA=true"),
    ):
        consumer.connect()
    assert pipeline.daemon.stop() == 0
    db.execute("UPDATE t SET id = 4 WHERE id = 3")
    pipeline.start(consumer_metadata="true")
    pipeline.drain()

    replica = Replica()
    with Consumer.from_environment(pipeline.environment(postgres_url=None, format="nonsense")) as consumer:
        events = [event for batch in consumer.batches(until_caught_up=True) for event in batch]
        assert consumer.progress.consistent
        assert consumer.source.database == db.name
    replica.apply(events)
    assert replica.rows("t") == [(2, "B"), (4, "c")]
    assert events[-1] == Change(events[0].new, "update", (4, "c"), None, (3,), False, events[-1].size)
    assert [record.op for record in pipeline.records("t")].count("r") == 3


def test_records_behind_an_open_kafka_transaction_are_waited_for(running):
    """The last stable offset lies before them, though the checkpoint covers them."""
    create_accounts(running, "held", "free")
    replica = Follower(running, "held", "free").catch_up()
    other = Producer(
        {"bootstrap.servers": running.kafka.bootstrap, "transactional.id": f"{running.name}-other"}
    )
    other.init_transactions()
    other.begin_transaction()
    for partition in range(3):
        other.produce(running.topic("held"), b"aborted", b"key", partition)
    other.flush()
    running.db.execute(TRANSFERS.format(1, "held", "free"))
    running.drain()
    with consumer_of(running, "held", "free", place=replica.place) as consumer:
        batch = next(consumer.batches())
        other.abort_transaction()
        assert [change.table.name for change in batch] == ["held", "free"]


def test_partitions_that_had_to_wait_for_memory_lose_and_repeat_nothing(running, monkeypatch):
    monkeypatch.setattr(merge, "BUFFER_BYTES", 200_000)
    running.db.execute("CREATE TABLE ahead (id int PRIMARY KEY); CREATE TABLE behind (id int)")
    await_carried(running, "ahead", "behind")
    rows = "SELECT generate_series(1, 1500)"
    running.db.execute(f"INSERT INTO ahead {rows}; INSERT INTO behind {rows}")
    running.drain()
    with consumer_of(running, "ahead", "behind") as consumer:
        events = [event for batch in consumer.batches(until_caught_up=True) for event in batch]
    assert [each.values[0] for each in events if isinstance(each, Change)] == [*range(1, 1501)] * 2


@pytest.mark.extended
def test_a_paused_table_holds_its_transactions_back_and_they_come_whole_when_it_is_resumed(running):
    create_accounts(running, "going", "waiting")
    replica = Follower(running, "going", "waiting").catch_up()
    succeed(running, "pause", "waiting", "--wait")
    running.db.execute(TRANSFERS.format(10, "going", "waiting"))
    wait_until(lambda: len(running.records("going")) >= 30, "the other table's changes")
    assert total(replica.catch_up(), "going") == 2000
    assert replica.progress.paused == ("public.waiting",)
    succeed(running, "resume", "waiting", "--wait")
    totals = []
    with consumer_of(running, "going", "waiting", place=replica.place) as consumer:
        for transaction in consumer.transactions(until_caught_up=True):
            replica.apply(transaction)
            totals.append(total(replica, "going", "waiting"))
    assert totals == [4000] * 10


@pytest.mark.extended
def test_a_topic_that_gets_more_partitions_is_rebuilt_and_ends_equal(running):
    create_accounts(running, "spread")
    replica = Follower(running, "spread").catch_up()
    succeed(running, "pause", "spread", "--discard", "--wait")
    running.db.execute("DELETE FROM spread WHERE id % 2 = 0")
    topic = running.topic("spread")
    running.kafka.admin.create_partitions([NewPartitions(topic, 5)])[topic].result()
    succeed(running, "resume", "spread", "--wait")
    replica.await_equal("spread")
    assert "more partitions" in replica.rebuilds[0].reason


@pytest.mark.extended
def test_a_row_that_is_deleted_during_a_discard_goes_although_its_table_is_renamed(running):
    create_accounts(running, "holed")
    replica = Follower(running, "holed").catch_up()
    succeed(running, "pause", "holed", "--discard", "--wait")
    running.db.execute("DELETE FROM holed WHERE id = 4; ALTER TABLE holed RENAME TO mended")
    wait_until(lambda: "public.mended" in running.daemon.output, "the daemon to notice the new name")
    succeed(running, "resume", "mended", "--wait")
    replica.await_equal("mended")
    assert [each.reason for each in replica.rebuilds] == [f"it has moved to topic {running.topic('mended')}"]
