"""`source.lsn` as a row's version, when a key's changes are logged in another order than they commit."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.copies import assert_versions_rise, awaiting, create, request
from tests.support.pipelines import away, shared_pipeline
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def live(postgres, kafka):
    with shared_pipeline(postgres, kafka) as pipeline:
        create(pipeline.db, "t", 20)
        pipeline.publish()
        pipeline.start()
        yield pipeline


@contextmanager
def taking_a_deleted_key(db, key, statement):
    """The statement logs its row, and then waits for the key. Its transaction commits after the block."""
    with db.connect(autocommit=False) as deleter, db.connect(autocommit=False) as taker:
        deleter.execute("UPDATE t SET n = 1 WHERE id = %s", [key])
        taker_pid = taker.info.backend_pid
        with ThreadPoolExecutor(1) as pool:
            taken = pool.submit(taker.execute, statement)
            wait_until(lambda: db.value("SELECT pg_blocking_pids(%s)", [taker_pid]), "the key to be awaited")
            deleter.execute("DELETE FROM t WHERE id = %s", [key])
            deleter.commit()
        taken.result()
        yield


def pause(pipeline):
    request(pipeline, "t", "pause")
    pipeline.daemon.wait_until(lambda: pipeline.daemon.status()["tables_by_state"].get("paused"), "the pause")


def resume(pipeline):
    with awaiting(pipeline, "a paused table has caught up", "t"):
        request(pipeline, "t", "resume")


def assert_came_back_newer(pipeline, key):
    pipeline.assert_mirrors("t")
    records = pipeline.records("t")
    *_, deleted, created = (each for each in records if each.key == {"id": key} and each.value)
    assert (deleted.op, created.op) == ("d", "c")
    assert created.value["source"]["lsn"] > deleted.value["source"]["lsn"]
    assert_versions_rise(records)


@pytest.mark.parametrize(
    ("key", "statement"), [(1, "INSERT INTO t VALUES (1)"), (2, "UPDATE t SET id = 2 WHERE id = 20")]
)
def test_a_row_that_waited_for_its_key_is_newer_than_that_keys_delete(live, key, statement):
    with taking_a_deleted_key(live.db, key, statement):
        live.drain()
    assert_came_back_newer(live, key)


def test_it_is_newer_than_a_delete_that_an_earlier_attempt_published(live):
    with taking_a_deleted_key(live.db, 3, "INSERT INTO t VALUES (3)"):
        live.drain()
        with away(live):
            pass
    assert_came_back_newer(live, 3)


def test_it_is_newer_than_a_delete_from_before_its_tables_pause(live):
    with taking_a_deleted_key(live.db, 4, "INSERT INTO t VALUES (4)"):
        live.drain()
        pause(live)
    resume(live)
    assert_came_back_newer(live, 4)


def test_it_is_newer_than_a_delete_that_its_table_caught_up_on(live):
    pause(live)
    with taking_a_deleted_key(live.db, 5, "INSERT INTO t VALUES (5)"):
        resume(live)
    assert_came_back_newer(live, 5)
