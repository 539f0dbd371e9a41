"""Every type of the records' tests reaches both targets, whether it was copied or streamed."""

import re
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.awkward_values import CASES, SINCE_15
from tests.support.daemon import Pipeline
from tests.support.mirroring import mirror_once
from tests.support.registry import schema_registry

PEER = Path(__file__).parents[2] / "peer"
TABLES = (PEER / "tables.sql").read_text()
TYPES = "".join(re.findall(r"^CREATE (?:EXTENSION|TYPE) .*\n", TABLES, re.MULTILINE))
NAMES = """
    SELECT oid::regclass::text FROM pg_class
    WHERE relkind = 'r' AND oid > 16383 AND relname <> 'spatial_ref_sys' ORDER BY 1"""
# A domain is mirrored as its base type.
COLUMNS = """
    SELECT attname, CASE WHEN t.typtype = 'd' THEN format_type(t.typbasetype, t.typtypmod)
        WHEN e.typtype = 'd' THEN format_type(e.typbasetype, e.typtypmod) || '[]'
        ELSE format_type(t.oid, atttypmod) END
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_type e ON e.oid = t.typelem
    WHERE attrelid = %s::regclass AND attnum > 0 ORDER BY attnum"""
# Records do not carry an array's bounds.
AWKWARD = {name: case for name, case in (CASES | SINCE_15).items() if name != "bounded"}


@pytest.fixture(scope="module", params=["json", pytest.param("avro", marks=pytest.mark.extended)])
def published(request, postgres, kafka):
    db = postgres.create_database()
    # Avro cannot hold an array of several dimensions.
    awkward = {name: case for name, case in AWKWARD.items() if request.param == "json" or name != "grid"}
    columns = ", ".join(f"{name} {kind}" for name, (kind, _, _) in awkward.items())
    insert = (
        f"INSERT INTO awkward VALUES (DEFAULT, {', '.join(literal for _, literal, _ in awkward.values())})"
    )
    db.execute(f"{TABLES}; CREATE TABLE awkward (id serial PRIMARY KEY, {columns}); {insert}")
    with ExitStack() as stack:
        settings = {"publications": "app", "exclude_tables": "public.spatial_ref_sys", "topic_partitions": 1}
        pipeline = stack.enter_context(Pipeline(db, kafka, consumer_metadata="true", **settings))
        if request.param == "avro":
            registry = stack.enter_context(schema_registry())
            pipeline.configure(format="avro", schema_registry_url=registry.url, decimal_mode="string")
        pipeline.start()
        pipeline.drain()  # a slow first copy goes on beside the stream
        for line in [insert, *(PEER / "changes.sql").read_text().splitlines()[1:]]:
            db.execute(line)
        pipeline.drain()
        yield pipeline
    pipeline.delete_topics()
    db.drop()


def contents(db, table):
    return db.rows(f"SELECT ROW(t.*)::text FROM {table} t ORDER BY 1")


def test_postgres_has_the_sources_types_and_values(published, replica):
    replica.execute(TYPES)
    done = mirror_once(published, replica.url)
    assert (done.returncode, "warning" in done.stderr) == (0, False), done.stderr
    tables = [name for (name,) in published.db.rows(NAMES)]
    assert len(tables) > 30
    for table in tables:
        assert contents(replica, table) == contents(published.db, table), table
        assert replica.rows(COLUMNS, [table]) == published.db.rows(COLUMNS, [table]), table


@pytest.mark.extended
@pytest.mark.parametrize("array_mode", ["array", "text"])
def test_an_array_of_a_domain_over_an_array_keeps_its_ragged_items(pipeline, db, replica, array_mode):
    insert = """INSERT INTO t VALUES (DEFAULT, '{"{a,b}","{\\"c d\\"}",NULL,"{}","{NULL}"}')"""
    db.execute(f"CREATE DOMAIN tags AS text[]; CREATE TABLE t (id serial PRIMARY KEY, v tags[]); {insert}")
    pipeline.publish()
    pipeline.start(consumer_metadata="true", array_mode=array_mode)
    db.execute(insert)
    pipeline.drain()
    done = mirror_once(pipeline, replica.url)
    assert done.returncode == 0, done.stderr
    assert contents(replica, "t") == contents(db, "t")


@pytest.mark.extended
def test_postgres_without_the_extensions_has_their_values_as_text(published, replica):
    tables = ["texts", "shapes", "unknowns", "lists"]
    done = mirror_once(published, replica.url, *tables)
    assert (done.returncode, "lacks its type" in done.stderr) == (0, True), done.stderr
    for table in tables:
        assert contents(replica, table) == contents(published.db, table), table


@pytest.mark.extended
def test_duckdb_has_values_that_postgres_reads_back_as_the_sources(published, duck):
    done = mirror_once(published, duck.url)
    assert done.returncode == 0, done.stderr
    with duck.connect() as mirror, published.db.connect() as source:
        mirror.execute("SET TimeZone = 'UTC'")
        for (table,) in published.db.rows(NAMES):
            name = table if "." in table else f"public.{table}"
            kinds = {column: kind for column, kind, *_ in mirror.execute(f"DESCRIBE {name}").fetchall()}
            for column, kind in published.db.rows(COLUMNS, [table]):
                selected = as_text(f'"{column}"', kinds[column])
                stored = mirror.execute(f"SELECT {selected} FROM {name}").fetchall()
                read = f"SELECT %s::{kind}::text"
                ours = [
                    source.execute(read, [literal(value, kind, kinds[column])]).fetchone()
                    for (value,) in stored
                ]
                theirs = source.execute(f'SELECT "{column}"::{kind}::text FROM {table}').fetchall()
                assert sorted(ours, key=repr) == sorted(theirs, key=repr), f"{table}.{column}"
        assert dict(row[:2] for row in mirror.execute("DESCRIBE public.wide_keys").fetchall()) == {
            **{
                "word": "VARCHAR",
                "ref": "UUID",
                "cents": "DECIMAL(8,2)",
                "day": "DATE",
                "stamp": "TIMESTAMP",
            },
            **{"zoned": "TIMESTAMP WITH TIME ZONE", "double": "DOUBLE", "bytes": "BLOB", "n": "INTEGER"},
        }


def as_text(column, kind):
    if kind.endswith("[]"):
        return f"list_transform({column}, lambda item: {as_text('item', kind[:-2])})"
    return f"'\\x' || hex({column})" if kind == "BLOB" else f"{column}::text"


def literal(value, kind, stored_as):
    """PostgreSQL's input for DuckDB's text of a value."""
    if value is None:
        return None
    if kind.endswith("[]") and isinstance(value, str):  # several dimensions, as JSON
        return value.replace("[", "{").replace("]", "}")
    if isinstance(value, list) and not kind.endswith("[]"):  # a vector
        return f"[{','.join(value)}]"
    if isinstance(value, list):
        items = (literal(item, kind[:-2], stored_as[:-2]) for item in value)
        quoted = ("NULL" if item is None else '"' + re.sub(r'(["\\])', r"\\\1", item) + '"' for item in items)
        return "{" + (";" if kind == "box[]" else ",").join(quoted) + "}"
    return re.sub(r" \(BC\)(.*)", r"\1 BC", value) if stored_as.startswith(("DATE", "TIME")) else value
