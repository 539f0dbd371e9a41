"""Names that need quoting, names that clash, and the publication that TABLES makes."""

import json

import pytest

from tests.support.pipelines import assert_blocked, assert_recovers, changes, slot_value


@pytest.mark.versions
def test_awkward_names_are_published_copied_streamed_and_read_again(pipeline):
    table = '"A.b"."c""d%"'
    pipeline.db.execute(
        f"""CREATE SCHEMA "A.b";
            CREATE TABLE {table} ("select" int PRIMARY KEY, "it's {{0}}" text, "%s ż" text);
            ALTER TABLE {table} ALTER "%s ż" SET STORAGE EXTERNAL;
            INSERT INTO {table} VALUES (1, 'copied', repeat('x', 5000)), (2, 'copied', '')"""
    )
    pipeline.start(publications=json.dumps(["P'x,Y\"%s"]), tables="A.b.*")

    pipeline.db.execute(
        f"""UPDATE {table} SET "it's {{0}}" = 'streamed'; DELETE FROM {table} WHERE "select" = 2"""
    )

    topic = f"{pipeline.name}.A.b.c_d_"
    pipeline.assert_mirrors(table, topic=topic)
    assert pipeline.db.rows("SELECT pubname FROM pg_publication") == [("P'x,Y\"%s",)]
    sources = [record.value["source"] for record in pipeline.kafka.read(topic) if record.value]
    assert {(source["schema"], source["table"]) for source in sources} == {("A.b", 'c"d%')}


def test_tables_whose_topics_would_clash_are_refused_with_the_setting_that_parts_them(pipeline):
    tables = ['"x y"', '"x#y"', "a_b.c", "a.b_c"]
    pipeline.db.execute("CREATE SCHEMA a_b; CREATE SCHEMA a")
    for number, table in enumerate(tables):
        pipeline.db.execute(
            f"CREATE TABLE {table} (id int PRIMARY KEY); INSERT INTO {table} VALUES ({number})"
        )
    pipeline.publish()

    refused = pipeline.command("run", http_port=0)

    assert refused.returncode == 2
    for phrase in ("public.x y", "public.x#y", "a_b.c", "a.b_c", "WALFERRY_TOPIC_ROUTES="):
        assert phrase in refused.stderr
    assert slot_value(pipeline, "slot_name") is None

    name = pipeline.name
    pipeline.start(topic_routes=f"public.x#y={name}.hash,a.b_c={name}.other")
    for table, topic in zip(tables, ["public.x_y", "hash", "a_b.c", "other"], strict=True):
        pipeline.assert_mirrors(table, topic=f"{name}.{topic}")


@pytest.mark.extended
def test_a_clashing_table_that_appears_later_blocks_until_it_is_renamed(pipeline):
    pipeline.db.execute(
        'CREATE TABLE "x y" (id int PRIMARY KEY, v text); INSERT INTO "x y" VALUES (1, \'own\')'
    )
    pipeline.publish()
    pipeline.start()

    pipeline.db.execute('CREATE TABLE "x#y" (id int PRIMARY KEY, v text); INSERT INTO "x#y" VALUES (1), (2)')

    assert_blocked(pipeline, "setup", "would share topic", "WALFERRY_TOPIC_ROUTES=")
    assert len(pipeline.records("x_y")) == 1
    pipeline.db.execute('ALTER TABLE "x#y" RENAME TO renamed')
    assert_recovers(pipeline, "renamed")
    pipeline.assert_mirrors('"x y"', topic=pipeline.topic("x_y"))


def test_a_table_without_identity_is_refused_before_publishing_it_breaks_its_updates(pipeline):
    pipeline.db.execute(
        """CREATE TABLE "Events" (v text); INSERT INTO "Events" VALUES ('a');
           CREATE TABLE parted (id int) PARTITION BY LIST (id); CREATE TABLE part PARTITION OF parted DEFAULT;
           CREATE TABLE unchosen (id int)"""
    )
    pipeline.configure(tables="public.Events,public.parted")
    fixes = [f"ALTER TABLE public.{name} REPLICA IDENTITY FULL;" for name in ('"Events"', "part")]

    refused = pipeline.command("run", http_port=0, log_format="text")

    assert refused.returncode == 2
    assert all(fix in refused.stderr for fix in fixes)
    assert pipeline.db.rows("SELECT FROM pg_publication") == []

    pipeline.db.execute(" ".join(fixes))
    pipeline.start()
    pipeline.db.execute(
        """UPDATE "Events" SET v = 'b'; INSERT INTO parted VALUES (1); UPDATE parted SET id = 2"""
    )
    pipeline.assert_mirrors('"Events"', topic=pipeline.topic("Events"))
    assert [row for *_, row in changes(pipeline, "parted")] == [{"id": 1}, {"id": 2}]
    assert pipeline.db.rows("SELECT tablename FROM pg_publication_tables ORDER BY 1") == [
        ("Events",),
        ("parted",),
    ]
