"""Which table is checked when, within the budget."""

from collections import Counter

from walferry.check_schedule import CheckSchedule, LastCheck, cost
from walferry.settings import VerifySettings

DAY, MIB, GIB = 86_400, 1 << 20, 1 << 30
START = 1_000_000_000


def run(sizes, days, **settings):
    """Gives the day and the table of each check, and never lets them read more than has accrued."""
    settings, schedule = VerifySettings(**settings), CheckSchedule.begin(START)
    tables, checks, read = {name: LastCheck(size=size) for name, size in sizes.items()}, [], 0
    for now in range(START, START + days * DAY + 1, DAY // 4):
        while (name := schedule.next_table(settings, tables, now)) is not None:
            schedule = schedule.charged(settings, cost(sizes[name]))
            tables[name], read = LastCheck(now, sizes[name]), read + sizes[name]
            checks.append(((now - START) / DAY, name))
            assert read <= (checks[-1][0] + 1) * settings.verify_bytes_per_day + 1
    return checks


def counts(checks):
    return Counter(name for _, name in checks)


def test_tables_within_the_budget_are_checked_once_a_day_and_not_at_the_first_start():
    assert run({"a": MIB, "b": 2 * MIB}, 2) == [(1, "a"), (1, "b"), (2, "a"), (2, "b")]


def test_nothing_is_checked_when_that_is_switched_off():
    assert run({"a": MIB}, 5, verify_every_seconds=0) == []


def test_an_oversized_table_holds_up_neither_small_nor_large_ones():
    found = counts(run({"oversized": 1000 * GIB, "large": 5 * GIB, "small": MIB}, 100))
    assert (found["oversized"], found["small"] >= 99, found["large"] >= 19) == (0, True, True)


def test_a_large_table_gets_its_turn_although_small_ones_could_use_the_whole_budget():
    found = counts(run({"large": 4 * GIB, "a": 600 * MIB, "b": 600 * MIB}, 100))
    assert 6 <= found["large"] <= 9
    assert min(found["a"], found["b"]) >= 50


def test_many_large_tables_take_turns_from_the_first_days_on():
    checks = run(dict.fromkeys(range(30), GIB), 29)
    assert counts(checks) == dict.fromkeys(range(30), 1)
    assert checks[0][0] == 1
