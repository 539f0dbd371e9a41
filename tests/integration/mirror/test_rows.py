"""Constructed changes give the right rows in both targets."""

import random
from decimal import Decimal
from uuid import UUID

import pytest

from tests.integration.mirror.events import apply, delete, insert, new, reasons, reload, table, update
from tests.support.waiting import wait_until
from walferry.consumer import (
    UNAVAILABLE,
    ColumnType,
    Interval,
    PgText,
    SchemaChange,
    Truncation,
    WalferryError,
)
from walferry.mirror import applying


def test_random_changes_in_batches_of_any_size_leave_what_a_model_holds(target, monkeypatch):
    monkeypatch.setattr(applying, "PART_BYTES", 4000)  # a batch is written in several parts
    keyed = table("keyed", {"body": "text", "id": "int4", "n": "int4", "notes": "text"})
    keyless = table("keyless", {"n": "int4", "doc": "json"}, key=(), oid=2)
    chance, rows, bag = random.Random(1), {}, []

    def change_keyed():
        key, other, step = chance.randrange(12), chance.randrange(12), chance.randrange(10**6)
        if key not in rows:
            rows[key] = (f"body {step}", key, step, f"notes {step}")
            return insert(keyed, *rows[key])
        old = rows.pop(key)
        if chance.random() < 0.2:
            return delete(keyed, key)
        moved = key if other in rows else other
        body, notes = (chance.choice([UNAVAILABLE, UNAVAILABLE, None, f"new {step}"]) for _ in range(2))
        rows[moved] = (
            old[0] if body is UNAVAILABLE else body,
            moved,
            step,
            old[3] if notes is UNAVAILABLE else notes,
        )
        return update(keyed, body, moved, step, notes, old_key=None if moved == key else (key,))

    def change_keyless():
        row, draw = (chance.randrange(2), chance.choice([None, '{"a": 1}'])), chance.random()
        if draw < 0.01:
            bag.clear()
            return Truncation(keyless)
        if draw < 0.5 or not bag:
            bag.append(row)
            return insert(keyless, *row)
        old = bag.pop(chance.randrange(len(bag)))
        if draw < 0.8:
            return delete(keyless, *old)
        bag.append(row)
        return update(keyless, *row, old=old)

    apply(target.url, [new(keyed), new(keyless)])
    for size in (3, 10, 30, 100, 300, 5, 20):
        apply(target.url, [chance.choice([change_keyed, change_keyless])() for _ in range(size)])
        assert target.rows("SELECT * FROM public.keyed ORDER BY id") == [rows[key] for key in sorted(rows)]
        assert sorted(target.rows("SELECT n, doc::text FROM public.keyless"), key=repr) == sorted(
            bag, key=repr
        )


def test_one_of_two_equal_rows_is_deleted_even_with_a_column_named_as_the_hidden_one(target):
    log = table("log", {"rowid": "int4", "at": "point"}, key=())
    apply(target.url, [new(log), *[insert(log, 1, "(1,2)")] * 2], [delete(log, 1, "(1,2)")])
    assert target.rows("SELECT * FROM public.log") == [(1, "(1,2)")]


def test_a_table_that_is_all_key_takes_repeats_and_deletes_by_uuid(target):
    links = table("links", {"a": "uuid", "b": "int4"}, key=("b", "a"))
    one, two = UUID(int=1), UUID(int=2)
    first = [new(links), insert(links, one, 1), insert(links, two, 1)]
    apply(target.url, first, [insert(links, one, 1)], [delete(links, 1, two), insert(links, two, 2)])
    assert target.rows("SELECT * FROM public.links ORDER BY b") == [(one, 1), (two, 2)]


def test_sweeping_a_key_does_not_delete_an_equal_one_that_is_written_differently(target):
    prices = table("prices", {"id": "numeric"})
    old, fresh = Decimal("1.0"), Decimal("1.00")
    apply(target.url, [new(prices), insert(prices, old), insert(prices, fresh)], [delete(prices, old)])
    assert target.rows("SELECT id::text FROM public.prices") == [("1.00",)]


