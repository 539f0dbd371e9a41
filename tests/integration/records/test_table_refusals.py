"""What cannot be published exactly stops one table, and what a topic wrongly holds is found."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.pauses import assert_other_flows, await_paused, status
from tests.support.waiting import wait_until

TABLES = """
    CREATE TABLE other (id int PRIMARY KEY, n int, gone text);
    INSERT INTO other VALUES (1, 0, 'secret');
    CREATE TABLE outbox (id int PRIMARY KEY, aggregatetype text, aggregateid text, payload text);
"""


class Registry(BaseHTTPRequestHandler):
    """Gives each schema the id 7, but refuses those of the subjects that the server lists."""

    def do_GET(self):
        self.answer(200, [])

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.split("/")[2] in self.server.refused:
            self.answer(409, {"message": "incompatible"})
        else:
            self.answer(200, {"id": 7})

    def answer(self, code, body):
        self.send_response(code)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def registry(pipeline):
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        server.refused = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        pipeline.configure(schema_registry_url=f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def test_a_refused_event_schema_pauses_only_the_outbox_until_it_is_accepted(db, pipeline, registry):
    db.execute(TABLES + "CREATE TABLE audit (id int PRIMARY KEY)")
    db.execute("INSERT INTO outbox VALUES (1, 'copied', 'k', 'first')")
    topic = f"{pipeline.name}.streamed"
    registry.refused.add(f"{topic}-value")
    pipeline.configure(outbox_tables="*.outbox", outbox_topic=f"{pipeline.name}.{{route}}")
    pipeline.configure(outbox_format="avro", transforms="skip in public.audit")
    pipeline.publish()
    pipeline.start()
    pipeline.command("pause", "--discard", "--wait", "public.audit")
    db.execute("INSERT INTO outbox VALUES (2, 'streamed', 'k', 'second')")

    await_paused(pipeline, 2)
    assert_other_flows(pipeline)
    assert status(pipeline, 4)[1]["outbox"]["reason"] == "schema_refused"
    registry.refused.clear()
    await_paused(pipeline, 1)
    pipeline.drain()
    events = pipeline.kafka.read(f"{pipeline.name}.copied") + pipeline.kafka.read(topic)
    assert [event.raw_value for event in events] == [b"\0\0\0\0\7\x0afirst", b"\0\0\0\0\7\x0csecond"]


def test_heartbeats_messages_and_transactions_wait_for_their_schemas(db, pipeline, registry):
    db.execute(TABLES)
    topics = [f"{pipeline.name}.{name}" for name in ("message", "transaction", "heartbeat")]
    pipeline.configure(format="avro", logical_messages="true", transaction_records="true")
    pipeline.publish()
    pipeline.start(heartbeat_seconds=60, heartbeat_topic=topics[2])
    db.execute("UPDATE other SET n = 1; SELECT pg_logical_emit_message(true, 'p', 'c')")
    pipeline.drain()
    wait_until(lambda: pipeline.kafka.read(topics[2]), "a heartbeat")
    headers = [[event.raw_value[:5] for event in pipeline.kafka.read(topic)] for topic in topics]
    assert headers == [[b"\0\0\0\0\7"] * count for count in (1, 2, 1)]


def test_an_inexact_key_pauses_its_table_until_the_fix_and_a_dropped_column_is_a_difference(db, pipeline):
    db.execute(TABLES + "CREATE TABLE t (id int[] PRIMARY KEY); INSERT INTO t VALUES ('{1,2}')")
    pipeline.publish()
    daemon = pipeline.start()
    pipeline.drain()
    db.execute("INSERT INTO t VALUES ('[0:1]={1,2}'); DELETE FROM t WHERE id = '{1,2}'")
    await_paused(pipeline)
    assert_other_flows(pipeline)
    assert "WALFERRY_ARRAY_MODE=text" in status(pipeline, 4)[1]["t"]["fix"]

    daemon.kill()
    db.execute("ALTER TABLE other DROP gone")
    verified = pipeline.command("verify", "public.other")
    assert (verified.returncode, "gone" in verified.stdout) == (1, True)

    def keys():
        latest = {record.raw_key: record.after for record in pipeline.records("t")}
        return [row["id"] for row in latest.values() if row]

    pipeline.start(array_mode="text")
    wait_until(lambda: keys() == [db.value("SELECT id::text FROM t")], "the row under its exact key")
