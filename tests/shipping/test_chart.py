"""The Helm chart: what it refuses and renders, and what a real API server and real daemons make of it."""

import json

import pytest
import yaml

from tests.shipping.kubernetes import (
    CHART,
    Kubelet,
    api_server,
    container_environment,
    pod_of,
    render,
    sample,
)
from tests.support.release import COMMITS
from tests.support.tools import ROOT, run, system_program
from tests.support.waiting import wait_until
from walferry.settings import load
from walferry.settings.environment import NAMES, PREFIX

SAMPLES = sorted(path.name.removesuffix("-values.yaml") for path in (CHART / "ci").iterdir())
SECRETS = {
    ("walferry-postgres", "password"): "postgres secret\n",
    ("walferry-kafka", "password"): "kafka secret",
    ("shop-app", "uri"): "postgresql://app:secret@postgres/shop",
}
# What Kubernetes adds to every pod in a namespace that has a Service named walferry.
SERVICE_VARIABLES = {
    "WALFERRY_SERVICE_HOST": "10.0.0.7",
    "WALFERRY_SERVICE_PORT_HTTP": "8080",
    "WALFERRY_PORT": "tcp://10.0.0.7:8080",
    "WALFERRY_PORT_8080_TCP_ADDR": "10.0.0.7",
}
extended = pytest.mark.extended


def with_settings(values, **settings):
    return values | {"settings": values["settings"] | settings}


def daemon_settings(deployment, folder):
    """The pod's settings, in the form that `Pipeline` takes."""
    environment = container_environment(deployment, folder, SECRETS)
    return {name.removeprefix(PREFIX): value for name, value in environment.items()}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        server.define("PodMonitor", "monitoring.coreos.com")
        server.define("PrometheusRule", "monitoring.coreos.com")
        yield server


def test_the_schema_lists_every_setting_that_the_chart_leaves_open():
    schema = json.loads((CHART / "values.schema.json").read_text())
    _librdkafka, listed = schema["definitions"]["settingName"]["anyOf"]
    assert set(listed["enum"]) == {name.removeprefix(PREFIX) for name in NAMES}


@extended
@pytest.mark.parametrize("name", SAMPLES)
def test_each_sample_installs_and_its_pods_pass_the_restricted_profile(cluster, name):
    cluster.kubectl("create", "namespace", name)
    cluster.kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    values = f"--values={CHART / 'ci' / name}-values.yaml"
    cluster.helm("lint", "--strict", CHART, values)
    cluster.helm("install", "shop", CHART, f"--namespace={name}", values)
    cluster.helm("upgrade", "shop", CHART, f"--namespace={name}", values, "--set=image.tag=next")

    stored = json.loads(cluster.kubectl("get", "deployments", f"--namespace={name}", "--output=json"))[
        "items"
    ]
    assert len(stored) == len(sample(name).get("pipelines", ["one"]))
    create = ["create", "--dry-run=server", "--warnings-as-errors", f"--namespace={name}", "--filename=-"]
    for deployment in stored:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": pod_of(deployment)}
        cluster.kubectl(*create, stdin=json.dumps(pod))
        del pod["spec"]["securityContext"]["seccompProfile"]
        with pytest.raises(ChildProcessError, match="violates PodSecurity"):
            cluster.kubectl(*create, stdin=json.dumps(pod))


@extended
def test_switching_an_installed_release_to_at_least_once_makes_it_recreate(cluster):
    release = ["switch", CHART, f"--values={CHART / 'ci/minimal-values.yaml'}"]
    cluster.helm("install", *release)
    cluster.helm("upgrade", *release, "--set=settings.DELIVERY=At-Least-Once")
    stored = json.loads(cluster.kubectl("get", "deployment/switch-walferry", "--output=json"))["spec"]
    assert (stored["replicas"], stored["strategy"]) == (1, {"type": "Recreate"})


