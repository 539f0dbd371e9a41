"""Merges partitions into commit order, within a fixed amount of memory.

Each partition is in order already. So take the last fetched record of each unfinished partition, and find the
lowest of their orders. Nothing earlier can still arrive, and everything up to that order can be sorted and
handed on.

A partition is finished once it has been read to the end offset that it had after the checkpoint was read. So
the merge never waits for a quiet partition to get another record.
"""

import time
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from operator import countOf, itemgetter
from typing import Any, NamedTuple, Protocol

from walferry.consumer.definitions import Truncate
from walferry.consumer.place import START
from walferry.errors import OutageError
from walferry.kafka.topics import partition_of
from walferry.records import header

MergedRecord = tuple[bytes, int, int, bytes, bytes | None, bytes | None]
"""Order, the partition's index in the merge, offset, header, key and value. The header may be empty."""

TRUNCATIONS = ""
"""Stands for a topic. Its one partition is never fetched, and holds the schema topic's truncations."""
BUFFER_BYTES = 32 << 20
_ITEM_BYTES = 450  # what Python needs for an item, beside the bytes of its value
_PATIENCE_SECONDS = 120  # a dead producer's open transaction must time out within it
_REST_AFTER_SECONDS = 5
_FIRST_DISTANCE = 64
_ORDER, _VALUE = itemgetter(0), itemgetter(5)


class AnnotatedHeader(bytes):
    """The order header of a record whose other headers say more about its values."""

    reread: bytes | None
    bounds: bytes | None
    is_trimmed: bool


class OffsetRange(NamedTuple):
    """A topic's first offsets and its end offsets, by partition."""

    first: list[int]
    ends: dict[int, int]


class Fetcher(Protocol):
    """Reads chosen partitions. `kafka.partitions.PartitionReader` implements it."""

    def start(self, topic: str, partition: int, offset: int) -> None: ...

    def stop(self, topic: str, partition: int) -> None: ...

    def poll(self) -> tuple[Sequence[Any], Sequence[tuple[str, int, int]]]:
        """Committed records, and then the offsets at which partitions were found to have no more."""

    def close(self) -> None: ...


@dataclass(slots=True)
class Partition:
    """One partition's read position, and its fetched records that have not been handed on."""

    topic: str
    number: int
    count: int
    """How many partitions its topic has."""
    index: int
    fetched: int
    """The offset to fetch next."""
    last: bytes
    """The order of the last record that was fetched. A streamed record at or below it is a repeat."""
    end: int = 0
    placed_from: bytes = START
    """Before this order, it may hold keys that belong in another partition, since the topic had fewer."""
    inherited_end: int = 0
    """Before this offset, its records were there when the pipeline took the topic."""
    inherited_at: bytes = START
    """The pipeline's order at that time. An inherited record above it belongs to another history."""
    queue: list[MergedRecord] = field(default_factory=list)
    size: int = 0
    is_fetching: bool = False
    is_removed: bool = False


