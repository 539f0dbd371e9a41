import itertools

import pytest

from tests.support.copies import create, publish
from tests.support.daemon import Pipeline

_numbers = itertools.count()


@pytest.fixture(scope="module")
def live(postgres, kafka):
    """A streaming pipeline that a module's tests share. Each adds tables of its own to the publication."""
    db = postgres.create_database()
    with Pipeline(db, kafka, topic_partitions=2) as pipeline:
        pipeline.publish("WITH (publish_via_partition_root)")
        pipeline.start()
        yield pipeline
    pipeline.delete_topics()
    db.drop()


@pytest.fixture
def name():
    """A table name that no other test uses."""
    return f"t{next(_numbers)}"


@pytest.fixture
def t(live, name):
    """A table of the live pipeline, whose 100 rows have been copied."""
    create(live.db, name, 100)
    publish(live, name)
    return name
