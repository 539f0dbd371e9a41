"""A user's `--where`: checking it before a copy, and reporting its failure during one."""

import psycopg
from psycopg import errors, sql
from psycopg.pq import ExecStatus

from walferry.errors import SetupError
from walferry.replication.copying import select_rows
from walferry.source.catalog import SourceTable
from walferry.source.connections import Connection


class ConditionFailed(Exception):
    """The server raised an error while it applied a `--where`. Its own message could quote a value."""

    def __init__(self, error: psycopg.Error) -> None:
        super().__init__(f"--where failed with {type(error).__name__} (SQLSTATE {error.sqlstate})")


def check_condition(connection: Connection, source: SourceTable, where: str) -> None:
    """Refuses anything but one boolean expression. The server only parses it.

    Text that parses bare has balanced brackets and quotes. If it also parses in brackets, then it has
    no clause or statement of its own.
    """
    published = source.published
    for leaf in published.leaves[:1]:
        bare = sql.SQL("SELECT FROM {} AS {} WHERE {}\n").format(
            sql.Identifier(leaf.schema, leaf.name), sql.Identifier(published.name), sql.SQL(where)
        )
        fault = "it holds a NUL character" if "\0" in where else _fault(connection, bare)
        if fault := fault or _fault(connection, select_rows(published, leaf, where=where)):
            raise SetupError(
                f"--where does not fit {source.table}: {fault}",
                fix='give one boolean expression over the table\'s columns, such as "id > 100"',
            )


def _fault(connection: Connection, query: sql.Composed) -> str | None:
    """What the server's parser has against it."""
    result = connection.pgconn.prepare(b"", query.as_bytes(connection))
    if result.status == ExecStatus.COMMAND_OK:
        return "it has a parameter" if connection.pgconn.describe_prepared(b"").nparams else None
    error = errors.error_from_result(result)
    if isinstance(error, errors.LockNotAvailable):
        raise SetupError("--where could not be checked, as a table is locked", fix="try again later")
    if connection.closed:
        raise error
    return error.diag.message_primary or str(error)
