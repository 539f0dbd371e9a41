"""`walferry mirror` beside Debezium's JDBC sink, each writing the same rows from Kafka into PostgreSQL.

walferry fills the topics for both, in the format that each reads, and is stopped while a rate is measured.
The clock starts at a sink's first write to the target, so neither's start is part of its rate.
"""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import psycopg

from benchmarks import promptness
from benchmarks.bench import Bench, cpu_seconds, peak_megabytes, time_of
from benchmarks.contenders import TUNED_JVM, Walferry
from benchmarks.workloads import ORDERS, Workload
from tests.support.daemon import Pipeline
from tests.support.debezium import JSON_CONVERTER, Connect, sink_plugin
from tests.support.mirroring import MirrorProcess
from tests.support.postgres import Database
from tests.support.process import Process

ROWS = Workload(250_000)
QUIET_TABLES = 20
LATENCY_SECONDS = 12
FIRST_WRITE_BYTES = 100_000  # of WAL, which is more than creating the tables takes
CHECKSUM = "SELECT count(*), sum(hashtext(concat_ws(' ', id, total, note, ref, created_at, qty))) FROM t0"
SINK_OPTIONS = {
    "connector.class": "io.debezium.connector.jdbc.JdbcSinkConnector",
    "connection.username": "postgres",
    "connection.password": "unused",
    "insert.mode": "upsert",
    "primary.key.mode": "record_key",
    "delete.enabled": "true",
    "collection.name.format": "t0",
    **{f"{side}.converter": JSON_CONVERTER for side in ("key", "value")},
    "consumer.override.isolation.level": "read_committed",
    # The tuning
    "tasks.max": "3",
    "batch.size": "5000",
    "use.reduction.buffer": "true",
    "dialect.postgres.unnest.insert.enabled": "true",
    "consumer.override.max.poll.records": "5000",
    "consumer.override.max.partition.fetch.bytes": str(8 << 20),
}


class MirrorSink:
    name = Walferry.name
    settings = (("consumer_metadata", "true"),)

    def prepare(self, target: Database) -> None:
        """It creates its own tables."""

    @contextmanager
    def running(self, pipeline: Pipeline, target: Database) -> Iterator[Process]:
        with MirrorProcess(pipeline, target.url) as process:
            yield process


class JdbcSink:
    name = "debezium-tuned"
    settings = (("compat", "debezium"), ("format", "json-with-schema"))

    def __init__(self, worker: Connect) -> None:
        self._worker = worker

    def prepare(self, target: Database) -> None:
        """With the source's types, as the mirror's table has them."""
        target.execute(f"CREATE TABLE t0 {ORDERS}")

    @contextmanager
    def running(self, pipeline: Pipeline, target: Database) -> Iterator[Process]:
        url = f"jdbc:postgresql://127.0.0.1:{target.server.port}/{target.name}?reWriteBatchedInserts=true"
        self._worker.put(target.name, SINK_OPTIONS | {"topics": pipeline.topic("t0"), "connection.url": url})
        try:
            yield self._worker.process
        finally:
            self._worker.call("DELETE", target.name)


Sink = MirrorSink | JdbcSink


@dataclass(frozen=True)
class Route:
    """A sink, with the pipeline that feeds it and the database that it writes to."""

    sink: Sink
    pipeline: Pipeline
    target: Database

    def publish(self) -> None:
        self.pipeline.launch().wait_state("streaming", timeout=900)
        self.pipeline.drain(timeout=900)
        self.pipeline.daemon.stop()


def sinks(bench: Bench) -> None:
    workload = bench.scaled(ROWS)
    with ExitStack() as stack:
        chosen: list[Sink] = [MirrorSink()] if MirrorSink.name in bench.chosen else []
        if JdbcSink.name in bench.chosen:
            worker = Connect(bench.kafka.bootstrap, jvm=TUNED_JVM, plugins=[sink_plugin()])
            chosen.append(JdbcSink(stack.enter_context(worker)))
        db = stack.enter_context(bench.database(workload))
        workload.fill(db)
        routes = [stack.enter_context(routed(bench, sink, db)) for sink in chosen]
        for route in routes:
            route.publish()
            if isinstance(route.sink, JdbcSink):  # once unreported, for the JVM to compile its hot paths
                with _target(bench, route.sink) as scratch:
                    _catch_up(replace(route, target=scratch), workload.rows)
            _record(bench, "first load", route, workload.rows)
        replace(workload, update="qty = qty + 1").change(db, 0, workload.rows)
        for route in routes:
            route.publish()
            _record(bench, "updates", route, workload.rows)
        for sink in chosen:
            _latency(bench, sink)


