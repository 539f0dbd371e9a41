"""What pgoutput's protocol 2 does not say reliably about a transaction, and the server is asked instead."""

from collections.abc import Sequence
from typing import NamedTuple

from walferry.postgres.connections import Connection
from walferry.postgres.server import wal_mark

_XIDS_FOR_EACH_QUERY = 20_000

# The stream has the lower half of each id. The whole one is the nearest to the present that ends so.
_ARE_ALL_KEPT = """
    SELECT bool_and(coalesce(pg_xact_status(whole::text::xid8) <> 'aborted', false))
    FROM CAST(pg_snapshot_xmax(pg_current_snapshot())::text AS bigint) present,
        unnest(%s::bigint[]) lower_half,
        CAST(present + (lower_half - present)::bit(32)::int AS bigint) whole
"""

# The slot's catalog_xmin is no later than any transaction that overlapped one which the slot has yet to send.
_HAS_RECENT_DDL = """
    WITH lasting AS (SELECT oid, xmin FROM pg_class WHERE relpersistence = 'p'),
    written AS (
        SELECT xmin FROM lasting
        UNION ALL SELECT xmin FROM pg_attribute WHERE attrelid IN (SELECT oid FROM lasting)
        UNION ALL SELECT xmin FROM pg_index WHERE indrelid IN (SELECT oid FROM lasting)
        UNION ALL SELECT xmin FROM pg_type WHERE NOT pg_is_other_temp_schema(typnamespace)
        UNION ALL SELECT xmin FROM pg_enum
        UNION ALL SELECT xmin FROM pg_namespace
        UNION ALL SELECT xmin FROM pg_publication
        UNION ALL SELECT xmin FROM pg_publication_rel
        {schemas}
    )
    SELECT EXISTS (
        SELECT FROM written, pg_replication_slots slot
        WHERE slot.slot_name = %s AND age(written.xmin) BETWEEN 0 AND age(slot.catalog_xmin)
    )
"""
_PUBLISHED_SCHEMAS = "UNION ALL SELECT xmin FROM pg_publication_namespace"

# Dropping a listing or a key writes no row. The counters show one that has come and gone, but they lag.
_DROPPABLE = """
    SELECT md5(concat_ws('; ',
        (SELECT string_agg(oid::text, ',' ORDER BY oid) FROM pg_publication),
        (SELECT string_agg(oid::text, ',' ORDER BY oid) FROM ({listings}) listing),
        (SELECT string_agg(indexrelid::text, ',' ORDER BY indexrelid)
            FROM pg_index JOIN pg_class ON oid = indrelid
            WHERE (indisprimary OR indisreplident) AND relpersistence = 'p'),
        pg_stat_get_tuples_inserted('pg_index'::regclass),
        pg_stat_get_tuples_inserted('pg_publication_rel'::regclass),
        pg_stat_get_tuples_inserted(to_regclass('pg_publication_namespace'))
    ))
"""


class Droppable(NamedTuple):
    """A digest of the publications, their listings and the indexes, and a position just after it."""

    digest: str
    lsn: int


def droppable(connection: Connection) -> Droppable:
    listings = "SELECT oid FROM pg_publication_rel"
    if connection.info.server_version >= 150000:
        listings += " UNION ALL SELECT oid FROM pg_publication_namespace"
    [(digest,)] = connection.execute(_DROPPABLE.format(listings=listings))
    return Droppable(digest, wal_mark(connection))


def has_recent_ddl(connection: Connection, slot: str) -> bool:
    """Whether a catalog row may have been written during a transaction that the slot is still to send."""
    schemas = _PUBLISHED_SCHEMAS if connection.info.server_version >= 150000 else ""
    [(found,)] = connection.execute(_HAS_RECENT_DDL.format(schemas=schemas), [slot])
    return bool(found)


def has_origins(connection: Connection) -> bool:
    """Whether any database of the server has a replication origin, as each subscription does."""
    [(found,)] = connection.execute("SELECT EXISTS (SELECT FROM pg_replication_origin)")
    return bool(found)


def are_all_kept(connection: Connection, subxids: Sequence[int]) -> bool:
    """Whether none of these subtransactions was rolled back. Their transaction's commit is in the WAL."""
    for start in range(0, len(subxids), _XIDS_FOR_EACH_QUERY):
        [(kept,)] = connection.execute(_ARE_ALL_KEPT, [list(subxids[start : start + _XIDS_FOR_EACH_QUERY])])
        if not kept:
            return False
    return True
