"""What is said of a key that cannot be trusted, and of rows that PostgreSQL does not send."""

import pytest

from tests.integration.keys.tables import printed_sql, settings, source
from tests.support.postgres import MAJOR
from walferry.errors import SetupError
from walferry.postgres.table_checks import left_out
from walferry.records import Planner
from walferry.replication.publications import copy_plan

VIA_ROOT = "WITH (publish_via_partition_root)"


@pytest.fixture(scope="module")
def module_db(postgres):
    db = postgres.create_database()
    yield db
    db.drop()


@pytest.fixture
def connection(module_db):
    with module_db.connect() as opened:
        opened.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public; DROP PUBLICATION IF EXISTS p")
        yield opened


def plan(connection, **given):
    return Planner(settings(**given), "db", None).plan(source(connection, "t").table)


def said(connection, **given):
    return list(left_out(connection, settings(**given), ["p"]))


ROOT = "CREATE TABLE t (id int NOT NULL, d int NOT NULL, code text NOT NULL{}) PARTITION BY LIST (d);"
LEAF = 'CREATE TABLE "Leaf 1" PARTITION OF t FOR VALUES IN (1);'
BY_ID = 'CREATE UNIQUE INDEX by_id ON "Leaf 1" (id); ALTER TABLE "Leaf 1" REPLICA IDENTITY USING INDEX by_id;'
OWN_KEY = 'ALTER TABLE "Leaf 1" ADD PRIMARY KEY (id);'
FULL = "ALTER TABLE t REPLICA IDENTITY FULL;"
KEYED, KEYLESS = ROOT.format(", PRIMARY KEY (id, d)"), ROOT.format("")
TWO_LEVELS = """CREATE TABLE branch PARTITION OF t DEFAULT PARTITION BY LIST (id);
                CREATE TABLE "Leaf 1" (code text NOT NULL, d int NOT NULL, id int NOT NULL);
                ALTER TABLE branch ATTACH PARTITION "Leaf 1" DEFAULT;"""


@pytest.mark.parametrize(
    ("tables", "chosen", "missing"),
    [
        (KEYED + LEAF + BY_ID, "", "d"),
        (KEYED + TWO_LEVELS + BY_ID, "", "d"),
        (KEYED + LEAF + FULL, "public.t=code", "code"),
        (KEYLESS + LEAF + OWN_KEY, "public.t=id+code", "code"),
    ],
)
def test_a_partition_whose_deletes_lack_the_key_is_refused_until_the_fix_is_run(
    connection, tables, chosen, missing
):
    connection.execute(f"{tables} CREATE PUBLICATION p FOR ALL TABLES {VIA_ROOT}")

    with pytest.raises(SetupError, match=f'partition public."Leaf 1" do not carry {missing},') as refusal:
        plan(connection, key_columns=chosen)

    connection.execute(printed_sql(refusal.value.fix))
    assert missing in plan(connection, key_columns=chosen).key


@pytest.mark.parametrize(
    ("tables", "options", "given"),
    [
        (KEYED + LEAF, "", {}),
        (KEYED + LEAF + FULL, "", {}),
        (KEYED + LEAF + 'ALTER TABLE "Leaf 1" REPLICA IDENTITY FULL;', "", {}),
        (KEYED + LEAF + 'ALTER TABLE "Leaf 1" REPLICA IDENTITY NOTHING;', "", {}),
        (KEYED + LEAF + BY_ID, ", publish = 'insert'", {}),
        (KEYED + LEAF + BY_ID, "", {"skip_operations": "update,delete"}),
        (KEYLESS + LEAF + OWN_KEY, "", {}),
    ],
)
def test_partitions_that_cannot_make_the_topic_wrong_get_no_word(connection, tables, options, given):
    connection.execute(
        f"{tables} CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root{options})"
    )
    assert plan(connection, **given).warnings == ()


def test_a_keyless_table_whose_partition_sends_part_of_the_old_row_is_warned_of(connection):
    connection.execute(f"{KEYLESS + LEAF + OWN_KEY + FULL} CREATE PUBLICATION p FOR ALL TABLES {VIA_ROOT}")
    [warning] = plan(connection).warnings
    connection.execute(printed_sql(warning))
    assert plan(connection).warnings == ()


@pytest.mark.parametrize(
    ("columns", "index", "may_repeat"),
    [
        ("a int PRIMARY KEY DEFERRABLE, b int", "", True),
        ("a int NOT NULL UNIQUE DEFERRABLE INITIALLY DEFERRED, b int PRIMARY KEY", "", True),
        ("a int NOT NULL, b int", "", True),
        ("a int UNIQUE, b int", "", True),
        ("a int, b int, PRIMARY KEY (a, b)", "", True),
        ("a int NOT NULL, b int", "CREATE UNIQUE INDEX ON t (a) WHERE b > 0;", True),
        ("a int NOT NULL UNIQUE, b int", "", False),
        ("a int NOT NULL, b int", "CREATE UNIQUE INDEX ON t (a) INCLUDE (b);", False),
        ("a int PRIMARY KEY DEFERRABLE, b int", "CREATE UNIQUE INDEX ON t (a);", False),
        ("a int PRIMARY KEY, b int", "", False),
    ],
)
def test_a_chosen_key_is_trusted_only_if_it_is_unique_at_every_moment(connection, columns, index, may_repeat):
    connection.execute(f"CREATE TABLE t ({columns}); {FULL} {index} CREATE PUBLICATION p FOR ALL TABLES")
    chosen = plan(connection, key_columns="public.t=a")
    assert (chosen.key_may_repeat, len(chosen.warnings)) == (may_repeat, may_repeat)


