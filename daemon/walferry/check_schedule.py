"""Which table is checked next, and how much that check may read. The daemon and the mirror share it. No I/O.

The budget grows by VERIFY_BYTES_PER_DAY each day, and what is not used stays. Of the tables that have not
been checked for VERIFY_EVERY_SECONDS, the next is the one that has waited longest for its size, and its
check begins once the budget covers it. So where the budget does not suffice for all, each table gets about
the same number of bytes. A large one's turn comes seldom, and the smaller ones pass it while it waits.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from walferry.settings import VerifySettings

Table = TypeVar("Table")

LEAST_BYTES = 32 << 10
"""What a check counts for at least, since even an empty table's takes connections and queries."""

_DAY_SECONDS = 86_400


@dataclass(frozen=True, slots=True)
class LastCheck:
    """What the schedule needs to know of one table. This is a stored format."""

    at: float = 0
    """When it was last checked or copied whole, in seconds since 1970."""
    size: int = 0
    """The bytes that its next check is expected to read."""


@dataclass(frozen=True, slots=True)
class CheckSchedule:
    """All else that must survive a restart. This is a stored format."""

    began_at: float
    """A table that has never been checked waits from here, so a first start does not check them all."""
    paid_until: float
    """The checks so far have used up the budget that had accrued by this time."""

    @classmethod
    def begin(cls, now: float) -> Self:
        """It starts with one day's budget."""
        return cls(began_at=now, paid_until=now - _DAY_SECONDS)

    def budget(self, settings: VerifySettings, now: float) -> int:
        """The bytes that may be read now."""
        return int((now - self.paid_until) * settings.verify_bytes_per_day / _DAY_SECONDS)

    def charged(self, settings: VerifySettings, size: int) -> Self:
        """After `size` bytes were read. A negative size gives back what was charged in advance."""
        return replace(self, paid_until=self.paid_until + size * _DAY_SECONDS / settings.verify_bytes_per_day)

    def is_due(self, settings: VerifySettings, last: LastCheck, now: float) -> bool:
        return 0 < settings.verify_every_seconds <= now - (last.at or self.began_at)

    def next_table(
        self, settings: VerifySettings, tables: Mapping[Table, LastCheck], now: float
    ) -> Table | None:
        """The table whose check may begin now, if there is one."""
        due = {table: last for table, last in tables.items() if self.is_due(settings, last, now)}
        if not due:
            return None
        first = max(due, key=lambda table: (now - (due[table].at or self.began_at)) / cost(due[table].size))
        return first if cost(tables[first].size) <= self.budget(settings, now) else None


def cost(size: int) -> int:
    """What the budget is charged for a check that reads this many bytes."""
    return max(size, LEAST_BYTES)
