"""How far one stream has come, and what may be confirmed. No I/O.

PostgreSQL forgets what we confirm, so a position is confirmed only once a checkpoint at or past it is
durable in Kafka. The slot is then never ahead of the checkpoint, but it can be behind: a confirmation
gets lost, or a crash sets the slot back. Starting at the checkpoint would skip that stretch unseen, and
a database restored from a backup would have other transactions there. So the stream starts earlier, at
the last published transaction, and nothing is confirmed until the replay has matched the checkpoint.
"""

from walferry.errors import GapError
from walferry.fixes import RESET
from walferry.protocol import LSN
from walferry.state.table_state import Position

Progress = tuple[int, int]
NOT_BEGUN: Progress = (0, 0)


class StreamPosition:
    """How far one stream has been read, and how much of that Kafka has stored."""

    def __init__(self, checkpoint: Position, slot_lsn: int, *, same_publications: bool = True) -> None:
        self.initial = self.stored = checkpoint
        self.lsn = checkpoint.lsn
        """Everything that committed before it has been handed on. It only rises."""
        self.is_replay = False
        """The open transaction was published whole by an earlier attempt."""
        self.last_commit_lsn = checkpoint.commit_before if checkpoint.done else checkpoint.commit_lsn
        """That of the last transaction that has been handed on whole. It only rises."""
        self._last = (checkpoint.commit_lsn, checkpoint.commit_time)
        self._done = checkpoint.done
        self._open: tuple[int, float] | None = None
        # Other publications send other transactions, so their replay would prove nothing.
        self._awaiting_last = same_publications and checkpoint.commit_lsn >= slot_lsn
        earliest = max(slot_lsn, checkpoint.commit_lsn) if same_publications else checkpoint.lsn
        self.start_lsn = self._streamed = min(earliest, checkpoint.lsn)

    @property
    def in_transaction(self) -> bool:
        return self._open is not None

    @property
    def confirmable(self) -> int:
        """Zero confirms nothing."""
        return self.stored.lsn if self.has_reached(self.stored.lsn) else 0

    def has_reached(self, lsn: int) -> bool:
        return not self._awaiting_last and self._streamed >= max(lsn, self.stored.lsn)

    def begin(self, commit_lsn: int, commit_time: float) -> Progress | None:
        """Gives how much of this transaction an earlier attempt published, if it was a part."""
        self._open = (commit_lsn, commit_time)
        self.is_replay = commit_lsn < self.lsn
        if self._awaiting_last and commit_lsn >= self._last[0]:
            if self._open != self._last:
                raise self._diverged()
            self._awaiting_last = False
        return self._done if self._open == self._last else None

    def commit(self, end_lsn: int, *, had_changes: bool) -> None:
        transaction, self._open = self._open, None
        if had_changes and transaction:
            if self.is_replay and transaction != self._last:
                raise self._diverged()
            self._last, self._done = transaction, None
        if transaction:
            self.last_commit_lsn = max(self.last_commit_lsn, transaction[0])
        self.advance(end_lsn)

    def advance(self, lsn: int) -> None:
        """The server has sent all that committed before `lsn`. Inside a transaction, we lack its rest."""
        if self._open is not None:
            return
        if lsn > self._last[0]:
            if self._awaiting_last:
                raise self._diverged()
            self._done = None
        self._streamed = max(self._streamed, lsn)
        self.lsn = max(self.lsn, lsn)

    def position(self, progress: Progress) -> Position:
        """What a commit would store now. `progress` is the encoder's, in the open transaction."""
        last, done = self._last, self._done
        if self._open and not self.is_replay and progress != NOT_BEGUN:
            last, done = self._open, progress
        before = self.last_commit_lsn if done else 0
        return Position(
            lsn=self.lsn, commit_lsn=last[0], commit_time=last[1], done=done, commit_before=before
        )

    def store(self, position: Position) -> None:
        """Kafka has committed it."""
        self.stored = position

    def _diverged(self) -> GapError:
        return GapError(
            f"the database's history before {LSN(self.stored.lsn)} is not the one that was published",
            why="It was probably restored from a backup, and the topics hold changes that it has lost.",
            fix=RESET,
            reason="history_differs",
        )
