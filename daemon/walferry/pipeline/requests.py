"""Requests, through which `snapshot`, `pause`, `resume` and `verify --repair` reach the daemon.

A request travels through a topic, so that Kafka's ACLs guard it. The command checks it before sending it, and
the daemon checks it again. The daemon takes requests one at a time and in order.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Literal

import structlog
from pydantic import BaseModel, ConfigDict, ValidationError

from walferry.compare.comparison import why_incomparable
from walferry.errors import SetupError, WalferryError
from walferry.kafka.clients import Clients
from walferry.kafka.sending import send_now
from walferry.pipeline.core.context import Context
from walferry.pipeline.core.faults import TableFaults
from walferry.pipeline.core.table_store import TableStore
from walferry.pipeline.schema.catalog_follower import CatalogFollower
from walferry.pipeline.schema.catalog_jobs import CatalogJobs
from walferry.pipeline.schema.catalog_worker import CatalogAnswer
from walferry.pipeline.servers import Restart
from walferry.pipeline.servers.planning import named_oids
from walferry.postgres.catalog import SourceTable
from walferry.postgres.connections import Connection
from walferry.postgres.scanning import check_condition
from walferry.postgres.table_checks import check_readable
from walferry.records import Plan, PlanKind
from walferry.state import transitions
from walferry.state.status import command, is_shown
from walferry.state.table_state import Position, TableState

PAUSING = ("pause", "discard", "resume")

_LONGEST_CONDITION = 100_000

log = structlog.get_logger()

_LONGEST_REFUSAL = 1000
_REFUSALS_KEPT = 20


class Request(BaseModel):
    """What a command asks the daemon to do with some tables. This is a stored format."""

    model_config = ConfigDict(extra="forbid")

    action: Literal["copy", "cancel", "repair", "relocate", "pause", "discard", "resume"]
    tables: list[str]
    """Each as `schema.table`."""
    where: str | None = None

    def check(self, connection: Connection, tables: Mapping[int, tuple[SourceTable, Plan]]) -> list[int]:
        """Returns the oids of its tables. Raises if they cannot be copied or repaired as it asks."""
        oids = named_oids({oid: str(plan.table) for oid, (_, plan) in tables.items()}, self.tables)
        if self.action == "cancel":
            return oids
        if len(self.where or "") > _LONGEST_CONDITION:
            raise SetupError(
                f"--where is longer than {_LONGEST_CONDITION} characters", fix="split the request"
            )
        for oid in oids:
            _check_table(connection, *tables[oid], self)
        if problems := list(check_readable(connection, [tables[oid][0] for oid in oids])):
            raise SetupError.of_all(problems)
        return oids


def send_request(clients: Clients, request: Request) -> int:
    """Gives its offset. The checkpoint says when the daemon has passed it."""
    return send_now(clients, clients.settings.requests_topic, [(None, request.model_dump_json().encode())])


def _check_table(connection: Connection, source: SourceTable, plan: Plan, request: Request) -> None:
    copying = command("snapshot", str(source.table))
    if plan.kind is PlanKind.SKIPPED:
        raise SetupError(
            f"WALFERRY_TRANSFORMS skips {source.table}, so it has no topic to copy it into",
            fix=f"end the `skip` step with: not in {source.table}",
        )
    if plan.outbox and request.where is None:
        raise SetupError(
            f"{source.table} is an outbox",
            why="A copy would publish each of its events a second time.",
            fix=f"choose the events to send: {copying} --where CONDITION",
        )
    if request.action in ("repair", "relocate") and (why := why_incomparable(source, plan)):
        raise SetupError(f"{source.table} cannot be repaired: {why}", fix=f"copy it whole: {copying}")
    if request.where is not None:
        if not plan.key and not plan.outbox:
            raise SetupError(
                f"{source.table} has no key, so a part of it cannot be copied again",
                fix=f"copy it whole: {copying}",
            )
        check_condition(connection, source, request.where)


def tables_to_pause(states: Mapping[int, TableState], request: Request, *, check: bool = True) -> list[int]:
    """Returns the tables that a pause, a discard or a resume applies to.

    Those are the named tables and any that share a topic with one, since a topic's records must stay in
    order. Names are looked up in the checkpoint, so that a dropped table can still be discarded.
    """
    shown = sorted((oid for oid in states if is_shown(states[oid])), key=lambda oid: not states[oid].gone_at)
    named = named_oids({oid: states[oid].name for oid in shown}, request.tables)
    names = {states[oid].name for oid in named}
    planned = {oid: states[oid].definition for oid in shown if states[oid].definition.is_planned}
    topics = {topic for oid in named if oid in planned for topic in planned[oid].topics}
    oids = [
        oid
        for oid in shown
        if states[oid].name in names
        or (oid in planned and planned[oid].topics & topics)
        # A table that was swapped out while it was paused is resumed too. Its waiting changes must reach the
        # topic first, so its successor would otherwise wait for ever.
        or (request.action == "resume" and (pause := states[oid].pause) and pause.topics & topics)
    ]
    if check and request.action == "resume":
        for state in (states[oid] for oid in oids):
            if state.fault and transitions.has_lost_its_topic(state):
                raise SetupError(f"{state.name} cannot catch up: {state.fault.what}", fix=state.fault.fix)
    return oids


def check_beside_copies(states: Mapping[int, TableState], oids: Iterable[int], request: Request) -> None:
    if request.action == "cancel":
        return
    for state in (states[oid] for oid in oids if oid in states):
        if state.pause and state.pause.cause in transitions.ASKED_FOR:
            raise SetupError(f"{state.name} is paused", fix=f"first run `{command('resume', state.name)}`")
        # A table has one copy at a time, and a few rows are not worth starting a whole one again.
        if request.where and state.copying and not state.copying.where:
            raise SetupError(
                f"{state.name} is being copied whole, so --where cannot be served now",
                fix=f"wait for it, or stop it: {command('snapshot --cancel', state.name)}",
            )


def obey(
    request: Request,
    oid: int,
    position: Position,
    store: TableStore,
    faults: TableFaults,
    follower: CatalogFollower,
) -> None:
    """Applies a request to one table. A pause begins at `position`, the main stream's."""
    match request.action:
        case "copy":
            faults.cause_changed(oid)
            follower.request_copy(oid, sweep=request.where is None, where=request.where)
        case "repair":
            store.apply(oid, transitions.repair_requested)
        case "relocate":
            follower.request_relocation(oid)
        case "cancel":
            store.apply(oid, transitions.cancelled)
        case "pause":
            faults.pause(oid, "request", position)
        case "discard":
            store.apply(oid, transitions.discarded, position)
            follower.forget_topics({store.states[oid].definition.topic})
        case "resume":
            faults.cause_changed(oid)
            _resume(oid, store, follower)


