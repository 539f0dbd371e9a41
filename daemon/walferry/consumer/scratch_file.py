"""Where a topic's records wait while they are compared, so that memory stays flat.

A statement for each record would cost more than decoding it. So records are stored many to a row, in groups
that the caller chooses, and an index finds those rows.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, groupby
from operator import itemgetter
from typing import Self

import msgspec

from walferry.scratch_database import open_scratch_database

StoredRecord = tuple[bytes, bytes | None, bytes, bytes | None, bytes | None, bool]
"""Its key, its value, its header, its headers for values that were read again and for arrays' bounds, and
whether it is late, which means that it follows the place.
"""

_TABLES = """
    PRAGMA page_size = 16384; PRAGMA cache_size = -2000;
    CREATE TABLE chunks (grouping INTEGER, records BLOB);
    CREATE INDEX by_grouping ON chunks (grouping DESC);
    CREATE TABLE aside (grouping INTEGER, key BLOB, record BLOB)"""
_decode_chunk = msgspec.msgpack.Decoder(list[StoredRecord]).decode
_decode_record = msgspec.msgpack.Decoder(StoredRecord).decode


class ScratchFile:
    """An unlinked SQLite file. Its methods raise sqlite3.OperationalError if the disk is full."""

    def __init__(self, file: sqlite3.Connection, check: Callable[[], None]) -> None:
        """`check` is called often while records are read, and may raise to end that."""
        self.unwritten: defaultdict[int, list[StoredRecord]] = defaultdict(list)
        """The caller appends each record to its group here, and calls `write` when they are many."""
        self._file, self._check = file, check

    @classmethod
    def open(cls, check: Callable[[], None]) -> Self:
        return cls(open_scratch_database(_TABLES), check)

    def close(self) -> None:
        self._file.close()

    def write(self) -> None:
        chunks = ((group, msgspec.msgpack.encode(records)) for group, records in self.unwritten.items())
        self._file.executemany("INSERT INTO chunks VALUES (?, ?)", chunks)
        self.unwritten.clear()

    def oldest_first(self) -> Iterator[StoredRecord]:
        """The records of a file that has only one group."""
        chunks = self._file.execute("SELECT records FROM chunks ORDER BY rowid")
        return chain.from_iterable(self._records(chunk) for (chunk,) in chunks)

    def groups(self) -> Iterator[tuple[int, Iterator[StoredRecord]]]:
        """Each group, with its records from the newest to the oldest."""
        rows = self._file.execute("SELECT grouping, records FROM chunks ORDER BY grouping, rowid DESC")
        for group, chunks in groupby(rows, itemgetter(0)):
            yield group, chain.from_iterable(reversed(self._records(chunk)) for _, chunk in chunks)

    def set_aside(self, group: int, record: StoredRecord) -> None:
        row = (group, record[0], msgspec.msgpack.encode(record))
        self._file.execute("INSERT INTO aside VALUES (?, ?, ?)", row)

    def aside_by_key(self) -> Iterator[Iterator[StoredRecord]]:
        """The records that were set aside for each key of each group, in the order of those calls."""
        self._file.execute("CREATE INDEX by_key ON aside (grouping, key)")
        rows = self._file.execute("SELECT grouping, key, record FROM aside ORDER BY grouping, key, rowid")
        for _, same_key in groupby(rows, itemgetter(0, 1)):
            self._check()
            yield (_decode_record(record) for _, _, record in same_key)

    def _records(self, chunk: bytes) -> list[StoredRecord]:
        self._check()
        return _decode_chunk(chunk)
