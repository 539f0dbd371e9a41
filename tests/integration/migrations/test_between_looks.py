"""What is done to a table between two looks at the catalog, and leaves little or nothing there to see."""

import pytest

from tests.support.copies import events, new_records
from tests.support.pipelines import away, carry, shared_pipeline, succeed
from tests.support.postgres import MAJOR

KEYED = "id int PRIMARY KEY, n int"
UNLOGGED_SPELL = "ALTER TABLE {t} SET UNLOGGED; INSERT INTO {t} VALUES (7, 7); ALTER TABLE {t} SET LOGGED"


@pytest.fixture(scope="module")
def live(postgres, kafka):
    with shared_pipeline(postgres, kafka, topic_partitions=1, exclude_tables="*.unwanted") as pipeline:
        pipeline.db.execute("CREATE TYPE mood AS ENUM ('up'); CREATE TABLE unwanted ()")
        pipeline.publish("FOR ALL TABLES WITH (publish_via_partition_root)")
        pipeline.start()
        pipeline.db.execute("DROP TABLE unwanted")
        yield pipeline


def filled(pipeline, table, columns=KEYED):
    full = [] if "KEY" in columns else [f"ALTER TABLE {table} REPLICA IDENTITY FULL"]
    carry(pipeline, table, columns, *full, f"INSERT INTO {table} SELECT n, n FROM generate_series(1, 3) n")
    pipeline.drain()


def look(pipeline):
    """Waits until the daemon has seen the catalog as it is now, and has done what that calls for."""
    return pipeline.command("status", "--wait-drained")


@pytest.mark.parametrize("alias", ["unwanted", "wanted"])
def test_changes_under_a_name_that_was_taken_back_reach_the_tables_own_topic(live, alias):
    table = f"once_{alias}"
    filled(live, table)
    with new_records(live, table) as records:
        live.db.execute(f"""
            ALTER TABLE {table} RENAME TO {alias}; UPDATE {alias} SET n = 0 WHERE id = 1;
            DELETE FROM {alias} WHERE id = 2; ALTER TABLE {alias} RENAME TO {table}""")
        live.drain()
    assert [(record.op, record.key["id"]) for record in records] == [("u", 1), ("d", 2), (None, 2)]
    assert live.topic(alias) not in live.kafka.topics()


def test_changes_under_an_excluded_name_are_not_published_before_or_after_a_table_is_carried(live):
    with away(live):
        live.db.execute(f"""
            CREATE TABLE unwanted ({KEYED}); INSERT INTO unwanted VALUES (1, 1); UPDATE unwanted SET n = 2;
            ALTER TABLE unwanted RENAME TO admitted""")
    live.daemon.wait_until(lambda: events(live, "copied a table", "admitted"), "the copy")
    live.drain()
    live.db.execute("ALTER TABLE admitted RENAME TO unwanted; UPDATE unwanted SET n = 3")
    live.drain()
    live.db.execute("DROP TABLE unwanted")
    assert [(record.op, record.after["n"]) for record in live.records("admitted")] == [("r", 2)]


@pytest.mark.parametrize(
    ("table", "key", "value", "migration"),
    [
        ("relabelled", "mood", "'up'", "ALTER TYPE mood RENAME VALUE 'up' TO 'high'"),
        ("renumbered", "int", "1", "ALTER TABLE renumbered ALTER id TYPE int USING id + 5"),
    ],
)
def test_a_table_whose_keys_change_before_its_first_look_keeps_no_old_key(live, table, key, value, migration):
    carry(live, table, f"id {key} PRIMARY KEY", f"INSERT INTO {table} VALUES ({value})", migration)
    live.assert_mirrors(table)


@pytest.mark.versions
def test_a_truncate_accounts_for_a_keyless_tables_new_file_only_if_no_unlogged_spell_followed(live):
    spells = {
        "at_once": [f"TRUNCATE {{t}}; {UNLOGGED_SPELL}"],
        "in_turn": ["TRUNCATE {t}", UNLOGGED_SPELL, "GRANT SELECT ON {t} TO PUBLIC"],
    }
    harmless = {
        "only": ["INSERT INTO {t} VALUES (4, 4); TRUNCATE {t}; INSERT INTO {t} VALUES (5, 5)"],
        "last": [UNLOGGED_SPELL, "TRUNCATE {t}"],
    }
    tables = {
        f"{name}_{kind}": each for name, each in (spells | harmless).items() for kind in ("int", "text")
    }
    tables["late_text"] = [
        "INSERT INTO {t} VALUES (4, 4);" * 20 + "TRUNCATE {t}",
        "GRANT ALL ON {t} TO PUBLIC",
    ]
    for table in tables:
        filled(live, table, f"id int, n {table.split('_')[-1]}")
    with away(live):
        for table, statements in tables.items():
            for statement in statements:
                live.db.execute(statement.format(t=table))
    look(live)
    stale = {table for table in tables if events(live, "which is stale", table)}
    for table in tables.keys() - stale:
        live.assert_mirrors(table)
    live.db.execute(f"DROP TABLE {', '.join(tables)}")
    assert stale == {"at_once_int", "at_once_text", "in_turn_int", "in_turn_text"}


def test_a_table_that_is_truncated_again_and_again_gets_its_deletes_meanwhile(live):
    filled(live, "emptied")
    live.db.execute("VACUUM FULL emptied")
    live.daemon.wait_until(lambda: events(live, "comparing a table", "emptied"), "a look at its new file")

    def truncates_until_swept():
        live.db.execute("TRUNCATE emptied; SELECT pg_sleep(0.5)")
        return live.daemon.metric("walferry_records_total", table="public.emptied", op="d") >= 3

    # A migration's remedy would wait for as long as this goes on, up to a minute.
    live.daemon.wait_until(truncates_until_swept, "the deletes", 30)


