"""Leader changes in a cluster of three brokers."""

import pytest

from tests.recovery.rig import KAFKA_PROPERTIES
from tests.support.waiting import wait_until


@pytest.mark.extended
def test_losing_one_leader_and_then_another_loses_repeats_and_reorders_nothing(own_kafka, own_rig):
    kafka = own_kafka(3, KAFKA_PROPERTIES)
    rig = own_rig(kafka)
    rig.ledger.add_table("left_side", 100)
    rig.ledger.add_table("right_side", 100)
    rig.pipeline.start()
    topic = rig.pipeline.topic("left_side")
    assert {kafka.leader(topic, partition).id for partition in range(3)} == {0, 1, 2}

    with rig.ledger.writing(pause=0.03):
        rig.wait_for_commit()
        coordinator = kafka.leader("__transaction_state")
        coordinator.kill()
        rig.ledger.wait_for_writes()
        rig.pipeline.drain()  # with one broker down
        kafka.start()
        wait_until(kafka.is_in_sync, "the broker to catch up", 120)

        frozen = kafka.leader(topic)
        frozen.freeze()
        rig.ledger.wait_for_writes()
        rig.pipeline.drain()  # with one broker silent
        frozen.thaw()
        wait_until(kafka.is_in_sync, "the broker to catch up", 120)
    rig.ledger.assert_delivered()
