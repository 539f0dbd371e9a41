"""An attempt's signs of life, what it is waiting for, and the one way to end it from another thread."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from walferry.clock import Clock
from walferry.errors import OutageError
from walferry.health.facts import Silence, Wait
from walferry.user_code import RunningCalls

_WAIT_EXPIRY_SECONDS = 3


class Stopping(Exception):
    """The attempt ends because the daemon was told to stop."""


class Waits:
    """What the attempt's work is waiting for. A wait counts as over unless it is noted every few seconds."""

    def __init__(self, clock: Clock = time) -> None:
        self._clock = clock
        self._noted: dict[tuple[str, str], tuple[Wait, float, float]] = {}
        """Each wait, with the times at which it was first and last noted."""
        self._lock = threading.Lock()

    def note(self, wait: Wait) -> None:
        key, now = (wait.activity, wait.table), self._clock.monotonic()
        with self._lock:
            _, first, last = self._noted.get(key, (wait, now, now))
            self._noted[key] = (wait, first if now - last < _WAIT_EXPIRY_SECONDS else now, now)

    def current(self) -> list[Wait]:
        if not self._noted:  # as nearly always when the loop asks
            return []
        oldest = self._clock.monotonic() - _WAIT_EXPIRY_SECONDS
        with self._lock:
            self._noted = {key: noted for key, noted in self._noted.items() if noted[2] > oldest}
            return [replace(wait, seconds=last - first) for wait, first, last in self._noted.values()]


class Watchdog:
    """A watched thread beats while it makes progress, and the attempt is aborted when one stops beating.

    The thread that makes the watchdog is always watched, and a worker while it is `watching`.
    """

    def __init__(self, patience: float, waits: Waits | None = None) -> None:
        self.patience = patience
        self.waits = waits or Waits()
        self.failure: BaseException | None = None
        self._owner = threading.get_ident()
        self._beats = {self._owner: (time.monotonic(), "starting")}
        self._answers: dict[int, tuple[float, str]] = {}
        self._calls = RunningCalls()
        self._aborted = threading.Event()
        self._lock = threading.Lock()
        self._interrupters: list[Callable[[], None]] = []

    def beat(self, activity: str) -> None:
        self.check()
        if (thread := threading.get_ident()) in self._beats:
            self._beats[thread] = (time.monotonic(), activity)

    @contextmanager
    def watching(self, activity: str) -> Iterator[None]:
        self.check()
        self._beats[threading.get_ident()] = (time.monotonic(), activity)
        try:
            yield
        finally:
            del self._beats[threading.get_ident()]

    @contextmanager
    def listening(self, complaint: str) -> Iterator[Callable[[], None]]:
        """For a thread that keeps asking a server. It calls the function that it gets at each answer.

        A silence is reported with the `complaint`. Ending the attempt for it is left to that thread.
        """
        thread = threading.get_ident()

        def note_answer() -> None:
            self._answers[thread] = (time.monotonic(), complaint)

        note_answer()
        try:
            yield note_answer
        finally:
            del self._answers[thread]

    def check(self) -> None:
        """Raises what ended the attempt. Every loop that waits calls this."""
        if self.failure is not None:
            raise self.failure

    def sleep(self, seconds: float) -> None:
        self._aborted.wait(seconds)
        self.check()

    def on_abort(self, interrupt: Callable[[], None]) -> None:
        self._interrupters.append(interrupt)

    def forget(self, interrupt: Callable[[], None]) -> None:
        self._interrupters.remove(interrupt)

    def abort(self, failure: BaseException) -> None:
        """The first failure stands as the cause. Those after it are its consequences."""
        with self._lock:
            if self.failure is not None:
                return
            self.failure = failure
        self._aborted.set()
        for interrupt in self._interrupters.copy():
            interrupt()

    def silences(self) -> list[Silence]:
        """One for each server that is listened to, watched thread, and running call of a user's function."""
        now = time.monotonic()
        servers = [Silence(complaint, now - at) for at, complaint in self._answers.copy().values()]
        calls = [
            Silence(f"function {call.reference} has not returned", call.seconds, call.thread == self._owner)
            for call in self._calls.current()
        ]
        return servers + calls + self._threads_silences()

    def longest_silence(self) -> Silence:
        """That of the watched thread which has not beaten for the longest."""
        return max(self._threads_silences(), key=lambda silence: silence.seconds)

    def _threads_silences(self) -> list[Silence]:
        now = time.monotonic()
        return [
            Silence(f"there is no progress while {activity}", now - at, thread == self._owner)
            for thread, (at, activity) in self._beats.copy().items()
        ]

    def abort_if_stalled(self) -> None:
        at, activity = min(self._beats.copy().values())
        if (seconds := time.monotonic() - at) > self.patience:
            if hanging := [call for call in self._calls.current() if call.seconds > seconds / 2]:
                activity = f"running function {hanging[0].reference}"
            self.abort(OutageError(f"no progress for {seconds:.0f} s while {activity}", reason="stall"))

    def spawn(self, work: Callable[[], None], name: str) -> threading.Thread:
        """Runs `work` on a thread whose failure ends the attempt."""

        def guarded() -> None:
            try:
                work()
            except Exception as failure:  # noqa: BLE001 - raised again by check()
                self.abort(failure)

        thread = threading.Thread(target=guarded, name=name, daemon=True)
        thread.start()
        return thread
