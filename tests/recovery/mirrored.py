"""The soak's mirrors: they follow the tables through the faults, while a reader checks the bank's sum."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tests.support import bank
from tests.support.daemon import Pipeline
from tests.support.mirror import column_types, differences, table_rows
from tests.support.mirroring import MirrorProcess, mirror_once

HISTORY = ("--history", "public.*")
# A transfer ends versions and begins others with the same sum, at one time.
_UNBALANCED = """
    WITH versions AS (
        SELECT balance::numeric, _valid_from, _valid_to FROM checking_history
        UNION ALL SELECT balance::numeric, _valid_from, _valid_to FROM savings_history)
    SELECT count(*) FROM (
        SELECT FROM versions, LATERAL (VALUES (_valid_from, balance), (_valid_to, -balance)) step (at, amount)
        WHERE at IS NOT NULL AND NOT EXISTS (
            SELECT FROM walferry.mirror_history_gaps
            WHERE table_name IN ('checking_history', 'savings_history') AND at BETWEEN gap_from AND gap_to)
        GROUP BY at HAVING sum(amount) <> 0) unbalanced"""


class SoakedMirror:
    """A mirror of these tables, or of all. They must include the bank's.

    It keeps history, and checks itself.
    """

    def __init__(self, pipelines: Sequence[Pipeline], name: str, *tables: str) -> None:
        self._pipeline, self._name, self._tables = pipelines[0], name, tables
        self._options = (*HISTORY, *(f"--pipeline={each.name}" for each in pipelines))
        self._target = self._pipeline.db.server.create_database()
        self._watcher = bank.SumWatcher(self._target)
        self._false_differences = 0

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
            self._end()

    def kill(self) -> None:
        self._check_running()
        self._end()
        self._start()

    def wait_for_new_state(self) -> None:
        seen = self._watcher.states
        self._process.wait_until(lambda: self._watcher.states > seen, f"{self._name} to change", 120)

    def findings(self, all_tables: list[str]) -> Counter[str]:
        """Call it once the pipeline has drained."""
        done = mirror_once(self._pipeline, self._target.url, *self._options, "--verify", *self._tables)
        assert done.returncode == 0, done.stdout + done.stderr
        watcher = self._watcher
        print(f"{watcher.looks:,} looks at the sum in {self._name}, in {watcher.states:,} different states")
        for wrong in watcher.wrong[:3]:
            print(f"{self._name}: {wrong}")
        counts = Counter({"wrong sums in a mirror": len(watcher.wrong)})
        counts["false differences in a mirror"] = self._false_differences
        counts["wrong sums in a history"] = self._target.value(_UNBALANCED)
        for table in self._tables or all_tables:
            missing, extra = differences(
                table_rows(self._target, table), table_rows(self._pipeline.db, table)
            )
            counts["wrong rows in a mirror"] += len(missing) + len(extra)
            rows = table_rows(self._pipeline.db, table)
            columns = list(column_types(self._pipeline.db, table))
            present = table_rows(self._target, f"{table}_history", columns, "_valid_to IS NULL")
            counts["wrong rows in a history"] += sum(map(len, differences(present, rows)))
        return counts

    def _start(self) -> None:
        self._process = MirrorProcess(
            self._pipeline, self._target.url, *self._options, *self._tables, verify_every_seconds="3"
        )

    def _end(self) -> None:
        self._process.kill()
        self._false_differences += len(self._process.logs("a table differs from its topic"))

    def _check_running(self) -> None:
        assert self._process.running, f"{self._name} ended:\n{self._process.output[-3000:]}"