@extended
def test_a_release_gains_a_pipeline_and_keeps_its_first_and_may_only_lose_one_that_is_stopped(cluster):
    cluster.deploy("growing", sample("minimal"))
    first = cluster.objects("deployments", "growing")["growing-walferry"]
    with pytest.raises(ChildProcessError, match=r"no pipeline named growing, .* `original: true`"):
        cluster.deploy("growing", sample("scale-out"))

    grown = with_settings(sample("grown"), TOPIC_PREFIX="growing")
    cluster.deploy("growing", grown)
    deployments = cluster.objects("deployments", "growing")
    assert deployments.keys() == {"growing-walferry", "growing-walferry-clicks"}
    assert deployments["growing-walferry"]["metadata"]["uid"] == first["metadata"]["uid"]

    with pytest.raises(ChildProcessError, match="no pipeline named growing-clicks"):
        cluster.deploy("growing", sample("minimal"))
    grown["pipelines"]["clicks"]["stopped"] = True
    cluster.deploy("growing", grown)
    replicas = [each["spec"]["replicas"] for each in cluster.objects("deployments", "growing").values()]
    assert replicas == [1, 0]
    cluster.deploy("growing", sample("minimal"))
    assert cluster.objects("deployments", "growing").keys() == {"growing-walferry"}


@extended
def test_a_release_of_the_earlier_chart_upgrades_with_its_values_and_keeps_its_pod(cluster, tmp_path):
    run("git", "archive", f"--output={tmp_path}/chart.tar", COMMITS["0.2.0"], "helm", "deploy")
    run("tar", "--extract", f"--file={tmp_path}/chart.tar", f"--directory={tmp_path}")
    cluster.helm(
        "install", "earlier", tmp_path / "helm/walferry", f"--values={CHART}/ci/production-values.yaml"
    )
    (before,) = cluster.objects("deployments", "earlier").values()
    cluster.helm("upgrade", "earlier", CHART, "--reuse-values")
    (after,) = cluster.objects("deployments", "earlier").values()
    assert after["metadata"]["uid"] == before["metadata"]["uid"]
    for pod in (pod_of(before), pod_of(after)):
        del pod["containers"][0]["image"]
    assert pod_of(after) == pod_of(before)


@extended
def test_two_pipelines_of_a_grown_release_write_under_one_prefix(db, kafka, own_pipeline, tmp_path):
    release, tables = db.name.replace("_", "-"), ("customers", "orders", "clicks")
    for table in tables:
        db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY); INSERT INTO {table} VALUES (1)")

    def start(name, **shared):
        values = with_settings(
            sample(name), POSTGRES_URL=db.url, KAFKA_BOOTSTRAP_SERVERS=kafka.bootstrap, **shared
        )
        started = []
        for deployment in render(values, "Deployment", release):
            settings = daemon_settings(deployment, tmp_path)
            pipeline = own_pipeline(db, kafka, settings.pop("NAME"), **settings)
            pipeline.configure(slot=pipeline.name.replace("-", "_"))
            pipeline.start(slot=None)
            started.append(pipeline)
        return started

    (first,) = start("minimal")
    first.drain()
    first.daemon.stop()
    pipelines = start("grown", TOPIC_PREFIX=release)
    for table in tables:
        db.execute(f"INSERT INTO {table} VALUES (2)")
    for pipeline in pipelines:
        pipeline.drain()
    for table in tables:
        assert [record.key["id"] for record in first.records(table)] == [1, 2]
    assert db.value("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()") == 2


@extended
def test_a_job_runs_once_through_upgrades_and_a_rollback_and_again_under_a_new_id(cluster):
    values = sample("minimal") | {"stopped": True, "job": {"args": ["reset", "--yes"]}}
    notes = cluster.deploy("once", values)
    ((name, job),) = cluster.objects("jobs", "once").items()
    assert f"logs -f job/{name}" in notes
    assert cluster.objects("deployments", "once")["once-walferry"]["spec"]["replicas"] == 0

    assert "NOT run again" in cluster.deploy("once", values | {"image": {"tag": "next"}})
    cluster.deploy("once", sample("minimal"))
    cluster.helm("rollback", "once", "1")
    assert [each["metadata"]["uid"] for each in cluster.objects("jobs", "once").values()] == [
        job["metadata"]["uid"]
    ]
    values["job"]["id"] = 2
    cluster.deploy("once", values)
    assert len(cluster.objects("jobs", "once")) == 2


