"""Every pgoutput message, as a real server sends it."""

from datetime import UTC, datetime
from typing import get_args

import psycopg
import pytest

from tests.integration.library.reading import only, wal_position
from tests.support.postgres import MAJOR, Postgres
from walferry import protocol as p
from walferry.protocol import LSN, UNCHANGED, Decoder, ProtocolError
from walferry.replication import ReplicationConnection, pgoutput_options

pytestmark = pytest.mark.versions

CHANGES = (p.Relation, p.Type, p.Insert, p.Update, p.Delete, p.Truncate, p.Message)
TOASTED = "x" * 3000
MANY_ROWS = "INSERT INTO t SELECT n FROM generate_series({0}, {0} + 999) n"
NEWEST_OPTIONS = {
    13: {},
    14: {"proto_version": 2, "messages": True, "streaming": True},
    15: {"proto_version": 3, "messages": True, "streaming": True, "two_phase": True},
}.get(MAJOR, {"proto_version": 4, "messages": True, "streaming": "parallel", "two_phase": True})


@pytest.fixture(scope="module")
def postgres():
    settings = {"max_prepared_transactions": 2, "logical_decoding_work_mem": "64kB", "autovacuum": "off"}
    with Postgres(settings={**settings, "track_commit_timestamp": "on"}) as server:
        yield server


@pytest.fixture
def sent(db, slot):
    """Runs statements while streaming, and returns the messages that they caused, raw and decoded."""

    def run(*statements, **options):
        raw = []
        with (
            ReplicationConnection.connect(db.url) as replication,
            replication.start_logical(slot, options=pgoutput_options("p", **options)) as stream,
            db.connect() as writer,
        ):
            for statement in statements:
                writer.execute(statement)
                # The server streams a transaction only if it reads it before its end.
                db.execute("SELECT pg_current_xact_id(), pg_logical_emit_message(true, 'flush', '')")
                raw += read_up_to(stream, wal_position(db))
        decoder = Decoder()
        run.raw = raw
        return [decoder.decode(data) for data in raw]

    return run


def read_up_to(stream, position):
    while True:
        frame = stream.read(0.02)
        if frame is None:
            stream.send(p.StandbyStatusUpdate(0, 0, 0, reply_requested=True))
        elif isinstance(frame, p.XLogData):
            yield frame.data
        elif frame.wal_end >= position:
            return


def refused_before(major, sent, option, **options):
    """On a server older than `major`, checks that it names the option that it lacks."""
    if major > MAJOR:
        with pytest.raises(psycopg.Error, match=option):
            sent(**options)
    return major > MAJOR


def test_a_transaction_carries_its_id_time_positions_and_relation(db, sent):
    before = wal_position(db)
    messages = sent("INSERT INTO t VALUES (1, 'é\t\\'), (2, NULL), (3, '')")
    begin, relation, *inserts, commit = messages[:6]
    oid, xid, time = db.rows("SELECT tableoid, xmin::text::int, pg_xact_commit_timestamp(xmin) FROM t")[0]

    assert begin == p.Begin(commit.commit_lsn, time, xid)
    assert commit.commit_time == time
    assert before < commit.commit_lsn < commit.end_lsn <= wal_position(db)
    columns = (p.RelationColumn("id", 23, -1, is_key=True), p.RelationColumn("v", 25, -1, is_key=False))
    assert relation == p.Relation(oid, "public", "t", "d", columns)
    assert inserts == [p.Insert(oid, row) for row in [("1", "é\t\\"), ("2", None), ("3", "")]]


def test_updates_and_deletes_carry_the_key_or_the_old_row_as_the_identity_says(db, sent):
    db.execute("ALTER TABLE t ALTER v SET STORAGE EXTERNAL")
    oid = db.value("SELECT 't'::regclass::oid")
    messages = sent(
        f"INSERT INTO t VALUES (1, '{TOASTED}'), (5, 'five')",
        "UPDATE t SET id = 1 WHERE id = 1; UPDATE t SET id = 2 WHERE id = 1; DELETE FROM t WHERE id = 2",
        "ALTER TABLE t REPLICA IDENTITY FULL; UPDATE t SET v = NULL; DELETE FROM t",
    )
    assert only(p.Update | p.Delete, messages) == [
        p.Update(oid, ("1", UNCHANGED)),
        p.Update(oid, ("2", UNCHANGED), key=("1", None)),
        p.Delete(oid, key=("2", None)),
        p.Update(oid, ("5", None), old=("5", "five")),
        p.Delete(oid, old=("5", None)),
    ]
    assert only(p.Relation, messages)[-1].replica_identity == "f"


