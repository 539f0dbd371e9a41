"""The workarounds for confluent-kafka fit the release that is installed."""

import sys

from confluent_kafka import TopicCollection
from confluent_kafka.admin import AdminClient, NewTopic

from tests.support.waiting import wait_until
from walferry.kafka import topic_ids


def test_a_topics_id_is_released_exactly_on_the_releases_that_leak_it(kafka, pipeline, monkeypatch):
    admin, name = AdminClient({"bootstrap.servers": kafka.bootstrap}), pipeline.topic("leak")
    admin.create_topics([NewTopic(name)])[name].result()
    wait_until(lambda: name in admin.list_topics(timeout=10).topics, "the topic")
    topic = admin.describe_topics(TopicCollection([name]))[name].result()

    def surplus():
        return sys.getrefcount(topic.topic_id) - sys.getrefcount(topic_ids._WITHOUT_LEAK.topic_id)

    leaked = surplus()
    assert leaked == (1 if topic_ids._LEAKS else 0)
    with monkeypatch.context() as another_release:
        another_release.setattr(topic_ids, "_LEAKS", False)
        topic_ids.release_leaked_id(topic)
    assert surplus() == leaked
    topic_ids.release_leaked_id(topic)
    assert surplus() == 0
