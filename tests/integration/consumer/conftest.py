import pytest

from tests.support.pipelines import shared_pipeline


@pytest.fixture(scope="module")
def running(postgres, kafka):
    """One daemon that carries every table. Each test makes tables of its own, and subscribes to those."""
    with shared_pipeline(postgres, kafka, consumer_metadata="true", topic_partitions=3) as pipeline:
        pipeline.db.execute("CREATE TABLE first (id int PRIMARY KEY)")
        pipeline.publish()
        pipeline.start()
        yield pipeline
