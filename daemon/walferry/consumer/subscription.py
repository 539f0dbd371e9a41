"""Decides which tables and topics a consumer reads, and how far it may read them.

A transaction's records lie in many partitions, which are read at different moments. Three steps, in this
order, make sure that none is missed:

1. Read a committed checkpoint. It gives P, the position up to which every subscribed table is published.
2. Only then ask for each partition's end offset. Every record of a transaction below P lies before that end.
3. Merge the partitions up to those ends. A transaction is complete if it committed strictly below P. Of a
   transaction at P itself, the pipeline may have published only a part.

The stream does not show a migration, so a transaction is also held back until the daemon has read the catalog
after it. The checkpoint then says which tables that migration has left out of date.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from walferry.consumer import pipelines
from walferry.consumer.definitions import DefinitionHistory, order_of
from walferry.consumer.documents import RegistryAccess
from walferry.consumer.merge import TRUNCATIONS, Fetcher, Merge, OffsetRange, offsets_at
from walferry.consumer.options import ConsumerOptions
from walferry.consumer.place import START, Place, TablePlace, TopicPlace
from walferry.consumer.progress import CheckpointSummary, TableSummary
from walferry.errors import OutageError, SetupError
from walferry.kafka.partitions import Compaction
from walferry.kafka.topics import Layout
from walferry.records import header
from walferry.settings.values import Pattern, matches_any

Offsets = dict[str, dict[int, int]]

NEVER = b"g"
"""Compares above every real order, since those are hexadecimal."""
_INSPECTION_SECONDS = 60
_BRIEF_PAUSE_SECONDS = 10
_STALL_SECONDS = 10
_HOLD_SECONDS = 5  # after which the transactions are delivered anyway, as inconsistent


class Cluster(Protocol):
    """What a consumer needs from Kafka. `cluster.KafkaCluster` implements it."""

    registry: RegistryAccess | None

    def has_new_checkpoint(self) -> bool: ...

    def checkpoint(self, pipeline: str) -> CheckpointSummary: ...

    def definitions(self, topic: str) -> Iterable[bytes]: ...

    def layouts(self, names: Collection[str]) -> dict[str, Layout]: ...

    def ends(self, layouts: Mapping[str, Layout]) -> Offsets: ...

    def beginnings(self, layouts: Mapping[str, Layout]) -> Offsets: ...

    def compaction(self, names: Collection[str]) -> dict[str, Compaction | None]: ...

    def fetcher(self) -> Fetcher: ...


@dataclass(frozen=True, slots=True)
class Horizon:
    """The result of reading the checkpoint: how far records can be delivered."""

    checkpoint: CheckpointSummary
    limit: bytes
    """Every record below this order can be delivered."""
    published: bytes
    """What `limit` will be once the daemon has read the catalog, and no pipeline is behind another."""
    time: float
    paused: tuple[str, ...]
    is_working: bool
    """Whether a subscribed table has a copy, a sweep, a repair or a pause that will end by itself."""
    unusable: frozenset[str]
    """Topics that are not read, because they were deleted or changed after the checkpoint noted them."""
    passed: frozenset[int] = frozenset()
    """Paused tables that the others do not wait for. `paused` leaves them out."""
    stalled: tuple[str, ...] = ()
    """The pipelines that stand still behind the others."""

    @property
    def is_waiting(self) -> bool:
        """Whether the next refresh may differ even if no checkpoint does, since some waits end in time."""
        return self.limit < self.published or bool(self.paused or self.unusable or self.is_working)

    @property
    def awaits_paused_table(self) -> bool:
        """Nothing can be delivered, since a newly subscribed table or pipeline is behind the others."""
        return self.limit == START


class TableReplay(NamedTuple):
    """The topic from which a table's old records are to be read."""

    topic: str
    reason: str
    """For the Rebuild. It is empty for a table that the program does not have yet."""


@dataclass(slots=True)
class Backlog:
    """Topics that must be read from their beginning up to the consumer's position, before it goes on."""

    topics: dict[str, OffsetRange] = field(default_factory=dict)
    """The topics that are not in the merge yet."""
    tables: dict[int, TableReplay] = field(default_factory=dict)
    """The tables that need old records."""


