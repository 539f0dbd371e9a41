"""`walferry status`."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.copies import as_json, create, ids, request
from tests.support.postgres import MAJOR
from tests.support.waiting import wait_until
from walferry.replication import ReplicationConnection, pgoutput_options


def test_a_pipeline_that_never_ran_is_said_to_have_no_checkpoint(pipeline):
    done = pipeline.command("status")
    assert done.returncode == 2
    assert f"pipeline {pipeline.name} has no checkpoint" in done.stderr


@pytest.mark.extended
def test_status_follows_a_pipeline_from_stopped_to_drained_to_a_gap(pipeline, db):
    create(db, "t", 1000)
    pipeline.publish()
    assert pipeline.start().stop() == 0
    db.execute("UPDATE t SET n = 1")
    request(pipeline, "t")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(pipeline.command, "status", "--wait-drained", "--json")
        lines = [" ".join(line.split()) for line in pipeline.command("status").stdout.splitlines()]
        kind = " (a failover slot)" if MAJOR >= 17 else ""
        assert f"Slot {pipeline.slot}{kind}, idle: no daemon is streaming" in lines
        assert "held (reserved)" in "\n".join(lines)
        assert "Requests 1 not yet taken by the daemon" in lines
        assert re.fullmatch(rf"public.t {pipeline.topic('t')} [\d-]+ \d\d:\d\dZ waiting", lines[-1])
        assert not waiting.done()
        daemon = pipeline.launch(snapshot_rows_per_second=1000)
        found = as_json(waiting.result())
    records = pipeline.records("t")
    assert (len(ids(records, "u")), len(ids(records, "r"))) == (1000, 2000)
    assert (found["name"], found["gap"], found["requests_waiting"]) == (pipeline.name, None, 0)
    assert (found["slot"]["active"], found["slot"]["wal_status"]) == (True, "reserved")
    assert [(table["table"], table["state"]) for table in found["tables"]] == [("public.t", "streaming")]

    assert daemon.stop() == 0
    free = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE NOT active"
    wait_until(lambda: db.rows(f"{free} AND slot_name = %s", [pipeline.slot]), "the slot to be free")
    found = as_json(pipeline.command("status", "--wait-drained", "--json"), 3)
    assert found["slot"] is None
    assert "walferry reset" in found["gap"]


def test_before_a_handover_status_names_the_process_that_holds_the_slot(pipeline):
    with ReplicationConnection.connect(pipeline.db.url) as other:
        other.create_logical_slot(pipeline.slot, snapshot="nothing")
        other.start_logical(pipeline.slot, options=pgoutput_options("theirs"))

        done = pipeline.command("status")

        assert done.returncode == 2
        assert f"in use by server process {other.connection.info.backend_pid}" in done.stderr
