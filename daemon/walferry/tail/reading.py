"""Reading a topic's last committed records, and then those that follow."""

import heapq
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping

from walferry.errors import OutageError, SetupError
from walferry.kafka.clients import Clients
from walferry.kafka.partitions import PartitionReader
from walferry.kafka.reading import Message
from walferry.kafka.topics import Layout, Topics
from walferry.records import header

_FIRST_WINDOW = 100
_GROWTH = 8
_IDLE_SECONDS = 0.05


class TopicTail:
    """The end of a table's topic. Only the records that `admits` accepts are given or counted."""

    def __init__(self, clients: Clients, reader: PartitionReader, admits: Callable[[Message], bool]) -> None:
        self._clients, self._reader, self._admits = clients, reader, admits
        self._topics = Topics(clients)
        self._followed: dict[str, Layout] = {}

    def latest(self, topic: str, limit: int) -> list[Message]:
        """The last `limit` records, oldest first. Afterwards `news` goes on from the last of them.

        Commit markers, compaction and the filter all leave holes, so no offset is known to be `limit` records
        from the end. Each partition is read backwards, in ever larger windows, until it has given enough.
        """
        layout = self._topics.layouts([topic]).get(topic)
        if layout is None:
            raise SetupError(f"topic {topic} does not exist", fix="see `walferry status` for the cause")
        ends = self._topics.offsets({topic: layout}, settled=True)[topic]
        found: dict[int, list[Message]] = {partition: [] for partition in ends}
        unread, size = dict(ends), max(_FIRST_WINDOW, limit)
        while True:
            firsts = self._topics.offsets({topic: layout}, first=True)[topic]
            windows = {
                partition: range(max(firsts[partition], stop - size), stop)
                for partition, stop in unread.items()
                if stop > firsts[partition] and len(found[partition]) < limit
            }
            if not windows:
                break
            for partition, messages in self._last_within(topic, windows, limit).items():
                found[partition][:0] = messages
                unread[partition] = windows[partition].start
            size *= _GROWTH
        for partition, end in ends.items():
            self._reader.start(topic, partition, end)
        self._followed[topic] = layout
        return list(deque(heapq.merge(*found.values(), key=_order), limit))

    def follow(self, topic: str) -> None:
        """Takes in, from their beginning, the partitions that are new: added ones, or another topic's."""
        layout = self._topics.layouts([topic]).get(topic)
        if layout is None:
            return
        known = self._followed.get(topic, Layout(layout.id, 0))
        if known == layout:
            return
        if known.id != layout.id:
            for partition in range(known.partitions):
                self._reader.stop(topic, partition)
        for partition, first in self._topics.offsets({topic: layout}, first=True)[topic].items():
            if known.id != layout.id or partition >= known.partitions:
                self._reader.start(topic, partition, first)
        self._followed[topic] = layout

    def news(self, seconds: float) -> Iterator[Message]:
        """The records that arrive within this time."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            messages, _ = self._reader.poll()
            yield from filter(self._admits, messages)
            if not messages:
                self._clients.watchdog.sleep(_IDLE_SECONDS)

    def _last_within(self, topic: str, windows: Mapping[int, range], limit: int) -> dict[int, deque[Message]]:
        kept: dict[int, deque[Message]] = {partition: deque(maxlen=limit) for partition in windows}
        for partition, window in windows.items():
            self._reader.start(topic, partition, window.start)
        unfinished, progressed = set(windows), time.monotonic()
        while unfinished:
            messages, ends = self._reader.poll()
            reached = {}
            for message in messages:
                partition, offset = message.partition() or 0, message.offset() or 0
                reached[partition] = offset + 1
                if partition in unfinished and offset in windows[partition] and self._admits(message):
                    kept[partition].append(message)
            for _, partition, offset in ends:
                reached[partition] = max(offset, reached.get(partition, 0))
            for partition in unfinished & reached.keys():
                progressed = time.monotonic()
                if reached[partition] >= windows[partition].stop:
                    self._reader.stop(topic, partition)
                    unfinished.remove(partition)
            if time.monotonic() - progressed > self._clients.settings.stall_seconds:
                raise OutageError(f"topic {topic} could not be read to its end", reason="kafka")
        return kept


def _order(message: Message) -> tuple[int, str | bytes]:
    """Between partitions there is only the time of writing, and the header of CONSUMER_METADATA."""
    return message.timestamp()[1], dict(message.headers() or ()).get(header.NAME) or b""
