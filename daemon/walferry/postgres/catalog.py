"""The tables that this pipeline carries, as of one moment."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from walferry.errors import SetupError
from walferry.postgres.connections import Connection
from walferry.postgres.definitions import Definition, definitions, describe
from walferry.postgres.table_checks import key_facts
from walferry.postgres.traces import Traces, read_traces
from walferry.postgres.types import read_types
from walferry.protocol import Relation
from walferry.records.table import Table
from walferry.replication.publications import PlannedTable, PublicationError, copy_plan
from walferry.settings import Settings
from walferry.sharing import shared

_TABLES_AT_ONCE = 500  # the catalog's rows take more memory than what is kept of them


@dataclass(frozen=True, slots=True)
class SourceTable:
    published: PlannedTable
    definition: Definition
    relation: Relation
    table: Table
    traces: Traces


@dataclass(frozen=True)
class Catalog:
    publications: dict[str, int]
    """The oids of those that exist."""
    tables: dict[int, SourceTable]


def publication_oids(connection: Connection, names: Sequence[str]) -> dict[str, int]:
    query = "SELECT pubname, oid FROM pg_publication WHERE pubname = ANY(%s)"
    return dict(connection.execute(query, [list(names)]).fetchall())


def load_catalog(connection: Connection, settings: Settings) -> Catalog:
    with connection.transaction():
        publications = publication_oids(connection, settings.publications)
        tables = load_tables(connection, settings, list(publications))
        return Catalog(publications, tables)


def load_table(connection: Connection, settings: Settings, oid: int) -> SourceTable | None:
    """As the open transaction sees it. It takes no longer for the other tables in the catalog."""
    publications = publication_oids(connection, settings.publications)
    return load_tables(connection, settings, list(publications), [oid]).get(oid)


def load_tables(
    connection: Connection,
    settings: Settings,
    publications: Sequence[str],
    only: Collection[int] | None = None,
) -> dict[int, SourceTable]:
    """With `only`, it is right about those tables and their partitions. It may give part of another."""
    try:
        published = copy_plan(connection, publications, only)
    except PublicationError as error:
        raise SetupError(
            str(error),
            why="PostgreSQL refuses to stream such publications together.",
            fix="give the table the same column list in each, or publish it in only one",
            reason="publication",
        ) from error
    selected = [each for each in published if settings.selects(f"{each.schema}.{each.name}")]
    return source_tables(connection, selected, publications)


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
