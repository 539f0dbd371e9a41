"""What the checkpoint holds for one table. This is a stored format, and each value is immutable.

`state/transitions.py` has every way in which one state leads to another.
"""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, TypeAdapter

from walferry.check_schedule import LastCheck
from walferry.errors import GapError, SetupError, UnpublishableError, WalferryError
from walferry.fixes import Command, Fix, commands_of, parts_of
from walferry.postgres.listings import Listing
from walferry.replication.copying import TIDS_IN_A_PAGE
from walferry.state.table_definition import TableDefinition

_NEVER_CHECKED = LastCheck()
_KINDS = {kind.exit_code: kind for kind in (SetupError, GapError, UnpublishableError)}


class Position(BaseModel, frozen=True):
    """Everything that committed before `lsn` is published, and the first part of one more if `done`."""

    lsn: int
    commit_lsn: int = 0
    """With `commit_time`: the last transaction that had changes. It tells this history from another."""
    commit_time: float = 0
    done: tuple[int, int] | None = None
    """If that transaction is unfinished: its last published row's LSN, and the count at that LSN."""
    commit_before: int = 0
    """If it is unfinished: the LSN of the commit before it, above which its other changes are lifted."""

    @property
    def order(self) -> tuple[int, tuple[int, int]]:
        """A change is published if its commit's LSN and its place in the transaction are not above this."""
        return (self.commit_lsn, self.done) if self.done else (self.lsn, (0, 0))


class LeafCopy(BaseModel, frozen=True):
    """How far the copy of one leaf has come."""

    filenode: int | None = None
    pages: int = 0
    landed: tuple[tuple[int, int], ...] = ()
    """The ranges of tuple ids that are published, in order. Each excludes its end."""

    @property
    def end(self) -> int:
        return self.pages * TIDS_IN_A_PAGE


class Copy(BaseModel, frozen=True):
    """How far a table's unfinished copy has come."""

    leaves: dict[int, LeafCopy]
    """Those that are unfinished."""
    leaf_count: int
    where: str | None = None
    rows: int = 0

    @property
    def ratio(self) -> float:
        begun = sum(
            (min(stop, leaf.end) - start) / leaf.end
            for leaf in self.leaves.values()
            for start, stop in leaf.landed
            if leaf.pages
        )
        return (self.leaf_count - len(self.leaves) + begun) / max(self.leaf_count, 1)


class Overlap(BaseModel, frozen=True):
    """Until the table's position is at `until`, the stream carries changes that its copy saw too."""

    until: int
    muted: bool = False
    """Those changes are dropped, as the table has no key to fold a repeat."""
    snapshot: tuple[int, frozenset[int]] | None = None
    """Which they are. On a standby, they are all that commit before `until`."""


class Fault(BaseModel, frozen=True):
    """An error that lasts, stored so that commands can show it."""

    what: str
    why: str = ""
    fix: str = ""
    fix_parts: tuple[str | Command, ...] = ()
    """The same fix, with its commands set apart. Release 0.2.0 stored only the text."""
    reason: str
    exit_code: int

    @classmethod
    def of(cls, error: WalferryError) -> Self:
        return cls(
            what=error.what,
            why=error.why,
            fix=error.fix,
            fix_parts=parts_of(error.fix) if commands_of(error.fix) else (),
            reason=error.reason,
            exit_code=error.exit_code,
        )

    def error(self, table: str = "") -> WalferryError:
        kind = _KINDS[self.exit_code]
        fix = Fix(*self.fix_parts) if self.fix_parts else self.fix
        return kind(self.what, why=self.why, fix=fix, reason=self.reason, table=table)


Cause = Literal["request", "discard", "resumed", "fault", "lock", "copy", "topic"]


class Pause(BaseModel, frozen=True):
    """The main stream passes over this table, whose changes wait in the slot."""

    cause: Cause
    position: Position
    """How far the table is published. The slot is not confirmed past it, unless `discarded`."""
    topics: frozenset[str]
    """Those that its waiting changes may go to. No other table may write to them meanwhile."""
    floor: int
    """The highest position that one of its copied rows or swept keys may carry."""
    witnessed: bool = True
    """False once the publications have changed, since a replay then sends other transactions."""
    catching_up: bool = False
    taken_from: int = 0
    """The table's former pipeline has published the changes that commit before this position."""
    given_up: str | None = None
    """Why the daemon discarded its history, if no request did."""
    resumes_by_itself: bool = False
    """Its history is discarded, and it rejoins as soon as its fault allows that."""
    first_xid: int | None = 0
    """For an outbox, the lowest id of a transaction that was passed over. It is 0 if that is not known."""

    @property
    def published(self) -> Position:
        """How far the table is published, by this pipeline or by the one that it has come from."""
        return max(self.position, Position(lsn=self.taken_from), key=lambda each: each.order)

    @property
    def holds_topics(self) -> bool:
        """Whether its waiting changes must reach their topics before any other table's records."""
        return self.cause not in ("copy", "discard")

    @property
    def discarded(self) -> bool:
        return self.cause == "discard"


