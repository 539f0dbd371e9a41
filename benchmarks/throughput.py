"""Scenarios that measure rates: a backlog in the WAL, and the copy of a table.

A backlog is written once, behind one slot for each contender. Two marker rows in it, after a tenth of its
rows and after the last, bound the time that counts, so no contender's start is part of its rate. The clock
starts when the first marker is written to Kafka and stops when the last is committed.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from benchmarks import walsender
from benchmarks.bench import Bench, Job, peak_megabytes, time_of
from benchmarks.contenders import Contender, Debezium, Release, Walferry, drop_slot
from benchmarks.usage import Usage
from benchmarks.workloads import COPY, SHAPES, STREAM, TOAST_AGAIN_AND_AGAIN, Workload
from tests.support.postgres import Database
from tests.support.registry import schema_registry

FIRST, LAST = Job.MARKS
_ALONE = "alone"  # the slot that is read by no contender
_WALSENDER = "SELECT active_pid FROM pg_replication_slots WHERE slot_name = %s"


class Part(NamedTuple):
    """What one slot holds of a backlog. Each is a count of the changes before that place."""

    start: int
    timed_from: int
    end: int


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
    for result in backlog(bench, bench.scaled(STREAM), bench.contenders()):
        record = partial(bench.record, "stream", result.contender)
        record("rows/s", result.rate)
        if result.megabytes:
            record("CPU per row, µs", result.usage.contender / result.rows * 1e6)
            record("peak memory, MB", result.megabytes)
        _record_busiest_thread(bench, "stream", result)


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
    with filled_database(bench, workload) as db:
        for contender in [*pair, *reversed(pair)] * 4:
            with bench.job(db, bench.job_name(), workload) as job:
                result = timed_copy(db, job, workload, contender)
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
        _record_busiest_thread(bench, name, result)


def _record_busiest_thread(bench: Bench, scenario: str, result: Result) -> None:
    """On machines of their own, the slower of walferry's busiest thread and the walsender sets the rate."""
    if result.contender == Walferry.name and result.usage.walsender:
        ours, theirs = result.usage.busiest_thread, result.usage.walsender
        record = partial(bench.record, scenario, result.contender)
        record("busiest thread's CPU per row, µs", ours / result.rows * 1e6)
        record("its walsender's CPU per row, µs", theirs / result.rows * 1e6)
        record("busiest thread, % of its walsender", 100 * ours / theirs)


def _record_cores(bench: Bench, scenario: str, result: Result) -> None:
    if result.usage:
        for who, seconds in (("itself", result.usage.contender), ("the servers", result.usage.others)):
            measure = f"cores used by {who}{result.note}"
            bench.record(scenario, result.contender, measure, seconds / result.seconds)


def toast(bench: Bench) -> None:
    """Each with the placeholder, which is Debezium's default, and with the value, which is walferry's."""
    peers = [each for each in bench.contenders() if each.name == "debezium-tuned"]
    plain = replace(TOAST_AGAIN_AND_AGAIN, peers_share=0.5)
    for result in backlog(bench, bench.scaled(plain), bench.walferry(unchanged_toast="placeholder") + peers):
        _record_toast(bench, result)
        _record_busiest_thread(bench, "toast-updates", result)
    rereading = bench.walferry(", read again") + [peer.rereading(", read again") for peer in peers]
    fewer = replace(TOAST_AGAIN_AND_AGAIN, rows=640_000, peers_share=0.25)
    for result in backlog(bench, bench.scaled(fewer), rereading, alone=False):
        _record_toast(bench, result)
        _record_cores(bench, "toast-updates", result)


def _record_toast(bench: Bench, result: Result) -> None:
    record = partial(bench.record, "toast-updates", result.contender)
    record(f"rows/s{result.note}", result.rate)
    if result.record_bytes:
        record(f"bytes in a record{result.note}", result.record_bytes)


def registry_format(name: str, bench: Bench) -> None:
    """The stream as Avro or Protobuf."""
    if not bench.walferry():
        return
    with schema_registry() as registry:
        contenders = bench.walferry(format=name, schema_registry_url=registry.url)
        for result in backlog(bench, bench.scaled(STREAM), contenders, alone=False):
            bench.record(name, result.contender, "rows/s", result.rate)
            _record_busiest_thread(bench, name, result)


