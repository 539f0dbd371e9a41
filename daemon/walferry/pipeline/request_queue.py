"""Taking the commands' requests, one at a time and in order."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

import structlog
from pydantic import ValidationError

from walferry.errors import SetupError, WalferryError
from walferry.kafka.requests import Request
from walferry.pipeline.context import Context
from walferry.pipeline.requests import PAUSING, check_beside_copies, obey, tables_to_pause
from walferry.pipeline.restart import Restart
from walferry.pipeline.schema.catalog_jobs import CatalogJobs
from walferry.pipeline.schema.catalog_worker import CatalogAnswer
from walferry.state.table_state import Position

log = structlog.get_logger()

_LONGEST_REFUSAL = 1000
_REFUSALS_KEPT = 20


class RequestQueue:
    """The next commit stores a request's outcome together with its offset, so it counts once."""

    def __init__(self, context: Context, catalog: CatalogJobs, topic_id: str) -> None:
        self.waiting: deque[tuple[int, bytes]] = deque()
        """Offsets and values. The thread that reads the topic appends them."""
        self.restart: Restart | None = None
        """What the loop is to end the attempt with, after its next commit."""
        self._topic_id, self._head, self._catalog = topic_id, context.head, catalog
        self._store, self._faults, self._follower = context.store, context.faults, catalog.follower
        self._check: Future[CatalogAnswer] | None = None

    def step(self, position: Callable[[], Position]) -> bool:
        """Whether it took one. `position` gives the main stream's."""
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
        head = self._head
        if not head.next_request(self._topic_id):
            head.refusals = {}  # their offsets were another topic's
        head.requests = (self._topic_id, offset + 1)
        if refusal:
            log.warning("refused a request", offset=offset, why=refusal)
            head.refusals = dict([*head.refusals.items(), (offset, refusal)][-_REFUSALS_KEPT:])
        self.waiting.popleft()
        self._check = None
