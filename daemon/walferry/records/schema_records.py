"""What the schema topic holds under CONSUMER_METADATA. Each record is JSON, and this is a stored format.

A record's key is `<oid>:<version>:<pipeline>` for a definition. In place of the version, it has `dropped` for
the end of a table, and `truncated` for a TRUNCATE. Release 0.2.0 wrote no pipeline.
"""

from typing import Literal

from pydantic import BaseModel

FORMAT = 1
FORMAT_WITH_KEY_FIELDS = 2
"""A consumer of release 0.2.0 would misread such a table's keys, and refuses this number."""

Encoding = Literal[
    "boolean",
    "integer",
    "float",
    "string",  # PostgreSQL's own text; for a date, a time or an interval, ISO 8601
    "string-z",  # ISO 8601 with a Z, for a type that has no time zone
    "string-named",  # a number, with Debezium's names for NaN and the infinities
    "bytes",
    "hex",
    "base64",
    "base64-url-safe",
    "unscaled",  # two's complement bytes, with `scale` decimal places
    "count",  # of units that are `scale` microseconds long
    "json",  # an hstore as a string of JSON
    "embedded",
    "array",
    "map",
    "struct",
]


class TypeRecord(BaseModel, frozen=True):
    """A PostgreSQL type, and how its values are written."""

    name: str
    builtin: bool
    kind: str
    modifier: int
    delimiter: str
    labels: tuple[str, ...]
    known: bool
    """Whether walferry knows it by this name. A user's type may have a built-in one's."""
    encoding: Encoding
    scale: int
    element: "TypeRecord | None"
    schema_name: str = ""
    """Empty for a built-in type, for one that was dropped, and in a definition of release 0.2.0."""


class ColumnRecord(BaseModel, frozen=True):
    """A published column."""

    number: int
    """Zero if the table was altered again before walferry could look it up. Negative for a step's field."""
    name: str
    type: TypeRecord
    placeholder: str
    """What stands for an unavailable value of this column, as JSON."""


class TableRecord(BaseModel, frozen=True):
    """A table's definition: all that is needed to read its records."""

    schema_name: str
    name: str
    topic: str
    columns: tuple[ColumnRecord, ...]
    key: tuple[str, ...]
    key_fields: tuple[str, ...] = ()
    """What a record's key calls those columns, if a step has given them other names there than in the row."""
    key_form: str
    """A digest that differs between two definitions whose keys cannot be told to be the same row's."""
    tag: tuple[str, str] | None
    """The field and the value that tell its keys from others in a shared topic."""
    has_old_rows: bool
    value_format: str
    key_format: str
    flat: bool
    caveat: str
    """Why its topic can differ from the table, however much of it is read."""


class TruncateRecord(BaseModel, frozen=True):
    """Where a TRUNCATE stands in its transaction. The compacted topic of a keyed table cannot hold it."""

    ordinal: int
    microseconds: int
    headers_from: int
    """The checkpoint's, which tells this history of the pipeline from one before a reset."""


class SchemaRecord(BaseModel, frozen=True):
    """A definition if it has a `table`, a TRUNCATE if it has a `truncate`, and else the end of a table."""

    format: int = FORMAT
    pipeline: str = ""
    """Pipelines that have one TOPIC_PREFIX share the topic."""
    oid: int
    version: str
    """What the header of each record that uses it says. It is empty for a dropped table."""
    epoch: int
    lsn: int
    """It holds from here, or from the first record that uses it, if that is earlier."""
    past: bool
    """The table had already changed again, so it holds only for the records that use it."""
    table: TableRecord | None
    truncate: TruncateRecord | None = None
