"""A mirror says when a topic cannot have all of its table's rows, and takes the widest rows that one can."""

import pytest
from confluent_kafka import TopicPartition

from tests.integration.mirror.events import reasons
from tests.support.mirroring import mirror_once


@pytest.mark.extended
def test_an_unlogged_partition_and_expired_records_are_reported_and_480_enums_fit(
    db, pipeline, replica, duck
):
    label = "a rather long label for a mood"
    moods = ", ".join(f"c{n} mood DEFAULT '{label}'" for n in range(480))
    db.execute(f"""
        CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY LIST (id);
        CREATE TABLE logged PARTITION OF parted FOR VALUES IN (1); INSERT INTO parted VALUES (1);
        CREATE TABLE log (n int); ALTER TABLE log REPLICA IDENTITY FULL;
        INSERT INTO log SELECT generate_series(1, 9);
        CREATE TYPE mood AS ENUM ('{label}');
        CREATE TABLE wide (id int PRIMARY KEY, {moods});
        INSERT INTO wide VALUES (1)""")
    pipeline.publish()
    db.execute(f"ALTER PUBLICATION {pipeline.name} SET (publish_via_partition_root = true)")
    pipeline.start(consumer_metadata="true")
    pipeline.drain()
    db.execute(
        "CREATE UNLOGGED TABLE unsent PARTITION OF parted FOR VALUES IN (2); INSERT INTO parted VALUES (2)"
    )
    db.execute(f"UPDATE wide SET id = 2, c0 = '{label}'")
    assert pipeline.command("status", "--wait-drained").returncode == 0
    for deletion in pipeline.kafka.admin.delete_records(
        [TopicPartition(pipeline.topic("log"), 0, 5)]
    ).values():
        deletion.result()

    for target in (replica, duck):
        done = mirror_once(pipeline, target.url)
        assert (done.returncode, done.stdout.count("may differ")) == (0, 2), done.stdout + done.stderr
        assert "UNLOGGED" in reasons(target)["parted"]
        assert "expired" in reasons(target)["log"]
        assert target.rows("SELECT * FROM public.wide") == [(2, *[label] * 480)]
    checked = pipeline.command("mirror", "--to", replica.url, "--verify", "--repair")
    assert (checked.returncode, checked.stdout.count("not compared")) == (2, 2), checked.stdout
    assert "public.wide: equal" in checked.stdout
