"""Print every published row, then every later change, until Ctrl-C.

Usage: python snapshot.py URL
"""

import sys
from contextlib import suppress

from walferry.protocol import Commit, Decoder, XLogData
from walferry.replication import ReplicationConnection, Snapshot

SLOT = "snapshot_example"


def main(url: str) -> None:
    with ReplicationConnection.connect(url) as replication:
        publications = [
            row[0] for row in replication.connection.execute("SELECT pubname FROM pg_publication")
        ]
        if not publications:
            sys.exit("This database publishes nothing. Run: CREATE PUBLICATION example FOR TABLE your_table")

        # A real consumer keeps its slot and resumes from it. A temporary one leaves nothing behind.
        with Snapshot(replication, SLOT, publications, temporary=True) as snapshot:
            for table in snapshot.tables:
                for row in snapshot.rows(table):
                    print(f"{table.schema}.{table.name}", dict(zip(table.columns, row, strict=True)))

            decoder = Decoder()
            with snapshot.stream() as stream:
                print("streaming from", snapshot.consistent_point, flush=True)
                for frame in stream:
                    if isinstance(frame, XLogData):
                        message = decoder.decode(frame.data)
                        print(message, flush=True)
                        if isinstance(message, Commit):
                            stream.confirm(message.end_lsn)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with suppress(KeyboardInterrupt):
        main(sys.argv[1])
