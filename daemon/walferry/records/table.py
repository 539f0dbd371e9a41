"""What a record's shape is decided from: a table's columns and their types."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class PgType:
    """A PostgreSQL type. A domain is described by its base type."""

    oid: int
    name: str  # as in pg_type: "int4", "hstore", "_text"
    builtin: bool = True  # a user's type may have a built-in one's name
    kind: str = "b"  # pg_type.typtype: base, enum, composite, range or multirange
    modifier: int = -1  # the column's or the domain's; an array's element has the array's
    element: "PgType | None" = None  # set for arrays
    delimiter: str = ","  # what separates values of this type in an array
    labels: tuple[str, ...] = ()  # an enum's, in order
    schema: str = ""  # of a type that is not built in
    money_parts: tuple["PgType | None", ...] = ()
    """Set if it holds money whose currency does not have two decimal places: its attributes, its element or
    its bounds, with None for each that holds none."""


@dataclass(frozen=True, slots=True)
class Column:
    """A column that PostgreSQL sends."""

    name: str
    type: PgType
    in_identity: bool = False  # PostgreSQL sends it with a delete
    not_null: bool = False
    default: str | None = None  # the expression, as pg_get_expr prints it
    number: int = 0  # its attnum, or 0 where that is not known


@dataclass(frozen=True, slots=True)
class KeyFacts:
    """What decides whether a table's key can be trusted."""

    operations: frozenset[str] = frozenset()  # those that its publications send
    unique: tuple[frozenset[str], ...] = ()  # columns that no two rows share at any moment
    deferrable: tuple[frozenset[str], ...] = ()  # columns that no two rows share at a commit
    partition_identities: tuple[tuple[frozenset[str], tuple[str, ...]], ...] = ()
    """Each replica identity that is neither FULL nor the table's, and the partitions with it, as SQL."""
    unsent_generated: tuple[str, ...] = ()  # of its own replica identity
    can_send_generated: bool = False  # if the publication asks for that
    unsent_partitions: tuple[str, ...] = ()  # unlogged or foreign, so their rows are not in the WAL


class HiddenBy(enum.Enum):
    """What hides a column. Checkpoints store these values."""

    SETTING = "setting"  # one of the four privacy settings
    STEP = "step"  # a `drop` or a `mask` of TRANSFORMS
    KEEP = "keep"  # only a `keep` step that does not name it


@dataclass(frozen=True, slots=True)
class HiddenAs:
    """The name under which the settings hide a column's values, and what hides them there."""

    table: str  # as schema.table
    column: str
    by: HiddenBy = HiddenBy.SETTING

    def __str__(self) -> str:
        return f"{self.table}.{self.column}"


@dataclass(frozen=True, slots=True)
class Hiding:
    """What is hidden in a table beyond the columns that the settings name."""

    hidden_as: Mapping[str, HiddenAs] = field(default_factory=dict)
    """The columns that may hold values which the settings hide under another name."""
    withheld: frozenset[str] = frozenset()
    """Columns that cannot be told from a hidden one in the changes that the slot still holds."""
    warnings: tuple[str, ...] = ()

    def leaves_out(self, column: str) -> bool:
        """Steps go by a field's present name, so a column that is hidden like a step's gets no field."""
        hidden_as = self.hidden_as.get(column)
        return column in self.withheld or (hidden_as is not None and hidden_as.by is not HiddenBy.SETTING)


_NOTHING_HIDDEN = Hiding()


@dataclass(frozen=True, slots=True)
class Table:
    """A table as the stream names it, with the columns that are sent, in their order."""

    oid: int
    schema: str
    name: str
    columns: tuple[Column, ...]
    key: tuple[str, ...] = ()  # the primary key if the identity covers it, else the identity's index
    primary_key: tuple[str, ...] = ()
    unique_key: tuple[str, ...] = ()  # the primary key even if deferrable, else the first unique index
    key_facts: KeyFacts | None = None  # only for a table as the catalog has it today
    hiding: Hiding = field(default=_NOTHING_HIDDEN, compare=False)  # the pipeline's memory, not the catalog's
    is_past: bool = field(default=False, compare=False)  # only an earlier Relation message shows it like this

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"

    def private_name(self, column: str) -> str:
        """The name by which the privacy settings apply to a column."""
        return str(self.hiding.hidden_as.get(column) or f"{self}.{column}")
