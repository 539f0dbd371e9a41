"""A change becomes topic, key, value and headers. Nothing here does I/O."""

from walferry.records._kernel import BucketBuffers, CopiedRows, Incomplete, numbered_rows, unpack_bucket
from walferry.records.encoder import Encoder
from walferry.records.formats.store import SchemaStore
from walferry.records.plans.events import EventKind
from walferry.records.plans.plan import PRESENT, UNAVAILABLE, UNREADABLE, Plan, PlanKind, Record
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
    "Table",
    "numbered_rows",
    "unpack_bucket",
]
