"""What a request may ask for. The command checks it before sending, and the daemon again on arrival."""

from collections.abc import Mapping

import structlog
from pydantic import ValidationError

from walferry.errors import SetupError
from walferry.kafka.checkpoint import Head, TableState
from walferry.kafka.requests import Request
from walferry.pipeline.comparing.comparison import why_incomparable
from walferry.pipeline.planning import named_tables
from walferry.pipeline.servers import Servers
from walferry.pipeline.state.agenda import CANCELLED, Agenda
from walferry.pipeline.state.tables import Tables
from walferry.records import Plan
from walferry.source.catalog import Catalog, SourceTable
from walferry.source.checks import check_readable
from walferry.source.conditions import check_condition

log = structlog.get_logger()

_LONGEST_CONDITION = 100_000
_LONGEST_REFUSAL = 1000
_REFUSALS_KEPT = 20


def check_request(
    servers: Servers, catalog: Catalog, plans: Mapping[int, Plan], request: Request
) -> list[SourceTable]:
    """Gives the tables that it names."""
    sources = named_tables(catalog.tables, request.tables)
    if request.action == "cancel":
        return sources
    if len(request.where or "") > _LONGEST_CONDITION:
        raise SetupError(f"--where is longer than {_LONGEST_CONDITION} characters", fix="split the request")
    for source in sources:
        _check_table(servers, source, plans[source.table.oid], request)
    if problems := list(check_readable(servers.sql, sources)):
        raise SetupError.of_all(problems)
    return sources


def _check_table(servers: Servers, source: SourceTable, plan: Plan, request: Request) -> None:
    if plan.outbox:
        raise SetupError(f"{source.table} is an outbox", why="Its events are never published twice.")
    if request.action == "repair" and (why := why_incomparable(source, plan)):
        raise SetupError(
            f"{source.table} cannot be repaired: {why}",
            fix=f"copy it whole: walferry snapshot {source.table}",
        )
    if request.where is not None:
        if not plan.key:
            raise SetupError(
                f"{source.table} has no key, so a part of it cannot be copied again",
                fix=f"copy it whole: walferry snapshot {source.table}",
            )
        check_condition(servers.sql, source, request.where)


def check_beside_copies(
    states: Mapping[int, TableState], sources: list[SourceTable], request: Request
) -> None:
    """A table has one copy at a time, and a few rows are not worth starting a whole one again."""
    for source in sources if request.where else ():
        if (state := states.get(source.table.oid)) and state.copying and not state.copying.where:
            raise SetupError(
                f"{source.table} is being copied whole, so --where cannot be served now",
                fix=f"wait for it, or stop it: walferry snapshot --cancel {source.table}",
            )


def take_request(servers: Servers, tables: Tables, head: Head, offset: int, value: bytes) -> None:
    """The next commit stores the outcome together with the offset, so a request counts once."""
    topic_id = tables.destinations[servers.settings.requests_topic].layout.id
    if not head.next_request(topic_id):
        head.refusals = {}  # their offsets were another topic's
    head.requests = (topic_id, offset + 1)
    try:
        request = Request.model_validate_json(value)
        sources = check_request(servers, tables.catalog, tables.plans, request)
        check_beside_copies(tables.agenda.states, sources, request)
    except (ValidationError, SetupError) as error:
        why = error.what if isinstance(error, SetupError) else "it is no request that this release knows"
        why = why[:_LONGEST_REFUSAL]
        log.warning("refused a request", offset=offset, why=why)
        head.refusals = dict([*head.refusals.items(), (offset, why)][-_REFUSALS_KEPT:])
        return
    log.info("took a request", action=request.action, tables=[str(source.table) for source in sources])
    for source in sources:
        _note(tables.agenda, source, tables.plans[source.table.oid], request)
    tables.set_rereading()


def _note(agenda: Agenda, source: SourceTable, plan: Plan, request: Request) -> None:
    match request.action:
        case "copy":
            agenda.request_copy(source, plan, sweep=request.where is None, where=request.where)
        case "repair":
            agenda.request_repair(source.table.oid)
        case "cancel":
            agenda.cancel(source.table.oid, CANCELLED)
