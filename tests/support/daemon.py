"""Real `walferry` processes: one pipeline's environment, its daemons and its commands."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support import mirror
from tests.support.kafka import KafkaClient, Record
from tests.support.ports import free_port
from tests.support.postgres import Database
from tests.support.process import Process
from tests.support.waiting import wait_until

WALFERRY = (sys.executable, "-m", "walferry")
_NOT_INHERITED = ("WALFERRY_", "PG", "PYTHONDONTWRITEBYTECODE")  # without bytecode each start is slow
_http = httpx.Client(trust_env=False, verify=False, timeout=30, headers={"Connection": "close"})


class Daemon(Process):
    """A `walferry run` process."""

    def __init__(self, program: Sequence[str], environment: Mapping[str, str], log_file: Path) -> None:
        self.url = f"http://127.0.0.1:{environment['WALFERRY_HTTP_PORT']}"
        super().__init__([*program, "run"], log_file, env=environment)

    def get(self, path: str) -> httpx.Response:
        return _http.get(self.url + path)

    def status(self) -> dict[str, Any]:
        """The answer of /status; empty while nothing is listening."""
        try:
            return self.get("/status").json()
        except httpx.TransportError:
            return {}

    @property
    def state(self) -> str | None:
        return self.status().get("state")

    def wait_state(self, *states: str, timeout: float = 60) -> dict[str, Any]:
        """Wait for any of these states, and return the status that showed it."""

        def reached() -> dict[str, Any] | None:
            status = self.status()
            return status if status.get("state") in states else None

        return self.wait_until(reached, f"the daemon to be {' or '.join(states)}", timeout)

    def metric(self, name: str, /, **labels: str) -> float:
        """The sum of the samples with this name and these labels; 0 if there is none."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def logs(self, event: str = "") -> list[dict[str, Any]]:
        """The log entries so far whose event contains this text. `output` is the whole log as text."""
        *lines, _unfinished = self.output.split("\n")
        entries = (json.loads(line) for line in lines if line.startswith("{"))
        return [entry for entry in entries if event in entry["event"]]

    def wait_log(self, text: str, timeout: float = 60) -> None:
        self.wait_until(lambda: text in self.output, f"{text!r} in the log", timeout)

    def peak_memory_mb(self) -> float:
        """The most that has been resident, as Linux counts it for a process that is still running."""
        return int(re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{self.pid}/status").read_text())[1]) / 1024


class Pipeline:
    """A uniquely named pipeline between a database and a cluster. `with` kills its daemons at the end.

    A setting is named without its prefix, in either case; None leaves it unset. Those in `settings` apply
    to every daemon and command, and those given to a call apply to that call alone.
    """

    def __init__(self, db: Database, kafka: KafkaClient, name: str | None = None, **settings: object) -> None:
        self.db = db
        self.kafka = kafka
        self.name = name or f"p{secrets.token_hex(4)}"
        self.program: Sequence[str] = WALFERRY
        self.daemons: list[Daemon] = []
        self.folder = Path(tempfile.mkdtemp(prefix="walferry-pipeline-"))
        self.settings: dict[str, object] = {}
        self.configure(
            name=self.name,
            postgres_url=db.url,
            kafka_bootstrap_servers=kafka.bootstrap,
            http_host="127.0.0.1",
            check_seconds=0.2,
        )
        self.configure(**settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def slot(self) -> str:
        return str(self.settings.get("SLOT") or self.name)

    @property
    def daemon(self) -> Daemon:
        """The one that was started last."""
        return self.daemons[-1]

    def configure(self, **settings: object) -> None:
        self.settings |= {name.upper(): value for name, value in settings.items()}

    def environment(self, **settings: object) -> dict[str, str]:
        chosen = self.settings | {name.upper(): value for name, value in settings.items()}
        inherited = {name: text for name, text in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        return inherited | {
            f"WALFERRY_{name}": str(value) for name, value in chosen.items() if value is not None
        }

    def publish(self, what: str = "FOR ALL TABLES") -> None:
        """Create the publication that the pipeline uses by default."""
        self.db.execute(f'CREATE PUBLICATION "{self.name}" {what}')

    def launch(self, **settings: object) -> Daemon:
        """Start a daemon and wait for nothing."""
        environment = self.environment(**{"http_port": free_port(), **settings})
        self.daemons.append(
            Daemon(self.program, environment, self.folder / f"daemon-{len(self.daemons)}.log")
        )
        return self.daemon

    def start(self, **settings: object) -> Daemon:
        """Start a daemon and wait until it is streaming."""
        daemon = self.launch(**settings)
        daemon.wait_state("streaming")
        return daemon

    def command(
        self, *arguments: str, timeout: float = 120, **settings: object
    ) -> subprocess.CompletedProcess[str]:
        """Run a command to its end, whatever its exit code."""
        return subprocess.run(
            [*self.program, *arguments],
            env=self.environment(**settings),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )

    def has_confirmed(self, lsn: str) -> bool:
        query = "SELECT confirmed_flush_lsn >= %s::pg_lsn FROM pg_replication_slots WHERE slot_name = %s"
        return bool(self.db.value(query, [lsn, self.slot]))

    def drain(self, timeout: float = 120) -> None:
        """Wait until the slot has confirmed all the WAL written so far, and no copy or sweep is pending."""
        target = self.db.value(
            "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END"
        )
        wait_until(lambda: self._is_drained(target), f"the pipeline to drain to {target}", timeout)

    def topic(self, table: str) -> str:
        """The default topic of `table` or `schema.table`, for names that need no quoting."""
        prefix = self.settings.get("TOPIC_PREFIX") or self.name
        return f"{prefix}.{table}" if "." in table else f"{prefix}.public.{table}"

    def records(self, table: str) -> list[Record]:
        """The committed records that the table's topic holds now."""
        return self.kafka.read(self.topic(table))

    def assert_mirrors(
        self,
        table: str,
        *,
        columns: Sequence[str] | None = None,
        where: str = "true",
        topic: str | None = None,
    ) -> None:
        """Drain if a daemon is running, then check that the folded topic equals the table."""
        if any(daemon.running for daemon in self.daemons):
            self.drain()
        folded = mirror.fold(self.kafka.scan(topic or self.topic(table)))
        mirror.assert_same_rows(folded, mirror.table_rows(self.db, table, columns, where))

    def delete_topics(self) -> None:
        self.kafka.delete_topics([topic for topic in self.kafka.topics() if topic.startswith(self.name)])

    def close(self) -> None:
        for daemon in self.daemons:
            daemon.kill()
        shutil.rmtree(self.folder)

    def _is_drained(self, target: str) -> bool:
        running = [daemon for daemon in self.daemons if daemon.running]
        if self.daemons and not running:
            raise ChildProcessError(f"no daemon is left to drain the slot:\n{self.daemon.output[-3000:]}")
        if not self.has_confirmed(target):
            return False
        statuses = (daemon.status() for daemon in reversed(running))
        return not running or any(
            status.get("state") == "streaming"
            and not status["copies_pending"]
            and not status["sweeps_pending"]
            for status in statuses
        )
