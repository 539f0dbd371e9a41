"""A reader of a mirror never sees half of a transfer, whatever happens to the processes and the tables."""

import pytest

from tests.support.bank import TABLES, Bank, SumWatcher
from tests.support.mirroring import MirrorProcess, mirror_once

MIGRATION = """
    ALTER TABLE checking ALTER balance TYPE bigint, ADD tier text NOT NULL DEFAULT 'basic';
    ALTER TABLE savings RENAME owner TO holder"""
COLUMNS = {"checking": "id, balance, owner, tier", "savings": "id, balance, holder"}


@pytest.mark.parametrize("kind", ["replica", pytest.param("duck", marks=pytest.mark.extended)])
def test_the_sum_holds_at_every_look_through_kills_migrations_and_a_backfill(
    db, pipeline, cleanup, request, kind
):
    target = request.getfixturevalue(kind)
    bank, watcher = Bank(db), SumWatcher(target)
    pipeline.publish()
    pipeline.configure(consumer_metadata="true", topic_partitions=4, snapshot_rows_per_second=1000)
    pipeline.launch()
    mirror = cleanup.enter_context(MirrorProcess(pipeline, target.url))  # before there is a checkpoint

    with bank.transferring():
        mirror.wait_until(watcher.is_loaded, "the first load")
        with watcher.watching(pause=0.01 if kind == "replica" else 0.1):
            watcher.wait_for_changes()
            db.execute(MIGRATION)
            watcher.wait_for_changes()
            mirror.kill()
            mirror = cleanup.enter_context(MirrorProcess(pipeline, target.url))
            assert pipeline.command("snapshot", "public.savings").returncode == 0
            watcher.wait_for_changes()
            pipeline.daemon.kill()
            pipeline.start()
            pipeline.drain()
            watcher.wait_for_changes(5)
    assert watcher.wrong == []
    assert mirror.stop() == 0, mirror.output

    pipeline.drain()
    done = mirror_once(pipeline, target.url)
    assert done.returncode == 0, done.stderr
    for table in TABLES:
        query = f"SELECT {COLUMNS[table]} FROM public.{table} ORDER BY id"
        assert target.rows(query) == db.rows(query)
    assert watcher.is_loaded()
