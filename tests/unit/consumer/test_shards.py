"""Consumers that take a share of the keys, or that leave out the past."""

import random
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.memory_cluster import MemoryCluster, table
from tests.support.replica import Replica
from tests.support.wire import UNCHANGED, delete, insert, numeric, update
from walferry.consumer import Change, Consumer, SetupError, merge


def read(consumer):
    with consumer:
        return [event for batch in consumer.batches(until_caught_up=True) for event in batch]


def changes(events):
    return [event for event in events if isinstance(event, Change)]


@pytest.mark.parametrize("settings", [{}, {"format": "avro"}], ids=str)
def test_shards_together_get_each_change_once_and_each_gets_every_truncation_and_schema(
    consumer_of, settings
):
    cluster, chance = MemoryCluster(**settings), random.Random(1)
    cluster.carry(table())
    cluster.carry(table("public.log", key=(), full=True, oid=2))
    cluster.copy(1, *(f"{key}\tcopied" for key in range(30)))
    for number in range(60):
        key = chance.randrange(30)
        frame = update(key, str(number)) if number % 4 else delete(key=(key, None))
        cluster.transact(frame, insert(number, "logged", oid=2))
        if number == 30:
            cluster.truncate(1)
            cluster.carry(table(id="int4", v="varchar"))
    whole = read(consumer_of(cluster))
    shards = [read(consumer_of(cluster, shard=(index, 3))) for index in range(3)]
    keys = [{(each.table.id, each.key) for each in changes(events)} for events in shards]
    assert min(map(len, keys)) > 3
    assert set(Counter(key for each in keys for key in each).values()) == {1}
    assert sum(len(changes(events)) for events in shards) == len(changes(whole))
    for events, own in zip(shards, keys, strict=True):
        expected = [
            each for each in whole if not isinstance(each, Change) or (each.table.id, each.key) in own
        ]
        assert sorted(map(repr, events)) == sorted(map(repr, expected))
        assert [each for each in events if getattr(each, "commit_time", None)] == [
            each for each in expected if getattr(each, "commit_time", None)
        ]


def test_a_row_whose_key_changes_leaves_one_shard_and_comes_to_another(consumer_of):
    cluster = MemoryCluster()
    cluster.carry(table())
    cluster.transact(*(insert(key, "v") for key in range(20)))
    cluster.transact(*(update(key + 100, "v", key=(key, None)) for key in range(20)))
    rows, operations = [], set()
    for index in range(2):
        replica, events = Replica(), read(consumer_of(cluster, shard=(index, 2)))
        replica.apply(events)
        rows += replica.rows("t")
        operations |= {each.op for each in changes(events)}
    assert sorted(rows) == [(key + 100, "v") for key in range(20)]
    assert operations == {"insert", "update", "delete"}


def test_a_shard_that_is_given_a_row_without_its_large_value_is_inconsistent(follow):
    cluster = MemoryCluster(unchanged_toast="placeholder")
    cluster.carry(table())
    cluster.transact(*(insert(key, "v") for key in range(20)))
    follow(cluster, shard=(0, 2))
    assert follow.progress.consistent
    cluster.transact(*(update(key + 100, UNCHANGED, key=(key, None)) for key in range(20)))
    follow.replica.apply = list
    follow(cluster, shard=(0, 2))
    assert "another shard" in follow.progress.inconsistent["public.t"]


def test_a_key_stays_in_its_shard_when_it_gets_more_digits(consumer_of):
    cluster = MemoryCluster()
    for scale in (1, 3):
        cluster.carry(table(id=numeric(9, scale), v="text"))
        cluster.transact(*(insert(f"{key:.{scale}f}", "v") for key in range(20)))
    counts = Counter(each.key for each in changes(read(consumer_of(cluster, shard=(1, 2)))))
    assert set(counts.values()) == {2}


@pytest.mark.parametrize("options", [{"shard": (0, 3)}, {"shard": (1, 2)}, {}], ids=str)
def test_the_place_of_another_shard_is_refused(consumer_of, options):
    place = consumer_of(MemoryCluster(), shard=(0, 2)).place
    with pytest.raises(SetupError, match=r"belongs to shard \(0, 2\)") as refusal:
        consumer_of(MemoryCluster(), place=place, **options)
    assert "start each with no place" in str(refusal.value.fix)


@pytest.mark.parametrize(
    "options",
    [{"shard": (2, 2)}, {"shard": (-1, 2)}, {"shard": 1}, {"shard": ("0", "2")}, {"start": "latest"}],
)
def test_a_wrong_shard_or_start_is_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Consumer("shop", "unused:9092", **options)


@pytest.mark.parametrize("seed", range(4))
def test_starting_now_gives_a_half_published_transaction_whole_and_nothing_earlier(
    consumer_of, follow, monkeypatch, seed
):
    monkeypatch.setattr(merge, "_FIRST_DISTANCE", 2)
    cluster = MemoryCluster(seed)
    cluster.carry(table())
    for key in range(200):
        cluster.transact(insert(key, "past"))
    cluster.truncate(1)
    cluster.copy(1, "1\tpast")
    records = cluster.encode(*(insert(key, "new") for key in range(50)))
    cluster.send(records[:40])
    cluster.commit()
    with consumer_of(cluster, start="now") as consumer:
        consumer.connect()
        follow.place = consumer.place
    cluster.send(records[40:])
    cluster.transact()
    announced, *events = follow(cluster, start="now")
    assert (announced.old, [each.values for each in events]) == (None, [(key, "new") for key in range(50)])
    assert "started from now" in follow.progress.inconsistent["public.t"]

    cluster.mark(1, last_copy="later", whole_from=cluster.lsn)
    cluster.copy(1, "1\tnew")
    follow(cluster)
    assert follow.progress.consistent


def test_inside_a_batch_each_change_has_its_commits_position_and_time(consumer_of):
    cluster = MemoryCluster()
    cluster.carry(table())
    cluster.copy(1, "1\tcopied")
    cluster.transact(insert(2, "a"))
    cluster.transact(update(3, "a", key=(2, None)), delete(key=(1, None)))
    cluster.truncate(1)
    _, copied, *streamed = read(consumer_of(cluster))
    assert (copied.lsn, copied.commit_time) == (1000, None)
    assert [each.lsn for each in streamed] == [1000, 1010, 1010, 1020]
    assert all(timedelta(0) <= datetime.now(UTC) - each.commit_time < timedelta(hours=1) for each in streamed)
