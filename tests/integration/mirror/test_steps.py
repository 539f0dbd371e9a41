"""With steps on a row's fields, the topic and both mirrors equal what SELECT gives with the same logic."""

import contextlib
import json

import psycopg
import pytest

from tests.support.doctor import outcome
from tests.support.fixes import await_finding
from tests.support.mirroring import MirrorProcess, mirror_once
from tests.support.pauses import TOASTED, assert_other_flows, await_paused, status
from tests.support.registry import schema_registry

MODULE = """
from decimal import Decimal

def gross(price: Decimal | None, body: str | None) -> Decimal | None:
    return None if price is None else price * {factor} + len(body or "")

def is_wanted(state: str, body: str | None) -> bool:
    return state in {states}
"""
STEPS = """
    rename id=number, net=price in public.orders, public.lines
    where shop_steps:is_wanted in public.orders, public.lines
    compute gross=shop_steps:gross in public.orders, public.lines
    drop state, secret; mask pin; cast n=string; add origin={table}; add-null seen=int32
"""
COLUMNS = "net numeric(8,2), state text, body text, secret text DEFAULT 'hush', pin text DEFAULT '1', n int"
SOURCE = """SELECT id, net::float8, (net * {factor} + length(coalesce(body, '')))::float8, md5(body), '',
    n::text, '{table}', NULL FROM {table} WHERE state IN {states} ORDER BY 1, 2"""
MIRRORED = """SELECT number, price::float8, gross::float8, md5(body), pin, n, origin, seen
    FROM public.{table} ORDER BY 1, 2"""
CHANGES = [
    "UPDATE {table} SET state = 'open' WHERE id = 2",  # it enters, with a large value that was not sent
    "UPDATE {table} SET state = 'shut' WHERE id = 1",
    "UPDATE {table} SET net = 7, n = 1 WHERE id IN (3, 4)",
    "UPDATE {table} SET id = id + 100 WHERE id IN (5, 6)",
    "DELETE FROM {table} WHERE id IN (7, 8)",
    "INSERT INTO {table} (id, state) VALUES (50, 'open'), (51, 'shut'), (52, 'paid')",
]
INCONSISTENT = "SELECT table_name, inconsistent FROM walferry.mirror_tables WHERE inconsistent IS NOT NULL"


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return tmp_path / "shop_steps.py"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"format": "avro", "key_format": "avro"}, marks=pytest.mark.extended),
        pytest.param({"format": "protobuf", "key_format": "protobuf"}, marks=pytest.mark.extended),
    ],
    ids=["json", "avro", "protobuf"],
)
def test_mirrors_follow_changes_new_code_and_a_migration(
    settings, db, pipeline, replica, duck, module, cleanup
):
    db.execute(f"CREATE TABLE orders (id int PRIMARY KEY, {COLUMNS}); CREATE TABLE lines (id int, {COLUMNS})")
    db.execute("ALTER TABLE lines REPLICA IDENTITY FULL")
    tables, code = ("orders", "lines"), {"factor": 2, "states": "('open', 'paid')"}
    for table in tables:
        db.execute(f"""INSERT INTO {table} (id, net, state, body, n)
            SELECT id, id, (ARRAY['shut', 'open'])[id % 2 + 1], {TOASTED}, id
            FROM generate_series(1, 12) id""")
    module.write_text(MODULE.format(**code))
    if settings:
        pipeline.configure(schema_registry_url=cleanup.enter_context(schema_registry()).url)
    pipeline.publish()
    pipeline.configure(consumer_metadata="true", transforms=STEPS, **settings)
    pipeline.start()
    mirror = cleanup.enter_context(MirrorProcess(pipeline, replica.url))

    def source():
        return [db.rows(SOURCE.format(table=table, **code)) for table in tables], []

    def state(target):
        return [target.rows(MIRRORED.format(table=table)) for table in tables], target.rows(INCONSISTENT)

    def is_equal():
        with contextlib.suppress(psycopg.ProgrammingError):
            return state(replica) == source()

    def assert_follows():
        assert pipeline.command("status", "--wait-drained").returncode == 0
        with contextlib.suppress(TimeoutError):  # the assertion shows the difference
            mirror.wait_until(is_equal, "the mirror to follow", 15)
        assert state(replica) == source()

    assert_follows()
    assert mirror_once(pipeline, duck.url).returncode == 0
    for change in CHANGES:
        db.execute(";".join(change.format(table=table) for table in tables))
    assert_follows()

    assert pipeline.daemon.stop() == 0
    written, code["states"] = len(pipeline.records("orders")), "('shut', 'paid')"
    module.write_text(MODULE.format(**code))
    pipeline.start()
    assert_follows()
    if not settings:
        republished = {each.key["id"] for each in pipeline.records("orders")[written:]}
        assert republished == {id for (id,) in db.rows("SELECT id FROM orders WHERE state <> 'paid'")}

    db.execute(
        "ALTER TABLE orders ADD extra int DEFAULT 1,"
        " ALTER state TYPE varchar USING CASE id % 3 WHEN 0 THEN 'paid' ELSE 'void' END"
    )
    assert_follows()
    verified = pipeline.command("verify", "orders")
    assert verified.returncode == 0, verified.stdout + verified.stderr
    done = mirror_once(pipeline, duck.url)
    assert done.returncode == 0, done.stderr
    assert state(duck) == source()


