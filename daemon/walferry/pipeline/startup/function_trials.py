"""`doctor` tries the functions of each table's steps on a few of its rows."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait

import psycopg
from psycopg import sql

from walferry.errors import Advice, SetupError, UnpublishableError, WalferryError
from walferry.pipeline.servers import Servers
from walferry.postgres.catalog import SourceTable
from walferry.postgres.failures import explain
from walferry.records import Plan, Planner, Record
from walferry.replication.copying import copy_lines, select_rows
from walferry.user_code import RunningCalls

_ROWS = 100
_LONGEST_CALL_SECONDS = 5
_LOOK_SECONDS = 0.2


def try_functions(
    servers: Servers, tables: Mapping[int, SourceTable], plans: Mapping[int, Plan]
) -> Iterator[WalferryError]:
    # As JSON, which needs no registry.
    settings = servers.settings.model_copy(update={"format": "json", "key_format": "json"})
    planner = Planner(settings, servers.database.name, None)
    for oid, plan in plans.items():
        if not plan.function_calls:
            continue
        servers.watchdog.beat(f"trying the functions of {plan.table}")
        try:
            lines = _some_rows(servers, tables[oid])
            yield from _try_twice(planner.plan(plan.table), lines)
        except psycopg.Error as error:
            yield Advice(f"the functions of {plan.table} were not tried: {explain(error).what}")
        except UnpublishableError as error:
            yield SetupError(error.what, why=error.why, fix=error.fix, reason="table")


def _some_rows(servers: Servers, source: SourceTable) -> list[memoryview]:
    lines: list[memoryview] = []
    for leaf in source.published.leaves:
        if len(lines) < _ROWS:
            query = sql.SQL("{} LIMIT {}").format(select_rows(source.published, leaf), _ROWS - len(lines))
            lines += [line for chunk in copy_lines(servers.sql, query) for line in chunk]
    return lines


def _try_twice(plan: Plan, lines: list[memoryview]) -> Iterator[SetupError]:
    if _contents(plan, _records(plan, lines)) != _contents(plan, _records(plan, lines)):
        references = " or ".join(dict.fromkeys(call.function.reference for call in plan.function_calls))
        yield SetupError(
            f"function {references} gave two results for one row of {plan.table}",
            why="The topic could then never equal the function of the table.",
            fix="make it depend on its arguments alone, and not on the time, on chance or on another server",
            reason="table",
        )


def _contents(plan: Plan, records: list[Record]) -> object:
    """The records without their times, which an event does not have."""
    return records if plan.outbox else plan.digests([value for _, _, value, _ in records])


def _records(plan: Plan, lines: list[memoryview]) -> list[Record]:
    """They are made on a thread of their own, which is left behind if a function hangs."""
    result: Future[list[Record]] = Future()

    def convert() -> None:
        try:
            result.set_result(plan.copied(lines, 0, limited=False))
        except Exception as failure:  # noqa: BLE001 - raised again by result()
            result.set_exception(failure)

    thread, calls = threading.Thread(target=convert, name="trial", daemon=True), RunningCalls()
    thread.start()
    while not wait([result], _LOOK_SECONDS).done:
        for call in calls.current():
            if call.thread == thread.ident and call.seconds > _LONGEST_CALL_SECONDS:
                raise UnpublishableError(
                    f"function {call.reference} did not return within {_LONGEST_CALL_SECONDS} s, "
                    f"for a row of {plan.table}",
                    why="While a function runs, no table is published.",
                    fix="correct the function. It must not wait for anything",
                    reason="function",
                )
    return result.result()
