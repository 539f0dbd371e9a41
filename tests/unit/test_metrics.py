"""The count of records is kept by walferry's own collector, and must read like the library's counter."""

import re

import pytest
from prometheus_client import (
    CollectorRegistry,
    Counter,
    disable_created_metrics,
    enable_created_metrics,
    generate_latest,
)

from walferry.metrics import Metrics

BATCHES = [{("public.a", "c"): 2, ('odd."b"\n', "c"): 3}, {("public.a", "c"): 5, ("public.a", "d"): 1}]


def lines_on_records(registry):
    text = re.sub(r"(_created\{.*\}) \S+", r"\1", generate_latest(registry).decode())
    return sorted(line for line in text.splitlines() if re.search("walferry_records_(total|created)", line))


@pytest.mark.parametrize("labels", [["table", "op"], ["op"]])
@pytest.mark.parametrize("choose", [enable_created_metrics, disable_created_metrics])
def test_records_are_exposed_as_a_counter(labels, choose, request):
    request.addfinalizer(enable_created_metrics)
    choose()
    metrics, plain = Metrics(table_label="table" in labels), CollectorRegistry()
    counter = Counter(
        "walferry_records", "Records committed to Kafka, tombstones aside.", labels, registry=plain
    )
    for counts in BATCHES:
        metrics.count(counts)
        for values, count in counts.items():
            counter.labels(*values[-len(labels) :]).inc(count)
    assert lines_on_records(metrics.registry) == lines_on_records(plain)
