"""Reads the addresses in a client's `url`, and opens a gRPC channel to one server."""

import ipaddress
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import grpc

from ..runtime.api.errors import InvalidRequest, brief

DEFAULT_URL = "127.0.0.1:8001"

_HOST_AND_PORT = re.compile(r"(grpc://|dns:///|ipv[46]:(?=.*[.:]))?(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?/?")
_UNIX_SOCKET = re.compile(r"unix(?:-abstract)?:(?!\d+$).+")  # unix:8001 is a host and a port.
_KEEPALIVE_SECONDS = 20  # The server allows pings twice as often.

Pem = str | os.PathLike[str] | bytes  # a file, or its contents


@dataclass(frozen=True)
class Target:
    """One item of a client's `url`. If its host is a name, several replicas may be behind it."""

    url: str
    host: str = ""  # A Unix socket has none.
    port: int = 0

    @property
    def is_local(self) -> bool:
        return self.host in ("", "localhost", "::1") or (_is_address(self.host) and self.host.startswith("127."))

    @property
    def needs_lookup(self) -> bool:
        """All of localhost's addresses are one server, and a proxy looks up the names behind it itself."""
        return not (self.is_local or _is_address(self.host) or _is_proxied(self.host))


def read_targets(urls: str | Sequence[str]) -> list[Target]:
    listed = urls.split(",") if isinstance(urls, str) else urls if isinstance(urls, Collection) and urls else [urls]
    return [_read_target(url) for url in listed]


def _read_target(url: object) -> Target:
    text = url.strip() if isinstance(url, str) else ""
    if _UNIX_SOCKET.fullmatch(text):
        return Target(text)
    match = _HOST_AND_PORT.fullmatch(text)
    if not match or not 0 < (port := int(match[3] or 8001)) < 2**16:
        raise InvalidRequest(f"The url is {brief(url)}, but must be the gRPC HOST:PORT, as in {DEFAULT_URL}.")
    return Target(f"{match[2]}:{port}", match[2].strip("[]"), port)


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _is_proxied(name: str) -> bool:
    """This follows gRPC, which reads only these variables, and matches an exception by the end of the name."""
    exceptions = [each.strip().lower() for each in _first_set("no_grpc_proxy", "no_proxy").split(",")]
    is_exempt = name.lower().endswith(tuple(filter(None, exceptions)))
    return bool(_first_set("grpc_proxy", "https_proxy", "http_proxy")) and not is_exempt


def _first_set(*variables: str) -> str:
    return next((os.environ[name] for name in variables if name in os.environ), "")


@dataclass(frozen=True)
class Tls:
    """`ca` signs the server's certificate; by default gRPC's public roots do. `cert` and `key` are for mutual TLS."""

    ca: Pem | None = None
    cert: Pem | None = None
    key: Pem | None = None
    server_name: str | None = None  # the name in the certificate, if it differs from the address

    def __repr__(self) -> str:
        return f"Tls(server_name={self.server_name!r}, ...)"

    def credentials(self) -> Any:
        if (self.cert is None) != (self.key is None):
            raise InvalidRequest("Mutual TLS needs both a certificate and its key. Give both, or neither.")
        return grpc.ssl_channel_credentials(_pem(self.ca), _pem(self.key), _pem(self.cert))


def _pem(source: Pem | None) -> bytes | None:
    if source is None or isinstance(source, bytes):
        return source
    try:
        data = Path(source).expanduser().read_bytes()
    except OSError as error:
        raise InvalidRequest(f"Cannot read {str(source).splitlines()[0]}: {error.strerror}. Name a PEM file.") from None
    if b"-----BEGIN" not in data:
        raise InvalidRequest(f"{source} is not in PEM format. Convert it with openssl.")
    return data[data.index(b"-----BEGIN") :]


def open_channel(api: Any, target: Target, address: str | None, tls: Tls | None) -> Any:
    """`api` is `grpc` or `grpc.aio`. If `address` is one behind the target's name, the server still gets the name."""
    options: list[tuple[str, object]] = [
        ("grpc.max_send_message_length", -1),
        ("grpc.max_receive_message_length", -1),
        # gRPC's default backoff grows to two minutes, long after a restarted server is back.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.use_local_subchannel_pool", 1),
        # These two matter only for a name that is left to gRPC, such as localhost.
        ("grpc.lb_policy_name", "round_robin"),
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
        ("grpc.keepalive_time_ms", 1000 * _KEEPALIVE_SECONDS),
        ("grpc.keepalive_timeout_ms", 1000 * _KEEPALIVE_SECONDS),
        ("grpc.http2.ping_timeout_ms", 1000 * _KEEPALIVE_SECONDS),  # Current releases time a ping by this instead.
        ("grpc.http2.max_pings_without_data", 0),
    ]
    if address or target.is_local:
        options.append(("grpc.enable_http_proxy", 0))
    if tls and tls.server_name:
        options.append(("grpc.ssl_target_name_override", tls.server_name))  # It becomes the authority too.
    elif address:
        options.append(("grpc.default_authority", target.url))
        if tls:
            options.append(("grpc.ssl_target_name_override", target.host))
    url = f"ipv{6 if '[' in address else 4}:{quote(address, safe='[]:')}" if address else target.url
    return api.secure_channel(url, tls.credentials(), options) if tls else api.insecure_channel(url, options)
