"""Which plan converts a relation's changes, at the moment in history where one stream stands."""

from concurrent.futures import Future
from dataclasses import dataclass, replace

from walferry.errors import WalferryError
from walferry.pipeline.core.context import Context
from walferry.pipeline.core.table_store import CarriedTable
from walferry.pipeline.schema.catalog_jobs import CatalogJobs, PlanJob
from walferry.pipeline.schema.catalog_worker import CatalogAnswer
from walferry.protocol import Decoder, Relation, Type
from walferry.records import Plan


@dataclass(frozen=True)
class Resolved:
    """The plan for a relation's changes, or the error that keeps it from having one."""

    plan: Plan | None = None
    """None if the relation's changes give no records."""
    error: WalferryError | None = None


class Relations:
    """The Relation and Type messages that one stream has seen, and the plan for each relation."""

    def __init__(self, context: Context, catalog: CatalogJobs) -> None:
        self._settings, self._store = context.settings, context.store
        self._catalog, self._follower = catalog, catalog.follower
        self._previous_oid = 0
        self._unseen: tuple[int, Relation] | None = None  # a root, and a partition that no look has shown
        self._unconfirmed: set[int] = set()  # tables with hidden columns, whose message waits for a look
        self._unchecked: set[int] = set()  # tables that may have been described for leaving a publication
        self._check: tuple[tuple[int, int], Future[CatalogAnswer]] | None = None
        # The server never says when it has done with a relation. As bytes, each takes very little room.
        self._messages: dict[int, bytes] = {}
        self._types: dict[int, Type] = {}
        self._answers: dict[int, tuple[CarriedTable | None, Plan | None]] = {}
        self._job: PlanJob | None = None
        self._look: tuple[int, Future[CatalogAnswer]] | None = None  # with the transaction that it must see

    @property
    def is_waiting(self) -> bool:
        if self._look and not self._catalog.has_taken(self._look[1]):
            return True
        if self._check and not self._catalog.has_taken(self._check[1]):
            return True
        return self._job is not None and not self._catalog.has_taken(self._job)

    def note_type(self, message: Type) -> None:
        self._types[message.oid] = message

    def note_relation(self, relation: Relation, message: bytes) -> list[int]:
        """Gives the relations to resolve again.

        Before a partition's changes, the stream describes their root, and then the partition.
        """
        root, self._previous_oid = self._previous_oid, relation.oid
        self._follower.note_relation(root, relation)
        self._unseen = (root, relation) if self._may_be_unseen_partition(root, relation.oid) else None
        outdated = [root] if self._unseen else []
        if (table := self._store.carried.get(relation.oid)) and table.source.traces.listings:
            self._unchecked.add(relation.oid)
            outdated.append(relation.oid)
        if self._has_hidden_columns(relation.oid):
            self._unconfirmed.add(relation.oid)
        if self._messages.get(relation.oid) != message or relation.oid in self._unconfirmed:
            self._messages[relation.oid] = message
            self.forget(relation.oid)
            outdated.append(relation.oid)
        return outdated

    def note_truncate(self) -> None:
        """A TRUNCATE describes its tables one after another, and no partition of a root among them."""
        self._previous_oid, self._unseen = 0, None

    def forget(self, oid: int) -> None:
        self._answers.pop(oid, None)

    def resolve(self, oid: int, xid: int, commit_lsn: int, *, publishes: bool) -> Resolved | None:
        """None while a worker finds out. Unless it `publishes`, the plan is only for counting changes."""
        if publishes and oid in self._unchecked and not self._check_listings(oid, xid):
            return None
        found = self._resolve(oid, xid, commit_lsn, publishes=publishes)
        if publishes and found and found.plan:
            self._follower.note_change(oid, commit_lsn)
        return found

    def _check_listings(self, oid: int, xid: int) -> bool:
        """False while a worker finds out whether the table has left for another pipeline. See `moves.py`."""
        check, self._check = self._check, None
        if (check and check[0] == (oid, xid)) or not self._catalog.may_have_left(oid, xid):
            self._unchecked.discard(oid)
            return True
        self._check = (oid, xid), self._catalog.check_listings(oid)
        return False

    def _resolve(self, oid: int, xid: int, commit_lsn: int, *, publishes: bool) -> Resolved | None:
        relation, today = Decoder().decode(self._messages[oid]), self._store.carried.get(oid)
        assert isinstance(relation, Relation)
        if self.is_waiting:
            return None
        job, self._job, self._previous_oid = self._job, None, 0
        # A table can pause while its job runs. The answer is out of date when the table is back.
        if job and (job.oid, job.xid) == (oid, xid) and job.publishes >= publishes:
            answer, self._unseen = job.future.result(), None
            if job.publishes and not answer.error:
                self._unconfirmed.discard(oid)
                self._answers[oid] = (today, answer.plan)
                if answer.past and answer.plan:
                    self._follower.note_past_plan(answer.plan, commit_lsn)
            return Resolved(answer.plan, answer.error if publishes else None)
        if today and _is_renamed(relation, today) and commit_lsn >= self._store.states[oid].named_at:
            if self._look is None or self._look[0] != xid:
                self._look = xid, self._catalog.look_past(xid)
                return None
            # It had today's name both before this change and after it, so the rename was undone.
            relation = replace(relation, namespace=today.plan.table.schema, name=today.plan.table.name)
        if not self._settings.selects(f"{relation.namespace}.{relation.name}"):
            return Resolved()
        partition = self._unseen[1] if self._unseen and self._unseen[0] == oid else None
        if not partition and oid in self._answers and self._answers[oid][0] is today:
            return Resolved(self._answers[oid][1])
        needs_worker = partition or (publishes and (self._settings.uses_registry or oid in self._unconfirmed))
        if today and today.source.relation == relation and not needs_worker:
            return Resolved(today.plan)
        types = {
            each.type_oid: self._types[each.type_oid]
            for each in relation.columns
            if each.type_oid in self._types
        }
        self._job = self._catalog.plan(relation, types, xid, partition, publishes=publishes)
        return None

    def _has_hidden_columns(self, oid: int) -> bool:
        state = self._store.states.get(oid)
        return bool(state and state.definition.hidden)

    def _may_be_unseen_partition(self, root: int, oid: int) -> bool:
        if table := self._store.carried.get(root):
            return table.lacks_partition(oid)
        may_be_new = root not in self._answers
        return root not in (0, oid) and (may_be_new or self._has_hidden_columns(oid))


def _is_renamed(relation: Relation, today: CarriedTable) -> bool:
    return (relation.namespace, relation.name) != (today.plan.table.schema, today.plan.table.name)
