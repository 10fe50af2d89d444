"""The addresses that a server listens on, and the relay that serves Triton's metrics on one of them."""

import errno
import http.client
import ipaddress
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from ..runtime.api.errors import SpecserveError

LOOPBACK, HTTP_PORT = "127.0.0.1", 8000
MAX_RELAY_CONNECTIONS = 32  # More would take descriptors from the gateway, which runs in the same process.
_RELAY_SECONDS = 10


class LaunchError(SpecserveError):
    """The server could not be started, or stopped by itself."""


@dataclass(frozen=True)
class Endpoints:
    host: str = LOOPBACK
    grpc_port: int = 8001
    http_port: int | None = None  # If this is None, `Security.applied_to` decides whether HTTP is served.
    metrics_port: int = 8002
    http_host: str | None = None  # by default loopback, whatever `host` is
    metrics_host: str | None = None  # by default `host`
    openai_port: int | None = None  # The gateway listens here, and not Triton.

    def claimed(self) -> "Endpoints":
        """Check that every port is free, and choose a free one for each that is 0."""
        with self.reserved() as endpoints:
            return endpoints

    @contextmanager
    def reserved(self) -> Iterator["Endpoints"]:
        """Like `claimed`, but keep the ports bound, so that Linux gives them to no program that asks for a free one.

        These sockets never listen, so Triton and the gateway, which set SO_REUSEADDR, can still bind the same ports.
        """
        asked = [self._port(protocol) for protocol in self.protocols]
        if twice := [port for port in asked if port and asked.count(port) > 1]:
            raise LaunchError(f"Port {twice[0]} is given twice. Each protocol needs its own.")
        changes: dict[str, Any] = {}
        with ExitStack() as held:
            for protocol in self.protocols:
                family, address = _resolved(self.host_of(protocol))
                listener = held.enter_context(socket.socket(family))
                changes[f"{protocol}_host" if protocol in ("http", "metrics") else "host"] = address
                changes[f"{protocol}_port"] = _bind(listener, address, self._port(protocol), protocol)
            yield replace(self, **changes)

    def host_of(self, protocol: str) -> str:
        return str(getattr(self, f"{protocol}_host", None) or (LOOPBACK if protocol == "http" else self.host))

    def is_beyond_loopback(self, protocol: str) -> bool:
        return protocol in self.protocols and not is_loopback(self.host_of(protocol))

    def url(self, protocol: str) -> str:
        """HOST:PORT as a client on this machine would write it."""
        if protocol not in self.protocols:
            raise LaunchError(f"The server has no {protocol} port. Ask for one with {protocol}_port.")
        return local_url(self.host_of(protocol), self._port(protocol))

    def flags(self) -> list[str]:
        hosts = {"grpc": self.host, "http": self.host_of("http"), "metrics": self.metrics_host or LOOPBACK}
        flags = []
        for protocol, host in hosts.items():
            if protocol not in self.protocols:
                flags.append(f"--allow-{protocol}=false")
                continue
            # gRPC joins the address and the port with a colon; the HTTP server wants a prefix.
            ipv6 = _bracketed(host) if protocol == "grpc" else f"ipv6:{host}"
            flags.append(f"--{protocol}-address={ipv6 if ':' in host else host}")
            flags.append(f"--{protocol}-port={self._port(protocol)}")
        return flags

    @property
    def protocols(self) -> list[str]:
        """The protocols that have a port."""
        return [name for name in ("grpc", "http", "metrics", "openai") if getattr(self, f"{name}_port") is not None]

    def _port(self, protocol: str) -> int:
        return int(getattr(self, f"{protocol}_port"))


def listen(host: str, port: int, protocol: str) -> socket.socket:
    family, address = _resolved(host)
    # asyncio sets TCP_NODELAY only if the protocol is named.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    with ExitStack() as stack:
        _bind(stack.enter_context(listener), address, port, protocol)
        listener.listen(2048)
        stack.pop_all()
    return listener


@contextmanager
def reserved_loopback_port() -> Iterator[int]:
    with socket.socket() as holder:
        yield _bind(holder, LOOPBACK, 0, "")


def local_url(host: str, port: int) -> str:
    return f"{_bracketed({'0.0.0.0': '127.0.0.1', '::': '::1'}.get(host, host))}:{port}"


def is_loopback(host: str) -> bool:
    """A name counts as loopback only if all of its addresses are loopback."""
    return all(ipaddress.ip_address(address).is_loopback for _, address in _addresses(host))


def _resolved(host: str) -> tuple[socket.AddressFamily, str]:
    return min(_addresses(host))  # IPv4 first


def _addresses(host: str) -> list[tuple[socket.AddressFamily, str]]:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise LaunchError(f"The host {host!r} is not a known name or address ({error}).") from error
    return [(family, str(address[0])) for family, *_, address in found]


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _bind(listener: socket.socket, address: str, port: int, protocol: str) -> int:
    flag = f"--{protocol}-port" if protocol else "--port"
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as Triton does
    try:
        listener.bind((address, port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise LaunchError(
                f"Port {port} on {address} is already in use. "
                f"Stop what is listening there, or pass another {flag} (0 picks a free one)."
            ) from error
        raise LaunchError(
            f"Cannot listen on {address}, port {port}: {error.strerror}. Check --host and {flag}."
        ) from error
    return int(listener.getsockname()[1])


@contextmanager
def relaying_metrics(listener: socket.socket, triton: str) -> Iterator[None]:
    """Serve Triton's metrics, from the HOST:PORT in `triton`, on the listener, which is closed afterwards.

    Triton's own port needs no secret and crashes on a large upload, so it must stay on loopback.
    """
    with _Relay(listener, triton) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            relay.shutdown()


class _Relay(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, triton: str) -> None:
        super().__init__(listener.getsockname(), _RelayHandler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.triton = listener, triton
        self._open: list[socket.socket] = []
        self._lock = threading.Lock()

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._lock:
            self._open = [*(each for each in self._open if each.fileno() >= 0), request]
            if len(self._open) > MAX_RELAY_CONNECTIONS:  # Drop the oldest, so that idlers cannot keep a scraper out.
                with suppress(OSError):
                    self._open.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            super().shutdown_request(request)


class _RelayHandler(BaseHTTPRequestHandler):
    """It answers one GET on each connection, and never reads a body."""

    server: _Relay
    timeout = _RELAY_SECONDS

    def handle(self) -> None:
        with suppress(OSError):  # The caller has gone.
            super().handle()

    def do_GET(self) -> None:
        if self.path.partition("?")[0].rstrip("/") != "/metrics":
            self.send_error(404, explain="The metrics are at /metrics")
            return
        try:
            with closing(http.client.HTTPConnection(self.server.triton, timeout=_RELAY_SECONDS)) as connection:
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
