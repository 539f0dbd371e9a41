import pytest

from walferry.replication import ReplicationConnection


@pytest.fixture
def replication(db):
    with ReplicationConnection.connect(db.url) as connection:
        yield connection


@pytest.fixture
def slot(db, replication):
    """The name of a new slot, in a database where publication `p` holds the empty table `t`."""
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v text); CREATE PUBLICATION p FOR TABLE t")
    return replication.create_logical_slot(db.name, snapshot="nothing").name
