"""Through a real daemon: sweeps, `verify` and a change of the steps keep a reshaped topic right."""

import pytest

from tests.support.pipelines import shared_pipeline
from tests.support.waiting import wait_until

STEPS = """
    key extract id in public.users
    rename email=contact; drop notes
    key from city in public.visits
    skip in public.scratch
    topic from kind in public.events; route re:kind-(.*)={prefix}.$1
"""


@pytest.fixture(scope="module")
def running(postgres, kafka):
    with shared_pipeline(postgres, kafka, envelope="flat", key_format="string", transforms=STEPS) as pipeline:
        pipeline.db.execute("""
            CREATE TABLE users (id int PRIMARY KEY, email text, notes text);
            CREATE TABLE visits (id int PRIMARY KEY, city text);
            CREATE TABLE scratch (id int PRIMARY KEY);
            CREATE TABLE events (id int PRIMARY KEY, kind text);
            INSERT INTO users VALUES (1, 'ann', 'private'), (2, 'bo', NULL);
            INSERT INTO scratch VALUES (1);
            INSERT INTO events VALUES (1, 'kind-copied');
        """)
        pipeline.publish()
        pipeline.start()
        yield pipeline


def ends_as(pipeline, topic, expected):
    def held():
        pipeline.drain()
        latest = {record.raw_key: record.value for record in pipeline.kafka.read(topic)}
        return {key: value for key, value in latest.items() if value is not None}

    wait_until(lambda: held() == expected, f"{topic} to hold {expected}", 60)


def test_a_truncate_sweeps_bare_keys_and_verify_judges_what_it_can(running):
    topic = running.topic("users")
    ends_as(running, topic, {b"1": {"id": 1, "contact": "ann"}, b"2": {"id": 2, "contact": "bo"}})
    running.db.execute("TRUNCATE users; INSERT INTO users VALUES (2, 'cy', 'private')")
    ends_as(running, topic, {b"2": {"id": 2, "contact": "cy"}})

    verified = running.command("verify")
    assert verified.returncode == 0, verified.stdout + verified.stderr
    assert "gives it a key that is not unique" in " ".join(verified.stdout.split())
    assert "the key city that WALFERRY_TRANSFORMS gives public.visits" in running.daemon.output


def test_rows_go_to_the_topics_they_name_and_a_skipped_table_has_none(running):
    running.db.execute("INSERT INTO scratch VALUES (2); INSERT INTO events VALUES (2, 'kind-streamed')")
    for number, kind in enumerate(("copied", "streamed"), 1):
        expected = {b"Struct{id=%d}" % number: {"id": number, "kind": f"kind-{kind}"}}
        ends_as(running, f"{running.name}.{kind}", expected)
    assert running.topic("scratch") not in running.kafka.topics()


@pytest.mark.parametrize(
    ("step", "key", "value"),
    [
        ("rename contact=to", b"7", {"id": 7, "to": "di"}),
        ("key wrap k", b"Struct{k=7}", {"id": 7, "contact": "di"}),
    ],
)
def test_a_further_step_has_the_table_copied_again_and_its_old_keys_swept(running, step, key, value):
    running.db.execute("DELETE FROM users; INSERT INTO users VALUES (7, 'di')")
    running.drain()
    running.daemon.stop()
    running.start(transforms=f"{STEPS} {step} in public.users")
    ends_as(running, running.topic("users"), {key: value})
