"""What many small tables cost in exchanges with PostgreSQL, each of which a distant server makes dear."""

import pytest

from tests.support.copies import events, produce
from tests.support.proxy import Proxy

TABLES = [f"t{number}" for number in range(40)]


class CountingProxy(Proxy):
    """It counts the commands that name a table, and the connections."""

    connections = commands = 0

    def converse(self, client, server):
        self.connections += 1
        super().converse(client, server)

    def arrivals(self, source, sink):
        for data in super().arrivals(source, sink):
            self.commands += b'"public"."t' in data
            yield data


@pytest.mark.extended
def test_small_tables_are_copied_and_checked_with_one_command_each_and_a_difference_is_still_found(
    pipeline, db, cleanup
):
    for table in TABLES:
        db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY); INSERT INTO {table} VALUES (1)")
    proxy = cleanup.enter_context(CountingProxy(db.server.port))
    pipeline.configure(postgres_url=db.url.replace(f":{db.server.port}/", f":{proxy.port}/"))
    pipeline.publish()
    pipeline.start()
    pipeline.drain()
    assert pipeline.daemon.stop() == 0
    assert 0 < proxy.commands < 1.5 * len(TABLES)
    produce(pipeline, pipeline.topic("t7"), ({"id": 1}, None))
    proxy.connections = 0

    budget_for_one_round = f"{32 * (len(TABLES) + 1)}Ki"
    daemon = pipeline.start(verify_every_seconds=0.1, verify_bytes_per_day=budget_for_one_round)
    daemon.wait_until(lambda: events(pipeline, "a topic differs", "t7"), "the difference")

    equal = {entry["table"] for entry in daemon.logs("a topic equals its table")}
    assert equal >= {f"public.{table}" for table in TABLES} - {"public.t7"}
    assert proxy.connections < len(TABLES) / 2
