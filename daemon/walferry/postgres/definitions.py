"""Tables' columns and keys: today's from the catalog, and yesterday's from a Relation message."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from psycopg.rows import class_row

from walferry.postgres.connections import Connection
from walferry.postgres.types import Types, read_types
from walferry.protocol import Relation, RelationColumn, Type
from walferry.records.table import Column, KeyFacts, Table
from walferry.replication.publications import PlannedTable
from walferry.sharing import shared, shared_mapping

# A default refers to no column, so printing it for no relation takes no lock.
_ATTRIBUTES = """
    SELECT attrelid, attname, attnum, atttypid, atttypmod,
           format_type(CASE typtype WHEN 'd' THEN typbasetype ELSE atttypid END, -1), attnotnull,
           CASE WHEN attgenerated = '' THEN pg_get_expr(adbin, 0) END
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attrelid IN (SELECT unnest(%s::oid[])) AND attnum > 0 AND NOT attisdropped
    ORDER BY attrelid, attnum
"""
_INDEXES = """
    SELECT indrelid, indisprimary, indisreplident, indimmediate, (indkey::int2[])[0:indnkeyatts - 1],
           ARRAY(SELECT nspname::text FROM unnest(indclass::oid[]) WITH ORDINALITY AS used (oid, place)
                 JOIN pg_opclass USING (oid) JOIN pg_namespace n ON n.oid = opcnamespace ORDER BY place)
    FROM pg_index JOIN pg_class c ON c.oid = indexrelid
    WHERE indrelid IN (SELECT unnest(%s::oid[])) AND indisunique AND indexprs IS NULL
    ORDER BY indisprimary DESC, relname
"""
_TABLES = "SELECT oid, relreplident::text FROM pg_class WHERE oid IN (SELECT unnest(%s::oid[]))"

_UNIQUE_INDEXES = """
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


class Attribute(NamedTuple):
    """One row of `pg_attribute`: a column as the catalog has it today."""

    number: int
    type_oid: int
    modifier: int
    type_sql: str  # a domain's base, and with no length, so that a cast to it alters no value
    not_null: bool
    default: str | None


@dataclass(slots=True)
class Definition:
    """A table as the catalog has it today."""

    replica_identity: str = "d"
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    primary_key: tuple[str, ...] = ()  # unless it is deferrable: then two rows can share it for a moment
    identity_index: tuple[str, ...] = ()
    unique_key: tuple[str, ...] = ()  # the primary key even if deferrable, else the first unique index
    operator_schemas: Mapping[str, str] = field(default_factory=dict)  # where each key column's `=` is

    @property
    def identity(self) -> tuple[str, ...]:
        by_kind = {"d": self.primary_key, "i": self.identity_index, "f": tuple(self.attributes)}
        return by_kind.get(self.replica_identity, ())

    def relation(self, oid: int, schema: str, name: str, columns: Sequence[str]) -> Relation:
        """The message that the stream would send for it today."""
        identity = set(self.identity)
        sent = ((column, self.attributes[column]) for column in columns)
        described = tuple(
            shared(
                RelationColumn(
                    name=name, type_oid=each.type_oid, type_modifier=each.modifier, is_key=name in identity
                )
            )
            for name, each in sent
        )
        return Relation(
            oid=oid,
            namespace=schema,
            name=name,
            replica_identity=self.replica_identity,
            columns=shared(described),
        )


def definitions(connection: Connection, oids: Iterable[int]) -> dict[int, Definition]:
    wanted = [list(oids)]
    found = {oid: Definition(identity) for oid, identity in connection.execute(_TABLES, wanted)}
    for oid, rows in groupby(connection.execute(_ATTRIBUTES, wanted), itemgetter(0)):
        attributes = {shared(name): shared(Attribute(*attribute)) for _, name, *attribute in rows}
        found[oid].attributes = shared_mapping(attributes)
    for oid, is_primary, is_identity, is_immediate, numbers, schemas in connection.execute(_INDEXES, wanted):
        names = {attribute.number: name for name, attribute in found[oid].attributes.items()}
        columns = shared(tuple(names[number] for number in numbers))
        found[oid].unique_key = found[oid].unique_key or columns
        if is_primary or is_identity:
            operators = dict(zip(columns, schemas, strict=True))
            found[oid].operator_schemas = shared_mapping({**found[oid].operator_schemas, **operators})
        if is_primary and is_immediate:
            found[oid].primary_key = columns
        if is_identity:
            found[oid].identity_index = columns
    return found


