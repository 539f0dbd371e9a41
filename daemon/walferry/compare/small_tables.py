"""Finding small tables equal to their topics, with one consumer and one snapshot for many of them.

A full comparison spends dozens of round trips on a table, however small. This way spends one. It waits for
no writer and no stream, so it can show only that a topic equals its table, and never that it differs.
`verify` and the regular checks both try it first, and compare the remaining tables in full.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from walferry.compare.comparison import Comparison, ComparisonOptions, OverBudget
from walferry.kafka.clients import Clients
from walferry.kafka.reading import read_small_topics
from walferry.kafka.registry import Registry
from walferry.kafka.topics import Topics
from walferry.postgres.catalog import SourceTable
from walferry.postgres.connections import Connection
from walferry.postgres.scanning import Scanner, TableUnavailable
from walferry.records import Plan
from walferry.settings import Settings

TABLES_AT_ONCE = 200
SMALL_TABLE_BYTES = 2 << 20
"""The most that is read of one table and its topic together."""

_ALL_BYTES = 64 << 20


class Candidate(NamedTuple):
    """A table that can be compared with its topic, and that may be small."""

    source: SourceTable
    plan: Plan
    truncated_order: bytes = b""


class SmallTables:
    """One pass through at most `TABLES_AT_ONCE` tables, which reads no more than its budget of bytes."""

    def __init__(
        self,
        connection: Connection,
        clients: Clients,
        registry: Registry | None,
        settings: Settings,
        budget: int = _ALL_BYTES,
    ) -> None:
        self.bytes_read = 0
        self._connection, self._clients, self._registry = connection, clients, registry
        self._settings, self._budget = settings, min(budget, _ALL_BYTES)

    def equal(self, candidates: Sequence[Candidate], rate: int = 0) -> Iterator[tuple[Plan, Comparison]]:
        """Yields each that is small and equals its topic. Its comparison stays open until the next."""
        layouts = Topics(self._clients).layouts(each.plan.topic or "" for each in candidates)
        records = read_small_topics(self._clients, layouts, self._budget // 2)
        scanner = Scanner(self._connection, self._clients.watchdog)
        scanner.begin()
        try:
            for source, plan, truncated_order in candidates:
                if plan.topic not in records or self.bytes_read >= self._budget:
                    continue
                budget = min(SMALL_TABLE_BYTES, self._budget - self.bytes_read)
                with Comparison(
                    self._connection,
                    self._clients,
                    self._registry,
                    source,
                    plan,
                    layouts[plan.topic],
                    settings=self._settings,
                    options=ComparisonOptions(rate=rate, budget=budget, truncated_order=truncated_order),
                ) as comparison:
                    try:
                        if comparison.equals(records[plan.topic], scanner):
                            yield plan, comparison
                    except (TableUnavailable, OverBudget):
                        scanner.end()
                        scanner.begin()
                    self.bytes_read += comparison.bytes_read
        finally:
            scanner.end()
