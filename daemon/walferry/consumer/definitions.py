"""What the schema topic says of a pipeline's tables: their definitions, their ends and their truncations."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from pydantic import ValidationError

from walferry.errors import SetupError
from walferry.records import header
from walferry.records.schema_records import (
    FORMAT,
    FORMAT_WITH_KEY_FIELDS,
    ColumnRecord,
    SchemaRecord,
    TableRecord,
)


class Truncate(NamedTuple):
    """A TRUNCATE from the schema topic, with the order header that a record of it would have."""

    order: bytes
    oid: int
    content: bytes
    headers_from: int


def order_of(record: SchemaRecord) -> bytes:
    return header.order_at(record.epoch, record.lsn, record.truncate.ordinal if record.truncate else 0)


def is_guess(table: TableRecord) -> bool:
    """Whether only the stream showed the table like this. The stream carries no column numbers."""
    return not all(column.number for column in table.columns)


class DefinitionHistory:
    """The schema topic's records so far, for some of the pipelines that may share it."""

    def __init__(self, *pipelines: str) -> None:
        self.versions: dict[bytes, SchemaRecord] = {}
        """Those of other pipelines too, since a table's topic may hold their records."""
        self.by_table: defaultdict[int, dict[str, SchemaRecord]] = defaultdict(dict)
        self.latest: dict[int, SchemaRecord] = {}
        """For each table, what the catalog last said: its definition, or that it is gone."""
        self.epochs: Mapping[int, int] = {}
        """The epochs that are read as others."""
        self._pipelines = pipelines
        self._latest_by_pipeline: defaultdict[int, dict[str, SchemaRecord]] = defaultdict(dict)
        self._truncations: list[Truncate] = []

    def add(self, topic: str, values: Iterable[bytes]) -> None:
        for value in values:
            record = _parse(topic, value)
            if record.epoch in self.epochs:
                record = record.model_copy(update={"epoch": self.epochs[record.epoch]})
            if record.table:
                self.versions[record.version.encode()] = record
            if not self._is_ours(record):
                continue
            if record.truncate:
                order, truncate = order_of(record), record.truncate
                content = header.written(order, header.TRUNCATE, record.version, truncate.microseconds)
                insort(self._truncations, Truncate(order, record.oid, content, truncate.headers_from))
            if record.table:
                self.by_table[record.oid][record.version] = record
            if not record.past:
                self.latest[record.oid] = self._latest_by_pipeline[record.oid][record.pipeline] = record

    def follow_owners(self, owners: Mapping[int, str]) -> None:
        """A table that has moved is gone for its former pipeline, but its present one has the last word."""
        for oid, said in self._latest_by_pipeline.items():
            last = max(said.values(), key=order_of)
            own = said.get(owners[oid]) if oid in owners else None
            if own and own.table:
                self.latest[oid] = own
            elif last.table or oid not in owners:
                self.latest[oid] = last
            else:
                self.latest.pop(oid, None)

    def _is_ours(self, record: SchemaRecord) -> bool:
        """A record of release 0.2.0 names no pipeline. It counts until ours has described that oid."""
        if record.pipeline:
            return record.pipeline in self._pipelines
        return record.oid not in self.latest or not self.latest[record.oid].pipeline

    def truncations(self, start: bytes, stop: bytes, headers_froms: Container[int]) -> list[Truncate]:
        """Those from the order `start` up to `stop`, each once, in the pipelines' present histories."""
        found = self._truncations[self._index_of(start) : self._index_of(stop)]
        return list(dict.fromkeys(each for each in found if each.headers_from in headers_froms))

    def forget_truncations(self, delivered: bytes) -> None:
        """Of those that have been delivered, a replay needs only each table's last."""
        count = self._index_of(delivered)
        self._truncations[:count] = sorted({each.oid: each for each in self._truncations[:count]}.values())

    def _index_of(self, order: bytes) -> int:
        return bisect_left(self._truncations, order, key=lambda each: each.order)

    def last_order(self, oid: int) -> bytes:
        records = list(self.by_table[oid].values())
        if oid in self.latest:
            records.append(self.latest[oid])
        return max(map(order_of, records), default=b"")

    def names(self, oid: int) -> set[str]:
        tables = (record.table for record in self.by_table[oid].values())
        return {f"{table.schema_name}.{table.name}" for table in tables if table}

    def numbered(self, definition: SchemaRecord) -> TableRecord:
        """The definition's table, with a number for each column.

        A wrong number makes a program drop or mix up a column in every row. That does no harm if a column was
        really dropped or renamed around that time, since the daemon then publishes every row again.
        Otherwise it mends only the records that differ from the table by name, so names must decide.
        """
        table, at = definition.table, order_of(definition)
        assert table is not None
        if not is_guess(table):
            return table
        certain = [
            (order_of(each), each.table.columns)
            for each in sorted(self.by_table[definition.oid].values(), key=order_of)
            if each.table and not is_guess(each.table)
        ]
        earlier = [columns for order, columns in certain if order < at]
        later = [columns for order, columns in certain if order >= at] or earlier[-1:]
        known = [column for _, columns in certain for column in columns]
        if later and (not earlier or _numbered_names(earlier[-1]) <= _numbered_names(later[0])):
            columns = _numbered_by_name(
                table.columns, later[0], max((each.number for each in known), default=0)
            )
        else:
            numbers = zip(table.columns, infer_numbers(table.columns, known), strict=True)
            columns = [column.model_copy(update={"number": number}) for column, number in numbers]
            if earlier:
                columns += _left_out(columns, earlier[-1], later[0])
        return table.model_copy(update={"columns": tuple(columns)})


