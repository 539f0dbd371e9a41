"""Two pipelines of one database, between which an operator moves table `a` there and back.

Each `Side` is the world as one of the two daemons sees it. One audit judges their topics.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

from tests.unit.simulation.catalog import Catalog, planner_for
from tests.unit.simulation.daemon import Daemon
from tests.unit.simulation.kafka import Crash, Kafka
from tests.unit.simulation.postgres import Transaction
from tests.unit.simulation.promises import require
from tests.unit.simulation.world import ORDINARY, World
from walferry.kafka.topics import Layout
from walferry.pipeline.core.table_store import CarriedTable
from walferry.pipeline.requests import Request
from walferry.pipeline.schema.catalog_reader import CatalogReport
from walferry.pipeline.schema.catalog_worker import CatalogAnswer
from walferry.pipeline.schema.definitions import define
from walferry.pipeline.servers import Restart
from walferry.pipeline.servers.destinations import owned_topic_error
from walferry.postgres.listings import Listing
from walferry.state.checkpoint import CatalogMark
from walferry.state.neighbours import Holder
from walferry.state.status import status_of
from walferry.state.table_state import SharedListing

NAMES = {"first": 1, "second": 2}
"""Each pipeline's name, which is also its publication's, with that publication's oid."""
_HARMLESS = ("crash", "stop", "pause")


@dataclass(eq=False)
class Row:
    """A row of `pg_publication_rel`."""

    listing: Listing
    added: Transaction
    dropped: Transaction | None = None

    def sends(self, change):
        return self.added.commit_lsn < change.lsn < (self.dropped.commit_lsn if self.dropped else math.inf)


class Slot:
    """The database through one pipeline's slot and publication."""

    def __init__(self, world, publication):
        self.slot_lsn = world.postgres.slot_lsn
        self._world, self._publication, self._commits = world, publication, []

    def __getattr__(self, name):
        return getattr(self._world.postgres, name)

    @property
    def commits(self):
        for transaction in self._world.postgres.commits[len(self._commits) :]:
            changes = [replace(each, is_sent=self._is_sent(each)) for each in transaction.changes]
            self._commits.append(replace(transaction, changes=changes))
        return self._commits

    def _is_sent(self, change):
        rows = self._world.rows[change.heaps[0]]
        return any(row.listing.publication == self._publication and row.sends(change) for row in rows)


@cache
def _listed(planner, table, own, listings):
    leaves = tuple(replace(leaf, memberships=frozenset({own.row})) for leaf in table.source.published.leaves)
    traces = replace(table.source.traces, listings=listings, publications={own.publication: "1:a"})
    source = replace(table.source, published=replace(table.source.published, leaves=leaves), traces=traces)
    return CarriedTable(source, table.plan, define(source, table.plan, planner.settings))


