"""Real migration tools, run while the application writes and the daemon follows."""

import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import sqlalchemy
from alembic import command
from alembic.config import Config

from tests.integration.migrations.fresh_copy import Topics, fresh_copy, settle
from tests.support.postgres import Postgres
from tests.support.waiting import wait_until

pytestmark = pytest.mark.extended

HERE = Path(__file__).parent
DEBIAN_BIN = Path("/usr/lib/postgresql/15/bin")
WRITES = (
    "INSERT INTO shop_order (touched) VALUES (%s)",
    "UPDATE shop_order SET touched = coalesce(touched, 0) + 1 WHERE id = %s",
    "DELETE FROM shop_order WHERE id = %s",
)


@contextmanager
def writing(db):
    """Uses only the columns that every version has. Gives a function that waits for more writes."""
    stop, written, dice = threading.Event(), [], random.Random(1)

    def write():
        with db.connect(prepare_threshold=None) as connection:
            while not stop.wait(0.005):
                written.append(connection.execute(dice.choice(WRITES), [dice.randint(1, 2000)]).rowcount)

    def await_writes():
        goal = len(written) + 20
        wait_until(lambda: len(written) >= goal or writer.done(), "the application's writes")

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            await_writes()
            yield await_writes
        finally:
            stop.set()
            writer.result()


def follow(pipeline, steps, migrate, scope="FOR ALL TABLES"):
    """Runs each step under load, as a deploy would. Gives the tables that were compared with a fresh copy."""
    pipeline.configure(topic_partitions=1)
    pipeline.publish(scope)
    daemon = pipeline.start()
    with writing(pipeline.db) as await_writes:
        for step in steps:
            migrate(step)
            await_writes()
        settle(pipeline)
    settle(pipeline)
    topics, fresh = Topics(pipeline), fresh_copy(pipeline)
    tables = [
        name for (name,) in pipeline.db.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    ]
    assert {name: topics.differences(fresh, name) for name in tables} == dict.fromkeys(tables, ([], []))
    assert daemon.metric("walferry_restarts_total") == 0
    return {name for name in tables if fresh.folded(name)}


def libpq_environment(db):
    server = {
        "PGHOST": "127.0.0.1",
        "PGPORT": str(db.server.port),
        "PGUSER": "postgres",
        "PGDATABASE": db.name,
    }
    return os.environ | server


def test_a_django_projects_migrations_are_followed(pipeline, db):
    def migrate(target):
        options = ["--settings=settings", f"--pythonpath={HERE / 'django_shop'}", *target]
        subprocess.run(
            [sys.executable, "-m", "django", "migrate", *options], env=libpq_environment(db), check=True
        )

    migrate(["shop", "0001"])
    # With no target, Django also runs its own applications' histories.
    compared = follow(pipeline, [["shop", "0002"], ["shop", "0004"], []], migrate)
    assert compared >= {"shop_order", "shop_client", "django_migrations", "django_content_type"}


def test_an_alembic_history_is_followed(pipeline, db):
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://", creator=lambda: db.connect(autocommit=False), poolclass=sqlalchemy.NullPool
    )

    def migrate(revision):
        with engine.connect() as connection:
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(HERE / "alembic_shop"))
            command.upgrade(config, revision)

    migrate("tables")
    assert follow(pipeline, ["columns", "rebuilt", "labels"], migrate) == {
        "shop_order",
        "coupon",
        "alembic_version",
    }


def test_pg_repack_has_no_row_published_again(cleanup, own_pipeline, kafka):
    """Debian builds the extension for its own server."""
    server = Postgres(15)
    server.bin = DEBIAN_BIN
    db = cleanup.enter_context(server).create_database()
    db.execute("""
        CREATE EXTENSION pg_repack; CREATE TABLE shop_order (id serial PRIMARY KEY, touched int);
        INSERT INTO shop_order (touched) SELECT 0 FROM generate_series(1, 2000)
    """)
    pipeline = own_pipeline(db, kafka)

    def repack(option):
        program = [DEBIAN_BIN / "pg_repack", "--table=shop_order", option]
        subprocess.run(program, env=libpq_environment(db), check=True)

    # PostgreSQL refuses pg_repack's updates to its own work table if a publication covers that.
    options = ["--no-order", "--order-by=touched", "--only-indexes"]
    assert follow(pipeline, options, repack, "FOR TABLES IN SCHEMA public") == {"shop_order"}
    assert pipeline.daemon.logs("comparing a table")
    assert sum(record.op == "r" for record in pipeline.records("shop_order")) == 2000
