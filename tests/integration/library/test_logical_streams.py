from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.integration.library.reading import PATIENCE, confirmed, next_data, only, read_until, slot_row
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until
from walferry.protocol import (
    LSN,
    Commit,
    Decoder,
    Insert,
    PrimaryKeepalive,
    StandbyStatusUpdate,
    XLogData,
    parse_frame,
)
from walferry.replication import ReplicationConnection, StreamEnded, pgoutput_options

OPTIONS = pgoutput_options("p")
BIG_TRANSACTION = "INSERT INTO t SELECT n, repeat('x', 500) FROM generate_series(1, 20000) n"


def read_frames_forever(stream, into):
    while True:
        frames = stream.read_frames(PATIENCE, 1 << 20)
        assert frames, "the stream went silent"
        into += map(parse_frame, frames)


def kinds(frames):
    return b"".join(frame.data[:1] for frame in only(XLogData, frames))


@pytest.mark.versions
def test_only_what_was_confirmed_is_not_sent_again(db, replication, slot):
    db.execute("INSERT INTO t VALUES (1)")
    db.execute("INSERT INTO t VALUES (2)")
    with replication.start_logical(slot, options=OPTIONS) as stream:
        stream.status_interval = 0.001
        first = read_until(stream, Decoder(), Commit)[-1]
        stream.confirm(first.end_lsn)
        read_until(stream, Decoder(), Commit)
        stream.read(0.01)
    assert confirmed(db, slot) == first.end_lsn
    assert not slot_row(db, slot)["active"]

    with pytest.raises(psycopg.ProgrammingError, match="connect again"):
        replication.start_logical(slot, options=OPTIONS)
    with ReplicationConnection.connect(db.url) as again, again.start_logical(slot, options=OPTIONS) as stream:
        assert [each.new for each in only(Insert, read_until(stream, Decoder(), Commit))] == [("2", None)]


def test_a_start_position_skips_earlier_commits(db, replication, slot):
    db.execute("INSERT INTO t VALUES (1)")
    start = replication.identify_system().xlog_pos
    db.execute("INSERT INTO t VALUES (2)")
    with replication.start_logical(slot, start, OPTIONS) as stream:
        assert read_until(stream, Decoder(), Insert)[-1].new == ("2", None)


@pytest.mark.versions
def test_another_plugin_streams_with_its_own_options(db, replication):
    replication.create_logical_slot(db.name, "test_decoding", snapshot="nothing")
    db.execute("CREATE TABLE t AS SELECT 1 AS id")
    options = {"include-xids": "off", "skip-empty-xacts": "on"}
    with replication.start_logical(db.name, options=options) as stream:
        lines = [next_data(stream).data for _ in range(3)]
    assert lines == [b"BEGIN", b"table public.t: INSERT: id[integer]:1", b"COMMIT"]


@pytest.mark.versions
def test_publications_with_quotes_commas_and_backslashes_are_found(db, replication):
    db.execute("""CREATE TABLE a (id int); CREATE PUBLICATION "P'x,Y" FOR TABLE a""")
    db.execute("""CREATE TABLE b (id int); CREATE PUBLICATION " é""\\%" FOR TABLE b""")
    replication.create_logical_slot(db.name, snapshot="nothing")
    db.execute("INSERT INTO a VALUES (1); INSERT INTO b VALUES (2)")
    with replication.start_logical(db.name, options=pgoutput_options(["P'x,Y", ' é"\\%'])) as stream:
        assert [each.new for each in only(Insert, read_until(stream, Decoder(), Commit))] == [("1",), ("2",)]


@pytest.mark.versions
def test_a_refused_start_raises_the_servers_error_and_the_connection_goes_on(db, replication, slot):
    with pytest.raises(psycopg.Error) as missing:
        replication.start_logical("missing", options=OPTIONS)
    with pytest.raises(psycopg.Error, match="no_such_option"):
        replication.start_logical(slot, options={**OPTIONS, "no_such_option": "on"})
    assert missing.value.sqlstate == "42704"
    assert replication.identify_system().dbname == db.name


@pytest.mark.versions
def test_frames_that_arrive_with_an_error_are_returned_before_it(db, replication, slot):
    db.execute("INSERT INTO t VALUES (1)")
    stream = replication.start_logical(slot, options=OPTIONS)
    pid = replication.connection.info.backend_pid
    sent = "SELECT sent_lsn >= %s FROM pg_stat_replication WHERE pid = %s"
    end = db.value("SELECT pg_current_wal_flush_lsn()")
    wait_until(lambda: db.value(sent, [end, pid]), "the transaction to be sent")
    db.execute("SELECT pg_terminate_backend(%s)", [pid])
    wait_until(lambda: not slot_row(db, slot)["active"], "the walsender to exit")

    frames = [parse_frame(frame) for frame in stream.read_frames(PATIENCE, 1 << 20)]
    stream.send(StandbyStatusUpdate(0, 0, 0))
    with pytest.raises(psycopg.errors.AdminShutdown):
        read_frames_forever(stream, frames)
    assert kinds(frames) == b"BRIC"


