"""Comparing a topic with its table while both are being written to. Sweeps and `verify` share it.

The order makes it sound. The topic is folded first. Then the table's open writers are waited out, so that
the scan sees at least all that was folded. What then disagrees is either wrong or has changed since, and
in that case the topic's later records say so, once the stream has passed the scan.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Literal, Self, TypeVar, get_args

import structlog

from walferry.compare.differences import Differences, Kind
from walferry.health.facts import Wait
from walferry.kafka.clients import Clients
from walferry.kafka.reading import Message, TopicReader
from walferry.kafka.registry import Registry
from walferry.kafka.topics import Layout, Topics, partitions_of
from walferry.postgres import server
from walferry.postgres.catalog import SourceTable, load_table
from walferry.postgres.connections import Connection
from walferry.postgres.scanning import (
    UNKNOWN_END,
    ChunkSizer,
    Scanner,
    TableUnavailable,
    estimated_size,
    reading_table,
)
from walferry.postgres.visibility import current_snapshot, open_writers
from walferry.records import PRESENT, UNREADABLE, Plan, Record, header
from walferry.replication.copying import TIDS_IN_A_PAGE
from walferry.settings import Settings

log = structlog.get_logger()

Progress = Callable[[str, float], None]
"""Told what is being read, and how much of it is done."""

Depth = Literal["values", "keys", "every key"]
"""What is compared. Under "every key", a key counts as held if any partition has any record of it."""

_CHUNK_BYTES = 2 << 20
_LINES_AT_ONCE = 1000
_EXAMPLES = 5

_Entries = tuple[list[bytes], list[int | None]]
"""Keys, and the digest of each."""
_Read = TypeVar("_Read")
_Hashed = TypeVar("_Hashed")


class OverBudget(Exception):
    """A comparison would read more than it may. `size` is a guess at how much."""

    def __init__(self, size: int) -> None:
        super().__init__(f"it would read about {size} bytes")
        self.size = size


@dataclass(frozen=True)
class Findings:
    """What a finished comparison shows. A kind of key that it did not find is left out."""

    counts: dict[Kind, int]
    examples: dict[Kind, list[bytes]]
    unjudged: dict[Kind, str]
    """The keys that differ and may do so rightly, described and counted."""
    misplaced: int
    """The records outside their keys' partitions that can mislead a consumer."""
    misplaced_keys: frozenset[int] | None
    """As `MisplacedKeys.checksums` gives them."""


def why_incomparable(source: SourceTable, plan: Plan) -> str:
    """Why the topic is not meant to equal the table, or nothing."""
    omitted = sorted({"insert", "update", "delete"} - source.published.operations)
    return plan.incomparable or (f"its publication sends no {' or '.join(omitted)}" if omitted else "")


def _beside(reads: Iterable[_Read], hashing: Callable[[_Read], _Hashed]) -> Iterator[_Hashed]:
    """Like `map`, but another thread hashes each read during the next. The kernel needs no GIL for that."""
    with ThreadPoolExecutor(1, "hashing") as thread:
        earlier: Future[_Hashed] | None = None
        for read in reads:
            later = thread.submit(hashing, read)
            if earlier:
                yield earlier.result()
            earlier = later
        if earlier:
            yield earlier.result()


@dataclass(frozen=True)
class ComparisonOptions:
    """What a comparison compares, and how much it may read."""

    depth: Depth = "values"
    rate: int = 0
    """The most rows that it reads from the table each second. Zero is no limit."""
    budget: int | None = None
    """The most bytes that it reads in all."""
    truncated_order: bytes = b""
    """Consumers have forgotten the records below this, so those equal no row."""
    progress: Progress = lambda _phase, _ratio: None


