"""The alert rules and the dashboard, against a real Prometheus that scrapes a real daemon."""

import json
import math
import re

import httpx
import pytest
import yaml

from tests.support.ports import free_port
from tests.support.process import Process
from tests.support.tools import ROOT, answers, run, system_program
from tests.support.waiting import wait_until

pytestmark = pytest.mark.extended

FOLDER = ROOT / "deploy" / "prometheus"
(GROUP,) = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
ALERTS = {rule["alert"]: rule["expr"] for rule in GROUP["rules"]}
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
VARIABLES = {"$namespace": ".*", "$pipeline": "walferry", "$__rate_interval": "5m"}


class Prometheus:
    def __init__(self, client):
        self._client = client

    def query(self, expression):
        """The series that have a number."""
        for variable, value in VARIABLES.items():
            expression = expression.replace(variable, value)
        response = self._client.get("/api/v1/query", params={"query": expression})
        assert response.is_success, response.text
        return [each for each in response.json()["data"]["result"] if not math.isnan(float(each["value"][1]))]

    def alerts(self):
        """The labels of each pending or firing alert, by its name."""
        alerts = self._client.get("/api/v1/alerts").json()["data"]["alerts"]
        return {alert["labels"]["alertname"]: alert["labels"] for alert in alerts}


@pytest.fixture
def scrape(tmp_path, cleanup):
    """Starts Prometheus on deploy's own configuration, with the target's address and the pace changed."""

    def start(port, mirror_port):
        config = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        config["rule_files"] = [str(FOLDER / name) for name in config["rule_files"]]
        config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{port}"]
        labels = {"pipeline": "walferry", "mirror": "reports"}
        mirror = {"targets": [f"127.0.0.1:{mirror_port}"], "labels": labels}
        config["scrape_configs"][1]["static_configs"] = [mirror]
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        address = f"127.0.0.1:{free_port()}"
        options = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
        command = [system_program("prometheus"), *options, f"--web.listen-address={address}"]
        server = Process(command, tmp_path / "prometheus.log")
        cleanup.callback(server.kill)
        client = cleanup.enter_context(httpx.Client(base_url=f"http://{address}", trust_env=False))
        server.wait_until(lambda: answers(client, "/-/ready"), "Prometheus to start")
        return Prometheus(client)

    return start


def test_the_rules_pass_their_promtool_cases_and_each_has_one_that_fires():
    run(system_program("promtool"), "check", "config", FOLDER / "prometheus.yml")
    run(system_program("promtool"), "test", "rules", FOLDER / "alerts.test.yml")
    cases = yaml.safe_load((FOLDER / "alerts.test.yml").read_text())["tests"]
    fired = {check["alertname"] for case in cases for check in case["alert_rule_test"] if check["exp_alerts"]}
    assert fired == ALERTS.keys()


def test_every_query_finds_data_as_a_daemon_and_a_mirror_work_and_fail(
    own_postgres, kafka, own_pipeline, scrape, cleanup
):
    port, mirror_port = free_port(), free_port()
    prometheus = scrape(port, mirror_port)
    db = own_postgres(max_slot_wal_keep_size="1GB").create_database()
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v text)")
    db.execute("INSERT INTO t SELECT n, repeat('x', 200) FROM generate_series(1, 8000) n")
    pipeline = own_pipeline(db, kafka, tables="public.t", consumer_metadata=True)
    wait_until(lambda: "WalferryNoLeader" in prometheus.alerts(), "a first scrape, of nothing")

    daemon = pipeline.launch(http_port=port, snapshot_rows_per_second=2000)
    # A query that names a metric or a label wrongly is no error: it just never finds anything.
    selectors = {found for expr in ALERTS.values() for found in re.findall(r"\bwalferry_\w+(?:{.*?})?", expr)}
    unanswered = selectors | {target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]}

    target = db.server.create_database()

    def start_mirror():
        options = [f"--to={target.url}", f"--port={mirror_port}"]
        log_file = pipeline.folder / "mirror.log"
        return Process([*pipeline.program, "mirror", *options], log_file, env=pipeline.environment())

    def ask():
        unanswered.difference_update([expr for expr in unanswered if prometheus.query(expr)])
        return unanswered

    def streaming_and_quiet():
        db.execute("UPDATE t SET v = 'streamed' WHERE id = 1")
        healthy = daemon.state == "streaming" and not prometheus.alerts()
        of_trouble = ("blocked", "restarts", "table_waiting")
        return all(any(word in expr for word in of_trouble) for expr in ask()) and healthy

    wait_until(lambda: not any("progress" in expr for expr in ask()), "data on the copy")
    mirror = start_mirror()
    cleanup.callback(mirror.kill)
    wait_until(streaming_and_quiet, f"data for a healthy daemon's queries, out of {unanswered}")

    db.execute(f"DROP PUBLICATION {pipeline.name}")
    reason = daemon.wait_state("blocked")["reason"]
    assert daemon.get("/readyz").status_code == 503
    wait_until(lambda: prometheus.alerts().keys() == {"WalferryBlocked"}, "the alert for a blocked daemon")
    labels = prometheus.alerts()["WalferryBlocked"]
    assert (labels["pipeline"], labels["reason"]) == ("walferry", reason)
    wait_until(lambda: all("table_waiting" in expr for expr in ask()), f"data for {unanswered}")

    daemon.kill()
    wait_until(lambda: prometheus.alerts().keys() == {"WalferryNoLeader"}, "the alert for a dead daemon")

    mirror.kill()
    labels = wait_until(lambda: prometheus.alerts().get("WalferryMirrorDown"), "the alert for a dead mirror")
    assert (labels["pipeline"], labels["mirror"]) == ("walferry", "reports")

    target.execute("ALTER TABLE t ADD CHECK (v <> 'streamed') NOT VALID; DELETE FROM walferry.mirror_places")
    cleanup.callback(start_mirror().kill)
    wait_until(lambda: not ask(), f"data for {unanswered}, from a mirror whose target rejects a row")
