"""An attempt's connections: all to one server, set up alike, and interruptible."""

import os
import socket
import threading
from contextlib import suppress
from datetime import datetime
from typing import Any, Self

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from walferry.errors import OutageError
from walferry.replication import ReplicationConnection
from walferry.settings import Settings

Connection = psycopg.Connection[tuple[Any, ...]]

_SESSION = {
    # One converter serves the stream and the copy, so both must print values alike.
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "bytea_output": "hex",
    "extra_float_digits": "3",
    "lc_monetary": "C",
    "standard_conforming_strings": "on",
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


class Connections:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._server: dict[str, str] = {}
        self._server_started: datetime | None = None
        # Each has a second handle on its socket, which stays valid when libpq closes its own.
        self._open: dict[Connection, socket.socket] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        for connection in list(self._open):
            _cancel(connection)
            self.close(connection)

    def sql(self) -> Connection:
        return self._connect({"lock_timeout": "250ms"})

    def replication(self) -> ReplicationConnection:
        # Creating a slot waits for open transactions as for locks.
        return ReplicationConnection(self._connect({"lock_timeout": "0"}, replication="database"))

    def close(self, connection: Connection) -> None:
        with self._lock:
            connection.close()
            self._open.pop(connection).close()

    def interrupt(self) -> None:
        """Makes every call on these connections fail now, in whichever thread."""
        with self._lock:
            for connection, handle in self._open.items():
                _cancel(connection)
                with suppress(OSError):  # already gone
                    handle.shutdown(socket.SHUT_RDWR)

    def _connect(self, session: dict[str, str], **extra: str) -> Connection:
        parameters = {**self._parameters(), **self._server, **extra}
        connection: Connection = psycopg.connect(autocommit=True, prepare_threshold=None, **parameters)
        with self._lock:
            self._open[connection] = socket.socket(fileno=os.dup(connection.fileno()))
        values = [sql.SQL("({}, {})").format(*pair) for pair in {**_SESSION, **session}.items()]
        pinning = sql.SQL(
            "SELECT pg_postmaster_start_time(), count(set_config(name, value, false))"
            " FROM (VALUES {}) AS wanted (name, value) WHERE current_setting(name, true) IS NOT NULL"
        )
        [(started, _)] = connection.execute(pinning.format(sql.SQL(", ").join(values)))
        if self._server_started not in (None, started):
            raise OutageError("PostgreSQL restarted, or another server took its address", reason="postgres")
        info = connection.info
        self._server = {"host": info.host, "hostaddr": info.hostaddr, "port": str(info.port)}
        self._server_started = started
        return connection

    def _parameters(self) -> dict[str, Any]:
        settings = self._settings.current()
        given = conninfo_to_dict(settings.postgres_url.get_secret_value())
        parameters = {**_DEFAULTS, "fallback_application_name": f"walferry:{settings.name}"}
        if "," in str(given.get("host", "")):
            parameters["target_session_attrs"] = "primary"
        if settings.postgres_password:
            given["password"] = settings.postgres_password.get_secret_value()
        return {**parameters, **given, "client_encoding": "UTF8"}


def _cancel(connection: Connection) -> None:
    """A backend that waits for a lock would not notice that we left."""
    if connection.info.transaction_status == TransactionStatus.ACTIVE:
        with suppress(psycopg.OperationalError):  # then the server is out of reach, and so is its backend
            connection.cancel_safe(timeout=1)
