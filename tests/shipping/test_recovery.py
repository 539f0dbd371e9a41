"""The commands of docs/recovery.md, run as they are printed, after each loss that the page describes."""

import os
import re
import shlex
import subprocess
import textwrap

import pytest

from tests.support.mirroring import mirror_once
from tests.support.postgres import NEWEST_MAJOR, Postgres
from tests.support.tools import ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.extended

_, *_SECTIONS = (ROOT / "docs" / "recovery.md").read_text().split("\n## ")
COMMANDS = {
    section.partition("\n")[0]: re.findall(r"^ *```sh\n(.*?)^ *```$", section, re.DOTALL | re.MULTILINE)
    for section in _SECTIONS
}
TABLES = ("t", "keyless")


def type_in(pipeline, commands):
    script = f'walferry() {{ {shlex.join(pipeline.program)} "$@"; }}\n{textwrap.dedent(commands)}'
    path = os.pathsep.join([str(pipeline.db.server.bin), os.environ["PATH"]])
    environment = pipeline.environment() | {"PATH": path}
    done = subprocess.run(
        ["bash", "-e", "-c", script], env=environment, capture_output=True, text=True, timeout=90, check=False
    )
    assert done.returncode == 0, f"{commands}\n{done.stdout}{done.stderr}"
    return done.stdout


class Scene:
    """A pipeline with a keyed and a keyless table, and a mirror that has caught up with it."""

    def __init__(self, pipeline, target):
        self.pipeline, self.target = pipeline, target
        pipeline.db.execute("""
            CREATE TABLE t (id int PRIMARY KEY, v text);
            INSERT INTO t SELECT n, 'first' FROM generate_series(1, 50) n;
            CREATE TABLE keyless (id int, v text);
            ALTER TABLE keyless REPLICA IDENTITY FULL;
            INSERT INTO keyless VALUES (1, 'first'), (2, 'first')
        """)
        pipeline.publish()
        pipeline.configure(consumer_metadata=True)
        pipeline.start()
        self.assert_mirrored()

    def write(self):
        for table in TABLES:
            self.pipeline.db.execute(f"UPDATE {table} SET v = 'later' WHERE id = 1")
            self.pipeline.db.execute(f"DELETE FROM {table} WHERE id = 2")
            self.pipeline.db.execute(f"INSERT INTO {table} VALUES (51, 'later')")

    def move_to(self, db):
        self.pipeline.db = db
        self.pipeline.configure(postgres_url=db.url)

    def assert_mirrored(self):
        self.pipeline.drain()
        done = mirror_once(self.pipeline, self.target.url)
        assert (done.returncode, "may differ" in done.stdout) == (0, False), done.stdout + done.stderr
        for table in TABLES:
            query = f"SELECT id, v FROM {table} ORDER BY id"
            assert self.target.rows(query) == self.pipeline.db.rows(query)

    def assert_recovered(self):
        (check,) = COMMANDS["Check the result"]
        type_in(self.pipeline, check)
        self.pipeline.assert_mirrors("t")
        self.assert_mirrored()

    def changes_after(self, count):
        return sorted((each.key["id"], each.op) for each in self.pipeline.records("t")[count:] if each.value)


@pytest.fixture
def scene_on(db, kafka, own_pipeline):
    return lambda server, **settings: Scene(own_pipeline(server.create_database(), kafka, **settings), db)


def test_a_new_kafka_cluster_is_filled_and_the_mirror_follows(scene_on, own_postgres, own_kafka):
    scene = scene_on(own_postgres())
    pipeline = scene.pipeline
    pipeline.daemon.kill()
    pipeline.delete_topics()
    scene.write()
    pipeline.kafka, shared = own_kafka(), pipeline.kafka
    pipeline.configure(kafka_bootstrap_servers=pipeline.kafka.bootstrap)
    try:
        assert pipeline.launch().wait_state("blocked")["reason"] == "no_checkpoint"
        (adopt,) = COMMANDS["The Kafka cluster is lost"]
        type_in(pipeline, adopt)
        scene.assert_recovered()
    finally:
        pipeline.kafka = shared


def test_a_state_topic_that_is_deleted_under_a_running_daemon_loses_no_change(scene_on, own_postgres):
    scene = scene_on(own_postgres())
    pipeline = scene.pipeline
    pipeline.kafka.delete_topics([f"{pipeline.name}.walferry-state"])
    scene.write()
    assert pipeline.daemon.wait_state("blocked")["reason"] == "no_checkpoint"
    (adopt,) = COMMANDS["The state topic is lost"]
    type_in(pipeline, adopt)
    scene.assert_recovered()
    assert {(1, "u"), (2, "d"), (51, "c")} <= set(scene.changes_after(50))