@pytest.mark.extended
def test_a_failing_function_or_a_dropped_column_pauses_its_table_alone(db, pipeline, module):
    db.execute("""CREATE TABLE t (id int PRIMARY KEY, v text); CREATE TABLE other (id int PRIMARY KEY, n int);
        INSERT INTO t VALUES (1, 'hush'); INSERT INTO other VALUES (1, 0)""")
    pipeline.publish()
    pipeline.configure(transforms="compute x=shop_steps:number in public.t")
    module.write_text("import os\ndef number(v) -> bytes:\n    return os.urandom(8)\n")
    assert "gave two results for one row of public.t" in outcome(pipeline, "doctor")[1]
    module.write_text("def number(v) -> int:\n    return int(v or 0)\n")
    code, output = outcome(pipeline, "doctor")
    assert (code, "hush" in output) == (2, False)
    assert "function shop_steps:number raised ValueError at line 2 of shop_steps.py" in output

    db.execute("UPDATE t SET v = '5'")
    pipeline.start()
    pipeline.drain()
    db.execute("INSERT INTO t VALUES (2, 'hush')")
    await_paused(pipeline)
    assert_other_flows(pipeline)
    shown = json.dumps([status(pipeline, 4), pipeline.daemon.logs()])
    assert "raised ValueError" in shown
    assert "hush" not in shown

    def results():
        pipeline.drain(30)
        return {each.key["id"]: each.after["x"] for each in pipeline.records("t")}

    assert pipeline.daemon.stop() == 0
    module.write_text("def number(v) -> int:\n    return len(v or '')\n")
    pipeline.launch()
    await_paused(pipeline, 0)
    assert results() == {1: 1, 2: 4}

    db.execute("ALTER TABLE t DROP v; INSERT INTO t VALUES (3)")
    await_paused(pipeline)
    assert_other_flows(pipeline)
    db.execute("ALTER TABLE t ADD v text DEFAULT 'ab'")
    await_paused(pipeline, 0)
    assert results() == {1: 2, 2: 2, 3: 2}


@pytest.mark.extended
def test_doctor_and_the_daemon_name_a_function_that_hangs(db, pipeline, module):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    module.write_text("import time\ndef waits(id) -> bool:\n    time.sleep(600)\n")
    pipeline.publish()
    pipeline.configure(transforms="where shop_steps:waits")
    daemon = pipeline.start()
    pipeline.drain()
    db.execute("INSERT INTO t VALUES (1)")
    code, output = outcome(pipeline, "doctor")
    assert (code, "function shop_steps:waits did not return" in output) == (2, True)
    await_finding(daemon, "stall", "function shop_steps:waits has not returned", 20)
    daemon.wait_log("function shop_steps:waits has not returned", 5)
