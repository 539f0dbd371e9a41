import itertools

import pytest

from tests.support.pauses import add_table
from tests.support.pipelines import shared_pipeline

_numbers = itertools.count()


@pytest.fixture(scope="module")
def running(postgres, kafka):
    """A daemon whose role owns nothing, and the table `other`, which must flow whatever befalls the rest."""
    with shared_pipeline(postgres, kafka) as pipeline:
        db, role = pipeline.db, pipeline.name
        db.execute(f"CREATE ROLE {role} LOGIN REPLICATION")
        pipeline.configure(postgres_url=db.url.replace("postgres@", f"{role}@"), transaction_records="true")
        pipeline.publish("")
        pipeline.start()
        add_table(pipeline, "other")
        yield pipeline


@pytest.fixture
def t(running):
    """A table of its own for each test, with rows 1 to 3."""
    return add_table(running, f"t{next(_numbers)}")
