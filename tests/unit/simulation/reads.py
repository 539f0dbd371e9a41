"""Models of the workers that read tables and topics. Each takes the steps that its real one takes in SQL."""

import re
from contextlib import suppress
from dataclasses import replace

from tests.unit.simulation.catalog import denied
from tests.unit.simulation.kafka import partition_of
from walferry.compare.comparison import Findings
from walferry.compare.differences import Differences
from walferry.pipeline.backfill.chunks import HeldSnapshot, ReadMoment, converted
from walferry.pipeline.backfill.scheduler import Activity
from walferry.pipeline.stream.deferred import LookupResult
from walferry.pipeline.stream.pause_limits import SlotRoom
from walferry.postgres.scanning import Chunk, TableUnavailable
from walferry.records import PRESENT
from walferry.replication.copying import TIDS_IN_A_PAGE


def _lines(versions):
    return [memoryview("\t".join(map(str, each.row)).encode() + b"\n") for each in versions]


def _await_visible(postgres, xids):
    while postgres.snapshot().unseen(xids):
        yield


def _locked_file(postgres, heap, snapshot):
    if postgres.is_locked(heap):
        raise TableUnavailable("it is locked")
    if not heap.is_readable:
        raise denied(heap)
    if heap.file(snapshot.sees) is not heap.file(postgres.snapshot().sees):
        raise TableUnavailable("it was rewritten")
    return heap.file(snapshot.sees)


class Reads:
    def __init__(self, world, lanes):
        self._world, self._postgres, self._lanes = world, world.postgres, lanes


class Lookups(Reads):
    def read(self, changes, sources):
        return self._lanes.start("lookups", self._read(changes, sources))

    def is_locked(self, source):
        def ask():
            is_locked = self._postgres.is_locked(self._postgres.heaps[source.table.oid])
            yield
            return is_locked

        return self._lanes.start("lookups", ask())

    def _read(self, changes, sources):
        postgres, found = self._postgres, []
        yield from _await_visible(postgres, {change.xid for change in changes})
        for change in changes:
            heap = postgres.heaps[change.plan.table.oid]
            if heap.oid in sources and (postgres.is_locked(heap) or not heap.is_readable):
                return LookupResult(failed_oid=heap.oid, error=None if heap.is_readable else denied(heap))
            rows = heap.rows(postgres.snapshot().sees) if heap.oid in sources else []
            row = next((row for row in rows if row[0] == int(change.identity[0])), None)
            found.append({"big": row[2].encode()} if row else {})
        postgres.flush()
        result = LookupResult(found, self._world.random.choice([1, 4 << 20]), postgres.lsn)
        yield
        return result


class Activities(Reads):
    def read(self, leaves):
        return self._lanes.start("lookups", self._read(leaves))

    def _read(self, leaves):
        postgres = self._postgres
        writers = {oid: postgres.writers(postgres.heaps[oid]) for oid in leaves}
        postgres.flush()
        oldest = min((each.xid for each in postgres.running), default=postgres.next_xid)
        xids = (postgres.next_xid, oldest) if postgres.is_standby else ()
        activity = Activity(writers, postgres.lsn, postgres.snapshot(), *xids)
        yield
        return activity


class Rooms(Reads):
    def read(self):
        return self._lanes.start("lookups", self._read())

    def _read(self):
        postgres = self._postgres
        next_xid = postgres.next_xid
        yield
        postgres.flush()
        room = SlotRoom(postgres.lsn, postgres.lsn - postgres.slot_lsn, None, next_xid)
        yield
        return room


class Chunks(Reads):
    def read(self, request, held):
        return self._lanes.start("copy", self._read(request, held or HeldSnapshot()))

    def release(self, held):
        held.session = None

    def release_exported(self):
        """Each of its chunks has a session of its own."""

    def _read(self, request, held):
        postgres, random = self._postgres, self._world.random
        if held.session is None:
            yield from self._begin(request, held)
        (snapshot, moment, start), tids = held.session, request.limits.tids
        heap = postgres.heaps[request.table.source.table.oid]
        file = _locked_file(postgres, heap, snapshot)
        if not self._world.scenario.has_ranges:
            tids = range(start, file.pages * TIDS_IN_A_PAGE)
        versions = [
            each
            for each in file.seen_by(snapshot.sees)
            if each.tid in tids and heap.leaf_of(each.row) == request.leaf.oid
        ]
        if request.where:  # the only condition here is that of an outbox's first copy
            is_rewritten = str(file.node) not in re.findall(r"\d+", request.where.partition("filenode")[2])
            versions = [each for each in versions if is_rewritten or self._world.exported.sees(each.xmin)]
        fitting = min(request.limits.rows, random.choice([1, 2, 4, 8]))  # as the budget of bytes cuts a page
        if rest := versions[fitting:]:
            tids = range(tids.start, rest[0].tid)
        if not self._world.scenario.has_ranges:
            held.session, tids = (snapshot, moment, tids.stop if rest else 0), range(0 if rest else tids.stop)
        lines = _lines(versions[:fitting])
        chunk = Chunk(request.leaf.oid, file.node, file.pages, tids, lines, 100, random.choice([0.01, 0.3]))
        yield
        return converted(request, chunk, moment)

    def _begin(self, request, held):
        postgres = self._postgres
        snapshot, moment = self._world.exported, ReadMoment(0, None)
        if not request.exported:
            yield from _await_visible(postgres, request.xids)
            snapshot = postgres.snapshot()
            if not postgres.is_standby:
                yield
            moment = ReadMoment(postgres.lsn, None if postgres.is_standby else snapshot)
            postgres.flush()
        if request.needs_exact_cut:
            records = self._world.kafka.topics[request.table.plan.topic].records
            moment = replace(moment, topic_has_records=bool(records))
        held.session = snapshot, moment, 0


