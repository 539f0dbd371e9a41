"""The daemon's real HTTP routes over figures that a test sets, and a real browser to look at them."""

import math
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from playwright.sync_api import Browser, Page, sync_playwright

from tests.support.ports import free_port
from tests.support.waiting import wait_until
from walferry.errors import UnpublishableError
from walferry.fixes import Fix, discard
from walferry.health.assessment import assess
from walferry.health.facts import SlotFacts, SourceSample, TableStatus
from walferry.metrics import Counters
from walferry.pipeline.core.observations import Observations
from walferry.records.plans.oversize import oversize_fix
from walferry.service.http import serve
from walferry.service.measurements import History
from walferry.service.routes import Routes
from walferry.settings import ServiceSettings, load

WAL_END = 90_000_000_000
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@contextmanager
def chromium() -> Iterator[Browser]:
    program = shutil.which("chromium")
    assert program, "install the Debian packages in .ci/packages.txt"
    with sync_playwright() as playwright:
        arguments = [*_OFFLINE, "--no-first-run", "--disable-gpu"]
        yield playwright.chromium.launch(executable_path=program, args=arguments)


def table(name, state="streaming", **more):
    return TableStatus(f"public.{name}", f"shop.public.{name}", state, **more)


class StagedDaemon:
    """It starts as a healthy pipeline, with ten minutes behind it. It connects to no server."""

    def __init__(self) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        settings = load(
            {"WALFERRY_HTTP_HOST": "127.0.0.1", "WALFERRY_HTTP_PORT": str(self.port)}, ServiceSettings
        )
        self.observations = Observations(Counters(table_label=True))
        self.facts = {}
        """Those that a real daemon takes from its monitor and its watchdog."""
        self.history = History()
        self.set_slot(310_000_000, 19_690_000_000)
        self.observations.enter("streaming")
        self.set_tables(
            table("customers", last_equal_at=time.time()), table("orders", last_equal_at=0), table("payments")
        )
        self._live_through(600)
        self._server = serve(settings, Routes("shop", self._health, self.observations.counters, self.history))

    def _health(self):
        return assess(replace(self.observations.facts(), **self.facts))

    def set_slot(self, retained: int, safe: int, lag_bytes: int = 48_000) -> None:
        slot = SlotFacts(WAL_END - lag_bytes, WAL_END - retained, safe)
        self.facts["sample"] = SourceSample(WAL_END, slot, lag_seconds=0)

    def close(self) -> None:
        self._server.socket.shutdown(socket.SHUT_RDWR)  # which wakes its thread
        self._server.shutdown()
        self._server.server_close()

    def set_tables(self, *tables: TableStatus) -> None:
        self.observations.note_tables(dict.fromkeys(self.observations.tables) | dict(enumerate(tables)), [])

    def pause_for_a_fault(self, name: str) -> None:
        error = UnpublishableError(
            f"a record of table public.{name} has 3145882 bytes, and the limit for its topic is 1048388",
            why="Skipping it would lose the change.",
            fix=Fix(
                oversize_fix(f"shop.public.{name}", 3145882),
                ". walferry then catches the table up. To give up its history instead, run ",
                discard(f"public.{name}"),
            ),
            reason="oversize",
            table=f"public.{name}",
        )
        fault = {"detail": error.what, "reason": error.reason, "fix": error.fix}
        paused = table(name, "paused", paused_lsn=WAL_END - 2_400_000_000, **fault)
        self.set_tables(
            *(each for each in self.observations.tables.values() if each.table != paused.table), paused
        )
        self.set_slot(2_700_000_000, 17_300_000_000)
        self.observations.note_tables({}, [error])

    def _live_through(self, seconds: int) -> None:
        total = 0
        for age in range(seconds, -1, -2):
            burst = math.exp(-(((age - 220) / 25) ** 2))
            total += round(2400 + 500 * math.sin(age / 37) + 250 * math.sin(age / 5) + 6000 * burst)
            counts = {"public.orders": total * 6 // 10, "public.payments": total * 3 // 10}
            counts["public.customers"] = total // 10
            self.history.add(time.monotonic() - age, 2.5 * burst, total, counts)


def await_text(page: Page, selector: str, text: str) -> None:
    """Winds the page's clock on, so that no test waits for a refresh."""

    def is_shown() -> bool:
        if page.locator(selector).filter(has_text=text, visible=True).count():
            return True
        page.clock.run_for(500)
        return False

    wait_until(is_shown, f"{text!r} in {selector}")