def ten_times(bench: Bench) -> None:
    for rows in (200_000, 2_000_000):
        workload = bench.scaled(Workload(rows))
        for result in backlog(bench, workload, bench.walferry(), alone=False):
            record = partial(bench.record, "ten-times", result.contender)
            record(f"rows/s, {workload.rows:,} rows", result.rate)
            record(f"peak memory, {workload.rows:,} rows, MB", result.megabytes)


def snapshot(bench: Bench) -> None:
    workload = bench.scaled(COPY)
    with filled_database(bench, workload) as db:
        for contender in bench.contenders():
            with bench.job(db, bench.job_name(), workload) as job:
                result = timed_copy(db, job, workload, contender)
            bench.record("snapshot", contender.name, "rows/s", result.rate)
            _record_cores(bench, "snapshot", result)
            if isinstance(contender, Walferry):  # the JVMs' peaks date from earlier scenarios
                record = partial(bench.record, "snapshot", contender.name)
                record("peak memory, MB", result.megabytes)
                record("busiest thread's CPU per row, µs", result.usage.busiest_thread / result.rows * 1e6)


@contextmanager
def filled_database(bench: Bench, workload: Workload) -> Iterator[Database]:
    with bench.database(workload) as db:
        workload.fill(db)
        db.execute("VACUUM")  # or the first reader would pay for setting the hint bits
        db.execute("CHECKPOINT")
        yield db


def timed_copy(db: Database, job: Job, workload: Workload, contender: Contender) -> Result:
    with contender.running(db, job.name, copy=True) as process:
        time_of(lambda: job.end(committed=False) >= workload.rows // 10, process)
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
    names = [bench.job_name() for _ in contenders]
    parts = {
        name: _last_part(workload, workload.peers_share if isinstance(contender, Debezium) else 1)
        for name, contender in zip(names, contenders, strict=True)
    }
    if alone and "walsender" in bench.chosen:
        parts[_ALONE] = _last_part(workload, 1)
    if not parts:
        return
    with bench.database(workload) as db:
        _write_backlog(db, workload, parts)
        for name, contender in zip(names, contenders, strict=True):
            with bench.job(db, name, workload) as job:
                yield _catch_up(db, job, parts[name], contender)
        if part := parts.get(_ALONE):
            seconds = walsender.seconds_between(db, _ALONE, FIRST.encode(), LAST.encode())
            drop_slot(db, _ALONE)
            yield Result("walsender", "", part.end - part.timed_from, seconds)


def _last_part(workload: Workload, share: float) -> Part:
    start = round(workload.rows * (1 - share))
    return Part(*map(workload.whole, (start, start + (workload.rows - start) // 10, workload.rows)))


def _write_backlog(db: Database, workload: Workload, parts: Mapping[str, Part]) -> None:
    """Each part gets a slot of its name."""
    for mark in Job.MARKS:
        db.execute(f"CREATE TABLE {mark} (id int PRIMARY KEY)")
    for after, last in pairwise(sorted({place for part in parts.values() for place in part})):
        for slot in [name for name, part in parts.items() if part.start == after]:
            db.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [slot])
        if any(part.timed_from == after for part in parts.values()):
            db.execute(f"INSERT INTO {FIRST} VALUES (%s)", [after])
        workload.change(db, after, last)
    db.execute(f"INSERT INTO {LAST} VALUES (1)")
    db.execute("CHECKPOINT")


def _catch_up(db: Database, job: Job, part: Part, contender: Contender) -> Result:
    with contender.running(db, job.name, copy=False) as process:
        start = time_of(lambda: job.end(FIRST, committed=False), process)
        walsender_pid = db.value(_WALSENDER, [job.name])
        before = Usage.of(process, walsender_pid)
        stop = time_of(lambda: job.end(LAST, committed=True), process)
        usage = Usage.of(process, walsender_pid) - before
        megabytes = peak_megabytes(process.pid)
        record_bytes = job.check_arrival(part.end - part.start, process)
    rows = part.end - part.timed_from
    return Result(contender.name, contender.note, rows, stop - start, usage, megabytes, record_bytes)
