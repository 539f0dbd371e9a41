"""A change becomes topic, key, value and headers. It does no I/O, but has a user's functions imported."""

from walferry.records._kernel import (
    BucketBuffers,
    CopiedRows,
    Incomplete,
    SizeLimit,
    numbered_rows,
    pack_frames,
    parse_begin,
    parse_commit,
    unpack_bucket,
    unpack_frames,
)
from walferry.records.encoder import Encoder
from walferry.records.formats.store import SchemaStore
from walferry.records.plans.events import EventKind
from walferry.records.plans.plan import PRESENT, UNAVAILABLE, UNREADABLE, Plan, PlanKind, Record, SizeLimits
from walferry.records.plans.planner import Planner
from walferry.records.table import Column, PgType, Table

__all__ = [
    "PRESENT",
    "UNAVAILABLE",
    "UNREADABLE",
    "BucketBuffers",
    "Column",
    "CopiedRows",
    "Encoder",
    "EventKind",
    "Incomplete",
    "PgType",
    "Plan",
    "PlanKind",
    "Planner",
    "Record",
    "SchemaStore",
    "SizeLimit",
    "SizeLimits",
    "Table",
    "numbered_rows",
    "pack_frames",
    "parse_begin",
    "parse_commit",
    "unpack_bucket",
    "unpack_frames",
]
