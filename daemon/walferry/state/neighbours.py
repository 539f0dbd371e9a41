"""The other pipelines of a Kafka cluster: which topics and slots their state topics say are theirs.

A state topic can be long, and can end in a dead daemon's open transaction. So each is first skimmed without
regard to transactions, for the names that it has ever mentioned. Only one that mentions a wanted topic is
read as a checkpoint, and a mention that is not committed yet counts as a claim.
"""

import json
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from walferry.errors import Advice, SetupError
from walferry.kafka.clients import Clients
from walferry.kafka.reading import Message, UncommittedReader
from walferry.kafka.topics import Layout, Topics
from walferry.state.checkpoint import Checkpoint, SourceIdentity
from walferry.state.notes import Note
from walferry.state.reader import CheckpointReader

_NOT_OUR_JSON = (ValueError, TypeError, KeyError)


@dataclass(frozen=True)
class Holder:
    """A pipeline that owns a topic, or has claimed it."""

    pipeline: str
    is_owner: bool


@dataclass
class _Neighbour:
    """What has been read of one state topic."""

    layout: Layout
    reader: CheckpointReader
    next_offset: int = 0
    mentions: dict[str, int] = field(default_factory=dict)
    """The offset at which each data topic was last named."""
    pipeline_state: bytes = b""

    def skim(self, message: Message) -> None:
        offset, value = message.offset() or 0, message.value()
        self.next_offset = offset + 1
        if not value:
            return
        kind, _, name = (message.key() or b"").decode(errors="replace").partition(":")
        if kind == "position":
            self.pipeline_state = value
        elif kind in ("topic", Note.CLAIM):
            self.mentions[name] = offset
        elif kind == "definition":
            with suppress(*_NOT_OUR_JSON):
                self.mentions[json.loads(value)["topic"]] = offset


class Neighbours:
    """A reader of the other pipelines' state topics, for one thread at a time.

    Each question reads what those topics have gained since the last.
    """

    def __init__(self, clients: Clients) -> None:
        self._clients, self._topics, self._skimmer = clients, Topics(clients), UncommittedReader(clients)
        self._suffix = clients.settings.state_topic.removeprefix(clients.settings.name)
        self._known: dict[str, _Neighbour] = {}
        self._readers = ExitStack()

    def close(self) -> None:
        self._readers.close()

    def holders(self, topics: Collection[str]) -> dict[str, Holder]:
        """Who has each of these topics that is not free: its owner, or else the first claimant by name."""
        self._skim()
        found: dict[str, Holder] = {}
        for state_topic, neighbour in self._known.items():
            if mentioned := neighbour.mentions.keys() & topics:
                owned, claimed = self._holdings(state_topic, neighbour)
                pipeline = state_topic.removesuffix(self._suffix)
                for topic in mentioned & claimed:
                    earlier = found.get(topic)
                    if earlier is None or (not earlier.is_owner and pipeline < earlier.pipeline):
                        found[topic] = Holder(pipeline, is_owner=False)
                found |= dict.fromkeys(mentioned & owned, Holder(pipeline, is_owner=True))
        return found

    def owner_of_slot(self, origin: SourceIdentity) -> str | None:
        self._skim()
        for state_topic, neighbour in self._known.items():
            with suppress(*_NOT_OUR_JSON):
                theirs = json.loads(neighbour.pipeline_state)["origin"]
                if (theirs["system_id"], theirs["slot"]) == (origin.system_id, origin.slot):
                    return state_topic.removesuffix(self._suffix)
        return None

    def of_database(self, origin: SourceIdentity) -> dict[str, Checkpoint]:
        """The committed checkpoint of each pipeline that reads this database, by the pipeline's name."""
        self._skim()
        found = {}
        for state_topic, neighbour in self._known.items():
            with suppress(SetupError, *_NOT_OUR_JSON):  # `holders` takes such a pipeline to own its topics
                theirs = json.loads(neighbour.pipeline_state)["origin"]
                is_same = (theirs["system_id"], theirs["database_oid"]) == (
                    origin.system_id,
                    origin.database_oid,
                )
                if is_same and (checkpoint := neighbour.reader.read()):
                    found[state_topic.removesuffix(self._suffix)] = checkpoint
        return found

    def blind_spots(self) -> list[Advice]:
        """Says which state topics the last question was not allowed to read."""
        return [self._blind_spot(f"topic {name}") for name in sorted(self._skimmer.denied)]

    def hidden_pipelines(self) -> list[Advice]:
        """Kafka lists only the topics that we may describe, so this asks about one that is not ours."""
        try:
            self._topics.layouts([f"any-other{self._suffix}"])
        except SetupError as refusal:
            if refusal.reason != "rights":
                raise
            return [self._blind_spot("every other pipeline's state topic")]
        return []

    def _blind_spot(self, what: str) -> Advice:
        return Advice(
            f"the Kafka principal may not read {what}",
            why="So walferry cannot tell whether another pipeline writes to the same topics.",
            fix=f"if the cluster has other pipelines, grant Read on each topic <name>{self._suffix}",
        )

    def _skim(self) -> None:
        own = self._clients.settings.state_topic
        names = [name for name in self._topics.names() if name.endswith(self._suffix) and name != own]
        layouts = self._topics.layouts(names)
        self._known = {name: each for name, each in self._known.items() if layouts.get(name) == each.layout}
        for name in layouts.keys() - self._known.keys():
            reader = self._readers.enter_context(CheckpointReader(self._clients, name))
            self._known[name] = _Neighbour(layouts[name], reader)
        for message in self._skimmer.to_end({name: each.next_offset for name, each in self._known.items()}):
            self._known[message.topic() or ""].skim(message)

    def _holdings(self, state_topic: str, neighbour: _Neighbour) -> tuple[set[str], set[str]]:
        """The topics that it owns, and those that it claims."""
        settled = self._topics.offsets({state_topic: neighbour.layout}, settled=True)[state_topic][0]
        try:
            checkpoint = neighbour.reader.read()
        except SetupError:  # it is damaged, or a later release wrote it, so it may own any of them
            return set(neighbour.mentions), set()
        undecided = {topic for topic, offset in neighbour.mentions.items() if offset >= settled}
        owned = checkpoint.owned_topics if checkpoint else set()
        return owned, undecided | Note.CLAIM.names(neighbour.reader.keys)
