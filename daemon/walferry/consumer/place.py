"""The consumer's position, and the opaque text in which a program stores it.

This is a stored format, so later releases must be able to read it.
"""

import base64
import zlib

import msgspec

from walferry.errors import SetupError
from walferry.records import header

START = header.order_at(0, 0)
Shard = tuple[int, int]
"""A consumer's number, from 0, and how many consumers share the keys."""
WHOLE: Shard = (0, 1)
_PREFIX = "walferry1:"


class TopicPlace(msgspec.Struct, array_like=True):
    """How far one topic has been delivered."""

    id: str
    offsets: list[int]
    """For each partition, the offset of the next record to deliver."""
    begun: float
    """When the consumer began at the topic's first record. It needs no tombstone that expired earlier."""


class TablePlace(msgspec.Struct, array_like=True):
    """What the program has been given of one table."""

    version: str = ""
    """The version of the definition that the program was last given."""
    rebuilt_for: str = ""
    """The `key_form` that the table had at its last rebuild, so that one change rebuilds it only once."""
    doubt: str = ""
    """Why the program may lack rows. A truncate clears it, as does a later copy."""
    doubted_until: bytes = START
    """Only release 0.2.0 set it, in place of `doubted_copy`."""
    topics: set[str] = set()
    """The topics from which the program may hold rows of this table."""
    doubted_copy: str | None = None
    """The table's last whole copy when the doubt arose."""
    values_read_at: bytes = START
    """The program holds values that were read again from the table, as late as this order."""
    has_retyped_key: bool = False
    """The program may hold rows under keys of an earlier type, or have lost some, until it is rebuilt."""


class EpochAlias(msgspec.Struct, array_like=True):
    """A pipeline's epoch, and the one that is read in its place. See `pipelines`."""

    pipeline: str
    own: int
    common: int


class Place(msgspec.Struct, array_like=True):
    """All that a consumer needs in order to resume. A new field goes last, and has a default."""

    pipeline: str
    """The first of its pipelines."""
    patterns: list[str]
    position: bytes = START
    """The order up to which every transaction has been delivered."""
    since: bytes = START
    """The pipeline's position when the consumer first ran. Tables that were gone by then are not read."""
    time: float = 0
    """Every record that was written before this time has been delivered."""
    topics: dict[str, TopicPlace] = {}
    tables: dict[int, TablePlace] = {}
    state_topic_ids: dict[str, str] = {}
    """For each pipeline. It changes when the pipeline is dropped and started anew."""
    shard: Shard = WHOLE
    aliases: list[EpochAlias] = []

    def add_alias(self, alias: EpochAlias) -> None:
        """From now on the place's orders have the common epoch, as the records' will."""
        self.aliases.append(alias)

        def translated(order: bytes) -> bytes:
            is_own = order != START and header.epoch_of(order) == alias.own
            return header.in_epoch(order, alias.common) if is_own else order

        self.position, self.since = translated(self.position), translated(self.since)
        for table in self.tables.values():
            table.values_read_at = translated(table.values_read_at)


def dump_place(place: Place) -> str:
    return _PREFIX + base64.urlsafe_b64encode(zlib.compress(msgspec.json.encode(place))).decode()


def load_place(text: str, *pipelines: str) -> Place:
    """The place must be that of at least one of these pipelines."""
    start_over = "or give no place, to read the topics from their beginning"
    try:
        data = zlib.decompress(base64.urlsafe_b64decode(text.strip().removeprefix(_PREFIX)))
        place = msgspec.json.decode(data, type=Place)
    except (ValueError, zlib.error):
        raise SetupError(
            "the stored place is damaged, or a later release of walferry wrote it",
            fix=f"give the text of Consumer.place unchanged, {start_over}",
        ) from None
    if {place.pipeline, *place.state_topic_ids}.isdisjoint(pipelines):
        raise SetupError(
            f"the stored place belongs to the pipeline {place.pipeline}, not to {' or '.join(pipelines)}",
            fix=f"read the pipeline {place.pipeline}, {start_over}",
        )
    return place


def check_shard(place: Place, shard: Shard) -> None:
    if place.shard != shard:
        raise SetupError(
            f"the stored place belongs to shard {place.shard}, not to {shard}",
            why="Each shard has its own keys, so changes would be lost or come twice.",
            fix=f"give shard={place.shard}; to change the number of shards, discard what they have stored, "
            "and start each with no place",
        )
