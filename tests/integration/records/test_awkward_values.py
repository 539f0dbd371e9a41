"""Values and database settings that change-capture tools are known to get wrong, through the daemon."""

import json

import pytest

from tests.support.awkward_values import CASES, SINCE_15

ODD_SETTINGS = {
    "DateStyle": "SQL,DMY",
    "IntervalStyle": "sql_standard",
    "bytea_output": "escape",
    "extra_float_digits": "-3",
    "TimeZone": "Asia/Kathmandu",
    "lc_monetary": "C.UTF-8",
    "client_encoding": "LATIN1",
}


@pytest.fixture
def database_in(postgres, cleanup):
    def create(encoding):
        db = postgres.create_database(f"ENCODING '{encoding}' TEMPLATE template0")
        cleanup.callback(db.drop)
        return db

    return create


@pytest.mark.versions
def test_awkward_values_are_kept_whatever_the_databases_encoding_and_settings(
    database_in, kafka, own_pipeline
):
    db = database_in("LATIN1")
    cases = CASES | (SINCE_15 if db.server.major >= 15 else {})
    columns = ", ".join(f"{name} {kind}" for name, (kind, _, _) in cases.items())
    insert = f"INSERT INTO t VALUES (DEFAULT, {', '.join(literal for _, literal, _ in cases.values())})"
    db.execute(f"CREATE TABLE t (id serial PRIMARY KEY, {columns}); {insert}")
    for name, value in ODD_SETTINGS.items():
        db.execute(f"ALTER DATABASE {db.name} SET {name} = '{value}'")
    pipeline = own_pipeline(db, kafka, topic_partitions=1)
    pipeline.publish()
    pipeline.start()
    db.execute(insert)
    pipeline.drain()

    expected = {name: value for name, (_, _, value) in cases.items()}
    values = [json.loads(record.raw_value, parse_constant=pytest.fail) for record in pipeline.records("t")]
    assert [(value["op"], value["after"]) for value in values] == [
        ("r", {"id": 1} | expected),
        ("c", {"id": 2} | expected),
    ]


@pytest.mark.parametrize("copying", [True, False], ids=["copied", "streamed"])
def test_bytes_of_no_known_encoding_block_with_the_cause(database_in, kafka, own_pipeline, copying):
    db = database_in("SQL_ASCII")
    insert = r"INSERT INTO t VALUES (1, E'caf\351')"
    db.execute(f"CREATE TABLE t (id int PRIMARY KEY, v text); {insert if copying else ''}")
    pipeline = own_pipeline(db, kafka, on_blocked="exit")
    pipeline.publish()
    if copying:
        pipeline.launch()
    else:
        pipeline.start()
        db.execute(insert)
    assert pipeline.daemon.wait_exit() in (2, 4)
    assert "SQL_ASCII" in pipeline.daemon.output


def test_types_made_while_running_are_delivered_even_if_dropped_before_they_are_read(db, pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    pipeline.publish()
    pipeline.start(topic_partitions=1)
    create = """
        CREATE TYPE mood AS ENUM ('sad', 'so so');
        CREATE DOMAIN price AS numeric(6,2);
        CREATE DOMAIN offer AS price;
        CREATE TYPE pair AS (n int, word text);
        ALTER TABLE t ADD mood mood, ADD offer offer, ADD pair pair,
            ADD moods mood[], ADD offers offer[], ADD pairs pair[];
        INSERT INTO t VALUES ({}, 'sad', 1.5, (1, 'a b'), '{{so so}}', '{{2,NULL}}', ARRAY[(2, 'c')::pair]);
    """
    drop = "DROP TYPE mood, pair CASCADE; DROP DOMAIN price CASCADE"
    db.execute(create.format(1))
    pipeline.drain()
    assert pipeline.daemon.stop() == 0
    db.execute(f"{drop}; {create.format(2)}; {drop}")
    pipeline.start()
    pipeline.drain()

    row = {
        "mood": "sad",
        "offer": "1.50",
        "pair": '(1,"a b")',
        "moods": ["so so"],
        "offers": ["2.00", None],
        "pairs": ["(2,c)"],
    }
    assert [record.after for record in pipeline.records("t") if record.op == "c"] == [
        {"id": 1} | row,
        {"id": 2} | row,
    ]
