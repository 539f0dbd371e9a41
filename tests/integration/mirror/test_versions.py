"""Histories and names, from events that need no pipeline."""

import random
from collections import Counter
from contextlib import closing
from dataclasses import replace
from decimal import Decimal

import pytest

from tests.integration.mirror.events import apply, delete, insert, new, reload, table, update
from tests.support.waiting import wait_until
from walferry.consumer import UNAVAILABLE, ColumnType, SchemaChange, SetupError, Truncation
from walferry.mirror import applying
from walferry.mirror.databases import database_at
from walferry.mirror.options import MirrorOptions
from walferry.mirror.target.transactions import Target
from walferry.records import header

ITEMS = table("items", {"id": "int4", "v": "text", "body": "text"})
KEPT = {"history": ("*",)}


def at(second, *events, is_copied=False):
    """The events of one transaction, whose position is its time."""
    stamped = []
    for ordinal, event in enumerate(events, 1):
        order = header.order_at(1, second, 0 if is_copied else ordinal)
        content = header.written(order, header.UPDATE, "", second * 10**6)
        if isinstance(event, Truncation):
            stamped.append(replace(event, header=content))
        else:
            event.header = content
            stamped.append(event)
    return stamped


def versions(target, columns, name="items"):
    times = "date_part('epoch', _valid_from)::int, date_part('epoch', _valid_to)::int"
    return target.rows(f"SELECT {columns}, {times} FROM public.{name}_history ORDER BY _lsn, 1")


@pytest.mark.parametrize("key", [("id",), ()], ids=["keyed", "keyless"])
@pytest.mark.parametrize("part_bytes", [500, 10**6])
def test_random_transactions_give_each_state_wherever_they_are_cut(target, monkeypatch, key, part_bytes):
    monkeypatch.setattr(applying, "PART_BYTES", part_bytes)
    items, chance = replace(ITEMS, key=key), random.Random(3)
    rows, states, batches = {}, {}, [[new(items)]]
    for second in range(1, 26):
        events = []
        for _ in range(chance.randint(1, 4)):
            one, other = chance.randrange(5), chance.randrange(5)
            old, value = rows.pop(one, None), chance.choice(["a", "b", None])
            if old is None:
                rows[one] = (one, value, f"body {second}")
                events.append(insert(items, *rows[one]))
            elif chance.random() < 0.08:
                rows.clear()
                events.append(Truncation(items))
            elif chance.random() < 0.3:
                events.append(delete(items, *(old[:1] if key else old)))
            else:
                other = one if other in rows else other
                rows[other] = (other, value, old[2])
                moved = (one,) if key and other != one else None
                events.append(
                    update(items, other, value, UNAVAILABLE, old_key=moved, old=None if key else old)
                )
        if chance.random() < 0.2:
            batches.append([])
        batches[-1] += at(second, *events)
        states[second] = Counter(rows.values())
    apply(target.url, *batches, **KEPT)
    held = versions(target, "id, v, body")
    assert [each for each in held if each[3] == each[4]] == []
    for second, state in states.items():
        assert Counter(each[:3] for each in held if each[3] <= second < (each[4] or 99)) == state, second
    assert Counter(target.rows("SELECT id, v, body FROM public.items")) == states[25]


def test_no_version_begins_or_ends_before_the_copy_that_it_follows(target):
    copied = at(10, insert(ITEMS, 1, "a", None), is_copied=True)
    late = [*at(8, update(ITEMS, 1, "b", None)), *at(9, update(ITEMS, 1, "c", None))]
    apply(target.url, [new(ITEMS), *copied], [*late, *at(12, update(ITEMS, 1, "d", None))], **KEPT)
    assert sorted(versions(target, "v")) == [("a", 10, 10), ("b", 10, 10), ("c", 10, 12), ("d", 12, None)]


