"""The loop's side of following the catalog: it gives the worker jobs, and takes the answers in order."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from weakref import WeakSet

from walferry.errors import UnpublishableError, shown
from walferry.pipeline.core.context import Context
from walferry.pipeline.core.table_store import TableStore
from walferry.pipeline.schema.catalog_follower import CatalogFollower
from walferry.pipeline.schema.catalog_worker import CatalogAnswer, CatalogWorker, CheckedRequest, LookInputs
from walferry.pipeline.schema.remedies import after_rereading
from walferry.pipeline.servers.workers import Workers
from walferry.postgres.visibility import XidSnapshot
from walferry.protocol import Relation, Type
from walferry.records import Plan, Record
from walferry.records.formats.store import SubjectSchema, unregistered
from walferry.records.plans.oversize import oversize_fix
from walferry.state import transitions
from walferry.state.checkpoint import PipelineState
from walferry.state.table_state import Position

_REST_FOR_EACH_SECOND = 20  # with thousands of tables a look takes long, so looks grow rarer
_LONGEST_REST_SECONDS = 30
_MANY_TABLES = 100
_HURRIED_REST_FOR_EACH_SECOND = 10  # while consumers wait for a look
_SHORTEST_REST_SECONDS = 0.05


@dataclass(frozen=True)
class PlanJob:
    """A request to the worker for the plan of one Relation message."""

    oid: int
    xid: int
    publishes: bool
    future: Future[CatalogAnswer]


def look_inputs(
    pipeline_state: PipelineState, store: TableStore, lost_topics: Collection[str] = ()
) -> LookInputs:
    states = store.states
    unwanted = [
        oid
        for oid, pause in store.paused.items()
        if (pause.discarded and not pause.resumes_by_itself) or transitions.has_lost_its_topic(states[oid])
    ]
    unwanted += [oid for oid in states if states[oid].definition.topic in lost_topics] if lost_topics else []
    topics = frozenset((oid, states[oid].definition.topic) for oid in unwanted)
    moves = {oid: state.move for oid, state in states.items() if state.move}
    leaving = {oid: move.topic for oid, move in moves.items() if move.stage == "leaving"}
    return LookInputs(pipeline_state.publications, topics, frozenset(store.faulty), bool(moves), leaving)


class CatalogJobs:
    """Schedules the looks at the catalog, and hands each of the worker's answers to the follower."""

    def __init__(
        self, context: Context, follower: CatalogFollower, catalog: CatalogWorker, worker: Workers
    ) -> None:
        self.follower = follower
        self._settings, self._clock = context.settings, context.clock
        self._pipeline_state, self._store = context.pipeline_state, context.store
        self._catalog, self._worker = catalog, worker
        self._jobs: deque[Future[CatalogAnswer]] = deque()
        self._look_at = self._clock.monotonic() + self._settings.check_seconds
        self._look_began_at: float | None = None
        self._rested_at = 0.0
        self._event_limits: dict[str, int] = {}
        self._opening: tuple[set[str], Future[CatalogAnswer]] | None = None
        self._registering: tuple[frozenset[SubjectSchema], Future[CatalogAnswer]] | None = None
        self._corrected: WeakSet[Plan] = WeakSet()

    def step(self, position: Callable[[], Position]) -> XidSnapshot | None:
        """Takes the answers that are in, and gives the snapshot of the last look among them."""
        snapshot = None
        while self._jobs and self._jobs[0].done():
            answer = self._jobs.popleft().result()
            self._take(answer, position())
            if answer.report:
                snapshot = answer.report.snapshot
        if not self._jobs:
            self._look_when_due()
        return snapshot

    def look_soon(self) -> None:
        self._look_at = 0

    def has_taken(self, job: PlanJob | Future[CatalogAnswer]) -> bool:
        return (job.future if isinstance(job, PlanJob) else job) not in self._jobs

    def plan(
        self,
        relation: Relation,
        types: Mapping[int, Type],
        xid: int,
        partition: Relation | None,
        *,
        publishes: bool,
    ) -> PlanJob:
        job = partial(self._catalog.plan, self._inputs(), relation, types, xid, partition, publishes)
        return PlanJob(relation.oid, xid, publishes, self._submit(job))

    def look_now(self) -> Future[CatalogAnswer]:
        inputs = self._inputs()
        return self._submit(lambda: CatalogAnswer(self._catalog.look(inputs)))

    def look_past(self, xid: int) -> Future[CatalogAnswer]:
        return self._submit(partial(self._catalog.look_past, self._inputs(), xid))

    def may_have_left(self, oid: int, xid: int) -> bool:
        """Whether the table can have left for another pipeline, unseen, before this transaction committed.

        It cannot if a look after the transaction found it in only one publication.
        """
        table, mark = self._store.carried.get(oid), self._pipeline_state.catalog
        if table is None:
            return False
        is_seen = mark is not None and XidSnapshot(mark.xmax, mark.running).sees(xid)
        return not is_seen or len(table.source.traces.listings) > 1

    def check_listings(self, oid: int) -> Future[CatalogAnswer]:
        return self._submit(partial(self._catalog.check_listings, self._inputs(), oid))

    def check(self, request: CheckedRequest) -> Future[CatalogAnswer]:
        return self._submit(partial(self._catalog.check, self._inputs(), request))

    def admits_events(self, records: list[Record]) -> bool:
        """False until a worker has readied their topics and schemas. Raises if an event is refused."""
        if missing := {record[0] for record in records} - self._event_limits.keys():
            if self._opening and self.has_taken(self._opening[1]):
                (names, future), self._opening = self._opening, None
                if (error := future.result().error) and names & missing:
                    raise UnpublishableError(error.what, why=error.why, fix=error.fix, reason="rejected")
            if self._opening is None:
                self._opening = missing, self._submit(partial(self._catalog.open_event_topics, missing))
            return False
        for record in records:
            _check_event_size(record, self._event_limits[record[0]])
        return self.has_schemas(records)

    def has_schemas(self, records: list[Record]) -> bool:
        """If not, a worker registers them. Write the records again then. Raises if one is refused."""
        if not (missing := unregistered(records)):
            return True
        if self._registering and self.has_taken(self._registering[1]):
            (schemas, future), self._registering = self._registering, None
            error = future.result().error
            if error and schemas == missing:
                raise error
        if self._registering is None:
            self._registering = missing, self._submit(partial(self._catalog.register_schemas, missing))
        return False

    def check_rereadable(self, wanted: Iterable[tuple[Plan, tuple[str, ...]]]) -> None:
        """A column that cannot be read again gets the placeholder. A copy mends that, if it is needed."""
        for plan, columns in wanted:
            table = self._store.carried.get(plan.table.oid)
            if table is None and plan.table.oid not in self._store.leaving_sources:
                self.follower.moves.note_shortfall(
                    plan.table.oid, "some of its values could not be read again"
                )
            if table is None or table.plan is plan or plan in self._corrected:
                continue
            if remedy := after_rereading(table, plan, columns, self._settings):
                self._corrected.add(plan)
                self.follower.remedy_past(plan.table.oid, remedy)

    def _look_when_due(self) -> None:
        now = self._clock.monotonic()
        if self._look_began_at is not None:
            earned = min((now - self._look_began_at) * _REST_FOR_EACH_SECOND, _LONGEST_REST_SECONDS)
            if len(self._store.states) > _MANY_TABLES and self._look_at:
                self._look_at = max(self._look_at, now + earned)
            rest = (now - self._look_began_at) * _HURRIED_REST_FOR_EACH_SECOND
            self._look_began_at, self._rested_at = None, now + max(rest, _SHORTEST_REST_SECONDS)
        if now >= self._look_at or (self._pipeline_state.awaits_look and now >= self._rested_at):
            self._look_began_at, self._look_at = now, now + self._settings.check_seconds
            self.look_now()

    def _submit(self, job: Callable[[], CatalogAnswer]) -> Future[CatalogAnswer]:
        self._jobs.append(self._worker.submit("reading the catalog", job))
        return self._jobs[-1]

    def _inputs(self) -> LookInputs:
        return look_inputs(self._pipeline_state, self._store)

    def _take(self, answer: CatalogAnswer, position: Position) -> None:
        if answer.report:
            self.follower.take(answer.report, position)
            self._event_limits |= answer.report.event_limits
        if answer.past:
            self.follower.note_past(*answer.past, answer.plan.topic if answer.plan else None)
        for oid, remedy in answer.remedies.items():
            self.follower.remedy_past(oid, remedy)
        self.follower.remember_topics(answer.layouts)
        self._event_limits |= answer.event_limits


def _check_event_size(record: Record, limit: int) -> None:
    topic, key, value, headers = record
    size = (
        len(key or b"")
        + len(value or b"")
        + sum(len(name) + len(text or b"") for name, text in headers or ())
    )
    if size > limit:
        named = f"key {shown(key.decode(errors='backslashreplace'))}" if isinstance(key, bytes) else "no key"
        raise UnpublishableError(
            f"the event with {named} has {size} bytes, and topic {topic} takes {limit}",
            fix=oversize_fix(topic, size),
            reason="oversize",
        )
