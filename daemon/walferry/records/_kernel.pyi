import enum
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar, final

from walferry.records.plans.plan import Plan, Record
from walferry.records.table import Table

_Buffer = TypeVar("_Buffer", bound=bytes | bytearray | memoryview)

class Kind(enum.IntEnum):
    """The kernel's routine that writes a value."""

    TEXT = ...
    VERBATIM = ...
    BOOLEAN = ...
    INTEGER = ...
    FLOAT = ...
    DOUBLE = ...
    DECIMAL = ...
    BYTEA = ...
    MOMENT_TEXT = ...
    ZONED_TEXT = ...
    MOMENT_COUNT = ...
    CLOCK_COUNT = ...
    ARRAY = ...

class Field(enum.IntEnum):
    """What fills a gap in a template."""

    LSN = ...
    XID = ...
    COMMIT_MS = ...
    COMMIT_US = ...
    COMMIT_NS = ...
    NOW_MS = ...
    NOW_US = ...
    NOW_NS = ...
    ORIGIN_LSN = ...
    TOTAL_ORDER = ...
    TABLE_ORDER = ...
    SEQUENCE = ...
    TRANSACTION_ID = ...
    ORIGIN = ...
    BEFORE = ...
    AFTER = ...
    MESSAGE_START = ...
    MESSAGE_END = ...

class Dialect(enum.IntEnum):
    """The encoding that a template or a converter writes."""

    JSON = ...
    AVRO = ...
    PROTOBUF = ...
    PLAIN = ...

class Variant(enum.IntEnum):
    """A kind of key or record, which has a template of its own."""

    KEY = ...
    KEY_HEADER = ...
    READ = ...
    CREATE = ...
    UPDATE = ...
    UPDATE_WITH_BEFORE = ...
    DELETE = ...
    TRUNCATE = ...
    SWEEP_DELETE = ...
    COPY_TRUNCATE = ...

class Digest(enum.IntEnum):
    """The digests that are no hash of a row's values."""

    PRESENT = ...
    UNREADABLE = ...

def json_string(text: bytes) -> bytes: ...
def json_float(text: bytes) -> bytes: ...
def twos_complement(number: int) -> bytes: ...

@final
class Converter:
    """Writes one column's values in one format, from PostgreSQL's text."""
    def __init__(
        self,
        label: str,
        kind: Kind,
        *,
        dialect: Dialect,
        scale: int,
        prepare: Callable[[bytes], bytes] | None,
        specials: dict[bytes, bytes | None] | None,
        element: Converter | None,
        delimiter: int,
        nests: bool,
        holds_nulls: bool,
        element_tag: bytes,
        present: bytes,
        null: bytes,
        unsent: bytes,
        unavailable: bytes,
    ) -> None: ...
    def convert(self, text: bytes) -> bytes: ...

@final
class Stamp:
    """Where and when a change was made."""
    def __init__(self, lsn: int) -> None: ...

@final
class Template:
    """A key, a value or a header: constant bytes, with gaps between them."""
    def __init__(
        self,
        dialect: Dialect,
        slots: Iterable[tuple[bytes, Field, bytes, int, Converter | None]],
        ending: bytes,
    ) -> None: ...
    def fill(self, stamp: Stamp, texts: list[bytes | None]) -> bytes: ...

@final
class Epoch:
    """The epoch in the header of each record's order, which all plans share."""

    number: int

@final
class Call:
    """One `compute` or `where` step of a table."""

    def __init__(self, function: Callable[[bytes], object], arguments: Template | None, target: int) -> None:
        """`function` takes what `arguments` writes of a row. Without those, it is never called.

        It gives the text of the cell at the position `target` or, if that is -1, whether the row passes.
        """

@final
class SizeLimit:
    """The largest record that one topic takes. It belongs to the topic, and the topic's plans read it."""

    bytes: int

