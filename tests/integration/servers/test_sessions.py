"""What a database or a role sets for its sessions changes neither our records nor the code that we run."""

import pytest

from tests.support.pipelines import away, carry, changes, shared_pipeline, succeed

# Each fits its arguments better than PostgreSQL's own, or comes before it on the database's path.
IMPOSTORS = """
    CREATE FUNCTION public.unnest(oid[]) RETURNS SETOF oid LANGUAGE plpgsql
        AS $$ BEGIN RAISE 'an impostor ran'; END $$;
    CREATE FUNCTION public.set_config(text, text, bool) RETURNS text LANGUAGE plpgsql
        AS $$ BEGIN RAISE 'an impostor ran'; END $$;
    CREATE FUNCTION public.hashtextextended(text, int) RETURNS bigint LANGUAGE plpgsql
        AS $$ BEGIN RAISE 'an impostor ran'; END $$;
"""


@pytest.fixture(scope="module")
def running(postgres, kafka):
    with shared_pipeline(postgres, kafka) as pipeline:
        db = pipeline.db
        db.execute(f"CREATE EXTENSION citext; CREATE SCHEMA app; {IMPOSTORS}")
        db.execute(f"ALTER DATABASE {db.name} SET search_path = public, pg_catalog")
        pipeline.publish()
        pipeline.start()
        yield pipeline


@pytest.mark.parametrize("change", ["search_path = app, public", "quote_all_identifiers = on"])
def test_a_key_that_names_an_object_keeps_its_bytes_when_the_database_changes_a_setting(running, change):
    db, name = running.db, change.split()[0]
    table = f"public.by_{name}"
    db.execute(f"CREATE VIEW app.{name} AS SELECT")
    insert = f"INSERT INTO {table} VALUES ('app.{name}', 1)"
    carry(running, f"by_{name}", "id regclass PRIMARY KEY, n int", insert)

    with away(running):
        db.execute(f"ALTER DATABASE {db.name} SET {change}; UPDATE {table} SET n = 2")

    records = changes(running, table)
    assert {key["id"] for _, key, _ in records} == {f"app.{name}"}
    assert records[-1][2]["n"] == 2
    db.execute(f"ALTER DATABASE {db.name} RESET {name}")


def test_a_condition_means_what_it_does_in_psql_and_its_rows_keep_their_keys(running):
    running.db.execute("CREATE FUNCTION is_odd(n int) RETURNS bool LANGUAGE sql AS 'SELECT n % 2 = 1'")
    rows = "('people', 1, 'Ann@x'), ('people', 2, 'Ann@x'), ('people', 3, 'Bob@x')"
    columns = "kind regclass, id int, email citext, PRIMARY KEY (kind, id)"
    carry(running, "people", columns, f"INSERT INTO people VALUES {rows}")
    before = len(changes(running, "people"))

    succeed(running, "snapshot", "people", "--wait", "--where", "email = 'ann@X' AND is_odd(id) -- odd")

    assert [key for _, key, _ in changes(running, "people")[before:]] == [{"kind": "public.people", "id": 1}]
