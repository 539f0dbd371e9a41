"""Slots and their changes through SQL functions, for connections without the replication protocol.

A server can die in a way that makes it answer every query with no rows, which would read as "no
changes" for ever. So each query here ends with a row of nulls, and an answer without it is an error.
"""

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, LiteralString

import psycopg
from psycopg import sql
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from walferry.protocol import LSN, Decoder, PgoutputMessage
from walferry.replication.errors import require_version

_FETCH_ROWS = 100
_USABLE = (TransactionStatus.IDLE, TransactionStatus.INTRANS)

# Newer servers have more columns, and JSON lets one query serve them all.
_SLOTS = "SELECT to_jsonb(slot)::text FROM pg_catalog.pg_replication_slots slot"
_CHANGES = """
    SELECT lsn::text, xid::text::bigint, data
    FROM {function}({slot}, {upto_lsn}, {limit}, VARIADIC {options}::text[])
    UNION ALL SELECT NULL, NULL, NULL
"""


@dataclass(frozen=True, slots=True)
class Slot:
    """A row of `pg_replication_slots`. A physical slot has no plugin or database."""

    name: str
    plugin: str | None
    database: str | None
    temporary: bool
    active_pid: int | None
    restart_lsn: LSN | None
    confirmed_flush_lsn: LSN | None
    wal_status: str | None
    safe_wal_size: int | None
    invalidation_reason: str | None
    """Before PostgreSQL 17, `wal_removed` stands for every reason."""
    two_phase: bool
    failover: bool


@dataclass(frozen=True, slots=True)
class Change:
    """One message of the output plugin. `message` is `data` decoded, if the plugin is pgoutput."""

    lsn: LSN
    xid: int
    data: bytes
    message: PgoutputMessage | None


