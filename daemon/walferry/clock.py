"""The time, as something that is passed in, so that a simulation can decide how it passes."""

from typing import Protocol


class Clock(Protocol):
    """The standard library's module `time` is the real one."""

    def monotonic(self) -> float:
        """Seconds from an arbitrary start, for measuring intervals."""

    def time(self) -> float:
        """Seconds since 1970, for a moment that is shown or stored."""
