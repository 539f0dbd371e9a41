"""The `verify` command."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from walferry.cli.requests import ask_daemon, is_streaming
from walferry.cli.session import open_servers
from walferry.cli.status import AsJson
from walferry.cli.terminal import progress_bar, say, show_table
from walferry.errors import SetupError
from walferry.pipeline.commands.verification import Report, check_settings_agree, verify_tables
from walferry.pipeline.requests import Request
from walferry.pipeline.servers import Servers
from walferry.pipeline.servers.planning import carried_tables, named_oids
from walferry.state.reader import read_checkpoint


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
        differing = [report for report in reports if report.differs]
        repaired = _repair(servers, differing) if repair and differing else []
        _vouch(servers, [report for report in reports if report.judged and not report.differs])
    remaining = {report.table: report for report in (*reports, *repaired)}.values()
    differs, judged = any(report.differs for report in remaining), sum(report.judged for report in remaining)
    # It is no success if a table that the user named could not be judged, or if no table at all could.
    is_unanswered = judged < len(reports) if tables else not judged
    if as_json:
        found = {"tables": list(map(asdict, reports)), "after_repair": list(map(asdict, repaired))}
        say(json.dumps({"equal": None if is_unanswered and not differs else not differs, **found}, indent=2))
    else:
        _show(reports)
        if repaired:
            say("\nAfter the repair:")
            _show(repaired)
        if differs:
            verdict = "Differences found"
        elif is_unanswered:
            verdict = "Not judged"
        elif judged < len(reports):
            verdict = "No differences found in the tables that were judged"
        else:
            verdict = "No differences found"
        say(f"\n{verdict}. Tables judged: {judged} of {len(reports)}.")
    if differs or is_unanswered:
        raise typer.Exit(1 if differs else SetupError.exit_code)


def _verify(servers: Servers, names: list[str]) -> list[Report]:
    catalog, plans = carried_tables(servers)
    oids = named_oids({oid: str(plan.table) for oid, plan in plans.items()}, names) if names else plans
    sources = [catalog.tables[oid] for oid in oids]
    checkpoint = read_checkpoint(servers.clients)
    for source in sources:
        check_settings_agree(servers.settings, source, plans[source.table.oid], checkpoint)
    with progress_bar() as show:
        return list(
            verify_tables(servers, [(each, plans[each.table.oid]) for each in sources], checkpoint, show)
        )


def _vouch(servers: Servers, equal: list[Report]) -> None:
    """Consumers trust only the checkpoint, so the daemon is asked to compare the tables that it doubts."""
    checkpoint = read_checkpoint(servers.clients)
    if checkpoint is None or not checkpoint.pipeline_state.schema_topic or not is_streaming(servers):
        return
    doubted = {state.name for state in checkpoint.tables.values() if state.doubt and not state.pause}
    if names := [report.table for report in equal if report.table in doubted]:
        ask_daemon(servers, Request(action="repair", tables=names), wait=True)


def _repair(servers: Servers, reports: list[Report]) -> list[Report]:
    names = [report.table for report in reports]
    if not is_streaming(servers):
        raise SetupError(
            f"{', '.join(names)} cannot be repaired, as no daemon is streaming",
            why="Only the daemon writes to its topics.",
            fix="start `walferry run`, or leave out --repair to see the differences",
        )
    if misplaced := [report.table for report in reports if report.misplaced]:
        ask_daemon(servers, Request(action="relocate", tables=misplaced), wait=True)
    if others := [report.table for report in reports if not report.misplaced]:
        ask_daemon(servers, Request(action="repair", tables=others), wait=True)
    return _verify(servers, names)


def _counts(report: Report) -> tuple[int | str, ...]:
    return (report.rows, report.missing, report.stale, report.extra) if report.judged else ("-",) * 4


def _show(reports: list[Report]) -> None:
    show_table(
        ("table", "rows", "missing", "stale", "extra", "topic"),
        ((each.table, *_counts(each), each.topic or "-") for each in reports),
    )
    for report in reports:
        for kind, keys in report.examples.items():
            say(f"{report.table}: {kind}, for example {', '.join(keys)}")
        if report.columns:
            say(f"{report.table}: stale rows differ in {', '.join(report.columns)}")
        for note in report.notes:
            say(f"{report.table}: {note}")
