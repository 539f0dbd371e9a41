"""A user's `--where`: checking it before a copy, applying it, and reporting its failure.

Our sessions see only `pg_catalog`. There a user's `email = 'A@x'` would compare a citext as text, and
quietly match other rows than in psql. So a condition is parsed under the role's own search path, and its
query returns to ours before it prints a row.
"""

import psycopg
from psycopg import errors, sql
from psycopg.pq import ExecStatus

from walferry.errors import SetupError
from walferry.postgres.catalog import SourceTable
from walferry.postgres.connections import SEARCH_PATH, Connection
from walferry.replication.copying import select_rows
from walferry.replication.publications import Leaf, PlannedTable

_TO_OWN_PATH = """
    SELECT set_config('search_path', concat_ws(', ', 'pg_catalog', nullif(reset_val, '')), true)
    FROM pg_settings WHERE name = 'search_path'
"""
_BACK_TO_OUR_PATH = f"(SELECT pg_catalog.set_config('search_path', '{SEARCH_PATH}', true)) IS NOT NULL"


class ConditionFailed(Exception):
    """The server raised an error while it applied a `--where`. Its own message could quote a value."""

    def __init__(self, error: psycopg.Error) -> None:
        super().__init__(f"--where failed with {type(error).__name__} (SQLSTATE {error.sqlstate})")


def select_matching(
    connection: Connection, table: PlannedTable, leaf: Leaf, tids: range | None, where: str | None
) -> sql.Composed:
    """The query for the rows that meet a checked condition. It must come next in the open transaction."""
    if not where:
        return select_rows(table, leaf, tids)
    connection.execute(_TO_OWN_PATH)
    return select_rows(table, leaf, tids, f"{_BACK_TO_OUR_PATH} AND ({where}\n)")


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
    with connection.transaction(force_rollback=True):
        connection.execute(_TO_OWN_PATH)
        result = connection.pgconn.prepare(b"", query.as_bytes(connection))
        if result.status == ExecStatus.COMMAND_OK:
            return "it has a parameter" if connection.pgconn.describe_prepared(b"").nparams else None
    error = errors.error_from_result(result)
    if isinstance(error, errors.LockNotAvailable):
        raise SetupError("--where could not be checked, as a table is locked", fix="try again later")
    if connection.closed:
        raise error
    return error.diag.message_primary or str(error)