@pytest.mark.extended
@pytest.mark.versions
def test_tables_that_take_each_others_names_in_quick_succession_end_equal(live):
    with live.db.connect() as connection:
        for turn in range(40):
            connection.execute("DROP TABLE IF EXISTS keyless, keyed")
            connection.execute(
                "CREATE TABLE keyless (id int, n int); ALTER TABLE keyless REPLICA IDENTITY FULL"
            )
            connection.execute(f"CREATE TABLE keyed ({KEYED})")
            for table in ("keyless", "keyed") * 3:
                connection.execute(f"INSERT INTO {table} SELECT {turn * 10} + count(*), 0 FROM {table}")
                connection.execute(f"SELECT pg_sleep({turn % 5 * 0.008})")
    assert look(live).returncode == 0
    live.assert_mirrors("keyless")
    live.assert_mirrors("keyed")


@pytest.mark.extended
@pytest.mark.versions
def test_a_generated_column_that_is_not_sent_is_named_with_its_fix(pipeline, db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) STORED)")
    db.execute("INSERT INTO t VALUES (1), (2)")
    pipeline.publish()
    daemon = pipeline.start()
    fix = f'ALTER PUBLICATION "{pipeline.name}" SET (publish_generated_columns = stored);'
    [logged] = daemon.logs("generated column public.t.twice is not published")
    assert (fix in logged["fix"]) == (MAJOR >= 18)
    for command in ("doctor", "verify"):
        shown = " ".join(succeed(pipeline, command).split())
        assert logged["event"] in shown
        assert logged["fix"] in shown
    if MAJOR >= 18:
        db.execute(fix)
        assert look(pipeline).returncode == 0
        pipeline.assert_mirrors("t")
        assert not daemon.logs("history is lost")


@pytest.mark.versions
def test_changes_that_postgres_did_not_send_are_made_up_for_and_their_loss_is_said(pipeline, db):
    db.execute(f"""
        CREATE SCHEMA elsewhere; CREATE TABLE moved ({KEYED}); CREATE TABLE calm ({KEYED});
        CREATE TABLE keyless (id int, n int); ALTER TABLE keyless REPLICA IDENTITY FULL;
        INSERT INTO moved VALUES (1, 1), (2, 2); INSERT INTO keyless TABLE moved""")
    pipeline.publish("FOR TABLES IN SCHEMA public" if MAJOR >= 15 else "FOR ALL TABLES")
    daemon = pipeline.start(consumer_metadata=True, topic_partitions=1)
    db.execute("GRANT SELECT ON calm TO PUBLIC; CREATE INDEX ON calm (n); ANALYZE calm")
    db.execute("GRANT SELECT ON calm TO PUBLIC")
    for table in ("moved", "keyless"):
        db.execute(f"""
            ALTER TABLE {table} SET SCHEMA elsewhere; UPDATE elsewhere.{table} SET n = 0;
            DELETE FROM elsewhere.{table} WHERE id = 1; ALTER TABLE elsewhere.{table} SET SCHEMA public;
            GRANT SELECT ON {table} TO PUBLIC""")
    assert look(pipeline).returncode == 0
    for table in ("moved", "keyless"):
        pipeline.assert_mirrors(table)
        assert bool(events(pipeline, "history is lost", table)) == (MAJOR >= 15)
    assert not events(pipeline, "comparing a table", "calm")

    if MAJOR >= 18:  # an earlier one refuses to stream past this
        db.execute(f"""
            ALTER PUBLICATION {pipeline.name} RENAME TO other; UPDATE moved SET n = 9;
            ALTER PUBLICATION other RENAME TO {pipeline.name}""")
    else:
        db.execute(
            f"ALTER PUBLICATION {pipeline.name} SET (publish = 'insert'); UPDATE moved SET n = 9;"
            f"ALTER PUBLICATION {pipeline.name} SET (publish = 'insert, update, delete, truncate')"
        )
    db.execute(f"TRUNCATE keyless; {UNLOGGED_SPELL.format(t='keyless')}")
    assert look(pipeline).returncode == 0
    pipeline.assert_mirrors("moved")
    pipeline.assert_mirrors("keyless")
    assert "publication" in events(pipeline, "history is lost", "moved")[-1]["why"]
    assert not daemon.logs("which is stale")


@pytest.mark.extended
def test_a_restart_with_a_setting_that_changes_records_copies_the_tables_that_it_changes(pipeline, db):
    db.execute("""
        CREATE TABLE priced (id int PRIMARY KEY, v numeric); INSERT INTO priced VALUES (1, 1.5);
        CREATE TABLE hidden (id int PRIMARY KEY, v text); INSERT INTO hidden VALUES (1, 'secret');
        CREATE TABLE plain (id int PRIMARY KEY, v text); INSERT INTO plain VALUES (1, 'plain')""")
    pipeline.publish()
    assert pipeline.start(truncate_columns="public.hidden.v=3").stop() == 0
    pipeline.start(mask_columns="public.hidden.v=3", decimal_mode="double")
    pipeline.drain()
    values = {
        name: [each.after["v"] for each in pipeline.records(name)] for name in ("priced", "hidden", "plain")
    }
    assert values == {"priced": ["1.5", 1.5], "hidden": ["sec", "***"], "plain": ["plain"]}
