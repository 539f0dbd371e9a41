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

import structlog

from walferry.errors import OutageError, WalferryError
from walferry.metrics import Metrics
from walferry.pipeline.attempt import Attempt
from walferry.pipeline.faults import Retries
from walferry.pipeline.restart import Restart
from walferry.postgres.encoding import located
from walferry.service import triage
from walferry.service.http import Routes, serve
from walferry.service.monitor import Monitor
from walferry.settings import Settings
from walferry.state.table_state import Position
from walferry.watchdog import Stopping

log = structlog.get_logger()

_WATCH_SECONDS = 0.2
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.1, 3
_LONGEST_BLOCKED_CHECKS = 15
_MOST_PATIENCE = 16
_TEARDOWN_SECONDS = 60
_FAILURES_AT_ONE_POSITION = 5


class Daemon:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._metrics = Metrics(table_label=settings.metrics_table_label)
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
        monitor = Monitor(self._settings, self._metrics)
        server = serve(self._settings, Routes(self._settings.name, self._metrics, monitor, self._is_stuck))
        log.info(
            "starting", name=self._settings.name, delivery=self._settings.delivery, port=server.server_port
        )
        threading.Thread(target=monitor.run, args=(self._stop,), name="monitor", daemon=True).start()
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
                self._metrics.enter("stopping")
                self._stop.set()
            if attempt := self._attempt:
                attempt.watchdog.abort_if_stalled()
                if self._signalled_at is not None and not self._may_drain(attempt, self._signalled_at):
                    attempt.watchdog.abort(Stopping())

    def _may_drain(self, attempt: Attempt, since: float) -> bool:
        if attempt.can_drain and time.monotonic() - since > self._settings.drain_seconds:
            log.warning("stopping without the last commit; the next start repeats its work")
            attempt.can_drain = False
        return attempt.can_drain

    def _is_stuck(self) -> bool:
        """Whether the watchdog has ended the attempt, and the attempt's thread has still not reacted."""
        attempt = self._attempt
        return attempt is not None and attempt.watchdog.silence()[0] > self._patience + _TEARDOWN_SECONDS

    def _keep_trying(self) -> None:
        while not self._stop.is_set():
            if error := self._try_once():
                self._stop.wait(self._after(error))
            gc.collect()  # a Kafka client closes only with its last reference

    def _try_once(self) -> WalferryError | None:
        attempt = Attempt(self._settings, self._metrics, self._patience, self._retries, self._restart)
        next_restart = Restart(self._restart.batch_bytes)
        self._attempt, error = attempt, None
        try:
            attempt.run(self._stop, advise=not self._has_started and self._metrics.state != "blocked")
        except Stopping:
            pass
        except Restart as restart:
            log.info("starting a new attempt")
            next_restart = replace(restart, batch_bytes=min(restart.batch_bytes, next_restart.batch_bytes))
        except triage.EXPECTED as failure:
            error = triage.explain(located(failure, self._settings))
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
            return triage.recurring(error, position.lsn, _FAILURES_AT_ONE_POSITION)
        return error

    def _after(self, error: WalferryError) -> float:
        """Reports the error, and returns how long to wait. Raises it if the process should exit."""
        settings, metrics = self._settings, self._metrics
        action = triage.action_for(error, has_started=self._has_started)
        if action == "exit" or (action == "block" and settings.on_blocked == "exit"):
            raise error
        growth = 2 ** min(self._failures, 10)
        self._failures += 1
        metrics.restarts.labels(error.reason).inc()
        details = {"reason": error.reason, "what": error.what, **error.details}
        details |= {"table": error.table} if error.table else {}
        if action == "retry":
            log.warning("retrying", **details)
            metrics.enter("retrying", error)
            return min(_FIRST_RETRY_SECONDS * growth, _LONGEST_RETRY_SECONDS) * random.uniform(0.5, 1)
        if str(metrics.blocker) != str(error):
            log.error("blocked", **details)
        metrics.enter("blocked", error)
        return settings.check_seconds * min(growth, _LONGEST_BLOCKED_CHECKS) * random.uniform(0.5, 1)
