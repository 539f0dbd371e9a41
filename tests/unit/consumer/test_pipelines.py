"""Several pipelines of one database are read as one."""

import random
from dataclasses import replace

import pytest

from tests.support.memory_cluster import MemoryCluster, table
from tests.support.replica import Replica
from tests.support.wire import update
from walferry.consumer import Change, Consumer, SchemaChange, SetupError, SourceDatabase, client, subscription

EPOCH, CLOCK_EPOCH = 0xE000_0001, 0x6000_0000


class TwoPipelines(MemoryCluster):
    """Pipeline `a` carries table 1, and `b` table 2. Each publishes the source's commits at its own pace."""

    def __init__(self, seed=0, epochs=(EPOCH, EPOCH)):
        super().__init__(seed)
        self.commits, self.facts = [], {"a": {}, "b": {}}
        self.pipelines = {name: MemoryCluster() for name in "ab"}
        for oid, (name, pipeline), epoch in zip((1, 2), self.pipelines.items(), epochs, strict=True):
            pipeline.logs, pipeline.schema_records, pipeline.ids = self.logs, self.schema_records, self.ids
            pipeline.metadata.pipeline = name
            pipeline.epoch = pipeline.metadata.epoch.number = epoch
            pipeline.carry(table(f"public.t{oid}", oid=oid))
            pipeline.commit()

    def commit_in_source(self, count=1):
        for _ in range(count):
            self.commits.append(1000 + 10 * len(self.commits))

    def publish(self, name, count=1000):
        """Each commit writes its own position to both tables."""
        pipeline = self.pipelines[name]
        for lsn in [each for each in self.commits if each >= pipeline.lsn][:count]:
            pipeline.transact(*(update(lsn % 7, str(lsn), oid=oid) for oid in pipeline.tables))

    def run(self, count):
        self.commit_in_source(count)
        self.publish("a")
        self.publish("b")

    def checkpoint(self, name):
        self.meanwhile()
        own = self.pipelines[name]._checkpoint
        layouts = {each.topic: own.layouts[each.topic] for each in own.tables.values()}
        facts = {"looked_lsn": own.lsn, "database_epoch": EPOCH, "layouts": layouts}
        return replace(own, **facts | self.facts[name])


