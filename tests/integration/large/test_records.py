"""A daemon under protocol 2 publishes what one beside it publishes under protocol 1."""

import re

import pytest

from tests.integration.large import histories
from tests.integration.large.histories import fill
from tests.support.copies import assert_versions_rise, request
from tests.support.daemon import WALFERRY
from tests.support.mirror import fold
from tests.support.pauses import await_paused, set_limit
from tests.support.postgres import NEWEST_MAJOR
from tests.support.release import released_walferry
from tests.support.streamed import LEAST_MEMORY
from tests.support.waiting import wait_until

TABLES = ("t", "other", "parts")
READ_AGAIN = "will be read again under protocol 1"
_CLOCKS = re.compile(rb'("op":"\w"),"ts_ms":\d+,"ts_us":\d+,"ts_ns":\d+')
_PREVIOUS_COMMIT = re.compile(rb'"sequence":"\[[^,]*,')  # which a new attempt does not know
_VERSION = re.compile(rb'"lsn":\d+')  # which it therefore raises; the sequence keeps the change's own LSN


class Pair:
    """Two pipelines of one database. SKIP_ORIGINS keeps the second under protocol 1."""

    def __init__(self, db, kafka, own_pipeline):
        settings = {"publications": "app", "transaction_records": "true", "on_truncate": "record"}
        self.streaming = own_pipeline(db, kafka, **settings)
        self.plain = own_pipeline(db, kafka, **settings, skip_origins="none")
        self._db = db

    def start(self, **settings):
        daemons = [self.streaming.launch(**settings), self.plain.launch()]
        for daemon in daemons:
            daemon.wait_state("streaming")
        self.drain()

    def drain(self):
        self._db.execute("INSERT INTO unpublished VALUES (0)")  # which flushes the WAL of open transactions
        self.streaming.drain(30)
        self.plain.drain(30)

    def reasons(self):
        return [entry["why"] for entry in self.streaming.daemon.logs(READ_AGAIN)]

    def assert_same_records(self, *, is_one_attempt):
        self.drain()
        for topic in [f"public.{table}" for table in TABLES] + (["transaction"] if is_one_attempt else []):
            ours, theirs = (_records(each, topic, is_one_attempt) for each in (self.streaming, self.plain))
            for our, their in zip(ours, theirs, strict=True):
                assert our == their
        for table in TABLES:
            held = {(row["id"], row["v"]) for row in fold(self.streaming.records(table))}
            assert held == set(self._db.rows(f"SELECT id, v FROM {table}"))
            assert_versions_rise([each for each in self.streaming.records(table) if each.raw_key])


def _records(pipeline, topic, is_one_attempt):
    def comparable(value):
        value = _CLOCKS.sub(rb"\1", value.replace(pipeline.name.encode(), b""))
        return value if is_one_attempt else _VERSION.sub(b"", _PREVIOUS_COMMIT.sub(b"", value))

    return [
        (record.partition, record.raw_key, comparable(record.raw_value or b""), record.headers)
        for record in pipeline.kafka.read(f"{pipeline.name}.{topic}")
    ]


def statistic(pipeline, name):
    query = f"SELECT {name} FROM pg_stat_replication_slots WHERE slot_name = %s"
    return pipeline.db.value(query, [pipeline.slot])


def protocol(pipeline):
    """That of the main stream, as the server shows its command."""
    query = """SELECT substring(query from 'proto_version"? ''(.)') FROM pg_stat_activity
               JOIN pg_replication_slots ON pid = active_pid WHERE slot_name = %s"""
    return pipeline.db.value(query, [pipeline.slot])


def await_arriving(pipeline):
    def shown():
        findings = pipeline.daemon.status().get("findings", ())
        return [each for each in findings if each["headline"] == "a large transaction is arriving"]

    return pipeline.daemon.wait_until(shown, "a large transaction on the status page", 20)


@pytest.fixture
def pair(db, kafka, own_pipeline):
    return Pair(db, kafka, own_pipeline)


@pytest.mark.versions
def test_interleaved_undone_prepared_and_altering_transactions_give_the_same_bytes(pair, db):
    pair.start()
    histories.interleaved(db)
    histories.savepoints(db, pair.drain)
    histories.without_changes(db)
    histories.prepared(db)
    pair.drain()
    histories.truncates_and_ddl(db)
    pair.assert_same_records(is_one_attempt=True)
    assert pair.reasons() == []
    assert statistic(pair.streaming, "stream_txns") > 5
    assert statistic(pair.plain, "stream_txns") == 0


