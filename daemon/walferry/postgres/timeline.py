"""Noticing that a standby has moved to a new timeline, which its stream does without a word."""

import threading

from walferry.errors import OutageError
from walferry.replication import ReplicationConnection


class TimelineCheck:
    """Any thread calls `check` after it has read something, and before it hands that on."""

    def __init__(self, standby: ReplicationConnection | None, timeline: int) -> None:
        """A primary needs no connection, since its timeline ends with its process."""
        self._standby, self._timeline = standby, timeline
        self._lock = threading.Lock()

    def check(self) -> None:
        if self._standby is None:
            return
        with self._lock:
            if self._standby.identify_system().timeline != self._timeline:
                raise OutageError("the standby has moved to a new timeline", reason="postgres")
