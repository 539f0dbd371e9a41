"""Tables' columns and keys: today's from the catalog, and yesterday's from a Relation message."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from walferry.postgres.connections import Connection
from walferry.postgres.types import Types, read_types
from walferry.protocol import Relation, RelationColumn, Type
from walferry.records.table import Column, Table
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


class Attribute(NamedTuple):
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
