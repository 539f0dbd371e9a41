"""Which transactions a snapshot sees.

A commit reaches the WAL, and so the stream, before other sessions can see it. Under synchronous
replication that can last as long as the standby is away. Whatever reads a table beside the stream
must therefore ask whether a transaction is visible, and not whether it has been streamed.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from walferry.pulse import Pulse
from walferry.source.connections import Connection

_XIDS = 1 << 32


@dataclass(frozen=True)
class Snapshot:
    """Its transaction ids have 32 bits, as the stream's do, and compare on a circle."""

    xmax: int
    running: frozenset[int]

    @classmethod
    def parse(cls, text: str) -> Self:
        _xmin, xmax, running = text.split(":")
        return cls(int(xmax) % _XIDS, frozenset(int(xid) % _XIDS for xid in running.split(",") if xid))

    def sees(self, xid: int) -> bool:
        """Whether the transaction had ended."""
        return 0 < (self.xmax - xid) % _XIDS < _XIDS // 2 and xid not in self.running

    def unseen(self, xids: Iterable[int]) -> set[int]:
        return {xid for xid in xids if not self.sees(xid)}

    def row_condition(self) -> str:
        """SQL for the rows that an exported snapshot saw, to be asked in a later one."""
        running = ",".join(map(str, sorted(self.running)))
        return f"age(xmin) > age('{self.xmax}'::xid) AND NOT xmin = ANY('{{{running}}}'::xid[])"


def current_snapshot(connection: Connection) -> Snapshot:
    [(text,)] = connection.execute("SELECT pg_current_snapshot()::text")
    return Snapshot.parse(text)


def await_visible(connection: Connection, xids: Iterable[int], pulse: Pulse) -> None:
    """For streamed transactions only. On a standby it returns at once, as they have been replayed."""
    delay = 0.001
    while xids := current_snapshot(connection).unseen(xids):
        pulse.beat("waiting for a commit to become visible")
        pulse.sleep(delay := min(delay * 2, 0.1))


def open_writers(connection: Connection, tables: Iterable[int] | None = None) -> dict[int, str]:
    """This database's unfinished transactions that have written: a name for the log, by id."""
    query = """
        WITH locks AS (SELECT * FROM pg_locks WHERE granted)
        SELECT l.transactionid::text::bigint, coalesce('pid ' || l.pid, 'prepared transaction ' || p.gid)
        FROM locks l
        LEFT JOIN pg_stat_activity a ON a.pid = l.pid
        LEFT JOIN pg_prepared_xacts p ON p.transaction = l.transactionid
        WHERE l.locktype = 'transactionid' AND l.mode = 'ExclusiveLock'
          AND current_database() IN (a.datname, p.database)
          AND (%(tables)s::oid[] IS NULL OR l.virtualtransaction IN (
               SELECT virtualtransaction FROM locks
               WHERE relation = ANY(%(tables)s::oid[]) AND mode <> 'AccessShareLock'))
    """
    return dict(connection.execute(query, {"tables": None if tables is None else list(tables)}).fetchall())


def slot_blockers(connection: Connection, pid: int) -> list[int]:
    [(pids,)] = connection.execute("SELECT pg_blocking_pids(%s)", [pid])
    return list(pids)
