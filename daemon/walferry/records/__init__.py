"""A change becomes topic, key, value and headers. Nothing here does I/O."""

from walferry.records._kernel import CopiedRows, Incomplete, Piles, numbered_rows, unpack_pile
from walferry.records.encoder import Encoder
from walferry.records.formats.store import SchemaStore
from walferry.records.plans.plan import PRESENT, UNAVAILABLE, UNREADABLE, Plan, PlanKind, Record
from walferry.records.plans.planner import Planner
from walferry.records.table import Column, PgType, Table

__all__ = [
    "PRESENT",
    "UNAVAILABLE",
    "UNREADABLE",
    "Column",
    "CopiedRows",
    "Encoder",
    "Incomplete",
    "PgType",
    "Piles",
    "Plan",
    "PlanKind",
    "Planner",
    "Record",
    "SchemaStore",
    "Table",
    "numbered_rows",
    "unpack_pile",
]
