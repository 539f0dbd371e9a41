"""Keeps the history of each table that --history names, and records where one may be incomplete.

A history takes each change as it comes, even while its table is frozen for a migration. It remembers the
order of the last one, so a reload gives it only the changes that it has missed. After a reload its present
versions are made equal to the table's rows, in case the topic no longer had some change.

A *gap* is a time for which the history may not show the table as it was. It begins at the last moment that
is known to be exact, so it is often longer than it need be, but never shorter.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import structlog
from pydantic import TypeAdapter

from walferry.consumer import Change, ConsumerProgress, SetupError, TableSchema, Truncation
from walferry.mirror.databases.database import StagedRows, TargetDatabase
from walferry.mirror.model import versions
from walferry.mirror.model.folding import Writes, key_positions
from walferry.mirror.model.shapes import Name, TargetTable, key_numbers, suffixed
from walferry.mirror.model.versions import Moment, Stretch
from walferry.mirror.options import MirrorOptions
from walferry.mirror.target.bookkeeping import Bookkeeping
from walferry.mirror.target.history_table import HistoryTable, Timing, inherited_shape, new_shape

log = structlog.get_logger()

_NOTE = "history:"
_SUFFIX = "_history"
_MICROSECONDS = 1_000_000


@dataclass(frozen=True)
class HistoryState:
    """What the target stores of one history, as JSON. Times are in microseconds since 1970."""

    shape: TargetTable
    pattern: str
    """The --history that began it. While that is given, it goes on, even if the table is renamed."""
    awaits_reload: bool = False
    """It has missed changes, and takes no others until a reload brings those."""
    order: str = ""
    """The order of the last change that it took."""
    lsn: int = 0
    latest: int = 0
    """The latest time at which a version began or ended."""
    copied_at: int = 0
    """The latest such time that is no commit time. No later version may begin before it."""
    emptied_at: int = 0
    exact_until: int = 0
    last_gap: tuple[int, int | None] | None = None
    """Its beginning and its end. One that has not ended has None."""


_STATE = TypeAdapter(HistoryState)


@dataclass
class _History:
    """One history during a session."""

    table: HistoryTable
    state: HistoryState
    replayed_after: str | None = None
    """During a reload, the order up to which it had the table's changes before."""
    doubts: dict[str, int | None] = field(default_factory=dict)
    """Why the open transaction makes a gap, and until when. None is until the transaction's last change."""
    first_time: int | None = None
    """The time of the first change in the open transaction."""

    def update(self, **changes: object) -> None:
        self.state = replace(self.state, **changes)  # type: ignore[arg-type]


