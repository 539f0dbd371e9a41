"""The threads that go on watching the servers while Kafka keeps the loop waiting."""

import time
from collections.abc import Callable, Mapping

import structlog

from walferry.errors import OutageError
from walferry.kafka.clients import Clients
from walferry.kafka.reading import TopicReader
from walferry.kafka.topics import Layout, Topics
from walferry.pipeline.continuity import changed_topics
from walferry.pipeline.restart import Restart
from walferry.pipeline.servers import Servers
from walferry.postgres.checks import check_not_synchronous
from walferry.postgres.connections import Connections
from walferry.watchdog import Watchdog

log = structlog.get_logger()

_REST_FOR_EACH_SECOND = 30  # with thousands of topics a look takes long, so looks grow rarer
_LONGEST_REST_SECONDS = 30
_MANY_TOPICS = 100


def watch_source(connections: Connections, seconds: float, watchdog: Watchdog) -> None:
    """Its connection also dies first when the server shuts down, which ends the attempt in time."""
    connection = connections.sql()
    while True:
        for problem in check_not_synchronous(connection):
            raise problem
        watchdog.sleep(seconds)


def watch_kafka(
    servers: Servers,
    own: Mapping[str, Layout],
    expected: Callable[[], Mapping[str, Layout]],
    next_request: int,
    deliver: Callable[[int, bytes], None],
) -> None:
    """Delivers each request with its offset, and ends the attempt when a topic has changed."""
    clients, settings, topic = servers.clients, servers.settings, servers.settings.requests_topic
    answered_at = time.monotonic()
    due = answered_at + settings.check_seconds
    with TopicReader(clients, topic, own[topic], next_request, wait_ms=1000) as reader:
        while True:
            for message in reader.poll(settings.idle_seconds):
                deliver(message.offset() or 0, message.value() or b"")
            if (started := time.monotonic()) < due:
                continue
            try:
                _check_topics(clients, own, expected)
                answered_at = time.monotonic()
            except OutageError as outage:
                if time.monotonic() - answered_at > settings.stall_seconds:
                    raise
                log.warning("the topics could not be checked", why=outage.what)
            earned = min((time.monotonic() - started) * _REST_FOR_EACH_SECOND, _LONGEST_REST_SECONDS)
            due = time.monotonic() + max(settings.check_seconds, earned * (len(expected()) > _MANY_TOPICS))


def _check_topics(
    clients: Clients, own: Mapping[str, Layout], expected: Callable[[], Mapping[str, Layout]]
) -> None:
    """The producer may be stuck on such a topic. The next attempt starts by pausing its tables."""
    topics, before = Topics(clients), expected()
    changed = changed_topics(topics, before, clients.watchdog)
    if topics.layouts(own) != own or any(expected().get(name) == before[name] for name in changed):
        raise Restart