@pytest.mark.extended
def test_other_tables_flow_and_pause_while_one_is_open_and_kills_around_its_commit_change_nothing(pair, db):
    pair.start()
    pipeline = pair.streaming
    with db.connect() as session:
        session.execute(f"BEGIN; {fill('t', 0)}; {fill('parts', 0)}")
        db.execute("INSERT INTO other VALUES (1)")
        [shown] = await_arriving(pipeline)
        assert shown["level"] == "info"
        pair.drain()
        assert (len(pipeline.records("other")), pipeline.records("t")) == (1, [])
        assert statistic(pipeline, "spill_bytes") == 0

        pipeline.daemon.kill()
        session.execute(fill("t", 2000))
        pipeline.start()
        request(pipeline, "parts", "pause")
        await_paused(pipeline)
        session.execute(f"{fill('parts', 2000)}; {fill('t', 4000, 20_000)}; COMMIT")
    wait_until(lambda: any(pipeline.kafka.scan_all([pipeline.topic("t")], "read_uncommitted")), "a record")
    pipeline.daemon.kill()
    pipeline.start()
    with db.connect() as session:
        session.execute(f"BEGIN; {fill('parts', 4000)}")
        request(pipeline, "parts", "resume")
        await_paused(pipeline, 0)
        session.execute("COMMIT")
    pair.assert_same_records(is_one_attempt=False)


@pytest.mark.extended
def test_without_scratch_space_it_is_read_again_under_protocol_1_and_later_ones_stream_again(pair, db):
    pair.start(scratch_bytes="200Ki", check_seconds=0.1)
    pipeline = pair.streaming
    db.execute(f"BEGIN; {fill('t', 0, 6000)}; ROLLBACK; INSERT INTO other VALUES (1)")
    pair.drain()
    assert pair.reasons() == []
    db.execute(fill("t", 0, 6000))
    db.execute("INSERT INTO other VALUES (2)")
    pair.drain()
    assert pair.reasons() == ["it needs more than WALFERRY_SCRATCH_BYTES"]
    wait_until(lambda: protocol(pipeline) == "2", "protocol 2", 20)
    db.execute(fill("t", 6000))
    pair.assert_same_records(is_one_attempt=False)
    assert len(pair.reasons()) == 1
    assert pipeline.daemon.metric("walferry_restarts_total") == 0


@pytest.mark.extended
def test_rows_of_a_savepoint_whose_rollback_the_server_does_not_report_are_not_published(pair, db):
    """The server spills what comes before a new stream's position, and streams it at the next change."""
    pair.start()
    with db.connect() as session:
        session.execute(f"BEGIN; INSERT INTO t VALUES (0); SAVEPOINT a; {fill('t', 1, 10_000)}")
        pair.drain()
        pair.streaming.daemon.kill()
        session.execute("INSERT INTO t VALUES (-1)")
        pair.streaming.start()
        pair.drain()
        session.execute("ROLLBACK TO a; COMMIT")
    pair.assert_same_records(is_one_attempt=False)
    assert pair.reasons() == ["PostgreSQL did not report a rollback to a savepoint"]


@pytest.mark.extended
def test_a_row_that_the_server_cannot_decode_stops_nothing_if_it_is_rolled_back(
    own_postgres, own_pipeline, kafka
):
    db = own_postgres(NEWEST_MAJOR, **LEAST_MEMORY).admin
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v text); CREATE TABLE other (id int PRIMARY KEY)")
    pipeline = own_pipeline(db, kafka)
    pipeline.publish("FOR TABLE t WHERE (1 / id >= 0), other")
    pipeline.start()
    with db.connect() as session:
        session.execute(f"BEGIN; {fill('t', 0)}")
        db.execute("INSERT INTO other VALUES (1)")
        pipeline.assert_mirrors("other")
        session.execute("ROLLBACK")
    assert pipeline.daemon.logs(READ_AGAIN)[0]["why"] == "PostgreSQL failed to decode it"
    assert pipeline.daemon.metric("walferry_restarts_total") == 0


@pytest.mark.extended
def test_a_position_that_0_2_0_stored_inside_a_transaction_is_continued_under_protocol_2(pipeline, db):
    pipeline.publish("FOR TABLE t")
    pipeline.configure(on_table_fault="block")
    pipeline.program = released_walferry("0.2.0")
    pipeline.start().kill()
    with (
        db.connect() as session,
        session.transaction(),
        session.cursor().copy("COPY t (id, v) FROM STDIN") as copy,
    ):
        for number in range(3000):
            copy.write_row((number, "x" * 9_000_000 if number == 1700 else "short"))
    pipeline.launch().wait_state("blocked")
    pipeline.daemon.kill()
    assert len(pipeline.records("t")) == 1700
    set_limit(pipeline, 20_000_000)
    pipeline.program = WALFERRY
    pipeline.start()
    pipeline.drain()
    assert sorted(record.key["id"] for record in pipeline.records("t")) == list(range(3000))
    assert statistic(pipeline, "stream_txns") > 0
