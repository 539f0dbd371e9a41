"""The bounds of a frame, and of a large transaction, for the daemon. Not part of the public library."""

import struct

from walferry.protocol.reader import Buffer, ProtocolError

PAYLOAD = 25
"""Where the message starts in an XLogData frame."""

_STREAM_COMMIT = struct.Struct(f"!{PAYLOAD}sxIxQQq")


def lsn_of(frame: Buffer) -> int:
    """The position of an XLogData frame. A StreamStart has that of its block's first change."""
    return int.from_bytes(frame[1:9])


def begin_and_commit(stream_commit: Buffer) -> tuple[memoryview, memoryview]:
    """The frames that protocol 1 puts around the transaction which this StreamCommit frame ends."""
    if len(stream_commit) != _STREAM_COMMIT.size:
        raise ProtocolError(f"a StreamCommit frame has {len(stream_commit)} bytes")
    header, xid, commit_lsn, end_lsn, micros = _STREAM_COMMIT.unpack(stream_commit)
    begin = header + struct.pack("!cQqI", b"B", commit_lsn, micros, xid)
    commit = header + struct.pack("!cxQQq", b"C", commit_lsn, end_lsn, micros)
    return memoryview(begin), memoryview(commit)
