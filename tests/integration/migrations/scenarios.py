"""Migrations, each for a table of its own, which `{t}` stands for."""

from typing import NamedTuple

TABLE = "CREATE TABLE {t} (id int PRIMARY KEY, n int, v varchar(10))"
ROWS = "INSERT INTO {t} SELECT n, n, 'v' || n FROM generate_series(1, 9) n"
PARTITIONED = (
    TABLE + " PARTITION BY RANGE (id)",
    "CREATE TABLE {t}_a PARTITION OF {t} FOR VALUES FROM (0) TO (5)",
    "CREATE TABLE {t}_b PARTITION OF {t} FOR VALUES FROM (5) TO (20)",
    ROWS,
)
INHERITED = (
    "CREATE TABLE {t}_parent (id int PRIMARY KEY, n int, v varchar(10))",
    "CREATE TABLE {t} (PRIMARY KEY (id)) INHERITS ({t}_parent)",
    ROWS,
)
ENUM = "CREATE TYPE {t}_mood AS ENUM ('up', 'down')"
RENAME_LABEL = "ALTER TYPE {t}_mood RENAME VALUE 'up' TO 'high'"
SWAP = "ALTER TABLE {t} RENAME n TO x; ALTER TABLE {t} RENAME c TO n; ALTER TABLE {t} RENAME x TO c"
WRITE = "UPDATE {t} SET id = id WHERE id = 1"


class Scenario(NamedTuple):
    statements: tuple[str, ...]
    setup: tuple[str, ...]


def scenario(*statements, setup=(TABLE, ROWS)):
    return Scenario(statements, setup)


def column(kind, value, *types):
    """The set-up of a table whose odd rows have this value in a column `c`."""
    return (
        *types,
        TABLE,
        ROWS,
        f"ALTER TABLE {{t}} ADD c {kind}",
        f"UPDATE {{t}} SET c = {value} WHERE id % 2 = 1",
    )


NESTED = column(
    "{t}_outer[]",
    """ARRAY[ROW(1, ARRAY[ROW('up', 2)::{t}_inner])::{t}_outer]""",
    ENUM,
    "CREATE DOMAIN {t}_feeling AS {t}_mood",
    "CREATE TYPE {t}_inner AS (feeling {t}_feeling, n int)",
    "CREATE TYPE {t}_outer AS (n int, inners {t}_inner[])",
)

