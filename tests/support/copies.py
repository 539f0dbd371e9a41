"""Tables, writers and questions that the tests of copies share."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg
from confluent_kafka import Producer

from tests.support.waiting import wait_until

TOASTED = "repeat(md5(random()::text), 100)"


def create(db, name, rows, *, key=True):
    """About 100 rows fill a page. A long `v` is stored out of line, and so is left out of updates."""
    db.execute(f"""
        CREATE TABLE {name} (id int {"PRIMARY KEY" if key else ""}, n int, v text);
        ALTER TABLE {name} ALTER v SET STORAGE EXTERNAL, REPLICA IDENTITY {"DEFAULT" if key else "FULL"};
        INSERT INTO {name} SELECT id, 0, md5(id::text) FROM generate_series(1, {rows}) id
    """)


def events(pipeline, event, table):
    return [entry for entry in pipeline.daemon.logs(event) if entry.get("table") == f"public.{table}"]


@contextmanager
def awaiting(pipeline, event, table):
    """Afterwards, waits for the daemon to log this once more, and then for it to drain."""
    before = len(events(pipeline, event, table))
    yield
    pipeline.daemon.wait_until(lambda: len(events(pipeline, event, table)) > before, f"{event}: {table}")
    pipeline.drain()


def publish(pipeline, table, details=""):
    with awaiting(pipeline, "copied a table", table):
        pipeline.db.execute(f"ALTER PUBLICATION {pipeline.name} ADD TABLE {table} {details}")


def produce(pipeline, topic, *records):
    """Writes keys and values behind the daemon's back. A dict is sent as JSON."""
    producer = Producer({**pipeline.kafka.config, "partitioner": "murmur2_random"})
    for record in records:
        key, value = (
            json.dumps(part, separators=(",", ":")) if isinstance(part, dict) else part for part in record
        )
        producer.produce(topic, value, key)
    assert producer.flush(60) == 0


def request(pipeline, table, action="copy", **more):
    """As `walferry snapshot` does, without its checks and its second of start-up."""
    message = {"action": action, "tables": [f"public.{table}"], **more}
    produce(pipeline, f"{pipeline.name}.walferry-requests", (None, message))


def ids(records, op):
    return sorted(record.key["id"] for record in records if record.op == op)


@contextmanager
def new_records(pipeline, table):
    """Gives a list that afterwards holds what was published meanwhile."""
    ends, found = pipeline.kafka.end_offsets(pipeline.topic(table)), []
    yield found
    found += [record for record in pipeline.records(table) if record.offset >= ends[record.partition]]


def await_copying(pipeline, table):
    """Until a copy has read its first pages, or has finished."""
    daemon = pipeline.daemon
    daemon.wait_state("snapshotting", "streaming")

    def has_begun():
        ratio = daemon.metric("walferry_snapshot_progress_ratio", table=f"public.{table}")
        return ratio or events(pipeline, "copied a table", table)

    daemon.wait_until(has_begun, "the copy to begin")


def freeze_between_chunks(pipeline):
    """So that it holds no lock that a migration would wait for."""
    busy = """SELECT FROM pg_stat_activity a WHERE datname = current_database() AND pid <> pg_backend_pid()
              AND backend_type = 'client backend' AND (state = 'active' OR EXISTS (
                  SELECT FROM pg_locks WHERE pid = a.pid AND relation >= 16384))"""

    def freezes():
        pipeline.daemon.freeze()
        if is_busy := pipeline.db.rows(busy):
            pipeline.daemon.thaw()
        return not is_busy

    wait_until(freezes, "a moment between two chunks")


def assert_versions_rise(records):
    latest = {}
    for record in records:
        if record.value:
            lsn = record.value["source"]["lsn"]
            earlier_lsn, earlier_op = latest.get(record.raw_key, (0, None))
            assert lsn >= earlier_lsn, f"key {record.key}: {record.op} after {earlier_op}"
            latest[record.raw_key] = lsn, record.op


def as_json(done, code=0):
    assert done.returncode == code, done.stdout + done.stderr
    return json.loads(done.stdout)


class Writers:
    """Seeded threads that insert, update, delete, change keys and vacuum for as long as the `with` lasts."""

    CHANGES = (
        *["UPDATE {table} SET n = n + 1 WHERE id = {a}"] * 3,
        "UPDATE {table} SET n = n + 1 WHERE id = {hot}",
        "UPDATE {table} SET v = " + TOASTED + " WHERE id = {hot}",
        "UPDATE {table} SET id = {b} WHERE id = {a}",
        "UPDATE {table} SET id = {b} WHERE id = {hot}",
        "DELETE FROM {table} WHERE id = {a}",
        "INSERT INTO {table} VALUES ({b}, 0, 'new')",
        "INSERT INTO {table} VALUES ({hot}, 0, " + TOASTED + ")",
    )

    def __init__(self, db, tables, rows, *, threads=2, seed=1):
        self.changes = 0
        self._db, self._tables, self._rows = db, tables, rows
        self._seeds = range(seed * threads, (seed + 1) * threads)
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(threads)

    def __enter__(self):
        self._running = [self._pool.submit(self._write, seed) for seed in self._seeds]
        self.await_changes(20)
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        for writer in self._running:
            writer.result()

    def await_changes(self, count):
        target = self.changes + count
        wait_until(lambda: self.changes >= target or any(w.done() for w in self._running), "the writers")

    def _write(self, seed):
        dice = random.Random(seed)
        with self._db.connect() as connection:
            while not self._stop.wait(0.002 * len(self._seeds)):
                statement = "VACUUM {table}" if dice.random() < 0.01 else dice.choice(self.CHANGES)
                keys = {
                    "a": dice.randint(1, self._rows),
                    "b": dice.randint(1, self._rows * 2),
                    "hot": dice.randint(1, 20) * self._rows // 20,
                }
                with suppress(psycopg.errors.UniqueViolation, psycopg.errors.DeadlockDetected):
                    connection.execute(statement.format(table=dice.choice(self._tables), **keys))
                self.changes += 1
