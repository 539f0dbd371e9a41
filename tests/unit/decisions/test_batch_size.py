"""Which topics let the producer fill large batches."""

import pytest

from walferry.kafka.topics import Layout, Purpose, Topic
from walferry.pipeline.startup.batch_size import all_take_large_batches


@pytest.mark.parametrize(
    ("purpose", "megabytes", "takes"),
    [
        (Purpose.TABLE, 8, True),
        (Purpose.TABLE, 1, False),
        (Purpose.TABLE, None, True),
        (Purpose.SCHEMA, None, False),
        (Purpose.STATE, 1, True),
    ],
)
def test_batches_are_large_only_if_every_topic_of_records_takes_them_or_will(purpose, megabytes, takes):
    topics = {"t": Topic(Layout("id", 1), 1, {}, megabytes << 20)} if megabytes else {}
    assert all_take_large_batches({"t": purpose, "new": Purpose.TABLE}, topics) == takes
