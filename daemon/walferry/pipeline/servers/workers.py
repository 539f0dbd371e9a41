"""Threads that read for the loop. A job's arguments and its result are immutable."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from psycopg.pq import TransactionStatus

from walferry.postgres.connections import Connection, Connections
from walferry.watchdog import Watchdog

Result = TypeVar("Result")

_UNUSED_SECONDS = 5


class Workers:
    """A pool of threads for one kind of job."""

    def __init__(self, name: str, count: int, watchdog: Watchdog, wake: Callable[[], None]) -> None:
        """`wake` is called when a job ends."""
        self._executor = ThreadPoolExecutor(count, name)
        self._watchdog, self._wake = watchdog, wake

    def submit(self, activity: str | None, job: Callable[[], Result]) -> Future[Result]:
        """A job with an `activity` ends the attempt if it stalls."""

        def watched() -> Result:
            with self._watchdog.watching(activity or ""):
                return job()

        future = self._executor.submit(watched if activity else job)
        future.add_done_callback(lambda _future: self._wake())
        return future

    def finally_run(self, cleanup: Callable[[], object]) -> None:
        """After the jobs that were submitted before it. A failure ends the attempt."""

        def guarded() -> None:
            try:
                cleanup()
            except Exception as failure:  # noqa: BLE001 - raised again by the watchdog's check
                self._watchdog.abort(failure)

        self._executor.submit(guarded)

    def close(self) -> None:
        """The attempt must have been aborted, which makes the remaining jobs fail at once."""
        self._executor.shutdown()


class ConnectionPool:
    """The workers' connections, which are opened when needed, and kept while they are in frequent use."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._idle: list[tuple[Connection, float]] = []
        """Each with the time at which it was given back, the latest last."""
        self._lock = threading.Lock()

    def take(self) -> Connection:
        with self._lock:
            if self._idle:
                return self._idle.pop()[0]
        return self._connections.sql()

    def give_back(self, connection: Connection) -> None:
        if connection.info.transaction_status == TransactionStatus.IDLE:
            with self._lock:
                self._idle.append((connection, time.monotonic()))
        else:
            self._connections.close(connection)

    def close_unused(self) -> None:
        with self._lock:
            while self._idle and time.monotonic() - self._idle[0][1] > _UNUSED_SECONDS:
                self._connections.close(self._idle.pop(0)[0])

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        connection = self.take()
        try:
            yield connection
        finally:
            self.give_back(connection)
