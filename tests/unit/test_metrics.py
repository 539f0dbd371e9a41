"""The count of records is kept by walferry's own collector, and must read like the library's counter."""

import pytest
from prometheus_client import CollectorRegistry, Counter, generate_latest

from walferry.metrics import Counters

BATCHES = [{("public.a", "c"): 2, ('odd."b"\n', "c"): 3}, {("public.a", "c"): 5, ("public.a", "d"): 1}]


def lines_on_records(registry):
    lines = generate_latest(registry).decode().splitlines()
    return sorted(line for line in lines if "walferry_records" in line)


@pytest.mark.parametrize("labels", [["table", "op"], ["op"]])
def test_records_are_exposed_as_a_counter_with_no_series_for_its_creation(labels):
    counters, plain = Counters(table_label="table" in labels), CollectorRegistry()
    counter = Counter(
        "walferry_records", "Records committed to Kafka, tombstones aside.", labels, registry=plain
    )
    for counts in BATCHES:
        counters.count_records(counts)
        for values, count in counts.items():
            counter.labels(*values[-len(labels) :]).inc(count)
    assert lines_on_records(counters) == lines_on_records(plain)
    assert b"_created" not in generate_latest(counters)
