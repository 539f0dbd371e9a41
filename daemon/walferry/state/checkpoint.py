"""What a pipeline remembers, and how the state topic holds it.

Each record is JSON. Key `position` holds the PipelineState, `definition:<oid>` a table's definition,
`table:<oid>` the rest of its state, and `topic:<name>` a topic's layout. This is a stored format: every later
release must read it whole, which `upgrade.py` sees to.
"""

import json
from collections.abc import Collection, Iterator, Mapping

from pydantic import BaseModel, TypeAdapter

from walferry.check_schedule import CheckSchedule
from walferry.errors import SetupError
from walferry.health.facts import Wait
from walferry.kafka.topics import Layout
from walferry.records import Record
from walferry.state import upgrade
from walferry.state.notes import Note
from walferry.state.table_definition import DEFINITION_JSON, HiddenColumn
from walferry.state.table_state import STATE_JSON, Fault, Position, TableState

FORMAT = 3
_ABOVE_CLOCK_EPOCHS = 1 << 31  # release 0.2.0 took the clock's seconds for an epoch
_LAYOUT = TypeAdapter(Layout)


class SourceIdentity(BaseModel):
    """The cluster, database, timeline and slot that a pipeline reads."""

    system_id: int
    database_oid: int
    database: str
    timeline: int
    slot: str

    @property
    def epoch(self) -> int:
        """The same for every pipeline of this cluster. A later timeline has a higher one, as has a newer
        cluster, since a system id begins with the second at which `initdb` ran."""
        created = self.system_id >> 32 & (_ABOVE_CLOCK_EPOCHS - 1)
        return _ABOVE_CLOCK_EPOCHS + created + self.timeline


class CatalogMark(BaseModel, frozen=True):
    """When the catalog was last read whole: a WAL position, and the snapshot of that moment."""

    lsn: int
    xmax: int
    running: frozenset[int]


class PipelineState(BaseModel):
    """The part of the checkpoint that belongs to no table. It is stored under the key `position`."""

    format: int = FORMAT
    origin: SourceIdentity
    publications: dict[str, int]
    position: Position
    """That of every table which is not paused."""
    epoch: int = 0
    """It rises whenever positions may start over: on a new timeline, and at a reset after a restore."""
    read_lsn: int = 0
    """Copied and re-read values show the database as of this position, at the latest."""
    floor: int = 0
    """The highest position that a copied row or a swept key carries."""
    catalog: CatalogMark | None = None
    requests: tuple[str, int] | None = None
    """The id of the requests topic, and the offset of the next request."""
    refusals: dict[int, str] = {}
    """Why the latest bad requests were refused, by offset."""
    blocked: Fault | None = None
    """What stops every table."""
    blocked_table: str = ""
    checks: CheckSchedule | None = None
    waits: tuple[Wait, ...] = ()
    """What the daemon's copies and sweeps were waiting for. It holds only while that daemon streams."""
    schema_topic: str | None = None
    """Set while CONSUMER_METADATA is."""
    headers_from: int = 0
    """Every record from this position on has the header of CONSUMER_METADATA."""
    unpublished_hidden: dict[int, dict[int, HiddenColumn]] = {}
    """The hidden columns of each table that has left the publications. Their names stay hidden."""
    topic_prefix: str | None = None
    """As of the last start. It tells the other pipelines whether a table can move here."""
    listed_until: int = 0
    """No table had left the publications for another pipeline before this position, unless a look said so."""
    published_while_shared: dict[int, int] = {}
    """For a table that another publication lists too, a position just past its last published change."""
    patterns: frozenset[str] | None = None
    """The patterns that shape records, as of the last start. Each has matched something."""

    @property
    def checked_lsn(self) -> int:
        """Every migration that committed before this position has been noticed."""
        return self.catalog.lsn if self.catalog else 0

    @property
    def awaits_look(self) -> bool:
        """Whether consumers wait for a look at the catalog, because records are newer than the last one."""
        return bool(self.schema_topic) and max(self.position.commit_lsn + 1, self.floor) > self.checked_lsn

    def begin_epoch(self) -> None:
        self.epoch = max(self.epoch + 1, self.origin.epoch)
        self.listed_until, self.published_while_shared = 0, {}

    def note_listed(self, lsn: int) -> None:
        self.listed_until = lsn
        self.published_while_shared = {oid: at for oid, at in self.published_while_shared.items() if at > lsn}

    def follow_epoch(self, earlier: "PipelineState", wal_end: int) -> None:
        """Keeps this pipeline's records in order after those of the checkpoint that a reset replaces."""
        self.epoch = max(self.epoch, earlier.epoch)
        has_gone_back = wal_end < max(earlier.position.lsn, earlier.position.commit_lsn)
        # A consumer of several pipelines reads a clock epoch as the database's, so that one must be left too.
        if has_gone_back and (self.epoch == earlier.epoch or self.origin.epoch == earlier.origin.epoch):
            self.begin_epoch()

    def next_request(self, topic_id: str) -> int:
        """In a requests topic that was made anew, none has been taken."""
        return self.requests[1] if self.requests and self.requests[0] == topic_id else 0


