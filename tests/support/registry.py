"""A real schema registry: Apicurio, through the Confluent API that it also serves."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.fetch import SYSTEM_TRUST_STORE, cached, java, java_home
from tests.support.ports import free_port
from tests.support.process import Process

APICURIO = "io.apicurio:apicurio-registry-app:2.3.1.Final:tar.gz:all"


class SchemaRegistry:
    def __init__(self, url: str, process: Process) -> None:
        self.url = url
        self.process = process

    def request(self, method: str, path: str, body: object = None) -> object:
        response = httpx.request(method, f"{self.url}/{path}", json=body, trust_env=False, timeout=60)
        return response.raise_for_status().json()

    def answers(self) -> bool:
        try:
            self.request("GET", "subjects")
        except httpx.HTTPError:
            return False
        return True


@contextmanager
def schema_registry() -> Iterator[SchemaRegistry]:
    """It starts empty, and accepts any change of schema until a subject is told otherwise."""
    port = free_port()
    options = [
        "-Xmx400m",
        "-XX:TieredStopAtLevel=1",
        "-Dquarkus.http.host=127.0.0.1",
        f"-Dquarkus.http.port={port}",
    ]
    with tempfile.TemporaryDirectory(prefix="walferry-registry-") as folder:
        process = Process([java(), *options, "-jar", _runner()], Path(folder, "registry.log"), cwd=folder)
        try:
            registry = SchemaRegistry(f"http://127.0.0.1:{port}/apis/ccompat/v6", process)
            process.wait_until(registry.answers, "the schema registry", timeout=180)
            yield registry
        finally:
            process.kill()


def _runner() -> Path:
    [runner] = cached("apicurio", [APICURIO], _fetch).rglob("*-runner.jar")
    return runner


def _fetch(folder: Path) -> None:
    """The archive alone: it holds its dependencies, some of which Maven Central lacks."""
    environment = {**os.environ, "JAVA_HOME": str(java_home())}
    if SYSTEM_TRUST_STORE.exists():
        environment.setdefault("MAVEN_OPTS", f"-Djavax.net.ssl.trustStore={SYSTEM_TRUST_STORE}")
    maven = [java_home().parents[1] / "bin" / "mvn", "--batch-mode", "--quiet", "dependency:copy"]
    options = [f"-Dartifact={APICURIO}", f"-DoutputDirectory={folder}"]
    subprocess.run([*maven, *options], cwd=folder, env=environment, check=True)
    [archive] = folder.glob("*.tar.gz")
    subprocess.run(["tar", "-xzf", archive], cwd=folder, check=True)
    archive.unlink()
