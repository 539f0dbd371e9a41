"""Works out which tables, columns and rows a set of publications sends. The result is the *copy plan*.

`pg_publication_tables` would be the obvious source. But it answers for one publication at a time, disagrees
with the stream about generated columns on PostgreSQL 15, and waits for a lock on every table. So this module
reads the catalogs, and applies pgoutput's own rules to each table or partition that stores rows.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import psycopg
from psycopg.rows import class_row, tuple_row

from walferry.replication.syntax import publication_names
from walferry.sharing import shared


class PublicationError(Exception):
    """The publications are missing, or the server would refuse to stream them together."""


@dataclass(frozen=True, slots=True)
class Leaf:
    """A table that stores rows: a published table itself, or one of its partitions."""

    oid: int
    schema: str
    name: str
    filenode: int
    memberships: frozenset[str]
    """Ids of the catalog rows that publish it. If one is unchanged, it has been published without a gap."""


@dataclass(frozen=True, slots=True)
class PublishedTable:
    """A table under the name that the stream uses for it."""

    oid: int
    schema: str
    name: str
    columns: tuple[str, ...]
    row_filter: str | None
    operations: frozenset[str]


class GeneratedColumn(NamedTuple):
    """A generated column that the stream does not send."""

    name: str
    is_stored: bool


@dataclass(frozen=True, slots=True)
class PlannedTable(PublishedTable):
    """A published table, with the details that copying it needs. Not part of the public library."""

    has_column_list: bool
    leaves: tuple[Leaf, ...]
    publications: tuple[str, ...] = ()
    """Those that decide its columns."""
    unsent_columns: tuple[GeneratedColumn, ...] = ()
    """Empty under a column list, which leaves columns out on purpose."""
    schema_xmins: tuple[tuple[int, str], ...] = ()
    """For each table through whose schema it is published: its oid, and the `xmin` of the row in `pg_depend`
    that ties it to that schema. Only SET SCHEMA writes that row, whereas GRANT also writes `pg_class`."""

    def public(self) -> PublishedTable:
        return PublishedTable(*(getattr(self, field.name) for field in fields(PublishedTable)))


class _Publication(NamedTuple):
    """A row of pg_publication."""

    oid: int
    name: str
    all_tables: bool
    via_root: bool
    generated_columns: bool
    operations: list[str]


class _Relation(NamedTuple):
    """A table or a partition, as pg_class and pg_inherits show it."""

    oid: int
    schema_oid: int
    schema: str
    name: str
    filenode: int
    is_leaf: bool
    parent: int | None
    attachment: str | None
    attribute_count: int


class _Listing(NamedTuple):
    """The catalog row through which a publication includes a relation, with its filter and columns."""

    catalog_row: int
    row_filter: str | None = None
    columns: list[int] | None = None


class _Route(NamedTuple):
    """How one publication sends one leaf."""

    publication: _Publication
    level: int  # how far up the partition tree the name comes from
    membership: str
    listed: _Relation  # the leaf or the ancestor that the publication includes


_PUBLICATIONS = """
    SELECT oid, pubname AS name, puballtables AS all_tables, pubviaroot AS via_root,
           coalesce(pg_catalog.to_jsonb(p) ->> 'pubgencols' = 's', false) AS generated_columns,
           pg_catalog.array_remove(
               ARRAY[CASE WHEN pubinsert THEN 'insert' END, CASE WHEN pubupdate THEN 'update' END,
                     CASE WHEN pubdelete THEN 'delete' END, CASE WHEN pubtruncate THEN 'truncate' END],
               NULL) AS operations
    FROM pg_catalog.pg_publication p WHERE pubname = ANY(%s)
"""
_FAMILY = """
    WITH RECURSIVE below (oid) AS (
        SELECT unnest(%s::oid[])
        UNION SELECT inhrelid FROM pg_catalog.pg_inherits JOIN below ON inhparent = oid
    ), family (oid) AS (
        TABLE below UNION SELECT inhparent FROM pg_catalog.pg_inherits JOIN family ON inhrelid = oid
    )
    TABLE family
"""
_RELATIONS = """
    SELECT c.oid, n.oid AS schema_oid, n.nspname AS schema, c.relname AS name, c.relfilenode AS filenode,
           c.relkind = 'r' AS is_leaf, i.inhparent AS parent, i.xmin::text AS attachment,
           c.relnatts AS attribute_count
    FROM pg_catalog.pg_class c
    JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    LEFT JOIN pg_catalog.pg_inherits i ON i.inhrelid = c.oid AND c.relispartition {}
    WHERE c.relkind IN ('r', 'p') AND c.relpersistence = 'p' AND c.oid >= 16384
      AND (%(family)s::oid[] IS NULL OR c.oid = ANY(%(family)s::oid[]))
    ORDER BY n.nspname, c.relname
