"""A busy pipeline of release 0.2.0 is upgraded under writes, with a consumer and a mirror in each target.

Every table has a row that nothing touches, whose `n` is -1, and a row whose `n` each transaction raises.
"""

import json
import re
import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.release.steps import as_json, fields, series, upgrade
from tests.support.daemon import WALFERRY
from tests.support.mirroring import DuckFile, MirrorProcess, mirror_once
from tests.support.oracle import Source, topics_that_hold
from tests.support.pipelines import shared_pipeline, succeed
from tests.support.release import released_manual, released_python, released_walferry
from tests.support.waiting import wait_until

RELEASE, MARK = "0.2.0", "top secret"
# The type of each table's key, and the keys of its two rows.
KEYS = {
    "by_text": ("text", "''", "'größe \"1\" '"),
    "by_numeric": ("numeric", "1.50", "12345678901234567890.1"),
    "by_float": ("float8", "0.1", "'NaN'"),
    "by_time": ("timestamptz", "'2024-02-29 12:00:00.000001+01'", "'infinity'"),
    "by_bytes": ("bytea", "''", r"'\x00ff'"),
    "by_address": ("inet", "'192.0.2.7'", "'192.0.2.7/24'"),
    "by_enum": ("mood", "'calm'", "'glad'"),
    "by_array": ("int[]", "'{}'", "'{1,2}'"),
    "migrated": ("int", "1", "2"),
    "paused": ("int", "1", "2"),
}
SCHEMA = f"""
    CREATE TABLE users (id int PRIMARY KEY, n int, ssn text DEFAULT '{MARK}', email text DEFAULT '{MARK}');
    CREATE TABLE parted (id int PRIMARY KEY, n int, ssn text DEFAULT '{MARK}') PARTITION BY LIST (id);
    CREATE TABLE part_1 PARTITION OF parted FOR VALUES IN (1);
    CREATE TABLE part_2 PARTITION OF parted DEFAULT;
    CREATE TABLE keyless (id int, n int);
    ALTER TABLE keyless REPLICA IDENTITY FULL;
    CREATE TABLE toasted (id int PRIMARY KEY, n int, body text DEFAULT repeat('large', 1000));
    ALTER TABLE toasted ALTER body SET STORAGE EXTERNAL;
    CREATE TABLE outbox (id serial PRIMARY KEY, aggregatetype text, aggregateid text, payload text)
"""
MIGRATION = """
    ALTER TABLE migrated ADD added numeric(6,2) DEFAULT 1.5, ALTER n TYPE bigint;
    ALTER TABLE users RENAME ssn TO tax_number
"""
WITH_INTEGER_KEYS = ["users", "parted", "keyless", "toasted"]
TABLES = [*KEYS, *WITH_INTEGER_KEYS]
IN_DUCKDB = [table for table in TABLES if table != "by_array"]  # the release cannot key a table by a list
HIDDEN = ["ssn", "tax_number", "email"]
SETTINGS = {
    "consumer_metadata": "true",
    "exclude_columns": "public.users.ssn,public.parted.ssn",
    "hash_columns": "public.users.email",
    "hash_key": "a key that is long enough",
    "outbox_tables": "public.outbox",
    "topic_partitions": 2,
}
NOTE_DOUBTS = """
    CREATE TABLE doubts (table_name text, reason text);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO public.doubts VALUES (NEW.table_name, NEW.inconsistent); RETURN NULL; END';
    CREATE TRIGGER note AFTER INSERT OR UPDATE ON walferry.mirror_tables
        FOR EACH ROW WHEN (NEW.inconsistent NOT LIKE '%every table waits for it') EXECUTE FUNCTION note()
"""


def create_tables(db):
    db.execute(f"CREATE TYPE mood AS ENUM ('calm', 'glad'); {SCHEMA}")
    for table, (kind, still, busy) in KEYS.items():
        db.execute(f"""
            CREATE TABLE {table} (id {kind} PRIMARY KEY, n int);
            INSERT INTO {table} VALUES ({still}, -1), ({busy}, 0)""")
    db.execute("; ".join(f"INSERT INTO {table} VALUES (1, -1), (2, 0)" for table in WITH_INTEGER_KEYS))
    db.execute(f"ALTER DATABASE {db.name} SET log_statement = 'all'")


def write(db):
    updates = "; ".join(f"UPDATE {table} SET n = n + 1 WHERE n >= 0" for table in TABLES)
    db.execute(f"{updates}; INSERT INTO outbox SELECT max(n), 'order', 'one', max(n) FROM users")


@contextmanager
def writing(db):
    done = threading.Event()

    def keep_writing():
        while not done.wait(0.1):
            write(db)

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(keep_writing)
        try:
            yield
        finally:
            done.set()
        writer.result()


