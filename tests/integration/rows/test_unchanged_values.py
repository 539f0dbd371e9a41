"""An update leaves out the long values that it did not touch. The record must still hold them."""

import pytest

from tests.support.pipelines import away, carry, changes
from tests.support.waiting import wait_until

PLACEHOLDER = "__debezium_unavailable_value"


@pytest.fixture(scope="module")
def long(running):
    return lambda seed: running.db.value("SELECT long(%s)", [seed])


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_a_long_value_survives_an_update_beside_it_and_a_change_of_key(running, long, identity):
    table, body = f"identity_{identity.lower()}", long("a")
    carry(
        running,
        table,
        "id int PRIMARY KEY, n int, body text",
        f"ALTER TABLE {table} REPLICA IDENTITY {identity}",
    )

    running.db.execute(f"INSERT INTO {table} VALUES (1, 0, long('a')), (2, 0, long('a'))")
    running.db.execute(f"UPDATE {table} SET n = 1 WHERE id = 1; UPDATE {table} SET id = 3 WHERE id = 2")

    assert changes(running, table)[2:] == [
        ("u", {"id": 1}, {"id": 1, "n": 1, "body": body}),
        ("d", {"id": 2}, None),
        (None, {"id": 2}, None),
        ("c", {"id": 3}, {"id": 3, "n": 0, "body": body}),
    ]


def test_a_key_that_is_itself_stored_out_of_line_is_published_whole(running, long):
    key = long("key")[:2500]
    carry(
        running,
        "long_key",
        "id text PRIMARY KEY, n int, body text",
        "ALTER TABLE long_key ALTER id SET STORAGE EXTERNAL",
    )

    running.db.execute("INSERT INTO long_key VALUES (%s, 0, long('a'))", [key])
    running.db.execute("UPDATE long_key SET n = 1")

    assert changes(running, "long_key")[1:] == [("u", {"id": key}, {"id": key, "n": 1, "body": long("a")})]


def test_rows_are_found_again_by_a_key_of_many_types_and_awkward_text(running):
    running.db.execute("CREATE TYPE \"Sh ade\" AS ENUM ('light', 'da''rk')")
    running.db.execute('CREATE DOMAIN tone AS "Sh ade"')
    key = 'u, "A%b", c, at, raw, amount, shade, list, fraction'
    carry(
        running,
        "composite",
        f"""body text, "A%b" text, c char(4), u uuid, at timestamptz, raw bytea, amount numeric(6,2),
            shade tone, list int[], fraction float8, n int, walferry_number text, PRIMARY KEY ({key})""",
    )
    running.db.execute(
        r"""INSERT INTO composite
            SELECT long(n::text), name, 'ab', md5('u')::uuid, '2024-02-29 01:02:03.456+05', '\x005cff', 1.5,
                   'da''rk', '{1,NULL}', 0.1 + 0.2::float8, n, long(name)
            FROM unnest(ARRAY['', 'NULL', E'a\\b"c''d\n\t', '%s {x}', 'żółw'])
                 WITH ORDINALITY AS _ (name, n)"""
    )

    running.db.execute("UPDATE composite SET n = -n")

    running.assert_mirrors("composite")


def test_each_of_many_updates_gets_its_own_rows_values_and_keeps_its_place(running):
    carry(running, "many", "id int PRIMARY KEY, n int, a text, b text")
    running.db.execute(
        """INSERT INTO many SELECT n, 0, CASE WHEN n % 2 = 0 THEN n || body END,
                                         CASE WHEN n % 3 = 0 THEN body || n END
           FROM generate_series(1, 300) n, long('a') body"""
    )

    running.db.execute("UPDATE many SET n = 1; UPDATE many SET n = 2")

    updates = [row for op, _, row in changes(running, "many") if op == "u"]
    assert [row["n"] for row in updates] == [1] * 300 + [2] * 300
    running.assert_mirrors("many")


def test_a_row_that_has_gone_gives_the_placeholder_and_its_neighbour_the_newest_value(running, long):
    carry(running, "gone", "id int PRIMARY KEY, n int, body text")
    running.db.execute("INSERT INTO gone VALUES (1, 0, long('a')), (2, 0, long('a'))")

    running.db.execute(
        "UPDATE gone SET n = 1; DELETE FROM gone WHERE id = 1; UPDATE gone SET body = long('b')"
    )

    assert [(op, row and row["body"]) for op, _, row in changes(running, "gone")[2:]] == [
        ("u", PLACEHOLDER),
        ("u", long("b")),
        ("d", None),
        (None, None),
        ("u", long("b")),
    ]


def test_a_value_is_not_taken_from_a_table_that_inherits_and_has_the_same_key(running, long):
    carry(running, "parent", "id int PRIMARY KEY, n int, body text")
    running.db.execute("CREATE TABLE child (PRIMARY KEY (id)) INHERITS (parent)")
    running.db.execute(
        "INSERT INTO parent VALUES (1, 0, long('a')); INSERT INTO child VALUES (1, 0, long('b'))"
    )

    running.db.execute("UPDATE ONLY parent SET n = 1; DELETE FROM ONLY parent")

    assert changes(running, "parent")[1] == ("u", {"id": 1}, {"id": 1, "n": 1, "body": PLACEHOLDER})


