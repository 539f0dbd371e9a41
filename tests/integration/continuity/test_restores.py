"""A database that is not the one that was published: an older copy of it, or another altogether."""

import pytest

from tests.support.pipelines import (
    RESET,
    assert_blocked,
    assert_recovers,
    assert_stays_blocked,
    away,
    publish_t,
    slot_value,
    succeed,
)


@pytest.fixture
def backed_up(own_postgres, kafka, own_pipeline):
    """A running pipeline whose server was copied, slot and all, a moment ago."""
    server = own_postgres(autovacuum="off")
    pipeline = publish_t(own_pipeline(server.admin, kafka))
    pipeline.start()
    pipeline.db.execute("UPDATE t SET v = 'backed up'")
    pipeline.drain()
    server.stop()
    server.run("cp", "-Rp", server.data_dir, "backup")
    server.start()
    return pipeline


def restore(server):
    server.stop("immediate")
    server.run("rm", "-r", server.data_dir)
    server.run("mv", "backup", server.data_dir)
    server.start()


def write_elsewhere(db):
    db.execute("SELECT pg_logical_emit_message(true, 'filler', ''); SELECT pg_switch_wal()")


@pytest.mark.extended
def test_a_restored_server_blocks_the_daemon_even_once_it_has_written_past_the_checkpoint(backed_up):
    pipeline, db = backed_up, backed_up.db
    db.execute("INSERT INTO t VALUES (100, 'lost'); DELETE FROM t WHERE id = 1")
    write_elsewhere(db)
    pipeline.drain()
    published = pipeline.records("t")

    with away(pipeline):
        restore(db.server)
    restored_slot = slot_value(pipeline, "confirmed_flush_lsn")
    assert_blocked(pipeline, "history_differs", "the server's WAL ends at", "restored from a backup", RESET)

    db.execute("INSERT INTO t VALUES (200, 'of the new history')")
    write_elsewhere(db)
    write_elsewhere(db)
    db.execute("INSERT INTO t VALUES (201, 'past the checkpoint')")
    assert_blocked(pipeline, "history_differs", "is not the one that was published", RESET)
    assert_stays_blocked(pipeline)
    assert (pipeline.records("t"), slot_value(pipeline, "confirmed_flush_lsn")) == (published, restored_slot)

    succeed(pipeline, "reset", "--yes")
    assert_recovers(pipeline, "t")


@pytest.mark.extended
def test_a_restored_servers_commit_below_the_checkpoint_is_not_taken_for_a_published_one(backed_up):
    pipeline, db = backed_up, backed_up.db
    write_elsewhere(db)
    db.execute("CREATE TABLE unpublished ()")
    pipeline.drain()

    with away(pipeline):
        restore(db.server)
        db.execute("INSERT INTO t VALUES (200, 'of the new history')")
        write_elsewhere(db)
        write_elsewhere(db)

    assert_blocked(pipeline, "history_differs", "is not the one that was published", RESET)


@pytest.mark.extended
def test_another_cluster_ends_the_daemon_with_3_and_a_reset_moves_the_pipeline_there(pipeline, own_postgres):
    publish_t(pipeline).start()
    pipeline.drain()
    assert pipeline.daemon.stop() == 0
    pipeline.db = own_postgres().admin
    pipeline.configure(postgres_url=pipeline.db.url)
    publish_t(pipeline).db.execute("DELETE FROM t WHERE id > 10; UPDATE t SET v = 'upgraded'")

    refused = pipeline.launch(on_blocked="exit")

    assert refused.wait_exit() == 3
    assert "belongs to another database" in refused.output
    assert RESET in refused.output
    assert slot_value(pipeline, "slot_name") is None

    succeed(pipeline, "reset", "--yes")
    pipeline.start()
    pipeline.assert_mirrors("t")
