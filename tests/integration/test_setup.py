"""`walferry setup`: after its script, `doctor` is ready and no statement of the application fails."""

import re
import secrets

import psycopg
import pytest
from psycopg.sql import SQL, Identifier

from tests.support.doctor import outcome
from tests.support.setup import printed_script, psql, set_up

pytestmark = pytest.mark.versions

SHOP = """
    CREATE TABLE keyed (id int PRIMARY KEY, v int);
    CREATE TABLE keyless (id int, v int, twice int GENERATED ALWAYS AS (v * 2) STORED);
    CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE, v int);
    CREATE TABLE indexed (id int NOT NULL UNIQUE, v int);
    CREATE TABLE nullable (id int UNIQUE, v int);
    CREATE TABLE "nothing" (id int PRIMARY KEY, v int); ALTER TABLE "nothing" REPLICA IDENTITY NOTHING;
    CREATE TABLE guarded (id int PRIMARY KEY, v int); ALTER TABLE guarded ENABLE ROW LEVEL SECURITY;
    CREATE TABLE U&"a""b'; $do$ :x \\\\q\\000A-- é\\001B" (id int, v int);
    CREATE SCHEMA "Far Away";
    CREATE TABLE events (id int, v int) PARTITION BY RANGE (id);
    CREATE TABLE events_low PARTITION OF events FOR VALUES FROM (0) TO (9) PARTITION BY RANGE (id);
    CREATE TABLE "Far Away"."Events 1" PARTITION OF events_low DEFAULT;
"""


def write_everywhere(db):
    """The application's INSERT, UPDATE and DELETE, on each of its tables."""
    query = "SELECT schemaname, tablename FROM pg_tables WHERE schemaname !~ '^(pg_|information_schema)'"
    work = "INSERT INTO {0} (id, v) VALUES (1, 1); UPDATE {0} SET v = 2; DELETE FROM {0}"
    with db.connect() as connection:
        for name in connection.execute(query).fetchall():
            connection.execute(SQL(work).format(Identifier(*name)))


def published(db):
    return sorted(name for (name,) in db.rows("SELECT tablename FROM pg_publication_tables"))


def assert_ready(pipeline):
    code, said = outcome(pipeline, "doctor")
    assert (code, "no replica identity" in said) == (0, False), said
    return said


@pytest.mark.parametrize("tables", [(), ("public.*",)], ids=["everything", "a schema"])
def test_awkward_tables_are_prepared_and_later_partitions_can_be_read(pipeline, tables):
    db = pipeline.db
    db.execute(SHOP)
    script = set_up(pipeline, *tables)

    assert script.replace("\n", "").isprintable()
    assert "PASSWORD" not in script
    assert "public.indexed REPLICA IDENTITY USING INDEX" in script
    assert ("takes in later tables" in script) == (not tables or db.server.major >= 15)
    assert len(published(db)) == 9
    write_everywhere(db)
    db.execute("""
        CREATE TABLE events_high PARTITION OF events FOR VALUES FROM (9) TO (99);
        ALTER TABLE events_high REPLICA IDENTITY FULL
    """)
    assert_ready(pipeline)


def test_the_role_can_copy_stream_and_read_again_and_has_no_other_right(pipeline):
    db, role = pipeline.db, pipeline.name
    db.execute(f"""
        REVOKE ALL ON DATABASE {db.name} FROM PUBLIC;
        CREATE SCHEMA "Sales";
        CREATE TABLE "Sales".parted (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE "Sales".leaf PARTITION OF "Sales".parted DEFAULT;
        INSERT INTO "Sales".parted VALUES (1);
        CREATE TABLE t (id int PRIMARY KEY, v text, large text);
    """)
    db.execute("INSERT INTO t VALUES (1, 'copied', %s)", [secrets.token_hex(10_000)])
    set_up(pipeline, "t")
    set_up(pipeline, "Sales.parted")
    db.execute("CREATE TABLE private (id int)")
    set_up(pipeline)  # with no name, it adds nothing to a publication that exists

    pipeline.start()
    db.execute("""UPDATE t SET v = 'streamed'; INSERT INTO "Sales".parted VALUES (2)""")
    pipeline.assert_mirrors("t")
    pipeline.assert_mirrors('"Sales".parted', topic=pipeline.topic("Sales.parted"))
    granted = "SELECT table_name, privilege_type FROM information_schema.table_privileges WHERE grantee = %s"
    assert sorted(db.rows(granted, [role])) == [("leaf", "SELECT"), ("parted", "SELECT"), ("t", "SELECT")]


def test_an_excluded_table_and_one_that_no_identity_suits_stay_out_of_the_publication(pipeline):
    db = pipeline.db
    db.execute(SHOP)
    if db.server.major >= 18:
        db.execute("CREATE TABLE computed (id int, v int, w int GENERATED ALWAYS AS (v + 1) VIRTUAL)")
    role = f'{pipeline.name} "The\' $do$ Role"'
    script = set_up(pipeline, "--role", role, exclude_tables="keyless,events")

    assert ("public.computed is left out" in script) == (db.server.major >= 18)
    assert {"keyless", "events", "Events 1", "computed"}.isdisjoint(published(db))
    assert db.value("SELECT has_table_privilege(%s, 'keyed', 'SELECT')", [role])
    write_everywhere(db)


