"""A connector's chain of transforms: the predicates that it defines, and its effect so far."""

import re
from dataclasses import dataclass, field
from typing import Literal

from walferry.debezium import patterns
from walferry.debezium.options import Options
from walferry.settings.steps import Step
from walferry.settings.values import Pattern

_PACKAGE = "org.apache.kafka.connect.transforms.predicates."

Conditions = tuple[tuple[str, tuple[Pattern, ...]], ...]


@dataclass(frozen=True)
class Predicate:
    """The records that a transform acts on."""

    kind: Literal["always", "never", "topic", "tombstone"] = "always"
    regex: str = ""
    is_negated: bool = False

    @property
    def conditions(self) -> Conditions:
        if self.kind != "topic":
            return ()
        return (("not on" if self.is_negated else "on", (Pattern(patterns.exact_case(self.regex)),)),)

    def accepts(self, topic: str) -> bool:
        return bool(re.fullmatch(self.regex, topic)) != self.is_negated


class Predicates:
    """The predicates that a connector defines, by name."""

    def __init__(self, options: Options) -> None:
        self._defined: dict[str, tuple[str, str]] = {}
        for name in options.items("predicates"):
            predicate = options.under(f"predicates.{name}.")
            kind = predicate.take("type").removeprefix(_PACKAGE)
            if kind == "TopicNameMatches":
                argument = patterns.expression(predicate, "pattern", predicate.take("pattern"))
            else:
                argument = predicate.take("name") if kind == "HasHeaderKey" else ""
            self._defined[name] = kind, argument

    def take(self, transform: Options, headers: dict[str, bool]) -> Predicate:
        """A transform's predicate. `headers` are those added so far, and whether every record has them."""
        name, negated = transform.take("predicate"), transform.flag("negate")
        if not name:
            return Predicate()
        kind, argument = self._defined.get(name, ("", ""))
        if kind == "TopicNameMatches" and argument:
            return Predicate("topic", argument, negated)
        if kind == "RecordIsTombstone":
            return Predicate("tombstone", is_negated=negated)
        if kind == "HasHeaderKey" and argument:
            is_same_for_all = headers.get(argument, not argument.startswith("__debezium."))
            if is_same_for_all:
                holds = (argument in headers) != negated
                return Predicate("always" if holds else "never")
            transform.refuse("predicate", f"Only some of a table's records have the header {argument}.")
        elif kind in ("", "TopicNameMatches", "HasHeaderKey"):
            transform.refuse("predicate", f"The predicate {name} is not defined in full.", "correct it")
        else:
            transform.refuse(
                "predicate", f"{kind} is none of TopicNameMatches, RecordIsTombstone and HasHeaderKey."
            )
        return Predicate()


@dataclass(frozen=True)
class RouteRule:
    """A router that becomes an entry of TOPIC_ROUTES, and the field that it adds to keys, if any."""

    regex: str
    topic: str
    key_field: str = ""
    key_value: str = ""


@dataclass
class Chain:
    """The combined effect of the transforms that have been translated so far.

    walferry has a fixed order, into which they must fit: first the routes, then flattening the envelope or
    reading an outbox, and then the steps of TRANSFORMS.
    """

    prefix: str
    tables: list[str]
    routes: list[RouteRule] = field(default_factory=list)
    flat_deletes: str = ""
    outbox_tables: list[str] = field(default_factory=list)
    outbox_regex: str = ""
    only_outbox: bool = False
    expands_json: bool = False
    steps: list[Step] = field(default_factory=list)
    is_enveloped: bool = True
    may_be_enveloped: bool = False  # a predicate left some tables in their envelope
    drops_tombstones: bool = False
    drops_deletes: bool = False
    headers: dict[str, bool] = field(default_factory=dict)
    """The headers that transforms have added, each with whether every record has it."""

    def rename(self, topic: str) -> str | None:
        """Where the records of a topic end up, or None if a filter drops them."""
        for route in self.routes:
            if found := re.fullmatch(route.regex, topic):
                topic = patterns.expand(found, route.topic)
                break
        for step in self.steps:
            if any(word == "in" for word, _ in step.conditions) or not step.applies_to(topic=topic):
                continue
            if step.verb == "skip":
                return None
            if step.verb == "route":
                [(regex, text)] = step.pairs.items()
                if found := Pattern(regex).regex.fullmatch(topic):
                    topic = patterns.expand(found, text)
        return topic
