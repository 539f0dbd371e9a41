"""Receiving from the slot for the main stream, and from a temporary copy of it for tables that catch up.

A receiver thread owns each replication connection. It goes on while Kafka keeps the loop waiting, so the
server neither times us out nor waits for us at its shutdown. When its inbox is full it stops reading, and the
server waits.

The main stream uses pgoutput's protocol 2 where it can. Its receiver puts large transactions together again,
so that the inbox has only the frames of protocol 1.
"""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import psycopg
import structlog
from psycopg import sql

from walferry.errors import OutageError
from walferry.health.facts import LargeTransaction
from walferry.pipeline.servers import Restart, Servers
from walferry.pipeline.servers.continuity import slot_position
from walferry.pipeline.servers.workers import ConnectionPool, Workers
from walferry.pipeline.stream.large_transactions import LargeTransactions, NeedsProtocol1, SourceChecks
from walferry.pipeline.stream.position import StreamPosition
from walferry.postgres import server, streaming
from walferry.postgres.connections import Connection, receive_buffer_bytes
from walferry.postgres.server import TimelineCheck
from walferry.protocol import PrimaryKeepalive, StandbyStatusUpdate, parse_frame
from walferry.replication import ReplicationConnection, ReplicationStream, pgoutput_options
from walferry.state.table_state import Position
from walferry.watchdog import Watchdog

log = structlog.get_logger()

_LAST_COMMIT_SECONDS = 1  # for the loop to store what came before an error, and what blocks it
_NO_ROOM = (
    "max_wal_senders",
    "max_replication_slots",
    "all replication slots are in use",
    "too many connections",
)

_INBOX_BYTES = 12 << 20
_CHUNK_BYTES = 256 << 10
_STEP_BYTES = 512 << 10
_FRAME_OVERHEAD = 300  # Python's objects around each frame
_GATHER_SECONDS = 0.002  # waking for each message would cost a busy walsender a third of its speed
_LONG_GATHER_SECONDS = 0.04
_BUFFER_BYTES_PER_SECOND = 150_000_000  # what a busy walsender fills, with the kernel's overhead
_BUSY_FRAMES = 8  # fewer in one read are a quiet source, whose changes need not wait for company
_WAKE_SECONDS = 0.1
_IDLE_SECONDS = 0.35  # with nothing left to confirm
_STATUS_SECONDS = 1.0
_KEEPALIVE = ord("k")


