"""Digests by way of Python's own readers, against which the kernel's are checked."""

from walferry.records import PRESENT, UNAVAILABLE, UNREADABLE


def digests_of_rows(plan, values):
    return [_digest_of_row(plan, value) for value in values]


def _digest_of_row(plan, value):
    try:
        row = plan.row(value)
    except ValueError:
        return UNREADABLE
    if row is None:
        return None
    return PRESENT if UNAVAILABLE in row.values() else hash(repr(row))
