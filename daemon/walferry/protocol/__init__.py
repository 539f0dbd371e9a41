"""PostgreSQL's replication protocol as values: positions, frames and pgoutput messages. No I/O."""

from walferry.protocol.frames import Frame, HotStandbyFeedback, PrimaryKeepalive, StandbyStatusUpdate, XLogData, parse_frame
from walferry.protocol.lsn import LSN
from walferry.protocol.messages import UNCHANGED, Begin, BeginPrepare, Commit, CommitPrepared, Delete, Insert, Message, Origin, PgoutputMessage, Prepare, Relation, RelationColumn, RollbackPrepared, Row, StreamAbort, StreamCommit, StreamPrepare, StreamStart, StreamStop, Truncate, Type, Unchanged, Update
from walferry.protocol.pgoutput import Decoder
from walferry.protocol.reader import ProtocolError
from walferry.protocol.timelines import TimelineHistory, TimelineSwitch

__all__ = ['Begin', 'BeginPrepare', 'Commit', 'CommitPrepared', 'Decoder', 'Delete', 'Frame', 'HotStandbyFeedback', 'Insert', 'LSN', 'Message', 'Origin', 'PgoutputMessage', 'Prepare', 'PrimaryKeepalive', 'ProtocolError', 'Relation', 'RelationColumn', 'RollbackPrepared', 'Row', 'StandbyStatusUpdate', 'StreamAbort', 'StreamCommit', 'StreamPrepare', 'StreamStart', 'StreamStop', 'TimelineHistory', 'TimelineSwitch', 'Truncate', 'Type', 'UNCHANGED', 'Unchanged', 'Update', 'XLogData', 'parse_frame']
