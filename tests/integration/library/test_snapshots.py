import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.integration.library.reading import read_until, slot_row
from tests.support.postgres import MAJOR
from tests.support.waiting import wait_until
from walferry.protocol import Decoder, Insert
from walferry.replication import (
    PublicationError,
    ReplicationConnection,
    Snapshot,
    SnapshotError,
    UnsupportedOptionError,
)

MANY_ROWS = "INSERT INTO t SELECT n, repeat('x', 1000) FROM generate_series(1, 20000) n"


@pytest.fixture(autouse=True)
def published(db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v text); CREATE PUBLICATION p FOR TABLE t")


def slots(db):
    query = "SELECT slot_name FROM pg_replication_slots WHERE database = %(db)s OR slot_name = %(db)s"
    return [row[0] for row in db.rows(query, {"db": db.name})]


def read_all(snapshot):
    return [row for table in snapshot.tables for row in snapshot.rows(table)]


def write_until(db, stop):
    with db.connect() as connection:
        while not stop.is_set():
            connection.execute("INSERT INTO t SELECT coalesce(max(id), 0) + 1 FROM t")


@pytest.mark.versions
def test_under_constant_writes_each_row_is_either_copied_or_streamed(db, replication):
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(write_until, db, stop)
        try:
            wait_until(lambda: db.value("SELECT count(*) FROM t"), "the first row")
            with Snapshot(replication, db.name, "p") as snapshot:
                rows = read_all(snapshot)
                wait_until(lambda: db.value("SELECT count(*) FROM t") > len(rows) + 10, "later rows")
                stream = snapshot.stream()
        finally:
            stop.set()
        writer.result()
    db.execute("INSERT INTO t VALUES (0, 'last')")
    with stream:
        while rows[-1] != ("0", "last"):
            rows.append(read_until(stream, Decoder(), Insert)[-1].new)
    assert sorted(rows) == sorted(db.rows("SELECT id::text, v FROM t"))
    assert slots(db) == [db.name]
    assert not slot_row(db, db.name)["temporary"]


def test_copied_text_equals_the_stored_text(db, replication):
    texts = [None, "", "\\N", "\\", "\\\\n", "\\.", "é€😀\u2028", "".join(map(chr, range(1, 128)))]
    db.execute("INSERT INTO t SELECT n, v FROM unnest(%s::text[]) WITH ORDINALITY u(v, n)", [texts])
    with Snapshot(replication, db.name, "p") as snapshot:
        assert [value for _, value in read_all(snapshot)] == texts


@pytest.mark.versions
def test_a_copy_that_fails_midway_leaves_no_slot_and_can_be_tried_again(db, replication):
    db.execute(MANY_ROWS)

    def fail_midway():
        with Snapshot(replication, db.name, "p") as snapshot:
            next(snapshot.rows(snapshot.tables[0]))
            raise OSError("the sink is full")

    with pytest.raises(OSError, match="the sink is full"):
        fail_midway()
    assert slots(db) == []
    with Snapshot(replication, db.name, "p") as snapshot:
        assert len(read_all(snapshot)) == 20000
        snapshot.keep_slot()
    assert slots(db) == [db.name]


def test_a_copy_that_is_not_handed_over_leaves_no_slot(db, replication):
    with Snapshot(replication, db.name, "p") as snapshot:
        assert read_all(snapshot) == []
    assert slots(db) == []
    with pytest.raises(SnapshotError):
        read_all(snapshot)


def test_the_handover_is_refused_while_a_table_is_unread(db, replication):
    db.execute("INSERT INTO t VALUES (1), (2)")
    with Snapshot(replication, db.name, "p") as snapshot:
        next(snapshot.rows(snapshot.tables[0]))
        with pytest.raises(SnapshotError, match=r"no baseline for public\.t"):
            snapshot.stream()
    assert slots(db) == []


