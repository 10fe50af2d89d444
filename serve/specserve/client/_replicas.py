"""The servers that a client talks to, and the gRPC channel to each."""

import os
import re
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from tritonclient.grpc import service_pb2_grpc

from ..runtime.api.errors import InvalidRequest, SpecserveError, brief

DEFAULT_URL = "127.0.0.1:8001"
KEEPALIVE_SECONDS = 20  # the server allows pings twice as often

_URL = re.compile(r"(?:grpc://)?(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?/?")
_AVOID_SECONDS = 1.0

Pem = str | os.PathLike[str] | bytes  # a file, or its contents


@dataclass(frozen=True)
class Tls:
    """`ca` signs the server's certificate; by default gRPC's public roots do. `cert` and `key` are for mutual TLS."""

    ca: Pem | None = None
    cert: Pem | None = None
    key: Pem | None = None
    server_name: str | None = None  # the name in the certificate, where the address is another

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


class Replica:
    def __init__(self, url: str) -> None:
        match = _URL.fullmatch(url.strip()) if isinstance(url, str) else None
        if not match or not 0 < int(match[2] or 1) < 2**16:
            raise InvalidRequest(f"The url is {brief(url)}, but must be the gRPC HOST:PORT, as in {DEFAULT_URL}.")
        self.url = f"{match[1]}:{match[2] or 8001}"
        self.is_loopback = match[1] in ("localhost", "[::1]") or match[1].startswith("127.")
        self.channel: Any = None
        self.stub: Any = None
        self.in_flight = 0
        self.avoided_until = 0.0

    def open(self, api: Any, tls: Tls | None) -> None:
        """`api` is `grpc` or `grpc.aio`."""
        options: list[tuple[str, object]] = [
            ("grpc.max_send_message_length", -1),
            ("grpc.max_receive_message_length", -1),
            # gRPC's default backoff grows to two minutes, long after a restarted server is back.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.use_local_subchannel_pool", 1),
            # A name with several addresses, such as a headless Kubernetes Service, is several replicas.
            ("grpc.lb_policy_name", "round_robin"),
            ("grpc.dns_min_time_between_resolutions_ms", 1000),
            ("grpc.keepalive_time_ms", 1000 * KEEPALIVE_SECONDS),
            ("grpc.keepalive_timeout_ms", 1000 * KEEPALIVE_SECONDS),
            ("grpc.http2.max_pings_without_data", 0),
        ]
        if self.is_loopback:
            options.append(("grpc.enable_http_proxy", 0))
        if tls and tls.server_name:
            options.append(("grpc.ssl_target_name_override", tls.server_name))
        self.channel = (
            api.secure_channel(self.url, tls.credentials(), options) if tls else api.insecure_channel(self.url, options)
        )
        # tritonclient's own wrapper allows one stream at a time; its generated stub does not mind.
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)


class Replicas:
    """Hands out the replica with the fewest of this client's requests, and avoids one that has just failed."""

    def __init__(self, urls: str | Sequence[str]) -> None:
        listed = urls.split(",") if isinstance(urls, str) else urls if isinstance(urls, Collection) and urls else [urls]
        self.all = [Replica(url) for url in listed]  # type: ignore[arg-type]
        self.closed = False
        self._order = list(self.all)  # least recently taken first
        self._lock = threading.RLock()  # an abandoned stream may be collected while it is held

    def check_open(self) -> None:
        if self.closed:
            raise SpecserveError("This client is closed. Make a new one.")

    def take(self, tried: Collection[Replica]) -> Replica:
        with self._lock:
            now = time.monotonic()
            replica = min(self._order, key=lambda r: (r in tried, r.avoided_until > now, r.in_flight))
            self._order.remove(replica)
            self._order.append(replica)
            replica.in_flight += 1
            return replica

    def give_back(self, replica: Replica, failed: bool) -> None:
        with self._lock:
            replica.in_flight -= 1
            replica.avoided_until = time.monotonic() + _AVOID_SECONDS if failed else 0.0
