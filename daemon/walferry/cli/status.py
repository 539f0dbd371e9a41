"""The `status` command."""

import json
import time
from dataclasses import asdict
from typing import Annotated

import typer

from walferry.cli.session import open_servers
from walferry.cli.terminal import say, show_error, show_table, size
from walferry.cli.waiting import waiting
from walferry.errors import WalferryError
from walferry.pipeline.commands import status as pipeline
from walferry.pipeline.servers import Servers
from walferry.postgres import server
from walferry.postgres.visibility import current_snapshot
from walferry.protocol import LSN
from walferry.state.reader import CheckpointReader
from walferry.state.status import status_of

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def status(
    as_json: AsJson = False,
    wait_drained: Annotated[
        bool,
        typer.Option(
            "--wait-drained", help="First wait until all that is committed by now has been published."
        ),
    ] = False,
) -> None:
    """Show the position, the lag, the slot's health and each table's copy."""
    with open_servers() as servers, CheckpointReader(servers.clients) as reader:
        if wait_drained:
            found = _await_drained(servers, reader)
        else:
            found = pipeline.status(servers, pipeline.existing(reader.read(), servers))
    if as_json:
        say(json.dumps(asdict(found), indent=2))
    else:
        _show(found)
    if found.blocked:
        raise typer.Exit(found.blocked.exit_code)
    if wait_drained and (wrong := [each for each in found.tables if each.state in ("paused", "stale")]):
        what = (
            f"the topic of {wrong[0].table} is not drained, since it is {wrong[0].state}: {wrong[0].detail}"
        )
        show_error(WalferryError(what, fix=wrong[0].fix or ""))
        raise typer.Exit(1)


def _await_drained(servers: Servers, reader: CheckpointReader) -> pipeline.Status:
    """Waits until all that is committed has been published, or until it is clear that waiting cannot help."""
    snapshot, target, first = current_snapshot(servers.sql), server.reachable_mark(servers.sql), None
    with waiting(servers.settings.check_seconds) as wait:
        while True:
            checkpoint = pipeline.existing(reader.read(), servers)
            found, states = pipeline.status(servers, checkpoint), checkpoint.tables.values()
            asked = [each.name for each in states if each.pause and each.pause.cause == "request"]
            trouble = (
                found.blocked.detail
                if found.blocked
                else None
                if found.requests_waiting
                else next(iter(asked), None)
            )
            is_lost = found.gap and found.blocked and not found.blocked.table
            if found.slot is None or is_lost or wait.has_lasted(trouble):
                return found
            behind = target - min(int(LSN.parse(found.slot.confirmed_lsn)), int(LSN.parse(found.position)))
            first = first or max(behind, 1)
            busy = [
                status_of(each)
                for each in states
                if pipeline.is_busy(each) or (each.pause and not each.pause.discarded)
            ]
            # The checkpoint says when the daemon last read the catalog, unless release 0.1 wrote it.
            has_looked = (
                pipeline.has_seen(checkpoint.head.catalog, target, snapshot)
                or checkpoint.head.catalog is None
            )
            if behind <= 0 and has_looked and not (busy or trouble or found.requests_waiting):
                return found
            if not found.slot.active:
                wait.show("waiting for a daemon to stream")
            elif busy:
                wait.show(f"waiting for {busy[0].table}, which is {busy[0].state}", busy[0].progress or 0)
            elif behind > 0:
                wait.show(
                    f"waiting for the stream, which has {size(behind)} of WAL to go", 1 - behind / first
                )
            else:
                wait.show("waiting for the daemon to look at the catalog and its requests", 1)
            time.sleep(0.2)


def _show(found: pipeline.Status) -> None:
    say(f"Pipeline  {found.name}")
    say(f"Position  {found.position}, and the server's WAL ends at {found.wal_end}")
    say(f"Lag       {size(found.lag_bytes)}")
    if slot := found.slot:
        use = "in use" if slot.active else "idle: no daemon is streaming"
        say(f"Slot      {slot.name}{' (a failover slot)' * slot.failover}, {use}")
        held, room = size(slot.retained_bytes or 0), size(slot.safe_bytes)
        say(f"WAL       {held} held ({slot.wal_status}); room left: {room}")
    if found.requests_waiting:
        say(f"Requests  {found.requests_waiting} not yet taken by the daemon")
    if found.gap:
        say(f"Gap       {found.gap}")
    elif blocked := found.blocked:
        whose = f"{blocked.table}: " if blocked.table else ""
        say(f"Blocked   {whose}{blocked.detail} ({blocked.reason})\n  fix: {blocked.fix}")
    say()
    show_table(
        ("table", "topic", "state"),
        ((each.table, each.topic or "(outbox)", _state(each)) for each in found.tables),
    )
    for each in found.tables:
        if each.fix and not (found.blocked and found.blocked.table == each.table):
            say(f"\n{each.table}: {each.fix}")


def _state(table: pipeline.TableReport) -> str:
    state = table.state if table.progress is None else f"{table.state}, {table.progress:.0%}"
    if table.state == "paused" and table.held_bytes is not None:
        state += f", holding {size(table.held_bytes)} of WAL"
    return f"{state}: {table.detail}" if table.detail else state