CHANGING = {
    "added_with_default": scenario("ALTER TABLE {t} ADD c int DEFAULT 7"),
    "default_dropped": scenario(
        "ALTER TABLE {t} ADD c int DEFAULT 7", "ALTER TABLE {t} ALTER c DROP DEFAULT"
    ),
    "default_vacuumed": scenario(
        "ALTER TABLE {t} ADD c int DEFAULT 7", "ALTER TABLE {t} ALTER c DROP DEFAULT", "VACUUM FULL {t}"
    ),
    "domain_with_default": scenario("CREATE DOMAIN {t}_d AS int DEFAULT 7", "ALTER TABLE {t} ADD c {t}_d"),
    "added_serial": scenario("ALTER TABLE {t} ADD c serial"),
    "dropped": scenario("ALTER TABLE {t} DROP v"),
    "renamed": scenario(WRITE, "ALTER TABLE {t} RENAME v TO w"),
    "swapped": scenario(SWAP, setup=column("int", "-id")),
    "swap_undone": scenario(f"{SWAP}; {WRITE}; {SWAP}", setup=column("int", "-id")),
    "attached_for_a_while": scenario(
        "ALTER TABLE {t}_root ATTACH PARTITION {t} DEFAULT; UPDATE {t} SET n = 0;"
        "ALTER TABLE {t}_root DETACH PARTITION {t}",
        setup=(TABLE, ROWS, "CREATE TABLE {t}_root (LIKE {t} INCLUDING ALL) PARTITION BY RANGE (id)"),
    ),
    "dropped_and_added": scenario("ALTER TABLE {t} DROP v, ADD v varchar(10)"),
    "same_type_using": scenario("ALTER TABLE {t} ALTER n TYPE int USING n % 5"),
    "wider_using": scenario("ALTER TABLE {t} ALTER n TYPE bigint USING n * 100"),
    "to_text": scenario("ALTER TABLE {t} ALTER n TYPE text"),
    "to_timestamptz": scenario(
        "SET TimeZone = UTC; ALTER TABLE {t} ALTER c TYPE timestamptz",
        setup=column("timestamp", "'2024-02-29'"),
    ),
    "to_inet": scenario("ALTER TABLE {t} ALTER c TYPE inet", setup=column("cidr", "'10.0.0.1/32'")),
    "generated_no_more": scenario(
        "ALTER TABLE {t} ALTER c DROP EXPRESSION",
        setup=(TABLE, ROWS, "ALTER TABLE {t} ADD c int GENERATED ALWAYS AS (n * 2) STORED"),
    ),
    "label_renamed": scenario(RENAME_LABEL, setup=column("{t}_mood", "'up'", ENUM)),
    "label_renamed_deep": scenario(RENAME_LABEL, setup=NESTED),
    "label_renamed_in_range": scenario(
        RENAME_LABEL,
        setup=column("{t}_span", "'[up,down]'", ENUM, "CREATE TYPE {t}_span AS RANGE (subtype = {t}_mood)"),
    ),
    "label_renamed_in_key": scenario(
        RENAME_LABEL,
        setup=(ENUM, "CREATE TABLE {t} (id {t}_mood PRIMARY KEY)", "INSERT INTO {t} VALUES ('up'), ('down')"),
    ),
    "label_added_and_renamed": scenario(
        "ALTER TYPE {t}_mood ADD VALUE 'so'",
        "UPDATE {t} SET c = 'so' WHERE id = 2",
        "ALTER TYPE {t}_mood RENAME VALUE 'so' TO 'flat'",
        setup=column("{t}_mood", "'up'", ENUM),
    ),
    "attribute_added_deep": scenario("ALTER TYPE {t}_inner ADD ATTRIBUTE more int", setup=NESTED),
    "attribute_dropped": scenario("ALTER TYPE {t}_outer DROP ATTRIBUTE n", setup=NESTED),
    "new_key": scenario("ALTER TABLE {t} DROP CONSTRAINT {t}_pkey, ADD PRIMARY KEY (v, n)"),
    "key_renamed": scenario(WRITE, "ALTER TABLE {t} RENAME id TO number"),
    "key_using": scenario("ALTER TABLE {t} ALTER id TYPE int USING id + 5"),
    "key_to_text": scenario(WRITE, "ALTER TABLE {t} ALTER id TYPE text"),
    "key_absent_for_a_while": scenario(
        "ALTER TABLE {t} DROP CONSTRAINT {t}_pkey; UPDATE {t} SET id = id + 1;"
        "ALTER TABLE {t} ADD PRIMARY KEY (id)",
        setup=(TABLE, "ALTER TABLE {t} REPLICA IDENTITY FULL", ROWS),
    ),
    "unlogged_spell": scenario(
        "ALTER TABLE {t} SET UNLOGGED; DELETE FROM {t} WHERE id = 1; UPDATE {t} SET n = 0 WHERE id = 2;"
        "ALTER TABLE {t} SET LOGGED"
    ),
    "column_came_and_went": scenario(
        "ALTER TABLE {t} ADD c int; UPDATE {t} SET c = 1; ALTER TABLE {t} DROP c"
    ),
    "column_came_twice": scenario(
        "ALTER TABLE {t} ADD c int; UPDATE {t} SET c = 1; ALTER TABLE {t} DROP c; ALTER TABLE {t} ADD c int"
    ),
    "rename_undone": scenario(f"ALTER TABLE {{t}} RENAME v TO w; {WRITE}; ALTER TABLE {{t}} RENAME w TO v"),
    "label_rename_undone": scenario(
        f"{RENAME_LABEL}; {WRITE}; ALTER TYPE {{t}}_mood RENAME VALUE 'high' TO 'up'",
        setup=column("{t}_mood", "'up'", ENUM),
    ),
    "root_gets_default": scenario("ALTER TABLE {t} ADD c int DEFAULT 7", setup=PARTITIONED),
    "root_using": scenario("ALTER TABLE {t} ALTER n TYPE int USING -n", setup=PARTITIONED),
    "partition_exchanged": scenario(
        "CREATE TABLE {t}_c (LIKE {t} INCLUDING ALL); INSERT INTO {t}_c VALUES (1, 0, 'other');"
        "ALTER TABLE {t} DETACH PARTITION {t}_a;"
        "ALTER TABLE {t} ATTACH PARTITION {t}_c FOR VALUES FROM (0) TO (5)",
        setup=PARTITIONED,
    ),
    "partition_unlogged": scenario(
        "ALTER TABLE {t}_a SET UNLOGGED; UPDATE {t} SET n = 0; ALTER TABLE {t}_a SET LOGGED",
        setup=PARTITIONED,
    ),
    "parent_altered": scenario("ALTER TABLE {t}_parent ADD c int DEFAULT 7, DROP n", setup=INHERITED),
    "rebuilt_and_swapped": scenario(
        "CREATE TABLE {t}_new (id bigint PRIMARY KEY, v text, c int DEFAULT 7)",
        "INSERT INTO {t}_new SELECT id, v FROM {t} WHERE id > 2",
        f"{WRITE}; ALTER TABLE {{t}} RENAME TO {{t}}_old; ALTER TABLE {{t}}_new RENAME TO {{t}}",
        "DROP TABLE {t}_old",
    ),
}

