"""Decides whether the target can follow a new definition by altering its table. No I/O.

The source may have converted a column with any expression, and the daemon publishes again only the rows whose
records differ. So a cast in the target could give a wrong value that nothing would ever correct. The mirror
therefore alters a table only where that cannot change a value, and otherwise reloads it from its topic.

A frozen table misses its part of each transaction. So a table is frozen only if it cannot hold the new rows.
"""

import math
import re

from walferry.consumer import ColumnSchema, TableSchema
from walferry.mirror.model.shapes import TargetColumn, TargetTable, key_numbers

_INTEGER_BYTES = {"int2": 2, "int4": 4, "int8": 8}
_TEXT = re.compile(r"text|varchar(?:\((\d+)\))?")
_NUMERIC = re.compile(r"numeric\((\d+),(-?\d+)\)")


def reason_to_freeze(before: TargetTable, table: TableSchema) -> str | None:
    """Why the table cannot be altered to match this definition, or None if it can."""
    if before.key != key_numbers(table):
        return "its key changed"
    old = {column.number: column for column in before.columns}
    for column in table.columns:
        earlier = old.get(column.number)
        if earlier and not has_same_type(earlier, column) and not is_wider(earlier, column):
            return f"column {column.name} has another type"
    return None


def reason_to_reload(before: TargetTable, table: TableSchema) -> str | None:
    """Why a column may not have its topic's values once the table has been altered, or None if all will.

    A guess that only adds or drops columns moves no value. If it drops one wrongly, that one comes again.
    """
    old = {column.number: column for column in before.columns}
    last_number = max([before.last_number, *old])
    for column in table.columns:
        earlier = old.get(column.number)
        if earlier is None and column.number <= last_number:
            return f"column {column.name} is published again"
        if earlier and table.is_guess and earlier.source_name != column.name:
            return f"column {column.name} is only guessed to be the former {earlier.source_name}"
    return None


def has_same_type(earlier: TargetColumn, column: ColumnSchema) -> bool:
    """Whether the type that was chosen for the column in the target still holds."""
    schema = type_schema(column)
    if earlier.source_type != column.type.sql:
        return False
    if earlier.source_type_schema is not None or not schema:
        return schema in ("", earlier.source_type_schema)
    # Release 0.2.0 took a type of that name from any schema. One that is made of others may round a value.
    is_text = earlier.type in ("text", "text[]", "VARCHAR", "VARCHAR[]")
    is_in_schema = earlier.type.replace('"', "").startswith(schema.replace('"', "") + ".")
    return is_text or is_in_schema or (column.type.element or column.type).kind in ("base", "enum")


def type_schema(column: ColumnSchema) -> str:
    return (column.type.element or column.type).schema


def is_wider(earlier: TargetColumn, column: ColumnSchema) -> bool:
    """Whether the new type holds every value of the old one, and writes it alike."""
    old, new = earlier.source_type, column.type.sql
    if old.endswith("[]") and new.endswith("[]"):
        old, new = old.removesuffix("[]"), new.removesuffix("[]")
    if old in _INTEGER_BYTES and new in _INTEGER_BYTES:
        return _INTEGER_BYTES[old] <= _INTEGER_BYTES[new]
    old_text, new_text = _TEXT.fullmatch(old), _TEXT.fullmatch(new)
    if old_text and new_text:
        return float(old_text[1] or math.inf) <= float(new_text[1] or math.inf)
    old_numeric, new_numeric = _NUMERIC.fullmatch(old), _NUMERIC.fullmatch(new)
    if old_numeric and new_numeric:
        return old_numeric[2] == new_numeric[2] and int(old_numeric[1]) <= int(new_numeric[1])
    return False
