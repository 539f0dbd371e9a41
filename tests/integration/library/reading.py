"""Reading a stream, and a slot's state, in tests."""

from walferry.protocol import LSN, XLogData

PATIENCE = 60


def next_data(stream):
    while not isinstance(frame := stream.read(PATIENCE), XLogData):
        assert frame is not None, "the stream went silent"
    return frame


def read_until(stream, decoder, kind):
    """The pgoutput messages up to and including the next one of `kind`."""
    messages = [decoder.decode(next_data(stream).data)]
    while not isinstance(messages[-1], kind):
        messages.append(decoder.decode(next_data(stream).data))
    return messages


def only(kind, messages):
    return [message for message in messages if isinstance(message, kind)]


def slot_row(db, name):
    return db.value("SELECT to_jsonb(s) FROM pg_replication_slots s WHERE slot_name = %s", [name])


def confirmed(db, name):
    return LSN.parse(slot_row(db, name)["confirmed_flush_lsn"])


def wal_position(db):
    return LSN.parse(db.value("SELECT pg_current_wal_flush_lsn()"))