class Writer:
    """A subclass provides `_layout` and `_oversize` or, if it has no topic, `_event`."""

    epoch: Epoch | None
    """If it is set, each record gets the header of its order, which names `version`."""
    version: bytes
    array_columns: tuple[tuple[int, str, bool], ...]
    """The columns whose bounds go into a header: position, name, and whether the elements are arrays too."""
    def __init__(
        self,
        table: Table,
        topic: str | None,
        *,
        needed_columns: Iterable[str],
        operations: Iterable[str],
        key_columns: Iterable[str] = (),
        tombstones: bool = False,
        trims: bool = False,
        rereads: bool = False,
        moved_by: Iterable[Variant] = ...,
        size_limit: SizeLimit | None = None,
        calls: Iterable[Call] = (),
        computed_names: Iterable[str] = (),
        doubts_old_rows: bool = False,
    ) -> None:
        """An update that changes one of the `moved_by` keys gives a delete and a create.

        With `doubts_old_rows`, a null in an old row may stand for a value that was not sent.
        """
    @property
    def size_limit(self) -> SizeLimit: ...
    @property
    def rereads(self) -> bool:
        """Whether a change that lacks an unchanged TOAST value waits for it."""
    @property
    def topic(self) -> str | None: ...
    def convert(self, lines: list[_Buffer]) -> CopiedRows:
        """Converts the cells in these lines of COPY's text, without the GIL."""
    def copied(self, lines: list[_Buffer], lsn: int, *, limited: bool = True) -> list[Record]:
        """A record for each line of COPY's text that passes `where`. Unless `limited`, of any size."""
    def keys(self, lines: list[_Buffer]) -> list[bytes | None]:
        """The key of each line's row, whether or not that passes."""
    def end_copy(self) -> None:
        """Frees the template of copied rows, which is built again if it is needed."""
    def _rowless(self, variant: Variant, stamp: Stamp) -> list[Record]: ...
    def _swept_old_key(self, key: bytes, lsn: int) -> list[Record]: ...
    def _swept(self, key: bytes, encoded: list[bytes | None], lsn: int) -> list[Record]: ...

@final
class CopiedRows:
    """A chunk of copied rows, converted but for the position at which they land."""
    def __len__(self) -> int: ...
    @property
    def size(self) -> int:
        """The bytes that it holds."""
    def records(self, lsn: int, *, limited: bool = True) -> list[Record]:
        """As `Writer.copied` gives them."""

@final
class RowShape:
    """Where records have their row, and how they show a delete. A path is the names of nested fields."""
    def __init__(
        self,
        placeholders: dict[tuple[str, ...], int],
        *,
        known: Sequence[tuple[str, ...]],
        delete_mark: tuple[tuple[str, ...], int] | None,
        delete_gaps: Sequence[tuple[str, ...]],
        is_envelope: bool,
    ) -> None:
        """`placeholders` has each column's path, with the hash of its placeholder, or zero.

        A field beside a column is a part of the row unless it is `known`. A record is a delete if the field
        of `delete_mark` has that hash, or if it has a null in each of the `delete_gaps`.
        """

def json_hash(text: bytes, *, exact_numbers: bool) -> int:
    """The hash of one field's value, as a `JsonHasher` finds it."""

def binary_hash(wire_type: WireType, encoded: bytes) -> int:
    """The hash of one field's value, as a `BinaryHasher` finds it."""

class RowHasher:
    """Reduces the row in each record's value to a digest."""
    def digests(self, values: Iterable[bytes | None]) -> list[int | None]:
        """As `Plan.digests` gives them."""

@final
class JsonHasher(RowHasher):
    """The hasher of JSON, with or without a schema."""
    def __init__(self, shape: RowShape, *, has_schema: bool, exact_numbers: bool) -> None: ...

@final
class WireType:
    """How an Avro or a Protobuf schema lays out one value."""

    @property
    def parts(self) -> tuple[WireType, ...]: ...
    def __init__(
        self, dialect: Dialect, kind: str, parts: Iterable[WireType] = (), *, name: str = "", number: int = 0
    ) -> None:
        """`kind` is one of the kernel's `WIRE_KINDS`. Only a field has a name, and in Protobuf a number."""

@final
class BinaryHasher(RowHasher):
    """The hasher of Avro and Protobuf."""
    def __init__(
        self, shape: RowShape, *, header_size: int, type_for: Callable[[bytes], WireType | None]
    ) -> None:
        """`type_for` gives the type of the records with some header, or None for another format's."""

@final
class BucketBuffers:
    """Keys and their digests, sorted into buckets and packed to be stored on disk."""
    def __init__(self, bits: int, shift: int) -> None:
        """A key's bucket is chosen by `bits` bits of its hash, after the lowest `shift`."""
    @property
    def size(self) -> int:
        """In bytes."""
    def add(self, keys: Iterable[bytes], digests: Iterable[int | None]) -> None: ...
    def take(self) -> Iterator[tuple[int, bytes]]:
        """Empties each bucket that has keys, and gives its number and its packed contents."""

def pack_frames(frames: list[memoryview], start: int) -> tuple[int, int, bytes]:
    """Packs a streamed change and the rows of the same subtransaction that follow it, without their xids.

    Gives the index of the next frame, that xid, and the packed frames.
    """

def unpack_frames(packed: bytes) -> list[memoryview]: ...
def unpack_bucket(packed: bytes) -> dict[bytes, int | None]:
    """The last digest of each key."""

