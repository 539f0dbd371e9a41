"""The least-privileged role of deploy/role.sql, and the Compose file's database that is made with it."""

import secrets

from tests.support.tools import run


def psql(db, script, **variables):
    assignments = [f"--set={name}={value}" for name, value in variables.items()]
    run(db.server.bin / "psql", "--no-psqlrc", db.url, *assignments, f"--file={script}")


def test_the_role_can_copy_stream_and_read_again_and_has_no_other_right(pipeline):
    db, role = pipeline.db, pipeline.name
    db.execute(f"""
        REVOKE ALL ON DATABASE {db.name} FROM PUBLIC;
        CREATE SCHEMA "Sales";
        CREATE TABLE "Sales".parted (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE "Sales".leaf PARTITION OF "Sales".parted DEFAULT;
        INSERT INTO "Sales".parted VALUES (1);
        CREATE TABLE t (id int PRIMARY KEY, v text, large text);
        CREATE TABLE private (id int PRIMARY KEY);
    """)
    db.execute("INSERT INTO t VALUES (1, 'copied', %s)", [secrets.token_hex(10_000)])
    psql(db, "deploy/role.sql", name=role, tables='t, "Sales".parted')

    pipeline.start(postgres_url=db.url.replace("postgres@", f"{role}@"))
    db.execute("""UPDATE t SET v = 'streamed'; INSERT INTO "Sales".parted VALUES (2)""")
    pipeline.assert_mirrors("t")
    pipeline.assert_mirrors('"Sales".parted', topic=pipeline.topic("Sales.parted"))
    granted = "SELECT table_name, privilege_type FROM information_schema.table_privileges WHERE grantee = %s"
    assert sorted(db.rows(granted, [role])) == [("leaf", "SELECT"), ("parted", "SELECT"), ("t", "SELECT")]


def test_the_compose_files_database_is_ready_for_the_daemon(pipeline):
    db, role = pipeline.db, pipeline.name
    psql(db, "deploy/postgres/shop.sql", name=role)
    pipeline.start(postgres_url=db.url.replace("postgres@", f"{role}@"))
    pipeline.assert_mirrors("orders")
    assert len(pipeline.records("orders")) == 100
