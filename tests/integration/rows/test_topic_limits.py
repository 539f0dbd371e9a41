"""Records that a topic cannot take: too large for it, or without the key that compaction needs."""

import json
import re

import pytest

from tests.support.pauses import insert_large, set_limit
from tests.support.pipelines import (
    assert_blocked,
    assert_recovers,
    assert_stays_blocked,
    changes,
    publish_t,
    slot_value,
)

PLACEHOLDER = "__debezium_unavailable_value"
COMPACT = {"cleanup.policy": "compact"}


def test_a_new_topic_takes_a_row_of_eight_megabytes(pipeline):
    publish_t(pipeline).start()
    insert_large(pipeline, 100, 8.3)
    pipeline.assert_mirrors("t")


def test_a_large_row_blocks_the_copy_and_the_stream_until_the_topics_limit_is_raised(pipeline):
    publish_t(pipeline).configure(topic_config="max.message.bytes=1000000")
    insert_large(pipeline, 100, 1.5)
    daemon = pipeline.launch()

    assert_blocked(pipeline, "oversize", "public.t", '{"id":100}', "max.message.bytes", "ON_OVERSIZE=trim")
    set_limit(pipeline, 2_000_000)
    assert_recovers(pipeline, "t")

    insert_large(pipeline, 101, 3)
    past_it = pipeline.db.value("SELECT pg_current_wal_lsn()")
    pipeline.db.execute("INSERT INTO t VALUES (102, 'small')")

    assert_blocked(pipeline, "oversize", "public.t", '{"id":101}')
    assert_stays_blocked(pipeline)
    assert not pipeline.has_confirmed(past_it)
    assert pipeline.records("t")[-1].key == {"id": 100}
    assert pipeline.db.value("SELECT md5('1')") not in daemon.output

    set_limit(pipeline, int(re.search(r"max.message.bytes to (\d+)", daemon.status()["detail"])[1]))
    assert_recovers(pipeline, "t")


def test_a_large_row_ends_the_daemon_with_4_and_trimming_gets_past_it(pipeline):
    publish_t(pipeline).configure(topic_config="max.message.bytes=1000000")
    insert_large(pipeline, 100, 3)

    blocked = pipeline.launch(on_blocked="exit")
    assert blocked.wait_exit() == 4
    assert "max.message.bytes" in blocked.output

    pipeline.start(on_oversize="trim")
    pipeline.drain()
    insert_large(pipeline, 101, 3)
    pipeline.db.execute("INSERT INTO t VALUES (102, 'small')")

    assert [(op, row) for op, _, row in changes(pipeline, "t")[-3:]] == [
        ("r", {"id": 100, "v": PLACEHOLDER}),
        ("c", {"id": 101, "v": PLACEHOLDER}),
        ("c", {"id": 102, "v": "small"}),
    ]
    headers = [list(record.headers.values()) for record in pipeline.records("t")[-3:]]
    assert [[json.loads(value) for value in each] for each in headers] == [[["v"]], [["v"]], []]


def test_batches_fit_a_topic_with_a_small_limit_even_if_it_is_lowered_later(pipeline):
    def insert(first):
        pipeline.db.execute(
            "INSERT INTO t SELECT n, md5(n::text) FROM generate_series(%s::int, %s::int) n",
            [first, first + 4999],
        )

    pipeline.kafka.create_topic(pipeline.topic("t"), config={**COMPACT, "max.message.bytes": "20000"})
    publish_t(pipeline)
    insert(10_000)
    daemon = pipeline.start()
    insert(20_000)
    pipeline.assert_mirrors("t")
    assert daemon.metric("walferry_restarts_total") == 0

    set_limit(pipeline, 3000)
    insert(30_000)
    pipeline.assert_mirrors("t")


@pytest.mark.parametrize(
    ("columns", "settings"), [("id int", {}), ("id int PRIMARY KEY", {"on_truncate": "record"})]
)
def test_records_without_a_key_are_refused_a_compacted_topic_at_the_start(pipeline, columns, settings):
    pipeline.kafka.create_topic(pipeline.topic("t"), config=COMPACT)
    pipeline.db.execute(f"CREATE TABLE t ({columns})")
    pipeline.publish()

    refused = pipeline.command("run", http_port=0, **settings)

    assert refused.returncode == 2
    assert f"topic {pipeline.topic('t')} is compacted" in refused.stderr
    assert "cleanup.policy=delete" in refused.stderr
    assert slot_value(pipeline, "slot_name") is None
