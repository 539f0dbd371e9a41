"""Take a base backup into DIRECTORY, with its manifest. Each tablespace goes to DIRECTORY-OID.

Usage: python base_backup.py URL DIRECTORY
"""

import sys
from pathlib import Path

from walferry.replication import BackupOptions, ReplicationConnection, unpack_backup


def main(url: str, directory: Path) -> None:
    with (
        ReplicationConnection.connect(url, physical=True) as replication,
        replication.base_backup(BackupOptions(label="example", checkpoint="fast")) as backup,
    ):
        tablespaces = {each.oid: f"{directory}-{each.oid}" for each in backup.tablespaces if each.oid}
        unpack_backup(backup, directory, tablespaces)
    print(
        f"{backup.bytes_received} bytes in {directory}, with WAL from {backup.start_lsn} to {backup.end_lsn}"
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]).resolve())
