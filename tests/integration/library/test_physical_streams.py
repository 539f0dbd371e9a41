import psycopg
import pytest

from tests.integration.library.reading import next_data, only, slot_row, wal_position
from tests.support.waiting import wait_until
from walferry.protocol import HotStandbyFeedback, XLogData
from walferry.replication import ReplicationConnection

pytestmark = pytest.mark.versions

SEGMENT_BYTES = 16 << 20


def wal_on_disk(server, timeline, start, end):
    content = b""
    for segment in range(start // SEGMENT_BYTES, (end - 1) // SEGMENT_BYTES + 1):
        name = f"{timeline:08X}{segment // 256:08X}{segment % 256:08X}"
        content += (server.data_dir / "pg_wal" / name).read_bytes()
    return content[start % SEGMENT_BYTES :][: end - start]


def read_wal(stream, start, end):
    wal = bytearray()
    while start + len(wal) < end:
        frame = next_data(stream)
        assert frame.wal_start == start + len(wal)
        wal += frame.data
    return wal[: end - start]


def test_streamed_wal_equals_the_servers_files_and_feedback_moves_the_slot(own_postgres):
    server = own_postgres()
    db = server.admin
    with ReplicationConnection.connect(db.url, physical=True) as replication:
        replication.create_physical_slot("s", reserve_wal=True)
        start = replication.identify_system().xlog_pos
        db.execute("CREATE TABLE t AS SELECT generate_series(1, 10000); SELECT pg_switch_wal()")
        xid = int(db.value("SELECT pg_current_xact_id()"))
        db.execute("DROP TABLE t")
        end = wal_position(db)
        assert start // SEGMENT_BYTES < end // SEGMENT_BYTES

        with replication.start_physical(start, slot="s") as stream:
            assert read_wal(stream, start, end) == wal_on_disk(server, 1, start, end)
            stream.confirm(end)
            stream.send(HotStandbyFeedback(xmin=xid, catalog_xmin=xid - 1))
        row = slot_row(db, "s")
        assert (row["restart_lsn"], row["xmin"], row["catalog_xmin"]) == (str(end), str(xid), str(xid - 1))
        assert stream.next_timeline is None

        with pytest.raises(psycopg.Error, match="timeline 7"):
            replication.start_physical(start, timeline=7)
        with (
            pytest.raises(psycopg.errors.UndefinedFile),
            replication.start_physical(end - end % SEGMENT_BYTES - 2 * SEGMENT_BYTES) as stream,
        ):
            next_data(stream)


def test_a_promotion_ends_the_stream_and_names_the_next_timeline(own_postgres, cleanup):
    primary = own_postgres(wal_keep_size="128MB")
    standby = cleanup.enter_context(primary.standby())
    with ReplicationConnection.connect(standby.url, physical=True) as replication:
        start = replication.identify_system().xlog_pos
        with replication.start_physical(start, timeline=1) as stream:
            primary.admin.execute("CREATE TABLE t (id int)")
            wait_until(lambda: standby.admin.value("SELECT to_regclass('t')"), "the standby to catch up")
            standby.promote()
            old = b"".join(frame.data for frame in only(XLogData, stream))
        fork = stream.next_start
        assert stream.next_timeline == 2
        assert old[: fork - start] == wal_on_disk(primary, 1, start, fork)

        history = replication.timeline_history(2)
        assert history.content == (standby.data_dir / "pg_wal" / history.filename).read_bytes()
        assert [(switch.timeline, switch.lsn) for switch in history.switches] == [(1, fork)]

        with replication.start_physical(fork, timeline=1) as stream:
            assert (list(stream), stream.next_timeline, stream.next_start) == ([], 2, fork)

        standby.admin.execute("INSERT INTO t VALUES (1)")
        end = wal_position(standby.admin)
        with replication.start_physical(fork, timeline=2) as stream:
            assert read_wal(stream, fork, end) == wal_on_disk(standby, 2, fork, end)
