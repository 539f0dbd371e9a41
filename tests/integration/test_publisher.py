"""The Kafka clients on a real broker, without a daemon around them."""

import gc
import random
import secrets
from contextlib import closing

import pytest
from confluent_kafka import Uuid
from confluent_kafka.admin import NewTopic

from tests.support.kafka_proxy import Api, KafkaProxy
from walferry.errors import OutageError, WalferryError
from walferry.kafka.clients import Clients
from walferry.kafka.commit_pace import CommitPace
from walferry.kafka.publisher import LARGE_BATCH_BYTES, Publisher
from walferry.kafka.topics import Topics
from walferry.settings import load
from walferry.watchdog import Watchdog


class Scene:
    def __init__(self, kafka, cleanup):
        self.name = f"p{secrets.token_hex(4)}"
        self.data, self.state = f"{self.name}.data", f"{self.name}.walferry-state"
        self.proxy = cleanup.enter_context(KafkaProxy(kafka.bootstrap))
        self._cleanup = cleanup
        for topic in (self.data, self.state):
            kafka.create_topic(topic, config={"cleanup.policy": "compact"})
        cleanup.callback(kafka.delete_topics, [self.data, self.state])

    def clients(self, **more):
        given = {"NAME": self.name, "POSTGRES_URL": "dbname=unused", **more}
        given["KAFKA_BOOTSTRAP_SERVERS"] = self.proxy.bootstrap
        settings = load({f"WALFERRY_{name}": value for name, value in given.items()})
        return Clients(settings, Watchdog(60))

    def publisher(self, transactional=True, **more):
        publisher = Publisher(self.clients(**more), transactional=transactional)
        self._cleanup.enter_context(closing(publisher)).fence()
        return publisher

    def publish(self, publisher, position, values=(b"row",), key=b"key"):
        publisher.send([(self.data, key, value, None) for value in values])
        publisher.commit([(self.state, b"position", position, None)])


@pytest.fixture
def scene(kafka, cleanup):
    return Scene(kafka, cleanup)


@pytest.mark.parametrize("settings", [{}, {"KAFKA_DEBUG": "broker", "KAFKA_LOG_CONNECTION_CLOSE": "false"}])
def test_a_commit_that_lost_its_connection_stands_and_is_the_last_of_its_epoch(scene, kafka, settings):
    publisher = scene.publisher(**settings)
    for _ in range(20):  # back to back, so that the coordinator is sometimes still busy
        scene.publish(publisher, b"clean")

    scene.proxy.delay(Api.END_TXN)
    scene.publish(publisher, b"sent twice")

    for call in (publisher.poll, lambda: scene.publish(publisher, b"never")):
        with pytest.raises(OutageError, match="new producer epoch"):
            call()
    assert publisher.rejected_topic is None
    assert len(kafka.read(scene.data, isolation="read_uncommitted")) == 21


def test_a_commit_that_timed_out_is_the_last_of_its_epoch(scene):
    publisher = scene.publisher(KAFKA_SOCKET_TIMEOUT_MS="1000")
    scene.publish(publisher, b"clean")

    scene.proxy.swallow(Api.END_TXN)

    with pytest.raises(OutageError):  # noqa: PT012 - either commit may be the one to say so
        scene.publish(publisher, b"unanswered")
        scene.publish(publisher, b"never")


def test_a_duplicate_commit_that_no_client_can_notice_never_commits_a_checkpoint_without_its_data(
    scene, kafka
):
    publisher, chance = scene.publisher(), random.Random(1)
    late = scene.proxy.delay(Api.END_TXN, duplicated=True, noticed=False, during=b"the second position")
    scene.publish(publisher, b"the first")

    scene.publish(publisher, b"the second position", [chance.randbytes(500_000) for _ in range(40)])

    assert late.delivered.is_set()
    assert len(kafka.read(scene.data)) == 41


@pytest.mark.parametrize("transactional", [True, False])
@pytest.mark.parametrize(("key", "size"), [(None, 1), (b"key", 2_000_000)], ids=["no key", "too large"])
def test_a_rejected_record_names_its_topic(scene, kafka, transactional, key, size):
    publisher = scene.publisher(transactional)

    with pytest.raises(WalferryError, match=scene.data):
        scene.publish(publisher, b"never", [random.Random(1).randbytes(size)], key)

    assert publisher.rejected_topic == scene.data
    assert not [each for each in kafka.read(scene.state, isolation="read_uncommitted") if each.raw_value]


@pytest.mark.parametrize("transactional", [True, False])
def test_many_topics_and_a_long_checkpoint_pass_a_small_queue_whole_and_in_order(
    scene, kafka, cleanup, transactional
):
    others = [f"{scene.name}.other{number}" for number in range(51)]
    for creation in kafka.admin.create_topics([NewTopic(name, 1) for name in others]).values():
        creation.result()
    cleanup.callback(kafka.delete_topics, others)
    publisher = scene.publisher(transactional, KAFKA_QUEUE_BUFFERING_MAX_MESSAGES="100")
    values = [b"%d" % number for number in range(1234)]

    publisher.send([(topic, b"key", b"row", None) for topic in others])
    publisher.send([(scene.data, value, value, None) for value in values[:-1]])
    publisher.send_to(0, [(scene.data, values[-1], values[-1], None)])
    publisher.commit([(scene.state, value, value, None) for value in values])

    for topic in (scene.data, scene.state):
        assert [each.raw_value for each in kafka.read(topic) if each.raw_value] == values


def test_describing_a_topic_again_and_again_leaves_nothing_in_memory(scene):
    def ids_in_memory():
        gc.collect()
        return sum(isinstance(each, Uuid) for each in gc.get_objects())

    with closing(scene.clients()) as clients:
        first = Topics(clients).layouts([scene.data])
        before = ids_in_memory()
        assert [Topics(clients).layouts([scene.data]) for _ in range(20)] == [first] * 20
        assert ids_in_memory() <= before + 1  # the client's thread may still hold its last answer


@pytest.mark.extended
def test_records_join_a_transaction_to_a_distant_kafka_until_one_goes_to_another_partition(
    scene, kafka, cleanup, monkeypatch
):
    monkeypatch.setattr(CommitPace, "round_trip_seconds", 3)
    other = f"{scene.name}.other"
    kafka.create_topic(other)
    cleanup.callback(kafka.delete_topics, [other])
    publisher, waits = scene.publisher(), []
    scene.publish(publisher, b"first")
    scene.publish(publisher, b"second")

    for topic in (scene.data, other, scene.data):
        publisher.send([(scene.data, b"key", b"early", None)])
        waits.append(publisher.await_registration())
        publisher.send([(topic, b"key", b"late", None)])
        publisher.commit([(scene.state, b"position", b"later", None)])

    assert waits == [True, True, False]
    assert (len(kafka.read(scene.data)), len(kafka.read(other))) == (7, 1)


def test_a_long_checkpoint_fits_the_state_topic_although_batches_are_large(scene, kafka, cleanup):
    publisher = Publisher(scene.clients(), LARGE_BATCH_BYTES, transactional=True)
    cleanup.enter_context(closing(publisher)).fence()
    values = [random.Random(number).randbytes(100_000) for number in range(25)]

    publisher.commit([(scene.state, value[:8], value, None) for value in values])

    assert [each.raw_value for each in kafka.read(scene.state) if each.raw_value] == values
