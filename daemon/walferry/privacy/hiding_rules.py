"""What the settings say of a column under the name that it has, whatever its past. There is no I/O."""

from collections.abc import Iterable

from walferry.records.table import Column, HiddenAs, HiddenBy, PgType, Table
from walferry.records.transforms.hiding import StepHiding, step_hiding
from walferry.records.types.privacy import Treatment, treatment
from walferry.settings import Settings
from walferry.settings.values import matches_any

_TEXT = PgType(25, "text")


class HidingRules:
    """The privacy settings, the steps of TRANSFORMS and CLEAR_COLUMNS, asked about one column at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._last: tuple[Table, StepHiding] | None = None

    def own(self, table: Table, column: Column) -> list[HiddenAs]:
        """How the column is hidden under its own name: by a privacy setting, by the steps, or by both."""
        found = self.by_setting(str(table), column.name)
        if by_steps := self._steps(table).hidden.get(column.name):
            found.append(by_steps)
        return found

    def by_setting(self, table: str, column: str) -> list[HiddenAs]:
        """The column itself if a privacy setting matches it, and otherwise nothing."""
        named = HiddenAs(table, column)
        return [named] if treatment(self._settings, str(named)) else []

    def inherited(self, table: Table, column: Column, others: Iterable[HiddenAs]) -> list[HiddenAs]:
        """Of the hidden columns whose values it may hold, those that the user has not released it from."""
        if self.is_cleared(table, column):
            return []
        if column.name not in self._steps(table).kept:
            return list(others)
        # A `keep` step that names the column releases it, unless it was DDL that gave the column this name.
        return [each for each in others if (each.by, each.column) != (HiddenBy.KEEP, column.name)]

    def is_cleared(self, table: Table, column: Column) -> bool:
        return matches_any(self._settings.clear_columns, f"{table}.{column.name}")

    def would_hide(self, hidden_as: HiddenAs) -> bool:
        """Whether the settings would still hide a column of this name, if there were one."""
        schema, _, name = hidden_as.table.partition(".")
        column = Column(hidden_as.column, _TEXT)
        return bool(self.own(Table(0, schema, name, (column,)), column))

    def strictest(self, found: Iterable[HiddenAs]) -> HiddenAs | None:
        """The one that shows least of a value. In a tie, the first."""
        return max(found, key=self._strictness, default=None)

    def _strictness(self, hidden_as: HiddenAs) -> tuple[Treatment, int]:
        match hidden_as.by:
            case HiddenBy.SETTING:
                return treatment(self._settings, str(hidden_as)), 0
            case HiddenBy.STEP:
                return Treatment.MASKED, 1
            case HiddenBy.KEEP:  # another `keep` can undo this, so it displaces no pattern
                return Treatment.CLEAR, 1

    def _steps(self, table: Table) -> StepHiding:
        if self._last is None or self._last[0] is not table:  # callers go through a table column by column
            self._last = table, step_hiding(table, self._settings)
        return self._last[1]
