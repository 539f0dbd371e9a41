"""Throwaway Kafka clusters, and reading topics as a careful consumer does."""

import base64
import json
import secrets
import shutil
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from tests.support.fetch import java, maven_libs
from tests.support.ports import free_port
from tests.support.process import Process
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

VERSION = "4.4.0"
# Starts in half the time, and runs slower: a benchmark passes flags of its own.
QUICK_JVM = ("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Xshare:auto")
SHARED_JVM = ("-Xmx1g", *QUICK_JVM[1:])
PROPERTIES = {
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
    "log.cleaner.dedupe.buffer.size": 16 * 2**20,
    "log.index.size.max.bytes": 2**20,
    "log.segment.delete.delay.ms": 1000,
    # A killed broker's successor can register only when the old session has run out.
    "broker.heartbeat.interval.ms": 300,
    "broker.session.timeout.ms": 6000,
}


def kafka_libs() -> Path:
    return maven_libs("kafka", [f"org.apache.kafka:kafka_2.13:{VERSION}", "org.slf4j:slf4j-simple:1.7.36"])


def listener_behind(proxy: Proxy) -> dict[str, str]:
    """The properties of a second listener for a single broker, whose clients never go around the proxy."""
    own, controller = "PLAINTEXT://127.0.0.1:{port}", "CONTROLLER://127.0.0.1:{controller_port}"
    return {
        "listeners": f"{own},{controller},PROXIED://127.0.0.1:{proxy.target[1]}",
        "advertised.listeners": f"{own},PROXIED://127.0.0.1:{proxy.port}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,PROXIED:PLAINTEXT",
    }


@dataclass(frozen=True)
class Record:
    topic: str
    partition: int
    offset: int
    raw_key: bytes | None
    raw_value: bytes | None
    headers: dict[str, bytes]
    timestamp: int = 0

    @cached_property
    def key(self) -> Any:
        return None if self.raw_key is None else json.loads(self.raw_key)

    @cached_property
    def value(self) -> Any:
        return None if self.raw_value is None else json.loads(self.raw_value)

    @property
    def op(self) -> str | None:
        """The envelope's operation, or None for a tombstone."""
        return self.value and self.value["op"]

    @property
    def after(self) -> dict[str, Any] | None:
        return self.value and self.value.get("after")


