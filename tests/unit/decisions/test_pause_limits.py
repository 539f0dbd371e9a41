"""When a paused table's history is given up."""

import pytest

from walferry.pipeline.stream.pause_limits import SlotRoom, why_too_costly


def why(held, retained, safe, *, limit=None, recent=0):
    return why_too_costly(held, limit, SlotRoom(0, retained, safe, next_xid=0), recent)


def test_nothing_is_given_up_without_a_limit():
    assert why(10**15, 10**15, None, recent=10**15) is None


def test_the_setting_limits_what_the_table_itself_holds():
    assert why(100, 5000, None, limit=100) is None
    assert "PAUSE_WAL_LIMIT" in why(101, 101, None, limit=100)


@pytest.mark.parametrize(("recent", "most"), [(0, 750), (400, 600), (10**6, 500)])
def test_faster_writes_leave_a_table_less_of_the_slot_but_at_least_half(recent, most):
    assert why(most, most, 1000 - most, recent=recent) is None
    assert "max_slot_wal_keep_size" in why(most + 1, most + 1, 999 - most, recent=recent)


def test_a_table_is_not_given_up_for_a_slot_that_something_else_fills():
    assert why(50, 900, 100) is None
