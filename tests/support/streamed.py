"""Running frames of pgoutput's protocol 2 through the daemon's reassembly, and comparing what comes out."""

import struct
from contextlib import closing

from walferry.protocol.boundaries import PAYLOAD

LEAST_MEMORY = {"logical_decoding_work_mem": "64kB"}
"""A server with this setting streams every transaction of over about 500 rows."""


def xlog_data(payload, lsn=0):
    return memoryview(struct.pack("!cQQq", b"w", lsn, lsn, 0) + payload)


def reassembled(large, frames, step=1000):
    """Gives them to a `LargeTransactions` as a receiver does, `step` at a time."""
    passed = []
    with closing(large):
        for start in range(0, len(frames), step):
            read = frames[start : start + step]
            for some in large.reassemble(read) if large.may_change(list(map(len, read))) else [read]:
                passed += some
    return passed


def meaning(frames):
    """Each message of protocol 1, and for a row its LSN and the description by which it is read."""
    relations, messages = {}, []
    for frame in frames:
        message = bytes(frame[PAYLOAD:])
        kind, oid = message[:1], message[1:5]
        if kind == b"R":
            relations[oid] = message
        elif kind in (b"I", b"U", b"D", b"T"):
            messages.append((message, bytes(frame[1:9]), None if kind == b"T" else relations[oid]))
        elif kind != b"Y":
            messages.append(message or bytes(frame))
    return messages
