"""Events from an outbox table."""

import json

import pytest

from tests.support.wire import (
    UNCHANGED,
    DictRegistry,
    delete,
    encoder,
    insert,
    planner,
    run,
    table,
    update,
)
from walferry.errors import SetupError, UnpublishableError
from walferry.protocol import Truncate

COLUMNS = {"id": "int4", "aggregatetype": "text", "aggregateid": "int8", "type": "text", "payload": "jsonb"}
EVENT = (1, "order", 17, "Placed", '{"n": 1.10}')


def outbox(*others, columns=COLUMNS, **settings):
    return encoder(table("public.outbox", **columns), *others, outbox_tables="*.outbox", **settings)


def test_an_insert_is_an_event_whether_streamed_or_copied():
    stream = outbox(outbox_headers="type=kind, aggregatetype")
    headers = [("id", b"1"), ("kind", b"Placed"), ("aggregatetype", b"order")]
    expected = [("outbox.event.order", b"17", b'{"n": 1.10}', headers)]
    assert run(stream, insert(*EVENT)) == expected
    plan = stream.plans[1]
    assert plan.copied([b'1\torder\t17\tPlaced\t{"n": 1.10}\n'], 1) == expected
    assert (plan.outbox, plan.topic, plan.key) == (True, None, ())


def test_updates_deletes_truncates_and_sweeps_give_no_event():
    stream = outbox(on_truncate="record")
    key = (1, None, None, None, None)
    assert run(stream, update(*EVENT), update(2, *EVENT[1:], key=key), delete(key=key)) == []
    assert stream.truncate(Truncate((1,), False, False), 1) == []
    assert stream.plans[1].deleted(b"17", 1) == stream.plans[1].truncated(1) == []


def test_a_bytea_payload_is_its_bytes_and_nulls_are_null():
    stream = outbox(columns=COLUMNS | {"payload": "bytea"}, outbox_headers="type")
    records = run(stream, insert(*EVENT[:4], "\\x00ff"), insert(2, "order", None, None, None))
    assert records[0][2] == b"\0\xff"
    assert records[1] == ("outbox.event.order", None, None, [("id", b"2")])


def test_key_and_payload_can_go_through_a_format():
    registry = DictRegistry()
    stream = outbox(registry=registry, outbox_key_format="avro", outbox_format="json")
    [record] = stream.registry.complete(run(stream, insert(*EVENT)))
    assert registry.subjects == {"outbox.event.order-key": ['"long"']}
    assert (record[1], json.loads(record[2])) == (b"\0\0\0\0\1\x22", EVENT[4])


def test_only_a_topics_first_events_wait_for_the_registry():
    registry = DictRegistry()
    stream = outbox(registry=registry, outbox_format="avro")
    first = run(stream, insert(*EVENT))
    assert not registry.subjects
    assert not isinstance(first[0][2], bytes)

    first = stream.registry.complete(first)
    later = run(stream, insert(*EVENT))
    assert later == first
    assert stream.registry.complete(later) is later


def test_a_hashed_column_is_hashed_in_key_and_headers():
    stream = outbox(hash_columns="*.aggregateid", hash_key="k", outbox_headers="aggregateid=again")
    [(_, key, _, headers)] = run(stream, insert(*EVENT))
    assert len(key) == 64
    assert headers[1] == ("again", key)


@pytest.mark.parametrize(
    ("route", "reason"),
    [
        (None, "its aggregatetype is NULL"),
        ("", "its aggregatetype is empty"),
        ("two words", "has characters other than"),
        ("x" * 250, "has 250 characters"),
        ("shop.walferry-state", "is reserved"),
        ("shop.public_t", "that of table public.t"),
    ],
)
def test_an_unroutable_row_blocks_until_the_topic_is_fixed(route, reason):
    change = insert(1, route, *EVENT[2:])
    with pytest.raises(UnpublishableError, match=f'event "1" of outbox public.outbox .*{reason}'):
        run(outbox(table(oid=2), outbox_topic="{route}"), change)
    assert run(outbox(outbox_topic="unrouted"), change)[0][0] == "unrouted"


def test_an_unchanged_payload_is_read_again():
    [waiting] = run(outbox(), insert(*EVENT[:3], UNCHANGED, UNCHANGED))
    assert waiting.columns == ("payload",)
    assert waiting.complete({"payload": b"[]"})[0][2] == b"[]"


@pytest.mark.parametrize("settings", [{"outbox_payload_column": "body"}, {"exclude_columns": "*.payload"}])
def test_a_missing_column_is_refused_with_its_setting(settings):
    with pytest.raises(SetupError, match="WALFERRY_OUTBOX_PAYLOAD_COLUMN"):
        planner(outbox_tables="*", **settings).plan(table(**COLUMNS))


@pytest.mark.parametrize(
    ("made", "expected"),
    [("1970-01-02 00:00:00.0019+00", 86_400_001), ("1969-01-01 00:00:00+00", 0), ("infinity", 0), (None, 0)],
)
def test_a_column_gives_an_event_its_time_and_a_blank_payload_can_be_a_tombstone(made, expected):
    source = table(id="int4", aggregatetype="text", aggregateid="text", payload="text", made="timestamptz")
    stream = encoder(source, outbox_tables="*", outbox_time_column="made", outbox_tombstones=True)
    [(_, _, value, [header])] = run(stream, insert(1, "order", "7", " ", made))
    assert (value, header, getattr(header, "milliseconds", 0)) == (None, ("id", b"1"), expected)
    with pytest.raises(SetupError, match="cannot be an event's time"):
        encoder(source, outbox_tables="*", outbox_time_column="id")
