"""The main stream together with the one that catches up, and what the slot may be told of both."""

from collections import Counter

from walferry.pipeline.core.context import Context
from walferry.pipeline.servers import Restart
from walferry.pipeline.stream.catch_up import CatchUp
from walferry.pipeline.stream.pause_limits import PauseLimits
from walferry.pipeline.stream.slots import SlotReader
from walferry.pipeline.stream.stream import ChangeStream, MainRole
from walferry.postgres.visibility import XidSnapshot
from walferry.records import EventKind
from walferry.state.table_state import Position

_GAP_SECONDS = 0.02  # a backlog arrives in bursts, and has not ended before the server is quiet for this long
_CHECKS_UNDER_PROTOCOL_1 = 30  # each change of protocol ends the attempt, so it must not happen often


def confirmable(main: int, lowest_paused: int | None) -> int:
    """Both are as Kafka has stored them. The slot is never confirmed past a paused table."""
    return main if lowest_paused is None else min(main, lowest_paused)


class Streams:
    """What the loop sees of the main stream and of the one that catches up."""

    def __init__(
        self,
        context: Context,
        main: ChangeStream[MainRole],
        catch_up: CatchUp,
        limits: PauseLimits,
        slots: SlotReader,
        *,
        initial_wal_end: int,
        postpones_publications: bool,
    ) -> None:
        self._postpones_publications = postpones_publications
        self.main = main
        self._catch_up, self._limits, self._slots = catch_up, limits, slots
        self._clock, self._store, self._batch = context.clock, context.store, context.batch
        self._heartbeat_seconds, self._initial_wal_end = context.settings.heartbeat_seconds, initial_wal_end
        self._heartbeat_at = self._progressed_at = self._clock.monotonic()
        self._lowest_stored = self._store.lowest_paused_lsn()
        self._is_held = False
        self._protocol_2_at = self._heartbeat_at + _CHECKS_UNDER_PROTOCOL_1 * context.settings.check_seconds

    @property
    def is_between_transactions(self) -> bool:
        return self.main.is_between_transactions

    @property
    def is_behind(self) -> bool:
        """Whether more is waiting, or is about to come, so that a commit can as well wait for it."""
        in_backlog = (
            self.main.behind_since is not None
            and self._clock.monotonic() - self._progressed_at < _GAP_SECONDS
        )
        return not self._is_held and (self.main.has_frames or in_backlog)

    @property
    def is_catching_up(self) -> bool:
        return self._catch_up.stream is not None and self._catch_up.stream.has_frames

    @property
    def has_paused_tables(self) -> bool:
        return bool(self._store.paused)

    @property
    def has_moved(self) -> bool:
        return self.main.cursor.lsn > self.main.cursor.stored.lsn

    @property
    def has_caught_up(self) -> bool:
        """With the server as it was when this attempt began."""
        return self.main.cursor.has_reached(self._initial_wal_end)

    @property
    def restart(self) -> Restart | None:
        if self._postpones_publications and self._store.lowest_paused_lsn() is None:
            return Restart()
        if self._slots.needs_protocol_1.is_set() and self.is_between_transactions:
            return Restart(protocol_version=1)
        if self._slots.has_fallen_back and self._may_return_to_protocol_2():
            return Restart(protocol_version=2)
        return self._slots.restart

    @property
    def confirmable(self) -> int:
        return confirmable(self.main.cursor.confirmable, self._lowest_stored)

    def _may_return_to_protocol_2(self) -> bool:
        """What needed protocol 1 was in the WAL when this attempt began. No other work is interrupted."""
        if self._clock.monotonic() < self._protocol_2_at or not self.has_caught_up:
            return False
        is_busy = self._store.copying or self._store.sweeping or self._catch_up.is_busy
        return self.is_between_transactions and not is_busy

    def position(self) -> Position:
        return self.main.position

    def step(self, *, stop_at_commit: bool, hold_main: bool = False) -> bool:
        """Lets each stream publish some changes. Returns False if both are waiting."""
        waits = hold_main or self._catch_up.holds_main_stream
        self._is_held = waits and self.main.is_between_transactions
        progressed = not self._is_held and self.main.step(stop_at_commit=stop_at_commit or waits)
        if progressed:
            self._progressed_at = self._clock.monotonic()
        self._limits.step()
        return (bool(self._store.paused or self._catch_up.is_busy) and self._catch_up.step()) or progressed

    def send_heartbeat(self) -> None:
        is_due = self._heartbeat_seconds and self._clock.monotonic() >= self._heartbeat_at
        if is_due and self.main.can_write(EventKind.HEARTBEAT):
            self._heartbeat_at = self._clock.monotonic() + self._heartbeat_seconds
            self._batch.add(self.main.encoder.heartbeat())

    def note_visible(self, snapshot: XidSnapshot | None) -> None:
        if snapshot:
            self.main.role.note_visible(snapshot)

    def take_counts(self) -> Counter[tuple[str, str]]:
        return Counter(self.main.encoder.take_counts()) + self._catch_up.take_counts()

    def note_stored(self, position: Position) -> None:
        """Kafka has committed this position, and each paused table's."""
        self.main.cursor.store(position)
        self._lowest_stored = self._store.lowest_paused_lsn()

    def confirm(self) -> None:
        self._slots.confirm(lsn := self.confirmable)
        if second := self._catch_up.stream:
            second.receiver.confirmable = lsn  # or the copy of the slot would hold WAL that the slot lets go
