"""The interface that every plan offers to the pipeline, and the context that plans share."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from walferry.errors import shown
from walferry.records._kernel import CopiedRows, Digest, SizeLimit, Stamp, Writer
from walferry.records.formats.framing import Format
from walferry.records.plans.columns import Published
from walferry.records.plans.topics import Route
from walferry.records.table import Table
from walferry.records.transforms.layout import FunctionCall
from walferry.records.types.types import TypeTable
from walferry.settings.records import RecordSettings

Record = tuple[str, bytes | None, bytes | None, list[tuple[str, bytes]] | None]
"""Topic, key, value and headers."""


class TimedHeader(tuple[str, bytes]):
    """A header that also carries the record's Kafka timestamp, if it is the record's first header.

    Few records have a time of their own, so this saves adding a field to every `Record`.
    """

    milliseconds: int


class PlanKind(enum.Enum):
    """What a table's changes become."""

    TABLE = enum.auto()
    """Records of its rows, in one topic that is known in advance."""
    OUTBOX = enum.auto()
    """Events, in topics that its rows choose. The step `topic from` makes an outbox of a table too."""
    SKIPPED = enum.auto()
    """Nothing, because of a `skip` step."""


class _Unavailable(enum.Enum):
    """The type of UNAVAILABLE."""

    UNAVAILABLE = "unavailable"


UNAVAILABLE = _Unavailable.UNAVAILABLE
"""Stands in `Plan.row` for a column that holds the placeholder."""

PRESENT = int(Digest.PRESENT)
"""The digest of a row whose values are not compared, such as one with a placeholder. It equals any row's."""

UNREADABLE = int(Digest.UNREADABLE)
"""The digest of a record in another format."""


class SizeLimits:
    """Each topic's limit. Whoever opens a topic sets it, before or after the topic's tables are planned."""

    def __init__(self) -> None:
        self._limits: WeakValueDictionary[str, SizeLimit] = WeakValueDictionary()

    def of(self, topic: str) -> SizeLimit:
        """It is remembered for as long as a caller holds it."""
        return self._limits.setdefault(topic, SizeLimit())


@dataclass(frozen=True, slots=True)
class Context:
    """What all the plans of a pipeline share."""

    settings: RecordSettings
    database: str
    types: TypeTable
    formats: Mapping[str, Format]
    size_limits: SizeLimits = field(default_factory=SizeLimits)

    @property
    def key_format(self) -> Format:
        return self.formats[self.settings.key_format]

    @property
    def value_format(self) -> Format:
        return self.formats[self.settings.format]


class Plan(Writer):
    """Turns one table's rows into records. Several threads may use one plan.

    Once the planner has returned it, nothing changes it. It builds its templates and readers when they are
    first needed, and two threads that do so at once get equal ones.
    """

    kind: ClassVar[PlanKind]
    table: Table
    key: tuple[str, ...] = ()
    route: Route | None = None
    warnings: tuple[str, ...] = ()
    key_may_repeat = False
    """Whether rows can share a key. Deleting one may then remove the record of another that still exists."""
    incomparable = ""
    """Why the topic is not meant to equal the table, and so is not verified. Empty if it is."""
    key_steps: tuple[str, ...] = ()
    """The steps of TRANSFORMS that shape its keys."""
    value_steps: tuple[str, ...] = ()
    """The steps of TRANSFORMS that shape its values."""
    matched_steps: frozenset[tuple[str, str]] = frozenset()
    """`(step, "")` for each step that applies to the table, and `(step, field)` for each field it found."""
    function_calls: tuple[FunctionCall, ...] = ()
    """Its `compute` and `where` steps, in order."""

    @property
    def is_filtered(self) -> bool:
        """Whether a row's values decide if it belongs in the topic, because of a `where` step."""
        return any(call.column is None for call in self.function_calls)

    def keepable_fields(self, reread: Iterable[str]) -> list[str]:
        """The fields of these unchanged columns, whose values a consumer has from the row's last record."""
        return []

    @property
    def outbox(self) -> bool:
        return self.kind is PlanKind.OUTBOX

    @property
    def key_schema(self) -> str:
        """The schema that a key carries or names by its id, if any. A key's bytes change with it."""
        return ""

    @property
    def published(self) -> tuple[Published, ...]:
        """The columns that a row's record holds, or that a function takes."""
        return ()

    def prepare(self) -> None:
        """Raises SchemaNeeded while a schema of the plan's records must be registered first."""

    def truncated(self, lsn: int) -> list[Record]:
        """The truncate record with which a keyless table's topic is emptied before it is copied again."""
        return []

    def streamed_truncate(self, stamp: Stamp) -> list[Record]:
        return []

    @property
    def records_truncates(self) -> bool:
        return False

    def deleted(self, key: bytes, lsn: int) -> list[Record]:
        """The records with which a sweep deletes a key that it found in the topic."""
        return []

    @property
    def shares_topic(self) -> bool:
        return self.route is not None and self.route.tag is not None

    def owns(self, key: bytes) -> bool:
        """False for another table's key in a shared topic."""
        return True

    def row(self, value: bytes | None) -> dict[str, object] | None:
        """The row in a record's value, without nulls, or None for a delete. Equal rows have equal reprs."""
        raise ValueError(self.incomparable)

    def digests(self, values: Iterable[bytes | None]) -> list[int | None]:
        """A hash of each record's row, or None where it leaves no row. It holds within this process only."""
        return [UNREADABLE for _ in values]

    def show_key(self, key: bytes) -> str:
        return shown(key.decode(errors="backslashreplace"))


class SkippedPlan(Plan):
    """The plan of a table that a `skip` step matches. It has no topic, and gives no record."""

    kind = PlanKind.SKIPPED
    incomparable = "WALFERRY_TRANSFORMS skips it"

    def __init__(self, table: Table, matched_steps: frozenset[tuple[str, str]]) -> None:
        self.table, self.matched_steps = table, matched_steps
        self.warnings = (
            f"WALFERRY_TRANSFORMS skips table {table}; add it to WALFERRY_EXCLUDE_TABLES to spare reading it",
        )
        super().__init__(table, None, needed_columns=(), operations=())

    def convert(self, lines: list[Any]) -> CopiedRows:
        return super().convert([])