def consume(pipeline, python, place=""):
    command = [*python, Path(__file__).with_name("consume.py"), place]
    environment = pipeline.environment(postgres_url=None)
    return json.loads(subprocess.check_output(command, env=environment, text=True, timeout=60))


def mirror_into(pipeline, duck):
    done = mirror_once(pipeline, duck.url, *(f"public.{table}" for table in IN_DUCKDB))
    assert done.returncode == 0, done.stdout + done.stderr


def await_mirror(mirror, db, target):
    latest = "SELECT max(n) FROM users"
    mirror.wait_until(lambda: mirror.status().get("caught_up"), "the mirror to catch up")
    mirror.wait_until(lambda: target.value(latest) == db.value(latest), "the latest transaction")


def view_of(mirror):
    routes = {path: mirror.get(path) for path in ("/metrics", "/healthz", "/readyz", "/status", "/unknown")}
    return SimpleNamespace(
        series=series(routes["/metrics"].text),
        declared=set(re.findall(r"# TYPE (\w+)", routes["/metrics"].text)),
        status=fields(routes["/status"].json()),
        routes={path: (each.status_code, each.headers["Content-Type"]) for path, each in routes.items()},
    )


def untouched_rows(target, duck):
    """What would change if a mirror wrote those rows again."""
    in_postgres = " UNION ALL ".join(
        f"SELECT '{each}', xmin::text FROM {each} WHERE n < 0" for each in TABLES
    )
    in_duckdb = " UNION ALL ".join(
        f"SELECT '{each}', rowid FROM public.{each} WHERE n < 0" for each in IN_DUCKDB
    )
    return dict(target.rows(in_postgres)), dict(duck.rows(in_duckdb))


def table_reads(pipeline):
    """How many COPY statements of daemons the server has logged, apart from the look-ups of large values."""
    entries = re.split(r"\n(?=\d)", pipeline.db.server.process.output)
    ours = [each for each in entries if f"walferry:{pipeline.name}" in each]
    return sum("COPY (" in each and '"toasted"' not in each for each in ours)


def run_the_release(pipeline, target, duck):
    """Leaves a daemon running with one table paused. Each reader is at a different place."""
    db, before = pipeline.db, SimpleNamespace()
    pipeline.program = released_walferry(RELEASE)
    pipeline.start()
    with MirrorProcess(pipeline, target.url) as mirror:
        write(db)
        db.execute(MIGRATION)
        succeed(pipeline, "status", "--wait-drained")
        before.consumed = consume(pipeline, released_python(RELEASE))
        write(db)
        pipeline.drain()
        mirror_into(pipeline, duck)
        write(db)
        await_mirror(mirror, db, target)
        before.mirror = view_of(mirror)
        succeed(pipeline, "pause", "public.paused", "--wait")
        assert mirror.stop() == 0
    before.untouched, before.reads = untouched_rows(target, duck), table_reads(pipeline)
    before.copied = sum(record.op == "r" for record in all_records(pipeline))
    return before


def all_records(pipeline):
    return list(pipeline.kafka.scan_all([pipeline.topic(table) for table in TABLES]))


@pytest.fixture(scope="module")
def upgraded(postgres, kafka, tmp_path_factory):
    with ExitStack() as stack:
        pipeline = stack.enter_context(shared_pipeline(postgres, kafka, **SETTINGS))
        db, target = pipeline.db, postgres.create_database()
        stack.callback(target.drop)
        duck = DuckFile(tmp_path_factory.mktemp("upgrade") / "mirror.duckdb")
        create_tables(db)
        pipeline.configure(outbox_topic=f"{pipeline.name}.events.{{route}}")
        pipeline.publish("FOR ALL TABLES WITH (publish_via_partition_root)")
        before, after = run_the_release(pipeline, target, duck), SimpleNamespace()
        target.execute(NOTE_DOUBTS)

        with writing(db):
            written = db.value("SELECT max(n) FROM users")
            wait_until(
                lambda: any(each.after["n"] > written for each in pipeline.records("users")),
                "a change during the pause",
            )
            upgrade(pipeline)
            mirror = stack.enter_context(MirrorProcess(pipeline, target.url))
            mirror.wait_state("mirroring")  # on the checkpoint as the release left it
            pipeline.start()
            after.states = {each["table"]: each["state"] for each in as_json(pipeline, "status")["tables"]}
            succeed(pipeline, "resume", "public.paused", "--wait")
        write(db)
        succeed(pipeline, "status", "--wait-drained")
        await_mirror(mirror, db, target)
        mirror_into(pipeline, duck)
        after.mirror, after.records = view_of(mirror), all_records(pipeline)
        after.consumed = consume(pipeline, [sys.executable], before.consumed["place"])
        last = db.value("SELECT max(n) FROM users")
        yield SimpleNamespace(
            pipeline=pipeline, target=target, duck=duck, before=before, after=after, last=last
        )


