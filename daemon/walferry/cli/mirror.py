"""The `mirror` command."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import structlog
import typer

from walferry import settings
from walferry.cli import logs
from walferry.cli.terminal import progress_bar, say
from walferry.errors import SetupError
from walferry.service.http import serve

if TYPE_CHECKING:
    from walferry.mirror.health import MirrorHealth

log = structlog.get_logger()

# The consumer reads the settings that concern Kafka. Those of the source are never looked at.
_OWN_SETTINGS = ("WALFERRY_LOG_", "WALFERRY_HTTP_HOST", "WALFERRY_METRICS_TABLE_LABEL")
_DRAW_SECONDS = 0.2


def mirror(
    to: Annotated[str, typer.Option(metavar="URL", help="postgresql://user@host/database, or duckdb:PATH.")],
    tables: Annotated[
        list[str] | None, typer.Argument(metavar="[TABLE...]", help="Each as schema.table; by default all.")
    ] = None,
    until_caught_up: Annotated[
        bool, typer.Option("--until-caught-up", help="Exit once the target has all that is published now.")
    ] = False,
    port: Annotated[
        int | None, typer.Option(min=0, max=65_535, help="Serve health and metrics on this port.")
    ] = None,
    pipeline: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="In place of WALFERRY_NAME. Repeat it for several of one database."
        ),
    ] = None,
) -> None:
    """Keep tables in PostgreSQL or DuckDB equal to the topics, in whole transactions.

    The pipeline must run with WALFERRY_CONSUMER_METADATA=true. The mirror needs its WALFERRY_NAME and its
    Kafka settings, and never connects to its source.
    """
    # The daemon has no use for these, and should not pay for importing them.
    from walferry.mirror.databases import database_at
    from walferry.mirror.health import MirrorHealth
    from walferry.mirror.service import Mirror

    own = {name: value for name, value in os.environ.items() if name.upper().startswith(_OWN_SETTINGS)}
    loaded = settings.load(own, settings.ServiceSettings)
    health = MirrorHealth(table_label=loaded.metrics_table_label)
    running = Mirror(
        database_at(to),
        os.environ,
        tables or (),
        health,
        until_caught_up=until_caught_up,
        pipelines=pipeline or (),
    )
    with _stopping_on_signals(is_failure=until_caught_up), _showing_progress(health):
        logs.configure(loaded, is_daemon=not until_caught_up)
        if port is not None:
            _serve(loaded.model_copy(update={"http_port": port}), health)
        progress = running.run()
    if progress.paused:
        raise SetupError(
            f"the mirror cannot catch up while the pipeline has paused {', '.join(progress.paused)}",
            why="It has applied the transactions before the pause. Later ones may not be whole.",
            fix="see `walferry status` for the cause, or name only the other tables as arguments",
        )
    if progress.stalled:
        raise SetupError(
            f"the mirror cannot catch up while the pipeline {' and '.join(progress.stalled)} stands still",
            why="It has applied the transactions that every pipeline has published.",
            fix="start that pipeline, or see `walferry status` for what holds it up",
        )
    say(f"Caught up, after writing or deleting {health.rows:,} rows.")
    for table, why in progress.inconsistent.items():
        say(f"warning: {table} may differ from its source: {why}")


def _serve(loaded: settings.ServiceSettings, health: "MirrorHealth") -> None:
    try:
        log.info("serving HTTP", port=serve(loaded, health).server_port)
    except SetupError as error:
        raise SetupError(error.what, fix="choose another --port, or set WALFERRY_HTTP_HOST") from None


@contextmanager
def _stopping_on_signals(*, is_failure: bool) -> Iterator[None]:
    """A signal ends the work wherever it is. The target rolls back, and the next start repeats that part."""
    received: list[int] = []

    def interrupt(number: int, _frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt  # on which psycopg and DuckDB cancel the statement that they are running

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, interrupt)
    try:
        yield
    except BaseException:  # DuckDB turns the interrupt into an error of its own
        if not received:
            raise
        log.info("stopped")
        raise typer.Exit(128 + received[0] if is_failure else 0) from None


@contextmanager
def _showing_progress(health: "MirrorHealth") -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    done = threading.Event()

    def draw(show: Callable[[str, float], None]) -> None:
        while True:
            show(*_progress_of(health))
            if done.wait(_DRAW_SECONDS):
                return

    with progress_bar() as show:
        drawing = threading.Thread(target=draw, args=(show,), name="progress", daemon=True)
        drawing.start()
        try:
            yield
        finally:
            done.set()
            drawing.join()


def _progress_of(health: "MirrorHealth") -> tuple[str, float]:
    progress, label = health.progress, f"{health.rows:,} rows written"
    if health.state != "mirroring" or progress is None:
        return f"{label}; {health.state}", 0
    if progress.paused:
        label += f"; waiting for {', '.join(progress.paused)}, which the daemon has paused"
    elif progress.records_behind:
        label += f"; {progress.records_behind:,} records behind"
    elif progress.caught_up:
        label += "; caught up"
    if progress.inconsistent:
        label += f"; tables not consistent yet: {len(progress.inconsistent)}"
    return label, 1 - progress.records_behind / max(1, health.rows + progress.records_behind)
