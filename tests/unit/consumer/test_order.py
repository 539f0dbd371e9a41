"""Transactions arrive whole, once and in order, however the partitions are written and read."""

import itertools
import random

import pytest

from tests.support.memory_cluster import MemoryCluster, table
from tests.support.replica import Replica
from tests.support.wire import delete, insert, update
from walferry.consumer import Change, SetupError, Stopped, merge


def pipeline_steps(cluster, chance, committed, *, repeats):
    """Publishes a little at each step, with checkpoints inside transactions, and crashes if `repeats`."""
    unsaved = []
    for number in range(40):
        keys = chance.sample(range(8), chance.randint(1, 6))
        changes = [(chance.randint(1, 2), key, number) for key in keys]
        committed.append((cluster.lsn, changes))
        for record in cluster.encode(*(update(key, value, oid=oid) for oid, key, value in changes)):
            cluster.send([record])
            unsaved.append(record)
            if repeats and chance.random() < 0.1:
                cluster.send(unsaved)
            if chance.random() < 0.3:
                cluster.commit()
                unsaved.clear()
            yield
        cluster.lsn += chance.choice([1, 10])
    cluster.commit()


@pytest.mark.parametrize("repeats", [False, True], ids=["exactly-once", "at-least-once"])
@pytest.mark.parametrize("seed", range(15))
def test_each_transaction_comes_whole_once_and_in_order_through_restarts_and_a_small_buffer(
    consumer_of, monkeypatch, seed, repeats
):
    monkeypatch.setattr(merge, "BUFFER_BYTES", 4000 if seed % 2 else 1 << 20)
    chance, cluster, committed = random.Random(seed), MemoryCluster(seed), []
    for oid in (1, 2):
        cluster.carry(table(f"public.t{oid}", oid=oid, id="int4", v="int4"))
    cluster.commit()
    steps = pipeline_steps(cluster, chance, committed, repeats=repeats)
    cluster.meanwhile = lambda: list(itertools.islice(steps, chance.choice([0, 1, 2, 15])))
    delivered, place = [], None
    while len(delivered) < 40:
        with consumer_of(cluster, place=place) as consumer:
            for transaction in consumer.transactions():
                changes = [(each.table.id, *each.values) for each in transaction if isinstance(each, Change)]
                delivered += [(transaction.lsn, changes)] * bool(changes)
                assert delivered == committed[: len(delivered)]
                if len(delivered) == 40 or chance.random() < 0.1:
                    consumer.stop()
            place = consumer.place


def test_a_transaction_at_the_checkpoints_own_position_waits_for_its_rest(follow):
    cluster = MemoryCluster()
    cluster.carry(table())
    first, second = cluster.encode(insert(1, "a"), insert(2, "b"))
    cluster.send([first])
    cluster.copy(1)
    follow(cluster)
    assert follow.replica.rows("t") == []
    cluster.send([second])
    cluster.lsn += 1
    cluster.commit()
    assert [event.values for event in follow(cluster)] == [(1, "a"), (2, "b")]


def test_a_copied_row_follows_earlier_commits_and_precedes_the_one_at_its_position(follow):
    cluster = MemoryCluster()
    cluster.carry(table())
    cluster.transact(insert(1, "before"))
    cluster.copy(1, *(f"{key}\tcopied" for key in range(2, 8)))
    cluster.transact(insert(8, "after"))
    assert [event.values[1] for event in follow(cluster)[1:]] == ["before", *["copied"] * 6, "after"]


def test_a_new_epoch_follows_the_old_one_though_its_positions_are_lower(follow):
    cluster = MemoryCluster()
    cluster.carry(table())
    cluster.transact(insert(1, "old"))
    follow(cluster)
    cluster.epoch, cluster.lsn = 2, 50
    cluster.configure()
    del cluster.tables[1]
    cluster.carry(table(oid=9))
    cluster.transact(insert(2, "restored", oid=9))
    follow(cluster)
    assert (list(follow.replica.tables), follow.replica.rows("t")) == ([9], [(2, "restored")])


