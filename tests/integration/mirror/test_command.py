"""`walferry mirror` as a user runs it, on one pipeline that the tests share."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from prometheus_client import generate_latest

from tests.support.daemon import Pipeline
from tests.support.mirroring import MirrorProcess, mirror_once
from tests.support.ports import free_port
from tests.support.process import Process
from tests.support.proxy import Proxy
from tests.support.tools import system_program
from walferry.mirror.health import MirrorHealth

MANUAL = (Path(__file__).parents[3] / "docs" / "mirror.md").read_text()


@pytest.fixture(scope="module")
def shop(postgres, kafka):
    db = postgres.create_database()
    db.execute("""
        CREATE TABLE orders (id int PRIMARY KEY, status text, total numeric(8,2));
        INSERT INTO orders VALUES (1, 'paid', 12.50), (2, 'paid', 7.25), (3, 'new', 1);
        CREATE TABLE events (id int PRIMARY KEY, note text)""")
    with Pipeline(db, kafka, consumer_metadata="true") as pipeline:
        pipeline.publish()
        pipeline.start()
        yield pipeline
    pipeline.delete_topics()
    db.drop()


def add_event(shop, note="note"):
    return shop.db.value("INSERT INTO events SELECT count(*), %s FROM events RETURNING id", [note])


def has_event(target, number):
    return target.value("SELECT to_regclass('events')") and target.value(
        "SELECT 1 FROM events WHERE id = %s", [number]
    )


def test_the_source_is_refused_as_a_target_and_is_not_written_to(shop):
    done = mirror_once(shop, shop.db.url.replace("127.0.0.1", "localhost"))
    assert (done.returncode, "the pipeline's own source" in done.stderr) == (2, True), done.stderr
    assert shop.db.value("SELECT to_regnamespace('walferry')") is None


@pytest.mark.extended
def test_a_mirror_waits_for_its_target_stops_at_a_rejected_row_and_its_standby_loses_nothing(
    shop, replica, cleanup
):
    proxy = cleanup.enter_context(Proxy(replica.server.port))
    first = MirrorProcess(shop, replica.url.replace(f":{replica.server.port}/", f":{proxy.port}/"), "events")
    cleanup.enter_context(first)
    number = add_event(shop)
    first.wait_until(lambda: has_event(replica, number), "the first row")
    assert replica.value("SELECT to_regclass('orders')") is None
    first.wait_until(lambda: first.metric("walferry_mirror_rows_total", table="public.events"), "its count")
    assert [first.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
    assert first.metric("walferry_mirror_lag_seconds") >= 0

    proxy.cut()
    number = add_event(shop)
    first.wait_until(lambda: has_event(replica, number), "a row after the outage")
    assert first.metric("walferry_mirror_restarts_total", reason="target") >= 1

    second = cleanup.enter_context(MirrorProcess(shop, replica.url, "events"))
    second.wait_state("standby")
    second.freeze()
    replica.execute("ALTER TABLE events ADD CONSTRAINT polite CHECK (note <> 'rude')")
    number = add_event(shop, "rude")
    first.wait_until(lambda: first.logs("the target rejects a row"), "the rejection")
    assert first.get("/readyz").status_code == 503
    assert first.metric("walferry_mirror_table_waiting", table="public.events", cause="rejected") == 1
    assert first.wait_exit() == 4
    assert re.search(rf'public.events with the key \(id = {number}\).*constraint "polite"', first.output)
    assert "rude" not in first.output

    replica.execute("ALTER TABLE events DROP CONSTRAINT polite")
    second.thaw()
    second.wait_until(lambda: has_event(replica, number), "the standby to take over")
    assert replica.rows("TABLE events ORDER BY id") == shop.db.rows("TABLE events ORDER BY id")

    with replica.connect() as user:  # SIGTERM ends even a statement that waits for a lock
        user.execute("BEGIN; LOCK events")
        add_event(shop)
        second.wait_until(
            lambda: replica.value("SELECT 1 FROM pg_locks WHERE NOT granted"), "the mirror to wait"
        )
        assert second.stop() == 0
    assert "Traceback" not in second.output


@pytest.mark.extended
def test_the_manuals_examples_run(shop, postgres, replica, tmp_path, cleanup):
    postgres.admin.execute("DROP ROLE IF EXISTS mirror")
    cleanup.callback(replica.execute, "DROP OWNED BY mirror; DROP ROLE mirror")
    shop.drain()
    environment = shop.environment(postgres_url=None, name=None, kafka_bootstrap_servers=None)
    ours = {
        "walferry mirror": f"{' '.join(shop.program)} mirror",
        "WALFERRY_NAME=shop": f"WALFERRY_NAME={shop.name}",
        "kafka:9092": shop.kafka.bootstrap,
        "db.example.com/reports": f"127.0.0.1:{postgres.port}/{replica.name}",
        "DATABASE reports": f"DATABASE {replica.name}",
    }
    answers = []
    for language, code in re.findall(r"```(sh|sql|python)\n(.*?)```", MANUAL, re.DOTALL):
        for theirs, mine in ours.items():
            code = code.replace(theirs, mine)
        if language == "sql" and code.startswith("SELECT"):
            answers.append(replica.rows(code))
        elif language == "sql":
            replica.execute(code)
        else:
            command = ["bash" if language == "sh" else sys.executable, "-c", code]
            done = subprocess.run(
                command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=False
            )
            assert done.returncode == 0, done.stderr
            answers.append(done.stdout)
    assert "[('new', Decimal('1.00')), ('paid', Decimal('19.75'))]\n" in answers
    assert [("public", "orders", None)] in answers
    assert replica.rows("TABLE orders ORDER BY id") == shop.db.rows("TABLE orders ORDER BY id")


@pytest.mark.extended
def test_a_paused_table_keeps_a_mirror_from_claiming_to_have_caught_up(shop, replica, cleanup):
    assert shop.command("pause", "public.events", "--wait").returncode == 0
    cleanup.callback(shop.command, "resume", "public.events", "--wait")
    done = mirror_once(shop, replica.url)
    assert (done.returncode, "has paused public.events" in done.stderr) == (2, True), done.stderr
    assert mirror_once(shop, replica.url, "orders").returncode == 0
    assert replica.rows("SELECT table_name, inconsistent FROM walferry.mirror_tables ORDER BY 1") == [
        ("events", "it is no longer followed"),
        ("orders", None),
    ]


def test_the_manual_lists_every_metric():
    served = generate_latest(MirrorHealth(table_label=True).registry).decode()
    families = set(re.findall(r"^# TYPE (walferry_\w+)(?<!_created) ", served, re.MULTILINE))
    assert set(re.findall(r"^\| `(walferry_\w+)` \|", MANUAL, re.MULTILINE)) == families


def test_a_terminal_shows_progress(shop, replica, cleanup):
    ours, theirs = pty.openpty()
    cleanup.callback(os.close, ours)
    environment = shop.environment() | {"TERM": "xterm", "COLUMNS": "150"}
    process = subprocess.Popen(
        [*shop.program, "mirror", "--to", replica.url, "orders"], env=environment, stderr=theirs
    )
    cleanup.enter_context(process)
    cleanup.callback(process.terminate)
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # the mirror has ended
        while b"3 rows written; caught up" not in shown:
            shown += os.read(ours, 4096)
    assert b"3 rows written; caught up" in shown, shown.decode(errors="replace")


@pytest.mark.extended
def test_the_setting_is_named_while_it_is_off_and_turning_it_on_needs_no_new_copy(db, pipeline, replica):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'copied'), (2, 'copied')"
    )
    pipeline.publish()
    pipeline.start()
    db.execute("DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (3, 'streamed')")
    pipeline.drain()
    refused = mirror_once(pipeline, replica.url)
    assert (refused.returncode, "WALFERRY_CONSUMER_METADATA" in refused.stderr) == (2, True), refused.stderr

    assert pipeline.daemon.stop() == 0
    pipeline.start(consumer_metadata="true")
    db.execute("INSERT INTO t VALUES (4, 'with a header')")
    pipeline.drain()
    done = mirror_once(pipeline, replica.url)
    assert done.returncode == 0, done.stderr
    assert replica.rows("TABLE t ORDER BY id") == db.rows("TABLE t ORDER BY id")
    assert [record.op for record in pipeline.records("t")].count("r") == 2


@pytest.mark.extended
@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_a_pooler_is_refused_only_if_it_shares_sessions(shop, replica, cleanup, mode):
    port, config = free_port(), replica.server.folder / f"mirror-{mode}.ini"
    config.write_text(
        f"[databases]\n* = host=127.0.0.1 port={replica.server.port} user=postgres\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = any\npool_mode = {mode}\n"
    )
    as_user = ["--user=nobody"] if os.getuid() == 0 else []
    pooler = Process([system_program("pgbouncer"), *as_user, config], shop.folder / f"pgbouncer-{mode}.log")
    cleanup.callback(pooler.kill)
    pooler.wait_until(lambda: "process up" in pooler.output, "PgBouncer to start")
    done = mirror_once(shop, f"postgresql://postgres@127.0.0.1:{port}/{replica.name}")
    expected = (2, True) if mode == "transaction" else (0, False)
    assert (done.returncode, "pool_mode=session" in done.stderr) == expected, done.stderr
    assert (
        replica.value(
            "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND database ="
            " (SELECT oid FROM pg_database WHERE datname = current_database())"
        )
        == 0
    )


@pytest.mark.extended
def test_a_standby_that_cannot_reach_kafka_is_not_ready(shop, replica, cleanup, monkeypatch):
    working = cleanup.enter_context(MirrorProcess(shop, replica.url))
    working.wait_state("mirroring")
    monkeypatch.setitem(shop.settings, "KAFKA_BOOTSTRAP_SERVERS", f"127.0.0.1:{free_port()}")
    standby = cleanup.enter_context(MirrorProcess(shop, replica.url))
    assert standby.wait_state("standby", "retrying")["state"] == "retrying"
    assert standby.get("/readyz").status_code == 503
