import shutil
import socket
import struct
import threading
import tracemalloc

import psycopg
import pytest
from psycopg.rows import dict_row

from tests.integration.library.reading import confirmed, only, read_until, slot_row, wal_position
from tests.support.postgres import MAJOR, Postgres
from walferry.protocol import LSN, Decoder, Insert
from walferry.replication import SqlSlots, UnsupportedOptionError, pgoutput_options

OPTIONS = pgoutput_options("p")


@pytest.fixture
def connection(db):
    with db.connect(row_factory=dict_row) as connection:
        yield connection


@pytest.fixture
def slots(connection):
    return SqlSlots(connection)


def peek(slots, slot, options=OPTIONS, **limits):
    with slots.peek(slot, options, **limits) as changes:
        return list(changes)


def ids(changes):
    return [int(insert.new[0]) for insert in only(Insert, (change.message for change in changes))]


def names(slots, db):
    return [slot.name for slot in slots.list() if slot.database == db.name]


def insert_each(db, *numbers):
    for number in numbers:
        db.execute("INSERT INTO t VALUES (%s)", [number])


@pytest.mark.versions
def test_slots_are_created_listed_and_dropped(db, slots):
    position = slots.create_logical(db.name, "test_decoding")
    slots.create_physical(f"{db.name}_wal", temporary=True, reserve_wal=True)
    logical, physical = (slot for slot in slots.list() if slot.name.startswith(db.name))

    assert (logical.plugin, logical.database, logical.temporary) == ("test_decoding", db.name, False)
    assert logical.restart_lsn <= logical.confirmed_flush_lsn == position == confirmed(db, db.name)
    assert (physical.plugin, physical.temporary, physical.wal_status) == (None, True, "reserved")

    db.execute("CREATE TABLE t AS SELECT 1 AS id")
    change = slots.get(db.name, {"skip-empty-xacts": "on"})[1]
    assert (change.data, change.message) == (b"table public.t: INSERT: id[integer]:1", None)
    slots.drop(db.name)
    assert slot_row(db, db.name) is None


@pytest.mark.versions
@pytest.mark.parametrize(("option", "since"), [("two_phase", 14), ("failover", 17)])
def test_a_slot_option_is_applied_or_refused_by_name(db, slots, option, since):
    if since > MAJOR:
        with pytest.raises(UnsupportedOptionError, match=option):
            slots.create_logical(db.name, **{option: True})
    else:
        slots.create_logical(db.name, **{option: True})
        assert [getattr(slot, option) for slot in slots.list() if slot.name == db.name] == [True]


@pytest.mark.versions
def test_peek_consumes_nothing_while_get_and_advance_do(db, slots, slot):
    insert_each(db, 1, 2)
    after_two = wal_position(db)
    insert_each(db, 3, 4)

    assert ids(peek(slots, slot)) == ids(peek(slots, slot)) == [1, 2, 3, 4]
    assert ids(peek(slots, slot, upto_lsn=after_two)) == [1, 2]
    assert ids(slots.get(slot, OPTIONS, upto_nchanges=1)) == [1]

    last = peek(slots, slot, upto_nchanges=1)[-1]
    assert last.lsn == last.message.end_lsn
    assert last.xid == db.value("SELECT xmin::text::int FROM t WHERE id = 2")
    assert Decoder().decode(last.data) == last.message
    assert slots.advance(slot, last.lsn) == last.lsn
    assert ids(slots.get(slot, OPTIONS)) == [3, 4]
    assert slots.get(slot, OPTIONS) == []


@pytest.mark.versions
@pytest.mark.parametrize("autocommit", [True, False])
def test_after_bad_options_the_connection_and_its_transaction_still_work(db, slot, autocommit):
    insert_each(db, 1)
    with db.connect(autocommit=autocommit) as connection:
        connection.execute("CREATE TEMPORARY TABLE mine AS SELECT 1")
        slots = SqlSlots(connection)
        for bad in ({}, {**OPTIONS, "proto_version": "99"}, {**OPTIONS, "it's {%s}": "on"}):
            with pytest.raises(psycopg.DatabaseError, match=r"proto_version|it's \{%s\}"):
                slots.get(slot, bad)
        with pytest.raises(psycopg.errors.UndefinedObject):
            peek(slots, "missing")
        assert ids(peek(slots, slot)) == [1]
        assert connection.execute("TABLE mine").fetchall() == [(1,)]