class UnexplainedFile(BaseModel, frozen=True):
    """A new file, which is all that a TRUNCATE leaves in the catalog, and all that some DDL does.

    If the stream has no TRUNCATE of the table between the two positions, its topic may differ from it.
    """

    since: int
    until: int
    why: str
    first_xid: int | None = None
    """A TRUNCATE by an earlier transaction than this does not account for the file."""


class InheritedRecords(BaseModel, frozen=True):
    """What a topic already held when its table was first carried, and where the pipeline then stood."""

    topic_id: str
    ends: tuple[int, ...]
    """The end offset of each partition."""
    epoch: int
    lsn: int


class SharedListing(BaseModel, frozen=True):
    """Proof that several publications listed a table at once.

    Each of them sends the whole of every transaction from `lsn` on, and none had lost the table before.
    """

    timeline: int
    lsn: int
    listings: frozenset[Listing]


class Move(BaseModel, frozen=True):
    """A table's way from one pipeline to another. `pipeline/schema/moves.py` has the rules."""

    stage: Literal["offered", "leaving", "released", "waiting", "arriving"]
    """The first three are the giver's, and the last two the taker's."""
    pipeline: str
    """The other one."""
    topic: str
    publications: tuple[str, ...] = ()
    """Those of the giver that still list the table."""
    cut: int | None = None
    """The giver publishes the changes that commit before this position, and the taker the rest."""
    floor: int = 0
    """The highest position that one of the giver's records may carry."""
    shortfall: str | None = None
    """Why the topic may not equal the table at the cut."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TableState:
    """A table's definition, its unfinished work, and its pause or fault."""

    definition: TableDefinition
    generation: int = 0
    """It rises whenever what was read for a copy so far may no longer land."""
    copying: Copy | None = None
    overlap: Overlap | None = None
    sweep: Literal["keys", "values"] | None = None
    keeps_keys: bool = False
    """The comparison is only to republish rows, since truncates are meant to leave their keys."""
    relocating: bool = False
    """Records that lie outside their keys' partitions are to be deleted, before the copy."""
    why: str | None = None
    """What called for the unfinished copy or sweep."""
    is_cancelled: bool = False
    """A copy or a sweep was cancelled, and no whole copy or repair has been asked for since."""
    given_up: str | None = None
    """The error at which the last copy with a condition ended."""
    stale: str | None = None
    """What made the topic differ from the table, where the settings forbid mending that."""
    suspicion: UnexplainedFile | None = None
    truncated_at: int = 0
    """The commit of the last TRUNCATE that was streamed."""
    truncated_by: int = 0
    """The id of that transaction."""
    named_at: int = 0
    """From this position on, every look has found the table carried, and under its present name."""
    truncated_order: str = ""
    """The order of the last TRUNCATE under CONSUMER_METADATA. A consumer has forgotten all earlier rows."""
    doubt: str | None = None
    """Why nothing vouches that the topic equals the table, although the settings ask for no work."""
    copies: int = 0
    """How many whole copies have been asked for. Release 0.2.0 did not count them."""
    last_check: LastCheck = _NEVER_CHECKED
    equal_at: float | None = None
    """When its topic was last found to equal it, or was made to, in seconds since 1970."""
    difference: str | None = None
    """What its last regular check found, if that was a difference."""
    misplaced: int = 0
    """How many records outside their keys' partitions can mislead a plain consumer. Ours passes over them."""
    misplaced_keys: frozenset[int] | None = frozenset()
    """The checksums of the rows that had such a record at the last check, or None if they were too many."""
    resent_keys: frozenset[int] = frozenset()
    """Those of the check before. The unfinished repair publishes those rows too."""
    work_is_check: bool = False
    """Its unfinished work covers every row, and so counts as a check once it ends."""
    lost_from_xid: int | None = None
    """An outbox has rejoined without its events from this transaction on, and they are yet to be named."""
    lost_events: str | None = None
    """The condition that finds an outbox's discarded events, until a copy is asked for with it."""
    inherited: InheritedRecords | None = None
    shared_listing: SharedListing | None = None
    move: Move | None = None
    former_topic: str | None = None
    fault: Fault | None = None
    """Without a pause, it stops only the table's copy or sweep."""
    pause: Pause | None = None
    whole_from: int | None = None
    """From this position on, the topic equals the table. None while it does not."""
    gone_at: int | None = None
    """It is no longer published, and is forgotten once its position is here."""

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def incomplete(self) -> str | None:
        """Why the last copy or repair did not finish, in an operator's words."""
        if self.is_cancelled:
            return f"cancelled, and then {self.given_up}" if self.given_up else "cancelled"
        return self.given_up

    @property
    def owns_topic(self) -> bool:
        """Whether it keeps other pipelines from its topic."""
        return not (self.move and self.move.stage in ("released", "waiting"))

    @property
    def had_misplaced(self) -> bool:
        """Whether the last check found misplaced records, which the next must follow up."""
        return bool(self.misplaced) or self.misplaced_keys != frozenset()

    @property
    def has_work(self) -> bool:
        return bool(self.copying or self.sweep or self.relocating)


STATE_JSON = TypeAdapter(TableState)