def numbered_rows(
    lines: list[memoryview], columns: tuple[str, ...]
) -> list[tuple[int, dict[str, bytes | None]]]:
    """Splits lines of COPY's text format, each of which holds a number and then the values of `columns`."""

@final
class Incomplete:
    """A change that waits for its unchanged TOAST values, or for its turn."""
    @property
    def plan(self) -> Plan: ...
    @property
    def xid(self) -> int: ...
    @property
    def columns(self) -> tuple[str, ...]:
        """Those whose values are missing."""
    @property
    def identity(self) -> tuple[bytes, ...]:
        """PostgreSQL's text of the new row's `table.key` columns."""
    @property
    def progress(self) -> tuple[int, int]:
        """The encoder's `progress` just before this change."""
    @property
    def opens(self) -> bool:
        """Whether the record before it is the BEGIN that this change gave rise to."""
    def complete(self, values: dict[str, bytes | None]) -> list[Record]:
        """A column that `values` lacks gets the placeholder."""

def parse_begin(frame: _Buffer) -> tuple[int, int, int]:
    """The commit's LSN, its time in microseconds since 1970, and the transaction's id."""

def parse_commit(frame: _Buffer) -> tuple[int, float]:
    """The transaction's end LSN, and how many seconds after its commit the server sent this."""

class RowEncoder:
    """A subclass provides `_opening`."""

    _stamp: Stamp
    _events_by_table: dict[str, int] | None
    _skipping: bool
    _opened: bool
    _muted: Container[int]
    def __init__(self, *, numbered: bool, like_debezium: bool, defers: bool) -> None:
        """If it `defers`, an outbox's change and one that cannot be converted become an Incomplete too."""
    def use_plan(self, oid: int, plan: Plan | None, *, whole_rows: bool = False) -> None:
        """None drops the relation's changes. With `whole_rows`, they wait for any unchanged TOAST value."""
    def forget_plan(self, oid: int) -> None: ...
    def resume(
        self,
        *,
        floor: int = 0,
        known_from: int = 0,
        withheld: Container[int] = (),
        is_deferring: bool = False,
    ) -> None:
        """Says how the stream stands, before a run of frames.

        A change whose LSN is not above `floor` is published with `floor + 1`. It is lifted above the
        earlier changes of its key too. Another encoder may have published those that committed up to
        `known_from`, so any commit up to there counts as one of them.
        """
    @property
    def plans(self) -> Mapping[int, Plan | None]: ...
    @property
    def withheld(self) -> Container[int]:
        """Relations whose changes are counted in their transaction, but give no records."""
    @property
    def is_deferring(self) -> bool:
        """Whether an earlier change waits. Every later change then becomes an Incomplete as well."""
    @property
    def progress(self) -> tuple[int, int]:
        """The LSN of this transaction's last change, and its count among those at that LSN."""
    def take_counts(self) -> dict[tuple[str, str], int]:
        """Streamed records by table and op, since the last call."""
    def count(self, completed: Incomplete) -> None:
        """Adds a deferred change to the counts, once its records are published."""
    def rows(self, frames: list[_Buffer], start: int, out: list[Record | Incomplete]) -> int:
        """Converts frames from `start`. Returns the index of the first that is no row of a planned table."""
    def transactions(
        self, frames: list[_Buffer], start: int, out: list[Record | Incomplete]
    ) -> tuple[list[tuple[int, float]], range]:
        """Like `rows`, but where rows are followed by a Commit and a Begin, it may go on past those.

        Returns the commit LSN and time of each transaction that it has ended, and the indexes of the rows
        that it has converted since. Those that it begins have nothing `done` or `muted`.
        """
    def begin(
        self,
        xid: int,
        commit_lsn: int,
        commit_micros: int,
        *,
        commit_before: int = 0,
        done: tuple[int, int] | None = None,
        muted: Container[int] = (),
    ) -> None:
        """Changes up to `done`, a former `progress`, and those of `muted` relations give no records.

        `commit_micros` counts from 1970. `commit_before` is the LSN of the stream's previous commit.
        """
    def next_ordinal(self) -> None: ...
    def _ordered(self, record: Record, epoch: Epoch, stamp: Stamp, step: int) -> Record: ...
    def _ordered_first(self, record: Record, epoch: Epoch) -> Record: ...
    def _set_origin(self, name: bytes, lsn: int, skipping: bool) -> None: ...
    def _end(self, end_lsn: int) -> None: ...
    def _advance(self, lsn: int, out: list[Record]) -> bool: ...
    def _number(self, label: str, new: bool, out: list[Record]) -> None: ...
    def _tally_truncate(self, label: str) -> None: ...
