"""The Dockerfile, the Compose file, the workflows and the wheels' configuration, by their own tools."""

import json
import re
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.support.tools import ROOT, linter, run
from walferry.settings import load

WORKFLOWS = sorted((ROOT / ".github" / "workflows").glob("*.yml"))
SCRIPTS = Path(sys.executable).parent


def test_the_chart_has_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((ROOT / "helm/walferry/Chart.yaml").read_text())["appVersion"] == version


def test_the_workflow_and_the_contributors_guide_name_make_targets_that_exist():
    jobs = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_text())["jobs"]
    in_workflow = {entry["target"] for entry in jobs["test"]["strategy"]["matrix"]["include"]}
    in_guide = set(re.findall(r"`make ([\w-]+)", (ROOT / "CONTRIBUTING.md").read_text()))
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert {"test", "test-all"} <= in_workflow <= in_guide <= targets


@pytest.mark.extended
def test_the_dockerfile_passes_hadolint():
    assert run(SCRIPTS / "hadolint", "Dockerfile") == ""


@pytest.mark.extended
def test_the_workflows_pass_actionlint():
    assert run(linter("actionlint"), *WORKFLOWS) == ""


@pytest.mark.extended
def test_wheels_are_built_from_the_oldest_supported_python_on():
    options = ["--config-file=.github/cibuildwheel.toml", "--platform=linux", "--print-build-identifiers"]
    builds = run(SCRIPTS / "cibuildwheel", *options).split()
    oldest = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    major, minor, *_ = oldest.removeprefix(">=").split(".")
    assert builds[0].startswith(f"cp{major}{minor}-")
    assert all("manylinux" in build for build in builds)


@pytest.mark.extended
def test_the_compose_file_is_valid_mounts_files_that_exist_and_holds_valid_settings():
    config = run(linter("docker-compose"), "--file=deploy/compose.yaml", "config", "--format=json")
    services = json.loads(config)["services"]
    volumes = [volume for service in services.values() for volume in service.get("volumes", [])]
    sources = [volume["source"] for volume in volumes if volume["type"] == "bind"]
    assert sources
    assert [source for source in sources if not Path(source).exists()] == []
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    assert load(services["walferry"]["environment"]).name == "walferry"
