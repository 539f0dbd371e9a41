import struct
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from walferry.protocol import (
    LSN,
    HotStandbyFeedback,
    PrimaryKeepalive,
    ProtocolError,
    StandbyStatusUpdate,
    TimelineHistory,
    TimelineSwitch,
    XLogData,
    parse_frame,
)

A_SECOND_INTO_2000 = datetime(2000, 1, 1, 0, 0, 1, tzinfo=UTC)


@pytest.mark.parametrize("buffer", [bytes, bytearray, memoryview])
def test_frames_parse_from_any_buffer(buffer):
    data = b"w" + struct.pack("!QQq", 5, 2**63, 1_000_000) + b"payload"
    keepalive = b"k" + struct.pack("!Qq?", 7, 1_000_000, True)
    assert parse_frame(buffer(data)) == XLogData(LSN(5), LSN(2**63), A_SECOND_INTO_2000, b"payload")
    assert parse_frame(buffer(keepalive)) == PrimaryKeepalive(LSN(7), A_SECOND_INTO_2000, True)


@pytest.mark.parametrize(
    "frame",
    [b"", b"w" + bytes(23), b"k" + bytes(16), b"k" + bytes(18), b"z" + bytes(24), b"w" + b"\x7f" * 24],
)
def test_a_malformed_frame_raises_the_protocol_error(frame):
    with pytest.raises(ProtocolError):
        parse_frame(frame)


@settings(derandomize=True, database=None, deadline=None)
@given(st.sampled_from([b"w", b"k"]), st.binary(min_size=15, max_size=30))
def test_any_bytes_parse_as_the_frame_they_name_or_raise_the_protocol_error(kind, rest):
    try:
        frame = parse_frame(kind + rest)
    except ProtocolError:
        return
    assert isinstance(frame, XLogData if kind == b"w" else PrimaryKeepalive)


def test_a_status_update_has_no_default_flush_position():
    with pytest.raises(TypeError, match="flush"):
        StandbyStatusUpdate(write=LSN(9), apply=LSN(9))


def test_feedback_splits_each_transaction_id_from_its_epoch():
    encoded = HotStandbyFeedback(xmin=3 << 32 | 700, catalog_xmin=2 << 32 | 600).encode()
    assert struct.unpack("!c8xIIII", encoded) == (b"h", 700, 3, 600, 2)


def test_a_history_file_parses_around_blank_lines_and_comments():
    content = b"1\t0/3000158\tno recovery target specified\r\n\n # by hand\n2\t1/00000000\n"
    assert TimelineHistory.parse("00000003.history", content).switches == (
        TimelineSwitch(1, LSN(0x3000158), "no recovery target specified"),
        TimelineSwitch(2, LSN(1 << 32)),
    )


@pytest.mark.parametrize("content", [b"1\n", b"one\t0/1\n", b"1\t01\treason\n"])
def test_a_damaged_history_file_raises_the_protocol_error(content):
    with pytest.raises(ProtocolError, match=r"00000002\.history"):
        TimelineHistory.parse("00000002.history", content)
