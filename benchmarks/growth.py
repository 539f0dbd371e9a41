"""Scenarios for walferry alone, each at two sizes, which show whether its work grows linearly."""

import time
from functools import partial

from benchmarks.bench import PATIENCE_SECONDS, Bench, peak_megabytes
from benchmarks.workloads import Workload
from tests.support.daemon import Pipeline
from tests.support.process import Process


def tables(bench: Bench) -> None:
    """walferry makes the topics, copies four rows of each table, and then streams one more of each."""
    for walferry in bench.walferry():
        for count in (500, 5000):
            workload = bench.scaled(Workload(0, table_count=count))
            count = workload.table_count
            record = partial(bench.record, "tables", walferry.name)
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
                workload.change(db, workload.rows, workload.rows + count)
                pipeline.drain(PATIENCE_SECONDS)
                record(f"start and copy {count:,} tables, s", copied - began)
                record(f"write and stream {count:,} tables, s", time.perf_counter() - copied)
                record(f"peak memory, {count:,} tables, MB", peak_megabytes(daemon.pid))
                job.check_arrival(workload.rows + count, daemon)


def verify(bench: Bench) -> None:
    for walferry in bench.walferry():
        for rows in (100_000, 1_000_000):
            workload = bench.scaled(Workload(rows))
            with (
                bench.database(workload) as db,
                bench.job(db, bench.job_name(), workload) as job,
                walferry.pipeline(db, job.name) as pipeline,
            ):
                workload.fill(db)
                pipeline.launch().wait_state("streaming", timeout=PATIENCE_SECONDS)
                pipeline.drain(PATIENCE_SECONDS)
                pipeline.daemon.stop()
                seconds, megabytes = _verify(pipeline)
            bench.record("verify", walferry.name, f"{workload.rows:,} rows, s", seconds)
            bench.record("verify", walferry.name, f"peak memory, {workload.rows:,} rows, MB", megabytes)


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
