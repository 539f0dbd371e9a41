"""Compares a migrated topic, in any format, with the copy that a fresh pipeline makes of the same table."""

import json
from collections import Counter, defaultdict

from confluent_kafka import OFFSET_BEGINNING, KafkaError, TopicPartition

from tests.support.daemon import Pipeline
from tests.support.waiting import wait_until


def read_json(data):
    value = json.loads(data)
    return value["payload"] if value.keys() == {"schema", "payload"} else value


def settle(pipeline):
    """As a deploy script does after a migration."""
    done = pipeline.command("status", "--wait-drained")
    assert done.returncode == 0, done.stdout + done.stderr


class Topics:
    """The keys and values of all of a pipeline's tables, read at one moment."""

    def __init__(self, pipeline, read=read_json):
        self.records = defaultdict(list)
        self._read, self._is_flat = read, pipeline.settings.get("ENVELOPE") == "flat"
        self._prefix = pipeline.topic("")
        topics = {
            name: each for name, each in pipeline.kafka.topics().items() if name.startswith(self._prefix)
        }
        unfinished = {(name, number) for name, topic in topics.items() for number in topic.partitions}
        consumer = pipeline.kafka.consumer({"enable.partition.eof": True})
        try:
            consumer.assign([TopicPartition(*each, OFFSET_BEGINNING) for each in unfinished])
            wait_until(lambda: self._take(consumer, unfinished), "the ends of the topics")
        finally:
            consumer.close()

    def _take(self, consumer, unfinished):
        while unfinished and (messages := consumer.consume(10_000, 0.05)):
            for message in messages:
                if error := message.error():
                    assert error.code() == KafkaError._PARTITION_EOF, error
                    unfinished.discard((message.topic(), message.partition()))
                else:
                    table = message.topic().removeprefix(self._prefix)
                    self.records[table].append((message.key(), message.value()))
        return not unfinished

    def folded(self, table):
        """Each live key with its row, counted. Nulls are left out, as an absent field reads as null."""
        rows = Counter()
        for key, value in dict(self.records[table]).items():
            row = value and self._read(value)
            row = row if self._is_flat or not row else row["after"]
            if row and row.get("__deleted") != "true":
                cells = {name: cell for name, cell in row.items() if cell is not None}
                rows[json.dumps([self._read(key), cells], sort_keys=True, default=str)] += 1
        return rows

    def differences(self, other, table):
        """The first few rows that only this topic has, and those that only the other has."""
        ours, theirs = self.folded(table), other.folded(table)
        return sorted(ours - theirs)[:3], sorted(theirs - ours)[:3]


def fresh_copy(pipeline, read=read_json):
    """What a new pipeline with the same settings and publication makes of the tables."""
    settings = {name: value for name, value in pipeline.settings.items() if name != "NAME"}
    with Pipeline(pipeline.db, pipeline.kafka, **settings | {"PUBLICATIONS": pipeline.name}) as fresh:
        daemon = fresh.start()
        fresh.drain()
        assert daemon.stop() == 0
        topics = Topics(fresh, read)
        wait_until(lambda: _drop_slot(fresh), "the fresh pipeline's slot to be released")
        fresh.delete_topics()
    return topics


def _drop_slot(pipeline):
    query = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = %s"
    return pipeline.db.rows(f"{query} AND NOT active", [pipeline.slot])
