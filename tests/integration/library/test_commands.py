import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.integration.library.reading import confirmed, slot_row, wal_position
from tests.support.postgres import MAJOR
from tests.support.waiting import wait_until
from walferry.protocol import LSN
from walferry.replication import (
    PhysicalSlotPosition,
    ReplicationConnection,
    UnsupportedOptionError,
    register_lsn,
)


@pytest.fixture(scope="module")
def db(postgres):
    database = postgres.create_database()
    yield database
    database.drop()


@pytest.fixture
def name(db, replication):
    """A slot name that is free again after the test."""
    yield db.name
    if slot_row(db, db.name):
        replication.drop_slot(db.name, wait=True)


def test_importing_the_library_loads_no_kafka_client_and_the_protocol_no_psycopg():
    check = (
        "import sys, walferry.protocol; print('psycopg' in sys.modules);"
        "import walferry.replication; print('confluent_kafka' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True).split() == ["False", "False"]


@pytest.mark.versions
@pytest.mark.parametrize("physical", [False, True])
def test_identify_system_and_show_agree_with_sql(db, physical):
    before = wal_position(db)
    with ReplicationConnection.connect(db.url, physical=physical, application_name="it's") as replication:
        system = replication.identify_system()
        assert replication.show("application_name") == "it's"
        assert replication.show("DateStyle") == db.value("SHOW DateStyle")
    assert system.system_id == db.value("SELECT system_identifier FROM pg_control_system()")
    assert (system.timeline, system.dbname) == (1, None if physical else db.name)
    assert before <= system.xlog_pos <= wal_position(db)


def test_a_logical_connection_takes_sql_with_parameters_however_often(replication):
    echoes = [replication.connection.execute("SELECT %s::text", ["it's"]).fetchone() for _ in range(10)]
    assert echoes == [("it's",)] * 10


@pytest.mark.parametrize("placeholder", ["%s", "%t", "%b"])
@pytest.mark.parametrize("binary", [False, True])
def test_positions_adapt_to_and_from_pg_lsn(db, placeholder, binary):
    high = LSN(2**64 - 2)
    query = f"SELECT {placeholder}, pg_typeof({placeholder})::text, {placeholder}"
    with db.connect() as connection:
        register_lsn(connection)
        row = connection.execute(query, [high, high, [LSN(1)]], binary=binary).fetchone()
    assert repr(row) == repr((high, "pg_lsn", [LSN(1)]))


@pytest.mark.versions
def test_an_exported_snapshot_hides_what_commits_after_the_slot(db, replication, name):
    db.execute("CREATE TABLE exported AS SELECT 1 AS id")
    created = replication.create_logical_slot(name)
    db.execute("INSERT INTO exported VALUES (2)")
    with db.connect() as reader:
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        reader.execute(f"SET TRANSACTION SNAPSHOT '{created.snapshot_name}'")
        assert reader.execute("SELECT id FROM exported").fetchall() == [(1,)]
    assert (created.name, created.output_plugin) == (name, "pgoutput")
    assert created.consistent_point == confirmed(db, name)


@pytest.mark.versions
def test_temporary_slots_end_with_their_connection(db, name):
    with ReplicationConnection.connect(db.url) as replication:
        logical = replication.create_logical_slot(name, snapshot="nothing", temporary=True)
        replication.create_physical_slot(f"{name}_wal", temporary=True, reserve_wal=True)
        assert logical.snapshot_name is None
        assert slot_row(db, name)["temporary"]
        assert slot_row(db, f"{name}_wal")["restart_lsn"]
    wait_until(lambda: not slot_row(db, name) and not slot_row(db, f"{name}_wal"), "the slots to go")


@pytest.mark.versions
@pytest.mark.parametrize(("option", "since"), [("two_phase", 15), ("failover", 17)])
def test_a_slot_option_is_applied_or_refused_by_name(db, replication, name, option, since):
    if since > MAJOR:
        with pytest.raises(UnsupportedOptionError, match=f"{option} needs PostgreSQL {since}"):
            replication.create_logical_slot(name, **{option: True})
        assert slot_row(db, name) is None
    else:
        replication.create_logical_slot(name, **{option: True})
        assert slot_row(db, name)[option] is True


@pytest.mark.versions
@pytest.mark.parametrize(("option", "since"), [("failover", 17), ("two_phase", 18)])
def test_altering_a_slot_is_applied_or_refused_by_name(db, replication, name, option, since):
    replication.create_logical_slot(name, snapshot="nothing")
    for value in (True, False):
        if since > MAJOR:
            with pytest.raises(UnsupportedOptionError, match=f"{option} needs PostgreSQL {since}"):
                replication.alter_slot(name, **{option: value})
        else:
            replication.alter_slot(name, **{option: value})
            assert slot_row(db, name)[option] is value


@pytest.mark.versions
def test_reading_a_physical_slot_gives_its_position_or_is_refused_by_name(db, replication, name):
    if MAJOR < 15:
        with pytest.raises(UnsupportedOptionError, match="READ_REPLICATION_SLOT"):
            replication.read_slot(name)
        return
    assert replication.read_slot(name) is None
    replication.create_physical_slot(name)
    assert replication.read_slot(name) == PhysicalSlotPosition(None, None)
    replication.drop_slot(name)
    replication.create_physical_slot(name, reserve_wal=True)
    assert replication.read_slot(name) == PhysicalSlotPosition(
        LSN.parse(slot_row(db, name)["restart_lsn"]), 1
    )


@pytest.mark.versions
def test_dropping_a_slot_in_use_fails_unless_told_to_wait(db, replication, name):
    replication.create_logical_slot(name, "test_decoding", snapshot="nothing")
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'ReplicationSlotDrop'"
    with ReplicationConnection.connect(db.url) as other, ThreadPoolExecutor() as pool:
        with replication.start_logical(name):
            with pytest.raises(psycopg.errors.ObjectInUse):
                other.drop_slot(name)
            dropped = pool.submit(other.drop_slot, name, wait=True)
            wait_until(lambda: db.value(waiting), "the drop to wait")
        dropped.result()
    assert slot_row(db, name) is None


@pytest.mark.parametrize("odd", ['x" PHYSICAL', "Upper", "a; b", "100%s"])
def test_an_odd_slot_name_reaches_the_server_as_one_name(replication, odd):
    with pytest.raises(psycopg.errors.InvalidName) as raised:
        replication.create_physical_slot(odd)
    assert odd in str(raised.value)


def test_a_zero_byte_is_refused_instead_of_cutting_the_command_short(replication):
    with pytest.raises(ValueError, match="zero byte"):
        replication.drop_slot("a\0b")
