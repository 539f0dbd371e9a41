"""The catalog rows by which publications list tables. `ALTER PUBLICATION` adds and deletes them."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from walferry.postgres.connections import Connection

# A rollback leaves its id in `xmax`, so the query asks what became of that transaction.
_LISTINGS = """
    SELECT prrelid, r.oid::text, p.oid, p.xmin::text, pubname::text,
           CASE WHEN r.xmax::text <> '0' THEN coalesce(pg_xact_status(
               (newest::text::bigint + age(newest::xid) - age(r.xmax))::text::xid8) <> 'aborted', false)
           ELSE false END
    FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid,
         pg_snapshot_xmax(pg_current_snapshot()) AS newest
    WHERE prrelid IN (SELECT unnest(%s::oid[]))
"""


@dataclass(frozen=True)
class Listing:
    """One publication's row for one table. While the row and the publication's stay, its changes are sent."""

    row: str
    """The row's oid, which also begins the memberships of the table's leaves."""
    publication: int
    publication_xmin: str


@dataclass(frozen=True)
class TableListings:
    """Every publication's row for one table."""

    lasting: frozenset[Listing] = frozenset()
    ending: frozenset[Listing] = frozenset()
    """Those that a transaction is deleting. Its commit may be in the WAL already."""
    publication_names: frozenset[str] = frozenset()


def read_listings(connection: Connection, oids: Collection[int]) -> dict[int, TableListings]:
    found: defaultdict[int, TableListings] = defaultdict(TableListings)
    for oid, row, publication, xmin, name, is_ending in connection.execute(_LISTINGS, [list(oids)]):
        before, listing = found[oid], {Listing(row, publication, xmin)}
        found[oid] = TableListings(
            before.lasting if is_ending else before.lasting | listing,
            before.ending | listing if is_ending else before.ending,
            before.publication_names | {name},
        )
    return {oid: found[oid] for oid in oids}
