"""Following the catalog: each look loads and plans only the tables that changed since the one before."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import structlog

from walferry.errors import SetupError, WalferryError, of_table
from walferry.kafka.registry import Registry
from walferry.kafka.topics import Layout
from walferry.pipeline.core.table_store import CarriedTable
from walferry.pipeline.schema.definitions import define
from walferry.pipeline.schema.remedies import heir_of, remedies_for_past
from walferry.pipeline.servers.planning import plan_tables
from walferry.postgres import server
from walferry.postgres.catalog import (
    SourceTable,
    Versions,
    load_partition_trees,
    read_versions,
)
from walferry.postgres.connections import Connection
from walferry.postgres.definitions import describe_past
from walferry.postgres.table_checks import left_out, unreadable, unsent_columns
from walferry.postgres.types import type_versions
from walferry.postgres.visibility import XidSnapshot, current_snapshot
from walferry.privacy.hidden_columns import HiddenColumns
from walferry.privacy.known_tables import Remembered
from walferry.protocol import Relation, Type
from walferry.records import Plan, PlanKind, Planner
from walferry.settings import Settings
from walferry.state.checkpoint import CatalogMark, Checkpoint
from walferry.state.table_definition import HiddenColumn, TableDefinition
from walferry.state.table_state import SharedListing
from walferry.state.transitions import Remedy

log = structlog.get_logger()


@dataclass(frozen=True)
class CatalogReport:
    """The result of a look: what has changed since the last one. The worker adds what concerns topics."""

    publications: dict[str, int]
    """The oid of each of the pipeline's publications that exists."""
    mark: CatalogMark
    """The catalog that was read is no older than this."""
    lsn: int
    """A position after every commit that the look saw."""
    complete: bool
    """False if a lock hid a table. The next look tries it again."""
    tables: dict[int, CarriedTable]
    """The tables that are new, changed, or rid of their fault."""
    gone: frozenset[int]
    faults: dict[int, WalferryError]
    """Every fault that exists now, and not only the new ones. Each error names its table."""
    layouts: dict[str, Layout] = field(default_factory=dict)
    used_topics: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The topics of new tables that have records already, and so need a sweep, with their end offsets."""
    reconfigured: frozenset[int] = frozenset()
    """Tables with a fault whose topic's settings have changed."""
    event_limits: dict[str, int] = field(default_factory=dict)
    """The new size limits of the topics that outboxes write to."""
    unpublished_hidden: dict[int, dict[int, HiddenColumn]] = field(default_factory=dict)
    """The hidden columns of tables that are no longer published, for the checkpoint to keep."""
    partners: dict[str, Checkpoint] | None = None
    """The database's other pipelines, if a table may be moving, and so they were read."""
    awaited_topics: dict[int, str] = field(default_factory=dict)
    """The topic of each table that waits for another pipeline to let it go."""
    listed_by: dict[int, frozenset[str]] = field(default_factory=dict)
    """For each table that is also in a publication other than ours, the names of all that list it."""
    shared_listings: dict[int, SharedListing] = field(default_factory=dict)
    leaving_sources: dict[int, SourceTable] = field(default_factory=dict)
    is_at_slot_start: bool = False
    """The look used the snapshot of a new slot, so all that the stream will bring comes after it."""

    @property
    def snapshot(self) -> XidSnapshot:
        return XidSnapshot(self.mark.xmax, self.mark.running)

    def followed_by(self, later: "CatalogReport") -> "CatalogReport":
        earlier = {
            oid: table for oid, table in self.tables.items() if oid not in {*later.gone, *later.faults}
        }
        return replace(
            later,
            tables=earlier | later.tables,
            gone=self.gone.difference(later.tables, later.faults) | later.gone,
            reconfigured=self.reconfigured | later.reconfigured,
            event_limits=self.event_limits | later.event_limits,
            partners=self.partners if later.partners is None else later.partners,
            leaving_sources=self.leaving_sources | later.leaving_sources,
            layouts=self.layouts | later.layouts,
            used_topics=self.used_topics | later.used_topics,
        )


@dataclass(frozen=True)
class PastPlan:
    """How to publish changes that were made under a definition which the catalog no longer has."""

    plan: Plan | None
    """None if the relation's changes are to be dropped."""
    remedies: dict[int, Remedy]
    """What today's tables need because of the relation's changes, by oid."""


