"""PostgreSQL's replication protocol for psycopg 3: commands, streams, snapshots and base backups."""

from walferry.replication.adapters import register_lsn
from walferry.replication.backup import BackupFile, BackupOptions, BaseBackup, Tablespace
from walferry.replication.connection import (
    CreatedSlot,
    PhysicalSlotPosition,
    ReplicationConnection,
    SystemIdentity,
)
from walferry.replication.errors import SnapshotError, StreamEnded, UnsupportedOptionError
from walferry.replication.publications import PublicationError, PublishedTable, published_tables
from walferry.replication.snapshot import Snapshot
from walferry.replication.sql_slots import Change, Slot, SqlSlots
from walferry.replication.stream import ReplicationStream
from walferry.replication.syntax import pgoutput_options
from walferry.replication.unpacking import unpack_backup

__all__ = [
    "BackupFile",
    "BackupOptions",
    "BaseBackup",
    "Change",
    "CreatedSlot",
    "PhysicalSlotPosition",
    "PublicationError",
    "PublishedTable",
    "ReplicationConnection",
    "ReplicationStream",
    "Slot",
    "Snapshot",
    "SnapshotError",
    "SqlSlots",
    "StreamEnded",
    "SystemIdentity",
    "Tablespace",
    "UnsupportedOptionError",
    "pgoutput_options",
    "published_tables",
    "register_lsn",
    "unpack_backup",
]