class Subscription:
    """Keeps the merge's topics in step with the pipeline's tables, and finds the tables to replay."""

    def __init__(self, cluster: Cluster, place: Place, options: ConsumerOptions, merge: Merge) -> None:
        self.history = DefinitionHistory(*options.pipelines)
        self.starts_now = options.start == "now" and place.since == START and not place.tables
        """Whether the next refresh passes over all that has been published."""
        self._pipelines = options.pipelines
        self._has_read = False
        self._slowest: tuple[int, float] | None = None  # the slowest pipeline's position, and since when
        self.backlog = Backlog()
        self.compaction: dict[str, Compaction | None] = {}
        self._cluster, self._place, self._merge = cluster, place, merge
        self._names = sorted(set(options.patterns))
        self._patterns = [table_pattern(name) for name in self._names]
        self._inspected_at: float | None = None
        self._held: tuple[int, float] | None = None  # the position at which delivery waits, and since when
        self._truncations_until = START
        self.passes_pauses = False
        self._paused_since: dict[int, float] = {}

    def refresh(self) -> Horizon:
        """Reads the checkpoint, then the partitions' ends. First store the merge's offsets in the place."""
        place, now = self._place, time.time()
        checkpoint = self._read_checkpoint()
        if place.since == START:
            place.since = header.order_at(checkpoint.epoch, checkpoint.lsn)
        if self._inspected_at is None:
            self._check_patterns(checkpoint)
        oids = self._wanted(checkpoint)
        subscribed = {oid: checkpoint.tables[oid] for oid in oids & checkpoint.tables.keys()}
        _check_published_once(checkpoint, oids)
        stalled = self._stalled(checkpoint, now)
        passed = self._pass_pauses(subscribed, checkpoint.epoch, now)
        tables = [table for oid, table in subscribed.items() if oid not in passed]
        paused = {each.name: each.paused_at for each in tables if each.paused_at is not None}
        published = header.order_at(checkpoint.epoch, min([checkpoint.lsn, *paused.values()]), 1)
        if published < place.position:
            # A pipeline, or a paused table, was subscribed to and has yet to reach the others.
            return Horizon(checkpoint, START, START, now, tuple(paused), True, frozenset(), stalled=stalled)

        topics = {oid: self._topics_of(oid, checkpoint) for oid in oids}
        names = {name for each in topics.values() for name in each}
        found = self._cluster.layouts(names)
        layouts = {name: each for name, each in found.items() if checkpoint.layouts.get(name, each) == each}
        ends = self._cluster.ends(layouts)
        self._follow_topics(layouts, ends, topics, now)
        self._leave_deleted_topics(checkpoint, topics, found)
        for name in place.topics.keys() - layouts.keys():
            self._merge.remove(name)
            if name not in names:  # else its tables are rebuilt once it can be read again
                del place.topics[name]
        self._join_tables(topics)
        if self.starts_now:
            self._skip_to(published, checkpoint, now)
        is_working = any(each.is_working for each in tables)
        unusable = frozenset(names - layouts.keys())
        limit = min(published, self._checked_limit(checkpoint))
        self._add_truncations(checkpoint, limit)
        if not paused and not stalled:
            published = _furthest(checkpoint)
        return Horizon(
            checkpoint, limit, published, now, tuple(paused), is_working, unusable, passed, stalled
        )

    def _stalled(self, checkpoint: CheckpointSummary, now: float) -> tuple[str, ...]:
        is_behind = header.order_at(checkpoint.epoch, checkpoint.lsn, 1) < _furthest(checkpoint)
        if not is_behind or self._slowest is None or self._slowest[0] != checkpoint.lsn:
            self._slowest = (checkpoint.lsn, now) if is_behind else None
        if self._slowest is None or now - self._slowest[1] < _STALL_SECONDS:
            return ()
        return tuple(name for name, part in checkpoint.parts.items() if part.lsn == checkpoint.lsn)

    def _skip_to(self, published: bytes, checkpoint: CheckpointSummary, now: float) -> None:
        """Counts every record below that order as delivered, and every table as lacking rows."""
        place, merge, ranges = self._place, self._merge, self.backlog.topics
        place.position, place.time = header.order_at(checkpoint.epoch, header.lsn_of(published)), now
        with closing(self._cluster.fetcher()) as fetcher:
            for name, offsets in offsets_at(published, ranges, fetcher, merge.epochs).items():
                place.topics[name].offsets = offsets
                merge.add(name, offsets, place.position)
                merge.set_ends(name, ranges[name].ends)
        for oid, known in place.tables.items():
            known.doubt = "the consumer started from now, without its earlier rows"
            known.doubted_copy = checkpoint.tables[oid].last_copy if oid in checkpoint.tables else ""
        self.backlog, self.starts_now = Backlog(), False

    def _pass_pauses(self, tables: Mapping[int, TableSummary], epoch: int, now: float) -> frozenset[int]:
        """The paused tables to go on without. One whose pause will end by itself is awaited for a while."""
        if not self.passes_pauses:
            return frozenset()
        paused = {oid: table.paused_at for oid, table in tables.items() if table.paused_at is not None}
        self._paused_since = {oid: self._paused_since.get(oid, now) for oid in paused}
        return frozenset(
            oid
            for oid, lsn in paused.items()
            if not tables[oid].is_working
            or now - self._paused_since[oid] > _BRIEF_PAUSE_SECONDS
            or header.order_at(epoch, lsn, 1) < self._place.position
        )

    def _checked_limit(self, checkpoint: CheckpointSummary) -> bytes:
        """The order from which records wait for the daemon to read the catalog."""
        if checkpoint.checked_lsn is None:
            self._held = None
            return NEVER
        if self._held is None or self._held[0] != checkpoint.checked_lsn:
            self._held = checkpoint.checked_lsn, time.monotonic()
        if time.monotonic() - self._held[1] >= _HOLD_SECONDS:
            return NEVER
        return max(header.order_at(checkpoint.epoch, checkpoint.checked_lsn, 1), self._place.position)

    def _add_truncations(self, checkpoint: CheckpointSummary, limit: bytes) -> None:
        start = max(self._truncations_until, self._place.position)
        found = self.history.truncations(start, limit, checkpoint.headers_froms)
        self._merge.add_truncations(each for each in found if each.oid in self._place.tables)
        self._truncations_until = max(start, limit)
        self.history.forget_truncations(self._place.position)

    def _read_checkpoint(self) -> CheckpointSummary:
        """Reads every pipeline's checkpoint, and then the definitions that those may call for."""
        parts = {name: self._cluster.checkpoint(name) for name in self._pipelines}
        pipelines.check_one_database(parts)
        topics = {_schema_topic(name, part) for name, part in parts.items()}
        self._align_epochs(parts)
        checkpoint = pipelines.join(parts, self._merge.epochs)
        for topic in sorted(topics):
            self.history.add(topic, self._cluster.definitions(topic))
        if checkpoint.parts:
            self.history.follow_owners(checkpoint.owners)
        self._check_position(checkpoint)
        self._has_read = True
        return checkpoint

    def _align_epochs(self, parts: Mapping[str, CheckpointSummary]) -> None:
        place = self._place
        new = [each for each in pipelines.needed_aliases(parts) if each not in place.aliases]
        # A reset gives a pipeline the common epoch itself, and may have taken its positions back.
        outdated = [
            each
            for each in place.aliases
            if each.pipeline in parts and parts[each.pipeline].epoch == each.common
        ]
        if (new or outdated) and self._has_read:
            raise OutageError(
                f"the pipeline {[*new, *outdated][0].pipeline} has begun a new epoch",
                why="What was fetched is out of order now. A new consumer goes on from the stored place.",
                reason="kafka",
            )
        if outdated:
            place.aliases = [each for each in place.aliases if each not in outdated]
            self._start_over()
        for alias in new:
            place.add_alias(alias)
        self._merge.epochs = self.history.epochs = {each.own: each.common for each in place.aliases}

    def _check_position(self, checkpoint: CheckpointSummary) -> None:
        place, parts = self._place, checkpoint.parts or {self._pipelines[0]: checkpoint}
        for name, part in parts.items():
            if place.state_topic_ids.get(name, "") not in ("", part.state_topic_id):
                began = header.order_at(part.epoch, part.headers_from, 1)
                if max(place.position, self._merge.furthest()) > began:
                    self._start_over()
        if place.position > _furthest(checkpoint):
            raise SetupError(
                f"the stored place is ahead of all that the pipeline {self._pipelines[0]} has published",
                why="It belongs to another cluster, or to a pipeline that had the same name.",
                fix="read the cluster that it came from, or give no place, to read from the beginning",
            )
        place.pipeline = self._pipelines[0]
        place.state_topic_ids = {name: part.state_topic_id for name, part in parts.items()}

    def _start_over(self) -> None:
        """The pipeline was made anew at a lower position, as after a restore. Each table is rebuilt."""
        place = self._place
        place.position = place.since = self._truncations_until = START
        self._merge.remove(TRUNCATIONS)
        for topic in place.topics.values():
            topic.id = ""
        for table in place.tables.values():
            table.values_read_at = START

    def _check_patterns(self, checkpoint: CheckpointSummary) -> None:
        known = {each.name for each in checkpoint.tables.values()}
        known.update(name for oid in list(self.history.by_table) for name in self.history.names(oid))
        for name, pattern in zip(self._names, self._patterns, strict=True):
            if name not in known and not any(map(pattern.matches, known)):
                raise SetupError(
                    f"{name!r} matches no table that the pipeline {' or '.join(self._pipelines)} carries",
                    fix="name it as schema.table, the way `walferry status` lists it",
                )

    def _matches(self, name: str) -> bool:
        return not self._names or name in self._names or matches_any(self._patterns, name)

    def _wanted(self, checkpoint: CheckpointSummary) -> set[int]:
        """The tables to read. One stays subscribed through a rename, and until its removal is delivered."""
        place, history, wanted = self._place, self.history, set()
        floor = max(place.position, place.since)
        for oid in {*checkpoint.tables, *history.by_table, *place.tables}:
            if oid in place.tables and place.patterns == self._names:
                wanted.add(oid)
            elif oid in checkpoint.tables or oid in place.tables or history.last_order(oid) > floor:
                names = history.names(oid)
                if oid in checkpoint.tables:
                    names.add(checkpoint.tables[oid].name)
                if any(map(self._matches, names)):
                    wanted.add(oid)
        for oid in place.tables.keys() - wanted:
            del place.tables[oid]
        return wanted

    def _topics_of(self, oid: int, checkpoint: CheckpointSummary) -> list[str]:
        """The topics that may hold undelivered records of the table. The first one has all its rows."""
        place, records = self._place, self.history.by_table[oid]
        current = records.get(place.tables[oid].version) if oid in place.tables else None
        floor = max(place.position, place.since)
        later = [each for each in records.values() if order_of(each) >= floor]
        topics = [current.table.topic] if current and current.table else []
        if oid in checkpoint.tables:
            topics.append(checkpoint.tables[oid].topic)
        topics += [each.table.topic for each in later if each.table]
        # A definition can be used after the position at which it was published, as by a paused table.
        topics += [
            each.table.topic for each in records.values() if each.table and each.table.topic in place.topics
        ]
        return list(dict.fromkeys(topics))

    def _follow_topics(
        self, layouts: Mapping[str, Layout], ends: Offsets, topics: Mapping[int, list[str]], now: float
    ) -> None:
        place, merge = self._place, self._merge
        is_due = self._inspected_at is None or now - self._inspected_at >= _INSPECTION_SECONDS
        inspected = {
            name: layout
            for name, layout in layouts.items()
            if is_due or not merge.of(name) or not _is_same(place.topics[name], layout)
        }
        if is_due:
            self._inspected_at = now
        beginnings, settings = self._cluster.beginnings(inspected), self._cluster.compaction(inspected)
        tables_of = defaultdict(list)
        for oid, names in topics.items():
            if names:
                tables_of[names[0]].append(oid)
        for name, layout in inspected.items():
            users = tables_of[name]
            is_keyed = any(self.is_keyed(oid) for oid in users)
            self.compaction[name] = settings.get(name, Compaction(expires=True) if is_keyed else None)
            first = [beginnings[name][number] for number in range(layout.partitions)]
            known = place.topics.get(name)
            loss = self._loss(name, known, layout, first, ends[name], now) if known else ""
            if known and not loss:
                if not merge.of(name):
                    merge.add(name, known.offsets, place.position)
                continue
            merge.remove(name)
            place.topics[name] = TopicPlace(layout.id, first, now)
            self.backlog.topics[name] = OffsetRange(first, ends[name])
            for oid in users:
                if loss or oid not in place.tables:
                    self.backlog.tables[oid] = TableReplay(name, loss)
        for name in layouts:
            merge.set_ends(name, ends[name])

    def _loss(
        self, name: str, known: TopicPlace, layout: Layout, first: list[int], ends: dict[int, int], now: float
    ) -> str:
        """Why reading cannot go on from the stored offsets, or the empty string if it can."""
        offsets = dict(enumerate(known.offsets))
        if not known.id:
            return "the pipeline was made anew, at an earlier position"
        if not _is_same(known, layout) or any(offsets[number] > end for number, end in ends.items()):
            return f"topic {name} was made anew, or given more partitions"
        if any(offsets[number] < offset for number, offset in enumerate(first)):
            return f"records of topic {name} expired before they were read"
        kept = self.compaction[name]
        away = now - max(self._place.time, known.begun)
        if kept and offsets != ends and away > kept.lag_seconds + kept.tombstone_seconds:
            return f"the consumer was away for longer than topic {name} keeps tombstones"
        return ""

    def _leave_deleted_topics(
        self, checkpoint: CheckpointSummary, topics: Mapping[int, list[str]], existing: Collection[str]
    ) -> None:
        """Schedules a rebuild of each table that moved away from a topic which has since been deleted."""
        known, deleted = self._place.topics, set()
        for oid in topics.keys() & checkpoint.tables.keys():
            former, present = topics[oid][0], checkpoint.tables[oid].topic
            if former in known and former not in existing and present in existing and present in known:
                self.backlog.tables[oid] = TableReplay(present, f"its former topic {former} was deleted")
                deleted.add(former)
        for name in deleted:
            self._merge.remove(name)
            del known[name]

    def _join_tables(self, topics: Mapping[int, list[str]]) -> None:
        place = self._place
        for oid in topics.keys() - place.tables.keys():
            place.tables[oid] = TablePlace()
            # Under the same patterns, a table that has always matched has no record that was passed over.
            is_new = place.patterns == self._names and all(map(self._matches, self.history.names(oid)))
            if topics[oid] and topics[oid][0] in place.topics and not is_new:
                self.backlog.tables.setdefault(oid, TableReplay(topics[oid][0], ""))
        place.patterns = self._names

    def is_keyed(self, oid: int) -> bool:
        return any(each.table and each.table.key for each in self.history.by_table[oid].values())


