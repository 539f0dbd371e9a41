"""Translates a connector, has a real shell read the env file, and gives that to the real settings."""

import json
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest

from walferry.debezium.translation import translate
from walferry.settings import load
from walferry.settings.env_file import added_variables

BASE = {
    "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
    "plugin.name": "pgoutput",
    "topic.prefix": "shop",
    "database.hostname": "db",
    "database.dbname": "shop",
    "database.user": "cdc",
}


@dataclass
class Translation:
    text: str
    problems: str
    variables: dict
    folder: Path

    @cached_property
    def environment(self):
        (self.folder / "env").write_text(self.text)
        script = "set -aeu; . ./env; /usr/bin/env -0"
        done = subprocess.run(
            ["/bin/sh", "-c", script], cwd=self.folder, env=self.variables, capture_output=True, check=True
        )
        assert not done.stderr
        pairs = (item.partition("=") for item in done.stdout.decode().split("\0"))
        by_shell = {name: value for name, _, value in pairs if name.startswith("WALFERRY_")}
        assert added_variables(self.folder / "env", self.variables) == by_shell
        return by_shell

    @cached_property
    def settings(self):
        (secret := self.folder / "secret").write_text("mounted")
        mounted = {name: str(secret) for name in self.environment if name.endswith("_FILE")}
        return load({"WALFERRY_KAFKA_BOOTSTRAP_SERVERS": "kafka:9092", **self.environment, **mounted})

    @property
    def ignored(self):
        return [line.removeprefix("#   ") for line in self.text.splitlines() if line.startswith("#   ")]


@pytest.fixture
def samples():
    return Path(__file__).with_name("samples")


@pytest.fixture
def imported(tmp_path):
    """Takes files, or the options that differ from BASE and those of a worker."""

    def file(name, source, base):
        if isinstance(source, dict):
            (tmp_path / name).write_text(json.dumps(base | source))
            return tmp_path / name
        return source

    def run(connector, worker=None, **variables):
        env_file = translate(file("connector.json", connector, BASE), file("worker.json", worker, {}))
        return Translation(
            env_file.render(raw=False), "\n".join(map(str, env_file.problems)), variables, tmp_path
        )

    return run
