"""The addresses that Triton listens on."""

import errno
import socket
from contextlib import ExitStack
from dataclasses import dataclass

from ..runtime.errors import SpecserveError

PROTOCOLS = ("grpc", "http", "metrics")


class LaunchError(SpecserveError):
    """The server could not be started, or stopped by itself."""


@dataclass(frozen=True)
class Endpoints:
    host: str = "127.0.0.1"
    grpc_port: int = 8001
    http_port: int = 8000
    metrics_port: int = 8002

    def claimed(self) -> "Endpoints":
        """Check that every port is free, and choose a free one for each that is 0."""
        asked = [getattr(self, f"{protocol}_port") for protocol in PROTOCOLS]
        if twice := [port for port in asked if port and asked.count(port) > 1]:
            raise LaunchError(f"Port {twice[0]} is given twice. gRPC, HTTP and metrics each need their own.")
        try:
            found = socket.getaddrinfo(self.host.strip("[]"), None, type=socket.SOCK_STREAM)
        except (socket.gaierror, UnicodeError) as error:
            raise LaunchError(f"--host {self.host!r} is not a known name or address ({error}).") from error
        family, *_, (address, *_) = min(found)  # IPv4 first
        with ExitStack() as held:
            ports = [
                _bind(held.enter_context(socket.socket(family)), str(address), port, protocol)
                for protocol, port in zip(PROTOCOLS, asked, strict=True)
            ]
        return Endpoints(str(address), *ports)

    def url(self, protocol: str) -> str:
        """HOST:PORT as a client on this machine would write it."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"{_bracketed(host)}:{getattr(self, f'{protocol}_port')}"

    def flags(self) -> list[str]:
        flags = []
        for protocol in PROTOCOLS:
            # gRPC joins the address and the port with a colon; the HTTP server wants a prefix.
            ipv6 = _bracketed(self.host) if protocol == "grpc" else f"ipv6:{self.host}"
            flags.append(f"--{protocol}-address={ipv6 if ':' in self.host else self.host}")
            flags.append(f"--{protocol}-port={getattr(self, f'{protocol}_port')}")
        return flags


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _bind(listener: socket.socket, address: str, port: int, protocol: str) -> int:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as Triton does
    try:
        listener.bind((address, port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise LaunchError(
                f"Port {port} on {address} is already in use. "
                f"Stop what is listening there, or pass another --{protocol}-port (0 picks a free one)."
            ) from error
        raise LaunchError(
            f"Cannot listen on {address}, port {port}: {error.strerror}. Check --host and --{protocol}-port."
        ) from error
    return int(listener.getsockname()[1])
