"""The database of the Compose file."""

from tests.support.setup import psql
from tests.support.tools import ROOT


def test_the_compose_files_database_is_ready_for_the_daemon(pipeline):
    db, role = pipeline.db, pipeline.name
    done = psql(db, (ROOT / "deploy/postgres/shop.sql").read_text().replace("walferry", role))
    assert done.stderr == ""
    pipeline.start(postgres_url=db.url.replace("postgres@", f"{role}@"))
    pipeline.assert_mirrors("orders")
    assert len(pipeline.records("orders")) == 100
