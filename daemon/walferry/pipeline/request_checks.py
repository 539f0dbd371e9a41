"""Whether tables can be copied or repaired as a request asks. The command checks, and the daemon again."""

from collections.abc import Mapping

from walferry.compare.comparison import why_incomparable
from walferry.errors import SetupError
from walferry.kafka.requests import Request
from walferry.pipeline.planning import named_oids
from walferry.postgres.catalog import SourceTable
from walferry.postgres.checks import check_readable
from walferry.postgres.conditions import check_condition
from walferry.postgres.connections import Connection
from walferry.records import Plan, PlanKind
from walferry.state.status import command

_LONGEST_CONDITION = 100_000


def check_request(
    connection: Connection, tables: Mapping[int, tuple[SourceTable, Plan]], request: Request
) -> list[int]:
    """Gives the tables that it names."""
    oids = named_oids({oid: str(plan.table) for oid, (_, plan) in tables.items()}, request.tables)
    if request.action == "cancel":
        return oids
    if len(request.where or "") > _LONGEST_CONDITION:
        raise SetupError(f"--where is longer than {_LONGEST_CONDITION} characters", fix="split the request")
    for oid in oids:
        _check_table(connection, *tables[oid], request)
    if problems := list(check_readable(connection, [tables[oid][0] for oid in oids])):
        raise SetupError.of_all(problems)
    return oids


def _check_table(connection: Connection, source: SourceTable, plan: Plan, request: Request) -> None:
    copying = command("snapshot", str(source.table))
    if plan.kind is PlanKind.SKIPPED:
        raise SetupError(
            f"WALFERRY_TRANSFORMS skips {source.table}, so it has no topic to copy it into",
            fix=f"end the `skip` step with: not in {source.table}",
        )
    if plan.outbox and request.where is None:
        raise SetupError(
            f"{source.table} is an outbox",
            why="A copy would publish each of its events a second time.",
            fix=f"choose the events to send: {copying} --where CONDITION",
        )
    if request.action in ("repair", "relocate") and (why := why_incomparable(source, plan)):
        raise SetupError(f"{source.table} cannot be repaired: {why}", fix=f"copy it whole: {copying}")
    if request.where is not None:
        if not plan.key and not plan.outbox:
            raise SetupError(
                f"{source.table} has no key, so a part of it cannot be copied again",
                fix=f"copy it whole: {copying}",
            )
        check_condition(connection, source, request.where)
