import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from walferry.protocol import Decoder, ProtocolError, parse_frame
from walferry.records import parse_begin, parse_commit

lsns, times = st.integers(0, 2**64 - 1), st.integers(0, 2**50)


@settings(derandomize=True)
@given(lsns, lsns, times, times, st.integers(0, 2**32 - 1))
def test_the_numbers_are_those_that_the_decoder_gives(commit_lsn, end_lsn, sent, committed, xid):
    header = struct.pack("!cQQq", b"w", 1, 2, sent)
    begin_frame = header + struct.pack("!cQqI", b"B", commit_lsn, committed, xid)
    commit_frame = header + struct.pack("!cxQQq", b"C", commit_lsn, end_lsn, committed)
    begin, commit = (Decoder().decode(parse_frame(frame).data) for frame in (begin_frame, commit_frame))
    delay = parse_frame(commit_frame).send_time - commit.commit_time

    assert parse_begin(begin_frame) == (
        begin.final_lsn,
        round(begin.commit_time.timestamp() * 1e6),
        begin.xid,
    )
    assert parse_commit(commit_frame) == (commit.end_lsn, delay.total_seconds())


@pytest.mark.parametrize("parse", [parse_begin, parse_commit])
def test_a_frame_of_another_length_is_a_protocol_error(parse):
    with pytest.raises(ProtocolError):
        parse(bytes(30))
