"""Applies events to one pipeline's tables in a target, in transactions, and says which are consistent.

A table is *reloaded* where the target cannot follow it otherwise. It is then frozen, and the mirror asks the
consumer for a Rebuild, which comes once the daemon's remedy has ended. From a Rebuild to the end of its
batch, the table's changes go to the spool. The commit then replaces the table's rows with the spool's.
"""

import bisect
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import structlog

from walferry.consumer import TableSchema, WalferryError
from walferry.mirror.databases.database import TargetDatabase, UnfitKeyError, UnfitValueError
from walferry.mirror.model.folding import Writes
from walferry.mirror.model.shapes import Reload, TargetTable
from walferry.mirror.target import bookkeeping
from walferry.mirror.target.spool import Spool
from walferry.mirror.target.tables import TargetTables

log = structlog.get_logger()

_LONGEST_KEY_SHOWN = 500
_TABLES_BETWEEN_LOCK_COUNTS = 100
_NOT_FOLLOWED = "it is no longer followed"
_LACKS_VALUES = "its records left out values that the target did not have; `walferry snapshot` brings them"
_IN_PARTS = "it is written in several transactions, since the target has too few locks for one"


class RejectedRowError(WalferryError):
    """Something that the user added to the target, such as a constraint, refuses a row."""

    exit_code = 4
    default_reason = "rejected"


