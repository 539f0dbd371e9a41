"""The databases that a mirror can write to."""

from pathlib import Path

from walferry.consumer import SetupError
from walferry.mirror.databases.database import TargetDatabase
from walferry.mirror.databases.postgres import PostgresDatabase


def database_at(url: str) -> TargetDatabase:
    """Checks the URL, and connects to nothing yet."""
    scheme, _, path = url.partition(":")
    if scheme in ("postgresql", "postgres"):
        return PostgresDatabase(url)
    if scheme != "duckdb" or path in ("", ":memory:"):
        # The text is not quoted, since it may hold a password.
        raise SetupError("--to names no target", fix="write postgresql://user@host/database, or duckdb:PATH")
    try:
        from walferry.mirror.databases.duckdb import DuckDatabase
    except ModuleNotFoundError as error:
        raise SetupError(
            f"a DuckDB target needs the package {error.name}",
            fix="install walferry with its extra: pip install '.[duckdb]'",
        ) from None
    return DuckDatabase(Path(path))
