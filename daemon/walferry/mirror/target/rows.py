"""Writes rows to the mirrored tables, and deals with those that a table does not take.

A value or a key that does not fit makes the mirror alter the table. A row that something of the user's
rejects becomes a RejectedRowError, which names it.
"""

import bisect
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import structlog

from walferry.consumer import TableSchema, WalferryError
from walferry.mirror.databases.database import StagedRows, TargetDatabase, UnfitKeyError, UnfitValueError
from walferry.mirror.model.folding import Writes
from walferry.mirror.target.bookkeeping import Bookkeeping
from walferry.mirror.target.tables import TargetTables

log = structlog.get_logger()

_LONGEST_KEY_SHOWN = 500


class RejectedRowError(WalferryError):
    """Something that the user added to the target, such as a constraint, refuses a row."""

    exit_code = 4
    default_reason = "rejected"
    table_id: int | None = None
    table_name: str | None = None
    """The table's name in the source."""
    definition: TableSchema | None = None


class TargetRows:
    """The rows of one pipeline's tables. `begin` and `rollback` act on the target's transaction."""

    def __init__(
        self,
        database: TargetDatabase,
        books: Bookkeeping,
        tables: TargetTables,
        begin: Callable[[], None],
        rollback: Callable[[], None],
    ) -> None:
        self._database, self._books, self._tables = database, books, tables
        self._begin, self._rollback = begin, rollback

    def write(self, writes: Writes, versions: StagedRows | None) -> bool:
        """False if the table lacked something that the writes rely on."""
        return self._write_or_explain(writes, versions=versions)

    def load(
        self, table: TableSchema, parts: Callable[[], Iterable[Writes]], retyped: Collection[int]
    ) -> bool:
        """Fills an empty table. `retyped` are the columns whose values may be of another type.

        False if a row lacked a value.
        """
        while True:
            is_complete = True
            try:
                for writes in parts():
                    is_complete &= self._write_or_explain(writes, retyped)
            except UnfitValueError as unfit:  # no value is cast: the load begins again under the wider type
                self._tables.empty(self._tables.owned(table))
                self._widen(table, unfit, is_empty=True)
            else:
                return is_complete

    @contextmanager
    def rejecting(self, table: TableSchema) -> Iterator[None]:
        """Within the block, a rejection is put down to this table."""
        try:
            yield
        except self._database.error as error:
            cause = self._rejection_or_raise(error)
            raise _rejected(f"a change to {table} or to its history", cause, table) from None

    @contextmanager
    def committing(self) -> Iterator[None]:
        """Within the block, a rejection is put down to a deferred constraint."""
        try:
            yield
        except self._database.error as error:
            cause = self._rejection_or_raise(error)
            name = self._database.rejecting_table(error)
            table = next((each for each in self._books.tables.values() if each.location == name), None)
            row = f"a row of {table}" if table else "a row"
            rejected = _rejected(f"{row} in a check that was deferred to the commit", cause, None)
            if table:
                rejected.table_id, rejected.table_name = table.id, ".".join(table.source)
            raise rejected from None

    def _rejection_or_raise(self, error: Exception) -> str:
        """Why the target rejects a row. Any other error is raised again."""
        cause = self._database.rejection(error)
        if cause is None:
            raise error
        return cause

    def _write_or_explain(
        self, writes: Writes, retyped: Collection[int] | None = None, versions: StagedRows | None = None
    ) -> bool:
        """Only `load` gives `retyped`."""
        try:
            return self._write(writes, retyped, versions)
        except self._database.error as error:
            cause = self._rejection_or_raise(error)
            row = self._find_rejected(writes, cause, is_reload=retyped is not None)
            raise _rejected(row, cause, writes.table) from None

    def _write(
        self, writes: Writes, retyped: Collection[int] | None = None, versions: StagedRows | None = None
    ) -> bool:
        while True:
            table = self._tables.owned(writes.table)
            try:
                self._database.check(table, writes, retyped or ())
                return self._database.write(table, writes, versions) and not writes.is_incomplete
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
        after = table.widened(unfit.column, unfit.wider, self._database.text_type)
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


def _rejected(row: str, cause: str, table: TableSchema | None) -> RejectedRowError:
    error = RejectedRowError(
        f"the target rejects {row}: {cause}",
        why="Nothing is lost: the mirror goes on from the same place when it is started again.",
        fix="change or drop what rejects it in the target, such as a constraint or a trigger",
    )
    if table:
        error.table_id, error.table_name, error.definition = table.id, str(table), table
    return error
