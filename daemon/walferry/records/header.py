"""The header that CONSUMER_METADATA gives each record. The kernel writes it, and this says how to read it.

It is text of a fixed width, with dots between hexadecimal numbers:

    epoch(8).lsn(16).ordinal(12).kind(1).version(16).microseconds(14)

The first three fields are the record's order, and comparing their bytes compares orders. A streamed record
has its transaction's commit LSN and an ordinal above zero. A record that was read from a table, and not from
the stream, has the position at which it landed and the ordinal zero, so it precedes a transaction that
commits there. A tombstone has the header of its delete. This is a stored format.

A record with values that were read again from the table has a second header after that one. It holds a
position from after the read, a dot, and the columns' names as a JSON array.

A record with an array that does not begin at index 1 has a header of JSON, whose `before` and `after` give
the bounds of each such column, as in `[0:1]`. If the elements are arrays too, it has the column's whole text.
"""

import json
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

NAME = "__walferry.order"
REREAD = "__walferry.reread"
BOUNDS = "__walferry.bounds"
TRIMMED = "__walferry.trimmed"
LENGTH = 72

ORDER = slice(0, 38)
KIND = 39
VERSION = slice(41, 57)
_MICROSECONDS = slice(58, 72)

# A kind is a capital letter if the record holds a placeholder.
READ, INSERT, UPDATE, DELETE, TRUNCATE = b"rcudt"
MOVED_FROM, MOVED_TO = b"mn"  # the delete and the insert of a change of key
SWEPT = ord("s")
SWEPT_OLD_KEY = ord("x")  # its key has a form that the table's keys no longer have
_SMALL_LETTER = 0x20
_1970 = datetime.fromtimestamp(0, UTC)

LANDED = b"0" * 12
"""What the order of a copied row or a swept key ends with."""


def plain(kind: int) -> int:
    return kind | _SMALL_LETTER


def with_placeholder(kind: int) -> int:
    return kind & ~_SMALL_LETTER


def order_at(epoch: int, lsn: int, ordinal: int = 0) -> bytes:
    return b"%08x.%016x.%012x" % (epoch, lsn, ordinal)


def written(order: bytes, kind: int, version: str, microseconds: int) -> bytes:
    """The whole header, for a record that the kernel does not write."""
    return b"%s.%c.%016x.%014x" % (order, kind, int(version or "0", 16), microseconds)


def reread(lsn: int, columns: Iterable[str]) -> tuple[str, bytes]:
    names = json.dumps(list(columns), ensure_ascii=False, separators=(",", ":"))
    return REREAD, f"{lsn:016x}.{names}".encode()


def parse_reread(content: bytes) -> tuple[int, tuple[str, ...]]:
    lsn, _, names = content.partition(b".")
    return int(lsn, 16), tuple(json.loads(names))


def parse_bounds(content: bytes) -> tuple[dict[str, str], dict[str, str]]:
    """Those of the old row and those of the new one, by each column's name."""
    rows = json.loads(content)
    return rows["before"], rows["after"]


def end_of_transaction(order: bytes) -> bytes:
    """An order after every record of that transaction, and before the next one."""
    return order[: -len(LANDED)] + b"f" * len(LANDED)


def in_epoch(header: bytes, epoch: int) -> bytes:
    """The same header or order, with another epoch."""
    return b"%08x" % epoch + header[8:]


def epoch_of(order: bytes) -> int:
    return int(order[:8], 16)


def lsn_of(order: bytes) -> int:
    return int(order[9:25], 16)


def ordinal_of(order: bytes) -> int:
    return int(order[26:38], 16)


def microseconds_of(header: bytes) -> int:
    """When the transaction committed, or the row was copied, counted from 1970."""
    return int(header[_MICROSECONDS], 16)


def commit_time_of(header: bytes) -> datetime | None:
    """None for a record without a header, and for one that belongs to no transaction."""
    if not header or header[ORDER].endswith(LANDED):
        return None
    return _1970 + timedelta(microseconds=microseconds_of(header))