class Merge:
    """Fetches the partitions of many topics, and hands on their records in commit order."""

    def __init__(self, fetcher: Fetcher, epochs: Mapping[int, int]) -> None:
        self.epochs = epochs
        """The epochs that are read as others."""
        self.ready: deque[MergedRecord] = deque()
        """Sorted items. Whoever takes one must store the partition's next offset in `offsets`."""
        self.offsets: list[int] = []
        self.topics: list[str] = []
        self.partitions: list[Partition] = []
        self._fetcher, self._fetched_at = fetcher, 0.0
        self._active: dict[tuple[str, int], Partition] = {}

    def add(self, topic: str, offsets: Sequence[int], after: bytes) -> None:
        """Adds a topic, to be read from `offsets`. Transactions up to the order `after` are skipped."""
        for number, offset in enumerate(offsets):
            partition = Partition(topic, number, len(offsets), len(self.partitions), offset, after)
            self.partitions.append(partition)
            self.offsets.append(offset)
            self.topics.append(topic)
            self._active[topic, number] = partition

    def add_truncations(self, truncations: Iterable[Truncate]) -> None:
        """Sorts these in among the records. They must be in order, and follow any that were added before."""
        if not self.of(TRUNCATIONS):
            self.add(TRUNCATIONS, [0], START)
        [partition] = self.of(TRUNCATIONS)
        partition.queue += [
            (each.order, partition.index, -1, each.content, None, None) for each in truncations
        ]

    def set_ends(self, topic: str, ends: Mapping[int, int]) -> None:
        for partition in self.of(topic):
            partition.end = ends[partition.number]

    def remove(self, topic: str) -> None:
        for partition in self.of(topic):
            self._stop(partition)
            partition.queue, partition.is_removed = [], True
            del self._active[topic, partition.number]
        kept = [item for item in self.ready if not self.partitions[item[1]].is_removed]
        self.ready.clear()
        self.ready.extend(kept)

    def of(self, topic: str) -> list[Partition]:
        first = self._active.get((topic, 0))
        return self.partitions[first.index : first.index + first.count] if first else []

    def delivered(self, topic: str) -> list[int]:
        return [self.offsets[partition.index] for partition in self.of(topic)]

    def furthest(self) -> bytes:
        """The highest order that has been fetched."""
        return max((each.last for each in self._active.values()), default=START)

    def behind(self) -> int:
        """How many offsets are still to be delivered. Another thread may call this."""
        return sum(max(0, each.end - self.offsets[each.index]) for each in list(self._active.values()))

    def fill(self, limit: bytes) -> bool:
        """Fills the empty `ready` with items below the order `limit`. Returns False if there are none."""
        progressed = time.monotonic()
        while True:
            partitions = self._active.values()
            awaited = [each for each in partitions if each.fetched < each.end and each.last < limit]
            if self._release(limit, min((each.last for each in awaited), default=limit)):
                return True
            if not awaited:
                self._rest_when_idle()
                return False
            self._share_memory(awaited)
            if self._fetch():
                progressed = self._fetched_at = time.monotonic()
            elif time.monotonic() - progressed > _PATIENCE_SECONDS:
                raise OutageError(f"topic {awaited[0].topic} could not be read to its end", reason="kafka")

    def _rest_when_idle(self) -> None:
        """A partition that is being fetched costs a request every few milliseconds, even with no record."""
        if time.monotonic() - self._fetched_at > _REST_AFTER_SECONDS:
            for partition in self._active.values():
                self._stop(partition)

    def _release(self, limit: bytes, bound: bytes) -> bool:
        items: list[MergedRecord] = []
        for partition in self._active.values():
            queue = partition.queue
            if not queue:  # so that the place passes transaction markers, which may expire unread
                self.offsets[partition.index] = partition.fetched
                continue
            count = min(bisect_right(queue, bound, key=_ORDER), bisect_left(queue, limit, key=_ORDER))
            taken = queue[:count]
            del queue[:count]
            partition.size = partition.size - _size(taken) if queue else 0
            items += taken
        items.sort()
        self.ready.extend(items)
        return bool(items)

    def _share_memory(self, awaited: Iterable[Partition]) -> None:
        """Stops fetching partitions that hold too much, and resumes those that have room again."""
        holding = [each for each in self._active.values() if each.queue]
        share = BUFFER_BYTES // (len(holding) + 1)
        if sum(each.size for each in holding) > BUFFER_BYTES:
            for partition in holding:
                if partition.size > share:
                    self._cut(partition, 2 * share)
        for partition in awaited:
            if not partition.is_fetching and partition.size <= share // 4:
                self._fetcher.start(partition.topic, partition.number, partition.fetched)
                partition.is_fetching = True

    def _cut(self, partition: Partition, size: int) -> None:
        self._stop(partition)
        queue = partition.queue
        while partition.size > size and len(queue) > 1:
            item = queue.pop()
            partition.size -= _size([item])
            partition.fetched, partition.last = item[2], queue[-1][0]

    def _stop(self, partition: Partition) -> None:
        if partition.is_fetching:
            self._fetcher.stop(partition.topic, partition.number)
            partition.is_fetching = False

    def _fetch(self) -> bool:
        messages, ends = self._fetcher.poll()
        runs = _runs(messages)
        del messages  # so that `_take` holds the last reference to each
        for name, run in runs:
            if partition := self._active.get(name):
                _take(partition, run, self.epochs)
        for topic, number, offset in ends:
            if partition := self._active.get((topic, number)):
                partition.fetched = max(partition.fetched, offset)
        return bool(runs or ends)


