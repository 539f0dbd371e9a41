"""A table moves between two pipelines while the application writes, and its topic does not notice."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.bank import TABLES, TOTAL, Bank, SumWatcher
from tests.support.copies import assert_versions_rise, awaiting, request
from tests.support.fixes import await_finding, run_as_printed
from tests.support.mirroring import MirrorProcess
from tests.support.moves import add, await_ready, drop, move_stage, taken_over
from tests.support.oracle import topics_that_hold
from tests.support.pipelines import assert_blocked, away, succeed
from tests.support.waiting import wait_until
from walferry.consumer import Change, Consumer

ROWS = 4


@pytest.fixture
def second(pipeline, own_pipeline, db, kafka):
    """Both have a table of their own. The first also has `t`, whose `body` is stored out of line."""
    db.execute(f"""
        CREATE TABLE t (id int PRIMARY KEY, n int, body text); ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
        INSERT INTO t SELECT id, 0, repeat('x', 3000) FROM generate_series(1, {ROWS}) id;
        CREATE TABLE first_own (n int); CREATE TABLE second_own (n int)
    """)
    pipeline.publish("FOR TABLE t, first_own")
    other = own_pipeline(db, kafka, topic_prefix=pipeline.name)
    other.publish("FOR TABLE second_own")
    return other


def start(*pipelines, **settings):
    for each in pipelines:
        each.configure(**settings)
        each.launch()
    for each in pipelines:
        each.daemon.wait_state("streaming")
        each.drain()


@contextmanager
def counting(db):
    """Each row has a writer that counts it up, twice in a transaction, so that some are always open."""
    stop = threading.Event()

    def count(row):
        with db.connect(autocommit=False) as connection:
            while not stop.is_set():
                for table in ("first_own", "second_own"):
                    connection.execute(f"INSERT INTO {table} VALUES (1)")
                    connection.execute("UPDATE t SET n = n + 1 WHERE id = %s", [row])
                    stop.wait(0.01 * row)
                connection.commit()

    with ThreadPoolExecutor(ROWS) as pool:
        writers = [pool.submit(count, row) for row in range(1, ROWS + 1)]
        try:
            yield
        finally:
            stop.set()
    for writer in writers:
        writer.result()


def assert_each_change_once_and_no_new_copy(owner):
    owner.assert_mirrors("t")
    records = owner.records("t")
    for row, last in owner.db.rows("SELECT id, n FROM t"):
        own = [(each.op, each.after["n"]) for each in records if each.key == {"id": row}]
        assert own == [("r", 0), *(("u", n) for n in range(1, last + 1))]
    assert {each.after["body"] for each in records} == {"x" * 3000}
    assert_versions_rise(records)


def test_a_table_moves_there_and_back_whichever_daemon_is_away(pipeline, second, db):
    start(pipeline, second)
    with counting(db):
        with taken_over(second, "t"):
            add(second, "t")
            assert second.name in await_finding(pipeline.daemon, "moving", "ready to move")["cause"]
            await_ready("t", second)
            run_as_printed(second, await_finding(second.daemon, "topic_owned")["commands"][0])

        with taken_over(pipeline, "t"), away(second):  # the giver sees nothing of the move
            add(pipeline, "t")
            await_ready("t", pipeline)
            db.execute("ALTER TABLE t ADD note text")
            drop(second, "t")
            wait_until(lambda: "has let its topic go" in move_stage(pipeline, "t"), "the taker to wait")

        with taken_over(second, "t"), away(second):  # nor does the taker
            add(second, "t")
            await_ready("t", pipeline)
            drop(pipeline, "t")
            await_finding(pipeline.daemon, "moving", "has yet to take it")
            assert f"pipeline {second.name} has yet to take it" in succeed(pipeline, "status")

    assert_each_change_once_and_no_new_copy(second)
    await_finding(pipeline.daemon, None, "streaming")


@pytest.mark.extended
def test_the_takers_changes_are_newer_than_one_that_the_giver_lifted(pipeline, second, db):
    start(pipeline, second)
    deleter, inserter = db.connect(autocommit=False), db.connect(autocommit=False)
    with deleter, inserter, taken_over(second, "t"):
        deleter.execute("DELETE FROM t WHERE id = 1")
        add(second, "t")
        wait_until(lambda: "open transactions" in move_stage(second, "t"), "the taker to wait")
        pid = inserter.info.backend_pid
        with ThreadPoolExecutor(1) as pool:
            inserted = pool.submit(inserter.execute, "INSERT INTO t VALUES (1, 5)")
            wait_until(lambda: db.value("SELECT pg_blocking_pids(%s)", [pid]), "the key to be awaited")
            db.execute("INSERT INTO first_own VALUES (1)")
            pipeline.drain()
            with away(pipeline):  # so that the giver lifts the delete above that commit
                pass
            deleter.commit()
        inserted.result()
        await_ready("t", second)
        drop(pipeline, "t")
    second.assert_mirrors("t")
    assert_versions_rise(second.records("t"))


@pytest.mark.extended
def test_a_table_moves_through_kills_and_pauses(pipeline, second, db):
    start(pipeline, second)
    with counting(db):
        with taken_over(second, "t"):
            request(pipeline, "t", "pause")
            add(second, "t")
            await_ready("t", second)
            second.daemon.kill()
            drop(pipeline, "t")
            await_finding(pipeline.daemon, "moving", "is moving to")
            pipeline.daemon.kill()
            request(pipeline, "t", "resume")
            pipeline.launch()
            second.launch()

        with taken_over(pipeline, "t"):
            add(pipeline, "t")
            await_ready("t", pipeline)
            request(pipeline, "t", "pause")
            await_finding(pipeline.daemon, "paused")
            drop(second, "t")
            await_finding(pipeline.daemon, "moving", "has moved here")
            pipeline.daemon.kill()
            request(pipeline, "t", "resume")
            pipeline.launch()

    assert_each_change_once_and_no_new_copy(pipeline)


@pytest.mark.extended
def test_what_cannot_be_shown_costs_a_copy_and_a_sweep(pipeline, second, db):
    start(pipeline, second)
    with awaiting(second, "copied a table", "t"), db.connect(autocommit=False) as across_both:
        across_both.execute("UPDATE t SET n = 1 WHERE id = 1")
        add(second, "t")
        wait_until(lambda: "open transactions" in move_stage(second, "t"), "the taker to say what it awaits")
        drop(pipeline, "t")
        across_both.execute("DELETE FROM t WHERE id = 2")
    second.assert_mirrors("t")

    with awaiting(pipeline, "copied a table", "t"), away(second), away(pipeline):
        drop(second, "t")  # the wrong order
        db.execute("DELETE FROM t WHERE id = 3")
        add(pipeline, "t")
    pipeline.assert_mirrors("t")

    with awaiting(second, "copied a table", "t"), away(pipeline):
        db.execute("TRUNCATE t; INSERT INTO t VALUES (9, 9)")
        add(second, "t")
        await_ready("t", second)
        drop(pipeline, "t")
    second.assert_mirrors("t")


@pytest.mark.extended
def test_a_half_done_move_gives_up_its_wal_at_the_limit_and_ends_by_a_copy(pipeline, second, db):
    second.configure(pause_wal_limit="1Mi")
    start(pipeline, second)
    add(second, "t")
    await_ready("t", second)

    db.execute("UPDATE t SET n = 1; CREATE TABLE ballast AS SELECT generate_series(1, 50000)")
    written = db.value("SELECT pg_current_wal_lsn()")
    wait_until(lambda: second.has_confirmed(written), "the taker to give the table's history up")
    with awaiting(second, "copied a table", "t"):
        drop(pipeline, "t")
        db.execute("DELETE FROM t WHERE id = 1")

    second.assert_mirrors("t")


@pytest.mark.extended
def test_a_column_that_the_giver_hid_under_an_earlier_name_stays_hidden(pipeline, second, db):
    db.execute("ALTER TABLE t ADD email text; ALTER TABLE second_own ADD email text")
    db.execute("UPDATE t SET email = 'secret'")
    pipeline.configure(exclude_columns="*.email")
    start(pipeline, second)
    db.execute("ALTER TABLE t RENAME email TO contact")
    succeed(pipeline, "status", "--wait-drained")

    add(second, "t")
    assert_blocked(second, "hidden_elsewhere", "hid column public.t.contact")
    await_ready("t", pipeline)
    drop(pipeline, "t")
    db.execute("UPDATE t SET n = 1, contact = 'secret too'")
    await_finding(pipeline.daemon, "moving", "has yet to take it")
    with taken_over(second, "t"):
        assert second.daemon.stop() == 0
        second.launch(exclude_columns="*.email")

    second.assert_mirrors("t", columns=["id", "n", "body"])
    assert [each.op for each in second.records("t")] == ["r"] * ROWS + ["u"] * ROWS
    assert not topics_that_hold(pipeline, "secret")


@contextmanager
def summing(pipelines, kafka):
    """Gives the sum that a consumer of both has after each transaction, once it has every account."""
    sums, balances = [], {}
    consumer = Consumer([each.name for each in pipelines], kafka.bootstrap, tables=TABLES)

    def read():
        for transaction in consumer.transactions():
            for change in (event for event in transaction if isinstance(event, Change)):
                if change.old_key:
                    balances.pop((change.table.name, change.old_key), None)
                if change.row:
                    balances[change.table.name, change.key] = change.row["balance"]
            if sums or sum(balances.values()) == TOTAL:
                sums.append(sum(balances.values()))

    with consumer, ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        try:
            yield sums
        finally:
            consumer.stop()
            reading.result()


@pytest.mark.extended
def test_the_sum_of_two_tables_holds_at_every_look_through_moves_and_crashes(
    pipeline, second, db, kafka, postgres, cleanup
):
    bank, target = Bank(db), postgres.create_database()
    cleanup.callback(target.drop)
    add(pipeline, ", ".join(TABLES))
    start(pipeline, second, consumer_metadata="true", topic_partitions=2)
    both = (f"--pipeline={pipeline.name}", f"--pipeline={second.name}")
    mirror = cleanup.enter_context(MirrorProcess(pipeline, target.url, *both, *TABLES))
    watcher = SumWatcher(target)
    mirror.wait_until(watcher.is_loaded, "the first load")

    with summing([pipeline, second], kafka) as sums, bank.transferring(), watcher.watching():
        for giver, taker, victim in ((pipeline, second, pipeline), (second, pipeline, pipeline)):
            with taken_over(taker, "savings"):
                add(taker, "savings")
                await_ready("savings", taker)
                watcher.wait_for_changes()
                drop(giver, "savings")
                victim.daemon.kill()
                victim.launch()
            watcher.wait_for_changes(3)
        made = bank.transfers
        wait_until(lambda: len(sums) > made, "the consumer to catch up")

    assert (watcher.wrong, set(sums)) == ([], {TOTAL})
    assert sum(each.op == "r" for each in pipeline.records("savings")) == db.value(
        "SELECT count(*) FROM savings"
    )
    query = "SELECT * FROM public.savings ORDER BY id"
    mirror.wait_until(lambda: target.rows(query) == db.rows(query) and watcher.is_loaded(), "an equal mirror")
