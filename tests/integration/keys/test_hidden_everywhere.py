"""Through a real daemon and its commands: a marked value reaches no topic, no log and no terminal."""

import random

import pytest

from tests.integration.keys.random_ddl import CLEAR, HIDINGS, MARK, Migrations
from tests.integration.keys.tables import LONG
from tests.support.pipelines import away, succeed


def everything_published(pipeline):
    topics = [topic for topic in pipeline.kafka.topics() if topic.startswith(pipeline.name)]
    records = [record for topic in topics for record in pipeline.kafka.scan(topic)]
    logs = [daemon.output for daemon in pipeline.daemons]
    return str([(each.raw_key, each.raw_value, each.headers) for each in records] + logs)


def printed(pipeline, *arguments, **settings):
    done = pipeline.command(*arguments, **settings)
    assert done.returncode in (0, 1), done.stderr  # `verify` may find that the topics are behind
    return done.stdout + done.stderr


def test_dropping_a_hidden_column_stops_nothing_and_removing_its_pattern_leaks_nothing(db, pipeline):
    db.execute("CREATE TABLE users (id int PRIMARY KEY, ssn text, name text); INSERT INTO users VALUES (1)")
    pipeline.publish()
    pipeline.start(exclude_columns="public.users.ssn").stop()
    db.execute(f"UPDATE users SET ssn = '{MARK}', name = 'Ann'; ALTER TABLE users DROP ssn")

    peeked = succeed(pipeline, "peek")
    pipeline.start()

    pipeline.assert_mirrors("users")
    assert "Ann" in peeked
    assert MARK not in peeked + everything_published(pipeline)


@pytest.mark.extended
def test_a_rename_a_copy_and_a_log_of_rows_stay_hidden_while_running_and_after_a_reset(db, pipeline):
    db.execute("CREATE TABLE users (id int PRIMARY KEY, ssn text, name text)")
    pipeline.configure(exclude_columns="public.users.ssn")
    pipeline.publish()
    daemon = pipeline.start()

    db.execute(f"INSERT INTO users VALUES (1, '{MARK}', 'Ann')")
    db.execute("CREATE TABLE users_new AS TABLE users; ALTER TABLE users_new ADD PRIMARY KEY (id)")
    db.execute("CREATE TABLE log AS SELECT id, users AS row FROM users; ALTER TABLE log ADD PRIMARY KEY (id)")
    db.execute("ALTER TABLE users_new RENAME ssn TO tax_id; UPDATE users_new SET name = 'Anne'")
    db.execute(
        """CREATE TABLE hasty AS TABLE users; ALTER TABLE hasty ADD PRIMARY KEY (id);
           ALTER TABLE hasty RENAME ssn TO code"""
    )
    daemon.wait_log("public.hasty.code is hidden like public.users.ssn")
    daemon.wait_log("public.users_new.tax_id is hidden like public.users.ssn")
    pipeline.assert_mirrors("users_new", columns=["id", "name"])
    daemon.stop()
    succeed(pipeline, "reset", "--yes")
    pipeline.start()

    pipeline.assert_mirrors("users_new", columns=["id", "name"])
    pipeline.assert_mirrors("log", columns=["id"])
    assert MARK not in everything_published(pipeline)


@pytest.mark.extended
@pytest.mark.parametrize("is_running", [True, False])
@pytest.mark.parametrize(
    "given", [{"exclude_columns": "public.staged.ssn"}, {"transforms": "drop ssn in public.staged"}]
)
def test_a_table_that_is_attached_as_a_partition_keeps_its_column_hidden(db, pipeline, given, is_running):
    db.execute(f"""
        CREATE TABLE people (id int PRIMARY KEY, ssn text, name text) PARTITION BY RANGE (id);
        CREATE TABLE people_first PARTITION OF people FOR VALUES FROM (0) TO (10);
        CREATE TABLE staged (id int PRIMARY KEY, name text, ssn text);
        INSERT INTO staged VALUES (11, 'Ann', '{MARK}'), (12, 'Bo', '{MARK}')""")
    pipeline.configure(**given, check_seconds=1)
    pipeline.publish("FOR ALL TABLES WITH (publish_via_partition_root)")
    pipeline.start()
    if not is_running:
        pipeline.daemon.stop()
    db.execute("ALTER TABLE people ATTACH PARTITION staged FOR VALUES FROM (10) TO (20)")
    db.execute("UPDATE people SET name = 'Anne' WHERE id = 11")
    if not is_running:
        pipeline.start()
    pipeline.daemon.wait_log("public.people.ssn is hidden like public.staged.ssn")

    with away(pipeline):
        db.execute(f"INSERT INTO people VALUES (13, '{MARK}', 'Cy')")
    pipeline.assert_mirrors("people", columns=["id", "name"])
    assert MARK not in everything_published(pipeline)


