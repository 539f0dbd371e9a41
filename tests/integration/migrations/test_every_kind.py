"""After each kind of migration the folded topic equals its table, and a harmless one publishes nothing."""

import pytest

from tests.integration.migrations.fresh_copy import Topics, settle
from tests.integration.migrations.scenarios import CHANGING, HARMLESS, SCENARIOS, run
from tests.support.oracle import Source
from tests.support.pipelines import shared_pipeline


def migrate_all(pipeline):
    for name, scenario in SCENARIOS.items():
        run(pipeline.db, scenario.statements, name)


def while_running(pipeline):
    migrate_all(pipeline)


def while_stopped_and_then_killed(pipeline):
    """The second daemon dies as soon as it has mended its first table."""
    pipeline.daemon.kill()
    migrate_all(pipeline)
    pipeline.launch().wait_log("copied a table")
    pipeline.daemon.kill()
    pipeline.start()


@pytest.fixture(scope="module", params=[while_running, while_stopped_and_then_killed])
def topics(request, postgres, kafka):
    """The topics at the moment when `status --wait-drained` returned, and what is wrong with them."""
    with shared_pipeline(postgres, kafka, topic_partitions=1) as pipeline:
        for name, scenario in SCENARIOS.items():
            run(pipeline.db, scenario.setup, name)
        pipeline.publish("FOR ALL TABLES WITH (publish_via_partition_root)")
        pipeline.start()
        request.param(pipeline)
        settle(pipeline)
        pipeline.daemon.kill()
        yield Topics(pipeline), Source(pipeline.db, SCENARIOS).complaints_of_topics(pipeline)


@pytest.mark.parametrize("name", CHANGING)
def test_the_topic_comes_to_equal_its_table(topics, name):
    migrated, complaints = topics
    assert migrated.folded(name)
    assert complaints.get(name) is None


@pytest.mark.parametrize("name", HARMLESS)
def test_a_migration_that_changes_no_record_publishes_nothing(topics, name):
    migrated, complaints = topics
    assert len(migrated.records[name]) == 9
    assert complaints.get(name) is None
