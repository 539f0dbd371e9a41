"""One large transaction beside a running daemon: what the source spills, and how long another table waits."""

import time
from functools import partial

from benchmarks.bench import Bench, Job, peak_megabytes, time_of
from benchmarks.workloads import Workload
from tests.support.waiting import wait_until

FIRST, LAST = Job.MARKS
_STATISTICS = "SELECT spill_bytes FROM pg_stat_replication_slots WHERE slot_name = %s AND total_txns >= 3"


def large_transaction(bench: Bench) -> None:
    """SKIP_ORIGINS keeps a daemon under protocol 1."""
    rows = bench.scaled(Workload(3_000_000)).rows
    workload = Workload(rows)
    for contender in bench.walferry("protocol 2") + bench.walferry("protocol 1", skip_origins="none"):
        with bench.database(workload) as db, bench.job(db, bench.job_name(), workload) as job:
            db.execute(f"CREATE TABLE {FIRST} (id int PRIMARY KEY); CREATE TABLE {LAST} (id int PRIMARY KEY)")
            db.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [job.name])
            with contender.running(db, job.name, copy=False) as process:
                db.execute(f"INSERT INTO {FIRST} VALUES (1)")
                time_of(partial(job.end, FIRST, committed=True), process)
                db.execute(f"INSERT INTO t0 SELECT {workload.row} FROM generate_series(1, {rows}) n")
                committed_at = time.perf_counter()
                db.execute(f"INSERT INTO {LAST} VALUES (1)")
                seconds = time_of(partial(job.end, LAST, committed=True), process) - committed_at
                [(spilled,)] = wait_until(partial(db.rows, _STATISTICS, [job.name]), "the slot's statistics")
                megabytes = peak_megabytes(process.pid)
                job.check_arrival(rows, process)
        record = partial(bench.record, "large-transaction", contender.name)
        record(f"spilled by the source, {contender.note}, MB", spilled / 1e6)
        record(f"another table's wait, {contender.note}, s", seconds)
        record(f"peak memory, {contender.note}, MB", megabytes)