def test_a_keyless_table_that_appears_before_the_script_is_run_stops_it(pipeline):
    db = pipeline.db
    script = printed_script(pipeline)
    assert db.rows("SELECT FROM pg_roles WHERE rolname = %s", [pipeline.name]) == []
    db.execute(
        "CREATE TABLE p (id int, v int) PARTITION BY LIST (id); CREATE TABLE late PARTITION OF p DEFAULT"
    )

    done = psql(db, script)
    assert (done.returncode, "table late has no replica identity" in done.stderr) == (3, True), done.stderr
    write_everywhere(db)


def test_names_that_match_nothing_give_no_script(pipeline):
    pipeline.db.execute("CREATE TABLE orders (id int PRIMARY KEY)")
    for argument, advice in (("odrers", "as in public.orders"), ("", "list of tables is empty")):
        done = pipeline.command("setup", argument)
        assert (done.returncode, done.stdout, advice in done.stderr) == (2, "", True), done.stderr


def test_the_applications_role_gets_no_rights_for_having_the_pipelines_name(pipeline):
    db, role = pipeline.db, pipeline.name
    db.execute(f"{SHOP}; CREATE ROLE {role} LOGIN; GRANT UPDATE ON keyed TO PUBLIC")
    assert "BYPASSRLS" in printed_script(pipeline)

    db.execute(f"GRANT INSERT ON guarded TO {role}")
    done = pipeline.command("setup")
    assert (done.returncode, done.stdout, "--role" in done.stderr) == (2, "", True), done.stderr
    assert "BYPASSRLS" in printed_script(pipeline, "--role", role)


def test_on_rds_an_administrator_grants_its_role_in_each_of_two_databases(own_postgres, kafka, own_pipeline):
    server = own_postgres()
    server.admin.execute("""
        CREATE ROLE rds_replication; CREATE ROLE app; CREATE ROLE master LOGIN CREATEROLE;
        GRANT rds_replication TO master WITH ADMIN OPTION
    """)
    for is_first in (True, False):
        db = server.create_database("OWNER master")
        db.execute("GRANT CREATE ON SCHEMA public TO app; SET ROLE app; CREATE TABLE t (id int, v int)")
        pipeline = own_pipeline(db, kafka, "cdc")
        if is_first:
            script = printed_script(pipeline, user="master").replace("\n-- ", " ")
            db.execute(re.search(r"GRANT app TO master;", script)[0])
        set_up(pipeline, user="master")
        assert published(db) == ["t"]
        write_everywhere(db)
    rights = (
        "SELECT pg_has_role('cdc', 'rds_replication', 'USAGE'), has_table_privilege('cdc', 't', 'SELECT')"
    )
    assert db.rows(rights) == [(True, True)]


@pytest.mark.extended
def test_doctor_gives_500_tables_one_fix_for_each_problem_and_is_ready_after_the_script(pipeline):
    db, role = pipeline.db, pipeline.name
    tables = (f"CREATE TABLE s.t{n} (id int {'PRIMARY KEY' if n % 25 else ''}, v int);" for n in range(500))
    db.execute(f"CREATE ROLE {role} LOGIN REPLICATION; CREATE SCHEMA s; {''.join(tables)}")
    url = db.url.replace("postgres@", f"{role}@")

    code, said = outcome(pipeline, "doctor", postgres_url=url, tables="s.*")
    assert code == 2
    assert "may not read 500 tables" in said
    assert "20 tables, such as s.t0, have no replica identity" in said
    assert len(said.splitlines()) < 100, said

    set_up(pipeline, "s.*")
    assert_ready(pipeline)
    write_everywhere(db)


def test_doctors_fixes_reach_partitions_and_excluded_tables(pipeline):
    db = pipeline.db
    db.execute(SHOP)
    pipeline.publish("FOR TABLE events, nullable, keyless WITH (publish_via_partition_root)")
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
        write_everywhere(db)

    _, said = outcome(pipeline, "doctor", exclude_tables="nullable,keyless")
    db.execute("".join(re.findall(r"add a primary key, or run: (.*)", said)))
    write_everywhere(db)
    assert_ready(pipeline)


def test_doctor_names_the_grants_of_partitions_before_the_publication_exists(pipeline):
    db, role = pipeline.db, pipeline.name
    db.execute(f"{SHOP}; CREATE ROLE {role} LOGIN REPLICATION")
    _, said = outcome(
        pipeline, "doctor", postgres_url=db.url.replace("postgres@", f"{role}@"), tables="events"
    )
    assert f'GRANT SELECT ON "Far Away"."Events 1" TO {role};' in said


def test_a_publication_that_the_daemon_makes_sends_the_generated_column_of_an_identity(pipeline):
    pipeline.db.execute(f"{SHOP}; ALTER TABLE keyless REPLICA IDENTITY FULL")
    pipeline.start(tables="keyless")
    write_everywhere(pipeline.db)
