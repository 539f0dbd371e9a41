"""A model of the worker that follows the catalog. Tables join, and files, grants and limits change."""

from functools import cache

from tests.unit.simulation.kafka import EVENTS
from walferry.errors import SetupError
from walferry.pipeline.core.table_store import CarriedTable
from walferry.pipeline.schema.catalog_reader import CatalogReport
from walferry.pipeline.schema.catalog_worker import CatalogAnswer
from walferry.pipeline.schema.definitions import define
from walferry.postgres.catalog import SourceTable
from walferry.postgres.definitions import Attribute, Definition
from walferry.postgres.traces import ColumnTrace, Traces
from walferry.records import Column, PgType, Planner, Table
from walferry.replication.publications import Leaf, PlannedTable
from walferry.settings import load
from walferry.state.checkpoint import CatalogMark

_TYPES = {"id": PgType(23, "int4"), "n": PgType(23, "int4"), "big": PgType(25, "text")}
_OPERATIONS = frozenset({"insert", "update", "delete", "truncate"})


@cache
def planner_for(settings):
    """`settings` are pairs of a name and a value."""
    given = {"postgres_url": "postgresql://db", "kafka_bootstrap_servers": "kafka", "topic_prefix": "shop"}
    environment = {f"WALFERRY_{name.upper()}": str(value) for name, value in (*given.items(), *settings)}
    return Planner(load(environment), "db", None)


@cache
def _plan(planner, table):
    return planner.plan(table)


@cache
def _carried(planner, oid, name, has_key, leaf_oids, filenode):
    key, names = ("id",) if has_key else (), tuple(_TYPES)
    attributes = {
        column: Attribute(number, kind.oid, -1, kind.name, False, None)
        for number, (column, kind) in enumerate(_TYPES.items(), 1)
    }
    definition = Definition("d" if has_key else "f", attributes, key)
    columns = tuple(Column(column, kind, column in key or not has_key) for column, kind in _TYPES.items())
    leaves = tuple(Leaf(leaf, "public", name, filenode, frozenset({"1"})) for leaf in leaf_oids)
    trace = ColumnTrace("", "1:a", has_default=False, is_filled=False, types=frozenset(), names_objects=False)
    source = SourceTable(
        PlannedTable(oid, "public", name, names, None, _OPERATIONS, False, leaves),
        definition,
        definition.relation(oid, "public", name, names),
        Table(oid, "public", name, columns, key, key),
        Traces(
            dict.fromkeys(names, trace),
            last_number=3,
            dropped_numbers=frozenset(),
            unique_indexes=(),
            listings=frozenset({"1"}),
            publications={},
            types={},
        ),
    )
    plan = _plan(planner, source.table)
    return CarriedTable(source, plan, define(source, plan, planner.settings))


def denied(heap):
    return SetupError(f"{heap.name} may not be read", reason="rights", table=f"public.{heap.name}")


class Catalog:
    """Stands in for `CatalogWorker`."""

    def __init__(self, world):
        self._world, self._carried, self._event_limits = world, {}, {}

    def look(self, inputs):
        postgres, topics = self._world.postgres, self._world.kafka.topics
        snapshot, tables, faults, reconfigured = postgres.snapshot(), {}, {}, set()
        for oid, heap in postgres.heaps.items():
            if not heap.is_published:
                continue
            table = self._table(heap)
            if not heap.is_readable:
                faults[oid] = denied(heap)
                self._carried.pop(oid, None)
                continue
            if self._carried.get(oid) is not table:
                tables[oid] = self._carried[oid] = table
            if heap.is_outbox:
                if (
                    oid in inputs.suspects
                    and self._event_limits
                    and self._event_limits != self._read_limits()
                ):
                    reconfigured.add(oid)
                continue
            limit = topics[table.plan.topic].size_limit
            if oid in inputs.suspects and limit != table.plan.size_limit.bytes:
                reconfigured.add(oid)
            if oid in tables or oid in reconfigured:
                table.plan.size_limit.bytes = limit
        if any(postgres.heaps[oid].is_outbox for oid in reconfigured):
            self._event_limits = self._read_limits()
        if tables:
            postgres.flush()
        return CatalogReport(
            publications={},
            mark=CatalogMark(lsn=postgres.lsn, xmax=snapshot.xmax, running=snapshot.running),
            lsn=postgres.lsn,
            complete=True,
            tables=tables,
            gone=frozenset(),
            faults=faults,
            used_topics={name: (len(topic.records),) for name, topic in topics.items() if topic.records},
            reconfigured=frozenset(reconfigured),
            event_limits=self._event_limits,
        )

    def open_event_topics(self, _names):
        self._event_limits = self._read_limits()
        return CatalogAnswer(event_limits=self._event_limits)

    def plan(self, inputs, relation, _types, _xid, _partition, _publishes):
        report = self.look(inputs)
        return CatalogAnswer(
            report,
            error=report.faults.get(relation.oid),
            plan=self._table(self._world.postgres.heaps[relation.oid]).plan,
        )

    def check_listings(self, _inputs, _oid):
        return CatalogAnswer()

    def check(self, inputs, request):
        report, heaps = self.look(inputs), self._world.postgres.heaps.values()
        [heap] = [heap for heap in heaps if f"public.{heap.name}" in request.tables]
        return CatalogAnswer(
            report, oids=(heap.oid,), error=None if heap.oid in self._carried else denied(heap)
        )

    def _read_limits(self):
        return {EVENTS: self._world.kafka.topics[EVENTS].size_limit}

    def _table(self, heap):
        filenode = heap.file(self._world.postgres.snapshot().sees).node
        return _carried(self._world.planner, heap.oid, heap.name, heap.has_key, heap.leaves, filenode)
