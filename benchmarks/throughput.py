"""Scenarios that measure rates: a backlog in the WAL, and the copy of a table.

A backlog is written once, behind one slot for each contender. Two marker rows in it, after a quarter of the
rows and after the last, bound the time that counts, so no contender's start is part of its rate. The clock
starts when the first marker is written to Kafka and stops when the last is committed.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from benchmarks import walsender
from benchmarks.bench import Bench, Job, peak_megabytes, time_of
from benchmarks.contenders import Contender, Release, Walferry, drop_slot
from benchmarks.usage import Usage
from benchmarks.workloads import SHAPES, TOAST_UPDATES, Workload
from tests.support.postgres import Database
from tests.support.registry import schema_registry

FIRST, LAST = Job.MARKS


@dataclass(frozen=True)
class Result:
    contender: str
    note: str
    rows: int
    seconds: float
    usage: Usage | None = None
    megabytes: float = 0
    record_bytes: float = 0

    @property
    def rate(self) -> float:
        return self.rows / self.seconds


def warm_up(bench: Bench) -> None:
    """Has the broker's and Debezium's JVMs compile their hot paths. It is not reported."""
    rows = max(4, round(200_000 * min(bench.scale, 1)))
    list(backlog(bench, Workload(rows), bench.contenders(), alone=False))
    # The broker's code for transactions runs for walferry alone, and so takes longer to get warm.
    list(backlog(bench, Workload(3 * rows), bench.walferry() * 2, alone=False))


def stream(bench: Bench) -> None:
    for result in backlog(bench, bench.scaled(Workload(1_000_000)), bench.contenders()):
        record = partial(bench.record, "stream", result.contender)
        record("rows/s", result.rate)
        if result.megabytes:
            record("CPU per row, µs", result.usage.contender / result.rows * 1e6)
            record("peak memory, MB", result.megabytes)


def release(bench: Bench) -> None:
    """The stream's rate beside the latest release's."""
    if present := bench.walferry("this version"):
        _take_turns(bench, "release", [*present, Release(bench.kafka, "the release")])


def release_copy(bench: Bench) -> None:
    """The first copy's rate beside the latest release's, in eight turns each."""
    if not (present := bench.walferry("this version")):
        return
    pair = [*present, Release(bench.kafka, "the release")]
    workload = bench.scaled(Workload(1_000_000))
    with _filled_database(bench, workload) as db:
        for contender in [*pair, *reversed(pair)] * 4:
            with bench.job(db, bench.job_name(), workload) as job:
                result = _copy(db, job, workload, contender)
            bench.record("release-copy", result.contender, f"rows/s, {result.note}", result.rate)


def header(bench: Bench) -> None:
    """The stream's rate without and with the header that the mirror needs."""
    if without := bench.walferry("without the header"):
        _take_turns(bench, "header", without + bench.walferry("with the header", consumer_metadata="true"))


def _take_turns(bench: Bench, scenario: str, pair: Sequence[Contender]) -> None:
    """Two runs can differ by more than the pair does. So each has eight turns, and medians count."""
    for result in backlog(bench, bench.scaled(Workload(600_000)), [*pair, *reversed(pair)] * 4, alone=False):
        record = partial(bench.record, scenario, result.contender)
        record(f"rows/s, {result.note}", result.rate)
        record(f"CPU per row, {result.note}, µs", result.usage.contender / result.rows * 1e6)


def shape(name: str, bench: Bench) -> None:
    for result in backlog(bench, bench.scaled(SHAPES[name]), bench.contenders(but="debezium-defaults")):
        bench.record(name, result.contender, "rows/s", result.rate)
        _record_cores(bench, name, result)


def _record_cores(bench: Bench, scenario: str, result: Result) -> None:
    if result.usage:
        for who, seconds in (("itself", result.usage.contender), ("the servers", result.usage.others)):
            measure = f"cores used by {who}{result.note}"
            bench.record(scenario, result.contender, measure, seconds / result.seconds)


def toast(bench: Bench) -> None:
    """Each with the placeholder, which is Debezium's default, and with the value, which is walferry's."""
    peers = [each for each in bench.contenders() if each.name == "debezium-tuned"]
    contenders = [*bench.walferry(unchanged_toast="placeholder"), *peers, *bench.walferry(", read again")]
    contenders += [peer.rereading(", read again") for peer in peers]
    for result in backlog(bench, bench.scaled(TOAST_UPDATES), contenders):
        record = partial(bench.record, "toast-updates", result.contender)
        record(f"rows/s{result.note}", result.rate)
        if result.record_bytes:
            record(f"bytes in a record{result.note}", result.record_bytes)
        if result.note:
            _record_cores(bench, "toast-updates", result)


