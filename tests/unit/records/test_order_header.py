"""The header of CONSUMER_METADATA, which must be the same whenever a transaction is encoded again."""

import pytest

from tests.support.wire import BEGIN, COMMIT, UNCHANGED, delete, encoder, insert, run, table, update
from walferry.errors import UnpublishableError
from walferry.protocol import Message, Truncate
from walferry.records import header

TABLES = (table(), table("public.u", oid=2))
FRAMES = (
    insert(1, "a", lsn=100),
    insert(1, "a", lsn=110, oid=2),
    update(2, "a", key=(1, None), lsn=120),
    delete(key=(1, None), lsn=130, oid=2),
    insert(3, "a", lsn=130, oid=2),
)


def contents(records):
    return [dict(record[3])[header.NAME] for record in records]


def ordinals(records):
    return [(header.ordinal_of(each), chr(each[header.KIND])) for each in contents(records)]


def test_the_header_is_as_the_manual_shows_it():
    stream = encoder(consumer_metadata=True)
    plan = stream.plans[1]
    plan.epoch.number = 3
    version = plan.version.decode()
    [content] = contents(run(stream, insert(1, "a")))
    assert content.decode() == f"00000003.0000000000002328.000000000004.c.{version}.{BEGIN[2]:014x}"
    assert contents(plan.copied([b"1\ta\n"], 255))[0].startswith(b"00000003.00000000000000ff.000000000000.r.")


def test_without_the_setting_no_record_has_it():
    assert run(encoder(), insert(1, "a"))[0][3] is None


def test_a_tombstone_shares_its_deletes_ordinal_and_a_new_key_follows_the_old():
    records = run(encoder(*TABLES, consumer_metadata=True), *FRAMES)
    assert ordinals(records) == [
        (4, "c"),
        (8, "c"),
        (12, "m"),
        (12, "m"),
        (13, "n"),
        (16, "d"),
        (16, "d"),
        (20, "c"),
    ]


@pytest.mark.parametrize("left_out", ["no plan", "muted", "withheld", "done"])
def test_ordinals_do_not_depend_on_what_is_left_out(left_out):
    whole = contents(run(encoder(*TABLES, consumer_metadata=True), *FRAMES))
    stream = encoder(*TABLES, consumer_metadata=True)
    if left_out == "no plan":
        stream.plans[1] = None
    stream.resume(withheld={1} if left_out == "withheld" else ())
    stream.begin(
        *BEGIN, muted={1} if left_out == "muted" else (), done=(130, 1) if left_out == "done" else None
    )
    assert contents(run(stream, *FRAMES)) == (whole[7:] if left_out == "done" else [whole[1], *whole[5:]])


def test_a_change_that_waits_for_its_values_keeps_its_ordinal_and_says_if_they_never_came():
    waiting, _ = run(encoder(consumer_metadata=True), update(1, UNCHANGED), insert(2, "a"))
    assert ordinals(waiting.complete({"v": b"found"}) + waiting.complete({})) == [(4, "u"), (4, "U")]


def test_truncates_and_other_events_have_their_places_too():
    settings = {"transaction_records": True, "logical_messages": True, "on_truncate": "record"}
    stream = encoder(*TABLES, consumer_metadata=True, **settings)
    records = run(stream, insert(1, "a"))
    records += stream.message(Message(transactional=True, lsn=105, prefix="p", content=b""))
    records += stream.truncate(Truncate(relation_oids=(1, 2), cascade=False, restart_identity=False), 110)
    records += stream.commit(COMMIT)
    assert ordinals(records) == [(1, "e"), (4, "c"), (6, "e"), (8, "t"), (12, "t"), (15, "e")]


def test_the_header_counts_towards_the_size_limit():
    stream = encoder(consumer_metadata=True, envelope="flat")
    [(_, key, value, [(name, content)])] = run(stream, insert(1, "a"))
    stream.plans[1].size_limit.bytes = len(key + value + content) + len(name)
    assert len(run(stream, insert(1, "b"))) == 1
    with pytest.raises(UnpublishableError, match="the limit"):
        run(stream, insert(1, "ab"))
