"""The regular check of each topic against its table, with nobody asking.

A check only reads, so its table stays whole for consumers meanwhile. If it finds a difference, it asks for
the same remedy as a migration would, which only adds records. It asks again at each check while
a misplaced record can mislead: see `compare/misplaced.py`. `check_schedule.py` decides whose turn it is.

A difference is real only if nothing else explains it. So a check counts only if its table's state has stayed
as it was until two things have happened: the stream has passed the scan, and the catalog has been read
since. Any migration, TRUNCATE or pause that the scan could have seen has changed that state by then.

Tables that may be small are first tried together, as `compare/small_tables.py` describes. Each that is not
found equal in that way gets a check of its own.
"""

from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass

import psycopg
import structlog

from walferry.check_schedule import CheckSchedule, LastCheck, cost
from walferry.compare.comparison import Findings, OverBudget, why_incomparable
from walferry.compare.small_tables import SMALL_TABLE_BYTES, TABLES_AT_ONCE, Candidate
from walferry.metrics import Counters
from walferry.pipeline.backfill.sweep_reads import SmallTablesRead, SweepRead, SweepReads
from walferry.pipeline.backfill.sweeps import Steps, result_of
from walferry.pipeline.core.context import Context
from walferry.pipeline.core.faults import MAYBE_OF_A_TABLE
from walferry.pipeline.core.table_store import CarriedTable
from walferry.pipeline.schema.catalog_jobs import CatalogJobs
from walferry.pipeline.schema.remedies import after_difference, after_many_misplaced, deletes_truncated_keys
from walferry.pipeline.stream.stream import ChangeStream, MainRole
from walferry.postgres.scanning import TableUnavailable
from walferry.settings import Settings
from walferry.state import transitions
from walferry.state.table_state import TableState

log = structlog.get_logger()

_RETRY_SHARE = 0.1  # of VERIFY_EVERY_SECONDS, after which a check that came to no end is tried again


def is_checkable(table: CarriedTable, settings: Settings) -> bool:
    """Whether the settings promise that the topic equals the table."""
    return not (
        why_incomparable(table.source, table.plan) or table.plan.key_may_repeat or settings.skip_origins
    )


def is_at_rest(state: TableState) -> bool:
    """Whether its topic is held to equal it, with no work, doubt or pause that could explain a difference."""
    is_interrupted = state.pause or state.fault or state.suspicion or state.gone_at
    return state.whole_from is not None and transitions.is_whole(state) and not is_interrupted


@dataclass
class _Check:
    """The check that is under way, and what it waits for."""

    oid: int
    table: CarriedTable
    state: TableState
    """As it was when the check began."""
    read: SweepRead
    steps: Steps[Findings]
    awaited: Callable[[], bool] = lambda: True


@dataclass
class _JointCheck:
    """The check of many small tables that is under way."""

    tables: dict[int, tuple[CarriedTable, TableState]]
    """As they were when it began."""
    read: SmallTablesRead
    equal: Future[dict[int, int]]

    @property
    def expected_cost(self) -> int:
        return sum(cost(state.last_check.size) for _, state in self.tables.values())


