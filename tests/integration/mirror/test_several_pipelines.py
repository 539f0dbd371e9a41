"""One mirror of two pipelines, between whose tables money moves."""

import pytest

from tests.support.bank import TABLES, Bank, SumWatcher
from tests.support.daemon import Pipeline
from tests.support.mirroring import MirrorProcess, mirror_once
from tests.support.pipelines import shared_pipeline
from tests.support.release import released_walferry

WRITTEN_BY = "SELECT xmin::text FROM untouched"


@pytest.mark.extended
def test_a_mirror_of_the_last_release_takes_on_a_second_pipeline_and_the_sum_holds_through_crashes(
    pipeline, db, kafka, replica, cleanup
):
    bank, watcher = Bank(db), SumWatcher(replica)
    db.execute("CREATE TABLE untouched (id int PRIMARY KEY); INSERT INTO untouched VALUES (1)")
    pipeline.configure(consumer_metadata="true", topic_partitions=2)
    pipeline.publish("FOR TABLE checking, untouched")
    present, pipeline.program = pipeline.program, released_walferry("0.2.0")
    pipeline.start()
    db.execute("UPDATE checking SET owner = 'streamed'")
    pipeline.drain()
    assert mirror_once(pipeline, replica.url).returncode == 0
    written_by = replica.value(WRITTEN_BY)
    pipeline.daemon.kill()
    pipeline.program = present

    second = Pipeline(db, kafka, consumer_metadata="true", topic_prefix=pipeline.name)
    cleanup.callback(second.delete_topics)
    cleanup.callback(second.close)
    second.publish("FOR TABLE savings")
    both = (f"--pipeline={second.name}", f"--pipeline={pipeline.name}")
    pipeline.launch()
    second.start()
    with bank.transferring(pause=0.02), watcher.watching(pause=0.03):
        for victim in (pipeline, second):
            with MirrorProcess(pipeline, replica.url, *both):
                watcher.wait_for_changes(2)
                victim.daemon.kill()
                victim.start()
                watcher.wait_for_changes(3)
    pipeline.drain()
    second.drain()
    done = mirror_once(pipeline, replica.url, *both)
    assert (done.returncode, "warning" in done.stdout) == (0, False), done.stderr
    assert watcher.wrong == []
    for table in TABLES:
        assert replica.rows(f"TABLE {table} ORDER BY id") == db.rows(f"TABLE {table} ORDER BY id")
    assert replica.value(WRITTEN_BY) == written_by


@pytest.mark.extended
def test_duckdb_follows_two_pipelines_in_whole_transactions_with_history_and_is_verified(
    pipeline, db, kafka, duck, own_pipeline
):
    bank, watcher = Bank(db), SumWatcher(duck)
    second = own_pipeline(db, kafka, f"{pipeline.name}b")
    for each, table in zip((pipeline, second), TABLES, strict=True):
        each.publish(f"FOR TABLE {table}")
        each.launch(consumer_metadata="true")
    for each in (pipeline, second):
        each.daemon.wait_state("streaming")
    arguments = (f"--pipeline={pipeline.name}", f"--pipeline={second.name}", "--history=savings")
    assert mirror_once(pipeline, duck.url, *arguments).returncode == 0
    with bank.transferring(pause=0.02), watcher.watching(pause=0.2):
        for _ in range(2):
            with MirrorProcess(pipeline, duck.url, *arguments):
                watcher.wait_for_changes(3)
    pipeline.drain()
    second.drain()
    duck.execute("INSERT INTO public.savings VALUES (9999, 0, 'extra')")
    done = mirror_once(pipeline, duck.url, *arguments, "--verify", "--repair")
    assert (done.returncode, "1 extra" in done.stdout) == (0, True), done.stdout + done.stderr
    assert watcher.wrong == []
    for table in TABLES:
        assert duck.rows(f"FROM public.{table} ORDER BY id") == db.rows(f"TABLE {table} ORDER BY id")
    present = "SELECT id, balance, owner FROM public.savings_history WHERE _valid_to IS NULL ORDER BY id"
    assert duck.rows(present) == db.rows("TABLE savings ORDER BY id")


def test_pipelines_of_two_databases_are_refused(pipeline, postgres, kafka, replica):
    pipeline.configure(consumer_metadata="true")
    with shared_pipeline(postgres, kafka, consumer_metadata="true") as other:
        for each in (pipeline, other):
            each.db.execute("CREATE TABLE t (id int PRIMARY KEY)")
            each.publish()
            each.launch()
        for each in (pipeline, other):
            each.daemon.wait_state("streaming")
        done = mirror_once(pipeline, replica.url, "--pipeline", pipeline.name, "--pipeline", other.name)
    assert done.returncode == 2
    assert "run a mirror for each under --rename" in " ".join(done.stderr.split())
