"""PostgreSQL's replication protocol for psycopg 3: commands, streams, snapshots and base backups."""

from walferry.replication.connection import CreatedSlot, PhysicalSlotPosition, ReplicationConnection, SystemIdentity
from walferry.replication.errors import StreamEnded, UnsupportedOptionError
from walferry.replication.stream import ReplicationStream
from walferry.replication.syntax import pgoutput_options

__all__ = ['CreatedSlot', 'PhysicalSlotPosition', 'ReplicationConnection', 'ReplicationStream', 'StreamEnded', 'SystemIdentity', 'UnsupportedOptionError', 'pgoutput_options']
