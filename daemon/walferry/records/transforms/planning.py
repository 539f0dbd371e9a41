"""Chooses the kind of plan that the steps call for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from walferry.records._kernel import CopiedRows, Variant
from walferry.records.plans import topics
from walferry.records.plans.plan import Context, Plan, PlanKind
from walferry.records.plans.table_plan import TablePlan
from walferry.records.table import Table
from walferry.records.transforms import keys
from walferry.records.transforms.drafts import Drafts
from walferry.records.transforms.row_routed_plan import RowRoutedPlan
from walferry.records.transforms.transformed_plan import TransformedPlan


class SkippedPlan(Plan):
    """The plan of a table that a `skip` step matches. It has no topic, and gives no record."""

    kind = PlanKind.SKIPPED
    incomparable = "WALFERRY_TRANSFORMS skips it"

    def __init__(self, table: Table) -> None:
        self.table = table
        self.warnings = (
            f"WALFERRY_TRANSFORMS skips table {table}; add it to WALFERRY_EXCLUDE_TABLES to spare reading it",
        )
        super().__init__(
            table, None, key_columns=(), needed_columns=(), operations=(), tombstones=False, trims=False
        )

    def convert(self, lines: list[Any]) -> CopiedRows:
        return super().convert([])


def plan_with_steps(table: Table, route: topics.Route, context: Context, taken: Mapping[str, str]) -> Plan:
    """A table that no step reshapes gets the ordinary plan. `taken` says what uses each topic."""
    is_plain = keys.is_plain(context.key_format)
    if not (context.settings.transforms or is_plain):
        return TablePlan(table, route, context)
    drafts = Drafts(table, route, context)
    draft = drafts[Variant.CREATE]
    plan: Plan
    if draft.is_skipped:
        plan = SkippedPlan(table)
    elif draft.topic_cell:
        plan = RowRoutedPlan(drafts, draft.topic_cell, taken)
    else:
        if draft.is_routed:
            route = replace(route, topic=topics.table_topic(draft.topic, table), routed=True)
        is_reshaped = draft.key_steps or draft.value_steps or is_plain
        plan = TransformedPlan(drafts, route) if is_reshaped else TablePlan(table, route, context)
    plan.matched_steps = frozenset(draft.matched)
    return plan
