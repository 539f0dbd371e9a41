"""What every class of settings is built on."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from walferry.errors import SetupError
from walferry.settings.values import Choice, Seconds

PREFIX = "WALFERRY_"


class SettingsGroup(BaseSettings):
    """The settings of one subject. `environment.load` fills it from variables.

    A default that depends on other settings is a `default_factory`. It sees the fields that are declared
    before its own, and those of its base classes. So each field holds the value that is in effect.
    """

    # A program uses few of these classes, and each one's validator takes memory.
    model_config = SettingsConfigDict(
        defer_build=True, env_prefix=PREFIX, enable_decoding=False, frozen=True, hide_input_in_errors=True
    )

    doubts: list[SetupError] = Field([], exclude=True, repr=False)
    """Values that are valid but probably mistakes. They stop a new pipeline, and others get a warning."""
    reload: Callable[[], Any] | None = Field(default=None, exclude=True, repr=False)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Calling the class reads only its arguments, and never the process's environment."""
        return (init_settings,)

    def current(self) -> Self:
        """These settings with each `_FILE` read again, for a new connection."""
        reloaded: Self = self.reload() if self.reload else self
        return reloaded


def _name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,53}", name):
        raise ValueError("use up to 54 letters, digits, dots, underscores and hyphens")
    return name


class PipelineSettings(SettingsGroup):
    """The settings that several subjects depend on."""

    name: Annotated[str, AfterValidator(_name)] = Field(
        "walferry",
        description="The pipeline's name. walferry's own topics are named after it, and by default so are "
        "the slot, the publication and the topic prefix.",
    )
    compat: Choice[Literal["none", "debezium"]] = Field(
        "none",
        description="`debezium` switches the defaults of the settings that shape records to Debezium's "
        "behaviour.",
    )
    stall_seconds: Seconds = Field(
        60,
        description="How long a server may stay silent, or a commit unfinished, before walferry reconnects "
        "and resumes from its checkpoint.",
    )