def test_no_table_is_copied_or_compared(upgraded):
    reads, by_the_release = table_reads(upgraded.pipeline), upgraded.before.reads
    assert reads == by_the_release >= len(TABLES)
    assert sum(record.op == "r" for record in upgraded.after.records) == upgraded.before.copied


def test_the_paused_table_stays_paused_and_the_others_stream(upgraded):
    states = upgraded.after.states
    assert {table: state for table, state in states.items() if state != "streaming"} == {
        "public.paused": "paused"
    }


def test_each_row_keeps_its_key_and_its_partition_and_each_change_comes_once(upgraded):
    keys, updates = defaultdict(set), defaultdict(list)
    for record in upgraded.after.records:
        keys[record.topic].add((record.raw_key, record.partition))
        if record.op != "r":
            updates[record.topic].append(record.after["n"])
    del keys[upgraded.pipeline.topic("keyless")]
    assert {topic: each for topic, each in keys.items() if len(each) != 2} == {}
    assert updates == {upgraded.pipeline.topic(table): [*range(1, upgraded.last + 1)] for table in TABLES}


def test_each_event_of_the_outbox_comes_once(upgraded):
    events = upgraded.pipeline.kafka.read(f"{upgraded.pipeline.name}.events.order")
    assert [(each.raw_key, each.value) for each in events] == [(b"one", n + 1) for n in range(upgraded.last)]


def test_hidden_columns_stay_hidden_in_the_same_way(upgraded):
    pipeline = upgraded.pipeline
    assert topics_that_hold(pipeline, MARK) == set()
    assert len({record.after["email"] for record in pipeline.records("users")}) == 1


def test_the_topics_and_both_mirrors_equal_the_source(upgraded):
    db = upgraded.pipeline.db
    source = Source(db, TABLES, HIDDEN)
    assert source.complaints_of_topics(upgraded.pipeline) == {}
    assert source.complaints_of_mirror(upgraded.target) == {}
    assert Source(db, IN_DUCKDB, HIDDEN).complaints_of_mirror(upgraded.duck) == {}


def test_no_mirror_loads_a_table_again_or_doubts_one(upgraded):
    assert untouched_rows(upgraded.target, upgraded.duck) == upgraded.before.untouched
    assert upgraded.target.rows("TABLE doubts") == []


def test_a_consumer_goes_on_from_its_place_with_each_later_change_once(upgraded):
    before, after = upgraded.before.consumed, upgraded.after.consumed
    assert before["consistent"]
    assert (after["consistent"], after["doubts"], after["emptied"]) == (True, [], [])
    assert after["changes"] == [[table, "update", n] for n in range(2, upgraded.last + 1) for table in TABLES]


def test_the_mirror_keeps_its_metrics_its_routes_and_the_fields_of_its_status(upgraded):
    before, after = upgraded.before.mirror, upgraded.after.mirror
    assert before.series - after.series == set()
    assert before.status - after.status == set()
    assert after.routes == before.routes
    in_the_manual = set(re.findall(r"walferry_mirror_\w+", released_manual(RELEASE, "mirror.md")))
    assert in_the_manual - after.declared == set()


@pytest.mark.extended
def test_a_mirror_that_is_upgraded_first_goes_on_and_one_that_is_not_stops_and_says_why(
    db, pipeline, postgres, cleanup
):
    db.execute("CREATE TABLE users (id int PRIMARY KEY, n int, ssn text); INSERT INTO users VALUES (1, 0)")
    pipeline.publish()
    pipeline.program = released_walferry(RELEASE)
    pipeline.configure(consumer_metadata="true", exclude_columns="public.users.ssn")
    pipeline.start()
    early, late = postgres.create_database(), postgres.create_database()
    cleanup.callback(early.drop)
    cleanup.callback(late.drop)
    old_mirror = cleanup.enter_context(MirrorProcess(pipeline, late.url))
    await_mirror(old_mirror, db, late)

    pipeline.program = WALFERRY
    new_mirror = cleanup.enter_context(MirrorProcess(pipeline, early.url))
    db.execute("UPDATE users SET n = 1")
    await_mirror(new_mirror, db, early)
    upgrade(pipeline)
    pipeline.start()
    db.execute("UPDATE users SET n = 2")
    await_mirror(new_mirror, db, early)

    wait_until(lambda: "run the release that wrote it" in old_mirror.output, "the old mirror's message")
    assert "reset" not in old_mirror.output
    old_mirror.kill()
    assert mirror_once(pipeline, late.url).returncode == 0
    assert Source(db, ["users"], ["ssn"]).complaints_of_mirror(late) == {}
