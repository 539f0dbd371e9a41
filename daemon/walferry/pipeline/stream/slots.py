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
from walferry.pipeline.stream.position import StreamPosition
from walferry.pipeline.stream.receiver import WalReceiver
from walferry.pipeline.workers import Workers
from walferry.postgres import server
from walferry.postgres.connections import Connections
from walferry.postgres.timeline import TimelineCheck
from walferry.replication import ReplicationConnection
from walferry.state.table_state import Position
from walferry.watchdog import Watchdog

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


class SlotReader:
    """The main connection holds the leader's lock, so it lasts as long as the attempt."""

    def __init__(
        self,
        name: str,
        options: Mapping[str, str],
        main: ReplicationConnection,
        connections: Connections,
        worker: Workers,
        timeline: TimelineCheck,
        watchdog: Watchdog,
        wake: Callable[[], None],
    ) -> None:
        self.restart: Restart | None = None
        """What the loop is to end the attempt with, after its next commit."""
        self._name, self._options, self._main, self._connections = name, options, main, connections
        self._worker, self._timeline, self._watchdog, self._wake = worker, timeline, watchdog, wake
        self._threads: list[threading.Thread] = []
        self.is_lent = False
        self._main_receiver: WalReceiver | None = None

    def open_main(self, position: Position, *, witnessed: bool, lend: bool) -> OpenSlot:
        """With `lend`, the main stream gets no frames, and `open_second` reads the slot itself."""
        self.is_lent = lend
        if not lend:
            return self._open(self._main, self._name, position, witnessed)
        idle = WalReceiver(self._watchdog, self._wake, self._timeline)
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
            return self._worker.submit(
                "opening the slot", lambda: self._open(self._main, self._name, position, witnessed)
            )
        return self._worker.submit("copying the slot", lambda: self._open_copy(position, witnessed))

    def confirm(self, lsn: int) -> None:
        """For the slot itself, whichever stream reads it."""
        if self._main_receiver:
            self._main_receiver.confirmable = lsn

    def finish(self) -> None:
        """Sends the last confirmation."""
        if self._main_receiver:
            self._main_receiver.finish()
            self._threads[0].join()

    def close(self) -> None:
        """The attempt must have been aborted."""
        for thread in self._threads:
            thread.join()

    def _open_copy(self, position: Position, witnessed: bool) -> OpenSlot | None:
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
        if replication is self._main:
            self._main_receiver = receiver
        return OpenSlot(receiver, position)
