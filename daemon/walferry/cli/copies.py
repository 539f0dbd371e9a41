"""The `snapshot` command, and asking the daemon for a copy or a repair."""

from typing import Annotated

import typer

from walferry.cli.pausing import TableNames
from walferry.cli.requesting import await_tables, await_taken, own_checkpoint
from walferry.cli.session import open_servers
from walferry.cli.terminal import say
from walferry.cli.waiting import waiting
from walferry.errors import SetupError
from walferry.pipeline.commands.status import is_busy, requests_waiting
from walferry.pipeline.requests import Request, check_beside_copies, send_request
from walferry.pipeline.servers import Servers
from walferry.pipeline.servers.planning import carried_tables
from walferry.state.reader import CheckpointReader
from walferry.state.table_state import TableState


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
