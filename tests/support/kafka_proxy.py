"""A proxy for a plaintext Kafka cluster, which can deliver a request late, or twice."""

import contextlib
import enum
import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from tests.support.proxy import Proxy

_HOST = b"127.0.0.1"


class Api(enum.IntEnum):
    """The requests of a transactional producer, by their keys in Kafka's protocol."""

    PRODUCE = 0
    INIT_PRODUCER_ID = 22
    ADD_PARTITIONS_TO_TXN = 24
    END_TXN = 26


@dataclass
class LateRequest:
    """It arrives at the worst moment: once a later transaction has written records that hold `during`."""

    api: Api
    duplicated: bool
    """The broker also gets it on time."""
    noticed: bool
    """The client loses its connection in place of an answer."""
    during: bytes
    delivered: threading.Event = field(default_factory=threading.Event)
    request: bytes | None = None
    port: int = 0
    is_due: bool = False


class KafkaProxy:
    """Brokers' addresses are rewritten in every answer, so a client of `bootstrap` never goes around it."""

    def __init__(self, bootstrap: str) -> None:
        self.requests = 0
        self._late: list[LateRequest] = []
        self._swallowed: set[int] = set()
        self._lock = threading.Lock()
        ports = [int(address.rpartition(":")[2]) for address in bootstrap.split(",")]
        self._proxies = {port: _BrokerProxy(port, self._relay) for port in ports}
        self.bootstrap = ",".join(f"127.0.0.1:{proxy.port}" for proxy in self._proxies.values())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for proxy in self._proxies.values():
            proxy.close()

    def delay(
        self, api: Api, *, duplicated: bool = False, noticed: bool = True, during: bytes = b""
    ) -> LateRequest:
        """Makes the next request of this kind late."""
        late = LateRequest(api, duplicated, noticed, during)
        with self._lock:
            self._late.append(late)
        return late

    def swallow(self, api: Api) -> None:
        """The next request of this kind gets no answer, and its connection stays open."""
        self._swallowed.add(api)

    def _relay(self, request: bytes, broker: socket.socket, port: int) -> bytes | None:
        """Gives the answer for the client, or None to cut its connection."""
        self.requests += 1
        (api,) = struct.unpack_from(">h", request, 4)
        if api in self._swallowed:
            self._swallowed.discard(api)
            return b""
        caught = self._catch(api, request, port)
        if caught and caught.noticed:
            if caught.duplicated:
                _exchange(broker, request)
            return None
        answer = _exchange(broker, request)
        for late in self._take_due(api, request):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", late.port)) as old:
                _exchange(old, late.request)  # its broker may have crashed since
            late.delivered.set()
        for real, proxy in self._proxies.items():
            answer = answer.replace(_HOST + real.to_bytes(4), _HOST + proxy.port.to_bytes(4))
        return answer

    def _catch(self, api: int, request: bytes, port: int) -> LateRequest | None:
        with self._lock:
            for late in self._late:
                if late.api == api and late.request is None:
                    late.request, late.port = request, port
                    return late
        return None

    def _take_due(self, api: int, request: bytes) -> list[LateRequest]:
        with self._lock:
            for late in self._late:
                late.is_due |= api == Api.END_TXN and late.request is not None
            due = [
                late for late in self._late if api == Api.PRODUCE and late.is_due and late.during in request
            ]
            self._late = [late for late in self._late if late not in due]
        return due


class _BrokerProxy(Proxy):
    """It passes one request at a time, which is also how a broker reads a connection."""

    def __init__(self, port: int, relay: Callable[[bytes, socket.socket, int], bytes | None]) -> None:
        self._relay = relay
        super().__init__(port)

    def converse(self, client: socket.socket, server: socket.socket) -> None:
        with contextlib.suppress(OSError):  # either end may vanish
            while (answer := self._relay(_read_frame(client), server, server.getpeername()[1])) is not None:
                client.sendall(answer)


def _exchange(broker: socket.socket, request: bytes) -> bytes:
    broker.sendall(request)
    return _read_frame(broker)


def _read_frame(source: socket.socket) -> bytes:
    size = _read_exactly(source, 4)
    return size + _read_exactly(source, int.from_bytes(size))


def _read_exactly(source: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := source.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionError("the connection has ended")
        data += more
    return data
