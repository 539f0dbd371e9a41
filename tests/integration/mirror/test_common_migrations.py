"""Migrations of several steps, as applications make them. Every mirror ends equal to the source."""

import contextlib

import pytest

from tests.support.mirroring import MirrorProcess, mirror_once
from tests.support.oracle import Source, topics_that_hold
from tests.support.pipelines import away, succeed

MARK = "MARKED"
CREATE = f"""
    CREATE TYPE {{t}}_state AS ENUM ('new', 'old');
    CREATE TABLE {{t}} (
        id int PRIMARY KEY, code text NOT NULL, secret text, n int, state {{t}}_state, body text);
    ALTER TABLE {{t}} ALTER body SET STORAGE EXTERNAL;
    INSERT INTO {{t}} SELECT n, 'c' || n, '{MARK}', n, 'old', repeat('b', 3000)
        FROM generate_series(1, 6) n"""
WRITE = "UPDATE {t} SET n = n + 10 WHERE code IN ('c1', 'c2')"
DELETE = "DELETE FROM {t} WHERE code = 'c3'"
SHADOW = "CREATE TABLE {t}_new (LIKE {t} INCLUDING ALL)"
FILL = "INSERT INTO {t}_new SELECT * FROM {t} WHERE id <> 4"
SWAP = "ALTER TABLE {t} RENAME TO {t}_old; ALTER TABLE {t}_new RENAME TO {t}"
MIGRATIONS = {
    "replace_a_column": """ALTER TABLE {t} ADD wide numeric; UPDATE {t} SET wide = n * 1.5;
        ALTER TABLE {t} DROP n; ALTER TABLE {t} RENAME wide TO n""",
    "replace_the_key": """ALTER TABLE {t} ADD big bigint; UPDATE {t} SET big = id + 2;
        ALTER TABLE {t} DROP id, ADD PRIMARY KEY (big); ALTER TABLE {t} RENAME big TO id""",
    "replace_the_key_by_a_uuid": """ALTER TABLE {t} ADD u uuid DEFAULT gen_random_uuid();
        ALTER TABLE {t} DROP id, ADD PRIMARY KEY (u); ALTER TABLE {t} RENAME u TO id""",
    "replace_the_secret": """ALTER TABLE {t} DROP secret; ALTER TABLE {t} ADD secret text DEFAULT 'MARKED'""",
    "replace_an_enum": """ALTER TYPE {t}_state RENAME TO {t}_was;
        CREATE TYPE {t}_state AS ENUM ('done', 'new');
        ALTER TABLE {t} ALTER state TYPE {t}_state USING 'done'; DROP TYPE {t}_was""",
    "swap_two_labels": """ALTER TYPE {t}_state RENAME VALUE 'new' TO 'x';
        ALTER TYPE {t}_state RENAME VALUE 'old' TO 'new'; ALTER TYPE {t}_state RENAME VALUE 'x' TO 'old'""",
    "drop_and_add_a_name": "ALTER TABLE {t} DROP body; ALTER TABLE {t} ADD body text",
    "key_by_a_code": "ALTER TABLE {t} DROP CONSTRAINT {t}_pkey, ADD PRIMARY KEY (code)",
    "shift_the_keys": "ALTER TABLE {t} ALTER id TYPE bigint USING id + 1",
    "swap_for_a_shadow": f"{SHADOW}; {FILL}; {SWAP}",
    "swap_for_a_retyped_shadow": f"""{SHADOW}; ALTER TABLE {{t}}_new ALTER id TYPE numeric(9,2);
        {FILL}; {SWAP}; DROP TABLE {{t}}_old""",
    "swap_for_a_shadow_and_back": f"""{SHADOW}; {FILL}; {SWAP}; INSERT INTO {{t}} VALUES (9, 'c9');
        DROP TABLE {{t}}; ALTER TABLE {{t}}_old RENAME TO {{t}}""",
    "partition_it": f"""{SHADOW} PARTITION BY RANGE (id); {SWAP};
        ALTER TABLE {{t}} ATTACH PARTITION {{t}}_old DEFAULT""",
    "rename_it": "ALTER TABLE {t} RENAME TO {t}_gone; CREATE TABLE {t} (code text PRIMARY KEY, n int)",
    "reload_it": """CREATE TEMP TABLE {t}_kept AS TABLE {t}; TRUNCATE {t};
        ALTER TABLE {t} ALTER n TYPE bigint;
        INSERT INTO {t} SELECT * FROM {t}_kept WHERE id > 1""",
}
WAYS = ("running", "stopped", "at_once")


@pytest.mark.extended
def test_running_resumed_and_new_mirrors_equal_the_source(db, pipeline, postgres, replica, duck, cleanup):
    connection = cleanup.enter_context(db.connect())
    tables = {f"{name}_{way}": (steps, way) for name, steps in MIGRATIONS.items() for way in WAYS}
    connection.execute("; ".join(CREATE.format(t=table) for table in tables))
    pipeline.publish("FOR ALL TABLES WITH (publish_via_partition_root)")
    hidden = ",".join(f"public.{table}.secret" for table in tables)
    pipeline.configure(consumer_metadata="true", topic_partitions=1, exclude_columns=hidden)
    pipeline.start()
    mirror = cleanup.enter_context(MirrorProcess(pipeline, replica.url))
    assert mirror_once(pipeline, duck.url).returncode == 0
    mirror.wait_until(lambda: mirror.status().get("caught_up"), "the first load")

    def migrate(*ways):
        for table, (steps, way) in tables.items():
            script = f"{WRITE}; {steps}; {WRITE}; {DELETE}".format(t=table)
            if way in ways:
                for statement in [script] if way == "at_once" else script.split(";"):
                    connection.execute(statement)

    migrate("running")
    with away(pipeline):
        migrate("stopped", "at_once")
    pipeline.drain()
    succeed(pipeline, "status", "--wait-drained")

    source, fresh = Source(db, tables, ["secret"]), postgres.create_database()
    cleanup.callback(fresh.drop)
    complaints = {}
    for name, target in {"resumed": duck, "new": fresh}.items():
        done = mirror_once(pipeline, target.url)
        complaints[name] = done.stderr[-1500:] if done.returncode else source.complaints_of_mirror(target)
    with contextlib.suppress(TimeoutError):  # the assertion shows the difference
        mirror.wait_until(lambda: not source.complaints_of_mirror(replica), "the mirror to follow", 15)
    complaints["running"] = source.complaints_of_mirror(replica)
    complaints["topics"] = source.complaints_of_topics(pipeline)
    assert not any(complaints.values()), complaints
    assert not topics_that_hold(pipeline, MARK)