class KafkaClient:
    """What a test does with a cluster, whoever started it. `config` is librdkafka's, for TLS or SASL."""

    def __init__(self, bootstrap: str, config: Mapping[str, object] | None = None) -> None:
        self.bootstrap = bootstrap
        self.config = {
            "bootstrap.servers": bootstrap,
            "reconnect.backoff.max.ms": 200,
            "log_level": 0,
            **(config or {}),
        }

    @cached_property
    def admin(self) -> AdminClient:
        return AdminClient(self.config)

    def topics(self) -> dict[str, Any]:
        """Each topic's metadata, by name."""
        return self.admin.list_topics(timeout=60).topics

    def create_topic(self, name: str, partitions: int = 1, config: Mapping[str, str] | None = None) -> None:
        self.admin.create_topics([NewTopic(name, partitions, config=dict(config or {}))])[name].result()
        wait_until(lambda: name in self.topics(), f"topic {name} to appear")

    def delete_topics(self, names: Sequence[str]) -> None:
        if names:
            for deletion in self.admin.delete_topics(list(names)).values():
                deletion.result()
            wait_until(lambda: self.topics().keys().isdisjoint(names), "the topics to go")

    def end_offsets(self, topic: str) -> dict[int, int]:
        """Each partition's end, uncommitted records included; empty if the topic does not exist."""
        metadata = self.topics().get(topic)
        if metadata is None:
            return {}
        latest = {TopicPartition(topic, number): OffsetSpec.latest() for number in metadata.partitions}
        answers = self.admin.list_offsets(latest, request_timeout=60)
        return {where.partition: answer.result().offset for where, answer in answers.items()}

    def read(self, topic: str, isolation: str = "read_committed", timeout: float = 120) -> list[Record]:
        return list(self.scan(topic, isolation, timeout))

    def scan(self, topic: str, isolation: str = "read_committed", timeout: float = 120) -> Iterator[Record]:
        """Yield the records up to each partition's end, in order within it. A missing topic has none."""
        return self.scan_all([topic], isolation, timeout)

    def scan_all(
        self, topics: Collection[str], isolation: str = "read_committed", timeout: float = 120
    ) -> Iterator[Record]:
        """As `scan`, for several topics at once."""
        existing = self.topics()
        unfinished = {
            (name, number) for name in existing.keys() & topics for number in existing[name].partitions
        }
        if not unfinished:
            return
        deadline = time.monotonic() + timeout
        consumer = self.consumer({"isolation.level": isolation, "enable.partition.eof": True})
        try:
            consumer.assign([TopicPartition(*each, OFFSET_BEGINNING) for each in unfinished])
            while unfinished:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"waited {timeout:g} s for the end of {sorted(unfinished)}")
                for message in consumer.consume(10_000, 0.01):
                    error = message.error()
                    if error is None:
                        yield _record(message)
                    elif error.code() == KafkaError._PARTITION_EOF:
                        unfinished.discard((message.topic(), message.partition()))
                    else:
                        raise KafkaException(error)
        finally:
            consumer.close()

    def consumer(self, config: Mapping[str, object] | None = None) -> Consumer:
        """A read_committed consumer that commits no offsets. The caller closes it."""
        quick = {"fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 10, "fetch.error.backoff.ms": 50}
        alone = {"group.id": secrets.token_hex(8), "enable.auto.commit": False}
        return Consumer({**self.config, **quick, **alone, "auto.offset.reset": "earliest", **(config or {})})


class Broker:
    """One node, both broker and controller. `properties` is written out again at each start."""

    def __init__(self, node_id: int, folder: Path, jvm: Sequence[str], plugins: Sequence[Path]) -> None:
        self.id = node_id
        self.port = free_port()
        self.controller_port = free_port()
        self.properties: dict[str, object] = {}
        self.process: Process | None = None
        self._folder = folder
        self._java = [java(), *jvm, "-cp", ":".join(map(str, [kafka_libs() / "*", *plugins]))]

    @property
    def pid(self) -> int:
        return self.process.pid

    def launch(self, cluster_id: str, format_options: Sequence[str]) -> None:
        self._folder.mkdir(exist_ok=True)
        data, config = self._folder / "data", self._folder / "server.properties"
        properties = {"node.id": self.id, "log.dirs": data, **self.properties}
        config.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
        if not data.exists():
            formatting = ["kafka.tools.StorageTool", "format", "-t", cluster_id, "-c", config]
            done = subprocess.run(
                [*self._java, *formatting, *format_options], capture_output=True, text=True, check=False
            )
            if done.returncode:
                raise ChildProcessError(f"Kafka's storage tool failed:\n{done.stdout}{done.stderr}")
        log = self._folder / "log"
        log.unlink(missing_ok=True)
        self.process = Process([*self._java, "kafka.Kafka", config], log)

    def wait_ready(self) -> None:
        self.process.wait_until(lambda: "Kafka Server started" in self.process.output, "Kafka to start", 180)

    def freeze(self) -> None:
        self.process.freeze()

    def thaw(self) -> None:
        self.process.thaw()

    def kill(self) -> None:
        if self.process:
            self.process.kill()


class Kafka(KafkaClient):
    """A cluster in a temporary folder. `with` starts and removes it.

    A property may name a broker's own `{port}` and `{controller_port}`, as `listeners` does.
    """

    def __init__(
        self,
        brokers: int = 1,
        properties: Mapping[str, object] | None = None,
        jvm: Sequence[str] = QUICK_JVM,
        format_options: Sequence[str] = (),
        plugins: Sequence[Path] = (),
    ) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="walferry-kafka-"))
        self.brokers = [Broker(n, self.folder / f"broker-{n}", jvm, plugins) for n in range(brokers)]
        self._cluster_id = base64.urlsafe_b64encode(b"w" + secrets.token_bytes(15)).decode().rstrip("=")
        self._format_options = format_options
        shared = {**self._topology(), **PROPERTIES, **(properties or {})}
        for broker in self.brokers:
            broker.properties = {name: _with_ports(value, broker) for name, value in shared.items()}
        super().__init__(",".join(f"127.0.0.1:{broker.port}" for broker in self.brokers))

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> Self:
        """Start each broker that is not running, and wait for them."""
        stopped = [broker for broker in self.brokers if not (broker.process and broker.process.running)]
        for broker in stopped:
            broker.launch(self._cluster_id, self._format_options)
        for broker in stopped:
            broker.wait_ready()
        return self

    def freeze(self) -> None:
        for broker in self.brokers:
            broker.freeze()

    def thaw(self) -> None:
        for broker in self.brokers:
            broker.thaw()

    def kill(self) -> None:
        for broker in self.brokers:
            broker.kill()

    def close(self) -> None:
        self.__dict__.pop("admin", None)
        self.kill()
        shutil.rmtree(self.folder)

    def leader(self, topic: str, partition: int = 0) -> Broker:
        return self.brokers[self.topics()[topic].partitions[partition].leader]

    def is_in_sync(self) -> bool:
        """Whether every partition has a leader and all its replicas."""
        partitions = [each for topic in self.topics().values() for each in topic.partitions.values()]
        return all(each.leader >= 0 and len(each.isrs) == len(each.replicas) for each in partitions)

    def _topology(self) -> dict[str, object]:
        replicas = min(len(self.brokers), 3)
        in_sync = min(replicas, 2)
        voters = (f"{broker.id}@127.0.0.1:{broker.controller_port}" for broker in self.brokers)
        return {
            "process.roles": "broker,controller",
            "controller.quorum.voters": ",".join(voters),
            "controller.listener.names": "CONTROLLER",
            "listeners": "PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}",
            "default.replication.factor": replicas,
            "min.insync.replicas": in_sync,
            "offsets.topic.replication.factor": replicas,
            "transaction.state.log.replication.factor": replicas,
            "transaction.state.log.min.isr": in_sync,
        }


def _with_ports(value: object, broker: Broker) -> str:
    return (
        str(value)
        .replace("{port}", str(broker.port))
        .replace("{controller_port}", str(broker.controller_port))
    )


def _record(message: Any) -> Record:
    headers = dict(message.headers() or ())
    return Record(
        message.topic(),
        message.partition(),
        message.offset(),
        message.key(),
        message.value(),
        headers,
        message.timestamp()[1],
    )
