"""Real `walferry mirror` processes, and the DuckDB files that they write."""

import subprocess
from pathlib import Path
from typing import Any

import duckdb

from tests.support.daemon import Daemon, Pipeline
from tests.support.ports import free_port
from tests.support.process import Process
from tests.support.waiting import wait_until


class MirrorProcess(Daemon):
    """A mirror of the pipeline that is not told where the source is. `with` kills it at the end."""

    def __init__(self, pipeline: Pipeline, to: str, *arguments: str, **settings: str) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [*pipeline.program, "mirror", "--to", to, f"--port={port}", *arguments]
        environment = pipeline.environment(postgres_url=None, **settings)
        Process.__init__(self, command, pipeline.folder / f"mirror-{port}.log", env=environment)

    def __enter__(self) -> "MirrorProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


def mirror_once(pipeline: Pipeline, to: str, *tables: str) -> subprocess.CompletedProcess[str]:
    return pipeline.command("mirror", "--to", to, "--until-caught-up", *tables, postgres_url=None)


class DuckFile:
    """Read and written as `tests.support.postgres.Database` is. Each call waits until the file is free."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.url = f"duckdb:{path}"

    def connect(self) -> duckdb.DuckDBPyConnection:
        return wait_until(self._try_connect, f"{self.path} to be free")

    def execute(self, sql: str) -> None:
        self.rows(sql)

    def rows(self, sql: str) -> list[tuple]:
        with self.connect() as connection:
            connection.execute("SET TimeZone = 'UTC'")
            return connection.execute(sql).fetchall()

    def value(self, sql: str) -> Any:
        rows = self.rows(sql)
        return rows[0][0] if rows else None

    def _try_connect(self) -> duckdb.DuckDBPyConnection | None:
        try:
            return duckdb.connect(self.path)
        except duckdb.IOException as error:
            if "Could not set lock" not in str(error):
                raise
            return None