def test_a_value_that_nobody_holds_becomes_null_with_a_warning(target, logged):
    notes = table("notes", {"id": "int4", "body": "text"})
    again = [delete(notes, 1), insert(notes, 1, UNAVAILABLE), update(notes, 2, UNAVAILABLE)]
    apply(target.url, [new(notes), insert(notes, 1, "of the deleted row")], again)
    assert target.rows("SELECT * FROM public.notes ORDER BY id") == [(1, None), (2, None)]
    assert [(entry["columns"], entry["rows"]) for entry in logged if "columns" in entry] == [("body", 2)]

    apply(target.url, reload(notes, *again))
    assert "left out values" in reasons(target)["notes"]
    apply(target.url, [insert(notes, 1, "copied"), insert(notes, 2, "copied")], inconsistent=[notes.id])
    assert apply(target.url, []) == [notes.id]
    apply(target.url, reload(notes, *again, insert(notes, 1, "copied"), insert(notes, 2, "copied")))
    assert reasons(target) == {}


def test_a_keyless_update_without_its_old_row_makes_only_its_table_inconsistent(target):
    log, other = table("log", {"n": "int4"}, key=()), table("other", {"id": "int4"}, oid=2)
    apply(target.url, [new(log), new(other), insert(log, 1), update(log, 2), insert(other, 1)])
    assert (list(reasons(target)), target.rows("SELECT * FROM public.other")) == (["log"], [(1,)])


@pytest.mark.parametrize("odd", [None, random.Random(1).randbytes(6500).hex()], ids=["null", "long"])
def test_a_key_that_a_primary_key_would_reject_is_a_key_like_any_other(target, odd):
    tags = table("tags", {"name": "text", "n": "int4", "body": "text"}, key=["name"])
    apply(target.url, [new(tags), insert(tags, "a", 1, "x")], [insert(tags, odd, 1, "kept")])
    apply(target.url, [insert(tags, "a", 2, "x")], [update(tags, odd, 3, UNAVAILABLE)])
    assert target.rows("SELECT * FROM public.tags ORDER BY n") == [("a", 2, "x"), (odd, 3, "kept")]
    apply(target.url, [delete(tags, odd)])
    assert (target.rows("SELECT name FROM public.tags"), reasons(target)) == ([("a",)], {})


def test_keys_of_arrays_and_intervals_and_a_table_without_columns_are_mirrored(target):
    odd, bare = (
        table("odd", {"id": "int4[]", "span": "interval"}, key=["id", "span"]),
        table("bare", {}, key=(), oid=2),
    )
    one, hour = table("bare", {"n": "int4"}, key=(), oid=2), "01:00:00"
    apply(target.url, [new(odd), insert(odd, [1], hour), insert(odd, [2], hour), new(one), insert(one, 1)])
    changes = [SchemaChange(one, bare), insert(bare), insert(bare), delete(bare)]
    apply(target.url, [insert(odd, [2], hour), delete(odd, [1], hour), *changes])
    assert target.rows("SELECT id, span::text FROM public.odd") == [([2], "01:00:00")]
    assert target.value("SELECT count(*) FROM public.bare") == 2


def test_the_widest_table_keeps_a_large_value(replica):
    wide = table("wide", {"id": "int4", "body": "text", **{f"c{n}": "bool" for n in range(1598)}})
    rest = [None] * 1598
    apply(replica.url, [new(wide), insert(wide, 1, "kept", *rest)], [update(wide, 1, UNAVAILABLE, *rest)])
    assert replica.rows("SELECT id, body FROM wide") == [(1, "kept")]


def test_duckdb_holds_a_plain_numeric_as_a_decimal_until_a_value_does_not_fit(duck):
    sums = table("sums", {"id": "int4", "v": "numeric"})
    rows = [insert(sums, at, Decimal(text)) for at, text in enumerate(["9", "1.5", "10.125", "1" * 36])]
    apply(duck.url, [new(sums), rows[0]], rows[1:2], rows[2:3])
    assert duck.rows("SELECT max(v), sum(v) FROM public.sums") == [(Decimal("10.125"), Decimal("20.625"))]
    assert apply(duck.url, rows[3:]) == [sums.id]
    apply(duck.url, reload(sums, *rows))
    assert duck.rows("SELECT v FROM public.sums ORDER BY id") == [("9",), ("1.5",), ("10.125",), ("1" * 36,)]
    assert reasons(duck) == {}


