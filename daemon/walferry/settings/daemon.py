"""The settings for the daemon's own work, and `Settings`, which joins every subject."""

import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, Field

from walferry.settings.base import PipelineSettings, SettingsGroup
from walferry.settings.kafka import KafkaSettings
from walferry.settings.records import RecordSettings
from walferry.settings.source import SourceSettings
from walferry.settings.values import Choice, Duration, Seconds, Size


def _default_workers() -> int:
    """One for each core, up to four. A container's CPU limit shows only in its cgroup, so read that too."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "1")
    return min(cores, 4, cores if quota == "max" else math.ceil(int(quota) / int(period)))


def _default_on_schema_change(earlier: dict[str, Any]) -> Literal["backfill", "report"]:
    return "report" if earlier["compat"] == "debezium" or earlier["snapshot"] == "never" else "backfill"


def _log_level(value: object) -> object:
    return "warning" if str(value).lower() == "warn" else value


LogLevel = Annotated[Choice[Literal["debug", "info", "warning", "error"]], BeforeValidator(_log_level)]


class CopySettings(PipelineSettings):
    """When existing rows are copied, and how fast."""

    snapshot: Choice[Literal["initial", "never"]] = Field(
        "initial",
        description="`initial` copies a table's existing rows whenever its topic needs them. `never` copies "
        "a table only when `walferry snapshot` or `walferry reset` asks for it.",
    )
    snapshot_hold_seconds: Duration = Field(
        600,
        ge=0,
        description="How long streaming waits for the first copy. After that, streaming starts and the rest "
        "of the copy runs beside it.",
    )
    snapshot_rows_per_second: int = Field(
        0, ge=0, description="The most rows that all copies together may read in a second. 0 means no limit."
    )
    on_schema_change: Choice[Literal["backfill", "report"]] = Field(
        default_factory=_default_on_schema_change,
        description="What to do when a migration changes existing rows. `backfill` publishes those rows "
        "again, and `report` only marks the table `stale`. The default is `report` under "
        "`COMPAT=debezium` or `SNAPSHOT=never`.",
    )
    snapshot_workers: int = Field(
        default_factory=_default_workers,
        ge=1,
        le=64,
        description="How many connections copy tables at once; by default one for each core, up to four.",
    )


class RunningSettings(SettingsGroup):
    """What the daemon does about faults, and its limits of time and space."""

    on_blocked: Choice[Literal["wait", "exit"]] = Field(
        "wait",
        description="What a blocked daemon does. `wait` keeps serving HTTP and tries again. `exit` ends the "
        "process, also when the fault belongs to one table.",
    )
    on_table_fault: Choice[Literal["pause", "block"]] = Field(
        "pause",
        description="What to do when a fault belongs to one table, such as an oversized record. `pause` "
        "stops only that table, and `block` stops all tables.",
    )
    pause_wal_limit: Size | None = Field(
        None,
        gt=0,
        description="The WAL that a paused table may hold before its history is given up, such as `20Gi`. "
        "By default it is as much as the slot can bear under `max_slot_wal_keep_size`.",
    )
    check_seconds: Seconds = Field(
        2,
        description="How often walferry checks PostgreSQL's catalog and the topics for changes, and "
        "measures the lag.",
    )
    drain_seconds: Seconds = Field(
        20, description="How long walferry may take after SIGTERM to make its last commit to Kafka."
    )
    scratch_bytes: Size | None = Field(
        None,
        description="The disk space that one sweep or `verify` may use for its keys, such as `10Gi`. Large "
        "transactions that are open may together use as much. By default it is unlimited.",
    )

    @property
    def idle_seconds(self) -> float:
        """How long a thread with nothing to do sleeps."""
        return min(0.5, self.check_seconds)


class VerifySettings(SettingsGroup):
    """How often the daemon compares topics with tables by itself, and a mirror its target with the topics."""

    verify_every_seconds: Duration = Field(
        86_400,
        ge=0,
        allow_inf_nan=False,
        description="How often, at most, the daemon compares each table with its topic, and a mirror each "
        "table of its target. 0 means never.",
    )
    verify_bytes_per_day: Size = Field(
        ByteSize(1 << 30), gt=0, description="How much those comparisons may read in a day, on average."
    )


class ServiceSettings(SettingsGroup):
    """The log, the metrics and the HTTP server, of the daemon or of a mirror."""

    http_host: str = Field(
        "0.0.0.0", description="The address on which the health checks, metrics and status page are served."
    )
    http_port: int = Field(
        8080,
        ge=0,
        le=65_535,
        description="The port on which the health checks, metrics and status page are served.",
    )
    metrics_table_label: bool = Field(True, description="Whether metrics have a `table` label.")
    log_level: LogLevel = Field(
        "info", description="The lowest level that is logged: `debug`, `info`, `warning` or `error`."
    )
    log_format: Choice[Literal["auto", "json", "text"]] = Field(
        "auto", description="`text`, `json` or `auto`. `auto` writes text on a terminal, and JSON elsewhere."
    )


class Settings(
    ServiceSettings,
    RunningSettings,
    RecordSettings,
    KafkaSettings,
    VerifySettings,
    CopySettings,
    SourceSettings,
):
    """All of a pipeline's settings."""
