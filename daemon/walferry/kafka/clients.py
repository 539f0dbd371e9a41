"""Building Kafka clients from the settings, and waiting on them in a way that can be interrupted."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cached_property, partial
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from walferry.errors import OutageError, SetupError, WalferryError
from walferry.kafka.failures import explain
from walferry.settings import KafkaSettings
from walferry.watchdog import Watchdog

T = TypeVar("T")

_DEFAULTS = {
    "logger": logging.getLogger("librdkafka"),
    "socket.keepalive.enable": True,
    "socket.nagle.disable": True,
    "reconnect.backoff.max.ms": 1000,
    "retry.backoff.ms": 5,
    "enable.metrics.push": False,
    "allow.auto.create.topics": False,
}


class Clients:
    """Builds producers and consumers from the settings, and keeps one admin client."""

    def __init__(self, settings: KafkaSettings, watchdog: Watchdog) -> None:
        self.settings, self.watchdog = settings, watchdog
        self.request_seconds = max(1.0, min(10.0, settings.stall_seconds / 2))
        self._errors = _ClientErrors()

    @cached_property
    def admin(self) -> AdminClient:
        return self._build(AdminClient, {}, {})

    def close(self) -> None:
        self.__dict__.pop("admin", None)  # a client closes when its last reference goes

    def producer(self, defaults: dict[str, Any], fixed: dict[str, Any]) -> Producer:
        return self._build(Producer, defaults, fixed)

    def consumer(self, fetch_wait_ms: int, overrides: dict[str, Any] | None = None) -> Consumer:
        defaults = {
            "queued.max.messages.kbytes": 8192,
            "queued.min.messages": 20_000,
            "fetch.max.bytes": 1 << 20,  # compressed, so about a tenth of what a fetch takes in memory
            "receive.message.max.bytes": 2**31 - 1,  # a larger record than a fetch's limit still comes whole
            "fetch.queue.backoff.ms": 5,
            "fetch.error.backoff.ms": 50,
            "fetch.wait.max.ms": fetch_wait_ms,
        }
        fixed = {
            "group.id": self.settings.transactional_id,  # required, though the group is never joined
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "auto.offset.reset": "earliest",
            "isolation.level": "read_committed",
        }
        return self._build(Consumer, defaults, fixed | (overrides or {}))

    def number(self, client_property: str, default: int) -> int:
        """A numeric property that the user may have set."""
        given = self.settings.librdkafka.get(client_property)
        if given and not given.get_secret_value().isdecimal():
            name = "WALFERRY_KAFKA_" + client_property.upper().replace(".", "_")
            raise SetupError(f"{name} is wrong: it must be a whole number")
        return int(given.get_secret_value()) if given else default

    def check(self) -> None:
        """Raises what makes further waiting pointless."""
        self.watchdog.check()
        if self._errors.refusal:
            raise self._errors.refusal

    def wait(self, future: Future[T]) -> KafkaError | None:
        """Waits for an admin request, and gives its error, if any."""
        while not future.done():
            wait([future], timeout=0.05)
            self.admin.poll(0)
            self.check()
        failure = future.exception()
        if failure is None or isinstance(failure, KafkaException):
            return failure.args[0] if failure else None
        raise failure

    def result(self, future: Future[T], action: str) -> T:
        if error := self.wait(future):
            raise self.explain(error, action)
        return future.result()

    def explain(self, error: KafkaError, action: str) -> WalferryError:
        explained = explain(error, action)
        if isinstance(explained, OutageError) and not explained.why:
            explained.why = self._errors.latest
        return explained

    def _build(self, client: Callable[..., T], defaults: dict[str, Any], fixed: dict[str, Any]) -> T:
        settings = self.settings.current()
        config = {**_DEFAULTS, "client.id": f"walferry-{settings.name}", **defaults}
        if settings.kafka_msk_region:
            config["security.protocol"], config["sasl.mechanism"] = "SASL_SSL", "OAUTHBEARER"
            config["oauth_cb"] = partial(_msk_token, _msk_signer(), settings.kafka_msk_region)
        config |= {name: value.get_secret_value() for name, value in settings.librdkafka.items()}
        config |= {"bootstrap.servers": settings.kafka_bootstrap_servers, "error_cb": self._errors.note}
        try:
            return client(config | fixed)
        except KafkaException as error:
            raise SetupError(
                f"the Kafka client refuses its settings: {error.args[0].str()}",
                fix="correct or remove that setting; librdkafka's a.b is WALFERRY_KAFKA_A_B",
                reason="kafka_setup",
            ) from None


class _ClientErrors:
    """What the clients report beside their calls. Apart from Clients, so that no cycle keeps them open."""

    latest = ""
    refusal: SetupError | None = None

    def note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:  # which follows the report that says why
            self.latest = error.str()
        if (explained := explain(error, "connect")).reason == "sign_in":
            self.refusal = SetupError(explained.what, fix=explained.fix, reason="sign_in")


def _msk_signer() -> Callable[[str], tuple[str, int]]:
    try:
        from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token
    except ImportError:
        raise SetupError(
            "WALFERRY_KAFKA_MSK_REGION needs AWS's signer library",
            fix="install walferry with its extra: pip install '.[msk]'",
            reason="kafka_setup",
        ) from None
    signer: Callable[[str], tuple[str, int]] = generate_auth_token
    return signer


def _msk_token(signer: Callable[[str], tuple[str, int]], region: str, _config: str) -> tuple[str, float]:
    token, expires_ms = signer(region)
    return token, expires_ms / 1000
