"""The catalog reader against a real catalog, with no daemon and no Kafka."""

import gc
import sys

import pytest

from tests.integration.migrations.scenarios import CHANGING, HARMLESS, SCENARIOS, run
from tests.support.postgres import MAJOR
from walferry.pipeline.schema.catalog_reader import CatalogReader
from walferry.pipeline.schema.remedies import remedy_for
from walferry.postgres import catalog as catalog_module
from walferry.postgres.catalog import source_tables
from walferry.postgres.connections import Connections
from walferry.postgres.scanning import ChunkLimits, Scanner, TableUnavailable
from walferry.records import Planner
from walferry.settings import load
from walferry.watchdog import Watchdog

pytestmark = pytest.mark.versions
ONLY_THE_STREAM_SHOWS = {"column_came_and_went"}


class Watcher:
    def __init__(self, db, cleanup, url=None, **settings):
        given = {
            "postgres_url": url or db.url,
            "kafka_bootstrap_servers": "unused",
            "name": db.name,
            **settings,
        }
        self.settings = load({f"WALFERRY_{name.upper()}": text for name, text in given.items()})
        self.connection = cleanup.enter_context(Connections(self.settings)).sql()
        self.planner = Planner(self.settings, db.name, None)
        self.reader = CatalogReader(self.settings, self.planner, {})
        self.definitions = {}

    def look(self):
        return self.reader.look(self.connection)

    def remedies(self):
        """For the tables that changed since the last call, by name."""
        tables, known = self.look().tables, self.definitions
        self.definitions = known | {oid: table.definition for oid, table in tables.items()}
        return {
            table.source.table.name: remedy_for(known[oid], table, self.settings)
            for oid, table in tables.items()
            if oid in known
        }


def publish(db, what="FOR ALL TABLES WITH (publish_via_partition_root)"):
    db.execute(f"CREATE PUBLICATION {db.name} {what}")


def names(update):
    return {table.definition.name for table in update.tables.values()}


def test_each_migration_that_changes_records_gets_work_and_no_harmless_one_a_copy(db, cleanup):
    for name, scenario in SCENARIOS.items():
        run(db, scenario.setup, name)
    publish(db)
    watcher = Watcher(db, cleanup)
    watcher.remedies()
    for name, scenario in SCENARIOS.items():
        run(db, scenario.statements, name)
    remedies = {name: remedy for name, remedy in watcher.remedies().items() if remedy}
    # The table that took another's name is a new one.
    assert CHANGING.keys() - remedies.keys() == ONLY_THE_STREAM_SHOWS | {"rebuilt_and_swapped"}
    assert {name for name in HARMLESS.keys() & remedies.keys() if remedies[name].copy} == {"empty_partition"}
    read = {"to_bigint", "key_to_bigint", "vacuum_full", "new_label", "empty_partition"}
    assert HARMLESS.keys() & remedies.keys() == read
    assert watcher.remedies() == {}


def test_a_stored_generated_column_is_followed_where_it_is_published(db, cleanup):
    db.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    publish(db, "FOR ALL TABLES" + " WITH (publish_generated_columns = stored)" * (MAJOR >= 18))
    watcher = Watcher(db, cleanup)
    watcher.remedies()
    db.execute("ALTER TABLE t ADD c int GENERATED ALWAYS AS (id * 2) STORED")
    assert bool(watcher.remedies()["t"].copy) == (MAJOR >= 18)
    if MAJOR >= 17:
        db.execute("ALTER TABLE t ALTER c SET EXPRESSION AS (id * 3)")
        assert watcher.remedies()["t"].compare


