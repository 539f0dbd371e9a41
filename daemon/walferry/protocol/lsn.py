"""A position in the write-ahead log."""

import re
from typing import Self, SupportsIndex

_TEXT = re.compile(r"([0-9A-Fa-f]{1,8})/([0-9A-Fa-f]{1,8})")


class LSN(int):
    """A byte offset into the WAL. It is an `int`, and prints as PostgreSQL does: `16/B374D848`.

    Arithmetic gives plain integers, so the difference of two positions is a count of bytes.
    """

    __slots__ = ()

    def __new__(cls, value: SupportsIndex = 0) -> Self:
        if isinstance(value, str):
            raise TypeError(f"LSN() takes a number; for text, use LSN.parse({value!r})")
        position = int.__new__(cls, value)
        if position >> 64:
            raise ValueError(f"{position:d} is not an LSN: it must fit 64 unsigned bits")
        return position

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _TEXT.fullmatch(text.strip())
        if match is None:
            raise ValueError(f"{text!r} is not an LSN: expected two hexadecimal numbers, as in 16/B374D848")
        return cls(int(match[1], 16) << 32 | int(match[2], 16))

    def __str__(self) -> str:
        return f"{self >> 32:X}/{self & 0xFFFFFFFF:X}"

    def __format__(self, spec: str) -> str:
        """Width and alignment apply to the text. A type such as `d` or `x` gives the number."""
        return int.__format__(self, spec) if spec[-1:] not in "0123456789s" else format(str(self), spec)

    def __repr__(self) -> str:
        return f"LSN.parse('{self}')"
