"""A history gives each table as plain SELECT showed it in the source, at any moment outside its gaps."""

import random
from collections import Counter

import pytest

from tests.support.mirroring import MirrorProcess, mirror_once
from tests.support.waiting import wait_until

TABLES = """
    CREATE TYPE mood AS ENUM ('sad', 'ok');
    CREATE TABLE items (id int PRIMARY KEY, n int, note text, body text, mood mood);
    ALTER TABLE items ALTER body SET STORAGE EXTERNAL;
    CREATE TABLE log (n int, note text); ALTER TABLE log REPLICA IDENTITY FULL;
    INSERT INTO items SELECT n, n, '0' || n, repeat('x', 3000), 'sad' FROM generate_series(1, 6) n;
    INSERT INTO log VALUES (1, 'twin'), (1, 'twin'), (2, NULL)"""
CHANGES = [
    "UPDATE items SET n = n + 1 WHERE id % 2 = 0",
    "UPDATE items SET n = -1 WHERE id = 1; UPDATE items SET n = 100, body = repeat('y', 3000) WHERE id = 1",
    "UPDATE items SET id = id + 100 WHERE id = 2",
    "DELETE FROM items WHERE id = 3; UPDATE log SET n = 7 WHERE n = 2",
    "INSERT INTO items VALUES (3, 0, '3'), (9, 0, '9'); DELETE FROM items WHERE id = 9",
    "DELETE FROM log WHERE ctid = (SELECT min(ctid) FROM log WHERE note = 'twin')",
    "INSERT INTO log VALUES (8, 'brief'), (9, 'kept'); DELETE FROM log WHERE n = 8",
]
TRUNCATE = "INSERT INTO log VALUES (0); TRUNCATE items, log; INSERT INTO items VALUES (1, 1, '01', 'b', 'ok')"
HISTORY = ("--history", "public.*")


class Recorder:
    """Changes the source, and notes what SELECT gives just before and just after each commit."""

    def __init__(self, db):
        self.db, self.states = db, []
        self.columns = {"items": "id, n, note, body, mood", "log": "n, note"}

    def run(self, *statements):
        for statement in statements:
            self.look()
            self.db.execute(statement)
            self.look()

    def look(self):
        for table, columns in self.columns.items():
            texts = ", ".join(f"{name}::text" for name in columns.split(", "))
            rows = Counter(self.db.rows(f"SELECT {texts} FROM {table}"))
            self.states.append((self.db.value("SELECT clock_timestamp()::text"), table, texts, rows))

    def assert_shown_by(self, target, *, outside_gaps=False):
        """Returns how many of the states it compared."""
        states = [each for each in self.states if not (outside_gaps and in_gap(target, *each[:2]))]
        for time, table, texts, rows in states:
            valid = f"_valid_from <= '{time}' AND (_valid_to > '{time}' OR _valid_to IS NULL)"
            held = Counter(target.rows(f"SELECT {texts} FROM public.{table}_history WHERE {valid}"))
            assert held == rows, (time, table)
        return len(states)


def in_gap(target, time, table):
    return target.value(f"""SELECT count(*) FROM walferry.mirror_history_gaps
        WHERE table_name = '{table}_history' AND gap_from < '{time}' AND coalesce(gap_to > '{time}', true)""")


def count(target, table, condition="true"):
    return target.value(f"SELECT count(*) FROM public.{table}_history WHERE {condition}")


@pytest.fixture
def source(db, pipeline):
    db.execute(TABLES)
    pipeline.publish()
    pipeline.configure(consumer_metadata="true", topic_partitions=2)
    pipeline.start()
    pipeline.drain()
    return Recorder(db)


def catch_up(pipeline, *targets, arguments=HISTORY):
    assert pipeline.command("status", "--wait-drained").returncode == 0
    for target in targets:
        done = mirror_once(pipeline, target.url, *arguments)
        assert (done.returncode, "may differ" in done.stdout) == (0, False), done.stdout + done.stderr


