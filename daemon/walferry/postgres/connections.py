"""The connections of an attempt or a command: all to one server, set up alike, and interruptible.

A URL can lead to several servers, and a standby among them can be hours behind. So the first connection
looks for the server that has the pipeline's slot, and every later one goes to that same server.
"""

import os
import socket
import ssl
import threading
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, Self

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_attempts, conninfo_to_dict
from psycopg.pq import TransactionStatus

from walferry.errors import OutageError
from walferry.replication import ReplicationConnection
from walferry.settings import SourceSettings

Connection = psycopg.Connection[tuple[Any, ...]]

SEARCH_PATH = "pg_catalog, pg_temp"
"""No function that a user made can stand in for PostgreSQL's own, and every other name prints in full."""

_SESSION = {
    # One converter serves the stream and the copy, so both must print values alike.
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "bytea_output": "hex",
    "extra_float_digits": "3",
    "lc_monetary": "C",
    "quote_all_identifiers": "off",
    "standard_conforming_strings": "on",
    "array_nulls": "on",
    # Raise an error rather than hide rows.
    "row_security": "off",
    "statement_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0",
    "transaction_timeout": "0",
    "default_transaction_isolation": "repeatable read",
    "synchronous_commit": "local",
    "synchronize_seqscans": "off",
    "max_parallel_workers_per_gather": "0",
    "jit": "off",
}
_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}
_SENDER_TIMEOUT = """
    SELECT set_config('wal_sender_timeout', {}, false) WHERE current_setting('wal_sender_timeout') = '0'
"""
_SHORTEST_SENDER_SECONDS = 10
# A standby can have a copy of the slot, and the process that updates that copy makes it look active.
_CLAIM = """
    SELECT CASE WHEN NOT pg_is_in_recovery() THEN 2 WHEN (to_jsonb(s) ->> 'synced')::bool THEN 0 ELSE 1 END
           + 2 * EXISTS (SELECT FROM pg_stat_replication WHERE pid = active_pid)::int
    FROM pg_replication_slots s WHERE slot_name = %s
"""
_CERTAIN_CLAIM = 2  # a primary has the slot, or somebody streams from it