@pytest.mark.versions
def test_a_slot_in_use_is_read_through_a_copy_that_is_always_removed(db, replication, slots, slot):
    insert_each(db, 1, 2)
    with replication.start_logical(slot, options=OPTIONS) as stream:
        with pytest.raises(psycopg.errors.ObjectInUse):
            peek(slots, slot)
        with slots.temporary_copy(slot) as copy, slots.peek(copy, OPTIONS) as changes:
            assert ids(changes) == [1, 2]
        assert names(slots, db) == [slot]

        with pytest.raises(psycopg.DatabaseError, match="proto_version"), slots.temporary_copy(slot) as copy:
            peek(slots, copy, {})
        with pytest.raises(KeyboardInterrupt), slots.temporary_copy(slot) as copy, slots.peek(copy, OPTIONS):
            raise KeyboardInterrupt
        assert names(slots, db) == [slot]
        assert read_until(stream, Decoder(), Insert)[-1].new == ("1", None)


def test_a_large_transaction_is_peeked_at_in_bounded_memory_beside_other_queries(db, connection, slots, slot):
    db.execute("INSERT INTO t SELECT n, repeat('x', 10000) FROM generate_series(1, 3000) n")
    tracemalloc.start()
    try:
        with slots.peek(slot, OPTIONS) as changes:
            next(changes)
            assert connection.execute("SELECT 1 AS one").fetchone() == {"one": 1}
            total = sum(len(change.data) for change in changes)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5_000_000 < 30_000_000 < total


def test_text_is_decoded_in_the_connections_encoding(db, slot):
    db.execute("INSERT INTO t VALUES (1, 'é')")
    with db.connect(client_encoding="LATIN1") as connection:
        assert peek(SqlSlots(connection), slot)[2].message.new == ("1", "é")
    with db.connect(client_encoding="SQL_ASCII") as connection, pytest.raises(ValueError, match="UTF8"):
        SqlSlots(connection)


@pytest.mark.versions
def test_pending_changes_survive_a_restart_and_a_copy_of_the_data_directory(own_postgres, cleanup):
    server, clone = own_postgres(), Postgres()
    cleanup.callback(clone.close)
    server.admin.execute("CREATE TABLE t (id int); CREATE PUBLICATION p FOR TABLE t")
    with server.admin.connect() as connection:
        SqlSlots(connection).create_logical("s")
        insert_each(server.admin, 1, 2)
        assert ids(SqlSlots(connection).get("s", OPTIONS, upto_nchanges=1)) == [1]
    server.stop()
    shutil.rmtree(clone.data_dir)
    clone.run("cp", "-Rp", server.data_dir, clone.data_dir)

    for each in (server, clone):
        with each.start().admin.connect() as connection:
            assert ids(peek(SqlSlots(connection), "s")) == [2]


def message(kind, body=b""):
    return kind + struct.pack("!I", len(body) + 4) + body


def answer_with_no_rows(listener, completion):
    """Lets one client in, and ends each of its queries with `completion`."""
    ready = message(b"Z", b"I")
    client, _ = listener.accept()
    with client, client.makefile("rb") as incoming:
        incoming.read(int.from_bytes(incoming.read(4)) - 4)
        settings = (b"client_encoding\0UTF8\0", b"server_version\0" + b"18.0\0")
        client.sendall(message(b"R", bytes(4)) + b"".join(message(b"S", each) for each in settings) + ready)
        while (kind := incoming.read(1)) not in (b"", b"X"):
            incoming.read(int.from_bytes(incoming.read(4)) - 4)
            if kind in b"QS":
                client.sendall(completion + ready)


ONE_TEXT_COLUMN = message(b"T", b"\0\1c\0" + struct.pack("!IHIhih", 0, 0, 25, -1, -1, 0))


@pytest.mark.parametrize(
    ("completion", "error"),
    [
        (b"", psycopg.InternalError),
        (message(b"I"), psycopg.InterfaceError),
        (message(b"C", b"SELECT 0\0"), psycopg.OperationalError),
        (ONE_TEXT_COLUMN + message(b"C", b"SELECT 0\0"), psycopg.OperationalError),
    ],
    ids=["nothing", "an empty query", "no columns", "an empty table"],
)
def test_a_dead_server_that_answers_with_no_rows_raises(completion, error):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = threading.Thread(target=answer_with_no_rows, args=[listener, completion], daemon=True)
        server.start()
        url = f"postgresql://127.0.0.1:{listener.getsockname()[1]}?sslmode=disable&gssencmode=disable"
        with psycopg.connect(url, autocommit=True) as connection:
            slots = SqlSlots(connection)
            for call in (
                slots.list,
                lambda: peek(slots, "s"),
                lambda: slots.get("s", OPTIONS),
                lambda: slots.advance("s", LSN(1)),
                lambda: slots.create_logical("s"),
                lambda: slots.drop("s"),
            ):
                with pytest.raises(error):
                    call()
        server.join()
