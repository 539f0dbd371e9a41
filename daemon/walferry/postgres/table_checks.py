"""What the catalog says against a table's key, and which of its rows and columns PostgreSQL will not send."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from psycopg.rows import class_row
from psycopg.sql import Identifier

from walferry.errors import Advice
from walferry.postgres.connections import Connection
from walferry.records.table import KeyFacts
from walferry.replication.publications import PlannedTable, covering_publications
from walferry.settings import Settings
from walferry.settings.values import matches_any

_INDEXES = """
    SELECT c.oid, format('%%I.%%I', nspname, relname) AS quoted, indimmediate AS is_immediate,
           indimmediate AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident
                            ELSE false END AS is_identity,
           coalesce(to_jsonb(i) ->> 'indnullsnotdistinct' = 'true', false)
               OR bool_and(attnotnull) AS is_total,
           array_agg(attname::text ORDER BY attnum) AS columns,
           coalesce(array_agg(attname::text ORDER BY attnum) FILTER (WHERE attgenerated <> ''), '{}')
               AS generated
    FROM pg_index i JOIN pg_class c ON c.oid = indrelid JOIN pg_namespace n ON n.oid = relnamespace
    JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY((indkey::int2[])[0:indnkeyatts - 1])
    WHERE indrelid IN (SELECT unnest(%s::oid[]))
      AND indisunique AND indisvalid AND indexprs IS NULL AND indpred IS NULL
    GROUP BY 1, 2, 3, 4, indexrelid, to_jsonb(i) ->> 'indnullsnotdistinct' ORDER BY 2, indexrelid
"""
_UNSENT_PARTITIONS = """
    SELECT ancestor.relid::oid, array_agg(nspname || '.' || relname ORDER BY nspname, relname)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, pg_partition_ancestors(c.oid) ancestor
    WHERE relispartition AND (relkind = 'f' OR (relkind, relpersistence) = ('r', 'u')) GROUP BY 1
"""
_STRAYS = """
    SELECT c.oid, nspname || '.' || c.relname AS name, format('%%I.%%I', nspname, c.relname) AS quoted,
           inhparent AS parent, c.relispartition AS is_partition, c.relkind = 'f' AS is_foreign,
           c.relpersistence = 'u' AS is_unlogged, {pending} AS is_detaching,
           c.relreplident = 'f' OR EXISTS (
               SELECT FROM pg_index WHERE indrelid = c.oid AND indimmediate AND indisvalid
                  AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
           ) AS has_identity,
           inhparent::regclass::text AS parent_quoted,
           ARRAY(SELECT nspname || '.' || relname FROM pg_class JOIN pg_namespace s ON s.oid = relnamespace
                 WHERE pg_class.oid = inhparent
                    OR pg_class.oid IN (SELECT relid FROM pg_partition_ancestors(inhparent))) AS lineage
    FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p', 'f') AND c.relpersistence <> 't'
      AND (NOT c.relispartition OR c.relkind = 'f' OR (c.relkind, c.relpersistence) = ('r', 'u') OR {pending})
    ORDER BY 2, inhseqno
