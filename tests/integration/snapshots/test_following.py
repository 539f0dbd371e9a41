"""Changes to the publication and to its tables that the stream does not announce."""

import pytest

from tests.support.copies import awaiting, create, events, ids, new_records, publish


def partitioned(live, name, *, key):
    """With `{name}_0` and `{name}_1`, of ten rows each."""
    live.db.execute(f"CREATE TABLE {name} (id int {'PRIMARY KEY' * key}, v text) PARTITION BY RANGE (id)")
    live.db.execute(f"ALTER TABLE {name} REPLICA IDENTITY {'DEFAULT' if key else 'FULL'}")
    for number in (0, 1):
        live.db.execute(filled_partition(name, number, key=key))
    publish(live, name)


def filled_partition(root, number, *, key):
    leaf, low = f"{root}_{number}", number * 10
    return f"""
        CREATE TABLE {leaf} (LIKE {root} INCLUDING ALL);
        ALTER TABLE {leaf} REPLICA IDENTITY {"DEFAULT" if key else "FULL"};
        INSERT INTO {leaf} SELECT generate_series({low}, {low + 9}), 'old';
        ALTER TABLE {root} ATTACH PARTITION {leaf} FOR VALUES FROM ({low}) TO ({low + 10})
    """


def republish(live, table, details="", between=""):
    """In one transaction, so that the daemon never sees the table unpublished."""
    alter = f"ALTER PUBLICATION {live.name}"
    with awaiting(live, "swept a table", table):
        live.db.execute(f"{alter} DROP TABLE {table}; {between}; {alter} ADD TABLE {table} {details}")


def test_a_table_published_under_an_open_writer_gets_that_writers_rows_too(live, name):
    create(live.db, name, 100)
    with live.db.connect(autocommit=False) as writer:
        writer.execute(f"INSERT INTO {name} VALUES (101, 0, 'before it was published')")
        live.db.execute(f"ALTER PUBLICATION {live.name} ADD TABLE {name}")
        [waiting] = live.daemon.wait_until(lambda: events(live, "waits for open", name), "the log")
        assert waiting["transactions"] == [f"pid {writer.info.backend_pid}"]

        create(live.db, f"{name}_other", 10)
        live.db.execute(f"ALTER PUBLICATION {live.name} ADD TABLE {name}_other")
        live.daemon.wait_until(lambda: events(live, "copied a table", f"{name}_other"), "the other table")
        writer.execute(f"INSERT INTO {name} VALUES (102, 0, 'after')")
    live.assert_mirrors(name)


def test_a_table_dropped_and_created_again_is_copied_and_loses_its_old_keys(live, t):
    with awaiting(live, "no longer published", t):
        live.db.execute(f"DROP TABLE {t}")
    assert len(live.records(t)) == 100
    create(live.db, t, 5)
    publish(live, t)
    live.assert_mirrors(t)


def test_changes_while_a_table_was_out_of_the_publication_are_put_right(live, t):
    with awaiting(live, "no longer published", t):
        live.db.execute(f"ALTER PUBLICATION {live.name} DROP TABLE {t}")
    live.db.execute(f"DELETE FROM {t} WHERE id = 1; UPDATE {t} SET n = 1 WHERE id = 2")
    publish(live, t)
    live.assert_mirrors(t)


def test_an_absence_from_the_publication_too_short_to_be_seen_is_put_right_too(live, t):
    republish(live, t, between=f"DELETE FROM {t} WHERE id = 1; UPDATE {t} SET n = 1 WHERE id = 2")
    live.assert_mirrors(t)


def test_a_changed_row_filter_or_column_list_is_applied_to_the_topic(live, t):
    republish(live, t, "WHERE (id <= 10)")
    live.assert_mirrors(t, where="id <= 10")
    republish(live, t, "(id, v) WHERE (id > 5)")
    live.assert_mirrors(t, columns=["id", "v"], where="id > 5")


def test_a_new_primary_key_moves_every_row_to_its_new_key(live, t):
    with awaiting(live, "swept a table", t):
        live.db.execute(f"ALTER TABLE {t} DROP CONSTRAINT {t}_pkey, ADD PRIMARY KEY (v)")
    live.assert_mirrors(t)
    assert {tuple(record.key) for record in live.records(t) if record.value is None} == {("id",)}


