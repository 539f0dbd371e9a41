"""What the tests of an upgrade share. They see both versions only from outside."""

import json

from prometheus_client.parser import text_string_to_metric_families

from tests.support.daemon import WALFERRY


def upgrade(pipeline):
    """Ends the release's daemon as `kill -9` does. Today's code runs from here on."""
    pipeline.daemon.kill()
    pipeline.program = WALFERRY


def as_json(pipeline, command):
    done = pipeline.command(command, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def series(metrics):
    """The name, type and labels of each sample in the answer of /metrics, but for times of creation."""
    return {
        (sample.name, family.type, *sorted(f"{name}={value}" for name, value in sample.labels.items()))
        for family in text_string_to_metric_families(metrics)
        for sample in family.samples
        if not sample.name.endswith("_created")
    }


def fields(value, path=""):
    """Each path into a JSON value, with the kind of what is there."""
    if isinstance(value, dict):
        return {each for name, inner in value.items() for each in fields(inner, f"{path}.{name}")}
    if isinstance(value, list):
        return {each for inner in value for each in fields(inner, f"{path}[]")}
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}
