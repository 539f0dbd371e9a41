"""The tables and composite types whose rows a value of a type can hold."""

from collections.abc import Collection
from typing import NamedTuple

from walferry.postgres.connections import Connection

# PostgreSQL 13 has no multiranges, and so no column for them.
_FIELDS = """
    WITH RECURSIVE within (outermost, oid) AS (
        SELECT oid, oid FROM unnest(%s::oid[]) AS oid
        UNION SELECT outermost, unnest((
            SELECT ARRAY[typbasetype, typelem]
                   || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0)
                   || ARRAY(SELECT rngsubtype FROM pg_range r
                            WHERE t.oid IN (rngtypid, (to_jsonb(r) ->> 'rngmultitypid')::oid))
            FROM pg_type t WHERE t.oid = w.oid)) FROM within w
    )
    SELECT outermost, typrelid, nspname || '.' || typname, ARRAY(
               SELECT attname::text FROM pg_attribute
               WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped)
    FROM within JOIN pg_type t USING (oid) JOIN pg_namespace n ON n.oid = typnamespace
"""


class RowType(NamedTuple):
    """A table's row, or a composite type."""

    relation_oid: int
    name: str  # with its schema
    fields: list[str]


def row_types(connection: Connection, type_oids: Collection[int]) -> dict[int, list[RowType]]:
    """At any depth of arrays, domains, ranges and composites. A type that was dropped is left out."""
    found: dict[int, list[RowType]] = {}
    if not type_oids:
        return found
    for oid, relation_oid, name, fields in connection.execute(_FIELDS, [list(type_oids)]):
        rows = found.setdefault(oid, [])
        if relation_oid:
            rows.append(RowType(relation_oid, name, fields))
    return found
