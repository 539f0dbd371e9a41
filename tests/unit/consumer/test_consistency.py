"""The evidence that a consumer needs before it says that a table is consistent."""

from dataclasses import replace

import pytest

from tests.support import wire
from tests.support.memory_cluster import MemoryCluster, table
from tests.support.wire import UNCHANGED, insert, update
from walferry.consumer import Rebuild, subscription
from walferry.consumer.place import dump_place, load_place
from walferry.records import header
from walferry.state.checkpoint import PipelineState, SourceIdentity
from walferry.state.table_state import InheritedRecords, Position

TOPIC = "shop.public.t"


@pytest.fixture
def cluster():
    cluster = MemoryCluster(partitions=1)
    cluster.carry(table())
    cluster.transact(insert(1, "a"), insert(2, "a"))
    return cluster


def say(cluster, **facts):
    """Changes what the checkpoint says, until the next commit."""
    cluster._checkpoint = replace(cluster._checkpoint, **facts)


@pytest.mark.parametrize("loop", ["transactions", "batches"])
@pytest.mark.parametrize("hand_over", [lambda each: each, iter])
def test_events_that_the_loop_has_passed_cannot_be_read_later(cluster, consumer_of, loop, hand_over):
    with consumer_of(cluster) as consumer:
        queue = [hand_over(each) for each in getattr(consumer, loop)(until_caught_up=True)]
    assert queue
    for each in queue:
        with pytest.raises(RuntimeError, match="inside the loop"):
            list(each)


def test_a_transaction_waits_for_a_look_at_the_catalog_and_is_inconsistent_without_one(
    cluster, consumer_of, monkeypatch
):
    checked = cluster.lsn
    cluster.transact(insert(3, "later"))
    say(cluster, checked_lsn=checked)
    with consumer_of(cluster) as consumer:
        batches = consumer.batches()
        assert list(next(batches))[-1].key == (2,)
        assert (consumer.progress.consistent, consumer.progress.caught_up) == (True, False)
        monkeypatch.setattr(subscription, "_HOLD_SECONDS", 0)
        assert [change.key for change in next(batches)] == [(3,)]
        assert "migrations" in consumer.progress.inconsistent["public.t"]
        cluster.commit()
        assert (list(next(batches)), consumer.progress.consistent) == ([], True)


def test_only_a_later_copy_and_no_sweep_makes_up_for_expired_records(cluster, follow):
    cluster.mark(1, last_copy="first")
    cluster.firsts[TOPIC] = 1
    cluster.commit()
    follow(cluster)
    cluster.mark(1, whole_from=cluster.lsn + 10)
    cluster.transact()
    follow(cluster)
    assert "expired" in follow.progress.reasons[1]
    cluster.mark(1, last_copy="second")
    cluster.copy(1, "1\ta", "2\ta")
    follow(cluster)
    assert follow.progress.consistent


@pytest.mark.parametrize(("whole_from", "is_consistent"), [(900, False), (1005, True)])
def test_a_doubt_that_an_earlier_release_stored_ends_as_it_did_there(
    cluster, follow, whole_from, is_consistent
):
    follow(cluster)
    place = load_place(follow.place, "shop")
    place.tables[1].doubt, place.tables[1].doubted_until = "expired", header.order_at(1, 1000)
    follow.place = dump_place(place)
    cluster.mark(1, whole_from=whole_from)
    cluster.commit()
    follow(cluster)
    assert follow.progress.consistent == is_consistent


def test_a_value_that_was_trimmed_makes_its_table_inconsistent(follow):
    cluster = MemoryCluster(on_oversize="trim")
    plan = cluster.carry(table())
    cluster.transact(insert(1, "a"))
    follow(cluster)
    plan.size_limit.bytes = 1000
    cluster.transact(update(1, "x" * 2000))
    follow(cluster)
    assert "too large" in follow.progress.inconsistent["public.t"]


@pytest.mark.parametrize(("whole_from", "value"), [(0, "a"), (None, "read again")])
def test_a_value_is_kept_only_if_the_program_has_had_every_change(cluster, follow, whole_from, value):
    cluster.mark(1, whole_from=whole_from)
    [waiting] = cluster.encode(update(1, UNCHANGED))
    [(topic, key, row, headers)] = waiting.complete({"v": b"read again"})
    cluster.send([(topic, key, row, [*headers, header.reread(cluster.lsn + 5, ["v"])])])
    cluster.transact()
    assert follow(cluster, keep_unchanged=True)[-1].reread == ("v",)
    assert follow.replica.rows("t")[0] == (1, value)


def test_a_column_that_is_not_sent_for_one_write_stays_in_the_other_rows(cluster, follow):
    follow(cluster)
    cluster.carry(wire.table(id="int4"), past=True)
    cluster.transact(insert(3))
    cluster.carry(table())
    cluster.copy(1, "3\trepaired")
    follow(cluster)
    assert follow.replica.rows("t") == [(1, "a"), (2, "a"), (3, "repaired")]


