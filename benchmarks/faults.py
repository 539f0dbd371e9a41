"""How long a healthy table's changes wait while another table is paused by a fault, and catches up."""

import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from confluent_kafka import TopicPartition

from benchmarks.bench import Bench
from tests.support.daemon import Pipeline
from tests.support.pauses import TOASTED, TOO_LARGE, add_table, await_paused, configure_topic
from tests.support.pipelines import succeed

WRITE_SECONDS = 0.02


def large_row(pipeline: Pipeline, table: str) -> Iterator[None]:
    pipeline.db.execute(f"UPDATE {table} SET v = {TOO_LARGE} WHERE id = 1")
    yield
    configure_topic(pipeline, table, "max.message.bytes", 10_000_000)


def missing_grant(pipeline: Pipeline, table: str) -> Iterator[None]:
    pipeline.db.execute(f"REVOKE SELECT ON {table} FROM PUBLIC; UPDATE {table} SET n = 1")
    yield
    pipeline.db.execute(f"GRANT SELECT ON {table} TO PUBLIC")


def lock(pipeline: Pipeline, table: str) -> Iterator[None]:
    with pipeline.db.connect() as migration:
        migration.execute(f"BEGIN; UPDATE {table} SET n = 1; COMMIT; BEGIN; LOCK {table}")
        yield


def lost_key(pipeline: Pipeline, table: str) -> Iterator[None]:
    pipeline.db.execute(f"ALTER TABLE {table} DROP CONSTRAINT {table}_pkey, REPLICA IDENTITY FULL")
    pipeline.db.execute(f"INSERT INTO {table} VALUES (4)")
    yield
    configure_topic(pipeline, table, "cleanup.policy", "delete")


def rejected_record(pipeline: Pipeline, table: str) -> Iterator[None]:
    """Kafka learns of the lower limit before walferry does."""
    configure_topic(pipeline, table, "max.message.bytes", 2000)
    time.sleep(0.2)
    pipeline.db.execute(f"UPDATE {table} SET n = 1")
    yield
    configure_topic(pipeline, table, "max.message.bytes", 1_000_000)


def deleted_topic(pipeline: Pipeline, table: str) -> Iterator[None]:
    pipeline.kafka.delete_topics([pipeline.topic(table)])
    pipeline.db.execute(f"UPDATE {table} SET n = 1")
    yield
    succeed(pipeline, "pause", "--discard", table)
    succeed(pipeline, "resume", table)


# Each causes a fault, yields, and then mends it.
FAULTS = (large_row, missing_grant, lock, lost_key, rejected_record, deleted_topic)


def faults(bench: Bench) -> None:
    for walferry in bench.walferry():
        db = bench.postgres.create_database()
        db.execute(f"CREATE ROLE {db.name} LOGIN REPLICATION; CREATE TABLE other (at float8 PRIMARY KEY)")
        db.execute("GRANT SELECT ON other TO PUBLIC")
        url = db.url.replace("postgres@", f"{db.name}@")
        with Pipeline(db, bench.kafka, bench.job_name(), postgres_url=url, check_seconds=None) as pipeline:
            pipeline.publish("FOR TABLE other")
            pipeline.start(topic_partitions=1)
            for fault in FAULTS:
                table = add_table(pipeline, f"has_{fault.__name__}")
                db.execute(f"UPDATE {table} SET v = {TOASTED}")
                pipeline.drain()
                with _timing_other(pipeline) as delays:
                    for _ in fault(pipeline, table):
                        await_paused(pipeline)
                    await_paused(pipeline, 0)
                    pipeline.drain()
                measure = f"another table's longest wait, {fault.__name__.replace('_', ' ')}, s"
                bench.record("faults", walferry.name, measure, max(delays))


@contextmanager
def _timing_other(pipeline: Pipeline) -> Iterator[list[float]]:
    """The seconds from each write to `other` until a consumer has it."""
    delays: list[float] = []
    is_over = threading.Event()

    def write() -> int:
        written = 0
        with pipeline.db.connect() as connection:
            while not is_over.wait(WRITE_SECONDS):
                connection.execute("INSERT INTO other VALUES (%s)", [time.time()])
                written += 1
        return written

    def read() -> None:
        while not (writing.done() and len(delays) >= writing.result()):
            if (message := consumer.poll(0.05)) and not message.error():
                delays.append(time.time() - json.loads(message.key())["at"])

    with closing(pipeline.kafka.consumer()) as consumer, ThreadPoolExecutor(2) as pool:
        partition = TopicPartition(pipeline.topic("other"), 0)
        partition.offset = consumer.get_watermark_offsets(partition, timeout=60)[1]
        consumer.assign([partition])
        writing = pool.submit(write)
        reading = pool.submit(read)
        try:
            yield delays
        finally:
            is_over.set()
        reading.result()
