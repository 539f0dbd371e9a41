"""One seeded run: a time of chaos, a time in which the troubles stay, and a time in which they are gone."""

import json
import random
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from unittest.mock import patch

from tests.unit.simulation.audit import Audit
from tests.unit.simulation.catalog import planner_for
from tests.unit.simulation.daemon import Daemon
from tests.unit.simulation.kafka import EVENTS, ROOMY, Crash, Kafka, Topic, partition_of
from tests.unit.simulation.postgres import HUGE, Postgres
from tests.unit.simulation.promises import require
from tests.unit.simulation.workers import Clock
from walferry.errors import GapError, WalferryError
from walferry.metrics import Counters
from walferry.pipeline.backfill import copies
from walferry.pipeline.core.observations import Observations
from walferry.pipeline.requests import Request
from walferry.pipeline.servers import Restart

_JUNK = b'{"before":null,"after":{"id":%d,"n":0,"big":""},"source":{"version":""}}'
_PATIENCE = 1500  # turns
_TABLES = (("a", "b"), ("a", "keyless"), ("a", "b", "keyless"), ("a", "late"), ("outbox", "outbox_2", "a"))
_OUTBOXES = {
    "outbox_tables": "public.outbox*",
    "outbox_topic": EVENTS,
    "outbox_key_column": "id",
    "outbox_id_column": "n",
    "outbox_payload_column": "big",
}
_REQUESTS = ("copy", "repair", "cancel", "pause", "discard")
# A copy or a repair of an outbox is refused, and cancelling its first copy gives events up.
_NOT_OF_OUTBOXES = ("copy", "repair", "cancel")
_TROUBLES = (*_REQUESTS, "crash", "truncate", "rewrite", "lock", "oversize", "revoke", "reject")


@dataclass(frozen=True)
class Scenario:
    """Each run has only a few kinds of trouble, or the cure for one would hide the damage of another."""

    troubles: tuple[str, ...]
    settings: tuple[tuple[str, object], ...]
    tables: tuple[str, ...]
    partitioned: str
    shares_topic: bool
    """Tables a and b do."""
    steps: int
    trouble_rate: float
    pace: tuple[float, float, float]
    """How busy the writers, the workers and the senders are."""
    autocommits: float
    """The share of changes that are transactions of their own."""
    prompt_commits: float
    """The share of commits that are visible at once."""
    has_ranges: bool
    has_room: bool
    """For a second stream."""
    is_standby: bool
    creates_slot: bool
    unchanged_values: float
    """The share of updates that leave the large value alone. Each makes the stream wait for a look-up."""
    longest_batch_seconds: float
    most_keys: int

    @property
    def all_settings(self):
        routing = {
            "topic_routes": "public.a=shop.both,public.b=shop.both",
            "route_key_field": "table",
            "route_key_values": "*={table}",
        }
        more = routing if self.shares_topic else {}
        if "outbox" in self.tables:
            more |= _OUTBOXES
        return self.settings + tuple(more.items())

    @classmethod
    def draw(cls, random):
        settings = {
            "check_seconds": 0.5,
            "snapshot_workers": random.choice([1, 3]),
            "on_schema_change": random.choice(["backfill", "report"]),
            "transaction_records": random.random() < 0.25,
            "unchanged_toast": "reread" if random.random() < 0.8 else "placeholder",
            "on_table_fault": "pause" if random.random() < 0.9 else "block",
        }
        if random.random() < 0.5:
            settings["verify_every_seconds"] = 0.3
        if random.random() < 0.25:
            settings["pause_wal_limit"] = random.choice([1, 100])
        troubles = tuple(random.sample(_TROUBLES, random.choice([1, 2, 3, 3, 5])))
        return cls(
            troubles=troubles,
            settings=tuple(settings.items()),
            tables=random.choice(_TABLES),
            partitioned=random.choice(["a", "keyless", "", "", ""]),
            shares_topic=random.random() < 0.2,
            trouble_rate=random.choice([0.05, 0.12]),
            steps=random.choice([30, 60, 100]),
            pace=(random.choice([0.3, 0.6, 1]), random.choice([0.4, 1]), random.choice([0.4, 1])),
            autocommits=random.choice([0, 0.5, 0.9]),
            prompt_commits=random.choice([0, 0.6, 0.9]),
            has_ranges=random.random() < 0.8,
            has_room=random.random() < 0.85,
            is_standby=random.random() < 0.15,
            creates_slot=random.random() < 0.5,
            unchanged_values=0.8 if "lock" in troubles else random.choice([0, 0.1, 0.5]),
            longest_batch_seconds=random.choice([0.001, 0.1, 15, 15]),
            most_keys=random.choice([1, 50_000, 50_000]),
        )


