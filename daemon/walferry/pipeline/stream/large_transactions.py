"""Turning the frames of pgoutput's protocol 2 into those that protocol 1 would have sent.

Under protocol 2, PostgreSQL streams a large transaction in blocks while it is open, instead of spilling it to
its own disk. The blocks wait in a scratch file, and at the commit they are passed on between a Begin and a
Commit. Each change keeps its LSN and its place, so a position means the same under both protocols. Keepalives
pass at once, since they vouch only for what has committed, and the slot keeps an open transaction's WAL.

The server describes each table anew to each streamed transaction, and again after each rollback in it. So the
file has a Relation message before the rows that need it, with a root's before its partition's as ever.

Some transactions cannot be shown to come out as under protocol 1, and are read again under that:

- A logical message carries the xid of the whole transaction, so it may belong to a savepoint that was undone.
- An Origin message lacks its LSN, and is missing unless the transaction begins with a row.
- The server can fail to report the rollback of a subtransaction that it had spilled before it streamed it.
  So it is asked at the commit about every subtransaction that is left.
- When it meets a rollback in the middle of a block, it drops the rest, with its note of other transactions'
  DDL, and then decodes by an old catalog. So it is asked at each rollback whether there has been any DDL.
- If another transaction has described a table differently meanwhile, the server takes that description to be
  the one that we hold, and the file's would replace it.
"""

import shutil
import struct
import tempfile
import time
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from walferry.compare.differences import scratch_error
from walferry.health.facts import LargeTransaction
from walferry.pipeline.servers.workers import ConnectionPool
from walferry.pipeline.stream.scratch_file import XID, ScratchFile
from walferry.postgres import streaming
from walferry.protocol import Decoder, ProtocolError, StreamAbort, StreamCommit, StreamStart, StreamStop
from walferry.protocol.boundaries import PAYLOAD, begin_and_commit
from walferry.watchdog import Watchdog

MOST_SUBTRANSACTIONS = 1_000_000
"""In one streamed transaction. Each takes 12 bytes of memory."""

_START_AND_ABORT_BYTES = frozenset((PAYLOAD + 6, PAYLOAD + 9))  # the latter can come without the former
_CHECKING = "asking PostgreSQL about a large transaction"
_ROW_KINDS = frozenset(b"IUDT")
_DESCRIPTION_KINDS = frozenset(b"RY")
_CONTROL_KINDS = frozenset(b"SEcA")
_UNPROVEN_KINDS = {ord("M"): "it has a logical message", ord("O"): "it has a replication origin"}
_xid_of = struct.Struct(f"!{XID.start}xI").unpack_from

Subject = tuple[int, bytes]
"""What a Relation or a Type message describes: the message's kind, and the oid."""


class NeedsProtocol1(Exception):
    """The stream can go no further under protocol 2. The argument says why."""


class SourceChecks:
    """Asks the server what the stream leaves unsaid. Each check passes, or raises `NeedsProtocol1`."""

    def __init__(self, pool: ConnectionPool, slot: str, watchdog: Watchdog) -> None:
        self._pool, self._slot, self._watchdog = pool, slot, watchdog

    def check_rollback(self) -> None:
        """Other transactions could be decoded by the old catalog too, so this cannot wait for the commit."""
        with self._watchdog.watching(_CHECKING), self._pool.connection() as connection:
            if streaming.has_recent_ddl(connection, self._slot):
                raise NeedsProtocol1("it rolled back to a savepoint at about the time of some DDL")

    def check_commit(self, subxids: Sequence[int]) -> None:
        with self._watchdog.watching(_CHECKING), self._pool.connection() as connection:
            if streaming.has_origins(connection):
                raise NeedsProtocol1("it may have a replication origin")
            if not streaming.are_all_kept(connection, subxids):
                raise NeedsProtocol1("PostgreSQL did not report a rollback to a savepoint")


@dataclass
class _Description:
    """The Relation or Type messages that a streamed transaction has had about one subject."""

    offset: int
    """Where the first is in the scratch file."""
    versions: set[bytes] = field(default_factory=set)


