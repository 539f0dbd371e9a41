"""The thread that owns a replication connection: frames in, status updates out.

It goes on while Kafka keeps the loop waiting, so the server neither times us out nor waits for
us at its shutdown. When the inbox is full it stops reading, and the server waits.
"""

import threading
import time
from collections import deque
from collections.abc import Callable

from walferry.errors import OutageError
from walferry.postgres.timeline import TimelineCheck
from walferry.protocol import PrimaryKeepalive, StandbyStatusUpdate, parse_frame
from walferry.replication import ReplicationStream
from walferry.watchdog import Watchdog

_INBOX_BYTES = 12 << 20
_CHUNK_BYTES = 256 << 10
_STEP_BYTES = 512 << 10
_FRAME_OVERHEAD = 300  # Python's objects around each frame
_GATHER_SECONDS = 0.002  # waking for each message would cost a busy walsender a third of its speed
_BUSY_FRAMES = 8  # fewer in one read are a quiet source, whose changes need not wait for company
_WAKE_SECONDS = 0.1
_IDLE_SECONDS = 0.35  # with nothing left to confirm
_STATUS_SECONDS = 1.0
_KEEPALIVE = ord("k")


class WalReceiver:
    """Owns a replication connection: it fills an inbox with frames, and sends status updates on a timer."""

    def __init__(self, watchdog: Watchdog, wake: Callable[[], None], timeline: TimelineCheck) -> None:
        """`wake` is called when frames arrive."""
        self.confirmable = 0
        """The loop sets it, and this thread reports it to the server. Zero confirms nothing."""
        self._watchdog, self._wake, self._timeline = watchdog, wake, timeline
        self._silence_seconds = watchdog.patience
        self._inbox: deque[tuple[list[memoryview], int]] = deque()
        self._inbox_bytes = 0
        self._changed = threading.Condition()
        self._finishing = False
        self._announced = self._confirmed = 0
        self._reported_at = 0.0

    @property
    def has_frames(self) -> bool:
        return bool(self._inbox)

    def take(self) -> list[memoryview]:
        """Joins small reads, since each step of the stream may cost a look-up in the source."""
        taken: list[memoryview] = []
        with self._changed:
            until = max(0, self._inbox_bytes - _STEP_BYTES)
            while self._inbox_bytes > until:
                frames, size = self._inbox.popleft()
                taken += frames
                self._inbox_bytes -= size
            self._changed.notify()
        return taken

    def finish(self) -> None:
        """Makes `run` send the last confirmation and return."""
        self._finishing = True

    def run(self, stream: ReplicationStream) -> None:
        self._stream = stream
        with self._watchdog.listening("PostgreSQL's WAL sender does not answer") as note_answer:
            self._receive(note_answer)
        self._report(ask=False)

    def _receive(self, note_answer: Callable[[], None]) -> None:
        heard_at = time.monotonic()
        while not self._finishing:
            self._watchdog.check()
            if not self._await_room() or self._read():  # without room, the silence is ours
                heard_at = time.monotonic()
                note_answer()
            elif (silence := time.monotonic() - heard_at) > self._silence_seconds:
                raise OutageError(f"PostgreSQL has sent nothing for {silence:.0f} s", reason="stall")
            interval = _STATUS_SECONDS if self.confirmable == self._confirmed else _WAKE_SECONDS / 2
            if time.monotonic() - self._reported_at >= interval:
                self._report(ask=time.monotonic() - heard_at > _STATUS_SECONDS / 2)

    def _await_room(self) -> bool:
        with self._changed:
            if self._inbox_bytes >= _INBOX_BYTES:
                self._changed.wait(_WAKE_SECONDS)
            return self._inbox_bytes < _INBOX_BYTES

    def _read(self) -> bool:
        timeout = _WAKE_SECONDS if self._announced > self._confirmed else _IDLE_SECONDS
        frames = self._stream.read_frames(timeout, _CHUNK_BYTES)
        if not frames:
            return False
        payload = sum(map(len, frames))
        size = payload + _FRAME_OVERHEAD * len(frames)
        if frames[-1][0] == _KEEPALIVE and isinstance(keepalive := parse_frame(frames[-1]), PrimaryKeepalive):
            self._answer(keepalive)
        self._timeline.check()
        with self._changed:
            self._inbox.append((frames, size))
            self._inbox_bytes += size
        self._wake()
        if len(frames) >= _BUSY_FRAMES and payload < _CHUNK_BYTES // 4:
            time.sleep(_GATHER_SECONDS)
        return True

    def _answer(self, keepalive: PrimaryKeepalive) -> None:
        self._announced = max(self._announced, keepalive.wal_end)
        if not keepalive.reply_requested:
            return
        if self.confirmable >= keepalive.wal_end:
            self._report(ask=False)
        else:
            # A server that shuts down waits until flush is at its end. With no flush, write will do.
            self._stream.send(StandbyStatusUpdate(write=keepalive.wal_end, flush=0, apply=0))

    def _report(self, *, ask: bool) -> None:
        flush = self._confirmed = self.confirmable
        self._stream.send(
            StandbyStatusUpdate(
                write=max(self._announced, flush), flush=flush, apply=flush, reply_requested=ask
            )
        )
        self._reported_at = time.monotonic()