def describe(
    relation: Relation, definition: Definition, types: Types, known_key: tuple[str, ...] = ()
) -> Table:
    """The message decides columns and types. The catalog adds only what the message lacks."""
    columns = []
    for sent in relation.columns:
        today = definition.attributes.get(sent.name)
        if today and today.type_oid != sent.type_oid:
            today = None
        column_type = types.resolve(sent.type_oid, sent.type_modifier)
        not_null, default = (today.not_null, today.default) if today else (False, None)
        number = today.number if today else 0
        columns.append(shared(Column(sent.name, column_type, sent.is_key, not_null, default, number)))
    return Table(
        oid=relation.oid,
        schema=relation.namespace,
        name=relation.name,
        columns=shared(tuple(columns)),
        key=choose_key(relation, definition, known_key),
        primary_key=definition.primary_key,
        unique_key=definition.unique_key,
    )


def describe_past(
    connection: Connection, relation: Relation, announced: Mapping[int, Type], known_key: tuple[str, ...]
) -> Table:
    with connection.transaction():
        definition = definitions(connection, [relation.oid]).get(relation.oid, Definition())
        types = read_types(connection, (column.type_oid for column in relation.columns), announced)
    table = describe(relation, definition, types, known_key)
    # Today's column of a name need not be the one that had the name then.
    return replace(table, columns=tuple(replace(column, number=0) for column in table.columns), is_past=True)


def choose_key(relation: Relation, definition: Definition, known_key: tuple[str, ...]) -> tuple[str, ...]:
    """`known_key` is the key that the table was last published under. It outlives the table."""
    flagged = tuple(column.name for column in relation.columns if column.is_key)
    is_whole_key = relation.replica_identity == "d"
    for candidate in (definition.primary_key, definition.identity_index, known_key):
        if (
            candidate
            and set(candidate) <= set(flagged)
            and (len(candidate) == len(flagged) or not is_whole_key)
        ):
            return candidate
    sent = {column.name for column in relation.columns}
    if is_whole_key and not flagged and sent >= set(definition.primary_key):
        return definition.primary_key  # for rows that were loaded before it was added, as by pg_restore
    unsent = set(definition.identity) - sent
    if relation.replica_identity == "f" or (unsent and set(flagged) < set(definition.identity)):
        return ()  # part of a key is no key
    return flagged


class _UniqueIndex(NamedTuple):
    """A unique index on plain columns, which could serve as a key."""

    oid: int
    quoted: str
    is_immediate: bool
    is_identity: bool
    is_total: bool  # no two rows can share it by being NULL
    columns: list[str]
    generated: list[str]


def key_facts(connection: Connection, tables: Sequence[PlannedTable]) -> dict[int, KeyFacts]:
    oids = {oid for table in tables for oid in (table.oid, *(leaf.oid for leaf in table.leaves))}
    indexes = defaultdict(list)
    for index in connection.cursor(row_factory=class_row(_UniqueIndex)).execute(
        _UNIQUE_INDEXES, [list(oids)]
    ):
        indexes[index.oid].append(index)
    can_send_generated = connection.info.server_version >= 180000
    unsent: dict[int, list[str]] = dict(connection.execute(_UNSENT_PARTITIONS).fetchall())
    return {
        table.oid: _key_facts_of(table, indexes, can_send_generated, unsent.get(table.oid, ()))
        for table in tables
    }


def _key_facts_of(
    table: PlannedTable,
    indexes: dict[int, list[_UniqueIndex]],
    can_send_generated: bool,
    unsent: Sequence[str],
) -> KeyFacts:
    own = indexes[table.oid]
    usual = [frozenset(index.columns) for index in own if index.is_identity]
    identities = defaultdict(list)
    partitions = [leaf for leaf in table.leaves if leaf.oid != table.oid]
    for leaf in partitions:
        for index in indexes[leaf.oid]:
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
