"""Another producer has written records outside their keys' partitions."""

import pytest
from confluent_kafka import OFFSET_END, Producer, TopicPartition

from tests.support.copies import create, events
from tests.support.mirror import assert_same_rows, fold, table_rows
from tests.support.mirroring import MirrorProcess, mirror_once
from tests.support.pauses import configure_topic, status
from tests.support.pipelines import succeed
from tests.support.waiting import wait_until
from walferry.kafka.topics import partition_of

EQUAL, DIFFERS = "a topic equals its table", "a topic differs from its table"
OFTEN = {"verify_every_seconds": 0.5, "verify_bytes_per_day": "100Ti"}
SELECT = "SELECT id, v FROM t ORDER BY id"


@pytest.fixture
def checked(pipeline, db):
    create(db, "t", 20)
    pipeline.publish()
    pipeline.configure(topic_partitions=2, consumer_metadata="true")
    pipeline.start(**OFTEN)
    pipeline.drain()
    return pipeline


def misplace(pipeline, *records, headers=None):
    producer = Producer(pipeline.kafka.config)
    for key, value in records:
        producer.produce(pipeline.topic("t"), value, key, 1 - partition_of(key, 2), headers=headers)
    assert producer.flush(60) == 0


def forged(pipeline):
    return pipeline.records("t")[0].raw_value.replace(b'"v":"', b'"v":"forged ')


def await_event(pipeline, event):
    before = len(events(pipeline, event, "t"))
    pipeline.daemon.wait_until(lambda: len(events(pipeline, event, "t")) > before, event, 20)


def in_each_order(records):
    """As new consumers may read them, with either partition first."""
    return [sorted(records, key=lambda each: each.partition == last) for last in (0, 1)]


def assert_plain_consumers_end_right(pipeline):
    """Each has read the topic as it is now, and goes on reading."""
    pasts = in_each_order(read := pipeline.records("t"))
    seen = {(each.partition, each.offset) for each in read}

    def later():
        return [each for each in pipeline.records("t") if (each.partition, each.offset) not in seen]

    wait_until(lambda: {each.key["id"] for each in later()} == {3, 4}, "the rows to be published again", 20)
    for past in pasts:
        assert_same_rows(fold(past + later()), table_rows(pipeline.db, "t"))


def test_a_row_that_the_table_lacks_is_deleted_for_every_order_of_reading_and_no_history_goes(checked, db):
    history = checked.records("t")
    misplace(checked, (b'{"id":901}', forged(checked)))
    [found] = checked.daemon.wait_until(lambda: events(checked, DIFFERS, "t"), "a difference", 20)
    await_event(checked, EQUAL)

    records = checked.records("t")
    assert found["counts"] == {"extra": 1, "misplaced": 1}
    assert {each.key["id"] for each in records if each not in history} == {901}
    assert all(each in records for each in history)
    for order in in_each_order(records):
        assert_same_rows(fold(order), table_rows(db, "t"))
    assert status(checked)[1]["t"]["state"] == "streaming"


@pytest.mark.extended
def test_rows_that_the_table_has_end_right_for_all_readers_and_the_mark_lasts_as_long_as_its_cause(
    checked, db, postgres, cleanup
):
    running, new = postgres.create_database(), postgres.create_database()
    cleanup.callback(running.drop)
    cleanup.callback(new.drop)
    history, value = checked.records("t"), forged(checked)
    with MirrorProcess(checked, running.url) as mirror:
        mirror.wait_state("mirroring")
        checked.daemon.freeze()
        misplace(checked, (b'{"id":3}', value), headers=list(history[-1].headers.items()))
        misplace(checked, (b'{"id":4}', None))
        checked.daemon.thaw()
        wait_until(lambda: len(checked.records("t")) >= 20 + 2 + 2 + 2, "two deletes and two rows", 20)
        assert_plain_consumers_end_right(checked)
        records = checked.records("t")
        assert {each.key["id"] for each in records if each not in history} == {3, 4}
        assert all(each in records for each in history)
        assert [each["counts"] for each in events(checked, DIFFERS, "t")] == [{"misplaced": 2}]

        assert checked.daemon.stop() == 0
        db.execute("UPDATE t SET v = 'last' WHERE id = 20")
        checked.start()
        wait_until(lambda: running.rows(SELECT) == db.rows(SELECT), "the running mirror", 20)
    succeed(checked, "snapshot", "--wait", "public.t")
    table = status(checked)[1]["t"]
    assert (table["state"], "walferry verify --repair public.t" in table["fix"]) == ("stale", True)
    assert mirror_once(checked, new.url).returncode == 0
    assert new.rows(SELECT) == db.rows(SELECT)
    succeed(checked, "mirror", "--to", new.url, "--verify")

    succeed(checked, "verify", "--repair", "public.t")
    assert status(checked)[1]["t"]["state"] == "streaming"
    for order in in_each_order(checked.records("t")):
        assert_same_rows(fold(order), table_rows(db, "t"))


@pytest.mark.extended
@pytest.mark.parametrize("rows", [1, 1001])
def test_rows_are_published_once_more_after_their_misplaced_records_have_gone(pipeline, db, rows):
    """Their partition has nothing else, so deleting it does at once what compaction does after weeks."""
    keys = [key for n in range(3000) if partition_of(key := b'{"id":%d}' % n, 2) == 0][:rows]
    db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    db.execute("INSERT INTO t SELECT (unnest(%s::jsonb[]) -> 'id')::int", [[key.decode() for key in keys]])
    pipeline.publish()
    pipeline.configure(topic_partitions=2)
    pipeline.start(**OFTEN)
    pipeline.drain()
    misplace(pipeline, *((key, None) for key in keys))
    pipeline.daemon.wait_until(lambda: events(pipeline, DIFFERS, "t"), "a difference", 20)
    assert pipeline.daemon.stop() == 0
    pipeline.start(verify_every_seconds=0)
    pipeline.drain()
    assert pipeline.daemon.stop() == 0

    new_consumer = in_each_order(pipeline.records("t"))[1]
    assert fold(new_consumer) == []
    configure_topic(pipeline, "t", "cleanup.policy", "compact,delete")
    whole = [TopicPartition(pipeline.topic("t"), 1, OFFSET_END)]
    wait_until(
        lambda: not any(each.exception() for each in pipeline.kafka.admin.delete_records(whole).values()),
        "the broker to delete them",
    )
    configure_topic(pipeline, "t", "cleanup.policy", "compact")
    pipeline.start(**OFTEN)
    await_event(pipeline, EQUAL)

    later = pipeline.records("t")[len(new_consumer) - rows :]
    assert len(later) == rows
    assert_same_rows(fold(new_consumer + later), table_rows(db, "t"))
    assert status(pipeline)[1]["t"]["state"] == "streaming"
