"""A TCP proxy in front of a local server, which can slow, stall and cut its connections, or delay them."""

import contextlib
import select
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import Self

from tests.support.ports import free_port

_ONE_WAY_READS = 8
_GATHER_SECONDS = 0.0005


class Proxy:
    def __init__(self, target_port: int) -> None:
        self.port = free_port()
        self.bytes_per_second: int | None = None  # for each connection, each way
        self.target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._flowing = threading.Event()
        self._flowing.set()
        self._sockets: set[socket.socket] = set()
        self._threads: list[threading.Thread] = []
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stall(self) -> None:
        """Pass nothing on, not even the end of a connection, until `resume`."""
        self._flowing.clear()

    def resume(self) -> None:
        self._flowing.set()

    def cut(self) -> None:
        """End every open connection. New ones are still accepted."""
        for end in list(self._sockets):
            _shut_down(end)

    def close(self) -> None:
        _shut_down(self._listener)
        self._acceptor.join()
        self._listener.close()
        self.cut()
        self.resume()
        for thread in self._threads:
            thread.join()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # the listener was shut down
            while True:
                client, _ = self._listener.accept()
                self._sockets.add(client)
                self._threads.append(threading.Thread(target=self._serve, args=[client], daemon=True))
                self._threads[-1].start()

    def _serve(self, client: socket.socket) -> None:
        with client, contextlib.suppress(ConnectionError), socket.create_connection(self.target) as server:
            self._sockets.add(server)
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.converse(client, server)
            self._sockets.discard(server)
        self._sockets.discard(client)

    def converse(self, client: socket.socket, server: socket.socket) -> None:
        """Serve one connection to its end."""
        answers = threading.Thread(target=self._pump, args=[server, client], daemon=True)
        answers.start()
        self._pump(client, server)
        answers.join()

    def arrivals(self, source: socket.socket, _sink: socket.socket) -> Iterator[bytes]:
        """What one end sends, each piece when it is to be passed on."""
        while data := source.recv(2**16):
            yield data

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):  # either end may vanish
            for data in self.arrivals(source, sink):
                self._flowing.wait()
                sink.sendall(data)
                if rate := self.bytes_per_second:
                    time.sleep(len(data) / rate)
        self._flowing.wait()
        _shut_down(source)
        _shut_down(sink)


class Relay(Proxy):
    """A proxy that stands for distance. It delays the bytes of each direction, and limits no rate."""

    def __init__(self, target_port: int) -> None:
        self.round_trip_seconds = 0.0
        self._unanswered: Counter[socket.socket] = Counter()  # reads since the other end last spoke
        super().__init__(target_port)

    def converse(self, client: socket.socket, server: socket.socket) -> None:
        time.sleep(self.round_trip_seconds)  # TCP's handshake
        super().converse(client, server)
        del self._unanswered[client], self._unanswered[server]

    def arrivals(self, source: socket.socket, sink: socket.socket) -> Iterator[bytes]:
        on_the_way: deque[tuple[float, bytes]] = deque()
        while True:
            timeout = max(0, on_the_way[0][0] - time.monotonic()) if on_the_way else None
            if select.select([source], [], [], timeout)[0]:
                if not (data := source.recv(2**20)):
                    break
                on_the_way.append((time.monotonic() + self.round_trip_seconds / 2, data))
                self._gather(source, sink, len(data))
            while on_the_way and on_the_way[0][0] <= time.monotonic():
                yield on_the_way.popleft()[1]
        time.sleep(self.round_trip_seconds / 2)
        yield b"".join(data for _, data in on_the_way)

    def _gather(self, source: socket.socket, sink: socket.socket, size: int) -> None:
        """Waking for each small message of a one-way flow would take a core. A dialogue is not slowed."""
        self._unanswered[source] += 1
        self._unanswered[sink] = 0
        if self._unanswered[source] > _ONE_WAY_READS and size < 2**16:
            time.sleep(_GATHER_SECONDS)


def _shut_down(end: socket.socket) -> None:
    with contextlib.suppress(OSError):  # it has already ended
        end.shutdown(socket.SHUT_RDWR)
