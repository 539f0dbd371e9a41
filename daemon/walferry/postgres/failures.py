"""What PostgreSQL's errors mean for an operator.

For a value that has no UTF-8 form, PostgreSQL names only its bytes, so this module also finds its table.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import psycopg
from psycopg import errors, sql

from walferry.errors import GapError, OutageError, SetupError, UnpublishableError, WalferryError
from walferry.fixes import RESET, Command, Fix
from walferry.postgres.connections import Connection, Connections
from walferry.replication import SqlSlots, pgoutput_options
from walferry.settings import Settings

POOLER_FIX = "point WALFERRY_POSTGRES_URL at PostgreSQL's own host and port, and not at a pooler"
NOT_UTF8 = (
    "Records are UTF-8, and the database's encoding lets in bytes that stand for no character:"
    " any byte under SQL_ASCII, and a few under WIN1252 and the like."
)

_ENCODING_ERRORS = (errors.CharacterNotInRepertoire, errors.UntranslatableCharacter)
_SEARCH_SECONDS = 20

# SQL_ASCII turns the conversion off for this statement. A change's bytes 2 to 5 are its table's oid.
_TABLE_AT = """
    SELECT count(*), min(('x' || encode(substr(data, 2, 4), 'hex'))::bit(32)::bigint)
                     FILTER (WHERE lsn = %(lsn)s::pg_lsn AND substr(data, 1, 1) IN ('I', 'U', 'D'))
    FROM pg_logical_slot_peek_binary_changes(
        CASE WHEN set_config('client_encoding', 'SQL_ASCII', true) IS NOT NULL THEN %(slot)s::name END,
        NULL, %(limit)s, VARIADIC %(options)s::text[])
"""
_TABLE_NAME = (
    "SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = %s"
)


class _Rule(NamedTuple):
    """A family of PostgreSQL's errors, and how to explain it."""

    # Searched in "<SQLSTATE> <message>". A refused connection has no SQLSTATE, so "^ " marks its
    # phrases, which another error could hold in a table's name.
    pattern: str
    kind: type[WalferryError]
    reason: str
    fix: str
    why: str = ""


_RULES = (
    _Rule(
        r"^28|^ .*(no password supplied|authentication failed for|no pg_hba.conf entry|"
        r"pg_hba.conf rejects|role .* does not exist|not permitted to log in)",
        SetupError,
        "sign_in",
        "correct the user in WALFERRY_POSTGRES_URL, WALFERRY_POSTGRES_PASSWORD, or the server's pg_hba.conf",
    ),
    _Rule(
        r"^ .*(certificate\b|private key file|does not support SSL|weak sslmode|invalid \w+ value)",
        SetupError,
        "sign_in",
        "correct sslmode, sslrootcert, sslcert, sslkey or the option named, in WALFERRY_POSTGRES_URL",
    ),
    _Rule(
        r"^3D000|^ .*database .* does not exist",
        SetupError,
        "server",
        "correct the database in WALFERRY_POSTGRES_URL",
    ),
    _Rule(
        r'unsupported startup parameter|no such database|pooling mode|^42601 .*"IDENTIFY_SYSTEM"',
        SetupError,
        "server",
        POOLER_FIX,
    ),
    _Rule(
        r"may not be used as an output plugin",
        SetupError,
        "server",
        "add pgoutput to the server's output_plugin_libraries, or for this role alone run:"
        " ALTER ROLE <the role> SET output_plugin_libraries = pgoutput;",
    ),
    _Rule(
        r"to start (a )?(walsender|WAL sender)|to use replication slots",
        SetupError,
        "rights",
        "run: ALTER ROLE <the role> REPLICATION; (on RDS: GRANT rds_replication TO <the role>;)",
    ),
    _Rule(
        r"exceeds \"?max_wal_senders",
        SetupError,
        "server",
        "see what it is with SHOW max_wal_senders; then raise it with"
        " ALTER SYSTEM SET max_wal_senders = <a higher number>; and restart PostgreSQL",
    ),
    _Rule(r"row-level security", SetupError, "rights", "run: ALTER ROLE <the role> BYPASSRLS;"),
    _Rule(r"^42501|permission denied", SetupError, "rights", "grant the right that is named above"),
    _Rule(
        r"^42704 publication",
        GapError,
        "publication_gone",
        Fix(
            "if it is new in WALFERRY_PUBLICATIONS, take it out, let walferry catch up, and put it back;"
            " otherwise ",
            RESET,
        ),
        "The slot holds changes from a time when the publication did not exist, and cannot get past them.",
    ),
    _Rule(
        r"^0A000 cannot use different",
        GapError,
        "publication_gone",
        Fix("give the table the same columns in each publication, and ", RESET),
        "The slot holds changes from a time when the publications disagreed, and cannot get past them.",
    ),
    _Rule(
        r"^22021|^22P05",
        UnpublishableError,
        "encoding",
        Fix(
            "correct the value, or move the database to UTF8; if the slot still holds the old value, ", RESET
        ),
        NOT_UTF8,
    ),
)


def explain(error: psycopg.Error) -> WalferryError:
    message = error.diag.message_primary or " ".join(str(error).split())
    # A data exception's message quotes the value.
    shown = type(error).__name__ if isinstance(error, psycopg.DataError) else message
    for rule in _RULES:
        if re.search(rule.pattern, f"{error.sqlstate or ''} {message}"):
            if rule.reason == "encoding":
                shown = "a value has an invalid byte sequence for encoding UTF8"
            return rule.kind(f"PostgreSQL says: {shown}", why=rule.why, fix=rule.fix, reason=rule.reason)
    return OutageError(f"PostgreSQL: {shown}", reason="postgres")


@contextmanager
def naming_table(schema: str, name: str) -> Iterator[None]:
    """Around a read of one table."""
    try:
        yield
    except _ENCODING_ERRORS as error:
        raise _encoding_error(error, schema, name, "walferry then goes on by itself") from None


def located(failure: Exception, settings: Settings) -> Exception:
    """For such an error in the stream, one that names the table if it can be found. Otherwise `failure`."""
    if not isinstance(failure, _ENCODING_ERRORS):
        return failure
    if not (lsn := re.search(r"\b[0-9A-F]+/[0-9A-F]+\b", failure.diag.context or "")):
        return failure
    try:
        with Connections(settings) as connections:
            table = _table_at(connections.sql(), settings, lsn[0])
    except psycopg.Error:  # with no free slot, say, the general explanation has to do
        return failure
    way_out = Fix("PostgreSQL cannot stream past the old value, so then ", RESET)
    return _encoding_error(failure, table[0], table[1], way_out) if table else failure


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
                return connection.execute(_TABLE_NAME, [oid]).fetchone()
            limit *= 8


def _encoding_error(error: psycopg.Error, schema: str, name: str, then: str) -> UnpublishableError:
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
