"""Which records each change gives, in the default format."""

import json
import multiprocessing
import re
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support.wire import (
    BEGIN,
    COMMIT,
    UNCHANGED,
    brief,
    delete,
    encoder,
    frame,
    insert,
    run,
    table,
    update,
)
from walferry.errors import UnpublishableError
from walferry.protocol import LSN, Origin, ProtocolError, Truncate
from walferry.records import Incomplete

PLACEHOLDER = "__debezium_unavailable_value"
WIDE = {"id": "int4", "v": "text", "w": "text"}


def test_an_insert_is_debeziums_envelope_field_for_field():
    [(topic, key, value, headers)] = run(encoder(), insert(1, "one"))
    assert (topic, key, headers) == ("shop.public.t", b'{"id":1}', None)
    assert re.fullmatch(
        rb'\{"before":null,"after":\{"id":1,"v":"one"\},"source":\{"version":"[^"]+",'
        rb'"connector":"postgresql","name":"shop","ts_ms":1709205255123,"snapshot":"false","db":"db",'
        rb'"sequence":"\[null,\\"100\\"\]","ts_us":1709205255123456,"ts_ns":1709205255123456000,'
        rb'"schema":"public","table":"t","txId":77,"lsn":100,"xmin":null,"origin":null,"origin_lsn":null\},'
        rb'"transaction":null,"op":"c","ts_ms":(\d{13}),"ts_us":\1(\d{3}),"ts_ns":\1\2\d{3}\}',
        value,
    )


def test_a_delete_has_null_for_unsent_columns_and_then_a_tombstone():
    records = run(encoder(), delete(key=(1, None)))
    assert brief(records) == [({"id": 1}, "d", {"id": 1, "v": None}, None), ({"id": 1},)]


def test_a_changed_key_deletes_the_old_one_and_creates_the_new():
    records = run(encoder(), update(2, "x", key=(1, None)))
    assert brief(records) == [
        ({"id": 1}, "d", {"id": 1, "v": None}, None),
        ({"id": 1},),
        ({"id": 2}, "c", None, {"id": 2, "v": "x"}),
    ]
    new_key, old_key = [("__debezium.newkey", b'{"id":2}')], [("__debezium.oldkey", b'{"id":1}')]
    assert [record[3] for record in records] == [new_key, new_key, old_key]


def test_an_old_row_with_the_same_key_is_an_update_with_before():
    records = run(encoder(table(full=True)), update(1, "new", old=(1, "old")))
    assert brief(records) == [({"id": 1}, "u", {"id": 1, "v": "old"}, {"id": 1, "v": "new"})]


def test_the_key_follows_the_index_and_not_the_columns():
    [record] = run(encoder(table(key=("b", "a"), a="int4", b="int4")), insert(1, 2))
    assert record[1] == b'{"b":2,"a":1}'


def test_a_keyless_table_has_no_keys_and_no_tombstones():
    records = run(encoder(table(key=(), full=True)), update(2, "b", old=(1, "a")), delete(old=(2, "b")))
    assert [record[:2] for record in brief(records)] == [(None, "u"), (None, "d")]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"tombstones": "false"}, "cuddc"),
        ({"skip_operations": "Insert"}, "ud-d-"),
        ({"skip_operations": "update"}, "cd-d-c"),
        ({"skip_operations": "delete, update"}, "cc"),
    ],
)
def test_tombstones_and_operations_can_be_left_out(settings, expected):
    frames = insert(1, "a"), update(1, "b"), delete(key=(1, None)), update(3, "c", key=(2, None))
    records = brief(run(encoder(**settings), *frames))
    assert "".join(record[1] if record[1:] else "-" for record in records) == expected


def test_rows_stops_at_any_other_frame_and_at_an_unplanned_table():
    stream, out = encoder(), []
    frames = [
        insert(1, "a"),
        b"k" + bytes(17),
        memoryview(insert(2, "b")),
        insert(3, "c", oid=9),
        frame(b"C"),
    ]
    assert [stream.rows(frames, start, out) for start in range(6)] == [1, 1, 3, 3, 4, 5]
    assert (len(out), stream.progress) == (2, (100, 2))