def test_a_paused_table_holds_back_only_the_consumers_that_subscribe_to_it(follow, consumer_of):
    cluster = MemoryCluster()
    cluster.carry(table("public.a"))
    cluster.carry(table("public.b", oid=2))
    cluster.mark(2, paused_at=cluster.lsn)
    to_a, to_b = cluster.encode(insert(1, "a"), insert(1, "b", oid=2))
    cluster.send([to_a])
    cluster.transact()
    follow(cluster)
    assert (follow.replica.rows("a"), follow.progress.paused) == ([], ("public.b",))
    with consumer_of(cluster, "a") as consumer:
        assert list(next(consumer.transactions()))[-1].values == (1, "a")
    cluster.send([to_b])
    cluster.mark(2, paused_at=None)
    cluster.commit()
    assert [event.values for event in follow(cluster)] == [(1, "a"), (1, "b")]


def test_a_table_that_is_subscribed_to_while_paused_loses_nothing(follow):
    cluster = MemoryCluster()
    cluster.carry(table("public.a"))
    cluster.carry(table("public.b", oid=2))
    cluster.mark(2, paused_at=cluster.lsn)
    to_a, to_b = cluster.encode(insert(1, "a"), insert(1, "b", oid=2))
    cluster.send([to_a])
    cluster.transact()
    follow(cluster, "a")
    assert follow(cluster, "a", "b") == []
    assert not follow.progress.consistent
    cluster.send([to_b])
    cluster.mark(2, paused_at=None)
    cluster.commit()
    follow(cluster, "a", "b")
    assert (follow.replica.rows("a"), follow.replica.rows("b")) == ([(1, "a")], [(1, "b")])


def test_a_batch_ends_only_between_transactions_but_anywhere_in_a_copy(consumer_of):
    cluster = MemoryCluster()
    cluster.carry(table())
    cluster.copy(1, *(f"{key}\tx" for key in range(8)))
    for _ in range(3):
        cluster.transact(*(update(key, "y") for key in range(3)))
    with consumer_of(cluster) as consumer:
        batches = consumer.batches(4, until_caught_up=True)
        assert [sum(isinstance(each, Change) for each in batch) for batch in batches] == [4, 4, 6, 3]


def test_a_large_transaction_is_iterated_within_the_buffer(consumer_of, monkeypatch):
    monkeypatch.setattr(merge, "BUFFER_BYTES", 30_000)
    cluster = MemoryCluster()
    for oid in (1, 2):
        cluster.carry(table(f"public.t{oid}", oid=oid))
    cluster.transact(*(insert(key, "x", oid=1 + key // 1000) for key in range(2000)))
    keys, held = [], []
    with consumer_of(cluster) as consumer:
        for event in next(consumer.transactions()):
            merging = consumer._connected[1]._merge
            keys += event.key if isinstance(event, Change) else ()
            held.append(len(merging.ready) + sum(len(each.queue) for each in merging.partitions))
    assert keys == list(range(2000))
    assert max(held) < 80


def test_stopping_inside_a_transaction_is_raised_and_gives_no_place(consumer_of):
    cluster = MemoryCluster()
    cluster.carry(table())
    cluster.transact(*(insert(key, "x") for key in range(200)))
    with consumer_of(cluster) as consumer:
        events = iter(next(consumer.transactions()))
        next(events)
        consumer.stop()
        with pytest.raises(Stopped):
            list(events)
        with pytest.raises(RuntimeError, match="no place inside"):
            _ = consumer.place


def test_a_failure_inside_a_transaction_is_not_taken_for_its_end(consumer_of):
    cluster = MemoryCluster()
    cluster.carry(table())
    good, (topic, key, _, headers) = cluster.encode(insert(1, "a"), insert(2, "secret"))
    cluster.send([good, (topic, key, b'{"secret', headers)])
    cluster.transact(delete(key=(1, None)))
    with consumer_of(cluster) as consumer:
        transactions = consumer.transactions()
        with pytest.raises(SetupError, match=r"topic shop\.public\.t does not fit") as raised:
            Replica().apply(next(transactions))
        assert "secret" not in str(raised.value)
        with pytest.raises(RuntimeError, match="open a new one"):
            next(transactions)


def test_a_place_that_is_damaged_or_from_elsewhere_is_refused(consumer_of, follow):
    cluster = MemoryCluster()
    cluster.carry(table())
    cluster.transact(insert(1, "a"))
    follow(cluster)
    with pytest.raises(SetupError, match="damaged"):
        consumer_of(cluster, place=follow.place[:-9])
    with pytest.raises(SetupError, match="belongs to the pipeline shop, not to other"):
        type(consumer_of(cluster))("other", "unused:9092", place=follow.place)
    with (
        consumer_of(MemoryCluster(), place=follow.place) as consumer,
        pytest.raises(SetupError, match="ahead"),
    ):
        consumer.connect()
