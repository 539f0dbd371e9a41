"""Opening the slot for the main stream, and a temporary copy of it for tables that catch up."""

import secrets
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

import psycopg
from psycopg import sql

from walferry.pipeline.continuity import slot_position
from walferry.pipeline.restart import Restart
from walferry.pipeline.servers import Servers
from walferry.pipeline.stream.position import StreamPosition
from walferry.pipeline.stream.receiver import WalReceiver
from walferry.pipeline.workers import Workers
from walferry.postgres import server
from walferry.postgres.timeline import TimelineCheck
from walferry.replication import ReplicationConnection
from walferry.state.table_state import Position

_LAST_COMMIT_SECONDS = 1  # for the loop to store what came before an error, and what blocks it
_NO_ROOM = (
    "max_wal_senders",
    "max_replication_slots",
    "all replication slots are in use",
    "too many connections",
)


@dataclass(frozen=True)
class OpenSlot:
    """A slot that is being read, and how far."""

    receiver: WalReceiver
    position: StreamPosition


class SlotConnections:
    """The replication connections on which slots are read, each with the thread that receives from it.

    The main connection holds the leader's lock, so it lasts as long as the attempt.
    """

    def __init__(
        self, servers: Servers, options: Mapping[str, str], timeline: TimelineCheck, wake: Callable[[], None]
    ) -> None:
        self._name, self._main, self._connections = (
            servers.settings.slot,
            servers.replication,
            servers.connections,
        )
        self._options, self._timeline, self._watchdog, self._wake = options, timeline, servers.watchdog, wake
        self._threads: list[threading.Thread] = []
        self._main_receiver: WalReceiver | None = None

    def open_slot(self, position: Position, witnessed: bool) -> OpenSlot:
        """Reads the slot itself. A connection streams only once, so an attempt may call this only once."""
        slot = self._open(self._main, self._name, position, witnessed)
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
        return self._open(replication, name, position, witnessed)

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

    def _open(
        self, replication: ReplicationConnection, name: str, stored: Position, witnessed: bool
    ) -> OpenSlot:
        slot_lsn = slot_position(server.slot(replication.connection, name), name)
        position = StreamPosition(stored, slot_lsn, same_publications=witnessed)
        stream = replication.start_logical(name, position.start_lsn, self._options)
        receiver = WalReceiver(self._watchdog, self._wake, self._timeline)

        def receive() -> None:
            try:
                receiver.run(stream)
            except psycopg.Error:
                if not replication.connection.closed:  # the server cannot send the next transaction
                    self._watchdog.sleep(_LAST_COMMIT_SECONDS)
                raise
            if replication is not self._main:
                self._connections.close(replication.connection)  # which drops the copy

        alive = [thread for thread in self._threads if thread.is_alive()]
        self._threads = [*alive, self._watchdog.spawn(receive, "receiver")]
        return OpenSlot(receiver, position)


class SlotReader:
    """Decides which stream reads the slot itself: the main one, or for a while the one that catches up."""

    def __init__(self, connections: SlotConnections, worker: Workers) -> None:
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
        self._main_receiver = slot.receiver
        return slot