@extended
def test_a_job_has_its_daemons_environment_and_is_selected_by_nothing_of_the_daemons():
    values = sample("production") | {"job": {"args": ["snapshot", "t", "--where", "a = '$(b)'"]}}
    (job,), (deployment,) = render(values, "Job"), render(values, "Deployment")
    (command,), (daemon,) = pod_of(job)["containers"], pod_of(deployment)["containers"]
    assert command["args"] == ["snapshot", "t", "--where", "a = '$$(b)'"]
    assert (command["env"], pod_of(job)["volumes"]) == (daemon["env"], pod_of(deployment)["volumes"])
    assert (job["spec"]["backoffLimit"], pod_of(job)["restartPolicy"]) == (0, "Never")
    assert "livenessProbe" not in command
    labels = job["spec"]["template"]["metadata"]["labels"].items()
    for selecting in (deployment, *render(values, "PodMonitor"), *render(values, "PodDisruptionBudget")):
        assert not selecting["spec"]["selector"]["matchLabels"].items() <= labels


@extended
def test_an_account_a_digest_volumes_and_variables_of_the_users_own_reach_the_pods(cluster):
    digest, source = "sha256:" + "ab" * 32, {"secretRef": {"name": "everything"}}
    mount = {"name": "keytab", "mountPath": "/keytab"}
    values = {
        "image": {"digest": digest},
        "serviceAccount": {"name": "ours"},
        "envFrom": [source],
        "extraVolumes": [{"name": "keytab", "secret": {"secretName": "keytab"}}],
        "extraVolumeMounts": [mount],
        "job": {"args": ["doctor"]},
    }
    cluster.deploy("own", values)
    assert cluster.objects("serviceaccounts", "own") == {}
    pods = [pod_of(each) for each in cluster.objects("deployments,jobs", "own").values()]
    assert len(pods) == 2
    for pod in pods:
        (container,) = pod["containers"]
        assert (pod["serviceAccountName"], container["image"]) == ("ours", f"walferry@{digest}")
        assert container["envFrom"] == [source]
        assert mount in container["volumeMounts"]
        assert {"name": "WALFERRY_DELIVERY", "value": "exactly-once"} in container["env"]


@extended
def test_a_drain_and_a_rollout_go_on_while_one_table_has_a_fault(cluster, pipeline, cleanup):
    db = pipeline.db
    db.execute("CREATE TABLE good (id int PRIMARY KEY); CREATE TABLE broken (id int PRIMARY KEY)")
    pipeline.configure(tables="public.good,public.broken")
    cleanup.callback(cluster.start_controllers().kill)
    values = sample("minimal") | {"standby": {"enabled": True}}
    cluster.deploy("drained", values)
    kubelet = Kubelet(cluster, "drained", pipeline)

    def budget_allows_one():
        kubelet.sync()
        (budget,) = cluster.objects("poddisruptionbudgets", "drained").values()
        return len(kubelet.ready) == 2 and budget["status"]["disruptionsAllowed"] == 1

    def leader_with_fault():
        kubelet.sync()
        faulty = [name for name, each in kubelet.daemons.items() if each.status().get("troubled_tables")]
        return faulty and faulty[0]

    wait_until(budget_allows_one, "both pods to be ready")
    pipeline.drain()
    pipeline.kafka.delete_topics([pipeline.topic("broken")])
    db.execute("INSERT INTO broken VALUES (1); INSERT INTO good VALUES (1)")
    leader = wait_until(leader_with_fault, "the leader to show the fault")
    wait_until(budget_allows_one, "the budget to allow an eviction", 20)

    (standby,) = kubelet.daemons.keys() - {leader}
    cluster.evict(standby)
    with pytest.raises(ChildProcessError, match="disruption budget"):
        cluster.evict(leader)
    wait_until(budget_allows_one, "the standby's successor to be ready")
    cluster.evict(leader)
    wait_until(budget_allows_one, "the leader's successor to be ready")

    def is_rolled_out():
        kubelet.sync()
        return len(kubelet.daemons) == len(kubelet.ready) == 2 and earlier.isdisjoint(kubelet.daemons)

    earlier = set(kubelet.daemons)
    cluster.deploy("drained", values | {"image": {"tag": "next"}})
    wait_until(is_rolled_out, "both pods to be replaced")
    wait_until(leader_with_fault, "a new pod to lead")
    kubelet.sync()
    cluster.kubectl("rollout", "status", "deployment/drained-walferry", "--timeout=20s")
    db.execute("INSERT INTO good VALUES (2)")
    wait_until(lambda: [each.key["id"] for each in pipeline.records("good")] == [1, 2], "both rows")