class SharedCatalog(Catalog):
    """Stands in for `CatalogWorker`, with its topic claims and its `MoveReads`."""

    def __init__(self, side):
        super().__init__(side)
        self.claimed = set()
        self._side, self._writers, self._tables = side, {}, {}
        self._known = set(side.checkpoint.tables if side.checkpoint else ())

    def look(self, inputs):
        side, postgres = self._side, self._side.postgres
        snapshot, lsn = postgres.snapshot(), postgres.lsn
        today = {oid: table for oid, heap in postgres.heaps.items() if (table := self._today(heap))}
        faults = {oid: error for oid, table in today.items() if (error := self._refusal(table.plan))}
        ready = {oid: table for oid, table in today.items() if oid not in faults}
        tables = {oid: table for oid, table in ready.items() if self._carried.get(oid) is not table}
        gone, self._known = frozenset(self._known - today.keys()), set(today)
        self._carried, self._tables = ready, today
        self.claimed = {table.plan.topic for table in ready.values()}
        shared = {oid for oid, table in today.items() if len(table.source.traces.listings) > 1}
        postgres.flush()
        return CatalogReport(
            publications={side.name: NAMES[side.name]},
            mark=CatalogMark(lsn=lsn, xmax=snapshot.xmax, running=snapshot.running),
            lsn=lsn,
            complete=True,
            tables=tables,
            gone=gone,
            faults=faults,
            layouts=dict.fromkeys(self.claimed, Layout("id", 1)),
            used_topics={name: (len(it.records),) for name, it in side.kafka.topics.items() if it.records},
            partners={side.other.name: side.other.checkpoint} if side.other.checkpoint else {},
            awaited_topics={oid: today[oid].plan.topic for oid in faults},
            listed_by=dict.fromkeys(shared, frozenset(NAMES)),
            shared_listings={oid: proof for oid in shared if (proof := self._proof(postgres.heaps[oid]))},
            leaving_sources={
                oid: self._table(postgres.heaps[oid]).source for oid in (*gone, *inputs.leaving)
            },
        )

    def check_listings(self, inputs, oid):
        side, heap = self._side, self._side.postgres.heaps[oid]
        if len(rows := side.visible_rows(heap)) > 1:
            for row in (row for row in rows if row.dropped):
                side.postgres.reveal(row.dropped)  # the worker waits for that
        return CatalogAnswer(self.look(inputs) if self._today(heap) is not self._tables.get(oid) else None)

    def plan(self, inputs, relation, _types, xid, _partition, _publishes):
        postgres = self._side.postgres
        for transaction in [each for each in postgres.running if each.xid == xid]:
            postgres.reveal(transaction)  # the worker waits for that
        report, plan = self.look(inputs), self._table(postgres.heaps[relation.oid]).plan
        past = None if relation.oid in self._carried else (relation.oid, str(plan.table), postgres.lsn)
        error = None if plan.topic in inputs.leaving.values() else self._refusal(plan)
        return CatalogAnswer(report, error=error, plan=plan, past=past)

    def waits_for(self, heap):
        """The transactions that a proof must outlast."""
        return set(self._side.postgres.writers(heap))

    def _today(self, heap):
        listings = [row.listing for row in self._side.visible_rows(heap)]
        own = next((each for each in listings if each.publication == NAMES[self._side.name]), None)
        rows = frozenset(each.row for each in listings)
        return own and _listed(self._side.planner, _ByIdentity(self._table(heap)), own, rows)

    def _refusal(self, plan):
        other, stored = self._side.other, self._side.checkpoint
        if plan.topic in self.claimed or (stored and plan.topic in stored.topics):
            return None
        is_claimed = other.daemon and plan.topic in other.catalog.claimed
        if is_claimed or (other.checkpoint and plan.topic in other.checkpoint.owned_topics):
            error = owned_topic_error(plan.topic, Holder(other.name, is_owner=True))
            error.table = str(plan.table)
            return error
        return None

    def _proof(self, heap):
        postgres, rows = self._side.postgres, self._side.visible_rows(heap)
        listings = frozenset(row.listing for row in rows)
        writers = self._writers.setdefault(listings, self.waits_for(heap))
        if postgres.snapshot().unseen(writers) or any(row.dropped for row in rows):
            return None
        return SharedListing(timeline=1, lsn=postgres.lsn, listings=listings)


class _ByIdentity:
    """Makes a table the key of a cache."""

    def __init__(self, table):
        self.source, self.plan = table.source, table.plan

    def __hash__(self):
        return id(self.source)

    def __eq__(self, other):
        return self.source is other.source


