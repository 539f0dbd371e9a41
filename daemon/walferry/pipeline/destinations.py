"""The topics that an attempt writes to: that they are ours, exist, and suit their records."""

from collections.abc import Collection, Mapping

from walferry.errors import SetupError
from walferry.kafka.checks import check_topic
from walferry.kafka.topics import Layout, Purpose, Topic, Topics
from walferry.pipeline.restart import Restart
from walferry.pipeline.topic_claims import TopicClaims


class Destinations:
    """One worker uses it. It remembers what it has opened, until it is told to forget."""

    def __init__(self, topics: Topics, claims: TopicClaims, batch_bytes: int, largest_record: int) -> None:
        self._topics, self._batch_bytes, self._largest_record = topics, batch_bytes, largest_record
        self._claims = claims
        self._open: dict[str, tuple[Purpose, Topic]] = {}

    def open_for_tables(self, wanted: Mapping[str, Purpose], *, lasting: bool) -> dict[str, SetupError]:
        """Like `open`, but refuses another pipeline's topics. Those of `lasting` tables become ours."""
        refused = self._claims.acquire(wanted) if lasting else self._claims.check(wanted)
        unfit = self.open({name: wanted[name] for name in wanted if name not in refused})
        self._claims.withdraw(unfit)
        return refused | unfit

    def open(self, wanted: Mapping[str, Purpose]) -> dict[str, SetupError]:
        """Creates those that are missing. Gives what is wrong with each that cannot be used."""
        new = {
            name: purpose for name, purpose in wanted.items() if self._open.get(name, [None])[0] != purpose
        }
        try:
            found = self._topics.ensure(new)
        except SetupError as problem:
            if problem.reason == "sign_in":
                raise
            if len(new) == 1:
                return dict.fromkeys(new, problem)
            return {name: why for each in new.items() for name, why in self.open(dict([each])).items()}
        problems = {}
        for name, purpose in new.items():
            if unfit := list(check_topic(name, found[name], purpose)):
                problems[name] = SetupError.of_all(unfit)
            elif found[name].size_limit < self._batch_bytes:
                raise Restart(batch_bytes=min(topic.size_limit for topic in found.values()))
            else:
                self._open[name] = (purpose, found[name])
        return problems

    def require(self, wanted: Mapping[str, Purpose]) -> None:
        if problems := self.open(wanted):
            raise SetupError.of_all(list(problems.values()))

    def refresh(self, names: Collection[str]) -> set[str]:
        """Gives those whose settings have changed."""
        known = {name: self._open[name] for name in names if name in self._open}
        found = self._topics.describe(known)
        changed = {name for name, topic in found.items() if topic.config != known[name][1].config}
        self._open |= {name: (known[name][0], found[name]) for name in changed}
        return changed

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
        return min(self._open[name][1].size_limit, self._largest_record)
