"""The state of one translation: the options that are still to be handled, and the env file they become.

An option leaves `Options` only by being translated, ignored with a reason, or refused. `unhandled_options`
deals with whatever is left at the end, so no option is dropped silently.
"""

import json
import re
import shlex
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from walferry.errors import SetupError, escaped

# A Connect config provider's `${provider:path:key}`, whose path is optional.
REFERENCE = re.compile(r"\$\{([^}:]+):(?:([^}:]*):)?([^}]*)\}")


@dataclass(frozen=True)
class Variable:
    """An environment variable that whatever reads the env file fills in."""

    name: str
    default: str = ""

    def __str__(self) -> str:
        return f"${{{self.name}:-{self.default}}}" if self.default else f"${{{self.name}}}"


Value = Sequence[str | Variable]


class EnvFile:
    """Collects the settings, notes, ignored options and refusals, and renders them as an env file."""

    def __init__(self) -> None:
        self.problems: list[SetupError] = []
        self._settings: dict[str, Value] = {}
        self._comments: dict[str, str] = {}
        self._notes: dict[str, None] = {}
        self._ignored: dict[str, list[str]] = defaultdict(list)

    def put(self, name: str, value: str | Value, comment: str = "") -> None:
        self._settings[name] = [value] if isinstance(value, str) else value
        self._comments[name] = comment

    def put_list(self, name: str, items: Iterable[str]) -> None:
        items = list(items)
        if any(re.search(r"[,\r\n]|^[\s\[]|\s$", item) for item in items):
            self.put(name, json.dumps(items, ensure_ascii=False))
        elif items:
            self.put(name, ",".join(items))

    def copy(self, name: str, text: str | None) -> None:
        """Sets a setting to an option's text. A secret's reference becomes a variable or a `_FILE` path."""
        if not text:
            return
        found = REFERENCE.fullmatch(text)
        if not found or not found[2] or _is_environment(found):
            self.put(name, self.resolve(text))
        elif found[1].lower() in ("dir", "directory"):
            self.put(f"{name}_FILE", str(PurePosixPath(found[2], found[3])))
        else:
            path = PurePosixPath("/run/secrets", PurePosixPath(found[2]).stem, found[3])
            self.put(f"{name}_FILE", str(path), f"Mount a file here that holds just the value of {text}.")

    def resolve(self, text: str, escape: Callable[[str], str] = str) -> list[str | Variable]:
        """The text, with an environment variable in the place of each reference."""
        parts: list[str | Variable] = []
        end = 0
        for found in REFERENCE.finditer(text):
            parts += [escape(text[end : found.start()]), self._variable(found)]
            end = found.end()
        return [*parts, escape(text[end:])]

    def _variable(self, found: re.Match[str]) -> Variable:
        _, path, key = found.groups("")
        if _is_environment(found):
            name, default = (path, key) if path else (key, "")  # Debezium Server's ${NAME:default}
            if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and re.fullmatch(r"[\w.:,/@-]*", default):
                return Variable(name, default)
        name = re.sub(r"[^A-Z0-9]+", "_", f"SECRET_{PurePosixPath(path).stem}_{key}".upper())
        self.note(f"Set the variable {name} to the value of {found[0]}.")
        return Variable(name)

    def note(self, text: str) -> None:
        self._notes[text] = None

    def ignore(self, option: str, why: str) -> None:
        self._ignored[why].append(option)

    def refuse(self, what: str, why: str, fix: str = "") -> None:
        fix = fix or "if your consumers can do without it, remove it from a copy of the file"
        self.problems.append(SetupError(escaped(what), why=escaped(why), fix=escaped(fix)))

    def render(self, *, raw: bool) -> str:
        lines = []
        for problem in self.problems:
            lines += _comment(f"NOT TRANSLATED: {problem.what}")
        for note in self._notes:
            lines += _comment(note)
        if raw and any(isinstance(part, Variable) for value in self._settings.values() for part in value):
            lines += _comment("Docker and kubectl fill in no variable: pass this file through envsubst.")
        if lines:
            lines.append("")
        for name, value in self._settings.items():
            lines += _comment(self._comments[name])
            lines.append(f"WALFERRY_{name}={_unquoted(name, value) if raw else _quoted(value)}")
        for why, options in self._ignored.items():
            lines += ["", *_comment(f"Ignored, because {why}:")]
            lines += [f"#   {escaped(option)}" for option in options]
        return "\n".join([*lines, ""])


class Options:
    """A view of the unhandled options that start with a prefix. Reading an option removes it."""

    def __init__(self, env_file: EnvFile, values: dict[str, str], prefix: str = "") -> None:
        self.env_file = env_file
        self.prefix = prefix
        self._values = values

    def under(self, prefix: str) -> "Options":
        return Options(self.env_file, self._values, self.prefix + prefix)

    def names(self) -> list[str]:
        return [name.removeprefix(self.prefix) for name in self._values if name.startswith(self.prefix)]

    def take(self, name: str, *old_names: str) -> str:
        """The value under the newest name that has one, or the empty text."""
        given = [(each, self._values.pop(self.prefix + each, "")) for each in (name, *old_names)]
        given = [(each, value) for each, value in given if value]
        for each, _ in given[1:]:
            self.env_file.ignore(self.prefix + each, "the option's newer name is set too")
        return given[0][1] if given else ""

    def items(self, name: str) -> list[str]:
        return [item.strip() for item in self.take(name).split(",") if item.strip()]

    def choice(self, name: str, *choices: str) -> str:
        """One of the choices, of which the first is Debezium's default."""
        value = self.take(name) or choices[0]
        if value.lower() in choices:
            return value.lower()
        self.refuse(f"{name}={value}", f"walferry can follow: {', '.join(choices)}.", "choose one of those")
        return choices[0]

    def flag(self, name: str, *, default: bool = False) -> bool:
        return self.choice(name, *(("true", "false") if default else ("false", "true"))) == "true"

    def ignore(self, name: str, why: str) -> None:
        if self._values.pop(self.prefix + name, None) is not None:
            self.env_file.ignore(self.prefix + name, why)

    def ignore_rest(self, why: str) -> None:
        for name in self.names():
            self.ignore(name, why)

    def refuse(self, name: str, why: str, fix: str = "") -> None:
        self._values.pop(self.prefix + name, None)
        self.env_file.refuse(self.prefix + name, why, fix)

    def only(self, name: str, *harmless: str, why: str) -> None:
        """For an option that walferry lacks: these values are ignored, and any other is refused."""
        if self._values.get(self.prefix + name, "").lower() in ("", *harmless):
            self.ignore(name, "walferry does the same")
        else:
            self.refuse(name, why)


def _is_environment(reference: re.Match[str]) -> bool:
    return reference[1].lower() in ("env", "envvar", "strimzienv")


def _comment(text: str) -> list[str]:
    """Text as comment lines. Line breaks are escaped, or a shell would run the rest as a command."""
    lines = textwrap.wrap(escaped(text), 108, break_long_words=False, break_on_hyphens=False)
    return [f"# {line}" for line in lines]


def _quoted(value: Value) -> str:
    text = "".join(map(str, value))
    if "'" not in text and not any(isinstance(part, Variable) for part in value):
        return shlex.quote(text)
    parts = (re.sub(r'([\\"$`])', r"\\\1", part) if isinstance(part, str) else str(part) for part in value)
    return f'"{"".join(parts)}"'


def _unquoted(name: str, value: Value) -> str:
    text = "".join(map(str, value))
    if "\n" in text or "\r" in text:
        raise SetupError(f"WALFERRY_{name} has a line break, which needs quotes", fix="leave out --raw")
    return text
