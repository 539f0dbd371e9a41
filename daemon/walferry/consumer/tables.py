"""A table as its records show it: its name, its key, and each published column with its PostgreSQL type."""

from dataclasses import dataclass, field
from typing import Literal

from walferry.records.reading.values import VECTORS, BoundedList, array_text, vector_text
from walferry.records.schema_records import TableRecord, TypeRecord

TypeKind = Literal["base", "enum", "composite", "range", "multirange", "array"]

_KINDS: dict[str, TypeKind] = {"e": "enum", "c": "composite", "r": "range", "m": "multirange"}
_VARLENA_HEADER = 4  # PostgreSQL adds it to the modifiers of numeric, char and varchar
_WITH_A_NUMBER = ("time", "timetz", "timestamp", "timestamptz", "bit", "varbit", *VECTORS, "sparsevec")
_ANY_INTERVAL_PRECISION = 0xFFFF
_POSTGIS_DIMENSIONS = ("", "M", "Z", "ZM")
_POSTGIS_SHAPES = (
    *("Geometry", "Point", "LineString", "Polygon", "MultiPoint", "MultiLineString", "MultiPolygon"),
    *("GeometryCollection", "CircularString", "CompoundCurve", "CurvePolygon", "MultiCurve"),
    *("MultiSurface", "PolyhedralSurface", "Triangle", "Tin"),
)


@dataclass(frozen=True, slots=True)
class ColumnType:
    """A column's PostgreSQL type.

    A domain is described by its base type, and a hashed or masked column is `text`.
    """

    name: str
    """As in pg_type, such as `int4`. An array has its element's name with `[]`."""
    sql: str
    """The type as SQL writes it, with modifiers and any quotes, but no schema: `numeric(10,2)[]`."""
    builtin: bool = True
    kind: TypeKind = "base"
    element: "ColumnType | None" = None
    labels: tuple[str, ...] = ()
    """The labels of an enum, in order."""
    precision: int | None = None
    """The precision of a numeric, if it declares one. `scale` is then set too."""
    scale: int | None = None
    _delimiter: str = field(default=",", repr=False)
    schema: str = ""
    """The schema of a type that is not built in, if it is known. An array's element has it."""


@dataclass(frozen=True, slots=True)
class ColumnSchema:
    """A published column."""

    number: int
    """It stays through a rename or a change of type. That of a field which a step adds is negative."""
    name: str
    type: ColumnType

    def text(self, value: object) -> str:
        """What PostgreSQL accepts as input for a value of this column. The value must not be None."""
        return _text(self.type, value)


def _text(kind: ColumnType, value: object) -> str:
    element = kind.element
    if element is None or not isinstance(value, list):
        return vector_text(value)
    bounds = f"{value.bounds}=" if isinstance(value, BoundedList) else ""
    if element.element:  # a domain over an array: each item is a whole array, and not a further dimension
        value = [None if item is None else _text(element, item) for item in value]
    return bounds + array_text(value, element._delimiter, of_vectors=element.name in VECTORS)


@dataclass(frozen=True, slots=True)
class TableSchema:
    """A table's name, published columns and key. `str` gives `schema.name`."""

    id: int
    """The table's oid, which stays the same when it is renamed."""
    schema: str
    name: str
    columns: tuple[ColumnSchema, ...]
    key: tuple[str, ...]
    """The names of the key's columns. A keyless table has none."""
    topic: str
    is_guess: bool = field(default=False, compare=False)
    """The table was altered again before the daemon saw it like this, so the numbers are inferred."""

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"


def table_schema(oid: int, record: TableRecord, *, is_guess: bool) -> TableSchema:
    columns = tuple(ColumnSchema(each.number, each.name, _column_type(each.type)) for each in record.columns)
    return TableSchema(oid, record.schema_name, record.name, columns, record.key, record.topic, is_guess)


def numeric_modifiers(record: TypeRecord) -> tuple[int, int] | tuple[None, None]:
    if not (record.known and record.name == "numeric" and record.modifier >= _VARLENA_HEADER):
        return None, None
    precision, packed_scale = divmod(record.modifier - _VARLENA_HEADER, 1 << 16)
    return precision, ((packed_scale & 0x7FF) ^ 0x400) - 0x400  # eleven bits, signed


def _column_type(record: TypeRecord) -> ColumnType:
    if record.element:
        element = _column_type(record.element)
        return ColumnType(f"{element.name}[]", f"{element.sql}[]", element.builtin, "array", element)
    precision, scale = numeric_modifiers(record)
    kind = _KINDS.get(record.kind, "base")
    return ColumnType(
        record.name,
        _sql(record),
        record.builtin,
        kind,
        None,
        record.labels,
        precision,
        scale,
        record.delimiter,
        record.schema_name,
    )


def _sql(record: TypeRecord) -> str:
    name, modifier = record.name, record.modifier
    # Without quotes, `char` and `bit` would mean a length of one.
    if not record.known or name == "char" or (name == "bit" and modifier < 0):
        return '"' + name.replace('"', '""') + '"'
    if modifier < 0:
        return name
    if name == "numeric":
        return "numeric({},{})".format(*numeric_modifiers(record))
    if name in ("varchar", "bpchar"):
        return f"{name}({modifier - _VARLENA_HEADER})"
    if name in ("geometry", "geography"):
        shape = _POSTGIS_SHAPES[modifier >> 2 & 0xF] + _POSTGIS_DIMENSIONS[modifier & 3]
        return f"{name}({shape},{modifier >> 8 & 0xFFFFF})"
    if name == "interval" and modifier & _ANY_INTERVAL_PRECISION != _ANY_INTERVAL_PRECISION:
        return f"interval({modifier & _ANY_INTERVAL_PRECISION})"
    return f"{name}({modifier})" if name in _WITH_A_NUMBER else name
