"""Passes Triton's metrics on. Its own port needs no secret and crashes on a large upload, so that stays on loopback."""

import http.client
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

MAX_CONNECTIONS = 32  # More would take descriptors from the gateway, which runs in the same process.
_SECONDS = 10


class _Relay(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, triton: str) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.triton = listener, triton
        self._open: list[socket.socket] = []
        self._lock = threading.Lock()

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._lock:
            self._open = [*(each for each in self._open if each.fileno() >= 0), request]
            if len(self._open) > MAX_CONNECTIONS:  # The oldest goes, so that idle callers cannot keep a scraper out.
                with suppress(OSError):
                    self._open.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            super().shutdown_request(request)


class _Handler(BaseHTTPRequestHandler):
    """It answers one GET on each connection, and never reads a body."""

    server: _Relay
    timeout = _SECONDS

    def handle(self) -> None:
        with suppress(OSError):  # The caller has gone.
            super().handle()

    def do_GET(self) -> None:
        if self.path.partition("?")[0].rstrip("/") != "/metrics":
            self.send_error(404, explain="The metrics are at /metrics")
            return
        try:
            with closing(http.client.HTTPConnection(self.server.triton, timeout=_SECONDS)) as connection:
                connection.request("GET", "/metrics")
                body = (answer := connection.getresponse()).read()
        except (OSError, http.client.HTTPException):
            self.send_error(503, explain="Triton is loading or stopping")
            return
        self.send_response(answer.status)
        self.send_header("Content-Type", answer.getheader("Content-Type", "text/plain"))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def relaying_metrics(listener: socket.socket, triton: str) -> Iterator[None]:
    """`triton` is the HOST:PORT of Triton's own metrics. The listener is closed afterwards."""
    with _Relay(listener, triton) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            relay.shutdown()
