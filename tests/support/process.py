"""A child process that logs to a file, and can be frozen, killed and waited for."""

import atexit
import signal
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tests.support.waiting import wait_until

T = TypeVar("T")


class Process:
    def __init__(self, command: Sequence[str | Path], log_file: Path, **popen_options: Any) -> None:
        self.log_file = log_file
        with log_file.open("ab") as log:
            # A session of its own keeps Ctrl-C from it, so that its owner stops things in order.
            self._popen = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **popen_options,
            )
        self.pid = self._popen.pid
        atexit.register(self.kill)

    @property
    def running(self) -> bool:
        return self._popen.poll() is None

    @property
    def output(self) -> str:
        return self.log_file.read_text(errors="replace")

    def signal(self, number: int) -> None:
        self._popen.send_signal(number)

    def freeze(self) -> None:
        self.signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.signal(signal.SIGCONT)

    def kill(self) -> None:
        self._popen.kill()
        self._popen.wait()

    def stop(self, timeout: float = 60) -> int:
        """Send SIGTERM and return the exit code."""
        self._popen.terminate()
        return self.wait_exit(timeout)

    def wait_exit(self, timeout: float = 60) -> int:
        return self._popen.wait(timeout)

    def wait_until(self, condition: Callable[[], T], what: str, timeout: float = 60) -> T:
        """Wait on a condition that needs this process, and fail at once if it ends."""

        def checked() -> T:
            was_running = self.running
            result = condition()
            if not result and not was_running:
                code = self._popen.returncode
                raise ChildProcessError(f"exit code {code} while waiting for {what}:\n{self.output[-3000:]}")
            return result

        return wait_until(checked, what, timeout)
