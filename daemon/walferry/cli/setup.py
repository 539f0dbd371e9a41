"""The `setup` command."""

import os
import sys
from typing import Annotated

import typer
from pydantic import TypeAdapter, ValidationError

from walferry.cli.terminal import show_error
from walferry.errors import SetupError
from walferry.postgres.connections import Connections
from walferry.settings import SourceSettings, load
from walferry.settings.values import Items, Pattern, TablePattern


def setup(
    tables: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TABLE...]",
            help="Names or patterns, such as public.orders, 'sales.*' or '*'. By default WALFERRY_TABLES,"
            " or else the tables that the publication has, or all if there is no publication yet.",
        ),
    ] = None,
    role: Annotated[
        str | None, typer.Option(metavar="NAME", help="The role for the daemon; by default WALFERRY_NAME.")
    ] = None,
) -> None:
    """Print the SQL that prepares the source. Changes nothing, and needs no Kafka.

    Give it an administrator's WALFERRY_POSTGRES_URL, read the script, and run it with psql.
    """
    # The daemon has no use for these, and should not pay for importing them.
    from walferry.postgres.setup_plan import check_default_role, plan_setup
    from walferry.postgres.setup_script import setup_script

    settings = load(os.environ, SourceSettings)
    patterns = _patterns(tables) if tables else settings.tables
    with Connections(settings) as connections:
        connection = connections.sql()
        if role is None:
            check_default_role(connection, settings.name)
        plan = plan_setup(connection, settings, settings.name if role is None else role, patterns)
    sys.stdout.buffer.write(setup_script(plan).encode())  # the script says that it is in UTF-8
    for warning in plan.warnings:
        show_error(warning)


def _patterns(arguments: list[str]) -> tuple[Pattern, ...]:
    """Each argument is read as WALFERRY_TABLES is, so it may be a list."""
    adapter: TypeAdapter[tuple[Pattern, ...]] = TypeAdapter(Items[TablePattern])
    try:
        patterns = tuple(pattern for argument in arguments for pattern in adapter.validate_python(argument))
    except ValidationError as error:
        raise SetupError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    if not patterns:  # as from an unset shell variable, which must not come to mean every table
        raise SetupError("the list of tables is empty", fix="name the tables, or write '*' for all")
    return patterns
