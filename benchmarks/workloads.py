"""The tables and changes that are measured. Each changes `rows` distinct rows, once each."""

from collections.abc import Sequence
from dataclasses import dataclass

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
    "n, n * 7, 'word ' || n, n / 100.0, n % 2 = 0, now(), md5(n::text), n % 99, n / 7.0, current_date"
)
_HUNDRED_COLUMNS = ", ".join(f"c{n} {_TEN_KINDS[n % 10]}" for n in range(100))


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

    @property
    def tables(self) -> Sequence[str]:
        return [f"t{number}" for number in range(self.table_count)]

    @property
    def partitions(self) -> int:
        return 3 if self.table_count == 1 else 1

    def create(self, db: Database) -> None:
        with db.connect() as connection:
            for table in self.tables:
                connection.execute(f"CREATE TABLE {table} {self.columns}")
                connection.execute(f"ALTER TABLE {table} REPLICA IDENTITY {self.identity}")
            connection.execute("CREATE PUBLICATION app FOR ALL TABLES")
        if self.update:
            self.fill(db)

    def fill(self, db: Database) -> None:
        self._loop(db, self._insert(), 0, self.rows, min(1000, self._share()))

    def change(self, db: Database, after: int, last: int) -> None:
        update = f"UPDATE {{table}} SET {self.update} WHERE id BETWEEN low AND high"
        size = min(self.rows_per_transaction, self._share())
        self._loop(db, update if self.update else self._insert(), after, last, size)

    def _share(self) -> int:
        """Few enough rows for the first quarter of them to reach every table."""
        return max(1, self.rows // 4 // self.table_count)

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
                FOR low IN {after + 1}..{last} BY {size} LOOP
                    high := least(low + {size - 1}, {last});
                    {step};
                    COMMIT;
                END LOOP;
            END $do$""")


TOAST_UPDATES = Workload(
    60_000, "(id bigint PRIMARY KEY, qty int, body text)", f"n, 0, {_noise(2500)}", update="qty = 1"
)
SHAPES = {
    "one-row-transactions": Workload(100_000, rows_per_transaction=1),
    "full-updates": Workload(200_000, update="qty = qty + 1", identity="FULL"),
    "100-columns": Workload(60_000, f"({_HUNDRED_COLUMNS}, PRIMARY KEY (c0))", ", ".join([_TEN_VALUES] * 10)),
    "10kb-rows": Workload(50_000, "(id bigint PRIMARY KEY, body text)", f"n, {_noise(10_000)}"),
    "1000-tables": Workload(200_000, table_count=1000),
}
