"""The restrictions of hosted PostgreSQL, on local servers."""

import re
import ssl

import psycopg
import pytest

from tests.integration.servers.stand_ins import proxy_with_own_pids
from tests.integration.servers.test_several_hosts import connections_to
from tests.support.doctor import outcome
from tests.support.pipelines import publish_t, slot_value, succeed
from tests.support.secured import Authority, secured_postgres
from tests.support.setup import set_up
from tests.support.waiting import wait_until
from walferry.postgres.failures import explain


def test_a_proxy_that_carries_replication_serves_the_daemon_and_its_commands(pipeline, cleanup):
    db = publish_t(pipeline).db
    port = cleanup.enter_context(proxy_with_own_pids(db.server.port))
    pipeline.configure(postgres_url=f"postgresql://postgres@127.0.0.1:{port}/{db.name}")
    with db.connect(autocommit=False) as writer:
        writer.execute("DELETE FROM t WHERE id = 1")
        daemon = pipeline.launch()
        waits = daemon.wait_until(lambda: daemon.logs("waits for open transactions"), "the slot to wait")
        assert writer.info.backend_pid in waits[0]["pids"]
    daemon.wait_state("streaming")
    db.execute("DELETE FROM t WHERE id = 2")
    pipeline.assert_mirrors("t")

    assert daemon.stop() == 0
    succeed(pipeline, "drop", "--yes")
    assert slot_value(pipeline, "slot_name") is None


@pytest.mark.extended
def test_an_administrator_who_is_no_superuser_can_set_up_a_pipeline_on_a_slot_made_beforehand(pipeline):
    db, role, admin = pipeline.db, pipeline.name, f"{pipeline.name}_admin"
    db.execute(f"CREATE ROLE {admin} LOGIN CREATEROLE REPLICATION; ALTER DATABASE {db.name} OWNER TO {admin}")
    as_admin = db.server.database(db.name)
    as_admin.url = db.url.replace("postgres@", f"{admin}@")
    as_admin.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    set_up(pipeline, "t", user=admin)
    as_admin.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [pipeline.slot])

    pipeline.configure(postgres_url=db.url.replace("postgres@", f"{role}@"))
    succeed(pipeline, "adopt", "--yes")
    succeed(pipeline, "doctor")
    pipeline.start()
    db.execute("INSERT INTO t VALUES (2)")
    pipeline.assert_mirrors("t")


@pytest.mark.extended
def test_a_forbidden_plugin_and_a_time_limit_on_idle_slots_are_named_with_fixes_that_work(
    own_postgres, kafka, own_pipeline
):
    db = own_postgres(18, output_plugin_libraries="test_decoding").create_database()
    pipeline = publish_t(own_pipeline(db, kafka, postgres_url=db.url.replace("postgres@", "reader@")))
    db.execute("CREATE ROLE reader LOGIN REPLICATION; GRANT SELECT ON t TO reader")
    code, said = outcome(pipeline, "doctor")
    assert (code, "output_plugin_libraries" in said) == (2, True), said
    db.execute(re.search(r"ALTER ROLE [^;]*", said)[0])
    assert pipeline.start().stop() == 0

    db.execute("ALTER SYSTEM SET idle_replication_slot_timeout = '1s'")
    db.execute("SELECT pg_reload_conf()")
    wait_until(
        lambda: db.execute("CHECKPOINT") or slot_value(pipeline, "invalidation_reason"), "the slot to be lost"
    )
    code, said = outcome(pipeline, "doctor")
    assert code == 3
    assert "warning: idle_replication_slot_timeout is 1s" in said
    assert "raise idle_replication_slot_timeout" in said
    assert db.rows("SELECT slot_name FROM pg_replication_slots") == [(pipeline.slot,)]


@pytest.mark.parametrize(("servers", "ours"), [("0", "1min"), ("7s", "7s")])
def test_the_time_out_that_replaces_a_frozen_leader_is_never_off(db, servers, ours):
    db.execute(f"ALTER DATABASE {db.name} SET wal_sender_timeout = '{servers}'")
    with connections_to(db.url) as connections:
        assert connections.replication().connection.execute("SHOW wal_sender_timeout").fetchone() == (ours,)


@pytest.mark.extended
def test_a_frozen_leader_is_replaced_although_the_database_has_no_sender_time_out(pipeline):
    db = publish_t(pipeline).db
    db.execute(f"ALTER DATABASE {db.name} SET wal_sender_timeout = 0")
    leader, standby = pipeline.start(stall_seconds=10), pipeline.launch()
    standby.wait_state("standby")
    leader.freeze()
    standby.wait_state("streaming")
    leader.kill()
    db.execute("DELETE FROM t WHERE id = 1")
    pipeline.assert_mirrors("t")


def test_the_systems_authorities_are_trusted_on_request_and_the_hosts_name_is_checked(
    tmp_path, cleanup, monkeypatch
):
    authority = Authority(tmp_path)
    server = secured_postgres(authority)
    (server.data_dir / "pg_hba.conf").write_text("host all all 127.0.0.1/32 trust\n")
    cleanup.enter_context(server)
    paths = ssl.get_default_verify_paths()._replace(cafile=str(authority.certificate))
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    url = f"hostaddr=127.0.0.1 port={server.port} user=postgres sslrootcert=system"

    with connections_to(f"{url} host=127.0.0.1") as connections:
        assert connections.sql().pgconn.ssl_in_use
    for wrong, cause in (("host=other", "does not match host name"), ("sslmode=require", "weak sslmode")):
        with (
            connections_to(f"{url} {wrong}") as connections,
            pytest.raises(psycopg.Error, match=cause) as error,
        ):
            connections.sql()
        assert explain(error.value).reason == "sign_in"


@pytest.mark.extended
def test_a_comparison_stops_at_its_limit_of_disk_and_passes_with_a_higher_one(pipeline):
    publish_t(pipeline).db.execute("INSERT INTO t SELECT generate_series(21, 5000)")
    pipeline.start()
    refused = pipeline.command("verify", scratch_bytes="100Ki")
    assert (refused.returncode, "raise WALFERRY_SCRATCH_BYTES" in refused.stderr) == (2, True), refused.stderr
    succeed(pipeline, "verify", scratch_bytes="10Mi")
