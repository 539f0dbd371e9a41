"""The status page in a real browser, over figures that each test sets."""

import re
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect

from tests.page.staging import StagedDaemon, await_text, table
from tests.support.proxy import Proxy
from walferry.errors import GapError
from walferry.fixes import Command, Fix, table_command
from walferry.health.facts import Silence

pytestmark = pytest.mark.extended

MARKUP = "<img src=x onerror=alert(1)>"
DISCARD = "walferry pause --discard public.orders"
# The lowest contrast between any visible text and the nearest background behind it, by WCAG's formula.
LOWEST_CONTRAST = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const light = (colour) => {
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data]
            .map((part) => ((part / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (node) => {
        const colour = getComputedStyle(node).backgroundColor;
        return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
    };
    const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
    const ratios = [...document.body.querySelectorAll("*")]
        .filter((node) => node.checkVisibility() && hasText(node))
        .map((node) => light(getComputedStyle(node).color) / light(behind(node)));
    return [Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio))), light(behind(document.body))];
}"""


@pytest.fixture
def daemon():
    with closing(StagedDaemon()) as staged:
        yield staged


def names(page):
    return page.get_by_role("rowheader")


def add_every_kind_of_table(daemon):
    daemon.set_tables(
        table("accounts"),
        table("big", "copying", progress=0.625, detail="a column was added, so it is being copied"),
        table(
            "logs",
            "stale",
            detail="a column was retyped",
            fix=Fix("run ", table_command("snapshot", "public.logs")),
        ),
        table("a_very_long_name_" * 4),
    )
    daemon.pause_for_a_fault("orders")


def test_a_healthy_pipeline_shows_its_plots_its_slot_and_each_tables_topic_and_rate(daemon, visit):
    page = visit(daemon.url)

    expect(page.locator("#findings")).to_have_text("All is wellAll 3 tables are streaming.")
    expect(page).to_have_title("All is well · shop")
    expect(page.get_by_role("img", name="Lag over the last 10 min, with a peak of 2.5 s")).to_be_visible()
    expect(page.get_by_role("img", name=re.compile("Rate over the last 10 min.* 4,1"))).to_be_visible()
    assert page.locator("#rate .line").get_attribute("d").count("L") > 250
    expect(page.locator("#slot")).to_contain_text("19.7 GB left of 20 GB")
    orders = page.get_by_role("row").filter(has_text="public.orders").get_by_role("cell")
    expect(orders).to_have_text(["streaming", "shop.public.orders", "never", re.compile(r"^7\d\d$")])


def test_a_fault_appears_by_itself_with_its_cause_and_troubled_tables_come_first(daemon, visit):
    page = visit(daemon.url)
    await_text(page, "#findings", "All is well")

    add_every_kind_of_table(daemon)

    await_text(page, "#findings", "A fault has paused public.orders, while 4 tables go on")
    expect(page.locator("#findings")).to_contain_text("has 3145882 bytes")
    expect(page.locator("#findings code")).to_have_text(
        [re.compile("^kafka-configs.sh"), DISCARD, "walferry snapshot public.logs"]
    )
    expect(page.locator("#findings .command:has(.lossy) code")).to_have_text([DISCARD])
    assert names(page).all_inner_texts()[:3] == ["public.orders", "public.logs", "public.big"]
    expect(page.locator("tbody").first).to_contain_text("It holds 2.4 GB of WAL.")
    expect(page.locator("tbody").nth(2)).to_contain_text("62%")


def test_the_keyboard_alone_copies_a_command_and_searches_and_a_refresh_keeps_the_focus(daemon, visit):
    add_every_kind_of_table(daemon)
    page = visit(daemon.url)
    await_text(page, "#findings", "paused")

    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    daemon.set_slot(2_700_000_000, 17_300_000_000, lag_bytes=7_000_000)
    await_text(page, "#lag", "7 MB")
    expect(page.locator(":focus")).to_have_accessible_name(f"Copy {DISCARD}")
    page.keyboard.press("Enter")
    page.keyboard.press("/")
    page.keyboard.press("Control+V")
    expect(page.get_by_role("searchbox")).to_have_value(DISCARD)
    expect(page.locator("#count")).to_have_text("No table matches.")

    page.keyboard.press("Escape")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Space")
    expect(page.locator(":focus")).to_have_text("Streaming 2")
    expect(names(page)).to_have_count(2)


def test_five_thousand_tables_are_all_searched_though_few_are_drawn(daemon, visit):
    daemon.set_tables(*(table(f"tenant_{n:04}") for n in range(4998)), table("orders"), table("z", "stale"))
    page = visit(daemon.url)

    await_text(page, "#count", "Showing 100 of 5,000 tables")
    expect(names(page)).to_have_count(100)
    expect(names(page).first).to_have_text("public.z")
    page.get_by_role("button", name="Show more").click()
    expect(names(page)).to_have_count(500)

    page.get_by_role("searchbox").fill("SHOP 4997")
    expect(names(page)).to_have_text(["public.tenant_4997"])


def test_the_busiest_tables_can_be_put_first_after_the_troubled_ones(daemon, visit):
    daemon.set_tables(*daemon.observations.tables.values(), table("z", "stale"))
    page = visit(daemon.url)

    page.get_by_role("button", name="Records/s").click()

    expect(names(page)).to_have_text(["public.z", "public.orders", "public.payments", "public.customers"])


def test_it_says_when_the_daemon_hangs_or_is_gone_and_recovers_by_itself(daemon, visit, cleanup):
    proxy = cleanup.enter_context(Proxy(daemon.port))
    page = visit(f"http://127.0.0.1:{proxy.port}")
    await_text(page, "#findings", "All is well")

    proxy.stall()
    await_text(page, "[role=alert]", "no answer in time")
    expect(page.get_by_text("All is well")).to_be_hidden()
    expect(page).to_have_title("Not answering · shop")
    expect(names(page)).to_have_count(3)

    proxy.resume()
    await_text(page, "#findings", "All is well")
    expect(page.get_by_role("alert")).to_be_hidden()

    page.context.set_offline(True)
    await_text(page, "[role=alert]", "no connection")


def test_a_stall_shows_no_green_table_and_no_old_figure_and_links_to_its_entry(daemon, visit):
    page = visit(daemon.url)
    await_text(page, "#findings", "All is well")

    daemon.facts = {"silences": [Silence("Kafka does not answer", 9)], "unsampled_seconds": 9}

    await_text(page, "#findings", "Kafka does not answer")
    expect(page.locator("tbody .badge")).to_have_text(["waiting"] * 3)
    expect(page.locator("#lag .value, #slot .value")).to_have_text(["Unknown", "Unknown"])
    page.get_by_role("link", name="stall", exact=True).click()
    expect(page.locator("tr:target")).to_contain_text("A server has been silent")


def test_markup_in_a_name_or_an_error_stays_text(daemon, visit):
    texts = {"detail": MARKUP, "reason": MARKUP, "fix": Fix(MARKUP, Command(MARKUP))}
    daemon.set_tables(table(MARKUP, "paused", **texts), table(f"</script>{MARKUP}"))
    daemon.observations.enter("blocked", GapError(MARKUP, why=MARKUP, fix=texts["fix"]))

    page = visit(daemon.url)

    expect(names(page)).to_have_text([f"public.{MARKUP}", f"public.</script>{MARKUP}"])
    expect(page.locator("#findings code").first).to_have_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)


@pytest.mark.parametrize("path", ["/ops/cdc", "/ops/cdc/?from=pager#top"])
def test_behind_a_prefix_it_only_reads_and_asks_for_nothing_outside_it(daemon, visit, cleanup, path):
    class StripsThePrefix(BaseHTTPRequestHandler):
        def do_GET(self):
            inner = "/" + self.path.removeprefix("/ops/cdc").removeprefix("/")
            answer = httpx.get(daemon.url + inner, trust_env=False, verify=False)
            self.send_response(answer.status_code)
            for name in ("Content-Type", "Content-Security-Policy"):
                self.send_header(name, answer.headers[name])
            self.end_headers()
            self.wfile.write(answer.content)

    server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), StripsThePrefix))
    threading.Thread(target=server.serve_forever, args=[0.05]).start()
    cleanup.callback(server.shutdown)
    origin, page, requests = f"http://127.0.0.1:{server.server_port}", visit("about:blank"), set()
    page.on("request", lambda each: requests.add((each.method, each.url)))

    page.goto(origin + path)

    expect(names(page)).to_have_count(3)
    paths = (path.partition("#")[0], "/ops/cdc/page/overview", "/ops/cdc/page/tables")
    assert requests == {("GET", origin + each) for each in paths}
    expect(page.get_by_role("link", name="metrics")).to_have_attribute("href", f"{origin}/ops/cdc/metrics")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_on_a_small_phone_nothing_overflows_and_all_text_is_legible(daemon, visit, scheme):
    add_every_kind_of_table(daemon)

    page = visit(daemon.url, viewport={"width": 320, "height": 640}, is_mobile=True, color_scheme=scheme)

    expect(names(page)).to_have_count(5)
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    contrast, background = page.evaluate(LOWEST_CONTRAST)
    assert contrast >= 4.5
    assert (background > 0.5) == (scheme == "light")
    expect(page.get_by_role("button", name="Find a table")).to_be_in_viewport()
    page.get_by_role("button", name="Find a table").click()
    expect(page.get_by_role("searchbox")).to_be_in_viewport()
    expect(page.get_by_role("searchbox")).to_be_focused()
