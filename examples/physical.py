"""Follow a server's WAL, from one timeline to the next, until Ctrl-C.

Usage: python physical.py URL
"""

import sys
from contextlib import suppress

from walferry.protocol import LSN, XLogData
from walferry.replication import ReplicationConnection


def main(url: str) -> None:
    with ReplicationConnection.connect(url, physical=True) as replication:
        slot = replication.create_physical_slot("physical_example", temporary=True, reserve_wal=True)
        system = replication.identify_system()
        timeline: int | None = system.timeline
        start: LSN | None = system.xlog_pos

        while start is not None:
            with replication.start_physical(start, slot=slot.name, timeline=timeline) as stream:
                print(f"streaming timeline {timeline} from {start}", flush=True)
                for frame in stream:
                    if isinstance(frame, XLogData):
                        print(f"{frame.wal_start}: {len(frame.data)} bytes of WAL", flush=True)
                        stream.confirm(frame.wal_start + len(frame.data))
            timeline, start = stream.next_timeline, stream.next_start


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with suppress(KeyboardInterrupt):
        main(sys.argv[1])