@extended
@pytest.mark.parametrize("name", SAMPLES)
def test_each_samples_environment_is_accepted_and_its_grace_period_outlasts_the_drain(name, tmp_path):
    deployments = render(sample(name), "Deployment")
    assert deployments
    for deployment in deployments:
        settings = load(container_environment(deployment, tmp_path, SECRETS) | SERVICE_VARIABLES)
        assert pod_of(deployment)["terminationGracePeriodSeconds"] >= settings.drain_seconds + 5
        assert pod_of(deployment)["containers"][0]["ports"][0]["containerPort"] == settings.http_port
        assert deployment["spec"]["template"]["metadata"]["annotations"]["walferry/pipeline"] == settings.name


@extended
def test_lists_numbers_booleans_secrets_and_dollars_reach_the_daemon_as_written(tmp_path):
    route = r"re:public\.(a|b){1,2}$=all.$1"
    values = with_settings(sample("production"), TOPIC_ROUTES=[route], PLACEHOLDER="$(HOME) $$")
    (deployment,) = render(values, "Deployment")
    settings = load(container_environment(deployment, tmp_path, SECRETS))
    assert [f"{pattern}={topic}" for pattern, topic in settings.topic_routes] == [route]
    assert settings.scratch_bytes == 10 << 30
    assert settings.placeholder == "$(HOME) $$"
    assert (settings.snapshot_rows_per_second, settings.create_topics) == (1_000_000, False)
    assert settings.postgres_password.get_secret_value() == "postgres secret"
    assert settings.librdkafka["sasl.password"].get_secret_value() == "kafka secret"


@extended
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"standy": {"enabled": True}}, "standy"),
        ({"monitoring": {"rules": {"enable": True}}}, "enable"),
        ({"resources": {"limits": {"memory": "1 GB"}}}, "memory"),
        ({"settings": {"TABELS": "public.t"}}, "TABELS"),
        ({"settings": {"POSTGRES_URL": ""}}, "POSTGRES_URL is required"),
        ({"settings": {"KAFKA_SASL_PASSWORD": "secret"}}, "move it to secretSettings"),
        ({"settings": {"POSTGRES_URL": "postgresql://u:secret@db/shop"}}, "holds a password"),
        ({"settings": {"POSTGRES_URL": "host=db password=secret"}}, "holds a password"),
        ({"settings": {"DELIVERY": "at-least-once"}, "standby": {"enabled": True}}, "needs DELIVERY exactly"),
        ({"settings": {"NAME": "one"}, "pipelines": {"a": {}, "b": {}}}, "share the NAME"),
        ({"settings": {"SLOT": "one"}, "pipelines": {"a": {}, "b": {}}}, "share the SLOT"),
        ({"pipelines": {"a": {"original": True}, "b": {"original": True}}}, "but a and b are"),
        ({"image": {"digest": "latest"}}, "digest"),
        ({"serviceAccount": {"name": "ours", "annotations": {"a": "b"}}}, "annotate it yourself"),
        ({"job": {"args": ["status"], "pipeline": "c"}, "pipelines": {"a": {}, "b": {}}}, "one of: a, b"),
        ({"job": {"args": ["status"]}, "pipelines": {"a": {"original": True}, "b": {}}}, "job.pipeline is"),
    ],
)
def test_a_mistake_in_the_values_is_refused_by_name(change, message):
    values = with_settings(
        sample("minimal") | change, **sample("minimal")["settings"] | change.get("settings", {})
    )
    with pytest.raises(ChildProcessError, match=message):
        render(values, "Deployment")


@extended
def test_the_chart_ships_the_rules_and_the_dashboard_that_are_under_deploy():
    (rules,) = render(sample("production"), "PrometheusRule")
    (dashboard,) = render(sample("production"), "ConfigMap")
    assert rules["spec"] == yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())
    assert dashboard["data"]["walferry.json"] == (ROOT / "deploy/grafana/dashboard.json").read_text()


