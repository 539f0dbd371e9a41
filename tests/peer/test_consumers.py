"""Two real consumers accept walferry's records, with the settings that docs/consumers.md gives."""

import json
import subprocess
from decimal import Decimal
from pathlib import Path

import pytest

from tests.support.debezium import JSON_CONVERTER
from tests.support.fetch import java, maven_libs

pytestmark = pytest.mark.extended

FLINK_VERSION = "2.3.0"
FLINK_ROW = """ROW<id BIGINT, note STRING, total DECIMAL(30, 2), paid BOOLEAN, weight DOUBLE, due DATE,
    packed TIMESTAMP(6), placed TIMESTAMP_LTZ(6), label BYTES, attrs STRING, sizes ARRAY<INT>>"""
ORDERS = r"""
    CREATE TABLE orders (id bigint PRIMARY KEY, note text, total numeric(30,2), paid bool, weight float8,
        due date, packed timestamp, placed timestamptz, label bytea, attrs jsonb, sizes int[]);
    INSERT INTO orders VALUES (1, 'crème "brûlée"', 1234567890123456789012345678.05, true, 0.1, '2031-07-04',
        '2031-07-04 08:09:10.000321', '2031-07-04 08:09:10.25-05', '\xfbff', '{"gift": true}', '{1,2}');
    INSERT INTO orders (id) VALUES (2), (3)"""
CHANGES = """
    INSERT INTO orders SELECT 4, note, total, paid, weight, due, packed, placed, label, attrs, sizes
        FROM orders WHERE id = 1;
    UPDATE orders SET total = -0.5 WHERE id = 1;
    UPDATE orders SET id = 5 WHERE id = 2;
    DELETE FROM orders WHERE id = 3"""


def test_debeziums_jdbc_sink_rebuilds_the_table_in_another_database(postgres, db, pipeline, connect, cleanup):
    db.execute(ORDERS)
    pipeline.publish()
    pipeline.start(
        compat="debezium", format="json-with-schema", unchanged_toast="reread", on_truncate="delete"
    )
    db.execute(CHANGES)
    copy = postgres.create_database()
    cleanup.callback(copy.drop)
    sink = {
        "connector.class": "io.debezium.connector.jdbc.JdbcSinkConnector",
        "topics": pipeline.topic("orders"),
        "connection.url": f"jdbc:postgresql://127.0.0.1:{postgres.port}/{copy.name}",
        "connection.username": "postgres",
        "connection.password": "unused",
        "insert.mode": "upsert",
        "primary.key.mode": "record_key",
        "delete.enabled": "true",
        "schema.evolution": "basic",
        "collection.name.format": "orders",
        **{f"{side}.converter": JSON_CONVERTER for side in ("key", "value")},
    }
    connect.put(pipeline.name, sink)
    cleanup.callback(connect.call, "DELETE", pipeline.name)

    def equal():
        query = "SELECT to_jsonb(orders)::text FROM orders ORDER BY id"
        return copy.value("SELECT to_regclass('orders')") and copy.rows(query) == db.rows(query)

    connect.wait_until(pipeline.name, equal, "the copy to equal the table")
    db.execute(
        "ALTER TABLE orders ADD rush bool; TRUNCATE orders; INSERT INTO orders (id, rush) VALUES (6, true)"
    )
    connect.wait_until(pipeline.name, equal, "the copy to follow a new column and a truncate")


def test_flinks_debezium_json_reads_the_default_format(db, pipeline):
    db.execute(f"{ORDERS}; ALTER TABLE orders REPLICA IDENTITY FULL")
    pipeline.publish()
    pipeline.start(topic_partitions=1)
    db.execute(CHANGES)
    pipeline.drain()

    parts = ("json", "table-common", "table-runtime", "core")
    libs = maven_libs("flink", [f"org.apache.flink:flink-{part}:{FLINK_VERSION}" for part in parts])
    command = [java(), "-cp", f"{libs}/*", Path(__file__).with_name("ReadWithFlink.java"), FLINK_ROW]
    values = b"".join((record.raw_value or b"") + b"\n" for record in pipeline.records("orders"))
    done = subprocess.run(command, input=values, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()

    changelog = [
        (line[:2].decode(), json.loads(line[3:], parse_float=Decimal)) for line in done.stdout.splitlines()
    ]
    assert [f"{kind} {row['id']}" for kind, row in changelog] == [
        *("+I 1", "+I 2", "+I 3", "+I 4", "-U 1", "+U 1", "-D 2", "+I 5", "-D 3")
    ]
    assert changelog[0][1] == {
        "id": 1,
        "note": 'crème "brûlée"',
        "total": Decimal("1234567890123456789012345678.05"),
        "paid": True,
        "weight": Decimal("0.1"),
        "due": "2031-07-04",
        "packed": "2031-07-04 08:09:10.000321",
        "placed": "2031-07-04 13:09:10.25Z",
        "label": "+/8=",
        "attrs": '{"gift": true}',
        "sizes": [1, 2],
    }
    assert changelog[3][1] == changelog[0][1] | {"id": 4}
    assert changelog[5][1] == changelog[0][1] | {"total": Decimal("-0.5")}