def test_a_table_keeps_its_own_types_where_its_history_has_others(target):
    mood = ColumnType("mood", "mood", kind="enum", schema="public", labels=("sad", "glad"))
    moods = ColumnType("mood[]", "mood[]", kind="array", element=mood)
    before, after = (table("items", {"id": "int4", "m": mood, "ms": moods, "v": v}) for v in ("text", "int4"))
    apply(target.url, [new(before), *at(1, insert(before, 1, "sad", ["sad", None], "seven"))], **KEPT)
    apply(target.url, at(2, update(before, 1, "glad", ["new"], "seven")), inconsistent=[1], **KEPT)
    assert target.rows("SELECT m::text, ms[1]::text FROM public.items") == [("glad", "new")]
    retyped = reload(after, *at(3, update(after, 1, "glad", [], 7)))
    apply(target.url, retyped, at(4, update(after, 1, "sad", [], 8)), **KEPT)
    assert target.rows("SELECT m::text, v FROM public.items") == [("sad", 8)]
    assert [v for v, _, _ in versions(target, "v")] == ["seven", "seven", "7", "8"]


@pytest.mark.parametrize("key", [("id",), ()], ids=["keyed", "keyless"])
def test_an_update_reads_few_of_a_historys_versions_in_postgres(replica, key):
    items = replace(ITEMS, key=key)
    read = """SELECT seq_tup_read + coalesce(idx_tup_fetch, 0) FROM pg_stat_user_tables
        WHERE relname = 'items_history' AND n_tup_ins = %s"""

    def changed(old, value):
        return update(items, 1, value, UNAVAILABLE, old=None if key else (1, old, "large"))

    inserts = at(1, *(insert(items, number, "a", "large") for number in range(5000)))
    apply(replica.url, [new(items), *inserts], at(2, changed("a", "b")), **KEPT)
    [(before,)] = wait_until(lambda: replica.rows(read, [5001]), "the statistics")
    first, second = at(3, changed("b", "c"), changed("c", "d"))
    apply(replica.url, [first, SchemaChange(items, items), second], **KEPT)  # a transaction in two parts
    [(after,)] = wait_until(lambda: replica.rows(read, [5003]), "the statistics")
    assert after - before < 50


def mends_damage(target):
    with (
        closing(database_at(target.url)) as database,
        closing(Target(database, "shop", MirrorOptions(**KEPT))) as mirrored,
    ):
        database.connect()
        mirrored.load()
        return mirrored.freeze_damaged()


def test_a_column_that_a_history_has_lost_comes_back_with_a_gap_and_spoils_no_row_of_its_table(target):
    [first], [second] = at(1, insert(ITEMS, 1, "a", "large")), at(2, update(ITEMS, 1, "b", UNAVAILABLE))
    apply(target.url, [new(ITEMS), first], **KEPT)
    assert not mends_damage(target)
    target.execute("ALTER TABLE public.items_history DROP body")
    assert mends_damage(target)
    assert apply(target.url, [second], **KEPT) == [ITEMS.id]
    assert target.rows("SELECT v, body FROM public.items") == [("b", "large")]
    apply(target.url, reload(ITEMS, first, second), **KEPT)
    [(*present, since)] = [(v, body, begun) for v, body, begun, end in versions(target, "v, body") if not end]
    assert present == ["b", "large"]
    [(begun, ended, reason)] = target.rows(
        "SELECT date_part('epoch', gap_from), date_part('epoch', gap_to), reason"
        " FROM walferry.mirror_history_gaps"
    )
    assert (begun, reason) == (0, "the values of body were lost in the target")
    assert since <= ended + 1

    target.execute("ALTER TABLE public.items_history DROP _valid_from")
    assert not mends_damage(target)


def test_what_a_topic_lost_ends_its_versions_erases_nothing_and_is_recorded_as_a_gap(target):
    first = at(10, insert(ITEMS, 1, "a", None), insert(ITEMS, 2, "b", None), insert(ITEMS, 3, "c", None))
    apply(target.url, [new(ITEMS), *first], **KEPT)
    apply(target.url, reload(ITEMS, first[0], *at(30, update(ITEMS, 3, "d", None))), **KEPT)
    *_, lost, _, _ = held = versions(target, "id, v")
    assert held == [(1, "a", 10, None), (2, "b", 10, lost[3]), (3, "c", 10, 30), (3, "d", 30, None)]
    [(begun, ended)] = target.rows(
        "SELECT date_part('epoch', gap_from), date_part('epoch', gap_to) FROM walferry.mirror_history_gaps"
    )
    assert begun <= 10 < 30 < lost[3] <= ended + 1


