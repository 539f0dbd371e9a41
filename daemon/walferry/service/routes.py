"""The daemon's read-only HTTP routes. Each shows the daemon's health, and none asks a server anything."""

import json
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from walferry.fixes import Command, parts_of
from walferry.health.facts import TableStatus
from walferry.health.result import Health, needs_attention, urgency
from walferry.metrics import Counters, registry_of
from walferry.protocol import LSN
from walferry.service.http import Response
from walferry.service.measurements import KEPT_SECONDS, History
from walferry.service.page import runbook, status_page

Json = dict[str, Any]

_HTML = "text/html; charset=utf-8"
_MOST_TABLES_SHOWN = 10  # so that /status stays small when thousands of tables share one fault


class Routes:
    """Answers each path from a fresh assessment."""

    def __init__(self, name: str, health: Callable[[], Health], counters: Counters, history: History) -> None:
        self._name, self._health, self._history = name, health, history
        self._registry = registry_of(counters, health)

    def get(self, path: str) -> Response:
        match path.partition("?")[0]:
            case "/metrics":
                return 200, CONTENT_TYPE_LATEST, generate_latest(self._registry)
            case "/healthz":
                return _text(503, "stuck") if self._health().facts.is_stuck else _text(200, "ok")
            case "/readyz":
                return _readiness(self._health())
            case "/status":
                return _json(self._status(self._health()))
            case "/":
                return 200, _HTML, status_page().html
            case "/page/runbook":
                return 200, _HTML, runbook()
            case "/page/overview":
                return _json(self._overview(self._health()))
            case "/page/tables":
                return _json(self._tables(self._health()))
        return _text(404, "there are /, /metrics, /healthz, /readyz and /status")

    def _status(self, health: Health) -> Json:
        error, figures = health.error, health.figures
        urgent = sorted(filter(needs_attention, health.tables), key=urgency)[:_MOST_TABLES_SHOWN]
        return {
            "name": self._name,
            "state": health.state,
            "health": health.level,
            "reason": error.reason if error else None,
            "detail": str(error) if error else None,
            "fix": error.fix if error and error.fix else None,
            "table": error.table if error and error.table else None,
            "findings": [finding.as_json() for finding in health.summary],
            "confirmed_lsn": str(LSN(figures.confirmed_lsn)) if figures.confirmed_lsn else None,
            "lag_bytes": figures.lag_bytes,
            "lag_seconds": _rounded(figures.lag_seconds),
            "copies_pending": health.facts.copies_pending,
            "sweeps_pending": health.facts.sweeps_pending,
            "paused_held_bytes": health.paused_held_bytes,
            "tables_by_state": Counter(table.state for table in health.tables),
            "troubled_tables": [self._table(table, health) for table in urgent],
        }

    def _overview(self, health: Health) -> Json:
        """All that the page shows above its tables."""
        safe, now = health.figures.safe_bytes, time.monotonic()
        slot = None
        if safe is not None:
            limited = safe if math.isfinite(safe) else None
            slot = {"retained_bytes": health.figures.retained_bytes, "safe_bytes": limited}
        return {
            **self._status(health),
            "findings": [each.as_json() | {"fix": _fix_parts(each.fix)} for each in health.summary],
            "is_measured": health.figures.wal_end is not None,
            "slot": slot,
            "history_seconds": KEPT_SECONDS,
            "history": [
                [round(now - at, 1), _rounded(lag), round(rate, 1)] for at, lag, rate in self._history.points
            ],
        }

    def _tables(self, health: Health) -> Json:
        """Every table, for the page. Fields that are empty are left out, and most are."""
        rows = [
            self._table(table, health) | {"fix": _fix_parts(table.fix or ""), "is_outbox": table.is_outbox}
            for table in sorted(health.tables, key=urgency)
        ]
        return {"tables": [_without_blanks(row) for row in rows]}

    def _table(self, table: TableStatus, health: Health) -> Json:
        return {
            "table": table.table,
            "topic": table.topic,
            "state": table.state,
            "progress": table.progress,
            "detail": table.detail,
            "reason": table.reason,
            "fix": table.fix,
            "held_bytes": health.figures.held_bytes(table),
            "last_equal_at": table.last_equal_at,
            "records_per_second": round(self._history.table_rates.get(table.table, 0), 1),
        }


def _without_blanks(row: Json) -> Json:
    """A `last_equal_at` of zero stays, since it means never."""
    return {name: value for name, value in row.items() if value or (name == "last_equal_at" and value == 0)}


def _readiness(health: Health) -> Response:
    text: str = health.state
    if health.error:
        text += f": {health.error}"
    elif health.state == "standby" and not health.is_ready:
        text += f": {health.findings[0].cause}"
    return _text(200 if health.is_ready else 503, text)


def _fix_parts(fix: str) -> list[str | Json]:
    return [vars(part) if isinstance(part, Command) else part for part in parts_of(fix)]


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 3)


def _json(report: Json) -> Response:
    return 200, "application/json", json.dumps(report).encode()


def _text(status: int, text: str) -> Response:
    return status, "text/plain; charset=utf-8", f"{text}\n".encode()