class WalReceiver:
    """Owns a replication connection: it fills an inbox with frames, and sends status updates on a timer."""

    def __init__(
        self,
        watchdog: Watchdog,
        wake: Callable[[], None],
        timeline: TimelineCheck,
        large: LargeTransactions | None = None,
    ) -> None:
        """`wake` is called when frames arrive. A stream under protocol 1 has no `large`."""
        self.needs_protocol_1 = threading.Event()
        """The loop has asked for a frame after the last that protocol 2 can give."""
        self.confirmable = 0
        """The loop sets it, and this thread reports it to the server. Zero confirms nothing."""
        self.is_in_backlog = False
        """The loop sets it while the transactions that it gets are old."""
        self._watchdog, self._wake, self._timeline = watchdog, wake, timeline
        self._silence_seconds = watchdog.patience
        self._large = large
        self._reassembled: Iterator[list[memoryview]] | None = None  # what comes before the next read
        self._has_given_up = False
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
            if self._has_given_up and not self._inbox:
                self.needs_protocol_1.set()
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

    def run(self, stream: ReplicationStream, connection: Connection) -> None:
        self._stream, self._connection = stream, connection
        try:
            with self._watchdog.listening("PostgreSQL's WAL sender does not answer") as note_answer:
                self._receive(note_answer)
        finally:
            if self._large:
                self._large.close()
        self._report(ask=False)

    def give_up_protocol_2(self, why: str) -> None:
        """Nothing more is read. The loop ends the attempt once it has taken what is in the inbox."""
        log.info("a large transaction will be read again under protocol 1", why=why)
        self._has_given_up = True
        self._wake()

    @property
    def is_in_streamed_block(self) -> bool:
        return self._large is not None and self._large.is_in_block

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
                # While it streams an open transaction, only a keepalive can move the position.
                is_silent = time.monotonic() - heard_at > _STATUS_SECONDS / 2
                self._report(ask=is_silent or self.is_in_streamed_block)

    def _await_room(self) -> bool:
        if self._has_given_up:
            self._watchdog.sleep(_WAKE_SECONDS)
            return False
        with self._changed:
            if self._inbox_bytes >= _INBOX_BYTES:
                self._changed.wait(_WAKE_SECONDS)
            return self._inbox_bytes < _INBOX_BYTES

    def _read(self) -> bool:
        if self._reassembled:
            self._deliver_reassembled(self._reassembled)
            return True
        timeout = _WAKE_SECONDS if self._announced > self._confirmed else _IDLE_SECONDS
        frames = self._stream.read_frames(timeout, _CHUNK_BYTES)
        if not frames:
            return False
        sizes = list(map(len, frames))
        payload = sum(sizes)
        if frames[-1][0] == _KEEPALIVE and isinstance(keepalive := parse_frame(frames[-1]), PrimaryKeepalive):
            self._answer(keepalive)
        self._timeline.check()
        if self._large and self._large.may_change(sizes):
            self._reassembled = self._large.reassemble(frames)
            self._deliver_reassembled(self._reassembled)
        else:
            self._deliver(frames, payload)
        if len(frames) >= _BUSY_FRAMES and payload < _CHUNK_BYTES // 4:
            time.sleep(self._gather_seconds())
        return True

    def _gather_seconds(self) -> float:
        """A backlog or a streamed block is read seldom, which saves the walsender up to a third of its time.

        It would stand still if the socket's buffer filled meanwhile, and a Unix socket's is small.
        """
        if not (self.is_in_backlog or self.is_in_streamed_block):
            return _GATHER_SECONDS
        filling_seconds = receive_buffer_bytes(self._connection) / _BUFFER_BYTES_PER_SECOND
        return min(max(filling_seconds, _GATHER_SECONDS), _LONG_GATHER_SECONDS)

    def _deliver_reassembled(self, reassembled: Iterator[list[memoryview]]) -> None:
        try:
            frames = next(reassembled)
        except StopIteration:
            self._reassembled = None
        except NeedsProtocol1 as why:
            self.give_up_protocol_2(str(why))
        else:
            self._deliver(frames, sum(map(len, frames)))

    def _deliver(self, frames: list[memoryview], payload: int) -> None:
        size = payload + _FRAME_OVERHEAD * len(frames)
        with self._changed:
            self._inbox.append((frames, size))
            self._inbox_bytes += size
        self._wake()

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


@dataclass(frozen=True)
class OpenSlot:
    """A slot that is being read, and how far."""

    receiver: WalReceiver
    position: StreamPosition
    needs_protocol_1: threading.Event = field(default_factory=threading.Event)


