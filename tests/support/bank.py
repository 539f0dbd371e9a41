"""Money that moves between two tables, and a reader of a mirror for whom its sum must never change."""

import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg

from tests.support.mirroring import DuckFile
from tests.support.postgres import Database
from tests.support.waiting import wait_until

TABLES = ("checking", "savings")
ACCOUNTS, OPENING_BALANCE = 300, 1000
TOTAL = len(TABLES) * ACCOUNTS * OPENING_BALANCE
LOOK = """SELECT (SELECT sum(balance) FROM public.checking) + (SELECT sum(balance) FROM public.savings),
    (SELECT sum(balance::bigint * id) FROM public.checking),
    (SELECT string_agg(table_name || ': ' || inconsistent, ', ') FROM walferry.mirror_tables)"""
# The last step changes a key, which moves the row to another partition.
TRANSFER = """
    UPDATE checking SET balance = balance - {amount} WHERE id = {payer};
    UPDATE savings SET balance = balance + {amount} WHERE abs(id) = {payee};
    UPDATE savings SET id = -id WHERE abs(id) = {other}"""


class Bank:
    def __init__(self, db: Database) -> None:
        self.db = db
        self.transfers = 0
        for table in TABLES:
            db.execute(f"""
                CREATE TABLE {table} (id int PRIMARY KEY, balance int NOT NULL, owner text);
                INSERT INTO {table}
                SELECT n, {OPENING_BALANCE}, 'owner ' || n FROM generate_series(1, {ACCOUNTS}) n""")

    @contextmanager
    def transferring(self, seed: int = 0, pause: float = 0.01) -> Iterator[None]:
        chance = random.Random(seed)

        def transfer() -> None:
            payer, payee, other = (chance.randint(1, ACCOUNTS) for _ in range(3))
            self.db.execute(
                TRANSFER.format(amount=chance.randint(1, 99), payer=payer, payee=payee, other=other)
            )
            self.transfers += 1

        with _repeating(transfer, pause):
            yield


class SumWatcher:
    """Looks at a mirror again and again, from the moment when its first load is complete."""

    def __init__(self, target: Database | DuckFile) -> None:
        self.target = target
        self.looks = 0
        self.wrong: list[str] = []
        self._states: set[int] = set()

    @property
    def states(self) -> int:
        """How many looks found other balances than any look before."""
        return len(self._states)

    def is_loaded(self) -> bool:
        if not self.target.value(
            "SELECT 1 FROM information_schema.tables WHERE table_name = 'mirror_tables'"
        ):
            return False
        whole = "SELECT table_name FROM walferry.mirror_tables WHERE inconsistent IS NULL"
        return {name for (name,) in self.target.rows(whole)} >= set(TABLES)

    @contextmanager
    def watching(self, pause: float = 0.01) -> Iterator[None]:
        with _repeating(self._look, pause):
            yield

    def wait_for_changes(self, count: int = 2) -> None:
        """Until it has seen so many further states of the mirror."""
        wanted = self.states + count
        wait_until(lambda: self.states >= wanted, "the mirror to change", 120)

    def _look(self) -> None:
        if not self.looks and not self.is_loaded():
            return
        [(total, state, excuse)] = self.target.rows(LOOK)
        self.looks += 1
        self._states.add(state)
        if total != TOTAL:
            self.wrong.append(f"look {self.looks} gave {total}; inconsistent: {excuse}")


@contextmanager
def _repeating(step: Callable[[], None], pause: float) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(pause):
            with suppress(psycopg.OperationalError):  # the server is away
                step()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
            running.result()
