"""Turning the stream's frames into records, and keeping the ledger in step with them."""

import time
from typing import cast

from walferry.kafka.checkpoint import Overlap
from walferry.metrics import Metrics
from walferry.pipeline.batch import Batch
from walferry.pipeline.ledger import Ledger
from walferry.pipeline.rereading import Rereader
from walferry.pipeline.servers import Servers
from walferry.pipeline.tables import Tables
from walferry.protocol import (
    Begin,
    Commit,
    Decoder,
    Message,
    Origin,
    PrimaryKeepalive,
    ProtocolError,
    Relation,
    Truncate,
    Type,
    XLogData,
    parse_frame,
)
from walferry.records import Incomplete, Record
from walferry.source.visibility import Snapshot

_PAYLOAD = 25  # where the message starts in an XLogData frame
_ROW_KINDS = frozenset(b"IUD")
_LIVE_SECONDS = 0.25  # a commit that is older when it is sent is part of a backlog


class Stream:
    def __init__(
        self, servers: Servers, ledger: Ledger, tables: Tables, batch: Batch, metrics: Metrics
    ) -> None:
        self.published_xids: list[int] = []
        """Rounds need their snapshot to see these, and empty the list."""
        self.in_backlog = False
        self.wants_pause = False
        """Set to have `consume` return at the next commit."""
        self._settings, self._ledger, self._tables = servers.settings, ledger, tables
        self._batch, self._metrics, self._encoder = batch, metrics, tables.encoder
        self._rereader = Rereader(servers, tables, batch)
        self._decode = Decoder().decode
        self._out: list[Record | Incomplete] = []
        self._xid, self._commit_time, self._had_changes = 0, 0.0, False

    def consume(self, frames: list[memoryview]) -> int:
        """Adds their records to the batch. Stops early at a commit that should end the batch."""
        index, pause = 0, self.wants_pause or self._batch.is_full
        while index < len(frames):
            frame = frames[index]
            if len(frame) > _PAYLOAD and frame[_PAYLOAD] in _ROW_KINDS:
                index = self._rows(frames, index)
                continue
            index += 1
            parsed = parse_frame(frame)
            if isinstance(parsed, PrimaryKeepalive):
                self._keepalive(parsed)
            else:
                self._message(parsed)
            if pause and not self._ledger.in_transaction:
                break
        self._publish()
        return index

    def _publish(self) -> None:
        out, self._out = self._out, []
        if Incomplete in map(type, out):
            self._rereader.publish(out)
        else:
            self._batch.add(cast("list[Record]", out))

    def _rows(self, frames: list[memoryview], start: int) -> int:
        self._had_changes = True
        if self._ledger.is_replay:
            return start + 1
        end = self._encoder.rows(frames, start, self._out)
        if end == start:
            self._tables.resolve(int.from_bytes(frames[start][_PAYLOAD + 1 : _PAYLOAD + 5]), self._xid)
        return end

    def _keepalive(self, keepalive: PrimaryKeepalive) -> None:
        if not self._ledger.in_transaction:
            self._ledger.advance(keepalive.wal_end)
            self.in_backlog, self._metrics.behind_since = False, None

    def _message(self, frame: XLogData) -> None:
        match message := self._decode(frame.data):
            case Begin():
                self._begin(message)
            case Commit():
                self._commit(message, frame)
            case Relation() | Type():
                self._tables.announce(message)
            case Message(transactional=False):
                if message.lsn > self._ledger.lsn:
                    self._out += self._encoder.message(message)
                self._ledger.advance(message.lsn)
            case Message() | Truncate() | Origin() if self._ledger.is_replay:
                self._had_changes |= not isinstance(message, Origin)
            case Message():
                self._had_changes = True
                self._out += self._encoder.message(message)
            case Truncate():
                self._truncate(message, frame.wal_start)
            case Origin():
                self._encoder.origin(message)
            case _:
                raise ProtocolError(f"pgoutput sent a {type(message).__name__}, which was not asked for")

    def _begin(self, begin: Begin) -> None:
        self._xid, self._commit_time, self._had_changes = begin.xid, begin.commit_time.timestamp(), False
        done = self._ledger.begin(int(begin.final_lsn), self._commit_time)
        if not self._ledger.is_replay:
            overlaps = self._tables.agenda.overlaps
            muted = (
                {oid for oid, overlap in overlaps.items() if _was_copied(begin, overlap)} if overlaps else ()
            )
            micros = round(self._commit_time * 1e6)
            self._encoder.begin(begin.xid, begin.final_lsn, micros, done=done, muted=muted)

    def _commit(self, commit: Commit, frame: XLogData) -> None:
        if not self._ledger.is_replay:
            self._out += self._encoder.commit(commit.end_lsn)
            if self._had_changes:
                self.published_xids.append(self._xid)
                self._batch.commit_times.append(self._commit_time)
        self._ledger.commit(int(commit.end_lsn), had_changes=self._had_changes)
        delay = (frame.send_time - commit.commit_time).total_seconds()
        self.in_backlog = delay > _LIVE_SECONDS
        self._metrics.behind_since = time.time() - delay if self.in_backlog else None

    def _truncate(self, truncate: Truncate, lsn: int) -> None:
        tables, self._had_changes = self._tables, True
        for oid in truncate.relation_oids:
            if oid not in self._encoder.plans:
                tables.resolve(oid, self._xid)
            if self._settings.on_truncate == "delete" and oid in tables.plans and not self._encoder.skipping:
                tables.agenda.request_sweep(tables.catalog.tables[oid], tables.plans[oid])
        self._out += self._encoder.truncate(truncate, lsn)


def _was_copied(begin: Begin, overlap: Overlap) -> bool:
    if not overlap.muted or begin.final_lsn >= overlap.until:
        return False
    return overlap.snapshot is None or Snapshot(*overlap.snapshot).sees(begin.xid)
