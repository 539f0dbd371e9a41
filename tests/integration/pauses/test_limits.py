"""A paused table gives up its history before it costs the slot, and then heals by itself."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.copies import events, request
from tests.support.fixes import await_finding, run_as_printed
from tests.support.pauses import TOO_LARGE, add_table, await_paused, history, status
from tests.support.pipelines import assert_recovers, away, shared_pipeline, slot_value, succeed
from tests.support.postgres import Postgres
from tests.support.waiting import wait_until

GAVE_UP = "gave up a paused table's history"


def write_wal(db, megabytes):
    db.execute("SELECT pg_logical_emit_message(true, 'filler', repeat('x', %s))", [int(megabytes * 2**20)])


def outgrow_limit(pipeline, table):
    write_wal(pipeline.db, 5)
    pipeline.daemon.wait_until(lambda: events(pipeline, GAVE_UP, table), "its history to be given up")


def await_slot_moving_on(pipeline):
    written = pipeline.db.value("SELECT pg_current_wal_lsn()")
    wait_until(lambda: pipeline.has_confirmed(written), "the slot to move on")


def with_own_role(pipeline, published=""):
    pipeline.db.execute(f"CREATE ROLE {pipeline.name} LOGIN REPLICATION")
    pipeline.configure(postgres_url=pipeline.db.url.replace("postgres@", f"{pipeline.name}@"))
    pipeline.publish(published)
    pipeline.start()
    return pipeline


@pytest.fixture(scope="module")
def limited(kafka):
    """On a server of its own, since any other test's WAL would count towards the limit."""
    settings = {"pause_wal_limit": "4Mi", "outbox_tables": "public.outbox", "outbox_id_column": "id"}
    with Postgres() as server, shared_pipeline(server, kafka, **settings) as pipeline:
        pipeline.configure(outbox_topic=f"{pipeline.name}.events")
        pipeline.db.execute("""
            CREATE TABLE outbox (id serial PRIMARY KEY, aggregateid text DEFAULT 'a', payload text);
            GRANT SELECT ON outbox TO PUBLIC""")
        yield with_own_role(pipeline, "FOR TABLE outbox")


def test_the_slot_survives_a_broken_table_under_heavy_writes(own_postgres, own_pipeline, kafka):
    db = own_postgres(max_slot_wal_keep_size="96MB").admin
    pipeline = with_own_role(own_pipeline(db, kafka))
    daemon, t, _ = pipeline.daemon, add_table(pipeline, "t"), add_table(pipeline, "other")
    db.execute("REVOKE SELECT ON t FROM PUBLIC")
    await_paused(pipeline)
    db.execute("DELETE FROM t WHERE id = 3")
    write_wal(db, 32)
    await_finding(daemon, "pause_room")
    assert daemon.metric("walferry_pause_room_ratio") < 0.5
    assert not daemon.logs(GAVE_UP)

    for number in range(1, 21):
        write_wal(db, 8)
        db.execute(f"UPDATE t SET n = {number}; UPDATE other SET n = {number} WHERE id = 1")
        db.execute("CHECKPOINT")
        wait_until(lambda n=number: pipeline.records("other")[-1].after["n"] == n, "the other table")

    assert slot_value(pipeline, "wal_status") == "reserved"
    assert [each["level"] for each in daemon.logs(GAVE_UP)] == ["error"]
    assert daemon.metric("walferry_history_given_up_total") == 1
    assert "history was given up" in await_finding(daemon, "rights")["why"]
    db.execute("GRANT SELECT ON t TO PUBLIC")
    assert_recovers(pipeline, t)
    assert history(pipeline, "other") == [("u", 1, number) for number in range(1, 21)]


def test_a_row_that_was_too_large_and_is_gone_costs_only_its_tables_history(limited):
    t = add_table(limited, "oversize")
    limited.db.execute(f"UPDATE {t} SET v = {TOO_LARGE} WHERE id = 1; DELETE FROM {t} WHERE id = 1")
    outgrow_limit(limited, t)  # the pause may begin past most of the row's own WAL
    assert_recovers(limited, t)