@pytest.mark.extended
def test_each_moment_is_shown_through_key_changes_truncates_backfills_and_migrations(
    source, pipeline, replica, duck
):
    both = (replica, duck)
    source.run(*CHANGES)
    catch_up(pipeline, *both)
    for target in both:
        source.assert_shown_by(target)
        assert (count(target, "items"), count(target, "log")) == (12, 5)
        assert not in_gap(target, *source.states[4][:2])

    assert pipeline.command("snapshot", "public.items", "public.log", "--wait").returncode == 0
    source.db.execute("ALTER TABLE items ALTER n TYPE text")  # a reload in which no value changes
    catch_up(pipeline, *both)
    for target in both:
        assert (count(target, "items"), count(target, "log")) == (12, 5)

    source.db.execute("""ALTER TABLE items ALTER note TYPE int USING note::int, DROP body, ADD body int;
        ALTER TYPE mood RENAME VALUE 'sad' TO 'low'; ALTER TABLE log ADD extra int DEFAULT 1""")
    source.states = [
        (time, table, texts.replace("body", "body_dropped"), rows)
        for time, table, texts, rows in source.states
    ]
    source.columns["log"] += ", extra"
    assert pipeline.command("status", "--wait-drained").returncode == 0
    source.run(
        "UPDATE items SET body = 5 WHERE id = 1",
        TRUNCATE.replace("'01', 'b'", "1, 'ok'").replace(", 'ok')", ", 2)"),
    )
    catch_up(pipeline, *both)
    for target in both:
        source.assert_shown_by(target)
        assert count(target, "log", "_valid_to = _valid_from") == 0


@pytest.mark.extended
def test_a_history_is_exact_through_kills_and_can_begin_late_pause_and_be_renamed(
    source, pipeline, replica, duck
):
    catch_up(pipeline, duck, arguments=())
    chance = random.Random(1)
    for statement in CHANGES:
        with MirrorProcess(pipeline, replica.url, *HISTORY) as mirror:
            mirror.wait_state("mirroring")
            source.run(statement)
            for _ in range(chance.randrange(12)):
                source.run("UPDATE items SET n = n + 1 WHERE id = 5")
    catch_up(pipeline, replica, duck)
    versions = count(replica, "items")
    assert count(duck, "items") == versions
    catch_up(pipeline, duck, arguments=())
    source.run("UPDATE items SET n = 0 WHERE id = 6", TRUNCATE)
    catch_up(pipeline, duck, arguments=())
    catch_up(pipeline, replica, duck)
    for target in (replica, duck):
        source.assert_shown_by(target)
        assert count(target, "items") == versions + 2

    source.db.execute("ALTER TABLE items RENAME TO goods")
    catch_up(pipeline, replica, duck, arguments=(*HISTORY, "--rename", "public.*=eu.{table}"))
    for target in (replica, duck):
        assert target.value("SELECT count(*) FROM eu.goods_history") == versions + 2
        assert ("goods_history",) in target.rows("SELECT table_name FROM walferry.mirror_history_gaps")


@pytest.mark.extended
def test_what_kafka_has_compacted_away_lies_in_a_gap_and_erases_no_version(db, pipeline, replica, duck):
    db.execute(TABLES)
    pipeline.publish()
    eager = "segment.ms=100,min.compaction.lag.ms=0,min.cleanable.dirty.ratio=0"
    pipeline.start(consumer_metadata="true", topic_partitions=1, topic_config=eager)
    source, both = Recorder(db), (replica, duck)
    source.run("UPDATE items SET n = 10 WHERE id = 1")
    catch_up(pipeline, *both)
    source.run("UPDATE items SET n = 11 WHERE id = 1", "DELETE FROM items WHERE id = 2")
    lost = source.states[-2][:2]
    source.run("UPDATE items SET n = 12 WHERE id = 1")
    pipeline.drain()

    def is_compacted():
        db.execute("UPDATE items SET n = n + 100 WHERE id = 6")  # only a closed segment is compacted
        return all(record.after["n"] != 11 for record in pipeline.records("items") if record.after)

    wait_until(is_compacted, "Kafka to compact the topic", 90)
    catch_up(pipeline, *both)
    source.look()
    present = "SELECT id, n, body FROM public.items_history WHERE _valid_to IS NULL ORDER BY id"
    for target in both:
        assert [count(target, "items", f"n = {n}") for n in (10, 11, 12)] == [1, 0, 1]
        assert target.rows(present) == db.rows("SELECT id, n, body FROM items ORDER BY id")
        assert in_gap(target, *lost)
        assert source.assert_shown_by(target, outside_gaps=True)
