"""What a real server streams under protocol 2 comes out as under protocol 1, or is found to need that."""

from contextlib import contextmanager

import pytest

from tests.integration.large import histories
from tests.integration.large.histories import fill
from tests.support.streamed import meaning, reassembled, xlog_data
from tests.support.waiting import wait_until
from walferry.pipeline.stream.large_transactions import LargeTransactions, NeedsProtocol1, SourceChecks
from walferry.postgres import streaming
from walferry.protocol.boundaries import PAYLOAD
from walferry.watchdog import Watchdog

pytestmark = pytest.mark.versions


class Slot:
    """Decodes the same WAL under both protocols. It also stands in for the daemon's pool."""

    def __init__(self, db):
        self._db = db
        db.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [db.name])
        counted = "SELECT pg_stat_get_tuples_inserted('pg_publication_rel'::regclass)"
        wait_until(lambda: db.value(counted) == 3, "the server's statistics")
        self.open()

    def open(self):
        """As a new attempt does."""
        with self.connection() as connection:
            self.initial = streaming.droppable(connection)

    @contextmanager
    def connection(self):
        with self._db.connect() as connection:
            yield connection

    def frames(self, version):
        rows = self._db.rows(
            "SELECT data, (lsn - '0/0')::bigint FROM pg_logical_slot_peek_binary_changes(%s, NULL, NULL,"
            " 'publication_names', 'app', 'messages', 'on', 'proto_version', %s, 'streaming', %s)",
            [self._db.name, str(version), "on" if version == 2 else "off"],
        )
        return [xlog_data(*row) for row in rows]

    def reassemble(self, frames):
        assert any(frame[PAYLOAD] == ord("S") for frame in frames), "nothing was streamed"
        checks = SourceChecks(self, self._db.name, Watchdog(60), self.initial)
        return reassembled(LargeTransactions(checks, None, keeps_empty=self._db.server.major < 15), frames)

    def assert_needs_protocol_1(self, why):
        with pytest.raises(NeedsProtocol1, match=why):
            self.reassemble(self.frames(2))


@pytest.fixture
def slot(db):
    return Slot(db)


@pytest.mark.parametrize(
    "write",
    [
        histories.interleaved,
        histories.savepoints,
        histories.without_changes,
        histories.prepared,
        histories.truncates_and_ddl,
    ],
)
def test_every_change_has_the_same_bytes_lsn_and_description_under_both_protocols(db, slot, write):
    write(db)
    assert meaning(slot.reassemble(slot.frames(2))) == meaning(slot.frames(1))


def test_a_logical_message_needs_protocol_1_since_it_does_not_say_which_savepoint_it_belongs_to(db, slot):
    db.execute(f"SELECT pg_logical_emit_message(true, 'note', 'text'); {fill('t', 0)}")
    slot.assert_needs_protocol_1("logical message")


@pytest.mark.parametrize(("opening", "why"), [("", "it has a"), ("TRUNCATE t;", "it may have a")])
def test_an_origin_needs_protocol_1_also_where_the_stream_leaves_it_out(db, slot, opening, why):
    with db.connect() as session:
        session.execute("SELECT pg_replication_origin_create('o'), pg_replication_origin_session_setup('o')")
        try:
            session.execute(opening + fill("t", 0))
            slot.assert_needs_protocol_1(f"{why} replication origin")
        finally:
            session.execute("SELECT pg_replication_origin_session_reset(), pg_replication_origin_drop('o')")


def test_a_rollback_to_a_savepoint_beside_ddl_needs_protocol_1_since_the_server_loses_the_new_column(
    db, slot
):
    with db.connect() as session:
        session.execute("BEGIN; SAVEPOINT a; INSERT INTO t VALUES (0)")
        db.execute("ALTER TABLE other ADD later int")
        session.execute(f"{fill('t', 1)}; ROLLBACK TO a; INSERT INTO other VALUES (1, 'one', 1); COMMIT")
    slot.assert_needs_protocol_1("at about the time of some DDL")


@pytest.mark.parametrize(
    "dropping", ["ALTER PUBLICATION app DROP TABLE other", "ALTER TABLE other DROP CONSTRAINT other_pkey"]
)
def test_a_rollback_to_a_savepoint_beside_ddl_that_only_deletes_catalog_rows_needs_protocol_1(
    db, slot, dropping
):
    with db.connect() as session:
        session.execute("BEGIN; SAVEPOINT a; INSERT INTO t VALUES (0)")
        db.execute(dropping)
        session.execute(f"{fill('t', 1)}; ROLLBACK TO a; INSERT INTO other VALUES (1); COMMIT")
    slot.assert_needs_protocol_1("an index or a listing has changed")
    slot.open()
    slot.assert_needs_protocol_1("began before this stream")


def test_a_key_that_has_come_and_gone_since_the_stream_began_is_seen(db, slot):
    counted = "SELECT pg_stat_get_tuples_inserted('pg_index'::regclass)"
    before = db.value(counted)
    db.execute("ALTER TABLE unpublished ADD PRIMARY KEY (id)")
    db.execute("ALTER TABLE unpublished DROP CONSTRAINT unpublished_pkey")
    wait_until(lambda: db.value(counted) > before, "the server's statistics")
    with db.connect() as connection:
        assert streaming.droppable(connection).digest != slot.initial.digest


def test_a_table_that_is_described_anew_while_a_transaction_is_open_needs_protocol_1(db, slot):
    with db.connect() as session:
        session.execute(f"BEGIN; {fill('t', 0)}")
        db.execute("ALTER SCHEMA public RENAME TO renamed; INSERT INTO renamed.t VALUES (-1)")
        db.execute("ALTER SCHEMA renamed RENAME TO public")
        session.execute("COMMIT")
    slot.assert_needs_protocol_1("altered meanwhile")
