"""Reads the file of `walferry --env-file`, whose variables count below those of the real environment."""

import re
from collections.abc import Mapping
from functools import partial
from io import StringIO
from pathlib import Path

from dotenv.parser import Binding, parse_stream
from pydantic_settings import DotEnvSettingsSource

from walferry.errors import SetupError
from walferry.settings.base import PREFIX, SettingsGroup
from walferry.settings.environment import read_text

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_QUOTED = re.compile(r"""[^=]*=[ \t]*(?P<quote>["'])(?P<text>(\\.|(?!(?P=quote))[^\\])*)""", re.DOTALL)
_REFERENCE = re.compile(rf"\$\{{(?P<name>{_NAME})(:-(?P<default>[^}}]*))?\}}")
_ESCAPE_OR_REFERENCE = re.compile(rf'\\(?P<escaped>[\\"$`n])|{_REFERENCE.pattern}')


def added_variables(file: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """The file's variables that `environ` does not set. Those of libpq and other libraries are among them."""
    taken = {_setting_of(name) for name, value in environ.items() if value.strip()}
    variables = _StrictDotEnvSource(file, environ).env_vars
    return {name: value for name, value in variables.items() if value and _setting_of(name) not in taken}


def _setting_of(name: str) -> str:
    """A setting may be given in any letter case, or through a file."""
    return name.upper().removesuffix("_FILE") if name.upper().startswith(PREFIX) else name


class _StrictDotEnvSource(DotEnvSettingsSource):
    """A dotenv source that loses nothing, since the lost setting could be the one that hides a column.

    The library's own skips a missing file and a line that it cannot parse. It also removes `${NAME}` if that
    variable is not set, even inside single quotes.
    """

    def __init__(self, file: Path, environ: Mapping[str, str]) -> None:
        self._file, self._environ = file, environ
        super().__init__(SettingsGroup, env_file=file, case_sensitive=True)

    def _read_env_files(self) -> Mapping[str, str]:
        variables: dict[str, str] = {}
        for binding in parse_stream(StringIO(read_text(self._file, str(self._file)))):
            if binding.key is None and not binding.error:  # a comment
                continue
            if binding.key is None or binding.value is None or not _is_variable(binding.key, binding.value):
                raise SetupError(
                    f"{self._place(binding)} is not of the form NAME=value",
                    fix="correct it, close its quotes, or put # before it",
                )
            variables[binding.key] = self._value(binding, variables)
        return variables

    def _value(self, binding: Binding, earlier: Mapping[str, str]) -> str:
        """Backslashes mean what they do in a shell, so that a regular expression survives its quotes."""
        replacement = partial(self._replacement, binding, earlier)
        quoted = _QUOTED.match(binding.original.string)
        if quoted is None:
            return _REFERENCE.sub(replacement, binding.value or "")
        if quoted["quote"] == "'":
            return quoted["text"].replace("\\'", "'")
        return _ESCAPE_OR_REFERENCE.sub(replacement, quoted["text"])

    def _replacement(self, binding: Binding, earlier: Mapping[str, str], found: re.Match[str]) -> str:
        name = found["name"]
        if name is None:
            return "\n" if found["escaped"] == "n" else found["escaped"]
        value = self._environ.get(name) or earlier.get(name) or found["default"]
        if value is None:  # the name may be a part of a password, so it is not shown
            raise SetupError(
                f"{self._place(binding)} refers with ${{...}} to a variable that is not set",
                fix=f"set it, or keep the text of {binding.key} as it is with single quotes",
            )
        return value

    def _place(self, binding: Binding) -> str:
        text = binding.original.string
        blank_lines = text[: len(text) - len(text.lstrip())].count("\n")
        return f"line {binding.original.line + blank_lines} of {self._file}"


def _is_variable(name: str, value: str) -> bool:
    """Whether a shell could set it. An invisible character in a name would hide the setting."""
    return re.fullmatch(_NAME, name) is not None and "\0" not in value