def test_types_origins_and_truncates_are_decoded(db, sent):
    db.execute("""
        CREATE TYPE mood AS ENUM ('ok'); CREATE DOMAIN label AS text;
        CREATE TABLE u (m mood, l label, n numeric(5, 2)); ALTER PUBLICATION p ADD TABLE u;
        SELECT pg_replication_origin_create('elsewhere')
    """)
    mood, label, t, u = db.rows(
        "SELECT 'mood'::regtype::oid, 'label'::regtype::oid, 't'::regclass::oid, 'u'::regclass::oid"
    )[0]
    messages = sent(
        "TRUNCATE t, u CASCADE; TRUNCATE t RESTART IDENTITY",
        "SELECT pg_replication_origin_session_setup('elsewhere')",
        "SELECT pg_replication_origin_xact_setup('AB/CD', '2001-02-03 04:05:06.789Z');"
        "INSERT INTO t VALUES (1)",
    )
    assert set(only(p.Type, messages)) == {
        p.Type(mood, "public", "mood"),
        p.Type(label, "pg_catalog", "text"),
    }
    assert only(p.Truncate, messages) == [p.Truncate((t, u), True, False), p.Truncate((t,), False, True)]
    (origin,) = only(p.Origin, messages)[-1:]
    assert origin == p.Origin(LSN.parse("AB/CD"), "elsewhere")
    assert messages[messages.index(origin) - 1].commit_time == datetime(2001, 2, 3, 4, 5, 6, 789000, UTC)
    numeric = next(each for each in only(p.Relation, messages) if each.oid == u).columns[2]
    assert numeric.type_modifier == (5 << 16 | 2) + 4


def test_changes_from_another_origin_can_be_left_out(db, sent):
    if refused_before(16, sent, "origin", origin="none"):
        return
    db.execute("SELECT pg_replication_origin_create('left out')")
    replayed = "SELECT pg_replication_origin_session_setup('left out'); INSERT INTO t VALUES (2)"
    messages = sent("INSERT INTO t VALUES (1)", replayed, origin="none")
    assert [each.new for each in only(p.Insert, messages)] == [("1", None)]


def test_binary_columns_and_logical_messages_are_bytes(sent):
    if refused_before(14, sent, "messages", messages=True):
        return
    messages = sent(
        "INSERT INTO t VALUES (258, 'é'); SELECT pg_logical_emit_message(true, 'in', '\\x00ff'::bytea)",
        "SELECT pg_logical_emit_message(false, 'out', 'text')",
        binary=True,
        messages=True,
    )
    assert only(p.Insert, messages)[0].new == (b"\0\0\1\2", "é".encode())
    emitted = [(each.transactional, each.prefix, each.content) for each in only(p.Message, messages)]
    assert [each for each in emitted if each[1] != "flush"] == [
        (True, "in", b"\0\xff"),
        (False, "out", b"text"),
    ]


@pytest.mark.parametrize(("since", "version", "mode"), [(14, 2, True), (16, 4, "parallel")])
def test_a_streamed_transaction_names_the_subtransaction_that_aborts(db, sent, since, version, mode):
    if refused_before(since, sent, "streaming|proto_version", proto_version=version, streaming=mode):
        return
    messages = sent(
        f"BEGIN; {MANY_ROWS.format(1000)}",
        f"SAVEPOINT s; {MANY_ROWS.format(2000)}",
        "ROLLBACK TO s; INSERT INTO t VALUES (1); COMMIT",
        "INSERT INTO t VALUES (2)",
        proto_version=version,
        streaming=mode,
    )
    (abort,), (commit,) = only(p.StreamAbort, messages), only(p.StreamCommit, messages)
    starts, inserts = only(p.StreamStart, messages), only(p.Insert, messages)

    assert abort.xid == commit.xid != abort.subxid
    assert (abort.abort_lsn is not None, abort.abort_time is not None) == (version == 4, version == 4)
    assert starts == [p.StreamStart(commit.xid, first_segment=not n) for n in range(len(starts))]
    assert len(only(p.StreamStop, messages)) == len(starts) > 1
    kept = sorted(int(each.new[0]) for each in inserts if each.xid != abort.subxid)
    assert kept == [row[0] for row in db.rows("SELECT id FROM t ORDER BY id")]
    assert len(kept) < len(inserts)
    assert inserts[-1].xid is None


