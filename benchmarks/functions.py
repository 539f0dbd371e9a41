"""The CPU time that a step's call takes beyond its function, with no servers."""

import time
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial

from benchmarks.bench import Bench
from benchmarks.formats import ORDER
from tests.support import wire

_ROWS, _RUNS = 2000, 40


def is_shipped(status: str) -> bool:
    return status == "shipped"


def each(total: Decimal, qty: int) -> Decimal:
    return total / qty


_STEPS: dict[str, tuple[str, Callable[[], object]]] = {
    "where": ("where benchmarks.functions:is_shipped", partial(is_shipped, "shipped")),
    "compute": ("compute each=benchmarks.functions:each", partial(each, Decimal("234.56"), 4)),
}


def functions(bench: Bench) -> None:
    for step, micros in call_costs():
        bench.record("functions", "walferry", f"CPU µs a call of {step}, beyond the function", micros)


def call_costs() -> Iterator[tuple[str, float]]:
    """For each step, the microseconds that it adds to a streamed insert, less those of the function."""
    table = wire.table(**{name: kind for name, (kind, _) in ORDER.items()})
    frames = [wire.insert(*(text for _, text in ORDER.values()), lsn=30_000_000 + n) for n in range(_ROWS)]
    jobs: dict[str, Callable[[], object]] = {"none": partial(wire.run, wire.encoder(table), *frames)}
    for name, (step, call) in _STEPS.items():
        jobs[name] = partial(wire.run, wire.encoder(table, transforms=step), *frames)
        jobs[f"{name} alone"] = partial(_repeat, call)
    best = dict.fromkeys(jobs, float("inf"))
    for _ in range(_RUNS):  # the jobs take turns, so that a busy moment slows them alike
        for name, job in jobs.items():
            started = time.process_time()
            job()
            best[name] = min(best[name], time.process_time() - started)
    for name in _STEPS:
        yield name, (best[name] - best["none"] - best[f"{name} alone"]) / _ROWS * 1e6


def _repeat(call: Callable[[], object]) -> None:
    for _ in range(_ROWS):
        call()
