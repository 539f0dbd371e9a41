"""Naming the table behind a value that has no UTF-8 form. PostgreSQL's error names only its bytes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import psycopg
from psycopg import errors, sql

from walferry.errors import UnpublishableError
from walferry.fixes import RESET, Command, Fix
from walferry.postgres.connections import Connection, Connections
from walferry.postgres.failures import NOT_UTF8
from walferry.replication import SqlSlots, pgoutput_options
from walferry.settings import Settings

_ERRORS = (errors.CharacterNotInRepertoire, errors.UntranslatableCharacter)
_SEARCH_SECONDS = 20

# SQL_ASCII turns the conversion off for this statement. A change's bytes 2 to 5 are its table's oid.
_TABLE_AT = """
    SELECT count(*), min(('x' || encode(substr(data, 2, 4), 'hex'))::bit(32)::bigint)
                     FILTER (WHERE lsn = %(lsn)s::pg_lsn AND substr(data, 1, 1) IN ('I', 'U', 'D'))
    FROM pg_logical_slot_peek_binary_changes(
        CASE WHEN set_config('client_encoding', 'SQL_ASCII', true) IS NOT NULL THEN %(slot)s::name END,
        NULL, %(limit)s, VARIADIC %(options)s::text[])
"""
_NAME = "SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = %s"


@contextmanager
def naming_table(schema: str, name: str) -> Iterator[None]:
    """Around a read of one table."""
    try:
        yield
    except _ERRORS as error:
        raise _fault(error, schema, name, "walferry then goes on by itself") from None


def located(failure: Exception, settings: Settings) -> Exception:
    """For such an error in the stream, one that names the table if it can be found. Otherwise `failure`."""
    if not isinstance(failure, _ERRORS):
        return failure
    if not (lsn := re.search(r"\b[0-9A-F]+/[0-9A-F]+\b", failure.diag.context or "")):
        return failure
    try:
        with Connections(settings) as connections:
            table = _table_at(connections.sql(), settings, lsn[0])
    except psycopg.Error:  # with no free slot, say, the general explanation has to do
        return failure
    way_out = Fix("PostgreSQL cannot stream past the old value, so then ", RESET)
    return _fault(failure, table[0], table[1], way_out) if table else failure


def _table_at(connection: Connection, settings: Settings, lsn: str) -> tuple[str, ...] | None:
    """Decodes a copy of the slot, as far as the change at `lsn`."""
    connection.execute(f"SET statement_timeout = '{_SEARCH_SECONDS}s'")
    options = list(chain.from_iterable(pgoutput_options(settings.publications).items()))
    with SqlSlots(connection).temporary_copy(settings.slot) as copy:
        limit = 1000
        while True:
            arguments = {"lsn": lsn, "slot": copy, "limit": limit, "options": options}
            [(count, oid)] = connection.execute(_TABLE_AT, arguments)
            if oid or count < limit:
                return connection.execute(_NAME, [oid]).fetchone()
            limit *= 8


def _fault(error: psycopg.Error, schema: str, name: str, then: str) -> UnpublishableError:
    # The bytes after the first may be part of the value's text, which no message may hold.
    byte = re.search(r"0x([0-9a-f]{2})", error.diag.message_primary or "")
    rows = sql.SQL(
        "SELECT ctid FROM {} AS whole_row"
        " WHERE position(decode({}, 'hex') IN convert_to(whole_row::text, getdatabaseencoding())) > 0;"
    ).format(sql.Identifier(schema, name), byte[1] if byte else "")
    return UnpublishableError(
        f"table {schema}.{name} has a value that cannot be converted to UTF8",
        why=NOT_UTF8,
        fix=Fix("correct it, in the rows that this finds: ", Command(rows.as_string(), "sql"), " ", then),
        reason="encoding",
    )
