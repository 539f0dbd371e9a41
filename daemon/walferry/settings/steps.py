"""Parses the steps of WALFERRY_TRANSFORMS, and prints a step as text again.

A step is `[key|value] VERB ARGUMENTS [in TABLES] [not in TABLES] [on TOPICS] [not on TOPICS]`.
`walferry.records.transforms` applies them.
"""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import PlainValidator

from walferry.settings.values import Pattern, matches_any

Side = Literal["row", "key", "value"]
Argument = tuple[str, str | None]
"""A name, and the text after its equals sign if it has one."""

CAST_TYPES = ("string", "boolean", "int8", "int16", "int32", "int64", "float32", "float64")
NULL_TYPES = ("string", "int32", "timestamp")

# Each verb's example, and the arguments that it takes: `n` stands for a name, and `p` for a pair.
_VERBS = {
    "rename": ("rename email=contact", "p+"),
    "drop": ("drop notes, photo", "n+"),
    "keep": ("keep id, name", "n+"),
    "add": ("add region=eu, origin={table}", "p+"),
    "add-null": ("add-null seen=timestamp", "p+"),
    "mask": ("mask pin, phone=unlisted", "[np]+"),
    "cast": ("cast id=string", "p+|n"),
    "compute": ("compute gross=shop.fields:gross", "p+"),
    "where": ("where shop.fields:is_paid", "n"),
    "extract": ("key extract id", "n"),
    "wrap": ("wrap row", "n"),
    "flatten": ("flatten _", "n?"),
    "schema": ("schema name=com.shop.Order, version=2", "p+"),
    "key from": ("key from tenant, code", "n+"),
    "topic from": ("topic from kind", "n"),
    "route": (r"route re:shop\.public\.(.*)=cdc.$1", "p"),
    "skip": ("skip on *.audit_*", ""),
}
WHOLE_RECORD = ("key from", "topic from", "route", "skip")
HIDING_VERBS = ("drop", "mask", "keep")
FUNCTION_VERBS = ("compute", "where")
_ON_FIELDS = ("rename", "drop", "keep", "add", "add-null", "mask", "cast", *FUNCTION_VERBS)
_REFERENCE = re.compile(r"(?:(?!\d)\w+\.)*(?!\d)\w+:(?!\d)\w+")
_QUOTED = {*_VERBS, "in", "on", "not", "from"}.difference(FUNCTION_VERBS)
_CONDITIONS = ("in", "not in", "on", "not on")
_BARE = r"""[^\s,;='"]+"""
_TOKEN = re.compile(
    rf"""(?P<end>[;\r\n])|(?P<quoted>'(?:[^']|'')*'|"(?:[^"]|"")*")|\#[^\r\n]*|(?P<bare>=|{_BARE})|[\s,]"""
)


@dataclass(frozen=True)
class Step:
    """One step of WALFERRY_TRANSFORMS, as it was written."""

    verb: str
    arguments: tuple[Argument, ...] = ()
    side: Side = "row"
    conditions: tuple[tuple[str, tuple[Pattern, ...]], ...] = ()

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.arguments]

    @property
    def pairs(self) -> dict[str, str]:
        return {name: text for name, text in self.arguments if text is not None}

    def applies_to(self, *, table: str | None = None, topic: str | None = None) -> bool:
        """Whether the step's conditions hold. Those on the table or the topic count only if it is given."""
        return all(
            matches_any(patterns, name) != word.startswith("not")
            for word, patterns in self.conditions
            if (name := table if word.endswith("in") else topic) is not None
        )

    @property
    def acts_on_fields(self) -> bool:
        """Whether the step acts on named fields, and so on the rows in an envelope."""
        return self.verb in _ON_FIELDS and not (self.verb == "cast" and not self.pairs)

    @property
    def leaves_rows_readable(self) -> bool:
        """Whether a consumer can still find the row and its key in a record, by the table's definition."""
        if self.side == "key":
            return self.acts_on_fields and self.verb in ("rename", "cast")
        return self.verb in ("route", "skip") or (self.side == "row" and self.acts_on_fields)

    @property
    def action(self) -> str:
        """The step without its conditions. Checkpoints store this text, so its spelling must not change."""
        return str(replace(self, conditions=()))

    def __str__(self) -> str:
        words = [self.verb] if self.side == "row" else [self.side, self.verb]
        pairs = ([name] if text is None else [name, text] for name, text in self.arguments)
        words.append(", ".join("=".join(map(_spelt, pair)) for pair in pairs))
        for word, patterns in self.conditions:
            words += [word, ", ".join(_spelt(pattern.text) for pattern in patterns)]
        return " ".join(filter(None, words))


class _Word(str):
    """Text that was not in quotes, and so may be a keyword."""

    __slots__ = ()


def _spelt(text: str) -> str:
    plain = re.fullmatch(_BARE, text) and text.lower() not in _QUOTED and text[0] != "#"
    return text if plain else '"' + text.replace('"', '""') + '"'


def parse_steps(text: object) -> tuple[Step, ...]:
    if isinstance(text, tuple | list):
        text = "\n".join(map(str, text))
    steps = []
    for number, words in enumerate(_statements(str(text)), 1):
        try:
            steps.append(checked(_step(words)))
        except ValueError as error:
            raise ValueError(f"step {number}: {error}") from None
    return tuple(steps)


