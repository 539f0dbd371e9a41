"""walferry with a network between it and the servers, beside walferry with none.

Both go through the same relays, so that the relays' own work is no part of a ratio. Only walferry is at a
distance: the rows are written, and the records read, next to the servers.
"""

import time
from collections.abc import Iterable
from dataclasses import replace

from benchmarks import promptness, throughput
from benchmarks.bench import Bench, cpu_seconds, time_of
from benchmarks.contenders import Walferry
from benchmarks.workloads import COPY, STREAM, TOAST_AGAIN_AND_AGAIN, Workload
from tests.support.daemon import Pipeline
from tests.support.postgres import Database

KAFKA_ROUND_TRIP, POSTGRES_ROUND_TRIP = 0.02, 0.005
TOASTED = replace(TOAST_AGAIN_AND_AGAIN, rows=640_000)
SMALL_TABLES = Workload(300, table_count=300)


class Relayed(Walferry):
    """walferry, reaching both servers through the relays."""

    def __init__(self, bench: Bench, *, is_distant: bool) -> None:
        super().__init__(bench.kafka, "at a distance" if is_distant else "at none")
        self._bench, self._is_distant = bench, is_distant

    def pipeline(self, db: Database, job: str, **settings: object) -> Pipeline:
        kafka, postgres = self._bench.kafka_relay, self._bench.postgres_relay
        kafka.round_trip_seconds = KAFKA_ROUND_TRIP if self._is_distant else 0
        postgres.round_trip_seconds = POSTGRES_ROUND_TRIP if self._is_distant else 0
        return super().pipeline(
            db,
            job,
            postgres_url=db.url.replace(f":{db.server.port}/", f":{postgres.port}/"),
            kafka_bootstrap_servers=f"127.0.0.1:{kafka.port}",
            **settings,
        )


def _far_and_near(bench: Bench) -> list[Relayed]:
    """The distant one goes first, so that a broker that is still getting warm cannot flatter it."""
    if Walferry.name not in bench.chosen:
        return []
    return [Relayed(bench, is_distant=True), Relayed(bench, is_distant=False)]


def stream(bench: Bench) -> None:
    results = throughput.backlog(bench, bench.scaled(STREAM), _far_and_near(bench), alone=False)
    _record_rates(bench, "distant-stream", results)


def toast(bench: Bench) -> None:
    """Each update's large value is read again."""
    results = throughput.backlog(bench, bench.scaled(TOASTED), _far_and_near(bench), alone=False)
    _record_rates(bench, "distant-toast", results)


def first_copy(bench: Bench) -> None:
    if not (pair := _far_and_near(bench)):
        return
    workload, results = bench.scaled(COPY), []
    with throughput.filled_database(bench, workload) as db:
        for walferry in pair:
            with bench.job(db, bench.job_name(), workload) as job:
                results.append(throughput.timed_copy(db, job, workload, walferry))
    _record_rates(bench, "distant-copy", results)


def _record_rates(bench: Bench, scenario: str, results: Iterable[throughput.Result]) -> None:
    rates = []
    for result in results:
        bench.record(scenario, Walferry.name, f"rows/s {result.note}", result.rate)
        bench.record(scenario, Walferry.name, f"timed {result.note}, s", result.seconds)
        rates.append(result.rate)
    if rates:
        bench.record(scenario, Walferry.name, "% of the rate at no distance", 100 * rates[0] / rates[1])


def latency(bench: Bench) -> None:
    p99s = []
    for walferry in _far_and_near(bench):
        percentiles = promptness.delay_percentiles(bench, walferry)
        for rank, delay in percentiles.items():
            bench.record("distant-latency", walferry.name, f"p{rank} {walferry.note}, ms", delay)
        p99s.append(percentiles[99])
    if p99s:
        round_trips = (p99s[0] - p99s[1]) / 1000 / KAFKA_ROUND_TRIP
        bench.record("distant-latency", Walferry.name, "Kafka round trips more at the p99", round_trips)


def small_tables(bench: Bench) -> None:
    """One-row tables: the start, in which walferry makes their topics, then `verify`, then their checks."""
    starts = []
    for walferry in _far_and_near(bench):
        figures = _start_and_compare(bench, walferry)
        for measure, value in figures.items():
            bench.record("distant-tables", walferry.name, f"{walferry.note}, {measure}", value)
        starts.append(figures["start and copy, s"])
    if starts:
        bench.record("distant-tables", Walferry.name, "the start, times as long", starts[0] / starts[1])


def _start_and_compare(bench: Bench, walferry: Relayed) -> dict[str, float]:
    count = bench.scaled(SMALL_TABLES).table_count
    workload = Workload(count, table_count=count)
    with (
        bench.database(workload) as db,
        bench.job(db, bench.job_name(), workload, make_topics=False) as job,
        walferry.pipeline(db, job.name, topic_partitions=workload.partitions) as pipeline,
    ):
        workload.fill(db)
        began, daemon = time.perf_counter(), pipeline.launch()
        daemon.wait_state("streaming")
        pipeline.drain()
        copied = time.perf_counter()
        verdict = pipeline.command("verify")
        verified = time.perf_counter()
        if f"No differences found. Tables judged: {count} of {count}." not in verdict.stdout:
            raise AssertionError(f"verify did not find all topics equal:\n{verdict.stdout}{verdict.stderr}")
        daemon.stop()
        check_seconds, check_cpu = _check_all(pipeline, count)
    return {
        "start and copy, s": copied - began,
        "verify, s": verified - copied,
        "verify, times the start and copy": (verified - copied) / (copied - began),
        "the regular checks, s": check_seconds,
        "the regular checks' CPU, s": check_cpu,
    }


def _check_all(pipeline: Pipeline, count: int) -> tuple[float, float]:
    """The seconds that a daemon takes to check every table once, and its seconds of CPU meanwhile."""
    daemon = pipeline.launch(verify_every_seconds=1, log_level="debug")  # which logs every table

    def has_checked_all() -> bool:
        time.sleep(0.1)
        return len({entry["table"] for entry in daemon.logs("a topic equals its table")}) == count

    daemon.wait_state("streaming")
    began, cpu_before = time.perf_counter(), cpu_seconds(daemon)
    return time_of(has_checked_all, daemon) - began, cpu_seconds(daemon) - cpu_before