class Connections:
    """Opens connections to one server, and closes those that are left when it ends.

    Any thread may open, close and interrupt connections. Each one is for one thread at a time.
    """

    def __init__(self, settings: SourceSettings) -> None:
        self.is_guess = False
        """The URL leads to several servers, and none was sure to be the one that is streamed from."""
        self._settings = settings
        self._server: dict[str, str] = {}
        self._server_started: datetime | None = None
        self._choosing = threading.Lock()
        # Each has a second handle on its socket, which stays valid when libpq closes its own.
        self._open: dict[Connection, socket.socket] = {}
        self._is_over = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        with self._lock:
            self._is_over, remaining = True, list(self._open)
        for connection in remaining:
            _cancel(connection)
            self.close(connection)

    def sql(self) -> Connection:
        return self._connect({"lock_timeout": "250ms"})

    def replication(self) -> ReplicationConnection:
        # Creating a slot waits for open transactions as for locks.
        connection = self._connect({"lock_timeout": "0"}, replication="database")
        # Only this time-out frees the slot of a frozen leader, so it may not be off.
        timeout = f"{max(_SHORTEST_SENDER_SECONDS, self._settings.stall_seconds):.0f}s"
        connection.execute(sql.SQL(_SENDER_TIMEOUT).format(timeout))
        return ReplicationConnection(connection)

    def close(self, connection: Connection) -> None:
        with self._lock:
            connection.close()
            if handle := self._open.pop(connection, None):
                handle.close()

    def interrupt(self) -> None:
        """Makes every call on these connections fail now, in whichever thread, and opens no more."""
        with self._lock:
            self._is_over = True
            for connection, handle in self._open.items():
                _cancel(connection)
                with suppress(OSError):  # already gone
                    handle.shutdown(socket.SHUT_RDWR)

    def _connect(self, session: dict[str, str], **extra: str) -> Connection:
        parameters = {**self._parameters(), **extra}
        with self._choosing:
            if self._server_started is None:
                connection, started = self._open_session({**parameters, **self._find_slot()}, session)
                info = connection.info
                self._server = {"host": info.host, "hostaddr": info.hostaddr, "port": str(info.port)}
                self._server_started = started
                return connection
        connection, started = self._open_session({**parameters, **self._server}, session)
        if started != self._server_started:
            self.close(connection)
            raise OutageError("PostgreSQL restarted, or another server took its address", reason="postgres")
        return connection

    def _find_slot(self) -> dict[str, Any]:
        """The address of the server with the best claim to the slot. With none, libpq's order decides."""
        parameters = self._parameters()
        if parameters.get("target_session_attrs") in ("primary", "read-write"):
            return {}
        candidates = conninfo_attempts(parameters)
        if len(candidates) == 1:
            return {}
        best: dict[str, Any] = {}
        best_claim = 0
        for candidate in candidates:
            if (claim := self._claim_of(candidate)) > best_claim:
                best, best_claim = candidate, claim
            if claim >= _CERTAIN_CLAIM:
                break
        self.is_guess = best_claim < _CERTAIN_CLAIM
        return best

    def _claim_of(self, candidate: dict[str, Any]) -> int:
        try:
            connection, _ = self._open_session(candidate, {})
        except psycopg.OperationalError:  # if no server answers, the real connection says why
            return 0
        try:
            return max((claim for (claim,) in connection.execute(_CLAIM, [self._settings.slot])), default=0)
        finally:
            self.close(connection)

    def _open_session(
        self, parameters: dict[str, Any], session: dict[str, str]
    ) -> tuple[Connection, datetime]:
        """Also gives the time at which the server started, which tells it from any other."""
        connection: Connection = psycopg.connect(autocommit=True, prepare_threshold=None, **parameters)
        with self._lock:
            if self._is_over:
                connection.close()
                raise OutageError("the connections to PostgreSQL were interrupted", reason="postgres")
            self._open[connection] = socket.socket(fileno=os.dup(connection.fileno()))
        values = [sql.SQL("({}, {})").format(*pair) for pair in {**_SESSION, **session}.items()]
        pinning = sql.SQL(
            "SELECT pg_postmaster_start_time(), count(set_config(name, value, false))"
            " FROM (VALUES {}) AS wanted (name, value) WHERE current_setting(name, true) IS NOT NULL"
        )
        # The path comes first and by itself, since it decides what the names in any query mean.
        connection.execute(f"SET search_path = {SEARCH_PATH}")
        [(started, _)] = connection.execute(pinning.format(sql.SQL(", ").join(values)))
        return connection, started

    def _parameters(self) -> dict[str, Any]:
        settings = self._settings.current()
        given = conninfo_to_dict(settings.postgres_url.get_secret_value())
        given.pop("replication", None)  # each connection decides that for itself
        parameters = {**_DEFAULTS, "fallback_application_name": f"walferry:{settings.name}"}
        if "," in str(given.get("host", "")):
            parameters["target_session_attrs"] = "primary"
        if settings.postgres_password:
            given["password"] = settings.postgres_password.get_secret_value()
        return {**parameters, **given, **_system_authorities(given), "client_encoding": "UTF8"}


def receive_buffer_bytes(connection: Connection) -> int:
    """The present size of its socket's buffer, which the operating system adapts to the traffic."""
    with socket.socket(fileno=os.dup(connection.fileno())) as handle:
        return handle.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)


def _system_authorities(given: Mapping[str, object]) -> dict[str, str]:
    """The OpenSSL inside psycopg's wheel looks for them in a folder of the machine that built it."""
    wanted = given.get("sslrootcert", os.environ.get("PGSSLROOTCERT")) == "system"
    # With any weaker mode, libpq refuses `system` and says why.
    mode = given.get("sslmode", os.environ.get("PGSSLMODE", "verify-full"))
    if not wanted or mode != "verify-full":
        return {}
    file = ssl.get_default_verify_paths().cafile
    return {"sslrootcert": file, "sslmode": "verify-full"} if file else {}


def _cancel(connection: Connection) -> None:
    """A backend that waits for a lock would not notice that we left."""
    if connection.info.transaction_status == TransactionStatus.ACTIVE:
        with suppress(psycopg.OperationalError):  # then the server is out of reach, and so is its backend
            connection.cancel_safe(timeout=1)
