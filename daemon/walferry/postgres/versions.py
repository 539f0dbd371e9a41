"""Which tables may have changed between two moments. This is much cheaper to read than their definitions."""

from dataclasses import dataclass, field

from walferry.postgres.connections import Connection

# Any DDL writes a new version of one of these rows, and vacuum does not.
_RELATIONS = """
    WITH tables AS (
        SELECT oid, xmin, relnamespace, relispartition FROM pg_class
        WHERE relkind IN ('r', 'p') AND relpersistence = 'p' AND oid >= 16384
    ), versions AS (
        SELECT owner, sum(hashtextextended(xmin::text, part))::text AS version FROM (
            SELECT oid AS owner, 0::bigint AS part, xmin FROM tables
            UNION ALL SELECT attrelid, attnum, xmin FROM pg_attribute WHERE attrelid >= 16384 AND attnum > 0
            UNION ALL SELECT indrelid, indexrelid::bigint, xmin FROM pg_index
            UNION ALL SELECT inhparent, inhrelid::bigint, xmin FROM pg_inherits
            UNION ALL SELECT prrelid, oid::bigint, xmin FROM pg_publication_rel
            UNION ALL SELECT t.oid, -1, n.xmin FROM tables t JOIN pg_namespace n ON n.oid = relnamespace
        ) AS parts GROUP BY owner
    )
    SELECT oid, inhparent, version FROM tables JOIN versions ON owner = oid
    LEFT JOIN pg_inherits ON inhrelid = oid AND relispartition
"""
_SHARED = """
    SELECT coalesce(sum(hashtextextended(xmin::text, oid::bigint)), 0)::text
    FROM (SELECT oid, xmin FROM pg_publication {}) AS parts
"""
_SINCE_15 = "UNION ALL SELECT oid, xmin FROM pg_publication_namespace"
_LOCKED_FILTERS = """
    SELECT prrelid FROM pg_publication_rel JOIN pg_locks ON relation = prrelid
    WHERE prqual IS NOT NULL AND mode = 'AccessExclusiveLock'
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


@dataclass(frozen=True)
class Versions:
    shared: str = ""
    """The version of what bears on every table."""
    relations: dict[int, tuple[int | None, str]] = field(default_factory=dict)
    """For each table, the table that it is a partition of, and its version."""

    def root(self, oid: int) -> int:
        """The top of its partition tree. A table that is no partition, or does not exist, is its own."""
        while parent := self.relations.get(oid, (None,))[0]:
            oid = parent
        return oid

    def changed_since(self, earlier: "Versions") -> set[int]:
        """The roots of the partition trees in which something was created, altered or dropped."""
        if self.shared != earlier.shared:
            changed = self.relations.keys() | earlier.relations.keys()
        else:
            changed = {oid for oid, _ in self.relations.items() ^ earlier.relations.items()}
        return {self.root(each) for oid in changed for each in (oid, earlier.root(oid))}


def read_versions(connection: Connection) -> Versions:
    [(shared,)] = connection.execute(_SHARED.format(_SINCE_15 * (connection.info.server_version >= 150000)))
    rows = connection.execute(_RELATIONS).fetchall()
    return Versions(shared, {oid: (parent, version) for oid, parent, version in rows})


def locked_filters(connection: Connection) -> set[int]:
    """The tables whose row filter cannot be read now, since printing one takes a lock on its table."""
    if connection.info.server_version < 150000:
        return set()
    return {oid for (oid,) in connection.execute(_LOCKED_FILTERS)}
