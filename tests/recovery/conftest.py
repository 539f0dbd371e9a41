"""Servers that the recovery tests share and break, and mend before the next test."""

import pytest

from tests.recovery.rig import KAFKA_PROPERTIES, POSTGRES_SETTINGS, Rig
from tests.support.kafka import Kafka
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy


@pytest.fixture(scope="session")
def breakable_kafka():
    with Kafka(properties=KAFKA_PROPERTIES) as cluster:
        yield cluster


@pytest.fixture
def own_rig(cleanup, own_pipeline):
    def make(kafka):
        postgres = cleanup.enter_context(Postgres(settings=POSTGRES_SETTINGS))
        proxy = cleanup.enter_context(Proxy(postgres.port))
        return Rig(own_pipeline(postgres.admin, kafka), proxy)

    return make


@pytest.fixture
def rig(breakable_kafka, own_rig):
    rig = own_rig(breakable_kafka.start())
    yield rig
    breakable_kafka.thaw()
    breakable_kafka.start()
    rig.pipeline.delete_topics()