def test_records_that_a_pipeline_with_a_higher_epoch_left_hide_none_of_ours(cluster, follow):
    cluster.metadata.epoch.number = 9
    cluster.transact(update(1, "theirs"))
    cluster.metadata.epoch.number = 1
    cluster.mark(
        1, last_copy="first", inherited=InheritedRecords(topic_id="0", ends=(3,), epoch=1, lsn=cluster.lsn)
    )
    cluster.transact(update(1, "ours"))
    follow(cluster)
    assert follow.replica.rows("t") == [(1, "ours"), (2, "a")]


def test_a_pipeline_that_is_made_anew_at_an_earlier_position_rebuilds_its_tables(cluster, follow):
    say(cluster, state_topic_id="first")
    follow(cluster)
    lost_key = cluster.logs[TOPIC][0][1].key()
    cluster.lsn = 50
    plan = cluster.carry(table())
    cluster.mark(1, last_copy="first", inherited=InheritedRecords(topic_id="0", ends=(2,), epoch=1, lsn=50))
    cluster.copy(1, "1\trestored")
    cluster.send(plan.deleted(lost_key, cluster.lsn))
    cluster.transact(insert(3, "new"))
    say(cluster, state_topic_id="second")
    follow(cluster)
    assert (follow.replica.rows("t"), follow.progress.consistent) == ([(1, "restored"), (3, "new")], True)


def test_a_rebuild_that_the_program_asks_for_waits_for_the_daemons_work(cluster, consumer_of):
    cluster.mark(1, whole_from=None, is_working=True)
    cluster.commit()
    with consumer_of(cluster) as consumer:
        batches = consumer.batches(until_caught_up=True)
        list(next(batches))
        consumer.rebuild(1, "asked")
        assert list(next(batches)) == []
        cluster.mark(1, whole_from=cluster.lsn, is_working=False)
        cluster.commit()
        rebuild, *rows = [event for batch in batches for event in batch]
        assert (rebuild, len(rows), consumer.progress.consistent) == (
            Rebuild(rows[0].table, "asked"),
            2,
            True,
        )


def pipeline_state(created=1_700_000_000, timeline=1, slot="a"):
    origin = SourceIdentity(
        system_id=created << 32 | 7, database_oid=5, database="d", timeline=timeline, slot=slot
    )
    made = PipelineState(origin=origin, publications={}, position=Position(lsn=1000))
    made.begin_epoch()
    return made


def test_an_epoch_is_the_databases_and_rises_only_where_positions_can_go_back():
    first = pipeline_state()
    assert pipeline_state(slot="b").epoch == first.epoch > 2_000_000_000
    assert (
        first.epoch < pipeline_state(timeline=2).epoch < pipeline_state(created=1_800_000_000).epoch < 1 << 32
    )
    for wal_end, rise in ((2000, 0), (500, 1)):
        after_reset = pipeline_state()
        after_reset.follow_epoch(first, wal_end)
        assert after_reset.epoch == first.epoch + rise


def test_a_keyless_update_without_its_old_row_makes_the_table_inconsistent(consumer_of):
    cluster = MemoryCluster(partitions=1)
    cluster.carry(table(key=()))
    cluster.transact(insert(1, "a"), update(1, "b"))
    with consumer_of(cluster) as consumer:
        assert [event for batch in consumer.batches(until_caught_up=True) for event in batch][
            -1
        ].op == "update"
        assert "which row" in consumer.progress.inconsistent["public.t"]


def test_a_restored_table_with_its_old_oid_and_other_column_numbers_needs_a_copy(cluster, follow):
    cluster.carry(table(numbers=(1, 3)))
    cluster.transact()
    follow(cluster)
    cluster.carry(table())
    cluster.mark(1, inherited=InheritedRecords(topic_id="0", ends=(2,), epoch=1, lsn=cluster.lsn))
    cluster.transact()
    follow(cluster)
    assert "other numbers" in follow.progress.inconsistent["public.t"]


def test_a_rebuild_before_the_sweep_brings_no_truncated_row_back(cluster, follow, consumer_of):
    for key in (3, 4):
        cluster.truncate(1)
        cluster.transact(insert(key, "new"))
    follow(cluster)
    with consumer_of(cluster, place=follow.place) as consumer:
        consumer.rebuild(1, "asked")
        for batch in consumer.batches(until_caught_up=True):
            follow.replica.apply(batch)
    assert (follow.replica.rows("t"), len(follow.replica.rebuilds)) == ([(4, "new")], 1)


def test_a_truncation_does_not_make_up_for_later_records_that_expired(cluster, follow):
    cluster.truncate(1)
    cluster.transact(insert(3, "expired"), insert(4, "kept"))
    cluster.firsts[TOPIC] = 3
    follow(cluster)
    assert "expired" in follow.progress.inconsistent["public.t"]


def test_a_reset_after_a_restore_leaves_the_epoch_that_a_clock_epoch_is_read_as():
    earlier, after_reset = pipeline_state(), pipeline_state()
    earlier.epoch = 1_700_000_000
    after_reset.follow_epoch(earlier, 500)
    assert after_reset.epoch == earlier.origin.epoch + 1