def test_no_error_recommends_a_deferrable_key(connection):
    connection.execute(
        f"CREATE TABLE t (id int PRIMARY KEY DEFERRABLE); {FULL} CREATE PUBLICATION p FOR TABLE t"
    )
    with pytest.raises(SetupError) as refusal:
        plan(connection, compat="debezium")
    assert "KEY_COLUMNS" not in refusal.value.fix


@pytest.mark.versions
@pytest.mark.parametrize("key", ["twice", "id, twice"])
def test_a_generated_key_that_is_not_sent_is_said_with_a_fix_that_works(connection, key):
    connection.execute(
        f"""CREATE TABLE t (id int, twice int GENERATED ALWAYS AS (id * 2) STORED, PRIMARY KEY ({key}));
            CREATE PUBLICATION p FOR ALL TABLES; INSERT INTO t VALUES (1)"""
    )
    [warning] = plan(connection).warnings
    assert "generated column twice" in warning

    if MAJOR >= 18:
        assert "publish_generated_columns = stored" in warning
        connection.execute("ALTER PUBLICATION p SET (publish_generated_columns = stored)")
    else:
        connection.execute(printed_sql(warning))
    assert plan(connection).warnings == ()
    assert connection.execute("DELETE FROM t").rowcount == 1


def test_a_later_child_of_a_listed_table_is_said_until_the_fix_publishes_it(connection):
    connection.execute(
        """CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE early () INHERITS (t);
           ALTER TABLE early REPLICA IDENTITY FULL; CREATE PUBLICATION p FOR TABLE t;
           CREATE TABLE "La te" () INHERITS (early); INSERT INTO "La te" VALUES (1);
           CREATE TABLE other (id int); CREATE TABLE unrelated () INHERITS (other)"""
    )
    [advice] = said(connection)
    assert 'public."La te", a child of' in advice.what
    assert said(connection, exclude_tables="public.La te") == []

    connection.execute(printed_sql(advice.fix))
    assert said(connection) == []
    assert "La te" in [table.name for table in copy_plan(connection, ["p"])]
    assert connection.execute("DELETE FROM t").rowcount == 1


@pytest.mark.versions
@pytest.mark.parametrize("publication", [f"ALL TABLES {VIA_ROOT}", f"TABLE t {VIA_ROOT}", "TABLE t"])
def test_unlogged_and_foreign_partitions_are_said_at_any_depth(connection, publication):
    connection.execute(
        f"""{KEYLESS} CREATE PUBLICATION p FOR {publication};
            CREATE TABLE branch PARTITION OF t FOR VALUES IN (1) PARTITION BY LIST (id);
            CREATE UNLOGGED TABLE fleeting PARTITION OF branch DEFAULT;
            DROP FOREIGN DATA WRAPPER IF EXISTS none_ CASCADE;
            CREATE FOREIGN DATA WRAPPER none_; CREATE SERVER nowhere FOREIGN DATA WRAPPER none_;
            CREATE FOREIGN TABLE remote PARTITION OF t FOR VALUES IN (2) SERVER nowhere"""
    )
    unlogged, foreign = said(connection)
    assert ("public.fleeting" in unlogged.what, "public.remote" in foreign.what) == (True, True)
    assert said(connection, exclude_tables="public.t,public.branch,public.fleeting,public.remote") == []

    connection.execute(printed_sql(unlogged.fix))
    assert [str(each) for each in said(connection)] == [str(foreign)]
    assert [leaf.name for table in copy_plan(connection, ["p"]) for leaf in table.leaves] == ["fleeting"]


def test_a_listed_table_of_a_publication_for_all_tables_is_one_that_it_excepts(connection):
    """PostgreSQL 19 stores EXCEPT so. No earlier one has the syntax, so the test writes the catalog."""
    connection.execute(
        f"""{KEYED + LEAF} CREATE TABLE kept (id int); CREATE TABLE secret (id int);
            CREATE PUBLICATION p FOR TABLE t, secret; CREATE PUBLICATION q FOR TABLE secret;
            UPDATE pg_publication SET puballtables = true WHERE pubname = 'p'"""
    )
    assert [table.name for table in copy_plan(connection, ["p"])] == ["kept"]
    assert [table.name for table in copy_plan(connection, ["p", "q"])] == ["kept", "secret"]
    connection.execute("ALTER PUBLICATION p SET (publish_via_partition_root); DROP PUBLICATION q")
    assert [table.name for table in copy_plan(connection, ["p"])] == ["kept"]
