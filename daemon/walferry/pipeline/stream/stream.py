"""Turning one stream's frames into records, and keeping its position in step with them.

The main stream carries every table that is not paused, and the records that belong to no table. A second
one carries the paused tables that are catching up. What a stream does not carry, it withholds.
"""

from collections.abc import Collection, Container, Iterable
from typing import Generic, Protocol, TypeVar, cast

from walferry.errors import WalferryError
from walferry.pipeline.core.context import Context
from walferry.pipeline.core.table_store import TableStore
from walferry.pipeline.schema.catalog_jobs import CatalogJobs
from walferry.pipeline.stream.deferred import DeferredChanges, Lookups, Transaction
from walferry.pipeline.stream.position import Progress
from walferry.pipeline.stream.relations import Relations
from walferry.pipeline.stream.slots import OpenSlot
from walferry.postgres.visibility import XidSnapshot
from walferry.protocol import (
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
from walferry.protocol.boundaries import PAYLOAD
from walferry.records import (
    Encoder,
    EventKind,
    Incomplete,
    Plan,
    PlanKind,
    Record,
    header,
    parse_begin,
    parse_commit,
)
from walferry.state import transitions
from walferry.state.table_definition import OUTBOX_TOPICS
from walferry.state.table_state import Position

_BEGIN, _COMMIT = b"BC"
_ROW_KINDS = frozenset(b"IUD")
_LIVE_SECONDS = 0.25  # a commit that is older when it is sent is part of a backlog
_NO_LIMIT = 1 << 64
_MOST_PUBLISHED_XIDS = 500  # they become part of a command line


class Role(Protocol):
    """What sets the main stream apart from one that catches up."""

    @property
    def floor(self) -> int:
        """The position above which its changes are lifted, so that none seems older than a copied row."""

    @property
    def known_from(self) -> int:
        """Another stream may have published the changes of its tables that committed up to here."""

    @property
    def withheld(self) -> Container[int]:
        """The tables whose present change gives no record."""

    @property
    def followed(self) -> Collection[int]:
        """The tables of whose first change in each transaction it wants to hear."""

    @property
    def needs_each_begin(self) -> bool:
        """If not, `begin` may be called for only the last of several transactions, after its first rows."""

    def carries(self, oid: int) -> bool:
        """Whether this stream publishes the table's changes."""

    def note_change(self, oid: int, xid: int) -> None:
        """Called at a table's first change under a plan, and at a followed table's in a transaction."""

    def begin(self, xid: int, commit_lsn: int) -> None: ...

    def commit(self, commit_times: Iterable[float]) -> None:
        """These transactions, which had changes, have ended."""

    def send(self, records: list[Record]) -> None: ...

    def note_position(self, position: Position) -> None:
        """Called before any table is paused at this position."""


class MainRole:
    """The role of the stream that carries every table that is not paused."""

    def __init__(self, context: Context) -> None:
        self._store, self._batch, self._pipeline_state = context.store, context.batch, context.pipeline_state
        start = context.pipeline_state.position
        self.known_from = start.order[0]
        self._missed = {
            oid for oid, pause in self._store.paused.items() if pause.position.order != start.order
        }
        self.published_xids: dict[int, set[int]] = {}
        """The first transactions that each outbox has published whole after it lost events."""
        self._half_done_commit = start.commit_lsn if start.done else None
        self._rejoined_at_begin: set[int] = set()
        self._xids: set[int] = set()
        self._latest_xid: int | None = None

    @property
    def floor(self) -> int:
        return self._pipeline_state.floor

    @property
    def withheld(self) -> Container[int]:
        return self._store.paused

    @property
    def followed(self) -> Collection[int]:
        return self._store.interrupted_outboxes

    @property
    def needs_each_begin(self) -> bool:
        """Transactions from before a copy or a sweep are waited out by their locks."""
        return bool(self._store.copying or self._store.sweeping or self._store.interrupted_outboxes)

    def carries(self, oid: int) -> bool:
        return oid not in self._store.paused

    def note_change(self, oid: int, xid: int) -> None:
        is_outbox = oid in self._store.interrupted_outboxes
        if not self.carries(oid):
            self._missed.add(oid)
            if is_outbox:
                self._store.apply(oid, transitions.event_withheld, xid)
                self.published_xids.pop(oid, None)  # the last of them may not have got out
                self._rejoined_at_begin.discard(oid)
        elif is_outbox and oid in self._rejoined_at_begin:
            published = self.published_xids.setdefault(oid, set())
            if len(published) < _MOST_PUBLISHED_XIDS:
                published.add(xid)

    def has_missed_changes(self, oid: int) -> bool:
        """If not, a paused table can rejoin without a second stream."""
        return oid in self._missed

    def note_published_elsewhere(self, position: Position) -> None:
        """Another stream has published a paused table up to here, and this one may carry it later."""
        self.known_from = max(self.known_from, position.order[0])

    def note_rejoined(self, oid: int) -> None:
        self._missed.discard(oid)

    def begin(self, xid: int, commit_lsn: int) -> None:
        self._latest_xid = xid
        if self.needs_each_begin:
            self._xids.add(xid)
        self._rejoined_at_begin = set()
        if commit_lsn != self._half_done_commit:  # an earlier attempt may have withheld a part of that one
            self._rejoined_at_begin = self._store.interrupted_outboxes - self._store.paused.keys()

    def commit(self, commit_times: Iterable[float]) -> None:
        self._batch.commit_times.extend(commit_times)

    def send(self, records: list[Record]) -> None:
        self._batch.add_changes(records)

    def note_position(self, position: Position) -> None:
        """The checkpoint takes it at each commit."""

    def maybe_invisible_xids(self) -> frozenset[int]:
        """What has been published, the open transaction included, and no snapshot has been seen to see."""
        return frozenset(self._xids if self._latest_xid is None else {*self._xids, self._latest_xid})

    def note_visible(self, snapshot: XidSnapshot) -> None:
        self._xids = snapshot.unseen(self._xids)
        if self._latest_xid is not None and snapshot.sees(self._latest_xid):
            self._latest_xid = None


AnyRole = TypeVar("AnyRole", bound=Role)


def already_copied(store: TableStore, role: Role, commit_lsn: int, xid: int) -> set[int]:
    """The keyless tables whose copy saw this transaction."""
    return {
        oid
        for oid, overlap in store.overlaps.items()
        if overlap.muted
        and commit_lsn < overlap.until
        and role.carries(oid)
        and (overlap.snapshot is None or XidSnapshot(*overlap.snapshot).sees(xid))
    }


class ChangeStream(Generic[AnyRole]):
    """Reads one slot's frames in order, and hands their records to its role."""

    def __init__(
        self,
        context: Context,
        role: AnyRole,
        slot: OpenSlot,
        encoder: Encoder,
        catalog: CatalogJobs,
        lookups: Lookups,
    ) -> None:
        self.role, self.receiver, self.cursor, self.encoder = role, slot.receiver, slot.position, encoder
        self.behind_since: float | None = None
        """When the source committed the latest transaction, while the stream is in a backlog."""
        self._settings, self._clock, self._follower = context.settings, context.clock, catalog.follower
        self._store, self._faults, self._batch = context.store, context.faults, context.batch
        self._relations = Relations(context, catalog)
        self._deferred = DeferredChanges(context, lookups, catalog)
        self._changed = context.store.watch()
        self._frames: list[memoryview] = []
        self._writable: set[EventKind] = set()
        self._out: list[Record | Incomplete] = []
        self._pipeline_state, self._noted = context.pipeline_state, 0
        self._transactions: dict[int, Transaction] = {}
        self._xid, self._had_changes = 0, False
        self._sent_until, self._limit = 0, _NO_LIMIT

    @property
    def position(self) -> Position:
        """Every change before it has been handed to Kafka."""
        return self._deferred.position or self.cursor.position(self.encoder.progress)

    @property
    def is_between_transactions(self) -> bool:
        return not (self.cursor.in_transaction or self._deferred)

    @property
    def has_frames(self) -> bool:
        return bool(self._frames) or self.receiver.has_frames

    def has_published(self, lsn: int) -> bool:
        """Whether it has come this far, with no earlier change still waiting for its values."""
        return self.cursor.has_reached(lsn) and self.position.lsn >= lsn

    def can_write(self, kind: EventKind) -> bool:
        """False until a worker has registered the schemas of these events, if they need that."""
        if kind not in self._writable and self._deferred.has_schemas(self.encoder.samples(kind)):
            self._writable.add(kind)
        return kind in self._writable

    def close(self) -> None:
        self._store.unwatch(self._changed)
        self.receiver.finish()

    def step(self, *, stop_at_commit: bool = False, limit: int = _NO_LIMIT) -> bool:
        """Publishes some of what has arrived, but nothing that commits at `limit` or later.

        Returns False if it is waiting for the server or for a worker.
        """
        self._follow_tables()
        if self._deferred and not self._may_read_ahead(stop_at_commit):
            return self._publish_deferred()
        if self._relations.is_waiting or not self.can_write(EventKind.TRANSACTION):
            return False
        self._limit = limit
        self.encoder.resume(
            floor=self.role.floor,
            known_from=self.role.known_from,
            withheld=self.role.withheld,
            is_deferring=bool(self._deferred),
        )
        self._transactions = {self._xid: self._transactions[self._xid]} if self._transactions else {}
        frames = self._frames or self.receiver.take()
        consumed = self._consume(frames, stop_at_commit)
        self._frames = frames[consumed:]
        self.cursor.advance(min(self._sent_until, limit))
        self._publish()
        return consumed > 0

    def _may_read_ahead(self, stop_at_commit: bool) -> bool:
        """Only where no commit would follow anyway, since that has to wait for an empty queue."""
        goes_on = self.cursor.in_transaction or (self.behind_since is not None and not stop_at_commit)
        return goes_on and self.has_frames and self._deferred.wants_more

    def _consume(self, frames: list[memoryview], stop_at_commit: bool) -> int:
        index = 0
        while index < len(frames):
            frame = frames[index]
            kind = frame[PAYLOAD] if len(frame) > PAYLOAD else None
            if kind in _ROW_KINDS:
                if (end := self._rows(frames, index, stop_at_commit)) is None:
                    break
                index = end
                continue
            if kind == _COMMIT:
                self._commit(*parse_commit(frame))
            elif not (self._begin(*parse_begin(frame)) if kind == _BEGIN else self._other(frame)):
                break
            index += 1
            if stop_at_commit and not self.cursor.in_transaction:
                break
        return index

    def _publish(self) -> None:
        if self._store.shared_topics:
            self._note_shared_tables()
        out, self._out, self._noted = self._out, [], 0
        if self.encoder.is_deferring:
            self._deferred.extend(out, self._transactions)
            self._publish_deferred()
        else:
            self.role.send(cast("list[Record]", out))

    def _note_shared_tables(self) -> None:
        """Notes the tables that may move and have records in this transaction, since a cut must follow it."""
        new, self._noted = self._out[self._noted :], len(self._out)
        published = self._pipeline_state.published_while_shared
        for topic in {each.plan.topic if isinstance(each, Incomplete) else each[0] for each in new}:
            if oid := self._store.shared_topics.get(topic or ""):
                published[oid] = max(published.get(oid, 0), self._transactions[self._xid][1] + 1)

    def _publish_deferred(self) -> bool:
        """False if it must wait. A pause moves the position on, so what waited behind it goes at once."""
        has_paused = False
        while obstacle := self._deferred.publish(self.role.send, self.encoder.count):
            if not (has_paused := self._pause(obstacle.oid, obstacle.error)):
                return False
        return has_paused or not self._deferred

    def _pause(self, oid: int, error: WalferryError | None) -> bool:
        """Whether the table is now paused, which the settings may forbid."""
        self.role.note_position(position := self.position)
        faults = self._faults
        is_paused = faults.stream_failed(oid, error, position) if error else faults.lock_lasts(oid, position)
        self._follow_tables()
        return is_paused

    def _follow_tables(self) -> None:
        if not self._changed:
            return
        for oid in self._changed:
            self.encoder.forget_plan(oid)  # its next change looks at its state again
            if oid not in self._store.states:
                self._relations.forget(oid)
        if self._deferred and not all(map(self.role.carries, self._changed)):
            for oid, xid in self._deferred.drop(lambda oid: not self.role.carries(oid)):
                self.role.note_change(oid, xid)
        self._changed.clear()

    def _rows(self, frames: list[memoryview], start: int, stop_at_commit: bool) -> int | None:
        """Gives the index of the next frame, or None if the stream must wait at this one."""
        self._had_changes = True
        if self.cursor.is_replay:
            return start + 1
        if stop_at_commit or self._needs_each_transaction():
            end = self.encoder.rows(frames, start, self._out)
        else:
            end = self._run_of_transactions(frames, start)
        if end == start and not self._resolve(int.from_bytes(frames[start][PAYLOAD + 1 : PAYLOAD + 5])):
            return None
        return end

    def _needs_each_transaction(self) -> bool:
        """Whether anything is decided or checked for each one, so that the encoder cannot go on alone."""
        store = self._store
        if store.overlaps or store.cuts or store.shared_topics or self.role.needs_each_begin:
            return True
        return self._limit != _NO_LIMIT or not self.cursor.has_reached(self.cursor.initial.lsn)

    def _run_of_transactions(self, frames: list[memoryview], start: int) -> int:
        """Python would take longer over a small transaction than the server does, so it notes the last."""
        ended, last_rows = self.encoder.transactions(frames, start, self._out)
        if ended:
            commit, begin = frames[last_rows.start - 2 : last_rows.start]
            self.role.commit(commit_time for _, commit_time in ended)
            self.cursor.begin(*ended[-1])
            self._note_commit(*parse_commit(commit))
            self._note_begin(*parse_begin(begin))
            self._had_changes = bool(last_rows)
        return last_rows.stop

    def _resolve(self, oid: int) -> bool:
        """Gives the encoder its plan, at a relation's first change. A root's partitions never have one."""
        if self.encoder.is_deferring:  # the table might have to pause here, and so all before it goes first
            return False
        carries = self.role.carries(oid)
        self.role.note_change(oid, self._xid)
        if not carries and not self._settings.transaction_records:  # or its changes would have to be counted
            self.encoder.use_plan(oid, None)
            return True
        commit_lsn = self._transactions[self._xid][1]
        if oid in self._store.cuts and oid in self._store.given_away(commit_lsn):
            self.encoder.use_plan(oid, None)
            return True
        found = self._relations.resolve(oid, self._xid, commit_lsn, publishes=carries)
        if found is None:
            return False
        if found.error:
            self._publish()
            return self._pause(oid, found.error)
        if found.plan and carries and self._is_topic_held(found.plan):
            self._wait_for_topic(oid, found.plan)
            return True
        self.encoder.use_plan(oid, found.plan, whole_rows=self._store.needs_whole_rows(oid))
        return True

    def _is_topic_held(self, plan: Plan) -> bool:
        """A paused table's changes to a topic go first, even if another table has taken its name since."""
        if plan.kind is PlanKind.SKIPPED:
            return False
        return not all(map(self.role.carries, self._store.topic_holders(plan.topic or OUTBOX_TOPICS)))

    def _wait_for_topic(self, oid: int, plan: Plan) -> None:
        self._publish()
        self.role.note_position(position := self.position)
        self._faults.pause(oid, "topic", position)
        self._store.apply(oid, transitions.topic_held, plan.topic or OUTBOX_TOPICS)
        self._follow_tables()

    def _begin(self, commit_lsn: int, commit_micros: int, xid: int) -> bool:
        if commit_lsn >= self._limit:
            self._sent_until = commit_lsn
            return False
        done = self._note_begin(commit_lsn, commit_micros, xid)
        if not self.cursor.is_replay:
            muted = already_copied(self._store, self.role, commit_lsn, xid) if self._store.overlaps else ()
            if self._store.cuts:
                muted = {*muted, *self._store.given_away(commit_lsn)}
            before = self.cursor.last_commit_lsn
            self.encoder.begin(xid, commit_lsn, commit_micros, commit_before=before, done=done, muted=muted)
            for oid in self.role.followed:
                self.encoder.forget_plan(oid)
        return True

    def _note_begin(self, commit_lsn: int, commit_micros: int, xid: int) -> Progress | None:
        self._xid, self._had_changes = xid, False
        self._transactions[xid] = (
            self.cursor.lsn,
            commit_lsn,
            commit_micros / 1e6,
            self.cursor.last_commit_lsn,
        )
        done = self.cursor.begin(commit_lsn, commit_micros / 1e6)
        if not self.cursor.is_replay:
            self.role.begin(xid, commit_lsn)
        return done

    def _commit(self, end_lsn: int, delay: float) -> None:
        if not self.cursor.is_replay:
            if self._store.shared_topics:
                self._note_shared_tables()
            self._out += self.encoder.commit(end_lsn)
            if self._had_changes:
                self.role.commit([self._transactions[self._xid][2]])
        self._note_commit(end_lsn, delay)

    def _note_commit(self, end_lsn: int, delay: float) -> None:
        self.cursor.commit(end_lsn, had_changes=self._had_changes)
        self._note_backlog(self._clock.time() - delay if delay > _LIVE_SECONDS else None)

    def _note_backlog(self, behind_since: float | None) -> None:
        self.behind_since = behind_since
        self.receiver.is_in_backlog = behind_since is not None

    def _other(self, frame: memoryview) -> bool:
        """False if the stream must wait at this frame."""
        if not isinstance(parsed := parse_frame(frame), PrimaryKeepalive):
            return self._message(parsed)
        if not self.cursor.in_transaction:
            self._sent_until = int(parsed.wal_end)
            self._note_backlog(None)
        return True

    def _message(self, frame: XLogData) -> bool:
        message = Decoder().decode(frame.data)  # a lasting one would keep every relation
        if isinstance(message, Truncate):
            self._relations.note_truncate()
        match message:
            case Type():
                self._relations.note_type(message)
            case Relation():
                for oid in self._relations.note_relation(message, bytes(frame.data)):
                    self.encoder.forget_plan(oid)
            case Message() if not self.can_write(EventKind.MESSAGE):
                return False
            case Message(transactional=False):
                if message.lsn > self.cursor.lsn and self._settings.logical_messages:
                    self._batch.note_read(int(message.lsn))  # no transaction marks it as published
                    self._out += self.encoder.message(message)
                self.cursor.advance(min(int(message.lsn), self._limit))
            case Message() | Truncate() | Origin() if self.cursor.is_replay:
                self._had_changes |= not isinstance(message, Origin)
            case Message():
                self._had_changes = True
                self._out += self.encoder.message(message)
            case Truncate():
                return self.publish_truncate(message, frame.wal_start)
            case Origin():
                self.encoder.origin(message)
            case _:
                raise ProtocolError(f"pgoutput sent a {type(message).__name__}, which was not asked for")
        return True

    def publish_truncate(self, truncate: Truncate, lsn: int) -> bool:
        """Publishes it for each table that this stream carries. Returns False if the stream must wait."""
        self._had_changes, oids = True, truncate.relation_oids
        while oid := next((oid for oid in oids if oid not in self.encoder.plans), None):
            if not self._resolve(oid):
                return False
        if self.encoder.is_deferring:  # its records could not be taken back if one of these tables paused
            return False
        self._out += self.encoder.truncate(truncate, lsn)
        for oid in oids:
            if oid not in self.encoder.withheld and not self.encoder.skipping:
                if oid in self._store.carried and (order := self.encoder.order_header[header.ORDER]):
                    self._store.apply(oid, transitions.emptied_for_consumers, order.decode())
                self._follower.note_truncate(oid, self._transactions[self._xid][1], self._xid)
        return True
