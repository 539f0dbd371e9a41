"""The `status` command."""

import json
import time
from dataclasses import asdict
from typing import Annotated

import typer

from walferry.cli.session import open_servers
from walferry.cli.terminal import progress_bar, say, show_table, size
from walferry.errors import GapError
from walferry.kafka.state import CheckpointReader
from walferry.pipeline.commands import status as pipeline
from walferry.pipeline.servers import Servers
from walferry.protocol import LSN
from walferry.source import server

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
        found = _await_drained(servers, reader) if wait_drained else _read(servers, reader)
    if as_json:
        say(json.dumps(asdict(found), indent=2))
    else:
        _show(found)
    if found.gap:
        raise typer.Exit(GapError.exit_code)


def _read(servers: Servers, reader: CheckpointReader) -> pipeline.Status:
    return pipeline.status(servers, pipeline.existing(reader.read(), servers))


def _await_drained(servers: Servers, reader: CheckpointReader) -> pipeline.Status:
    target, first = server.reachable_mark(servers.sql), None
    with progress_bar() as show:
        while not (found := _read(servers, reader)).gap and found.slot:
            behind = target - min(int(LSN.parse(found.slot.confirmed_lsn)), int(LSN.parse(found.position)))
            busy = [table for table in found.tables if table.state in ("copying", "sweeping")]
            if behind <= 0 and not busy and not found.requests_waiting:
                break
            first = first or max(behind, 1)
            if not found.slot.active:
                show("waiting for a daemon to stream", 0)
            elif behind > 0 or not busy:
                show(f"{size(max(behind, 0))} of WAL to go", 1 - behind / first)
            else:
                show(f"{busy[0].state} {busy[0].table}", busy[0].progress or 0)
            time.sleep(0.2)
    return found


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
    say()
    show_table(
        ("table", "topic", "state"),
        ((each.table, each.topic or "(outbox)", _state(each)) for each in found.tables),
    )


def _state(table: pipeline.TableStatus) -> str:
    if table.progress is not None:
        return f"{table.state}, {table.progress:.0%}"
    return f"{table.state}: {table.detail}" if table.detail else table.state
