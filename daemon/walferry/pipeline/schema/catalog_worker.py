"""A worker's side of following the catalog: it reads what changed, and gets the topics ready for it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from walferry.errors import SetupError, UnpublishableError, WalferryError, of_table
from walferry.kafka.registry import Registry
from walferry.kafka.requests import Request
from walferry.kafka.topics import Layout, Purpose
from walferry.pipeline.continuity import check_publications
from walferry.pipeline.destinations import Destinations
from walferry.pipeline.faults import table_error
from walferry.pipeline.planning import table_topics
from walferry.pipeline.request_checks import check_request
from walferry.pipeline.schema.catalog_follower import CatalogReport
from walferry.pipeline.schema.catalog_reader import CatalogReader
from walferry.pipeline.schema.remedies import after_losing_partition
from walferry.pipeline.table_store import CarriedTable
from walferry.postgres import server
from walferry.postgres.connections import Connection
from walferry.postgres.visibility import XidSnapshot, await_visible
from walferry.protocol import Relation, Type
from walferry.records import Plan
from walferry.records.formats.store import SubjectSchema
from walferry.settings import Settings
from walferry.state.checkpoint import CatalogMark
from walferry.state.transitions import Remedy
from walferry.watchdog import Watchdog


@dataclass(frozen=True)
class LookOrder:
    """What the loop knows that bears on a look."""

    publications: Mapping[str, int]
    unwanted: frozenset[tuple[int, str | None]] = frozenset()
    """Tables whose topic must be left alone, since the operator is changing it. Each with that topic."""
    suspects: frozenset[int] = frozenset()
    """Tables with a fault, whose topics are looked at again."""


@dataclass(frozen=True)
class CatalogAnswer:
    report: CatalogReport | None = None
    """The loop takes it before anything else in this answer."""
    error: WalferryError | None = None
    plan: Plan | None = None
    remedies: dict[int, Remedy] = field(default_factory=dict)
    past: tuple[int, str, int] | None = None
    """For a relation that is not as today's catalog has it: its oid, its name, and a position past it."""
    event_limits: dict[str, int] = field(default_factory=dict)
    layouts: dict[str, Layout] = field(default_factory=dict)
    oids: tuple[int, ...] = ()


