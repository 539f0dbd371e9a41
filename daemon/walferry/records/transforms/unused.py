"""Finds the steps that do nothing for any table, which are most likely misspelt."""

from collections.abc import Collection, Iterable, Iterator

from walferry.errors import Advice, SetupError
from walferry.records.plans.plan import Plan
from walferry.records.table import HiddenBy
from walferry.records.transforms.hiding import former_fields
from walferry.settings.records import RecordSettings
from walferry.settings.steps import FUNCTION_VERBS, HIDING_VERBS, Step


def unused_steps(settings: RecordSettings, plans: Collection[Plan]) -> Iterator[SetupError | Advice]:
    """A step that was meant to hide something stops the start, unless that is hidden under another name."""
    followed = {
        (hidden_as.table, field)
        for plan in plans
        for column in plan.table.columns
        if (hidden_as := plan.table.hiding.hidden_as.get(column.name))
        and hidden_as.by is not HiddenBy.SETTING
        for field in former_fields(plan.table, column, hidden_as, settings)
    }
    matched = {each for plan in plans for each in plan.matched_steps}
    for step in settings.transforms:
        finds_fields = step.acts_on_fields and step.verb not in ("add", "add-null", *FUNCTION_VERBS)
        names = step.names if finds_fields else []
        missing = [name for name in names if (str(step), name) not in matched]
        if (str(step), "") not in matched:
            # An outbox's topics are not known yet, and `skip` may be there for tables to come.
            what, hides = "applies to no table", step.verb in HIDING_VERBS
            if step.verb in ("route", "skip"):
                continue
        elif missing:
            what, hides = f"finds no field {', '.join(missing)} in any table", step.verb in ("drop", "mask")
        else:
            continue
        what = f"the step `{step}` of WALFERRY_TRANSFORMS {what}"
        if hides and _has_outlived_a_rename(step, missing, followed):
            why = "What it hid was renamed, and is left out of the records."
            yield Advice(what, why=why, fix="give the step the new name")
        elif hides:
            yield SetupError(
                what,
                why="If a name is misspelt, or a column was renamed, its values would be published in clear.",
                fix="correct the step. Remove it only once the slot holds no change that has that column",
            )
        elif step.verb == "where":
            yield SetupError(
                what,
                why="If the table's name is misspelt, or it was renamed, all of its rows would be published.",
                fix="correct the step. Remove it only once the slot holds no change of that table",
            )
        else:
            yield Advice(what, fix="correct the step, or remove it; letter case counts in a field's name")


def _has_outlived_a_rename(step: Step, missing: Iterable[str], followed: Iterable[tuple[str, str]]) -> bool:
    """`followed` has the former table and field of each column that is left out because some step hid it."""
    fields = {field for table, field in followed if step.applies_to(table=table)}
    return bool(fields) if step.verb == "keep" else fields.issuperset(missing)