def test_dropped_and_muted_tables_give_nothing_but_move_the_position():
    stream = encoder(table(), table("public.u", oid=2))
    stream.plans[1] = None
    stream.begin(*BEGIN, muted={2})
    assert run(stream, insert(1, "a"), insert(1, "a", oid=2, lsn=101)) == []
    assert (stream.progress, stream.take_counts()) == ((101, 1), {})


def test_a_transaction_resumes_after_any_change_even_among_those_of_one_lsn():
    frames = [insert(n, "x", lsn=lsn) for n, lsn in enumerate([100, 100, 100, 200, 300, 300])]
    for cut in range(1, len(frames) + 1):
        first, second = encoder(), encoder()
        early = run(first, *frames[:cut])
        second.begin(*BEGIN, done=first.progress)
        assert second.progress == first.progress
        assert [key["id"] for key, *_ in brief(early + run(second, *frames))] == list(range(6))
        assert sum(second.take_counts().values()) == len(frames) - cut


def test_a_change_from_before_the_floor_is_lifted_above_it():
    stream = encoder()
    stream.resume(floor=200)
    records = run(stream, *(insert(1, "a", lsn=lsn) for lsn in (100, 200, 300)))
    assert lsns(records) == [201, 201, 300]


def lsns(records):
    return [json.loads(record[2])["source"]["lsn"] for record in records if record[2]]


def test_a_change_is_lifted_above_the_earlier_ones_of_its_key_and_of_no_other():
    stream = encoder()
    run(stream, delete(key=[1, None], lsn=500), update(2, "a", lsn=600))
    stream.begin(78, 9100, 0, commit_before=9000)
    frames = insert(1, "a", lsn=100), update(2, "b", lsn=200), insert(3, "a", lsn=300)
    records = run(stream, *frames, update(1, "b", lsn=700))
    assert lsns(records) == [501, 601, 300, 700]


def test_a_change_of_key_passes_the_higher_position_on_to_both_keys():
    stream = encoder()
    run(stream, update(1, "a", lsn=500))
    stream.begin(78, 9100, 0, commit_before=9000)
    records = run(stream, update(2, "a", key=[1, None], lsn=100), update(2, "b", lsn=200))
    assert lsns(records) == [501, 501, 501]


def test_a_key_keeps_its_position_through_any_number_of_other_keys():
    stream = encoder()
    run(stream, delete(key=[0, None], lsn=500), *(insert(n, "a", lsn=600) for n in range(1, 150_000)))
    stream.begin(78, 9100, 0, commit_before=9000)
    assert lsns(run(stream, insert(0, "a", lsn=100)))[0] > 500


@pytest.mark.parametrize(
    ("kind", "texts", "settings"),
    [
        ("numeric", ("1.0", "1.00"), {"decimal_mode": "double"}),
        ("numeric", ("1.0", "1.00"), {"decimal_mode": "precise"}),
        ("interval", ("1 day", "24:00:00"), {"compat": "debezium"}),
    ],
)
def test_two_texts_that_give_one_key_share_their_position(kind, texts, settings):
    stream = encoder(table(id=kind, v="text"), **settings)
    [(_, deleted, _, _), _] = run(stream, delete(key=[texts[0], None], lsn=500))
    stream.begin(78, 9100, 0, commit_before=9000)
    [(_, created, value, _)] = run(stream, insert(texts[1], "a", lsn=100))
    assert created == deleted
    assert b'"lsn":501' in value


def test_a_lift_for_a_key_leaves_the_sequences_of_a_transaction_in_order():
    stream = encoder()
    run(stream, delete(key=[1, None], lsn=500))
    stream.resume(known_from=150)
    stream.begin(78, 9100, 0, commit_before=9000)
    records = run(stream, insert(1, "a", lsn=100), insert(2, "a", lsn=110), insert(3, "a", lsn=200))
    assert lsns(records) == [501, 151, 200]
    sequences = [json.loads(json.loads(record[2])["source"]["sequence"]) for record in records]
    assert [own for _, own in sequences] == ["100", "110", "200"]


