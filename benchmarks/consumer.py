"""`walferry.consumer` beside a bare Kafka client with `json.loads`.

Both run in this process, and take turns to read one topic. Their CPU time includes their client's threads.
"""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import confluent_kafka

from benchmarks.bench import Bench
from benchmarks.contenders import Walferry
from benchmarks.workloads import Workload
from tests.support.daemon import Pipeline
from walferry.consumer import Change, Consumer

ROWS = Workload(1_000_000)
TURNS = 3


class Seconds(NamedTuple):
    wall: float
    cpu: float


def reading(bench: Bench) -> None:
    if Walferry.name not in bench.chosen:
        return
    workload = bench.scaled(ROWS)
    feeding = Walferry(bench.kafka, topic_partitions=3, consumer_metadata="true")
    with bench.database(workload) as db, feeding.pipeline(db, bench.job_name()) as pipeline:
        daemon = pipeline.start()
        workload.fill(db)
        pipeline.drain(timeout=900)
        daemon.stop()
        turns = [timed(read, pipeline, workload.rows) for read in [read_typed, read_bare] * TURNS]
    bench.kafka.delete_topics([each for each in bench.kafka.topics() if each.startswith(f"{pipeline.name}.")])
    ours, bare = (Seconds(*map(sum, zip(*turns[first::2], strict=True))) for first in (0, 1))
    rows, record = workload.rows * TURNS, partial(bench.record, "consumer", Walferry.name)
    record("typed rows, rows/s", rows / ours.wall)
    record("typed rows, CPU per row, µs", ours.cpu / rows * 1e6)
    record("times as fast as a bare client", bare.wall / ours.wall)
    record("times less CPU than a bare client", bare.cpu / ours.cpu)


def timed(read: Callable[[Pipeline, int], int], pipeline: Pipeline, rows: int) -> Seconds:
    began = Seconds(time.perf_counter(), time.process_time())
    if (count := read(pipeline, rows)) != rows:
        raise AssertionError(f"{count} rows were read, and not {rows}")
    return Seconds(time.perf_counter() - began.wall, time.process_time() - began.cpu)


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
