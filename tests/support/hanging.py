"""Leaves a transaction hanging in a partition, as a broker's crash can. No Kafka client does that."""

import socket
import struct

_PRODUCE, _INIT_PRODUCER_ID = 0, 22
_TRANSACTIONAL = 0x10


def hang_transaction(broker, transactional_id, topic, key, value):
    """Writes a record of a transaction that the coordinator never hears of. Key and value must be short.

    The broker must be the only one, and have `transaction.partition.verification.enable=false`.
    """
    with socket.create_connection(("127.0.0.1", broker.port), 30) as connection:
        answer = _ask(connection, _INIT_PRODUCER_ID, 1, _text(transactional_id) + struct.pack(">i", 60_000))
        _, error, producer_id, epoch = struct.unpack(">ihqh", answer)
        assert not error, error
        batch = _batch(producer_id, epoch, key, value)
        head = _text(transactional_id) + struct.pack(">hii", -1, 30_000, 1) + _text(topic)
        answer = _ask(connection, _PRODUCE, 3, head + struct.pack(">iii", 1, 0, len(batch)) + batch)
        (error,) = struct.unpack_from(">h", answer, 12 + len(_text(topic)))
        assert not error, error


def _ask(connection, api, version, body):
    request = struct.pack(">hhi", api, version, 1) + _text("test") + body
    connection.sendall(struct.pack(">i", len(request)) + request)
    (size,) = struct.unpack(">i", connection.recv(4, socket.MSG_WAITALL))
    return connection.recv(size, socket.MSG_WAITALL)[4:]


def _text(text):
    return struct.pack(">h", len(text)) + text.encode()


def _sized(data):
    """With its length as a zigzag varint of one byte."""
    assert len(data) < 64
    return bytes([2 * len(data)]) + data


def _batch(producer_id, epoch, key, value):
    record = _sized(bytes(3) + _sized(key) + _sized(value) + bytes(1))
    checked = struct.pack(">hiqqqhii", _TRANSACTIONAL, 0, -1, -1, producer_id, epoch, 0, 1) + record
    rest = struct.pack(">ibI", -1, 2, _crc32c(checked)) + checked
    return struct.pack(">qi", 0, len(rest)) + rest


def _crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF
