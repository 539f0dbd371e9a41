"""The restrictions of hosted and of large Kafka clusters, on local ones."""

import subprocess
from pathlib import Path

import pytest
from confluent_kafka.admin import ConfigResource

from tests.integration.servers.stand_ins import SASL_AUTHENTICATE, SASL_HANDSHAKE, broker_that_hangs_up
from tests.support.doctor import outcome
from tests.support.fetch import java_home
from tests.support.kafka import Kafka, kafka_libs
from tests.support.pipelines import publish_t, succeed
from walferry.errors import OutageError
from walferry.kafka.checks import check_cluster
from walferry.kafka.clients import Clients
from walferry.kafka.topics import Purpose, Topics
from walferry.settings import load
from walferry.watchdog import Watchdog


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    classes, source = tmp_path_factory.mktemp("policy"), Path(__file__).with_name("HostedPolicy.java")
    subprocess.run([java_home() / "bin/javac", "-cp", kafka_libs() / "*", "-d", classes, source], check=True)
    with Kafka(properties={"create.topic.policy.class.name": "HostedPolicy"}, plugins=[classes]) as cluster:
        yield cluster


def clients_for(cleanup, bootstrap, **settings):
    settings |= {"postgres_url": "dbname=unused", "kafka_bootstrap_servers": bootstrap}
    clients = Clients(load({f"WALFERRY_{name}": str(text) for name, text in settings.items()}), Watchdog(60))
    cleanup.callback(clients.close)
    return clients


def own_config(kafka, topic):
    [answer] = kafka.admin.describe_configs([ConfigResource("topic", topic)]).values()
    return {name: entry.value for name, entry in answer.result().items() if entry.source == 1}


@pytest.mark.extended
def test_a_cluster_that_refuses_small_segments_gets_the_least_that_it_allows(db, hosted, own_pipeline):
    pipeline = publish_t(own_pipeline(db, hosted, "cloud"))
    assert "refuses" not in succeed(pipeline, "doctor")
    pipeline.start()
    pipeline.assert_mirrors("t")
    assert own_config(hosted, "cloud.walferry-state")["segment.bytes"] == str(50 << 20)
    assert "delete.retention.ms" in own_config(hosted, pipeline.topic("t"))
    assert own_config(hosted, pipeline.topic("t"))["max.message.bytes"] == str(8 << 20)


@pytest.mark.extended
def test_a_cluster_that_refuses_all_tuning_gets_none_but_the_users_own_is_never_dropped(
    db, hosted, own_pipeline
):
    pipeline = publish_t(own_pipeline(db, hosted, "serverless", topic_config="max.message.bytes=2000000"))
    code, said = outcome(pipeline, "doctor", topic_config="segment.ms=60000")
    assert (code, "does not take segment.ms=60000" in said) == (2, True), said
    assert "can miss deletes" in succeed(pipeline, "doctor")

    assert len(pipeline.start().logs("the cluster refuses")) == 2
    pipeline.assert_mirrors("t")
    assert own_config(hosted, "serverless.walferry-state") == {"cleanup.policy": "compact"}
    assert own_config(hosted, pipeline.topic("t")) == {
        "cleanup.policy": "compact",
        "max.message.bytes": "2000000",
    }


@pytest.mark.parametrize(("count", "partitions"), [(200, 64), (3, 6000)])
def test_more_partitions_than_one_request_may_hold_are_asked_for_in_several(
    kafka, cleanup, count, partitions
):
    """The controller applies its limit to a rehearsal too, which spares the broker the partitions."""
    topics = Topics(clients_for(cleanup, kafka.bootstrap, topic_partitions=partitions))
    assert not topics.rehearse_creation({f"rehearsed-{n}": Purpose.TABLE for n in range(count)})


@pytest.mark.parametrize("request_kind", [SASL_HANDSHAKE, SASL_AUTHENTICATE])
def test_a_broker_that_hangs_up_during_sasl_is_an_outage_and_no_wrong_password(kafka, cleanup, request_kind):
    port = cleanup.enter_context(broker_that_hangs_up(kafka.bootstrap, request_kind))
    sasl = {"kafka_sasl_mechanism": "PLAIN", "kafka_sasl_username": "u", "kafka_sasl_password": "p"}
    address = {"kafka_security_protocol": "SASL_PLAINTEXT", "stall_seconds": 2}
    with pytest.raises(OutageError):
        list(check_cluster(clients_for(cleanup, f"127.0.0.1:{port}", **sasl, **address)))