def describe_partitions(merge: Merge, checkpoint: CheckpointSummary) -> None:
    """Tells the merge which records are inherited, and until when a key may be in the wrong partition.

    When a topic gets more partitions, a copy and a sweep move each key to its new partition. The merge
    ignores the misplaced records from before the end of that work.
    """
    for table in checkpoint.tables.values():
        until = NEVER if table.whole_from is None else header.order_at(checkpoint.epoch, table.whole_from, 1)
        for partition in merge.of(table.topic):
            partition.placed_from = until if partition.count > 1 else START
        inherited, layout = table.inherited, checkpoint.layouts.get(table.topic)
        if inherited and layout and inherited.topic_id == layout.id:
            for partition, end in zip(merge.of(table.topic), inherited.ends, strict=False):
                partition.inherited_end = end
                partition.inherited_at = header.order_at(
                    merge.epochs.get(inherited.epoch, inherited.epoch), inherited.lsn
                )


def _schema_topic(pipeline: str, checkpoint: CheckpointSummary) -> str:
    if checkpoint.schema_topic is None:
        raise SetupError(
            f"the pipeline {pipeline} does not publish the order of its records",
            why="Without it, they cannot be put together into transactions.",
            fix="restart the pipeline with WALFERRY_CONSUMER_METADATA=true; it copies nothing again",
        )
    return checkpoint.schema_topic


def _furthest(checkpoint: CheckpointSummary) -> bytes:
    """The order up to which the pipeline that is furthest ahead has published."""
    return max(header.order_at(each.epoch, each.lsn, 1) for each in (checkpoint, *checkpoint.parts.values()))


def _check_published_once(checkpoint: CheckpointSummary, oids: Collection[int]) -> None:
    for oid, (one, other) in checkpoint.doubled.items():
        if oid in oids:
            raise SetupError(
                f"the pipelines {one} and {other} both publish {checkpoint.tables[oid].name}",
                why="Each of its changes would come twice.",
                fix="take it out of the publication of one of them, or read only the other tables",
            )


def _is_same(known: TopicPlace, layout: Layout) -> bool:
    return (known.id, len(known.offsets)) == (layout.id, layout.partitions)


def table_pattern(name: str) -> Pattern:
    """A table's name or a pattern, as a user writes it. One without a schema is in `public`."""
    bare = name if name.startswith("re:") else name.strip().replace('"', "")
    try:
        return Pattern(bare if "." in bare or bare.startswith("re:") else f"public.{bare}")
    except ValueError as error:
        raise SetupError(str(error), fix="name a table as schema.table") from None
