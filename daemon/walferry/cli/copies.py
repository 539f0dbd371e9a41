"""The `snapshot` command, and sending the daemon a request."""

import time
from collections.abc import Callable
from typing import Annotated

import typer

from walferry.cli.session import open_servers
from walferry.cli.terminal import progress_bar, say
from walferry.errors import SetupError
from walferry.kafka.checkpoint import TableState
from walferry.kafka.requests import Request, send_request
from walferry.kafka.state import CheckpointReader
from walferry.pipeline.commands.status import existing, is_busy
from walferry.pipeline.continuity import check_origin, origin_of
from walferry.pipeline.planning import carried_tables
from walferry.pipeline.servers import Servers
from walferry.pipeline.state.agenda import CANCELLED
from walferry.pipeline.streaming.requests import check_beside_copies, check_request
from walferry.source.catalog import SourceTable

_POLL_SECONDS = 0.1


def snapshot(
    tables: Annotated[list[str], typer.Argument(metavar="TABLE...", help="Each as schema.table.")],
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
    """Gives the full names of the request's tables."""
    sources = check_request(servers, *carried_tables(servers), request)
    names = [str(source.table) for source in sources]
    with CheckpointReader(servers.clients) as reader:
        checkpoint = existing(reader.read(), servers)
        check_origin(checkpoint.head.origin, origin_of(servers), servers.settings.name)
        check_beside_copies(checkpoint.tables, sources, request)
        offset = send_request(servers.clients, request.model_copy(update={"tables": names}))
        if wait:
            with progress_bar() as show:
                show("waiting for the daemon to take the request", 0)
                _await_taken(servers, reader, offset)
                if request.action != "cancel":
                    states = _await_finished(servers, reader, sources, show)
                    _check_outcome(checkpoint.tables, states, request)
    return names


def _await_taken(servers: Servers, reader: CheckpointReader, offset: int) -> None:
    topic = servers.settings.requests_topic
    topic_id = servers.topics.layouts([topic])[topic].id
    while (head := existing(reader.read(), servers).head).next_request(topic_id) <= offset:
        time.sleep(_POLL_SECONDS)
    if offset in head.refusals:
        raise SetupError(f"the daemon refused the request: {head.refusals[offset]}")


def _await_finished(
    servers: Servers, reader: CheckpointReader, sources: list[SourceTable], show: Callable[[str, float], None]
) -> dict[int, TableState]:
    while True:
        tables = existing(reader.read(), servers).tables
        states = {each.table.oid: _carried(each, tables.get(each.table.oid)) for each in sources}
        if not (busy := next(filter(is_busy, states.values()), None)):
            return states
        done = sum(state.copying.ratio if state.copying else 1 for state in states.values()) / len(states)
        show(f"{'sweeping' if busy.sweep and not busy.copying else 'copying'} {busy.name}", done)
        time.sleep(_POLL_SECONDS)


def _check_outcome(before: dict[int, TableState], after: dict[int, TableState], request: Request) -> None:
    for oid, state in after.items():
        # A table stays marked as cancelled through a copy of some of its rows.
        is_old_mark = (
            request.where and state.incomplete == CANCELLED and oid in before and before[oid].incomplete
        )
        if state.incomplete and not is_old_mark:
            raise SetupError(f"the copy of {state.name} did not finish: {state.incomplete}")


def _carried(source: SourceTable, state: TableState | None) -> TableState:
    if state is None or state.gone_at:
        raise SetupError(f"the copy of {source.table} did not finish: it is no longer published")
    return state
