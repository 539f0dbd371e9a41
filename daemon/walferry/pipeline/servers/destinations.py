"""The topics that an attempt writes to: that they are ours, exist, and suit their records.

To become a topic's one owner, a pipeline first writes a claim to its own state topic, and then reads the
others'. It takes the topic only if none of them owns or claims it. Of two that do this at once, at least one
sees the other's claim, so they cannot both win. The one whose name sorts later then withdraws, so that they
do not both lose either. The commit that lists the topic in the checkpoint removes the claim.
"""

import time
from collections.abc import Collection, Mapping

import structlog

from walferry.errors import SetupError
from walferry.kafka.checks import check_topic
from walferry.kafka.clients import Clients
from walferry.kafka.publisher import BATCH_BYTES
from walferry.kafka.topics import Layout, Purpose, Topic, Topics
from walferry.pipeline.servers.clients import Restart
from walferry.records import SizeLimit, SizeLimits
from walferry.state.checkpoint import Checkpoint
from walferry.state.neighbours import Holder, Neighbours
from walferry.state.notes import Note

log = structlog.get_logger()

_WITHDRAWAL_SECONDS = 2


def owned_topic_error(topic: str, holder: Holder) -> SetupError:
    return SetupError(
        f"topic {topic} {'belongs to' if holder.is_owner else 'is claimed by'} pipeline {holder.pipeline}",
        why="With two writers, each change would arrive twice and out of order.",
        fix="give this pipeline another WALFERRY_TOPIC_PREFIX, or take the table out of one of the two."
        f" If {holder.pipeline} is retired, run `walferry drop --yes` (lossy) with its settings",
        reason="topic_owned",
    )


class TopicClaims:
    """The topics that one attempt may write tables to. Only the catalog worker uses it."""

    def __init__(self, clients: Clients, neighbours: Neighbours, checkpoint: Checkpoint) -> None:
        self._clients, self._neighbours, self._checkpoint = clients, neighbours, checkpoint
        self._claimed: set[str] = set()
        self._refused: set[str] = set()
        self._warned: set[str] = set()

    def acquire(self, topics: Collection[str]) -> dict[str, SetupError]:
        """Makes these topics ours. Returns the error for each that another pipeline has."""
        wanted = self.not_ours(topics)
        holders = self._holders(wanted & self._refused)  # a table that waits writes no claim at each look
        claimed = wanted - holders.keys()
        Note.CLAIM.write(self._clients, claimed)
        rivals = self._holders(claimed)
        deadline = time.monotonic() + _WITHDRAWAL_SECONDS
        while any(map(self._will_withdraw, rivals.values())) and time.monotonic() < deadline:
            self._clients.watchdog.sleep(0.05)
            rivals = self._holders(rivals.keys())
        Note.CLAIM.remove(self._clients, rivals)
        holders |= rivals
        self._claimed |= wanted - holders.keys()
        self._refused = (self._refused - wanted) | holders.keys()
        return {topic: owned_topic_error(topic, holder) for topic, holder in holders.items()}

    def check(self, topics: Collection[str]) -> dict[str, SetupError]:
        """Like `acquire`, but claims nothing. That is for a topic which the checkpoint will never list."""
        holders = self._holders(self.not_ours(topics))
        return {topic: owned_topic_error(topic, holder) for topic, holder in holders.items()}

    def withdraw(self, topics: Collection[str]) -> None:
        """Gives up the claims to topics that turned out unfit, and that no commit will therefore list."""
        unlisted = self._claimed.intersection(topics) - self._checkpoint.topics.keys()
        Note.CLAIM.remove(self._clients, unlisted)
        self._claimed -= unlisted

    def keep(self, topic: str) -> None:
        """The checkpoint still owns it for a table that is gone, so no other pipeline can have it."""
        self._claimed.add(topic)

    def release(self, topics: Collection[str]) -> None:
        """No table writes to these any more, so a later use asks for them again."""
        self._claimed.difference_update(topics)

    def not_ours(self, topics: Collection[str]) -> set[str]:
        return set(topics).difference(self._claimed, self._checkpoint.topics)

    def _will_withdraw(self, rival: Holder) -> bool:
        return not rival.is_owner and rival.pipeline > self._clients.settings.name

    def _holders(self, topics: Collection[str]) -> dict[str, Holder]:
        if not topics:
            return {}
        holders = self._neighbours.holders(topics)
        for advice in self._neighbours.blind_spots():
            if advice.what not in self._warned:
                self._warned.add(advice.what)
                log.warning(advice.what, **advice.details)
        return holders


