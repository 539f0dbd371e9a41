"""`walferry doctor`: every problem in one run, each with a fix that works, and `run` refusing alike."""

import os
import re
import secrets

import pytest

from tests.support.doctor import assert_both_refuse, outcome, traces
from tests.support.ports import free_port
from tests.support.process import Process
from tests.support.tools import system_program
from tests.support.waiting import wait_until

TABLE = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'one')"


def apply_fixes(db, report):
    """Paste the SQL of each error's fix, as an operator would."""
    errors = "\n".join(finding for finding in report.split("\n\n") if finding.startswith("error:"))
    fixes = " ".join(re.findall(r"fix: [^(\n]*", errors))  # parentheses hold the managed services' ways
    for statement in re.findall(r"(?:ALTER|GRANT) [^;]*;", fixes):
        db.execute(statement)


def test_a_sound_set_up_passes_with_advice_and_nothing_is_created(pipeline):
    pipeline.db.execute(TABLE)
    risky = {"cleanup.policy": "delete", "unclean.leader.election.enable": "true"}
    pipeline.kafka.create_topic(pipeline.topic("t"), config=risky)
    code, said = outcome(pipeline, "doctor", tables="public.t")
    assert code == 0, said
    assert "ALTER SYSTEM SET max_slot_wal_keep_size" in said
    assert "--add-config cleanup.policy=compact" in said
    assert "--add-config unclean.leader.election.enable=false" in said
    assert traces(pipeline) == ([], [], {pipeline.topic("t"): {0: 0}})


@pytest.mark.extended
def test_the_problems_of_both_servers_come_in_one_run_and_their_fixes_work(
    own_postgres, own_kafka, own_pipeline
):
    postgres = own_postgres(wal_level="replica", max_replication_slots=1)
    kafka = own_kafka(properties={"transaction.state.log.replication.factor": 3})
    db = postgres.create_database()
    db.execute("""
        SELECT pg_create_physical_replication_slot('taken');
        CREATE ROLE reader LOGIN;
        CREATE TABLE unread (id int PRIMARY KEY);
        CREATE TABLE guarded (id int PRIMARY KEY);
        INSERT INTO guarded VALUES (1);
        ALTER TABLE guarded ENABLE ROW LEVEL SECURITY;
        GRANT SELECT ON guarded TO reader;
    """)
    pipeline = own_pipeline(db, kafka, postgres_url=db.url.replace("postgres@", "reader@"))
    pipeline.publish()
    kafka.create_topic(f"{pipeline.name}.walferry-state", config={"cleanup.policy": "delete"})

    report = assert_both_refuse(
        pipeline,
        2,
        "ALTER SYSTEM SET wal_level = logical;",
        "ALTER SYSTEM SET max_replication_slots",
        "REPLICATION;",
        "GRANT SELECT ON public.unread TO reader;",
        "ALTER ROLE reader BYPASSRLS;",
        "transaction.state.log.replication.factor=1",
        "WALFERRY_DELIVERY=at-least-once",
        "cleanup.policy=compact",
    )

    apply_fixes(db, report)
    postgres.restart()
    pipeline.delete_topics()
    pipeline.configure(delivery="at-least-once")
    code, said = outcome(pipeline, "doctor")
    assert code == 0, said
    pipeline.start()
    pipeline.assert_mirrors("guarded")


@pytest.mark.extended
def test_a_publication_that_the_role_may_not_create_is_named_with_a_statement_that_works(pipeline):
    db, role = pipeline.db, pipeline.name
    db.execute(f"{TABLE}; CREATE ROLE {role} LOGIN REPLICATION; GRANT SELECT ON t TO {role}")
    pipeline.configure(postgres_url=db.url.replace("postgres@", f"{role}@"), tables="public.t")

    assert_both_refuse(pipeline, 2, "the role lacks CREATE on the database")
    db.execute(f"GRANT CREATE ON DATABASE {db.name} TO {role}")
    report = assert_both_refuse(pipeline, 2, "the role does not own public.t")

    db.execute(re.search(r"CREATE PUBLICATION [^;]*", report)[0])
    pipeline.start()
    pipeline.assert_mirrors("t")


def test_every_wrong_setting_comes_in_one_run(pipeline):
    wrong = {"tabels": "public.t", "delivery": "twice", "kafka_acks": 1, "kafka_bootstrap_servers": None}
    phrases = ["did you mean WALFERRY_TABLES", "WALFERRY_DELIVERY is wrong", "WALFERRY_KAFKA_ACKS"]
    assert_both_refuse(pipeline, 2, *phrases, "WALFERRY_KAFKA_BOOTSTRAP_SERVERS is not set", **wrong)