"""


class _Index(NamedTuple):
    oid: int
    quoted: str
    is_immediate: bool
    is_identity: bool
    is_total: bool  # no two rows can share it by being NULL
    columns: list[str]
    generated: list[str]


class _Stray(NamedTuple):
    """A table whose rows a query on its parent may return, and that the stream may not send."""

    oid: int
    name: str
    quoted: str
    parent: int
    is_partition: bool
    is_foreign: bool
    is_unlogged: bool
    is_detaching: bool
    has_identity: bool
    parent_quoted: str
    lineage: list[str]


def key_facts(connection: Connection, tables: Sequence[PlannedTable]) -> dict[int, KeyFacts]:
    oids = {oid for table in tables for oid in (table.oid, *(leaf.oid for leaf in table.leaves))}
    indexes = defaultdict(list)
    for index in connection.cursor(row_factory=class_row(_Index)).execute(_INDEXES, [list(oids)]):
        indexes[index.oid].append(index)
    can_send_generated = connection.info.server_version >= 180000
    unsent: dict[int, list[str]] = dict(connection.execute(_UNSENT_PARTITIONS).fetchall())
    return {
        table.oid: _facts(table, indexes, can_send_generated, unsent.get(table.oid, ())) for table in tables
    }


def _facts(
    table: PlannedTable, indexes: dict[int, list[_Index]], can_send_generated: bool, unsent: Sequence[str]
) -> KeyFacts:
    own = indexes[table.oid]
    usual = [frozenset(index.columns) for index in own if index.is_identity]
    identities = defaultdict(list)
    for leaf in table.leaves:
        for index in indexes[leaf.oid] if leaf.oid != table.oid else ():
            if index.is_identity and frozenset(index.columns) not in usual:
                identities[frozenset(index.columns)].append(index.quoted)
    generated = (name for index in own if index.is_identity for name in index.generated)
    return KeyFacts(
        operations=table.operations,
        unique=tuple(frozenset(index.columns) for index in own if index.is_immediate and index.is_total),
        deferrable=tuple(frozenset(index.columns) for index in own if not index.is_immediate),
        partition_identities=tuple((columns, tuple(names)) for columns, names in identities.items()),
        unsent_generated=tuple(name for name in generated if name not in table.columns),
        can_send_generated=can_send_generated,
        unsent_partitions=tuple(unsent),
    )


def unsent_columns(table: PlannedTable, server_version: int) -> Iterator[Advice]:
    """The table's generated columns that PostgreSQL leaves out of the stream, and that its topic so lacks."""
    for column in table.unsent_columns:
        what = f"generated column {table.schema}.{table.name}.{column.name} is not published"
        if not column.is_stored:
            yield Advice(
                what, why="PostgreSQL never sends a virtual column.", fix="have consumers compute it"
            )
        elif server_version < 180000:
            why = "PostgreSQL sends generated columns only from version 18 on."
            yield Advice(what, why=why, fix="have consumers compute it, or upgrade PostgreSQL")
        else:
            statements = " ".join(
                f"ALTER PUBLICATION {Identifier(name).as_string()} SET (publish_generated_columns = stored);"
                for name in table.publications
            )
            yield Advice(what, why="Its publication leaves generated columns out.", fix=f"run: {statements}")


def left_out(connection: Connection, settings: Settings, publications: Collection[str]) -> Iterator[Advice]:
    """The tables below a carried table whose rows do not reach its topic."""
    query = _STRAYS.format(
        pending="inhdetachpending" if connection.info.server_version >= 140000 else "false"
    )
    strays = [
        stray
        for stray in connection.cursor(row_factory=class_row(_Stray)).execute(query, [])
        if any(map(settings.selects, [*stray.lineage, *[stray.name] * stray.is_partition]))
        and not matches_any(settings.exclude_tables, stray.name)
    ]
    if not strays:
        return
    oids = {oid for stray in strays for oid in (stray.oid, stray.parent)}
    covering = covering_publications(connection, list(publications), oids)
    for stray in strays:
        if covering.get(stray.parent) and (stray.is_partition or not covering.get(stray.oid)):
            yield _advice(stray, covering[stray.parent][0], settings)


def _advice(stray: _Stray, publication: str, settings: Settings) -> Advice:
    table, parent = stray.quoted, stray.parent_quoted
    if stray.is_detaching:
        return Advice(
            f"partition {table} is being detached from {parent}, so its rows no longer count as that table's",
            why="A DETACH PARTITION CONCURRENTLY is still waiting, or it was interrupted.",
            fix=f"if it was interrupted, run: ALTER TABLE {parent} DETACH PARTITION {table} FINALIZE;",
        )
    what = (
        f"the rows of {table}, a {'partition' if stray.is_partition else 'child'} of {parent}, are not sent"
    )
    accept = f"to accept that, add {stray.name} to WALFERRY_EXCLUDE_TABLES"
    if stray.is_foreign:
        why = "It is a foreign table, whose changes are not in this server's WAL."
        return Advice(what, why=why, fix=f"move its rows to an ordinary table, or {accept}")
    # Without an identity, publishing it would make PostgreSQL reject its updates and deletes.
    steps = [] if stray.has_identity else [f"ALTER TABLE {table} REPLICA IDENTITY FULL;"]
    if stray.is_unlogged:
        steps.append(f"ALTER TABLE {table} SET LOGGED;")
        why = "It is UNLOGGED, so its changes are not in the WAL."
        return Advice(what, why=why, fix=f"run: {' '.join(steps)} or, {accept}")
    steps.append(f"ALTER PUBLICATION {Identifier(publication).as_string()} ADD TABLE ONLY {table};")
    selecting = "" if settings.selects(stray.name) else f"add {stray.name} to WALFERRY_TABLES, and "
    why = "A publication takes in only the children that a table has when it is added."
    return Advice(what, why=why, fix=f"{selecting}run: {' '.join(steps)} or, {accept}")
