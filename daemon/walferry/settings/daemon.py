"""The settings of a pipeline, beside those that shape its records."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict
from pydantic import AfterValidator, Field, PrivateAttr, SecretStr, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from walferry.settings.records import RecordSettings
from walferry.settings.values import Choice, Items, Pairs, Pattern, matches_any

_NAME_BYTES = 63  # PostgreSQL cuts longer names short


def _conninfo(url: SecretStr) -> SecretStr:
    if not _is_conninfo(url.get_secret_value()):
        raise ValueError(
            "this is no libpq URL; write postgresql://user@host:5432/database, "
            "and percent-encode a password or put it in WALFERRY_POSTGRES_PASSWORD"
        )
    return url


def _is_conninfo(text: str) -> bool:
    try:
        parts = conninfo_to_dict(text)
    except ProgrammingError:  # libpq's own message quotes the text, password and all
        return False
    # A bare @ or / in a password leaves a piece of it in another part, which errors would then quote.
    host, port, database = (str(parts.get(name, "")) for name in ("host", "port", "dbname"))
    spilled = "://" in text and ("@" in database or ("@" in host[1:] and not host.startswith("/")))
    return not spilled and re.fullmatch(r"[\d, ]*", port) is not None


def _name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,53}", name):
        raise ValueError("use up to 54 letters, digits, dots, underscores and hyphens")
    return name


def _slot(name: str) -> str:
    if not re.fullmatch(rf"[a-z0-9_]{{1,{_NAME_BYTES}}}", name):
        raise ValueError(f"use up to {_NAME_BYTES} lower-case letters, digits and underscores")
    return name


def _publications(names: tuple[str, ...]) -> tuple[str, ...]:
    if not names or not all(0 < len(name.encode()) <= _NAME_BYTES for name in names):
        raise ValueError(f"name one or more publications, each in up to {_NAME_BYTES} bytes")
    return tuple(dict.fromkeys(names))


Seconds = Annotated[float, Field(gt=0, le=86_400)]


class Settings(RecordSettings, BaseSettings):
    model_config = SettingsConfigDict(frozen=True, hide_input_in_errors=True)

    # Source
    postgres_url: Annotated[SecretStr, AfterValidator(_conninfo)] = Field(
        description="A libpq URL or keyword string. libpq's own variables apply too."
    )
    postgres_password: SecretStr | None = Field(None, description="Replaces the URL's password.")
    name: Annotated[str, AfterValidator(_name)] = Field("walferry", description="Names the pipeline.")
    slot: Annotated[str, AfterValidator(_slot)] = Field(
        "walferry", description="The replication slot; by default `NAME`, made legal."
    )
    publications: Annotated[Items[str], AfterValidator(_publications)] = Field(
        ("walferry",), description="The publications to stream; by default `NAME`."
    )
    tables: Items[Pattern] = Field(
        (), description="The published tables to carry; by default all. A missing publication gets these."
    )
    exclude_tables: Items[Pattern] = Field((), description="Published tables to leave out.")

    # Copies
    snapshot: Choice[Literal["initial", "never"]] = Field(
        "initial", description="`never` copies a table only when `snapshot` or `reset` asks for it."
    )
    snapshot_hold_seconds: float = Field(
        600, ge=0, description="How long the first copy may keep the stream waiting."
    )
    snapshot_rows_per_second: int = Field(0, ge=0, description="Limits the rate of copies; 0 is no limit.")

    # Kafka
    kafka_bootstrap_servers: str = Field(description="The brokers, as `host:port,host:port`.")
    kafka_msk_region: str = Field("", description="Signs in to Amazon MSK in this region through IAM.")
    librdkafka: dict[str, SecretStr] = Field({}, exclude=True)  # every other KAFKA_ name
    delivery: Choice[Literal["exactly-once", "at-least-once"]] = Field(
        "exactly-once", description="`at-least-once` is for clusters without transactions."
    )
    create_topics: bool = Field(True, description="Whether to create missing topics.")
    topic_partitions: int | None = Field(
        None, ge=1, description="Partitions of a new topic; by default the broker's."
    )
    topic_replication: int | None = Field(
        None, ge=1, description="Replicas of a new topic; by default the broker's."
    )
    topic_config: Pairs[str] = Field((), description="`name=value` settings for new data topics.")

    # Running
    on_blocked: Choice[Literal["wait", "exit"]] = Field(
        "wait", description="Whether a blocked daemon keeps serving HTTP, or exits."
    )
    stall_seconds: Seconds = Field(
        60, description="How long a server may stay silent, or a commit unfinished, before a new attempt."
    )
    check_seconds: Seconds = Field(2, description="How often the catalog, topics and lag are looked at.")
    drain_seconds: Seconds = Field(20, description="How long SIGTERM may wait for the last commit.")
    http_host: str = Field("0.0.0.0", description="The address that HTTP is served on.")
    http_port: int = Field(8080, ge=0, le=65_535, description="Its port.")
    metrics_table_label: bool = Field(True, description="Whether metrics have a `table` label.")
    log_level: Choice[Literal["debug", "info", "warning", "error"]] = Field(
        "info", description="The least important level that is logged."
    )
    log_format: Choice[Literal["auto", "json", "text"]] = Field(
        "auto", description="`auto` is text on a terminal, and JSON elsewhere."
    )

    _reload: Callable[[], "Settings"] = PrivateAttr()

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # The stock source would pass over unknown names, files and librdkafka's properties.
        return (init_settings,)

    @model_validator(mode="before")
    @classmethod
    def _defaults_from_name(cls, values: dict[str, Any]) -> dict[str, Any]:
        name = values.get("name", "walferry")
        slot = re.sub(r"[^a-z0-9_]", "_", name.lower())[:_NAME_BYTES]
        return {"slot": slot, "publications": (name,), "topic_prefix": name, **values}

    def current(self) -> "Settings":
        """These settings with each `_FILE` read again, for a new connection."""
        return self._reload()

    def reloading_by(self, reload: Callable[[], "Settings"]) -> Self:
        self._reload = reload
        return self

    def selects(self, table: str) -> bool:
        wanted = not self.tables or matches_any(self.tables, table)
        return wanted and not matches_any(self.exclude_tables, table)

    @property
    def transactional(self) -> bool:
        return self.delivery == "exactly-once"

    @property
    def idle_seconds(self) -> float:
        """How long a thread with nothing to do sleeps."""
        return min(0.5, self.check_seconds)

    @property
    def state_topic(self) -> str:
        return f"{self.name}.walferry-state"

    @property
    def requests_topic(self) -> str:
        return f"{self.name}.walferry-requests"

    @property
    def transactional_id(self) -> str:
        return f"{self.name}.walferry"
