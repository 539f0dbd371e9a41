"""The public `AsyncConsumer`, which runs a `Consumer` on a thread of its own.

The thread reads only when it is asked to, and hands over a bounded piece of a transaction at a time. A task
that is cancelled leaves its request running, and the next call takes the answer. The place comes from the
last transaction that the program has finished, and not from the thread, which may be further on.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from typing import Generic, NamedTuple, Self, TypeVar

from walferry.consumer.client import Consumer, Standing
from walferry.consumer.events import GONE_PAST, Change, Event, Stopped, Transaction, TransactionBatch
from walferry.consumer.options import BaseConsumer, ConsumerOptions
from walferry.consumer.progress import ConsumerProgress, SourceDatabase
from walferry.consumer.tables import TableSchema
from walferry.protocol import LSN

_PIECE_EVENTS, _PIECE_BYTES = 1000, 4 << 20

T = TypeVar("T")


class _Piece(NamedTuple):
    """Some events of a transaction or a batch."""

    whole: TransactionBatch | None
    """None if the consumer found no transaction."""
    events: deque[Event]
    standing: Standing | None
    """Only the last piece has it."""


def _pieces(consumer: Consumer, wholes: Iterator[TransactionBatch | None]) -> Iterator[_Piece]:
    for whole in wholes:
        events: deque[Event] = deque()
        size = 0
        for event in whole or ():
            if len(events) == _PIECE_EVENTS or size > _PIECE_BYTES:
                yield _Piece(whole, events, None)
                events, size = deque(), 0
            events.append(event)
            size += event.size if type(event) is Change else 0
        yield _Piece(whole, events, consumer._standing())


class _Reading:
    """One loop's pieces, as the thread reads them."""

    def __init__(self, owner: "AsyncConsumer", pieces: Iterator[_Piece]) -> None:
        self.current: AsyncTransactionBatch | None = None
        """The transaction or batch that the program has been given, and has not finished."""
        self._owner, self._pieces = owner, pieces
        self._pending: asyncio.Future[_Piece | None] | None = None

    @property
    def is_at_place(self) -> bool:
        """Whether the thread has read exactly what the program has finished."""
        return self._pending is None and self.current is None

    async def take(self) -> _Piece | None:
        """The next piece, or None at the end. After an error, each call raises it again."""
        if self._owner._reading is not self:
            raise RuntimeError("this loop has ended, since the consumer was closed or began another")
        if self._pending is None:
            self._pending = self._owner._submit(lambda: next(self._pieces, None))
        await asyncio.wait([self._pending])  # unlike a plain await, this passes no cancellation on
        if self._pending.cancelled():  # another task has closed the consumer
            raise Stopped
        piece = self._pending.result()
        self._pending = None
        return piece

    def finish(self, standing: Standing) -> None:
        self._owner._standing, self.current = standing, None

    def abandon(self) -> None:
        if self.current:
            self.current._is_passed = True
        if self._pending:
            self._pending.cancel()


class AsyncTransactionBatch:
    """A `TransactionBatch` for `async for`."""

    def __init__(self, reading: _Reading, piece: _Piece) -> None:
        self._reading, self._events, self._standing = reading, piece.events, piece.standing
        self._is_passed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._is_passed:
            raise RuntimeError(GONE_PAST)
        while not self._events and self._standing is None:
            piece = await self._reading.take()
            assert piece is not None
            self._events, self._standing = piece.events, piece.standing
        if self._events:
            return self._events.popleft()
        if self._standing and self._reading.current is self:
            self._reading.finish(self._standing)
        raise StopAsyncIteration


class AsyncTransaction(AsyncTransactionBatch):
    """A `Transaction` for `async for`."""

    lsn: LSN
    commit_time: datetime | None

    def __init__(self, reading: _Reading, piece: _Piece) -> None:
        super().__init__(reading, piece)
        assert isinstance(piece.whole, Transaction)
        self.lsn, self.commit_time = piece.whole.lsn, piece.whole.commit_time


Whole = TypeVar("Whole", bound=AsyncTransactionBatch)


