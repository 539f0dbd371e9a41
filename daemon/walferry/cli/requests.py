"""The commands that send the daemon a request, and follow what becomes of it: snapshot, pause and resume."""

import time
from collections.abc import Callable, Collection
from typing import Annotated

import typer

from walferry.cli.session import open_servers
from walferry.cli.terminal import Wait, say, waiting
from walferry.errors import SetupError
from walferry.pipeline.commands.status import existing, is_busy, requests_waiting
from walferry.pipeline.diagnostics import blocker
from walferry.pipeline.requests import Request, check_beside_copies, send_request, tables_to_pause
from walferry.pipeline.servers import Servers
from walferry.pipeline.servers.continuity import check_origin, origin_of
from walferry.pipeline.servers.planning import carried_tables
from walferry.state.checkpoint import Checkpoint
from walferry.state.reader import CheckpointReader
from walferry.state.status import command, error_of, status_of
from walferry.state.table_state import TableState

TableNames = Annotated[list[str], typer.Argument(metavar="TABLE...", help="Each as schema.table.")]

_ALREADY = {
    "pause": "paused already",
    "discard": "paused already, with its history discarded",
    "resume": "not paused",
}
_DONE = {"pause": "Paused", "discard": "Paused", "resume": "Resumed"}
_POLL_SECONDS = 0.1
_NO_DAEMON = "waiting for a daemon, since none is streaming"


def snapshot(
    tables: TableNames,
    where: Annotated[str | None, typer.Option(metavar="SQL", help="Copy only the rows that match.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Return when the daemon has finished.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Stop these tables' copies instead.")] = False,
) -> None:
    """Have the running daemon copy tables again, beside the stream."""
    if cancel and where is not None:
        raise SetupError("--cancel stops a table's whole copy", fix="leave out --where")
    with open_servers() as servers:
        request = Request(action="cancel" if cancel else "copy", tables=tables, where=where)
        names = ", ".join(ask_daemon(servers, request, wait=wait))
    if wait:
        say(f"{'Cancelled the copy of' if cancel else 'Copied'} {names}.")
    else:
        say(f"Asked the daemon to {'stop copying' if cancel else 'copy'} {names}. See `walferry status`.")


def ask_daemon(servers: Servers, request: Request, *, wait: bool) -> list[str]:
    """Checks the request and sends it to the daemon. Returns the full names of its tables."""
    catalog, plans = carried_tables(servers)
    oids = request.check(servers.sql, {oid: (catalog.tables[oid], plan) for oid, plan in plans.items()})
    names = [str(plans[oid].table) for oid in oids]
    with CheckpointReader(servers.clients) as reader:
        before = own_checkpoint(servers, reader)
        if not requests_waiting(servers, before.pipeline_state):  # a waiting request could change the answer
            check_beside_copies(before.tables, oids, request)
        offset = send_request(servers.clients, request.model_copy(update={"tables": names}))
        if wait:
            with waiting(servers.settings.check_seconds) as progress:
                await_taken(servers, reader, offset, progress)
                if request.action != "cancel":
                    after = await_tables(servers, reader, oids, is_busy, progress)
                    for oid, name in zip(oids, names, strict=True):
                        _check_outcome(name, before.tables.get(oid), after.get(oid), request)
    return names


def _check_outcome(name: str, before: TableState | None, after: TableState | None, request: Request) -> None:
    if after is None or after.gone_at:
        raise SetupError(f"the copy of {name} did not finish: it is no longer published")
    if after.pause and after.pause.discarded:
        raise SetupError(f"the copy of {name} did not finish: its history was discarded")
    # A copy with --where leaves the mark of an earlier cancelled copy in place, and has not failed for that.
    is_old_mark = request.where and not after.given_up and before and before.incomplete
    if after.incomplete and not is_old_mark:
        raise SetupError(f"the copy of {name} did not finish: {after.incomplete}")


def pause(
    tables: TableNames,
    discard: Annotated[
        bool, typer.Option("--discard", help="Give up their history, so that the slot moves on.")
    ] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Return when the daemon has paused them.")] = False,
) -> None:
    """Stop publishing these tables, and lose nothing. The slot holds their WAL until `resume`."""
    _ask_to_pause_or_resume(Request(action="discard" if discard else "pause", tables=tables), wait)


