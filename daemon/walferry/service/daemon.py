"""The loop that runs one attempt after another, and the watch that ends an attempt early.

An attempt is one run of the pipeline, from its checks to its first error. The main thread ends an attempt
that has stalled, or when the process is told to stop.
"""

import gc
import random
import signal
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from importlib.metadata import version

import structlog

from walferry.errors import OutageError, WalferryError
from walferry.health.assessment import assess
from walferry.health.result import Health
from walferry.metrics import Counters
from walferry.pipeline.attempt import Attempt
from walferry.pipeline.core.faults import Retries
from walferry.pipeline.core.observations import Observations
from walferry.pipeline.servers import Restart
from walferry.postgres.failures import located
from walferry.service import error_policy
from walferry.service.health_log import HealthLog
from walferry.service.http import serve
from walferry.service.measurements import History
from walferry.service.monitor import Monitor
from walferry.service.routes import Routes
from walferry.settings import Settings
from walferry.state.table_state import Position
from walferry.watchdog import Stopping

log = structlog.get_logger()

_WATCH_SECONDS = 0.2
_ASSESS_SECONDS = 1
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.1, 3
_LONGEST_BLOCKED_CHECKS = 15
_MOST_PATIENCE = 16
_TEARDOWN_SECONDS = 60
_FAILURES_AT_ONE_POSITION = 5


class Daemon:
    """The process of `walferry run`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._counters = Counters(table_label=settings.metrics_table_label)
        self._observations = Observations(self._counters)
        self._monitor = Monitor(settings)
        self._history = History()
        self._health_log = HealthLog()
        self._assessing = threading.Lock()
        self._assessed_at = 0.0
        self._stop = threading.Event()
        self._signalled_at: float | None = None
        self._attempt: Attempt | None = None
        self._has_started = False
        self._failures = 0
        self._patience = settings.stall_seconds
        self._restart = Restart()
        self._retries: Retries = {}
        self._stuck: tuple[Position | None, int] = (None, 0)  # where attempts keep failing, and how many have

    def run(self) -> None:
        """Returns after SIGTERM. Raises the error that the process should exit with."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        settings = self._settings
        server = serve(settings, Routes(settings.name, self._assess, self._counters, self._history))
        log.info(
            "starting",
            name=settings.name,
            version=version("walferry"),
            delivery=settings.delivery,
            port=server.server_port,
        )
        threading.Thread(target=self._monitor.run, args=(self._stop,), name="monitor", daemon=True).start()
        with ThreadPoolExecutor(1, "pipeline") as executor:
            attempts = executor.submit(self._keep_trying)
            self._watch(attempts)
        attempts.result()
        log.info("stopped")

    def _on_signal(self, _number: int, _frame: object) -> None:
        # A second signal ends the wait for the last commit. No lock may be taken here.
        self._signalled_at = time.monotonic() if self._signalled_at is None else float("-inf")

    def _watch(self, attempts: Future[None]) -> None:
        while not wait([attempts], _WATCH_SECONDS).done:
            if self._signalled_at is not None and not self._stop.is_set():
                log.info("stopping")
                self._observations.enter("stopping")
                self._stop.set()
            if attempt := self._attempt:
                attempt.watchdog.abort_if_stalled()
                if self._signalled_at is not None and not self._may_drain(attempt, self._signalled_at):
                    attempt.watchdog.abort(Stopping())
            if time.monotonic() - self._assessed_at >= _ASSESS_SECONDS:
                self._assess()

    def _assess(self) -> Health:
        """Any thread may ask. The log and the plots follow each answer, so none of them can differ."""
        with self._assessing:
            observations, counters = self._observations, self._counters
            facts = self._monitor.add_to(observations.facts(), observations.behind_since)
            if attempt := self._attempt:
                watchdog = attempt.watchdog
                facts = replace(
                    facts,
                    silences=watchdog.silences(),
                    waits=watchdog.waits.current(),
                    large_transactions=attempt.large_transactions,
                    is_stuck=watchdog.longest_silence().seconds > self._patience + _TEARDOWN_SECONDS,
                )
            health = assess(facts)
            self._health_log.show(health)
            now = self._assessed_at = time.monotonic()
            if self._history.is_due(now):
                lag = health.figures.lag_seconds
                self._history.add(now, lag, counters.records_total, counters.records_by_table)
            return health

    def _may_drain(self, attempt: Attempt, since: float) -> bool:
        if attempt.can_drain and time.monotonic() - since > self._settings.drain_seconds:
            log.warning("stopping without the last commit; the next start repeats its work")
            attempt.can_drain = False
        return attempt.can_drain

    def _keep_trying(self) -> None:
        while not self._stop.is_set():
            if error := self._try_once():
                self._stop.wait(self._after(error))
            gc.collect()  # a Kafka client closes only with its last reference

    def _try_once(self) -> WalferryError | None:
        attempt = Attempt(self._settings, self._observations, self._patience, self._retries, self._restart)
        next_restart = Restart(self._restart.batch_bytes, protocol_version=self._restart.protocol_version)
        self._attempt, error = attempt, None
        try:
            attempt.run(self._stop, advise=not self._has_started and not self._observations.blocker)
        except Stopping:
            pass
        except Restart as restart:
            log.info("starting a new attempt")
            next_restart = replace(
                restart,
                batch_bytes=min(restart.batch_bytes, next_restart.batch_bytes),
                protocol_version=restart.protocol_version or next_restart.protocol_version,
            )
        except error_policy.EXPECTED as failure:
            error = error_policy.explain(located(failure, self._settings))
        self._attempt, self._restart = None, next_restart
        self._has_started |= attempt.has_started
        if attempt.has_advanced:
            self._failures, self._patience = 0, self._settings.stall_seconds
        elif error and error.reason == "stall" and attempt.can_drain:
            # A server can be silent for a long time while it decodes one transaction. Every new attempt
            # would stall there too, unless it waits longer.
            self._patience = min(self._patience * 2, self._settings.stall_seconds * _MOST_PATIENCE)
        return self._unless_recurring(error, attempt) if attempt.can_drain or attempt.stuck_at else error

    def _unless_recurring(self, error: WalferryError | None, attempt: Attempt) -> WalferryError | None:
        position = attempt.stuck_at if isinstance(error, OutageError) else None
        self._stuck = (position, self._stuck[1] + 1 if position == self._stuck[0] else 1)
        if error and position and self._stuck[1] >= _FAILURES_AT_ONE_POSITION:
            return error_policy.recurring(error, position.lsn, _FAILURES_AT_ONE_POSITION)
        return error

    def _after(self, error: WalferryError) -> float:
        """Reports the error, and returns how long to wait. Raises it if the process should exit."""
        settings = self._settings
        action = error_policy.action_for(error, has_started=self._has_started)
        if action == "exit" or (action == "block" and settings.on_blocked == "exit"):
            raise error
        growth = 2 ** min(self._failures, 10)
        self._failures += 1
        self._counters.restarts.labels(error.reason).inc()
        self._observations.enter("retrying" if action == "retry" else "blocked", error)
        self._assess()
        if action == "retry":
            return min(_FIRST_RETRY_SECONDS * growth, _LONGEST_RETRY_SECONDS) * random.uniform(0.5, 1)
        return settings.check_seconds * min(growth, _LONGEST_BLOCKED_CHECKS) * random.uniform(0.5, 1)