def test_rows_that_outlive_their_snapshot_raise_instead_of_ending(db, replication):
    db.execute(MANY_ROWS)
    with Snapshot(replication, db.name, "p") as snapshot:
        rows = snapshot.rows(snapshot.tables[0])
        next(rows)
    with pytest.raises(SnapshotError):
        list(rows)


def test_a_process_that_dies_during_the_copy_leaves_no_slot(db):
    program = (
        "import os, sys; from walferry.replication import *\n"
        "with Snapshot(ReplicationConnection.connect(sys.argv[1]), sys.argv[2], 'p'): os._exit(7)"
    )
    assert subprocess.run([sys.executable, "-c", program, db.url, db.name], check=False).returncode == 7
    wait_until(lambda: slots(db) == [], "the slots to go")


def test_a_taken_name_or_a_missing_publication_is_refused_before_the_copy(db, replication):
    with pytest.raises(PublicationError, match="absent"), Snapshot(replication, db.name, "absent"):
        pytest.fail("the block ran")
    assert slots(db) == []
    replication.create_logical_slot(db.name)
    with pytest.raises(psycopg.errors.DuplicateObject), Snapshot(replication, db.name, "p"):
        pytest.fail("the block ran")
    assert slots(db) == [db.name]


@pytest.mark.versions
def test_a_failover_slot_is_kept_or_refused_by_name(db, replication):
    if MAJOR < 17:
        with pytest.raises(UnsupportedOptionError, match="failover"):
            Snapshot(replication, db.name, "p", failover=True)
        return
    with Snapshot(replication, db.name, "p", failover=True) as snapshot:
        read_all(snapshot)
        snapshot.keep_slot()
    assert slot_row(db, db.name)["failover"]


def test_a_table_rewritten_as_the_snapshot_begins_is_an_error_and_not_empty(db, replication):
    db.execute("INSERT INTO t VALUES (1)")
    execute = replication.connection.execute

    def rewrite_once_the_slot_exists(query, **options):
        cursor = execute(query, **options)
        if "LOGICAL" in str(query):
            db.execute("ALTER TABLE t ALTER id TYPE bigint")
        return cursor

    replication.connection.execute = rewrite_once_the_slot_exists
    with pytest.raises(SnapshotError, match=r"public\.t was rewritten"), Snapshot(replication, db.name, "p"):
        pytest.fail("the block ran")
    assert slots(db) == []


def test_a_table_cannot_be_rewritten_before_its_turn(db, replication):
    with Snapshot(replication, db.name, "p"), pytest.raises(psycopg.errors.LockNotAvailable):
        db.execute("SET lock_timeout = '10ms'; TRUNCATE t")


@pytest.mark.versions
def test_the_roles_timeouts_do_not_end_the_copy_and_row_security_is_an_error(db):
    role = f"reader_{db.name}"
    timeouts = ["statement", "idle_in_transaction_session", *["transaction"] * (MAJOR >= 17)]
    db.execute(f"{MANY_ROWS}; CREATE ROLE {role} LOGIN REPLICATION; GRANT SELECT (id, v) ON t TO {role}")
    db.execute(";".join(f"ALTER ROLE {role} SET {each}_timeout = '500ms'" for each in timeouts))
    overdue = """
        SELECT now() - state_change > '600ms' FROM pg_stat_activity WHERE usename = %s AND state = %s
    """
    with ReplicationConnection.connect(db.url, user=role) as replication:
        with Snapshot(replication, db.name, "p") as snapshot:
            wait_until(lambda: db.value(overdue, [role, "idle in transaction"]), "the timeout to pass")
            rows = snapshot.rows(snapshot.tables[0])
            next(rows)
            wait_until(lambda: db.value(overdue, [role, "active"]), "the timeout to pass")
            assert len(list(rows)) == 19999

        db.execute("ALTER TABLE t ENABLE ROW LEVEL SECURITY")
        with (
            pytest.raises(psycopg.errors.InsufficientPrivilege, match="row-level security"),
            Snapshot(replication, db.name, "p") as snapshot,
        ):
            read_all(snapshot)
    assert slots(db) == []
