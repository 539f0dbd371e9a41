"""Running the commands of a fix exactly as they are printed."""

import shlex
import subprocess

from tests.support.fetch import java, maven_libs
from tests.support.kafka import VERSION
from tests.support.postgres import postgres_bin


def run_as_printed(pipeline, command):
    """`command` is one of a finding's. SQL goes to `psql -c`, and anything else to a shell."""
    programs = {"walferry": pipeline.program}
    if command["line"].startswith("kafka-configs.sh"):
        programs["kafka-configs.sh"] = _kafka_tool("ConfigCommand")
    folder = pipeline.folder / "bin"
    folder.mkdir(exist_ok=True)
    for name, words in programs.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
        (folder / name).chmod(0o755)
    environment = pipeline.environment() | {"BROKERS": pipeline.kafka.bootstrap}
    environment["PATH"] = f"{folder}:{environment['PATH']}"
    runner = [postgres_bin() / "psql", pipeline.db.url] if command["language"] == "sql" else ["sh"]
    done = subprocess.run(
        [*runner, "-c", command["line"]], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def _kafka_tool(name):
    """What the scripts in a Kafka distribution run."""
    libraries = maven_libs("kafka-tools", [f"org.apache.kafka:kafka-tools:{VERSION}"])
    return [java(), "-XX:TieredStopAtLevel=1", "-cp", libraries / "*", f"org.apache.kafka.tools.{name}"]


def await_finding(daemon, reason, phrase="", timeout=60):
    """Waits for /status to have such a finding, and checks that no safe command follows a lossy one."""

    def found():
        findings = daemon.status().get("findings", [])
        return next((each for each in findings if each["reason"] == reason and phrase in each["cause"]), None)

    finding = daemon.wait_until(found, f"a finding of {reason} that says {phrase!r}", timeout)
    marks = [command["is_lossy"] for command in finding["commands"]]
    assert marks == sorted(marks)
    return finding
