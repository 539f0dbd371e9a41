import pytest
from confluent_kafka import Producer

from tests.support.copies import produce
from tests.support.hanging import hang_transaction
from tests.support.pipelines import assert_blocked, assert_recovers, away, publish_t


@pytest.mark.extended
def test_a_transaction_that_no_fence_ends_is_named_until_it_is_aborted(pipeline):
    daemon = publish_t(pipeline).start(stall_seconds=6)
    stranger = Producer({**pipeline.kafka.config, "transactional.id": f"{pipeline.name}.stranger"})
    stranger.init_transactions(60)
    stranger.begin_transaction()

    with away(pipeline):
        stranger.produce(f"{pipeline.name}.walferry-state", b"{}", b"position")
        assert stranger.flush(60) == 0
        pipeline.db.execute("INSERT INTO t VALUES (21, 'later')")

    [offset] = (
        record.offset
        for record in pipeline.kafka.read(f"{pipeline.name}.walferry-state", "read_uncommitted")
        if (record.raw_key, record.raw_value) == (b"position", b"{}")
    )
    remedy = f"abort --topic {pipeline.name}.walferry-state --partition 0 --start-offset {offset}`"
    daemon.wait_until(lambda: remedy in (daemon.status().get("detail") or ""), "the remedy to be named")
    assert_blocked(pipeline, "hanging_transaction")
    assert len(pipeline.records("t")) == 20
    produce(pipeline, pipeline.topic("t"), ({"id": 1}, None))  # stands for a record that the abort undid
    stranger.abort_transaction(60)
    daemon.wait_log("republished the rows that differed")
    assert_recovers(pipeline, "t")


@pytest.mark.extended
def test_an_open_transaction_in_a_tables_topic_is_named_and_the_table_is_compared_afterwards(pipeline):
    daemon = publish_t(pipeline).start(stall_seconds=4)
    pipeline.drain()
    stranger = Producer({**pipeline.kafka.config, "transactional.id": f"{pipeline.name}.stranger"})
    stranger.init_transactions(60)
    stranger.begin_transaction()

    with away(pipeline):
        stranger.produce(pipeline.topic("t"), None, b'{"id":1}')
        assert stranger.flush(60) == 0

    assert_blocked(pipeline, "hanging_transaction", f"abort --topic {pipeline.topic('t')} --partition 0")
    stranger.commit_transaction(60)
    daemon.wait_log("republished the rows that differed")
    assert_recovers(pipeline, "t")


@pytest.mark.extended
def test_the_daemon_aborts_its_own_hanging_transaction_in_the_state_topic(db, own_kafka, own_pipeline):
    kafka = own_kafka(properties={"transaction.partition.verification.enable": "false"})
    pipeline = publish_t(own_pipeline(db, kafka))
    assert pipeline.start().stop() == 0
    name = pipeline.name
    hang_transaction(kafka.brokers[0], f"{name}.walferry", f"{name}.walferry-state", b"position", b"junk")
    db.execute("INSERT INTO t VALUES (21, 'later')")

    daemon = pipeline.launch(stall_seconds=4)

    daemon.wait_log("Kafka left a transaction open", 20)
    assert_recovers(pipeline, "t")
    assert not daemon.logs("blocked")
