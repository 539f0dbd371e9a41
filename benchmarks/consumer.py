"""`walferry.consumer` beside a bare Kafka client with `json.loads`, and what an idle mirror costs.

Both readers run in this process, and are compared by its processor time, their client's threads included.
"""

import json
import time
from collections.abc import Callable

import confluent_kafka

from benchmarks.bench import Bench, cpu_seconds
from benchmarks.contenders import Walferry
from benchmarks.workloads import Workload
from tests.support.daemon import Pipeline
from tests.support.mirroring import MirrorProcess
from walferry.consumer import Change, Consumer

ROWS = Workload(2_000_000)
IDLE_SECONDS = 15


def reading(bench: Bench) -> None:
    if Walferry.name not in bench.chosen:
        return
    workload = bench.scaled(ROWS)
    feeding = Walferry(bench.kafka, topic_partitions=3, consumer_metadata="true")
    with bench.database(workload) as db, feeding.pipeline(db, bench.job_name()) as pipeline:
        pipeline.start()
        workload.fill(db)
        pipeline.drain(timeout=900)
        ours, bare = (cpu_of(read, pipeline, workload.rows) for read in (read_typed, read_bare))
        bench.record("consumer", Walferry.name, "typed rows, CPU per row, µs", ours / workload.rows * 1e6)
        bench.record("consumer", Walferry.name, "times as fast as a bare client", bare / ours)
        target = bench.postgres.create_database()
        with MirrorProcess(pipeline, target.url) as mirror:
            mirror.wait_until(lambda: mirror.status().get("caught_up"), "the mirror to catch up", 900)
            time.sleep(IDLE_SECONDS / 2)  # for the work of starting to die down
            before = cpu_seconds(mirror)
            time.sleep(IDLE_SECONDS)
            share = (cpu_seconds(mirror) - before) / IDLE_SECONDS
        bench.record("consumer", Walferry.name, "an idle mirror, % of a core", share * 100)
        target.drop()
    bench.kafka.delete_topics([each for each in bench.kafka.topics() if each.startswith(f"{pipeline.name}.")])


def cpu_of(read: Callable[[Pipeline, int], int], pipeline: Pipeline, rows: int) -> float:
    began = time.process_time()
    if (count := read(pipeline, rows)) != rows:
        raise AssertionError(f"{count} rows were read, and not {rows}")
    return time.process_time() - began


def read_typed(pipeline: Pipeline, _rows: int) -> int:
    count = 0
    with Consumer(pipeline.name, pipeline.kafka.bootstrap) as consumer:
        for batch in consumer.batches(until_caught_up=True):
            for event in batch:
                if type(event) is Change and event.values:
                    count += 1
    return count


def read_bare(pipeline: Pipeline, rows: int) -> int:
    topic, count = pipeline.topic("t0"), 0
    consumer = confluent_kafka.Consumer({"bootstrap.servers": pipeline.kafka.bootstrap, "group.id": "unused"})
    partitions = consumer.list_topics(topic).topics[topic].partitions
    consumer.assign([confluent_kafka.TopicPartition(topic, number, 0) for number in partitions])
    while count < rows:
        for message in consumer.consume(2000, 0.1):
            if json.loads(message.value() or b"{}")["after"]:
                count += 1
    consumer.close()
    return count
