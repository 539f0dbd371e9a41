"""Each fault in each phase, under load, with one check."""

import pytest

from tests.recovery.rig import Rig
from tests.support.waiting import wait_until

COPIED_ROWS = 12_000
LONG_TRANSACTION_ROWS = 40_000


def copying(rig, fault):
    rig.ledger.add_table("items", COPIED_ROWS)
    rig.pipeline.configure(snapshot_rows_per_second=COPIED_ROWS // 3)
    rig.pipeline.launch().wait_state("snapshotting")
    rig.pipeline.configure(snapshot_rows_per_second=None)
    with rig.ledger.writing():
        rig.wait_for_commit(op="r")
        assert rig.committed(op="r") < COPIED_ROWS
        fault(rig)
        rig.ledger.wait_for_writes()


def streaming(rig, fault):
    rig.ledger.add_table("items", 100)
    rig.pipeline.start()
    with rig.ledger.writing():
        rig.wait_for_commit(op="u")
        fault(rig)
        rig.ledger.wait_for_writes()


def inside_a_long_transaction(rig, fault):
    """The slow link makes the transaction outlast Kafka's timeout, so that it is committed in parts."""
    rig.ledger.add_table("items", 100)
    rig.pipeline.configure(kafka_transaction_timeout_ms=4000)
    rig.pipeline.start()
    rig.proxy.bytes_per_second = 300_000
    rig.ledger.insert("items", LONG_TRANSACTION_ROWS)
    with rig.ledger.writing():
        wait_until(lambda: rig.committed(op="c"), "the first part")
        assert rig.committed(op="c") < LONG_TRANSACTION_ROWS
        fault(rig)
        rig.proxy.bytes_per_second = None
        rig.ledger.wait_for_writes()


def extended(fault):
    return pytest.param(fault, marks=pytest.mark.extended)


each_phase = pytest.mark.parametrize("phase", [copying, streaming, inside_a_long_transaction])


@each_phase
@pytest.mark.parametrize(
    "fault",
    [
        Rig.kill_daemon,
        Rig.stop_daemon,
        Rig.crash_postgres,
        Rig.cut_connections,
        Rig.kill_daemon_while_kafka_is_frozen,
        extended(Rig.freeze_leader),
        extended(Rig.stall_connections),
        extended(Rig.crash_broker),
    ],
)
def test_every_change_arrives_once_and_in_order(rig, fault, phase):
    phase(rig, fault)
    rig.ledger.assert_delivered()


@each_phase
def test_at_least_once_loses_nothing_to_a_kill(rig, phase):
    rig.pipeline.configure(delivery="at-least-once")
    phase(rig, Rig.kill_daemon_while_kafka_is_frozen)
    rig.ledger.assert_delivered(repeats_allowed=True)


@pytest.mark.versions
def test_a_database_crash_inside_a_long_transaction_then_a_kill_repeats_nothing(rig):
    def both(rig):
        rig.crash_postgres()
        rig.wait_for_commit()
        rig.kill_daemon()

    inside_a_long_transaction(rig, both)
    rig.ledger.assert_delivered()
