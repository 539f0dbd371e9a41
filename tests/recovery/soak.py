"""Deals a loaded pipeline seeded random faults, then counts the changes lost, repeated and out of order.

The seed fixes the faults and the writers' statements, though not how they interleave.
"""

import argparse
import contextlib
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

from tests.recovery.mirrored import SoakedMirror
from tests.recovery.moving import MovingTable
from tests.recovery.rig import CLUSTER_PROPERTIES, POSTGRES_SETTINGS, Rig
from tests.support import bank
from tests.support.copies import request
from tests.support.daemon import Pipeline
from tests.support.kafka import Kafka
from tests.support.kafka_proxy import Api, KafkaProxy
from tests.support.pauses import configure_topic
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy

T = TypeVar("T")

TABLE_ROWS = 3000
MOST_TABLES = 12


class Soak:
    def __init__(self, rig: Rig, second: Pipeline, seed: int) -> None:
        self.rig = rig
        self.bank = bank.Bank(rig.db)
        rig.db.execute(f"ALTER PUBLICATION {rig.pipeline.name} ADD TABLE {', '.join(bank.TABLES)}")
        rig.pipeline.configure(consumer_metadata="true")
        rig.pipeline.configure(verify_every_seconds=2, verify_bytes_per_day="100Ti")
        self.savings = MovingTable("savings", rig.pipeline, second)
        pipelines = (rig.pipeline, second)
        self.whole_mirror = SoakedMirror(pipelines, "the mirror of all tables")
        # A mirror stands still while one of its tables is paused, and most of the time some table is.
        self.bank_mirror = SoakedMirror(pipelines, "the mirror of the bank", *bank.TABLES)
        self.seed = seed
        self.chance = random.Random(seed)
        self.faults: Counter[str] = Counter()
        self.events: Counter[str] = Counter()
        self.paused: str | None = None
        self.rejected: str | None = None
        self.paused_in_bank: str | None = None

    def run(self, faults: int | None, seconds: float | None) -> None:
        # Slow enough for faults to land inside copies, and for long transactions to be committed in parts.
        self.rig.pipeline.configure(snapshot_rows_per_second=TABLE_ROWS, kafka_transaction_timeout_ms=4000)
        self.add_table()
        self.add_table()
        self.rig.pipeline.launch().wait_state("snapshotting", "streaming")
        self.savings.second.start()
        with (
            self.rig.ledger.writing(self.seed, pause=0.02),
            self.bank.transferring(self.seed, pause=0.03),
            self.whole_mirror.running(),
            self.bank_mirror.running(),
        ):
            started = time.monotonic()
            for number, (event, fault) in enumerate(self._steps(), 1):
                self._step(event, fault)
                elapsed = time.monotonic() - started
                print(f"{number:4} {elapsed:5.0f} s  {event.__name__:17} {fault.__name__}", flush=True)
                if number == faults or (seconds and elapsed > seconds):
                    break
            if self.paused:
                self.pause_or_resume()
            if self.rejected:
                self.fault_or_mend()
            self._resume_bank()
            self.savings.finish()
            self.bank_mirror.wait_for_new_state()
            self.whole_mirror.wait_for_new_state()
        for pipeline in (self.rig.pipeline, self.savings.second):
            done = pipeline.command(
                "status", "--wait-drained", timeout=600, stall_seconds=None, check_seconds=20
            )
            assert done.returncode == 0, done.stdout + done.stderr

    def report(self) -> bool:
        """Print the outcome, and return whether the promise held."""
        audits = {table: self.rig.ledger.audit(table, copied_once=False) for table in self.rig.ledger.tables}
        totals: Counter[str] = Counter()
        for table, findings in audits.items():
            totals.update({kind: len(found) for kind, found in findings.by_kind().items()})
            if not findings.is_clean():
                print(f"{table}: {findings.describe()}")
        print(f"\nseed {self.seed}")
        print(f"{self.faults.total()} faults: {_listed(self.faults)}")
        print(f"beside them: {_listed(self.events)}")
        coverage = self._coverage()
        print(f"which made for: {', '.join(f'{count} {kind}' for kind, count in coverage.items())}")
        for mirror in (self.whole_mirror, self.bank_mirror):
            totals.update(mirror.findings([*audits, *bank.TABLES]))
        totals["differences reported"] = self._logged("a topic differs from its table")
        changes = self.rig.db.value("SELECT count(*) FROM journal")
        records = sum(findings.records for findings in audits.values())
        print(f"{changes:,} committed changes, {records:,} records, {len(audits)} tables")
        print(f"and {self.bank.transfers:,} transfers in the bank")
        print(", ".join(f"{kind} {count}" for kind, count in totals.items()))
        if absent := [kind for kind, count in coverage.items() if not count]:
            print(f"The run had no {' and no '.join(absent)}, and so proves too little. Give it more faults.")
        return totals.total() == 0 and not absent

    def _logged(self, event: str) -> int:
        return sum(len(daemon.logs(event)) for daemon in self.rig.pipeline.daemons)

    def _coverage(self) -> dict[str, int]:
        """What took effect. A migration or a request counts only if a daemon logged that it acted on it."""
        return {
            "backfills": self._logged("copying a table again"),
            "checks": self._logged("a topic equals its table"),
            "catch-ups after a pause": self._logged("a paused table has caught up"),
            "moves": self.savings.moves,
            "late requests": self.rig.late_requests,
            "killed mirrors": self.faults[self.kill_mirror.__name__],
        }

    def _steps(self) -> Iterator[tuple[Callable[[], None], Callable[[], None]]]:
        """Each is an event and a fault. The first are fixed, so that no seed leaves their kinds out."""
        yield self.migrate_bank, self.kill_mirror
        yield self.pause_bank, self.rig.delay_commit
        yield self.move_savings, self.kill_second_daemon
        yield self.move_savings, self.rig.kill_daemon
        yield self.pause_or_resume, self.rig.kill_daemon
        while True:
            yield self._draw(self._events()), self._draw(self._faults())

    def _step(self, event: Callable[[], None], fault: Callable[[], None]) -> None:
        self._resume_bank()
        event()
        if self.chance.random() < 0.75:  # otherwise the fault may hit the recovery from the last one
            self.rig.wait_for_commit()
            if not self.paused_in_bank:
                self.bank_mirror.wait_for_new_state()
        time.sleep(self.chance.uniform(0, 0.2))
        fault()
        self.events[event.__name__] += 1
        self.faults[fault.__name__] += 1

    def _draw(self, weights: dict[T, int]) -> T:
        return self.chance.choices(list(weights), list(weights.values()))[0]

    def _faults(self) -> dict[Callable[[], None], int]:
        """The slow ones are rare."""
        rig = self.rig
        return {
            rig.kill_daemon: 16,
            rig.kill_daemon_while_kafka_is_frozen: 8,
            self.kill_mirror: 8,
            self.kill_second_daemon: 6,
            rig.stop_daemon: 5,
            rig.crash_postgres: 8,
            rig.restart_postgres: 4,
            rig.terminate_backends: 12,
            rig.cut_connections: 12,
            rig.delay_commit: 8,
            rig.duplicate_commit: 6,
            self.delay_another_request: 10,
            self.pause_kafka: 6,
            rig.stall_connections: 2,
            rig.freeze_leader: 2,
            self.crash_broker: 2,
        }

    def _events(self) -> dict[Callable[[], None], int]:
        room = len(self.rig.ledger.tables) < MOST_TABLES
        return {
            self.just_writes: 60,
            self.snapshot: 12,
            self.truncate: 8,
            self.pause_or_resume: 14,
            self.fault_or_mend: 10,
            self.migrate: 6,
            self.migrate_bank: 4,
            self.pause_bank: 6,
            self.move_savings: 12,
            self.long_transaction: 8,
            self.vacuum: 4,
            self.rewrite: 2,
            self.add_table: 6 * room,
        }

    def delay_another_request(self) -> None:
        weights = {Api.PRODUCE: 4, Api.ADD_PARTITIONS_TO_TXN: 3, Api.INIT_PRODUCER_ID: 1}
        self.rig.delay_request(self._draw(weights), duplicated=self.chance.random() < 0.5)

    def kill_mirror(self) -> None:
        self.chance.choice([self.whole_mirror, self.bank_mirror]).kill()

    def kill_second_daemon(self) -> None:
        self.savings.second.daemon.kill()
        self.savings.second.launch()

    def pause_kafka(self) -> None:
        self.rig.pause_kafka(self.chance.uniform(0.1, 1))

    def crash_broker(self) -> None:
        self.rig.crash_broker(self.chance.choice(["__transaction_state", self.rig.pipeline.topic("table_0")]))

    def just_writes(self) -> None:
        self.rig.ledger.wait_for_writes(10)

    def snapshot(self) -> None:
        request(self.rig.pipeline, self._table())

    def pause_or_resume(self) -> None:
        table, self.paused = (self.paused, None) if self.paused else (name := self._spare_table(), name)
        request(self.rig.pipeline, table, "pause" if self.paused else "resume")

    def pause_bank(self) -> None:
        """For the length of one fault, only one half of each transfer is published."""
        self.paused_in_bank = self.chance.choice(bank.TABLES)
        request(self._owner_of(self.paused_in_bank), self.paused_in_bank, "pause")

    def move_savings(self) -> None:
        self.savings.run_next_statement()

    def _owner_of(self, table: str) -> Pipeline:
        return self.savings.settled_owner() if table == self.savings.name else self.rig.pipeline

    def _resume_bank(self) -> None:
        if self.paused_in_bank:
            request(self._owner_of(self.paused_in_bank), self.paused_in_bank, "resume")
            self.paused_in_bank = None

    def fault_or_mend(self) -> None:
        """One table has a row that is too large for its topic, until the next time."""
        table, self.rejected = (self.rejected, None) if self.rejected else (name := self._spare_table(), name)
        if self.rig.pipeline.topic(table) in self.rig.kafka.topics():
            configure_topic(self.rig.pipeline, table, "max.message.bytes", (1 if self.rejected else 2) << 20)
        if self.rejected:
            self.rig.db.execute(f"INSERT INTO {table} (id, body) VALUES (-1, repeat('x', 1200000))")
        else:
            self.rig.db.execute(f"DELETE FROM {table} WHERE id = -1")

    def migrate(self) -> None:
        self._add_or_drop_column(self._table())

    def migrate_bank(self) -> None:
        self._add_or_drop_column(self.chance.choice(bank.TABLES))

    def _add_or_drop_column(self, table: str) -> None:
        """It changes every record, and so has the table copied again."""
        has_note = self.rig.db.value(
            "SELECT count(*) FROM pg_attribute WHERE (attrelid, attname) = (%s::regclass, 'note')", [table]
        )
        self.rig.db.execute(
            f"ALTER TABLE {table} " + ("DROP note" if has_note else "ADD note text DEFAULT 'noted'")
        )

    def truncate(self) -> None:
        self.rig.db.execute(f"TRUNCATE {self._table()}")

    def long_transaction(self) -> None:
        table = self._table()
        self.rig.db.execute(f"DELETE FROM {table} WHERE id >= 1e9")
        self.rig.ledger.insert(table, 10_000)

    def vacuum(self) -> None:
        self.rig.db.execute(f"VACUUM {self._table()}")

    def rewrite(self) -> None:
        self.rig.db.execute(f"VACUUM FULL {self._table()}")

    def add_table(self) -> None:
        self.rig.ledger.add_table(f"table_{len(self.rig.ledger.tables)}", TABLE_ROWS)

    def _spare_table(self) -> str:
        """The first table is never stopped, so that there is always a commit to wait for."""
        return self.chance.choice(list(self.rig.ledger.tables)[1:])

    def _table(self) -> str:
        return self.chance.choice(list(self.rig.ledger.tables))


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.most_common())


