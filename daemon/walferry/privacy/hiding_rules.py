"""What the settings say of a column under the name that it has, whatever its past. There is no I/O."""

from collections.abc import Iterable

from walferry.records.table import Column, Table
from walferry.records.transforms.hiding import StepHiding, step_hiding
from walferry.records.types.privacy import NOT_KEPT, treatment
from walferry.settings import Settings
from walferry.settings.values import matches_any


class HidingRules:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._last: tuple[Table, StepHiding] | None = None

    def own_names(self, table: Table, column: Column) -> list[str]:
        """The names that it is hidden as by the privacy settings, and by the steps of TRANSFORMS."""
        label = f"{table}.{column.name}"
        by_settings = label if treatment(self._settings, label) else None
        return [*filter(None, [by_settings, self._steps(table).names.get(column.name)])]

    def is_cleared(self, table: Table, column: Column) -> bool:
        return matches_any(self._settings.clear_columns, f"{table}.{column.name}")

    def binding(self, table: Table, column: Column, origins: Iterable[str]) -> list[str]:
        """Of the hidden columns whose values it may hold, those that the user has not released it from."""
        if self.is_cleared(table, column):
            return []
        is_kept = column.name in self._steps(table).kept
        return [name for name in origins if not (is_kept and name.endswith(NOT_KEPT))]

    def _steps(self, table: Table) -> StepHiding:
        if self._last is None or self._last[0] is not table:  # callers go through a table column by column
            self._last = table, step_hiding(table, self._settings)
        return self._last[1]
