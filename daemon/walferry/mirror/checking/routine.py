"""The checks that a running mirror makes by itself, on a thread and a session of their own."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress

import structlog
from pydantic import TypeAdapter

from walferry.check_schedule import CheckSchedule, LastCheck, cost
from walferry.consumer import Stopped, WalferryError
from walferry.consumer.topic_scan import OverBudgetError, TopicScan
from walferry.mirror.checking.comparison import Comparison
from walferry.mirror.databases.database import TargetDatabase
from walferry.mirror.health import MirrorHealth
from walferry.mirror.target.bookkeeping import Bookkeeping
from walferry.settings import VerifySettings

log = structlog.get_logger()

_NOTE = "schedule"
_SCHEDULE = TypeAdapter(CheckSchedule)
_LONGEST_WAIT_SECONDS, _RETRY_SECONDS, _INTERRUPT_SECONDS = 10, 60, 0.1
_RETRY_SHARE = 0.1  # of VERIFY_EVERY_SECONDS, after which a table whose check failed is due again


class RoutineChecks:
    """Compares the table whose turn it is, whenever the mirror has caught up and the budget allows."""

    def __init__(
        self,
        database: TargetDatabase,
        environ: Mapping[str, str],
        pipelines: Sequence[str],
        settings: VerifySettings,
        health: MirrorHealth,
    ) -> None:
        self._database, self._books = database, Bookkeeping(database, pipelines[0])
        self._environ, self._pipelines, self._settings, self._health = environ, pipelines, settings, health
        self._stopping = threading.Event()
        self._scan: TopicScan | None = None
        self._schedule: CheckSchedule | None = None
        self._last: dict[int, LastCheck] = {}
        self._retry_times: dict[int, float] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        if not self._settings.verify_every_seconds:
            yield
            return
        thread = threading.Thread(target=self._run, name="checks", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping.set()
            while thread.is_alive():
                if scan := self._scan:
                    scan.stop()
                    with suppress(self._database.error):  # the session may have ended meanwhile
                        self._database.interrupt()
                thread.join(_INTERRUPT_SECONDS)

    def _run(self) -> None:
        pause = min(self._settings.verify_every_seconds, _LONGEST_WAIT_SECONDS)
        while not self._stopping.wait(pause):
            if not self._health.settled_tables():
                continue
            if self._schedule and self._next_table(self._schedule) is None:
                continue
            try:
                self._check_due_tables()
            except (WalferryError, Stopped, self._database.error) as error:
                if self._stopping.is_set():
                    return
                log.warning("the checks failed, and are tried again later", what=self._explained(error))
                self._stopping.wait(_RETRY_SECONDS)

    def _check_due_tables(self) -> None:
        scan = TopicScan(self._environ, self._pipelines, text=self._database.reads_text)
        with closing(self._database), closing(scan):
            self._database.connect()
            self._scan = scan
            try:
                schedule, checked = self._load(), set()
                while (table_id := self._next_table(schedule)) is not None and table_id not in checked:
                    checked.add(table_id)
                    try:
                        schedule = self._check(table_id, schedule, scan)
                    except (WalferryError, self._database.error) as error:
                        if self._stopping.is_set():
                            return
                        schedule = self._postpone(table_id, schedule, scan, error)
                    self._schedule = schedule
            finally:
                self._scan = None

    def _load(self) -> CheckSchedule:
        """Another mirror may have had the target since the last check."""
        self._database.begin()
        self._books.choose(self._pipelines)
        self._last, stored = self._books.last_checks(), self._books.notes(_NOTE)
        self._schedule = _SCHEDULE.validate_json(stored[0]) if stored else CheckSchedule.begin(time.time())
        if not stored:
            self._books.store_note(_NOTE, _SCHEDULE.dump_json(self._schedule).decode())
        self._database.commit()
        return self._schedule

    def _next_table(self, schedule: CheckSchedule) -> int | None:
        ready = (
            each
            for each in self._health.settled_tables()
            if self._retry_times.get(each, 0) <= time.monotonic()
        )
        tables = {each: self._last.get(each, LastCheck()) for each in ready}
        return schedule.next_table(self._settings, tables, time.time())

    def _check(self, table_id: int, schedule: CheckSchedule, scan: TopicScan) -> CheckSchedule:
        comparison, differences = Comparison(self._database, self._books, scan), None
        try:
            outcome = comparison.compare(table_id, schedule.budget(self._settings, time.time()))
        except OverBudgetError:  # it keeps its turn, and waits for a larger budget
            check = LastCheck(self._last.get(table_id, LastCheck()).at, 2 * scan.bytes_read)
        else:
            if outcome.is_passing:
                return schedule
            check, table = LastCheck(time.time(), scan.bytes_read), str(self._books.tables.get(table_id))
            if outcome.obstacle:
                log.warning("a table cannot be compared with its topic", table=table, why=outcome.obstacle)
            else:
                differences = outcome.differences
                self._health.checked(differences)
            if differences:
                log.error("a table differs from its topic", table=table, found=str(outcome))
        schedule = schedule.charged(self._settings, cost(scan.bytes_read))
        self._database.begin()
        self._books.store_check(table_id, check, differences)
        self._books.store_note(_NOTE, _SCHEDULE.dump_json(schedule).decode())
        self._database.commit()
        self._last[table_id] = check
        return schedule

    def _postpone(
        self, table_id: int, schedule: CheckSchedule, scan: TopicScan, error: Exception
    ) -> CheckSchedule:
        """Gives the table's turn to the others. What its check has read is charged all the same."""
        table = str(self._books.tables.get(table_id, table_id))
        log.warning("a check failed, and is tried again later", table=table, what=self._explained(error))
        delay = max(_RETRY_SECONDS, self._settings.verify_every_seconds * _RETRY_SHARE)
        self._retry_times[table_id] = time.monotonic() + delay
        schedule = schedule.charged(self._settings, cost(scan.bytes_read))
        self._database.reconnect()
        self._database.begin()
        self._books.store_note(_NOTE, _SCHEDULE.dump_json(schedule).decode())
        self._database.commit()
        return schedule

    def _explained(self, error: Exception) -> str:
        return str(self._database.explain(error) if isinstance(error, self._database.error) else error)
