"""What an idle daemon holds on the source."""

import pytest

from tests.support.pauses import TOASTED
from tests.support.pipelines import publish_t
from tests.support.waiting import wait_until


@pytest.mark.extended
def test_once_its_copies_and_look_ups_are_over_a_daemon_holds_three_connections(pipeline, db):
    publish_t(pipeline).start()
    db.execute(f"ALTER TABLE t ADD n int; UPDATE t SET v = {TOASTED}")
    db.execute("UPDATE t SET n = 1")
    pipeline.assert_mirrors("t")
    ours = "SELECT count(*) FROM pg_stat_activity WHERE application_name = %s"
    wait_until(lambda: db.value(ours, [f"walferry:{pipeline.name}"]) == 3, "three connections", 20)
    db.execute("UPDATE t SET n = 2")
    pipeline.assert_mirrors("t")
    assert pipeline.daemon.metric("walferry_restarts_total") == 0
