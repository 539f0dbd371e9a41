"""Cuts the merged records into whole transactions, and says when what was delivered is consistent."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from walferry.consumer.consistency import Evidence, inconsistency
from walferry.consumer.definitions import order_of
from walferry.consumer.dispatch import Dispatcher
from walferry.consumer.events import Event
from walferry.consumer.merge import Merge, MergedRecord
from walferry.consumer.options import ConsumerOptions
from walferry.consumer.place import START, Place, TablePlace, dump_place
from walferry.consumer.progress import CheckpointSummary, ConsumerProgress
from walferry.consumer.replay import Replay
from walferry.consumer.subscription import Cluster, Horizon, Subscription, describe_partitions
from walferry.records import header

_TIME_STEP_SECONDS = 60  # so that an idle consumer's place seldom changes


class _PendingSchemaChange(NamedTuple):
    """A SchemaChange to deliver although no record calls for it."""

    order: bytes
    oid: int
    version: str | None
    """None if the table is gone."""


class _Boundary(NamedTuple):
    """The state at the end of a whole transaction."""

    horizon: Horizon
    delivered: bytes
    """The order of the last transaction."""
    reached: bytes
    is_exhausted: bool
    is_at_end: bool
    """Whether no record waits, for a paused table or for another pipeline."""
    time: float


class Sequencer:
    """Joins the subscription, the merge and the dispatcher, and advances the place.

    It calls `check` regularly, which raises an exception if the consumer should stop at once.
    """

    def __init__(
        self, cluster: Cluster, place: Place, options: ConsumerOptions, check: Callable[[], None]
    ) -> None:
        self.horizon: Horizon | None = None
        self.needs_refresh = True
        self.first_record: MergedRecord | None = None
        """The first record of the latest transaction or run."""
        self._place, self._check = place, check
        self._fetcher = cluster.fetcher()
        self._merge = Merge(self._fetcher, {})
        self._subscription = Subscription(cluster, place, options, self._merge)
        self._history = self._subscription.history
        self.dispatcher = Dispatcher(place, self._history, cluster.registry, self, options)
        self._replay = Replay(cluster, place, self._subscription, self._merge, self.dispatcher, check)
        self._announcements: deque[_PendingSchemaChange] = deque()
        self._boundary: _Boundary | None = None
        self._is_exhausted = False
        self._time = place.time
        self._place_before_refresh: str | None = None
        self._first_published: bytes | None = None

    def close(self) -> None:
        self._fetcher.close()

    def place(self) -> str:
        """The place as text. Call it only between transactions."""
        # A refresh changes the place before its backlog is delivered.
        if self._place_before_refresh is not None:
            return self._place_before_refresh
        for name, topic in self._place.topics.items():
            topic.offsets = self._merge.delivered(name) or topic.offsets
        return dump_place(self._place)

    def refresh(self) -> Horizon:
        """Learns how far the pipeline has published. Call it only between transactions."""
        self._place_before_refresh = self.place()
        starts_now = self._subscription.starts_now
        horizon = self.horizon = self._subscription.refresh()
        if starts_now:
            self._place_before_refresh, self._time = dump_place(self._place), self._place.time
        self.needs_refresh = False
        self._first_published = min(self._first_published or horizon.published, horizon.published)
        self.dispatcher.restore()
        found = (self._announcement(oid, horizon) for oid in self._place.tables)
        self._announcements = deque(sorted(filter(None, found)))
        return horizon

    def _announcement(self, oid: int, horizon: Horizon) -> _PendingSchemaChange | None:
        checkpoint, version = horizon.checkpoint, self._place.tables[oid].version
        latest = self._history.latest.get(oid)
        pipeline = checkpoint.parts.get(latest.pipeline, checkpoint) if latest else checkpoint
        headers_from = header.order_at(pipeline.epoch, pipeline.headers_from)
        if oid not in checkpoint.tables:
            last_order, now = self._history.last_order(oid), header.order_at(checkpoint.epoch, checkpoint.lsn)
            if last_order < headers_from:  # it left before a reset, or while CONSUMER_METADATA was off
                return _PendingSchemaChange(headers_from, oid, None)
            if last_order < now and latest and latest.table and not latest.pipeline:
                return _PendingSchemaChange(now, oid, None)  # another pipeline of release 0.2.0 described it
        if latest is None:
            return None
        is_told = version == latest.version or order_of(latest) < self._place.position
        if latest.table and version and is_told:
            return None
        return _PendingSchemaChange(order_of(latest), oid, latest.version if latest.table else None)

    def events(self, size: int, *, single: bool) -> Iterator[Event]:
        """The events of whole transactions, until there are `size` records, or of just one if `single`."""
        horizon, place = self.horizon, self._place
        assert horizon is not None
        self.first_record, self._is_exhausted = None, False
        has_replayed = False
        for event in self._replay.events(horizon):
            has_replayed = True
            yield event
        if self._place_before_refresh is not None:
            describe_partitions(self._merge, horizon.checkpoint)
            self._place_before_refresh = None
        if not (single and has_replayed):
            yield from self.dispatcher.events(self._items(horizon, size, single), self._merge.topics)
        yield from self._replay.events(horizon)
        if self._is_exhausted:
            yield from self._announce_the_rest(horizon)
        is_held = horizon.paused or horizon.stalled or (horizon.checkpoint.parts and self._merge.behind())
        is_at_end = self._is_exhausted and not is_held
        if is_at_end:
            self._time = horizon.time
        if self._time >= place.time + _TIME_STEP_SECONDS:
            place.time = self._time
        reached = max(place.position, horizon.limit) if self._is_exhausted else place.position
        yield from self._replay.rebuild_due(horizon, reached)
        self._boundary = _Boundary(
            horizon, place.position, reached, self._is_exhausted, is_at_end, self._time
        )

    def _items(self, horizon: Horizon, size: int, single: bool) -> Iterator[MergedRecord | list[Event]]:
        place, limit, versions = self._place, horizon.limit, self._history.versions
        ready, offsets, announcements = self._merge.ready, self._merge.offsets, self._announcements
        at_limit = header.order_at(horizon.checkpoint.epoch, header.lsn_of(limit))
        end, count, is_run, content = b"", 0, False, b""
        while ready or self._fill(limit):
            item = ready[0]
            order = item[0]
            if order == at_limit and item[3] and item[3][header.VERSION] not in versions:
                self.needs_refresh = True  # this record and its definition are newer than the last refresh
                break
            if order > end or (is_run and count >= size):
                if count >= size or (single and end) or self.dispatcher.old_keys:
                    break
                is_run, self.first_record = order.endswith(header.LANDED), item
                end = order if is_run else header.end_of_transaction(order)
                while announcements and announcements[0].order < order:
                    yield self._announce(announcements.popleft())
            ready.popleft()
            content, offsets[item[1]] = item[3], item[2] + 1
            count += 1
            yield item
        else:
            self._is_exhausted = self.needs_refresh = True
        place.position = max(place.position, end)
        if len(content) == header.LENGTH:
            self._time = max(self._time, header.microseconds_of(content) / 1e6)

    def _fill(self, limit: bytes) -> bool:
        self._check()
        return self._merge.fill(limit)

    def _announce(self, announcement: _PendingSchemaChange) -> list[Event]:
        order, oid, version = announcement
        if version:
            return self.dispatcher.define(version)
        self._place.position = max(self._place.position, order)
        for topic in self._place.tables[oid].topics:
            for heir in self.checkpoint.heirs(topic):
                self.request_rebuild(heir, "it has taken over the topic of an earlier table")
        return self.dispatcher.drop(oid)

    def _announce_the_rest(self, horizon: Horizon) -> Iterator[Event]:
        """Delivers the announcements that are left once all the records have been delivered.

        A table that the program does not know yet is announced at once, even if its definition's position has
        not been reached.
        """
        waiting = list(self._announcements)
        self._announcements.clear()
        for each in waiting:
            if each.order < horizon.limit or (each.version and not self._place.tables[each.oid].version):
                yield from self._announce(each)

    def pass_pauses(self) -> None:
        self._subscription.passes_pauses = True

    def request_rebuild(self, oid: int, reason: str) -> None:
        self._replay.requested.setdefault(oid, reason)

    def requested_rebuilds(self) -> dict[int, str]:
        return dict(self._replay.requested)

    def has_reached(self, limit: bytes) -> bool:
        """Whether all below `limit` is delivered, with each rebuild that no pause or lost topic holds up."""
        boundary = self._boundary
        if boundary is None or boundary.reached < limit:
            return False
        return not self._replay.requested or bool(
            boundary.horizon.paused or boundary.horizon.unusable or boundary.horizon.stalled
        )

    @property
    def checkpoint(self) -> CheckpointSummary:
        assert self.horizon is not None
        return self.horizon.checkpoint

    def progress(self) -> ConsumerProgress:
        """The progress at the last transaction boundary. Another thread may call this."""
        if (boundary := self._boundary) is None:
            return ConsumerProgress()
        horizon, records = boundary.horizon, self._merge.behind()
        caught_up = boundary.is_exhausted and not horizon.paused and not horizon.checkpoint.is_dropped
        caught_up = caught_up and not horizon.stalled and not horizon.awaits_paused_table
        # Under steady writes the newest transactions are always held back, so only the first refresh counts.
        caught_up = caught_up and boundary.reached >= (self._first_published or START)
        seconds = 0 if caught_up or not boundary.time else max(0, time.time() - boundary.time)
        names = {oid: str(table) for oid, table in self.dispatcher.tables().items()}
        names |= {oid: table.name for oid, table in horizon.checkpoint.tables.items()}
        reasons = self._reasons(boundary, names)
        by_name = {names[oid]: why for oid, why in reasons.items()}
        tables, kept, now = horizon.checkpoint.tables, dict(self._subscription.compaction), time.time()
        return ConsumerProgress(
            caught_up,
            records,
            seconds,
            horizon.paused,
            by_name,
            True,
            reasons,
            paused_ids=frozenset(oid for oid, table in tables.items() if table.name in horizon.paused),
            passed_ids=horizon.passed,
            stalled=horizon.stalled,
            compacted_before={
                oid: now - policy.lag_seconds
                for oid, table in tables.items()
                if (policy := kept.get(table.topic))
            },
        )

    def _reasons(self, boundary: _Boundary, oids: Iterable[int]) -> dict[int, str]:
        horizon, reasons = boundary.horizon, {}
        for oid in oids:
            known, table = self._place.tables.get(oid), horizon.checkpoint.tables.get(oid)
            is_awaited = horizon.awaits_paused_table and table and table.name in horizon.paused
            if is_awaited or oid in horizon.passed:
                reasons[oid] = "it is paused at a position that the other tables have passed"
            elif known and (why := inconsistency(self._evidence(oid, known, boundary))):
                reasons[oid] = why
        return reasons

    def holds_every_value(self, oid: int, content: bytes) -> bool:
        assert self.horizon is not None
        order = content[header.ORDER]
        if order <= self._place.position:  # a replay
            return False
        boundary = _Boundary(self.horizon, order, order, False, False, header.microseconds_of(content) / 1e6)
        # A value that came too early is either still right, or is about to be written by its own change.
        evidence = replace(self._evidence(oid, self._place.tables[oid], boundary), has_early_values=False)
        return inconsistency(evidence) is None

    def may_be_compacted(self, oid: int, content: bytes) -> bool:
        table = self.checkpoint.tables.get(oid)
        written_at = header.microseconds_of(content) / 1e6 if content else 0
        return table is not None and self._is_compactable(table.topic, written_at)

    def _evidence(self, oid: int, known: TablePlace, boundary: _Boundary) -> Evidence:
        horizon, checkpoint = boundary.horizon, boundary.horizon.checkpoint
        table, checked_lsn = checkpoint.tables.get(oid), checkpoint.checked_lsn
        definitions = (self._history.versions.get(known.version.encode()), self._history.latest.get(oid))
        caveats = [each.table.caveat for each in definitions if each and each.table]
        return Evidence(
            pipeline=checkpoint.of_table(oid),
            table=table,
            place=known,
            reached=boundary.reached,
            caveat=next(filter(None, caveats), ""),
            is_topic_usable=table is not None and table.topic not in horizon.unusable,
            is_catalog_checked=checked_lsn is None
            or boundary.delivered <= header.order_at(checkpoint.epoch, checked_lsn, 1),
            is_rebuild_due=oid in self._replay.requested,
            may_be_compacted=table is not None
            and not boundary.is_at_end
            and self._is_compactable(table.topic, boundary.time),
            has_early_values=boundary.reached < known.values_read_at,
        )

    def _is_compactable(self, topic: str, written_at: float) -> bool:
        kept = self._subscription.compaction.get(topic)
        return kept is not None and time.time() - written_at > kept.lag_seconds
