"""The result of an assessment, which is all that the page, the commands, the metrics and the log show."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from walferry.errors import WalferryError
from walferry.fixes import commands_of
from walferry.health.facts import Facts, OutsidePhase, Phase, TableStatus, Wait

Level = Literal["critical", "warning", "info", "ok"]
State = Phase | OutsidePhase | Literal["stalled"]

STATES_NEEDING_ATTENTION = ("paused", "stale", "incomplete")
_MOST_ALIKE_SHOWN = 3


@dataclass(frozen=True)
class Finding:
    """One thing to tell an operator: a headline, with its cause and its fix."""

    level: Level
    headline: str
    cause: str = ""
    why: str = ""
    fix: str = ""
    reason: str = ""
    """Its name in the runbook."""
    table: str = ""
    seconds: float | None = None
    """For how long it has lasted, if that is known."""
    event: str = ""
    """Its name in the log, if that is not the headline."""
    wait: Wait | None = None

    def as_json(self) -> dict[str, Any]:
        return {
            "level": self.level,
            "headline": self.headline,
            "cause": self.cause,
            "why": self.why,
            "fix": self.fix,
            "commands": [vars(command) for command in commands_of(self.fix)],
            "reason": self.reason or None,
            "table": self.table or None,
            "seconds": None if self.seconds is None else round(self.seconds, 1),
        }


@dataclass(frozen=True)
class Figures:
    """The lag and the slot. Each figure is None while it cannot be measured."""

    wal_end: int | None = None
    confirmed_lsn: int | None = None
    lag_bytes: int | None = None
    lag_seconds: float | None = None
    retained_bytes: int | None = None
    safe_bytes: float | None = None
    """Infinite if the slot has no limit."""

    def held_bytes(self, table: TableStatus) -> int | None:
        """The WAL that the slot keeps for a paused table."""
        if table.paused_lsn is None or self.wal_end is None:
            return None
        return max(0, self.wal_end - table.paused_lsn)


@dataclass(frozen=True)
class Health:
    """How a pipeline is doing."""

    state: State
    is_flowing: bool
    """Nothing stops every table."""
    is_ready: bool
    error: WalferryError | None
    """What the state is due to. While only some tables have a fault, it is the first one's."""
    blocked_reasons: frozenset[str]
    findings: Sequence[Finding]
    """There is at least one, and the most urgent comes first."""
    figures: Figures
    tables: Sequence[TableStatus]
    facts: Facts
    pause_room: float | None
    """The share that is left of the WAL that a paused table may hold. It is 1 if there is no limit."""

    @property
    def level(self) -> Level:
        return self.findings[0].level

    @cached_property
    def summary(self) -> list[Finding]:
        """The findings, but only a few of those that many tables have alike, and then a count of the rest."""
        totals = Counter(finding.reason for finding in self.findings)
        seen: Counter[str] = Counter()
        shown = []
        for finding in self.findings:
            seen[finding.reason] += 1
            rest = totals[finding.reason] - seen[finding.reason]
            if seen[finding.reason] <= _MOST_ALIKE_SHOWN:
                is_last = seen[finding.reason] == _MOST_ALIKE_SHOWN and rest > 0
                headline = f"{finding.headline} (and {rest:,} more like this)"
                shown.append(replace(finding, headline=headline) if is_last else finding)
        return shown

    @property
    def paused_held_bytes(self) -> int | None:
        """The most WAL that a paused table holds."""
        holders = [table for table in self.tables if table.paused_lsn is not None]
        if holders and self.figures.wal_end is None:
            return None
        return max((self.figures.held_bytes(table) or 0 for table in holders), default=0)


def needs_attention(table: TableStatus) -> bool:
    return table.state in STATES_NEEDING_ATTENTION or table.reason is not None


def urgency(table: TableStatus) -> tuple[int, str]:
    """Sorts tables with a fault first, then others that need attention, then busy ones, and then the rest."""
    if table.reason is not None:
        return 0, table.table
    if table.state == "paused":
        return 1, table.table
    if table.state in STATES_NEEDING_ATTENTION:
        return 2, table.table
    return (4 if table.state == "streaming" else 3), table.table
