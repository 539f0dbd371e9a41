"""Whether a Kafka cluster, and the topics that are there already, can keep the promise."""

from collections.abc import Iterable, Iterator, Mapping

from confluent_kafka import KafkaError, TopicCollection
from confluent_kafka.admin import ConfigResource, ResourceType  # type: ignore[attr-defined]

from walferry.errors import Advice, SetupError
from walferry.fixes import Fix, alter_topic
from walferry.kafka.clients import Clients
from walferry.kafka.failures import ACL_FIX
from walferry.kafka.tools import TOPIC_RIGHTS
from walferry.kafka.topics import Purpose, Topic, Topics

_TRANSACTION_LOG = "__transaction_state"


def check_cluster(clients: Clients) -> Iterator[SetupError | Advice]:
    admin, timeout = clients.admin, clients.request_seconds
    brokers = clients.result(admin.describe_cluster(request_timeout=timeout), "connect").nodes
    if not clients.settings.transactional:
        return
    log = admin.describe_topics(TopicCollection([_TRANSACTION_LOG]), request_timeout=timeout)
    error = clients.wait(log[_TRANSACTION_LOG])
    if not error or error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
        return  # it has served transactions, or it does not tell us
    resource = ConfigResource(ResourceType.BROKER, str(brokers[0].id))
    [future] = admin.describe_configs([resource], request_timeout=timeout).values()
    if error := clients.wait(future):
        yield Advice(f"the cluster's settings for transactions could not be read: {error.str()}")
        return
    for name in ("transaction.state.log.replication.factor", "transaction.state.log.min.isr"):
        entry = future.result().get(name)
        if entry and entry.value and int(entry.value) > len(brokers):
            yield SetupError(
                f"the broker's {name} is {entry.value}, and the cluster has {len(brokers)}",
                why="No Kafka transaction can start.",
                fix=f"set {name}={len(brokers)} on the brokers, or set WALFERRY_DELIVERY=at-least-once",
                reason="kafka_setup",
            )


def check_rights(clients: Clients, names: Iterable[str]) -> None:
    """A refused write shows only as an aborted transaction, so the cluster is asked beforehand."""
    if clients.settings.kafka_msk_region:
        return  # the answer would be about ACLs, and IAM decides
    problems = [
        SetupError(
            f"the Kafka principal lacks {', '.join(lacking)} on topic {name}",
            fix=ACL_FIX,
            reason="rights",
        )
        for name, granted in Topics(clients).rights(names).items()
        if (lacking := [right for right in TOPIC_RIGHTS if right not in granted])
    ]
    if problems:
        raise SetupError.of_all(problems)


def check_topic(name: str, topic: Topic, purpose: Purpose) -> Iterator[SetupError]:
    if purpose in (Purpose.EVENTS, Purpose.TRANSACTIONS) and topic.compacts:
        yield SetupError(
            f"topic {name} is compacted, but gets {purpose.value}",
            why="Kafka takes no null key there, and keeps only the last record of each key.",
            fix=Fix("run ", alter_topic(name, "cleanup.policy=delete")),
            reason="topic",
        )
    if purpose in (Purpose.STATE, Purpose.SCHEMA) and topic.expires:
        yield SetupError(
            f"topic {name} deletes old records, but holds {purpose.value}",
            fix=Fix("run ", alter_topic(name, "cleanup.policy=compact")),
            reason="topic",
        )
    if purpose.is_own and topic.layout.partitions != 1:
        yield SetupError(
            f"topic {name} has {topic.layout.partitions} partitions",
            fix="delete it, and create it with one partition",
            reason="topic",
        )


def advise(topics: Mapping[str, Topic], purposes: Mapping[str, Purpose]) -> Iterator[Advice]:
    """Each risk once, since thousands of topics may share it."""
    risks: dict[tuple[str, str], list[str]] = {}
    for name, topic in topics.items():
        for risk in _risks(topic, purposes[name]):
            risks.setdefault(risk, []).append(name)
    for (what, fix), names in risks.items():
        others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
        yield Advice(f"topic {names[0]}{others} {what}", fix=fix.replace("TOPIC_NAME", names[0]))


def _risks(topic: Topic, purpose: Purpose) -> Iterator[tuple[str, str]]:
    if topic.replicas == 1:
        yield (
            "has one replica, so it is lost with its broker's disk",
            "in production, give topics three replicas: WALFERRY_TOPIC_REPLICATION=3",
        )
    elif topic.config.get("min.insync.replicas") == "1":
        yield (
            "counts a record as stored on one replica",
            f"run: {alter_topic('TOPIC_NAME', 'min.insync.replicas=2').line}",
        )
    if topic.config.get("unclean.leader.election.enable") == "true":
        yield (
            "can lose committed records in an unclean election",
            f"run: {alter_topic('TOPIC_NAME', 'unclean.leader.election.enable=false').line}",
        )
    if purpose is Purpose.TRANSACTIONS and topic.layout.partitions > 1:
        yield (
            f"has {topic.layout.partitions} partitions, so its records do not show the order of commits",
            "set WALFERRY_TRANSACTION_TOPIC to a new name, which gets one partition",
        )
    if purpose is Purpose.TABLE and topic.expires:
        yield (
            "deletes old records, so a new consumer cannot rebuild the table",
            f"run: {alter_topic('TOPIC_NAME', 'cleanup.policy=compact').line}",
        )
