"""Compares one table of the target with its topic, as of the place that the target stores.

The place and a hash of each row are read in one short transaction, so a running mirror can go on while the
topic is read. The topic's rows are then hashed in the same temporary table, with the opposite sign. Of the
mirror's own code this uses only the staging of values, and nothing that orders changes or alters tables.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from walferry.consumer.topic_scan import Count, NotComparableError, OverBudgetError, TopicScan
from walferry.mirror.databases.database import Field, TargetDatabase, UnfitValueError
from walferry.mirror.model.folding import PART_BYTES, VALUE_BYTES, Row
from walferry.mirror.model.shapes import TargetTable, quoted
from walferry.mirror.target.bookkeeping import Bookkeeping

_COMPARED = "walferry_compared"
_KEYS_SHOWN, _LONGEST_KEY_SHOWN = 5, 100
_IS_BALANCED = f"""
    SELECT sum(CASE WHEN weight > 0 THEN digest END)
        IS NOT DISTINCT FROM sum(CASE WHEN weight < 0 THEN digest END) FROM {_COMPARED}"""
# A key that the topic cannot vouch for has a row without a digest.
_DIFFERING = f"""
    SELECT key, sum(greatest(weight, 0)) AS lacking, sum(greatest(-weight, 0)) AS surplus FROM (
        SELECT key, digest, sum(weight) AS weight FROM {_COMPARED}
        GROUP BY key, digest HAVING sum(weight) <> 0 OR digest IS NULL) unbalanced
    GROUP BY key HAVING count(digest) = count(*)"""
_COUNTS = f"""
    SELECT key, sum(least(lacking, surplus)) OVER (), sum(lacking) OVER (), sum(surplus) OVER ()
    FROM ({_DIFFERING}) differing ORDER BY key LIMIT {_KEYS_SHOWN}"""

_Part = dict[Count, list[Row]]


@dataclass(frozen=True)
class Outcome:
    """What the comparison of one table found."""

    changed: int = 0
    missing: int = 0
    extra: int = 0
    keys: tuple[str, ...] = ()
    """Those of a few of the rows that differ."""
    mismatch: str = ""
    """How the table differs as a whole, so that its rows could not be counted."""
    obstacle: str = ""
    """Why it was not compared."""
    is_passing: bool = False
    """The obstacle may be gone at the mirror's next commit."""

    @property
    def differences(self) -> int:
        return self.changed + self.missing + self.extra + (1 if self.mismatch else 0)

    def __str__(self) -> str:
        if self.obstacle:
            return f"not compared: {self.obstacle}"
        if not self.differences:
            return "equal"
        counts = f"{self.changed:,} changed, {self.missing:,} missing, {self.extra:,} extra"
        keys = "; ".join(f"({key})" for key in self.keys)
        return f"differs: {self.mismatch or counts}" + (f"; keys such as {keys}" if keys else "")