def test_a_key_that_todays_type_cannot_hold_counts_as_a_missing_row(running, long):
    carry(running, "retyped", "id text PRIMARY KEY, n int, body text")
    running.db.execute("INSERT INTO retyped VALUES ('x', 0, long('a')), ('1', 0, long('b'))")

    with away(running):
        running.db.execute("UPDATE retyped SET n = 1; DELETE FROM retyped WHERE id = 'x'")
        running.db.execute("ALTER TABLE retyped ALTER id TYPE int USING id::int")

    assert [row["body"] for op, _, row in changes(running, "retyped") if op == "u"] == [
        PLACEHOLDER,
        long("b"),
    ]


def test_a_key_whose_operators_are_outside_the_search_path_is_found(running):
    running.db.execute("CREATE SCHEMA extensions; CREATE EXTENSION ltree SCHEMA extensions")
    carry(running, "paths", "id extensions.ltree PRIMARY KEY, n int, body text")
    running.db.execute("INSERT INTO paths VALUES ('a.b', 0, long('a'))")

    running.db.execute("UPDATE paths SET n = 1")

    running.drain(15)
    running.assert_mirrors("paths")


def test_a_row_filters_insert_and_a_partitions_update_are_completed_where_there_is_a_key(pipeline, long):
    pipeline.db.execute(
        """CREATE TABLE t (id int PRIMARY KEY, n int, body text) PARTITION BY RANGE (id);
           CREATE TABLE low PARTITION OF t FOR VALUES FROM (MINVALUE) TO (100);
           CREATE TABLE high (body text, n int, id int NOT NULL);
           ALTER TABLE t ATTACH PARTITION high DEFAULT;
           CREATE TABLE keyless (LIKE t) PARTITION BY RANGE (id);
           CREATE TABLE keyed PARTITION OF keyless (PRIMARY KEY (id)) DEFAULT"""
    )
    pipeline.db.execute("INSERT INTO t VALUES (1, 0, %s), (100, 0, %s)", [long("a"), long("b")])
    pipeline.db.execute("INSERT INTO keyless VALUES (1, 0, %s)", [long("a")])
    pipeline.publish("FOR TABLE keyless, t WHERE (id > 10) WITH (publish_via_partition_root)")
    pipeline.start()

    pipeline.db.execute("UPDATE t SET id = 11 WHERE id = 1; UPDATE t SET n = 1 WHERE id = 100")
    pipeline.db.execute("UPDATE keyless SET n = 1")

    assert changes(pipeline, "t")[1:] == [
        ("c", {"id": 11}, {"id": 11, "n": 0, "body": long("a")}),
        ("u", {"id": 100}, {"id": 100, "n": 1, "body": long("b")}),
    ]
    assert changes(pipeline, "keyless")[1:] == [("u", None, {"id": 1, "n": 1, "body": PLACEHOLDER})]


def test_the_placeholder_setting_marks_the_value_and_never_gives_null(pipeline, long):
    pipeline.db.execute("CREATE TABLE t (id int PRIMARY KEY, n int, body text, absent text)")
    pipeline.db.execute("INSERT INTO t VALUES (1, 0, %s, NULL)", [long("a")])
    pipeline.publish()
    pipeline.start(unchanged_toast="placeholder")
    pipeline.drain()

    pipeline.db.execute("UPDATE t SET n = 1")

    assert [row for *_, row in changes(pipeline, "t")] == [
        {"id": 1, "n": 0, "body": long("a"), "absent": None},
        {"id": 1, "n": 1, "body": PLACEHOLDER, "absent": None},
    ]


def test_a_table_that_is_rewritten_while_the_reading_waits_does_not_read_as_empty(running, long):
    carry(running, "rewritten", "id int PRIMARY KEY, n int, body text")
    running.db.execute("INSERT INTO rewritten VALUES (1, 0, long('a'))")
    running.drain()
    waiting = "SELECT 1 FROM pg_locks WHERE relation = 'rewritten'::regclass AND NOT granted"

    with running.db.connect() as migration, running.db.connect() as observer:
        running.daemon.freeze()
        running.db.execute("UPDATE rewritten SET n = 1")
        migration.execute("BEGIN; ALTER TABLE rewritten ALTER n TYPE bigint")
        running.daemon.thaw()
        wait_until(lambda: observer.execute(waiting).fetchone(), "the daemon to wait for the table")
        migration.execute("COMMIT")

    assert changes(running, "rewritten")[1:] == [("u", {"id": 1}, {"id": 1, "n": 1, "body": long("a")})]


def test_a_long_column_that_is_renamed_before_it_is_read_again_is_copied(running):
    carry(running, "renamed_body", "id int PRIMARY KEY, n int, body text")
    running.db.execute("INSERT INTO renamed_body VALUES (1, 0, long('a'))")
    running.drain()

    running.db.execute("UPDATE renamed_body SET n = 1; ALTER TABLE renamed_body RENAME body TO content")

    running.assert_mirrors("renamed_body")