class SlotConnections:
    """The replication connections on which slots are read, each with the thread that receives from it.

    The main connection holds the leader's lock, so it lasts as long as the attempt.
    """

    def __init__(
        self,
        servers: Servers,
        publications: Sequence[str],
        timeline: TimelineCheck,
        pool: ConnectionPool,
        wake: Callable[[], None],
        *,
        prefers_protocol_2: bool,
    ) -> None:
        self._prefers_protocol_2 = prefers_protocol_2
        self._settings, self._name = servers.settings, servers.settings.slot
        self._publications, self._pool = publications, pool
        self._main = servers.replication
        self._connections = servers.connections
        self._timeline, self._watchdog, self._wake = timeline, servers.watchdog, wake
        self._large: LargeTransactions | None = None
        self._threads: list[threading.Thread] = []
        self._main_receiver: WalReceiver | None = None

    def large_transactions(self) -> list[LargeTransaction]:
        """Those that are in the scratch space. Any thread may ask."""
        return self._large.facts() if self._large else []

    def open_slot(self, position: Position, witnessed: bool) -> OpenSlot:
        """Reads the slot itself. A connection streams only once, so an attempt may call this only once."""
        version, limit = self._main.connection.info.server_version, self._settings.scratch_bytes
        if self._prefers_protocol_2 and version >= 140000 and not self._may_meet_origins():
            initial = streaming.droppable(self._main.connection)
            checks = SourceChecks(self._pool, self._name, self._watchdog, initial)
            self._large = LargeTransactions(checks, limit, keeps_empty=version < 150000)
        slot = self._open(self._main, self._name, position, witnessed, self._large)
        self._main_receiver = slot.receiver
        return slot

    def open_copy(self, position: Position, witnessed: bool) -> OpenSlot | None:
        """Reads a temporary copy of the slot. Returns None if the server has no free slot or sender."""
        name, replication = f"walferry_catch_up_{secrets.token_hex(8)}", None
        copying = sql.SQL("SELECT pg_copy_logical_replication_slot({}, {}, true)").format(self._name, name)
        try:
            replication = self._connections.replication()
            replication.connection.execute(copying)
        except psycopg.OperationalError as error:
            if not any(phrase in str(error) for phrase in _NO_ROOM):
                raise
            if replication:
                self._connections.close(replication.connection)
            return None
        return self._open(replication, name, position, witnessed, large=None)

    def idle_receiver(self) -> WalReceiver:
        """A receiver that has no connection, and so never has a frame."""
        return WalReceiver(self._watchdog, self._wake, self._timeline)

    def finish(self) -> None:
        """Sends the last confirmation."""
        if self._main_receiver:
            self._main_receiver.finish()
            self._threads[0].join()

    def close(self) -> None:
        """The attempt must have been aborted."""
        for thread in self._threads:
            thread.join()

    def _may_meet_origins(self) -> bool:
        """Protocol 2 does not say reliably which origin a transaction has."""
        return bool(self._settings.skip_origins) or streaming.has_origins(self._main.connection)

    def _open(
        self,
        replication: ReplicationConnection,
        name: str,
        stored: Position,
        witnessed: bool,
        large: LargeTransactions | None,
    ) -> OpenSlot:
        slot_lsn = slot_position(server.slot(replication.connection, name), name)
        position = StreamPosition(stored, slot_lsn, same_publications=witnessed)
        options = pgoutput_options(
            self._publications,
            proto_version=2 if large else 1,
            streaming=large is not None,
            messages=replication.connection.info.server_version >= 140000,
        )
        stream = replication.start_logical(name, position.start_lsn, options)
        receiver = WalReceiver(self._watchdog, self._wake, self._timeline, large)

        def receive() -> None:
            try:
                receiver.run(stream, replication.connection)
            except psycopg.Error:
                if replication.connection.closed:
                    raise
                if not receiver.is_in_streamed_block:  # the server cannot send the next transaction
                    self._watchdog.sleep(_LAST_COMMIT_SECONDS)
                    raise
                # It may yet be rolled back, and protocol 1 would then never decode it.
                receiver.give_up_protocol_2("PostgreSQL failed to decode it")
            if replication is not self._main:
                self._connections.close(replication.connection)  # which drops the copy

        alive = [thread for thread in self._threads if thread.is_alive()]
        self._threads = [*alive, self._watchdog.spawn(receive, "receiver")]
        return OpenSlot(receiver, position, receiver.needs_protocol_1)


class SlotReader:
    """Decides which stream reads the slot itself: the main one, or for a while the one that catches up."""

    def __init__(
        self, connections: SlotConnections, worker: Workers, *, has_fallen_back: bool = False
    ) -> None:
        self.has_fallen_back = has_fallen_back
        """The main stream is under protocol 1 for a while, because of a transaction that needed it."""
        self.needs_protocol_1 = threading.Event()
        self.restart: Restart | None = None
        """What the loop is to end the attempt with, after its next commit."""
        self.is_lent = False
        self._connections, self._worker = connections, worker
        self._main_receiver: WalReceiver | None = None

    def open_main(self, position: Position, *, witnessed: bool, lend: bool) -> OpenSlot:
        """With `lend`, the main stream gets no frames, and `open_second` reads the slot itself."""
        self.is_lent = lend
        if not lend:
            return self._open_slot(position, witnessed)
        idle = self._connections.idle_receiver()
        return OpenSlot(idle, StreamPosition(position, position.lsn, same_publications=False))

    def give_main_slot_back(self) -> None:
        if self.is_lent:
            self.restart = Restart()

    def open_second(self, position: Position, *, witnessed: bool) -> Future[OpenSlot | None]:
        """Its result is None if the server has no free slot or no free sender."""
        if self.is_lent and self._main_receiver:
            self.restart = Restart(lends_main_slot=True)  # a connection streams only once
            return Future()
        if self.is_lent:
            return self._worker.submit("opening the slot", lambda: self._open_slot(position, witnessed))
        return self._worker.submit(
            "copying the slot", lambda: self._connections.open_copy(position, witnessed)
        )

    def confirm(self, lsn: int) -> None:
        """Sets what is confirmed for the slot itself, whichever stream reads it."""
        if self._main_receiver:
            self._main_receiver.confirmable = lsn

    def _open_slot(self, position: Position, witnessed: bool) -> OpenSlot:
        slot = self._connections.open_slot(position, witnessed)
        self._main_receiver, self.needs_protocol_1 = slot.receiver, slot.needs_protocol_1
        return slot
