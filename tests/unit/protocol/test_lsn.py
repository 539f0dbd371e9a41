import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from walferry.protocol import LSN


@pytest.mark.parametrize("text", ["0/171ECE8", "0/0171ECE8", "00000000/0171ece8", " 0/171ECE8\r\n"])
def test_padding_case_and_spaces_do_not_change_a_position(text):
    assert LSN.parse(text) == 0x171ECE8


@pytest.mark.parametrize(
    "text", ["", "16", "1/", "/1", "1/2/3", "0x1/2", "-1/0", "1_0/0", "0/100000000", "g/0"]
)
def test_text_that_is_no_position_is_refused(text):
    with pytest.raises(ValueError, match="is not an LSN"):
        LSN.parse(text)


@pytest.mark.parametrize("number", [-1, 2**64])
def test_a_number_beyond_64_unsigned_bits_is_refused(number):
    with pytest.raises(ValueError, match="64 unsigned bits"):
        LSN(number)


def test_text_given_to_the_constructor_is_pointed_to_parse():
    with pytest.raises(TypeError, match=r"LSN\.parse"):
        LSN("16")


def test_a_position_prints_as_postgresql_does():
    position = LSN(0x16_0000_D848)
    assert (str(position), f"{position}") == ("16/D848", "16/D848")
    assert f"{position:>9}" == "  16/D848"
    assert f"{LSN(255):d} {LSN(255):x}" == "255 ff"


def test_positions_order_by_number_and_subtract_to_bytes():
    low, high = LSN.parse("9/FFFFFFFF"), LSN.parse("10/0")
    assert low < high
    assert str(high - low) == str(6 * 2**32 + 1)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 2**64 - 1).map(LSN))
def test_a_position_survives_printing_and_pickling(position):
    assert LSN.parse(str(position)) == position
    assert repr(pickle.loads(pickle.dumps(position))) == repr(position)