class CatalogWorker:
    def __init__(
        self,
        settings: Settings,
        connection: Connection,
        reader: CatalogReader,
        destinations: Destinations,
        registry: Registry | None,
        watchdog: Watchdog,
    ) -> None:
        self._settings, self._connection, self._reader = settings, connection, reader
        self._destinations, self._registry, self._watchdog = destinations, registry, watchdog
        self._carried: dict[int, CarriedTable] = {}
        self._unfit: dict[int, CarriedTable] = {}  # their topics are tried again at each look
        self._event_topics: set[str] = set()
        self._seen = XidSnapshot(0, frozenset())

    def look(self, order: LookOrder, within: Connection | None = None) -> CatalogReport:
        """`within` is a connection whose open transaction is to be read instead."""
        before = server.wal_mark(self._connection)
        update = self._reader.look(within or self._connection)
        check_publications(order.publications, update.publications, self._settings.publications)
        left = {*update.gone, *update.faults, *update.tables}
        self._forget_topics([self._carried.pop(oid) for oid in left if oid in self._carried], update.tables)
        wanted = {oid: table for oid, table in self._unfit.items() if oid not in left} | update.tables
        opened = {
            oid: table.plan for oid, table in wanted.items() if (oid, table.plan.topic) not in order.unwanted
        }
        faults: dict[int, WalferryError] = {
            oid: of_table(each.error, each.name) for oid, each in update.faults.items()
        }
        faults |= self._prepare(opened, lasting=True)
        self._unfit = {oid: table for oid, table in wanted.items() if oid in faults}
        tables = {oid: table for oid, table in wanted.items() if oid not in faults}
        self._carried |= tables
        self._seen = update.snapshot
        topics = {plan.topic for oid, plan in opened.items() if plan.topic and oid in tables}
        reconfigured, event_limits = self._look_at_suspects(order.suspects)
        return CatalogReport(
            publications=update.publications,
            mark=CatalogMark(lsn=before, xmax=update.snapshot.xmax, running=update.snapshot.running),
            lsn=server.reachable_mark(self._connection) if tables or update.gone else before,
            complete=update.complete,
            tables=tables,
            gone=update.gone,
            unpublished_hidden=update.unpublished_hidden,
            faults=faults,
            layouts=self._destinations.layouts(topics),
            used_topics=self._destinations.ever_written(topics),
            reconfigured=reconfigured,
            event_limits=event_limits,
            is_at_slot_start=within is not None,
        )

    def look_past(self, order: LookOrder, xid: int) -> CatalogAnswer:
        """Looks at the catalog, unless the last look saw this transaction, which the stream has brought."""
        if self._seen.sees(xid):
            return CatalogAnswer()
        await_visible(self._connection, [xid], self._watchdog)
        return CatalogAnswer(self.look(order))

    def plan(
        self,
        order: LookOrder,
        relation: Relation,
        types: Mapping[int, Type],
        xid: int,
        partition: Relation | None,
        publishes: bool,
    ) -> CatalogAnswer:
        """`partition` is the one that the change was made in, if no look had shown it."""
        report = None
        # DDL can move hidden values to another column's name, and leave the message as it was.
        is_plain = self._is_current(relation) and not self._carried[relation.oid].definition.hidden
        if (partition or not is_plain) and not self._seen.sees(xid):
            await_visible(self._connection, [xid], self._watchdog)  # its DDL may be in this very transaction
            report = self.look(order)
        if partition:
            self._reader.note_partition(self._connection, relation.oid, partition, types)
            if self._reader.is_outdated:
                report = report.followed_by(self.look(order)) if report else self.look(order)
        name, is_current = f"{relation.namespace}.{relation.name}", self._is_current(relation)
        past = None if is_current else (relation.oid, name, server.reachable_mark(self._connection))
        if report and relation.oid in report.faults:
            return CatalogAnswer(report, error=report.faults[relation.oid])
        plan: Plan | None
        try:
            if is_current:
                plan, remedies = self._carried[relation.oid].plan, {}
            else:
                found = self._reader.plan_past(self._connection, relation, types)
                plan, remedies = found.plan, found.remedies
                if self._reader.is_outdated:
                    report = report.followed_by(self.look(order)) if report else self.look(order)
            if plan and publishes:
                self._make_ready(plan)
        except (SetupError, UnpublishableError) as failure:
            return CatalogAnswer(report, error=table_error(failure, name), past=past)
        if remedy := self._remedy_if_gone(relation.oid, partition):
            remedies[relation.oid] = remedies.get(relation.oid, remedy) | remedy
        return CatalogAnswer(report, plan=plan, remedies=remedies if publishes else {}, past=past)

    def open_event_topics(self, names: Collection[str]) -> CatalogAnswer:
        """An outbox's topics are known only from its records."""
        if problems := self._destinations.open(dict.fromkeys(names, Purpose.EVENTS)):
            return CatalogAnswer(error=SetupError.of_all(list(problems.values())))
        self._event_topics.update(names)
        return CatalogAnswer(event_limits=self._limits(names), layouts=self._destinations.layouts(names))

    def register_schemas(self, schemas: Collection[SubjectSchema]) -> CatalogAnswer:
        """An event's schemas are known only from its record."""
        assert self._registry is not None
        try:
            self._registry.register_schemas(schemas)
        except UnpublishableError as refusal:
            return CatalogAnswer(error=refusal)
        return CatalogAnswer()

    def check(self, order: LookOrder, request: Request) -> CatalogAnswer:
        report = self.look(order)
        tables = {oid: (table.source, table.plan) for oid, table in (self._unfit | self._carried).items()}
        try:
            return CatalogAnswer(report, oids=tuple(check_request(self._connection, tables, request)))
        except SetupError as refusal:
            return CatalogAnswer(report, error=refusal)

    def _is_current(self, relation: Relation) -> bool:
        return relation.oid in self._carried and self._carried[relation.oid].source.relation == relation

    def _remedy_if_gone(self, root: int, partition: Relation | None) -> Remedy | None:
        """A partition can come and go between two looks, and only the stream then shows its rows."""
        table = self._carried.get(root)
        if table and partition and table.lacks_partition(partition.oid):
            return after_losing_partition(table, self._settings)
        return None

    def _prepare(self, plans: Mapping[int, Plan], *, lasting: bool) -> dict[int, WalferryError]:
        """Gives the fault of each table whose topic cannot take its records."""
        problems = self._destinations.open_for_tables(
            table_topics(self._settings, plans.values()), lasting=lasting
        )
        for plan in plans.values():
            if plan.topic and plan.topic not in problems:
                plan.size_limit = self._destinations.size_limit(plan.topic)
        return {
            oid: of_table(problems[plan.topic], str(plan.table))
            for oid, plan in plans.items()
            if plan.topic in problems
        }

    def _make_ready(self, plan: Plan) -> None:
        is_former = plan.topic and not self._destinations.layouts([plan.topic])
        faults = self._prepare({plan.table.oid: plan}, lasting=False)
        self._destinations.forget([plan.topic] if is_former and plan.topic else [])
        for fault in faults.values():
            raise fault
        if self._registry:
            self._registry.register(plan)

    def _forget_topics(self, former: list[CarriedTable], changed: Mapping[int, CarriedTable]) -> None:
        topics = {table.plan.topic for table in former} - {table.plan.topic for table in changed.values()}
        if topics:
            topics -= {table.plan.topic for table in self._carried.values()}
            self._destinations.forget([topic for topic in topics if topic])

    def _look_at_suspects(self, suspects: frozenset[int]) -> tuple[frozenset[int], dict[str, int]]:
        """Gives the tables whose topics were configured anew, and the new limits of outboxes' topics."""
        plans = {oid: self._carried[oid].plan for oid in suspects if oid in self._carried}
        topics = {oid: {plan.topic} if plan.topic else self._event_topics for oid, plan in plans.items()}
        changed = self._destinations.refresh({topic for each in topics.values() for topic in each})
        for plan in plans.values():
            if plan.topic in changed:
                plan.size_limit = self._destinations.size_limit(plan.topic)
        return frozenset(oid for oid in plans if topics[oid] & changed), self._limits(
            changed & self._event_topics
        )

    def _limits(self, names: Collection[str]) -> dict[str, int]:
        return {name: self._destinations.size_limit(name) for name in names}