def offsets_at(
    order: bytes, ranges: Mapping[str, OffsetRange], fetcher: Fetcher, epochs: Mapping[int, int]
) -> dict[str, list[int]]:
    """For each partition of these topics, the offset from which its records are at or after `order`.

    It reads ever more of each topic's end, until every partition has shown an earlier record or has no more.
    """
    found: dict[str, list[int]] = {}
    distance = _FIRST_DISTANCE
    while pending := {name: each for name, each in ranges.items() if name not in found}:
        merge, unproven = Merge(fetcher, epochs), set()
        for name, (first, ends) in pending.items():
            merge.add(name, [max(each, ends[number] - distance) for number, each in enumerate(first)], START)
            merge.set_ends(name, ends)
            unproven |= {each.index for each in merge.of(name) if each.fetched > first[each.number]}
        while merge.fill(order):
            for _, index, offset, *_ in merge.ready:
                merge.offsets[index] = offset + 1
                unproven.discard(index)
            merge.ready.clear()
        for name in pending:
            if unproven.isdisjoint(each.index for each in merge.of(name)):
                found[name] = merge.delivered(name)
            merge.remove(name)
        distance *= 8
    return found


def _take(partition: Partition, messages: deque[Any], epochs: Mapping[int, int]) -> None:
    """Queues a partition's fetched records, and drops the repeats.

    A record without a header, one from another history, or a copied row that was published again, takes the
    order of the record before it, so that the queue stays sorted.

    Each message is freed as soon as it is taken. If they all stayed until the end, with their headers, they
    would make the garbage collector go through the whole program's objects many times a second.
    """
    queue, index, last, placed_from = partition.queue, partition.index, partition.last, partition.placed_from
    count, order_slice = len(queue), header.ORDER
    name = None if epochs else header.NAME  # no header is plain if it may need another epoch
    has_inherited = partition.fetched < partition.inherited_end
    while messages:
        message = messages.popleft()
        headers, key, value = message.headers(), message.key(), message.value()
        is_plain = headers and len(headers) == 1 and headers[0][0] == name
        content = headers[0][1] if is_plain else _find_header(headers, epochs)
        order = content[order_slice]
        if has_inherited and order > partition.inherited_at and message.offset() < partition.inherited_end:
            order = b""
        if order > last:
            last = order
        elif order and not order.endswith(header.LANDED):
            continue  # a repeat, or the tombstone of a delete
        elif value is None and content and queue and queue[-1][3:5] == (content, key):
            continue  # the tombstone of a swept key
        if order < placed_from and key and partition_of(key, partition.count) != partition.number:
            continue
        queue.append((last, index, message.offset(), content, key, value))
    partition.fetched, partition.last = message.offset() + 1, last
    partition.size += _size(queue[count:])


def _runs(messages: Sequence[Any]) -> list[tuple[tuple[str, int], deque[Any]]]:
    """Each stretch of messages from one partition, found without a Python call for each message."""
    if not messages:
        return []
    kind, rest = type(messages[0]), iter(messages)
    names = zip(map(kind.topic, messages), map(kind.partition, messages), strict=True)
    return [(name, deque(islice(rest, countOf(run, name)))) for name, run in groupby(names)]


def _find_header(headers: Sequence[tuple[str, bytes]] | None, epochs: Mapping[int, int]) -> bytes:
    by_name = dict(headers or ())
    content = by_name.get(header.NAME, b"")
    if epochs and content and header.epoch_of(content) in epochs:
        content = header.in_epoch(content, epochs[header.epoch_of(content)])
    if by_name.keys().isdisjoint((header.REREAD, header.BOUNDS, header.TRIMMED)):
        return content
    annotated = AnnotatedHeader(content)
    annotated.reread, annotated.is_trimmed = by_name.get(header.REREAD), header.TRIMMED in by_name
    annotated.bounds = by_name.get(header.BOUNDS)
    return annotated


def _size(items: Sequence[MergedRecord]) -> int:
    return _ITEM_BYTES * len(items) + sum(map(len, filter(None, map(_VALUE, items))))
