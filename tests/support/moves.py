"""Moving a table between two pipelines, as docs/scaling.md tells an operator to."""

from collections.abc import Iterator
from contextlib import contextmanager

from tests.support.daemon import Pipeline
from tests.support.waiting import wait_until


def move_stage(pipeline: Pipeline, table: str) -> str:
    """What a running daemon's page says of the table's move."""
    findings = pipeline.daemon.status().get("findings", []) if pipeline.daemon.running else []
    about_it = (each for each in findings if each["table"] == f"public.{table}")
    return " ".join(f"{each['cause']} {each['why']}" for each in about_it)


def add(pipeline: Pipeline, table: str) -> None:
    pipeline.db.execute(f"ALTER PUBLICATION {pipeline.name} ADD TABLE {table}")


def drop(pipeline: Pipeline, table: str) -> None:
    pipeline.db.execute(f"ALTER PUBLICATION {pipeline.name} DROP TABLE {table}")


def await_ready(table: str, *pipelines: Pipeline, timeout: float = 60) -> None:
    """Until any of them says that the second statement may run."""
    wait_until(
        lambda: any("is ready to move" in move_stage(each, table) for each in pipelines),
        f"{table} to be ready to move",
        timeout,
    )


def takeovers(pipeline: Pipeline, table: str) -> int:
    """How often its daemons have gone on from another pipeline's cut."""
    entries = (entry for daemon in pipeline.daemons for entry in daemon.logs("took a table over"))
    return len({entry["cut"] for entry in entries if entry["table"] == f"public.{table}"})


@contextmanager
def taken_over(taker: Pipeline, table: str, timeout: float = 60) -> Iterator[None]:
    """Afterwards, waits until the taker has gone on from the cut, and has caught up."""
    before = takeovers(taker, table)
    yield
    wait_until(lambda: takeovers(taker, table) > before, f"{table} to be taken over", timeout)
    taker.drain(timeout)
