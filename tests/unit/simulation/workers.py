"""Time and threads, as the simulation has them."""

from collections import defaultdict
from concurrent.futures import Future

from walferry.errors import WalferryError
from walferry.postgres.scanning import TableUnavailable


class Clock:
    """Time passes only when the world says so."""

    def __init__(self):
        self.now = 1000.0

    def monotonic(self):
        return self.now

    time = monotonic


class Lanes:
    """A job is a generator, and anything may happen wherever it yields. A lane is a pool of threads."""

    def __init__(self, random, copiers):
        self._random, self._widths = random, {"copy": copiers}
        self._jobs = defaultdict(list)

    def start(self, lane, steps):
        self._jobs[lane].append((steps, future := Future()))
        return future

    def step(self, chance):
        """Takes each running job one step further, with this chance. Says whether any job ended."""
        ended = False
        for lane, jobs in self._jobs.items():
            for job in jobs[: self._widths.get(lane, 1)]:
                if self._random.random() < chance and not _goes_on(*job):
                    jobs.remove(job)
                    ended = True
        return ended


def _goes_on(steps, future):
    if not (future.running() or future.set_running_or_notify_cancel()):
        return False
    try:
        next(steps)
        return True
    except StopIteration as end:
        future.set_result(end.value)
    except (TableUnavailable, WalferryError) as failure:
        future.set_exception(failure)
    return False


class Lane:
    """Stands in for `Workers`. The loop learns of a result later than it was read."""

    def __init__(self, lanes, name):
        self._lanes, self._name = lanes, name

    def submit(self, _activity, job):
        def steps():
            result = job()
            yield
            return result

        return self._lanes.start(self._name, steps())
