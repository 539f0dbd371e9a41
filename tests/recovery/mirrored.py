"""The soak's mirrors: they follow the tables through the faults, while a reader checks the bank's sum."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tests.support import bank
from tests.support.daemon import Pipeline
from tests.support.mirror import differences, table_rows
from tests.support.mirroring import MirrorProcess, mirror_once


class SoakedMirror:
    """A mirror of these tables, or of all. They must include the bank's."""

    def __init__(self, pipeline: Pipeline, name: str, *tables: str) -> None:
        self._pipeline, self._name, self._tables = pipeline, name, tables
        self._target = pipeline.db.server.create_database()
        self._watcher = bank.SumWatcher(self._target)

    @contextmanager
    def running(self) -> Iterator[None]:
        """It waits for the first load, since the sum means nothing before that."""
        self._start()
        try:
            with self._watcher.watching(pause=0.03):
                self._process.wait_until(lambda: self._watcher.looks, f"a look at {self._name}", 120)
                yield
            self._check_running()
        finally:
            self._process.kill()

    def kill(self) -> None:
        self._check_running()
        self._process.kill()
        self._start()

    def wait_for_new_state(self) -> None:
        seen = self._watcher.states
        self._process.wait_until(lambda: self._watcher.states > seen, f"{self._name} to change", 120)

    def findings(self, all_tables: list[str]) -> Counter[str]:
        """Call it once the pipeline has drained."""
        done = mirror_once(self._pipeline, self._target.url, *self._tables)
        assert done.returncode == 0, done.stderr
        watcher = self._watcher
        print(f"{watcher.looks:,} looks at the sum in {self._name}, in {watcher.states:,} different states")
        for wrong in watcher.wrong[:3]:
            print(f"{self._name}: {wrong}")
        counts = Counter({"wrong sums in a mirror": len(watcher.wrong)})
        for table in self._tables or all_tables:
            missing, extra = differences(
                table_rows(self._target, table), table_rows(self._pipeline.db, table)
            )
            counts["wrong rows in a mirror"] += len(missing) + len(extra)
        return counts

    def _start(self) -> None:
        self._process = MirrorProcess(self._pipeline, self._target.url, *self._tables)

    def _check_running(self) -> None:
        assert self._process.running, f"{self._name} ended:\n{self._process.output[-3000:]}"
