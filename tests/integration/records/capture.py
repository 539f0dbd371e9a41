"""What a real PostgreSQL copies and streams, turned into records with no daemon and no Kafka."""

import struct
from contextlib import contextmanager

from psycopg import sql

from walferry import settings
from walferry.postgres.catalog import load_catalog
from walferry.postgres.connections import Connections
from walferry.postgres.definitions import describe_past
from walferry.protocol import LSN, Begin, Commit, Decoder, Message, Relation, Truncate, Type
from walferry.records import Encoder, Table

_CHANGES = """
    SELECT lsn::text, data FROM pg_logical_slot_get_binary_changes(
        %s, NULL, NULL, 'proto_version', '1', 'publication_names', 'app' {}
    )
"""


@contextmanager
def capturing(db):
    """Captures the publication `app`, from now on, through a connection that is set up as the daemon's."""
    environment = {"POSTGRES_URL": db.url, "KAFKA_BOOTSTRAP_SERVERS": "unused", "PUBLICATIONS": "app"}
    given = settings.load({f"WALFERRY_{name}": value for name, value in environment.items()})
    with Connections(given) as connections:
        yield Capture(connections.sql(), given, db.name)


class Capture:
    def __init__(self, connection, given, slot):
        self._connection, self._settings, self._slot = connection, given, slot
        self._decoder, self._types = Decoder(), {}
        connection.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput', true)", [slot])

    def copy(self):
        """Each table, with its lines."""
        tables = []
        for source in load_catalog(self._connection, self._settings).tables.values():
            name = sql.Identifier(source.table.schema, source.table.name)
            with self._connection.cursor().copy(sql.SQL("COPY {} TO STDOUT").format(name)) as lines:
                tables.append((source.table, [bytes(line) for line in lines]))
        return tables

    def stream(self):
        """The frames since the last call, each with its message; a Relation comes as its table."""
        query = _CHANGES.format(", 'messages', 'true'" * (self._connection.info.server_version >= 140000))
        frames = []
        for text, data in self._connection.execute(query, [self._slot]).fetchall():
            lsn, message = int(LSN.parse(text)), self._decoder.decode(data)
            if isinstance(message, Type):
                self._types[message.oid] = message
            elif isinstance(message, Relation):
                message = describe_past(self._connection, message, self._types, ())
            frames.append((lsn, struct.pack("!cQQq", b"w", lsn, lsn, 0) + data, message))
        return frames


def copied(planner, tables):
    return [record for table, lines in tables for record in planner.plan(table).copied(lines, 1)]


def streamed(planner, frames):
    encoder, out = Encoder(planner), []
    for lsn, frame, message in frames:
        match message:
            case Table():
                encoder.plans[message.oid] = planner.plan(message)
            case Begin():
                encoder.begin(message.xid, message.final_lsn, round(message.commit_time.timestamp() * 1e6))
            case Commit():
                out += encoder.commit(message.end_lsn)
            case Truncate():
                out += encoder.truncate(message, lsn)
            case Message():
                out += encoder.message(message)
            case _:
                encoder.rows([frame], 0, out)
    return out
