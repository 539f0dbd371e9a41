"""How fast the server decodes a slot for a reader that throws the bytes away unparsed."""

import os
import socket
import struct
import time

from tests.support.postgres import Database

CHUNK = 2**22


def seconds_between(db: Database, slot: str, first: bytes, last: bytes) -> float:
    """The time from the arrival of one text in the stream to that of another."""
    command = f"START_REPLICATION SLOT {slot} LOGICAL 0/0 (proto_version '1', publication_names 'app')\0"
    with (
        db.connect(
            replication="database", sslmode="disable", options="-c wal_sender_timeout=0"
        ) as connection,
        socket.socket(fileno=os.dup(connection.fileno())) as stream,
    ):
        stream.settimeout(120)
        stream.sendall(b"Q" + struct.pack("!i", len(command) + 4) + command.encode())
        seen = []
        data = b""
        for mark in (first, last):
            while mark not in data:
                time.sleep(0.002)  # waking for each message would slow the server down by a third
                if not (chunk := stream.recv(CHUNK)):
                    raise ConnectionError(f"the server ended the stream: {data[-300:]!r}")
                data = data[-len(mark) :] + chunk
            seen.append(time.perf_counter())
    return seen[1] - seen[0]
