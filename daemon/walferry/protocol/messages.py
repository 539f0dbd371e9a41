"""The messages of pgoutput, protocol versions 1 to 4, under the names in PostgreSQL's manual.

Where `xid` is optional, it is set only inside a streamed transaction, and names the subtransaction
that made the change.
"""

import enum
from dataclasses import dataclass
from datetime import datetime
from typing import Final, TypeAlias

from walferry.protocol.lsn import LSN


class Unchanged(enum.Enum):
    """The type of `UNCHANGED`."""

    UNCHANGED = "unchanged"

    def __repr__(self) -> str:
        return self.name


UNCHANGED: Final = Unchanged.UNCHANGED
"""Marks a TOASTed value that the server did not send, because the update did not change it."""

Row: TypeAlias = tuple[str | bytes | Unchanged | None, ...]
"""One value for each column of the relation: text format as `str`, binary as `bytes`, null as `None`."""


@dataclass(frozen=True, slots=True)
class Begin:
    """Opens a transaction, whose commit is at `final_lsn`."""

    final_lsn: LSN
    commit_time: datetime
    xid: int


@dataclass(frozen=True, slots=True)
class Commit:
    """`end_lsn` is the position to confirm once the transaction is safe."""

    commit_lsn: LSN
    end_lsn: LSN
    commit_time: datetime


@dataclass(frozen=True, slots=True)
class Origin:
    """The transaction was replayed from another server, where it committed at `commit_lsn`."""

    commit_lsn: LSN
    name: str


@dataclass(frozen=True, slots=True)
class RelationColumn:
    """A column of a `Relation`. `is_key` says that it is in the replica identity."""

    name: str
    type_oid: int
    type_modifier: int
    is_key: bool


@dataclass(frozen=True, slots=True)
class Relation:
    """`replica_identity` is as in pg_class: `d` default, `n` nothing, `f` full or `i` index."""

    oid: int
    namespace: str
    name: str
    replica_identity: str
    columns: tuple[RelationColumn, ...]
    xid: int | None = None


@dataclass(frozen=True, slots=True)
class Type:
    """A type that is not built in. For a domain, the names are those of its base type."""

    oid: int
    namespace: str
    name: str
    xid: int | None = None


@dataclass(frozen=True, slots=True)
class Insert:
    """An inserted row."""

    relation_oid: int
    new: Row
    xid: int | None = None


@dataclass(frozen=True, slots=True)
class Update:
    """An updated row. `old` is set under REPLICA IDENTITY FULL.

    Otherwise `key` is set if the key changed or is TOASTed.
    """

    relation_oid: int
    new: Row
    key: Row | None = None
    old: Row | None = None
    xid: int | None = None


@dataclass(frozen=True, slots=True)
class Delete:
    """A deleted row. `old` is set under REPLICA IDENTITY FULL.

    Otherwise `key` is set, with None for the columns outside the replica identity.
    """

    relation_oid: int
    key: Row | None = None
    old: Row | None = None
    xid: int | None = None


@dataclass(frozen=True, slots=True)
class Truncate:
    """One TRUNCATE statement, with every published table that it emptied."""

    relation_oids: tuple[int, ...]
    cascade: bool
    restart_identity: bool
    xid: int | None = None


@dataclass(frozen=True, slots=True)
class Message:
    """What `pg_logical_emit_message` wrote."""

    transactional: bool
    lsn: LSN
    prefix: str
    content: bytes
    xid: int | None = None


@dataclass(frozen=True, slots=True)
class StreamStart:
    """Opens a block of changes from a transaction that is still in progress."""

    xid: int
    first_segment: bool


@dataclass(frozen=True, slots=True)
class StreamStop:
    """Closes the block of changes that a `StreamStart` opened."""


@dataclass(frozen=True, slots=True)
class StreamCommit:
    """Commits a transaction whose changes were streamed while it was in progress."""

    xid: int
    commit_lsn: LSN
    end_lsn: LSN
    commit_time: datetime


@dataclass(frozen=True, slots=True)
class StreamAbort:
    """Undoes subtransaction `subxid`, or the whole transaction if that equals `xid`.

    The position and the time come only with `streaming = parallel`.
    """

    xid: int
    subxid: int
    abort_lsn: LSN | None = None
    abort_time: datetime | None = None


@dataclass(frozen=True, slots=True)
class BeginPrepare:
    """Opens a transaction that was prepared for a two-phase commit under the name `gid`."""

    prepare_lsn: LSN
    end_lsn: LSN
    prepare_time: datetime
    xid: int
    gid: str


@dataclass(frozen=True, slots=True)
class Prepare:
    """Closes the changes that a `BeginPrepare` opened. They are not committed yet."""

    prepare_lsn: LSN
    end_lsn: LSN
    prepare_time: datetime
    xid: int
    gid: str


@dataclass(frozen=True, slots=True)
class StreamPrepare:
    """Prepares a transaction whose changes were streamed while it was in progress."""

    prepare_lsn: LSN
    end_lsn: LSN
    prepare_time: datetime
    xid: int
    gid: str


@dataclass(frozen=True, slots=True)
class CommitPrepared:
    """Commits the transaction that was prepared under the name `gid`."""

    commit_lsn: LSN
    end_lsn: LSN
    commit_time: datetime
    xid: int
    gid: str


@dataclass(frozen=True, slots=True)
class RollbackPrepared:
    """Undoes the transaction that was prepared under the name `gid`."""

    prepare_end_lsn: LSN
    end_lsn: LSN
    prepare_time: datetime
    rollback_time: datetime
    xid: int
    gid: str


PgoutputMessage: TypeAlias = (
    Begin
    | Commit
    | Origin
    | Relation
    | Type
    | Insert
    | Update
    | Delete
    | Truncate
    | Message
    | StreamStart
    | StreamStop
    | StreamCommit
    | StreamAbort
    | BeginPrepare
    | Prepare
    | StreamPrepare
    | CommitPrepared
    | RollbackPrepared
)
