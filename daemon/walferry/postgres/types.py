"""The catalog's types, with all that each is made of. This is the only walk of `pg_type`.

It also resolves the types that were dropped before their changes were streamed.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from psycopg import postgres
from psycopg.rows import class_row

from walferry.postgres.connections import Connection
from walferry.protocol import Type
from walferry.records.table import PgType

MONEY_OID = 790

_TEXT = PgType(25, "text")

# PostgreSQL 13 has no multiranges, and so no column for them.
_PARTS = """array_remove(
    ARRAY[typbasetype, typelem]
    || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0)
    || ARRAY(SELECT rngsubtype FROM pg_range r
             WHERE typtype IN ('r', 'm') AND t.oid IN (rngtypid, (to_jsonb(r) ->> 'rngmultitypid')::oid)),
    0::oid)"""
_MEMBER_XMINS = """ARRAY(
    SELECT xmin::text FROM pg_enum WHERE enumtypid = t.oid
    UNION ALL SELECT xmin::text FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 ORDER BY 1)"""
_VERSION = f"t.xmin || ':' || hashtextextended({_MEMBER_XMINS}::text, 0)"
# With joins, the planner would scan pg_type, which has two rows for each table.
_TYPES = f"""
    WITH RECURSIVE needed (oid) AS (
        SELECT unnest(%s::oid[])
        UNION SELECT unnest((SELECT {_PARTS} FROM pg_type t WHERE t.oid = n.oid)) FROM needed n
    )
    SELECT oid, typname AS name, (SELECT nspname FROM pg_namespace WHERE oid = typnamespace) AS schema,
           typtype::text AS kind, typbasetype AS base, typtypmod AS modifier, typdelim::text AS delimiter,
           CASE WHEN typoutput = 'pg_catalog.array_out'::regproc THEN typelem END AS element,
           ARRAY(SELECT ARRAY[oid::text, enumlabel::text, xmin::text] FROM pg_enum
                 WHERE enumtypid = t.oid ORDER BY enumsortorder) AS labels,
           typrelid AS relation_oid,
           ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 ORDER BY attnum)
               AS attributes,
           ARRAY(SELECT attname::text FROM pg_attribute
                 WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum) AS fields,
           {_PARTS} AS parts, {_VERSION} AS version, t.xmin::text = ALL({_MEMBER_XMINS}) AS is_pristine
    FROM pg_type t WHERE oid = ANY(ARRAY(TABLE needed))
"""


class CatalogType(NamedTuple):
    """One row of `pg_type`, with its labels or its attributes."""

    oid: int
    name: str
    schema: str
    kind: str
    base: int = 0  # a domain's
    modifier: int = -1  # a domain's
    delimiter: str = ","
    element: int | None = None
    labels: Sequence[Sequence[str]] = ()  # an enum's, in order: each one's oid, text and xmin
    relation_oid: int = 0  # of the table or the composite type whose row it is
    attributes: Sequence[int] = ()  # the type of each in that row, or 0 for one that was dropped
    fields: Sequence[str] = ()  # the names of those that are left
    parts: Sequence[int] = ()  # the types that it is directly made of
    version: str = ""  # it changes with any DDL on the type
    is_pristine: bool = True  # no label or attribute was added or altered after it was created


class RowType(NamedTuple):
    """A table's row, or a composite type."""

    relation_oid: int
    name: str  # with its schema
    fields: Sequence[str]


class Types:
    """Some of the catalog's types, and all that those are made of, as of one moment."""

    def __init__(
        self, rows: Iterable[CatalogType], money_modifier: int, announced: Mapping[int, Type]
    ) -> None:
        self._rows = {row.oid: row for row in rows}
        self._money_modifier, self._announced = money_modifier, announced
        self._resolved: dict[tuple[int, int], PgType] = {}

    def __contains__(self, oid: int) -> bool:
        return oid in self._rows

    def __getitem__(self, oid: int) -> CatalogType:
        return self._rows[oid]

    def within(self, oid: int) -> Iterator[CatalogType]:
        """The type, and those in it at any depth. PostgreSQL lets no type contain itself."""
        yield self._rows[oid]
        for part in set(self._rows[oid].parts):
            yield from self.within(part)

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
        builtin = row.schema == "pg_catalog"
        labels, schema = tuple(label for _, label, _ in row.labels), "" if builtin else row.schema
        return PgType(
            oid,
            row.name,
            builtin,
            row.kind,
            modifier,
            element,
            row.delimiter,
            labels,
            schema,
            self._money_parts(row),
        )

    def _money_parts(self, row: CatalogType) -> tuple[PgType | None, ...]:
        if self._money_modifier == -1:
            return ()
        oids = row.attributes if row.kind == "c" else row.parts
        parts = (self.resolve(oid, -1) for oid in oids if oid)
        found = tuple(part if part.oid == MONEY_OID or part.money_parts else None for part in parts)
        return found if any(found) else ()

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


def read_types(connection: Connection, oids: Iterable[int], announced: Mapping[int, Type] = {}) -> Types:
    """`announced` is what the stream has said of these types, for any that the catalog no longer has."""
    rows = connection.cursor(row_factory=class_row(CatalogType)).execute(_TYPES, [list(set(oids))]).fetchall()
    has_money = any(row.oid == MONEY_OID for row in rows)
    return Types(rows, money_modifier(connection) if has_money else -1, announced)


def type_versions(connection: Connection, oids: Collection[int]) -> dict[int, str]:
    """What `CatalogType.version` would be now, for those that still exist."""
    query = f"SELECT oid, {_VERSION} FROM pg_type t WHERE oid = ANY(%s::oid[])"
    return dict(connection.execute(query, [list(oids)]).fetchall()) if oids else {}


def row_types(connection: Connection, oids: Collection[int]) -> dict[int, list[RowType]]:
    """The rows that a value of each type can hold, at any depth. A type that was dropped is left out."""
    if not oids:
        return {}
    types = read_types(connection, oids)
    return {
        oid: [
            RowType(each.relation_oid, f"{each.schema}.{each.name}", each.fields)
            for each in types.within(oid)
            if each.relation_oid
        ]
        for oid in oids
        if oid in types
    }


def money_modifier(connection: Connection) -> int:
    """The decimal places that psql shows for `money`, as a type modifier: -1 stands for the usual two."""
    with connection.transaction(force_rollback=True):
        connection.execute("SET LOCAL lc_monetary TO DEFAULT")
        [(places,)] = connection.execute("SELECT scale(1::money::numeric)")
    return -1 if places == 2 else int(places)