def registry_format(name: str, bench: Bench) -> None:
    """The stream's rate as Avro or Protobuf, beside its rate as JSON."""
    if not bench.walferry():
        return
    with schema_registry() as registry:
        contenders = bench.walferry("JSON") + bench.walferry(
            name.title(), format=name, schema_registry_url=registry.url
        )
        for result in backlog(bench, bench.scaled(Workload(400_000)), contenders, alone=False):
            bench.record(name, result.contender, f"rows/s as {result.note}", result.rate)


def ten_times(bench: Bench) -> None:
    for rows in (200_000, 2_000_000):
        workload = bench.scaled(Workload(rows))
        for result in backlog(bench, workload, bench.walferry(), alone=False):
            record = partial(bench.record, "ten-times", result.contender)
            record(f"rows/s, {workload.rows:,} rows", result.rate)
            record(f"peak memory, {workload.rows:,} rows, MB", result.megabytes)


def snapshot(bench: Bench) -> None:
    workload = bench.scaled(Workload(1_000_000))
    with _filled_database(bench, workload) as db:
        for contender in bench.contenders():
            with bench.job(db, bench.job_name(), workload) as job:
                result = _copy(db, job, workload, contender)
            bench.record("snapshot", contender.name, "rows/s", result.rate)
            _record_cores(bench, "snapshot", result)
            if isinstance(contender, Walferry):  # the JVMs' peaks date from earlier scenarios
                record = partial(bench.record, "snapshot", contender.name)
                record("peak memory, MB", result.megabytes)
                record(
                    "busiest thread's CPU per row, µs", max(result.usage.threads.values()) / result.rows * 1e6
                )


@contextmanager
def _filled_database(bench: Bench, workload: Workload) -> Iterator[Database]:
    with bench.database(workload) as db:
        workload.fill(db)
        db.execute("VACUUM")  # or the first reader would pay for setting the hint bits
        db.execute("CHECKPOINT")
        yield db


def _copy(db: Database, job: Job, workload: Workload, contender: Contender) -> Result:
    with contender.running(db, job.name, copy=True) as process:
        time_of(lambda: job.end(committed=False) >= workload.rows // 4, process)
        done = job.end(committed=False)
        start, before = time_of(lambda: True, process), Usage.of(process)
        stop = time_of(lambda: job.end(committed=True) >= workload.rows, process)
        usage = Usage.of(process) - before
        megabytes = peak_megabytes(process.pid)
        job.check_arrival(workload.rows, process)
    return Result(
        contender.name, contender.note, max(0, workload.rows - done), stop - start, usage, megabytes
    )


def backlog(
    bench: Bench, workload: Workload, contenders: Sequence[Contender], *, alone: bool = True
) -> Iterator[Result]:
    bare_slots = ["before", "after"] if alone and "walsender" in bench.chosen else []
    if not contenders and not bare_slots:
        return
    names = [bench.job_name() for _ in contenders]
    quarter = workload.rows // 4
    with bench.database(workload) as db:
        for mark in Job.MARKS:
            db.execute(f"CREATE TABLE {mark} (id int PRIMARY KEY)")
        for slot in [*names, *bare_slots]:
            db.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [slot])
        for mark, after, last in ((FIRST, 0, quarter), (LAST, quarter, workload.rows)):
            workload.change(db, after, last)
            db.execute(f"INSERT INTO {mark} VALUES (1)")
        db.execute("CHECKPOINT")

        seconds = [_decode(db, slot) for slot in bare_slots[:1]]
        for name, contender in zip(names, contenders, strict=True):
            with bench.job(db, name, workload) as job:
                yield _catch_up(db, job, workload, contender)
        seconds += [_decode(db, slot) for slot in bare_slots[1:]]
        if seconds:  # a ceiling should not be lowered by a bad moment
            yield Result("walsender", "", workload.rows - quarter, min(seconds))


def _decode(db: Database, slot: str) -> float:
    seconds = walsender.seconds_between(db, slot, FIRST.encode(), LAST.encode())
    drop_slot(db, slot)
    return seconds


def _catch_up(db: Database, job: Job, workload: Workload, contender: Contender) -> Result:
    with contender.running(db, job.name, copy=False) as process:
        start = time_of(lambda: job.end(FIRST, committed=False), process)
        before = Usage.of(process)
        stop = time_of(lambda: job.end(LAST, committed=True), process)
        usage = Usage.of(process) - before
        megabytes = peak_megabytes(process.pid)
        record_bytes = job.check_arrival(workload.rows, process)
    rows = workload.rows - workload.rows // 4
    return Result(contender.name, contender.note, rows, stop - start, usage, megabytes, record_bytes)
