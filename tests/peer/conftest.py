"""A Connect worker on the shared cluster, for each module."""

import pytest

from tests.support.debezium import Connect, sink_plugin, source_plugin


@pytest.fixture(scope="module")
def connect(kafka):
    quick = {"offset.flush.interval.ms": 300, "consumer.isolation.level": "read_committed"}
    with Connect(kafka.bootstrap, quick, plugins=[source_plugin(), sink_plugin()]) as worker:
        yield worker