class _Loop(Generic[Whole]):
    """Iterates over transactions or batches. An async generator would end at its first cancellation."""

    def __init__(self, reading: _Reading, kind: type[Whole]) -> None:
        self._reading, self._kind = reading, kind
        self._given: Whole | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Whole:
        reading = self._reading
        with suppress(Stopped):
            if self._given:
                async for _ in self._given:  # what the program did not read counts as delivered
                    pass
                self._given._is_passed, self._given = True, None
            while piece := await reading.take():
                if piece.whole is not None:
                    self._given = reading.current = self._kind(reading, piece)
                    return self._given
                assert piece.standing is not None
                reading.finish(piece.standing)
        raise StopAsyncIteration


class AsyncConsumer(BaseConsumer):
    """`Consumer` for asyncio, with the same arguments. Use it from one task at a time.

    That task may be cancelled at any moment. An iterator then goes on where it was, and a new call of
    `transactions` or `batches` begins at `place`.
    """

    def _open(self, options: ConsumerOptions, place: str | None) -> None:
        self._options = options
        self._consumer = Consumer._of(options, place)
        self._standing = self._consumer._standing()
        self._thread = ThreadPoolExecutor(1, "walferry-consumer")
        self._reading: _Reading | None = None
        self._closing: asyncio.Future[None] | None = None
        self._is_stopped = self._passes_pauses = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self.close()

    @property
    def place(self) -> str:
        """Where to resume: just after the last transaction or batch that was iterated to its end."""
        return self._standing.place

    @property
    def progress(self) -> ConsumerProgress:
        return self._standing.progress

    @property
    def tables(self) -> dict[int, TableSchema]:
        """The schema of each table at `place`, by its id."""
        return dict(self._standing.tables)

    @property
    def source(self) -> SourceDatabase | None:
        return self._consumer.source

    async def connect(self) -> None:
        """Reads the checkpoint now, to raise any error early. Calling it is optional."""
        await self._submit(self._consumer.connect)
        if self._reading is None:
            self._standing = await self._submit(self._consumer._standing)

    def transactions(self, *, until_caught_up: bool = False) -> AsyncIterator[AsyncTransaction]:
        """As `Consumer.transactions`."""
        reading = self._read(lambda consumer: consumer._transactions(until_caught_up))
        return _Loop(reading, AsyncTransaction)

    def batches(
        self, size: int = 50_000, *, until_caught_up: bool = False
    ) -> AsyncIterator[AsyncTransactionBatch]:
        """As `Consumer.batches`."""
        reading = self._read(lambda consumer: consumer.batches(size, until_caught_up=until_caught_up))
        return _Loop(reading, AsyncTransactionBatch)

    async def rebuild(self, table_id: int, reason: str) -> None:
        """As `Consumer.rebuild`."""
        consumer = self._consumer
        self._standing.rebuilds.setdefault(table_id, reason)
        await asyncio.shield(self._submit(lambda: consumer.rebuild(table_id, reason)))

    def pass_pauses(self) -> None:
        """As `Consumer.pass_pauses`. Call it before `transactions` or `batches`."""
        self._passes_pauses = True

    def stop(self) -> None:
        """Ends the loop. If a transaction or a batch is being iterated, that may raise Stopped."""
        self._is_stopped = True
        self._consumer.stop()

    async def close(self) -> None:
        if self._closing is None:
            self.stop()
            self._closing = self._retire()
            self._thread.shutdown(wait=False)
        await asyncio.shield(self._closing)

    def _read(self, wholes_of: Callable[[Consumer], Iterator[TransactionBatch | None]]) -> _Reading:
        if self._reading and not self._reading.is_at_place:
            self._retire()
            self._consumer = Consumer._of(self._options, self.place)
            if self._is_stopped:
                self._consumer.stop()
        consumer, rebuilds = self._consumer, dict(self._standing.rebuilds)

        def pieces() -> Iterator[_Piece]:
            if self._passes_pauses:
                consumer.pass_pauses()
            for table_id, reason in rebuilds.items():
                consumer.rebuild(table_id, reason)
            yield from _pieces(consumer, wholes_of(consumer))

        self._reading = _Reading(self, pieces())
        return self._reading

    def _retire(self) -> asyncio.Future[None]:
        """Interrupts the thread, and has it close its consumer before it does anything else."""
        if self._reading:
            self._reading.abandon()
        self._reading = None
        self._consumer.stop()
        return self._submit(self._consumer.close)

    def _submit(self, work: Callable[[], T]) -> asyncio.Future[T]:
        if self._closing:
            raise RuntimeError("this consumer was closed: open a new one from the stored place")
        return asyncio.get_running_loop().run_in_executor(self._thread, work)
