import pytest
import structlog

from tests.support.mirroring import DuckFile
from walferry.mirror.databases import duckdb


@pytest.fixture
def replica(postgres):
    """A second database, beside `db`."""
    database = postgres.create_database()
    yield database
    database.drop()


@pytest.fixture
def duck(tmp_path, monkeypatch):
    monkeypatch.setattr(duckdb, "_FREE_SECONDS", 0)
    return DuckFile(tmp_path / "it's a mirror.duckdb")


@pytest.fixture(params=["replica", "duck"])
def target(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def logged():
    """The log entries of code that runs in this process."""
    with structlog.testing.capture_logs() as entries:
        yield entries