class Side:
    """One pipeline. What it does not have for itself is the world's."""

    def __init__(self, world, name):
        self.name, self.other, self.daemon, self.checkpoint = name, None, None, None
        self.planner = planner_for((*world.scenario.all_settings, ("name", name)))
        self.postgres, self.kafka = Slot(world, NAMES[name]), Kafka(world.kafka.topics)
        self.audit, self.retries, self.replays = self, {}, 0
        self._world = world

    def __getattr__(self, name):
        return getattr(self._world, name)

    def write(self, *words):
        self._world.write(f"[{self.name}]", *words)

    def state_of(self, heap):
        return self.checkpoint and self.checkpoint.tables.get(heap.oid)

    def start(self, restart=None):
        self.stop()
        self.catalog = SharedCatalog(self)
        self.daemon = Daemon(self, restart or Restart(), catalog=self.catalog)

    def stop(self):
        if self.daemon:
            self.daemon.loop.scheduler.close()
        self.daemon = None

    def take(self, records, checkpoint, _given_up):
        """One Kafka transaction."""
        self.checkpoint = checkpoint
        self._world.take(self, records)

    def step(self, workers_chance, senders_chance, frames):
        daemon = self.daemon
        daemon.lanes.step(workers_chance)
        for sender in daemon.slots.senders:
            if self.random.random() < senders_chance:
                sender.send(frames)
        try:
            progressed = daemon.turn()
        except (Crash, Restart) as end:
            self.write("ends with", repr(end))
            self.start(end if isinstance(end, Restart) else None)
            return True
        self.postgres.slot_lsn = max(self.postgres.slot_lsn, daemon.slots.reported_lsn)
        return progressed


