"""Runs the chosen scenarios on throwaway servers, and prints their figures as a Markdown table."""

import argparse
import os
import platform
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import (
    backfill,
    consumer,
    distance,
    faults,
    functions,
    growth,
    mirror,
    mirror_costs,
    pipelines,
    promptness,
    report,
    throughput,
)
from benchmarks.bench import Bench
from benchmarks.large_transaction import large_transaction
from benchmarks.workloads import SHAPES
from tests.support import debezium, kafka, postgres
from walferry.settings.records import REGISTRY_FORMATS

SCENARIOS = {
    "stream": throughput.stream,
    "snapshot": throughput.snapshot,
    "backfill": backfill.backfill,
    "check-latency": backfill.check_latency,
    "faults": faults.faults,
    "latency": promptness.latency,
    "start": promptness.start,
    "idle": promptness.idle,
    **{name: partial(throughput.registry_format, name) for name in REGISTRY_FORMATS},
    **{name: partial(throughput.shape, name) for name in SHAPES},
    "toast-updates": throughput.toast,
    "ten-times": throughput.ten_times,
    "large-transaction": large_transaction,
    "verify": growth.verify,
    **{f"verify-{name}": partial(growth.verify_registry_format, name) for name in REGISTRY_FORMATS},
    "verify-renamed": growth.verify_renamed,
    "verify-wrapped": growth.verify_wrapped,
    "tables": growth.tables,
    "mirror": mirror.sinks,
    "mirror-history": mirror_costs.history_and_verify,
    "mirror-duckdb": mirror_costs.targets,
    "mirror-keyless": mirror_costs.keyless,
    "mirror-idle": mirror_costs.idle,
    "functions": functions.functions,
    "consumer": consumer.reading,
    "pipelines": pipelines.cpu_per_row,
    "header": throughput.header,
    "distant-stream": distance.stream,
    "distant-copy": distance.first_copy,
    "distant-toast": distance.toast,
    "distant-latency": distance.latency,
    "distant-tables": distance.small_tables,
}
ONLY_IF_NAMED = {
    "release": throughput.release,
    "release-copy": throughput.release_copy,
    "release-tables": growth.release_tables,
    "mirror-large-transaction": mirror.large_transaction,
}
KNOWN = SCENARIOS | ONLY_IF_NAMED


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="`stream` gives CPU per row and peak memory too. `verify --scale 10` checks ten million rows.",
    )
    add = parser.add_argument
    add(
        "scenarios",
        nargs="*",
        metavar="SCENARIO",
        help=f"by default all of: {', '.join(SCENARIOS)}; only if named: {', '.join(ONLY_IF_NAMED)}",
    )
    add("-c", "--contender", action="append", choices=report.CONTENDERS, help="repeatable; by default all")
    add("--scale", type=float, default=1, help="multiplies the numbers of rows")
    add("--runs", type=int, default=1, help="repeats each scenario, and reports each figure's median")
    add("--json", type=Path, default=Path("build/benchmarks.json"), help="where the figures are saved")
    add("--chart", type=Path, help="an SVG file to draw the stream and snapshot rates in")
    add("--saved", action="store_true", help="measure nothing, and report the figures in the JSON file")
    chosen = parser.parse_args()
    if unknown := set(chosen.scenarios) - set(KNOWN):
        parser.error(f"there is no scenario {min(unknown)}; choose from {', '.join(KNOWN)}")
    if not (chosen.scale > 0 and chosen.runs > 0):
        parser.error("--scale and --runs must be above 0")
    return chosen


def measure(chosen: argparse.Namespace) -> None:
    began = time.monotonic()
    run = {
        "machine": f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}",
        "servers": f"PostgreSQL {postgres.MAJOR}, Kafka {kafka.VERSION}, Debezium {debezium.VERSION}",
        "scale": chosen.scale,
    }
    with ExitStack() as cleanup:
        bench = Bench(cleanup, chosen.contender or list(report.CONTENDERS), chosen.scale)
        steps = [(name, KNOWN[name]) for name in chosen.scenarios or SCENARIOS for _ in range(chosen.runs)]
        for name, step in [("warm-up", throughput.warm_up), *steps]:
            print(f"[{time.monotonic() - began:3.0f} s] {name}", file=sys.stderr, flush=True)
            step(bench)
            report.save(chosen.json, run, bench.figures)
    print(f"[{time.monotonic() - began:3.0f} s] {run['machine']}; {run['servers']}\n", file=sys.stderr)


def main() -> None:
    chosen = arguments()
    if not chosen.saved:
        measure(chosen)
    figures = report.medians(report.load(chosen.json))
    print(report.table(figures))
    if chosen.chart:
        chosen.chart.write_text(report.chart(figures))


main()
