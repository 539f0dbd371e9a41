"""The HTTP server that the daemon and the mirror put their routes on."""

import gzip
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Protocol

from walferry.errors import SetupError
from walferry.service.page import status_page
from walferry.settings import ServiceSettings

Response = tuple[int, str, bytes]
"""The status, the content type and the body."""

_COMPRESSED_FROM_BYTES = 64 * 1024  # a list of 5,000 tables shrinks to a tenth


class Router(Protocol):
    """Whatever answers the paths."""

    def get(self, path: str) -> Response: ...


def serve(settings: ServiceSettings, routes: Router) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        """Answers GET and HEAD."""

        timeout = 10

        def do_GET(self) -> None:
            body = self._send_headers()
            with suppress(ConnectionError):  # a probe that gave up
                self.wfile.write(body)

        def do_HEAD(self) -> None:
            self._send_headers()

        def _send_headers(self) -> bytes:
            """Returns the body that they describe."""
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
            return body

        def log_message(self, format: str, *args: Any) -> None:
            """Probes and scrapes would drown the log."""

    class Server(ThreadingHTTPServer):
        """Listens on IPv6 if the host is such an address."""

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
