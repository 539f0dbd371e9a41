"""The PostgreSQL type of each field of a row after the steps, and the encoding of its values.

The schema topic carries these descriptions to consumers. A function's arguments are read by them too.
"""

from collections.abc import Sequence

from walferry.records._kernel import Kind
from walferry.records.schema_records import Encoding, TypeRecord
from walferry.records.table import PgType
from walferry.records.transforms.layout import Cell, Part
from walferry.records.types.mapping import TypeMapping
from walferry.records.types.types import TEXT, TypeTable, type_name
from walferry.settings.records import RecordSettings

_TEXT = PgType(25, "text")
_INT2 = PgType(21, "int2")
_PLAIN_TYPES = {
    "string": (_TEXT, Kind.TEXT),
    "boolean": (PgType(16, "bool"), Kind.BOOLEAN),
    "int8": (_INT2, Kind.INTEGER),
    "int16": (_INT2, Kind.INTEGER),
    "int32": (PgType(23, "int4"), Kind.INTEGER),
    "int64": (PgType(20, "int8"), Kind.INTEGER),
    "float": (PgType(700, "float4"), Kind.FLOAT),
    "double": (PgType(701, "float8"), Kind.DOUBLE),
}
_TIMESTAMP = PgType(1114, "timestamp", modifier=3)
_ENCODINGS: dict[Kind, Encoding] = {
    Kind.BOOLEAN: "boolean",
    Kind.INTEGER: "integer",
    Kind.FLOAT: "float",
    Kind.DOUBLE: "float",
    Kind.DECIMAL: "unscaled",
    Kind.BYTEA: "bytes",
    Kind.MOMENT_COUNT: "count",
    Kind.CLOCK_COUNT: "count",
    Kind.ARRAY: "array",
}


class FieldTypes:
    """Describes fields under one pipeline's settings."""

    def __init__(self, settings: RecordSettings) -> None:
        self._settings = settings
        self._known_types = TypeTable(settings.model_copy(update={"unknown_types": "drop"}))

    def describe(self, field: Part, cell_types: Sequence[PgType]) -> TypeRecord:
        """`cell_types` has the type of each column and then of each computed cell, by position."""
        cell, schema = field.value, field.schema
        if not isinstance(cell, Cell) and schema.logical:  # the timestamp of `add-null`
            return self._type(_TIMESTAMP, TypeMapping(schema, Kind.MOMENT_COUNT, 1000))
        # A cast, a mask and a constant are just text or a number, whatever the column was.
        if not isinstance(cell, Cell) or (cell.conversions and schema.type in _PLAIN_TYPES):
            pg_type, kind = _PLAIN_TYPES[schema.type]
            return self._type(pg_type, TypeMapping(schema, kind))
        is_replaced = cell.column.mask is not None or "masked" in cell.mapping.schema.parameters
        return self._type(_TEXT if is_replaced else cell_types[cell.column.position], cell.mapping)

    def _type(self, pg_type: PgType, mapping: TypeMapping) -> TypeRecord:
        element = None
        if pg_type.element and type_name(pg_type) not in ("int2vector", "oidvector"):
            element = self._type(pg_type.element, mapping.element or TEXT)
        return TypeRecord(
            name=pg_type.name,
            builtin=pg_type.builtin,
            kind=pg_type.kind,
            modifier=pg_type.modifier,
            delimiter=pg_type.delimiter,
            labels=pg_type.labels,
            known=bool(type_name(pg_type)),
            encoding=self._encoding(pg_type, mapping),
            scale=mapping.scale,
            element=element,
            schema_name=pg_type.schema,
        )

    def _encoding(self, pg_type: PgType, mapping: TypeMapping) -> Encoding:
        name, settings = type_name(pg_type), self._settings
        if mapping.kind in _ENCODINGS:
            return _ENCODINGS[mapping.kind]
        if mapping.kind == Kind.VERBATIM:
            kind = mapping.schema.type
            return "map" if kind == "map" else "struct" if kind == "struct" else "embedded"
        if name == "bytea" or (settings.unknown_types == "bytes" and not self._known_types.mapping(pg_type)):
            return settings.binary_mode
        if name in ("numeric", "money") and mapping.specials:
            return "string-named"
        if name == "hstore" and settings.hstore_mode == "json":
            return "json"
        return "string-z" if name in ("date", "time", "timestamp") and mapping.schema.name else "string"