class StreamedTransaction:
    """What has arrived of an open transaction, less what its savepoints have undone."""

    def __init__(self, xid: int) -> None:
        self.xid = xid
        self.began_at = time.monotonic()
        self.file = ScratchFile()
        self.doubt: str | None = None
        """Why it must be read again if it commits. Nothing of it is kept then."""
        self.descriptions: dict[Subject, _Description] = {}
        self.subxids = array("I")
        self._offsets = array("Q")  # where the changes of each of `subxids` start in the file

    def add(self, frames: Sequence[memoryview]) -> None:
        try:
            for (xid,), run in groupby(frames, _xid_of):
                self._add_run(xid, list(run))
        except struct.error:
            raise ProtocolError("a streamed change ends before its transaction's id") from None

    def add_description(self, frame: memoryview) -> None:
        if self.doubt:
            return
        subject, version = _described(frame, XID.stop)
        self.descriptions.setdefault(subject, _Description(self.file.size)).versions.add(version)
        self.add([frame])

    def note_described_elsewhere(self, subject: Subject, versions: set[bytes]) -> None:
        if subject in self.descriptions and self.descriptions[subject].versions != versions:
            self.give_up("one of its tables or types was altered meanwhile")

    def roll_back(self, subxid: int) -> None:
        """Xids are given out in order, so what it undoes is the changes with this xid or a later one."""
        size = self.file.size
        while self.subxids and self._rank(self.subxids[-1]) >= self._rank(subxid):
            self.subxids.pop()
            size = self._offsets.pop()
        if size < self.file.size:
            self.file.truncate(size)
            self.descriptions = {key: each for key, each in self.descriptions.items() if each.offset < size}

    def give_up(self, why: str) -> None:
        self.doubt = self.doubt or why
        self.file.close()
        self.descriptions = {}
        del self.subxids[:], self._offsets[:]

    def _add_run(self, xid: int, frames: list[memoryview]) -> None:
        if len(self.subxids) > MOST_SUBTRANSACTIONS:
            self.give_up(f"it has over {MOST_SUBTRANSACTIONS:,} subtransactions")
        if self.doubt:
            return
        if xid != self.xid and xid not in self.subxids[-1:]:
            self.subxids.append(xid)
            self._offsets.append(self.file.size)
        try:
            self.file.append(frames)
        except OSError as failure:
            self.give_up(f"the scratch space failed: {failure}")

    def _rank(self, xid: int) -> int:
        """Xids wrap around, but those of subtransactions follow their transaction's."""
        return (xid - self.xid) % (1 << 32)


