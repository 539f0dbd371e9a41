import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.process import Process
from tests.support.waiting import wait_until

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def start(tmp_path, cleanup):
    def start_example(name, url):
        process = Process([sys.executable, EXAMPLES / name, url], tmp_path / "output")
        cleanup.callback(process.kill)
        expect(process, "streaming")
        return process

    return start_example


def expect(process, text):
    process.wait_until(lambda: text in process.output, f"the example to print {text}")


def interrupt(process, db):
    process.signal(signal.SIGINT)
    assert process.wait_exit() == 0, process.output
    left = "SELECT count(*) FROM pg_replication_slots WHERE slot_name LIKE '%example'"
    wait_until(lambda: db.value(left) == 0, "the example's slot to go")


def test_the_logical_example_prints_changes(db, start):
    db.execute("CREATE TABLE t (v text); CREATE PUBLICATION p FOR TABLE t")
    example = start("logical.py", db.url)
    db.execute("INSERT INTO t VALUES ('hello')")
    expect(example, "new=('hello',)")
    interrupt(example, db)


def test_the_snapshot_example_prints_rows_and_then_changes(db, start):
    db.execute("CREATE TABLE t AS SELECT 'old' AS v; CREATE PUBLICATION p FOR TABLE t")
    example = start("snapshot.py", db.url)
    db.execute("INSERT INTO t VALUES ('new')")
    expect(example, "new=('new',)")
    assert example.output.startswith("public.t {'v': 'old'}\nstreaming")
    interrupt(example, db)


def test_the_physical_example_follows_a_promotion(own_postgres, cleanup, start):
    standby = cleanup.enter_context(own_postgres().standby())
    example = start("physical.py", standby.url)
    standby.promote()
    standby.admin.execute("CREATE TABLE t ()")
    example.wait_until(lambda: "bytes of WAL" in example.output.partition("timeline 2")[2], "the new WAL")
    interrupt(example, standby.admin)


def test_the_base_backup_example_leaves_a_backup_that_verifies(own_postgres, tmp_path):
    server = own_postgres()
    subprocess.run([sys.executable, EXAMPLES / "base_backup.py", server.url, tmp_path / "backup"], check=True)
    verdict = subprocess.check_output([server.bin / "pg_verifybackup", tmp_path / "backup"], text=True)
    assert "successfully verified" in verdict
