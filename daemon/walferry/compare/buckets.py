"""The last digest of each key, for a topic and for its table, in little memory however many keys there are.

A key's hash chooses its bucket, so both sides of a key meet in one bucket, and each bucket can be compared
by itself. The buckets are written to disk as they fill. One that is too large to compare is split again.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator

from walferry.records import BucketBuffers, unpack_bucket

Digests = dict[bytes, int | None]

TOPIC, TABLE = 0, 1

_BUCKET_BITS = 8
_DEEPEST = 64 // _BUCKET_BITS - 1
_MEMORY_BYTES = 3 << 20  # of packed keys, which take up to eight times as much in a dictionary


class Buckets:
    """Both sides' keys and digests, grouped by a hash of the key in a scratch database."""

    def __init__(self, db: sqlite3.Connection, memory_bytes: int = _MEMORY_BYTES, depth: int = 0) -> None:
        self._db, self._memory_bytes, self._depth = db, memory_bytes, depth
        self._filling = [BucketBuffers(_BUCKET_BITS, depth * _BUCKET_BITS) for _side in (TOPIC, TABLE)]
        self._stored_bytes: Counter[int] = Counter()
        db.execute("CREATE TABLE IF NOT EXISTS piece (depth INT, bucket INT, side INT, digests BLOB)")
        db.execute("CREATE INDEX IF NOT EXISTS piece_by_bucket ON piece (depth, bucket)")

    def add(self, side: int, keys: Iterable[bytes], digests: Iterable[int | None]) -> None:
        self._filling[side].add(keys, digests)
        if self._filling[side].size > self._memory_bytes:
            self._store()

    def take(self) -> Iterator[tuple[Digests, Digests]]:
        """Yields the topic's and the table's side of each bucket, and forgets them."""
        self._store()
        for bucket, size in self._stored_bytes.items():
            if size > self._memory_bytes and self._depth < _DEEPEST:
                finer = Buckets(self._db, self._memory_bytes, self._depth + 1)
                for side, digests in self._take_pieces(bucket):
                    finer.add(side, digests.keys(), digests.values())
                yield from finer.take()
            else:
                sides: tuple[Digests, Digests] = {}, {}
                for side, digests in self._take_pieces(bucket):
                    sides[side].update(digests)
                yield sides
        self._stored_bytes.clear()

    def _store(self) -> None:
        for side, buffers in enumerate(self._filling):
            for bucket, piece in buffers.take():
                self._db.execute("INSERT INTO piece VALUES (?, ?, ?, ?)", (self._depth, bucket, side, piece))
                self._stored_bytes[bucket] += len(piece)

    def _take_pieces(self, bucket: int) -> Iterator[tuple[int, Digests]]:
        """In the order in which they were stored, so that a key's later digest replaces its earlier one."""
        of_bucket, arguments = "FROM piece WHERE depth = ? AND bucket = ?", (self._depth, bucket)
        for side, piece in self._db.execute(f"SELECT side, digests {of_bucket} ORDER BY rowid", arguments):
            yield side, unpack_bucket(piece)
        self._db.execute(f"DELETE {of_bucket}", arguments)
