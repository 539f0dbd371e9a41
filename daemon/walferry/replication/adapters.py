"""Adapts `LSN` to and from PostgreSQL's `pg_lsn` in psycopg."""

import psycopg
from psycopg.abc import AdaptContext, Buffer
from psycopg.adapt import Dumper, Loader
from psycopg.pq import Format

from walferry.protocol import LSN

_PG_LSN = psycopg.postgres.types["pg_lsn"].oid


def register_lsn(context: AdaptContext | None = None) -> None:
    """Make a connection or a cursor exchange `pg_lsn` as `LSN`. With neither: all later connections."""
    adapters = context.adapters if context else psycopg.adapters
    adapters.register_dumper(LSN, _BinaryDumper)
    adapters.register_dumper(LSN, _TextDumper)
    adapters.register_loader(_PG_LSN, _BinaryLoader)
    adapters.register_loader(_PG_LSN, _TextLoader)


class _TextDumper(Dumper):
    """Sends an LSN as the text of a pg_lsn."""

    oid = _PG_LSN

    def dump(self, obj: LSN) -> bytes:
        return str(obj).encode()


class _BinaryDumper(Dumper):
    """Sends an LSN as a binary pg_lsn."""

    oid = _PG_LSN
    format = Format.BINARY

    def dump(self, obj: LSN) -> bytes:
        return obj.to_bytes(8)


class _TextLoader(Loader):
    """Reads the text of a pg_lsn."""

    def load(self, data: Buffer) -> LSN:
        return LSN.parse(bytes(data).decode())


class _BinaryLoader(Loader):
    """Reads a binary pg_lsn."""

    format = Format.BINARY

    def load(self, data: Buffer) -> LSN:
        return LSN(int.from_bytes(data))
