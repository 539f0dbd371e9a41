"""The recipe of docs/flink.md, as a real Flink job into Apache Iceberg, judged by SELECT."""

import json
import re
from pathlib import Path

import pytest
from psycopg import sql

from tests.support.awkward_values import CASES
from tests.support.fetch import java, maven_libs
from tests.support.process import Process

pytestmark = [pytest.mark.lengthy, pytest.mark.timeout(900)]

MANUAL = Path(__file__).parents[2] / "docs" / "flink.md"
FLINK_PARTS = (
    *("clients", "table-api-java-bridge", "table-planner-loader", "table-runtime", "json"),
    *("connector-base", "connector-files"),
)
JARS = (
    *(f"org.apache.flink:flink-{part}:2.1.1" for part in FLINK_PARTS),
    "org.apache.flink:flink-connector-kafka:5.0.0-2.1",
    "org.apache.iceberg:iceberg-flink-runtime-2.1:1.11.0",
    "org.apache.hadoop:hadoop-client-api:3.4.3",
    "org.apache.hadoop:hadoop-client-runtime:3.4.3",
)
JVM = (
    *("-Xmx768m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Duser.timezone=Asia/Kolkata"),
    *("--add-opens=java.base/java.nio=ALL-UNNAMED", "--add-opens=java.base/java.util=ALL-UNNAMED"),
)
LOCAL_ONLY = """
SET 'rest.bind-address' = '127.0.0.1';
SET 'jobmanager.bind-host' = '127.0.0.1';
SET 'taskmanager.bind-host' = '127.0.0.1';
SET 'restart-strategy.type' = 'none';
"""

# Each column's type and value. Those that start with `native` are declared with --native.
COLUMNS = {name: case[:2] for name, case in CASES.items() if name != "bounded"} | {
    "op": ("text", "'d'"),
    "after": ("smallint", "-32768"),
    "it's a `name`; -- é.x": ("text", "'crème \"brûlée\" 🍮'"),
    "fraction": ("time", "'13:14:15.000123'"),
    "no_price": ("numeric(10,2)", "'NaN'"),
    "wide": ("numeric(60,10)", f"{'9' * 50}.0123456789"),
    "least": ("bigint", "-9223372036854775808"),
    "tenth": ("float4", "0.1"),
    "floats": ("float8[]", "'{{0.30000000000000004,NaN},{5e-324,1.7976931348623157e308}}'"),
    "large": ("text", "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 300) n)"),
    "native_total": ("numeric(38,2)", f"{'9' * 36}.05"),
    "native_money": ("money", "'-92233720368547758.08'"),
    "native_day": ("date", "'0200-01-01 BC'"),
    "native_local": ("timestamp", "'1969-12-31 23:59:59.000001'"),
    "native_moment": ("timestamptz", "'12000-02-29 13:14:15.123456+02'"),
    "native_numbers": ("bigint[]", "'{9007199254740993,NULL}'"),
    "native_tags": ("text[]", "'{a,NULL,\"NULL\"}'"),
}


class Lake:
    """The manual's job, and the rows that it has committed to Iceberg."""

    def __init__(self, pipeline, folder, cleanup):
        self.pipeline, self.folder, self.cleanup = pipeline, folder, cleanup
        self.libs = maven_libs("flink-iceberg", JARS)
        self.first_start, self.later_start = re.findall(r"```sql\n(.*?)```", MANUAL.read_text(), re.DOTALL)

    def build(self, table):
        declared = self.pipeline.command("flink-sql", "public.orders", "--native", "*.native_*")
        assert declared.returncode == 0, declared.stderr
        self.table, self.declarations = table, declared.stdout
        self._run(self.first_start)

    def kill_and_resume(self):
        self.job.kill()
        latest = max(self.folder.glob("checkpoints/*/chk-*/_metadata"), key=lambda each: each.stat().st_mtime)
        resuming = self.later_start.replace("file:///data/checkpoints/JOB/chk-N", latest.parent.as_uri())
        self._run(self.first_start.partition("CREATE TABLE")[0] + resuming)

    def _run(self, recipe):
        recipe = recipe.replace("file:///data", self.folder.as_uri()).replace("'1 min'", "'1 s'")
        recipe = recipe.replace("lake.shop.orders", f"lake.shop.{self.table}")
        script, self.rows_file = self.folder / "job.sql", self.folder / f"{self.table}.json"
        script.write_text(LOCAL_ONLY + self.declarations + recipe)
        program = [java(), *JVM, f"-Djava.io.tmpdir={self.folder}", "-cp", f"{self.libs}/*"]
        arguments = [script, self.folder / "lake" / "shop" / self.table, self.rows_file]
        source = Path(__file__).with_name("RunFlinkJob.java")
        self.job = Process([*program, source, *arguments], self.folder / "flink.log")
        self.cleanup.callback(self.job.kill)

    def assert_equals_source(self):
        self.pipeline.drain()
        wanted = selected(self.pipeline.db, "orders")
        try:
            self.job.wait_until(lambda: self._rows(len(wanted)) == wanted, "Iceberg to equal the table", 90)
        except TimeoutError:
            assert self._rows() == wanted

    def _rows(self, count=None):
        """PostgreSQL reads each value back into a column of the source's type."""
        rows = json.loads(self.rows_file.read_bytes()) if self.rows_file.exists() else []
        if count not in (None, len(rows)):
            return None
        db = self.pipeline.db
        db.execute("DROP TABLE IF EXISTS lake; CREATE TABLE lake (LIKE orders)")
        for row in rows:
            names = sql.SQL(", ").join(map(sql.Identifier, row))
            values = sql.SQL(", ").join(sql.Literal(as_input(name, value)) for name, value in row.items())
            db.execute(sql.SQL("INSERT INTO lake ({}) VALUES ({})").format(names, values).as_string())
        return selected(db, "lake")


