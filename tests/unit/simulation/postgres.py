"""A model of PostgreSQL: row versions in pages, transactions, snapshots, the WAL and one slot.

Every row is (id, n, big). No two versions share an `n`, and `big` is the value that is stored out of line.
"""

import itertools
from dataclasses import dataclass, field

from walferry.health.facts import OpenTransaction
from walferry.postgres.visibility import XidSnapshot
from walferry.replication.copying import TIDS_IN_A_PAGE

KEYS = range(12)
PAGES = 14
HUGE = 3000


@dataclass
class Version:
    tid: int
    row: tuple
    xmin: int
    xmax: int | None = None


@dataclass
class File:
    node: int
    xmin: int
    versions: list[Version] = field(default_factory=list)

    @property
    def pages(self):
        return max((each.tid // TIDS_IN_A_PAGE + 1 for each in self.versions), default=0)

    def seen_by(self, sees):
        found = [each for each in self.versions if sees(each.xmin) and not (each.xmax and sees(each.xmax))]
        return sorted(found, key=lambda each: each.tid)


@dataclass(eq=False)
class Heap:
    oid: int
    name: str
    has_key: bool
    files: list[File]
    leaves: tuple[int, ...]
    """A row's key chooses its partition. All of them get new files together."""
    is_readable: bool = True
    is_published: bool = True

    @property
    def is_outbox(self):
        """Its rows are inserted and deleted, and never updated."""
        return self.name.startswith("outbox")

    def leaf_of(self, row):
        return self.leaves[row[0] % len(self.leaves)]

    def file(self, sees):
        return next(each for each in reversed(self.files) if sees(each.xmin))

    def rows(self, sees):
        return [each.row for each in self.file(sees).seen_by(sees)]


@dataclass(frozen=True)
class Change:
    kind: str
    """pgoutput's letter."""
    lsn: int
    heaps: tuple[Heap, ...]
    old: tuple | None = None
    new: tuple | None = None
    is_sent: bool = True
    """False if it was made before its table was published."""


@dataclass(eq=False)
class Transaction:
    xid: int
    changes: list[Change] = field(default_factory=list)
    row_locks: set[tuple[Heap, int]] = field(default_factory=set)
    writes: set[Heap] = field(default_factory=set)
    excludes: set[Heap] = field(default_factory=set)
    invalidates: set[Heap] = field(default_factory=set)
    """The tables that the stream describes again after it."""
    logged_to: int = 0
    commit_lsn: int = 0
    end_lsn: int = 0
    commit_time: float = 0


class Postgres:
    """A transaction is open, then in the WAL, and only then visible. It keeps its locks until then."""

    def __init__(self, random, clock, *, is_standby):
        self.heaps = {}
        self.running = []
        self.commits = []
        self.lsn = self.flushed = self.slot_lsn = 1000
        self.next_xid = 100
        self.is_standby = is_standby
        self._random, self._clock, self._numbers = random, clock, itertools.count(1)

    def create(self, oid, name, *, has_key, is_partitioned):
        leaves = (oid + 100, oid + 200) if is_partitioned else (oid,)
        heap = self.heaps[oid] = Heap(oid, name, has_key, [File(oid, 1)], leaves)
        for key in self._random.sample(KEYS, self._random.choice([0, 6, 9, 12])):
            self._store(heap.files[0], self._row(key), 1)

    def snapshot(self):
        return XidSnapshot(self.next_xid, frozenset(each.xid for each in self.running))

    def flush(self):
        self.flushed = self.lsn

    def is_locked(self, heap):
        return any(heap in each.excludes for each in self.running)

    def writers(self, heap):
        return {
            each.xid: OpenTransaction()
            for each in self.running
            if heap in each.writes and not self.is_standby
        }

    def begin(self):
        self.running.append(Transaction(self.next_xid))
        self.next_xid += 1
        return self.running[-1]

    def write(self, transaction, heap, *, is_huge, keeps_big, moves_big_values):
        """Changes a random row, unless a lock is in the way."""
        random, others = self._random, [each for each in self.running if each is not transaction]
        key, other_key = random.sample(KEYS, 2)
        locks = {(heap, key), (heap, other_key)}
        if any(heap in each.excludes or locks & each.row_locks for each in others):
            return
        sees = self._own_view(transaction)
        file = heap.file(sees)
        live = {each.row[0]: each for each in file.seen_by(sees)}
        old, new, dice = live.get(key), self._row(key, is_huge), random.random()
        if old and (dice < 0.2 or heap.is_outbox):
            new = None
        elif old:
            new_key = other_key if dice < 0.4 and other_key not in live else key
            keeps_big &= not is_huge and (new_key == key or moves_big_values)
            new = (new_key, new[1], (old.row if keeps_big else new)[2])
        if old:
            old.xmax = transaction.xid
        if new:
            self._store(file, new, transaction.xid)
        transaction.row_locks |= {(heap, row[0]) for row in (old and old.row, new) if row}
        transaction.writes.add(heap)
        self._log(transaction, "U" if old and new else "D" if old else "I", (heap,), old and old.row, new)

    def lock(self, transaction, heaps):
        """Whether it got them all for itself."""
        if any(heap in each.writes for each in self.running if each is not transaction for heap in heaps):
            return False
        transaction.excludes.update(heaps)
        transaction.writes.update(heaps)
        return True

    def truncate(self, transaction, heaps):
        if self.lock(transaction, heaps):
            for heap in heaps:
                heap.files.append(File(next(self._numbers), transaction.xid))
            self._log(transaction, "T", tuple(heaps))

    def rewrite(self, transaction, heap):
        """Every row moves, and the stream says nothing."""
        if self.lock(transaction, [heap]):
            rows = heap.rows(self._own_view(transaction))
            heap.files.append(File(next(self._numbers), transaction.xid))
            for row in rows:
                self._store(heap.files[-1], row, transaction.xid)
            self.lsn += 8

    def commit(self, transaction):
        transaction.commit_lsn, transaction.commit_time = self.lsn, self._clock.now
        transaction.end_lsn = self.lsn = self.flushed = self.lsn + 8
        self.commits.append(transaction)
        if self.is_standby:
            self.reveal(transaction)

    def reveal(self, transaction):
        self.running.remove(transaction)

    def roll_back(self, transaction):
        self.running.remove(transaction)
        for heap in transaction.writes:
            heap.files = [each for each in heap.files if each.xmin != transaction.xid]
            for file in heap.files:
                for version in file.versions:
                    version.xmin = 1 << 30 if version.xmin == transaction.xid else version.xmin
                    version.xmax = None if version.xmax == transaction.xid else version.xmax

    def _own_view(self, transaction):
        snapshot = self.snapshot()
        return lambda xid: xid == transaction.xid or snapshot.sees(xid)

    def _row(self, key, is_huge=False):
        number = next(self._numbers)
        return key, number, f"big {number}".ljust(HUGE * is_huge, ".")

    def _store(self, file, row, xid):
        page = self._random.randrange(min(file.pages + 4, PAGES))
        file.versions.append(Version(page * TIDS_IN_A_PAGE + len(file.versions) + 1, row, xid))

    def _log(self, transaction, kind, heaps, old=None, new=None):
        last = transaction.changes[-1] if transaction.changes else None
        # The rows of one COPY share a record in the WAL.
        is_shared = last and (last.kind, last.heaps, transaction.logged_to) == (kind, heaps, self.lsn)
        is_shared = is_shared and kind == "I"
        # A new row may have been logged just after its table's last change, and then have waited for its key.
        has_waited = last and new and last.heaps == heaps and last.lsn % 8 == 0
        lsn = last.lsn if is_shared else last.lsn + 4 if has_waited else self.lsn
        transaction.changes.append(Change(kind, lsn, heaps, old, new, heaps[0].is_published))
        self.lsn = transaction.logged_to = self.lsn + (0 if is_shared else 8)