"""
# Neither a query on the root nor the stream counts a partition whose concurrent detach has begun.
_STILL_ATTACHED = "AND NOT i.inhdetachpending"
_LISTED_TABLES = """
    SELECT prpubid, prrelid, oid {} FROM pg_catalog.pg_publication_rel
    WHERE prpubid = ANY(%(publications)s::oid[])
      AND (%(family)s::oid[] IS NULL OR prrelid = ANY(%(family)s::oid[]))
"""
_FILTER_AND_COLUMNS = ", pg_catalog.pg_get_expr(prqual, prrelid), prattrs::int2[]"
_LISTED_SCHEMAS = """
    SELECT pnpubid, pnnspid, oid FROM pg_catalog.pg_publication_namespace
    WHERE pnpubid = ANY(%(publications)s::oid[])
"""
_SCHEMA_XMINS = """
    SELECT objid, xmin::text FROM pg_catalog.pg_depend
    WHERE classid = 'pg_catalog.pg_class'::regclass AND objid IN (SELECT pg_catalog.unnest(%s::oid[]))
      AND refclassid = 'pg_catalog.pg_namespace'::regclass
"""
_COLUMNS = """
    SELECT attrelid, attnum, attname, attgenerated::text FROM pg_catalog.pg_attribute
    WHERE attrelid IN (SELECT pg_catalog.unnest(%s::oid[])) AND attnum > 0 AND NOT attisdropped
    ORDER BY attrelid, attnum
