"""Tables whose every committed change is journalled by PostgreSQL, and writers that keep changing them.

The journal is an unpublished table that triggers fill in the writing transaction. So it holds exactly the
changes that committed, even where a writer lost its connection and never heard the outcome.
"""

import random
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg

from tests.recovery.audit import Change, Findings, audit
from tests.support import mirror
from tests.support.daemon import Pipeline
from tests.support.waiting import wait_until

WRITERS = 2
SCHEMA = """
CREATE SEQUENCE versions;
CREATE TABLE journal (
    seq bigserial, tbl text, id bigint, version bigint, xid bigint DEFAULT txid_current() % (2 ^ 32)::bigint
);
CREATE FUNCTION journal() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'DELETE' THEN
        INSERT INTO journal (tbl, id) SELECT TG_TABLE_NAME, id FROM before;
        RETURN NULL;
    ELSIF TG_OP = 'UPDATE' THEN
        INSERT INTO journal (tbl, id)
        SELECT TG_TABLE_NAME, id FROM (SELECT id FROM before EXCEPT SELECT id FROM after) moved;
    END IF;
    INSERT INTO journal (tbl, id, version) SELECT TG_TABLE_NAME, id, version FROM after;
    RETURN NULL;
END $$;
-- Long enough to be stored out of line, so that an update of another column does not send it.
CREATE FUNCTION body(id bigint) RETURNS text LANGUAGE sql
    AS $$ SELECT CASE WHEN id % 100 = 0 THEN repeat(md5(random()::text), 100) END $$;
"""
TABLE = """
CREATE TABLE {table} (id bigint PRIMARY KEY, version bigint DEFAULT nextval('versions'), body text);
ALTER TABLE {table} ALTER body SET STORAGE EXTERNAL;
INSERT INTO {table} (id, body) SELECT id, body(id) FROM generate_series(1, {rows}) id;
CREATE TRIGGER inserts AFTER INSERT ON {table} REFERENCING NEW TABLE after EXECUTE FUNCTION journal();
CREATE TRIGGER deletes AFTER DELETE ON {table} REFERENCING OLD TABLE before EXECUTE FUNCTION journal();
CREATE TRIGGER updates AFTER UPDATE ON {table} REFERENCING OLD TABLE before NEW TABLE after
    EXECUTE FUNCTION journal();
ALTER PUBLICATION {publication} ADD TABLE {table};
"""
UPSERT = """INSERT INTO {table} (id, body) VALUES ({id}, body({id}))
            ON CONFLICT (id) DO UPDATE SET version = DEFAULT"""
DELETE = "DELETE FROM {table} WHERE id = {id}"
CHANGE_KEY = "UPDATE {table} SET id = -nextval('versions'), version = DEFAULT WHERE id = {id}"
STATEMENTS = {UPSERT: 12, f"{UPSERT}; {UPSERT}": 3, DELETE: 3, CHANGE_KEY: 1}


class Ledger:
    """Every change that is journalled must be streamed, so write only once the slot exists."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.db = pipeline.db
        self.tables: dict[str, int] = {}  # each one's name, and how many keys the writers choose from
        self._next_bulk_id = 10**9
        self.db.execute(SCHEMA)
        pipeline.publish("")

    def add_table(self, table: str, rows: int = 0) -> None:
        """Publish a new table, whose first rows only a copy can deliver."""
        self.db.execute(TABLE.format(table=table, rows=rows, publication=self.pipeline.name))
        self.tables = {**self.tables, table: max(rows, 500)}

    def insert(self, table: str, rows: int = 1) -> None:
        """Add new rows in one transaction, by COPY, so that many of them share a WAL record."""
        first, self._next_bulk_id = self._next_bulk_id, self._next_bulk_id + rows
        with (
            self.db.connect() as connection,
            connection.cursor().copy(f"COPY {table} (id) FROM STDIN") as copy,
        ):
            copy.write("".join(f"{key}\n" for key in range(first, first + rows)))

    @contextmanager
    def writing(self, seed: int = 0, pause: float = 0.01) -> Iterator[None]:
        """Keep writers at work, through restarts of the server too."""
        stop = threading.Event()
        with ThreadPoolExecutor(WRITERS) as pool:
            writers = [pool.submit(self._write, number, seed, pause, stop) for number in range(WRITERS)]
            try:
                yield
            finally:
                stop.set()
                for writer in writers:
                    writer.result()

    def wait_for_writes(self, changes: int = 50) -> None:
        query = "SELECT coalesce(pg_sequence_last_value('journal_seq_seq'), 0)"
        target = self.db.value(query) + changes
        wait_until(lambda: self.db.value(query) >= target, f"{changes} more changes")

    def audit(self, table: str, *, copied_once: bool = True) -> Findings:
        journal = defaultdict(list)
        query = "SELECT id, xid, version FROM journal WHERE tbl = %s ORDER BY seq"
        for key, xid, version in self.db.rows(query, [table]):
            journal[key].append(Change(xid, version))
        records = self.pipeline.kafka.scan(self.pipeline.topic(table))
        return audit(records, journal, mirror.table_rows(self.db, table), copied_once=copied_once)

    def assert_delivered(self, *, repeats_allowed: bool = False) -> None:
        """The check that the recovery tests share. It drains first."""
        status = self.pipeline.daemon.wait_state("streaming", "standby", "blocked", timeout=120)
        assert status["state"] != "blocked", status["detail"]
        self.pipeline.drain()
        for table in self.tables:
            findings = self.audit(table)
            assert findings.records, f"the topic of {table} is empty"
            assert findings.is_clean(repeats_allowed=repeats_allowed), f"{table}: {findings.describe()}"

    def _write(self, number: int, seed: int, pause: float, stop: threading.Event) -> None:
        chance = random.Random(f"{seed}/{number}")
        while not stop.wait(pause):
            try:
                with self.db.connect() as connection:
                    while not stop.wait(pause):
                        connection.execute(self._transaction(number, chance))
            except psycopg.OperationalError:
                continue  # the server is away

    def _transaction(self, writer: int, chance: random.Random) -> str:
        """Each writer has keys of its own, so that a key's journal is in commit order."""
        table, keys = chance.choice(list(self.tables.items()))
        chosen = chance.sample(range(writer, keys, WRITERS), chance.randint(1, 5))
        kinds = chance.choices(list(STATEMENTS), list(STATEMENTS.values()), k=len(chosen))
        statements = [kind.format(table=table, id=key) for kind, key in zip(kinds, chosen, strict=True)]
        return "; ".join(["BEGIN", *statements, "ROLLBACK" if chance.random() < 0.05 else "COMMIT"])
