"""Putting streamed transactions together again, without a server."""

import errno
import resource
import shutil
import struct
import tempfile
import tracemalloc
from contextlib import closing

import pytest

from tests.fuzz.streams import TrustingChecks, fuzz_streams
from tests.support.streamed import meaning, reassembled, xlog_data
from walferry.pipeline.stream import large_transactions
from walferry.pipeline.stream.large_transactions import LargeTransactions, NeedsProtocol1

RELATION = b"\0\0\0\1one"


def large(scratch_bytes=None):
    return LargeTransactions(TrustingChecks(), scratch_bytes, keeps_empty=False)


def change(xid, kind=b"I", body=RELATION[:4] + bytes(1000)):
    return xlog_data(kind + struct.pack("!I", xid) + body)


def block(xid, changes, is_first=True):
    described = [change(xid, b"R", RELATION)] if is_first else []
    return [xlog_data(struct.pack("!cI?", b"S", xid, is_first)), *described, *changes, xlog_data(b"E")]


def commit(xid):
    return xlog_data(struct.pack("!cIxQQq", b"c", xid, 100, 101, 0))


def abort(xid):
    return xlog_data(struct.pack("!cII", b"A", xid, xid))


def test_random_streams_come_out_as_under_protocol_1_and_damaged_ones_are_refused_with_a_reason():
    assert fuzz_streams(seed=0, cases=300).keys() == {"passed", "ProtocolError", "NeedsProtocol1"}


def test_open_transactions_share_the_limit_and_one_that_is_rolled_back_needs_no_second_reading():
    frames = [*block(1, [change(1)] * 6), *block(2, [change(2)] * 6), commit(1)]
    assert len(meaning(reassembled(large(10_000), [*frames, abort(2)]))) == 8
    with pytest.raises(NeedsProtocol1, match="WALFERRY_SCRATCH_BYTES"):
        reassembled(large(10_000), [*frames, commit(2)])


def test_half_of_the_disks_free_room_is_left_to_others(monkeypatch):
    nearly_full = shutil.disk_usage("/")._replace(free=15_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    assert reassembled(large(), [*block(1, [change(1)] * 6), commit(1)])
    with pytest.raises(NeedsProtocol1, match="half of the room"):
        reassembled(large(), [*block(1, [change(1)] * 9), commit(1)])


def test_a_write_that_the_disk_refuses_has_the_transaction_read_again(cleanup):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    cleanup.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    with cleanup, pytest.raises(NeedsProtocol1, match=f"scratch space failed.*{errno.EFBIG}"):
        reassembled(large(), [*block(1, [change(1)] * 9), commit(1)])


def test_a_missing_scratch_folder_has_the_transaction_read_again(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(NeedsProtocol1, match="scratch space failed"):
        reassembled(large(), [*block(1, [change(1)]), commit(1)])


def test_too_many_subtransactions_have_the_transaction_read_again(monkeypatch):
    monkeypatch.setattr(large_transactions, "MOST_SUBTRANSACTIONS", 5)
    assert reassembled(large(), [*block(1, map(change, range(2, 7))), commit(1)])
    with pytest.raises(NeedsProtocol1, match="over 5 subtransactions"):
        reassembled(large(), [*block(1, map(change, range(2, 9))), commit(1)])


def test_a_transaction_whose_start_was_not_seen_is_read_again():
    with pytest.raises(NeedsProtocol1, match="first block"):
        reassembled(large(), [*block(1, [change(1)], is_first=False), commit(1)])


def test_memory_stays_flat_while_a_transaction_arrives_and_is_passed_on_and_no_file_shows(
    monkeypatch, tmp_path, cleanup
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tracemalloc.start()
    cleanup.callback(tracemalloc.stop)
    with closing(large()) as transactions:
        for number in range(100):
            assert not list(transactions.reassemble(block(1, [change(1)] * 250, is_first=not number)))
        [shown] = transactions.facts()
        assert (shown.xid, shown.scratch_bytes > 25_000_000, list(tmp_path.iterdir())) == (1, True, [])
        assert sum(map(len, transactions.reassemble([commit(1)]))) == 25_003
        assert transactions.facts() == []
    assert tracemalloc.get_traced_memory()[1] < 2_000_000
