"""Scenarios on a quiet database: the delay of one change, the time to start, and the cost of waiting."""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache

from confluent_kafka import Producer

from benchmarks.bench import Bench, Job, cpu_seconds, time_of
from benchmarks.contenders import Contender
from benchmarks.workloads import ORDER, Workload
from tests.support.postgres import Database

TRANSACTIONS_PER_SECOND = 500
LATENCY_SECONDS = 24  # only the second half counts: until then the JVMs are compiling these paths
WARMING_PRODUCERS, WARMING_TRANSACTIONS = 8, 2500
IDLE_SECONDS = 10
ONE_ROW = Workload(1)


def latency(bench: Bench) -> None:
    for contender in bench.contenders() + bench.walferry(", at-least-once", delivery="at-least-once"):
        for rank, delay in delay_percentiles(bench, contender).items():
            bench.record("latency", contender.name, f"p{rank}{contender.note}, ms", delay)


def delay_percentiles(bench: Bench, contender: Contender) -> dict[int, float]:
    """The p50 and the p99 from commit to read, in milliseconds."""
    _warm_transactions(bench)
    count = max(200, round(TRANSACTIONS_PER_SECOND * LATENCY_SECONDS * bench.scale))
    with bench.database(ONE_ROW) as db, bench.job(db, bench.job_name(), ONE_ROW) as job:
        db.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [job.name])
        ONE_ROW.fill(db)
        with contender.running(db, job.name, copy=False) as process:
            time_of(lambda: job.end(committed=True), process)
            delays = _delays(bench, db, job, count)
            job.check_arrival(count + 1, process)
    percentiles = statistics.quantiles(delays[-len(delays) // 2 :], n=100, method="inclusive")
    return {rank: percentiles[rank - 1] for rank in (50, 99)}


@cache
def _warm_transactions(bench: Bench) -> None:
    """A JVM compiles a method fully after some 15,000 calls, which a pipeline's commits reach in minutes."""
    topic = bench.job_name()
    bench.kafka.create_topic(topic, partitions=3)

    def commit_many(number: int) -> None:
        config = {"transactional.id": f"{topic}.{number}", "retry.backoff.ms": 1, "compression.type": "lz4"}
        producer = Producer(bench.kafka.config | config)
        producer.init_transactions(60)
        for _ in range(round(WARMING_TRANSACTIONS * min(bench.scale, 1))):
            producer.begin_transaction()
            for partition in range(3):
                producer.produce(topic, bytes(300), partition=partition)
            producer.commit_transaction(60)
            time.sleep(0.003)  # for the broker to end it

    with ThreadPoolExecutor(WARMING_PRODUCERS) as pool:
        list(pool.map(commit_many, range(WARMING_PRODUCERS)))


def _delays(bench: Bench, db: Database, job: Job, count: int) -> list[float]:
    """Milliseconds from each commit, by the server's timestamp, to a read_committed consumer."""
    arrivals = []
    with closing(bench.kafka.consumer({"fetch.wait.max.ms": 500})) as consumer, ThreadPoolExecutor(1) as pool:
        consumer.assign(job.partitions())
        consumer.poll(60)  # the row that showed that the contender is up
        writing = pool.submit(write_steadily, db, count)
        while len(arrivals) < count and (message := consumer.poll(60)) is not None:
            arrivals.append((time.time(), message.value()))
        writing.result()
    return [at * 1e3 - json.loads(value)["source"]["ts_us"] / 1e3 for at, value in arrivals]


def write_steadily(db: Database, count: int) -> None:
    insert = f"INSERT INTO t0 SELECT {ORDER.replace('%', '%%')} FROM CAST(%s AS int) n"
    with db.connect() as connection:
        start = time.perf_counter()
        for number in range(count):
            time.sleep(max(0, start + number / TRANSACTIONS_PER_SECOND - time.perf_counter()))
            connection.execute(insert, [number + 2])


def start(bench: Bench) -> None:
    """From a new process, with no slot and no state, to the first committed record."""
    for contender in bench.contenders():
        with bench.database(ONE_ROW) as db, bench.job(db, bench.job_name(), ONE_ROW) as job:
            ONE_ROW.fill(db)
            began = time.perf_counter()
            with contender.running(db, job.name, copy=True, cold=True) as process:
                seconds = time_of(lambda job=job: job.end(committed=True), process) - began
                job.check_arrival(1, process)
        bench.record("start", contender.name, "to the first record, s", seconds)


def idle(bench: Bench) -> None:
    seconds = max(1, IDLE_SECONDS * min(bench.scale, 1))
    with bench.database(ONE_ROW) as db, ExitStack() as stack:
        ONE_ROW.fill(db)
        processes = {}
        for contender in bench.contenders():
            job = stack.enter_context(bench.job(db, bench.job_name(), ONE_ROW))
            processes[contender.name] = stack.enter_context(contender.running(db, job.name, copy=True))
            job.check_arrival(1, processes[contender.name])
        time.sleep(seconds / 3)  # for the work of starting to die down
        before = {name: cpu_seconds(process) for name, process in processes.items()}
        time.sleep(seconds)
        for name, process in processes.items():
            bench.record("idle", name, "% of a core", (cpu_seconds(process) - before[name]) / seconds * 100)