class Histories:
    """One pipeline's histories. `begin` opens the target's transaction, unless it is open."""

    def __init__(
        self, database: TargetDatabase, books: Bookkeeping, options: MirrorOptions, begin: Callable[[], None]
    ) -> None:
        self._database, self._books, self._options, self._begin = database, books, options, begin
        self._all: dict[int, _History] = {}
        self._stored: dict[int, HistoryState] = {}

    def load(self) -> None:
        """One that the user has dropped is forgotten, and so begins again."""
        for text in self._books.notes(_NOTE):
            state = _STATE.validate_json(text)
            if self._database.is_ours(state.shape):
                self._all[state.shape.id] = _History(HistoryTable(self._database, state.shape), state)
                self._stored[state.shape.id] = state
                table = self._books.tables.get(state.shape.id)
                if table and table.fault:
                    self.suspend(table.id)
                if state.pattern not in self._options.history:
                    self._rematch(self._all[state.shape.id])

    def restore_columns(self) -> bool:
        """After a rollback, gives each history the columns that it has lost. False if none has lost any."""
        self._all, self._stored = {}, {}
        self.load()
        has_restored = False
        for table_id, history in self._all.items():
            if lost := history.table.restore_columns():
                names = ", ".join(column.name for column in lost)
                log.error("a history has lost a column in the target", table=str(history.table.shape))
                self.suspend(table_id)
                self._books.forget_gaps(history.table.shape)  # the new one covers them all
                self._store_gap(history, 0, None, f"the values of {names} were lost in the target")
                has_restored = True
        self.store()
        return has_restored

    def is_wanted(self, table: TableSchema) -> bool:
        """Whether the table's changes may be needed. Another thread may call it."""
        if not self._options.history:
            return False
        return table.id in self._all or self._options.history_pattern((table.schema, table.name)) is not None

    def awaits_reload(self, table_id: int) -> bool:
        history = self._kept(table_id)
        return history is not None and history.state.awaits_reload

    def start(self, table: TableSchema, *, has_missed_changes: bool) -> None:
        """Creates the table's history, if it is wanted and there is none."""
        if table.id in self._all:
            if has_missed_changes:
                self.suspend(table.id)
            return
        pattern = self._options.history_pattern((table.schema, table.name))
        if pattern is None or table.id not in self._books.tables:
            return
        self._begin()
        name = self._wanted_name(table.id)
        if self._database.exists(*name):
            self._align_names()
            self._check_free(name)
        shape = new_shape(self._database, table, name)
        state = HistoryState(shape, pattern, awaits_reload=has_missed_changes)
        self._all[table.id] = _History(HistoryTable(self._database, shape), state)
        self._books.forget_gaps(shape)
        log.info("keeping a table's history", table=str(shape))

    def suspend(self, table_id: int) -> None:
        """The table's changes no longer come in order, or not at all."""
        if table_id in self._all:
            self._all[table_id].update(awaits_reload=True)

    def stop(self, table_id: int, reason: str) -> None:
        """Records that the history gets no more changes for now."""
        history = self._all.get(table_id)
        if history is None:
            return
        self.suspend(table_id)
        begun, ended = history.state.last_gap or (0, 0)
        if ended is not None:
            exact_until = history.state.exact_until
            self._store_gap(history, begun if ended == exact_until else exact_until, None, reason)

    def inherit(self, earlier: int, heir: TargetTable) -> None:
        """Continues a dropped table's history with the new table of its name."""
        history = self._all.pop(earlier, None)
        if history is None:
            self.suspend(heir.id)
            return
        if brief := self._all.pop(heir.id, None):  # the reload brings its versions again
            self._database.execute(f"DROP TABLE {self._database.sql_name(*brief.table.shape.location)}")
            self._books.forget_gaps(brief.table.shape)
        by_name = {column.source_name: column.number for column in heir.columns if column.number > 0}
        history.table = HistoryTable(self._database, inherited_shape(history.table.shape, heir.id, by_name))
        history.update(awaits_reload=True)
        history.doubts["another table took its place in the source"] = None
        self._books.forget_note(f"{_NOTE}{earlier}")
        self._all[heir.id] = history

    def prepared(self, table: TableSchema, changes: Sequence[Change]) -> list[Stretch]:
        """Does the part of `write` that needs no server. Another thread may call it."""
        stretches = versions.stretches(table, changes)
        identity = [table.columns[at] for at in key_positions(table)] or table.columns
        for stretch in stretches:
            for run in stretch.runs:
                run.rows = self._database.prepared(table.columns, run.rows)
                run.ends = self._database.prepared(identity, run.ends)
        return stretches

    def write(self, writes: Writes, stretches: list[Stretch]) -> StagedRows | None:
        """Gives the rows that the table is to get, if they were staged on the way."""
        table, history = writes.table, self._taking(writes.table.id)
        if history is None or not writes.changes:
            return None
        after = history.replayed_after
        if after is not None:
            missed = [change for change in writes.changes if versions.order_of(change.header) > after]
            stretches = versions.stretches(table, missed)
        for stretch in stretches:
            self._write_stretch(history, table, stretch)
        _note_order(history, writes.changes[-1].header)
        if after is None and versions.gives_table_rows(table, stretches):
            return history.table.staged_present
        return None

    def empty(self, truncation: Truncation) -> None:
        history, content = self._taking(truncation.table.id), truncation.header
        if history is None:
            return
        state, after = history.state, history.replayed_after
        if after is None or versions.order_of(content) > after:
            self._begin()
            moment = versions.moment_of(content, state.latest)
            has_ended = history.table.empty(moment) > 0
            history.update(emptied_at=moment.time if has_ended else 0)
            self._note_times(
                history, moment, moment, is_copied=has_ended and not versions.is_streamed(content)
            )
            if after is not None:
                history.doubts["a topic that is read again shows only the last truncation"] = moment.time
        _note_order(history, content)

    def start_reload(self, table: TableSchema, *, cause: str | None) -> None:
        """`cause` is the consumer's reason for a reload that the mirror did not ask for."""
        self.start(table, has_missed_changes=False)
        if history := self._kept(table.id):
            if history.replayed_after is not None:  # a second reload in one batch
                history.replayed_after = max(history.replayed_after, history.state.order)
            else:
                history.replayed_after = history.state.order
            if cause:
                history.doubts[cause] = None

    def finish_reload(
        self, table: TableSchema, parts: Callable[[], Iterable[Writes]], progress: ConsumerProgress
    ) -> None:
        history = self._kept(table.id)
        if history is None:
            return
        self._follow(history, table)
        moment = Moment(max(_stream_time(progress), history.state.latest + 1), history.state.lsn)
        if history.table.reconcile(parts, moment):
            self._note_times(history, moment, moment, is_copied=True)
        history.replayed_after = None
        history.update(awaits_reload=False)

    def settle(self, followed: Mapping[int, TableSchema], progress: ConsumerProgress) -> None:
        """Brings names, columns and gaps up to date, just before a commit."""
        if not self._all and not self._options.history:
            return
        self._align_names()
        for table in followed.values():
            if table.id not in self._all:
                self.start(table, has_missed_changes=True)
            if history := self._taking(table.id):
                self._follow(history, table)
                self._note_gap(history, progress)
            elif not self._kept(table.id):
                self.stop(table.id, "--history no longer names it")
        self.store()

    def store(self, *, to_reload: Iterable[int] = ()) -> None:
        """`to_reload` are the tables whose changes the next mirror would be given again."""
        suspended = set(to_reload)
        for table_id, history in self._all.items():
            history.update(shape=history.table.shape)
            state = replace(history.state, awaits_reload=True) if table_id in suspended else history.state
            if state != self._stored.get(table_id):
                self._begin()
                self._books.store_note(f"{_NOTE}{table_id}", _STATE.dump_json(state).decode())
                self._stored[table_id] = state

    def _rematch(self, history: _History) -> None:
        if pattern := self._options.history_pattern(history.state.shape.source):
            history.update(pattern=pattern)
        else:
            history.update(awaits_reload=True)

    def _kept(self, table_id: int) -> _History | None:
        history = self._all.get(table_id)
        return history if history and history.state.pattern in self._options.history else None

    def _taking(self, table_id: int) -> _History | None:
        """The table's history, if it takes changes now."""
        history = self._kept(table_id)
        if history and history.state.awaits_reload and history.replayed_after is None:
            return None
        return history

    def _follow(self, history: _History, table: TableSchema) -> None:
        if not history.table.follows(table):
            self._begin()
            if history.state.latest and history.table.shape.key != key_numbers(table):
                history.doubts["its key changed"] = None
            history.table.follow(table)

    def _write_stretch(self, history: _History, table: TableSchema, stretch: Stretch) -> None:
        self._follow(history, table)
        self._begin()
        state, content, is_copied = history.state, stretch.first_header, stretch.is_copied
        earliest = state.latest if is_copied else state.copied_at
        first, last = (versions.moment_of(each, earliest) for each in (content, stretch.last_header))
        continues = not is_copied and versions.is_same_transaction(versions.order_of(content), state.order)
        timing = Timing(earliest, first if continues else None, state.emptied_at)
        changed = 0
        for run in stretch.runs:
            changed += history.table.write(run, timing)
        if changed or not is_copied:
            self._note_times(history, first, last, is_copied=is_copied)
        if stretch.has_reread_values:
            history.doubts["a large value was read again from the table, after its transaction"] = None
        _note_order(history, stretch.last_header)

    def _note_times(self, history: _History, first: Moment, last: Moment, *, is_copied: bool) -> None:
        state = history.state
        if not state.latest:
            history.doubts["its history begins here"] = first.time
        if is_copied:
            history.doubts["its rows were copied, so it is not known when they were written"] = last.time
            history.update(copied_at=max(state.copied_at, last.time))
        history.update(latest=max(state.latest, last.time))
        if history.first_time is None:
            history.first_time = first.time

    def _note_gap(self, history: _History, progress: ConsumerProgress) -> None:
        state, doubts, table_id = history.state, history.doubts, history.table.shape.id
        now = max(_stream_time(progress), state.latest)
        compacted = int(progress.compacted_before.get(table_id, 0) * _MICROSECONDS)
        if history.first_time is not None and history.first_time < compacted:
            doubts["compaction may have removed some of its changes"] = min(compacted, now)
        history.doubts, history.first_time = {}, None
        begun, ended = state.last_gap or (0, 0)
        is_open, reason = ended is None, progress.reasons.get(table_id)
        if is_open and reason:
            return
        if not is_open and ended != state.exact_until:  # otherwise the last gap grows
            begun = state.exact_until
        ends = [now if each is None else each for each in doubts.values()]
        until = now if is_open else max(ends, default=0)
        if reason:
            self._store_gap(history, begun, None, reason)
        elif is_open or until > state.exact_until:
            until = max(until, state.exact_until)
            self._store_gap(history, begun, until, "; ".join(doubts))
            history.update(exact_until=max(until, state.latest))
        elif state.latest > state.exact_until:
            history.update(exact_until=state.latest)

    def _store_gap(self, history: _History, begun: int, ended: int | None, reason: str) -> None:
        self._begin()
        self._books.store_gap(history.table.shape, begun, ended, reason)
        history.update(last_gap=(begun, ended))

    # Names

    def _wanted_name(self, table_id: int) -> Name:
        table = self._books.tables.get(table_id)
        if table is None:
            return self._all[table_id].table.shape.schema, f"walferry_replaced_{table_id}{_SUFFIX}"
        return table.schema, suffixed(table.name, _SUFFIX)

    def _align_names(self) -> None:
        """Gives each history its table's name. One whose table was dropped stays, and is the user's."""
        moving = {
            table_id: history
            for table_id, history in self._all.items()
            if history.table.shape.location != self._wanted_name(table_id)
        }
        if len(moving) > 1:  # two may swap their names
            for table_id, history in moving.items():
                self._move(history, (history.table.shape.schema, f"walferry_renaming_{table_id}{_SUFFIX}"))
        for table_id, history in moving.items():
            self._move(history, self._wanted_name(table_id))
        for table_id in self._all.keys() - self._books.tables.keys():
            self._begin()
            left = self._all.pop(table_id).table.shape
            log.warning("a replaced table's history stays as it is", table=str(left))
            self._books.forget_note(f"{_NOTE}{table_id}")
            self._stored.pop(table_id, None)

    def _move(self, history: _History, name: Name) -> None:
        self._begin()
        before = history.table.shape
        if list(map(self._database.normalise, name)) != list(map(self._database.normalise, before.location)):
            self._check_free(name)
        history.table.move(name)
        self._books.move_gaps(before, history.table.shape)

    def _check_free(self, name: Name) -> None:
        if self._database.exists(*name):
            raise SetupError(
                f"a table's history would be called {'.'.join(name)}, and the target already has that name",
                fix="give one of the two tables another name with --rename, or drop what has it",
            )


def _note_order(history: _History, content: bytes) -> None:
    if content:
        history.update(order=versions.order_of(content), lsn=versions.moment_of(content).lsn)


def _stream_time(progress: ConsumerProgress) -> int:
    """No change that has been delivered is later than this."""
    return int((time.time() - progress.seconds_behind) * _MICROSECONDS)