def test_ddl_between_two_looks_that_leaves_the_changes_as_they_looked_leaks_nothing(db, pipeline):
    db.execute("""
        CREATE TABLE users (id int PRIMARY KEY, note text, ssn text);
        CREATE TABLE staged (id int PRIMARY KEY, code text, name text);
        CREATE TABLE people (LIKE staged INCLUDING ALL) PARTITION BY RANGE (id);
        CREATE TABLE people_first PARTITION OF people FOR VALUES FROM (0) TO (10)""")
    pipeline.configure(exclude_columns="public.users.ssn,public.staged.code", check_seconds=300)
    pipeline.publish("FOR ALL TABLES WITH (publish_via_partition_root)")
    daemon = pipeline.start()
    db.execute(f"INSERT INTO users VALUES (1, 'old', '{MARK}'); INSERT INTO people VALUES (1, 'a', 'Ann')")
    daemon.wait_until(lambda: pipeline.records("people"), "the first changes", timeout=15)

    db.execute("""
        ALTER TABLE users DROP note; ALTER TABLE users RENAME ssn TO note; ALTER TABLE users ADD ssn text;
        UPDATE users SET ssn = 'new'""")
    daemon.wait_until(lambda: len(pipeline.records("users")) > 1, "the update", timeout=15)
    passing = f"""
        ALTER TABLE people ATTACH PARTITION staged FOR VALUES FROM (10) TO (20);
        INSERT INTO people VALUES (11, '{MARK}', 'Bo'); ALTER TABLE people DETACH PARTITION staged"""
    with away(pipeline):
        db.execute(passing)
        peeked = succeed(pipeline, "peek")
    daemon.wait_until(lambda: "Bo" in str([it.after for it in pipeline.records("people")]), "Bo", timeout=15)

    assert "Bo" in peeked
    assert MARK not in peeked + everything_published(pipeline)


@pytest.mark.extended
@pytest.mark.parametrize("is_running", [True, False])
def test_a_partition_that_no_look_found_attached_keeps_its_column_hidden(db, pipeline, is_running):
    db.execute("""
        CREATE TABLE users (id int PRIMARY KEY, name text, ssn text) PARTITION BY RANGE (id);
        CREATE TABLE first PARTITION OF users FOR VALUES FROM (0) TO (10)""")
    pipeline.configure(exclude_columns="public.users.ssn")
    pipeline.publish("FOR ALL TABLES WITH (publish_via_partition_root)")
    daemon = pipeline.start()
    pipeline.drain()
    if not is_running:
        daemon.stop()

    db.execute(f"""
        CREATE TABLE part PARTITION OF users FOR VALUES FROM (10) TO (20);
        INSERT INTO users VALUES (11, 'Bo', '{MARK}');
        ALTER TABLE users DETACH PARTITION part; ALTER TABLE part RENAME ssn TO code""")
    if not is_running:
        pipeline.start()

    pipeline.assert_mirrors("part", columns=["id", "name"])
    assert MARK not in everything_published(pipeline)


@pytest.mark.extended
def test_a_large_value_is_not_read_again_from_a_hidden_column_that_took_its_name(db, pipeline):
    db.execute("CREATE TABLE users (id int PRIMARY KEY, n int, note text, ssn text)")
    db.execute(f"INSERT INTO users VALUES (1, 1, {LONG}, '{MARK}')")
    pipeline.publish()
    pipeline.start(exclude_columns="public.users.ssn", check_seconds=300)
    pipeline.drain()

    db.execute("UPDATE users SET n = 2; ALTER TABLE users DROP note; ALTER TABLE users RENAME ssn TO note")

    pipeline.daemon.wait_until(lambda: len(pipeline.records("users")) > 1, "the update", timeout=15)
    assert MARK not in everything_published(pipeline)


@pytest.mark.extended
def test_a_table_that_comes_back_to_the_publication_keeps_its_renamed_column_hidden(db, pipeline):
    db.execute("CREATE TABLE users (id int PRIMARY KEY, ssn text); CREATE TABLE other (id int PRIMARY KEY)")
    pipeline.configure(exclude_columns="public.users.ssn")
    pipeline.publish("FOR TABLE users, other")
    daemon = pipeline.start()
    db.execute(f"ALTER PUBLICATION {pipeline.name} DROP TABLE users")
    daemon.wait_log("no longer published")
    for number in (1, 2):  # the table's state goes with the commit after the stream has passed
        db.execute("INSERT INTO other VALUES (%s)", [number])
        pipeline.drain()

    with away(pipeline):
        db.execute(f"ALTER TABLE users RENAME ssn TO code; INSERT INTO users VALUES (1, '{MARK}')")
        db.execute(f"ALTER PUBLICATION {pipeline.name} ADD TABLE users")

    daemon.wait_until(lambda: pipeline.records("users"), "the copy")
    assert [each.after for each in pipeline.records("users")] == [{"id": 1}]


