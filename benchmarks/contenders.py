"""The programs that carry a database into Kafka, each started on a slot and a topic prefix of one name."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import cache
from typing import Self

from tests.support.daemon import Pipeline
from tests.support.debezium import Connect, source_options
from tests.support.kafka import Kafka
from tests.support.postgres import Database
from tests.support.process import Process
from tests.support.release import RELEASES, released_walferry
from tests.support.waiting import wait_until

TUNED_OPTIONS = {
    "max.batch.size": 16384,
    "max.queue.size": 65536,
    "poll.interval.ms": 5,
    "extended.headers.enabled": "false",
    "decimal.handling.mode": "string",
    "producer.override.compression.type": "lz4",
    "producer.override.batch.size": 524288,
    "producer.override.linger.ms": 5,
}
REREADING_OPTIONS = {
    "post.processors": "again",
    "post.processors.again.type": "io.debezium.processors.reselect.ReselectColumnsPostProcessor",
    "post.processors.again.reselect.null.values": "false",
}
TUNED_JVM = ("-Xmx2g", "-XX:+UseParallelGC")
# What Kafka's connect-standalone.sh passes.
DEFAULT_JVM = ("-Xms256m", "-Xmx2g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20")


class Walferry:
    name = "walferry"
    must_adopt_slots = True

    def __init__(self, kafka: Kafka, note: str = "", **settings: object) -> None:
        self.note = note
        self._kafka = kafka
        self._settings = settings

    def pipeline(self, db: Database, job: str, **settings: object) -> Pipeline:
        """Every setting that could bear on speed is left at its default."""
        return Pipeline(
            db, self._kafka, job, publications="app", check_seconds=None, **self._settings, **settings
        )

    @contextmanager
    def running(self, db: Database, job: str, *, copy: bool, cold: bool = False) -> Iterator[Process]:
        with self.pipeline(db, job, snapshot="initial" if copy else "never", on_blocked="exit") as pipeline:
            if self.must_adopt_slots and db.rows(
                "SELECT FROM pg_replication_slots WHERE slot_name = %s", [job]
            ):
                pipeline.command("adopt", "--yes").check_returncode()
            yield pipeline.launch()


class Release(Walferry):
    """The latest release of walferry, to which the working tree is compared."""

    must_adopt_slots = False

    def pipeline(self, db: Database, job: str, **settings: object) -> Pipeline:
        pipeline = super().pipeline(db, job, **settings)
        pipeline.program = released_walferry(RELEASES[-1])
        return pipeline


class Debezium:
    """One JVM serves every scenario, so that each finds it warm. With no connector it is idle."""

    def __init__(self, kafka: Kafka, cleanup: ExitStack, *, tuned: bool) -> None:
        self.name = "debezium-tuned" if tuned else "debezium-defaults"
        self.note = ""
        self._bootstrap = kafka.bootstrap
        self._options = TUNED_OPTIONS if tuned else {}
        self._jvm = TUNED_JVM if tuned else DEFAULT_JVM
        self._warm = cache(lambda: cleanup.enter_context(Connect(self._bootstrap, jvm=self._jvm)))

    def rereading(self, note: str) -> Self:
        """On the same JVM, with the post processor that reads unchanged TOAST values again."""
        other = copy(self)
        other.note, other._options = note, self._options | REREADING_OPTIONS
        return other

    @contextmanager
    def running(self, db: Database, job: str, *, copy: bool, cold: bool = False) -> Iterator[Process]:
        mode = {"name": job, "snapshot.mode": "initial" if copy else "no_data"}
        options = source_options(db, job, mode | self._options)
        with ExitStack() as stack:
            if cold:
                worker = Connect(self._bootstrap, jvm=self._jvm)
                stack.callback(worker.close)
                worker.launch(options)
            else:
                worker = self._warm()
                worker.put(job, options)
                stack.callback(worker.call, "DELETE", job)
            yield worker.process


Contender = Walferry | Debezium


def drop_slot(db: Database, name: str) -> None:
    query = (
        "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = %s AND active"
    )
    wait_until(lambda: not db.rows(query, [name]), f"the slot {name} to be released")
    db.execute(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = %s", [name]
    )
