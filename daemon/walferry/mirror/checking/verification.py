"""`walferry mirror --verify`: compares each table once, and has those that differ reloaded if asked."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from walferry.check_schedule import LastCheck
from walferry.consumer import SetupError
from walferry.consumer.topic_scan import TopicScan
from walferry.mirror.checking.comparison import Comparison, Outcome
from walferry.mirror.databases.database import TargetDatabase
from walferry.mirror.model.shapes import Reload, TargetTable
from walferry.mirror.options import MirrorOptions
from walferry.mirror.target.bookkeeping import Bookkeeping

_PATIENCE_SECONDS = 5  # for tables that a running mirror calls inconsistent for a moment
_POLL_SECONDS = 0.5


class Verification:
    """One run of the command. It writes to the target only to ask for repairs."""

    def __init__(
        self, database: TargetDatabase, environ: Mapping[str, str], pipelines: Sequence[str]
    ) -> None:
        self._database, self._books = database, Bookkeeping(database, pipelines[0])
        self._scan = TopicScan(environ, pipelines, text=database.reads_text)
        self._pipelines = pipelines
        self._sizes: dict[int, int] = {}

    @contextmanager
    def connected(self) -> Iterator[None]:
        with closing(self._database), closing(self._scan):
            try:
                self._database.connect()
                yield
            except self._database.error as error:
                raise self._database.explain(error) from None

    def tables(self, options: MirrorOptions) -> list[TargetTable]:
        """The followed tables that the arguments name."""
        self._read_books()
        if self._books.place is None:
            raise SetupError(
                f"no mirror of pipeline {self._books.pipeline} has written to this target",
                fix="correct --to or WALFERRY_NAME, or run the mirror without --verify first",
            )
        followed = {each.source: each for each in self._books.tables.values() if each.is_followed}
        return [followed[source] for source in options.chosen(sorted(followed))]

    def compare(self, tables: Sequence[TargetTable]) -> Iterator[tuple[TargetTable, Outcome]]:
        comparison, again = Comparison(self._database, self._books, self._scan), list(tables)
        deadline: float | None = None
        while again:
            tables, again = again, []
            for table in tables:
                try:
                    outcome = comparison.compare(table.id)
                except self._database.error as error:
                    self._database.reconnect()  # it fails too, unless the trouble is this table's
                    outcome = Outcome(obstacle=self._database.explain(error).what)
                self._sizes[table.id] = self._scan.bytes_read
                if outcome.is_passing and (deadline is None or time.monotonic() < deadline):
                    again.append(table)
                else:
                    yield table, outcome
            deadline = deadline or time.monotonic() + _PATIENCE_SECONDS
            time.sleep(_POLL_SECONDS if again else 0)

    def request_repairs(self, differing: Mapping[TargetTable, Outcome]) -> MirrorOptions:
        """Returns the arguments of the last mirror, with which another can make the repairs."""
        self._database.begin()
        self._books.load()
        for table, outcome in differing.items():
            self._books.store_check(
                table.id, LastCheck(time.time(), self._sizes[table.id]), outcome.differences
            )
        options = self._books.options() or MirrorOptions()
        self._database.commit()
        return replace(options, tables=tuple(self._scan.place(self._books.place or "").patterns))

    def wait_for_repairs(self, tables: Sequence[TargetTable]) -> bool:
        """Waits while a running mirror makes them. False if none runs, and so they are still to be made."""
        ids = {table.id for table in tables}
        while True:
            due = set(self._read_books())
            for table in self._books.tables.values():
                if table.reload is not Reload.NONE and table.is_followed and not table.fault:
                    due.add(table.id)
            if not due & ids:
                return True
            with closing(self._database.another()) as probe:
                probe.connect()
                if probe.try_lock(self._books.pipeline):
                    return False
            time.sleep(_POLL_SECONDS)

    def _read_books(self) -> list[int]:
        """Also gives the tables whose repair has not begun."""
        self._database.begin_reading([])
        self._books.choose(self._pipelines)
        self._books.load()
        awaiting = self._books.awaiting_repair()
        self._database.commit()
        return awaiting
