"""The `flink-sql` command."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from walferry.cli.session import open_servers
from walferry.cli.terminal import printable, say
from walferry.errors import SetupError
from walferry.flink.declarations import check_settings, declare, why_no_rows
from walferry.pipeline.commands.verification import check_settings_agree
from walferry.pipeline.servers.planning import carried_tables, named_oids
from walferry.records import Plan
from walferry.settings.values import Pattern, matches_any
from walferry.state.reader import read_checkpoint


def flink_sql(
    tables: Annotated[
        list[str] | None, typer.Argument(help="Tables as schema.table; by default all that have a key.")
    ] = None,
    native: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Declare these columns, such as 'public.orders.*', as DECIMAL, DATE, TIMESTAMP or ARRAY "
            "instead of STRING. A NaN or an infinity in one then fails the job. It can be repeated.",
        ),
    ] = None,
) -> None:
    """Print Flink SQL that declares each table's topic, and a view of its rows."""
    with open_servers() as servers:
        settings = servers.settings
        check_settings(settings)
        catalog, plans = carried_tables(servers)
        checkpoint = read_checkpoint(servers.clients)
    if tables:
        names = {oid: str(plan.table) for oid, plan in plans.items()}
        chosen = [plans[oid] for oid in named_oids(names, tables)]
    else:
        chosen = _plans_with_rows(sorted(plans.values(), key=lambda plan: str(plan.table)))
    patterns = [_column_pattern(text, chosen) for text in native or []]
    statements, problems = [], []
    for plan in chosen:
        columns = {each.name for each in plan.published if matches_any(patterns, f"{plan.table}.{each.name}")}
        try:
            check_settings_agree(settings, catalog.tables[plan.table.oid], plan, checkpoint)
            statements.append(declare(plan, settings, columns))
        except SetupError as problem:
            problems.append(problem)
    if problems:
        raise SetupError.of_all(problems)
    say("\n\n".join(statements))


def _plans_with_rows(plans: list[Plan]) -> list[Plan]:
    """Says which tables it leaves out."""
    chosen = []
    for plan in plans:
        if problem := why_no_rows(plan):
            print(printable(f"warning: not declared: {problem}"), file=sys.stderr)
        else:
            chosen.append(plan)
    if not chosen:
        raise SetupError("the pipeline has no table to declare", fix="publish a table that has a primary key")
    return chosen


def _column_pattern(text: str, plans: Sequence[Plan]) -> Pattern:
    try:
        pattern = Pattern(text)
    except ValueError as error:
        raise SetupError(f"--native is wrong: {error}") from None
    if not any(pattern.matches(f"{plan.table}.{each.name}") for plan in plans for each in plan.published):
        raise SetupError(
            f"--native {text} matches no column of the declared tables",
            fix="write it as schema.table.column, with * for any text",
        )
    return pattern
