"""Many tables, and many rows."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.copies import create

pytestmark = pytest.mark.extended


def test_a_copy_of_many_tables_locks_one_for_each_worker(pipeline, db):
    with db.connect() as connection:
        for number in range(500):
            connection.execute(
                f"CREATE TABLE t{number} (id int PRIMARY KEY); INSERT INTO t{number} VALUES (1)"
            )
    pipeline.publish()
    daemon = pipeline.launch(
        topic_routes="public.*=" + pipeline.topic("all"), route_key_field="source", snapshot_workers=3
    )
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
    assert max(counts) <= 3
    assert len({record.raw_key for record in pipeline.records("all")}) == 500


def test_verify_keeps_its_keys_on_disk(pipeline, db, tmp_path):
    """Its keys alone are larger than all the memory that it takes."""
    rows, key_bytes = 60_000, 2016
    db.execute(f"""
        CREATE TABLE t (id text PRIMARY KEY);
        INSERT INTO t SELECT string_agg(md5(n || ' ' || part), '')
        FROM generate_series(1, {rows}) n, generate_series(1, {key_bytes // 32}) part GROUP BY n
    """)
    pipeline.publish()
    pipeline.launch().wait_state("streaming", timeout=200)
    pipeline.drain()
    memory = disk = 0
    environment = pipeline.environment() | {"TMPDIR": str(tmp_path)}
    with psutil.Popen([*pipeline.program, "verify"], env=environment, stdout=subprocess.PIPE) as verify:
        while verify.status() != psutil.STATUS_ZOMBIE:
            memory, disk = (
                max(memory, verify.memory_info().rss),
                max(disk, scratch_bytes(verify.pid, tmp_path)),
            )
            time.sleep(0.05)
        assert b"%d" % rows in verify.stdout.read()
        assert verify.wait() == 0
    assert memory < 200e6 < 2 * rows * key_bytes <= disk


def scratch_bytes(pid, folder):
    """The files are deleted as soon as they are opened, so only their descriptors show them."""
    with suppress(OSError):  # one was closed meanwhile, or the process has ended
        descriptors = Path(f"/proc/{pid}/fd").iterdir()
        return sum(each.stat().st_size for each in descriptors if each.readlink().is_relative_to(folder))
    return 0


def test_a_page_with_far_more_bytes_behind_it_than_a_chunk_is_copied_in_little_memory(pipeline, db):
    """The small rows come first, so that the chunks have grown long when the large ones begin."""
    create(db, "t", 20_000)
    db.execute(
        "INSERT INTO t SELECT id, 0, repeat(md5(id::text), 30000) FROM generate_series(20001, 20300) id"
    )
    pipeline.publish()
    daemon = pipeline.launch()
    daemon.wait_state("streaming", timeout=200)
    assert daemon.peak_memory_mb() < 150
    assert sorted(record.key["id"] for record in pipeline.kafka.scan(pipeline.topic("t"))) == [
        *range(1, 20_301)
    ]