class Comparison:
    """Compares tables, one at a time, through a session of its own."""

    def __init__(self, database: TargetDatabase, books: Bookkeeping, scan: TopicScan) -> None:
        self._database, self._books, self._scan = database, books, scan

    def compare(self, table_id: int, most_bytes: float = math.inf) -> Outcome:
        """Raises OverBudgetError once it has read more than `most_bytes` of the topic."""
        self._scan.bytes_read = 0
        self._database.execute(f"DROP TABLE IF EXISTS {self._database.temporary_name(_COMPARED)}")
        table = self._begin_reading(table_id)
        if isinstance(table, Outcome):
            return table
        # The target hashes its rows while the topic is fetched, and each part while the next one is decoded.
        with ThreadPoolExecutor(1, "hashing") as hasher:
            reading = hasher.submit(self._read_target, table)
            try:
                outcome = self._add_topic(table, most_bytes, hasher, reading)
            except (KeyboardInterrupt, SystemExit):
                self._database.interrupt()
                raise
            except OverBudgetError:
                reading.result()
                raise
            reading.result()
        return outcome or self._counted(table)

    def _begin_reading(self, table_id: int) -> TargetTable | Outcome:
        """Leaves the place in the bookkeeping. If it gives the table, that moment's transaction is open."""
        database, locked = self._database, None
        while True:  # its name is known only after a first look
            database.begin_reading([locked] if locked else [])
            self._books.load(only=table_id)
            table = self._books.tables.get(table_id)
            found: Outcome | None = None
            if table is None:
                found = Outcome(obstacle="it is no longer mirrored")
            elif reason := self._books.reason(table):
                found = Outcome(obstacle=reason, is_passing=True)
            elif not database.is_ours(table):
                found = Outcome(mismatch="it was dropped, renamed or replaced in the target")
            elif table.location != locked:
                locked = table.location
            elif lost := database.lost_columns(table):
                found = Outcome(mismatch=f"it lacks {', '.join(f'column {each.name}' for each in lost)}")
            else:
                return table
            database.commit()
            if found:
                return found

    def _read_target(self, table: TargetTable) -> None:
        values = [f"s.{quoted(column.name)}" for column in table.columns]
        hashes, rows = self._hashes(table, values, Count.REMOVED), self._database.sql_name(*table.location)
        self._database.execute(f"CREATE TEMPORARY TABLE {_COMPARED} AS SELECT {hashes} FROM {rows} s")
        self._database.commit()

    def _add_topic(
        self, table: TargetTable, most_bytes: float, hasher: ThreadPoolExecutor, hashing: Future[None]
    ) -> Outcome | None:
        """Gives an outcome only if the topic's rows cannot be counted against the target's."""
        try:
            place = self._scan.place(self._books.place or "")
            definition = self._scan.definition(place, table.id)
            held = [column.source_name for column in table.columns]
            key = tuple(column.source_name for column in table.key_columns)
            if held != [column.name for column in definition.columns] or key != definition.key:
                return Outcome(mismatch="it has other columns than its topic, or another key")
            fields = list(zip(table.columns, definition.columns, strict=True))
            for part in _parts(self._scan.rows(place, table.id, most_bytes), len(fields) * VALUE_BYTES):
                prepared = {
                    count: self._database.prepared(definition.columns, rows)
                    for count, rows in part.items()
                    if rows
                }
                hashing.result()
                hashing = hasher.submit(self._add_rows, table, fields, prepared)
            hashing.result()
        except NotComparableError as error:
            return Outcome(obstacle=str(error))
        except (UnfitValueError, self._database.error) as error:
            if not isinstance(error, UnfitValueError) and self._database.rejection(error) is None:
                raise
            return Outcome(mismatch="its topic has a value that its column cannot hold")
        return None

    def _add_rows(self, table: TargetTable, fields: Sequence[Field], part: _Part) -> None:
        for count, rows in part.items():
            staged = f"generate_series(1, {len(rows)})"  # for a table without columns
            if fields:
                staged = self._database.stage("compared", fields, rows)
            hashes = self._hashes(table, [f"s.c{at}" for at in range(len(fields))], count)
            self._database.modify(f"INSERT INTO {_COMPARED} SELECT {hashes} FROM {staged} s")

    def _hashes(self, table: TargetTable, values: Sequence[str], count: Count) -> str:
        digest = self._database.digest(self._database.image(values))
        parts = [values[table.columns.index(column)] + "::text" for column in table.key_columns]
        key = f"concat_ws(', ', {', '.join(parts)})" if parts else f"{digest}::text"
        return f"{key} AS key, {digest if count else 'NULL'} AS digest, {count.value} AS weight"

    def _counted(self, table: TargetTable) -> Outcome:
        if self._database.execute(_IS_BALANCED)[0][0]:
            return Outcome()
        found = self._database.execute(_COUNTS)
        if not found:
            return Outcome()
        changed, lacking, surplus = map(int, found[0][1:])
        keys = tuple(ascii(key[:_LONGEST_KEY_SHOWN])[1:-1] for key, *_ in found) if table.key else ()
        return Outcome(changed, lacking - changed, surplus - changed, keys)


def _parts(rows: Iterable[tuple[Count, Row, int]], overhead: int) -> Iterator[_Part]:
    part: _Part = {count: [] for count in Count}
    held = 0
    for count, row, size in rows:
        part[count].append(row)
        held += size + overhead
        if held >= PART_BYTES:
            yield part
            part, held = {count: [] for count in Count}, 0
    yield part
