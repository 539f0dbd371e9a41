"""The read-only HTTP routes. None of them asks a server anything."""

import gzip
import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Protocol

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from walferry.errors import SetupError
from walferry.metrics import Metrics
from walferry.service.monitor import Monitor
from walferry.service.page import status_page
from walferry.service.reports import Json, Reports
from walferry.settings import ServiceSettings

Response = tuple[int, str, bytes]

_READY = ("snapshotting", "streaming", "standby")
_COMPRESSED_FROM_BYTES = 64 * 1024  # a list of 5,000 tables shrinks to a tenth


class Router(Protocol):
    def get(self, path: str) -> Response: ...


class Routes:
    def __init__(self, name: str, metrics: Metrics, monitor: Monitor, is_stuck: Callable[[], bool]) -> None:
        self._metrics, self._is_stuck = metrics, is_stuck
        self._reports = Reports(name, metrics, monitor, is_stuck)

    def get(self, path: str) -> Response:
        metrics = self._metrics
        match path.partition("?")[0]:
            case "/metrics":
                return 200, CONTENT_TYPE_LATEST, generate_latest(metrics.registry)
            case "/healthz":
                return _text(503, "stuck") if self._is_stuck() else _text(200, "ok")
            case "/readyz":
                state, error = metrics.state, metrics.error
                return _text(200 if state in _READY else 503, f"{state}: {error}" if error else state)
            case "/status":
                return _json(self._reports.status())
            case "/":
                return 200, "text/html; charset=utf-8", status_page().html
            case "/page/overview":
                return _json(self._reports.overview())
            case "/page/tables":
                return _json(self._reports.tables())
        return _text(404, "there are /, /metrics, /healthz, /readyz and /status")


def _json(report: Json) -> Response:
    return 200, "application/json", json.dumps(report).encode()


def _text(status: int, text: str) -> Response:
    return status, "text/plain; charset=utf-8", f"{text}\n".encode()


def serve(settings: ServiceSettings, routes: Router) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, content_type, body = routes.get(self.path)
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            if len(body) > _COMPRESSED_FROM_BYTES and "gzip" in self.headers.get("Accept-Encoding", ""):
                body = gzip.compress(body, compresslevel=1)
                self.send_header("Content-Encoding", "gzip")
            self.send_header("Content-Security-Policy", status_page().policy)
            self.send_header("X-Content-Type-Options", "nosniff")
            self.send_header("Cache-Control", "no-store")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            with suppress(ConnectionError):  # a probe that gave up
                self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """Probes and scrapes would drown the log."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in settings.http_host else socket.AF_INET

    try:
        server = Server((settings.http_host, settings.http_port), Handler)
    except OSError as error:
        raise SetupError(
            f"HTTP cannot be served on {settings.http_host} port {settings.http_port}: {error.strerror}",
            fix="set WALFERRY_HTTP_PORT or WALFERRY_HTTP_HOST",
        ) from error
    threading.Thread(target=server.serve_forever, args=(60,), name="http", daemon=True).start()
    return server
