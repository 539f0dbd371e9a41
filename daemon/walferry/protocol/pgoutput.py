"""Turns pgoutput's bytes into messages. Any input either parses or raises `ProtocolError`."""

from collections.abc import Callable
from datetime import datetime

from walferry.protocol import messages as m
from walferry.protocol.lsn import LSN
from walferry.protocol.reader import Buffer, ProtocolError, Reader, time_from_wire


class Decoder:
    """Decodes the messages of one stream, in their order.

    It has to see them in order, because a change carries a transaction id only between StreamStart
    and StreamStop, and nothing in the change itself says so. `encoding` is the connection's client
    encoding. `relations` holds the latest Relation message for each OID.
    """

    relations: dict[int, m.Relation]

    def __init__(self, encoding: str = "utf-8") -> None:
        self.relations = {}
        self._encoding = encoding
        self._in_streamed_block = False

    def decode(self, buffer: Buffer) -> m.PgoutputMessage:
        reader = Reader(buffer, self._encoding)
        kind = reader.take(1)
        if read_control := _CONTROL.get(kind):
            message = read_control(reader)
        elif read_change := _CHANGES.get(kind):
            message = read_change(reader, reader.integer("!I") if self._in_streamed_block else None)
        else:
            raise ProtocolError(f"pgoutput has no message of type {kind!r}")
        reader.finish()

        if isinstance(message, m.Relation):
            self.relations[message.oid] = message
        elif kind in b"SE":
            self._in_streamed_block = kind == b"S"
        return message


def _begin(reader: Reader) -> m.Begin:
    lsn, time, xid = reader.unpack("!QqI")
    return m.Begin(LSN(lsn), time_from_wire(time), xid)


def _outcome(reader: Reader, layout: str = "!xQQq") -> tuple[LSN, LSN, datetime]:
    """Where a commit or a prepare begins and ends, and its time. The skipped byte is unused flags."""
    lsn, end, time = reader.unpack(layout)
    return LSN(lsn), LSN(end), time_from_wire(time)


def _prepared_transaction(reader: Reader) -> tuple[int, str]:
    return reader.integer("!I"), reader.string()


def _rollback_prepared(reader: Reader) -> m.RollbackPrepared:
    outcome = _outcome(reader)
    return m.RollbackPrepared(*outcome, time_from_wire(reader.integer("!q")), *_prepared_transaction(reader))


def _stream_abort(reader: Reader) -> m.StreamAbort:
    xid, subxid = reader.unpack("!II")
    if not reader.remaining:
        return m.StreamAbort(xid, subxid)
    lsn, time = reader.unpack("!Qq")
    return m.StreamAbort(xid, subxid, LSN(lsn), time_from_wire(time))


def _namespace(reader: Reader) -> str:
    return reader.string() or "pg_catalog"


def _relation(reader: Reader, xid: int | None) -> m.Relation:
    oid, namespace, name = reader.integer("!I"), _namespace(reader), reader.string()
    identity = reader.take(1)
    if identity not in b"dnfi":
        raise ProtocolError(f"relation {oid} has the unknown replica identity {identity!r}")
    columns = tuple(_relation_column(reader) for _ in range(reader.integer("!H")))
    return m.Relation(oid, namespace, name, identity.decode(), columns, xid)


def _relation_column(reader: Reader) -> m.RelationColumn:
    flags, name = reader.integer("!B"), reader.string()
    type_oid, type_modifier = reader.unpack("!Ii")
    return m.RelationColumn(name, type_oid, type_modifier, is_key=bool(flags & 1))


def _type(reader: Reader, xid: int | None) -> m.Type:
    return m.Type(reader.integer("!I"), _namespace(reader), reader.string(), xid)


def _value(reader: Reader) -> str | bytes | m.Unchanged | None:
    match reader.take(1):
        case b"t":
            return reader.text(reader.counted())
        case b"n":
            return None
        case b"u":
            return m.UNCHANGED
        case b"b":
            return reader.counted()
    raise ProtocolError("a column is marked as none of null, unchanged, text and binary")


def _rows(reader: Reader, *allowed: bytes) -> dict[bytes, m.Row]:
    """The rows that end a change, by their markers, which must be one of the `allowed` sequences."""
    markers = b""
    rows = {}
    while reader.remaining and len(markers) < 2:
        marker = reader.take(1)
        markers += marker
        rows[marker] = tuple([_value(reader) for _ in range(reader.integer("!H"))])
    if markers not in allowed:
        raise ProtocolError(f"a change has rows marked {markers!r}, where one of {allowed} belongs")
    return rows


def _insert(reader: Reader, xid: int | None) -> m.Insert:
    return m.Insert(reader.integer("!I"), _rows(reader, b"N")[b"N"], xid)


def _update(reader: Reader, xid: int | None) -> m.Update:
    oid, rows = reader.integer("!I"), _rows(reader, b"N", b"KN", b"ON")
    return m.Update(oid, rows[b"N"], rows.get(b"K"), rows.get(b"O"), xid)


def _delete(reader: Reader, xid: int | None) -> m.Delete:
    oid, rows = reader.integer("!I"), _rows(reader, b"K", b"O")
    return m.Delete(oid, rows.get(b"K"), rows.get(b"O"), xid)


def _truncate(reader: Reader, xid: int | None) -> m.Truncate:
    count, options = reader.unpack("!IB")
    oids = tuple(reader.integer("!I") for _ in range(count))
    return m.Truncate(oids, cascade=bool(options & 1), restart_identity=bool(options & 2), xid=xid)


def _message(reader: Reader, xid: int | None) -> m.Message:
    flags, lsn = reader.unpack("!BQ")
    return m.Message(bool(flags & 1), LSN(lsn), reader.string(), reader.counted(), xid)


_CONTROL: dict[bytes, Callable[[Reader], m.PgoutputMessage]] = {
    b"B": _begin,
    b"C": lambda reader: m.Commit(*_outcome(reader)),
    b"O": lambda reader: m.Origin(LSN(reader.integer("!Q")), reader.string()),
    b"S": lambda reader: m.StreamStart(*reader.unpack("!I?")),
    b"E": lambda reader: m.StreamStop(),
    b"c": lambda reader: m.StreamCommit(reader.integer("!I"), *_outcome(reader)),
    b"A": _stream_abort,
    b"b": lambda reader: m.BeginPrepare(*_outcome(reader, "!QQq"), *_prepared_transaction(reader)),
    b"P": lambda reader: m.Prepare(*_outcome(reader), *_prepared_transaction(reader)),
    b"p": lambda reader: m.StreamPrepare(*_outcome(reader), *_prepared_transaction(reader)),
    b"K": lambda reader: m.CommitPrepared(*_outcome(reader), *_prepared_transaction(reader)),
    b"r": _rollback_prepared,
}

_CHANGES: dict[bytes, Callable[[Reader, int | None], m.PgoutputMessage]] = {
    b"R": _relation,
    b"Y": _type,
    b"I": _insert,
    b"U": _update,
    b"D": _delete,
    b"T": _truncate,
    b"M": _message,
}