def _resume(oid: int, store: TableStore, follower: CatalogFollower) -> None:
    pause = store.paused.get(oid)
    if pause is None or pause.cause == "copy":
        return
    store.apply(oid, transitions.resumed)
    if pause.discarded and store.states[oid].definition.topic:
        follower.request_relocation(oid)


class RequestQueue:
    """The requests that wait. A commit stores each one's outcome with its offset, so it counts once."""

    def __init__(self, context: Context, catalog: CatalogJobs, topic_id: str) -> None:
        self.waiting: deque[tuple[int, bytes]] = deque()
        """Offsets and values. The thread that reads the topic appends them."""
        self.restart: Restart | None = None
        """What the loop is to end the attempt with, after its next commit."""
        self._topic_id, self._pipeline_state, self._catalog = topic_id, context.pipeline_state, catalog
        self._store, self._faults, self._follower = context.store, context.faults, catalog.follower
        self._check: Future[CatalogAnswer] | None = None

    def step(self, position: Callable[[], Position]) -> bool:
        """Takes the next request, and returns whether it did. `position` gives the main stream's."""
        if not self.waiting or self.restart or (self._check and not self._catalog.has_taken(self._check)):
            return False
        offset, value = self.waiting[0]
        refusal = None
        try:
            request = Request.model_validate_json(value)
            if request.action not in PAUSING and self._check is None:
                self._check = self._catalog.check(request)
                return False
            self._obey(request, position())
        except ValidationError:
            refusal = "it is no request that this release knows"
        except SetupError as error:
            refusal = error.what[:_LONGEST_REFUSAL]
        self._finish(offset, refusal)
        return True

    def _obey(self, request: Request, position: Position) -> None:
        store = self._store
        if self._check is None:
            oids = tables_to_pause(store.states, request)
        elif isinstance(error := self._check.result().error, WalferryError):
            raise error
        else:
            oids = [oid for oid in self._check.result().oids if oid in store.states]
            check_beside_copies(store.states, oids, request)
        log.info("took a request", action=request.action, tables=[store.states[oid].name for oid in oids])
        if request.action == "resume" and any(
            oid in store.paused and store.paused[oid].discarded for oid in oids
        ):
            self.restart = Restart()  # this producer may still go by the topic's former partitions
        for oid in oids:
            obey(request, oid, position, store, self._faults, self._follower)

    def _finish(self, offset: int, refusal: str | None) -> None:
        pipeline_state = self._pipeline_state
        if not pipeline_state.next_request(self._topic_id):
            pipeline_state.refusals = {}  # their offsets were another topic's
        pipeline_state.requests = (self._topic_id, offset + 1)
        if refusal:
            log.warning("refused a request", offset=offset, why=refusal)
            pipeline_state.refusals = dict(
                [*pipeline_state.refusals.items(), (offset, refusal)][-_REFUSALS_KEPT:]
            )
        self.waiting.popleft()
        self._check = None
