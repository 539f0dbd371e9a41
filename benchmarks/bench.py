"""The servers, contenders and figures of one run, and the topics that show a contender's progress."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
from confluent_kafka import OFFSET_BEGINNING, KafkaException, TopicPartition
from confluent_kafka.admin import NewTopic

from benchmarks.contenders import Contender, Debezium, Walferry, drop_slot
from benchmarks.report import Figure
from benchmarks.workloads import Workload
from tests.support.kafka import Kafka, listener_behind
from tests.support.ports import free_port
from tests.support.postgres import Database, Postgres
from tests.support.process import Process
from tests.support.proxy import Relay
from tests.support.waiting import wait_until

POSTGRES_SETTINGS = {
    "autovacuum": "off",
    "shared_buffers": "512MB",
    "max_wal_size": "8GB",
    "checkpoint_timeout": "1d",
}
KAFKA_JVM = ("-Xmx1g", "-XX:+UseParallelGC")
TOPIC_CONFIG = {"max.message.bytes": str(8 << 20)}  # as walferry makes them
POLL_SECONDS = 0.02
PATIENCE_SECONDS = 900


class Bench:
    def __init__(self, cleanup: ExitStack, chosen: Sequence[str], scale: float) -> None:
        self.chosen = chosen
        self.scale = scale
        self.figures: list[Figure] = []
        self.postgres = cleanup.enter_context(Postgres(settings=POSTGRES_SETTINGS))
        self.postgres_relay = cleanup.enter_context(Relay(self.postgres.port))
        self.kafka_relay = cleanup.enter_context(Relay(free_port()))
        self.kafka = cleanup.enter_context(Kafka(properties=listener_behind(self.kafka_relay), jvm=KAFKA_JVM))
        self._numbers = itertools.count()
        self._contenders = [
            Walferry(self.kafka),
            *(Debezium(self.kafka, cleanup, tuned=tuned) for tuned in (True, False)),
        ]

    def contenders(self, *, but: str = "") -> list[Contender]:
        return [each for each in self._contenders if each.name in self.chosen and each.name != but]

    def walferry(self, note: str = "", **settings: object) -> list[Walferry]:
        """walferry with these settings, if it takes part."""
        return [Walferry(self.kafka, note, **settings)] if Walferry.name in self.chosen else []

    def scaled(self, workload: Workload) -> Workload:
        """The workload at this run's scale. Tables are only ever scaled down."""
        tables = max(1, round(workload.table_count * min(self.scale, 1)))
        return replace(workload, rows=max(4 * tables, round(workload.rows * self.scale)), table_count=tables)

    def job_name(self) -> str:
        return f"job{next(self._numbers)}"

    def record(self, scenario: str, contender: str, measure: str, value: float) -> None:
        self.figures.append(Figure(scenario, measure, contender, value))
        print(f"  {scenario}, {measure}, {contender}: {self.figures[-1].text}", file=sys.stderr, flush=True)

    @contextmanager
    def database(self, workload: Workload) -> Iterator[Database]:
        db = self.postgres.create_database()
        workload.create(db)
        yield db
        db.drop()

    @contextmanager
    def job(
        self, db: Database, name: str, workload: Workload, *, make_topics: bool = True
    ) -> Iterator["Job"]:
        """Gives every contender the same topics, and afterwards removes them and the slot."""
        job = Job(self.kafka, name, workload)
        with closing(job):
            if make_topics:
                job.make_topics()
            yield job
        drop_slot(db, name)
        self.kafka.delete_topics([topic for topic in self.kafka.topics() if topic.startswith(f"{name}.")])


class Job:
    """One contender's topics. While the clock runs only their end offsets are read, which costs little."""

    MARKS = ("first_mark", "last_mark")

    def __init__(self, kafka: Kafka, name: str, workload: Workload) -> None:
        self.name = name
        self._kafka = kafka
        self._workload = workload
        self._committed = kafka.consumer()
        self._written = kafka.consumer({"isolation.level": "read_uncommitted"})

    def close(self) -> None:
        self._committed.close()
        self._written.close()

    def topic(self, table: str) -> str:
        return f"{self.name}.public.{table}"

    def partitions(self, table: str = "") -> list[TopicPartition]:
        """Those of a mark's topic, or else of all the workload's."""
        if table:
            return [TopicPartition(self.topic(table), 0)]
        pairs = itertools.product(self._workload.tables, range(self._workload.partitions))
        return [TopicPartition(self.topic(table), number, OFFSET_BEGINNING) for table, number in pairs]

    def make_topics(self) -> None:
        topics = [
            NewTopic(self.topic(table), self._workload.partitions, config=TOPIC_CONFIG)
            for table in self._workload.tables
        ]
        topics += [NewTopic(self.topic(mark), 1, config=TOPIC_CONFIG) for mark in self.MARKS]
        for creation in self._kafka.admin.create_topics(topics, request_timeout=300).values():
            creation.result()
        everywhere = self.partitions() + [each for mark in self.MARKS for each in self.partitions(mark)]
        for partition in everywhere:
            wait_until(lambda where=partition: self._is_served(where), f"a leader for {partition.topic}")

    def end(self, table: str = "", *, committed: bool) -> int:
        consumer = self._committed if committed else self._written
        return sum(consumer.get_watermark_offsets(each, timeout=60)[1] for each in self.partitions(table))

    def check_arrival(self, rows: int, process: Process) -> float:
        """Gives their mean size, if exactly this many are committed, under the right number of keys."""
        keys = set()
        count = size = 0
        with closing(self._kafka.consumer({"enable.partition.eof": True})) as consumer:
            consumer.assign(partitions := self.partitions())
            unfinished = {(each.topic, each.partition) for each in partitions}
            deadline = time.monotonic() + 120
            while (unfinished or count < rows) and time.monotonic() < deadline:
                for message in consumer.consume(10_000, 0.05):
                    if message.error():
                        unfinished.discard((message.topic(), message.partition()))
                    else:
                        count += 1
                        size += len(message)
                        keys.add(hash((message.topic(), message.key())))
                        deadline = time.monotonic() + 120 if count % 10_000 == 0 else deadline
        if count != rows or self._workload.key_count(rows) not in (len(keys), None):
            raise AssertionError(
                f"{rows} rows gave {count} records with {len(keys)} keys:\n{process.output[-3000:]}"
            )
        return size / count

    def _is_served(self, partition: TopicPartition) -> bool:
        try:
            return self._written.get_watermark_offsets(partition, timeout=60) is not None
        except KafkaException:  # the broker has yet to open its log
            return False


def time_of(condition: Callable[[], object], process: Process) -> float:
    """When the condition was first seen to hold."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if not process.running or time.monotonic() > deadline:
            raise ChildProcessError(f"the contender ended, or stalled:\n{process.output[-3000:]}")
        time.sleep(POLL_SECONDS)
    return time.perf_counter()


def cpu_seconds(process: Process) -> float:
    times = psutil.Process(process.pid).cpu_times()
    return times.user + times.system


def peak_megabytes(pid: int) -> float:
    """The most that has been resident, or 0 for a process that has ended."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields.get("VmHWM", "0").split()[0]) / 1024
