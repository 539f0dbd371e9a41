"""All the work that brings topics into line with their tables, as the loop sees it."""

from walferry.pipeline.backfill.barriers import Barriers
from walferry.pipeline.backfill.copies import Copies
from walferry.pipeline.backfill.sweeps import Sweeps
from walferry.pipeline.stream.position import StreamPosition
from walferry.pipeline.table_store import TableStore


class TopicWork:
    def __init__(
        self, store: TableStore, cursor: StreamPosition, barriers: Barriers, copies: Copies, sweeps: Sweeps
    ) -> None:
        self._store, self._cursor, self._barriers = store, cursor, barriers
        self._copies, self._sweeps = copies, sweeps

    @property
    def is_pending(self) -> bool:
        return bool(self._store.copying or self._store.sweeping)

    @property
    def is_reading(self) -> bool:
        """Whether more rows are about to land."""
        return self._copies.is_reading

    @property
    def holds_stream(self) -> bool:
        return self._copies.holds_stream

    def close(self) -> None:
        self._sweeps.close()

    def land(self) -> bool:
        """Only between two transactions of the main stream."""
        return self._copies.land_chunks()

    def order(self) -> bool:
        """Gives the workers what may now be read, and says whether a sweep got anywhere."""
        for oid in () if self.holds_stream else self._barriers.step(self._cursor.has_reached):
            self._copies.begin(oid)
            self._sweeps.begin(oid)
        self._copies.order_chunks()
        return self._sweeps.step()