@extended
def test_each_threshold_is_a_value_and_the_rules_stay_valid(tmp_path):
    names = yaml.safe_load((CHART / "values.yaml").read_text())["monitoring"]["rules"]["thresholds"]
    chosen = {name: 71 + index for index, name in enumerate(names)} | {
        "slotLeftRatio": 0.4,
        "pauseLeftRatio": 0.3,
    }
    chosen["retainedBytes"] = 500_000_000_000
    monitoring = {"rules": {"enabled": True, "thresholds": chosen}}
    (rules,) = render(sample("minimal") | {"monitoring": monitoring}, "PrometheusRule")
    expressions = {rule["alert"]: rule["expr"] for rule in rules["spec"]["groups"][0]["rules"]}
    expected = {
        "WalferrySlotRetainsMuchWal": "> {retainedBytes}",
        "WalferryPauseHoldsMuchWal": "> {pausedBytes}",
        "WalferrySlotNearInvalidation": "< {slotLeftRatio} ",
        "WalferryPauseNearLimit": "< {pauseLeftRatio}",
        "WalferryLagging": "> {lagSeconds}",
        "WalferryMirrorLagging": "> {mirrorLagSeconds}",
        "WalferrySweepStalled": "> {sweepSeconds} ",
        "WalferryVanished": "[{vanishedDays}d]",
        "WalferryMirrorDown": "[{vanishedDays}d]",
    }
    for alert, text in expected.items():
        assert text.format(**chosen) in expressions[alert]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(rules["spec"]))
    run(system_program("promtool"), "check", "rules", tmp_path / "rules.yml")


@extended
def test_the_monitor_and_the_disruption_budget_select_the_pods():
    (deployment,) = render(sample("production"), "Deployment")
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert deployment["spec"]["replicas"] == 2
    for kind in ("PodMonitor", "PodDisruptionBudget"):
        (selecting,) = render(sample("production"), kind)
        assert selecting["spec"]["selector"]["matchLabels"].items() <= labels.items()


@extended
def test_a_rolling_update_finds_the_new_pod_ready_beside_the_old_and_the_stream_goes_on(pipeline):
    (deployment,) = render(sample("minimal"), "Deployment")
    (container,) = pod_of(deployment)["containers"]
    assert deployment["spec"]["strategy"]["rollingUpdate"] == {"maxSurge": 1, "maxUnavailable": 0}
    pipeline.db.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    old = pipeline.start(tables="public.t")

    new = pipeline.launch(tables="public.t")
    new.wait_state("standby")
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert new.get(container[probe]["httpGet"]["path"]).status_code == 200
    pipeline.db.execute("INSERT INTO t VALUES (2)")
    wait_until(lambda: len(pipeline.records("t")) == 2, "the old pod to go on streaming")

    assert old.stop(timeout=pod_of(deployment)["terminationGracePeriodSeconds"]) == 0
    pipeline.db.execute("INSERT INTO t VALUES (3)")
    pipeline.drain()
    assert [record.key["id"] for record in pipeline.records("t")] == [1, 2, 3]


@extended
def test_two_pipelines_split_one_table_by_its_key_and_may_not_share_its_topic(
    db, kafka, own_pipeline, tmp_path
):
    filters = {"even": "id % 2 = 0", "odd": "id % 2 <> 0"}
    db.execute("CREATE TABLE orders (id int PRIMARY KEY, v text)")
    db.execute("INSERT INTO orders SELECT n, 'copied' FROM generate_series(1, 200) n")
    values = with_settings(sample("scale-out"), POSTGRES_URL=db.url, KAFKA_BOOTSTRAP_SERVERS=kafka.bootstrap)
    halves = {}
    for deployment in render(values, "Deployment", release=db.name.replace("_", "-")):
        half = deployment["metadata"]["labels"]["app.kubernetes.io/component"]
        db.execute(f"CREATE PUBLICATION orders_{half} FOR TABLE orders WHERE ({filters[half]})")
        settings = daemon_settings(deployment, tmp_path)
        halves[half] = own_pipeline(db, kafka, settings.pop("NAME"), **settings)
        halves[half].configure(slot=halves[half].name.replace("-", "_"))
        halves[half].start(slot=None)
    assert halves.keys() == filters.keys()

    db.execute("UPDATE orders SET v = 'streamed' WHERE id % 3 = 0; DELETE FROM orders WHERE id % 7 = 0")
    db.execute("UPDATE orders SET id = id + 1001 WHERE id <= 10")
    for half, pipeline in halves.items():
        pipeline.assert_mirrors("orders", where=filters[half])

    even, odd = halves["even"], halves["odd"]
    sharing = odd.command("doctor", slot=None, topic_prefix=even.name)
    assert sharing.returncode == 2
    assert f"belongs to pipeline {even.name}" in sharing.stdout
