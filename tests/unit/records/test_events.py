"""Logical messages, transaction records and heartbeats."""

import json

import pytest

from tests.support.wire import BEGIN, COMMIT, DictRegistry, encoder, insert, planner, run, table, update
from tests.unit.records.test_formats import from_avro
from walferry.protocol import LSN, Message, Origin, Truncate

ALL = {
    "logical_messages": "true",
    "transaction_records": "true",
    "heartbeat_seconds": "1",
    "on_truncate": "record",
}
STEPS = [
    lambda stream: run(stream, insert(1, "a")),
    lambda stream: run(stream, update(2, "a", key=(1, None))),
    lambda stream: stream.message(Message(True, LSN(200), "audit", b"\0")),
    lambda stream: run(stream, insert(1, "a", oid=2, lsn=200)),
    lambda stream: stream.truncate(Truncate((1, 2), False, False), 300),
]


def two_tables(**settings):
    return encoder(table(), table("public.u", oid=2), **settings)


def places(records):
    values = [json.loads(record[2]) for record in records if record[2]]
    return [value.get("status") or (value["op"], *value["transaction"].values()) for value in values]


def test_nothing_but_rows_is_published_by_default():
    stream = encoder()
    assert STEPS[2](stream) + stream.commit(COMMIT) + stream.heartbeat() == []
    assert (stream.progress, planner().event_topics) == ((200, 1), ())


def test_begin_and_end_bracket_numbered_events():
    stream = two_tables(**ALL)
    records = [record for step in STEPS for record in step(stream)] + stream.commit(COMMIT)
    orders = [("c", 1, 1), ("d", 2, 2), ("c", 3, 3), ("m", 4, 1), ("c", 5, 1), ("t", 6, 4), ("t", 7, 2)]
    assert places(records) == ["BEGIN", *((op, "77:9000", *order) for op, *order in orders), "END"]
    assert records[0][:2] == records[-1][:2] == ("shop.transaction", b'{"id":"77:9000"}')
    end = json.loads(records[-1][2])
    assert (end["event_count"], end["ts_ms"]) == (7, 1709205255123)
    counts = {each["data_collection"]: each["event_count"] for each in end["data_collections"]}
    assert counts == {"public.t": 4, "message": 1, "public.u": 2}


@pytest.mark.parametrize("compat", ["none", "debezium"])
def test_a_restart_inside_a_transaction_repeats_nothing_and_keeps_the_numbers(compat):
    whole = two_tables(**ALL, compat=compat)
    expected = [record for step in STEPS for record in step(whole)] + whole.commit(COMMIT)
    for cut in range(len(STEPS) + 1):
        first, second = two_tables(**ALL, compat=compat), two_tables(**ALL, compat=compat)
        records = [record for step in STEPS[:cut] for record in step(first)]
        second.begin(*BEGIN, done=first.progress)
        records += [record for step in STEPS for record in step(second)] + second.commit(COMMIT)
        assert (places(records), records[-1]) == (places(expected), expected[-1])


def test_a_transaction_without_events_has_no_begin_or_end():
    stream = two_tables(**ALL, skip_origins="*")
    assert stream.commit(COMMIT) == []
    stream.begin(*BEGIN)
    stream.origin(Origin(LSN(1), "replica"))
    assert [record for step in STEPS for record in step(stream)] + stream.commit(COMMIT) == []


def test_a_message_outside_a_transaction_has_no_part_in_the_open_one():
    stream = two_tables(**ALL)
    [(topic, key, value, _)] = stream.message(Message(False, LSN(50), "audit", b"hi"))
    value = json.loads(value)
    assert (topic, key, value["message"]) == (
        "shop.message",
        b'{"prefix":"audit"}',
        {"prefix": "audit", "content": "aGk="},
    )
    assert (value["transaction"], value["source"]["txId"], stream.progress) == (None, None, (0, 0))


def test_every_event_can_be_avro():
    registry = DictRegistry()
    stream = two_tables(**ALL, registry=registry, format="avro")
    records = stream.registry.complete(STEPS[2](stream) + stream.commit(COMMIT) + stream.heartbeat())
    assert {record[0] for record in records} == set(planner(**ALL).event_topics)
    keys, (begin, message, end, heartbeat) = (
        [from_avro(registry, each[part]) for each in records] for part in (1, 2)
    )
    assert keys == [{"id": "77:9000"}, {"prefix": "audit"}, {"id": "77:9000"}, {"serverName": "shop"}]
    assert (begin["event_count"], message["message"]["content"]) == (None, b"\0")
    assert end["data_collections"] == [{"data_collection": "message", "event_count": 1}]
    assert list(heartbeat) == ["ts_ms"]