class Checkpoint:
    """All that a pipeline remembers. It tracks its changes, so a commit writes only those records."""

    def __init__(self, pipeline_state: PipelineState) -> None:
        self.pipeline_state = pipeline_state
        self.topics: Mapping[str, Layout] = {}
        """Never changed in place, so that another thread may read it."""
        self._tables: dict[int, TableState] = {}
        self._stored_topics: Mapping[str, Layout] = self.topics
        self._stored_tables: dict[int, TableState | None] = {}  # only of those that were put since
        self._spent_notes: list[str] = []

    @property
    def tables(self) -> Mapping[int, TableState]:
        return self._tables

    @property
    def has_changes(self) -> bool:
        return bool(self._stored_tables) or self.topics is not self._stored_topics

    @property
    def owned_topics(self) -> set[str]:
        """Those that it lists, and those of tables that are discarded or still have changes to publish."""
        named = {state.definition.topic for state in self._tables.values() if state.owns_topic}
        return {topic for topic in (*self.topics, *named) if topic}

    def remove_notes(self, keys: Collection[str]) -> None:
        """The next commit removes the notes among these keys."""
        self._spent_notes += [kind.key(name) for kind in Note for name in kind.names(keys)]

    def put(self, oid: int, state: TableState | None) -> None:
        self._stored_tables.setdefault(oid, self._tables.pop(oid, None))
        if state:
            self._tables[oid] = state

    def supersede(self, stored: Collection[str]) -> None:
        """The next commit also removes whichever of these keys this checkpoint does not have."""
        for kind, _, name in (key.partition(":") for key in stored):
            if kind in ("table", "definition") and name.isdecimal():
                self._stored_tables.setdefault(int(name), None)
            elif kind == "topic":
                self._stored_topics = {**self._stored_topics, name: Layout("", 0)}

    def take_changes(self, topic: str) -> Iterator[Record]:
        """Without transactions, the position must not get ahead of the rest, nor a note go before both."""
        topics, stored = self.topics, self._stored_topics
        names = set() if topics is stored else topics.keys() | stored.keys()
        for name in names:
            if (layout := topics.get(name)) != stored.get(name):
                yield topic, f"topic:{name}".encode(), _LAYOUT.dump_json(layout) if layout else None, None
                if layout:
                    self._spent_notes.append(Note.CLAIM.key(name))
        for oid, before in self._stored_tables.items():
            for kind, value in _table_records(before, self._tables.get(oid)):
                yield topic, f"{kind}:{oid}".encode(), value, None
        self._stored_topics, self._stored_tables = topics, {}
        yield topic, b"position", self.pipeline_state.model_dump_json().encode(), None
        spent, self._spent_notes = self._spent_notes, []
        for key in spent:
            yield topic, key.encode(), None, None

    @classmethod
    def parse(
        cls, stored: Mapping[str, bytes], unchanged: Mapping[int, TableState] = {}
    ) -> "Checkpoint | None":
        """`unchanged` are states that were parsed from these very records before."""
        if "position" not in stored:
            return None
        if (found := json.loads(stored["position"])["format"]) not in range(1, FORMAT + 1):
            raise SetupError(
                f"the checkpoint has format {found:d}, and this walferry reads formats up to {FORMAT}",
                fix="run the release that wrote it, or a later one",
                reason="state",
            )
        checkpoint = cls(PipelineState.model_validate_json(stored["position"]))
        checkpoint.pipeline_state.format, topics = FORMAT, {}
        for key, value in stored.items():
            kind, _, name = key.partition(":")
            if kind == "topic":
                topics[name] = _LAYOUT.validate_json(value)
            elif kind == "table" and found > 1 and int(name) in unchanged:
                checkpoint._tables[int(name)] = unchanged[int(name)]
            elif kind == "table":
                checkpoint._load_table(int(name), json.loads(value), stored.get(f"definition:{name}"))
        checkpoint.topics = checkpoint._stored_topics = topics
        return checkpoint

    def _load_table(self, oid: int, fields: dict[str, object], definition: bytes | None) -> None:
        if upgrade.is_format_1_table(fields):
            self.put(oid, STATE_JSON.validate_python(upgrade.format_1_table(fields)))  # so it is rewritten
        elif definition:
            defined = DEFINITION_JSON.validate_python(upgrade.definition(json.loads(definition)))
            self._tables[oid] = STATE_JSON.validate_python(
                {**upgrade.table_state(fields), "definition": defined}
            )


def _table_records(before: TableState | None, state: TableState | None) -> list[tuple[str, bytes | None]]:
    """Without transactions a crash can come between the two, so their order matters.

    A changed definition goes last, or the copy that the change called for could be forgotten.
    """
    if state is None:
        return [("table", None), ("definition", None)]
    if state == before:
        return []
    records = [("table", STATE_JSON.dump_json(state, exclude={"definition"}, exclude_defaults=True))]
    if before is None or before.definition != state.definition:
        records.insert(1 if before else 0, ("definition", DEFINITION_JSON.dump_json(state.definition)))
    return [*records]
