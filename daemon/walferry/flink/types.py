"""The Flink type of each published column.

Flink's own types hold less than PostgreSQL's: none has NaN or infinity as a decimal or a date, an array has
one dimension, its JSON reader drops the fraction of a TIME, and it turns a number that overflows a DECIMAL
into NULL. So such a column is a STRING, which keeps the record's own text. A user who knows that a column
holds only ordinary values can ask for its native type, with which any other value fails the job.
"""

from typing import NamedTuple

from walferry.errors import SetupError
from walferry.records import PgType
from walferry.records._kernel import Kind
from walferry.records.plans.columns import Published
from walferry.records.types import losses
from walferry.records.types.mapping import TypeMapping
from walferry.records.types.types import precision_and_scale, type_name

STRING = "STRING"

_MOST_DECIMAL_DIGITS = 38
_MONEY_WHOLE_DIGITS = 19
_SCALARS = {
    "boolean": "BOOLEAN",
    "int16": "INT",
    "int32": "INT",
    "int64": "BIGINT",
    "float": "FLOAT",
    "double": "DOUBLE",
    "bytes": "BYTES",
    "string": STRING,
}
_MOMENTS = {"date": "DATE", "timestamp": "TIMESTAMP(6)", "timestamptz": "TIMESTAMP_LTZ(6)"}
_UNITS = {1: "microseconds", 1000: "milliseconds", 86_400_000_000: "days"}


class FlinkType(NamedTuple):
    """A type as Flink SQL writes it, and what a reader of the declaration should know about it."""

    sql: str
    note: str = ""


def flink_type(label: str, column: Published, pg_type: PgType, *, is_key: bool, is_native: bool) -> FlinkType:
    """Raises SetupError if the settings write the column `label` in a form that loses values."""
    mapping = column.mapping
    if column.hidden:
        return FlinkType(_SCALARS.get(mapping.schema.type, STRING))
    _check_form(label, mapping, pg_type)
    if mapping.kind in (Kind.MOMENT_COUNT, Kind.CLOCK_COUNT):
        start = "1970" if mapping.kind == Kind.MOMENT_COUNT else "midnight"
        return FlinkType(_SCALARS[mapping.schema.type], f"{_UNITS[mapping.scale]} since {start}")
    if is_key and (mapping.element or mapping.schema.type in ("float", "double")):
        return FlinkType(STRING, "Iceberg takes no float or array as a key")
    if mapping.element and not pg_type.element:  # a vector, which always has one dimension
        return FlinkType(f"ARRAY<{_SCALARS[mapping.element.schema.type]}>")
    native = _native_type(mapping, pg_type)
    if native is None:
        return FlinkType(_SCALARS.get(mapping.schema.type, STRING))
    if is_native:
        return FlinkType(native)
    return FlinkType(STRING, f"{native} under --native")


def _native_type(mapping: TypeMapping, pg_type: PgType) -> str | None:
    """The type that holds a column's ordinary values exactly, if the column can have others too."""
    name = type_name(pg_type)
    if mapping.element and pg_type.element:
        # Flink would read an inner array as `false`, without an error.
        if mapping.element.schema.type not in _SCALARS or mapping.element.kind == Kind.BOOLEAN:
            return None
        return f"ARRAY<{_SCALARS[mapping.element.schema.type]}>"
    if mapping.kind == Kind.MOMENT_TEXT or name == "timestamptz":
        return _MOMENTS[name]
    if mapping.schema.type != "string":
        return None
    if name == "money":
        places = max(pg_type.modifier, 2)
        return f"DECIMAL({_MONEY_WHOLE_DIGITS + places}, {places})"
    if name == "numeric":
        precision, scale = precision_and_scale(pg_type.modifier)
        if precision is not None and precision <= _MOST_DECIMAL_DIGITS:
            return f"DECIMAL({precision}, {scale})"
    return None


def _check_form(label: str, mapping: TypeMapping, pg_type: PgType) -> None:
    if mapping.is_embedded:
        raise SetupError(
            f"column {label} is published as embedded JSON, whose numbers Flink would round",
            fix="set WALFERRY_JSON_MODE=string",
        )
    if type_name(pg_type) in ("numeric", "money") and mapping.schema.type in ("bytes", "struct"):
        raise SetupError(
            f"column {label} is published as unscaled bytes, which Flink cannot read as a number",
            fix="set WALFERRY_DECIMAL_MODE=string",
        )
    if not mapping.holds_nulls:
        raise SetupError(
            f"column {label} is published as null whenever its array holds a NULL",
            fix="set WALFERRY_ARRAY_MODE=text",
        )
    for loss in mapping.losses:
        if loss is not losses.ARRAY_BOUNDS:  # the default records leave them out too
            raise SetupError(f"the records of column {label} cannot show {loss.what}", fix=loss.fix)
    if mapping.element and pg_type.element:
        _check_form(label, mapping.element, pg_type.element)
