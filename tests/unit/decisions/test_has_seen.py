"""Whether the daemon's last look at the catalog is as late as a command's."""

import pytest

from walferry.pipeline.commands.status import has_seen
from walferry.postgres.visibility import XidSnapshot
from walferry.state.checkpoint import CatalogMark

LAST_XID = (1 << 32) - 1


def mark(lsn=100, xmax=50, running=()):
    return CatalogMark(lsn=lsn, xmax=xmax, running=frozenset(running))


@pytest.mark.parametrize(
    ("looked", "expected"),
    [
        pytest.param(None, False, id="it never looked"),
        pytest.param(mark(running=[40]), True, id="at the same moment"),
        pytest.param(mark(lsn=200, xmax=60, running=[40, 55]), True, id="later"),
        pytest.param(mark(lsn=99), False, id="at an earlier position"),
        pytest.param(mark(xmax=49), False, id="before the last transaction ended"),
        pytest.param(mark(running=[45]), False, id="while a commit was written but not yet visible"),
    ],
)
def test_a_look_counts_only_if_it_saw_all_that_the_command_did(looked, expected):
    assert has_seen(looked, 100, XidSnapshot(50, frozenset({40}))) is expected


def test_transaction_ids_may_wrap_around_between_the_two():
    assert has_seen(mark(xmax=5), 100, XidSnapshot(LAST_XID, frozenset()))
    assert not has_seen(mark(xmax=LAST_XID), 100, XidSnapshot(5, frozenset()))
