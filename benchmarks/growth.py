"""Scenarios for walferry alone, which show at several sizes whether its work grows linearly."""

import time
from datetime import datetime
from functools import partial

from benchmarks.bench import PATIENCE_SECONDS, Bench, peak_megabytes, time_of
from benchmarks.contenders import Release, Walferry
from benchmarks.workloads import Workload
from tests.support.daemon import Pipeline
from tests.support.process import Process
from tests.support.registry import schema_registry


def tables(bench: Bench) -> None:
    for walferry in bench.walferry():
        for count in (500, 5000):
            _record_tables(bench, "tables", walferry, count)


def release_tables(bench: Bench) -> None:
    """5,000 tables, beside the latest release."""
    if present := bench.walferry(", this version"):
        for walferry in (*present, Release(bench.kafka, ", the release")):
            _record_tables(bench, "release-tables", walferry, 5000)


def _record_tables(bench: Bench, scenario: str, walferry: Walferry, count: int) -> None:
    """walferry makes the topics, copies four rows of each table, and then streams one more of each."""
    workload = bench.scaled(Workload(0, table_count=count))
    record = partial(bench.record, scenario, walferry.name)
    subject = f"{workload.table_count:,} tables{walferry.note}"
    with (
        bench.database(workload) as db,
        bench.job(db, bench.job_name(), workload, make_topics=False) as job,
        walferry.pipeline(db, job.name, topic_partitions=workload.partitions) as pipeline,
    ):
        workload.fill(db)
        began = time.perf_counter()
        daemon = pipeline.launch()
        daemon.wait_state("streaming", timeout=PATIENCE_SECONDS)
        pipeline.drain(PATIENCE_SECONDS)
        copied = time.perf_counter()
        workload.change(db, workload.rows, workload.rows + workload.table_count)
        pipeline.drain(PATIENCE_SECONDS)
        record(f"start and copy {subject}, s", copied - began)
        record(f"write and stream {subject}, s", time.perf_counter() - copied)
        record(f"peak memory, {subject}, MB", peak_megabytes(daemon.pid))
        job.check_arrival(workload.rows + workload.table_count, daemon)


def verify(bench: Bench) -> None:
    _record_comparisons(bench, "verify")


def verify_registry_format(name: str, bench: Bench) -> None:
    if bench.walferry():
        with schema_registry() as registry:
            _record_comparisons(bench, f"verify-{name}", format=name, schema_registry_url=registry.url)


def verify_renamed(bench: Bench) -> None:
    _record_comparisons(bench, "verify-renamed", transforms="rename qty=quantity")


def verify_wrapped(bench: Bench) -> None:
    """The row lies inside another field, and the field that marks a delete follows it."""
    _record_comparisons(bench, "verify-wrapped", 3_000_000, transforms="wrap event")


def _record_comparisons(bench: Bench, scenario: str, rows: int = 1_000_000, **settings: object) -> None:
    workload = bench.scaled(Workload(rows))
    for walferry in bench.walferry("", **settings):
        for measure, value in _copy_and_compare(bench, walferry, workload).items():
            bench.record(scenario, walferry.name, f"{workload.rows:,} rows, {measure}", value)


def _copy_and_compare(bench: Bench, walferry: Walferry, workload: Workload) -> dict[str, float]:
    """The copy and `verify` are each timed from the start of their process."""
    with (
        bench.database(workload) as db,
        bench.job(db, bench.job_name(), workload) as job,
        walferry.pipeline(db, job.name) as pipeline,
    ):
        workload.fill(db)
        db.execute("VACUUM")  # or the first reader would pay for setting the hint bits
        db.execute("CHECKPOINT")
        began, daemon = time.perf_counter(), pipeline.launch()
        copy_seconds = time_of(lambda: job.end(committed=True) >= workload.rows, daemon) - began
        pipeline.drain(PATIENCE_SECONDS)
        copy_megabytes = peak_megabytes(daemon.pid)
        sweep_seconds = _sweep(pipeline)
        daemon.stop()
        seconds, megabytes = _verify(pipeline)
    return {
        "the copy, s": copy_seconds,
        "the daemon's comparison, s": sweep_seconds,
        "verify, s": seconds,
        "the copy's peak memory, MB": copy_megabytes,
        "verify's peak memory, MB": megabytes,
    }


def _sweep(pipeline: Pipeline) -> float:
    """How long the daemon compares the table after a migration that leaves each value as it was."""
    pipeline.db.execute("ALTER TABLE t0 ALTER qty TYPE int")
    daemon = pipeline.daemon
    time_of(lambda: daemon.logs("swept a table"), daemon)
    [began] = daemon.logs("looking for rows that differ") + daemon.logs("sweeping a table")
    began_at, ended_at = (
        datetime.fromisoformat(each["timestamp"]) for each in (began, *daemon.logs("swept a"))
    )
    return (ended_at - began_at).total_seconds()


def _verify(pipeline: Pipeline) -> tuple[float, float]:
    peaks = []

    def has_ended() -> bool:
        if running := process.running:
            peaks.append(peak_megabytes(process.pid))
        return not running

    began = time.perf_counter()
    process = Process(
        [*pipeline.program, "verify"], pipeline.folder / "verify.log", env=pipeline.environment()
    )
    process.wait_until(has_ended, "verify to end", 4 * PATIENCE_SECONDS)
    seconds = time.perf_counter() - began
    if process.wait_exit():
        raise AssertionError(f"verify did not find the topic equal to its table:\n{process.output[-3000:]}")
    return seconds, max(peaks)
