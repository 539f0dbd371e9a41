"""The recipe "Go back to 0.1.0" in docs/recipes.md, step by step."""

import pytest

from tests.support.pipelines import succeed
from tests.support.release import released_walferry

TABLES = """
    CREATE TABLE keyed (id int PRIMARY KEY, v text, secret text DEFAULT 'top secret');
    CREATE TABLE keyless (id int, v text);
    ALTER TABLE keyless REPLICA IDENTITY FULL;
    INSERT INTO keyed SELECT generate_series(1, 5), 'first';
    INSERT INTO keyless SELECT generate_series(1, 5), 'first'"""


def change(db, key):
    for table in ("keyed", "keyless"):
        db.execute(f"""
            DELETE FROM {table} WHERE id = {key};
            UPDATE {table} SET v = 'after {key}' WHERE id = 5;
            INSERT INTO {table} (id) VALUES (-{key})""")


@pytest.mark.extended
@pytest.mark.parametrize("snapshot", ["initial", "never"])
def test_the_release_starts_afresh_and_consumers_end_up_with_the_right_rows(pipeline, db, snapshot):
    db.execute(TABLES)
    pipeline.publish()
    pipeline.configure(consumer_metadata="true", exclude_columns="public.keyed.secret", topic_partitions=2)
    pipeline.start()
    change(db, 1)
    db.execute("ALTER TABLE keyed RENAME secret TO renamed")

    succeed(pipeline, "status", "--wait-drained")
    assert pipeline.daemon.stop() == 0
    change(db, 2)

    succeed(pipeline, "drop", "--yes")
    change(db, 3)

    pipeline.configure(consumer_metadata=None, exclude_columns="public.keyed.renamed")

    pipeline.program = released_walferry()
    pipeline.start(snapshot=snapshot)
    if snapshot == "never":
        succeed(pipeline, "snapshot", "public.keyed", "public.keyless", "--wait")
    change(db, 4)

    pipeline.assert_mirrors("keyed", columns=["id", "v"])
    pipeline.assert_mirrors("keyless")
    assert not any(b"top secret" in (record.raw_value or b"") for record in pipeline.records("keyed"))
