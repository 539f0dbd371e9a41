"""The `snapshot` command, and sending the daemon a request."""

import time
from typing import Annotated

import typer

from walferry.cli.session import carried_tables, open_servers
from walferry.cli.terminal import progress_bar, say
from walferry.errors import SetupError
from walferry.kafka.checkpoint import CheckpointReader
from walferry.kafka.requests import Request, send_request
from walferry.pipeline.continuity import check_origin, origin_of
from walferry.pipeline.requests import check_request
from walferry.pipeline.servers import Servers
from walferry.pipeline.status import existing, is_busy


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
        check_origin(existing(reader.read(), servers).head.origin, origin_of(servers), servers.settings.name)
        offset = send_request(servers.clients, request.model_copy(update={"tables": names}))
        if wait:
            _await(servers, reader, offset, [source.table.oid for source in sources], request)
    return names


def _await(
    servers: Servers, reader: CheckpointReader, offset: int, oids: list[int], request: Request
) -> None:
    topic = servers.settings.requests_topic
    topic_id = servers.topics.layouts([topic])[topic].id
    with progress_bar() as show:
        while True:
            checkpoint = existing(reader.read(), servers)
            head, states = (
                checkpoint.head,
                [checkpoint.tables[oid] for oid in oids if oid in checkpoint.tables],
            )
            if offset in head.refusals:
                raise SetupError(f"the daemon refused the request: {head.refusals[offset]}")
            if head.requests is None or head.requests[0] != topic_id or head.requests[1] <= offset:
                show("waiting for the daemon to take the request", 0)
            elif busy := [state for state in states if is_busy(state)]:
                done = sum(state.copying.ratio if state.copying else 1 for state in states) / len(states)
                show(f"{'copying' if busy[0].copying else 'sweeping'} {busy[0].name}", done)
            else:
                break
            time.sleep(0.1)
    for state in states:
        if state.incomplete and request.action != "cancel":
            raise SetupError(f"the copy of {state.name} did not finish: {state.incomplete}")