def selected(db, table):
    return db.value(f"SELECT coalesce(array_agg(t::text ORDER BY id), '{{}}') FROM {table} t")


def as_input(name, value):
    """A value from Iceberg, as PostgreSQL's text. Only arrays and ISO 8601's signed years differ."""
    kind = COLUMNS.get(name, ("text",))[0]
    if value is None:
        return None
    if kind.endswith("[]"):
        elements = value if isinstance(value, list) else json.loads(value)
        text = json.dumps(elements, separators=(";" if kind == "box[]" else ",", ":"))
        return text.replace("[", "{").replace("]", "}")
    if kind.startswith(("date", "timestamp")) and (before_christ := re.fullmatch(r"-(\d+)(-.*)", value)):
        return f"{int(before_christ[1]) + 1:04}{before_christ[2]} BC"
    return value.removeprefix("+") if kind.startswith(("date", "timestamp")) else value


def insert(db, first, last):
    """Every other row has the awkward values, and the rest have NULLs."""
    values = ", ".join(f"({value})::{kind.partition(' DEFAULT')[0]}" for kind, value in COLUMNS.values())
    db.execute(f"INSERT INTO orders SELECT n, 'new', {values} FROM generate_series({first}, {last}, 2) n")
    db.execute(f"INSERT INTO orders (id) SELECT generate_series({first + 1}, {last}, 2)")


def test_the_manuals_job_keeps_an_iceberg_table_equal_to_its_source(db, pipeline, tmp_path, cleanup):
    columns = ", ".join(f'"{name}" {kind}' for name, (kind, _) in COLUMNS.items())
    db.execute(f"CREATE TABLE orders (id bigint PRIMARY KEY, state text, {columns})")
    db.execute("ALTER TABLE orders ALTER large SET STORAGE EXTERNAL")
    insert(db, 1, 20)
    pipeline.publish("FOR TABLE orders")
    pipeline.configure(topic_partitions=4)
    daemon = pipeline.start()
    lake = Lake(pipeline, tmp_path, cleanup)
    lake.build("orders")
    lake.assert_equals_source()

    db.execute("UPDATE orders SET state = 'paid' WHERE id <= 10")
    db.execute("UPDATE orders SET id = id + 100 WHERE id % 3 = 0")
    db.execute("DELETE FROM orders WHERE id IN (1, 2)")
    lake.assert_equals_source()

    db.execute("TRUNCATE orders")
    insert(db, 15, 40)
    daemon.kill()
    db.execute("UPDATE orders SET id = -id WHERE id % 5 = 0")
    pipeline.start(tombstones=False)
    lake.assert_equals_source()

    lake.kill_and_resume()
    db.execute("DELETE FROM orders WHERE id BETWEEN 16 AND 19")
    db.execute("UPDATE orders SET id = id + 100, state = 'moved' WHERE id > 30")
    lake.assert_equals_source()

    lake.job.kill()
    db.execute("ALTER TABLE orders RENAME state TO stage; ALTER TABLE orders ADD rush bool DEFAULT true")
    assert pipeline.command("status", "--wait-drained").returncode == 0
    lake.build("rebuilt")
    lake.assert_equals_source()

    lake.job.kill()
    pipeline.daemon.stop()
    db.execute("ALTER TABLE orders ALTER id TYPE float8 USING id + 0.5")
    new_topic = "public.orders={prefix}.orders-2"
    pipeline.configure(topic_routes=new_topic, envelope="flat", flat_deletes="rewrite", tombstones=False)
    pipeline.start()
    assert pipeline.command("status", "--wait-drained").returncode == 0
    lake.build("rekeyed")
    db.execute("DELETE FROM orders WHERE id < 0; UPDATE orders SET id = id * 1e20 WHERE id > 100")
    lake.assert_equals_source()

    db.execute("UPDATE orders SET native_total = 'NaN' WHERE id = 21.5")
    assert lake.job.wait_exit() == 1
    assert re.search('Failed to deserialize JSON .*"native_total":"NaN"', lake.job.output)
