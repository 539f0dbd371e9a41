"""Setting up the log, which goes to standard error."""

import logging
import sys
import time
from collections import Counter
from collections.abc import MutableMapping
from typing import Any

import structlog

from walferry.cli.terminal import printable
from walferry.settings import ServiceSettings

_MOST_ALIKE_LINES = 100
_ALIKE_SECONDS = 60


def configure(settings: ServiceSettings, *, is_daemon: bool) -> None:
    """By default, a command other than the daemon logs only warnings, as text. Its output says the rest."""
    wants_text = sys.stderr.isatty() or not is_daemon
    as_text = settings.log_format == "text" or (settings.log_format == "auto" and wants_text)
    level = "warning" if settings.log_level == "info" and not is_daemon else settings.log_level
    renderers: list[Any] = [structlog.processors.JSONRenderer()]
    if as_text:
        renderers = [
            _make_printable,
            structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), sort_keys=False),
        ]
    limits: list[Any] = [] if level == "debug" else [TableLineLimit()]
    structlog.configure(
        processors=[
            *limits,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            *renderers,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    # Libraries also report their errors through exceptions and callbacks, so their logs serve only debugging.
    logging.basicConfig(
        level=logging.DEBUG if level == "debug" else logging.CRITICAL + 1, handlers=[_Relay()]
    )


class TableLineLimit:
    """Keeps thousands of tables from drowning the log in routine lines. It drops no warning and no error."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._counted_from = time.monotonic()

    def __call__(
        self, _logger: object, level: str, line: MutableMapping[str, Any]
    ) -> MutableMapping[str, Any]:
        if level != "info" or "table" not in line:
            return line
        if time.monotonic() - self._counted_from > _ALIKE_SECONDS:
            self._counts, self._counted_from = Counter(), time.monotonic()
        self._counts[line["event"]] += 1
        count = self._counts[line["event"]]
        if count > _MOST_ALIKE_LINES:
            raise structlog.DropEvent
        if count == _MOST_ALIKE_LINES:
            line["note"] = "more lines like this are left out for up to a minute, except at the level debug"
        return line


class _Relay(logging.Handler):
    """Passes the Kafka client's own log on to ours."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "librdkafka":  # the HTTP and AWS libraries would log their credentials
            structlog.get_logger().debug(record.getMessage(), source=record.name)


def _make_printable(_logger: object, _method: str, event: MutableMapping[str, Any]) -> dict[str, Any]:
    return {name: printable(value) if isinstance(value, str) else value for name, value in event.items()}
