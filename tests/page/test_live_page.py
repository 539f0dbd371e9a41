"""The status page of a real daemon, through a table's fault and its cure."""

import pytest
from playwright.sync_api import expect

from tests.page.staging import await_text
from tests.support.pauses import insert_large, set_limit
from tests.support.pipelines import publish_t
from tests.support.waiting import wait_until

pytestmark = pytest.mark.extended

MARKUP = "<img src=x onerror=alert(1)>"
PASSWORD = "never-on-a-page"


def test_it_follows_a_fault_from_its_cause_to_its_cure_and_shows_no_secret(pipeline, db, visit):
    db.execute(f'CREATE TABLE "{MARKUP}" (id int PRIMARY KEY)')
    publish_t(pipeline)
    db.execute(f'ALTER PUBLICATION {pipeline.name} ADD TABLE "{MARKUP}"')
    daemon = pipeline.start(postgres_password=PASSWORD, hash_key=PASSWORD)
    page = visit(daemon.url)
    await_text(page, "#findings", "All 2 tables are streaming.")
    expect(page.get_by_role("rowheader").first).to_contain_text(MARKUP)
    expect(page.locator("#slot")).to_contain_text("No limit")

    insert_large(pipeline, 100, 8.5)

    await_text(page, "#findings", "A fault has paused public.t, while 1 table goes on")
    expect(page.locator("#findings code").last).to_have_text("walferry pause --discard public.t")
    # The stream may have passed the large row's own WAL before its commit, so only later WAL surely counts.
    db.execute("CREATE TABLE unpublished AS SELECT generate_series(1, 50000)")
    wait_until(lambda: daemon.metric("walferry_paused_held_bytes") > 1_000_000, "the held WAL to be measured")
    status = daemon.status()
    [troubled] = status["troubled_tables"]
    assert (
        (status["table"], status["reason"])
        == (troubled["table"], troubled["reason"])
        == ("public.t", "oversize")
    )
    assert status["paused_held_bytes"] >= 1_000_000
    for route in ("/", "/status", "/page/overview", "/page/tables"):
        assert PASSWORD not in daemon.get(route).text
        assert db.value("SELECT md5('1')") not in daemon.get(route).text

    set_limit(pipeline, 10_000_000)
    await_text(page, "#findings", "All 2 tables are streaming.")
    assert daemon.metric("walferry_paused_held_bytes") == 0

    daemon.kill()
    await_text(page, "[role=alert]", "The daemon is not answering")
