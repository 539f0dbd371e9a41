"""The `pause` and `resume` commands."""

from typing import Annotated

import typer

from walferry.cli.requesting import await_tables, await_taken, is_streaming, own_checkpoint
from walferry.cli.session import open_servers
from walferry.cli.terminal import say
from walferry.cli.waiting import waiting
from walferry.pipeline.commands.status import is_busy, requests_waiting
from walferry.pipeline.requests import Request, send_request, tables_to_pause
from walferry.state.reader import CheckpointReader
from walferry.state.status import command
from walferry.state.table_state import TableState

TableNames = Annotated[list[str], typer.Argument(metavar="TABLE...", help="Each as schema.table.")]

_ALREADY = {
    "pause": "paused already",
    "discard": "paused already, with its history discarded",
    "resume": "not paused",
}
_DONE = {"pause": "Paused", "discard": "Paused", "resume": "Resumed"}


def pause(
    tables: TableNames,
    discard: Annotated[
        bool, typer.Option("--discard", help="Give up their history, so that the slot moves on.")
    ] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Return when the daemon has paused them.")] = False,
) -> None:
    """Stop publishing these tables, and lose nothing. The slot holds their WAL until `resume`."""
    _ask(Request(action="discard" if discard else "pause", tables=tables), wait)


def resume(
    tables: TableNames,
    wait: Annotated[bool, typer.Option("--wait", help="Return when they have caught up.")] = False,
) -> None:
    """Publish what paused tables have missed, in order. After --discard, copy and sweep them."""
    _ask(Request(action="resume", tables=tables), wait)


def _ask(request: Request, wait: bool) -> None:
    with open_servers() as servers, CheckpointReader(servers.clients) as reader:
        checkpoint = own_checkpoint(servers, reader)
        # An earlier request that is still waiting may change the tables' states. Then only the daemon can
        # tell whether this one is needed and valid.
        is_settled = not requests_waiting(servers, checkpoint.pipeline_state)
        states = {
            oid: checkpoint.tables[oid]
            for oid in tables_to_pause(checkpoint.tables, request, check=is_settled)
        }
        for oid, state in list(states.items()):
            if is_settled and _is_done_already(state, request):
                say(f"{states.pop(oid).name} is {_ALREADY[request.action]}.")
            elif request.action == "discard":
                say(_what_is_given_up(state))
        if not (names := list(dict.fromkeys(state.name for state in states.values()))):
            return
        offset = send_request(servers.clients, request.model_copy(update={"tables": names}))
        if wait:
            with waiting(servers.settings.check_seconds) as progress:
                await_taken(servers, reader, offset, progress)
                if request.action == "resume":
                    await_tables(
                        servers, reader, states, lambda state: bool(state.pause) or is_busy(state), progress
                    )
            say(f"{_DONE[request.action]} {', '.join(names)}.")
        else:
            verb = "resume" if request.action == "resume" else "pause"
            later = (
                "See `walferry status`."
                if is_streaming(servers)
                else "No daemon is streaming, so the request waits for one."
            )
            say(f"Asked the daemon to {verb} {', '.join(names)}. {later}")


def _is_done_already(state: TableState, request: Request) -> bool:
    cause = state.pause.cause if state.pause else None
    if request.action == "resume":
        return cause in (None, "copy") and not state.fault
    return cause == "discard" or (cause == "request" and request.action == "pause")


def _what_is_given_up(state: TableState) -> str:
    resuming = f"`{command('resume', state.name)}`"
    if state.definition.is_outbox:
        return (
            f"{state.name} is an outbox. Its events that are waiting, and those until {resuming},"
            f" will never be published. `{command('snapshot', state.name)} --where ...` can send"
            " those that it still holds."
        )
    return (
        f"The changes to {state.name} that are waiting, and those until {resuming}, will never be published."
        " That command copies the table, so its topic gets each row's state, but not the steps in between."
    )
