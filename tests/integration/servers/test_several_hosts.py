"""A URL that leads to a primary and to a standby that is behind: every read goes where the slot is."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.support.pipelines import publish_t, succeed
from walferry.errors import OutageError
from walferry.postgres.connections import Connections
from walferry.settings import load


def connections_to(url):
    return Connections(load({"WALFERRY_POSTGRES_URL": url, "WALFERRY_KAFKA_BOOTSTRAP_SERVERS": "unused:1"}))


@pytest.mark.extended
def test_a_standby_that_comes_first_in_the_url_is_read_by_no_sweep_command_or_restart(
    own_postgres, kafka, own_pipeline, cleanup
):
    primary = own_postgres()
    db = primary.create_database()
    pipeline = publish_t(own_pipeline(db, kafka))
    standby = primary.standby({"recovery_min_apply_delay": "1h"})
    hosts = f"127.0.0.1:{standby.port},127.0.0.1:{primary.port}"
    pipeline.configure(postgres_url=f"postgresql://postgres@{hosts}/{db.name}?target_session_attrs=any")
    daemon = pipeline.start()
    cleanup.enter_context(standby)

    db.execute("TRUNCATE t; INSERT INTO t SELECT n, 'second' FROM generate_series(15, 100) n")
    pipeline.assert_mirrors("t")
    assert "No differences" in succeed(pipeline, "verify")

    assert daemon.stop() == 0
    db.execute("DELETE FROM t WHERE id > 50")
    daemon = pipeline.start()
    pipeline.assert_mirrors("t")
    daemon.wait_until(lambda: daemon.status()["confirmed_lsn"], "the monitor to find the slot")


def test_threads_that_connect_at_once_all_reach_one_server(postgres, own_postgres):
    hosts = f"127.0.0.1:{postgres.port},127.0.0.1:{own_postgres().port}"
    url = f"postgresql://postgres@{hosts}/postgres?target_session_attrs=any&load_balance_hosts=random"
    with connections_to(url) as connections, ThreadPoolExecutor(12) as threads:
        assert len(set(threads.map(lambda _: connections.sql().info.port, range(12)))) == 1


def test_after_an_interruption_no_connection_works_and_none_opens(db):
    with connections_to(db.url) as connections:
        connection = connections.sql()
        connections.interrupt()
        with pytest.raises(psycopg.OperationalError):
            connection.execute("SELECT")
        with pytest.raises(OutageError, match="interrupted"):
            connections.sql()
