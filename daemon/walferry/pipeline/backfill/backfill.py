"""One table's copy beside the stream: which chunk to ask for, and which of its rows may land. No I/O.

A copied row must be that row's state at the place in the stream where it lands, so that no key steps back.

1. A chunk's snapshot sees everything that was published before the chunk was requested.
2. From that request on, each key that the stream publishes for the table is collected.
3. The chunk waits until the stream has passed its snapshot, and so has carried all that it shows.
4. Its rows then land, except those of the collected keys, whose whole rows the stream has carried.

A row that lands has therefore not changed between the request and the landing. A row that an update moves
into a range that has landed already is not lost, because that update carries it.
"""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from walferry.pipeline.backfill.chunks import ChunkRequest, ChunkResult, HeldSnapshot, LineFilter, ReadMoment
from walferry.pipeline.core.batch import Keys
from walferry.pipeline.core.table_store import CarriedTable
from walferry.postgres.scanning import LINE_OVERHEAD, UNKNOWN_END, Chunk, ChunkSizer, first_gap, merged
from walferry.records import PlanKind, Record
from walferry.state.table_state import Copy, LeafCopy, Overlap


@dataclass(frozen=True)
class Job:
    """A chunk that has been requested, and has not landed yet."""

    request: ChunkRequest
    future: Future[ChunkResult]
    keys: Keys
    """Those that the stream has published since the request."""


def is_keyless(table: CarriedTable) -> bool:
    return table.plan.kind is PlanKind.TABLE and not table.plan.key


def may_land(moment: ReadMoment, has_reached: Callable[[int], bool]) -> bool:
    return has_reached(moment.lsn)


def surviving(records: list[Record], collected: Keys) -> list[Record]:
    return [record for record in records if record[1] not in collected] if collected else records


def was_rewritten(progress: Copy, chunk: Chunk) -> bool:
    """A rewrite moves every row, so what has landed of that leaf says nothing about its new file."""
    return progress.leaves[chunk.leaf].filenode not in (None, chunk.filenode)


def restarted(progress: Copy, leaves: list[int]) -> Copy:
    return progress.model_copy(update={"leaves": progress.leaves | dict.fromkeys(leaves, LeafCopy())})


def with_chunk(progress: Copy, chunk: Chunk, rows: int) -> Copy:
    """A leaf ends at the size that its first chunk found. Rows reach later pages only through changes."""
    leaves, before = dict(progress.leaves), progress.leaves[chunk.leaf]
    leaf = LeafCopy(
        filenode=chunk.filenode,
        pages=chunk.pages if before.filenode is None else before.pages,
        landed=merged([*before.landed, (chunk.tids.start, chunk.tids.stop)]),
    )
    if first_gap(leaf.landed, leaf.end):
        leaves[chunk.leaf] = leaf
    else:
        del leaves[chunk.leaf]
    return progress.model_copy(update={"leaves": leaves, "rows": progress.rows + rows})


class Backfill:
    """How far one table's copy has come, and the chunks that it has in hand.

    With `one_snapshot`, all chunks are read one after another under a snapshot that is held.
    That is for a table whose moved rows the stream would not carry, or whose server cannot scan a range.
    """

    def __init__(
        self,
        table: CarriedTable,
        generation: int,
        progress: Copy,
        sizer: ChunkSizer,
        *,
        one_snapshot: bool,
        exported: str | None = None,
        wanted: LineFilter | None = None,
    ) -> None:
        self.table, self.generation, self.exported, self.wanted = table, generation, exported, wanted
        self.jobs: list[Job] = []
        self.moment: ReadMoment | None = None
        """That of the last chunk that landed."""
        self._sizer = sizer
        self._leaves = {leaf.oid: leaf for leaf in table.source.published.leaves}
        # A keyless table is copied whole or not at all. So new partitions are only looked at, to see which.
        is_partial = progress.leaf_count == len(progress.leaves) < len(self._leaves)
        self.only_looks = is_keyless(table) and is_partial
        self.held = HeldSnapshot() if one_snapshot and not self.only_looks else None
        self.held_keys: Keys | None = None
        if self.held:  # what another snapshot has read counts for nothing
            leaves = self._leaves if is_keyless(table) else progress.leaves
            progress = Copy(
                leaves=dict.fromkeys(leaves, LeafCopy()), leaf_count=len(leaves), where=progress.where
            )
        self.progress = progress

    @property
    def replaces_rows(self) -> bool:
        """With no key to fold a repeat, consumers must forget what they have, and then get each row once."""
        return is_keyless(self.table) and not self.only_looks

    @property
    def overlap(self) -> Overlap | None:
        """The changes that the stream must drop, since a keyless table's copy has shown them."""
        if not (self.replaces_rows and self.moment and self.moment.lsn):
            return None
        seen = self.moment.snapshot
        return Overlap(
            until=self.moment.lsn, muted=True, snapshot=(seen.xmax, seen.running) if seen else None
        )

    def next_request(self, xids: Callable[[], frozenset[int]]) -> ChunkRequest | None:
        if self.jobs and (self.held or self.table.plan.outbox):  # an outbox's events keep their order
            return None
        for oid, leaf in self.progress.leaves.items():
            requested = [job.request.limits.tids for job in self.jobs if job.request.leaf.oid == oid]
            if leaf.filenode is None and requested:  # its first chunk says how large it is
                continue
            taken = [*leaf.landed, *((tids.start, tids.stop) for tids in requested)]
            if gap := first_gap(taken, UNKNOWN_END if leaf.filenode is None else leaf.end):
                limits, where = self._sizer.limits(gap), self.progress.where
                return ChunkRequest(
                    self.table,
                    self._leaves[oid],
                    limits,
                    xids(),
                    where,
                    self.exported,
                    self.wanted,
                    self.replaces_rows,
                )
        return None

    def records(self, job: Job, lsn: int) -> list[Record]:
        """The records of this job's chunk, which lands at `lsn`. It changes nothing, so it may fail."""
        result, plan = job.future.result(), self.table.plan
        records = result.rows.records(lsn)
        if self.replaces_rows and self.moment is None and result.moment.topic_has_records:
            return plan.truncated(lsn) + records
        # An outbox's key names an aggregate, and a new event of it does not replace the older ones.
        return surviving(records, job.keys) if plan.key else records

    def land(self, records: list[Record], chunk_bytes: int) -> int:
        """The first job's records have been published. Gives how many of them are rows.

        `chunk_bytes` is the size for the chunks that are requested from now on.
        """
        result = self.jobs.pop(0).future.result()
        chunk, sample = result.chunk, records[::16]
        rows = min(len(records), len(result.rows))
        record_size = sum(len(record[2] or b"") + LINE_OVERHEAD for record in sample) // max(len(sample), 1)
        self._sizer.size = chunk_bytes
        self._sizer.learn(chunk.tids, result.rows_read, max(chunk.size, record_size * rows), chunk.seconds)
        self.progress, self.moment = with_chunk(self.progress, chunk, rows), result.moment
        return rows

    def shrink_chunks(self) -> None:
        self._sizer.shrink()