@pytest.mark.extended
def test_a_copy_that_waits_for_its_grant_across_a_restart_is_still_hidden(db, pipeline):
    role = pipeline.name
    db.execute(
        f"""CREATE TABLE users (id int PRIMARY KEY, ssn text); INSERT INTO users VALUES (1, '{MARK}');
            CREATE ROLE {role} LOGIN REPLICATION; GRANT SELECT ON users TO {role}"""
    )
    pipeline.configure(
        exclude_columns="public.users.ssn", postgres_url=db.url.replace("postgres@", f"{role}@")
    )
    pipeline.publish()
    daemon = pipeline.start()
    db.execute("CREATE TABLE later (LIKE users INCLUDING ALL); INSERT INTO later TABLE users")
    daemon.wait_state("blocked")
    daemon.stop()

    db.execute(f"GRANT SELECT ON later TO {role}")
    pipeline.start()

    pipeline.assert_mirrors("later", columns=["id"])
    assert MARK not in everything_published(pipeline)


@pytest.mark.extended
def test_a_column_that_was_left_out_for_doubt_is_published_once_the_stream_has_passed(db, pipeline):
    db.execute("CREATE TABLE users (id int PRIMARY KEY, ssn text)")
    pipeline.publish()
    daemon = pipeline.start(exclude_columns="public.users.ssn")

    with away(pipeline):
        db.execute(f"ALTER TABLE users RENAME ssn TO code; INSERT INTO users VALUES (1, '{MARK}')")
        db.execute("ALTER TABLE users DROP code, ADD code text; INSERT INTO users VALUES (2, 'new')")

    daemon.wait_until(
        lambda: {"id": 2, "code": "new"} in [each.after for each in pipeline.records("users")], "the value"
    )
    assert MARK not in everything_published(pipeline)


@pytest.mark.extended
def test_a_renamed_key_keeps_its_hash_in_the_topic_and_in_verify(db, pipeline):
    db.execute("CREATE TABLE users (email text PRIMARY KEY, n int)")
    pipeline.configure(hash_columns="public.users.email", hash_key="pepper")
    pipeline.publish()
    pipeline.start().stop()
    db.execute(f"ALTER TABLE users RENAME email TO login; INSERT INTO users VALUES ('{MARK}', 1)")

    verified = printed(pipeline, "verify")
    pipeline.start()
    pipeline.drain()

    assert 'missing, for example {"login":' in verified
    assert {len(each.key["login"]) for each in pipeline.records("users")} == {64}
    assert MARK not in verified + everything_published(pipeline)


def test_doctor_warns_of_a_frameworks_secrets_and_names_the_settings(db, pipeline):
    db.execute(
        """CREATE TABLE auth_user (id int PRIMARY KEY, password varchar(128));
           CREATE TABLE session (session_key varchar(40) PRIMARY KEY)"""
    )
    pipeline.publish()
    said = " ".join(succeed(pipeline, "doctor").split())
    assert (
        "auth_user.password looks like a secret, and is published in clear; add it to WALFERRY_EXCL" in said
    )
    assert (
        "session.session_key looks like a secret, and is published in clear; add it to WALFERRY_HASH" in said
    )


@pytest.mark.extended
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.lengthy
def test_a_marked_value_is_shown_nowhere_whatever_the_migrations_and_restarts(db, pipeline, seed):
    pipeline.configure(**HIDINGS[seed], log_level="debug")
    pipeline.publish()
    choices, shown = random.Random(seed), ""
    with db.connect() as connection:
        migrations = Migrations(connection, seed)
        pipeline.start()
        migrations.write_first_table()
        for _ in range(3):
            for _ in range(choices.randint(2, 5)):
                migrations.step()
            if choices.random() < 0.5:
                pipeline.drain()
            pipeline.daemon.stop()
            for _ in range(choices.randint(2, 5)):
                migrations.step()
            shown += printed(pipeline, "peek", "--limit=1000") + printed(pipeline, "verify")
            pipeline.start()
    pipeline.drain()

    shown += everything_published(pipeline)
    assert CLEAR in shown
    assert MARK not in shown, "\n".join(migrations.log)
