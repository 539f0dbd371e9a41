"""Which key a row is published under, and what becomes of it when the key changes."""

import json

import pytest
from confluent_kafka import murmur2

from tests.support.pipelines import away, carry, changes, publish_t


def test_a_change_of_key_deletes_the_old_one_and_creates_the_new(running):
    carry(running, "moved", "id int PRIMARY KEY, v text", "INSERT INTO moved VALUES (1, 'a')")

    running.db.execute("UPDATE moved SET id = 2 WHERE id = 1")

    assert changes(running, "moved")[2:] == [
        ("d", {"id": 1}, None),
        (None, {"id": 1}, None),
        ("c", {"id": 2}, {"id": 2, "v": "a"}),
    ]
    *_, deleted, _, created = running.records("moved")
    assert json.loads(deleted.headers["__debezium.newkey"]) == {"id": 2}
    assert json.loads(created.headers["__debezium.oldkey"]) == {"id": 1}


def test_a_composite_key_is_in_index_order_without_included_columns(running):
    carry(
        running,
        "pair",
        "a int, b int, c int, PRIMARY KEY (b, a) INCLUDE (c)",
        "INSERT INTO pair VALUES (1, 2, 3)",
    )

    running.db.execute("DELETE FROM pair")

    running.drain()
    assert [record.raw_key for record in running.records("pair")] == [b'{"b":2,"a":1}'] * 4


def test_a_deferrable_key_is_no_key_so_that_shifting_it_loses_no_row(running):
    carry(
        running,
        "shifted",
        "id int PRIMARY KEY DEFERRABLE, v text",
        "ALTER TABLE shifted REPLICA IDENTITY FULL",
        "INSERT INTO shifted VALUES (1, 'a'), (2, 'b'), (3, 'c')",
    )

    running.db.execute("UPDATE shifted SET id = id + 1")

    assert [(op, key) for op, key, _ in changes(running, "shifted")][-3:] == [("u", None)] * 3
    running.assert_mirrors("shifted")


def test_an_identity_index_gives_the_key_of_both_the_row_and_its_tombstone(running):
    carry(
        running,
        "coded",
        "id int PRIMARY KEY, code text NOT NULL CONSTRAINT by_code UNIQUE",
        "ALTER TABLE coded REPLICA IDENTITY USING INDEX by_code",
        "INSERT INTO coded VALUES (1, 'copied')",
    )

    running.db.execute("INSERT INTO coded VALUES (2, 'streamed'); DELETE FROM coded")

    copied, streamed = {"code": "copied"}, {"code": "streamed"}
    assert [(op, key) for op, key, _ in changes(running, "coded")] == [
        ("c", copied),
        ("r", copied),
        ("c", streamed),
        ("d", copied),
        (None, copied),
        ("d", streamed),
        (None, streamed),
    ]


def test_a_new_primary_key_republishes_the_table_and_deletes_the_old_keys(running):
    carry(running, "rekeyed", "id int PRIMARY KEY, code text", "INSERT INTO rekeyed VALUES (1, 'a')")

    with away(running):
        running.db.execute("INSERT INTO rekeyed VALUES (2, 'b')")
        running.db.execute("ALTER TABLE rekeyed DROP CONSTRAINT rekeyed_pkey, ADD PRIMARY KEY (code)")
        running.db.execute("INSERT INTO rekeyed VALUES (3, 'c'); DELETE FROM rekeyed WHERE id = 1")

    running.assert_mirrors("rekeyed")
    assert {key["code"] for _, key, row in changes(running, "rekeyed") if row and "code" in key} == {"b", "c"}


def test_rows_loaded_before_their_table_got_its_key_arrive_under_it(running):
    with away(running):
        running.db.execute("CREATE TABLE restored (id int, v text); INSERT INTO restored VALUES (1, 'a')")
        running.db.execute("ALTER TABLE restored ADD PRIMARY KEY (id)")

    running.drain(15)
    assert {record.raw_key for record in running.records("restored")} == {b'{"id":1}'}
    running.assert_mirrors("restored")


def test_rows_loaded_before_their_keys_column_existed_arrive_with_the_copy(running):
    with away(running):
        running.db.execute("CREATE TABLE numbered (v text); INSERT INTO numbered VALUES ('a')")
        running.db.execute("ALTER TABLE numbered ADD id serial PRIMARY KEY")

    running.drain(15)
    assert changes(running, "numbered") == [("r", {"id": 1}, {"v": "a", "id": 1})]


def test_a_keyless_table_that_gains_a_key_is_published_again_under_it(running):
    carry(running, "gaining", "id int, v text", "INSERT INTO gaining VALUES (1, 'a')")

    with away(running):
        running.db.execute("INSERT INTO gaining VALUES (2, 'b')")
        running.db.execute("ALTER TABLE gaining ADD PRIMARY KEY (id)")

    assert {key["id"]: row["v"] for _, key, row in changes(running, "gaining") if key} == {1: "a", 2: "b"}


def test_a_new_table_whose_key_changed_before_it_was_seen_keeps_no_record_under_the_first(running):
    with away(running):
        running.db.execute(
            "CREATE TABLE hasty (id int PRIMARY KEY, code text); INSERT INTO hasty VALUES (1, 'a')"
        )
        running.db.execute("ALTER TABLE hasty DROP CONSTRAINT hasty_pkey, ADD PRIMARY KEY (code)")

    running.assert_mirrors("hasty")


def test_a_table_that_debezium_would_key_otherwise_is_refused_in_its_place(pipeline):
    pipeline.db.execute(
        """CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE, v text UNIQUE);
           CREATE TABLE indexed (v text, w text);
           CREATE UNIQUE INDEX c ON indexed (v); CREATE UNIQUE INDEX b ON indexed (w);
           CREATE UNIQUE INDEX a ON indexed (lower(v))"""
    )
    pipeline.publish()

    refused = pipeline.command("run", compat="debezium", http_port=0)

    assert refused.returncode == 2
    assert "keys public.deferred by id," in refused.stderr
    assert "keys public.indexed by w," in refused.stderr


@pytest.mark.extended
@pytest.mark.parametrize("other_tables", [0, 60])  # among many topics, records are queued another way
def test_a_producer_queue_that_is_always_full_keeps_each_record_once_and_in_order(pipeline, other_tables):
    publish_t(pipeline)
    for table in (f"a{number}" for number in range(other_tables)):
        pipeline.db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY); INSERT INTO {table} VALUES (1)")
        pipeline.db.execute(f"ALTER PUBLICATION {pipeline.name} ADD TABLE {table}")
    daemon = pipeline.start(kafka_queue_buffering_max_messages=7, topic_partitions=3)
    assert daemon.logs("retrying") == []  # though the broker is still opening the new partitions

    pipeline.db.execute("INSERT INTO t SELECT n, 'new' FROM generate_series(21, 300) n")
    pipeline.db.execute("DELETE FROM t WHERE id BETWEEN 21 AND 60")
    pipeline.drain()
    pipeline.db.execute("UPDATE t SET id = -id WHERE id > 250")  # these records have headers

    pipeline.assert_mirrors("t")
    expected = [("r", n) for n in range(1, 21)] + [("c", n) for n in range(21, 301)]
    expected += [(op, n) for n in range(21, 61) for op in ("d", None)]
    expected += [(op, n * sign) for n in range(251, 301) for op, sign in (("d", 1), (None, 1), ("c", -1))]
    records = pipeline.records("t")
    for partition in range(3):
        assert [(each.op, each.key["id"]) for each in records if each.partition == partition] == [
            (op, n) for op, n in expected if murmur2(b'{"id":%d}' % n, 3) == partition
        ]
