"""The frames that begin and end a transaction, for the daemon. Not part of the public library.

Begin and Commit are parsed into plain numbers. When each transaction has only one row, building `Decoder`'s
objects for these two messages would take most of the time.
"""

import struct

from walferry.protocol.reader import Buffer, ProtocolError

PAYLOAD = 25
"""Where the message starts in an XLogData frame."""

_BEGIN = struct.Struct("!26xQqI")
_COMMIT = struct.Struct("!17xq10xQq")
_STREAM_COMMIT = struct.Struct(f"!{PAYLOAD}sxIxQQq")
_MICROS_BEFORE_2000 = 946_684_800 * 10**6


def lsn_of(frame: Buffer) -> int:
    """The position of an XLogData frame. A StreamStart has that of its block's first change."""
    return int.from_bytes(frame[1:9])


def parse_begin(frame: Buffer) -> tuple[int, int, int]:
    """The commit's LSN, its time in microseconds since 1970, and the transaction's id."""
    if len(frame) != _BEGIN.size:
        raise ProtocolError(f"a Begin frame has {len(frame)} bytes")
    commit_lsn, micros, xid = _BEGIN.unpack(frame)
    return commit_lsn, micros + _MICROS_BEFORE_2000, xid


def parse_commit(frame: Buffer) -> tuple[int, float]:
    """The transaction's end LSN, and how many seconds after its commit the server sent this."""
    if len(frame) != _COMMIT.size:
        raise ProtocolError(f"a Commit frame has {len(frame)} bytes")
    sent, end_lsn, committed = _COMMIT.unpack(frame)
    return end_lsn, (sent - committed) / 1e6


def begin_and_commit(stream_commit: Buffer) -> tuple[memoryview, memoryview]:
    """The frames that protocol 1 puts around the transaction which this StreamCommit frame ends."""
    if len(stream_commit) != _STREAM_COMMIT.size:
        raise ProtocolError(f"a StreamCommit frame has {len(stream_commit)} bytes")
    header, xid, commit_lsn, end_lsn, micros = _STREAM_COMMIT.unpack(stream_commit)
    begin = header + struct.pack("!cQqI", b"B", commit_lsn, micros, xid)
    commit = header + struct.pack("!cxQQq", b"C", commit_lsn, end_lsn, micros)
    return memoryview(begin), memoryview(commit)
