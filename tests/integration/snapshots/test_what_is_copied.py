"""A copy holds the tables, rows and columns that the stream would send."""

import pytest

from tests.support.copies import create, ids


def columns_by_op(records):
    return {record.op: list(record.after) for record in records}


@pytest.mark.versions
def test_the_copy_holds_what_several_publications_send(pipeline, db):
    for name in ("listed", "filtered", "twice", "freed"):
        create(db, name, 10)
    if db.server.major >= 15:
        one = "listed (id, n), filtered WHERE (id % 2 = 0), twice WHERE (id < 3), freed WHERE (id < 3)"
        two = "twice WHERE (id > 8), freed"
        sent = {"listed": {"columns": ["id", "n"]}, "filtered": {"where": "id % 2 = 0"}}
        sent["twice"] = {"where": "id < 3 OR id > 8"}
    else:  # neither lists nor filters exist yet, but a table can be in two publications
        one, two, sent = "listed, filtered, twice, freed", "twice, freed", {}
    db.execute(f"CREATE PUBLICATION one FOR TABLE {one}; CREATE PUBLICATION two FOR TABLE {two}")
    pipeline.start(publications="one,two")
    for name in ("listed", "filtered", "twice", "freed"):
        db.execute(f"INSERT INTO {name} VALUES (11, 0, 'streamed'), (12, 0, 'streamed')")
    for name in ("listed", "filtered", "twice", "freed"):
        pipeline.assert_mirrors(name, **sent.get(name, {}))
    copied = ids(pipeline.records("twice"), "r")
    assert copied == sorted(set(copied))


@pytest.mark.versions
def test_copy_and_stream_agree_on_generated_columns_and_on_having_none(pipeline, db):
    newest = db.server.major >= 18
    columns = "id int PRIMARY KEY, stored int GENERATED ALWAYS AS (id * 2) STORED"
    columns += ", virtual int GENERATED ALWAYS AS (id * 3) VIRTUAL" * newest
    insert = "INSERT INTO plain VALUES ({0}); INSERT INTO opted VALUES ({0}); INSERT INTO bare DEFAULT VALUES"
    db.execute(f"""
        CREATE TABLE plain ({columns}); CREATE TABLE opted ({columns}); CREATE TABLE bare ();
        CREATE PUBLICATION one FOR TABLE plain, bare;
        CREATE PUBLICATION two FOR TABLE opted {"WITH (publish_generated_columns = stored)" * newest};
        {insert.format(1)}
    """)
    pipeline.start(publications="one,two")
    db.execute(insert.format(2))
    pipeline.drain()
    opted = ["id", "stored"] if newest else ["id"]
    assert columns_by_op(pipeline.records("plain")) == {"r": ["id"], "c": ["id"]}
    assert columns_by_op(pipeline.records("opted")) == {"r": opted, "c": opted}
    assert columns_by_op(pipeline.records("bare")) == {"r": [], "c": []}


def test_each_row_of_a_family_of_tables_comes_once_under_the_name_that_the_stream_uses(pipeline, db):
    create(db, "parent", 1)
    db.execute(
        "CREATE TABLE child (PRIMARY KEY (id)) INHERITS (parent); INSERT INTO child VALUES (2, 0, 'c')"
    )
    for root in ("rooted", "leafy"):
        db.execute(f"""
            CREATE TABLE {root} (id int PRIMARY KEY, n int, v text) PARTITION BY RANGE (id);
            CREATE TABLE {root}_low PARTITION OF {root} FOR VALUES FROM (0) TO (10);
            CREATE TABLE {root}_high (v text, n int, id int NOT NULL);
            ALTER TABLE {root} ATTACH PARTITION {root}_high FOR VALUES FROM (10) TO (20);
            INSERT INTO {root} VALUES (1, 5, 'low'), (11, 6, 'high')
        """)
    db.execute("""
        CREATE PUBLICATION one FOR TABLE rooted WITH (publish_via_partition_root);
        CREATE PUBLICATION two FOR TABLE leafy, parent
    """)
    pipeline.start(publications="one,two")
    db.execute("INSERT INTO rooted VALUES (12, 7, 'new'); INSERT INTO leafy VALUES (12, 7, 'new')")
    for name in ("rooted", "leafy_low", "leafy_high"):
        pipeline.assert_mirrors(name)
    prefix = pipeline.topic("")
    names = [topic.removeprefix(prefix) for topic in pipeline.kafka.topics() if topic.startswith(prefix)]
    assert {name: ids(pipeline.records(name), "r") for name in names} == {
        "parent": [1],
        "child": [2],
        "rooted": [1, 11],
        "leafy_low": [1],
        "leafy_high": [11],
    }
