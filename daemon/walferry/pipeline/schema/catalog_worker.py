"""A worker's side of following the catalog: it reads what changed, and gets the topics ready for it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from walferry.errors import SetupError, UnpublishableError, WalferryError, of_table
from walferry.kafka.registry import Registry
from walferry.kafka.topics import Layout, Purpose
from walferry.pipeline.core.faults import table_error
from walferry.pipeline.core.table_store import CarriedTable
from walferry.pipeline.schema.catalog_reader import CatalogReader, CatalogReport
from walferry.pipeline.schema.move_reads import MoveReads, exposure_error, former_pipelines, hidden_by
from walferry.pipeline.schema.remedies import after_unseen_partition
from walferry.pipeline.servers.continuity import check_publications
from walferry.pipeline.servers.destinations import Destinations
from walferry.pipeline.servers.planning import table_topics
from walferry.postgres import server
from walferry.postgres.catalog import SourceTable
from walferry.postgres.connections import Connection
from walferry.postgres.visibility import XidSnapshot, await_visible
from walferry.protocol import Relation, Type
from walferry.records import Plan
from walferry.records.formats.store import SubjectSchema
from walferry.settings import Settings
from walferry.state.checkpoint import Checkpoint
from walferry.state.transitions import AWAITING_TOPIC, Remedy
from walferry.watchdog import Watchdog

_LOCKED_SECONDS = 0.1


@dataclass(frozen=True)
class LookInputs:
    """What the loop knows that bears on a look."""

    publications: Mapping[str, int]
    unwanted: frozenset[tuple[int, str | None]] = frozenset()
    """Tables whose topic must be left alone, since the operator is changing it. Each with that topic."""
    suspects: frozenset[int] = frozenset()
    """Tables with a fault, whose topics are looked at again."""
    is_moving: bool = False
    """Some table is on its way to another pipeline, or from one."""
    leaving: Mapping[int, str] = field(default_factory=dict)
    """The topic of each table that is no longer published, and has changes to go before its cut."""


@dataclass(frozen=True)
class CatalogAnswer:
    """The result of any job of the worker. Each kind of job fills only its own fields."""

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


class CheckedRequest(Protocol):
    """A command's request, which can be checked only against today's tables and on a connection."""

    def check(self, connection: Connection, tables: Mapping[int, tuple[SourceTable, Plan]]) -> list[int]: ...


class CatalogWorker:
    """Does the loop's jobs that need the catalog or Kafka's admin client, one at a time on its own thread."""

    def __init__(
        self,
        settings: Settings,
        connection: Connection,
        reader: CatalogReader,
        destinations: Destinations,
        moves: MoveReads,
        registry: Registry | None,
        watchdog: Watchdog,
    ) -> None:
        self._settings, self._connection, self._reader = settings, connection, reader
        self._destinations, self._registry, self._watchdog = destinations, registry, watchdog
        self._moves = moves
        self._unfit: set[int] = set()  # tables whose topics cannot take records, tried again at each look
        self._event_topics: set[str] = set()
        self._seen = XidSnapshot(0, frozenset())

    def look(self, inputs: LookInputs, within: Connection | None = None) -> CatalogReport:
        """`within` is a connection whose open transaction is to be read instead."""
        former = dict(self._reader.tables)
        report = self._reader.look(within or self._connection)
        check_publications(inputs.publications, report.publications, self._settings.publications)
        partners = self._meet_partners(inputs, report)
        if partners and self._reader.is_outdated:
            report = report.followed_by(self._reader.look(within or self._connection))
        today, self._seen = self._reader.tables, report.snapshot
        left = {*report.gone, *report.faults, *report.tables}
        self._forget_topics({former[oid].plan.topic for oid in (left & former.keys()) - self._unfit})
        wanted = {oid: today[oid] for oid in self._unfit - left} | report.tables
        opened = {
            oid: table.plan for oid, table in wanted.items() if (oid, table.plan.topic) not in inputs.unwanted
        }
        newcomers = self._newcomers(opened) if partners else []
        topic_faults = self._exposures(newcomers, partners or {})
        topic_faults |= self._prepare(
            {oid: plan for oid, plan in opened.items() if oid not in topic_faults}, lasting=True
        )
        if set(newcomers) - topic_faults.keys():
            partners = self._moves.partners()  # a topic's owner may have let go since they were read
        shared_listings = self._moves.shared_listings(today)
        if partners is None and self._moves.may_have_new_taker:
            partners = self._moves.partners()
        self._unfit = set(topic_faults)
        tables = {oid: table for oid, table in wanted.items() if oid not in self._unfit}
        topics = {plan.topic for oid, plan in opened.items() if plan.topic and oid in tables}
        reconfigured, event_limits = self._look_at_suspects(inputs.suspects)
        return replace(
            report,
            lsn=server.reachable_mark(self._connection) if tables or report.gone else report.lsn,
            tables=tables,
            faults=report.faults | topic_faults,
            layouts=self._destinations.layouts(topics),
            used_topics=self._destinations.ever_written(topics),
            reconfigured=reconfigured,
            event_limits=event_limits,
            partners=partners,
            awaited_topics={
                oid: opened[oid].topic or ""
                for oid, error in topic_faults.items()
                if error.reason in AWAITING_TOPIC
            },
            listed_by=self._moves.listed_by,
            shared_listings=shared_listings,
            leaving_sources=self._moves.leaving_sources([*inputs.leaving, *report.gone] if partners else []),
            is_at_slot_start=within is not None,
        )

    def look_past(self, inputs: LookInputs, xid: int) -> CatalogAnswer:
        """Looks at the catalog, unless the last look saw this transaction, which the stream has brought."""
        if self._seen.sees(xid):
            return CatalogAnswer()
        await_visible(self._connection, [xid], self._watchdog)
        return CatalogAnswer(self.look(inputs))

    def check_listings(self, inputs: LookInputs, oid: int) -> CatalogAnswer:
        """Looks at the catalog if a publication has gained or lost this table since the last look."""
        report = None
        while (table := self._reader.tables.get(oid)) and self._moves.has_new_listings(table):
            if report:  # a lock has hidden the table from that look
                self._watchdog.sleep(_LOCKED_SECONDS)
            report = report.followed_by(self.look(inputs)) if report else self.look(inputs)
        return CatalogAnswer(report)

    def plan(
        self,
        inputs: LookInputs,
        relation: Relation,
        types: Mapping[int, Type],
        xid: int,
        partition: Relation | None,
        publishes: bool,
    ) -> CatalogAnswer:
        """`partition` is the one that the change was made in, if no look had shown it."""
        report = None
        # DDL can move hidden values to another column's name, and leave the message as it was.
        current = self._current(relation)
        if partition or current is None or current.definition.hidden:
            report = self.look_past(inputs, xid).report  # its DDL may be in this very transaction
        if partition:
            self._reader.note_partition(self._connection, relation.oid, partition, types)
            report = self._look_if_outdated(inputs, report)
        name, current = f"{relation.namespace}.{relation.name}", self._current(relation)
        past = None if current else (relation.oid, name, server.reachable_mark(self._connection))
        if report and relation.oid in report.faults:
            return CatalogAnswer(report, error=report.faults[relation.oid])
        plan: Plan | None
        try:
            if current:
                plan, remedies = current.plan, {}
            else:
                found = self._reader.plan_past(self._connection, relation, types)
                plan, remedies = found.plan, found.remedies
                report = self._look_if_outdated(inputs, report)
            if plan and publishes:
                self._make_ready(plan, is_still_ours=plan.topic in inputs.leaving.values())
        except (SetupError, UnpublishableError) as failure:
            return CatalogAnswer(report, error=table_error(failure, name), past=past)
        root = self._ready(relation.oid)
        remedy = after_unseen_partition(root, partition.oid, self._settings) if root and partition else None
        if remedy:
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

    def check(self, inputs: LookInputs, request: CheckedRequest) -> CatalogAnswer:
        report = self.look(inputs)
        tables = {oid: (table.source, table.plan) for oid, table in self._reader.tables.items()}
        try:
            return CatalogAnswer(report, oids=tuple(request.check(self._connection, tables)))
        except SetupError as refusal:
            return CatalogAnswer(report, error=refusal)

    def _meet_partners(self, inputs: LookInputs, report: CatalogReport) -> dict[str, Checkpoint] | None:
        """Reads the other pipelines if a table may be moving, and learns which of its columns they hid."""
        newcomers = self._newcomers({*report.tables, *self._unfit})
        if not (newcomers or report.gone or inputs.is_moving):
            return None
        partners = self._moves.partners()
        for oid in newcomers:
            for former in self._former_pipelines(oid, partners).values():
                self._reader.inherit_hidden(oid, hidden_by(former, oid))
        return partners

    def _newcomers(self, oids: Collection[int]) -> list[int]:
        """Those of today's tables among these whose topics are not ours yet."""
        today = self._reader.tables
        topics = {oid: topic for oid in oids if oid in today and (topic := today[oid].plan.topic)}
        not_ours = self._destinations.not_ours(list(topics.values()))
        return [oid for oid, topic in topics.items() if topic in not_ours]

    def _former_pipelines(self, oid: int, partners: Mapping[str, Checkpoint]) -> dict[str, Checkpoint]:
        return former_pipelines(self._reader.tables[oid], partners, self._settings.topic_prefix)

    def _exposures(
        self, oids: Collection[int], partners: Mapping[str, Checkpoint]
    ) -> dict[int, WalferryError]:
        faults = {}
        for oid in oids:
            table = self._reader.tables[oid]
            if error := exposure_error(table, self._former_pipelines(oid, partners), self._settings):
                faults[oid] = of_table(error, table.definition.name)
        return faults

    def _ready(self, oid: int) -> CarriedTable | None:
        """Today's table, if its topic can take its records."""
        return None if oid in self._unfit else self._reader.tables.get(oid)

    def _current(self, relation: Relation) -> CarriedTable | None:
        """Today's table, if it is ready and is as the stream describes it."""
        table = self._ready(relation.oid)
        return table if table and table.source.relation == relation else None

    def _look_if_outdated(self, inputs: LookInputs, report: CatalogReport | None) -> CatalogReport | None:
        if not self._reader.is_outdated:
            return report
        return report.followed_by(self.look(inputs)) if report else self.look(inputs)

    def _prepare(self, plans: Mapping[int, Plan], *, lasting: bool) -> dict[int, WalferryError]:
        """Gives the fault of each table whose topic cannot take its records."""
        problems = self._destinations.open_for_tables(
            table_topics(self._settings, plans.values()), lasting=lasting
        )
        return {
            oid: of_table(problems[plan.topic], str(plan.table))
            for oid, plan in plans.items()
            if plan.topic in problems
        }

    def _make_ready(self, plan: Plan, *, is_still_ours: bool) -> None:
        """A leaving table's topic `is_still_ours`, although its taker may be claiming it."""
        is_former = plan.topic and not self._destinations.layouts([plan.topic])
        if is_still_ours and plan.topic:
            self._destinations.keep(plan.topic)
        faults = self._prepare({plan.table.oid: plan}, lasting=False)
        self._destinations.forget([plan.topic] if is_former and plan.topic else [])
        for fault in faults.values():
            raise fault
        if self._registry:
            self._registry.register(plan)

    def _forget_topics(self, topics: set[str | None]) -> None:
        """Lets go of those that none of today's tables has."""
        if topics:
            unused = topics - {table.plan.topic for table in self._reader.tables.values()}
            self._destinations.forget([topic for topic in unused if topic])

    def _look_at_suspects(self, suspects: frozenset[int]) -> tuple[frozenset[int], dict[str, int]]:
        """Gives the tables whose topics were configured anew, and the new limits of outboxes' topics."""
        plans = {oid: table.plan for oid in suspects if (table := self._ready(oid))}
        topics = {oid: {plan.topic} if plan.topic else self._event_topics for oid, plan in plans.items()}
        changed = self._destinations.refresh({topic for each in topics.values() for topic in each})
        return frozenset(oid for oid in plans if topics[oid] & changed), self._limits(
            changed & self._event_topics
        )

    def _limits(self, names: Collection[str]) -> dict[str, int]:
        return {name: self._destinations.size_limit(name) for name in names}
