"""What a program asks of a consumer, and the arguments from which `Consumer` and `AsyncConsumer` take it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from walferry.consumer.place import WHOLE, Shard
from walferry.settings import ConsumerSettings, load

Start = Literal["beginning", "now"]

_NAME = "WALFERRY_NAME"
_OURS = (_NAME, "WALFERRY_KAFKA_", "WALFERRY_SCHEMA_REGISTRY_")


@dataclass(frozen=True, slots=True)
class ConsumerOptions:
    """A consumer's arguments, once checked. `BaseConsumer` describes each."""

    settings: ConsumerSettings
    pipelines: tuple[str, ...]
    patterns: tuple[str, ...]
    text: bool
    keep_unchanged: bool
    shard: Shard
    start: Start


class BaseConsumer(ABC):
    """Reads pipelines that run with CONSUMER_METADATA. It connects at its first read.

    - `name` is a pipeline's, or a list of the names of several pipelines of one database.
    - `tables` are names or patterns. With none, it reads every table, including those published later.
    - `place` is the `place` of an earlier consumer, from which this one resumes.
    - `settings` are further variables, such as WALFERRY_KAFKA_SASL_USERNAME.
    - With `text`, every value other than a number, a boolean, bytes or an array is delivered as the text that
      PostgreSQL takes as input.
    - With `keep_unchanged`, a large value that an update left unchanged is UNAVAILABLE wherever the program
      is known to hold it already. Otherwise it is as the daemon read it later, which may be a newer one.
    - With `shard=(i, n)` it is one of `n` consumers, counted from 0, each of which has a share of the keys.
    - With `start="now"` and no place, it leaves out what has been published so far.
    """

    _options: ConsumerOptions

    def __init__(
        self,
        name: str | Sequence[str],
        bootstrap_servers: str,
        *,
        tables: Iterable[str] = (),
        place: str | None = None,
        settings: Mapping[str, str] | None = None,
        text: bool = False,
        keep_unchanged: bool = False,
        shard: Shard = WHOLE,
        start: Start = "beginning",
    ) -> None:
        names = [name] if isinstance(name, str) else list(name)
        if not names:
            raise ValueError("name at least one pipeline")
        variables = {**(settings or {}), "WALFERRY_KAFKA_BOOTSTRAP_SERVERS": bootstrap_servers}
        self._open(_options(variables, names, tables, text, keep_unchanged, shard, start), place)

    @classmethod
    def from_environment(
        cls,
        environ: Mapping[str, str] | None = None,
        *,
        pipelines: Sequence[str] = (),
        tables: Iterable[str] = (),
        place: str | None = None,
        text: bool = False,
        keep_unchanged: bool = False,
        shard: Shard = WHOLE,
        start: Start = "beginning",
    ) -> Self:
        """Takes the Kafka and registry settings, and WALFERRY_NAME unless `pipelines` are given."""
        variables = os.environ if environ is None else environ
        ours = {name: value for name, value in variables.items() if name.upper().startswith(_OURS)}
        consumer = cls.__new__(cls)
        consumer._open(_options(ours, pipelines, tables, text, keep_unchanged, shard, start), place)
        return consumer

    @property
    def name(self) -> str:
        """The name of the pipeline, or of the first of several."""
        return self._options.pipelines[0]

    @property
    def pipelines(self) -> tuple[str, ...]:
        return self._options.pipelines

    @abstractmethod
    def _open(self, options: ConsumerOptions, place: str | None) -> None:
        """Does the work of a constructor, with no I/O."""


def _options(
    variables: Mapping[str, str],
    pipelines: Sequence[str],
    tables: Iterable[str],
    text: bool,
    keep_unchanged: bool,
    shard: Shard,
    start: Start,
) -> ConsumerOptions:
    for argument, names in (("tables", tables), ("pipelines", pipelines)):
        if isinstance(names, str):
            raise TypeError(f"{argument} takes a list of names: write [{names!r}]")
    if start not in ("beginning", "now"):
        raise ValueError(f"start is 'beginning' or 'now', not {start!r}")
    match shard:
        case (int(index), int(count)) if 0 <= index < count:
            pass
        case _:
            raise ValueError(f"shard is a pair of integers (i, n) with i from 0 to n - 1, not {shard!r}")
    unnamed = {name: value for name, value in variables.items() if name.upper() != _NAME}
    sources: list[Mapping[str, str]] = [{**unnamed, _NAME: name} for name in pipelines]
    loaded = [load(each, ConsumerSettings) for each in sources or [variables]]
    named = tuple(dict.fromkeys(each.name for each in loaded))
    return ConsumerOptions(loaded[0], named, tuple(tables), text, keep_unchanged, (index, count), start)
