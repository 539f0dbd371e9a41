"""A table's catalog rows, kept by hand. Each method leaves the traces that its statement leaves."""

import itertools
from dataclasses import dataclass, replace

from walferry.pipeline.core.table_store import CarriedTable
from walferry.pipeline.schema.definitions import define
from walferry.pipeline.schema.remedies import remedy_for, remedy_for_past
from walferry.postgres.catalog import SourceTable
from walferry.postgres.definitions import Attribute, Definition
from walferry.postgres.traces import ColumnTrace, Traces
from walferry.postgres.types import CatalogType
from walferry.records import Column, PgType, Planner, Table
from walferry.records.formats.store import SchemaStore
from walferry.replication.publications import Leaf, PlannedTable
from walferry.settings import load
from walferry.state.table_definition import DEFINITION_JSON

OID, ENUM, COMPOSITE = 20000, 20100, 20200
ALL_OPERATIONS = frozenset({"insert", "update", "delete", "truncate"})
TYPES = {
    "int": PgType(23, "int4"),
    "bigint": PgType(20, "int8"),
    "oid": PgType(26, "oid"),
    "text": PgType(25, "text"),
    "varchar(10)": PgType(1043, "varchar", modifier=14),
    "varchar(20)": PgType(1043, "varchar", modifier=24),
    "numeric(8,2)": PgType(1700, "numeric", modifier=(8 << 16 | 2) + 4),
    "numeric(12,2)": PgType(1700, "numeric", modifier=(12 << 16 | 2) + 4),
    "timestamp": PgType(1114, "timestamp"),
    "timestamptz": PgType(1184, "timestamptz"),
    "timestamp[]": PgType(1115, "_timestamp", element=PgType(1114, "timestamp")),
    "timestamptz[]": PgType(1185, "_timestamptz", element=PgType(1184, "timestamptz")),
    "jsonb": PgType(3802, "jsonb"),
    "cidr": PgType(650, "cidr"),
    "inet": PgType(869, "inet"),
    "regclass": PgType(2205, "regclass"),
    "mood": PgType(ENUM, "mood", builtin=False, kind="e"),
    "pair": PgType(COMPOSITE, "pair", builtin=False, kind="c"),
}
_WITHIN = {"mood": {ENUM}, "pair": {COMPOSITE, ENUM}}


@dataclass(frozen=True)
class Row:
    """Of pg_attribute."""

    number: int
    name: str
    type: str
    xmin: int
    default: str | None = None
    not_null: bool = False
    is_filled: bool = False


class Model:
    def __init__(self, key=("id",), leaves=(OID,), columns=None, **settings):
        environment = {"postgres_url": "postgresql://db", "kafka_bootstrap_servers": "kafka", **settings}
        self.settings = load({f"WALFERRY_{name.upper()}": text for name, text in environment.items()})
        self._xids = itertools.count(1000)
        self.name, self.key, self.index = "t", key, {30000}
        self.rows, self.dropped, self.unpublished = [], set(), set()
        self.leaves = {oid: Leaf(oid, "public", "t", oid, frozenset({"1"})) for oid in leaves}
        self.labels = {"1": ["up", "5"], "2": ["down", "5"]}
        self.attributes, self.schema_xmin = [23, ENUM], "5"
        self.operations, self.row_filter, self.listings, self.publication = ALL_OPERATIONS, None, set(), "5:a"
        for name, kind in ({"id": "int", "n": "int", "v": "varchar(10)"} | (columns or {})).items():
            self.add(name, kind)
        self.store()

    def store(self):
        """As the checkpoint does, through JSON."""
        self.stored = DEFINITION_JSON.validate_json(DEFINITION_JSON.dump_json(self.carried().definition))

    def store_as_format_1(self):
        self.stored = replace(self.stored, shape=None)

    def remedy(self):
        return remedy_for(self.stored, self.carried(), self.settings)

    def remedy_for_past(self, past):
        return remedy_for_past(past.plan, self.carried(), self.settings)

    def add(self, name, kind, **traits):
        self.rows.append(Row(len(self.rows) + len(self.dropped) + 1, name, kind, next(self._xids), **traits))

    def alter(self, column, /, **changes):
        self.rows = [
            replace(row, xmin=next(self._xids), **changes) if row.name == column else row for row in self.rows
        ]

    def drop(self, name):
        self.dropped |= {row.number for row in self.rows if row.name == name}
        self.rows = [row for row in self.rows if row.name != name]

    def rewrite(self):
        self.leaves = {oid: replace(leaf, filenode=next(self._xids)) for oid, leaf in self.leaves.items()}

    def carried(self):
        rows = [row for row in self.rows if row.name not in self.unpublished]
        names = tuple(row.name for row in rows)
        columns = tuple(
            Column(row.name, TYPES[row.type], row.name in self.key, row.not_null, row.default) for row in rows
        )
        attributes = {
            row.name: Attribute(row.number, TYPES[row.type].oid, -1, row.type, row.not_null, row.default)
            for row in self.rows
        }
        definition = Definition("d", attributes, self.key)
        leaves = tuple(self.leaves.values())
        published = PlannedTable(
            OID, "public", self.name, names, self.row_filter, self.operations, False, leaves
        )
        source = SourceTable(
            replace(published, schema_xmins=((OID, self.schema_xmin),)),
            definition,
            definition.relation(OID, "public", self.name, names),
            Table(OID, "public", self.name, columns, self.key, self.key),
            self._traces(rows),
        )
        plan = Planner(self.settings, "db", SchemaStore()).plan(source.table)
        return CarriedTable(source, plan, define(source, plan, self.settings))

    def _traces(self, rows):
        key = frozenset(row.number for row in rows if row.name in self.key)
        is_pristine = {xmin for _, xmin in self.labels.values()} == {"5"}
        labels = [[oid, *label] for oid, label in self.labels.items()]
        return Traces(
            {
                row.name: ColumnTrace(
                    row.type,
                    f"{row.xmin}:{hash(replace(row, xmin=0))}",
                    has_default=row.default is not None,
                    is_filled=row.is_filled,
                    types=frozenset(_WITHIN.get(row.type, ())),
                    names_objects=row.type == "regclass",
                )
                for row in rows
            },
            last_number=len(self.rows) + len(self.dropped),
            dropped_numbers=frozenset(self.dropped),
            unique_indexes=((key, tuple(sorted(self.index))),) if key else (),
            listings=frozenset(self.listings),
            publications={1: self.publication},
            types={
                ENUM: CatalogType(ENUM, "mood", "public", "e", labels=labels, is_pristine=is_pristine),
                COMPOSITE: CatalogType(COMPOSITE, "pair", "public", "c", attributes=list(self.attributes)),
            },
        )


def work(remedy):
    """What a remedy asks for, in words."""
    if remedy is None:
        return "nothing"
    asked = [name for name in ("copy", "compare", "sweep", "stale") if getattr(remedy, name)]
    return (" and ".join(asked) or "a warning") + " unless truncated" * remedy.unless_truncated