class Target:
    """One pipeline's tables in the target database. Call `load` first.

    The first write begins a transaction, and `commit` ends it. After an error, make a new Target.
    """

    def __init__(self, database: TargetDatabase, pipeline: str) -> None:
        self._database = database
        self._books = bookkeeping.Bookkeeping(database, pipeline)
        self._tables = TargetTables(database, self._books)
        self._has_begun = False
        self._spool = Spool()
        self._reloading: dict[int, TableSchema] = {}  # each with its latest definition
        self._requested: set[int] = set()
        self._committed_in_part: set[int] = set()
        self._locks_counted_at = 0
        self._aligned: list[tuple[TargetTable, TableSchema]] = []

    def load(self) -> None:
        """Reads what the target remembers of this pipeline."""
        self._begin()
        self._books.load()
        self._rollback()

    def close(self) -> None:
        self._spool.close()

    @property
    def place(self) -> str | None:
        return self._books.place

    @property
    def awaits_reloads(self) -> bool:
        return bool(self._requested)

    def resume(self, followed: Mapping[int, TableSchema]) -> None:
        """Freezes each table whose columns are not those that the consumer says it has delivered.

        Another release of the consumer may have made a different guess about them.
        """
        for table in list(self._books.tables.values()):
            definition = followed.get(table.id)
            if definition and table.is_followed and not table.is_frozen:
                delivered = [(column.number, column.name) for column in definition.columns]
                if delivered != [(column.number, column.source_name) for column in table.columns]:
                    self._begin()
                    self._books.store(table.frozen("its columns were guessed"))

    def start_following(self, table: TableSchema) -> None:
        if not _is_bookkeeping(table):
            self._begin()
            self._tables.start_following(table)

    def follow(self, table: TableSchema) -> None:
        if table.id in self._reloading:
            self._reloading[table.id] = table
        elif not _is_bookkeeping(table):
            self._begin()
            self._tables.follow(table)

    def stop_following(self, table_id: int) -> None:
        self._begin()
        if table_id in self._reloading:
            self._finish_reload(self._reloading.pop(table_id), is_consistent=False)
        self._requested.discard(table_id)
        self._tables.stop_following(table_id)

    def start_reload(self, table: TableSchema) -> None:
        """Every row of the table follows before the commit."""
        if not _is_bookkeeping(table):
            self._spool.empty(table.id)
            self._reloading[table.id] = table

    def empty(self, table: TableSchema) -> None:
        if table.id in self._reloading:
            self._spool.empty(table.id)
        elif self._takes_rows(table):
            self._begin()
            known = self._tables.owned(table)
            self._tables.empty(known)
            if known.lacks_values:
                self._books.store(replace(known, lacks_values=False))

    def write(self, writes: Writes) -> None:
        if writes.table.id in self._reloading:
            self._spool.write(writes)
        elif self._takes_rows(writes.table):
            self._begin()
            is_complete = self._write_or_explain(writes)
            known = self._books.tables[writes.table.id]
            if not is_complete and not known.lacks_values:
                self._books.store(replace(known, lacks_values=True).doubted(_LACKS_VALUES))

    def commit(
        self, place: str, followed: Mapping[int, TableSchema], inconsistent: Mapping[int, str]
    ) -> None:
        """Ends the reloads, stores the place and commits.

        `followed` has the consumer's tables, and `inconsistent` its reason for each that may differ from its
        source. Both go by the tables' ids.
        """
        while self._reloading:
            _, definition = self._reloading.popitem()
            self._finish_reload(definition, is_consistent=definition.id not in inconsistent)
        for table in list(self._books.tables.values()):
            if table.is_followed and table.id not in followed:  # no event says so if the arguments changed
                self.stop_following(table.id)
        self._requested.intersection_update(followed)
        for table in list(self._books.tables.values()):
            if table.lacks_values and table.reload is Reload.NONE and table.id in inconsistent:
                self._begin()
                self._books.store(table.doubted(_LACKS_VALUES))  # the daemon may be publishing them now
            elif table.id in self._committed_in_part:
                self._begin()
                self._books.store(table)
            reason = _inconsistency(self._books.tables[table.id], inconsistent.get(table.id))
            if reason != self._books.reason(table):
                self._begin()
                self._books.store_reason(table, reason)
        self._align_types(followed)
        if self._has_begun or place != self.place:
            self._begin()
            self._books.store_place(place)
            self._commit()
        self._committed_in_part.clear()
        self._tables.has_dropped = False

    def inconsistent(self) -> dict[str, str]:
        """Why each followed table may differ from its source, by its name there."""
        reasons = ((table, self._books.reason(table)) for table in self._books.tables.values())
        return {".".join(table.source): reason for table, reason in reasons if reason and table.is_followed}

    def request_reloads(self, inconsistent: Collection[int]) -> dict[int, str]:
        """The tables for which to ask the consumer for a Rebuild now, each with the reason, and only once."""
        requests = {}
        for table in self._books.tables.values():
            is_due = table.is_frozen or (
                table.reload is Reload.WHEN_CONSISTENT and table.id not in inconsistent
            )
            if is_due and table.is_followed and table.id not in self._requested:
                requests[table.id] = table.reload_reason
        self._requested.update(requests)
        return requests

    def prepared(self, writes: Writes) -> Writes:
        """Does the part of a write that needs no server. Another thread may call it."""
        return self._database.prepared(writes)

    def interrupt(self) -> None:
        """From another thread, makes the statement that is running fail."""
        self._database.interrupt()

    # Transactions

    def _begin(self) -> None:
        """Makes sure that a transaction is open, and that it has room for the locks of another table."""
        touched = self._tables.touched
        if len(touched) >= self._locks_counted_at + _TABLES_BETWEEN_LOCK_COUNTS:
            self._locks_counted_at = len(touched)
            if not self._tables.has_dropped and self._database.is_short_of_locks():
                self._commit_in_part()
        if not self._has_begun:
            self._database.begin()
            self._has_begun = True

    def _commit_in_part(self) -> None:
        """Commits in the middle of a batch, with the tables that it has touched marked as inconsistent.

        The place stays where it was. If the mirror dies now, the next one finds those tables frozen, and so
        applies nothing twice.
        """
        for table_id in self._tables.touched & self._books.tables.keys():
            self._books.store_for_restart(self._books.tables[table_id], _IN_PARTS)
            self._committed_in_part.add(table_id)
        if self.place:
            self._books.store_place(self.place)
        self._commit()

    def _commit(self) -> None:
        try:
            self._database.commit()
        except self._database.error as error:
            cause = self._database.rejection(error)
            if cause is None:
                raise
            raise _rejected("a row in a check that was deferred to the commit", cause) from None
        self._end()

    def _rollback(self) -> None:
        self._database.rollback()
        self._end()

    def _end(self) -> None:
        self._has_begun, self._locks_counted_at = False, 0
        self._tables.touched.clear()

    def _align_types(self, followed: Mapping[int, TableSchema]) -> None:
        consistent = [
            (table, followed[table.id])
            for table in self._books.tables.values()
            if self._books.reason(table) is None and _has_enum(followed[table.id])
        ]
        if consistent and (self._has_begun or consistent != self._aligned):
            self._begin()
            self._database.align_types(consistent)
        self._aligned = consistent

    # Rows

    def _takes_rows(self, table: TableSchema) -> bool:
        known = self._books.tables.get(table.id)
        return not _is_bookkeeping(table) and not (known and known.is_frozen)

    def _finish_reload(self, table: TableSchema, *, is_consistent: bool) -> None:
        self._begin()
        self._tables.reset(table)
        retyped = self._spool.retyped(table)
        while True:
            try:
                is_complete = self._load(self._spool.parts(table), retyped)
                break
            except UnfitValueError as unfit:  # no value is cast: the load begins again under the wider type
                self._tables.empty(self._tables.owned(table))
                self._widen(table, unfit, is_empty=True)
        loaded = self._books.tables[table.id]
        if not is_consistent and (retyped or any(column.is_widened for column in loaded.columns)):
            loaded = loaded.doubted("it was loaded while its topic could hold values of an earlier type")
        self._books.store(replace(loaded, lacks_values=not is_complete or table.id in self._spool.incomplete))
        self._spool.empty(table.id)
        self._requested.discard(table.id)

    def _load(self, parts: Iterable[Writes], retyped: Collection[int]) -> bool:
        is_complete = True
        for writes in parts:
            is_complete &= self._write_or_explain(writes, retyped)
        return is_complete

    def _write_or_explain(self, writes: Writes, retyped: Collection[int] | None = None) -> bool:
        """False if the table lacked something that the writes rely on. Only a reload gives `retyped`."""
        try:
            return self._write(writes, retyped)
        except self._database.error as error:
            cause = self._database.rejection(error)
            if cause is None:
                raise
            raise _rejected(
                self._find_rejected(writes, cause, is_reload=retyped is not None), cause
            ) from None

    def _write(self, writes: Writes, retyped: Collection[int] | None = None) -> bool:
        while True:
            table = self._tables.owned(writes.table)
            try:
                self._database.check(table, writes, retyped or ())
                return self._database.write(table, writes) and not writes.is_incomplete
            except UnfitKeyError:
                log.warning(
                    "a table loses its primary key, since a key is null or too long", table=str(table)
                )
                self._tables.migrate(table, replace(table, has_primary_key=False))
            except UnfitValueError as unfit:
                if retyped is not None:
                    raise
                self._widen(writes.table, unfit, is_empty=False)

    def _widen(self, definition: TableSchema, unfit: UnfitValueError, *, is_empty: bool) -> None:
        table, is_text = self._tables.owned(definition), unfit.wider == self._database.text_type
        if is_text:
            log.warning(
                "a column becomes text, since its type in the target cannot hold one of its values",
                table=str(table),
                column=unfit.column.name,
                was=unfit.column.type,
            )
        wider = replace(unfit.column, type=unfit.wider, is_widened=is_text)
        after = replace(
            table, columns=tuple(wider if each == unfit.column else each for each in table.columns)
        )
        if unfit.calls_for_reload and not is_empty:
            after = after.doubted(f"column {unfit.column.source_name} became text")
        self._tables.migrate(table, after, is_empty=is_empty)

    def _find_rejected(self, writes: Writes, cause: str, *, is_reload: bool) -> str:
        """Describes the row that the target rejected.

        The error does not say which row it was, so this bisects the writes, rolling back each try.
        """
        self._rollback()

        def is_rejected(count: int) -> bool:
            self._begin()
            try:
                self._books.load()
                self._tables.follow(writes.table)
                if is_reload or self._books.tables[writes.table.id].is_frozen:
                    self._tables.reset(writes.table)
                self._write(writes.first(count))
            except self._database.error as error:
                return self._database.rejection(error) == cause
            finally:
                self._rollback()
            return False

        if not writes.table.key or not is_rejected(len(writes)):
            return f"a row of {writes.table}"
        count = bisect.bisect_left(range(len(writes)), True, lo=1, key=is_rejected)
        key = ", ".join(f"{name} = {value!s}" for name, value in writes.first(count).last_key().items())
        return f"the row of {writes.table} with the key ({ascii(key)[1:-1][:_LONGEST_KEY_SHOWN]})"


def _inconsistency(table: TargetTable, consumers_reason: str | None) -> str | None:
    """Why the table may differ from its source, or None if it is known not to."""
    if not table.is_followed:
        return _NOT_FOLLOWED
    if table.is_frozen:
        return f"it stays as it is until it is loaded again, since {table.reload_reason}"
    if consumers_reason:
        return consumers_reason
    if table.reload is Reload.WHEN_CONSISTENT:
        return f"it is about to be loaded again, since {table.reload_reason}"
    return _LACKS_VALUES if table.lacks_values else None


def _has_enum(table: TableSchema) -> bool:
    return any((column.type.element or column.type).kind == "enum" for column in table.columns)


def _rejected(row: str, cause: str) -> RejectedRowError:
    return RejectedRowError(
        f"the target rejects {row}: {cause}",
        why="Nothing is lost: the mirror goes on from the same place when it is started again.",
        fix="change or drop what rejects it in the target, such as a constraint or a trigger",
    )


def _is_bookkeeping(table: TableSchema) -> bool:
    """Whether this is one of a mirror's own tables, which a source has if it is itself a target."""
    return table.schema == bookkeeping.SCHEMA and table.name in (bookkeeping.PLACES, bookkeeping.TABLES)
