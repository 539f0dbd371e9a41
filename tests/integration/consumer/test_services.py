"""The consumer's programs in examples/, and shards, against a running pipeline."""

import signal
import subprocess
import sys
from pathlib import Path

from tests.integration.consumer.reading import await_carried, consumer_of
from tests.support.process import Process
from tests.support.replica import Replica
from walferry.consumer import BoundedList

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_the_search_index_follows_its_table_from_run_to_run(running, tmp_path):
    def search(words):
        running.drain()
        command = [sys.executable, EXAMPLES / "search_index.py", "notes", tmp_path / "index.db", words]
        done = subprocess.run(command, env=running.environment(), capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return sorted(done.stdout.split())

    running.db.execute("CREATE TABLE notes (id int PRIMARY KEY, body text)")
    await_carried(running, "notes")
    running.db.execute(
        "INSERT INTO notes VALUES (1, 'green tea'), (2, 'black tea'), (3, 'tea'), (4, 'coffee')"
    )
    assert search("tea") == ["[1]", "[2]", "[3]"]
    running.db.execute("""
        UPDATE notes SET id = 7 WHERE id = 1; DELETE FROM notes WHERE id = 2;
        UPDATE notes SET body = CASE id WHEN 3 THEN 'milk' ELSE 'iced tea' END WHERE id IN (3, 4)""")
    assert search("tea") == ["[4]", "[7]"]


def test_the_cache_invalidator_removes_the_files_of_rows_that_change_after_its_start(
    running, tmp_path, cleanup
):
    running.db.execute("CREATE TABLE prices (id int PRIMARY KEY, cents int)")
    await_carried(running, "prices")
    running.db.execute("INSERT INTO prices SELECT n, 1 FROM generate_series(1, 2000) n")
    running.drain()
    folder = tmp_path / "public.prices"
    folder.mkdir()
    (folder / "9.cached").touch()
    command = [sys.executable, EXAMPLES / "cache_invalidator.py", tmp_path, "prices"]
    example = Process(command, tmp_path / "output", env=running.environment())
    cleanup.callback(example.kill)

    def cached():
        return sorted(file.stem for file in folder.iterdir())

    example.wait_until(lambda: "watching" in example.output, "the example to start")
    assert cached() == []
    for key in (1, 2, 2000):
        (folder / f"{key}.cached").touch()
    running.db.execute("UPDATE prices SET id = -2 WHERE id = 2")
    example.wait_until(lambda: "2" not in cached(), "the row's file to go")
    assert cached() == ["1", "2000"]
    running.db.execute("TRUNCATE prices")
    example.wait_until(lambda: not cached(), "every file to go")
    example.signal(signal.SIGINT)
    assert example.wait_exit() == 0, example.output


def test_shards_together_hold_the_table_with_the_bounds_of_copied_and_streamed_arrays(running):
    running.db.execute("""
        CREATE TABLE spread (id int PRIMARY KEY, v int[]);
        INSERT INTO spread SELECT n, '[0:1]={1,2}' FROM generate_series(1, 60) n""")
    await_carried(running, "spread")
    running.db.execute("UPDATE spread SET id = -id WHERE id % 2 = 0; DELETE FROM spread WHERE id % 3 = 0")
    running.drain()
    held = []
    for index in range(2):
        replica = Replica()
        with consumer_of(running, "spread", shard=(index, 2)) as consumer:
            for batch in consumer.batches(until_caught_up=True):
                replica.apply(batch)
            assert consumer.progress.consistent
        assert replica.rows("spread")
        held += replica.rows("spread")
    assert sorted(held) == running.db.rows("TABLE spread ORDER BY id")
    assert {repr(array) for _, array in held} == {repr(BoundedList([1, 2], "[0:1]"))}