@pytest.mark.parametrize("backup", ["physical", "dump"])
def test_a_restored_database_takes_back_just_the_rows_that_it_lost(scene_on, own_postgres, cleanup, backup):
    server = own_postgres()
    scene = scene_on(server)
    pipeline = scene.pipeline
    if backup == "physical":
        copy = server.standby()
        (copy.data_dir / "standby.signal").unlink()
        restored = cleanup.enter_context(copy).database(pipeline.db.name)
    else:
        other = own_postgres()
        other.create_database()  # the test servers share a system id, so this makes the oids differ
        restored, dump = other.create_database(), server.data_dir / "dump.sql"
        server.run("pg_dump", f"--file={dump}", pipeline.db.url)
        server.run("psql", "--set=ON_ERROR_STOP=1", f"--file={dump}", restored.url)
    scene.write()
    scene.assert_mirrored()
    pipeline.daemon.stop()
    before = len(pipeline.records("t"))

    scene.move_to(restored)
    reason = pipeline.launch().wait_state("blocked")["reason"]
    assert reason == {"physical": "slot_missing", "dump": "other_database"}[backup]
    (reset,) = COMMANDS["The database was restored"]
    assert "will compare: 1, and copy: 1." in type_in(pipeline, reset)
    scene.assert_recovered()
    assert scene.changes_after(before) == [(1, "r"), (2, "r"), (51, "d")]


@pytest.mark.parametrize("has_writes", [False, True])
def test_a_major_upgrade_publishes_only_what_was_written_meanwhile(
    scene_on, own_postgres, cleanup, has_writes
):
    drain, drop_slot, reset_without_writes, reset_after_writes = COMMANDS["A major upgrade of PostgreSQL"]
    old, new = own_postgres(NEWEST_MAJOR - 1), Postgres(NEWEST_MAJOR)
    cleanup.callback(new.close)
    scene = scene_on(old, slot="walferry")
    pipeline = scene.pipeline

    type_in(pipeline, drain)
    assert pipeline.daemon.stop() == 0
    is_active = "SELECT active FROM pg_replication_slots"
    wait_until(lambda: not pipeline.db.value(is_active), "the slot to be released")
    type_in(pipeline, drop_slot)
    if has_writes:
        scene.write()
    old.stop()
    new.run("pg_checksums", "--disable", "--no-sync", new.data_dir)  # to match the older default
    clusters = ["-b", old.bin, "-B", new.bin, "-d", old.data_dir, "-D", new.data_dir]
    ports = ["-p", str(old.port), "-P", str(new.port)]
    new.run("pg_upgrade", *clusters, *ports, "--username=postgres", "--no-sync")
    scene.move_to(new.start().database(pipeline.db.name))

    assert pipeline.command("doctor").returncode == 3
    type_in(pipeline, reset_after_writes if has_writes else reset_without_writes)
    pipeline.start()
    if has_writes:
        scene.assert_recovered()
    else:
        type_in(pipeline, *COMMANDS["Check the result"])
    pipeline.db.execute("INSERT INTO t VALUES (52)")
    pipeline.drain()
    published = [(1, "r"), (2, "d"), (51, "r")] if has_writes else []
    assert scene.changes_after(50) == [*published, (52, "c")]


def test_a_table_whose_records_can_hold_a_placeholder_is_copied_and_not_compared(pipeline):
    db = pipeline.db
    db.execute("""
        CREATE TABLE t (id int PRIMARY KEY, v int, body text);
        ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
        INSERT INTO t VALUES (1, 0, repeat('x', 10000));
        CREATE TABLE numbers (id int PRIMARY KEY)
    """)
    pipeline.publish()
    pipeline.configure(unchanged_toast="placeholder")
    pipeline.start()
    db.execute("UPDATE t SET v = 1")
    pipeline.drain()
    pipeline.daemon.stop()
    db.execute("UPDATE t SET v = 2")

    assert pipeline.command("reset", "--yes", "--compare", "--no-snapshot").returncode == 2
    assert "will compare: 1, and copy: 1." in pipeline.command("reset", "--yes", "--compare").stdout
    pipeline.start()
    pipeline.assert_mirrors("t")