def _statements(text: str) -> Iterator[list[str]]:
    words: list[str] = []
    position, text = 0, text + "\n"
    while position < len(text):
        if not (token := _TOKEN.match(text, position)):
            raise ValueError(f"the quote at character {position + 1} is never closed")
        position = token.end()
        if token["bare"]:
            if re.search("[\u2018\u2019\u201c\u201d]", token[0]):
                raise ValueError(f"{token[0]!r} has a curly quote; write a straight one")
            words.append(_Word(token[0]))
        elif token["quoted"]:
            words.append(token[0][1:-1].replace(token[0][0] * 2, token[0][0]))
        elif token["end"] and words:
            yield words
            words = []


def _take(words: list[str], *phrases: str) -> str:
    """Removes the first of these phrases that the words start with, in any letter case."""
    for phrase in phrases:
        count = len(phrase.split())
        if [word.lower() for word in words[:count] if isinstance(word, _Word)] == phrase.split():
            del words[:count]
            return phrase
    return ""


def _starts_step(words: list[str]) -> bool:
    verb = _take(words[:], *_VERBS)
    if verb in FUNCTION_VERBS:  # without a function after it, it is a field's name
        return any(_REFERENCE.fullmatch(word) for word in (*words[1:2], *words[3:4]))
    return len(words) > 1 and bool(verb)


def _step(words: list[str]) -> Step:
    side: Side = "row"
    if not (verb := _take(words, *_VERBS)):
        side = "key" if _take(words, "key") else "value" if _take(words, "value") else "row"
        verb = _take(words, *_VERBS)
    if not verb:
        given = words[0] if words else side
        near = "".join(f"did you mean {each}? " for each in difflib.get_close_matches(given, _VERBS, 1))
        raise ValueError(f"{given!r} is no step; {near}There are {', '.join(_VERBS)}")

    arguments: list[Argument] = []
    conditions: list[tuple[str, list[Pattern]]] = []
    while words:
        if word := _take(words, *_CONDITIONS):
            conditions.append((word, []))
        elif _take(words, "="):
            raise ValueError(f"an = is out of place; quote text that has one, as in: {verb} 'a=b'")
        elif conditions:
            conditions[-1][1].append(Pattern(str(words.pop(0))))
        else:
            if arguments and words[1:2] != ["="] and _starts_step(words):
                raise ValueError(f"put a semicolon before {words[0]}, or quotes around a field of that name")
            name = str(words.pop(0))
            if (paired := _take(words, "=")) and not words:
                raise ValueError(f"nothing follows {name}=; for empty text, write {name}=''")
            arguments.append((name, str(words.pop(0)) if paired else None))
    return Step(verb, tuple(arguments), side, tuple((word, tuple(found)) for word, found in conditions))


def checked(step: Step) -> Step:
    """Returns the step, or raises ValueError if it is wrong whatever the table is."""
    example, form = _VERBS[step.verb]
    if not re.fullmatch(form, "".join("n" if text is None else "p" for _, text in step.arguments)):
        raise ValueError(f"{step.verb} is written as in `{example}`, with a semicolon before the next step")
    if step.side != "row" and step.verb in WHOLE_RECORD:
        raise ValueError(f"{step.verb} acts on the whole record, so leave out `{step.side}`")
    if step.side != "row" and step.verb in FUNCTION_VERBS:
        raise ValueError(f"{step.verb} acts on the row, so leave out `{step.side}`")
    if step.verb == "skip" and not step.conditions:
        raise ValueError(f"skip alone would publish nothing; write it as in `{example}`")
    if len(set(step.names)) < len(step.names):
        raise ValueError(f"{step.verb} names a field twice")
    if step.verb != "flatten" and "" in (
        *step.names,
        *(step.pairs.values() if step.verb == "rename" else ()),
    ):
        raise ValueError(f"{step.verb} needs a field's name, and it is empty")
    for word, patterns in step.conditions:
        if not patterns:
            raise ValueError(f"no pattern follows `{word}`; put a field of that name in quotes")
        for pattern in patterns:
            if word.endswith("in") and re.fullmatch(r"\w+", pattern.text):
                raise ValueError(f"{pattern} names no schema; write, say, {word} public.{pattern}")
    _check_texts(step)
    return step


def _check_texts(step: Step) -> None:
    pairs = step.pairs
    if step.verb in ("cast", "add-null"):
        types = CAST_TYPES if step.verb == "cast" else NULL_TYPES
        if unknown := [each for each in pairs.values() or step.names if each.lower() not in types]:
            raise ValueError(f"{unknown[0]!r} is no type for {step.verb}; there are {', '.join(types)}")
    elif step.verb in FUNCTION_VERBS:
        if wrong := [each for each in pairs.values() or step.names if not _REFERENCE.fullmatch(each)]:
            raise ValueError(f"{wrong[0]!r} is not module:function, as in `{_VERBS[step.verb][0]}`")
    elif step.verb == "schema":
        if pairs.keys() - {"name", "version"} or not re.fullmatch(r"[1-9]\d{0,8}", pairs.get("version", "1")):
            raise ValueError(f"schema takes a name and a version from 1, as in `{_VERBS['schema'][0]}`")
    elif step.verb == "route":
        [(text, topic)] = pairs.items()
        groups = Pattern(text).regex.groups
        if not topic or any(int(group) > groups for group in re.findall(r"\$\{?(\d+)", topic)):
            raise ValueError(f"the topic {topic!r} is empty, or uses a group that {text} lacks")


Steps = Annotated[tuple[Step, ...], PlainValidator(parse_steps)]
"""Steps with semicolons or line breaks between them."""