def test_prepared_transactions_are_sent_when_prepared_and_when_decided(db, sent):
    if refused_before(15, sent, "two_phase", proto_version=3, two_phase=True):
        return
    messages = sent(
        "BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION 'kept'",
        "COMMIT PREPARED 'kept'",
        f"BEGIN; {MANY_ROWS.format(1000)}; PREPARE TRANSACTION 'undone'",
        "ROLLBACK PREPARED 'undone'",
        proto_version=3,
        two_phase=True,
        streaming=True,
    )
    kinds = p.BeginPrepare | p.Prepare | p.CommitPrepared | p.StreamPrepare | p.RollbackPrepared
    begin, prepare, commit, streamed, rollback = only(kinds, messages)
    xid, time = db.rows("SELECT xmin::text::int, pg_xact_commit_timestamp(xmin) FROM t")[0]

    assert begin == p.BeginPrepare(prepare.prepare_lsn, prepare.end_lsn, prepare.prepare_time, xid, "kept")
    assert prepare == p.Prepare(begin.prepare_lsn, begin.end_lsn, begin.prepare_time, xid, "kept")
    assert commit == p.CommitPrepared(commit.commit_lsn, commit.end_lsn, time, xid, "kept")
    assert prepare.end_lsn <= commit.commit_lsn < commit.end_lsn
    assert (type(streamed), streamed.gid) == (p.StreamPrepare, "undone")
    assert rollback == p.RollbackPrepared(
        streamed.end_lsn,
        rollback.end_lsn,
        streamed.prepare_time,
        rollback.rollback_time,
        streamed.xid,
        "undone",
    )
    assert rollback.rollback_time > rollback.prepare_time


def test_every_cut_or_altered_real_message_parses_or_raises_the_protocol_error(db, sent):
    db.execute("CREATE TYPE mood AS ENUM ('ok'); ALTER TABLE t ADD m mood")
    db.execute("SELECT pg_replication_origin_create('altered')")
    messages = sent(
        "INSERT INTO t VALUES (1, 'é'); UPDATE t SET id = 2; DELETE FROM t; TRUNCATE t",
        f"BEGIN; {MANY_ROWS.format(1000)}; SAVEPOINT s; {MANY_ROWS.format(2000)}",
        "ROLLBACK TO s; COMMIT",
        "BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION 'a'",
        "COMMIT PREPARED 'a'",
        f"BEGIN; {MANY_ROWS.format(3000)}; PREPARE TRANSACTION 'b'",
        "ROLLBACK PREPARED 'b'",
        "SELECT pg_replication_origin_session_setup('altered'); INSERT INTO t VALUES (2)",
        **NEWEST_OPTIONS,
    )
    samples = {}
    for message, raw in zip(messages, sent.raw, strict=True):
        is_change = isinstance(message, CHANGES)
        samples[type(message), is_change and message.xid is not None] = raw
    if MAJOR >= 15:
        assert {kind for kind, _ in samples} == set(get_args(p.PgoutputMessage))

    for (kind, streamed), raw in samples.items():
        for size in range(len(raw)):
            # Cut after its ids, a StreamAbort is a whole one of protocol version 2.
            assert outcome(raw[:size], streamed) is ProtocolError or (kind, size) == (p.StreamAbort, 9)
        assert outcome(raw + b"\0", streamed) is ProtocolError
        for index in range(1, len(raw)):
            for byte in (0x00, 0x7F, 0x80, 0xFF, *b"NKOtbun"):
                assert outcome(raw[:index] + bytes([byte]) + raw[index + 1 :], streamed) in (
                    kind,
                    ProtocolError,
                )


def outcome(data, streamed):
    decoder = Decoder()
    if streamed:
        decoder.decode(b"S\0\0\0\1\1")
    try:
        return type(decoder.decode(data))
    except ProtocolError:
        return ProtocolError
