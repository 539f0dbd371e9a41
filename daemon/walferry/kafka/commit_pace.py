"""The timing of a producer's transactions, fitted to how far away Kafka is. No I/O.

A commit takes four round trips: Kafka registers the partitions, stores the records, stores the checkpoint,
and ends the transaction. No record can leave during the first. So the changes that arrive meanwhile can still
join the transaction, and need not wait for the next. That is free only if they go to the same partitions,
since another one takes a second registration. After that has happened, none may join for a while.
"""

from collections import deque

_TIMED_COMMITS = 8
# The broker needs a moment to end a transaction. Starting the next one too soon costs a back-off of 20 ms.
_REST_SECONDS = 0.003
_FAR_SECONDS = 0.004  # a shorter round trip is not worth another turn of the loop
_COMMITS_AFTER_A_MISS = 100


class CommitPace:
    """What one producer has learnt from its commits. Its times are those of the monotonic clock."""

    def __init__(self) -> None:
        self._round_trips: deque[float] = deque(maxlen=_TIMED_COMMITS)
        self._began_at = self._committed_at = 0.0
        self._was_brief = False
        self._commits_until_joining = 0

    @property
    def round_trip_seconds(self) -> float:
        """The least that Kafka has lately taken to answer a request of a commit."""
        return min(self._round_trips, default=0)

    @property
    def rested_at(self) -> float:
        """When the next transaction may begin. The time that requests are on their way is rest too."""
        return self._committed_at + _REST_SECONDS - self.round_trip_seconds / 2

    @property
    def lets_changes_join(self) -> bool:
        """Not after a long transaction, as in a backlog, where a round trip makes no difference."""
        return self._was_brief and self.round_trip_seconds >= _FAR_SECONDS and not self._commits_until_joining

    @property
    def registered_at(self) -> float:
        """When the partitions of the open transaction's first records should be registered."""
        return self._began_at + self.round_trip_seconds

    def note_begin(self, now: float) -> None:
        self._began_at = now

    def note_round_trip(self, seconds: float) -> None:
        self._round_trips.append(seconds)

    def note_commit(self, started: float, ended: float, *, missed: bool) -> None:
        """It `missed` if a change that joined it went to another partition."""
        self._committed_at = ended
        self._was_brief = started - self._began_at < 2 * self.round_trip_seconds
        remaining = max(0, self._commits_until_joining - 1)
        self._commits_until_joining = _COMMITS_AFTER_A_MISS if missed else remaining
