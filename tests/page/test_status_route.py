"""What programs read at /status."""

from contextlib import closing

import httpx

from tests.page.staging import WAL_END, StagedDaemon, table
from walferry.health.facts import Rival


def test_it_names_the_fault_and_the_wal_held_and_stays_small_among_thousands_of_paused_tables():
    with closing(StagedDaemon()) as daemon, httpx.Client(trust_env=False, verify=False) as client:
        daemon.set_tables(table("fine"), *(table(n, "paused", paused_lsn=WAL_END - n) for n in range(5000)))
        daemon.pause_for_a_fault("orders")
        answer, metrics, tables = (
            client.get(daemon.url + each) for each in ("/status", "/metrics", "/page/tables")
        )

    status = answer.json()
    assert len(answer.content) < 8000
    assert (status["state"], status["reason"], status["table"]) == ("blocked", "oversize", "public.orders")
    assert "walferry pause --discard public.orders" in status["fix"]
    assert status["tables_by_state"] == {"streaming": 1, "paused": 5001}
    assert status["paused_held_bytes"] == status["troubled_tables"][0]["held_bytes"] == 2_400_000_000
    assert "\nwalferry_paused_held_bytes 2.4e+09\n" in metrics.text
    assert len(tables.json()["tables"]) == 5002
    assert tables.num_bytes_downloaded < len(tables.content) / 5


def test_a_leader_that_becomes_a_standby_no_longer_reports_its_tables_faults():
    with closing(StagedDaemon()) as daemon, httpx.Client(trust_env=False, verify=False) as client:
        daemon.pause_for_a_fault("orders")
        daemon.observations.stand_by(Rival("leader", 7))
        status, metrics = (client.get(daemon.url + each) for each in ("/status", "/metrics"))

    assert (status.json()["troubled_tables"], status.json()["paused_held_bytes"]) == ([], 0)
    assert 'walferry_tables{state="paused"} 0.0' in metrics.text
