"""A registry that limits its rate, loses its subjects or refuses a schema, played by a local HTTP server."""

import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.wire import table
from walferry.errors import OutageError, UnpublishableError
from walferry.kafka.registry import Registry
from walferry.records import Planner
from walferry.settings.records import RecordSettings

BUSY = (429, {"message": "too many requests"})


class Scripted(BaseHTTPRequestHandler):
    """Gives the server's scripted answers in turn, and after them finds every schema under the id 7."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, self.headers["Authorization"], body))
        status, answer, *headers = self.server.script.pop(0) if self.server.script else (200, {"id": 7})
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server(request, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Scripted) as running:
        running.script, running.requests, running.sleeps = [], [], []
        # The process remembers ids by the URL, and a later test may be given the same port.
        running.url = f"http://127.0.0.1:{running.server_port}/{id(request)}-{request.node.originalname}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def attempt(server, *, check=False, **settings):
    """Does what an attempt does for one table, and returns the first record's value."""
    given = RecordSettings(format="avro", schema_registry_url=server.url, **settings)
    registry = Registry(given, sleep=server.sleeps.append)
    if check:
        registry.check()
    plan = Planner(given, "db", registry.schemas).plan(table())
    registry.register(plan)
    return plan.copied([b"1\ta\n"], 1)[0][2]


def test_a_rate_limit_is_waited_out_for_as_long_as_the_registry_asks(server):
    server.script += [BUSY, BUSY, BUSY, (*BUSY, ("Retry-After", "3"))]
    assert attempt(server).startswith(b"\0\0\0\0\7")
    assert server.sleeps == [0.25, 0.25, 0.5, 3]


def test_a_lasting_rate_limit_is_an_outage_and_the_next_attempt_asks_only_for_what_is_missing(server):
    server.script += [(200, {"id": 6}), *[(*BUSY, ("Retry-After", "3600"))] * 2]
    with pytest.raises(OutageError, match="too many requests"):
        attempt(server)
    assert server.sleeps == [30]

    server.requests.clear()
    attempt(server)
    attempt(server)
    assert [path.rpartition("/")[2] for _, path, _, _ in server.requests] == ["walferry.public.t-value"]


def test_the_ids_of_a_subject_that_the_registry_has_lost_are_forgotten(server):
    attempt(server)
    server.script += [(200, ["walferry.public.t-key"]), (404, {}), (200, {"id": 9})]
    assert attempt(server, check=True).startswith(b"\0\0\0\0\x09")


@pytest.mark.parametrize(
    ("refusal", "path", "body"),
    [
        ((409, {"message": "incompatible"}), "config", {"compatibility": "NONE"}),
        ((422, {"error_code": 42205, "message": "read-only"}), "mode", {"mode": "READWRITE"}),
    ],
)
def test_the_command_in_a_refusal_signs_in_and_lifts_that_refusal(server, monkeypatch, refusal, path, body):
    server.script += [(404, {}), refusal]
    with pytest.raises(UnpublishableError, match=r"table public\.t") as caught:
        attempt(server, schema_registry_token="secret")
    assert "secret" not in str(caught.value)

    monkeypatch.setenv("WALFERRY_SCHEMA_REGISTRY_TOKEN", "secret")
    subprocess.run(re.search("`(.*)`", caught.value.fix)[1], shell=True, check=True, capture_output=True)
    method, asked, authorization, sent = server.requests[-1]
    assert (method, authorization, json.loads(sent)) == ("PUT", "Bearer secret", body)
    assert asked.endswith(f"/{path}/walferry.public.t-key")


def test_an_invalid_schema_is_not_blamed_on_compatibility(server):
    server.script += [(404, {}), (422, {"error_code": 42201, "message": "invalid schema"})]
    with pytest.raises(UnpublishableError, match="invalid schema") as caught:
        attempt(server)
    assert "curl" not in caught.value.fix
