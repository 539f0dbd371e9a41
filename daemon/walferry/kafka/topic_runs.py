"""Gathering the records of many topics into one run for each.

librdkafka searches all its topics at each call, and all its partitions for each request, and a request
carries only one partition. So among many topics, a call or a request costs as much as dozens of records.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter

from walferry.records import Record

_ALL_BYTES = 56 << 20
_RUN_BYTES = 256 << 10  # a longer run would save little more
_RECORD_OVERHEAD = 170  # Python's objects around each record


@dataclass(slots=True)
class _Run:
    """One topic's records, in their order."""

    records: list[Record] = field(default_factory=list)
    size: int = 0


class TopicRuns:
    """The records that wait for more of their topic. Each leaves once, and after its topic's earlier ones."""

    def __init__(self, all_bytes: int = _ALL_BYTES, run_bytes: int = _RUN_BYTES) -> None:
        self._all_bytes, self._run_bytes = all_bytes, run_bytes
        self._runs: OrderedDict[str, _Run] = OrderedDict()
        self._size = 0

    def add(self, records: Iterable[Record]) -> list[list[Record]]:
        """Gives the runs that are now long enough, and the oldest ones if there is no more room."""
        due = []
        for topic, group in groupby(records, itemgetter(0)):
            more = list(group)
            size = sum([len(key or b"") + len(value or b"") for _, key, value, _ in more])
            size += _RECORD_OVERHEAD * len(more)
            if topic not in self._runs:
                self._runs[topic] = _Run()
            run = self._runs[topic]
            run.records += more
            run.size += size
            self._size += size
            if run.size >= self._run_bytes:
                due.append(self._take(topic))
        while self._size > self._all_bytes:
            due.append(self._take(next(iter(self._runs))))
        return due

    def take_all(self) -> Iterator[list[Record]]:
        """One at a time, so that each run's memory is free before the producer copies the next."""
        while self._runs:
            yield self._take(next(iter(self._runs)))

    def _take(self, topic: str) -> list[Record]:
        run = self._runs.pop(topic)
        self._size -= run.size
        return run.records
