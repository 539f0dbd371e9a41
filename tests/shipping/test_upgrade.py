"""The steps in docs/operations.md for a major upgrade, with the real pg_upgrade."""

import pytest

from tests.support.postgres import NEWEST_MAJOR, Postgres
from tests.support.waiting import wait_until

pytestmark = pytest.mark.extended


def test_a_drained_pipeline_crosses_a_major_upgrade_without_a_new_copy(
    own_postgres, kafka, own_pipeline, cleanup
):
    old = own_postgres(NEWEST_MAJOR - 1)
    db = old.create_database()
    db.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    new = Postgres(NEWEST_MAJOR)
    cleanup.callback(new.close)
    pipeline = own_pipeline(db, kafka, tables="public.t")
    daemon = pipeline.start()
    db.execute("INSERT INTO t VALUES (2)")

    assert pipeline.command("status", "--wait-drained").returncode == 0
    assert daemon.stop() == 0
    wait_until(lambda: not db.value("SELECT active FROM pg_replication_slots"), "the slot to be released")
    db.execute("SELECT pg_drop_replication_slot(%s)", [pipeline.slot])
    old.stop()
    new.run("pg_checksums", "--disable", "--no-sync", new.data_dir)  # to match the older default
    clusters = ["-b", old.bin, "-B", new.bin, "-d", old.data_dir, "-D", new.data_dir]
    ports = ["-p", str(old.port), "-P", str(new.port)]
    new.run("pg_upgrade", *clusters, *ports, "--username=postgres", "--no-sync")
    pipeline.db = new.start().database(db.name)
    pipeline.configure(postgres_url=pipeline.db.url)

    assert pipeline.command("doctor").returncode == 3
    assert pipeline.command("reset", "--yes", "--no-snapshot").returncode == 0
    pipeline.start()
    pipeline.db.execute("INSERT INTO t VALUES (3)")
    pipeline.drain()
    assert [(record.op, record.key["id"]) for record in pipeline.records("t")] == [
        ("r", 1),
        ("c", 2),
        ("c", 3),
    ]
    assert pipeline.command("verify").returncode == 0
