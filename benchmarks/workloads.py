"""The tables and changes that are measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tests.support.postgres import Database

ORDERS = """(id bigint PRIMARY KEY, customer_id int, status text, total numeric(12,2), note text, attrs jsonb,
    paid bool, ref uuid, created_at timestamptz, qty smallint)"""
ORDER = """n, n % 50000, (ARRAY['new', 'paid', 'shipped'])[n % 3 + 1], n % 100000 / 100.0,
    'Leave it at the door of house ' || n, jsonb_build_object('channel', 'web', 'gift', n % 2 = 0),
    n % 2 = 0, md5(n::text)::uuid, now(), n % 9 + 1"""
_TEN_KINDS = [
    "int",
    "bigint",
    "text",
    "numeric(12,2)",
    "bool",
    "timestamptz",
    "text",
    "int",
    "float8",
    "date",
]
_TEN_VALUES = (
    "n, n * 7, 'word ' || n, n / 100.0, n % 2 = 0, now(), repeat(n::text, 5), n % 99, n / 7.0, current_date"
)
_HUNDRED_COLUMNS = ", ".join(f"c{n} {_TEN_KINDS[n % 10]}" for n in range(100))
_DOCUMENT_COUNT = 2000  # far more than a Kafka batch holds, so that no repeat helps its compression
# Orders of about 10 kB. Their keys and words repeat, and their ids and numbers do not.
_DOCUMENTS = f"""
    CREATE MATERIALIZED VIEW documents AS
    SELECT number, jsonb_build_object(
        'order', md5(number::text)::uuid,
        'customer', jsonb_build_object('name', 'Customer ' || number, 'email', number || '@example.com'),
        'lines', jsonb_agg(jsonb_build_object(
            'sku', upper(left(md5(seed::text), 10)),
            'title', concat_ws(' ', words[seed % 12 + 1], words[seed / 12 % 12 + 1], 'size', seed % 50),
            'price', jsonb_build_object('amount', round(seed % 99999 / 100.0, 2), 'currency', 'EUR'),
            'quantity', seed % 9 + 1,
            'in_stock', seed % 7 > 0,
            'tags', words[seed % 10 + 1:seed % 10 + 3],
            'updated_at', to_timestamp(1.7e9 + seed % 30000000)
        ))
    ) AS body
    FROM generate_series(0, {_DOCUMENT_COUNT - 1}) number, generate_series(1, 45) line,
        abs(hashtext(number || ':' || line)::bigint) seed,
        string_to_array('red steel garden lamp cotton shirt oak table small travel kettle set', ' ') words
    GROUP BY number;
    CREATE UNIQUE INDEX ON documents (number)"""
_PGBENCH_CLIENTS = 4
_PGBENCH_ROUND = 4 * _PGBENCH_CLIENTS  # the changes of one transaction of each


def _noise(characters: int) -> str:
    """SQL for a text that differs from row to row, and that PostgreSQL cannot compress."""
    return f"(SELECT string_agg(md5(n || ':' || part), '') FROM generate_series(1, {characters // 32}) part)"


@dataclass(frozen=True)
class Workload:
    """Inserts `row`, an expression of n; or, given `update`, starts with those rows and sets that."""

    rows: int
    columns: str = ORDERS
    row: str = ORDER
    update: str = ""
    identity: str = "DEFAULT"
    rows_per_transaction: int = 1000
    table_count: int = 1
    most_keys: int | None = None
    """With more updates than this, they go over the same rows again, which spares filling a large table."""
    preparation: str = ""
    """SQL that makes what `row` reads."""
    peers_share: float = 1
    """A peer that is several times slower reads only this last part of a backlog."""

    @property
    def tables(self) -> Sequence[str]:
        return [f"t{number}" for number in range(self.table_count)]

    @property
    def partitions(self) -> int:
        return 3 if self.table_count == 1 else 1

    def key_count(self, changes: int) -> int | None:
        """How many distinct keys there are among so many consecutive changes, if that is known."""
        return min(changes, self.most_keys or changes)

    def whole(self, changes: int) -> int:
        """The nearest number of changes, up to this one, after which its writing can stop."""
        return changes

    def create(self, db: Database) -> None:
        with db.connect() as connection:
            for table in self.tables:
                connection.execute(f"CREATE TABLE {table} {self.columns}")
                connection.execute(f"ALTER TABLE {table} REPLICA IDENTITY {self.identity}")
            connection.execute(f"{self.preparation}; CREATE PUBLICATION app FOR ALL TABLES")
        if self.update:
            self.fill(db)

    def fill(self, db: Database) -> None:
        self._loop(db, self._insert(), 0, self.key_count(self.rows), min(1000, self._share()))

    def change(self, db: Database, after: int, last: int) -> None:
        ids = f"ARRAY(SELECT (n - 1) % {self.key_count(self.rows)} + 1 FROM generate_series(low, high) n)"
        update = f"UPDATE {{table}} SET {self.update} WHERE id = ANY({ids})"
        size = min(self.rows_per_transaction, self._share())
        self._loop(db, update if self.update else self._insert(), after, last, size)

    def _share(self) -> int:
        """Few enough rows for the first tenth of them to reach every table."""
        return max(1, self.rows // 10 // self.table_count)

    def _insert(self) -> str:
        return f"INSERT INTO {{table}} SELECT {self.row} FROM generate_series(low, high) n"

    def _loop(self, db: Database, statement: str, after: int, last: int, size: int) -> None:
        """One transaction for each `size` rows, on the tables in turn."""
        if self.table_count == 1:
            step = statement.replace("{table}", "t0")
        else:
            dynamic = statement.replace("(low, high)", "($1, $2)")
            table = f"'t' || low / {size} % {self.table_count}"
            step = f"EXECUTE replace($s${dynamic}$s$, '{{table}}', {table}) USING low, high"
        db.execute(f"""
            DO $do$ DECLARE high int; BEGIN
                SET plan_cache_mode = force_generic_plan;
                FOR low IN {after + 1}..{last} BY {size} LOOP
                    high := least(low + {size - 1}, {last});
                    {step};
                    COMMIT;
                END LOOP;
            END $do$""")


class Pgbench(Workload):
    """pgbench's own transactions, after TPC-B. Each updates three tables and inserts into a keyless one."""

    tables = tuple(f"pgbench_{name}" for name in ("accounts", "branches", "tellers", "history"))
    partitions = 1

    def key_count(self, changes: int) -> None:
        """pgbench chooses its rows at random."""

    def whole(self, changes: int) -> int:
        return changes - changes % _PGBENCH_ROUND

    def create(self, db: Database) -> None:
        db.server.run("pgbench", "--initialize", "--scale=10", "--init-steps=dtGvp", db.url)
        db.execute("ALTER TABLE pgbench_history REPLICA IDENTITY FULL; CREATE PUBLICATION app FOR ALL TABLES")

    def change(self, db: Database, after: int, last: int) -> None:
        if rounds := (last - after) // _PGBENCH_ROUND:
            options = [f"--client={_PGBENCH_CLIENTS}", "--jobs=2", f"--transactions={rounds}"]
            db.server.run("pgbench", "--no-vacuum", "--protocol=prepared", *options, db.url)


