"""Topics in memory, written by the real encoder, whose partitions a consumer reads at random speeds."""

import itertools
import random
import time
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from tests.support import wire
from walferry.consumer.documents import RegistryAccess
from walferry.consumer.progress import CheckpointSummary, SourceDatabase, TableSummary
from walferry.kafka.topics import Layout, partition_of
from walferry.protocol import Truncate
from walferry.records import Encoder
from walferry.records.formats import formats


def table(name="public.t", *arguments, numbers=None, **options):
    """As the catalog describes it, with its columns' numbers."""
    plain = wire.table(name, *arguments, **options)
    numbered = zip(plain.columns, numbers or itertools.count(1), strict=False)
    return replace(plain, columns=tuple(replace(column, number=number) for column, number in numbered))


class Stored(NamedTuple):
    fields: tuple

    def topic(self):
        return self.fields[0]

    def partition(self):
        return self.fields[1]

    def offset(self):
        return self.fields[2]

    def key(self):
        return self.fields[3]

    def value(self):
        return self.fields[4]

    def headers(self):
        return self.fields[5]


class MemoryCluster:
    """Both the pipeline and Kafka. `meanwhile` is called before each request of the consumer's."""

    def __init__(self, seed=0, partitions=3, **settings):
        self.random, self.partitions = random.Random(seed), partitions
        self.meanwhile = lambda: None
        self.lsn, self.epoch, self.headers_from = 1000, 1, 0
        self.tables, self.plans, self.schema_records, self.kept = {}, {}, [], {}
        self.logs, self.ids, self.firsts = {}, defaultdict(int), {}
        self.fetchers = []
        self._client = wire.DictRegistry()
        self.configure(**settings)
        self.commit()

    def configure(self, **settings):
        self.planner = wire.planner(self._client, **{"consumer_metadata": True} | settings)
        self.registry = RegistryAccess(
            formats(self.planner.registry.schemas), self.planner.registry.fetch_schema
        )
        self.encoder, self.metadata = Encoder(self.planner), self.planner.metadata
        if self.metadata:
            self.metadata.epoch.number = self.epoch

    def carry(self, described, *, past=False):
        plan = self.plans[described.oid] = self.encoder.plans[described.oid] = self.planner.plan(described)
        self.logs.setdefault(plan.topic, [[] for _ in range(self.partitions)])
        if not past:
            self.tables[described.oid] = TableSummary(str(described), plan.topic, 0)
        if self.metadata:
            self.schema_records += self.metadata.definition(plan, self.lsn, past=past)
        return plan

    def drop(self, oid):
        del self.tables[oid]
        self.schema_records += self.metadata.dropped(oid, self.lsn)

    def mark(self, oid, **changes):
        self.tables[oid] = replace(self.tables[oid], **changes)

    def encode(self, *frames):
        """The records of a transaction that commits at the present position."""
        self.encoder.begin(7, self.lsn, int(time.time() * 1e6))
        return wire.run(self.encoder, *frames)

    def transact(self, *frames):
        self.send(self.encode(*frames))
        self.lsn += 10
        self.commit()

    def truncate(self, oid):
        self.encode()
        self.send(
            self.encoder.truncate(Truncate(relation_oids=(oid,), cascade=False, restart_identity=False), 1)
        )
        self.transact()

    def copy(self, oid, *lines):
        self.send(self.plans[oid].copied([line.encode() + b"\n" for line in lines], self.lsn))
        self.commit()

    def send(self, records, partition=None):
        for topic, key, value, headers in records:
            if self.metadata and topic == self.metadata.topic:
                self.schema_records.append((topic, key, value, headers))
                continue
            logs = self.logs[topic]
            number = partition_of(key, len(logs)) if key and partition is None else partition or 0
            logs[number].append(Stored((topic, number, len(logs[number]), key, value, headers)))

    def commit(self):
        self._checkpoint = CheckpointSummary(
            SourceDatabase(1, 2, "db", "slot"),
            self.epoch,
            self.lsn,
            "shop.schema",
            self.headers_from,
            dict(self.tables),
            {name: self._layout(name) for name in self.logs},
        )

    def compact(self, topic):
        """Keeps each key's last record, unless that is a tombstone."""
        for log in self.logs[topic]:
            last = {each.key(): each for each in log if each}
            log[:] = [each if each and last[each.key()] is each and each.value() else None for each in log]

    def connect(self, *_arguments):
        self._definitions_read = 0
        return self

    def close(self):
        pass

    def has_new_checkpoint(self):
        return True

    def checkpoint(self, _pipeline):
        self.meanwhile()
        return self._checkpoint

    def definitions(self, _topic):
        self.meanwhile()
        new, self._definitions_read = self.schema_records[self._definitions_read :], len(self.schema_records)
        return [record[2] for record in new]

    def layouts(self, names):
        return {name: self._layout(name) for name in names if name in self.logs}

    def ends(self, layouts):
        self.meanwhile()
        return {name: dict(enumerate(map(len, self.logs[name]))) for name in layouts}

    def beginnings(self, layouts):
        return {
            name: dict.fromkeys(range(each.partitions), self.firsts.get(name, 0))
            for name, each in layouts.items()
        }

    def compaction(self, names):
        return {name: self.kept[name] for name in names if name in self.kept}

    def fetcher(self):
        self.fetchers.append(MemoryFetcher(self))
        return self.fetchers[-1]

    def _layout(self, name):
        return Layout(str(self.ids[name]), len(self.logs[name]))


class MemoryFetcher:
    def __init__(self, cluster):
        self._cluster, self._offsets = cluster, {}
        self.stops = 0

    def start(self, topic, partition, offset):
        assert (topic, partition) not in self._offsets
        self._offsets[topic, partition] = offset

    def stop(self, topic, partition):
        del self._offsets[topic, partition]
        self.stops += 1

    def poll(self):
        cluster = self._cluster
        cluster.meanwhile()
        topic, number = cluster.random.choice(sorted(self._offsets))
        log, start = cluster.logs[topic][number], self._offsets[topic, number]
        end = self._offsets[topic, number] = min(len(log), start + cluster.random.randint(1, 9))
        return [each for each in log[start:end] if each], [(topic, number, end)] * (end == len(log))

    def close(self):
        pass