HARMLESS = {
    "nullable_column": scenario("ALTER TABLE {t} ADD c int", "ALTER TABLE {t} ALTER c SET DEFAULT 7"),
    "granted": scenario(
        *["GRANT SELECT ON {t} TO PUBLIC"] * 2, "REVOKE ALL ON {t} FROM PUBLIC", "ANALYZE {t}"
    ),
    "new_index": scenario("CREATE UNIQUE INDEX CONCURRENTLY ON {t} (n)", "REINDEX TABLE CONCURRENTLY {t}"),
    "new_constraint": scenario("ALTER TABLE {t} ADD CHECK (n > 0), ALTER n SET NOT NULL"),
    "longer_varchar": scenario(
        "ALTER TABLE {t} ALTER v TYPE varchar(20)", "ALTER TABLE {t} ALTER v TYPE text"
    ),
    "more_precision": scenario(
        "ALTER TABLE {t} ALTER c TYPE numeric(12,2)", setup=column("numeric(8,2)", "1.5")
    ),
    "to_bigint": scenario("ALTER TABLE {t} ALTER n TYPE bigint"),
    "key_to_bigint": scenario("ALTER TABLE {t} ALTER id TYPE bigint"),
    "vacuum_full": scenario("VACUUM FULL {t}", "CLUSTER {t} USING {t}_pkey"),
    "new_label": scenario("ALTER TYPE {t}_mood ADD VALUE 'so'", setup=column("{t}_mood", "'up'", ENUM)),
    "attribute_renamed": scenario("ALTER TYPE {t}_inner RENAME ATTRIBUTE n TO m", setup=NESTED),
    "empty_partition": scenario(
        "CREATE TABLE {t}_c PARTITION OF {t} FOR VALUES FROM (20) TO (30)", setup=PARTITIONED
    ),
}

SCENARIOS = CHANGING | HARMLESS


def run(db, statements, table):
    with db.connect() as connection:
        for statement in statements:
            connection.execute(statement.replace("{t}", table))