def test_a_new_duckdb_file_has_a_format_that_older_releases_open(duck):
    apply(duck.url, [new(table("t", {"id": "int4"}))])
    assert int.from_bytes(duck.path.read_bytes()[12:20], "little") <= 65  # the number of DuckDB 1.2's format


def test_names_and_values_stay_text(target):
    odd = "x\"; DROP TABLE y; -- 100% $1 {} ?'"
    hostile = table(odd, {"select": "text", odd: "text[]"}, key=["select"], schema="order")
    value = 'a\tb\nc \\N \\. \'); -- %s "🍮"'
    apply(
        target.url,
        [new(hostile), insert(hostile, value, None)],
        [update(hostile, value, [value, None, "NULL"])],
    )
    name = odd.replace('"', '""')
    assert target.rows(f'SELECT "select", "{name}" FROM "order"."{name}"') == [(value, [value, None, "NULL"])]


def test_no_digit_and_no_microsecond_is_lost(target):
    columns = {
        "id": "int8",
        "free": "numeric",
        "long": "numeric(60,25)",
        "cents": "numeric(38,2)",
        "at": "timestamp",
    }
    exact = table("exact", columns)
    texts = (
        str(2**63 - 1),
        f"{'9' * 200}.10",
        f"{'1' * 35}.{'2' * 25}",
        f"{'3' * 36}.45",
        "2031-07-04 08:09:10.000321",
    )
    apply(target.url, [new(exact), insert(exact, int(texts[0]), *map(Decimal, texts[1:4]), texts[4])])
    selected = ", ".join(f'"{name}"::text' for name in columns)
    assert target.rows(f"SELECT {selected} FROM public.exact") == [texts]


def test_a_type_that_the_target_lacks_becomes_text_with_a_warning(target, logged):
    mood = ColumnType("mood", '"mood"', builtin=False, kind="enum", labels=("sad",))
    moods = ColumnType("mood[]", '"mood"[]', builtin=False, kind="array", element=mood)
    people = table("people", {"id": "int4", "mood": mood, "moods": moods})
    apply(target.url, [new(people), insert(people, 1, "sad", ["sad"])])
    assert target.rows("SELECT * FROM public.people") == [(1, "sad", ["sad"])]
    assert [entry["column"] for entry in logged if "lacks its type" in entry["event"]] == ["mood", "moods"]


def test_duckdb_turns_a_column_into_text_rather_than_lose_a_value(duck, logged):
    odd = table("odd", {"id": "numeric(4,2)", "span": "interval", "grid": "int4[]", "day": "date"})
    usual = insert(odd, Decimal("1.50"), Interval(1, 2, 3), [1, None], PgText("0001-02-03 BC"))
    unusual = insert(odd, Decimal("NaN"), PgText("infinity"), [[1], [2]], PgText("0200-01-01 BC"))
    apply(duck.url, [new(odd), usual], [unusual], [usual])
    assert duck.rows("SELECT id, span, grid, day::text FROM public.odd ORDER BY id") == [
        ("1.50", "1 month 2 days 00:00:00.000003", "[1,null]", "0001-02-03 (BC)"),
        ("NaN", "infinity", "[[1],[2]]", "0200-01-01 (BC)"),
    ]
    assert [entry["column"] for entry in logged if "cannot hold" in entry["event"]] == ["id", "span", "grid"]


def test_duckdb_keeps_names_that_differ_only_in_case_and_says_what_it_renamed(duck, logged):
    lower = table("items", {"id": "int4", "ID": "int4", "id_2": "int4"}, key=["ID"])
    upper = table("Items", {"id": "int4"}, oid=2)
    apply(
        duck.url, [new(lower), new(upper), insert(lower, 1, 2, 3), insert(upper, 4)], [update(lower, 5, 2, 6)]
    )
    assert duck.rows("SELECT id, ID_3, id_2 FROM public.items") == [(5, 2, 6)]
    assert duck.rows("SELECT * FROM public.Items_2") == [(4,)]
    assert [entry["becomes"] for entry in logged if "becomes" in entry] == ["ID_3", "Items_2"]


def test_two_rows_swap_a_value_under_a_users_unique_index(target):
    seats = table("seats", {"id": "int4", "seat": "text"})
    apply(target.url, [new(seats), insert(seats, 1, "a"), insert(seats, 2, "b")])
    target.execute("CREATE UNIQUE INDEX one_each ON public.seats (seat)")
    apply(target.url, [update(seats, 1, "spare"), update(seats, 2, "a"), update(seats, 1, "b")])
    assert target.rows("SELECT * FROM public.seats ORDER BY id") == [(1, "b"), (2, "a")]


