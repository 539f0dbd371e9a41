"""The sources that fill the settings from environment variables, and say what is wrong with them."""

import difflib
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, overload

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import EnvSettingsSource, InitSettingsSource

from walferry.errors import SetupError
from walferry.settings.base import PREFIX, SettingsGroup
from walferry.settings.daemon import Settings

Group = TypeVar("Group", bound=SettingsGroup)

NAMES = {PREFIX + name.upper(): name for name, field in Settings.model_fields.items() if not field.exclude}

# Kubernetes injects these for every Service whose name starts with ours.
_SERVICE_VARIABLE = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")
_SERVICE_ADDRESS = re.compile(r"(tcp|udp|sctp)://.*")

_QUOTED = re.compile(r"""(["']).*\1|[\u201c\u2018].*[\u201d\u2019]""", re.DOTALL)
_BLANK_LINES = re.compile(r"\A\s*[\r\n]|[\r\n]\s*\Z")

_RESERVED_PROPERTIES = {
    "set WALFERRY_DELIVERY to choose a guarantee": (
        *("transactional.id", "enable.idempotence", "acks", "request.required.acks"),
        *("retries", "message.send.max.retries", "delivery.report.only.error"),
    ),
    "keys stay in the partitions that Debezium chooses": ("partitioner",),
    "a deleted topic must be noticed": ("allow.auto.create.topics",),
    "raise the topic's max.message.bytes instead": ("message.max.bytes",),
    "walferry must read its own topics whole": (
        *("isolation.level", "group.id", "enable.auto.commit", "auto.offset.reset", "enable.partition.eof"),
    ),
}
_RESERVED = {name: why for why, names in _RESERVED_PROPERTIES.items() for name in names}


@overload
def load(environ: Mapping[str, str], /, **defaults: str) -> Settings: ...
@overload
def load(environ: Mapping[str, str], group: type[Group], /, **defaults: str) -> Group: ...
def load(
    environ: Mapping[str, str], group: type[SettingsGroup] = Settings, /, **defaults: str
) -> SettingsGroup:
    """The settings that `environ` gives. A SetupError lists everything that is wrong with them.

    The settings of other groups are passed over, so that several programs can share one environment.
    """
    variables = _VariableSource(group, environ)
    quoted = variables.quoted
    rest = {**defaults, "doubts": list(quoted.values()), "reload": partial(load, environ, group, **defaults)}
    sources = (variables, InitSettingsSource(group, rest))
    try:
        settings = group(_build_sources=(sources, {}))  # type: ignore[call-arg]  # mypy sees only the fields
    except ValidationError as error:
        wrong = [
            _explain(each) for each in error.errors() if _is_a_cause(each) and _variable(each) not in quoted
        ]
        raise SetupError.of_all([*quoted.values(), *variables.problems, *wrong]) from None
    if variables.problems:
        raise SetupError.of_all([*quoted.values(), *variables.problems])
    return settings


class _VariableSource(EnvSettingsSource):
    """A mapping of variables, with `_FILE` and the Kafka client's properties, and no unknown name.

    It collects its problems instead of raising them, so that one run shows them with those of the values.
    """

    def __init__(self, group: type[SettingsGroup], environ: Mapping[str, str]) -> None:
        self._given = {
            name.upper(): value for name, value in environ.items() if name.upper().startswith(PREFIX)
        }
        self._client_properties: dict[str, str] = {}
        self.problems: list[SetupError] = []
        self.quoted = {
            name: _in_quotes(name) for name, value in self._given.items() if _is_quoted(name, value)
        }
        super().__init__(group)

    def __call__(self) -> dict[str, Any]:
        values = super().__call__()
        if "librdkafka" in self.settings_cls.model_fields:
            values["librdkafka"] = self._client_properties
        return values

    def _load_env_vars(self) -> Mapping[str, str]:
        known = {}
        for variable, text in self._given.items():
            if not text.strip() or _is_injected(variable, text) or self._is_of_another_group(variable):
                continue
            try:
                name, value = _resolve(variable, text, self._given)
                if name in NAMES:
                    known[name.lower()] = value
                else:
                    self._client_properties[_client_property(name)] = value
            except SetupError as problem:
                self.problems.append(problem)
        return known

    def _is_of_another_group(self, variable: str) -> bool:
        """Its file is not read either, since a consumer may have no right to the source's password."""
        name = variable.removesuffix("_FILE")
        field = NAMES.get(name, "librdkafka" if name.startswith(PREFIX + "KAFKA_") else None)
        return field is not None and field not in self.settings_cls.model_fields


