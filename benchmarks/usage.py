"""Who used the cores during a measurement: the contender, its Python threads, and the servers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from tests.support.process import Process


@dataclass(frozen=True)
class Usage:
    """Seconds of CPU time."""

    contender: float
    others: float
    """The rest of the machine, which is PostgreSQL and the broker."""
    threads: dict[int, float]
    """The contender's own, without librdkafka's."""
    walsender: float = 0
    """The part of `others` that decodes the contender's slot."""

    @property
    def busiest_thread(self) -> float:
        return max(self.threads.values())

    @classmethod
    def of(cls, process: Process, walsender_pid: int | None = None) -> Self:
        running, machine = psutil.Process(process.pid), psutil.cpu_times()
        own = _seconds(running)
        busy = machine.user + machine.nice + machine.system + machine.irq + machine.softirq
        threads = {
            each.id: each.user_time + each.system_time
            for each in running.threads()
            if not _is_librdkafkas(process.pid, each.id)
        }
        return cls(own, busy - own, threads, _seconds(psutil.Process(walsender_pid)) if walsender_pid else 0)

    def __sub__(self, earlier: Self) -> Self:
        threads = {number: spent - earlier.threads.get(number, 0) for number, spent in self.threads.items()}
        return type(self)(
            self.contender - earlier.contender,
            self.others - earlier.others,
            threads,
            self.walsender - earlier.walsender,
        )


def _seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _is_librdkafkas(pid: int, thread: int) -> bool:
    try:
        return Path(f"/proc/{pid}/task/{thread}/comm").read_text().startswith("rdk:")
    except (FileNotFoundError, ProcessLookupError):  # it has just ended
        return False
