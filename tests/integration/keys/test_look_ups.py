"""Reading values again by key: after the key's type changed, without a right, and among many partitions."""

import pytest

from tests.integration.keys.tables import LONG, source
from walferry.errors import SetupError
from walferry.postgres.lookup import check_look_ups, look_up


def found(connection, table, *keys):
    encoded = [tuple(part.encode() for part in key.split("|")) for key in keys]
    rows = look_up(connection, table, ["id", "part"][: len(encoded[0])], ["v"], encoded)
    return [(keys[index], values["v"].decode()) for index, values in rows]


@pytest.fixture(scope="module")
def connection(postgres):
    db = postgres.create_database()
    with db.connect() as opened:
        opened.execute(
            """CREATE EXTENSION ltree; CREATE TYPE mood AS ENUM ('calm');
               CREATE DOMAIN positive AS int CHECK (VALUE > 0); CREATE DOMAIN counted AS positive;
               CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root)"""
        )
        yield opened
    db.drop()


@pytest.mark.parametrize(
    ("kind", "held", "refused"),
    [
        ("date", "2024-01-01", "2024-01"),
        ("timestamptz", "2024-01-01 00:00+00", "2024-13-45"),
        ("interval", "1 day", "99999999999 years"),
        ("uuid", "00000000-0000-0000-0000-000000000001", "1"),
        ("int2", "1", "70000"),
        ("bytea", r"\x01", r"\xzz"),
        ("mood", "calm", "angry"),
        ("counted", "1", "-1"),
        ("regclass", "pg_class", "no_such_table"),
        ("regtype", "int4", "no_such_type"),
        ("ltree", "a.b", "a..b"),
        ("int[]", "{1}", "{1"),
    ],
)
@pytest.mark.parametrize("partitioned", [False, True])
def test_keys_that_todays_type_refuses_are_missing_and_the_others_are_found(
    connection, kind, held, refused, partitioned
):
    connection.execute("DROP TABLE IF EXISTS t")
    connection.execute(
        f"CREATE TABLE t (id {kind} PRIMARY KEY, v text) {'PARTITION BY RANGE (id)' * partitioned}"
    )
    if partitioned:
        connection.execute("CREATE TABLE rest PARTITION OF t DEFAULT")
    connection.execute("INSERT INTO t VALUES (%s, 'here')", [held])
    table = source(connection, "t")

    assert found(connection, table, refused, held, refused, refused, held) == [(held, "here")] * 2
    assert found(connection, table, refused) == []


def test_a_key_of_any_characters_finds_its_own_row(connection):
    keys = ["", " ", "null", "NULL", '"', "'", "\\", "\\N", "\\u0041", "A", "%s", "{}", "[", "🫐", "\u2028"]
    keys += [chr(code) for code in (*range(1, 32), 127)]
    connection.execute("CREATE TABLE odd (id text PRIMARY KEY, v text)")
    connection.execute("INSERT INTO odd SELECT id, id FROM unnest(%s::text[]) id", [keys])
    assert found(connection, source(connection, "odd"), *keys) == [(key, key) for key in keys]


def test_a_former_key_whose_type_has_no_equality_finds_no_row(connection):
    connection.execute("CREATE TABLE unequal (id json, v text); INSERT INTO unequal VALUES ('1', 'here')")
    assert found(connection, source(connection, "unequal"), "1", "2") == []


@pytest.mark.versions
@pytest.mark.parametrize(
    ("method", "bound"),
    [
        ("RANGE (id)", "FROM ({n}) TO ({n} + 1)"),
        ("LIST (id)", "IN ({n})"),
        ("HASH (id)", "WITH (MODULUS 20, REMAINDER {n})"),
    ],
)
def test_a_look_up_opens_only_the_partitions_that_can_hold_its_keys(connection, postgres, method, bound):
    connection.execute("DROP TABLE IF EXISTS wide")
    connection.execute(
        f"CREATE TABLE wide (id int, part text, v text, PRIMARY KEY (part, id)) PARTITION BY {method}"
    )
    for n in range(20):
        connection.execute(f"CREATE TABLE wide_{n} PARTITION OF wide FOR VALUES {bound.format(n=n)}")
    connection.execute("INSERT INTO wide SELECT n, 'a', 'v' || n FROM generate_series(0, 19) n")
    table = source(connection, "wide")
    [(others,)] = connection.execute(
        """SELECT array_agg(relid::text) FROM pg_partition_tree('wide')
           WHERE isleaf AND relid::text <> 'wide_0'
             AND relid NOT IN (SELECT tableoid FROM wide WHERE id IN (3, 7))"""
    )

    with postgres.database(connection.info.dbname).connect(autocommit=False) as migration:
        migration.execute(f"LOCK {', '.join(others)}")
        connection.execute("SET lock_timeout = '250ms'")
        assert found(connection, table, "7|a", "3|b", "3|a") == [("7|a", "v7"), ("3|a", "v3")]
        assert found(connection, table, *["3|b"] * 250, "7|a") == [("7|a", "v7")]


@pytest.mark.parametrize("kind", ["closed.mood", "closed.mood[]", "public.over_mood", "closed.ltree"])
def test_a_key_type_in_a_closed_schema_is_found_beforehand_and_the_printed_grant_mends_it(db, kind):
    key = "{calm}" if kind.endswith("[]") else "calm"
    with db.connect() as connection:
        connection.execute(
            f"""CREATE SCHEMA closed; CREATE TYPE closed.mood AS ENUM ('calm');
                CREATE EXTENSION ltree SCHEMA closed; CREATE DOMAIN over_mood AS closed.mood;
                CREATE TABLE t (id {kind} PRIMARY KEY, v text); INSERT INTO t VALUES ('{key}', 'here');
                CREATE TABLE short (id {kind} PRIMARY KEY, n int);
                CREATE PUBLICATION p FOR ALL TABLES;
                CREATE ROLE {db.name}; GRANT SELECT ON t TO {db.name}; SET ROLE {db.name}"""
        )
        tables = [source(connection, "t"), source(connection, "short")]

        [foreseen] = check_look_ups(connection, tables)
        with pytest.raises(SetupError) as met:
            found(connection, tables[0], key)
        assert str(met.value) == str(foreseen)

        db.execute(foreseen.fix.removeprefix("run: "))
        assert list(check_look_ups(connection, tables)) == []
        assert found(connection, tables[0], key) == [(key, "here")]


@pytest.mark.extended
def test_doctor_is_not_ready_while_a_look_up_would_be_refused(db, pipeline):
    role = pipeline.name
    db.execute(
        f"""CREATE SCHEMA closed; CREATE TYPE closed.mood AS ENUM ('calm');
            CREATE TABLE t (id closed.mood PRIMARY KEY, n int, big text);
            INSERT INTO t VALUES ('calm', 0, {LONG});
            CREATE ROLE {role} LOGIN REPLICATION; GRANT SELECT ON t TO {role}"""
    )
    pipeline.publish()

    doctor = pipeline.command("doctor", postgres_url=db.url.replace("postgres@", f"{role}@"))

    assert doctor.returncode == 2
    assert f"GRANT USAGE ON SCHEMA closed TO {role};" in doctor.stdout