class CatalogReader:
    """Reads the catalog, and owns today's tables. The loop learns of them only through its reports.

    Only one thread at a time may use it. It never changes a table that it has handed out.
    """

    def __init__(
        self,
        settings: Settings,
        planner: Planner,
        stored: Mapping[int, TableDefinition],
        registry: Registry | None = None,
        remembered: Remembered | None = None,
    ) -> None:
        """`remembered` is what is known of hidden columns. That can be more than `stored` holds."""
        self._hidden = HiddenColumns(settings, remembered or Remembered(stored))
        self._settings, self._planner, self._registry = settings, planner, registry
        self._definitions = dict(stored)
        self._versions = Versions()
        self._unread = set(stored)
        self._carried: dict[int, CarriedTable] = {}
        self._faulty: dict[int, SourceTable] = {}
        self._without_key_id: set[int] = set()
        # The last changes of a table that is gone still need its definition, until the slot is at this LSN.
        self._leaving: dict[int, int] = {}
        self._left_out: set[str] = set()

    @property
    def tables(self) -> Mapping[int, CarriedTable]:
        """Today's tables, except those that could not be planned."""
        return self._carried

    @property
    def is_outdated(self) -> bool:
        """`plan_past` found more to hide in today's tables. A look must follow before any is copied."""
        return bool(self._hidden.outdated)

    def look(self, connection: Connection) -> CatalogReport:
        """The first look gives every table, and a later one what has changed."""
        lsn = server.wal_mark(connection)
        with connection.transaction():
            snapshot = current_snapshot(connection)
            versions = read_versions(connection)
            wanted = versions.changed_since(self._versions)
            wanted |= set(map(versions.root, self._unread | self._with_altered_types(connection)))
            wanted |= set(map(versions.root, self._hidden.take_outdated(connection)))
            catalog, roots = load_partition_trees(connection, self._settings, versions, wanted)
            publications, sources = catalog.publications, catalog.tables
            known = (self._definitions.keys() - self._leaving.keys()) | self._faulty.keys()
            gone = frozenset(oid for oid in known - sources.keys() if versions.root(oid) in roots)
            sources = {oid: each for oid, each in self._faulty.items() if oid not in gone} | sources
            self._hidden.note_gone(gone)
            sources = self._hidden.today(connection, sources)
            problems = self._unreadable(connection, sources.values())
            self._retire(connection, gone, sources.keys())
            unpublished_hidden = self._hidden.unpublished(connection)
        self._versions, self._unread = versions, wanted - roots
        tables = self._take(sources, problems)
        if roots:
            self._warn_of_left_out(connection, publications)
        tables |= self._with_key_ids(tables.keys())
        return CatalogReport(
            publications=publications,
            mark=CatalogMark(lsn=lsn, xmax=snapshot.xmax, running=snapshot.running),
            lsn=lsn,
            complete=not self._unread,
            tables=tables,
            gone=gone,
            faults={oid: of_table(error, str(sources[oid].table)) for oid, error in problems.items()},
            unpublished_hidden=unpublished_hidden,
        )

    def inherit_hidden(self, oid: int, hidden: Mapping[int, HiddenColumn]) -> None:
        self._hidden.inherit(oid, hidden)

    def note_partition(
        self, connection: Connection, root: int, partition: Relation, types: Mapping[int, Type]
    ) -> None:
        """Takes in a partition that no look had shown, since it may bring hidden columns to its root."""
        if self._hidden.knows(partition.oid):
            self._hidden.note_partition(connection, root, describe_past(connection, partition, types, ()))

    def plan_past(self, connection: Connection, relation: Relation, types: Mapping[int, Type]) -> PastPlan:
        """Plans the changes of a table that has been renamed, altered or dropped since they were made."""
        oid, known = relation.oid, self._definitions.get(relation.oid)
        table = describe_past(connection, relation, types, known.key if known else ())
        plan = self._planner.plan(self._hidden.past(connection, table))
        if oid not in self._carried and (withheld := plan.table.hiding.withheld):
            log.warning(
                "the last changes of a table that is gone lack columns that cannot be told from a hidden one",
                table=str(table),
                columns=sorted(withheld),
            )
        if known is None and oid not in self._faulty:
            self._leaving[oid] = server.wal_mark(connection)  # it came and went unseen
        heir = heir_of(plan, self._carried.values())
        remedies = remedies_for_past(plan, self._carried.get(oid), heir, self._settings)
        return PastPlan(None if self._is_dropped(plan, heir, remedies) else plan, remedies)

    def _is_dropped(self, past: Plan, heir: CarriedTable | None, remedies: Mapping[int, Remedy]) -> bool:
        """Whether these changes must be left out, because they have no key and their topic is compacted.

        A topic that has had keyed rows is compacted. `heir` is the table that has the topic today.
        """
        if past.key or past.kind is not PlanKind.TABLE:
            return False
        if heir:  # its copy brings what is left of these rows
            remedy = remedies.get(heir.source.table.oid)
            return bool(heir.plan.key and remedy and remedy.copy)
        if any(each.topic == past.topic and each.key for each in self._definitions.values()):
            log.warning(
                "changes without a key are left out of a compacted topic, whose table is gone",
                table=str(past.table),
                topic=past.topic,
            )
            return True
        return False

    def _with_altered_types(self, connection: Connection) -> set[int]:
        sources = (*(table.source for table in self._carried.values()), *self._faulty.values())
        used = [(source.table.oid, each) for source in sources for each in source.traces.types.values()]
        now = type_versions(connection, {each.oid for _, each in used})
        return {oid for oid, each in used if now.get(each.oid) != each.version}

    def _unreadable(self, connection: Connection, sources: Collection[SourceTable]) -> dict[int, SetupError]:
        settings = self._settings
        reads = settings.unchanged_toast == "reread" or settings.on_truncate == "delete"
        if not sources or not (reads or settings.snapshot == "initial"):
            return {}
        problems = defaultdict(list)
        for oid, problem in unreadable(connection, list(sources)):
            problems[oid].append(problem)
        return {oid: SetupError.of_all(each) for oid, each in problems.items()}

    def _warn_of_left_out(self, connection: Connection, publications: Collection[str]) -> None:
        with connection.transaction():
            advice = list(left_out(connection, self._settings, publications))
        for table in self._carried.values():
            advice += unsent_columns(table.source.published, connection.info.server_version)
        found = {each.what: each for each in advice}
        for what in sorted(found.keys() - self._left_out):
            log.warning(what, **found[what].details)
        self._left_out = set(found)

    def _retire(self, connection: Connection, gone: Collection[int], present: Collection[int]) -> None:
        self._leaving = {oid: lsn for oid, lsn in self._leaving.items() if oid not in present}
        if self._leaving and (slot := server.slot(connection, self._settings.slot)):
            passed = {oid for oid, lsn in self._leaving.items() if lsn <= (slot.confirmed_flush_lsn or 0)}
            for oid in passed:
                del self._leaving[oid]
                self._definitions.pop(oid, None)
            if passed:
                self._planner.forget(passed)
                self._hidden.forget(passed)
        if gone:
            self._leaving |= dict.fromkeys(gone, server.wal_mark(connection))
        for oid in gone:
            self._carried.pop(oid, None)

    def _take(
        self, sources: dict[int, SourceTable], problems: dict[int, SetupError]
    ) -> dict[int, CarriedTable]:
        """Plans the tables, and returns the new or changed ones. Any that fail are added to `problems`."""
        wanted: dict[int, SourceTable] = {}
        reusable: dict[int, Plan] = {}
        for oid, source in sources.items():
            before = self._carried.get(oid)
            if oid in problems or (before and self._is_as_before(source, before)):
                continue
            wanted[oid] = source
            if before and (before.plan.table, before.plan.table.hiding) == (
                source.table,
                source.table.hiding,
            ):
                reusable[oid] = before.plan
        settled = (
            table.plan for oid, table in self._carried.items() if oid not in wanted and oid not in problems
        )
        former_topics = {oid: self._definitions[oid].topic for oid in wanted if oid in self._definitions}
        tables = [source.table for source in wanted.values()]
        planned = plan_tables(self._planner, tables, settled, reusable, former_topics)
        problems |= planned.faults
        for oid in problems:
            self._carried.pop(oid, None)
        changed = {
            oid: self._carry(wanted[oid], plan) for oid, plan in planned.plans.items() if oid not in problems
        }
        self._faulty = {oid: sources[oid] for oid in problems}
        self._carried |= changed
        self._definitions |= {oid: table.definition for oid, table in changed.items()}
        return changed

    def _is_as_before(self, source: SourceTable, before: CarriedTable) -> bool:
        stored = (before.definition.hidden, before.definition.history)
        is_hidden_alike = before.source.table.hiding == source.table.hiding
        return (
            before.source == source
            and is_hidden_alike
            and stored == self._hidden.remembered(source.table.oid)
        )

    def _carry(self, source: SourceTable, plan: Plan) -> CarriedTable:
        table = source.table
        old, remembered = self._definitions.get(table.oid), self._hidden.remembered(table.oid)
        new = define(source, plan, self._settings, old, *remembered)
        return CarriedTable(source, plan, old if old and old == new else new)  # one copy in memory will do

    def _with_key_ids(self, changed: Collection[int]) -> dict[int, CarriedTable]:
        """The tables whose keys have a new schema id, which is known only once the schema is registered."""
        found: dict[int, CarriedTable] = {}
        if self._registry is None or self._settings.key_format in ("json", "json-with-schema"):
            return found
        waiting = (self._without_key_id | set(changed)) & self._carried.keys()
        self._without_key_id = set()
        for oid in waiting:
            table = self._carried[oid]
            if (key_id := self._registry.key_id(table.plan)) is None:
                if table.plan.key_schema:
                    self._without_key_id.add(oid)
            elif key_id != table.definition.key_schema_id:
                self._definitions[oid] = replace(table.definition, key_schema_id=key_id)
                found[oid] = self._carried[oid] = replace(table, definition=self._definitions[oid])
        return found
