"""Becoming the one owner of a table's topic.

A pipeline first writes a claim to its own state topic, and then reads the others'. It takes the topic only if
none of them owns or claims it. Of two that do this at once, at least one sees the other's claim, so they
cannot both win. The one whose name sorts later then withdraws, so that they do not both lose either.
The commit that lists the topic in the checkpoint removes the claim.
"""

import time
from collections.abc import Collection

import structlog

from walferry.errors import SetupError
from walferry.kafka.clients import Clients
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
        f" If {holder.pipeline} is retired, run `walferry drop --yes` with its settings",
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
        wanted = self._not_ours(topics)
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
        holders = self._holders(self._not_ours(topics))
        return {topic: owned_topic_error(topic, holder) for topic, holder in holders.items()}

    def withdraw(self, topics: Collection[str]) -> None:
        """Gives up the claims to topics that turned out unfit, and that no commit will therefore list."""
        unlisted = self._claimed.intersection(topics) - self._checkpoint.topics.keys()
        Note.CLAIM.remove(self._clients, unlisted)
        self._claimed -= unlisted

    def release(self, topics: Collection[str]) -> None:
        """No table writes to these any more, so a later use asks for them again."""
        self._claimed.difference_update(topics)

    def _not_ours(self, topics: Collection[str]) -> set[str]:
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
