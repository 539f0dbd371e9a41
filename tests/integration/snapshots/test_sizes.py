"""Many tables, and many rows."""

import subprocess
import time

import psutil
import pytest

from tests.integration.snapshots.scenes import create

pytestmark = pytest.mark.extended


def test_a_copy_of_many_tables_locks_one_at_a_time(pipeline, db):
    with db.connect() as connection:
        for number in range(500):
            connection.execute(
                f"CREATE TABLE t{number} (id int PRIMARY KEY); INSERT INTO t{number} VALUES (1)"
            )
    pipeline.publish()
    daemon = pipeline.launch(topic_routes="public.*=" + pipeline.topic("all"), route_key_field="source")
    locked = """
        SELECT count(*) FROM pg_locks JOIN pg_class ON oid = relation JOIN pg_stat_activity USING (pid)
        WHERE datname = current_database() AND relname ~ '^t[0-9]+$'
    """
    counts = []
    with db.connect() as connection:

        def look():
            counts.append(connection.execute(locked).fetchone()[0])
            return daemon.state == "streaming"

        daemon.wait_until(look, "the copy", timeout=120)
    pipeline.drain()
    assert max(counts) <= 1
    assert len({record.raw_key for record in pipeline.records("all")}) == 500


def test_verify_sorts_on_disk(pipeline, db):
    create(db, "t", 300_000)
    pipeline.publish()
    pipeline.launch().wait_state("streaming", timeout=200)
    pipeline.drain()
    peak = 0
    with psutil.Popen(
        [*pipeline.program, "verify"], env=pipeline.environment(), stdout=subprocess.PIPE
    ) as verify:
        while verify.status() != psutil.STATUS_ZOMBIE:
            peak = max(peak, verify.memory_info().rss)
            time.sleep(0.05)
        assert b"300000" in verify.stdout.read()
        assert verify.wait() == 0
    assert peak < 200e6