# Each is large enough for walferry to be timed for ten seconds where it streams 200,000 orders a second.
STREAM = Workload(2_400_000)
COPY = Workload(3_600_000)
TOAST_UPDATES = Workload(
    60_000, "(id bigint PRIMARY KEY, qty int, body text)", f"n, 0, {_noise(2500)}", update="qty = qty + 1"
)
_WITH_ROOM = "WITH (fillfactor = 45)"  # for each update to stay on its page
TOAST_AGAIN_AND_AGAIN = replace(
    TOAST_UPDATES, rows=3_200_000, columns=f"{TOAST_UPDATES.columns} {_WITH_ROOM}", most_keys=30_000
)
SHAPES = {
    "one-row-transactions": Workload(1_100_000, rows_per_transaction=1, peers_share=0.5),
    "full-updates": Workload(
        1_900_000,
        f"{ORDERS} {_WITH_ROOM}",
        update="qty = qty + 1",
        identity="FULL",
        most_keys=100_000,
        peers_share=0.3,
    ),
    "100-columns": Workload(
        900_000, f"({_HUNDRED_COLUMNS}, PRIMARY KEY (c0))", ", ".join([_TEN_VALUES] * 10), peers_share=0.25
    ),
    "10kb-rows": Workload(
        180_000,
        "(id bigint PRIMARY KEY, body jsonb)",
        f"n, (SELECT body FROM documents WHERE number = n % {_DOCUMENT_COUNT})",
        preparation=_DOCUMENTS,
    ),
    "1000-tables": Workload(2_200_000, rows_per_transaction=50, table_count=1000),
    "pgbench": Pgbench(1_500_000, peers_share=0.5),
}
