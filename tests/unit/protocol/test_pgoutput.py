"""Malformed input. What a real server sends is decoded in tests/integration/library."""

import struct
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from walferry.protocol import UNCHANGED, Decoder, Insert, PgoutputMessage, ProtocolError

OID = struct.pack("!I", 2**32 - 1)
NULL_ROW = b"\0\1n"


def value(kind, content):
    return kind + struct.pack("!I", len(content)) + content


def test_each_kind_of_column_decodes_from_a_memoryview():
    row = b"\0\4nu" + value(b"t", "é".encode()) + value(b"b", b"\xff")
    decoded = Decoder().decode(memoryview(b"I" + OID + b"N" + row))
    assert decoded == Insert(2**32 - 1, (None, UNCHANGED, "é", b"\xff"))


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"Z", id="unknown type"),
        pytest.param(b"I" + OID + b"K" + NULL_ROW, id="insert with a key"),
        pytest.param(b"U" + OID + b"K" + NULL_ROW, id="update with no new row"),
        pytest.param(b"U" + OID + (b"N" + NULL_ROW) * 2, id="update with two new rows"),
        pytest.param(b"D" + OID + b"N" + NULL_ROW, id="delete with a new row"),
        pytest.param(b"I" + OID + b"N\0\1t\xff\xff\xff\xff", id="value of 4 GB"),
        pytest.param(b"I" + OID + b"N\0\1x", id="unknown kind of column"),
        pytest.param(b"T\xff\xff\xff\xff\0", id="four billion truncated tables"),
        pytest.param(b"R" + OID + b"s\0t\0?\0\0", id="unknown identity"),
        pytest.param(b"B" + struct.pack("!QqI", 1, 2**63 - 1, 1), id="time beyond year 9999"),
    ],
)
def test_a_malformed_message_raises_the_protocol_error(data):
    with pytest.raises(ProtocolError):
        Decoder().decode(data)


def test_text_in_another_encoding_is_refused_without_quoting_it():
    data = b"I" + OID + b"N\0\1" + value(b"t", b"secr\xe9t")
    with pytest.raises(ProtocolError, match="is not utf-8") as raised:
        Decoder().decode(data)
    assert "secr" not in str(raised.value)
    assert Decoder("latin-1").decode(data).new == ("secrét",)


def test_a_malformed_message_leaves_the_decoder_as_it_was():
    decoder = Decoder()
    for data in (b"S\0\0\0\1\1!", b"R" + OID + b"s\0t\0d\0\0!"):
        with pytest.raises(ProtocolError, match="too many"):
            decoder.decode(data)
    assert decoder.relations == {}
    assert decoder.decode(b"I" + OID + b"N" + NULL_ROW).xid is None


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from(b"BCORYIUDTMSEcAbPpKr"), st.binary(max_size=40))
def test_any_bytes_parse_or_raise_the_protocol_error(kind, rest):
    try:
        message = Decoder().decode(bytes([kind]) + rest)
    except ProtocolError:
        return
    assert isinstance(message, get_args(PgoutputMessage))
