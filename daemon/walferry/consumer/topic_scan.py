"""Reads what one table's topic holds at a place, without the merge, so that its result can be checked.

Nothing here knows of commit order or of migrations. A keyed table's rows are the last record of each key
before the place's offsets. A keyless table's are the sum of its records since the last truncate record. The
records wait in an unlinked file, so memory stays flat.
"""

import enum
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from itertools import islice
from typing import Any

from walferry.consumer.cluster import KafkaCluster
from walferry.consumer.definitions import DefinitionHistory
from walferry.consumer.events import Stopped, Values
from walferry.consumer.place import Place, load_place
from walferry.consumer.progress import CheckpointSummary
from walferry.consumer.rows import RowDecoder, restore_bounds
from walferry.consumer.scratch_file import ScratchFile, StoredRecord
from walferry.consumer.tables import TableSchema, table_schema
from walferry.errors import OutageError
from walferry.kafka.partitions import Compaction
from walferry.kafka.topics import partitions_of
from walferry.records import header
from walferry.records.reading.converters import MISFITS
from walferry.records.reading.values import UNAVAILABLE
from walferry.scratch_database import explaining_failures
from walferry.settings import ConsumerSettings, load
from walferry.watchdog import Watchdog

_SETTINGS = ("WALFERRY_NAME", "WALFERRY_KAFKA_", "WALFERRY_SCHEMA_REGISTRY_")
_PATIENCE_SECONDS = 120
_RECORDS_IN_A_GROUP = 50_000  # the keys of one group are in memory at once
_UNWRITTEN_BYTES = 4 << 20
_TRUNCATE = bytes([header.TRUNCATE])
_WHOLE = (header.READ, header.INSERT, header.UPDATE)
_REMOVALS = (header.DELETE, header.MOVED_FROM, header.SWEPT, header.SWEPT_OLD_KEY)
_WITHOUT_ROW = frozenset((*_REMOVALS, *map(header.with_placeholder, _REMOVALS)))


class Count(enum.IntEnum):
    """How often a row counts."""

    REMOVED = -1
    """A keyless table has one such row less."""
    UNKNOWN = 0
    """The topic no longer shows what this row's key had at the place. Only the key's values are given."""
    PRESENT = 1


class NotComparableError(Exception):
    """The topic cannot tell what the table should hold. The text says why."""


class OverBudgetError(Exception):
    """The topic has more bytes than may be read."""


