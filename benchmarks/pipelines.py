"""What splitting four tables over several pipelines costs: the CPU time for a row, summed over them."""

from contextlib import ExitStack

import psutil

from benchmarks.bench import Bench
from benchmarks.contenders import drop_slot
from benchmarks.workloads import Workload
from tests.support.daemon import Pipeline
from tests.support.postgres import Database

TABLES = 4
_WALSENDER = "SELECT active_pid FROM pg_replication_slots WHERE slot_name = %s"


def cpu_per_row(bench: Bench) -> None:
    if not bench.walferry():
        return
    workload = Workload(bench.scaled(Workload(1_000_000)).rows, table_count=TABLES)
    for count in (1, 2, 4):
        with bench.database(workload) as db, ExitStack() as cleanup:
            pipelines = [
                _start(bench, db, workload.tables[number::count], cleanup) for number in range(count)
            ]
            spent = _catch_up(db, workload, pipelines)
            published = sum(each.daemon.metric("walferry_records_total") for each in pipelines)
            if published != workload.rows:
                raise AssertionError(f"{workload.rows} rows gave {published} records")
        for who, seconds in spent.items():
            measure = f"CPU per row of the {who}, {count} in all, µs"
            bench.record("pipelines", "walferry", measure, seconds / workload.rows * 1e6)


def _start(bench: Bench, db: Database, tables: list[str], cleanup: ExitStack) -> Pipeline:
    pipeline = Pipeline(db, bench.kafka, bench.job_name(), check_seconds=None, snapshot="never")
    cleanup.callback(drop_slot, db, pipeline.slot)
    cleanup.enter_context(pipeline)
    pipeline.publish(f"FOR TABLE {', '.join(tables)}")
    pipeline.start()
    return pipeline


def _catch_up(db: Database, workload: Workload, pipelines: list[Pipeline]) -> dict[str, float]:
    """The daemons are frozen while the rows are written, so that they then work off a backlog."""
    pids = {
        "daemons": [each.daemon.pid for each in pipelines],
        "walsenders": [db.value(_WALSENDER, [each.slot]) for each in pipelines],
    }
    before = {who: _cpu_seconds(each) for who, each in pids.items()}
    for pipeline in pipelines:
        pipeline.daemon.freeze()
    workload.fill(db)
    for pipeline in pipelines:
        pipeline.daemon.thaw()
    for pipeline in pipelines:
        pipeline.drain()
    return {who: _cpu_seconds(each) - before[who] for who, each in pids.items()}


def _cpu_seconds(pids: list[int]) -> float:
    times = [psutil.Process(pid).cpu_times() for pid in pids]
    return sum(each.user + each.system for each in times)
