"""The commands of Kafka's own tools that we ask an operator to type."""

import shlex
from collections.abc import Iterator, Mapping

from walferry.kafka.topics import Purpose, new_topic
from walferry.settings import Settings

TOPIC_RIGHTS = ("Read", "Write", "Describe", "DescribeConfigs")


def abort_command(name: str, partition: int, offset: int) -> str:
    where = f"--topic {name} --partition {partition} --start-offset {offset}"
    return f"kafka-transactions.sh --bootstrap-server $BROKERS abort {where}"


def topic_commands(settings: Settings, purposes: Mapping[str, Purpose]) -> Iterator[str]:
    for name, purpose in purposes.items():
        partitions, config = new_topic(settings, purpose)
        words = ["--create", "--topic", name]
        words += ["--partitions", str(partitions)] if partitions else []
        words += (
            ["--replication-factor", str(settings.topic_replication)] if settings.topic_replication else []
        )
        words += [word for pair in config.items() for word in ("--config", "=".join(pair))]
        yield f"kafka-topics.sh --bootstrap-server $BROKERS {shlex.join(words)}"


def acl_commands(settings: Settings, purposes: Mapping[str, Purpose]) -> Iterator[str]:
    def grant(operations: list[str], resource: str) -> str:
        words = " ".join(f"--operation {operation}" for operation in operations)
        return (
            f"kafka-acls.sh --bootstrap-server $BROKERS --add --allow-principal $PRINCIPAL {words} {resource}"
        )

    on_topics = [*TOPIC_RIGHTS, "Create"] if settings.create_topics else [*TOPIC_RIGHTS]
    for name, purpose in purposes.items():
        for_drop = ["Delete"] if purpose.is_own else []
        yield grant(on_topics + for_drop, f"--topic {name}")
    if settings.rows_choose_topics:
        is_rerouted = any(step.verb in ("route", "topic from") for step in settings.transforms)
        prefix = "" if is_rerouted else settings.outbox_topic.partition("{route}")[0]
        yield grant(
            on_topics, f"--topic {prefix} --resource-pattern-type prefixed" if prefix else "--topic '*'"
        )
    if settings.transactional:
        yield grant(["Write", "Describe"], f"--transactional-id {settings.transactional_id}")
