"""Under COMPAT=debezium, our records are byte for byte those that Debezium 3.7.1 gave for the same SQL.

debezium/MODE.jsonl holds its topic, key, headers and value, after `timeless`. Of the mode with schemas
it holds the first record of each topic, and of table by_index none.
tests/peer compares with a running Debezium.
"""

import json
import re
from pathlib import Path

import pytest

from tests.integration.records.capture import capturing, copied, streamed
from tests.support.wire import planner

RECORDED = Path(__file__).parent / "debezium"
MODES = {
    "defaults": {},
    "isostring": {
        "decimal_mode": "string",
        "time_mode": "isostring",
        "interval_mode": "string",
        "unknown_types": "bytes",
        "on_truncate": "record",
    },
    "other-modes": {
        "decimal_mode": "double",
        "time_mode": "connect",
        "binary_mode": "hex",
        "hstore_mode": "map",
        "transaction_records": "true",
        "tombstones": "false",
    },
    "unwrapped": {
        "decimal_mode": "string",
        "envelope": "flat",
        "flat_deletes": "rewrite",
        "flat_fields": "op,table,lsn",
        "tombstones": "false",
    },
    "with-schemas": {"format": "json-with-schema"},
}
_SOURCE = re.compile(
    r'\{"version":"[^"]+","connector":"postgresql","name":"shop","ts_ms":\d+,"snapshot":"?\w+"?,"db":"\w+",'
    r'"sequence":"\[(?:null|\\"\d+\\"),\\"\d+\\"\]","ts_us":\d+,"ts_ns":\d+,"schema":"([^"]*)",'
    r'"table":"([^"]*)","txId":\w+,"lsn":\d+,"xmin":null,"origin":null,"origin_lsn":null\}'
)


def timeless(text):
    """Without what depends on when it was written, and with long runs of a letter counted."""
    if text is None:
        return None
    text = _SOURCE.sub(r"<\1.\2>", text)
    text = re.sub(r'"(ts_[mun]s|__lsn)":\d+', r'"\1":0', text)
    text = re.sub(r'"id":"\d+:\d+"', '"id":"0:0"', text)
    # Debezium lists a transaction's tables in no set order.
    text = re.sub(
        r'(?<="data_collections":\[\{).*(?=\}\])',
        lambda found: "},{".join(sorted(found[0].split("},{"))),
        text,
    )
    return re.sub(r"(.)\1{99,}", lambda run: f"<{len(run[0])}{run[1]}>", text)


def without_its_faults(records):
    for topic, key, headers, value in records:
        if key is None and value is None:  # a tombstone that deletes nothing
            continue
        # It publishes a column's default for a NULL, and counts a message under a Java object's address.
        value = value and re.sub(
            r"io\.[\w.$]+MessageId@\w+", "message", value.replace('"city":"Oslo"', '"city":null')
        )
        yield topic, key, headers, value


@pytest.fixture(scope="module")
def captured(postgres):
    db = postgres.create_database()
    db.execute((RECORDED / "before.sql").read_text())
    with capturing(db) as capture:
        # COMPAT refuses by_index, whose deletes Debezium publishes under an invented key.
        tables = [(table, lines) for table, lines in capture.copy() if table.name != "by_index"]
        for transaction in (RECORDED / "after.sql").read_text().splitlines()[1:]:
            if "by_index" not in transaction:
                db.execute(transaction)
        yield tables, capture.stream()
    db.drop()


@pytest.mark.parametrize("mode", MODES)
def test_records_are_debeziums(captured, mode):
    tables, frames = captured
    plans = planner(compat="debezium", **MODES[mode])
    ours = [
        (
            topic,
            timeless(key and key.decode()),
            {n: v.decode() for n, v in headers or ()},
            timeless(value and value.decode()),
        )
        for topic, key, value, headers in copied(plans, tables) + streamed(plans, frames)
    ]
    theirs = list(without_its_faults(map(json.loads, (RECORDED / f"{mode}.jsonl").read_text().splitlines())))
    assert {record[0] for record in ours} == {record[0] for record in theirs}
    if mode == "with-schemas":
        ours = [record for record in ours if record in theirs]
    assert sorted(map(repr, ours)) == sorted(map(repr, theirs))