class SqlSlots:
    """Manages and reads slots on an ordinary connection.

    After a failed call, the connection is still usable, and so is any transaction that it is in.
    """

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        if connection.info.encoding == "ascii":
            raise ValueError("the connection's text has no known encoding: connect with client_encoding=UTF8")
        self._connection = connection

    def create_logical(
        self,
        name: str,
        plugin: str = "pgoutput",
        *,
        temporary: bool = False,
        two_phase: bool = False,
        failover: bool = False,
    ) -> LSN:
        """Returns the position from which the slot holds changes."""
        arguments = [sql.SQL("{}, {}, {}").format(name, plugin, temporary)]
        if two_phase:
            require_version(self._connection, 14, "two_phase")
            arguments.append(sql.SQL("twophase => {}").format(True))
        if failover:
            require_version(self._connection, 17, "failover")
            arguments.append(sql.SQL("failover => {}").format(True))
        query = "SELECT lsn::text FROM pg_catalog.pg_create_logical_replication_slot({})"
        return LSN.parse(self._rows(query, sql.SQL(", ").join(arguments))[0][0])

    def create_physical(self, name: str, *, temporary: bool = False, reserve_wal: bool = False) -> None:
        query = "SELECT 1 FROM pg_catalog.pg_create_physical_replication_slot({}, {}, {})"
        self._rows(query, name, reserve_wal, temporary)

    def list(self) -> Sequence[Slot]:
        """Every slot of the cluster, by name."""
        return sorted((_slot(json.loads(row[0])) for row in self._rows(_SLOTS)), key=lambda slot: slot.name)

    def drop(self, name: str) -> None:
        self._rows("SELECT 1 FROM pg_catalog.pg_drop_replication_slot({})", name)

    def advance(self, slot: str, lsn: int) -> LSN:
        """Give up the changes before `lsn`. Returns where the slot then stands."""
        query = "SELECT end_lsn::text FROM pg_catalog.pg_replication_slot_advance({}, {})"
        return LSN.parse(self._rows(query, slot, str(LSN(lsn)))[0][0])

    @contextmanager
    def peek(
        self,
        slot: str,
        options: Mapping[str, str] | None = None,
        *,
        upto_lsn: int | None = None,
        upto_nchanges: int | None = None,
    ) -> Iterator[Iterator[Change]]:
        """The pending changes, a few at a time, consuming none. Both limits end on a whole transaction.

        The block runs in a transaction, and may use the connection for other queries.
        """
        with self._changes("peek", slot, options or {}, upto_lsn, upto_nchanges) as changes:
            yield changes

    def get(
        self,
        slot: str,
        options: Mapping[str, str] | None = None,
        *,
        upto_lsn: int | None = None,
        upto_nchanges: int | None = None,
    ) -> Sequence[Change]:
        """Consume changes. The slot moves before you store them, so a crash can lose them.

        To be safe against that, use `peek` and then `advance`.
        """
        with self._changes("get", slot, options or {}, upto_lsn, upto_nchanges) as changes:
            return list(changes)

    @contextmanager
    def temporary_copy(self, slot: str) -> Iterator[str]:
        """The name of a copy of a logical slot, which can be read while another process holds the original.

        It takes a free slot until the block or the session ends.
        """
        copy = f"walferry_copy_{secrets.token_hex(8)}"
        self._rows("SELECT 1 FROM pg_catalog.pg_copy_logical_replication_slot({}, {}, true)", slot, copy)
        try:
            yield copy
        finally:
            # After any error, the server has already dropped the session's temporary slots.
            usable = self._connection.info.transaction_status in _USABLE
            if usable and any(each.name == copy for each in self.list()):
                self.drop(copy)

    @contextmanager
    def _changes(
        self, verb: str, slot: str, options: Mapping[str, str], upto_lsn: int | None, limit: int | None
    ) -> Iterator[Iterator[Change]]:
        if limit is not None and limit < 1:
            raise ValueError(f"upto_nchanges must be at least 1, not {limit}")
        query = sql.SQL(_CHANGES).format(
            function=sql.Identifier("pg_catalog", f"pg_logical_slot_{verb}_binary_changes"),
            slot=slot,
            upto_lsn=None if upto_lsn is None else str(LSN(upto_lsn)),
            limit=limit,
            options=list(chain.from_iterable(options.items())),
        )
        is_pgoutput = any(each.name == slot and each.plugin == "pgoutput" for each in self.list())
        decoder = Decoder(self._connection.info.encoding) if is_pgoutput else None
        name = f"walferry_{secrets.token_hex(8)}"
        with self._connection.transaction(), self._connection.cursor(name, row_factory=tuple_row) as cursor:
            cursor.itersize = _FETCH_ROWS
            yield (
                Change(LSN.parse(lsn), xid, data, decoder.decode(data) if decoder else None)
                for lsn, xid, data in _until_end_row(cursor.execute(query, binary=True))
            )

    def _rows(self, query: LiteralString, *arguments: object) -> Sequence[tuple[Any, ...]]:
        """The rows of a query with one column."""
        statement = sql.SQL(query + " UNION ALL SELECT NULL").format(*arguments)
        with self._connection.transaction(), self._connection.cursor(row_factory=tuple_row) as cursor:
            return list(_until_end_row(cursor.execute(statement, prepare=False)))


def _until_end_row(cursor: psycopg.Cursor[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    if cursor.description:
        for row in cursor:
            if row[0] is None:
                return
            yield row
    raise psycopg.OperationalError(
        "the server gave no rows for a query that always has one, so it is not working: restart it"
    )


def _slot(row: dict[str, Any]) -> Slot:
    restart, confirmed = row["restart_lsn"], row["confirmed_flush_lsn"]
    inferred = "wal_removed" if row["wal_status"] == "lost" else None
    return Slot(
        name=row["slot_name"],
        plugin=row["plugin"],
        database=row["database"],
        temporary=row["temporary"],
        active_pid=row["active_pid"],
        restart_lsn=LSN.parse(restart) if restart else None,
        confirmed_flush_lsn=LSN.parse(confirmed) if confirmed else None,
        wal_status=row["wal_status"],
        safe_wal_size=row["safe_wal_size"],
        invalidation_reason=row.get("invalidation_reason") or inferred,
        two_phase=row.get("two_phase", False),
        failover=row.get("failover", False),
    )
