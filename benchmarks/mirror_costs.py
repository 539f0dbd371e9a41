"""What a mirror costs beside itself: in each target, with a history, as a table grows, and while idle."""

import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks.bench import POLL_SECONDS, Bench, cpu_seconds, peak_megabytes, time_of
from benchmarks.mirror import MirrorSink, routed
from benchmarks.promptness import IDLE_SECONDS
from benchmarks.workloads import Workload
from tests.support.daemon import Pipeline
from tests.support.kafka_proxy import KafkaProxy
from tests.support.mirroring import DuckFile, MirrorProcess
from tests.support.postgres import Database
from tests.support.waiting import wait_until

KEYLESS = Workload(0, "(n int, qty int, note text)", "n, 0, 'note ' || n", identity="FULL")
KEYLESS_ROWS = (100_000, 2_000_000)
KEYLESS_SECONDS = 10
IDLE_TABLES = 20
SETTLING_SECONDS = 12  # a mirror slows its fetches, and the daemon closes connections, only after a while
SUMS = "SELECT count(*), sum(id), sum(qty), sum(total) FROM public.t0"

Target = Database | DuckFile


@dataclass(frozen=True)
class Variant:
    """One way to mirror a pipeline."""

    into_duckdb: bool
    has_history: bool = False

    def __str__(self) -> str:
        database = "DuckDB" if self.into_duckdb else "PostgreSQL"
        return f"{database} with history" if self.has_history else database


def targets(bench: Bench) -> None:
    variants = [Variant(into_duckdb=False), Variant(into_duckdb=True)]
    _load_and_update(bench, "mirror-duckdb", Workload(1_500_000), variants, verifies="first load")


def history_and_verify(bench: Bench) -> None:
    variants = [Variant(duckdb, history) for duckdb in (False, True) for history in (False, True)]
    _load_and_update(bench, "mirror-history", Workload(500_000), variants, verifies="updates")


def _load_and_update(
    bench: Bench, scenario: str, workload: Workload, variants: Sequence[Variant], *, verifies: str
) -> None:
    """Each variant applies a first load, and then an update of each row. A command is measured as a whole.

    `verifies` is the one of those two after which --verify is measured.
    """
    if MirrorSink.name not in bench.chosen:
        return
    workload = bench.scaled(workload)
    with bench.database(workload) as db, routed(bench, MirrorSink(), db) as route, ExitStack() as stack:
        chosen = {each: stack.enter_context(_target(bench, duckdb=each.into_duckdb)) for each in variants}

        def measure(work: str) -> None:
            route.publish()
            for variant, target in chosen.items():
                history = ["--history=t0"] if variant.has_history else []
                commands = {f"{work} into {variant}": ["--until-caught-up", *history]}
                if work == verifies and not history:
                    commands[f"--verify after the {work} into {variant}"] = ["--verify"]
                for what, arguments in commands.items():
                    for unit, value in _command(route.pipeline, target, arguments).items():
                        bench.record(scenario, MirrorSink.name, f"{what}, {unit}", value)
                assert target.rows(SUMS) == db.rows(SUMS)

        workload.fill(db)
        measure("first load")
        replace(workload, update="qty = qty + 1").change(db, 0, workload.rows)
        measure("updates")


@contextmanager
def _target(bench: Bench, *, duckdb: bool) -> Iterator[Target]:
    if duckdb:
        with tempfile.TemporaryDirectory() as folder:
            yield DuckFile(Path(folder) / "mirror.duckdb")
    else:
        target = bench.postgres.create_database()
        yield target
        target.drop()


def _command(pipeline: Pipeline, target: Target, arguments: Sequence[str]) -> dict[str, float]:
    """A server's CPU counts too. Its postmaster is charged with that of each session that has ended."""
    server = pipeline.db.server
    assert server.process
    postmaster = psutil.Process(server.process.pid)

    def has_reaped_sessions() -> bool:
        others = server.admin.rows(
            "SELECT pid FROM pg_stat_activity WHERE application_name <> 'walferry-mirror'"
        )
        return {child.pid for child in postmaster.children()} <= {pid for (pid,) in others}

    def spent() -> tuple[float, float]:
        wait_until(has_reaped_sessions, "the mirror's sessions to end")
        ours, servers = psutil.Process().cpu_times(), postmaster.cpu_times()
        return ours.children_user + ours.children_system, servers.children_user + servers.children_system

    before, start, megabytes = spent(), time.perf_counter(), 0.0
    with MirrorProcess(pipeline, target.url, *arguments) as process:
        while process.running:
            megabytes = max(megabytes, peak_megabytes(process.pid))
            time.sleep(POLL_SECONDS)
        seconds = time.perf_counter() - start
        assert process.wait_exit() == 0, process.output[-3000:]
    mirrors, servers = (after - earlier for after, earlier in zip(spent(), before, strict=True))
    figures = {"s": seconds, "CPU, s": mirrors, "peak memory, MB": megabytes}
    if isinstance(target, Database):
        figures["the target's CPU, s"] = servers
    return figures