class Destinations:
    """Creates and checks topics, and remembers them until it is told to forget. One worker uses it."""

    def __init__(
        self, topics: Topics, claims: TopicClaims, limits: SizeLimits, batch_bytes: int, largest_record: int
    ) -> None:
        self._topics, self._batch_bytes, self._largest_record = topics, batch_bytes, largest_record
        self._claims, self._limits = claims, limits
        self._open: dict[str, tuple[Purpose, Topic, SizeLimit]] = {}

    def not_ours(self, names: Collection[str]) -> set[str]:
        return self._claims.not_ours(names)

    def keep(self, name: str) -> None:
        self._claims.keep(name)

    def open_for_tables(self, wanted: Mapping[str, Purpose], *, lasting: bool) -> dict[str, SetupError]:
        """Like `open`, but refuses another pipeline's topics. Those of `lasting` tables become ours."""
        refused = self._claims.acquire(wanted) if lasting else self._claims.check(wanted)
        unfit = self.open({name: wanted[name] for name in wanted if name not in refused})
        self._claims.withdraw(unfit)
        return refused | unfit

    def open(self, wanted: Mapping[str, Purpose]) -> dict[str, SetupError]:
        """Creates those that are missing. Gives what is wrong with each that cannot be used."""
        new = {
            name: purpose
            for name, purpose in wanted.items()
            if name not in self._open or self._open[name][0] != purpose
        }
        try:
            found = self._topics.ensure(new)
        except SetupError as problem:
            if problem.reason == "sign_in":
                raise
            if len(new) == 1:
                return dict.fromkeys(new, problem)
            refused: dict[str, SetupError] = {}
            for name, purpose in new.items():  # one by one, to find which of them it is
                refused |= self.open({name: purpose})
            return refused
        problems = {}
        for name, purpose in new.items():
            if unfit := list(check_topic(name, found[name], purpose)):
                problems[name] = SetupError.of_all(unfit)
            elif found[name].size_limit < self._largest_batch(purpose):
                raise Restart(batch_bytes=min(topic.size_limit for topic in found.values()))
            else:
                self._remember(name, purpose, found[name])
        return problems

    def _largest_batch(self, purpose: Purpose) -> int:
        return min(self._batch_bytes, BATCH_BYTES) if purpose.is_own else self._batch_bytes

    def require(self, wanted: Mapping[str, Purpose]) -> None:
        if problems := self.open(wanted):
            raise SetupError.of_all(list(problems.values()))

    def refresh(self, names: Collection[str]) -> set[str]:
        """Gives those whose settings have changed."""
        known = {name: self._open[name] for name in names if name in self._open}
        found = self._topics.describe(known)
        changed = {name for name, topic in found.items() if topic.config != known[name][1].config}
        for name in changed:
            self._remember(name, known[name][0], found[name])
        return changed

    def _remember(self, name: str, purpose: Purpose, topic: Topic) -> None:
        limit = self._limits.of(name)
        limit.bytes = min(topic.size_limit, self._largest_record)
        self._open[name] = (purpose, topic, limit)

    def forget(self, names: Collection[str]) -> None:
        """They may be deleted now, so a later use looks at them again."""
        self._claims.release(names)
        for name in names:
            self._open.pop(name, None)

    def layouts(self, names: Collection[str]) -> dict[str, Layout]:
        return {name: self._open[name][1].layout for name in names if name in self._open}

    def ever_written(self, names: Collection[str]) -> dict[str, tuple[int, ...]]:
        return self._topics.ever_written(self.layouts(names))

    def size_limit(self, name: str) -> int:
        return self._open[name][2].bytes
