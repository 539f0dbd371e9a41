"""A worker's side of a sweep: one table's comparison with its topic, and then its findings piece by piece.

It also has Kafka delete misplaced records, as after a topic has gained partitions. That takes along all
before them in their partitions, so only an operator asks for it. A repair goes by `compare/misplaced.py`.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import cached_property

from walferry.compare.comparison import Comparison, ComparisonOptions, Depth, Findings
from walferry.compare.misplaced import checksum
from walferry.compare.small_tables import Candidate, SmallTables
from walferry.errors import SetupError
from walferry.kafka.clients import Clients
from walferry.kafka.reading import TopicReader
from walferry.kafka.record_deletion import allow_deletion, delete_records, restore_compaction
from walferry.kafka.registry import Registry
from walferry.kafka.topics import Layout, Topics, partition_of
from walferry.pipeline.core.table_store import CarriedTable
from walferry.pipeline.servers.workers import Workers
from walferry.postgres.connections import Connection, Connections
from walferry.postgres.scanning import TableUnavailable, lock_wait, scans_ranges
from walferry.settings import Settings
from walferry.state.notes import Note
from walferry.watchdog import Stopping, Waits, Watchdog

_KEYS_AT_ONCE = 4000
_CHECKS_WAIT_SECONDS = 5  # for open writers, so that one idle transaction holds up no other check


class _StoppableRead:
    """Jobs with connections of their own, which can be stopped without ending the attempt."""

    def __init__(self, reads: "SweepReads", waits: Waits | None) -> None:
        self._reads = reads
        self._watchdog = Watchdog(reads.settings.stall_seconds, waits)
        self._resources = ExitStack()
        reads.attempt.on_abort(self._stop)

    def close(self) -> None:
        self._reads.attempt.forget(self._stop)
        self._stop()
        self._reads.worker.finally_run(self._resources.close)

    def _stop(self) -> None:
        self._watchdog.abort(Stopping())

    @cached_property
    def _clients(self) -> Clients:
        return self._resources.enter_context(closing(Clients(self._reads.settings, self._watchdog)))

    def _connect(self) -> Connection:
        connection = self._reads.connections.sql()
        self._resources.callback(self._reads.connections.close, connection)
        return connection


class SmallTablesRead(_StoppableRead):
    """The regular check of many small tables at once."""

    def __init__(self, reads: "SweepReads") -> None:
        super().__init__(reads, waits=None)
        self._small: SmallTables | None = None

    @property
    def bytes_read(self) -> int:
        return self._small.bytes_read if self._small else 0

    def equal(self, candidates: Sequence[Candidate], budget: int) -> Future[dict[int, int]]:
        """Gives the oid of each table that it found equal, with the bytes that this took."""
        settings, registry = self._reads.settings, self._reads.registry

        def compare() -> dict[int, int]:
            self._small = SmallTables(self._connect(), self._clients, registry, settings, budget)
            equal = self._small.equal(candidates, settings.snapshot_rows_per_second)
            return {plan.table.oid: comparison.bytes_read for plan, comparison in equal}

        return self._reads.worker.submit(None, compare)


class SweepRead(_StoppableRead):
    """One sweep's jobs, which run one after another."""

    def __init__(
        self,
        reads: "SweepReads",
        table: CarriedTable,
        *,
        depth: Depth,
        truncated_order: str,
        budget: int | None,
    ) -> None:
        """A regular check has a `budget` of bytes. Nobody waits for it, so it reports no waits of its own."""
        super().__init__(reads, reads.attempt.waits if budget is None else None)
        self._table, self._depth, self._budget = table, depth, budget
        self._truncated_order = truncated_order.encode()
        self._topic = table.plan.topic or ""
        self._last_key: bytes | None = None
        self.misplaced = 0
        """How many misplaced records can mislead a consumer, after `compare` or after `misplaced_rows`."""

    @property
    def bytes_read(self) -> int:
        is_open = "_comparison" in self.__dict__
        return self._comparison.bytes_read if is_open else 0

    def compare(self) -> Future[tuple[int, bool]]:
        """Gives the position that the stream must pass before its findings hold, and whether it has any."""

        def compare() -> tuple[int, bool]:
            self._comparison.compare(None if self._budget is None else _CHECKS_WAIT_SECONDS)
            self.misplaced = self._comparison.differences.misplaced.count()
            return self._comparison.scanned_lsn, self._comparison.differences.count() + self.misplaced > 0

        return self._reads.worker.submit(None, compare)

    def findings(self) -> Future[Findings]:
        """If the comparison found anything, the stream must have passed its position."""

        def read() -> Findings:
            comparison = self._comparison
            if comparison.differences.count():
                comparison.read_later_records()
            findings = comparison.findings()
            if findings.counts and not comparison.has_outwaited_writers:
                raise TableUnavailable("a transaction that writes to it stays open")
            return findings

        return self._reads.worker.submit(None, read)

    def extra_keys(self) -> Future[list[bytes]]:
        """The next keys that the table lacked, and of which the topic has had no record since."""

        def read() -> list[bytes]:
            self._comparison.read_later_records()
            keys = self._comparison.differences.keys("extra", _KEYS_AT_ONCE, self._last_key)
            self._last_key = keys[-1] if keys else self._last_key
            return keys

        return self._reads.worker.submit(None, read)

    def misplaced_rows(self) -> Future[dict[int, list[bytes]]]:
        """The next keys that need a delete in another partition than their own, by that partition."""

        def take() -> dict[int, list[bytes]]:
            misplaced = self._comparison.differences.misplaced
            if not (keys := misplaced.take_rows(_KEYS_AT_ONCE)):
                self.misplaced = misplaced.count()
            return keys

        return self._reads.worker.submit(None, take)

    def needs_rows(self) -> Future[bool]:
        """A misplaced key that the scan did not see may have been inserted before its delete went out."""

        def read() -> bool:
            differences = self._comparison.differences
            return differences.count("missing", "stale", "changing") > 0 or not differences.misplaced.is_empty

        return self._reads.worker.submit(None, read)

    def wanted(self, resent: frozenset[int], lines: list[memoryview]) -> list[memoryview]:
        """The lines of the rows to republish. Any worker may call it, once the comparison is over."""
        keys, differences = self._table.plan.keys(lines), self._comparison.differences
        return [
            line
            for line, key in zip(lines, keys, strict=True)
            if differences.needs_row(key) or checksum(key) in resent
        ]

    def misplaced_ends(self) -> Future[dict[int, int]]:
        """The offset after the last record that lies outside its key's partition, by partition."""
        return self._reads.worker.submit(
            None, lambda: misplaced_ends(self._clients, self._topic, self._layout())
        )

    def delete_records(self, ends: dict[int, int]) -> Future[None]:
        """It uses the attempt's watchdog, so that stopping this sweep cannot leave it half done."""

        def delete() -> None:
            with closing(Clients(self._reads.settings, self._reads.attempt)) as clients:
                delete_misplaced(clients, self._topic, ends)

        return self._reads.worker.submit(None, delete)

    def _layout(self) -> Layout:
        if (layout := Topics(self._clients).layouts([self._topic]).get(self._topic)) is None:
            raise TableUnavailable("its topic is missing")
        return layout

    def _give_way(self, scanning: Connection) -> None:
        """Ends a check whose lock lasts for a whole leaf, since the application queues behind a migration."""
        if self._budget is None or scans_ranges(scanning):
            return
        if lock_wait(self._second_connection, self._table.source):
            raise TableUnavailable("a migration needs its lock")

    @cached_property
    def _second_connection(self) -> Connection:
        return self._connect()

    @cached_property
    def _comparison(self) -> Comparison:
        reads, clients, layout = self._reads, self._clients, self._layout()
        connection = self._connect()
        rate = reads.settings.snapshot_rows_per_second
        comparison = Comparison(
            connection,
            clients,
            reads.registry,
            self._table.source,
            self._table.plan,
            layout,
            settings=reads.settings,
            options=ComparisonOptions(
                self._depth,
                rate,
                self._budget,
                self._truncated_order,
                progress=lambda _phase, _ratio: self._give_way(connection),
            ),
        )
        self._watchdog.on_abort(comparison.differences.interrupt)
        return self._resources.enter_context(comparison)