def keyless(bench: Bench) -> None:
    """From one update of a table without a key until PostgreSQL shows it, at two sizes of the table."""
    if MirrorSink.name not in bench.chosen:
        return
    for rows in KEYLESS_ROWS:
        workload = bench.scaled(replace(KEYLESS, rows=rows))
        with bench.database(workload) as db, routed(bench, MirrorSink(), db) as route:
            workload.fill(db)
            db.execute("CREATE INDEX ON t0 (n); CREATE TABLE marks (n int PRIMARY KEY)")
            route.pipeline.launch().wait_state("streaming", timeout=900)
            route.pipeline.drain(timeout=900)
            with MirrorProcess(route.pipeline, route.target.url) as mirror:
                time_of(lambda mirror=mirror: mirror.status().get("caught_up"), mirror)
                delays = _keyless_delays(db, route.target, mirror, KEYLESS_SECONDS * min(bench.scale, 1))
        measure = f"one update among {workload.rows:,} rows, p50, ms"
        bench.record("mirror-keyless", MirrorSink.name, measure, statistics.median(delays) * 1000)


def _keyless_delays(db: Database, target: Database, mirror: MirrorProcess, seconds: float) -> list[float]:
    """Each transaction also adds a row to a keyed table, which is cheap to look for."""
    with db.connect() as writer, target.connect() as reader:

        def delay(number: int) -> float:
            start = time.perf_counter()
            writer.execute(f"UPDATE t0 SET qty = 1 WHERE n = {number}; INSERT INTO marks VALUES ({number})")
            while not reader.execute("SELECT FROM marks WHERE n = %s", [number]).rowcount:
                assert mirror.running, mirror.output[-3000:]
                time.sleep(0.002)
            return time.perf_counter() - start

        delay(1)  # it makes the mirror build its index
        delays: list[float] = []
        while sum(delays) < seconds:
            delays.append(delay(2 + len(delays)))
    assert target.value("SELECT sum(qty) FROM t0") == 1 + len(delays)
    return delays


def idle(bench: Bench) -> None:
    """A daemon on a quiet database, and a mirror into each target, whose requests go through a proxy."""
    if MirrorSink.name not in bench.chosen:
        return
    seconds = max(1, IDLE_SECONDS * min(bench.scale, 1))
    workload = Workload(4 * IDLE_TABLES, table_count=IDLE_TABLES)
    with bench.database(workload) as db, routed(bench, MirrorSink(), db) as route, ExitStack() as stack:
        workload.fill(db)
        route.pipeline.start()
        route.pipeline.drain()
        route.target.execute(f"ALTER DATABASE {route.target.name} SET log_statement = 'all'")
        meters = {}
        for name, target in (
            ("PostgreSQL", route.target),
            ("DuckDB", stack.enter_context(_target(bench, duckdb=True))),
        ):
            proxy = stack.enter_context(KafkaProxy(bench.kafka.bootstrap))
            mirror = MirrorProcess(route.pipeline, target.url, kafka_bootstrap_servers=proxy.bootstrap)
            stack.enter_context(mirror)
            time_of(lambda mirror=mirror: mirror.status().get("caught_up"), mirror)
            meters[name] = _IdleMeter(mirror, proxy, target)
        time.sleep(SETTLING_SECONDS)
        before = {name: meter.read() for name, meter in meters.items()}
        time.sleep(seconds)
        for name, meter in meters.items():
            for unit, total in meter.read().items():
                rate = (total - before[name][unit]) / seconds
                bench.record("mirror-idle", MirrorSink.name, f"a mirror into {name}, {unit}", rate)
        sessions = "SELECT count(*) FROM pg_stat_activity WHERE application_name = %s"
        connections = db.value(sessions, [f"walferry:{route.pipeline.name}"])
        bench.record("mirror-idle", MirrorSink.name, "the daemon's connections", connections)


@dataclass(frozen=True)
class _IdleMeter:
    """What a mirror has used so far. A PostgreSQL target logs each of its statements."""

    mirror: MirrorProcess
    proxy: KafkaProxy
    target: Target

    def read(self) -> dict[str, float]:
        totals = {"% of a core": cpu_seconds(self.mirror) * 100, "Kafka requests/s": self.proxy.requests}
        if isinstance(self.target, Database):
            assert self.target.server.process
            totals["statements/s"] = self.target.server.process.output.count("walferry-mirror LOG:")
        return totals
