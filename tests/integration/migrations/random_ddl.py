"""Random migrations and writes, with restarts. After each round, topics and mirrors must equal the source.

The judge is plain SELECT. One PostgreSQL mirror runs throughout, a DuckDB mirror resumes after each round,
and a new mirror reads the whole history at the end. No topic or log may ever hold a hidden value.

A backfill mends whatever was missed before it, so each round spreads few migrations over many tables.
"""

import argparse
import itertools
import random
import re
import sys
from collections import Counter
from contextlib import ExitStack

from tests.integration.migrations.random_tables import LAYOUTS, MARK, RandomTable
from tests.support.daemon import Pipeline
from tests.support.kafka import Kafka
from tests.support.mirroring import DuckFile, MirrorProcess, mirror_once
from tests.support.oracle import Source, topics_that_hold
from tests.support.postgres import Postgres
from tests.support.release import RELEASES, released_walferry

_MIGRATIONS_FOR_EACH_TABLE = 2  # in a round
# SELECT on a parent gives its child's rows too, which are in the child's topic.
_PUBLISHED = "SELECT tablename FROM pg_publication_tables WHERE tablename NOT LIKE '%_parent' ORDER BY 1"


class Trial:
    """One seeded run. The seed fixes the statements and the kills, but not their timing."""

    def __init__(self, pipeline, seed, tables, report=print):
        self.done = Counter()
        """How many migrations of each kind were run, and in which ways."""
        self._pipeline, self._db, self._seed, self._report = pipeline, pipeline.db, seed, report
        self._dice, self._names = random.Random(seed), [f"t{number}" for number in range(tables)]
        self._secrets = [f"{name}_secret" for name in self._names]
        self._duck = DuckFile(pipeline.folder / "resumed.duckdb")

    def run(self, migrations):
        """Raises AssertionError with what differs, and with what was done to those tables in that round."""
        with ExitStack() as stack:
            self._create_tables(stack.enter_context(self._db.connect()))
            self._start_pipeline()
            self._target, new_target = (self._db.server.create_database() for _ in range(2))
            stack.callback(self._target.drop)
            stack.callback(new_target.drop)
            self._mirror = stack.enter_context(MirrorProcess(self._pipeline, self._target.url))
            self._check()
            while (left := migrations - self.done["migrations"]) > 0:
                self._run_round(min(left, len(self._tables) * _MIGRATIONS_FOR_EACH_TABLE))
                self._check()
                self._report(
                    f"{self.done['migrations']} migrations, {self.done['kills']} kills: all is equal"
                )
            self._require({"the new mirror": self._run_mirror(new_target, self._source())})

    def _create_tables(self, connection):
        connection.execute("CREATE SCHEMA elsewhere; CREATE TABLE turns (number serial PRIMARY KEY)")
        layouts = zip(self._names, itertools.cycle(LAYOUTS))
        self._tables = [RandomTable(connection, name, layout, self._dice) for name, layout in layouts]
        for table in self._tables:
            table.create()

    def _start_pipeline(self):
        """Half the seeds publish a schema, and the others choose tables by name. A table can leave either."""
        pipeline = self._pipeline
        hidden = [
            f"public.{table}.{column}" for table, column in zip(self._names, self._secrets, strict=True)
        ]
        pipeline.configure(consumer_metadata="true", topic_partitions=2, exclude_columns=",".join(hidden))
        if self._seed % 2 == 0 and self._db.server.major >= 15:
            pipeline.publish("FOR TABLES IN SCHEMA public WITH (publish_via_partition_root)")
        else:
            pipeline.publish("FOR ALL TABLES WITH (publish_via_partition_root)")
            pipeline.configure(tables="public.t*")
        pipeline.start()

    def _run_round(self, migrations):
        """The daemon is killed at a random step, and stays away for up to half the round."""
        dice, pipeline = self._dice, self._pipeline
        killed_at = dice.randrange(migrations)
        back_at = killed_at + dice.randint(1, migrations // 2 + 1)
        for table in self._tables:
            table.history.clear()
            table.has_moved_secret = False
        for step in range(migrations):
            if step == killed_at:
                pipeline.daemon.kill()
                self.done["kills"] += 1
            elif step == back_at:
                self._restart()
            self._migrate(dice.choice(self._tables))
        if not pipeline.daemon.running:
            self._restart()

    def _restart(self):
        """It may find a table that it has to pause for a while, or copies to make."""
        self._pipeline.launch().wait_state("streaming", "blocked")

    def _migrate(self, table):
        dice, is_running = self._dice, self._pipeline.daemon.running
        table.history.append(f"-- the daemon is {'running' if is_running else 'stopped'}")
        while True:
            kind, statements = dice.choice(list(table.migrations().items()))
            together = dice.random() < 0.5
            if table.run(statements, together=together):
                break
        table.has_moved_secret |= "secret" in kind
        self.done.update(["migrations", kind])
        self.done["while the daemon was stopped"] += not is_running
        self.done["in several transactions"] += len(statements) > 1 and not together
        for _ in range(dice.randrange(3)):
            table.run([table.write()])
        if dice.random() < 0.2 and is_running:  # so that some migrations meet a daemon that has seen the last
            self._await_stream()

    def _await_stream(self):
        daemon, counted = self._pipeline.daemon, {"table": "public.turns", "op": "c"}
        before = daemon.metric("walferry_records_total", **counted)
        self._db.execute("INSERT INTO turns DEFAULT VALUES")
        daemon.wait_until(lambda: daemon.metric("walferry_records_total", **counted) > before, "the stream")

    def _check(self):
        pipeline = self._pipeline
        self._drain()
        turn = self._db.value("INSERT INTO turns DEFAULT VALUES RETURNING number")
        self._mirror.wait_until(lambda: self._mirrored_turn() == turn, "the mirror to catch up")
        source = self._source()
        logs = [process.output for process in (*pipeline.daemons, self._mirror)]
        self._require(
            {
                "the hidden value": dict.fromkeys(topics_that_hold(pipeline, MARK), "has it"),
                "the logs": {"one": "has the hidden value"} if any(MARK in log for log in logs) else {},
                "the topics": source.complaints_of_topics(pipeline),
                "the running mirror": source.complaints_of_mirror(self._target),
                "the resumed mirror": self._run_mirror(self._duck, source),
            }
        )

    def _drain(self):
        done = self._pipeline.command("status", "--wait-drained")
        if done.returncode:
            self._require({"status": {"fails:": done.stderr or done.stdout}})

    def _mirrored_turn(self):
        if self._target.value("SELECT to_regclass('turns')"):
            return self._target.value("SELECT max(number) FROM turns")
        return None

    def _source(self):
        return Source(self._db, [name for (name,) in self._db.rows(_PUBLISHED)], self._secrets)

    def _run_mirror(self, target, source):
        done = mirror_once(self._pipeline, target.url)
        if done.returncode:
            return {"it": f"exits with {done.returncode}: {done.stderr[-2000:]}"}
        return source.complaints_of_mirror(target)

    def _require(self, complaints):
        """`complaints` has, for each thing that was judged, what is wrong with which of its tables."""
        lines = [
            f"{judged}: {table} {what}" for judged, each in complaints.items() for table, what in each.items()
        ]
        if not lines:
            return
        named = set(re.findall(r"(?<![a-z\d])t\d+", " ".join(lines)))
        for table in self._tables:
            if table.name in named:
                lines += [f"\n-- {table.name}, which is {table.layout}", *table.history]
        raise AssertionError(
            "\n".join([f"seed {self._seed}, after {self.done['migrations']} migrations", *lines])
        )


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.integration.migrations.random_ddl", description=__doc__
    )
    parser.add_argument("--statements", type=int, default=1000, help="how many migrations to run")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--tables", type=int, default=24)
    parser.add_argument("--release", choices=RELEASES[1:], help="try this release, and not the working tree")
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    with Postgres() as postgres, Kafka() as kafka, Pipeline(postgres.create_database(), kafka) as pipeline:
        if options.release:
            pipeline.program = released_walferry(options.release)
        trial = Trial(pipeline, options.seed, options.tables, lambda line: print(line, flush=True))
        try:
            trial.run(options.statements)
        except (AssertionError, OSError):
            print("".join(daemon.output for daemon in pipeline.daemons)[-20_000:], file=sys.stderr)
            raise
    print(", ".join(f"{kind}: {count}" for kind, count in trial.done.most_common()))


if __name__ == "__main__":
    main()