def resume(
    tables: TableNames,
    wait: Annotated[bool, typer.Option("--wait", help="Return when they have caught up.")] = False,
) -> None:
    """Publish what paused tables have missed, in order. After --discard, copy and sweep them."""
    _ask_to_pause_or_resume(Request(action="resume", tables=tables), wait)


def _ask_to_pause_or_resume(request: Request, wait: bool) -> None:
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
                say(f"{state.name} is {_ALREADY[request.action]}.")
                del states[oid]
            elif request.action == "discard":
                say(_what_is_given_up(state))
        names = list(dict.fromkeys(state.name for state in states.values()))
        if not names:
            return
        offset = send_request(servers.clients, request.model_copy(update={"tables": names}))
        if wait:
            with waiting(servers.settings.check_seconds) as progress:
                await_taken(servers, reader, offset, progress)
                if request.action == "resume":
                    await_tables(servers, reader, states, _is_paused_or_busy, progress)
            say(f"{_DONE[request.action]} {', '.join(names)}.")
            return
        verb = "resume" if request.action == "resume" else "pause"
        if is_streaming(servers):
            sequel = "See `walferry status`."
        else:
            sequel = "No daemon is streaming, so the request waits for one."
        say(f"Asked the daemon to {verb} {', '.join(names)}. {sequel}")


def _is_paused_or_busy(state: TableState) -> bool:
    return state.pause is not None or is_busy(state)


def _is_done_already(state: TableState, request: Request) -> bool:
    cause = state.pause.cause if state.pause else None
    if request.action == "resume":
        return cause in (None, "copy") and not state.fault
    if state.pause and state.pause.resumes_by_itself:
        return False
    return cause == "discard" or (cause == "request" and request.action == "pause")


def _what_is_given_up(state: TableState) -> str:
    resuming = f"`{command('resume', state.name)}`"
    if state.definition.is_outbox:
        return (
            f"{state.name} is an outbox. Its events that are waiting, and those until {resuming},"
            f" will never be published. `walferry status` then gives the command that sends"
            " those that it still holds."
        )
    return (
        f"The changes to {state.name} that are waiting, and those until {resuming}, will never be published."
        " That command copies the table, so its topic gets each row's state, but not the steps in between."
    )


def own_checkpoint(servers: Servers, reader: CheckpointReader) -> Checkpoint:
    checkpoint = existing(reader.read(), servers)
    check_origin(checkpoint.pipeline_state.origin, origin_of(servers), servers.settings.name)
    return checkpoint


def is_streaming(servers: Servers) -> bool:
    return (slot := servers.slot()) is not None and slot.active_pid is not None


def await_taken(servers: Servers, reader: CheckpointReader, offset: int, wait: Wait) -> None:
    topic = servers.settings.requests_topic
    topic_id = servers.topics.layouts([topic])[topic].id
    while (pipeline_state := existing(reader.read(), servers).pipeline_state).next_request(
        topic_id
    ) <= offset:
        wait.show("waiting for the daemon to take the request" if is_streaming(servers) else _NO_DAEMON)
        time.sleep(_POLL_SECONDS)
    if offset in pipeline_state.refusals:
        raise SetupError(f"the daemon refused the request: {pipeline_state.refusals[offset]}")


def await_tables(
    servers: Servers,
    reader: CheckpointReader,
    oids: Collection[int],
    is_unfinished: Callable[[TableState], bool],
    wait: Wait,
) -> dict[int, TableState]:
    """Waits until these tables are finished, and returns their states. Raises a fault that stops one."""
    while True:
        checkpoint = existing(reader.read(), servers)
        states = {oid: checkpoint.tables[oid] for oid in oids if oid in checkpoint.tables}
        busy = [state for state in states.values() if is_unfinished(state)]
        if not busy:
            return states
        wait.raise_if_lasting(blocker(checkpoint) or next(filter(None, map(error_of, busy)), None))
        status = status_of(busy[0])
        label = f"{status.table} is {status.state}" + (f": {status.detail}" if status.detail else "")
        done = sum(state.copying.ratio if state.copying else 1 for state in states.values()) / len(states)
        wait.show(label if is_streaming(servers) else _NO_DAEMON, done)
        time.sleep(_POLL_SECONDS)