class Comparison:
    """One comparison of a topic with its table. Leaving it frees its reader and its scratch space."""

    def __init__(
        self,
        connection: Connection,
        clients: Clients,
        registry: Registry | None,
        source: SourceTable,
        plan: Plan,
        layout: Layout,
        *,
        settings: Settings,
        options: ComparisonOptions,
    ) -> None:
        self._truncated_order = options.truncated_order
        self._settings = settings
        self.differences = Differences(settings.scratch_bytes)
        self.scanned_lsn = 0
        """The topic's later records are all there once the stream has passed this."""
        self.has_outwaited_writers = True
        """If not, the scan may have missed a commit that the topic has, as under synchronous replication."""
        self.bytes_read = 0
        self._budget = options.budget
        self.rows = self.unreadable = self.truncates = 0
        self._connection, self._clients, self._registry = connection, clients, registry
        self._watchdog, self._source, self._plan, self._layout = clients.watchdog, source, plan, layout
        self._depth, self._rate, self._progress = options.depth, options.rate, options.progress
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()
        self.differences.close()

    @cached_property
    def _reader(self) -> TopicReader:
        return self._resources.enter_context(TopicReader(self._clients, self._plan.topic or "", self._layout))

    def equals(self, messages: list[Message], scanner: Scanner) -> bool:
        """The quick way for a small topic that has been read already, under a snapshot that is open.

        It waits for nothing, so False is no proof of a difference.
        """
        if self._registry:
            self._registry.register(self._plan)
        self.differences.add_records(*self._placed(*self._with_digests(self._own(messages))))
        for lines in self._chunks(scanner):
            self.differences.add_rows(*self._hashed(lines))
        self.differences.compare()
        return not (self.differences.count() or self.differences.misplaced.count())

    def _read_topic(self) -> None:
        if self._registry:
            self._registry.register(self._plan)
        total, read = sum(self._reader.ends().values()) or 1, 0
        for keys, digests in self._next_records():
            self.differences.add_records(keys, digests)
            read += len(keys)
            self._progress("reading the topic", read / total)

    def compare(self, writers_seconds: float | None = None) -> None:
        """Raises TableUnavailable if the table is altered meanwhile."""
        if self._budget is not None:
            size = 2 * estimated_size(self._connection, self._source)  # the topic holds each row too
            if size > self._budget:
                raise OverBudget(size)
        self._read_topic()
        self._scan_digests(self.differences.add_rows, writers_seconds)
        self._progress("comparing", 1)
        self.differences.compare()

    def findings(self) -> Findings:
        """Call it once the stream has passed the scan, and the later records have been read."""
        counts = {kind: count for kind in get_args(Kind) if (count := self.differences.count(kind))}
        doubts: dict[Kind, str] = {"changing": "that kept changing while they were compared"}
        if "missing" in counts and self._has_expired():
            doubts["missing"] = "with no record, as the topic's retention has dropped history"
        if self.truncates:
            doubts["extra"] = "that the table lacks, as the topic has truncate records"
        unjudged = {kind: f"keys {why}: {counts.pop(kind)}" for kind, why in doubts.items() if kind in counts}
        examples = {kind: self.differences.keys(kind, _EXAMPLES) for kind in counts}
        misplaced = self.differences.misplaced
        return Findings(counts, examples, unjudged, misplaced.count(), misplaced.checksums())

    def _has_expired(self) -> bool:
        topics, name = Topics(self._clients), self._plan.topic or ""
        topic = topics.describe([name]).get(name)
        if topic is None or not topic.expires:
            return False
        return any(topics.offsets({name: self._layout}, first=True)[name].values())

    def _count_bytes(self, size: int) -> None:
        self.bytes_read += size
        if self._budget is not None and self.bytes_read > self._budget:
            raise OverBudget(2 * self.bytes_read)

    def read_later_records(self) -> None:
        for keys, digests in self._next_records():
            self.differences.add_later_records(keys, digests)

    def look_again(self, writers_seconds: float | None) -> None:
        """Scans for the keys that changed without ever matching the last scan."""
        self.differences.start_second_look()
        self._scan_digests(self.differences.add_second_rows, writers_seconds)
        self.differences.end_second_look()

    def differing_columns(self, keys: Collection[bytes], writers_seconds: float | None) -> list[str]:
        """Reads both sides once more, since a digest does not say in which columns these keys differ."""
        held: dict[bytes | None, bytes | None] = {}
        actual: dict[bytes | None, bytes | None] = {}
        with TopicReader(self._clients, self._plan.topic or "", self._layout) as reader:
            for messages in reader.to_end():
                held.update((each.key(), each.value()) for each in messages if each.key() in keys)
        with self._scan(writers_seconds) as chunks:
            for rows in chain.from_iterable(map(self._converted, chunks)):
                actual.update((key, value) for _, key, value, _ in rows if key in keys)
        names: set[str] = set()
        for key in held.keys() & actual.keys():
            with suppress(ValueError):  # a record in another format, which the report counts by itself
                was, now = (self._plan.row(side[key]) or {} for side in (held, actual))
                names.update(name for name in was.keys() | now.keys() if was.get(name) != now.get(name))
        return sorted(names)

    def _next_records(self) -> Iterator[_Entries]:
        for messages, digests in _beside(map(self._own, self._reader.to_end()), self._with_digests):
            yield self._placed(messages, digests)

    def _own(self, messages: list[Message]) -> list[Message]:
        """Without the truncate records, and those of other tables that share the topic."""
        self._count_bytes(sum(map(len, messages)))
        if self._registry:
            self._registry.fetch_schemas(messages)
        truncates = list(map(Message.key, messages)).count(None)
        self.truncates += truncates
        if not (truncates or self._plan.shares_topic):
            return messages
        return [each for each in messages if (key := each.key()) is not None and self._plan.owns(key)]

    def _with_digests(self, messages: list[Message]) -> tuple[list[Message], list[int | None]]:
        digests = self._plan.digests(map(Message.value, messages))
        if self._truncated_order and self._depth == "values":
            for index, message in enumerate(messages):
                content = dict(message.headers() or ()).get(header.NAME, b"")
                if (
                    digests[index] is not None
                    and isinstance(content, bytes)
                    and content < self._truncated_order
                ):
                    digests[index] = UNREADABLE
        return messages, digests

    def _placed(self, messages: list[Message], digests: list[int | None]) -> _Entries:
        """A record outside its key's partition has no order against the others, and is kept apart."""
        keys = [key or b"" for key in map(Message.key, messages)]
        self.unreadable += digests.count(UNREADABLE)
        if self._depth == "every key":
            return keys, [PRESENT] * len(keys)
        if self._depth == "keys":
            digests = [None if digest is None else PRESENT for digest in digests]

        found, chosen = list(map(Message.partition, messages)), partitions_of(keys, self._layout.partitions)
        if found == chosen:
            return keys, digests
        placed: _Entries = [], []
        for key, digest, partition, own_partition in zip(keys, digests, found, chosen, strict=True):
            if partition == own_partition:
                placed[0].append(key)
                placed[1].append(digest)
            elif self._depth == "values":
                self.differences.misplaced.add_record(key, partition or 0, has_row=digest is not None)
        return placed

    def _scan_digests(
        self, take: Callable[[list[bytes], list[int | None]], None], writers_seconds: float | None
    ) -> None:
        with self._scan(writers_seconds) as chunks:
            for keys, digests in _beside(chunks, self._hashed):
                take(keys, digests)

    def _hashed(self, lines: list[memoryview]) -> _Entries:
        keys: list[bytes] = []
        digests: list[int | None] = []
        for rows in self._converted(lines):
            keys += [row[1] or b"" for row in rows]
            if self._depth == "values":
                digests += self._plan.digests([row[2] for row in rows])
            else:
                digests += [PRESENT] * len(rows)
        return keys, digests

    def _converted(self, lines: list[memoryview]) -> Iterator[list[Record]]:
        for start in range(0, len(lines), _LINES_AT_ONCE):
            yield self._plan.copied(lines[start : start + _LINES_AT_ONCE], 0, limited=False)

    @contextmanager
    def _scan(self, writers_seconds: float | None) -> Iterator[Iterator[list[memoryview]]]:
        """The lines of each chunk of the table, all under one snapshot."""
        self._await_writers(writers_seconds)
        scanner, self.rows = Scanner(self._connection, self._watchdog), 0
        scanner.begin(patient=True)
        try:
            self._source = self._source_now()
            self.scanned_lsn = server.wal_mark(self._connection)
            yield self._chunks(scanner)
        finally:
            scanner.end()
        server.hasten_flush(self._connection, self.scanned_lsn)

    def _source_now(self) -> SourceTable:
        with reading_table():
            source = load_table(self._connection, self._settings, self._plan.table.oid)
        if source is None or source.table != self._source.table:
            raise TableUnavailable("it was altered")
        return source

    def _chunks(self, scanner: Scanner) -> Iterator[list[memoryview]]:
        leaves = self._source.published.leaves
        for number, leaf in enumerate(leaves):
            sizer, unread = ChunkSizer(_CHUNK_BYTES, self._rate or None), range(UNKNOWN_END)
            while unread:
                started = time.monotonic()
                chunk = scanner.read(self._source, leaf, sizer.limits(unread))
                sizer.learn(chunk.tids, rows := len(chunk.lines), chunk.size, chunk.seconds)
                unread = range(chunk.tids.stop, min(unread.stop, chunk.pages * TIDS_IN_A_PAGE))
                self.rows += rows
                self._count_bytes(chunk.size)
                yield chunk.lines
                self._watchdog.sleep(self._rate and started + rows / self._rate - time.monotonic())
                ratio = unread.start / max(unread.start, unread.stop, 1)
                self._progress("reading the table", (number + ratio) / len(leaves))

    def _await_writers(self, seconds: float | None) -> None:
        sql, table = self._connection, self._plan.table
        leaves = [leaf.oid for leaf in self._source.published.leaves]
        writers = open_writers(sql, {table.oid: leaves})[table.oid]
        started = time.monotonic()
        while running := current_snapshot(sql).unseen(writers):
            waited = time.monotonic() - started
            transactions = tuple(writers[xid] for xid in sorted(running))
            wait = Wait("comparing", table=str(table), transactions=transactions)
            self._watchdog.waits.note(wait)
            self._progress(f"waiting for {', '.join(map(str, transactions))}", 0)
            if seconds is not None and waited > seconds:
                self.has_outwaited_writers = False
                return
            self._watchdog.sleep(0.02)
