"""The settings for PostgreSQL: how to reach it, and which of its tables to carry."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, SecretStr

from walferry.settings.addresses import libpq_url
from walferry.settings.base import PipelineSettings
from walferry.settings.values import Items, TablePattern, matches_any

NAME_BYTES = 63  # PostgreSQL cuts longer names short


def _conninfo(url: SecretStr) -> SecretStr:
    return SecretStr(libpq_url(url.get_secret_value()))


def _slot(name: str) -> str:
    if not re.fullmatch(rf"[a-z0-9_]{{1,{NAME_BYTES}}}", name):
        raise ValueError(f"use up to {NAME_BYTES} lower-case letters, digits and underscores")
    return name


def _publications(names: tuple[str, ...]) -> tuple[str, ...]:
    if not names or not all(0 < len(name.encode()) <= NAME_BYTES for name in names):
        raise ValueError(f"name one or more publications, each in up to {NAME_BYTES} bytes")
    return tuple(dict.fromkeys(names))


def _default_slot(earlier: dict[str, Any]) -> str:
    return re.sub(r"[^a-z0-9_]", "_", earlier["name"].lower())


class SourceSettings(PipelineSettings):
    """The source database, its slot and its publications."""

    postgres_url: Annotated[SecretStr, AfterValidator(_conninfo)] = Field(
        description="The source database, as a libpq URL or keyword string. libpq's own variables, such as "
        "`PGSSLMODE`, apply too."
    )
    postgres_password: SecretStr | None = Field(
        None, description="The password for PostgreSQL. It replaces any password in the URL."
    )
    slot: Annotated[str, AfterValidator(_slot)] = Field(
        default_factory=_default_slot,
        description="The replication slot; by default `NAME` in lower case, with `_` in place of each dot "
        "and hyphen.",
    )
    publications: Annotated[Items[str], AfterValidator(_publications)] = Field(
        default_factory=lambda earlier: (earlier["name"],),
        description="The publications to stream; by default `NAME`.",
    )
    tables: Items[TablePattern] = Field(
        (),
        description="Patterns for the published tables to send to Kafka; by default all. If the publication "
        "does not exist, it is created for these tables.",
    )
    exclude_tables: Items[TablePattern] = Field((), description="Patterns for published tables to leave out.")

    def selects(self, table: str) -> bool:
        wanted = not self.tables or matches_any(self.tables, table)
        return wanted and not matches_any(self.exclude_tables, table)
