"""The two roles of a stream: the main one, and one through which paused tables catch up."""

from collections.abc import Collection, Container

from walferry.pipeline.context import Context
from walferry.postgres.visibility import XidSnapshot
from walferry.records import Encoder, Record
from walferry.state import transitions
from walferry.state.table_state import Position


class MainRole:
    """The role of the stream that carries every table that is not paused."""

    def __init__(self, context: Context) -> None:
        self._store, self._batch, self._head = context.store, context.batch, context.head
        start = context.head.position
        self._missed = {
            oid for oid, pause in self._store.paused.items() if pause.position.order != start.order
        }
        self._xids: set[int] = set()
        self._latest_xid: int | None = None

    @property
    def floor(self) -> int:
        return self._head.floor

    @property
    def withheld(self) -> Container[int]:
        return self._store.paused

    def carries(self, oid: int) -> bool:
        return oid not in self._store.paused

    def note_withheld(self, oid: int) -> None:
        self._missed.add(oid)

    def has_missed_changes(self, oid: int) -> bool:
        """If not, a paused table can rejoin without a second stream."""
        return oid in self._missed

    def note_rejoined(self, oid: int) -> None:
        self._missed.discard(oid)

    def begin(self, xid: int, commit_lsn: int) -> None:
        self._latest_xid = xid
        if self._store.copying or self._store.sweeping:  # those from before are waited out by their locks
            self._xids.add(xid)

    def commit(self, commit_time: float) -> None:
        self._batch.commit_times.append(commit_time)

    def send(self, records: list[Record]) -> None:
        self._batch.add_changes(records)

    def note_position(self, position: Position) -> None:
        """The checkpoint's head takes it at each commit."""

    def maybe_invisible_xids(self) -> frozenset[int]:
        """What has been published, the open transaction included, and no snapshot has been seen to see."""
        return frozenset(self._xids if self._latest_xid is None else {*self._xids, self._latest_xid})

    def note_visible(self, snapshot: XidSnapshot) -> None:
        self._xids = snapshot.unseen(self._xids)
        if self._latest_xid is not None and snapshot.sees(self._latest_xid):
            self._latest_xid = None


class CatchUpRole:
    """The role of a stream that carries paused tables. Each skips what it had published before it paused."""

    def __init__(
        self, context: Context, members: Collection[int], encoder: Encoder, event_topics: Collection[str]
    ) -> None:
        store, batch = context.store, context.batch
        self._published = {oid: store.paused[oid].position.order for oid in members}
        self._store, self._batch, self._encoder, self._event_topics = store, batch, encoder, event_topics
        self._commit_lsn = 0
        self.floor = max((store.paused[oid].floor for oid in members), default=0)

    @property
    def withheld(self) -> Container[int]:
        return self

    def __contains__(self, oid: object) -> bool:
        if not isinstance(oid, int) or not self.carries(oid):
            return True
        return (self._commit_lsn, self._encoder.progress) <= self._published[oid]

    @property
    def members(self) -> list[int]:
        return [oid for oid in self._published if self.carries(oid)]

    def carries(self, oid: int) -> bool:
        pause = self._store.paused.get(oid)
        return pause is not None and pause.catching_up and oid in self._published

    def note_withheld(self, oid: int) -> None:
        """The main stream has seen to that change."""

    def begin(self, xid: int, commit_lsn: int) -> None:
        self._commit_lsn = commit_lsn

    def commit(self, commit_time: float) -> None:
        """The main stream has timed this transaction."""

    def send(self, records: list[Record]) -> None:
        self._batch.add([record for record in records if record[0] not in self._event_topics])

    def note_position(self, position: Position) -> None:
        for oid in self.members:
            self._store.apply(oid, transitions.caught_up_to, position)
