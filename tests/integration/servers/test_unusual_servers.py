"""Servers with another encoding, another currency or an old minor release."""

import re
import subprocess

import pytest

from tests.support.fetch import cached
from tests.support.pipelines import assert_blocked, assert_recovers, publish_t, succeed


def correct_rows(pipeline, table):
    """Finds them with the query in the fix, as an operator would."""
    query = re.search(r"SELECT ctid [^;]*", pipeline.daemon.status()["detail"])[0]
    assert len(pipeline.db.rows(query)) == 1
    pipeline.db.execute(f"UPDATE {table} SET v = 'mended' WHERE ctid IN ({query})")


@pytest.mark.parametrize(
    ("encoding", "value"),
    [("WIN1252", r"E'\x81'"), ("SQL_ASCII", r"E'caf\351 noir'")],
)
@pytest.mark.extended
def test_a_byte_that_is_no_character_names_its_table_and_each_way_out_works(
    postgres, kafka, own_pipeline, cleanup, encoding, value
):
    db = postgres.create_database(f"ENCODING '{encoding}' TEMPLATE template0")
    cleanup.callback(db.drop)
    for table in ("copied", "streamed"):
        db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY, v text); INSERT INTO {table} VALUES (0, 'ok')")
    db.execute(f"INSERT INTO copied VALUES (1, {value})")
    pipeline = own_pipeline(db, kafka)
    pipeline.publish()

    pipeline.launch()
    assert_blocked(pipeline, "encoding", "table public.copied has a value", "goes on by itself")
    correct_rows(pipeline, "copied")
    assert_recovers(pipeline, "copied")

    db.execute(
        f"INSERT INTO copied SELECT generate_series(2, 1500); INSERT INTO streamed VALUES (1, {value})"
    )
    assert_blocked(pipeline, "encoding", "table public.streamed has a value", "walferry reset --yes")
    correct_rows(pipeline, "streamed")
    succeed(pipeline, "reset", "--yes")
    assert_recovers(pipeline, "copied", "streamed")


def compile_locales(folder):
    for name in ("ja_JP", "ar_KW"):
        subprocess.run(["localedef", "-i", name, "-f", "UTF-8", folder / f"{name}.UTF-8"], check=True)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("locale", "settings", "amount", "published"),
    [
        ("ja_JP", {}, "-1234567", "-1234567"),
        ("ar_KW", {}, "1234.567", "1234.567"),
        ("ja_JP", {"decimal_mode": "double"}, "1500", 1500.0),
        ("ja_JP", {"decimal_mode": "precise"}, "1500", "Bdw="),
    ],
)
def test_money_has_the_amount_that_psql_shows_at_any_depth(
    own_postgres, kafka, own_pipeline, monkeypatch, locale, settings, amount, published
):
    monkeypatch.setenv("LOCPATH", str(cached("locales", ["ja_JP", "ar_KW"], compile_locales)))
    db = own_postgres().create_database()
    db.execute(f"ALTER DATABASE {db.name} SET lc_monetary = '{locale}.UTF-8'")
    db.execute("""
        CREATE DOMAIN price AS money; CREATE TYPE span AS RANGE (subtype = money);
        CREATE TYPE item AS (gone int, note text, cost price, costs money[], span span);
        ALTER TYPE item DROP ATTRIBUTE gone;
        CREATE TABLE t (id serial PRIMARY KEY, plain money, prices price[], items item[])
    """)
    insert = f"""INSERT INTO t (plain, prices, items)
        SELECT m, ARRAY[m], ARRAY[('$1,000.00', m, ARRAY[m, NULL], span(m, NULL))::item]
        FROM (SELECT ({amount})::numeric::money AS m) AS given"""
    db.execute(insert)
    pipeline = own_pipeline(db, kafka, topic_partitions=1, **settings)
    pipeline.publish()
    pipeline.start()
    db.execute(insert)
    pipeline.drain()

    rows = [(record.after["plain"], record.after["prices"]) for record in pipeline.records("t")]
    assert rows == [(published, [published])] * 2
    item = f'("$1,000.00",{amount},"{{{amount},NULL}}","[{amount},)")'
    assert [record.after["items"] for record in pipeline.records("t")] == [[item]] * 2


@pytest.mark.extended
def test_an_old_minor_release_is_warned_of_and_the_way_that_it_gives_loses_nothing(
    own_postgres, kafka, own_pipeline
):
    db = own_postgres("17.4").create_database()
    pipeline = publish_t(own_pipeline(db, kafka))
    db.execute("CREATE TABLE later (id int PRIMARY KEY); INSERT INTO later VALUES (1)")
    assert "PostgreSQL 17.4 can lose changes" in succeed(pipeline, "doctor")
    daemon = pipeline.start()
    [warning] = daemon.logs("can lose changes")
    recipe = re.search(r"BEGIN;.*", warning["fix"])[0]

    with db.connect(autocommit=False) as writer, db.connect() as administrator:
        writer.execute("INSERT INTO later VALUES (2)")
        administrator.pgconn.send_query(
            recipe.replace("<table>", "later").replace("<publication>", pipeline.name).encode()
        )
        daemon.wait_until(lambda: db.rows("SELECT FROM pg_locks WHERE NOT granted"), "the lock to wait")
        writer.execute("INSERT INTO later VALUES (3)")
        writer.commit()
        while administrator.pgconn.get_result():
            pass
    daemon.wait_until(lambda: pipeline.records("later"), "the copy")
    db.execute("INSERT INTO later VALUES (4)")
    pipeline.assert_mirrors("later")
