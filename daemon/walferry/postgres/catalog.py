"""Reading the catalog: the tables that this pipeline carries, as of one moment.

`load_catalog` is the one way to read them, for a command and for the daemon. The daemon looks every few
seconds, so it first reads the tables' versions, which is much cheaper, and loads only those that changed.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from psycopg.errors import LockNotAvailable

from walferry.errors import SetupError
from walferry.postgres.connections import Connection
from walferry.postgres.definitions import Definition, definitions, describe, key_facts
from walferry.postgres.traces import Traces, read_traces
from walferry.postgres.types import read_types
from walferry.protocol import Relation
from walferry.records.table import Table
from walferry.replication.publications import PlannedTable, PublicationError, copy_plan
from walferry.settings import Settings
from walferry.sharing import shared

_TABLES_AT_ONCE = 500  # the catalog's rows take more memory than what is kept of them
_TRIES_BESIDE_LOCKS = 3

# Any DDL writes a new version of one of these rows, and vacuum does not.
_TABLE_VERSIONS = """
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
_PUBLICATIONS_VERSION = """
    SELECT coalesce(sum(hashtextextended(xmin::text, oid::bigint)), 0)::text
    FROM (SELECT oid, xmin FROM pg_publication {}) AS parts
"""
_PUBLISHED_SCHEMAS = "UNION ALL SELECT oid, xmin FROM pg_publication_namespace"
_LOCKED_FILTERS = """
    SELECT prrelid FROM pg_publication_rel JOIN pg_locks ON relation = prrelid
    WHERE prqual IS NOT NULL AND mode = 'AccessExclusiveLock'
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


@dataclass(frozen=True, slots=True)
class SourceTable:
    """A published table, with all that the catalog says of it."""

    published: PlannedTable
    definition: Definition
    relation: Relation
    table: Table
    traces: Traces


@dataclass(frozen=True)
class Catalog:
    """The pipeline's publications, and the tables in them that the settings select, by oid."""

    publications: dict[str, int]
    """The oids of those that exist."""
    tables: dict[int, SourceTable]


@dataclass(frozen=True)
class Versions:
    """A version of each table's rows in the catalog. Two of these show which tables may have changed."""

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


def publication_oids(connection: Connection, names: Sequence[str]) -> dict[str, int]:
    query = "SELECT pubname, oid FROM pg_publication WHERE pubname = ANY(%s)"
    return dict(connection.execute(query, [list(names)]).fetchall())


def load_catalog(connection: Connection, settings: Settings, only: Collection[int] | None = None) -> Catalog:
    """As the open transaction sees it, if there is one.

    With `only`, it takes no longer for the other tables in the catalog. It is then right about those tables
    and their partitions, and may give part of another.
    """
    with connection.transaction():
        publications = publication_oids(connection, settings.publications)
        selected = _selected_tables(connection, settings, list(publications), only)
        return Catalog(publications, source_tables(connection, selected, list(publications)))


def load_table(connection: Connection, settings: Settings, oid: int) -> SourceTable | None:
    return load_catalog(connection, settings, [oid]).tables.get(oid)


def load_partition_trees(
    connection: Connection, settings: Settings, versions: Versions, roots: set[int]
) -> tuple[Catalog, set[int]]:
    """The catalog with only the tables under these roots, and the roots of those that no lock hid."""
    for _ in range(_TRIES_BESIDE_LOCKS):
        if not roots:
            break
        try:
            catalog = load_catalog(connection, settings, roots)
        except LockNotAvailable:
            roots = roots - set(map(versions.root, _locked_filters(connection)))
        else:
            tables = {oid: source for oid, source in catalog.tables.items() if versions.root(oid) in roots}
            return replace(catalog, tables=tables), roots
    return Catalog(publication_oids(connection, settings.publications), {}), set()


def _selected_tables(
    connection: Connection, settings: Settings, publications: Sequence[str], only: Collection[int] | None
) -> list[PlannedTable]:
    try:
        published = copy_plan(connection, publications, only)
    except PublicationError as error:
        raise SetupError(
            str(error),
            why="PostgreSQL refuses to stream such publications together.",
            fix="give the table the same column list in each, or publish it in only one",
            reason="publication",
        ) from error
    return [each for each in published if settings.selects(f"{each.schema}.{each.name}")]


def source_tables(
    connection: Connection, published: Sequence[PlannedTable], publications: Sequence[str] = ()
) -> dict[int, SourceTable]:
    """Describes these tables, except any that has been dropped or has lost a column since it was listed."""
    tables: dict[int, SourceTable] = {}
    for start in range(0, len(published), _TABLES_AT_ONCE):
        with connection.transaction():
            tables |= _described(connection, published[start : start + _TABLES_AT_ONCE], publications)
    return tables


def _described(
    connection: Connection, published: Sequence[PlannedTable], publications: Sequence[str]
) -> dict[int, SourceTable]:
    defined = definitions(connection, (each.oid for each in published))
    published = [
        each
        for each in published
        if each.oid in defined and defined[each.oid].attributes.keys() >= set(each.columns)
    ]
    types = read_types(
        connection, (a.type_oid for each in defined.values() for a in each.attributes.values())
    )
    facts = key_facts(connection, published)
    tables, traces = {}, read_traces(connection, published, publications, types)
    for each in published:
        definition = defined[each.oid]
        relation = definition.relation(each.oid, each.schema, each.name, each.columns)
        table = replace(describe(relation, definition, types), key_facts=shared(facts[each.oid]))
        tables[each.oid] = SourceTable(each, definition, relation, table, traces[each.oid])
    return tables


def read_versions(connection: Connection) -> Versions:
    schemas = _PUBLISHED_SCHEMAS if connection.info.server_version >= 150000 else ""
    [(publications,)] = connection.execute(_PUBLICATIONS_VERSION.format(schemas))
    rows = connection.execute(_TABLE_VERSIONS).fetchall()
    return Versions(publications, {oid: (parent, version) for oid, parent, version in rows})


def _locked_filters(connection: Connection) -> set[int]:
    """The tables whose row filter cannot be read now, since printing one takes a lock on its table."""
    if connection.info.server_version < 150000:
        return set()
    return {oid for (oid,) in connection.execute(_LOCKED_FILTERS)}