def test_an_error_while_decoding_follows_the_earlier_frames_and_the_connection_goes_on(db, slot):
    db.execute("INSERT INTO t VALUES (1, 'plain')")
    db.execute("INSERT INTO t VALUES (2, '€ has no place in Latin-1')")
    frames = []
    with ReplicationConnection.connect(db.url, client_encoding="LATIN1") as replication:
        with (
            pytest.raises(psycopg.errors.UntranslatableCharacter),
            replication.start_logical(slot, options=OPTIONS) as stream,
        ):
            read_frames_forever(stream, frames)
        assert kinds(frames).startswith(b"BRIC")
        assert replication.identify_system().dbname == db.name


def test_a_cut_connection_raises_instead_of_ending_the_iteration(db, slot):
    with (
        Proxy(db.server.port) as proxy,
        ReplicationConnection.connect(db.url, port=proxy.port) as replication,
    ):
        stream = replication.start_logical(slot, options=OPTIONS)
        proxy.cut()
        with pytest.raises(psycopg.OperationalError, match="closed the connection"), stream:
            list(stream)


def test_a_silent_server_times_out_reads_and_the_close(db, slot):
    with (
        Proxy(db.server.port) as proxy,
        ReplicationConnection.connect(db.url, port=proxy.port) as replication,
    ):
        stream = replication.start_logical(slot, options=OPTIONS)
        proxy.stall()
        wait_until(lambda: stream.read_frames(0.05, 1 << 20) == [], "the frames on their way to be read")
        wait_until(lambda: stream.read(0.05) is None, "a read to time out")
        with pytest.raises(psycopg.OperationalError, match="did not answer in time"):
            stream.close(timeout=0.1)
        assert replication.connection.closed


def test_batches_stop_at_the_byte_limit_and_lose_nothing(db, replication, slot):
    db.execute(BIG_TRANSACTION)
    db.execute("INSERT INTO t VALUES (0, repeat('y', 3000000))")
    frames = []
    with replication.start_logical(slot, options=OPTIONS) as stream:
        while not frames or bytes(frames[-1][25:26]) != b"I" or len(frames[-1]) < 3_000_000:
            batch = stream.read_frames(PATIENCE, 10_000)
            assert batch
            assert sum(map(len, batch[:-1])) < 10_000
            frames += batch
    assert kinds(map(parse_frame, frames)) == b"BR" + b"I" * 20000 + b"CBI"


@pytest.mark.versions
def test_closing_in_the_middle_of_a_transaction_leaves_the_connection_ready(db, replication, slot):
    db.execute(BIG_TRANSACTION)
    before = confirmed(db, slot)
    with replication.start_logical(slot, options=OPTIONS) as stream:
        read_until(stream, Decoder(), Insert)
    assert confirmed(db, slot) == before
    replication.drop_slot(slot)
    with pytest.raises(StreamEnded):
        stream.confirm(LSN(1))


def test_a_reply_is_sent_when_asked_for_by_read_but_not_by_read_frames(db, slot):
    reply_time = "SELECT reply_time FROM pg_stat_replication WHERE pid = %s"
    with ReplicationConnection.connect(db.url, options="-c wal_sender_timeout=4s") as replication:
        pid = replication.connection.info.backend_pid
        with replication.start_logical(slot, options=OPTIONS) as stream:
            stream.status_interval = PATIENCE
            frames = []
            while not any(frame.reply_requested for frame in only(PrimaryKeepalive, frames)):
                frames = [parse_frame(frame) for frame in stream.read_frames(PATIENCE, 1)]
            assert db.value(reply_time, [pid]) is None
            stream.send(StandbyStatusUpdate(0, 0, 0))

            first = wait_until(lambda: db.value(reply_time, [pid]), "our reply")
            next(frame for frame in stream if frame.reply_requested)
            wait_until(lambda: db.value(reply_time, [pid]) > first, "the automatic reply")


@pytest.mark.versions
def test_a_shutdown_ends_the_stream_without_waiting_for_or_causing_a_confirmation(own_postgres):
    server = own_postgres()
    db = server.admin
    db.execute("CREATE TABLE t (id int); CREATE PUBLICATION p FOR TABLE t")
    with ReplicationConnection.connect(db.url) as replication, ThreadPoolExecutor() as pool:
        replication.create_logical_slot("s", snapshot="nothing")
        db.execute("INSERT INTO t VALUES (1)")
        db.execute("INSERT INTO t VALUES (2)")
        with replication.start_logical("s", options=OPTIONS) as stream:
            first = read_until(stream, Decoder(), Commit)[-1]
            stream.confirm(first.end_lsn)
            stopped = pool.submit(server.stop)
            with pytest.raises(StreamEnded):
                list(stream)
        stopped.result()
    server.start()
    assert confirmed(db, "s") <= first.end_lsn