def test_settings_that_change_a_keys_bytes_move_the_rows_of_those_tables_alone(pipeline, db):
    db.execute("""
        CREATE TABLE plain (id int PRIMARY KEY); INSERT INTO plain VALUES (1);
        CREATE TABLE priced (id numeric(4, 1) PRIMARY KEY); INSERT INTO priced VALUES (1.5);
        CREATE TABLE hashed (id int PRIMARY KEY); INSERT INTO hashed VALUES (1)
    """)
    pipeline.publish()
    pipeline.configure(hash_columns="public.hashed.id")
    assert pipeline.start(hash_key="the first secret of two").stop() == 0
    pipeline.start(hash_key="the second secret of two", decimal_mode="double")
    pipeline.drain()
    assert [record.op for record in pipeline.records("plain")] == ["r"]
    for name in ("priced", "hashed"):
        records = pipeline.records(name)
        latest = {record.raw_key: record.op for record in records}
        assert latest.pop(records[0].raw_key) is None
        assert list(latest.values()) == ["r"]


def test_a_column_added_with_a_default_has_each_row_published_once_more(live, t):
    with new_records(live, t) as records, awaiting(live, "copied a table", t):
        live.db.execute(f"ALTER TABLE {t} ADD w int DEFAULT 7")
    assert ids(records, "r") == list(range(1, 101))
    assert events(live, "copying a table again", t)[0]["why"] == "column w was added with a value"
    live.assert_mirrors(t)


def test_an_attached_partition_is_copied_alone(live, name):
    partitioned(live, name, key=True)
    with new_records(live, name) as records, awaiting(live, "copied a table", name):
        live.db.execute(filled_partition(name, 2, key=True))
    assert ids(records, "r") == list(range(20, 30))
    live.assert_mirrors(name)


@pytest.mark.parametrize(
    "removal", ["ALTER TABLE {0} DETACH PARTITION {0}_0", "DROP TABLE {0}_0", "TRUNCATE {0}_0"]
)
def test_the_rows_that_go_with_a_partition_are_swept(live, name, removal):
    partitioned(live, name, key=True)
    with new_records(live, name) as records, awaiting(live, "swept a table", name):
        live.db.execute(f"UPDATE {name} SET v = 'last' WHERE id = 0")
        live.db.execute(removal.format(name))
    assert ids(records, "d") == list(range(10))
    assert ids(records, "r") == []
    live.assert_mirrors(name)


@pytest.mark.extended
def test_a_keyless_table_is_copied_again_only_for_partitions_that_bring_or_take_rows(live, name):
    partitioned(live, name, key=False)
    with new_records(live, name) as records, awaiting(live, "copied a table", name):
        live.db.execute(f"CREATE TABLE {name}_empty PARTITION OF {name} FOR VALUES FROM (90) TO (100)")
    assert records == []
    for change in (filled_partition(name, 2, key=False), f"DROP TABLE {name}_0"):
        with awaiting(live, "copied a table", name):
            live.db.execute(change)
        live.assert_mirrors(name)


def test_a_lock_on_a_filtered_table_does_not_stop_the_stream(live, t):
    create(live.db, f"{t}_locked", 10)
    publish(live, f"{t}_locked", "WHERE (id > 0)")
    with live.db.connect(autocommit=False) as migration:
        migration.execute(f"LOCK TABLE {t}_locked")
        # After this, every table is read again, and reading a row filter needs its table's lock.
        live.db.execute(f"ALTER PUBLICATION {live.name} SET (publish = 'insert, update, delete, truncate')")
        live.db.execute(
            f"ALTER TABLE {t} ALTER n SET DEFAULT 1; INSERT INTO {t} VALUES (101, 0, 'meanwhile')"
        )
        live.daemon.wait_until(lambda: 101 in ids(live.records(t), "c"), "the other table's row")
    live.assert_mirrors(t)
    assert not live.daemon.logs("retrying")
