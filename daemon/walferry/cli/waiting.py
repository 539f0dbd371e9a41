"""Waiting for the daemon, while saying what for."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from walferry.cli.terminal import printable, progress_bar
from walferry.errors import WalferryError

_QUIET_SECONDS = 5
_REMINDER_SECONDS = 30
_GRACE_SECONDS = 2
_GRACE_CHECKS = 3


class Wait:
    """One command's wait: its progress, and whether an obstacle has lasted long enough to give up."""

    def __init__(self, bar: Callable[[str, float], None], check_seconds: float) -> None:
        self._bar, self._grace = bar, _GRACE_SECONDS + _GRACE_CHECKS * check_seconds
        self._say_at = time.monotonic() + _QUIET_SECONDS
        self._obstacle: tuple[str, float] | None = None

    def show(self, label: str, ratio: float = 0) -> None:
        """Shows a progress bar on a terminal. Anywhere else, a long wait prints a line now and then."""
        self._bar(label, ratio)
        if not sys.stderr.isatty() and time.monotonic() >= self._say_at:
            self._say_at = time.monotonic() + _REMINDER_SECONDS
            print(printable(label), file=sys.stderr, flush=True)

    def has_lasted(self, obstacle: str | None) -> bool:
        """Whether the same obstacle has been reported for long enough to be believed.

        The user may have just mended its cause, and the daemon needs a moment to notice that.
        """
        if obstacle is None:
            self._obstacle = None
            return False
        if self._obstacle is None or self._obstacle[0] != obstacle:
            self._obstacle = (obstacle, time.monotonic())
        return time.monotonic() - self._obstacle[1] >= self._grace

    def raise_if_lasting(self, error: WalferryError | None) -> None:
        if self.has_lasted(error.what if error else None) and error:
            raise error


@contextmanager
def waiting(check_seconds: float) -> Iterator[Wait]:
    with progress_bar() as bar:
        yield Wait(bar, check_seconds)