"""


def published_tables(
    connection: psycopg.Connection[Any], publications: str | Iterable[str]
) -> list[PublishedTable]:
    """What the publications send. Call it in a repeatable-read transaction for a consistent answer."""
    return [table.public() for table in copy_plan(connection, publication_names(publications))]


def copy_plan(
    connection: psycopg.Connection[Any], publications: Sequence[str], only: Collection[int] | None = None
) -> list[PlannedTable]:
    """The tables that the publications send.

    With `only`, it reads just the catalog rows that concern those tables, and the result is exact only for
    them.
    """
    catalog = _Catalog(connection, publications, only)
    leaves: dict[int, list[Leaf]] = defaultdict(list)
    deciding: dict[int, dict[int, _Route]] = defaultdict(dict)
    operations: dict[int, set[str]] = defaultdict(set)
    # Partitioned tables come last, and count only if they are published as a root and have no partition.
    for leaf in sorted(catalog.relations.values(), key=lambda relation: not relation.is_leaf):
        lineage = catalog.lineage(leaf)
        if not (
            routes := [each for each in catalog.routes(lineage) if leaf.is_leaf or each.publication.via_root]
        ):
            continue
        # The highest ancestor names the rows, and only its publications filter them.
        level = max(route.level for route in routes)
        oid = lineage[level].oid
        if leaf.is_leaf:
            memberships = shared(frozenset(route.membership for route in routes))
            leaves[oid].append(Leaf(leaf.oid, shared(leaf.schema), leaf.name, leaf.filenode, memberships))
        elif leaves[oid]:
            continue
        for route in routes:
            operations[oid].update(route.publication.operations)
            if route.level == level:
                deciding[oid][route.publication.oid] = route

    attributes = defaultdict(list)
    for oid, *attribute in connection.cursor(row_factory=tuple_row).execute(_COLUMNS, [list(leaves)]):
        attributes[oid].append(shared(tuple(attribute)))
    return [
        catalog.table(oid, list(deciding[oid].values()), attributes[oid], operations[oid], leaves[oid])
        for oid in leaves
    ]


def covering_publications(
    connection: psycopg.Connection[Any], publications: Sequence[str], oids: Collection[int]
) -> dict[int, list[str]]:
    """For each of these tables, the publications that include it or a table that it is a partition of."""
    catalog = _Catalog(connection, publications, oids, filters=False)
    return {
        oid: [route.publication.name for route in catalog.routes(catalog.lineage(catalog.relations[oid]))]
        for oid in oids
        if oid in catalog.relations
    }


class _Catalog:
    """What the catalog says of some publications and of the tables in them."""

    def __init__(
        self,
        connection: psycopg.Connection[Any],
        names: Sequence[str],
        only: Collection[int] | None,
        *,
        filters: bool = True,
    ) -> None:
        """Without `filters` it waits for no lock, and knows neither row filters nor column lists."""
        found = connection.cursor(row_factory=class_row(_Publication)).execute(_PUBLICATIONS, [list(names)])
        self.publications = sorted(found)
        if missing := set(names) - {publication.name for publication in self.publications}:
            raise PublicationError(f"there is no publication named {', '.join(sorted(missing))}")
        cursor = connection.cursor(row_factory=tuple_row)
        oids = {
            "publications": [publication.oid for publication in self.publications],
            "family": [oid for (oid,) in cursor.execute(_FAMILY, [list(only)])] if only else None,
        }
        self._major = connection.info.server_version // 10000
        query = _RELATIONS.format(_STILL_ATTACHED * (self._major >= 14))
        relations = connection.cursor(row_factory=class_row(_Relation)).execute(query, oids)
        self.relations = {relation.oid: relation for relation in relations}

        since_15 = self._major >= 15
        query = _LISTED_TABLES.format(_FILTER_AND_COLUMNS * (since_15 and filters))
        tables = cursor.execute(query, oids).fetchall()
        schemas = cursor.execute(_LISTED_SCHEMAS, oids).fetchall() if since_15 else []
        self._tables = {(row[0], row[1]): _Listing(*row[2:]) for row in tables}
        self._schemas = {(row[0], row[1]): _Listing(row[2]) for row in schemas}
        listed_schemas = {schema_oid for _, schema_oid in self._schemas}
        in_schemas = [oid for oid, each in self.relations.items() if each.schema_oid in listed_schemas]
        self._schema_xmins: dict[int, str] = {}
        if in_schemas:
            self._schema_xmins.update(cursor.execute(_SCHEMA_XMINS, [in_schemas]).fetchall())

    def lineage(self, leaf: _Relation) -> list[_Relation]:
        lineage = [leaf]
        while (parent := lineage[-1].parent) in self.relations:
            lineage.append(self.relations[parent])
        return lineage

    def listing(self, publication: _Publication, relation: _Relation) -> _Listing | None:
        if publication.all_tables:
            return _Listing(publication.oid)
        by_schema = self._schemas.get((publication.oid, relation.schema_oid))
        return by_schema or self._tables.get((publication.oid, relation.oid))

    def routes(self, lineage: list[_Relation]) -> Iterator[_Route]:
        for publication in self.publications:
            if lineage and self._excepts(publication, lineage[-1]):
                continue
            for level in reversed(range(len(lineage))):
                if listing := self.listing(publication, lineage[level]):
                    attachments = [str(relation.attachment) for relation in lineage[:level]]
                    membership = "/".join([str(listing.catalog_row), *attachments])
                    yield _Route(
                        publication, level if publication.via_root else 0, membership, lineage[level]
                    )
                    break

    def _excepts(self, publication: _Publication, root: _Relation) -> bool:
        """Whether the table is in the EXCEPT list of a FOR ALL TABLES publication, new in PostgreSQL 19.

        Such a publication has catalog rows only for its exceptions. The server checks only the root of a
        partition tree, whichever table the rows are published under.
        """
        return publication.all_tables and (publication.oid, root.oid) in self._tables

    def table(
        self,
        oid: int,
        routes: list[_Route],
        attributes: list[tuple[Any, ...]],
        operations: set[str],
        leaves: list[Leaf],
    ) -> PlannedTable:
        relation, publications = self.relations[oid], [route.publication for route in routes]
        listings = [self.listing(publication, relation) or _Listing(0) for publication in publications]
        column_sets = {
            _columns(attributes, listing.columns, publication.generated_columns)
            for publication, listing in zip(publications, listings, strict=True)
        }
        if len(column_sets) > 1 or self._lists_differ_on_15(relation, listings):
            names = ", ".join(publication.name for publication in publications)
            raise PublicationError(
                f"publications {names} send different columns of {relation.schema}.{relation.name}"
            )
        filters = [listing.row_filter for listing in listings]
        columns, has_column_list = column_sets.pop(), any(listing.columns for listing in listings)
        unsent = [
            GeneratedColumn(name, generated == "s")
            for _, name, generated in attributes
            if generated and not has_column_list and name not in columns
        ]
        by_schema = {route.listed.oid for route in routes if route.listed.oid in self._schema_xmins}
        return PlannedTable(
            oid=oid,
            schema=shared(relation.schema),
            name=relation.name,
            columns=shared(tuple(map(shared, columns))),
            has_column_list=has_column_list,
            row_filter=" OR ".join(f"({each})" for each in filters) if all(filters) else None,
            operations=shared(frozenset(operations)),
            leaves=tuple(leaves),
            publications=shared(tuple(publication.name for publication in publications)),
            unsent_columns=tuple(unsent),
            schema_xmins=tuple((each, self._schema_xmins[each]) for each in sorted(by_schema)),
        )

    def _lists_differ_on_15(self, relation: _Relation, listings: list[_Listing]) -> bool:
        """On PostgreSQL 15, having no column list counts as listing dropped and generated columns too."""
        counts = {len(listing.columns or ()) or relation.attribute_count for listing in listings}
        return self._major == 15 and len(counts) > 1


def _columns(
    attributes: list[tuple[Any, ...]], listed: list[int] | None, with_stored: bool
) -> tuple[str, ...]:
    if listed:
        return tuple(name for number, name, _ in attributes if number in listed)
    sent = ("", "s") if with_stored else ("",)
    return tuple(name for _, name, generated in attributes if generated in sent)