def test_a_look_loads_only_what_changed_and_vacuum_changes_nothing(db, cleanup, monkeypatch):
    db.execute("""
        CREATE TYPE mood AS ENUM ('up'); CREATE TABLE a (id int PRIMARY KEY, m mood[]);
        CREATE TABLE b (id int PRIMARY KEY); CREATE TABLE c (id int PRIMARY KEY) PARTITION BY LIST (id);
        CREATE TABLE c1 PARTITION OF c FOR VALUES IN (1)
    """)
    publish(db)
    watcher, loaded = Watcher(db, cleanup), set()
    plans = {table.definition.name: table.plan for table in watcher.look().tables.values()}
    real = catalog_module.source_tables

    def counting(*arguments):
        found = real(*arguments)
        loaded.update(source.table.name for source in found.values())
        return found

    monkeypatch.setattr(catalog_module, "source_tables", counting)
    for statement, table in {
        "VACUUM (FREEZE, ANALYZE)": None,
        "VACUUM FULL pg_attribute, pg_enum, pg_type, pg_publication": None,
        "CREATE TEMP TABLE scratch (id int); CREATE TYPE unused AS ENUM ('x')": None,
        "ALTER TYPE mood ADD VALUE 'down'": "a",
        "ALTER TABLE b ADD n int": "b",
        "CREATE TABLE c2 PARTITION OF c FOR VALUES IN (2)": "c",
    }.items():
        loaded.clear()
        db.execute(statement)
        update = watcher.look()
        assert loaded == {table} - {None}, statement
        assert names(update) == {f"public.{each}" for each in loaded}
    assert [table.plan for table in update.tables.values()] == [plans["public.c"]]


@pytest.mark.parametrize("successor", ["TABLE t (id int)", "VIEW t AS SELECT 1 AS id", "TYPE t AS (id int)"])
def test_a_table_that_was_dropped_and_has_a_namesake_is_unavailable_and_no_longer_described(
    db, cleanup, successor
):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    publish(db)
    watcher = Watcher(db, cleanup)
    [source] = [table.source for table in watcher.look().tables.values()]
    db.execute(f"DROP TABLE t; CREATE {successor}")
    assert source_tables(watcher.connection, [source.published]) == {}
    scanner = Scanner(watcher.connection, Watchdog(60))
    scanner.begin()
    with pytest.raises(TableUnavailable):
        scanner.read(source, source.published.leaves[0], ChunkLimits(tids=range(1000), rows=10, size=1000))


def test_a_dropped_table_is_forgotten_once_the_slot_has_passed_it(db, cleanup):
    publish(db)
    db.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [db.name])
    watcher = Watcher(db, cleanup)

    def sizes():
        holders = {**vars(watcher.reader), **vars(watcher.planner)}
        return {name: len(value) for name, value in holders.items() if isinstance(value, dict | set)}

    watcher.look()
    empty = sizes()
    db.execute("CREATE TYPE mood AS ENUM ('up'); CREATE TABLE brief (id int PRIMARY KEY, m mood)")
    [(oid, definition)] = [(oid, table.definition) for oid, table in watcher.look().tables.items()]
    held_only_here = object()
    db.execute("DROP TABLE brief; DROP TYPE mood")
    assert watcher.look().gone == {oid}
    assert watcher.look().gone == set()
    assert sys.getrefcount(definition) > sys.getrefcount(held_only_here)
    db.execute("CREATE SEQUENCE later")
    db.execute("SELECT pg_replication_slot_advance(%s, pg_current_wal_lsn())", [db.name])
    watcher.look()
    gc.collect()
    assert sizes() == empty
    assert sys.getrefcount(definition) == sys.getrefcount(held_only_here)


def test_a_tables_own_fault_leaves_the_others_carried_until_it_is_mended(db, cleanup):
    role = f"{db.name}_reader"
    cleanup.callback(db.execute, f"DROP OWNED BY {role}; DROP ROLE {role}")
    db.execute(f"""
        CREATE ROLE {role} LOGIN; CREATE TABLE "a.b" (id int PRIMARY KEY); CREATE TABLE closed (id int);
        GRANT SELECT ON "a.b" TO {role}
    """)
    publish(db)
    watcher = Watcher(db, cleanup, db.url.replace("postgres@", f"{role}@"))
    assert names(watcher.look()) == {"public.a.b"}
    db.execute(f"CREATE TABLE a_b (id int PRIMARY KEY); GRANT SELECT ON a_b TO {role}")
    update = watcher.look()
    assert {fault.table: fault.reason for fault in update.faults.values()} == {
        "public.closed": "rights",
        "public.a_b": "setup",
    }
    assert not update.tables
    db.execute(f'GRANT SELECT ON closed TO {role}; DROP TABLE "a.b"')
    update = watcher.look()
    assert (names(update), update.faults, len(update.gone)) == ({"public.closed", "public.a_b"}, {}, 1)
