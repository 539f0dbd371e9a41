"""Throwaway PostgreSQL servers, and databases in them."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import psycopg
from psycopg.sql import SQL, Identifier

from tests.support.fetch import cached, conda_prefix
from tests.support.ports import free_port
from tests.support.process import Process
from tests.support.waiting import wait_until

NEWEST_MAJOR = 18
MAJOR = int(os.environ.get("TEST_POSTGRES_MAJOR", NEWEST_MAJOR))
SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "wal_level": "logical",
    "max_replication_slots": 40,
    "max_wal_senders": 40,
    "fsync": "off",
    "full_page_writes": "off",
    "jit": "off",
    "timezone": "UTC",
    "log_line_prefix": "%m [%p] %a ",
    **dict(each.split("=", 1) for each in os.environ.get("TEST_POSTGRES_SETTINGS", "").split()),
}
STOP_SIGNALS = {"smart": signal.SIGTERM, "fast": signal.SIGINT, "immediate": signal.SIGQUIT}

# PostgreSQL refuses to run as root.
_OWNER = pwd.getpwnam("nobody") if os.getuid() == 0 else None
_AS_OWNER = {"user": _OWNER.pw_uid, "group": _OWNER.pw_gid, "extra_groups": []} if _OWNER else {}


def postgres_bin(major: int = MAJOR) -> Path:
    extensions = ["pgvector", "postgis"] if major == NEWEST_MAJOR else []
    return conda_prefix(f"postgresql-{major}", [f"postgresql={major}", *extensions]) / "bin"


def give_to_server(path: Path) -> None:
    """Make a file or folder belong to the user that the servers run as."""
    if _OWNER:
        os.chown(path, _OWNER.pw_uid, _OWNER.pw_gid)


class Postgres:
    """A cluster in a temporary folder that trusts every local connection. `with` starts and removes it."""

    def __init__(self, major: int = MAJOR, settings: Mapping[str, object] | None = None) -> None:
        self.major = major
        self.bin = postgres_bin(major)
        self.port = free_port()
        self.settings = {**SETTINGS, **(settings or {})}  # written out again at each start
        self.folder = Path(tempfile.mkdtemp(prefix="walferry-postgres-"))
        self.data_dir = self.folder / "data"
        self.process: Process | None = None
        give_to_server(self.folder)
        self.run("cp", "-Rp", self._template(), self.data_dir)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def url(self) -> str:
        return self.database("postgres").url

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.running

    def start(self) -> Self:
        lines = (f"{name} = {_quoted(value)}\n" for name, value in self.settings.items())
        (self.data_dir / "postgresql.conf").write_text("".join(lines))
        command = [self.bin / "postgres", "-D", self.data_dir, "-p", str(self.port)]
        self.process = Process(command, self.folder / "log", cwd=self.folder, **_AS_OWNER)
        self.process.wait_until(self._accepts_connections, "PostgreSQL to start")
        return self

    def stop(self, mode: str = "fast", timeout: float = 60) -> None:
        self.process.signal(STOP_SIGNALS[mode])
        self.process.wait_exit(timeout)

    def restart(self, mode: str = "fast") -> None:
        self.stop(mode)
        self.start()

    def close(self) -> None:
        if self.running:
            self.process.thaw()
            self.stop("immediate")
        shutil.rmtree(self.folder)

    def run(self, program: str, *arguments: str | Path) -> str:
        """Run one of this major's programs, or of the system's, as the server's user."""
        path = shutil.which(program, path=self.bin) or program
        done = subprocess.run(
            [path, *arguments], cwd=self.folder, capture_output=True, text=True, check=False, **_AS_OWNER
        )
        if done.returncode:
            raise ChildProcessError(f"{program} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def standby(self, settings: Mapping[str, object] | None = None, slot: str | None = None) -> "Postgres":
        """Return a streaming replica, not yet started. Its application_name is `standby`."""
        source = f"host=127.0.0.1 port={self.port} user=postgres dbname=postgres application_name=standby"
        following = {"primary_conninfo": source, "primary_slot_name": slot or ""}
        if slot:
            self.admin.execute("SELECT pg_create_physical_replication_slot(%s, true)", [slot])
        standby = Postgres(self.major, {**self.settings, **following, **(settings or {})})
        shutil.rmtree(standby.data_dir)
        standby.run("pg_basebackup", "-d", source, "-D", standby.data_dir, "--checkpoint=fast", "--no-sync")
        (standby.data_dir / "standby.signal").touch()
        return standby

    def promote(self) -> None:
        assert self.admin.value("SELECT pg_promote()")

    @cached_property
    def admin(self) -> "Database":
        return self.database("postgres")

    def database(self, name: str) -> "Database":
        return Database(self, name)

    def create_database(self, options: str = "") -> "Database":
        """`options` is what follows the name in CREATE DATABASE."""
        name = f"db_{secrets.token_hex(4)}"
        self.admin.execute(f"CREATE DATABASE {name} {options}")
        return self.database(name)

    def _accepts_connections(self) -> bool:
        return psycopg.pq.PGconn.ping(self.url.encode()) == psycopg.pq.Ping.OK

    def _template(self) -> Path:
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]

        def initdb(folder: Path) -> None:
            give_to_server(folder)
            self.run("initdb", *options, folder / "data")

        return cached(f"initdb-{self.major}", [str(self.bin), *options], initdb) / "data"


class Database:
    """Each call has a connection of its own, so threads can share it and a restart does not break it."""

    def __init__(self, server: Postgres, name: str) -> None:
        self.server = server
        self.name = name
        self.url = f"postgresql://postgres@127.0.0.1:{server.port}/{name}"

    def connect(self, **options: Any) -> psycopg.Connection:
        """A connection that the caller closes; in autocommit unless `autocommit=False` is given."""
        return psycopg.connect(self.url, **{"autocommit": True, "client_encoding": "UTF8", **options})

    def execute(self, sql: Any, params: Any = None) -> None:
        with self.connect() as connection:
            connection.execute(sql, params)

    def rows(self, sql: Any, params: Any = None) -> list[tuple]:
        with self.connect() as connection:
            return connection.execute(sql, params).fetchall()

    def value(self, sql: Any, params: Any = None) -> Any:
        """The first column of the first row, or None if there is no row."""
        rows = self.rows(sql, params)
        return rows[0][0] if rows else None

    def drop(self) -> None:
        """Drop it with its slots, whoever is connected."""
        wait_until(self._try_drop, f"the slots of {self.name} to be released")

    def _try_drop(self) -> bool:
        with self.server.admin.connect() as admin:
            admin.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [self.name]
            )
            try:
                admin.execute(SQL("DROP DATABASE IF EXISTS {} (FORCE)").format(Identifier(self.name)))
            except psycopg.errors.ObjectInUse:
                return False
        return True


def _quoted(value: object) -> str:
    return "'" + str(value).replace("'", "''") + "'"
