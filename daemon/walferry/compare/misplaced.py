"""The keys that have records outside their own partition, as another producer's partitioner leaves them.

Kafka gives such a record no order against those in the key's own partition, so a consumer may take it for the
key's last. It misleads nobody only if it is a delete, and the table lacks that key too.

No record can take it back. A repair therefore puts a delete behind it, which hides its value, and lets
compaction remove both in time. If the table has the key, the repair then publishes that row in its own
partition, for every consumer that has read the delete. A consumer that starts later may read them the other
way round, so each regular check has the row published again for as long as the delete is there, and once
more after it has gone.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable
from zlib import crc32

_MOST_CHECKSUMS = 1000  # they become part of the checkpoint


def checksum(key: bytes | None) -> int:
    """Stands for a key from one check to the next. Two keys that share one cost only a needless record."""
    return crc32(key or b"")


class MisplacedKeys:
    """What each such key's last record in each wrong partition is, in a comparison's scratch database."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.is_empty = True
        self._db = db
        db.execute("""CREATE TABLE misplaced (
            key BLOB, partition INT, has_row INT, in_table INT, PRIMARY KEY (key, partition)
        ) WITHOUT ROWID""")
        db.execute("CREATE INDEX misplaced_rows ON misplaced (key) WHERE has_row")

    def add_record(self, key: bytes, partition: int, *, has_row: bool) -> None:
        self.is_empty = False
        upsert = """INSERT INTO misplaced VALUES (?1, ?2, ?3, 0)
                    ON CONFLICT (key, partition) DO UPDATE SET has_row = ?3"""
        self._db.execute(upsert, (key, partition, has_row))

    def add_rows(self, keys: Iterable[bytes]) -> None:
        """Takes the table's keys, after the topic's records."""
        if not self.is_empty:
            self._db.executemany("UPDATE misplaced SET in_table = 1 WHERE key = ?", zip(keys))

    def count(self) -> int:
        """Of the records that can mislead a consumer."""
        [(count,)] = self._db.execute("SELECT count(*) FROM misplaced WHERE has_row OR in_table")
        return int(count)

    def checksums(self) -> frozenset[int] | None:
        """Of those that the table has, or None if they are too many."""
        query = "SELECT key FROM misplaced WHERE in_table LIMIT ?"
        keys = self._db.execute(query, (_MOST_CHECKSUMS + 1,)).fetchall()
        return frozenset(checksum(key) for (key,) in keys) if len(keys) <= _MOST_CHECKSUMS else None

    def has(self, key: bytes | None) -> bool:
        query = "SELECT 1 FROM misplaced WHERE key = ?"
        return not self.is_empty and self._db.execute(query, (key,)).fetchone() is not None

    def extra_keys(self) -> Iterable[tuple[bytes]]:
        """Those that have a row in a wrong partition, and none in the table."""
        return self._db.execute("SELECT key FROM misplaced WHERE has_row AND NOT in_table")

    def take_rows(self, limit: int) -> dict[int, list[bytes]]:
        """Some keys that have a row in a wrong partition, by that partition. They then count as deleted."""
        found = self._db.execute("SELECT key, partition FROM misplaced WHERE has_row LIMIT ?", (limit,))
        keys = defaultdict(list)
        for key, partition in found.fetchall():
            self.add_record(key, partition, has_row=False)
            keys[partition].append(key)
        return keys