class TopicScan:
    """Reads the topics of some pipelines, one table at a time. It connects at its first read."""

    def __init__(self, environ: Mapping[str, str], pipelines: Sequence[str], *, text: bool) -> None:
        self.bytes_read = 0
        """By the latest call of `rows`."""
        ours = {name: value for name, value in environ.items() if name.upper().startswith(_SETTINGS)}
        self._settings = load({**ours, "WALFERRY_NAME": pipelines[0]}, ConsumerSettings)
        self._pipelines, self._text = pipelines, text
        self._watchdog = Watchdog(self._settings.stall_seconds)
        self._history = DefinitionHistory(*pipelines)

    @cached_property
    def _cluster(self) -> KafkaCluster:
        return KafkaCluster(self._settings, self._watchdog)

    def close(self) -> None:
        if "_cluster" in vars(self):
            self._cluster.close()

    def stop(self) -> None:
        """From another thread, makes the read that is under way raise Stopped."""
        self._watchdog.failure = Stopped()

    def place(self, text: str) -> Place:
        return load_place(text, *self._pipelines)

    def definition(self, place: Place, table_id: int) -> TableSchema:
        """The table as it had been described at the place."""
        version = place.tables[table_id].version.encode() if table_id in place.tables else b""
        if version not in self._history.versions:
            self._read_definitions()
        if version not in self._history.versions:
            raise NotComparableError("the schema topic does not describe it")
        return self._decoder(version).table

    def rows(self, place: Place, table_id: int, most_bytes: float) -> Iterator[tuple[Count, Values, int]]:
        """Each row under that definition, with its count and the size of its record."""
        table = self.definition(place, table_id)
        is_heir = any(table_id in each.heirs(table.topic) for each in self._read_definitions())
        reader = _RowReader(self._decoder, self._history, place, table_id, is_heir=is_heir)
        self.bytes_read = 0
        try:
            with (
                explaining_failures("a topic is compared", "that topic's records"),
                closing(ScratchFile.open(self._watchdog.check)) as file,
            ):
                has_expired = self._fetch(place, table, file, most_bytes)
                yield from reader.keyed(file) if table.key else reader.keyless(file, has_expired=has_expired)
        except MISFITS:
            raise NotComparableError("its topic has a record that fits none of its definitions") from None

    def _read_definitions(self) -> list[CheckpointSummary]:
        checkpoints = [self._cluster.checkpoint(name) for name in self._pipelines]
        for topic in {each.schema_topic for each in checkpoints if each.schema_topic}:
            self._history.add(topic, self._cluster.definitions(topic))
        return checkpoints

    def _decoder(self, version: bytes) -> RowDecoder:
        definition = self._history.versions[version]
        record = self._history.numbered(definition)
        table = table_schema(definition.oid, record, is_guess=False)
        return RowDecoder(table, record, definition.version, self._cluster.registry, text=self._text)

    def _fetch(self, place: Place, table: TableSchema, file: ScratchFile, most_bytes: float) -> bool:
        """Stores the records before the place, and says whether earlier ones have expired."""
        cluster, topic = self._cluster, table.topic
        layouts, known = cluster.layouts([topic]), place.topics.get(topic)
        layout = layouts.get(topic)
        if not known or not layout or (known.id, len(known.offsets)) != (layout.id, layout.partitions):
            raise NotComparableError(f"topic {topic} has been deleted or changed since it was read")
        first, stops = cluster.beginnings(layouts)[topic], dict(enumerate(known.offsets))
        policy = cluster.compaction([topic]).get(topic, Compaction(expires=True))
        has_expired = any(first.values()) and (policy is None or policy.expires)
        if (has_expired and table.key) or any(first[number] > stop for number, stop in stops.items()):
            raise NotComparableError("some of its records have expired")
        if table.key and policy and time.time() - place.time > policy.lag_seconds:
            stops = cluster.ends(layouts)[topic]  # compaction may have removed what these records replace
        # A group has all the records of some keys of one partition. A keyless table has only one.
        shares = {number: (stop - first[number]) // _RECORDS_IN_A_GROUP + 1 for number, stop in stops.items()}
        partitions, offsets, unwritten, written_at = layout.partitions, known.offsets, file.unwritten, 0
        for messages in self._messages(topic, first, stops):
            size = 0
            keys = [message.key() or b"" for message in messages]
            for message, key, own in zip(messages, keys, partitions_of(keys, partitions), strict=True):
                number, at = message.partition(), message.offset()
                if at < stops[number] and (number == own or not key):  # a misplaced record is no row
                    content, reread, bounds = b"", None, None
                    for name, each in message.headers() or ():
                        if name == header.NAME:
                            content = each or b""
                        elif name == header.REREAD:
                            reread = each
                        elif name == header.BOUNDS:
                            bounds = each
                    group = hash(key) % shares[number] * partitions + number if table.key else 0
                    unwritten[group].append(
                        (key, message.value() or None, content, reread, bounds, at >= offsets[number])
                    )
                    size += len(key) + len(message)
            self.bytes_read += size
            if self.bytes_read > most_bytes:
                raise OverBudgetError
            if self.bytes_read - written_at > _UNWRITTEN_BYTES:
                file.write()
                written_at = self.bytes_read
        file.write()
        return has_expired

    def _messages(
        self, topic: str, first: Mapping[int, int], stops: Mapping[int, int]
    ) -> Iterator[Sequence[Any]]:
        unread = {number for number, stop in stops.items() if first[number] < stop}
        if not unread:
            return
        with closing(self._cluster.fetcher()) as fetcher:
            for number in unread:
                fetcher.start(topic, number, first[number])
            progressed = time.monotonic()
            while unread:
                self._watchdog.check()
                messages, ends = fetcher.poll()
                lasts = {message.partition(): message for message in messages}
                reached = {number: message.offset() + 1 for number, message in lasts.items()}
                reached.update((number, offset) for _, number, offset in ends)
                yield messages
                for number in unread & reached.keys():
                    progressed = time.monotonic()
                    if reached[number] >= stops[number]:
                        unread.remove(number)
                        fetcher.stop(topic, number)
                if time.monotonic() - progressed > _PATIENCE_SECONDS:
                    raise OutageError(f"topic {topic} could not be read to its end", reason="kafka")


class _RowReader:
    """Decodes stored records into rows of one definition. Columns are matched by name alone."""

    def __init__(
        self,
        decoder_of: Callable[[bytes], RowDecoder],
        history: DefinitionHistory,
        place: Place,
        table_id: int,
        *,
        is_heir: bool,
    ) -> None:
        self._decoder_of, self._history, self._is_heir = decoder_of, history, is_heir
        self._present = decoder_of(place.tables[table_id].version.encode())
        self._decoders: dict[bytes, RowDecoder | None] = {}
        self._lsn = header.lsn_of(place.position)

    def keyed(self, file: ScratchFile) -> Iterator[tuple[Count, Values, int]]:
        version, change, present = self._present.version.encode(), self._present.change, Count.PRESENT
        for group, records in file.groups():
            seen: set[bytes] = set()
            partial: set[bytes] = set()
            late: dict[bytes, bytes] = {}
            for record in records:
                key, value, content, reread, bounds, is_late = record
                is_plain = not reread and not bounds
                if key in partial:
                    file.set_aside(group, record)
                elif key in seen or not key:
                    continue
                elif is_late:
                    late[key] = content
                elif content[header.VERSION] == version and content[header.KIND] in _WHOLE and is_plain:
                    seen.add(key)  # most records are of this kind, which needs none of the care below
                    if value and (row := change(content[header.KIND], key, value).values) is not None:
                        yield present, row, len(value)
                else:
                    seen.add(key)
                    row, _ = self._images(content, key, value, bounds)
                    if row is None or value is None:
                        continue
                    # A value that was read after the place may be newer than the one that belongs there.
                    is_doubtful = reread and header.parse_reread(reread)[0] >= self._lsn
                    if is_doubtful:
                        yield from self._unknown(key, content)
                    elif not content[header.KIND : header.KIND + 1].islower() and UNAVAILABLE in row:
                        partial.add(key)
                        file.set_aside(group, record)
                    else:
                        yield Count.PRESENT, row, len(value)
            for key in late.keys() - seen:
                yield from self._unknown(key, late[key])
        for records in file.aside_by_key():
            yield from self._completed(records)

    def keyless(self, file: ScratchFile, *, has_expired: bool) -> Iterator[tuple[Count, Values, int]]:
        start = 0
        for count, (_, value, content, _, _, _) in enumerate(file.oldest_first(), 1):
            may_truncate = not content or content[header.KIND : header.KIND + 1] == _TRUNCATE
            if may_truncate and self._kind(content, None, value) == header.TRUNCATE:
                start = count
        if has_expired and not start:
            raise NotComparableError("some of its records have expired")
        last_order = b""
        for _, value, content, _, bounds, _ in islice(file.oldest_first(), start, None):
            order = content[header.ORDER]
            if order and not order.endswith(header.LANDED):
                if order <= last_order:  # it was published twice
                    continue
                last_order = order
            new, old = self._images(content, None, value, bounds)
            if UNAVAILABLE in (*(new or ()), *(old or ())):
                raise NotComparableError("it has no key, and its records leave values out")
            if new is not None:
                yield Count.PRESENT, new, len(value or b"")
            if old is not None:
                yield Count.REMOVED, old, len(value or b"")

    def _completed(self, records: Iterator[StoredRecord]) -> Iterator[tuple[Count, Values, int]]:
        """The row of a key's newest record, with the values that it leaves out if earlier ones have them."""
        key, value, newest, _, bounds, _ = next(records)
        row, _ = self._images(newest, key, value, bounds)
        assert row
        size = len(value or b"")
        for _, value, content, _, bounds, _ in records:
            earlier, _ = self._images(content, key, value, bounds)
            if earlier is None:
                break
            row = tuple(old if new is UNAVAILABLE else new for new, old in zip(row, earlier, strict=True))
            size += len(value or b"")
            if UNAVAILABLE not in row:
                yield Count.PRESENT, row, size
                return
        yield from self._unknown(key, newest)

    def _unknown(self, key: bytes, content: bytes) -> Iterator[tuple[Count, Values, int]]:
        decoder, table = self._decoder(content), self._present.table
        if decoder and decoder.record.key_form == self._present.record.key_form:
            values = dict(zip(table.key, decoder.change(header.SWEPT, key, None).old_key or (), strict=True))
            yield Count.UNKNOWN, tuple(values.get(column.name) for column in table.columns), len(key)

    def _decoder(self, content: bytes) -> RowDecoder | None:
        """None for another table's record."""
        version = content[header.VERSION]
        if version not in self._decoders:
            definition = self._history.versions.get(version)
            if definition is None:
                self._decoders[version] = self._present
            elif definition.oid == self._present.table.id or self._is_heir:
                self._decoders[version] = self._decoder_of(version)
            else:
                self._decoders[version] = None
        return self._decoders[version]

    def _kind(self, content: bytes, key: bytes | None, value: bytes | None) -> int | None:
        decoder = self._decoder(content)
        if decoder is None:
            return None
        return decoder.guess_kind(key, value) if decoder is self._present else content[header.KIND]

    def _images(
        self, content: bytes, key: bytes | None, value: bytes | None, bounds: bytes | None
    ) -> tuple[Values | None, Values | None]:
        """The row after the record, and the one before it if the table has no key."""
        decoder = self._decoders.get(content[header.VERSION]) or self._decoder(content)
        if value is None or decoder is None:
            return None, None
        kind = self._kind(content, key, value) if decoder is self._present else content[header.KIND]
        if kind is None or (key is not None and kind in _WITHOUT_ROW):
            return None, None
        change = decoder.change(kind, key, value)
        if bounds:
            restore_bounds(change, bounds)
        new, old = change.values, change.old_values if key is None else None
        if decoder.version == self._present.version:
            return new, old
        return self._by_name(decoder.table, new), self._by_name(decoder.table, old)

    def _by_name(self, written: TableSchema, row: Values | None) -> Values | None:
        """A value that was written under another type is given as text."""
        if row is None:
            return None
        cells = {column.name: (column, value) for column, value in zip(written.columns, row, strict=True)}
        values = []
        for wanted in self._present.table.columns:
            column, value = cells.get(wanted.name, (wanted, None))
            is_alike = value is None or value is UNAVAILABLE or column.type.name == wanted.type.name
            values.append(value if is_alike else column.text(value))
        return tuple(values)
