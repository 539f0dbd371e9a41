"""Each phase brings a loaded pipeline to its moment, and deals the fault there."""

from tests.support.waiting import wait_until

COPIED_ROWS = 8000
LONG_TRANSACTION_ROWS = 12_000


def copying(rig, fault):
    rig.ledger.add_table("items", COPIED_ROWS)
    rig.pipeline.configure(snapshot_rows_per_second=COPIED_ROWS // 4)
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
    rig.proxy.bytes_per_second = 100_000
    rig.ledger.insert("items", LONG_TRANSACTION_ROWS)
    with rig.ledger.writing():
        wait_until(lambda: rig.committed(op="c"), "the first part")
        assert rig.committed(op="c") < LONG_TRANSACTION_ROWS
        fault(rig)
        rig.proxy.bytes_per_second = None
        rig.ledger.wait_for_writes()


PHASES = [copying, streaming, inside_a_long_transaction]
