"""What PostgreSQL's errors mean for an operator."""

import re
from typing import NamedTuple

import psycopg

from walferry.errors import GapError, OutageError, SetupError, UnpublishableError, WalferryError
from walferry.fixes import RESET, Fix

POOLER_FIX = "point WALFERRY_POSTGRES_URL at PostgreSQL's own host and port, and not at a pooler"
NOT_UTF8 = (
    "Records are UTF-8, and the database's encoding lets in bytes that stand for no character:"
    " any byte under SQL_ASCII, and a few under WIN1252 and the like."
)


class _Rule(NamedTuple):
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
