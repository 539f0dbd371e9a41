"""The changes of one open transaction, on disk until it ends."""

import struct
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from walferry.records import unpack_frames

_SIZE = struct.Struct("I")
_READ_BYTES = 128 << 10


class FrameFile:
    """A file of frames that is unlinked, so that not even `kill -9` leaves it behind.

    It is a series of runs. Each has its size, and then its frames as `pack_frames` gave them.
    """

    def __init__(self) -> None:
        self.size = 0
        self._file: IO[bytes] | None = None

    def append(self, packed: bytes) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=_READ_BYTES)  # noqa: SIM115 - until close()
        self._file.writelines([_SIZE.pack(len(packed)), packed])
        self._file.flush()  # so that a full disk shows now, and not in the middle of reading
        self.size += _SIZE.size + len(packed)

    def truncate(self, size: int) -> None:
        """Goes back to a size that it once had."""
        if self._file:
            self.size = self._file.truncate(self._file.seek(size))

    def read(self) -> Iterator[list[memoryview]]:
        """All its frames, a few at a time."""
        if (file := self._file) is None:
            return
        offset = file.seek(0)
        while offset < self.size:
            frames: list[memoryview] = []
            until = min(offset + _READ_BYTES, self.size)
            while offset < until:
                (size,) = _SIZE.unpack(file.read(_SIZE.size))
                frames += unpack_frames(file.read(size))
                offset += _SIZE.size + size
            yield frames

    def close(self) -> None:
        file, self._file, self.size = self._file, None, 0
        if file:
            with suppress(OSError):  # it tries again to write what a full disk has refused
                file.close()
