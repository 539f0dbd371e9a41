"""Timeline history files: where each ancestor of a timeline ended."""

from dataclasses import dataclass
from typing import Self

from walferry.protocol.lsn import LSN
from walferry.protocol.reader import ProtocolError


@dataclass(frozen=True, slots=True)
class TimelineSwitch:
    """Timeline `timeline` ended at `lsn`."""

    timeline: int
    lsn: LSN
    reason: str = ""


@dataclass(frozen=True, slots=True)
class TimelineHistory:
    """`content` is the file as the server holds it. `switches` is the same parsed, oldest first."""

    filename: str
    content: bytes
    switches: tuple[TimelineSwitch, ...]

    @classmethod
    def parse(cls, filename: str, content: bytes) -> Self:
        # A reason may name a restore point, in the encoding of whichever database made it.
        lines = (line.strip().decode(errors="replace") for line in content.splitlines())
        try:
            switches = tuple(_switch(line) for line in lines if line and not line.startswith("#"))
        except ValueError:
            raise ProtocolError(f"a line of {filename} does not begin with a timeline and an LSN") from None
        return cls(filename, content, switches)


def _switch(line: str) -> TimelineSwitch:
    timeline, lsn, *reason = line.split(maxsplit=2)
    return TimelineSwitch(int(timeline), LSN.parse(lsn), *reason)