def lifted_by_other_keys():
    stream = encoder()
    run(stream, *(insert(n, "a", lsn=1000 + n) for n in range(1000, 21_000)))
    stream.begin(78, 90_000, 0, commit_before=80_000)
    return lsns(run(stream, *(insert(n, "a", lsn=100) for n in range(1000))))


def test_another_process_lifts_the_same_changes_alike():
    here = lifted_by_other_keys()
    assert 0 < sum(lsn > 100 for lsn in here) < 300
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(lifted_by_other_keys).result() == here


@pytest.mark.parametrize(
    ("known_from", "commit_before", "lifted"),
    [(0, 800, 100), (900, 800, 801), (700, 800, 701), (900, 50, 100)],
)
def test_a_change_is_lifted_above_the_commits_that_another_encoder_published(
    known_from, commit_before, lifted
):
    stream = encoder()
    stream.resume(known_from=known_from)
    stream.begin(*BEGIN, commit_before=commit_before)
    assert lsns(run(stream, insert(1, "a", lsn=100), insert(2, "a", lsn=950))) == [lifted, 950]


def test_the_sequence_starts_with_the_previous_commit():
    stream = encoder()
    stream.commit(COMMIT)
    stream.begin(*BEGIN)
    assert json.loads(run(stream, insert(1, "a"))[0][2])["source"]["sequence"] == '["9048","100"]'


def test_an_origin_is_shown_or_skipped_for_its_transaction_only():
    stream = encoder(skip_origins="pg_*")
    shown = []
    for name in ("pg_16400", "other", None):
        stream.begin(*BEGIN)
        if name:
            stream.origin(Origin(LSN(5), name))
        sources = [json.loads(record[2])["source"] for record in run(stream, insert(1, "a"))]
        shown.append([(source["origin"], source["origin_lsn"]) for source in sources])
    assert shown == [[], [("other", 5)], [(None, None)]]


def test_counts_are_by_table_and_op_and_are_taken_once():
    stream = encoder()
    run(stream, insert(1, "a"), update(1, "b"), update(2, "b", key=(1, None)))
    assert stream.take_counts() == {("public.t", "c"): 2, ("public.t", "u"): 1, ("public.t", "d"): 1}
    assert stream.take_counts() == {}


@pytest.mark.parametrize(("mode", "tables"), [("delete", ["k"]), ("record", ["t", "k"]), ("skip", [])])
def test_a_truncate_gives_a_record_where_no_sweep_takes_its_place(mode, tables):
    stream = encoder(table(), table("public.k", key=(), oid=2), on_truncate=mode)
    records = stream.truncate(Truncate((1, 2), False, False), 100)
    assert [record[0] for record in records] == [f"shop.public.{name}" for name in tables]
    assert brief(records) == [(None, "t", None, None)] * len(tables)
    assert stream.progress == (100, 1)


def test_an_unchanged_value_waits_and_keeps_its_own_transaction():
    stream = encoder(table(**WIDE))
    [waiting] = run(stream, update(2, UNCHANGED, UNCHANGED, key=(1, None, None)))
    assert isinstance(waiting, Incomplete)
    assert (waiting.plan, waiting.xid, waiting.columns, waiting.identity) == (
        stream.plans[1],
        77,
        ("v", "w"),
        (b"2",),
    )
    stream.begin(78, 9999, 0)
    run(stream, insert(5, "a", "b", lsn=500))

    records = waiting.complete({"v": b"read again"})
    assert brief(records)[2] == ({"id": 2}, "c", None, {"id": 2, "v": "read again", "w": PLACEHOLDER})
    source = json.loads(records[2][2])["source"]
    assert (source["txId"], source["lsn"]) == (77, 100)
    assert brief(waiting.complete({"v": None, "w": b""}))[2][3] == {"id": 2, "v": None, "w": ""}