class Checks:
    """Makes one check at a time on the sweep worker, while no copy or sweep has anything to do."""

    def __init__(
        self,
        context: Context,
        main: ChangeStream[MainRole],
        catalog: CatalogJobs,
        reads: SweepReads,
        counters: Counters,
    ) -> None:
        self._counters = counters
        self._settings, self._clock, self._store = context.settings, context.clock, context.store
        self._pipeline_state = context.pipeline_state
        self._main, self._catalog, self._reads = main, catalog, reads
        self._current: _Check | None = None
        self._joint: _JointCheck | None = None
        self._left_over: set[int] = set()  # by a joint check, and so due for one of their own
        self._choose_at = 0.0

    def step(self) -> bool:
        """Returns whether a check has taken a step."""
        if self._joint:
            return self._step_joint(self._joint)
        if self._current is None:
            self._start()
        elif not self._still_counts(self._current):
            self.close()
        if (check := self._current) is None or not check.awaited():
            return False
        try:
            check.awaited = next(check.steps)
            return True
        except StopIteration as end:
            self._conclude(check, end.value)
        except OverBudget as shortfall:
            self._store.apply(
                check.oid, transitions.checked, LastCheck(check.state.last_check.at, shortfall.size)
            )
        except (TableUnavailable, *MAYBE_OF_A_TABLE) as failure:  # the stream must not suffer for a check
            self._postpone(check, failure)
        self.close()
        self._choose_at = 0
        return True

    def close(self) -> None:
        if check := self._current:
            self._current = None
            check.steps.close()
            check.read.close()
            self._charge(cost(check.read.bytes_read) - cost(check.state.last_check.size))
        self._close_joint([])

    @property
    def _schedule(self) -> CheckSchedule:
        if self._pipeline_state.checks is None:
            self._pipeline_state.checks = CheckSchedule.begin(self._clock.time())
        return self._pipeline_state.checks

    def _charge(self, size: int) -> None:
        self._pipeline_state.checks = self._schedule.charged(self._settings, size)

    def _has_other_work(self) -> bool:
        """Work that waits for an operator does not count, or one table's fault would end all checking."""
        store = self._store
        for oid in store.copying | store.sweeping:
            state = store.states[oid]
            if not state.fault and (state.pause is None or state.pause.cause == "copy"):
                return True
        return False

    def _is_unchanged(self, oid: int, table: CarriedTable, state: TableState) -> bool:
        return self._store.states.get(oid) is state and self._store.carried.get(oid) is table

    def _still_counts(self, check: _Check) -> bool:
        return self._is_unchanged(check.oid, check.table, check.state) and not self._has_other_work()

    def _start(self) -> None:
        settings, store, now = self._settings, self._store, self._clock.time()
        if not settings.verify_every_seconds or self._clock.monotonic() < self._choose_at:
            return
        self._choose_at = self._clock.monotonic() + settings.check_seconds
        schedule = self._schedule
        if self._main.behind_since is not None or self._has_other_work():
            return
        held_topics = {topic for pause in store.paused.values() for topic in pause.topics}
        candidates = {
            oid: store.states[oid].last_check
            for oid, table in store.carried.items()
            if schedule.is_due(settings, store.states[oid].last_check, now)
            and is_at_rest(store.states[oid])
            and is_checkable(table, settings)
            and table.plan.topic not in held_topics
        }
        if (oid := schedule.next_table(settings, candidates, now)) is None:
            return
        if self._may_be_small(oid):
            longest_waiting = sorted(candidates, key=lambda each: candidates[each].at)
            self._start_joint(
                filter(self._may_be_small, [oid, *longest_waiting]), schedule.budget(settings, now)
            )
        else:
            self._start_own(oid, schedule.budget(settings, now))

    def _may_be_small(self, oid: int) -> bool:
        state = self._store.states[oid]
        needs_own_check = oid in self._left_over or state.had_misplaced
        return not needs_own_check and state.last_check.size <= SMALL_TABLE_BYTES

    def _start_joint(self, oids: Iterable[int], budget: int) -> None:
        """With as many of these tables as the budget covers."""
        store, room = self._store, budget
        tables: dict[int, tuple[CarriedTable, TableState]] = {}
        for oid in dict.fromkeys(oids):
            room -= cost(store.states[oid].last_check.size)
            if room < 0 or len(tables) == TABLES_AT_ONCE:
                break
            tables[oid] = store.carried[oid], store.states[oid]
        candidates = [
            Candidate(table.source, table.plan, state.truncated_order.encode())
            for table, state in tables.values()
        ]
        read = self._reads.open_small_tables()
        self._joint = _JointCheck(tables, read, read.equal(candidates, budget))
        self._charge(self._joint.expected_cost)  # in advance, so that a crash does not make it free

    def _step_joint(self, joint: _JointCheck) -> bool:
        if self._has_other_work():
            self._close_joint([])
            return False
        if not joint.equal.done():
            return False
        try:
            sizes = joint.equal.result()
        except MAYBE_OF_A_TABLE:  # the tables' own checks meet it again, and say whose it is
            sizes = {}
        self._left_over |= joint.tables.keys() - sizes.keys()
        for oid, size in sizes.items():
            if self._is_unchanged(oid, *joint.tables[oid]):
                self._store.apply(oid, transitions.checked, LastCheck(self._clock.time(), size))
                self._note_equal(oid, size)
        self._close_joint(sizes.values())
        self._choose_at = 0
        return True

    def _close_joint(self, sizes: Collection[int]) -> None:
        """`sizes` are those of the tables that it found equal. The others cost only what was read of them."""
        if joint := self._joint:
            self._joint = None
            joint.read.close()
            spent = sum(map(cost, sizes)) + joint.read.bytes_read - sum(sizes)
            self._charge(spent - joint.expected_cost)

    def _start_own(self, oid: int, budget: int) -> None:
        table, state = self._store.carried[oid], self._store.states[oid]
        self._left_over.discard(oid)
        read = self._reads.open(table, depth="values", truncated_order=state.truncated_order, budget=budget)
        self._charge(cost(state.last_check.size))  # in advance, so that a crash does not make it free
        self._current = _Check(oid, table, state, read, self._check(read))

    def _check(self, read: SweepRead) -> Steps[Findings]:
        scanned_lsn, differs = yield from result_of(read.compare())
        if not differs:
            return (yield from result_of(read.findings()))
        yield lambda: self._main.cursor.stored.lsn >= scanned_lsn
        look = self._catalog.look_now()
        yield lambda: self._catalog.has_taken(look)
        report = look.result().report
        if report is None or not report.complete:
            raise TableUnavailable("a lock hid a part of the catalog")
        return (yield from result_of(read.findings()))

    def _postpone(self, check: _Check, failure: Exception) -> None:
        # PostgreSQL's own message could quote a value.
        why = type(failure).__name__ if isinstance(failure, psycopg.Error) else str(failure)
        log.warning("a table could not be checked, and is tried again later", table=check.state.name, why=why)
        due_since = self._clock.time() - self._settings.verify_every_seconds * (1 - _RETRY_SHARE)
        self._store.apply(check.oid, transitions.checked, LastCheck(due_since, check.state.last_check.size))

    def _conclude(self, check: _Check, findings: Findings) -> None:
        oid, table = check.oid, check.table
        self._store.apply(oid, transitions.checked, LastCheck(self._clock.time(), check.read.bytes_read))
        counts = {str(kind): count for kind, count in findings.counts.items()}
        is_judged_whole = not findings.unjudged.keys() - {"changing"}  # the stream has just written those
        if not deletes_truncated_keys(table, self._settings) and counts.pop("extra", 0):
            is_judged_whole = False
        self._store.apply(oid, transitions.found_misplaced, findings.misplaced)
        self._note_misplaced_keys(check, findings.misplaced_keys)
        if findings.misplaced > check.state.misplaced:
            counts["misplaced"] = findings.misplaced - check.state.misplaced
        if counts:
            self._report_difference(check, findings, counts)
        elif check.state.had_misplaced:
            self._repair(check, "its topic has had misplaced records")
        elif is_judged_whole:
            self._note_equal(oid, check.read.bytes_read)

    def _note_equal(self, oid: int, size: int) -> None:
        log.info("a topic equals its table", table=self._store.states[oid].name, bytes=size)
        self._store.apply(oid, transitions.found_equal, self._clock.time())

    def _report_difference(self, check: _Check, findings: Findings, counts: dict[str, int]) -> None:
        oid, table = check.oid, check.table
        # Only a key that the table has is sure to be hidden as the settings say. Another may hold any column.
        hides_values = bool(table.definition.hidden or table.plan.key_steps or table.plan.value_steps)
        keys = {
            kind: [table.plan.show_key(key) for key in examples]
            for kind, examples in findings.examples.items()
            if kind in counts and not (kind == "extra" and hides_values)
        }
        log.error("a topic differs from its table", table=check.state.name, counts=counts, keys=keys)
        self._counters.differences.inc(sum(counts.values()))
        listed = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
        why = f"a check found that its topic differed ({listed})"
        self._store.apply(oid, transitions.found_different, why)
        self._repair(check, why)

    def _note_misplaced_keys(self, check: _Check, keys: frozenset[int] | None) -> None:
        self._store.apply(check.oid, transitions.misplaced_keys_noted, keys)
        if check.state.misplaced_keys is None and keys is not None:
            remedy = after_many_misplaced(check.table, self._settings)
            self._catalog.follower.remedy(check.oid, remedy, settles=False)

    def _repair(self, check: _Check, why: str) -> None:
        remedy = after_difference(check.table, self._settings, why)
        self._catalog.follower.remedy(check.oid, remedy, settles=False)