class Comparisons(Reads):
    def open(self, table, *, depth, truncated_order, budget=None):
        return Comparison(self._world, self._lanes, table, depth)

    def open_small_tables(self):
        return SmallTables(self._world, self._lanes)


class SmallTables(Reads):
    """Stands in for `SmallTablesRead`. Any table may turn out too large for it."""

    bytes_read = 0

    def equal(self, candidates, budget):
        return self._lanes.start("sweep", self._equal(candidates))

    def close(self):
        """Its job runs on."""

    def _equal(self, candidates):
        small = [each for each in candidates if self._world.random.random() < 0.5]
        comparisons = {
            each.plan.table.oid: Comparison(self._world, self._lanes, each, "values") for each in small
        }
        for comparison in comparisons.values():
            comparison.fold_topic()
        yield
        snapshot, equal = self._postgres.snapshot(), {}
        for oid, comparison in comparisons.items():
            yield
            with suppress(TableUnavailable):
                if not comparison.differs_under(snapshot):
                    equal[oid] = 0
        return equal


class Comparison(Reads):
    """Stands in for `SweepRead`, around the real `Differences`."""

    bytes_read = misplaced = 0

    def __init__(self, world, lanes, table, depth):
        super().__init__(world, lanes)
        self._plan, self._depth, self._topic = table.plan, depth, world.kafka.topics[table.plan.topic]
        self._differences, self._offset, self._last_key = Differences(), 0, None
        world.cleanup.callback(self._differences.close)

    def compare(self):
        return self._lanes.start("sweep", self._compare())

    def extra_keys(self):
        def read():
            self._differences.add_later_records(*self._read_topic())
            keys = self._differences.keys("extra", 3, self._last_key)
            self._last_key = keys[-1] if keys else self._last_key
            yield
            return keys

        return self._lanes.start("sweep", read())

    def findings(self):
        def read():
            self._differences.add_later_records(*self._read_topic())
            counts = {
                kind: n for kind in ("missing", "stale", "extra") if (n := self._differences.count(kind))
            }
            yield
            return Findings(counts, {}, {}, 0, frozenset())

        return self._lanes.start("sweep", read())

    def needs_rows(self):
        def read():
            yield
            return self._differences.count("missing", "stale", "changing") > 0

        return self._lanes.start("sweep", read())

    def wanted(self, resent, lines):
        records = self._plan.copied(lines, 0, limited=False)
        return [
            line for line, each in zip(lines, records, strict=True) if self._differences.needs_row(each[1])
        ]

    def misplaced_ends(self):
        def read():
            ends = {
                partition: offset + 1
                for offset, partition, key, _ in self._topic.kept()
                if key and partition != partition_of(key, self._topic.partitions)
            }
            yield
            return ends

        return self._lanes.start("sweep", read())

    def delete_records(self, ends):
        def delete():
            yield
            self._topic.firsts |= ends

        return self._lanes.start("sweep", delete())

    def close(self):
        """Its jobs run on, and the end of the run closes its scratch space."""

    def fold_topic(self):
        self._differences.add_records(*self._read_topic())

    def differs_under(self, snapshot):
        postgres, differences = self._postgres, self._differences
        file = _locked_file(postgres, postgres.heaps[self._plan.table.oid], snapshot)
        records = self._plan.copied(_lines(file.seen_by(snapshot.sees)), 0, limited=False)
        differences.add_rows([each[1] for each in records], [self._digest(each[2]) for each in records])
        differences.compare()
        return differences.count() > 0

    def _compare(self):
        postgres = self._postgres
        self.fold_topic()
        yield from _await_visible(postgres, postgres.writers(postgres.heaps[self._plan.table.oid]))
        snapshot, lsn = postgres.snapshot(), postgres.lsn
        yield
        differs = self.differs_under(snapshot)
        postgres.flush()
        return lsn, differs

    def _read_topic(self):
        records, self._offset, entries = self._topic.kept(self._offset), len(self._topic.records), []
        for _, partition, key, value in records:
            if not (key and self._plan.owns(key)):
                continue
            if self._depth == "every key":
                entries.append((key, PRESENT))
            elif partition == partition_of(key, self._topic.partitions):
                entries.append((key, self._digest(value)))
        return [key for key, _ in entries], [digest for _, digest in entries]

    def _digest(self, value):
        [digest] = self._plan.digests([value])
        return digest if self._depth == "values" or digest is None else PRESENT