@pytest.mark.parametrize(
    ("old", "later", "value", "kept"),
    [
        ("numeric(4,1)", "numeric(8,2)", Decimal("1.5"), Decimal("1.50")),
        ("numeric(4,2)", "numeric", Decimal("1.25"), Decimal("1.25")),
        ("numeric(4,2)", "numeric(4,1)", Decimal("1.25"), "1.25"),
        ("text", "int4", "7", 7),
        ("text", "int4", "seven", "seven"),
        ("int4", "uuid", 7, "7"),
    ],
)
def test_a_retyped_column_is_converted_only_if_no_version_changes(target, old, later, value, kept):
    before, after = (table("items", {"id": "int4", "v": kind}) for kind in (old, later))
    events = [new(before), *at(1, insert(before, 1, value)), *at(2, delete(before, 1))]
    apply(target.url, [*events, SchemaChange(before, after)], **KEPT)
    assert versions(target, "v") == [(kept, 1, 2)]


def test_a_table_that_is_dropped_and_made_again_continues_its_history(target):
    again = table("items", {"v": "text", "id": "int4", "_lsn": "text"}, oid=2)
    apply(target.url, [new(ITEMS), *at(1, insert(ITEMS, 1, "a", "old"))], **KEPT)
    copied = at(5, insert(again, "b", 1, "own"), is_copied=True)
    apply(target.url, [new(again), *copied, SchemaChange(ITEMS, None)], reload(again, *copied), **KEPT)
    assert versions(target, "v, body, _lsn_2") == [("a", "old", None, 1, 5), ("b", None, "own", 5, None)]


def test_a_history_never_takes_a_mirrored_tables_name(target):
    with pytest.raises(SetupError, match=r"history would be called public\.items_history"):
        apply(
            target.url, [new(table("items_history", {"id": "int4"}, oid=2)), new(ITEMS)], history=("items",)
        )


def test_sources_share_a_target_and_a_changed_option_renames_without_a_reload(target):
    other = table("other", {"id": "int4"}, oid=2)
    for region in ("eu", "us"):
        events = [new(ITEMS), insert(ITEMS, 1, region, None), new(other)]
        apply(target.url, events, pipeline=region, renames=(f"public.*={region}.{{table}}",))
    swapped = ("items=eu.other", "other=eu.items")
    assert apply(target.url, [insert(ITEMS, 2, "more", None)], pipeline="eu", renames=swapped) == []
    assert target.rows("SELECT v FROM eu.other ORDER BY id") == [("eu",), ("more",)]
    assert apply(target.url, [], pipeline="us", renames=()) == []
    assert target.rows("SELECT v FROM public.items") == [("us",)]

    with pytest.raises(SetupError, match=r"public.\w+ and public.\w+ would both be called eu.one"):
        apply(target.url, [], pipeline="eu", renames=("*=eu.one",))
    with pytest.raises(SetupError, match=r"already has public\.items"):
        apply(target.url, [], pipeline="eu", renames=())
    assert target.value("SELECT count(*) FROM eu.other") == 2


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        ("sales.*=eu.{table}", ("eu", "a.b")),
        (' Sales.* = "Eu 1" . {Schema}_{TABLE} ', ("Eu 1", "sales_a.b")),
        ("re:sales.(?=a).*=old_{table}", ("sales", "old_a.b")),
        ("public.*=eu.{table}", ("sales", "a.b")),
    ],
)
def test_a_template_is_read_as_people_type_it(rule, name):
    assert MirrorOptions(renames=(rule,)).target_name(("sales", "a.b")) == name


@pytest.mark.parametrize(
    "rule", ["eu.{table}", "*=", "=eu.t", "*=eu.{name}", "*=a.b.c", "*=eu.", "*=" + "x" * 64]
)
def test_a_mistake_in_a_template_is_refused(rule):
    with pytest.raises(SetupError, match="--rename"):
        MirrorOptions(renames=(rule,)).target_name(("public", "t"))
