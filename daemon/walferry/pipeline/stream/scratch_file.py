"""The changes of one open transaction, on disk until it ends."""

import struct
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import IO

from walferry.protocol.boundaries import PAYLOAD

XID = slice(PAYLOAD + 1, PAYLOAD + 5)
"""Where a streamed change names its subtransaction. Without that, the frame is as under protocol 1."""

_COUNT = struct.Struct("I")
_READ_BYTES = 128 << 10


class ScratchFile:
    """A file of frames that is unlinked, so that not even `kill -9` leaves it behind.

    It is a series of runs. Each has the number of its frames, their sizes, and then the frames.
    """

    def __init__(self) -> None:
        self.size = 0
        self._file: IO[bytes] | None = None

    def append(self, frames: Sequence[memoryview]) -> None:
        """Stores streamed frames without their xids."""
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=_READ_BYTES)  # noqa: SIM115 - until close()
        start, stop = XID.start, XID.stop
        sizes = array("I", [len(frame) - (stop - start) for frame in frames])
        self._file.write(_COUNT.pack(len(sizes)) + sizes.tobytes())
        self._file.writelines([part for frame in frames for part in (frame[:start], frame[stop:])])
        self._file.flush()  # so that a full disk shows now, and not in the middle of reading
        self.size = self._file.tell()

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
                sizes = array("I")
                sizes.fromfile(file, *_COUNT.unpack(file.read(_COUNT.size)))
                data = memoryview(file.read(sum(sizes)))
                frames += [data[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
                offset = file.tell()
            yield frames

    def close(self) -> None:
        file, self._file, self.size = self._file, None, 0
        if file:
            with suppress(OSError):  # it tries again to write what a full disk has refused
                file.close()