def _is_quoted(name: str, value: str) -> bool:
    """Whether the value is in quotes. Quotes in the list of brokers are ignored, so they do not count."""
    return name != f"{PREFIX}KAFKA_BOOTSTRAP_SERVERS" and _QUOTED.fullmatch(value.strip()) is not None


def _in_quotes(name: str) -> SetupError:
    fix = "remove the quotes"
    if not name.endswith("_FILE"):
        fix += f"; if they do belong to the value, give it through {name}_FILE"
    return SetupError(
        f"the value of {name} is in quotes, which would be part of it",
        why="`docker run --env-file` and some other tools pass quotes on, where a shell removes them.",
        fix=fix,
    )


def _is_injected(name: str, value: str) -> bool:
    return bool(
        _SERVICE_VARIABLE.fullmatch(name) or (name.endswith("_PORT") and _SERVICE_ADDRESS.fullmatch(value))
    )


def _resolve(name: str, value: str, given: Mapping[str, str]) -> tuple[str, str]:
    if name.endswith("_FILE"):
        file, name = Path(value.strip()), name.removesuffix("_FILE")
        if given.get(name):
            raise SetupError(f"both {name} and {name}_FILE are set", fix="remove one of them")
        value = read_text(file, f"{name}_FILE")
        if not value.strip():  # as a default, it could publish what the setting was meant to leave out
            raise SetupError(f"{name}_FILE is empty", fix=f"put the value in the file, or remove {name}_FILE")
    # A secret may well start or end with a space, but not with a blank line.
    is_secret = name.endswith(("_PASSWORD", "_HASH_KEY"))
    return name, _BLANK_LINES.sub("", value) if is_secret else value.strip()


def read_text(file: Path, label: str) -> str:
    """`label` names the file in an error."""
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(
            f"{label} cannot be read: {error.strerror}", fix="give the path of a readable file"
        ) from None
    except UnicodeDecodeError:
        raise SetupError(f"{label} is not UTF-8 text", fix="save the file as UTF-8") from None


def _client_property(name: str) -> str:
    """The property of librdkafka that a name stands for. Any other name that is no setting is refused."""
    if not name.startswith(PREFIX + "KAFKA_") or _nearest(name, cutoff=0.95):
        nearest = _nearest(name, cutoff=0)
        raise SetupError(f"{name} is not a setting", fix=f"remove it, or did you mean {nearest}?")
    client_property = name.removeprefix(PREFIX + "KAFKA_").lower().replace("_", ".")
    if client_property in _RESERVED:
        raise SetupError(f"{name} cannot be changed", fix=f"remove it: {_RESERVED[client_property]}")
    return client_property


def _nearest(name: str, cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(name, NAMES, 1, cutoff)), None)


def _is_a_cause(error: ErrorDetails) -> bool:
    """After one wrong value, pydantic also reports each default that it could not work out."""
    return error["type"] != "default_factory_not_called"


def _variable(error: ErrorDetails) -> str | None:
    return PREFIX + str(error["loc"][0]).upper() if error["loc"] else None


def _explain(error: ErrorDetails) -> SetupError:
    message = error["msg"].removeprefix("Value error, ")
    if (name := _variable(error)) is None:
        return SetupError(message)
    meaning = Settings.model_fields[str(error["loc"][0])].description or ""
    if error["type"] == "missing":
        return SetupError(f"{name} is not set", why=meaning, fix=f"set {name} or {name}_FILE")
    return SetupError(f"{name} is wrong: {message}", why=meaning)
