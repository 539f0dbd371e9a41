"""Which transactions a snapshot sees.

A commit reaches the WAL, and so the stream, before other sessions can see it. Under synchronous
replication that can last as long as the standby is away. Whatever reads a table beside the stream
must therefore ask whether a transaction is visible, and not whether it has been streamed.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from walferry.health.facts import OpenTransaction, Wait
from walferry.postgres.connections import Connection
from walferry.watchdog import Watchdog

_XIDS = 1 << 32

Writers = dict[int, OpenTransaction]
"""Unfinished transactions, by id."""

_LONGEST_PAUSE_SECONDS = 0.1
_MOST_NAMED_COMMITS = 10


@dataclass(frozen=True)
class XidSnapshot:
    """The transactions that a snapshot sees. Ids have 32 bits, like the stream's, and compare on a circle."""

    xmax: int
    running: frozenset[int]

    @classmethod
    def parse(cls, text: str) -> Self:
        _xmin, xmax, running = text.split(":")
        return cls(int(xmax) % _XIDS, frozenset(int(xid) % _XIDS for xid in running.split(",") if xid))

    @classmethod
    def below(cls, xid: int, *, but: Iterable[int]) -> Self:
        """One that sees the transactions with a lower id than `xid`, which may have 64 bits."""
        return cls(xid % _XIDS, frozenset(but))

    def sees(self, xid: int) -> bool:
        """Whether the transaction had ended."""
        return 0 < (self.xmax - xid) % _XIDS < _XIDS // 2 and xid not in self.running

    def unseen(self, xids: Iterable[int]) -> set[int]:
        return {xid for xid in xids if not self.sees(xid)}

    def row_condition(self, filenodes: Iterable[int]) -> str:
        """SQL for the rows that an exported snapshot saw in these files, to be asked in a later one.

        A rewrite can give every row a new `xmin`, so any row of another file may be one of them.
        """
        files = ",".join(map(str, sorted(filenodes)))
        return f"{self.seen_rows()} OR pg_relation_filenode(tableoid) <> ALL('{{{files}}}'::oid[])"

    def seen_rows(self, first_xid: int | None = None) -> str:
        """SQL for the rows that were written by a transaction that it sees, from `first_xid` on if given."""
        conditions = [f"age(xmin) <= age('{first_xid}'::xid)"] if first_xid else []
        conditions.append(f"age(xmin) > age('{self.xmax}'::xid)")
        if self.running:
            conditions.append(f"NOT xmin = ANY('{{{','.join(map(str, sorted(self.running)))}}}'::xid[])")
        return " AND ".join(conditions)


def current_snapshot(connection: Connection, after: Iterable[str] = ()) -> XidSnapshot:
    """The statements `after` which it is taken share its round trip."""
    [(text,)] = connection.execute("; ".join([*after, "SELECT pg_current_snapshot()::text"])).set_result(-1)
    return XidSnapshot.parse(text)


class VisibilityWait:
    """The growing pauses between looks for commits that have been streamed, and that no snapshot sees yet."""

    def __init__(self, watchdog: Watchdog, activity: str, table: str = "") -> None:
        self._watchdog, self._activity, self._table = watchdog, activity, table
        self._seconds = 0.001

    def pause(self, unseen: Iterable[int]) -> None:
        """The wait is reported once its pauses are at their longest. Shorter ones happen all the time."""
        self._watchdog.beat("waiting for a commit to become visible")
        self._seconds = min(self._seconds * 2, _LONGEST_PAUSE_SECONDS)
        if self._seconds == _LONGEST_PAUSE_SECONDS:
            commits = tuple(OpenTransaction(xid=xid) for xid in sorted(unseen)[:_MOST_NAMED_COMMITS])
            fix = "restore the synchronous standby server that the commit is waiting for"
            self._watchdog.waits.note(
                Wait(self._activity, "a snapshot that sees what is published", self._table, commits, fix)
            )
        self._watchdog.sleep(self._seconds)


def await_visible(connection: Connection, xids: Iterable[int], watchdog: Watchdog) -> None:
    """For streamed transactions only. On a standby it returns at once, as they have been replayed."""
    wait = VisibilityWait(watchdog, "reading")
    while xids := current_snapshot(connection).unseen(xids):
        wait.pause(xids)


def open_writers(connection: Connection, leaves: Mapping[int, Iterable[int]]) -> dict[int, Writers]:
    """The transactions that may have written to each table, given its leaves. A standby has none."""
    query = """
        WITH locks AS (SELECT * FROM pg_locks WHERE granted AND NOT pg_is_in_recovery())
        SELECT held.relation, own.transactionid::text::bigint, own.pid, prepared.gid
        FROM locks held
        JOIN locks own USING (virtualtransaction)
        LEFT JOIN pg_prepared_xacts prepared ON prepared.transaction = own.transactionid
        WHERE held.locktype = 'relation' AND held.mode = ANY(%s)
          AND held.database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock'
    """
    table_of = {leaf: table for table, oids in leaves.items() for leaf in oids}
    writers: dict[int, Writers] = {table: {} for table in leaves}
    for relation, xid, pid, gid in connection.execute(query, [["RowExclusiveLock", "AccessExclusiveLock"]]):
        if relation in table_of:
            writers[table_of[relation]][xid] = OpenTransaction(pid, gid)
    return writers


def next_xid(connection: Connection) -> int:
    """Above that of every transaction that has written so far. A snapshot's xmax need not be."""
    query = "SELECT xmax::text::bigint + age(xmax::xid) FROM pg_snapshot_xmax(pg_current_snapshot()) AS xmax"
    [(xid,)] = connection.execute(query)
    return int(xid)


def oldest_running_xid(connection: Connection) -> int:
    """Has 64 bits, like `next_xid`."""
    [(xid,)] = connection.execute("SELECT pg_snapshot_xmin(pg_current_snapshot())::text::bigint")
    return int(xid)


def blockers_of(connection: Connection, pid: int) -> tuple[OpenTransaction, ...]:
    """The transactions whose end this server process is waiting for, as one that creates a slot does."""
    query = """
        WITH locks AS (SELECT * FROM pg_locks WHERE locktype = 'transactionid')
        SELECT held.pid, prepared.gid
        FROM locks wanted
        JOIN locks held USING (transactionid)
        LEFT JOIN pg_prepared_xacts prepared ON prepared.transaction = transactionid
        WHERE wanted.pid = %s AND NOT wanted.granted AND held.granted AND held.mode = 'ExclusiveLock'
    """
    return tuple(OpenTransaction(*row) for row in connection.execute(query, [pid]))


def lockers_of(connection: Connection, relations: Iterable[int]) -> tuple[OpenTransaction, ...]:
    """The transactions that hold, or wait for, a lock which shuts out the readers of these relations."""
    query = """
        WITH locks AS (SELECT * FROM pg_locks)
        SELECT held.pid, max(prepared.gid)
        FROM locks held
        LEFT JOIN locks own ON own.virtualtransaction = held.virtualtransaction AND own.granted
        LEFT JOIN pg_prepared_xacts prepared ON prepared.transaction = own.transactionid
        WHERE held.relation = ANY(%s::oid[]) AND held.mode = 'AccessExclusiveLock'
          AND held.database = (SELECT oid FROM pg_database WHERE datname = current_database())
        GROUP BY held.pid, held.virtualtransaction ORDER BY 1, 2
    """
    return tuple(OpenTransaction(*row) for row in connection.execute(query, [list(relations)]))
