import pytest

from tests.support.postgres import MAJOR, Postgres
from tests.support.streamed import LEAST_MEMORY


@pytest.fixture(scope="module")
def streaming_postgres():
    """Protocol 2 came with PostgreSQL 14."""
    settings = {**LEAST_MEMORY, "max_prepared_transactions": 4, "autovacuum": "off"}
    with Postgres(max(MAJOR, 14), settings) as server:
        yield server


@pytest.fixture
def db(streaming_postgres):
    database = streaming_postgres.create_database()
    database.execute("""
        CREATE TYPE mood AS ENUM ('calm');
        CREATE TABLE t (id int PRIMARY KEY, v text, m mood DEFAULT 'calm');
        CREATE TABLE other (id int PRIMARY KEY, v text);
        CREATE TABLE parts (id int PRIMARY KEY, v text) PARTITION BY HASH (id);
        CREATE TABLE part_0 PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE part_1 PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        CREATE TABLE unpublished (id int, v text);
        CREATE PUBLICATION app FOR TABLE t, other, parts WITH (publish_via_partition_root)
    """)
    yield database
    database.drop()
