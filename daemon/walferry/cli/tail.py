"""The `tail` command."""

import sys
from typing import Annotated

import typer

from walferry.cli.terminal import printable, say


def tail(
    table: Annotated[str, typer.Argument(help="A table as schema.table, or one of the pipeline's topics.")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing new records.")] = False,
    key: Annotated[
        str | None, typer.Option(help="""Only this key's records: 7, or 7,2, or id=7, or '{"id":7}'.""")
    ] = None,
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=0, max=100_000, help="How many of the latest to print.")
    ] = 10,
) -> None:
    """Print a table's latest committed records as lines of JSON, oldest first. Needs no PostgreSQL."""
    from walferry.tail.following import print_records  # the daemon starts without the consumer

    print_records(table, key, limit, follow=follow, say=say, remark=_remark)


def _remark(text: str) -> None:
    print(printable(text), file=sys.stderr)