def test_a_rejected_row_is_named_by_its_key_and_nothing_of_its_batch_is_kept(target):
    users = table("users", {"id": "int4", "email": "text"})
    apply(target.url, [new(users), insert(users, 0, "secret@example.com")])
    place = target.value("SELECT place FROM walferry.mirror_places")
    target.execute("CREATE UNIQUE INDEX one_each ON public.users (email)")
    batch = [insert(users, n, "secret@example.com" if n == 13 else f"{n}@example.com") for n in range(1, 20)]

    with pytest.raises(
        WalferryError, match=r"row of public.users with the key \(id = 13\).*unique constraint"
    ) as raised:
        apply(target.url, batch)
    assert (raised.value.exit_code, "secret" in str(raised.value)) == (4, False)
    assert target.rows("SELECT count(*), min(place) FROM public.users, walferry.mirror_places") == [
        (1, place)
    ]

    target.execute("DROP INDEX public.one_each")
    apply(target.url, batch)
    assert target.value("SELECT count(*) FROM public.users") == 20


def test_a_deferred_constraint_rejects_a_row_as_any_other_does(replica):
    users = table("users", {"id": "int4", "email": "text"})
    apply(replica.url, [new(users), insert(users, 0, "secret@example.com")])
    replica.execute("ALTER TABLE users ADD CONSTRAINT one_each UNIQUE (email) DEFERRABLE INITIALLY DEFERRED")
    with pytest.raises(WalferryError, match=r'deferred to the commit: .* constraint "one_each"') as raised:
        apply(replica.url, [insert(users, 1, "secret@example.com")])
    assert (raised.value.exit_code, "secret" in str(raised.value)) == (4, False)
    assert replica.value("SELECT count(*) FROM users") == 1


def test_a_reader_with_an_older_snapshot_sees_no_part_of_a_truncate(replica):
    log = table("log", {"n": "int4"}, key=())
    apply(replica.url, [new(log), insert(log, 1)])
    with replica.connect() as reader:
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
        apply(replica.url, [Truncation(log), insert(log, 2)])
        assert reader.execute("SELECT * FROM log").fetchall() == [(1,)]


def test_a_target_that_is_itself_published_takes_every_kind_of_change(replica):
    replica.execute("CREATE PUBLICATION onward FOR ALL TABLES")
    keyed, keyless = table("keyed", {"id": "int4"}), table("keyless", {"n": "int4"}, key=(), oid=2)
    theirs = table("mirror_places", {"pipeline": "text"}, key=["pipeline"], oid=3, schema="walferry")
    first = [
        new(keyed),
        new(keyless),
        new(theirs),
        insert(keyed, 1),
        insert(keyless, 1),
        insert(theirs, "other"),
    ]
    apply(replica.url, first, [update(keyed, 2, old_key=(1,)), update(keyless, 2, old=(1,))])
    assert replica.rows("SELECT id, n, pipeline FROM keyed, keyless, walferry.mirror_places") == [
        (2, 2, "shop")
    ]


def test_one_update_of_a_keyless_table_does_not_read_all_of_it_even_after_a_migration(replica):
    log = table("log", {"n": "int4", "note": "text", "data": "json"}, key=())
    later = table("log", {"note": (2, "text"), "data": (3, "json")}, key=())
    rows = [insert(log, n, f"note {n}", "{}") for n in range(5000)]
    updates = [[update(log, n, "new", "{}", old=(n, f"note {n}", "{}"))] for n in range(10)]
    deletes = [[delete(later, f"note {n}", "{}")] for n in range(10, 20)]
    apply(replica.url, [new(log), *rows], *updates, [SchemaChange(log, later)], *deletes)
    statistics = """SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables
        WHERE relname = 'log' AND n_tup_del = 20"""
    rows_read = wait_until(lambda: replica.value(statistics), "the statistics")
    assert rows_read < 3 * len(rows)  # the index is built twice
    assert replica.rows("SELECT count(*), count(*) FILTER (WHERE note = 'new') FROM log") == [(4990, 10)]
