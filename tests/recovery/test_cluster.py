"""Leader changes in a cluster of three brokers."""

import pytest

from tests.recovery.phases import PHASES
from tests.recovery.rig import CLUSTER_PROPERTIES, Rig
from tests.support.kafka import Kafka
from tests.support.waiting import wait_until

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def cluster():
    with Kafka(3, CLUSTER_PROPERTIES) as three:
        yield three


def test_a_frozen_leader_of_some_partitions_loses_repeats_and_reorders_nothing(cluster, own_rig):
    rig = own_rig(cluster)
    rig.ledger.add_table("left_side", 100)
    rig.ledger.add_table("right_side", 100)
    rig.pipeline.start()
    topic = rig.pipeline.topic("left_side")
    assert {cluster.leader(topic, partition).id for partition in range(3)} == {0, 1, 2}

    with rig.ledger.writing(pause=0.03):
        rig.wait_for_commit()
        frozen = cluster.leader(topic)
        frozen.freeze()
        try:
            rig.ledger.wait_for_writes()
            rig.pipeline.drain()
        finally:
            frozen.thaw()
        wait_until(cluster.is_in_sync, "the broker to catch up", 120)
    rig.ledger.assert_delivered()


@pytest.mark.parametrize("phase", PHASES)
def test_a_crash_of_the_transaction_coordinator_loses_repeats_and_reorders_nothing(cluster, own_rig, phase):
    rig = own_rig(cluster)
    phase(rig, Rig.crash_broker)
    rig.ledger.assert_delivered()
