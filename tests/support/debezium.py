"""A real Kafka Connect worker that runs Debezium's PostgreSQL connector or its JDBC sink."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import httpx
import javaproperties

from tests.support import kafka
from tests.support.daemon import WALFERRY
from tests.support.fetch import java, maven_libs
from tests.support.ports import free_port
from tests.support.postgres import Database
from tests.support.process import Process

VERSION = "3.7.1.Final"
JDBC_SINK_VERSION = "3.5.0.Final"  # later ones do not resolve from Maven Central
JSON_CONVERTER = "org.apache.kafka.connect.json.JsonConverter"
QUICK_JVM = ("-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")


def source_plugin() -> Path:
    return maven_libs("debezium", [f"io.debezium:debezium-connector-postgres:{VERSION}"])


def sink_plugin() -> Path:
    # Hibernate would find the worker's copies of these modules, which do not fit the plugin's Jackson.
    modules = ("blackbird", "jakarta-xmlbind-annotations")
    jackson = [f"com.fasterxml.jackson.module:jackson-module-{module}:2.19.0" for module in modules]
    return maven_libs("jdbc-sink", [f"io.debezium:debezium-connector-jdbc:{JDBC_SINK_VERSION}", *jackson])


def source_options(db: Database, name: str, options: Mapping[str, object] | None = None) -> dict[str, str]:
    """A connector whose slot and topic prefix are `name`, on the publication `app`."""
    usual = {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name": "pgoutput",
        "database.hostname": "127.0.0.1",
        "database.port": db.server.port,
        "database.user": "postgres",
        "database.dbname": db.name,
        "topic.prefix": name,
        "slot.name": name,
        "publication.name": "app",
        "topic.creation.default.partitions": 3,
        "topic.creation.default.replication.factor": 1,
    }
    return {option: str(value) for option, value in {**usual, **(options or {})}.items()}


class Connect:
    """A standalone worker that writes JSON without schemas. `with` starts and removes it."""

    def __init__(
        self,
        bootstrap: str,
        properties: Mapping[str, object] | None = None,
        jvm: Sequence[str] = QUICK_JVM,
        plugins: Sequence[Path] = (),
    ) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="walferry-connect-"))
        self.worker_file = self.folder / "worker.properties"
        self.process: Process | None = None
        self._jvm = jvm
        self._url = f"http://127.0.0.1:{free_port()}"
        self._http = httpx.Client(base_url=self._url, trust_env=False, timeout=120)
        (self.folder / "plugins").mkdir()
        for plugin in plugins or [source_plugin()]:
            (self.folder / "plugins" / plugin.name).symlink_to(plugin)
        usual = {
            "bootstrap.servers": bootstrap,
            "listeners": self._url,
            "plugin.path": self.folder / "plugins",
            "plugin.discovery": "service_load",
            "offset.storage.file.filename": self.folder / "offsets",
            **{f"{side}.converter": JSON_CONVERTER for side in ("key", "value")},
            **{f"{side}.converter.schemas.enable": "false" for side in ("key", "value")},
        }
        _write_properties(self.worker_file, {**usual, **(properties or {})})

    def __enter__(self) -> Self:
        self.launch()
        self.process.wait_until(self._is_healthy, "Kafka Connect to start", 180)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def launch(self, *connectors: Mapping[str, str]) -> None:
        """Start the worker, with these connectors, and wait for nothing."""
        files = [self.folder / f"{each['name']}.properties" for each in connectors]
        for file, options in zip(files, connectors, strict=True):
            _write_properties(file, options)
        parts = (
            f"org.apache.kafka:connect-{part}:{kafka.VERSION}" for part in ("runtime", "json", "transforms")
        )
        libs = maven_libs("connect", [*parts, "org.slf4j:slf4j-simple:1.7.36"])
        main = "org.apache.kafka.connect.cli.ConnectStandalone"
        command = [java(), *self._jvm, "-cp", f"{libs}/*", main, self.worker_file, *files]
        self.process = Process(command, self.folder / "log")

    def close(self) -> None:
        if self.process:
            self.process.kill()
        self._http.close()
        shutil.rmtree(self.folder)

    def call(self, method: str, path: str, body: object = None) -> Any:
        """Call the REST API under /connectors."""
        response = self._http.request(method, f"/connectors/{path}", json=body)
        if response.is_error:
            raise ChildProcessError(f"Kafka Connect refused {method} {path}: {response.text}")
        return response.json() if response.content else None

    def put(self, name: str, options: Mapping[str, str]) -> None:
        """Create a connector, or change its options."""
        self.call("PUT", f"{name}/config", dict(options))

    def failure(self, name: str) -> str:
        """The stack trace that ended the connector's task, if one has."""
        return "".join(task.get("trace", "") for task in self.call("GET", f"{name}/status")["tasks"])

    def wait_until(self, name: str, condition: Any, what: str, timeout: float = 120) -> Any:
        """Wait on a condition that needs this connector, and fail at once if its task does."""

        def checked() -> Any:
            if not (result := condition()) and (trace := self.failure(name)):
                raise ChildProcessError(f"{name} failed while waiting for {what}:\n{trace}")
            return result

        return self.process.wait_until(checked, what, timeout)

    def wait_streaming(self, name: str, db: Database) -> None:
        """Wait until the connector's copy is over, and it reads the slot of its name."""
        query = """SELECT true FROM pg_replication_slots JOIN pg_stat_replication ON pid = active_pid
                   WHERE slot_name = %s AND state IN ('catchup', 'streaming')"""
        self.wait_until(name, lambda: db.value(query, [name]), f"{name} to stream")

    def imported(self, name: str, options: Mapping[str, str]) -> dict[str, str]:
        """The settings, without their prefix, that `walferry import-debezium` gives for a connector here."""
        file = self.folder / f"{name}.json"
        file.write_text(json.dumps({"name": name, "config": dict(options)}))
        command = [*WALFERRY, "import-debezium", file, "--worker", self.worker_file, "--raw"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise ChildProcessError(f"import-debezium failed:\n{done.stderr}")
        lines = (line for line in done.stdout.splitlines() if line.startswith("WALFERRY_"))
        return dict(line.removeprefix("WALFERRY_").split("=", 1) for line in lines)

    def _is_healthy(self) -> bool:
        try:
            return self._http.get("/health").is_success
        except httpx.TransportError:
            return False


def _write_properties(file: Path, properties: Mapping[str, object]) -> None:
    file.write_text(javaproperties.dumps({name: str(value) for name, value in properties.items()}))
