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

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$\{{(?P<name>{_NAME})(:-(?P<default>[^}}]*))?\}}")


def added_variables(file: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """The file's variables that `environ` does not set. Those of libpq and other libraries are among them."""
    taken = {_setting_of(name) for name, value in environ.items() if value.strip()}
    variables = _StrictDotEnvSource(file, environ).env_vars
    return {name: value for name, value in variables.items() if value and _setting_of(name) not in taken}


def _setting_of(name: str) -> str:
    """A setting may be given in any letter case, or through a file."""
    return name.upper().removesuffix("_FILE") if name.upper().startswith(PREFIX) else name


class _StrictDotEnvSource(DotEnvSettingsSource):
    """The library's own source skips a missing file and a line that it cannot parse, and empties the name of
    an unset variable, even in single quotes. Any of those could lose the setting that hides a column.
    """

    def __init__(self, file: Path, environ: Mapping[str, str]) -> None:
        self._file, self._environ = file, environ
        super().__init__(SettingsGroup, env_file=file, case_sensitive=True)

    def _read_env_files(self) -> Mapping[str, str]:
        variables: dict[str, str] = {}
        for binding in parse_stream(StringIO(self._text())):
            if binding.key is None and not binding.error:  # a comment
                continue
            if binding.key is None or binding.value is None or not _is_variable(binding.key, binding.value):
                raise SetupError(
                    f"{self._place(binding)} is not of the form NAME=value",
                    fix="correct it, close its quotes, or put # before it",
                )
            value = binding.value
            if not binding.original.string.partition("=")[2].lstrip().startswith("'"):
                value = _REFERENCE.sub(partial(self._referred_to, binding, variables), value)
            variables[binding.key] = value
        return variables

    def _text(self) -> str:
        try:
            return self._file.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise SetupError(
                f"{self._file} cannot be read: {error.strerror}", fix="give --env-file a readable file"
            ) from None
        except UnicodeDecodeError:
            raise SetupError(f"{self._file} is not UTF-8 text", fix="save the file as UTF-8") from None

    def _referred_to(self, binding: Binding, earlier: Mapping[str, str], reference: re.Match[str]) -> str:
        name = reference["name"]
        value = self._environ.get(name) or earlier.get(name) or reference["default"]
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
