"""Tables, faults and questions that the tests of paused tables share."""

import json

from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from tests.support.copies import awaiting
from tests.support.waiting import wait_until

NOISE = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, {}) n)"
TOO_LARGE, TOASTED = NOISE.format(270_000), NOISE.format(200)


def add_table(pipeline, name):
    with awaiting(pipeline, "copied a table", name):
        pipeline.db.execute(f"""
            CREATE TABLE {name} (id int PRIMARY KEY, n int DEFAULT 0, v text);
            INSERT INTO {name} SELECT generate_series(1, 3);
            GRANT SELECT ON {name} TO PUBLIC;
            ALTER PUBLICATION {pipeline.name} ADD TABLE {name}
        """)
    return name


def configure_topic(pipeline, table, name, value):
    entry = ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", pipeline.topic(table), incremental_configs=[entry])
    pipeline.kafka.admin.incremental_alter_configs([resource])[resource].result()


def await_paused(pipeline, count=1):
    daemon = pipeline.daemon
    daemon.wait_until(
        lambda: daemon.status() and daemon.metric("walferry_tables", state="paused") == count,
        f"{count} paused tables",
    )


def assert_other_flows(pipeline):
    number = pipeline.db.value("UPDATE other SET n = n + 1 WHERE id = 1 RETURNING n")
    wait_until(
        lambda: any(each.after["n"] == number for each in pipeline.records("other")), "the other table"
    )


def status(pipeline, code=0):
    done = pipeline.command("status", "--json")
    assert done.returncode == code, done.stdout + done.stderr
    found = json.loads(done.stdout)
    return found, {each["table"].removeprefix("public."): each for each in found["tables"]}


def history(pipeline, table):
    """Drains, and gives each streamed record's operation, key and `n`. A tombstone has no operation."""
    pipeline.drain()
    records = [each for each in pipeline.records(table) if each.op != "r"]
    return [(each.op, each.key["id"], each.after and each.after["n"]) for each in records]


def insert_large(pipeline, key, megabytes):
    noise = "SELECT %s, string_agg(md5(n::text), '') FROM generate_series(1, %s) n"
    pipeline.db.execute(f"INSERT INTO t {noise}", [key, int(megabytes * 1_000_000 / 32)])


def set_limit(pipeline, limit):
    configure_topic(pipeline, "t", "max.message.bytes", limit)