@pytest.mark.extended
def test_a_table_that_was_paused_on_request_stays_paused_through_a_restart(limited):
    t = add_table(limited, "requested")
    request(limited, t, "pause")
    await_paused(limited)
    limited.db.execute(f"DELETE FROM {t} WHERE id = 1")
    outgrow_limit(limited, t)
    limited.drain()
    with away(limited):
        limited.db.execute(f"UPDATE {t} SET n = 1")
    limited.drain()

    found = status(limited)[1][t]
    assert (found["state"], "PAUSE_WAL_LIMIT" in found["detail"]) == ("paused", True)
    succeed(limited, "resume", t, "--wait")
    limited.assert_mirrors(t)


def test_the_printed_command_sends_an_outboxs_lost_events_and_no_other(limited):
    db, daemon = limited.db, limited.daemon

    def add(count):
        for _ in range(count):
            db.execute("BEGIN; SAVEPOINT s; INSERT INTO outbox (payload) VALUES ('x'); COMMIT")

    def sent():
        limited.drain()
        return sorted(int(each.headers["id"]) for each in limited.kafka.read(f"{limited.name}.events"))

    add(2)
    assert sent() == [1, 2]
    db.execute("REVOKE SELECT ON outbox FROM PUBLIC")
    await_paused(limited)
    add(2)
    outgrow_limit(limited, "outbox")
    add(2)
    await_slot_moving_on(limited)
    db.execute("GRANT SELECT ON outbox TO PUBLIC")
    finding = await_finding(daemon, "incomplete", "never published")
    add(2)
    assert sent() == [1, 2, 7, 8]

    run_as_printed(limited, finding["commands"][0])
    succeed(limited, "status", "--wait-drained")
    assert sent() == list(range(1, 9))
    assert status(limited)[1]["outbox"]["state"] == "streaming"


@pytest.mark.extended
def test_the_printed_command_sends_a_lost_event_whose_commit_was_not_yet_visible(
    own_postgres, own_pipeline, kafka
):
    db = own_postgres(synchronous_standby_names="absent", synchronous_commit="local").create_database()
    db.execute("CREATE TABLE outbox (id int PRIMARY KEY, aggregateid text DEFAULT 'a', payload text)")
    pipeline = own_pipeline(db, kafka, outbox_tables="public.outbox", outbox_id_column="id")
    pipeline.configure(outbox_topic=f"{pipeline.name}.events")
    pipeline.publish()
    pipeline.start()
    succeed(pipeline, "pause", "public.outbox", "--discard")
    await_paused(pipeline)
    waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    with db.connect() as writer, ThreadPoolExecutor(1) as pool:
        writer.execute("SET synchronous_commit = on")
        commit = pool.submit(writer.execute, "INSERT INTO outbox (id, payload) VALUES (1, 'x')")
        pid = wait_until(lambda: db.value(f"SELECT ({waiting})"), "the commit to wait for its standby")
        try:
            await_slot_moving_on(pipeline)
            with away(pipeline):
                pass
            succeed(pipeline, "resume", "public.outbox")
            finding = await_finding(pipeline.daemon, "incomplete", "never published")
            db.execute("INSERT INTO outbox (id, payload) VALUES (2, 'x')")
        finally:
            db.execute("SELECT pg_cancel_backend(%s)", [pid])
        commit.result()
    run_as_printed(pipeline, finding["commands"][0])
    succeed(pipeline, "status", "--wait-drained")
    assert sorted(int(each.headers["id"]) for each in kafka.read(f"{pipeline.name}.events")) == [1, 2]


@pytest.mark.extended
def test_a_table_that_waits_for_another_pipelines_topic_lets_the_slot_go(limited, own_pipeline, kafka):
    t = "moving"
    limited.db.execute(f"CREATE TABLE {t} (id int PRIMARY KEY); GRANT SELECT ON {t} TO PUBLIC")
    owner = own_pipeline(limited.db, kafka, topic_prefix=limited.name)
    owner.publish(f"FOR TABLE {t}")
    owner.start()
    limited.db.execute(f"ALTER PUBLICATION {limited.name} ADD TABLE {t}")
    await_paused(limited)
    limited.db.execute(f"INSERT INTO {t} VALUES (1), (2)")
    outgrow_limit(limited, t)
    await_slot_moving_on(limited)
    owner.drain()
    assert [each.op for each in limited.records(t)] == ["c", "c"]

    limited.db.execute(f"ALTER PUBLICATION {owner.name} DROP TABLE {t}; DELETE FROM {t} WHERE id = 1")
    assert_recovers(limited, t)