class SweepReads:
    """The sweep worker, and the connections that each sweep's jobs use."""

    def __init__(
        self,
        settings: Settings,
        worker: Workers,
        connections: Connections,
        registry: Registry | None,
        attempt: Watchdog,
    ) -> None:
        self.settings, self.worker, self.connections = settings, worker, connections
        self.registry, self.attempt = registry, attempt

    def open(
        self, table: CarriedTable, *, depth: Depth, truncated_order: str, budget: int | None = None
    ) -> SweepRead:
        return SweepRead(self, table, depth=depth, truncated_order=truncated_order, budget=budget)

    def open_small_tables(self) -> SmallTablesRead:
        return SmallTablesRead(self)


def misplaced_ends(clients: Clients, topic: str, layout: Layout) -> dict[int, int]:
    """The offset after the last misplaced record, for each partition that has one."""
    ends = {}
    with TopicReader(clients, topic, layout) as reader:
        for messages in reader.to_end():
            for message in messages:
                key, partition = message.key(), message.partition() or 0
                if key is not None and partition_of(key, layout.partitions) != partition:
                    ends[partition] = (message.offset() or 0) + 1
    return ends


def delete_misplaced(clients: Clients, topic: str, ends: Mapping[int, int]) -> None:
    try:
        described = Topics(clients).describe([topic]).get(topic)
        if described and not described.expires:
            _delete_from_compacted(clients, topic, ends)
        else:
            delete_records(clients, topic, ends)
    except SetupError as refusal:
        if refusal.reason == "sign_in":
            raise
        raise SetupError(
            refusal.what,
            why="The topic has records in other partitions than their keys', which mislead a new consumer.",
            fix=f"grant Delete and AlterConfigs on topic {topic}. Or run `walferry pause --discard` (lossy)"
            " for its tables, delete the topic, create it as you want it, and run `walferry resume`",
            reason="topic",
        ) from refusal


def _delete_from_compacted(clients: Clients, topic: str, ends: Mapping[int, int]) -> None:
    """The note has the next attempt restore the policy after a crash, or the topic's rows would expire."""
    Note.POLICY.write(clients, [topic])
    try:
        allow_deletion(clients, topic)
    except SetupError:
        Note.POLICY.remove(clients, [topic])
        raise
    try:
        delete_records(clients, topic, ends)
    finally:
        restore_compaction(clients, topic)
        Note.POLICY.remove(clients, [topic])
