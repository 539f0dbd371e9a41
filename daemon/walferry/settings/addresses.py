"""Parses the addresses of PostgreSQL and Kafka, including the forms that other programs use.

An address may contain a password, so no error message here quotes one.
"""

import difflib
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from psycopg import ProgrammingError, pq
from psycopg.conninfo import conninfo_to_dict

_OTHER_SCHEME = re.compile(r"\A(jdbc:|r2dbc:)?(postgres(ql)?|postgis|pgsql)(\+\w+)?://", re.IGNORECASE)
_NO_URL = (
    "this is no libpq URL; write postgresql://user@host:5432/database, "
    "and percent-encode a password or put it in WALFERRY_POSTGRES_PASSWORD"
)
# Parameters of JDBC, Prisma, asyncpg, pgx and others, each with libpq's equivalent if there is one.
_FOREIGN_PARAMETERS = {
    "ssl": "sslmode",
    "sslaccept": "sslmode",
    "username": "user",
    "database": "dbname",
    **dict.fromkeys(("schema", "currentschema", "search_path", "timezone", "charset", "encoding")),
    **dict.fromkeys(("pgbouncer", "supa", "pool", "pool_timeout", "pool_max_conns", "connection_limit")),
    **dict.fromkeys(("sslfactory", "stringtype", "preparethreshold", "rewritebatchedinserts")),
    **dict.fromkeys(("sockettimeout", "socket_timeout", "statement_timeout", "serverversion")),
}

_PROTOCOLS = ("plaintext", "ssl", "sasl_plaintext", "sasl_ssl")
_NO_BROKERS = "write the brokers as host:port,host:port"


def libpq_url(text: str) -> str:
    """The URL in the form that libpq accepts. Raises ValueError, which says what is wrong."""
    text = _OTHER_SCHEME.sub("postgresql://", text)
    try:
        parts = conninfo_to_dict(text)
    except ProgrammingError:  # libpq's own message quotes the text, password and all
        raise ValueError(_unknown_parameter(text) or _NO_URL) from None
    if any(
        re.search(r"[\u00a0\u202f]\w+=", str(value)) for name, value in parts.items() if name != "password"
    ):
        raise ValueError("it has a no-break space, as text from a web page can; type a plain one instead")
    # A bare @ or / in a password leaves a piece of it in another part, which errors would then quote.
    host, port, database = (str(parts.get(name, "")) for name in ("host", "port", "dbname"))
    spilled = "://" in text and ("@" in database or ("@" in host[1:] and not host.startswith("/")))
    if spilled or ";" in host or not re.fullmatch(r"[\d, ]*", port):
        raise ValueError(_NO_URL)
    return text


def _unknown_parameter(url: str) -> str | None:
    """An error message for a parameter that libpq does not know, if the URL has one.

    It quotes the parameter only if it recognises the name, since any other text may be part of a password.
    """
    known = [option.keyword.decode() for option in pq.Conninfo.get_defaults()]
    query = url.partition("?")[2] if url.startswith("postgresql://") else ""
    for place, pair in enumerate(filter(None, query.split("&")), 1):
        name = unquote(pair.partition("=")[0])
        if name in known or pair == "ssl=true":
            continue
        nearest = difflib.get_close_matches(name.lower(), known, 1, 0.85)
        if ours := _FOREIGN_PARAMETERS.get(name.lower(), next(iter(nearest), None)):
            return f"libpq has no parameter {name}; its own is {ours}"
        if name.lower() in _FOREIGN_PARAMETERS:
            return f"libpq has no parameter {name}, and walferry does not need it; remove it"
        return f"libpq does not know parameter number {place} after the ?; remove it. Otherwise {_NO_URL}"
    return None


class Broker(NamedTuple):
    """One of the bootstrap servers."""

    address: str
    protocol: str | None
    """The security protocol that was written before it, as in `SASL_SSL://host:9092`."""


def brokers(items: Iterable[str]) -> tuple[list[Broker], list[str]]:
    """The valid brokers, and a message for each invalid one. Raises ValueError if none is valid."""
    found, faults = [], []
    for word in re.findall(r"[^\s;\"']+", " ".join(items)):
        try:
            found.append(_broker(word))
        except ValueError as fault:
            faults.append(str(fault))
    if not found:
        raise ValueError(next(iter(faults), _NO_BROKERS))
    return found, faults


def _broker(word: str) -> Broker:
    scheme, _, address = word.rpartition("://")
    scheme, address = scheme.lower().removeprefix("kafka+"), address.rstrip("/")
    if "@" in word:
        raise ValueError(
            "put the sign-in in WALFERRY_KAFKA_SASL_USERNAME and _PASSWORD, and not in a broker's address"
        )
    if scheme in ("http", "https"):
        raise ValueError(f"{scheme}:// marks a REST endpoint, which does not speak Kafka; {_NO_BROKERS}")
    try:
        parts = urlsplit(f"//{address}")
        is_address = parts.netloc == address and parts.hostname and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address:
        raise ValueError(f"a part of it is no broker's address; {_NO_BROKERS}")
    # Any other scheme is a listener's name, which says nothing about its protocol.
    return Broker(address, scheme if scheme in _PROTOCOLS else None)
