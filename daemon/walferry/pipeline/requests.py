"""What a request may ask for. The command checks it before sending, and the daemon again on arrival."""

from collections.abc import Mapping

import structlog
from pydantic import ValidationError

from walferry.errors import SetupError
from walferry.kafka.checkpoint import Head
from walferry.kafka.requests import Request
from walferry.pipeline.planning import named_tables
from walferry.pipeline.servers import Servers
from walferry.pipeline.tables import Tables
from walferry.records import Plan
from walferry.source.catalog import Catalog, SourceTable
from walferry.source.checks import check_readable
from walferry.source.scanning import check_condition

log = structlog.get_logger()

_LONGEST_CONDITION = 100_000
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
        plan = plans[source.table.oid]
        if plan.outbox:
            raise SetupError(f"{source.table} is an outbox", why="Its events are never published twice.")
        if not plan.key and (request.where is not None or request.action == "repair"):
            raise SetupError(
                f"{source.table} has no key, so a part of it cannot be copied again",
                fix=f"copy it whole: walferry snapshot {source.table}",
            )
        if request.where is not None:
            check_condition(servers.sql, source, request.where)
    if problems := list(check_readable(servers.sql, sources)):
        raise SetupError.of_all(problems)
    return sources


def take_request(servers: Servers, tables: Tables, head: Head, offset: int, value: bytes) -> None:
    """The next commit stores the outcome together with the offset, so a request counts once."""
    head.requests = (tables.destinations[servers.settings.requests_topic].layout.id, offset + 1)
    try:
        request = Request.model_validate_json(value)
        sources = check_request(servers, tables.catalog, tables.plans, request)
    except (ValidationError, SetupError) as error:
        why = str(error) if isinstance(error, SetupError) else "it is no request that this release knows"
        log.warning("refused a request", offset=offset, why=why)
        head.refusals = dict([*head.refusals.items(), (offset, why[:1000])][-_REFUSALS_KEPT:])
        return
    log.info("took a request", action=request.action, tables=[str(source.table) for source in sources])
    for source in sources:
        plan = tables.plans[source.table.oid]
        if request.action == "cancel":
            tables.agenda.cancel(source.table.oid, "cancelled")
        elif request.action == "repair":
            tables.agenda.request_sweep(source, plan, "values")
        else:
            tables.agenda.request_copy(source, plan, sweep=request.where is None, where=request.where)
    tables.set_rereading()