def large_transaction(bench: Bench) -> None:
    if MirrorSink.name not in bench.chosen:
        return
    workload = bench.scaled(Workload(5_000_000))
    with bench.database(workload) as db, routed(bench, MirrorSink(), db) as route:
        route.publish()
        db.execute(f"INSERT INTO t0 SELECT {workload.row} FROM generate_series(1, {workload.rows}) n")
        route.publish()
        _record(bench, f"one transaction of {workload.rows:,} rows", route, workload.rows)


@contextmanager
def _target(bench: Bench, sink: Sink) -> Iterator[Database]:
    target = bench.postgres.create_database()
    sink.prepare(target)
    yield target
    target.drop()


@contextmanager
def routed(bench: Bench, sink: Sink, db: Database) -> Iterator[Route]:
    feeding = Walferry(bench.kafka, topic_partitions=3, **dict(sink.settings))
    with _target(bench, sink) as target, feeding.pipeline(db, bench.job_name()) as pipeline:
        yield Route(sink, pipeline, target)
    bench.kafka.delete_topics(
        [topic for topic in bench.kafka.topics() if topic.startswith(f"{pipeline.name}.")]
    )


def _record(bench: Bench, what: str, route: Route, rows: int) -> None:
    seconds, cpu, megabytes = _catch_up(route, rows)
    bench.record("mirror", route.sink.name, f"{what}, rows/s", rows / seconds)
    bench.record("mirror", route.sink.name, f"{what}, CPU per row, µs", cpu / rows * 1e6)
    bench.record("mirror", route.sink.name, f"{what}, peak memory, MB", megabytes)


def _catch_up(route: Route, rows: int) -> tuple[float, float, float]:
    """Gives the seconds, the sink's own seconds of CPU, and its peak memory."""
    source = route.pipeline.db
    # The newest rows lie at the end of every partition, and only a closed range is cheap to look for.
    newest = f"{CHECKSUM} WHERE id BETWEEN {rows - 99} AND {rows}"
    expected = {query: source.rows(query) for query in (newest, CHECKSUM)}
    source.execute("CHECKPOINT")
    written = f"SELECT pg_current_wal_insert_lsn() - '{source.value('SELECT pg_current_wal_insert_lsn()')}'"
    with route.target.connect() as target, route.sink.running(route.pipeline, route.target) as process:
        start = time_of(lambda: _rows(target, written)[0][0] > FIRST_WRITE_BYTES, process)
        cpu_before, deadline = cpu_seconds(process), time.monotonic() + 900
        while True:
            stop = time_of(lambda: _rows(target, newest) == expected[newest], process)
            cpu = cpu_seconds(process) - cpu_before
            if _rows(target, CHECKSUM) == expected[CHECKSUM]:
                return stop - start, cpu, peak_megabytes(process.pid)
            if time.monotonic() > deadline:
                raise AssertionError(f"the target differs from the source:\n{process.output[-3000:]}")


def _rows(target: psycopg.Connection, query: str) -> list[tuple]:
    try:
        return target.execute(query, prepare=False).fetchall()
    except psycopg.errors.UndefinedTable:  # the mirror has not created it yet
        return []


def _latency(bench: Bench, sink: Sink) -> None:
    """From the start of each one-row transaction in the source until a reader of the target sees the row."""
    count = max(200, round(promptness.TRANSACTIONS_PER_SECOND * LATENCY_SECONDS * min(bench.scale, 1)))
    with bench.database(Workload(1, table_count=1 + QUIET_TABLES)) as db, routed(bench, sink, db) as route:
        promptness.ONE_ROW.fill(db)
        route.pipeline.start()
        with sink.running(route.pipeline, route.target) as process, route.target.connect() as target:
            time_of(lambda: _rows(target, "SELECT FROM t0"), process)
            delays: dict[int, float] = {1: 0}
            with ThreadPoolExecutor(1) as pool:
                writing, complete = pool.submit(promptness.write_steadily, db, count), 1

                def has_all() -> bool:
                    nonlocal complete
                    age = "extract(epoch FROM clock_timestamp() - created_at)::float8 * 1000"
                    for number, delay in _rows(target, f"SELECT id, {age} FROM t0 WHERE id > {complete}"):
                        delays.setdefault(number, delay)
                    while complete + 1 in delays:
                        complete += 1
                    return complete > count

                time_of(has_all, process)
                writing.result()
    later = [delay for number, delay in delays.items() if number > count // 3]
    percentiles = statistics.quantiles(later, n=100, method="inclusive")
    for rank in (50, 99):
        bench.record("mirror", sink.name, f"commit to visible, p{rank}, ms", percentiles[rank - 1])
