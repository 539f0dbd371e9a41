"""What DDL leaves in the catalog beyond a table's columns: the traces by which a migration is recognised.

A stamp is the `xmin` of a catalog row and a digest of its contents, as "xmin:digest". A new `xmin` beside
the same digest shows a change that was undone again.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from walferry.postgres.connections import Connection
from walferry.postgres.types import CatalogType, Types
from walferry.replication.publications import PlannedTable
from walferry.sharing import StampedColumns, shared

_FIRST_USER_OID = 16384
# These print the name of an object, with its schema unless that is in the search path.
_NAMING_TYPES = {
    *("regclass", "regtype", "regproc", "regprocedure", "regoper", "regoperator"),
    *("regconfig", "regdictionary", "regcollation"),
}

# The row of the system column `ctid` is written when the table is created, and never again.
_COLUMNS = """
    SELECT a.attrelid, a.attnum, a.attname, a.attisdropped, a.atttypid, format_type(a.atttypid, a.atttypmod),
           a.xmin || ':' || to_hex(hashtext(concat(a, adbin))), a.atthasdef OR a.attidentity <> '',
           a.xmin = created.xmin AND a.cmin = created.cmin
    FROM pg_attribute a LEFT JOIN pg_attrdef ON (adrelid, adnum) = (a.attrelid, a.attnum)
    JOIN pg_attribute created ON (created.attrelid, created.attnum) = (a.attrelid, -1)
    WHERE a.attrelid IN (SELECT unnest(%s::oid[])) AND a.attnum > 0
"""
# A partitioned table stores no rows, so only its leaves have this flag.
_FILLED = """
    SELECT attrelid, attname FROM pg_attribute WHERE attrelid IN (SELECT unnest(%s::oid[])) AND atthasmissing
"""
# REINDEX keeps an index's oid, REINDEX CONCURRENTLY its constraint's, and a wider type its file.
_UNIQUE_INDEXES = """
    SELECT indrelid, (indkey::int2[])[0:indnkeyatts - 1], ARRAY[indexrelid, relfilenode] || ARRAY(
               SELECT oid FROM pg_constraint
               WHERE conrelid = indrelid AND conindid = indexrelid AND contype IN ('p', 'u'))
    FROM pg_index JOIN pg_class c ON c.oid = indexrelid
    WHERE indrelid IN (SELECT unnest(%s::oid[]))
      AND indisunique AND indimmediate AND indisvalid AND indexprs IS NULL AND indpred IS NULL
    ORDER BY indexrelid
"""
# TRUNCATE numbers the table's new file, and next that of its TOAST table or its first index. A rewrite gives
# the numbers after the table's to row types.
_FILES_OF_UNKNOWN_ORIGIN = """
    SELECT oid, xmin::text::bigint, cmin::text::bigint FROM pg_class c
    WHERE oid IN (SELECT unnest(%s::oid[])) AND relfilenode <> oid AND NOT EXISTS (
        SELECT FROM pg_class
        WHERE oid = ANY(c.reltoastrelid || ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = c.oid))
          AND relfilenode::bigint = c.relfilenode::bigint + 1)
"""
# A TRUNCATE, a SET UNLOGGED and a SET LOGGED take more than this many of a transaction's command ids.
_COMMANDS_OF_TWO_REWRITES = 8
_LISTINGS = "SELECT prrelid, oid::text FROM pg_publication_rel WHERE prrelid IN (SELECT unnest(%s::oid[]))"
_PUBLICATIONS = """
    SELECT oid, xmin || ':' || to_hex(hashtext(p::text)) FROM pg_publication p WHERE pubname = ANY(%s)
"""


@dataclass(frozen=True, slots=True)
class ColumnTrace:
    """What the catalog shows of one published column's past."""

    declared: str  # its type, as SQL
    stamp: str
    has_default: bool = False  # or is an identity or generated column
    is_filled: bool = False  # rows from before it was added hold the default that it had then
    types: frozenset[int] = frozenset()  # the user-defined types in it, at any depth
    names_objects: bool = False  # it holds regclass or a like type, at any depth
    is_original: bool = False  # no DDL has touched it since its table was created


@dataclass(frozen=True, slots=True)
class Traces:
    """What the catalog shows of one table's past."""

    columns: Mapping[str, ColumnTrace] = field(default_factory=dict)
    """The published columns."""
    last_number: int = 0
    """The highest number that a column of the table has had."""
    dropped_numbers: frozenset[int] = frozenset()
    unique_indexes: tuple[tuple[frozenset[int], tuple[int, ...]], ...] = ()
    """The numbers of each one's columns, and the oids of which one stays for as long as it does."""
    listings: frozenset[str] = frozenset()
    """The memberships by which a publication lists this very table, so that it cannot become unlogged."""
    publications: Mapping[int, str] = field(default_factory=dict)
    """The stamp of each, by oid."""
    types: Mapping[int, CatalogType] = field(default_factory=dict)
    first_truncating_xid: int | None = field(default=None, compare=False)
    """A TRUNCATE accounts for the table's present files only if this transaction or a later one ran it.

    After an earlier one the table may have been rewritten, and unlogged meanwhile. None if any will do.
    """


def read_traces(
    connection: Connection, tables: Sequence[PlannedTable], publications: Sequence[str], types: Types
) -> dict[int, Traces]:
    oids = [[table.oid for table in tables]]
    attributes, indexes, listings, filled = (defaultdict(list) for _ in range(4))
    for oid, *attribute in connection.execute(_COLUMNS, oids):
        attributes[oid].append(attribute)
    for oid, numbers, identities in connection.execute(_UNIQUE_INDEXES, oids):
        indexes[oid].append((shared(frozenset(numbers)), tuple(sorted({*identities} - {0}))))
    for oid, listing in connection.execute(_LISTINGS, oids):
        listings[oid].append(listing)
    table_of = {leaf.oid: table.oid for table in tables for leaf in table.leaves}
    for leaf, name in connection.execute(_FILLED, [list(table_of)]):
        filled[table_of[leaf]].append(name)
    truncating_xids = defaultdict(list)
    for leaf, xid, command in connection.execute(_FILES_OF_UNKNOWN_ORIGIN, [list(table_of)]):
        truncating_xids[table_of[leaf]].append(xid if command < _COMMANDS_OF_TWO_REWRITES else xid + 1)
    stamps: dict[int, str] = dict(connection.execute(_PUBLICATIONS, [list(publications)]).fetchall())

    traces = {}
    for table in tables:
        columns, published = {}, set(table.columns)
        for _, name, _, type_oid, declared, stamp, has_default, is_original in attributes[table.oid]:
            if name in published:
                inner = list(types.within(type_oid))
                columns[shared(name)] = ColumnTrace(
                    shared(declared),
                    stamp,
                    has_default,
                    is_filled=name in filled[table.oid],
                    types=shared(frozenset(each.oid for each in inner if each.oid >= _FIRST_USER_OID)),
                    names_objects=any(each.name in _NAMING_TYPES for each in inner),
                    is_original=is_original,
                )
        traces[table.oid] = Traces(
            StampedColumns(columns),
            last_number=max((number for number, *_ in attributes[table.oid]), default=0),
            dropped_numbers=shared(
                frozenset(number for number, _, dropped, *_ in attributes[table.oid] if dropped)
            ),
            unique_indexes=tuple(indexes[table.oid]),
            listings=shared(frozenset(listings[table.oid])),
            publications=stamps,
            types={oid: types[oid] for column in columns.values() for oid in column.types},
            first_truncating_xid=max(truncating_xids[table.oid], default=None),
        )
    return traces
