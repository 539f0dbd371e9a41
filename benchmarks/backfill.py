"""A large table is copied again or checked, while another table's changes are timed from commit to read."""

import json
import os
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import psutil

from benchmarks.bench import Bench, Job, peak_megabytes, time_of
from benchmarks.contenders import Walferry
from benchmarks.workloads import ORDERS, Workload
from tests.support.daemon import Pipeline
from tests.support.postgres import Database
from tests.support.process import Process

TRANSACTIONS_PER_SECOND = 100
KEYED = Workload(2_000_000)
KEYLESS = replace(KEYED, columns=ORDERS.replace(" PRIMARY KEY", ""), identity="FULL")
CHECKED = Workload(1_000_000)
OTHER = Job.MARKS[0]
ASKING_SECONDS = 0.1  # asking for the metrics more often would take the daemon's time


class Delays:
    """When each change of the other table was committed, and when it was read."""

    def __init__(self) -> None:
        self.times: list[tuple[float, float]] = []

    def p99(self, began: float, ended: float) -> float:
        """In milliseconds, of the changes that were committed between these times."""
        delays = [(read_at - at) * 1e3 for at, read_at in self.times if began <= at <= ended]
        return statistics.quantiles(delays, n=100, method="inclusive")[98]


def backfill(bench: Bench) -> None:
    """Each copy's rate runs from a quarter of its rows to the last, as the daemon counts them committed."""
    for walferry in bench.walferry():
        for kind, workload in (("keyed", bench.scaled(KEYED)), ("keyless", bench.scaled(KEYLESS))):
            with _copying(bench, walferry, workload, "(id serial PRIMARY KEY)") as (pipeline, job):
                first = _copy_rate(pipeline, workload.rows, 0)
                pipeline.drain()
                again, p99 = _copy_again(bench, pipeline, job, workload.rows)
                figures = {
                    "first copy, rows/s": first,
                    "again, rows/s": again,
                    "again, % of the first": 100 * again / first,
                    "another table's p99, ms": p99,
                    "peak memory, MB": peak_megabytes(pipeline.daemon.pid),
                }
                if kind == "keyed":
                    pipeline.drain()
                    with _slowed(pipeline):
                        rate, p99 = _copy_again(bench, pipeline, job, workload.rows * 3 // 4)
                    figures["on a slow host, rows/s"] = rate
                    figures["on a slow host, another table's p99, ms"] = p99
            for measure, value in figures.items():
                bench.record("backfill", walferry.name, f"{kind}, {measure}", value)


def check_latency(bench: Bench) -> None:
    """One regular check follows another at once, so a whole check lies between the ends of two."""
    workload = bench.scaled(CHECKED)
    for walferry in bench.walferry(verify_every_seconds="0.000001", verify_bytes_per_day=1 << 50):
        # Without a key, the other table takes no turn in the checks.
        with _copying(bench, walferry, workload, "(id serial)") as (pipeline, job):
            _copy_rate(pipeline, workload.rows, 0)
            pipeline.drain()
            with _changing(bench, pipeline, job) as delays:
                began = _next_found_equal(pipeline, time.time())
                ended = _next_found_equal(pipeline, began)
            figures = {
                "the check, s": ended - began,
                "another table's p99, ms": delays.p99(began, ended),
                "peak memory, MB": peak_megabytes(pipeline.daemon.pid),
            }
        for measure, value in figures.items():
            bench.record("check-latency", walferry.name, measure, value)


@contextmanager
def _copying(
    bench: Bench, walferry: Walferry, workload: Workload, other: str
) -> Iterator[tuple[Pipeline, Job]]:
    """A daemon that has begun the first copy. `other` is the other table's list of columns."""
    with bench.database(workload) as db, bench.job(db, bench.job_name(), workload) as job:
        db.execute(f"CREATE TABLE {OTHER} {other}; ALTER TABLE {OTHER} REPLICA IDENTITY FULL")
        workload.fill(db)
        db.execute("VACUUM t0")
        with walferry.pipeline(db, job.name) as pipeline:
            pipeline.launch().wait_state("snapshotting", "streaming")
            yield pipeline, job


def _copy_again(bench: Bench, pipeline: Pipeline, job: Job, rows: int) -> tuple[float, float]:
    """Gives the rate of a backfill until it has copied this many rows, and the other table's p99."""
    earlier = pipeline.daemon.metric("walferry_records_total", op="r")
    with _changing(bench, pipeline, job) as delays:
        asking = pipeline.command("snapshot", "t0")
        assert asking.returncode == 0, asking.stderr
        began, rate = time.time(), _copy_rate(pipeline, rows, earlier)
        ended = time.time()
    return rate, delays.p99(began, ended)


@contextmanager
def _slowed(pipeline: Pipeline) -> Iterator[None]:
    """From now on the daemon has one core, which it shares with a busy loop until the block ends."""
    core = {min(os.sched_getaffinity(0))}
    busy_loop = Process([sys.executable, "-c", "while True: pass"], pipeline.folder / "busy.log")
    try:
        for thread in (busy_loop.pid, *(each.id for each in psutil.Process(pipeline.daemon.pid).threads())):
            with suppress(ProcessLookupError):  # it has just ended
                os.sched_setaffinity(thread, core)
        yield
    finally:
        busy_loop.kill()


def _copy_rate(pipeline: Pipeline, rows: int, earlier: float) -> float:
    def copied() -> float:
        return pipeline.daemon.metric("walferry_records_total", op="r") - earlier

    def reaches(count: int) -> bool:
        time.sleep(ASKING_SECONDS)
        return copied() >= count

    time_of(lambda: reaches(rows // 4), pipeline.daemon)
    began, had = time.perf_counter(), copied()
    return (rows - had) / (time_of(lambda: reaches(rows), pipeline.daemon) - began)


def _next_found_equal(pipeline: Pipeline, after: float) -> float:
    def last_equal() -> float:
        time.sleep(ASKING_SECONDS)
        return pipeline.daemon.metric("walferry_last_equal_timestamp_seconds", table="public.t0")

    time_of(lambda: last_equal() > after, pipeline.daemon)
    return last_equal()


@contextmanager
def _changing(bench: Bench, pipeline: Pipeline, job: Job) -> Iterator[Delays]:
    """Changes the other table steadily. The block ends once all of its changes have been read."""
    stop, delays = threading.Event(), Delays()

    def read() -> None:
        with closing(bench.kafka.consumer({"fetch.wait.max.ms": 500})) as consumer:
            consumer.assign(job.partitions(OTHER))
            while not stop.is_set():
                if message := consumer.poll(0.1):
                    delays.times.append((json.loads(message.value())["source"]["ts_us"] / 1e6, time.time()))

    with ThreadPoolExecutor(2) as pool:
        helpers = [pool.submit(read), pool.submit(_write_steadily, pipeline.db, stop)]
        try:
            time_of(lambda: delays.times, pipeline.daemon)
            yield delays
            ended = time.time()
            time_of(lambda: delays.times[-1][0] > ended, pipeline.daemon)
        finally:
            stop.set()
        for helper in helpers:
            helper.result()


def _write_steadily(db: Database, stop: threading.Event) -> None:
    with db.connect() as connection:
        while not stop.wait(1 / TRANSACTIONS_PER_SECOND):
            connection.execute(f"INSERT INTO {OTHER} DEFAULT VALUES")
