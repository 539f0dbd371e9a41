"""The `verify` command."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from walferry.cli.copies import ask_daemon
from walferry.cli.session import open_servers
from walferry.cli.status import AsJson
from walferry.cli.terminal import progress_bar, say, show_table
from walferry.errors import SetupError
from walferry.kafka.requests import Request
from walferry.kafka.state import read_checkpoint
from walferry.pipeline.commands.verification import Report, verify_table
from walferry.pipeline.planning import carried_tables, named_tables
from walferry.pipeline.servers import Servers


def verify(
    tables: Annotated[list[str] | None, typer.Argument(metavar="[TABLE]...", help="By default, all.")] = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Have the daemon republish the keys that differ, and look again.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Compare topics with the live tables, and exit 1 if they differ."""
    with open_servers() as servers:
        reports = _verify(servers, tables or [])
        differing = [report for report in reports if report.missing or report.stale or report.extra]
        repaired = _repair(servers, [report.table for report in differing]) if repair and differing else []
    remaining = {report.table: report for report in (*reports, *repaired)}.values()
    equal = not any(report.differs for report in remaining)
    if as_json:
        found = {"tables": list(map(asdict, reports)), "after_repair": list(map(asdict, repaired))}
        say(json.dumps({"equal": equal, **found}, indent=2))
    else:
        _show(reports)
        if repaired:
            say("\nAfter the repair:")
            _show(repaired)
        judged = sum(report.judged for report in remaining)
        verdict = "No differences" if equal else "Differences"
        say(f"\n{verdict} found. Tables judged: {judged} of {len(reports)}.")
    if not equal:
        raise typer.Exit(1)


def _verify(servers: Servers, names: list[str]) -> list[Report]:
    catalog, plans = carried_tables(servers)
    sources = named_tables(catalog.tables, names) if names else catalog.tables.values()
    checkpoint = read_checkpoint(servers.clients)
    with progress_bar() as show:
        return [
            verify_table(
                servers, each, plans[each.table.oid], checkpoint, partial(_label, show, str(each.table))
            )
            for each in sources
        ]


def _label(show: Callable[[str, float], None], table: str, phase: str, ratio: float) -> None:
    show(f"{table}: {phase}", ratio)


def _repair(servers: Servers, names: list[str]) -> list[Report]:
    if not (slot := servers.slot()) or slot.active_pid is None:
        raise SetupError(
            f"{', '.join(names)} cannot be repaired, as no daemon is streaming",
            why="Only the daemon writes to its topics.",
            fix="start `walferry run`, or leave out --repair to see the differences",
        )
    ask_daemon(servers, Request(action="repair", tables=names), wait=True)
    return _verify(servers, names)


def _show(reports: list[Report]) -> None:
    show_table(
        ("table", "rows", "missing", "stale", "extra"),
        (
            (each.table, *((each.rows, each.missing, each.stale, each.extra) if each.judged else "----"))
            for each in reports
        ),
    )
    for report in reports:
        for kind, keys in report.examples.items():
            say(f"{report.table}: {kind}, for example {', '.join(keys)}")
        for note in report.notes:
            say(f"{report.table}: {note}")
