"""Which columns the steps keep out of a table's records, so that they can be followed through migrations.

It goes by names alone, one column at a time. Layouts would not do: a table that some step does not fit has no
layouts, and its hidden columns must be remembered all the same.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from walferry.records.plans import topics
from walferry.records.table import Column, HiddenAs, HiddenBy, Table
from walferry.records.transforms import chain, reshaping
from walferry.records.transforms.layout import Path
from walferry.settings.records import RecordSettings
from walferry.settings.steps import HIDING_VERBS, Step
from walferry.settings.values import matches_any


@dataclass(frozen=True)
class StepHiding:
    """What the steps of TRANSFORMS do to the columns of one table."""

    hidden: dict[str, HiddenAs]
    """The columns that no record shows in clear."""
    kept: frozenset[str]
    """The published columns that a `keep` step names."""


def step_hiding(table: Table, settings: RecordSettings) -> StepHiding:
    if not settings.transforms or matches_any(settings.outbox_tables, str(table)):
        return StepHiding({}, frozenset())
    steps, key = list(_applying_steps(table, settings)), _key_names(table, settings)
    hidden, kept = {}, set()
    for column in table.columns:
        trail = _Trail(column, is_key=column.name.lower() in key, is_flat=settings.envelope == "flat")
        for step in steps:
            trail.follow(step)
        if trail.is_shown and trail.is_kept:
            kept.add(column.name)
        elif not trail.is_shown and trail.hidden_by:
            by = HiddenBy.KEEP if trail.hidden_by == {"keep"} else HiddenBy.STEP
            hidden[column.name] = HiddenAs(str(table), column.name, by)
    return StepHiding(hidden, frozenset(kept))


def former_fields(table: Table, column: Column, hidden_as: HiddenAs, settings: RecordSettings) -> set[str]:
    """The names that the steps knew a column by, while it and its table had the names in `hidden_as`."""
    schema, _, table_name = hidden_as.table.partition(".")
    former = replace(column, name=hidden_as.column, in_identity=True)
    trail = _Trail(former, is_key=False, is_flat=settings.envelope == "flat")
    for step in _applying_steps(replace(table, schema=schema, name=table_name), settings):
        trail.follow(step)
    return trail.field_names | {hidden_as.column}


def _applying_steps(table: Table, settings: RecordSettings) -> Iterator[Step]:
    """A `skip` is passed over, since the table's columns must still be hidden once it is removed."""
    topic, constants = topics.routed_topic(table, settings), dict[str, str]()
    for step in settings.transforms:
        if not step.applies_to(table=str(table), topic=topic):
            continue
        if step.verb == "route":
            topic = chain.routed(topic, step, table, settings)
        elif step.verb == "topic from":
            topic = constants.get(step.names[0]) or topic
        elif step.verb == "add":
            added = chain.filled_in(step, topic, table, settings).pairs
            constants |= {name.rstrip("!?"): text for name, text in added.items()}
        elif step.verb != "skip":
            yield step


def _key_names(table: Table, settings: RecordSettings) -> set[str]:
    chosen = next((names for pattern, names in settings.key_columns if pattern.matches(str(table))), None)
    return {name.strip().lower() for name in (table.key if chosen is None else re.split("[+,]", chosen))}


class _Trail:
    """The places in a record that show one column in clear."""

    def __init__(self, column: Column, *, is_key: bool, is_flat: bool) -> None:
        images = ("before", "after") if column.in_identity else ("after",)
        self._in_value: list[Path] = [(column.name,)] if is_flat else [(each, column.name) for each in images]
        self._in_key: list[Path] = [(column.name,)] if is_key else []
        self._is_envelope = not is_flat
        self.hidden_by: set[str] = set()
        self.field_names: set[str] = set()
        self.is_kept = False

    @property
    def is_shown(self) -> bool:
        return bool(self._in_key or self._in_value)

    def follow(self, step: Step) -> None:
        if step.verb == "key from":
            inner = [path[1:] for path in self._in_value if self._is_envelope]
            self._in_key = [path for path in (*inner, *self._in_value) if path and path[0] in step.names]
        elif step.side == "key":
            self._in_key = [moved for path in self._in_key for moved in self._moved(path, step, 0)]
        else:
            depth = int(self._is_envelope and step.side == "row")
            self._in_value = [moved for path in self._in_value for moved in self._moved(path, step, depth)]
            self._is_envelope &= step.verb not in ("extract", "wrap", "flatten")

    def _moved(self, path: Path, step: Step, depth: int) -> list[Path]:
        """Where the step leaves what was at `path`. The fields that it names lie `depth` levels down."""
        if step.verb == "extract":
            return [path[1:]] if path[:1] == (step.names[0],) else []
        if step.verb == "wrap":
            return [(step.names[0], *path)]
        if step.verb == "flatten":
            [delimiter] = step.names or ["."]
            return [(delimiter.join(path),)]
        if not reshaping.acts_on_fields(step) or len(path) <= depth:
            return [path]
        self.field_names.add(name := path[depth])
        if step.verb == "rename":
            return [(*path[:depth], step.pairs.get(name, name), *path[depth + 1 :])]
        if step.verb in HIDING_VERBS and (name in step.names) != (step.verb == "keep"):
            self.hidden_by.add(step.verb)
            return []
        self.is_kept |= step.verb == "keep" and len(path) == depth + 1
        return [path]
