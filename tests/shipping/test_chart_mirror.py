"""The Helm chart's mirrors."""

import pytest

from tests.shipping.kubernetes import container_environment, pod_of, render, sample
from walferry.consumer import Consumer

pytestmark = pytest.mark.extended

REPORTS = {"to": "postgresql://mirror@reports/shop", "tables": ["public.orders", "re:a$"]}


def mirrors_of(values):
    return [each for each in render(values, "Deployment") if "-mirror-" in each["metadata"]["name"]]


def test_a_mirror_gets_the_pipelines_kafka_settings_and_nothing_of_its_source(tmp_path):
    (mirror,) = mirrors_of(sample("production") | {"mirrors": {"reports": REPORTS}})
    environment = container_environment(mirror, tmp_path, {("walferry-kafka", "password"): "secret"})
    assert "WALFERRY_KAFKA_SASL_PASSWORD_FILE" in environment
    assert [name for name in environment if "POSTGRES" in name] == []
    assert Consumer.from_environment(environment).name == "shop"
    assert pod_of(mirror)["containers"][0]["args"] == [
        *("mirror", "--port=8080", f"--to={REPORTS['to']}", "--", "public.orders", "re:a$$")
    ]


def test_a_mirror_gets_its_names_history_fault_policy_and_schedule_of_checks():
    options = {"rename": ["public.*=eu.{table}"], "history": ["a", "b"], "onTableFault": "pause"}
    values = sample("production") | {"mirrors": {"reports": REPORTS | options}}
    values["settings"]["VERIFY_EVERY_SECONDS"] = "60"
    (container,) = pod_of(mirrors_of(values)[0])["containers"]
    assert container["args"][3:8] == [
        *("--rename=public.*=eu.{table}", "--history=a", "--history=b", "--on-table-fault=pause", "--")
    ]
    assert {"name": "WALFERRY_VERIFY_EVERY_SECONDS", "value": "60"} in container["env"]


def test_a_mirrors_pod_is_as_restricted_as_a_daemons_and_is_monitored_apart():
    password = {"name": "reports", "key": "password"}
    values = sample("production") | {"mirrors": {"reports": REPORTS | {"password": password}}}
    daemon, mirror = sorted(render(values, "Deployment"), key=lambda each: each["metadata"]["name"])
    (container,) = pod_of(mirror)["containers"]
    assert pod_of(mirror)["securityContext"] == pod_of(daemon)["securityContext"]
    assert container["securityContext"] == pod_of(daemon)["containers"][0]["securityContext"]
    assert {"name": "PGPASSWORD", "valueFrom": {"secretKeyRef": password}} in container["env"]

    labels = mirror["spec"]["template"]["metadata"]["labels"].items()
    selecting = render(values, "PodMonitor") + render(values, "PodDisruptionBudget")
    chosen = [each for each in selecting if each["spec"]["selector"]["matchLabels"].items() <= labels]
    assert [(each["kind"], each["metadata"]["name"]) for each in chosen] == [
        ("PodMonitor", "shop-walferry-mirror")
    ]


def test_among_several_pipelines_a_mirror_follows_the_one_that_it_names():
    (mirror,) = mirrors_of(sample("scale-out") | {"mirrors": {"reports": REPORTS | {"pipeline": "odd"}}})
    assert {"name": "WALFERRY_NAME", "value": "shop-odd"} in pod_of(mirror)["containers"][0]["env"]


def test_consumer_metadata_is_on_for_just_the_pipeline_that_a_mirror_follows_which_is_the_original():
    values = sample("grown") | {"mirrors": {"reports": REPORTS}}
    turned_on = {"name": "WALFERRY_CONSUMER_METADATA", "value": "true"}
    deployments = render(values, "Deployment")
    names = [
        each["metadata"]["name"] for each in deployments if turned_on in pod_of(each)["containers"][0]["env"]
    ]
    assert names == ["shop-walferry"]

    values["settings"]["CONSUMER_METADATA"] = False
    with pytest.raises(ChildProcessError, match=r"mirrors\.reports needs CONSUMER_METADATA"):
        render(values, "Deployment")


def test_a_mirror_does_not_get_the_daemons_env_from_and_needs_its_own():
    everything, kafka = ([{"secretRef": {"name": name}}] for name in ("everything", "kafka"))
    with pytest.raises(ChildProcessError, match=r"mirrors\.reports\.envFrom"):
        mirrors_of({"envFrom": everything, "mirrors": {"reports": REPORTS}})
    (mirror,) = mirrors_of({"envFrom": everything, "mirrors": {"reports": REPORTS | {"envFrom": kafka}}})
    assert pod_of(mirror)["containers"][0]["envFrom"] == kafka


@pytest.mark.parametrize(
    ("mirror", "message"),
    [
        (REPORTS, "must name one of: even, odd"),
        ({"to": "postgresql://u:secret@db/shop", "pipeline": "odd"}, "holds a password"),
        ({"to": "duckdb:shop.duckdb", "pipeline": "odd"}, "postgres"),
    ],
)
def test_a_mistake_in_a_mirrors_values_is_refused(mirror, message):
    with pytest.raises(ChildProcessError, match=message):
        mirrors_of(sample("scale-out") | {"mirrors": {"reports": mirror}})