@pytest.mark.parametrize(
    ("source", "settings", "change", "after"),
    [
        (table(full=True), {}, update(1, UNCHANGED, old=(1, "kept")), {"id": 1, "v": "kept"}),
        (table(key=("v",)), {}, update(1, UNCHANGED, key=(None, "kept")), {"id": 1, "v": "kept"}),
        (table(), {"unchanged_toast": "placeholder"}, update(1, UNCHANGED), {"id": 1, "v": PLACEHOLDER}),
        (table(key=()), {"placeholder": "?"}, insert(1, UNCHANGED), {"id": 1, "v": "?"}),
        (table(), {"exclude_columns": "*.v"}, update(1, UNCHANGED), {"id": 1}),
        (table(), {"mask_columns": "*.v=2"}, update(1, UNCHANGED), {"id": 1, "v": "**"}),
    ],
)
def test_an_unchanged_value_does_not_wait_where_reading_it_is_needless_or_impossible(
    source, settings, change, after
):
    [record] = brief(run(encoder(source, **settings), change))
    assert record[3] == after


def test_an_oversized_record_names_table_key_size_and_limit_but_no_value():
    stream = encoder()
    [(_, key, value, _)] = run(stream, insert(7, "secret" * 500))
    size = stream.plans[1].size_limit.bytes = len(key) + len(value)
    assert len(run(stream, insert(7, "secret" * 500))) == 1
    stream.plans[1].size_limit.bytes -= 1
    with pytest.raises(
        UnpublishableError, match=rf'public\.t with key \{{"id":7\}} has {size} .* {size - 1}'
    ) as caught:
        run(stream, insert(7, "secret" * 500))
    assert caught.value.reason == "oversize"
    assert "secret" not in str(caught.value)


def test_trimming_drops_the_largest_values_until_the_record_fits():
    stream = encoder(table(full=True, **WIDE), on_oversize="trim")
    stream.plans[1].size_limit.bytes = 2500
    [record] = run(stream, update(1, "v" * 500, "w" * 5000, old=(1, "v" * 500, "o" * 4000)))
    row = {"id": 1, "v": "v" * 500, "w": PLACEHOLDER}
    assert brief([record]) == [({"id": 1}, "u", row, row)]
    assert record[3] == [("__walferry.trimmed", b'["w"]')]


def test_trimming_never_touches_the_key():
    stream = encoder(table(key=("v",)), on_oversize="trim")
    stream.plans[1].size_limit.bytes = 2000
    with pytest.raises(UnpublishableError, match=r"max\.message\.bytes") as caught:
        run(stream, insert(1, "k" * 5000))
    assert len(str(caught.value)) < 1000


def test_refusing_a_large_value_takes_one_copy_of_it_and_keeps_none():
    size = 8 << 20
    stream, large = encoder(table(), defers=True), insert(1, "v" * size)
    stream.plans[1].size_limit.bytes = 2000
    tracemalloc.start()
    try:
        [waiting] = run(stream, large)
        with pytest.raises(UnpublishableError, match=r"max\.message\.bytes"):
            waiting.complete({})
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < size / 2
    assert peak < size * 1.5


def test_copied_lines_are_unescaped_and_marked_as_a_snapshot():
    plan = encoder(table(**WIDE)).plans[1]
    records = plan.copied([b"1\t\\N\t\\\\N\n", memoryview(b"2\t\ta\\tb\\nc\\\\\\r\\b\\f\\v\n")], 42)
    assert [record[3] for record in brief(records)] == [
        {"id": 1, "v": None, "w": "\\N"},
        {"id": 2, "v": "", "w": "a\tb\nc\\\r\b\f\v"},
    ]
    value = json.loads(records[0][2])
    assert (value["op"], value["source"]["snapshot"], value["source"]["lsn"]) == ("r", "true", 42)


@pytest.mark.parametrize("line", [b"", b"1\ta", b"1\n", b"1\ta\tb\n", b"1\ta\\\n", b"x\ta\n", b"1\t\xff\n"])
def test_a_malformed_copy_line_is_a_protocol_error(line):
    with pytest.raises(ProtocolError):
        encoder().plans[1].copied([line], 1)


def test_a_row_cut_anywhere_or_of_another_width_is_a_protocol_error():
    whole = update(2, "text", key=(1, None))
    for broken in [
        *(whole[:size] for size in range(26, len(whole))),
        whole + b"n",
        insert(1),
        insert(1, 2, 3),
    ]:
        with pytest.raises(ProtocolError):
            run(encoder(), broken)
