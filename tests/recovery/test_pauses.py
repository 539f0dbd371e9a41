"""A paused table gets each change once and in order, whatever befalls its pause or its catch-up."""

import pytest

from tests.recovery.rig import Rig
from tests.support.copies import request
from tests.support.pauses import await_paused

MISSED_ROWS = 6000


@pytest.mark.parametrize(
    "fault",
    [
        Rig.kill_daemon,
        pytest.param(Rig.crash_postgres, marks=pytest.mark.extended),
        pytest.param(Rig.freeze_leader, marks=pytest.mark.extended),
    ],
)
def test_a_fault_during_the_pause_and_another_inside_the_catch_up_lose_and_repeat_nothing(rig, fault):
    rig.ledger.add_table("items", 100)
    rig.ledger.add_table("others", 100)
    rig.pipeline.configure(kafka_transaction_timeout_ms=4000)
    rig.pipeline.start()
    with rig.ledger.writing():
        request(rig.pipeline, "items", "pause")
        await_paused(rig.pipeline)
        rig.ledger.insert("items", MISSED_ROWS)
        rig.wait_for_commit(table="public.others")
        fault(rig)
        rig.wait_for_commit(table="public.others")
        passed = rig.wal_position()
        rig.daemon.wait_until(lambda: rig.has_been_sent(passed), "the main stream to pass those rows")

        rig.proxy.bytes_per_second = 100_000  # so that the missed transaction is committed in parts
        request(rig.pipeline, "items", "resume")
        rig.daemon.wait_until(lambda: rig.committed(table="public.items", op="c") > 200, "a first part")
        assert rig.committed(table="public.items", op="c") < MISSED_ROWS
        fault(rig)
        rig.proxy.bytes_per_second = None
        await_paused(rig.pipeline, 0)
        rig.wait_for_commit(table="public.items")
    rig.ledger.assert_delivered()


@pytest.mark.extended
def test_memory_does_not_grow_with_what_a_paused_table_misses(rig):
    rig.ledger.add_table("items")
    rig.ledger.add_table("others")
    rig.db.execute("DROP TRIGGER inserts ON items")
    daemon = rig.pipeline.start(postgres_url=rig.db.url, stall_seconds=None)
    request(rig.pipeline, "items", "pause")
    await_paused(rig.pipeline)

    def miss(first, last):
        rig.db.execute(
            f"INSERT INTO items SELECT id, 0, repeat('x', 1000) FROM generate_series({first}, {last}) id"
        )
        earlier = rig.committed(table="public.others")
        rig.ledger.insert("others")
        daemon.wait_until(lambda: rig.committed(table="public.others") > earlier, "the other table", 200)
        return daemon.peak_memory_mb()

    settled = miss(1, 50_000)
    assert miss(50_001, 300_000) < settled + 25