class LargeTransactions:
    """The streamed transactions of one stream. It belongs to the receiver's thread, except for `facts`."""

    def __init__(self, checks: SourceChecks, scratch_bytes: int | None, *, keeps_empty: bool) -> None:
        """`keeps_empty` is for a server that sends transactions without changes under protocol 1."""
        self._checks, self._scratch_bytes, self._keeps_empty = checks, scratch_bytes, keeps_empty
        self._open: dict[int, StreamedTransaction] = {}
        self._block: StreamedTransaction | None = None  # between a StreamStart and its StreamStop
        self._rows: list[memoryview] = []  # of that block, and not stored yet
        self._has_unchecked_block = False  # a rollback of many subtransactions needs only one check

    @property
    def is_in_block(self) -> bool:
        return self._block is not None

    def facts(self) -> list[LargeTransaction]:
        now = time.monotonic()
        return [
            LargeTransaction(each.xid, each.file.size, now - each.began_at, each.doubt)
            for each in self._open.copy().values()
            if each.file.size or each.doubt
        ]

    def may_change(self, frame_sizes: Sequence[int]) -> bool:
        """If not, frames of these sizes can go past `reassemble`, which would look at each one."""
        return bool(self._open) or not _START_AND_ABORT_BYTES.isdisjoint(frame_sizes)

    def reassemble(self, frames: Sequence[memoryview]) -> Iterator[list[memoryview]]:
        """Gives protocol 1's frames, a few at a time. It must be exhausted before the next call."""
        passed: list[memoryview] = []
        for frame in frames:
            kind = frame[PAYLOAD] if len(frame) > PAYLOAD else None
            if kind in _CONTROL_KINDS:
                if passed:
                    yield passed
                    passed = []
                yield from self._control(frame)
            elif self._block is None or kind is None:
                if kind in _DESCRIPTION_KINDS:
                    subject, version = _described(frame, PAYLOAD + 1)
                    self._note_passed_on(subject, {version})
                passed.append(frame)
            elif kind in _ROW_KINDS:
                self._rows.append(frame)
            else:
                self._take_other(self._block, kind, frame)
        self._store_rows()
        if passed:
            yield passed

    def close(self) -> None:
        for xid in list(self._open):
            self._forget(xid)

    def _take_other(self, transaction: StreamedTransaction, kind: int, frame: memoryview) -> None:
        self._store_rows()
        if kind in _DESCRIPTION_KINDS:
            transaction.add_description(frame)
        elif kind in _UNPROVEN_KINDS:
            transaction.give_up(_UNPROVEN_KINDS[kind])
        else:
            raise ProtocolError(f"pgoutput sent a message of type {bytes([kind])!r} inside a streamed block")

    def _store_rows(self) -> None:
        rows, self._rows = self._rows, []
        if not rows or self._block is None or self._block.doubt:
            return
        if shortage := self._shortage(sum(map(len, rows))):
            self._block.give_up(shortage)
        else:
            self._block.add(rows)

    def _shortage(self, more_bytes: int) -> str | None:
        """Half of the disk's free room is left to sweeps, and to whatever else shares that disk."""
        wanted = more_bytes + sum(each.file.size for each in self._open.values())
        if self._scratch_bytes and wanted > self._scratch_bytes:
            return "it needs more than WALFERRY_SCRATCH_BYTES"
        try:
            free = shutil.disk_usage(tempfile.gettempdir()).free - more_bytes
        except OSError as failure:
            return f"the scratch space failed: {failure}"
        return "it needs more than half of the room in TMPDIR" if wanted > free else None

    def _control(self, frame: memoryview) -> Iterator[list[memoryview]]:
        self._store_rows()
        match Decoder().decode(frame[PAYLOAD:]):
            case StreamStop() if self._block:
                self._block, self._has_unchecked_block = None, True
            case StreamStart(xid, first_segment) if not self._block:
                self._block = self._transaction(xid, is_new=first_segment)
            case StreamAbort(xid, subxid) if not self._block:
                self._abort(xid, subxid)
            case StreamCommit(xid) if not self._block:
                yield from self._commit(self._transaction(xid, is_new=False), frame)
                self._forget(xid)
            case message:
                raise ProtocolError(f"pgoutput sent a {type(message).__name__} out of turn")

    def _transaction(self, xid: int, *, is_new: bool) -> StreamedTransaction:
        is_known = xid in self._open
        if not is_known:
            self._open[xid] = StreamedTransaction(xid)
        if is_known == is_new:
            self._open[xid].give_up("its first block did not come first")
        return self._open[xid]

    def _abort(self, xid: int, subxid: int) -> None:
        if subxid == xid:
            self._forget(xid)
        elif xid in self._open:
            if self._has_unchecked_block:
                self._checks.check_rollback()
                self._has_unchecked_block = False
            self._open[xid].roll_back(subxid)

    def _commit(self, transaction: StreamedTransaction, frame: memoryview) -> Iterator[list[memoryview]]:
        if doubt := transaction.doubt:
            raise NeedsProtocol1(doubt)
        if transaction.file.size:
            self._checks.check_commit(transaction.subxids)
        elif not self._keeps_empty:
            return
        for subject, description in transaction.descriptions.items():
            self._note_passed_on(subject, description.versions)
        begin, commit = begin_and_commit(frame)
        yield [begin]
        try:
            yield from transaction.file.read()
        except OSError as failure:
            raise scratch_error(failure) from failure
        yield [commit]

    def _note_passed_on(self, subject: Subject, versions: set[bytes]) -> None:
        for transaction in self._open.values():
            transaction.note_described_elsewhere(subject, versions)

    def _forget(self, xid: int) -> None:
        if transaction := self._open.pop(xid, None):
            transaction.file.close()


def _described(frame: memoryview, start: int) -> tuple[Subject, bytes]:
    """The subject of a Relation or a Type frame, and what it says. Its oid is at `start`."""
    version = bytes(frame[start:])
    return (frame[PAYLOAD], version[:4]), version
