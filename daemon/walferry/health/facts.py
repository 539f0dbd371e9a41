"""What is known about a pipeline at one moment. A fact that can go out of date carries its age."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from walferry.errors import WalferryError

Phase = Literal["starting", "standby", "snapshotting", "streaming", "retrying", "blocked", "stopping"]
"""What a daemon is doing."""

OutsidePhase = Literal["absent", "unknown"]
"""What a command may find instead: that no daemon streams, or that a server cannot be asked."""

WORKING_PHASES = ("snapshotting", "streaming")
TABLE_STATES = ("streaming", "copying", "sweeping", "moving", "waiting", "incomplete", "stale", "paused")


@dataclass(frozen=True, slots=True)
class TableStatus:
    """One table as an operator sees it."""

    table: str
    topic: str | None
    state: str
    progress: float | None = None
    """How much is copied, while it is being copied."""
    detail: str | None = None
    """What is wrong, or what walferry is doing and why."""
    reason: str | None = None
    """The runbook's name for its fault, if it has one."""
    fix: str | None = None
    paused_lsn: int | None = None
    """The position from which it holds WAL."""
    is_outbox: bool = False
    move: str | None = None
    """Where its move to or from another pipeline stands."""
    last_equal_at: float | None = None
    """When its topic last equalled it, in seconds since 1970: 0 if never, and None without a key."""


@dataclass(frozen=True)
class SlotFacts:
    """What PostgreSQL says of the pipeline's slot."""

    confirmed_lsn: int | None
    restart_lsn: int | None
    safe_bytes: int | None
    """How much more WAL it may hold. None if there is no limit."""
    is_invalidated: bool = False


@dataclass(frozen=True)
class SourceSample:
    """One look at the source's WAL and at the slot."""

    wal_end: int
    slot: SlotFacts | None
    lag_seconds: float | None = None
    age_seconds: float = 0
    unmoved_seconds: float = 0
    """For how long the pipeline had been seen to stay at one position, with WAL waiting beyond it."""


@dataclass(frozen=True)
class Silence:
    """The time since a server last answered, or since one of the daemon's threads last made progress."""

    what: str
    """What to say if it lasts, such as "Kafka does not answer"."""
    seconds: float
    stops_every_table: bool = True


@dataclass(frozen=True)
class OpenTransaction:
    """Someone else's transaction: a session's, which has a pid, or a prepared one, which has a gid.

    One that cannot be ended from here, as on a standby server, is known only by its xid.
    """

    pid: int | None = None
    gid: str | None = None
    xid: int | None = None

    def __str__(self) -> str:
        if self.xid is not None:
            return f"transaction {self.xid}"
        if self.pid is not None:
            return f"pid {self.pid}"
        return "a prepared transaction" if self.gid is None else f"prepared transaction {self.gid}"


@dataclass(frozen=True)
class Wait:
    """Work that cannot go on until something in the source has happened."""

    activity: str
    """What waits, such as "copying"."""
    awaited: str = "open transactions"
    table: str = ""
    transactions: tuple[OpenTransaction, ...] = ()
    fix: str = ""
    """For a wait that has no transaction to end."""
    seconds: float | None = None
    """For how long it has lasted, if that is known."""

    @property
    def is_notable(self) -> bool:
        """Most transactions end within a second, and are not worth reporting."""
        return self.seconds is None or self.seconds >= 1


@dataclass(frozen=True)
class LargeTransaction:
    """A transaction that PostgreSQL sends while it is open, and that waits in the daemon's scratch space."""

    xid: int
    scratch_bytes: int
    seconds: float
    """Since it began to arrive."""
    doubt: str | None = None
    """Why it is not kept, and will be read again if it commits."""


@dataclass(frozen=True)
class Rival:
    """The server process that keeps a daemon from taking the lead, and whom it serves."""

    kind: Literal["leader", "starting", "debezium", "other"]
    pid: int | None

    def __str__(self) -> str:
        process = "a server process" if self.pid is None else f"server process {self.pid}"
        if self.kind == "starting":
            return f"another walferry has taken the lead through {process}, and is not streaming yet"
        whose = {"leader": "another walferry", "debezium": "Debezium", "other": "another program"}[self.kind]
        return f"the slot is in use by {process}, which serves {whose}"


@dataclass(frozen=True, kw_only=True)
class Facts:
    """All that the assessment goes by. The daemon gathers it from its threads, and `status` from servers."""

    phase: Phase | OutsidePhase
    error: WalferryError | None = None
    """What stops every table."""
    faults: Sequence[WalferryError] = ()
    """The faults of single tables."""
    tables: Sequence[TableStatus] = ()
    sample: SourceSample | None = None
    """The latest, unless a later try has failed."""
    unsampled_seconds: float = 0
    """For how long no sample has been taken."""
    sampling_error: WalferryError | None = None
    silences: Sequence[Silence] = ()
    waits: Sequence[Wait] = ()
    large_transactions: Sequence[LargeTransaction] = ()
    rival: Rival | None = None
    is_stuck: bool = False
    """The attempt was told to end long ago, and has not."""
    pause_wal_limit: int | None = None
    copies_pending: int = 0
    sweeps_pending: int = 0
    oldest_sweep_seconds: float = 0
