"""What is read from a table, rather than from the stream, is neither stale nor undone by a crash."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.waiting import wait_until

KEY_WITH_A_LONG_BODY = 100
NEW_BODY = f"UPDATE items SET version = DEFAULT, body = repeat('new', 2000) WHERE id = {KEY_WITH_A_LONG_BODY}"
SAME_BODY = f"UPDATE items SET version = DEFAULT WHERE id = {KEY_WITH_A_LONG_BODY}"


def reconfigure(rig, **settings):
    rig.postgres.settings |= settings
    rig.postgres.restart()


def let_the_daemon_wait_or_go_ahead(rig):
    later = rig.daemon.metric("walferry_lag_seconds") + 1
    rig.daemon.wait_until(
        lambda: rig.daemon.metric("walferry_lag_seconds") > later or rig.committed(op="u"),
        "the daemon to hold the update back for a second, or to publish it",
    )


def test_an_unchanged_long_value_is_read_again_only_once_its_transaction_is_visible(rig):
    rig.ledger.add_table("items", KEY_WITH_A_LONG_BODY)
    reconfigure(rig, synchronous_standby_names="absent", synchronous_commit="local")
    rig.pipeline.start(stall_seconds=60)
    waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"

    with ThreadPoolExecutor(1) as pool:
        commit = pool.submit(rig.db.execute, f"SET synchronous_commit = on; {NEW_BODY}; {SAME_BODY}")
        writer = wait_until(lambda: rig.db.value(waiting), "the commit to wait for the absent standby")
        try:
            position = rig.wal_position()
            wait_until(lambda: rig.has_been_sent(position), "the invisible transaction to be streamed")
            let_the_daemon_wait_or_go_ahead(rig)
        finally:
            rig.db.execute("SELECT pg_cancel_backend(%s)", [writer])  # it stays committed
        commit.result()
    rig.ledger.assert_delivered()


@pytest.mark.versions
def test_a_crash_cannot_undo_a_value_that_was_read_again_and_published(rig):
    rig.ledger.add_table("items", KEY_WITH_A_LONG_BODY)
    reconfigure(rig, wal_writer_delay="10s", autovacuum="off")
    rig.pipeline.start().stop()
    rig.db.execute(SAME_BODY)
    rig.db.execute(f"SET synchronous_commit = off; {NEW_BODY}")  # visible at once, and on disk much later
    rig.pipeline.start()
    let_the_daemon_wait_or_go_ahead(rig)
    del rig.postgres.settings["wal_writer_delay"]
    rig.crash_postgres()
    rig.ledger.assert_delivered()
