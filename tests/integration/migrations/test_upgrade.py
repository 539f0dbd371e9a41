"""What follows the upgrade from 0.1.0, whose checkpoint has only a digest of each table's columns."""

import pytest

from tests.integration.migrations.fresh_copy import Topics, fresh_copy, settle
from tests.release.steps import upgrade
from tests.support.release import released_walferry


@pytest.mark.extended
def test_the_upgrade_publishes_only_what_changed_and_later_migrations_are_followed(pipeline, db):
    tables = ("same", "altered", "later", "by_class", "with_class")
    for table in tables[:3]:
        db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY, v text); INSERT INTO {table} VALUES (1, 'a')")
    db.execute("""
        CREATE TABLE by_class (id regclass PRIMARY KEY); INSERT INTO by_class VALUES ('same'), ('later');
        CREATE TABLE with_class (id int PRIMARY KEY, v regclass[]);
        INSERT INTO with_class VALUES (1, '{same}'), (2, NULL)
    """)
    pipeline.publish()
    pipeline.configure(topic_partitions=1)
    pipeline.program = released_walferry("0.1.0")
    pipeline.start()
    pipeline.drain()
    upgrade(pipeline)
    db.execute("ALTER TABLE altered DROP v; DELETE FROM by_class WHERE id = 'later'::regclass")

    daemon = pipeline.start()
    db.execute("ALTER TABLE later ALTER v TYPE text USING upper(v)")
    settle(pipeline)
    topics, fresh = Topics(pipeline), fresh_copy(pipeline)
    assert {name: topics.differences(fresh, name) for name in tables} == dict.fromkeys(tables, ([], []))
    assert (len(topics.records["same"]), len(topics.records["with_class"])) == (1, 3)
    assert [entry["event"] for entry in daemon.logs() if entry.get("table") == "public.same"] == []
