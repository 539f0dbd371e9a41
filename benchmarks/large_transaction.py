"""One large transaction beside a running daemon: what the source spills, and how long another table waits."""

import itertools
import time
from functools import partial

from benchmarks.bench import Bench, Job, peak_megabytes, time_of
from benchmarks.contenders import Walferry
from benchmarks.workloads import Workload
from tests.support.postgres import Database
from tests.support.waiting import wait_until

FIRST, LAST = Job.MARKS
PACES = {"written at once": None, "written at 150,000 rows/s": 150_000}
_STATEMENTS = 100
_STATISTICS = "SELECT spill_bytes FROM pg_stat_replication_slots WHERE slot_name = %s AND total_txns >= 3"


def large_transaction(bench: Bench) -> None:
    """SKIP_ORIGINS keeps a daemon under protocol 1."""
    workload = bench.scaled(Workload(3_000_000))
    contenders = bench.walferry("protocol 2") + bench.walferry("protocol 1", skip_origins="none")
    for (pace, rate), contender in itertools.product(PACES.items(), contenders):
        for measure, value in _measure(bench, contender, workload, rate).items():
            bench.record(f"large-transaction, {pace}", contender.name, measure.format(contender.note), value)


def _measure(bench: Bench, contender: Walferry, workload: Workload, rate: int | None) -> dict[str, float]:
    with bench.database(workload) as db, bench.job(db, bench.job_name(), workload) as job:
        db.execute(f"CREATE TABLE {FIRST} (id int PRIMARY KEY); CREATE TABLE {LAST} (id int PRIMARY KEY)")
        db.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [job.name])
        with contender.running(db, job.name, copy=False) as process:
            db.execute(f"INSERT INTO {FIRST} VALUES (1)")
            began_at = time_of(partial(job.end, FIRST, committed=True), process)
            _write(db, workload, rate)
            committed_at = time.perf_counter()
            db.execute(f"INSERT INTO {LAST} VALUES (1)")
            first_record_at = time_of(partial(job.end, committed=False), process)
            published_at = time_of(partial(job.end, LAST, committed=True), process)
            [(spilled,)] = wait_until(partial(db.rows, _STATISTICS, [job.name]), "the slot's statistics")
            megabytes = peak_megabytes(process.pid)
            job.check_arrival(workload.rows, process)
    return {
        "writing it, {}, s": committed_at - began_at,
        "spilled by the source, {}, MB": spilled / 1e6,
        "from its commit to its first record, {}, s": first_record_at - committed_at,
        "another table's wait, {}, s": published_at - committed_at,
        "peak memory, {}, MB": megabytes,
    }


def _write(db: Database, workload: Workload, rate: int | None) -> None:
    """One transaction, with no more than `rate` rows in a second."""
    bounds = [workload.rows * number // _STATEMENTS for number in range(_STATEMENTS + 1)]
    with db.connect() as connection, connection.transaction():
        start = time.perf_counter()
        for after, last in itertools.pairwise(bounds):
            if rate:
                time.sleep(max(0, start + after / rate - time.perf_counter()))
            connection.execute(
                f"INSERT INTO t0 SELECT {workload.row} FROM generate_series({after + 1}, {last}) n"
            )
