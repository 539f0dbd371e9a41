"""The threads that go on watching the servers while Kafka keeps the loop waiting."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from functools import partial

import structlog

from walferry.errors import OutageError
from walferry.kafka.clients import Clients
from walferry.kafka.reading import TopicReader
from walferry.kafka.topics import Layout, Topics
from walferry.pipeline.servers import Restart, Servers
from walferry.pipeline.servers.continuity import changed_topics
from walferry.pipeline.servers.workers import ConnectionPool, Workers
from walferry.postgres.connections import Connection
from walferry.postgres.server_checks import check_not_synchronous
from walferry.settings import Settings

log = structlog.get_logger()

_REST_FOR_EACH_SECOND = 30  # with thousands of topics a look takes long, so looks grow rarer
_LONGEST_REST_SECONDS = 30
_MANY_TOPICS = 100
_BUSY_SECONDS = 1
_PING_SECONDS = 2  # between rarer looks, one small request shows that Kafka still answers


def watch_source(servers: Servers, catalog_thread: Workers, pool: ConnectionPool) -> None:
    """An ordinary connection also dies first when the server shuts down, which ends the attempt in time.

    It asks on the catalog worker's connection, or on one of the pool's while that worker is kept busy.
    """
    while True:
        asked = catalog_thread.submit("checking PostgreSQL's settings", partial(_check_source, servers.sql))
        while not wait([asked], _BUSY_SECONDS).done:
            servers.watchdog.check()
            with pool.connection() as connection:
                _check_source(connection)
        asked.result()
        pool.close_unused()
        servers.watchdog.sleep(servers.settings.check_seconds)


def _check_source(connection: Connection) -> None:
    for problem in check_not_synchronous(connection):
        raise problem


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
    with (
        TopicReader(clients, topic, own[topic], next_request, wait_ms=1000) as reader,
        servers.watchdog.listening("Kafka does not answer") as note_answer,
    ):
        while True:
            for message in reader.poll(settings.idle_seconds):
                deliver(message.offset() or 0, message.value() or b"")
            started = time.monotonic()
            if started < min(due, answered_at + _PING_SECONDS):
                continue
            try:
                if started >= due:
                    _check_topics(clients, own, expected)
                    due = time.monotonic() + _rest(settings, time.monotonic() - started, len(expected()))
                else:
                    Topics(clients).layouts([topic])
                answered_at = time.monotonic()
                note_answer()
            except OutageError as outage:
                if time.monotonic() - answered_at > settings.stall_seconds:
                    raise
                log.warning("the topics could not be checked", why=outage.what)
                servers.watchdog.sleep(min(settings.check_seconds, _PING_SECONDS))


def _rest(settings: Settings, look_seconds: float, topic_count: int) -> float:
    if topic_count <= _MANY_TOPICS:
        return settings.check_seconds
    return max(settings.check_seconds, min(look_seconds * _REST_FOR_EACH_SECOND, _LONGEST_REST_SECONDS))


def _check_topics(
    clients: Clients, own: Mapping[str, Layout], expected: Callable[[], Mapping[str, Layout]]
) -> None:
    """The producer may be stuck on such a topic. The next attempt starts by pausing its tables."""
    topics, before = Topics(clients), expected()
    changed = changed_topics(topics, before, clients.watchdog)
    if topics.layouts(own) != own or any(expected().get(name) == before[name] for name in changed):
        raise Restart