def test_a_table_with_no_identity_and_a_pattern_with_no_table_stop_the_publication_being_made(pipeline):
    pipeline.db.execute("CREATE TABLE events (v text)")
    phrases = ["ALTER TABLE public.events REPLICA IDENTITY FULL;", "public.odrers in WALFERRY_TABLES"]
    assert_both_refuse(pipeline, 2, *phrases, tables="public.events,public.odrers")


def test_a_wrong_password_is_named_and_not_shown(own_postgres, kafka, own_pipeline):
    postgres = own_postgres()
    postgres.admin.execute("CREATE ROLE reader LOGIN REPLICATION PASSWORD 'right'")
    rules = postgres.data_dir / "pg_hba.conf"
    rules.write_text("host all reader 127.0.0.1/32 scram-sha-256\n" + rules.read_text())
    postgres.restart()
    password = secrets.token_hex()
    pipeline = own_pipeline(
        postgres.admin, kafka, postgres_url=postgres.url.replace("postgres@", f"reader:{password}@")
    )
    report = assert_both_refuse(pipeline, 2, "password authentication failed", "WALFERRY_POSTGRES_PASSWORD")
    assert password not in report


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_server_with_no_free_sender_is_told_to_allow_more(
    own_postgres, kafka, own_pipeline, allowed, cleanup
):
    db = own_postgres(max_wal_senders=allowed).create_database()
    db.execute(TABLE)
    for _ in range(allowed):
        cleanup.enter_context(db.connect(replication="database"))
    assert_both_refuse(own_pipeline(db, kafka, tables="public.t"), 2, "ALTER SYSTEM SET max_wal_senders")


def test_a_server_with_a_standby_is_told_what_a_failover_needs(own_postgres, kafka, own_pipeline):
    db = own_postgres().create_database()
    db.execute(f"SELECT pg_create_physical_replication_slot('standby'); {TABLE}")
    code, said = outcome(own_pipeline(db, kafka, tables="public.t"), "doctor")
    assert code == 0, said
    assert ("synchronized_standby_slots" if db.server.major >= 17 else "would lose the slot") in said


def test_more_replicas_than_brokers_are_found_without_creating_a_topic(pipeline):
    pipeline.db.execute(TABLE)
    assert_both_refuse(pipeline, 2, "WALFERRY_TOPIC_REPLICATION", tables="public.t", topic_replication=3)


def test_servers_that_are_away_are_both_reported(pipeline):
    postgres, kafka = free_port(), free_port()
    away = {
        "postgres_url": f"host=127.0.0.1 port={postgres}",
        "kafka_bootstrap_servers": f"127.0.0.1:{kafka}",
    }
    code, said = outcome(pipeline, "doctor", stall_seconds=4, **away)
    assert code == 2, said
    assert str(postgres) in said
    assert str(kafka) in said


@pytest.mark.extended
def test_a_running_pipeline_is_left_undisturbed_and_a_gap_then_gives_its_own_code(pipeline):
    pipeline.db.execute(TABLE)
    pipeline.configure(tables="public.t")
    daemon = pipeline.start()
    code, said = outcome(pipeline, "doctor")
    assert code == 0, said
    pipeline.db.execute("INSERT INTO t VALUES (2, 'two')")
    pipeline.assert_mirrors("t")
    assert daemon.metric("walferry_restarts_total") == 0

    assert daemon.stop() == 0
    idle = "SELECT NOT active FROM pg_replication_slots WHERE slot_name = %s"
    wait_until(lambda: pipeline.db.value(idle, [pipeline.slot]), "the slot to be released")
    pipeline.db.execute("SELECT pg_drop_replication_slot(%s)", [pipeline.slot])
    assert_both_refuse(pipeline, 3, f"slot {pipeline.slot} is missing", "walferry reset --yes")


@pytest.mark.extended
@pytest.mark.parametrize("mode", ["session", "transaction"])
@pytest.mark.parametrize("ignored", ["", "replication"])
def test_a_pooler_in_the_path_is_named(pipeline, cleanup, mode, ignored):
    db, port = pipeline.db, free_port()
    db.execute(TABLE)
    config = db.server.folder / f"pgbouncer-{mode}.ini"
    config.write_text(
        f"[databases]\n* = host=127.0.0.1 port={db.server.port} user=postgres\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = any\npool_mode = {mode}\nignore_startup_parameters = {ignored}\n"
    )
    as_user = ["--user=nobody"] if os.getuid() == 0 else []
    pooler = Process([system_program("pgbouncer"), *as_user, config], pipeline.folder / "pgbouncer.log")
    cleanup.callback(pooler.kill)
    pooler.wait_until(lambda: "process up" in pooler.output, "PgBouncer to start")
    pipeline.configure(tables="public.t", postgres_url=f"postgresql://postgres@127.0.0.1:{port}/{db.name}")
    report = assert_both_refuse(pipeline, 2, "pooler", "PostgreSQL's own host and port")
    assert ("a connection pooler stands between" in report) == (mode == "transaction")