class MovingWorld(World):
    """A `careful` operator waits for `status` between the two statements. Any other runs them at random."""

    def __init__(self, seed, write=lambda *_: None, *, careful, **fixed):
        fixed = {"tables": ("a", "b", "c"), "steps": 150, "trouble_rate": 0.08, **fixed}
        super().__init__(seed, write, **{name: ORDINARY[name] for name in _ORDINARY_PARTS} | fixed)
        self.sides = [Side(self, name) for name in NAMES]
        self.sides[0].other, self.sides[1].other = reversed(self.sides)
        self.moving, self.seen = self.tables[0], Counter()
        self.rows = {table.heap: [] for table in self.tables}
        for table, side in zip(self.tables, (self.sides[0], *self.sides), strict=True):
            self._add(table.heap, side)
        self._end_transactions()
        self._is_careful, self._owner, self._is_copied = careful, self.sides[0], False
        self._speeds = dict.fromkeys(self.sides, 1)
        if not careful:
            self.moving.given_up_until = math.inf

    def run(self):
        with self.cleanup:
            for side in self.sides:
                side.start()
            self._run_until(self._is_settled, "everything finishes")
            self._is_copied = True
            self._run_chaos()
            self._crashes = False
            self._end_transactions()
            for side in self.sides:
                side.start()
                side.kafka.requests.append(Request(action="resume", tables=["public.a"]))
            self._run_until(self._has_last_move_ended, "every move ends")
            for table in self.tables:
                table.check_end()
        return self.seen

    def visible_rows(self, heap):
        sees = self.postgres.snapshot().sees
        rows = self.rows[heap]
        return [it for it in rows if sees(it.added.xid) and not (it.dropped and sees(it.dropped.xid))]

    def take(self, side, records):
        copied = self.audit.seen["r*"]
        # Statements in any order may lose single changes, or repeat them. The topic must still end right.
        self.audit.take_records([it for it in records if self._is_careful or it[0] != "shop.public.a"])
        if self._is_copied and self._is_careful and set(self.scenario.troubles) <= set(_HARMLESS):
            require(self.audit.seen["r*"] == copied, "a careful move needs no copy")
        state, position = side.state_of(self.moving.heap), side.checkpoint.pipeline_state.position
        if state and state.move:
            self.seen[state.move.stage] += 1
        is_listed = any(self._is_own(row, side) and not row.dropped for row in self.rows[self.moving.heap])
        if (
            self._is_careful
            and is_listed
            and state
            and state.whole_from
            and not (state.pause or state.gone_at or position.done)
        ):
            self.moving.check_whole(position.lsn)

    def _step(self, workers_chance, senders_chance, frames):
        progressed = False
        for side in self.sides:
            if side.daemon:
                progressed |= side.step(workers_chance, senders_chance * self._speeds[side], frames)
        return progressed

    def _run_chaos(self):
        random, pace = self.random, self.scenario.pace
        for _ in range(self.scenario.steps):
            while random.random() < pace[0] * 0.7:
                self._use_database()
            if random.random() < self.scenario.trouble_rate:
                self._trouble(random.choice(self.scenario.troubles), random.choice(self.sides))
            if random.random() < 0.05:
                self._speeds[random.choice(self.sides)] = random.choice([0.05, 1])
            if random.random() < (0.3 if self._is_careful else 0.1):
                self._operate()
            self.clock.now += random.choice([0.001, 0.01, 0.03, 0.03, 0.1, 0.7])
            self._step(*pace[1:], random.choice([1, 2, 4, 30, 30]))
        self._speeds = dict.fromkeys(self.sides, 1)

    def _trouble(self, trouble, side):
        self.write(trouble, side.name)
        if trouble == "truncate":
            with self._alone_on([self.moving.heap]) as transaction:
                self.postgres.truncate(transaction, [self.moving.heap])
        elif trouble == "stop" and side.daemon:
            side.stop()
        elif trouble in ("stop", "crash"):
            side.start()
        elif trouble == "pause":
            is_paused = side.kafka.requests and side.kafka.requests[-1].action == "pause"
            side.kafka.requests.append(
                Request(action="resume" if is_paused else "pause", tables=["public.a"])
            )
        else:
            side.kafka.requests.append(Request(action=trouble, tables=["public.a"]))

    def _operate(self):
        """Runs the next statement, unless the last one still holds its lock, or care forbids it."""
        heap, owner, rows = self.moving.heap, self._owner, self.rows[self.moving.heap]
        if any(each in self.postgres.running for row in rows for each in (row.added, row.dropped)):
            return
        listing = [side for side in self.sides if any(self._is_own(r, side) for r in self.visible_rows(heap))]
        if not self._is_careful:
            side = self.random.choice(self.sides)
            (self._drop if side in listing else self._add)(heap, side)
        elif len(listing) == 1 and (state := owner.state_of(heap)) and state.whole_from and not state.move:
            self._add(heap, owner.other)
        elif len(listing) == 2 and self._is_ready():
            self._drop(heap, owner)
            self._owner = owner.other

    def _is_ready(self):
        """As the taker says, or as the giver does of a taker that has been stopped since before that."""
        giver, taker = self._owner, self._owner.other
        given, taken = giver.state_of(self.moving.heap), taker.state_of(self.moving.heap)
        if taken and "is ready" in (status_of(taken).move or ""):
            return True
        if taker.daemon or taken or "is ready" not in (status_of(given).move or ""):
            return False
        return taker.checkpoint.pipeline_state.position.lsn <= given.shared_listing.lsn

    def _alter(self, heap):
        transaction = self.postgres.begin()
        transaction.invalidates = {heap}
        self._commit(transaction)
        return transaction

    def _add(self, heap, side):
        self.write("ADD TABLE", heap.name, side.name)
        transaction = self._alter(heap)
        self.rows[heap].append(Row(Listing(str(transaction.xid), NAMES[side.name], "1"), transaction))

    def _drop(self, heap, side):
        self.write("DROP TABLE", heap.name, side.name)
        [row] = [row for row in self.visible_rows(heap) if self._is_own(row, side)]
        row.dropped = self._alter(heap)

    def _is_own(self, row, side):
        return row.listing.publication == NAMES[side.name]

    def _has_last_move_ended(self):
        heap = self.moving.heap
        count = len(self.visible_rows(heap))
        if count == 0:
            self._add(heap, self._owner)
        elif count == 2 and self._is_careful:
            self._operate()
        elif count == 2:
            self._drop(heap, self._owner)
        self._end_transactions()
        return count == 1 and self._is_settled()

    def _is_settled(self):
        for side in self.sides:
            if side.checkpoint is None or side.postgres.slot_lsn < self.postgres.flushed:
                return False
            if side.checkpoint.pipeline_state.next_request("requests") < len(side.kafka.requests):
                return False
            for table in self.tables:
                state = side.state_of(table.heap)
                if any(self._is_own(row, side) for row in self.visible_rows(table.heap)) != bool(state):
                    return False
                if state and (state.whole_from is None or state.pause or state.move or state.suspicion):
                    return False
        return side.checkpoint.pipeline_state.checked_lsn >= self.postgres.commits[-1].end_lsn


_ORDINARY_PARTS = ("settings", "partitioned", "shares_topic", "is_standby", "creates_slot", "most_keys")