class Follower(Replica):
    """Each read is a new consumer's, from the place of the one before."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.monkeypatch, self.place, self.transactions, self.others = monkeypatch, None, [], []

    def read(self, cluster, names=("a", "b"), batches=3, **options):
        self.monkeypatch.setattr(client, "KafkaCluster", cluster.connect)
        with Consumer(names, "unused:9092", place=self.place, **options) as consumer:
            for _, batch in zip(range(batches), consumer.batches(1), strict=False):
                events = list(batch)
                self.apply(events)
                self.others += [each for each in events if not isinstance(each, Change)]
                if changes := [(each.lsn, each.table.id) for each in events if isinstance(each, Change)]:
                    self.transactions.append(sorted(changes))
            self.place, self.progress = consumer.place, consumer.progress


@pytest.fixture
def follower(monkeypatch):
    return Follower(monkeypatch)


def whole(commits):
    return [[(lsn, 1), (lsn, 2)] for lsn in commits]


@pytest.mark.parametrize("epochs", [(EPOCH, EPOCH), (CLOCK_EPOCH, EPOCH), (CLOCK_EPOCH, 0)], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_transactions_come_whole_and_in_order_whichever_pipeline_lags(follower, seed, epochs):
    cluster, chance = TwoPipelines(seed, epochs), random.Random(seed)
    cluster.commit_in_source(30)
    cluster.meanwhile = lambda: cluster.publish(chance.choice("ab"), chance.choice([0, 0, 1, 2]))
    while len(follower.transactions) < 30:
        follower.read(cluster, chance.sample("ab", 2), batches=chance.randint(1, 6))
        assert follower.transactions == whole(cluster.commits)[: len(follower.transactions)]
    assert follower.progress.consistent


@pytest.mark.parametrize("epochs", [(EPOCH, EPOCH), (CLOCK_EPOCH, EPOCH), (EPOCH, CLOCK_EPOCH)], ids=str)
def test_a_place_of_one_pipeline_takes_on_a_second_that_lags_and_later_lets_it_go(follower, epochs):
    cluster = TwoPipelines(epochs=epochs)
    cluster.commit_in_source(3)
    cluster.publish("a")
    follower.read(cluster, "a", batches=5)
    follower.read(cluster)
    assert not follower.progress.caught_up
    cluster.run(2)
    follower.transactions.clear()
    follower.read(cluster, batches=5)
    assert follower.transactions == [[(1000, 2), (1010, 2), (1020, 2), (1030, 1), (1030, 2)], *whole([1040])]
    assert (follower.progress.caught_up, follower.progress.consistent) == (True, True)
    cluster.run(1)
    follower.read(cluster, "a")
    assert follower.transactions[-1] == [(1050, 1)]
    told = [(type(each), each.old is None, each.new is None) for each in follower.others]
    assert told == [(SchemaChange, True, False)] * 2 + [(SchemaChange, False, True)]


def test_a_table_that_moves_there_and_back_with_its_topic_is_delivered_without_a_break(follower):
    cluster = TwoPipelines()
    for giver, taker in ("ba", "ab"):
        old, new = cluster.pipelines[giver], cluster.pipelines[taker]
        cluster.run(2)
        new.tables[2] = replace(old.tables[2], paused_at=new.lsn, is_working=True)
        new.commit()
        cluster.facts[taker] = {"layouts": {}}
        follower.read(cluster, batches=5)
        assert (follower.transactions, follower.progress.paused) == (whole(cluster.commits), ())
        old.drop(2)
        old.commit()
        follower.read(cluster)
        cluster.facts[taker] = {}
        new.carry(table("public.t2", oid=2))
    cluster.run(2)
    follower.read(cluster, batches=5)
    assert follower.transactions == whole(cluster.commits)
    assert [each.old for each in follower.others] == [None, None]
    assert follower.progress.consistent


def test_a_transaction_waits_for_the_idle_pipeline_to_look_for_migrations(follower, monkeypatch):
    cluster = TwoPipelines()
    cluster.run(2)
    cluster.facts["b"] = {"looked_lsn": 1005}
    follower.read(cluster)
    assert (follower.transactions, follower.progress.consistent) == (whole([1000]), True)
    monkeypatch.setattr(subscription, "_HOLD_SECONDS", 0)
    follower.read(cluster)
    assert (follower.transactions, follower.progress.consistent) == (whole([1000, 1010]), False)


def test_a_pipeline_that_stands_still_is_named_and_ends_the_wait_to_catch_up(monkeypatch):
    cluster = TwoPipelines()
    monkeypatch.setattr(client, "KafkaCluster", cluster.connect)
    monkeypatch.setattr(subscription, "_STALL_SECONDS", 0.05)
    cluster.run(1)
    cluster.commit_in_source()
    cluster.publish("a")
    with Consumer(["a", "b"], "unused:9092") as consumer:
        assert [each.lsn for each in consumer.transactions(until_caught_up=True)] == [1000]
        assert (consumer.progress.stalled, consumer.progress.caught_up) == (("b",), False)


def test_a_reset_that_ends_an_epoch_of_an_earlier_release_rebuilds_the_tables(follower):
    cluster = TwoPipelines(epochs=(CLOCK_EPOCH, EPOCH))
    cluster.run(2)
    follower.read(cluster)
    cluster.facts["a"] = {"epoch": EPOCH}
    follower.read(cluster)
    assert sorted(each.table.id for each in follower.others[2:]) == [1, 2]


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"source": SourceDatabase(1, 3, "other", "slot")}, "reads database db, and b reads other"),
        ({"source": SourceDatabase(9, 2, "db", "slot")}, "db of another server"),
        ({"epoch": EPOCH + 1}, "cannot be compared"),
    ],
)
def test_pipelines_with_no_common_order_are_refused_with_the_advice_to_rename(follower, facts, message):
    cluster = TwoPipelines()
    cluster.facts["b"] = facts
    with pytest.raises(SetupError, match=message) as refusal:
        follower.read(cluster)
    assert "run a mirror for each under --rename" in str(refusal.value.fix)


def test_a_table_that_two_pipelines_publish_is_refused_unless_it_is_left_out(follower):
    cluster = TwoPipelines()
    cluster.facts["b"] = {"tables": {1: replace(cluster.pipelines["a"].tables[1], topic="elsewhere")}}
    cluster.facts["b"]["tables"] |= cluster.pipelines["b"].tables
    with pytest.raises(SetupError, match=r"a and b both publish public\.t1"):
        follower.read(cluster)
    follower.read(cluster, tables=["t2"])
    assert follower.progress.consistent