ORDINARY = {
    "settings": (("check_seconds", 0.5), ("on_schema_change", "report"), ("snapshot_workers", 3)),
    "tables": ("a",),
    "partitioned": "",
    "shares_topic": False,
    "steps": 60,
    "trouble_rate": 0.05,
    "unchanged_values": 0,
    "pace": (1, 1, 1),
    "autocommits": 0.9,
    "prompt_commits": 0.9,
    "has_ranges": True,
    "has_room": True,
    "is_standby": False,
    "creates_slot": False,
    "most_keys": 50_000,
}
"""A scenario's parts that hide nothing, for a test that aims at one kind of fault."""


class _Log:
    def __init__(self, write):
        self.info = self.warning = self.error = lambda event, **details: write(event, details)


@contextmanager
def redirected_log(write=lambda *_: None):
    """Sends the pipeline's log to `write`."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("walferry.pipeline.") and hasattr(module, "log"):
                stack.enter_context(patch.object(module, "log", _Log(write)))
        yield


@cache
def _observations():
    return Observations(Counters(table_label=False))


class World:
    """The models, the daemon between them, and the troubles that a seed brings."""

    def __init__(self, seed, write=lambda *_: None, **fixed):
        """`fixed` are parts of the scenario that are not left to chance."""
        self.random, self.clock, self.write = random.Random(seed), Clock(), write
        scenario = self.scenario = replace(Scenario.draw(self.random), **fixed)
        self.planner, self.observations = planner_for(scenario.all_settings), _observations()
        self.postgres = Postgres(self.random, self.clock, is_standby=scenario.is_standby)
        self.kafka, topics = Kafka({"shop.transaction": Topic()}), {}
        for oid, name in enumerate(scenario.tables, 20001):
            self.postgres.create(
                oid, name, has_key=name != "keyless", is_partitioned=name == scenario.partitioned
            )
            self.postgres.heaps[oid].is_published = name != "late"
            topics[name] = self.kafka.topics.setdefault(self._topic_of(self.postgres.heaps[oid]), Topic())
        self.audit, self.exported = Audit(self.postgres, self.kafka, topics), self.postgres.snapshot()
        self.tables = list(self.audit.tables.values())
        for outbox in (table for table in self.tables if table.heap.is_outbox):
            outbox.copy_can_start_over = not scenario.has_ranges
        self.retries, self.cleanup, self.replays = {}, ExitStack(), 0
        self._crashes, self._troubled, self._locks = "crash" in scenario.troubles, set(), []

    def run(self):
        with self.cleanup, patch.object(copies, "MOST_KEYS", self.scenario.most_keys):
            if "oversize" in self.scenario.troubles:
                self.tables[0].topic.size_limit = HUGE
                self._troubled.add(self.tables[0])
            self.daemon = Daemon(self, Restart(), creates_slot=self.scenario.creates_slot)
            self._run_chaos()
            self._crashes = False
            self._end_transactions(keep=self._locks)
            self._run_until(self._have_others_gone_on, "other tables go on while one is in trouble")
            self._watch_retries()
            self._end_troubles()
            self._run_until(self._is_settled, "everything finishes")
            for table in self.tables:
                table.check_end()
                if table.heap.is_outbox:
                    table.check_lost_events(self.audit.checkpoint.tables[table.heap.oid].lost_events)
                if table.heap.is_outbox and self.scenario.creates_slot and not table.given_up_until:
                    table.check_old_events(table.heap.rows(self.postgres.snapshot().sees))
        return self.audit.seen

    def maybe_crash(self):
        if self._crashes and self.random.random() < 0.04:
            raise Crash

    def _topic_of(self, heap):
        if heap.is_outbox:
            return EVENTS
        is_shared = self.scenario.shares_topic and heap.name in ("a", "b")
        return "shop.both" if is_shared else f"shop.public.{heap.name}"

    def _run_chaos(self):
        random, pace = self.random, self.scenario.pace
        for _ in range(self.scenario.steps):
            self.tables[-1].heap.is_published |= random.random() < 0.05
            while random.random() < pace[0] * 0.7:
                self._use_database()
            if random.random() < self.scenario.trouble_rate:
                trouble, table = random.choice(self.scenario.troubles), random.choice(self.tables)
                if not (table.heap.is_outbox and trouble in _NOT_OF_OUTBOXES):
                    self.write(trouble, table.heap.name)
                    getattr(self, f"_{trouble}")(table)
            self.clock.now += random.choice([0.001, 0.01, 0.03, 0.03, 0.1, 0.7])
            self._step(*pace[1:], random.choice([1, 2, 4, 30, 30]))

    def _watch_retries(self):
        """A try replays what the slot holds, so a table whose fault stays may try only rarely."""
        states = self.audit.checkpoint.tables.values() if self.audit.checkpoint else ()
        if not any(state.pause and state.fault for state in states):
            return
        for _ in range(2):  # at first, tables without a fault may still be catching up
            before = self.replays
            for _ in range(30):
                self._step(1, 1, 100)
                self.clock.now += 0.2
        require(
            self.replays - before <= 2 * len(self._troubled),
            "a faulty table tries rarely",
            self.replays - before,
        )

    def _run_until(self, is_done, promise):
        rest = 0.01
        for _ in range(_PATIENCE):
            if is_done():
                return
            rest = 0.01 if self._step(1, 1, 100) else min(rest * 2, 1)
            self.clock.now += rest
        require(False, promise, self.audit.checkpoint and dict(self.audit.checkpoint.tables))

    def _step(self, workers_chance, senders_chance, frames):
        daemon, postgres = self.daemon, self.postgres
        daemon.lanes.step(workers_chance)
        daemon.lanes.step(workers_chance**2)
        for sender in daemon.slots.senders:
            if self.random.random() < senders_chance:
                sender.send(frames)
        try:
            progressed = daemon.turn()
        except Crash:
            self._crash()
            return True
        except Restart as restart:
            self.write("restart", restart.__dict__)
            self._start(restart)
            return True
        except WalferryError as error:
            if self.planner.settings.on_table_fault != "block" or isinstance(error, GapError):
                raise
            self.write("blocked", error.what)
            self._start(Restart())
            return False
        if (lsn := daemon.slots.reported_lsn) > postgres.slot_lsn:
            self.audit.check_confirmation(lsn)
            postgres.slot_lsn = lsn if self.random.random() < senders_chance else postgres.slot_lsn
        return progressed

    def _start(self, restart):
        self.daemon.loop.scheduler.close()
        self.daemon = Daemon(self, restart)

    def _open_transaction(self):
        found = [each for each in self.postgres.running if not each.commit_lsn and each not in self._locks]
        return self.random.choice(found) if found and self.random.random() < 0.8 else self.postgres.begin()

    def _use_database(self):
        postgres, random, dice = self.postgres, self.random, self.random.random()
        ending = [each for each in postgres.running if each not in self._locks]
        if dice < 0.55 or not ending:
            table = random.choice(self.tables)
            is_alone = random.random() < self.scenario.autocommits
            postgres.write(
                transaction := postgres.begin() if is_alone else self._open_transaction(),
                table.heap,
                is_huge=table.topic.size_limit == HUGE and dice < 0.08,
                keeps_big=random.random() < self.scenario.unchanged_values,
                moves_big_values=self.planner.settings.unchanged_toast == "reread",
            )
            if is_alone:
                self._commit(transaction)
        elif (transaction := random.choice(ending)).commit_lsn:
            if random.random() < 0.5 + self.scenario.prompt_commits:
                postgres.reveal(transaction)
        elif dice < 0.58:
            postgres.roll_back(transaction)
        else:
            self._commit(transaction)

    def _commit(self, transaction):
        self.postgres.commit(transaction)
        if transaction in self.postgres.running and self.random.random() < self.scenario.prompt_commits:
            self.postgres.reveal(transaction)
        self.audit.follow_wal()
        changes = [
            (
                each.lsn,
                each.kind,
                [heap.name for heap in each.heaps],
                each.old and each.old[:2],
                each.new and each.new[:2],
            )
            for each in transaction.changes
        ]
        self.write("commit", transaction.xid, transaction.commit_lsn, changes)

    def _end_transactions(self, keep=()):
        for transaction in [each for each in self.postgres.running if each not in keep]:
            if not transaction.commit_lsn:
                self._commit(transaction)
            if transaction in self.postgres.running:
                self.postgres.reveal(transaction)

    def _ask(self, action, table):
        self.write("request", action, table.heap.name)
        self.kafka.requests.append(Request(action=action, tables=[f"public.{table.heap.name}"]))

    def _toggle(self, table, action):
        asked = [each.action for each in self.kafka.requests if each.tables == [f"public.{table.heap.name}"]]
        last = [each for each in asked if each in ("pause", "discard", "resume")][-1:]
        self._troubled.add(table)
        self._ask(
            "resume" if last in (["pause"], ["discard"]) and self.random.random() < 0.8 else action, table
        )

    def _crash(self, _table=None):
        self.write("crashed")
        self.retries = {}
        self._start(Restart())

    def _copy(self, table):
        self._ask("copy", table)

    def _cancel(self, table):
        self._ask("cancel", table)

    def _repair(self, table):
        """Somebody else has written to the topic. A row with a placeholder is not meant to be repaired."""
        if table.heap.has_key and table.topic.records and self.planner.settings.unchanged_toast == "reread":
            key = self.random.choice(table.topic.records)[1]
            table = self.audit.tables[json.loads(key).get("table", table.heap.name)]
            value = self.random.choice([None, _JUNK % json.loads(key)["id"]])
            table.is_damaged = True
            table.topic.records.append((partition_of(key, table.topic.partitions), key, value))
            if self.planner.settings.verify_every_seconds < 1 and self.random.random() < 0.5:
                table.awaits_check = True
            else:
                self._ask("repair", table)

    def _pause(self, table):
        self._toggle(table, "pause")

    def _discard(self, table):
        if table.is_discarded and self.audit.requests_taken == len(self.kafka.requests):
            table.topic.partitions += self.random.randrange(2)
        self._toggle(table, "discard")

    def _truncate(self, table):
        heaps = [each.heap for each in self.tables if each is table or self.random.random() < 0.5]
        if heaps := [heap for heap in heaps if heap.is_published]:
            with self._alone_on(heaps) as transaction:
                self.postgres.truncate(transaction, heaps)

    def _rewrite(self, table):
        if table.heap.is_outbox:
            table.was_rewritten = True
        with self._alone_on([table.heap]) as transaction:
            self.postgres.rewrite(transaction, table.heap)

    @contextmanager
    def _alone_on(self, heaps):
        """Gives a transaction that has outwaited their writers. It may go on to change rows."""
        self._await_writers(heaps)
        yield (transaction := self._open_transaction())
        if self.random.random() < 0.6:
            self._end_transactions(keep=[each for each in self.postgres.running if each is not transaction])

    def _await_writers(self, heaps):
        others = [each for each in self.postgres.running if each.writes.isdisjoint(heaps)]
        self._end_transactions(keep=[*others, *self._locks])

    def _lock(self, table):
        self._troubled.add(table)
        if self._locks:
            self.postgres.roll_back(self._locks.pop())
        else:
            self._await_writers([table.heap])
            self._locks.append(self.postgres.begin())
            self.postgres.lock(self._locks[0], [table.heap])

    def _oversize(self, _table):
        if self.random.random() < 0.3:
            self.tables[0].topic.size_limit = ROOMY

    def _revoke(self, table):
        if self.audit.checkpoint:  # a pipeline that has not begun refuses to
            self._troubled.add(table)
            table.heap.is_readable = not table.heap.is_readable

    def _reject(self, table):
        self._troubled.add(table)
        table.topic.rejects = not table.topic.rejects

    def _have_others_gone_on(self):
        troubled = [table.topic for table in self._troubled]
        if troubled and self.planner.settings.on_table_fault == "block":
            return True
        others = [table for table in self.tables if table.topic not in troubled and table.heap.has_key]
        return not any(table.first_unpublished for table in others)

    def _end_troubles(self):
        self._mended_at, self._first_checks = self.clock.now, {}
        self._end_transactions()
        for table in self.tables:
            table.heap.is_readable = table.heap.is_published = True
            table.topic.rejects, table.topic.size_limit = False, ROOMY
            asked = {
                each.action for each in self.kafka.requests if each.tables == [f"public.{table.heap.name}"]
            }
            if asked & {"pause", "discard"}:
                self._ask("resume", table)

    def _is_settled(self):
        """Like an operator, it asks again for what was refused, and for what `status` advises."""
        audit, postgres = self.audit, self.postgres
        if audit.requests_taken < len(self.kafka.requests) or audit.checkpoint is None:
            return False
        if audit.refused:
            self.kafka.requests += [each for each in audit.refused if each.action == "repair"]
            audit.refused.clear()
            return False
        for table in self.tables:
            state = audit.checkpoint.tables.get(table.heap.oid)
            if not state or state.has_work or state.pause or state.overlap or state.suspicion or state.fault:
                return False
            if {leaf.filenode for leaf in state.definition.leaves.values()} != {table.heap.files[-1].node}:
                return False
            if state.lost_from_xid is not None:
                return False
            if table.heap.is_outbox:
                continue
            if state.incomplete or state.stale:
                self._ask("copy", table)
                return False
            if state.whole_from is None:
                return False
            if table.awaits_check and not self._is_checked_anew(table, state.equal_at or 0):
                return False
        return postgres.slot_lsn >= postgres.flushed

    def _is_checked_anew(self, table, equal_at):
        """The first check that ends after the troubles may have begun before the damage."""
        return equal_at >= self._mended_at and equal_at > self._first_checks.setdefault(table, equal_at)
