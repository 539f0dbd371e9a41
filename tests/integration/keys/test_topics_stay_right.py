"""Through a real daemon: with a key that cannot be trusted, the topic ends right or walferry says why not."""

import psycopg
import pytest

from tests.integration.keys.tables import LONG, printed_sql
from tests.support import mirror
from tests.support.pipelines import away, shared_pipeline
from tests.support.waiting import wait_until

CHOSEN = "public.chosen_*=id"


@pytest.fixture(scope="module")
def running(postgres, kafka):
    with shared_pipeline(postgres, kafka, key_columns=CHOSEN) as pipeline:
        pipeline.db.execute("CREATE TABLE chosen_first (id int PRIMARY KEY)")
        pipeline.publish("FOR ALL TABLES WITH (publish_via_partition_root)")
        pipeline.start()
        yield pipeline


def carried(pipeline, table, statements):
    pipeline.db.execute(statements)
    pipeline.daemon.wait_until(lambda: pipeline.topic(table) in pipeline.kafka.topics(), "the table's topic")
    ends_equal(pipeline, table)


def ends_equal(pipeline, table):
    def is_equal():
        pipeline.drain()
        return mirror.differences(
            mirror.fold(pipeline.records(table)), mirror.table_rows(pipeline.db, table)
        ) == ([], [])

    wait_until(is_equal, f"the topic of {table} to equal it", 30)


def warning(pipeline, phrase):
    return pipeline.daemon.wait_until(lambda: pipeline.daemon.logs(phrase), f"a warning of {phrase}")[0]


@pytest.mark.parametrize(
    ("table", "constraint", "changes"),
    [
        ("chosen_swapped", "PRIMARY KEY DEFERRABLE", ["UPDATE {} SET id = 3 - id"]),
        ("chosen_loose", "", ["INSERT INTO {} VALUES (1, 'new')", "DELETE FROM {} WHERE v = 'a'"]),
    ],
)
def test_a_key_that_two_rows_shared_for_a_while_keeps_its_record(running, table, constraint, changes):
    carried(
        running,
        table,
        f"""CREATE TABLE {table} (id int {constraint}, v text); ALTER TABLE {table} REPLICA IDENTITY FULL;
            INSERT INTO {table} VALUES (1, 'a'), (2, 'b')""",
    )

    for change in changes:
        running.db.execute(change.format(table))

    ends_equal(running, table)


def partitioned(name):
    return f"""CREATE TABLE {name} (id int, d int, PRIMARY KEY (id, d)) PARTITION BY LIST (d);
               CREATE TABLE {name}_1 PARTITION OF {name} FOR VALUES IN (1);
               CREATE TABLE {name}_2 PARTITION OF {name} FOR VALUES IN (2);
               INSERT INTO {name} VALUES (1, 1), (2, 1), (3, 2), (4, 2)"""


def test_a_later_partition_whose_deletes_lack_the_key_blocks_and_its_fix_leaves_the_topic_right(running):
    carried(running, "later", partitioned("later"))

    running.db.execute(
        """CREATE TABLE later_3 PARTITION OF later DEFAULT; CREATE UNIQUE INDEX by_id ON later_3 (id);
           ALTER TABLE later_3 REPLICA IDENTITY USING INDEX by_id;
           INSERT INTO later VALUES (5, 3), (6, 3); DELETE FROM later WHERE id = 5"""
    )
    detail = running.daemon.wait_state("blocked")["detail"]
    running.db.execute(printed_sql(detail))

    assert "partition public.later_3 do not carry d" in detail
    ends_equal(running, "later")


@pytest.mark.extended
def test_a_partition_that_lacked_the_key_only_while_nobody_looked_leaves_the_topic_right(running):
    carried(running, "briefly", partitioned("briefly"))

    with away(running):
        running.db.execute(
            """CREATE UNIQUE INDEX brief ON briefly_1 (id);
               ALTER TABLE briefly_1 REPLICA IDENTITY USING INDEX brief;
               DELETE FROM briefly WHERE id = 1; ALTER TABLE briefly_1 REPLICA IDENTITY DEFAULT"""
        )

    ends_equal(running, "briefly")


def test_a_later_unlogged_partition_is_named_and_its_rows_arrive_after_the_fix(running):
    carried(running, "lasting", partitioned("lasting"))

    running.db.execute(
        "CREATE UNLOGGED TABLE fleeting PARTITION OF lasting DEFAULT; INSERT INTO lasting VALUES (5, 3)"
    )
    running.db.execute(printed_sql(warning(running, "public.fleeting")["fix"]))

    ends_equal(running, "lasting")


def test_an_interrupted_detach_takes_the_partitions_rows_from_the_topic_and_is_named(running):
    carried(running, "parting", partitioned("parting"))

    with running.db.connect(autocommit=False) as reader, running.db.connect() as migration:
        reader.execute("TABLE parting")
        migration.execute("SET statement_timeout = '500ms'")
        with pytest.raises(psycopg.errors.QueryCanceled):
            migration.execute("ALTER TABLE parting DETACH PARTITION parting_2 CONCURRENTLY")

    assert running.db.value("SELECT count(*) FROM parting") == 2
    ends_equal(running, "parting")
    running.db.execute(printed_sql(warning(running, "public.parting_2 is being detached")["fix"]))
    assert running.db.value("SELECT count(*) FROM pg_inherits WHERE inhdetachpending") == 0
    ends_equal(running, "parting")
    ends_equal(running, "parting_2")


def test_an_update_beside_a_large_value_goes_on_after_its_key_became_a_date(running):
    carried(
        running,
        "months",
        f"""CREATE TABLE months (id text PRIMARY KEY, n int, big text);
            INSERT INTO months VALUES ('2024-01', 0, {LONG})""",
    )

    with away(running):
        running.db.execute("UPDATE months SET n = 1")
        running.db.execute("ALTER TABLE months ALTER id TYPE date USING to_date(id, 'YYYY-MM')")

    ends_equal(running, "months")


def test_doctor_names_a_generated_key_a_later_child_and_an_unlogged_partition(db, pipeline):
    db.execute(
        f"""CREATE TABLE derived (n int, id int GENERATED ALWAYS AS (n * 2) STORED PRIMARY KEY);
            CREATE TABLE parent (id int PRIMARY KEY); {partitioned("root")}"""
    )
    pipeline.publish("FOR TABLE derived, parent, root WITH (publish_via_partition_root)")
    db.execute(
        "CREATE TABLE child () INHERITS (parent); CREATE UNLOGGED TABLE rest PARTITION OF root DEFAULT"
    )

    said = " ".join(pipeline.command("doctor").stdout.split())

    assert "public.derived is published without a key" in said
    assert "the rows of public.child, a child of public.parent, are not sent" in said
    assert "the rows of public.rest, a partition of public.root, are not sent" in said
