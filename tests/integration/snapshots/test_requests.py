"""`walferry snapshot`, and the requests that it sends."""

import pytest

from tests.support.copies import (
    as_json,
    await_copying,
    awaiting,
    create,
    events,
    ids,
    new_records,
    produce,
    publish,
    request,
)

NOT_ONE_EXPRESSION = [
    "true; DELETE FROM {t}",
    "true) TO STDOUT; COMMIT; DELETE FROM {t}; COPY (SELECT 1 WHERE (true",
    "true) UNION ALL SELECT * FROM {t}_secret WHERE (true",
    "true UNION ALL SELECT FROM {t}_secret",
    "false) OR (true",
    "true;",
    "true ORDER BY 1",
    "true /* unfinished",
    "v = 'unfinished",
    "true\0) OR (true",
    "id = $1",
    "id",
    "no_such_column",
    "-- nothing",
    "",
]


def refusals_of(live, *messages):
    before = len(live.daemon.logs("refused a request"))
    produce(live, f"{live.name}.walferry-requests", *((None, message) for message in messages))
    live.daemon.wait_until(
        lambda: len(live.daemon.logs("refused a request")) == before + len(messages), "the refusals"
    )
    return [entry["why"] for entry in live.daemon.logs("refused a request")[before:]]


def test_wait_returns_once_the_table_is_copied_and_swept(live, t):
    ghost = {"op": "c", "after": {"id": 999}}
    produce(live, live.topic(t), ({"id": 999}, ghost))
    with new_records(live, t) as records:
        done = live.command("snapshot", t.upper(), "--wait")
    assert (done.returncode, done.stdout, done.stderr) == (0, f"Copied public.{t}.\n", "")
    assert ids(records, "r") == list(range(1, 101))
    assert ids(records, "d") == [999]


def test_where_copies_only_the_matching_rows_that_the_publication_sends(live, name):
    create(live.db, name, 100)
    publish(live, name, "WHERE (id <= 50)")
    where = "id % 20 = 0 OR v IN ('{a}', '%s', ');') OR id = 7 -- and a comment"
    with new_records(live, name) as records:
        assert live.command("snapshot", name, "--where", where, "--wait").returncode == 0
    assert sorted((record.op, record.key["id"]) for record in records) == [("r", 7), ("r", 20), ("r", 40)]


def test_the_daemon_refuses_a_where_that_is_not_one_expression(live, t):
    create(live.db, f"{t}_secret", 1)
    with new_records(live, t) as records:
        texts = [text.format(t=t) for text in NOT_ONE_EXPRESSION]
        whys = refusals_of(live, *({"action": "copy", "tables": [t], "where": text} for text in texts))
        live.drain()
    assert all(why.startswith(f"--where does not fit public.{t}") for why in whys)
    assert records == []
    assert live.db.value(f"SELECT count(*) FROM {t}") == 100


def test_bad_requests_written_to_the_topic_are_refused_and_the_stream_goes_on(live, t):
    create(live.db, f"{t}_keyless", 1, key=False)
    publish(live, f"{t}_keyless")
    whys = refusals_of(
        live,
        b"\xff not JSON",
        None,
        b"[" * 100_000,
        {"action": "explode", "tables": [t]},
        {"action": "copy", "tables": ["pg_catalog.pg_authid"]},
        {"action": "copy", "tables": [t], "where": "true OR " * 20_000 + "true"},
        {"action": "copy", "tables": [f"{t}_keyless"], "where": "true"},
        {"action": "repair", "tables": [f"{t}_keyless"]},
    )
    expected = [*["no request"] * 4, "not among those", "longer than", "has no key", "has no key"]
    assert [part for part, why in zip(expected, whys, strict=True) if part not in why] == []
    live.db.execute(f"UPDATE {t} SET n = 1")
    live.assert_mirrors(t)
    assert not live.daemon.logs("retrying")


def test_the_command_refuses_a_bad_request_before_sending_it(live, t):
    requests = f"{live.name}.walferry-requests"
    before = live.kafka.end_offsets(requests)
    done = live.command("snapshot", t, "--where", f"true; DROP TABLE {t}")
    assert done.returncode == 2
    assert "one boolean expression" in done.stderr
    assert live.kafka.end_offsets(requests) == before


def test_a_where_that_fails_at_a_row_ends_that_copy_and_shows_no_value(live, t):
    done = live.command("snapshot", t, "--where", "v::int > 0", "--wait")
    assert done.returncode == 2
    assert "InvalidTextRepresentation" in done.stderr
    assert live.db.value(f"SELECT v FROM {t} WHERE id = 1") not in done.stderr + live.daemon.output
    live.db.execute(f"UPDATE {t} SET n = 1")
    live.assert_mirrors(t)
    assert len(events(live, "a requested copy was given up", t)) == 1


@pytest.mark.parametrize(
    ("where", "error"),
    [("nextval('{t}_numbers') > 0", "ReadOnlySqlTransaction"), ("currval('{t}_numbers') > 0", "55000")],
)
def test_a_where_can_neither_write_nor_make_the_daemon_start_over(live, t, where, error):
    live.db.execute(f"CREATE SEQUENCE {t}_numbers")
    with awaiting(live, "given up", t):
        request(live, t, where=where.format(t=t))
    assert error in events(live, "given up", t)[0]["why"]
    assert not live.daemon.logs("retrying")


def test_a_failed_where_does_not_call_off_the_sweep_of_a_truncate(live, t):
    with live.db.connect(autocommit=False) as writer:
        live.db.execute(f"TRUNCATE {t}; INSERT INTO {t} VALUES (1, 0, 'one')")
        writer.execute(f"UPDATE {t} SET n = 1")
        with awaiting(live, "given up", t):
            request(live, t, where="1 / (id - 1) = 0")
            writer.commit()
    live.assert_mirrors(t)


@pytest.mark.extended
def test_a_request_outlives_restarts_until_it_is_cancelled(pipeline, db):
    create(db, "t", 20_000)
    pipeline.publish()
    pipeline.configure(snapshot="never", snapshot_rows_per_second=300)
    assert pipeline.start().stop() == 0
    assert "Asked the daemon to copy public.t" in pipeline.command("snapshot", "t").stdout
    assert as_json(pipeline.command("status", "--json"))["requests_waiting"] == 1

    daemon = pipeline.start()
    daemon.wait_until(lambda: daemon.metric("walferry_records_total", op="r"), "the first rows")
    daemon.kill()
    daemon = pipeline.start()
    await_copying(pipeline, "t")
    [why] = refusals_of(pipeline, {"action": "copy", "tables": ["t"], "where": "id = 1"})
    assert "is being copied whole" in why

    assert pipeline.command("snapshot", "t", "--cancel", "--wait").returncode == 0
    pipeline.drain()
    copied = ids(pipeline.records("t"), "r")
    assert copied == list(range(1, len(copied) + 1))
    assert len(copied) < 20_000
    assert pipeline.command("snapshot", "t", "--where", "ctid = '(0,1)'", "--wait").returncode == 0
    assert "incomplete: cancelled" in pipeline.command("status").stdout
    assert "walferry_snapshot_progress_ratio{" not in daemon.get("/metrics").text
