"""Print the changes that a database's publications send, until Ctrl-C.

Usage: python logical.py URL
"""

import sys
from contextlib import suppress

from walferry.protocol import Begin, Commit, Decoder, PrimaryKeepalive
from walferry.replication import ReplicationConnection, pgoutput_options


def main(url: str) -> None:
    with ReplicationConnection.connect(url) as replication:
        publications = [
            row[0] for row in replication.connection.execute("SELECT pubname FROM pg_publication")
        ]
        if not publications:
            sys.exit("This database publishes nothing. Run: CREATE PUBLICATION example FOR TABLE your_table")
        slot = replication.create_logical_slot("logical_example", snapshot="nothing", temporary=True)
        print("streaming from", slot.consistent_point, flush=True)

        decoder = Decoder()
        in_transaction = False
        with replication.start_logical(slot.name, options=pgoutput_options(publications)) as stream:
            for frame in stream:
                if isinstance(frame, PrimaryKeepalive):
                    if not in_transaction:
                        stream.confirm(frame.wal_end)  # Or quiet tables would make the slot hold WAL.
                    continue
                message = decoder.decode(frame.data)
                print(frame.wal_start, message, flush=True)
                if isinstance(message, Begin):
                    in_transaction = True
                elif isinstance(message, Commit):
                    in_transaction = False
                    stream.confirm(message.end_lsn)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with suppress(KeyboardInterrupt):
        main(sys.argv[1])
