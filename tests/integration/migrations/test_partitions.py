"""A partitioned table is carried, and its topic kept equal to it, however its partitions come and go."""

import pytest

from tests.support.oracle import Source
from tests.support.pipelines import away, succeed

PARTITION = """
    CREATE TABLE t_all PARTITION OF t FOR VALUES FROM (0) TO (100);
    INSERT INTO t SELECT generate_series({}, {})"""


def keys(pipeline, table):
    last = {record.key["id"]: record.raw_value for record in pipeline.records(table)}
    return sorted(key for key, value in last.items() if value)


@pytest.mark.versions
@pytest.mark.extended
def test_the_topic_follows_the_first_partition_in_and_the_last_one_out(pipeline, db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id)")
    pipeline.publish("FOR TABLE t WITH (publish_via_partition_root)")
    pipeline.start(tables="public.t")

    def keys_after(migration):
        db.execute(migration)
        succeed(pipeline, "status", "--wait-drained")
        return keys(pipeline, "t")

    assert keys_after(PARTITION.format(1, 3)) == [1, 2, 3]
    assert keys_after("DROP TABLE t_all") == []
    assert keys_after("ALTER TABLE t ADD note text DEFAULT 'noted'") == []
    succeed(pipeline, "verify", "public.t")
    assert keys_after(PARTITION.format(3, 4)) == [3, 4]


@pytest.mark.versions
@pytest.mark.parametrize("is_running", [True, pytest.param(False, marks=pytest.mark.extended)])
def test_a_partition_that_comes_and_goes_between_two_looks_leaves_no_row_behind(pipeline, db, is_running):
    root = """
        CREATE TABLE {0} (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE {0}_stays PARTITION OF {0} DEFAULT; INSERT INTO {0} VALUES (100)"""
    db.execute(root.format("t"))
    pipeline.publish("FOR ALL TABLES WITH (publish_via_partition_root)")
    pipeline.start()
    if not is_running:
        assert pipeline.daemon.stop() == 0
    db.execute(f"INSERT INTO t VALUES (101); {PARTITION.format(1, 3)}; DROP TABLE t_all")
    db.execute(f"""{root.format("later")};
        CREATE TABLE left_again PARTITION OF later FOR VALUES FROM (0) TO (9); INSERT INTO later VALUES (1);
        ALTER TABLE later DETACH PARTITION left_again""")
    if not is_running:
        pipeline.start()
    succeed(pipeline, "status", "--wait-drained")
    assert (keys(pipeline, "t"), keys(pipeline, "later")) == ([100, 101], [100])


@pytest.mark.extended
def test_a_keyless_table_that_loses_its_last_partition_has_its_topic_emptied(pipeline, db):
    db.execute("CREATE TABLE t (id int) PARTITION BY RANGE (id); ALTER TABLE t REPLICA IDENTITY FULL")
    pipeline.publish("FOR TABLE t WITH (publish_via_partition_root)")
    pipeline.start()

    def rows_after(migration):
        db.execute(migration)
        succeed(pipeline, "status", "--wait-drained")
        rows = []
        for record in pipeline.records("t"):
            rows = [] if record.op == "t" else [*rows, record.after["id"]]
        return sorted(rows)

    full = "; ALTER TABLE t_all REPLICA IDENTITY FULL"
    assert (rows_after("SELECT"), pipeline.records("t")) == ([], [])
    assert rows_after(PARTITION.format(1, 3) + full) == [1, 2, 3]
    assert rows_after("DROP TABLE t_all") == []
    assert rows_after(PARTITION.format(4, 5) + "; DROP TABLE t_all") == []


def test_a_new_partition_or_a_truncate_beside_another_table_costs_no_sweep(pipeline, db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id)")
    db.execute("CREATE TABLE other (id int PRIMARY KEY)")
    pipeline.publish("FOR ALL TABLES WITH (publish_via_partition_root)")
    pipeline.start(on_truncate="record")
    for statement in (PARTITION.format(1, 3), "TRUNCATE t, other", "INSERT INTO t VALUES (4)", "TRUNCATE t"):
        db.execute(statement)
    db.execute("INSERT INTO other VALUES (1); INSERT INTO t VALUES (5)")
    succeed(pipeline, "status", "--wait-drained")
    assert pipeline.records("other")
    assert not pipeline.daemon.logs("sweeping a table")


@pytest.mark.extended
def test_a_keyless_partition_that_is_made_again_under_its_name_leaves_no_row_behind(
    own_postgres, own_pipeline, kafka
):
    """Without publish_via_partition_root, each partition has a topic of its own."""
    db = own_postgres(15).create_database()
    pipeline, names = own_pipeline(db, kafka), [f"t_{number}" for number in range(6)]

    def create(number):
        return f"""
            CREATE TABLE t_{number} PARTITION OF t FOR VALUES IN ({number});
            ALTER TABLE t_{number} REPLICA IDENTITY FULL;"""

    def replace(number):
        """The even ones end empty, and the first two are written to only before they are known."""
        write = f"INSERT INTO t VALUES ({number}, 1), ({number}, 2); UPDATE t_{number} SET v = 3 WHERE v = 2;"
        refill = f"INSERT INTO t VALUES ({number}, 4)" if number % 2 else ""
        return f"{write} DROP TABLE t_{number}; {create(number)} {refill}"

    db.execute("CREATE TABLE t (id int, v int) PARTITION BY LIST (id);" + "".join(map(create, range(2, 6))))
    pipeline.publish("FOR ALL TABLES")
    pipeline.start(topic_partitions=1)
    for number in (2, 3):
        db.execute(replace(number))
    pipeline.drain()
    with away(pipeline):
        for statement in (create(0), create(1), *map(replace, (0, 1, 4, 5))):
            db.execute(statement)
    pipeline.drain()
    succeed(pipeline, "status", "--wait-drained")

    assert Source(db, names).complaints_of_topics(pipeline) == {}
