"""What the user asks of a mirror: which tables, under which names, with which history. No I/O."""

import enum
import re
from dataclasses import dataclass
from functools import cached_property

from walferry.consumer import SetupError
from walferry.consumer.subscription import table_pattern
from walferry.mirror.model.shapes import LONGEST_NAME_BYTES, Name
from walferry.settings.values import Pattern

_FIELD = re.compile(r"\{(schema|table)\}", re.IGNORECASE)
_TEMPLATE = re.compile(r'(?:\s*("[^"]+"|[^."]+?)\s*\.)?\s*("[^"]+"|[^."]+?)\s*')
_RENAME_FIX = "write PATTERN=TEMPLATE, as in 'public.*=eu.{table}'; a template can use {schema} and {table}"


class FaultPolicy(enum.StrEnum):
    """What one table's trouble stops: every table, or only that one."""

    BLOCK = "block"
    PAUSE = "pause"


@dataclass(frozen=True)
class _Rename:
    """One --rename: the tables that it is for, and the templates of their schema and name."""

    pattern: Pattern
    schema: str
    name: str


@dataclass(frozen=True)
class MirrorOptions:
    """A mirror's arguments. The target stores them as JSON, so that a repair can run with the same ones."""

    tables: tuple[str, ...] = ()
    renames: tuple[str, ...] = ()
    history: tuple[str, ...] = ()
    on_table_fault: FaultPolicy = FaultPolicy.BLOCK

    def __post_init__(self) -> None:
        _ = self._renames, self._history  # a mistake is refused before anything is written

    def target_name(self, source: Name) -> Name:
        """The schema and the name that a table is to have in the target. The first rule that matches wins."""
        fields = {"schema": source[0], "table": source[1]}
        for rule in self._renames:
            if rule.pattern.matches(".".join(source)):
                schema, name = (
                    _FIELD.sub(lambda found: fields[found[1].lower()], template)
                    for template in (rule.schema, rule.name)
                )
                if max(len(schema.encode()), len(name.encode())) > LONGEST_NAME_BYTES:
                    raise SetupError(
                        f"--rename would call {'.'.join(source)} {schema}.{name}, and a name may have only"
                        f" {LONGEST_NAME_BYTES} bytes",
                        fix="put a --rename with a shorter name for that table before the others",
                    )
                return schema, name
        return source

    def history_pattern(self, source: Name) -> str | None:
        """The --history that asks for this table's history, if one does."""
        name = ".".join(source)
        return next((text for text, pattern in self._history.items() if pattern.matches(name)), None)

    def chosen(self, sources: list[Name]) -> list[Name]:
        """Those of these tables that `tables` names. Each of its patterns must match one."""
        chosen = set() if self.tables else set(sources)
        for text in self.tables:
            pattern = table_pattern(text)
            matching = [each for each in sources if text == ".".join(each) or pattern.matches(".".join(each))]
            if not matching:
                raise SetupError(
                    f"{text!r} matches no table that is mirrored in this target",
                    fix="name it as schema.table, with the name that it has in the source",
                )
            chosen.update(matching)
        return [source for source in sources if source in chosen]

    def unmatched(self, sources: list[Name]) -> list[str]:
        """The patterns of --rename and --history that match none of these tables."""
        names = [".".join(source) for source in sources]
        patterns = [*(rule.pattern for rule in self._renames), *self._history.values()]
        return [pattern.text for pattern in patterns if not any(map(pattern.matches, names))]

    @cached_property
    def _renames(self) -> list[_Rename]:
        return [_parse_rename(text) for text in self.renames]

    @cached_property
    def _history(self) -> dict[str, Pattern]:
        return {text: table_pattern(text) for text in self.history}


def _parse_rename(text: str) -> _Rename:
    pattern, _, template = text.rpartition("=")
    parts = _TEMPLATE.fullmatch(template.strip())
    if not pattern.strip() or not parts or re.search("[{}]", _FIELD.sub("", template)):
        raise SetupError(f"--rename {text!r} cannot be read", fix=_RENAME_FIX)
    return _Rename(table_pattern(pattern.strip()), (parts[1] or "{schema}").strip('"'), parts[2].strip('"'))
