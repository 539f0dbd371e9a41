"""Every check that can be made without changing anything. `doctor` prints them, and `run` obeys them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import psycopg
from psycopg.sql import Identifier

from walferry.errors import Advice, GapError, SetupError, WalferryError
from walferry.kafka import checks as kafka_checks
from walferry.kafka.topics import Purpose, Topic, missing_topic
from walferry.pipeline.diagnostics import stored_problems
from walferry.pipeline.servers import Servers
from walferry.pipeline.servers.continuity import check_continuity, origin_of, slot_position
from walferry.pipeline.servers.planning import (
    data_topics,
    own_topics,
    plan_tables,
    remembered_tables,
    unmatched_patterns,
)
from walferry.pipeline.startup import intent, slot_ownership
from walferry.pipeline.startup.function_trials import try_functions
from walferry.pipeline.startup.other_writers import check_sample, check_sole_writer
from walferry.postgres.catalog import Catalog, SourceTable, load_catalog, source_tables
from walferry.postgres.failures import explain
from walferry.postgres.lookup import check_look_ups
from walferry.postgres.publishable import plan_publication
from walferry.postgres.server_checks import check_server, try_plugin
from walferry.postgres.table_checks import (
    check_identities,
    check_readable,
    left_out,
    unsent_columns,
)
from walferry.privacy.hidden_columns import HiddenColumns
from walferry.records import Plan
from walferry.records.transforms.unused import unused_steps
from walferry.replication import Slot
from walferry.state.checkpoint import Checkpoint
from walferry.state.reader import CheckpointReader, UnreadableState, read_checkpoint

_SAMPLED_TABLES = 20


def run_preflight(servers: Servers, *, history: bool = True, thorough: bool = False) -> "Preflight":
    """`history=False` skips the check for gaps. `thorough` adds what `run` would find out by trying."""
    preflight = Preflight(servers, thorough=thorough)
    preflight.run(history=history)
    return preflight


class Preflight:
    """The checks, and what they have found. A check that needs a server is skipped if that is away."""

    def __init__(self, servers: Servers, *, thorough: bool) -> None:
        self.findings: list[WalferryError] = []
        self.purposes: dict[str, Purpose] = own_topics(servers.settings)
        self.catalog: Catalog | None = None
        self.tables: dict[int, SourceTable] = {}  # with those of a publication that is yet to be created
        self.plans: dict[int, Plan] = {}
        self.existing_topics: dict[str, Topic] = {}
        self.checkpoint: Checkpoint | None = None
        self.succeeds_debezium = False
        """The pipeline has no checkpoint, and Debezium is reading its slot."""
        self._servers, self._settings, self._thorough = servers, servers.settings, thorough
        self._reached: set[str] = set()

    def run(self, *, history: bool) -> None:
        servers, thorough = self._servers, self._thorough
        with self._step("checking PostgreSQL", "sql"):
            self.findings += check_server(servers.sql, self._settings)
        with self._step("checking Kafka", "kafka"):
            self.findings += kafka_checks.check_cluster(servers.clients)
        if "sql" in self._reached:
            with self._step("opening a replication connection", "replication"):
                servers.replication.identify_system()
        if thorough and "replication" in self._reached:
            with self._step("trying the output plugin"):
                try_plugin(servers.sql)
        if "kafka" in self._reached:
            with self._step("reading the checkpoint", "checkpoint"):
                kafka_checks.check_rights(servers.clients, own_topics(self._settings))
                try:
                    self.checkpoint = read_checkpoint(servers.clients)
                except UnreadableState:
                    if history:  # otherwise this is `reset`, which is the way out of that
                        raise
        if history and self._reached >= {"replication", "checkpoint"}:
            with self._step("checking for gaps"):
                self._check_history()
        if "sql" in self._reached:
            with self._step("checking the tables"):
                self._check_tables(history)
        if registry := servers.registry:
            with self._step("checking the schema registry"):
                registry.check()
        if "kafka" in self._reached:
            with self._step("checking the topics"):
                self._check_topics()
        is_refused = any(finding.reason in ("sign_in", "kafka_setup") for finding in self.findings)
        self.findings[:0] = intent.judged(self._settings.doubts, is_new=self._is_new or is_refused)
        self.findings = list({finding.what: finding for finding in self.findings}.values())

    @property
    def advice(self) -> list[WalferryError]:
        return [finding for finding in self.findings if isinstance(finding, Advice)]

    @property
    def _is_new(self) -> bool:
        return "checkpoint" in self._reached and self.checkpoint is None

    def verdict(self) -> WalferryError | None:
        """The error to stop with: a gap, or else all the set-up problems in one, or else any other error."""
        gaps = [finding for finding in self.findings if isinstance(finding, GapError)]
        problems = [finding for finding in self.findings if isinstance(finding, SetupError)]
        others = [finding for finding in self.findings if not isinstance(finding, Advice)]
        if gaps:
            return gaps[0]
        if problems:
            return SetupError.of_all(problems)
        return others[0] if others else None

    @contextmanager
    def _step(self, activity: str, reaches: str = "") -> Iterator[None]:
        self._servers.watchdog.beat(activity)
        try:
            yield
        except psycopg.Error as error:
            finding = explain(error)
            if "sql" in self._reached:
                role = Identifier(self._servers.sql.info.user).as_string()
                if "<the role>" in finding.fix:
                    finding.fix = finding.fix.replace("<the role>", role)
            self.findings.append(finding)
        except WalferryError as error:
            self.findings.append(error)
        else:
            self._reached.add(reaches)

    def _add_table_faults(self, faults: Iterable[WalferryError]) -> None:
        """Only `doctor` and a new pipeline report these here. An older one pauses those tables later."""
        if self._thorough or self.checkpoint is None:
            self.findings += faults

    def _check_history(self) -> None:
        slot = self._servers.slot()
        if self.checkpoint:
            idle = slot is not None and slot.active_pid is None
            check_continuity(self._servers, self.checkpoint, is_latest=self._thorough and idle)
            if self._thorough:
                self.findings += stored_problems(self._servers, self.checkpoint)
        elif slot:
            self._check_unclaimed(slot)

    def _check_unclaimed(self, slot: Slot) -> None:
        """The state is read again, as a leader may have noted and made the slot since the first read."""
        servers = self._servers
        with CheckpointReader(servers.clients) as reader:
            self.checkpoint = reader.read()
        if self.checkpoint is None:
            self.succeeds_debezium = slot_ownership.is_read_by_debezium(servers, slot)
            slot_ownership.check_may_take(
                servers, slot, reader.keys, succeeds_debezium=self.succeeds_debezium
            )
            slot_position(slot, slot.name)

    def _check_tables(self, history: bool) -> None:
        settings, sql = self._settings, self._servers.sql
        self.catalog = load_catalog(sql, settings)
        published = list(self.catalog.tables.values())
        self.findings += check_identities(sql, self.catalog.publications)
        tables = dict(self.catalog.tables)
        known = self.checkpoint.pipeline_state.publications if self.checkpoint and history else {}
        for name in settings.publications:
            if name not in self.catalog.publications and name not in known:
                tables = self._tables_to_publish(name) | tables
        self.tables, described = tables, [source.table for source in tables.values()]
        self.findings += intent.judged(intent.idle_patterns(sql, settings, described), is_new=self._is_new)
        self.findings += intent.advise(sql, settings, described)
        reads = settings.unchanged_toast == "reread" or settings.on_truncate == "delete"
        if reads or settings.snapshot == "initial":
            self._add_table_faults(check_readable(sql, list(tables.values())))
        if self._thorough:
            self.findings += left_out(sql, settings, self.catalog.publications)
            for source in published:
                self.findings += unsent_columns(source.published, sql.info.server_version)
            if settings.unchanged_toast == "reread":
                self.findings += check_look_ups(sql, list(tables.values()))
        origin = origin_of(self._servers) if self.checkpoint and "replication" in self._reached else None
        tables = HiddenColumns(settings, remembered_tables(self.checkpoint, origin)).all_today(sql, tables)
        planned = plan_tables(self._servers.planner, [source.table for source in tables.values()])
        self.plans, problems = planned.plans, planned.problems
        self._add_table_faults(problems)
        self.findings += unmatched_patterns(self._servers.planner, described, self.checkpoint)
        if not problems:
            self.findings += unused_steps(settings, self.plans.values())
        if self._thorough:
            self.findings += try_functions(self._servers, tables, self.plans)
        self.findings += [Advice(warning) for plan in self.plans.values() for warning in plan.warnings]
        self.purposes |= data_topics(settings, self._servers.planner, self.plans.values())

    def _tables_to_publish(self, name: str) -> dict[int, SourceTable]:
        if not self._settings.tables:
            raise SetupError(
                f"publication {name} does not exist",
                fix="run the script that `walferry setup` prints, or set WALFERRY_TABLES to have it created",
                reason="publication",
            )
        publication = plan_publication(self._servers.sql, self._settings, name)
        self.findings += publication.problems()
        return source_tables(self._servers.sql, publication.tables())

    def _check_topics(self) -> None:
        servers = self._servers
        kafka_checks.check_rights(servers.clients, self.purposes)
        topics = servers.topics.describe(self.purposes)
        self.existing_topics, of_tables = topics, {plan.topic for plan in self.plans.values()}
        for name, topic in topics.items():
            add = self._add_table_faults if name in of_tables else self.findings.extend
            add(kafka_checks.check_topic(name, topic, self.purposes[name]))
        self.findings += kafka_checks.advise(topics, self.purposes)
        missing = {name: purpose for name, purpose in self.purposes.items() if name not in topics}
        if missing and not self._settings.create_topics:
            self._add_table_faults(map(missing_topic, missing))
        elif missing and self._thorough:
            self.findings += servers.topics.rehearse_creation(dict(list(missing.items())[:_SAMPLED_TABLES]))
        if self.catalog is None or "checkpoint" not in self._reached:
            return
        if self._thorough:
            self.findings += check_sole_writer(servers, self.plans.values())
        if self.checkpoint is None and not any(isinstance(each, SetupError) for each in self.findings):
            layouts = {name: topic.layout for name, topic in topics.items()}
            written = servers.topics.ever_written(layouts)
            plans = [plan for oid, plan in self.plans.items() if oid in self.catalog.tables]
            for plan in [plan for plan in plans if plan.key and plan.topic in written][:_SAMPLED_TABLES]:
                servers.watchdog.beat("comparing a sample of existing records")
                source = self.catalog.tables[plan.table.oid]
                self.findings += check_sample(servers, source, plan, layouts[plan.topic or ""])