def _numbered_names(columns: Iterable[ColumnRecord]) -> set[tuple[int, str]]:
    return {(column.number, column.name) for column in columns}


def _left_out(
    guessed: Sequence[ColumnRecord], earlier: Iterable[ColumnRecord], later: Iterable[ColumnRecord]
) -> list[ColumnRecord]:
    """The columns that the guess lacks, although they outlast it. They stay, and are null in its records."""
    lacking = {column.number for column in later} - {column.number for column in guessed}
    names = {column.name for column in guessed}
    return [column for column in earlier if column.number in lacking and column.name not in names]


def _numbered_by_name(
    guessed: Sequence[ColumnRecord], certain: Sequence[ColumnRecord], highest: int
) -> list[ColumnRecord]:
    """Every certain column stays, and is null where the records lack it. The others get unused numbers."""
    by_name = {column.name: column for column in guessed}
    columns = [by_name.pop(each.name, each).model_copy(update={"number": each.number}) for each in certain]
    for number, column in enumerate(by_name.values(), highest + 1):
        columns.append(column.model_copy(update={"number": number}))
    return columns


def infer_numbers(columns: Sequence[ColumnRecord], known: Sequence[ColumnRecord]) -> list[int]:
    """Infers the attnums of columns that the daemon saw only in the stream, which carries no numbers.

    The stream does list columns in attnum order. So this finds the rising sequence of numbers that agrees
    best with the names and types in `known`. Of several equally good sequences it takes the lowest.
    """
    names = {(each.number, each.name) for each in known}
    types = {(each.number, each.type.name) for each in known}
    highest = max((each.number for each in known), default=0) + len(columns)
    # For each number, the best score and numbers of the columns so far, if none is above that number.
    best: list[tuple[int, tuple[int, ...]] | None] = [(0, ())] * (highest + 1)
    for column in columns:
        earlier, best = best, [None]
        for number in range(1, highest + 1):
            found = best[-1]
            if before := earlier[number - 1]:
                score = before[0]
                if (number, column.name) in names:
                    score += 2
                if (number, column.type.name) in types:
                    score += 1
                if found is None or score > found[0]:
                    found = score, (*before[1], number)
            best.append(found)
    return list(best[-1][1]) if best[-1] else []


def _parse(topic: str, value: bytes) -> SchemaRecord:
    try:
        record = SchemaRecord.model_validate_json(value)
    except ValidationError:
        record = None
    if record is None or record.format not in (FORMAT, FORMAT_WITH_KEY_FIELDS):
        raise SetupError(
            f"topic {topic} holds a record that is no definition which this release of walferry can read",
            fix="use the pipeline's release or a later one; if another program writes to that topic, "
            "stop it, delete the topic, and restart the pipeline",
        )
    return record
