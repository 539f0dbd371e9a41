"""Resolving type oids, also of types that were dropped before their changes were streamed."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from psycopg import postgres
from psycopg.rows import class_row

from walferry.postgres.connections import Connection
from walferry.postgres.money import MONEY_OID, money_modifier
from walferry.protocol import Type
from walferry.records.table import PgType

_TEXT = PgType(25, "text")

# With joins, the planner would scan pg_type, which has two rows for each table.
_TYPES = """
    WITH RECURSIVE needed (oid) AS (
        SELECT unnest(%s::oid[])
        UNION SELECT unnest((SELECT ARRAY[typbasetype, typelem] FROM pg_type WHERE oid = n.oid)) FROM needed n
    )
    SELECT oid, typname AS name, typnamespace = 'pg_catalog'::regnamespace AS builtin,
           (SELECT nspname FROM pg_namespace WHERE oid = typnamespace) AS schema,
           typtype::text AS kind, typbasetype AS base, typtypmod AS modifier, typdelim::text AS delimiter,
           CASE WHEN typoutput = 'pg_catalog.array_out'::regproc THEN typelem END AS element,
           ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder) AS labels
    FROM pg_type t WHERE oid = ANY(ARRAY(TABLE needed))
"""


class _Row(NamedTuple):
    oid: int
    name: str
    builtin: bool
    schema: str
    kind: str
    base: int
    modifier: int
    delimiter: str
    element: int | None
    labels: list[str]


class Types:
    def __init__(
        self, connection: Connection, oids: Iterable[int], announced: Mapping[int, Type] | None = None
    ) -> None:
        rows = connection.cursor(row_factory=class_row(_Row)).execute(_TYPES, [list(set(oids))])
        self._rows = {row.oid: row for row in rows}
        self._money_modifier = money_modifier(connection) if MONEY_OID in self._rows else -1
        self._announced = announced or {}
        self._resolved: dict[tuple[int, int], PgType] = {}

    def resolve(self, oid: int, modifier: int) -> PgType:
        if (oid, modifier) not in self._resolved:
            self._resolved[oid, modifier] = self._resolve(oid, modifier)
        return self._resolved[oid, modifier]

    def _resolve(self, oid: int, modifier: int) -> PgType:
        row = self._rows.get(oid)
        if row is None:
            return self._dropped(oid, modifier)
        if row.kind == "d":
            return self.resolve(row.base, row.modifier)
        modifier = self._money_modifier if oid == MONEY_OID else modifier
        element = None if row.element is None else self.resolve(row.element, modifier)
        labels, schema = tuple(row.labels), "" if row.builtin else row.schema
        return PgType(oid, row.name, row.builtin, row.kind, modifier, element, row.delimiter, labels, schema)

    def _dropped(self, oid: int, modifier: int) -> PgType:
        """The stream gave only a name: for a domain, that of its base type."""
        announced = self._announced[oid]
        is_array = announced.name.startswith("_")
        builtin = announced.namespace in ("", "pg_catalog")
        known = postgres.types.get(announced.name.removeprefix("_")) if builtin else None
        if known is None:
            return PgType(oid, announced.name, builtin=False, element=_TEXT if is_array else None)
        base = PgType(known.oid, known.name, modifier=modifier, delimiter=known.delimiter)
        return PgType(known.array_oid, announced.name, modifier=modifier, element=base) if is_array else base