def _keep_logs(pipeline: Pipeline, second: Pipeline) -> None:
    folder = tempfile.mkdtemp(prefix="walferry-soak-")
    shutil.copytree(pipeline.folder, folder, dirs_exist_ok=True)
    shutil.copytree(second.folder, f"{folder}/second")
    shutil.copy(pipeline.db.server.process.log_file, f"{folder}/postgres.log")
    for broker in pipeline.kafka.brokers:
        shutil.copy(broker.process.log_file, f"{folder}/broker-{broker.id}.log")
    print(f"The logs are in {folder}", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    parser.add_argument("--faults", type=int, help="stop after this many; 200 unless --seconds is given")
    parser.add_argument("--seconds", type=float, help="stop after this long")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)

    with (
        Postgres(settings=POSTGRES_SETTINGS) as postgres,
        Kafka(3, CLUSTER_PROPERTIES) as kafka,
        Proxy(postgres.port) as proxy,
        KafkaProxy(kafka.bootstrap) as kafka_proxy,
        Pipeline(postgres.admin, kafka) as pipeline,
        Pipeline(postgres.admin, kafka, topic_prefix=pipeline.name) as second,
        contextlib.ExitStack() as on_failure,
    ):
        on_failure.callback(_keep_logs, pipeline, second)
        soak = Soak(Rig(pipeline, proxy, kafka_proxy), second, options.seed)
        soak.run(options.faults or (None if options.seconds else 200), options.seconds)
        if not soak.report():
            return 1
        on_failure.pop_all()
        return 0


if __name__ == "__main__":
    sys.exit(main())
